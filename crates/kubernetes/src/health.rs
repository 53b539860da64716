//! Serves the health checks of load balancers: the node's `/healthz` and `/livez`, and each Service's
//! `healthCheckNodePort`.
//!
//! The ports are shared with the agent that this one replaces, so an upgrade leaves no gap. They are never shared with
//! another program. If one such as kube-proxy holds a port, binding is retried until the port is free.

use std::{
    cell::LazyCell,
    collections::{HashMap, HashSet},
    convert::Infallible,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    pin::pin,
    time::{Duration, Instant, SystemTime},
};

use hyper::{Response, StatusCode};
use rustix::io::Errno;
use selvedge_listener::{
    Handlers,
    bind::{self, Sharing},
    descriptors, http,
};
use serde_json::{Value, json};
use socket2::SockRef;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{oneshot, watch::Sender},
    task::JoinSet,
    time::sleep,
};

use crate::mirror::Mirror;

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(3);
/// The limit across all health ports.
const MAX_CONNECTIONS: usize = 2048;
/// How many connections from a port's accept backlog are still served when the port closes.
const MAX_BACKLOG_DRAIN: usize = 128;

/// Returns once `stop` has resolved and every accepted connection has been served.
pub async fn serve(
    mirror: &Sender<Mirror>,
    has_predecessor: impl Fn() -> bool,
    stop: impl Future<Output = ()>,
) {
    let handlers = Handlers::new(descriptors::budget(25, MAX_CONNECTIONS), CONNECTION_TIMEOUT);
    let mut changes = mirror.subscribe();
    let mut stop = pin!(stop);
    let mut tasks = JoinSet::new();
    // Dropping a sender closes its port.
    let mut open: HashMap<u16, oneshot::Sender<Infallible>> = HashMap::new();
    let mut unbound = HashSet::new();
    loop {
        let wanted: HashSet<_> = changes.borrow_and_update().health_ports().collect();
        open.retain(|port, _| wanted.contains(port));
        let warn = |port, warning| mirror.send_if_modified(|mirror| mirror.set_port_warning(port, warning));
        for port in unbound.drain().filter(|port| !wanted.contains(port)) {
            warn(port, None);
        }
        let sharing =
            LazyCell::new(
                || if has_predecessor() { Sharing::WithPredecessor } else { Sharing::WithSuccessor },
            );
        for port in wanted.into_iter().filter(|port| !open.contains_key(port)).collect::<Vec<_>>() {
            match listen(port, *sharing) {
                Ok(listener) => {
                    let (keep, closed) = oneshot::channel();
                    open.insert(port, keep);
                    tasks.spawn(accept(listener, handlers.clone(), mirror.clone(), closed));
                    warn(port, None);
                }
                Err(error) => {
                    unbound.insert(port);
                    warn(port, Some(bind_warning(port, &error)));
                }
            }
        }
        tokio::select! {
            () = &mut stop => break,
            _ = changes.changed() => {}
            Some(_) = tasks.join_next() => {}
            () = sleep(RETRY_INTERVAL), if !unbound.is_empty() => {}
        }
    }
    drop(open);
    tasks.join_all().await;
    handlers.finish().await;
}

fn bind_warning(port: u16, error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::AddrInUse => {
            format!(
                "another program, such as kube-proxy, answers load balancers at port {port} until it stops"
            )
        }
        _ => format!("cannot answer load balancers at port {port}: {error}"),
    }
}

/// Listens on IPv4 and IPv6, or only on IPv4 if the kernel has no IPv6.
fn listen(port: u16, sharing: Sharing) -> io::Result<TcpListener> {
    let listener = match bind::tcp((Ipv6Addr::UNSPECIFIED, port).into(), sharing) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) => {
            bind::tcp((Ipv4Addr::UNSPECIFIED, port).into(), sharing)
        }
        result => result,
    };
    TcpListener::from_std(listener?)
}

async fn accept(
    listener: TcpListener,
    handlers: Handlers<IpAddr>,
    mirror: Sender<Mirror>,
    closed: oneshot::Receiver<Infallible>,
) {
    tokio::select! {
        _ = closed => {}
        _ = handlers.serve(&listener, |stream, _| serve_connection(stream, mirror.clone())) => {}
    }
    // Closing the listener would reset the connections in its backlog, so accept those first.
    let waiting =
        Vec::from_iter(std::iter::from_fn(|| SockRef::from(&listener).accept().ok()).take(MAX_BACKLOG_DRAIN));
    drop(listener);
    for (socket, peer) in waiting {
        if let Some(peer) = peer.as_socket()
            && let Ok(stream) = socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket.into()))
        {
            handlers.spawn(peer.ip().to_canonical(), |_| serve_connection(stream, mirror.clone())).await;
        }
    }
}

async fn serve_connection(stream: TcpStream, mirror: Sender<Mirror>) {
    let Ok(local) = stream.local_addr() else { return };
    http::serve_request(stream, |path| std::future::ready(respond(&mirror.borrow(), local, path))).await;
}

/// The response bodies have the same fields as kube-proxy's, because operators' scripts parse them.
fn respond(mirror: &Mirror, local: SocketAddr, path: &str) -> hyper::http::Result<Response<String>> {
    let is_live = mirror.is_live(Instant::now());
    let response = Response::builder();
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let mut node_body = json!({ "healthy": is_live, "lastUpdated": now, "currentTime": now });
    let service = mirror
        .service_checked_at(local.port())
        .filter(|_| mirror.opens_node_ports_at(local.ip().to_canonical()));
    let (response, is_healthy, body): (_, _, Value) =
        match (local.port() == mirror.settings.health_port, path, service) {
            (true, "/livez", _) => (response, is_live, node_body),
            (true, "/healthz", _) => {
                node_body["nodeEligible"] = mirror.is_eligible().into();
                (response, is_live && mirror.is_eligible(), node_body)
            }
            (false, _, Some((service, count))) => {
                let (namespace, name) = service.split_once('/').unwrap_or_default();
                let service = json!({ "namespace": namespace, "name": name });
                let body =
                    json!({ "service": service, "localEndpoints": count, "serviceProxyHealthy": is_live });
                (response.header("X-Load-Balancing-Endpoint-Weight", count), is_live && count > 0, body)
            }
            _ => return response.status(StatusCode::NOT_FOUND).body(String::new()),
        };
    response
        .status(if is_healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE })
        .header("Content-Type", "application/json")
        .header("X-Content-Type-Options", "nosniff")
        .body(body.to_string())
}
