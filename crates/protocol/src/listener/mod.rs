//! The control port of a server or of a Swarm manager. It divides the process's file descriptors and memory so that
//! no client can lock out the others.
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

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustls::pki_types::CertificateDer;
use selvedge_listener::{Lifetime, Limits, Slots, accept_loop, descriptors};
use selvedge_model::SERVER_PORT;
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, mpsc},
    time::{Instant, sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};
use tower::service_fn;
use x509_parser::prelude::{FromDer, X509Certificate};

use self::connection::Connection;
use crate::{
    Fingerprint, KEEPALIVE,
    chunk::CHUNK_BYTES,
    service::{ControlService, route},
};

/// Large, because every node reconnects at once after a restart.
const BACKLOG: i32 = 4096;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const ANONYMOUS_LIFETIME: Duration = Duration::from_secs(20);
/// The largest request of a client without valid credentials.
pub const ANONYMOUS_REQUEST_BYTES: usize = 64 << 10;
/// How often a member's certificate is checked again.
const REVOCATION_CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// The agent needs one connection, and each command that runs with the same key needs another.
const CONNECTIONS_PER_KEY: usize = 256;
/// How long a TLS configuration is reused, because building one may read files.
const TLS_REUSE: Duration = Duration::from_secs(1);
const TLS_RETRY: Duration = Duration::from_millis(500);
/// What protobuf adds to a chunk's data, at most.
const CHUNK_OVERHEAD: usize = 64;

/// Opens the control port. Without an address, it listens on both IP families, or on IPv4 if the kernel has no IPv6.
pub fn bind(address: Option<SocketAddr>) -> Result<TcpListener> {
    let has_ipv6 = || Socket::new(Domain::IPV6, Type::STREAM, None).is_ok();
    let address = address.unwrap_or_else(|| match has_ipv6() {
        true => (Ipv6Addr::UNSPECIFIED, SERVER_PORT).into(),
        false => (Ipv4Addr::UNSPECIFIED, SERVER_PORT).into(),
    });
    match selvedge_listener::bind::tcp_with_backlog(address, BACKLOG).and_then(TcpListener::from_std) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => bail!(
            "cannot listen on {address}: another process has that port; `ss -ltnp sport = :{}` names it",
            address.port()
        ),
        result => result.with_context(|| format!("cannot listen on {address}")),
    }
}

/// Serves until the future is dropped. Every client with a certificate that `tls` accepts counts as a member.
pub async fn serve(
    listener: TcpListener,
    tls: impl Fn() -> Result<rustls::ServerConfig>,
    service: impl ControlService,
) -> Result<()> {
    serve_with_revocation(listener, tls, |_| false, service).await
}

/// Like [`serve`], but a client with a revoked certificate is treated as one without a certificate.
pub async fn serve_with_revocation(
    listener: TcpListener,
    tls: impl Fn() -> Result<rustls::ServerConfig>,
    is_revoked: impl Fn(&CertificateDer<'_>) -> bool + Send + Sync + 'static,
    service: impl ControlService,
) -> Result<()> {
    let (to_members, member_connections) = mpsc::channel(64);
    let (to_anonymous, anonymous_connections) = mpsc::channel(64);
    let budget = descriptor_budget();
    let admission = Arc::new(Admission {
        budget,
        descriptors: Arc::new(Semaphore::new(budget)),
        handshakes: Slots::new(budget),
        anonymous: Slots::new(budget),
        members: Slots::new(budget),
        is_revoked: Box::new(is_revoked),
        to_members,
        to_anonymous,
    });
    let service: Arc<dyn ControlService> = Arc::new(service);
    let router = |max_chunk_bytes: usize| {
        let service = service.clone();
        service_fn(move |request| route(service.clone(), max_chunk_bytes + CHUNK_OVERHEAD, request))
    };
    let server = || {
        tonic::transport::Server::builder()
            .http2_keepalive_interval(Some(KEEPALIVE))
            .http2_keepalive_timeout(Some(2 * KEEPALIVE))
    };
    let members = server()
        .max_concurrent_streams(16)
        .serve_with_incoming(router(CHUNK_BYTES), ReceiverStream::new(member_connections));
    // These settings limit the buffers of one anonymous connection to about half a MiB.
    let anonymous = server()
        .max_concurrent_streams(2)
        .initial_stream_window_size(ANONYMOUS_REQUEST_BYTES as u32)
        .initial_connection_window_size(2 * ANONYMOUS_REQUEST_BYTES as u32)
        .serve_with_incoming(router(ANONYMOUS_REQUEST_BYTES), ReceiverStream::new(anonymous_connections));
    let mut cached = None;
    let admit = |stream, address| admission.clone().admit(stream, address, tls_acceptor(&mut cached, &tls));
    tokio::select! {
        never = accept_loop(&listener, admit) => match never {},
        end = members => end.context("the server stopped"),
        end = anonymous => end.context("the server stopped"),
    }
}

/// Returns the cached acceptor, or a new one if the cached one is older than [`TLS_REUSE`].
fn tls_acceptor(
    cached: &mut Option<(Instant, TlsAcceptor)>,
    tls: impl Fn() -> Result<rustls::ServerConfig>,
) -> Result<TlsAcceptor> {
    match cached {
        Some((created, acceptor)) if created.elapsed() < TLS_REUSE => Ok(acceptor.clone()),
        _ => Ok(cached.insert((Instant::now(), TlsAcceptor::from(Arc::new(tls()?)))).1.clone()),
    }
}

/// How many connections may be open. The rest of the process's limit is left for its files and its other sockets.
fn descriptor_budget() -> usize {
    let limit = descriptors::budget(100, 1 << 20);
    limit - (limit / 4).min(256)
}

/// The key by which a source address is limited. IPv6 clients are grouped by /64, because one host can use all of
/// it.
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
    /// The number of connections that may be open.
    budget: usize,
    /// One permit for each open connection, in any pool. The pools leave some permits free, so a new connection
    /// waits only for evicted connections to close.
    descriptors: Arc<Semaphore>,
    handshakes: Slots<IpAddr>,
    anonymous: Slots<IpAddr>,
    members: Slots<Fingerprint>,
    is_revoked: RevocationCheck,
    to_members: Handover,
    to_anonymous: Handover,
}

impl Admission {
    /// Puts a new connection in the handshake pool and starts its handshake, or closes it if there is no room.
    async fn admit(self: Arc<Self>, stream: TcpStream, peer: IpAddr, acceptor: Result<TlsAcceptor>) {
        let acceptor = match acceptor {
            Ok(acceptor) => acceptor,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error:#}");
                return sleep(TLS_RETRY).await;
            }
        };
        let Ok(descriptor) = self.descriptors.clone().acquire_owned().await else { return };
        let total = (self.budget / 4).min(self.unused_by_members() / 2).min(1024);
        if let Some(slot) =
            self.handshakes.try_admit(source_of(peer), short_lived("in their TLS handshake", total))
        {
            let connection = Connection::new(stream, descriptor, async move { slot.revoked().await });
            tokio::spawn(self.handshake(acceptor, connection, peer));
        }
    }

    fn unused_by_members(&self) -> usize {
        self.budget.saturating_sub(self.members.held())
    }

    /// Completes the TLS handshake, and moves the connection to the pool of members or of anonymous clients.
    async fn handshake(self: Arc<Self>, acceptor: TlsAcceptor, connection: Connection, peer: IpAddr) {
        let mut stream = match timeout(HANDSHAKE_TIMEOUT, acceptor.accept(connection)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) => return tracing::debug!("no TLS with {peer}: {error}"),
            Err(_) => return tracing::debug!("no TLS with {peer}: timed out"),
        };
        let (connection, session) = stream.get_mut();
        let source = source_of(peer);
        match session.peer_certificates().and_then(<[_]>::first).cloned() {
            Some(certificate) if !(self.is_revoked)(&certificate) => {
                let limits = Limits {
                    description: "of members",
                    lifetime: Lifetime::Long,
                    total: self.budget - (self.budget / 4).min(32),
                    per_client: CONNECTIONS_PER_KEY,
                };
                let Some(slot) = self.members.try_admit(key_of(&certificate), limits) else { return };
                self.handshakes.prefer(source);
                self.anonymous.prefer(source);
                let admission = self.clone();
                connection.close_when(async move {
                    tokio::select! {
                        () = slot.revoked() => {}
                        () = admission.revocation_of(&certificate) => {}
                    }
                });
                _ = self.to_members.send(Ok(stream)).await;
            }
            _ => {
                let total = (self.budget / 8).min(self.unused_by_members() / 4).min(256);
                let limits = short_lived("without valid credentials", total);
                let Some(slot) = self.anonymous.try_admit(source, limits) else { return };
                connection.close_when(async move { _ = timeout(ANONYMOUS_LIFETIME, slot.revoked()).await });
                _ = self.to_anonymous.send(Ok(stream)).await;
            }
        }
    }

    /// Completes when the certificate has been revoked. Each call is authorized separately, so this only frees the
    /// resources that a former member holds.
    async fn revocation_of(&self, certificate: &CertificateDer<'_>) {
        while !(self.is_revoked)(certificate) {
            sleep(REVOCATION_CHECK_INTERVAL).await;
        }
    }
}

fn short_lived(description: &'static str, total: usize) -> Limits {
    Limits { description, lifetime: Lifetime::Short, total, per_client: total }
}

/// Members are limited by public key, because a member can obtain any number of certificates for one key.
fn key_of(certificate: &[u8]) -> Fingerprint {
    let parsed = X509Certificate::from_der(certificate);
    Fingerprint::of(parsed.as_ref().map_or(certificate, |(_, parsed)| parsed.public_key().raw))
}

/// The client's certificate, which the TLS handshake has verified.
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
