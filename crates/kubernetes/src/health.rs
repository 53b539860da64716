//! The HTTP ports at which load balancers ask: the node's `/healthz` and `/livez`, and each service's
//! `healthCheckNodePort`.
//!
//! They are shared with the agent that this one is to replace, and with no other process, so that there is no gap. One
//! that another program has, such as kube-proxy, is taken as soon as it is free.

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

const RETRY: Duration = Duration::from_millis(100);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(3);
/// Of all ports together.
const MOST_CONNECTIONS: usize = 2048;
/// How many connections in a port's backlog are still answered when it closes.
const LAST_CONNECTIONS: usize = 128;

/// Returns when `stop` has resolved and all who had already called are answered.
pub async fn serve(
    mirror: &Sender<Mirror>,
    has_predecessor: impl Fn() -> bool,
    stop: impl Future<Output = ()>,
) {
    let handlers = Handlers::new(descriptors::budget(25, MOST_CONNECTIONS), CONNECTION_TIMEOUT);
    let (mut changes, mut stop, mut tasks) = (mirror.subscribe(), pin!(stop), JoinSet::new());
    // Dropping a value closes its port.
    let mut open: HashMap<u16, oneshot::Sender<Infallible>> = HashMap::new();
    let mut lacking = HashSet::new();
    loop {
        let wanted: HashSet<_> = changes.borrow_and_update().health_ports().collect();
        open.retain(|port, _| wanted.contains(port));
        let warn = |port, warning| mirror.send_if_modified(|mirror| mirror.warn_of_port(port, warning));
        lacking.drain().filter(|port| !wanted.contains(port)).for_each(|port| _ = warn(port, None));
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
                    lacking.insert(port);
                    warn(port, Some(excuse(port, &error)));
                }
            }
        }
        tokio::select! {
            () = &mut stop => break,
            _ = changes.changed() => {}
            Some(_) = tasks.join_next() => {}
            () = sleep(RETRY), if !lacking.is_empty() => {}
        }
    }
    drop(open);
    tasks.join_all().await;
    handlers.finish().await;
}

fn excuse(port: u16, error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::AddrInUse => {
            format!(
                "another program, such as kube-proxy, answers load balancers at port {port} until it stops"
            )
        }
        _ => format!("cannot answer load balancers at port {port}: {error}"),
    }
}

/// In both families, or in IPv4 if the kernel has no other.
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
        _ = handlers.serve(&listener, |stream, _| converse(stream, mirror.clone())) => {}
    }
    // Closing the port would reset those that the kernel has accepted for us.
    let waiting =
        Vec::from_iter(std::iter::from_fn(|| SockRef::from(&listener).accept().ok()).take(LAST_CONNECTIONS));
    drop(listener);
    for (socket, peer) in waiting {
        if let Some(peer) = peer.as_socket()
            && let Ok(stream) = socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket.into()))
        {
            handlers.spawn(peer.ip().to_canonical(), |_| converse(stream, mirror.clone())).await;
        }
    }
}

async fn converse(stream: TcpStream, mirror: Sender<Mirror>) {
    let Ok(at) = stream.local_addr() else { return };
    http::serve_request(stream, |path| std::future::ready(answer(&mirror.borrow(), at, path))).await;
}

/// The bodies have kube-proxy's fields, which people's scripts read.
fn answer(mirror: &Mirror, at: SocketAddr, path: &str) -> hyper::http::Result<Response<String>> {
    let (is_live, response) = (mirror.is_live(Instant::now()), Response::builder());
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let mut own = json!({ "healthy": is_live, "lastUpdated": now, "currentTime": now });
    let service = mirror.checked_at(at.port()).filter(|_| mirror.opens_node_ports_at(at.ip().to_canonical()));
    let (response, is_well, body): (_, _, Value) =
        match (at.port() == mirror.settings.health_port, path, service) {
            (true, "/livez", _) => (response, is_live, own),
            (true, "/healthz", _) => {
                own["nodeEligible"] = mirror.is_eligible().into();
                (response, is_live && mirror.is_eligible(), own)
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
        .status(if is_well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE })
        .header("Content-Type", "application/json")
        .header("X-Content-Type-Options", "nosniff")
        .body(body.to_string())
}
