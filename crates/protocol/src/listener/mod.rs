//! The control port of a server or of a Swarm's manager. It shares the process's descriptors and memory so that no
//! client can lock out the others.
//!
//! A connection is in one of three pools, each with its own capacity:
//!
//! | pool | is shared by | a connection ends |
//! |---|---|---|
//! | in its TLS handshake | source address, or IPv6 /64 | after [`HANDSHAKE_TIMEOUT`] |
//! | without valid credentials, as to join | source address, or IPv6 /64 | after [`ANONYMOUS_LIFETIME`] |
//! | of a member | key | when it stops answering pings, or its key is revoked |
//!
//! Members are not counted by address, so any number of them can be behind one NAT.

mod connection;
mod pool;

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::process::{Resource, getrlimit};
use rustls::pki_types::CertificateDer;
use selvedge_model::SERVER_PORT;
use socket2::{Domain, Socket, Type};
use tokio::{
    net::TcpListener,
    sync::{Semaphore, mpsc},
    time::{Instant, sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};
use x509_parser::prelude::{FromDer, X509Certificate};

use self::{
    connection::Connection,
    pool::{Pool, Tenure},
};
use crate::{
    Fingerprint, KEEPALIVE,
    chunk::CHUNK_BYTES,
    wire::control_server::{Control, ControlServer},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const ANONYMOUS_LIFETIME: Duration = Duration::from_secs(20);
/// The largest request of a client without valid credentials.
pub const ANONYMOUS_REQUEST_BYTES: usize = 64 << 10;
/// How often a member's certificate is checked again.
const REVOCATION_CHECK: Duration = Duration::from_secs(30);
/// The agent needs one, and each command that runs with the same key needs another.
const CONNECTIONS_PER_KEY: usize = 256;
/// How long one TLS configuration is used. Making one can mean reading files.
const TLS_REUSE: Duration = Duration::from_secs(1);
/// What protobuf adds to a chunk's data, at most.
const CHUNK_OVERHEAD: usize = 64;

/// Without an address it listens on both families, or on IPv4 if the kernel has no other.
pub fn bind(address: Option<SocketAddr>) -> Result<TcpListener> {
    let has_ipv6 = || Socket::new(Domain::IPV6, Type::STREAM, None).is_ok();
    let address = address.unwrap_or_else(|| match has_ipv6() {
        true => (Ipv6Addr::UNSPECIFIED, SERVER_PORT).into(),
        false => (Ipv4Addr::UNSPECIFIED, SERVER_PORT).into(),
    });
    let listen = || -> io::Result<TcpListener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        // Unlike SO_REUSEPORT, this does not let a second process listen on the port.
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        // After a restart, every node calls at once.
        socket.listen(4096)?;
        TcpListener::from_std(socket.into())
    };
    match listen() {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => bail!(
            "cannot listen on {address}: another process has that port; `ss -ltnp sport = :{}` names it",
            address.port()
        ),
        result => result.with_context(|| format!("cannot listen on {address}")),
    }
}

/// Until the future is dropped. Every client with a certificate that `tls` accepts counts as a member.
pub async fn serve(
    listener: TcpListener,
    tls: impl Fn() -> Result<rustls::ServerConfig>,
    control: ControlServer<impl Control>,
) -> Result<()> {
    serve_with_revocation(listener, tls, |_| false, control).await
}

/// The same, but a client whose certificate `is_revoked` gets no more than one that has none.
pub async fn serve_with_revocation(
    listener: TcpListener,
    tls: impl Fn() -> Result<rustls::ServerConfig>,
    is_revoked: impl Fn(&CertificateDer<'_>) -> bool + Send + Sync + 'static,
    control: ControlServer<impl Control>,
) -> Result<()> {
    let ((to_members, of_members), (to_anonymous, of_anonymous)) = (mpsc::channel(64), mpsc::channel(64));
    let admission = Arc::new(Admission {
        descriptors: descriptor_budget(),
        handshakes: Pool::new("in their TLS handshake", Tenure::Transient),
        anonymous: Pool::new("without valid credentials", Tenure::Transient),
        members: Pool::new("of members", Tenure::Lasting),
        is_revoked: Box::new(is_revoked),
        to_members,
        to_anonymous,
    });
    let server = || {
        tonic::transport::Server::builder()
            .http2_keepalive_interval(Some(KEEPALIVE))
            .http2_keepalive_timeout(Some(2 * KEEPALIVE))
    };
    let members = server().max_concurrent_streams(16).serve_with_incoming(
        control.clone().max_decoding_message_size(CHUNK_BYTES + CHUNK_OVERHEAD),
        ReceiverStream::new(of_members),
    );
    // These settings bound what one such connection can make the process buffer, to about half a MiB.
    let anonymous = server()
        .max_concurrent_streams(2)
        .initial_stream_window_size(ANONYMOUS_REQUEST_BYTES as u32)
        .initial_connection_window_size(2 * ANONYMOUS_REQUEST_BYTES as u32)
        .serve_with_incoming(
            control.max_decoding_message_size(ANONYMOUS_REQUEST_BYTES + CHUNK_OVERHEAD),
            ReceiverStream::new(of_anonymous),
        );
    tokio::select! {
        end = admission.accept(listener, tls) => end,
        end = members => end.context("the server stopped"),
        end = anonymous => end.context("the server stopped"),
    }
}

/// How many connections may be open. The rest of the process's limit is left for its files and its other sockets.
fn descriptor_budget() -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 20) as usize;
    limit - (limit / 4).min(256)
}

/// Anyone with one IPv6 address has its whole /64.
fn source_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() & !u128::from(u64::MAX)).into(),
        address => address,
    }
}

type Handover = mpsc::Sender<Result<TlsStream<Connection>, Infallible>>;
type RevocationCheck = Box<dyn Fn(&CertificateDer<'_>) -> bool + Send + Sync>;

/// Decides which connections are served.
struct Admission {
    descriptors: usize,
    handshakes: Pool<IpAddr>,
    anonymous: Pool<IpAddr>,
    members: Pool<Fingerprint>,
    is_revoked: RevocationCheck,
    to_members: Handover,
    to_anonymous: Handover,
}

impl Admission {
    async fn accept(
        self: Arc<Self>,
        listener: TcpListener,
        tls: impl Fn() -> Result<rustls::ServerConfig>,
    ) -> Result<()> {
        // The pools leave some of these free, so the loop waits only for evicted connections to be closed.
        let descriptors = Arc::new(Semaphore::new(self.descriptors));
        let mut newest: Option<(Instant, TlsAcceptor)> = None;
        loop {
            let descriptor = descriptors.clone().acquire_owned().await?;
            let accepted = listener.accept().await.map_err(anyhow::Error::from).and_then(|accepted| {
                let (made, acceptor) = match newest.take() {
                    Some((made, acceptor)) if made.elapsed() < TLS_REUSE => (made, acceptor),
                    _ => (Instant::now(), TlsAcceptor::from(Arc::new(tls()?))),
                };
                newest = Some((made, acceptor.clone()));
                Ok((accepted, acceptor))
            });
            match accepted {
                Ok(((stream, peer), acceptor)) => {
                    let capacity = (self.descriptors / 4).min(self.unused_by_members() / 2).min(1024);
                    if let Some(slot) = self.handshakes.admit(source_of(peer.ip()), capacity, capacity) {
                        let connection = Connection::new(stream, descriptor, slot.evicted());
                        tokio::spawn(self.clone().handshake(acceptor, connection, peer));
                    }
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error:#}");
                    sleep(Duration::from_millis(500)).await;
                }
            }
        }
    }

    fn unused_by_members(&self) -> usize {
        self.descriptors.saturating_sub(self.members.len())
    }

    async fn handshake(self: Arc<Self>, acceptor: TlsAcceptor, connection: Connection, peer: SocketAddr) {
        let mut stream = match timeout(HANDSHAKE_TIMEOUT, acceptor.accept(connection)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) => return tracing::debug!("no TLS with {peer}: {error}"),
            Err(_) => return tracing::debug!("no TLS with {peer}: timed out"),
        };
        let (connection, session) = stream.get_mut();
        let (source, certificate) =
            (source_of(peer.ip()), session.peer_certificates().and_then(<[_]>::first));
        match certificate.cloned() {
            Some(certificate) if !(self.is_revoked)(&certificate) => {
                let capacity = self.descriptors - (self.descriptors / 4).min(32);
                let Some(slot) = self.members.admit(key_of(&certificate), capacity, CONNECTIONS_PER_KEY)
                else {
                    return;
                };
                self.handshakes.favour(source);
                self.anonymous.favour(source);
                let admission = self.clone();
                connection.close_when(async move {
                    tokio::select! {
                        () = slot.evicted() => {}
                        () = admission.revocation_of(&certificate) => {}
                    }
                });
                _ = self.to_members.send(Ok(stream)).await;
            }
            _ => {
                let capacity = (self.descriptors / 8).min(self.unused_by_members() / 4).min(256);
                let Some(slot) = self.anonymous.admit(source, capacity, capacity) else { return };
                connection.close_when(async move { _ = timeout(ANONYMOUS_LIFETIME, slot.evicted()).await });
                _ = self.to_anonymous.send(Ok(stream)).await;
            }
        }
    }

    /// Each call is authorized by itself. This only takes back the resources of a former member.
    async fn revocation_of(&self, certificate: &CertificateDer<'_>) {
        while !(self.is_revoked)(certificate) {
            sleep(REVOCATION_CHECK).await;
        }
    }
}

/// A member can have any number of certificates made for its key.
fn key_of(certificate: &[u8]) -> Fingerprint {
    let parsed = X509Certificate::from_der(certificate);
    Fingerprint::of(parsed.as_ref().map_or(certificate, |(_, parsed)| parsed.public_key().raw))
}

/// The handshake has verified it.
pub fn peer_certificate<T>(request: &tonic::Request<T>) -> Option<CertificateDer<'static>> {
    request.extensions().get::<TlsConnectInfo<TcpConnectInfo>>()?.peer_certs()?.first().cloned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv6_source_is_its_prefix_and_a_mapped_one_is_its_ipv4_address() {
        let source = |address: &str| source_of(address.parse().unwrap()).to_string();
        assert_eq!(source("2001:db8:0:1:a:b:c:d"), "2001:db8:0:1::");
        assert_eq!(source("::ffff:192.0.2.1"), "192.0.2.1");
    }
}
