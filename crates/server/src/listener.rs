//! Accepts connections and completes their handshakes, each by itself, so that a slow client holds up nobody.

use std::{
    convert::Infallible,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use selvedge_model::SERVER_PORT;
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_stream::{Stream, wrappers::ReceiverStream};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Without an address it listens on both families, or on IPv4 if the kernel has no other.
pub fn bind(address: Option<SocketAddr>) -> Result<TcpListener> {
    let has_ipv6 = || Socket::new(Domain::IPV6, Type::STREAM, None).is_ok();
    let address = address.unwrap_or_else(|| match has_ipv6() {
        true => (Ipv6Addr::UNSPECIFIED, SERVER_PORT).into(),
        false => (Ipv4Addr::UNSPECIFIED, SERVER_PORT).into(),
    });
    let listen = || -> io::Result<TcpListener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        // After a restart, every node calls at once.
        socket.listen(4096)?;
        TcpListener::from_std(socket.into())
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}

pub fn accept(
    listener: TcpListener,
    config: rustls::ServerConfig,
) -> impl Stream<Item = Result<TlsStream<TcpStream>, Infallible>> {
    let (ready, connections) = mpsc::channel(64);
    let acceptor = TlsAcceptor::from(Arc::new(config));
    tokio::spawn(async move {
        while !ready.is_closed() {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    let (acceptor, ready) = (acceptor.clone(), ready.clone());
                    tokio::spawn(async move {
                        _ = stream.set_nodelay(true);
                        match timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await {
                            Ok(Ok(stream)) => _ = ready.send(Ok(stream)).await,
                            Ok(Err(error)) => tracing::debug!("no TLS with {peer}: {error}"),
                            Err(_) => tracing::debug!("no TLS with {peer}: timed out"),
                        }
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(500)).await;
                }
            }
        }
    });
    ReceiverStream::new(connections)
}
