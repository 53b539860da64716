//! Accepts connections and completes their handshakes, each by itself, so that a slow client holds up nobody.

use std::{
    convert::Infallible,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use rustls::pki_types::CertificateDer;
use selvedge_model::SERVER_PORT;
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};

use crate::{
    KEEPALIVE,
    wire::control_server::{Control, ControlServer},
};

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

/// Until the future is dropped. `tls` is asked for each connection.
pub async fn serve(
    listener: TcpListener,
    tls: impl Fn() -> Result<rustls::ServerConfig>,
    control: ControlServer<impl Control>,
) -> Result<()> {
    let (ready, connections) = mpsc::channel::<Result<TlsStream<TcpStream>, Infallible>>(64);
    let accept = async {
        loop {
            let accepted = listener.accept().await.map_err(anyhow::Error::from);
            match accepted.and_then(|(stream, peer)| Ok((stream, peer, TlsAcceptor::from(Arc::new(tls()?)))))
            {
                Ok((stream, peer, acceptor)) => {
                    let ready = ready.clone();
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
                    tracing::warn!("cannot accept a connection: {error:#}");
                    sleep(Duration::from_millis(500)).await;
                }
            }
        }
    };
    let server = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE))
        .http2_keepalive_timeout(Some(2 * KEEPALIVE))
        .max_concurrent_streams(16)
        .serve_with_incoming(control, ReceiverStream::new(connections));
    tokio::select! {
        never = accept => never,
        end = server => end.context("the server stopped"),
    }
}

/// The handshake has verified it.
pub fn peer_certificate<T>(request: &tonic::Request<T>) -> Option<CertificateDer<'static>> {
    request.extensions().get::<TlsConnectInfo<TcpConnectInfo>>()?.peer_certs()?.first().cloned()
}
