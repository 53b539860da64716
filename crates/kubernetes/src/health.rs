//! The HTTP ports at which load balancers ask: the node's `/healthz` and `/livez`, and each service's
//! `healthCheckNodePort`.
//!
//! They are shared with any other agent of the node, so that one can replace another with no gap. One that
//! another program has, such as kube-proxy, is taken as soon as it is free.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use hyper::{Request, Response, StatusCode, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, oneshot, watch::Sender},
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::mirror::Mirror;

const RETRY: Duration = Duration::from_millis(100);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(3);
/// Of one port at once.
const CONNECTIONS: usize = 128;

/// Returns when `stop` has resolved and all who had already called are answered.
pub async fn serve(mirror: &Sender<Mirror>, stop: impl Future<Output = ()>) {
    let (mut changes, mut stop, mut tasks) = (mirror.subscribe(), pin!(stop), JoinSet::new());
    // Dropping a value closes its port.
    let mut open: HashMap<u16, oneshot::Sender<Infallible>> = HashMap::new();
    let mut lacking = HashSet::new();
    loop {
        let wanted: HashSet<_> = changes.borrow_and_update().health_ports().collect();
        open.retain(|port, _| wanted.contains(port));
        let warn = |port, warning| mirror.send_if_modified(|mirror| mirror.warn_of_port(port, warning));
        lacking.drain().filter(|port| !wanted.contains(port)).for_each(|port| _ = warn(port, None));
        for port in wanted.into_iter().filter(|port| !open.contains_key(port)).collect::<Vec<_>>() {
            match listen(port) {
                Ok(listener) => {
                    let (keep, closed) = oneshot::channel();
                    open.insert(port, keep);
                    tasks.spawn(accept(listener, mirror.clone(), closed));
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

fn listen(port: u16) -> io::Result<TcpListener> {
    let open = |address: SocketAddr| {
        Socket::new(Domain::for_address(address), Type::STREAM, None).map(|it| (it, address))
    };
    let (socket, address) =
        open((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|_| open((Ipv4Addr::UNSPECIFIED, port).into()))?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    TcpListener::from_std(socket.into())
}

async fn accept(listener: TcpListener, mirror: Sender<Mirror>, mut closed: oneshot::Receiver<Infallible>) {
    let (room, mut connections) = (Arc::new(Semaphore::new(CONNECTIONS)), JoinSet::new());
    loop {
        let next = async { (room.clone().acquire_owned().await, listener.accept().await) };
        tokio::select! {
            _ = &mut closed => break,
            (permit, accepted) = next => match accepted {
                Ok((stream, _)) => {
                    let conversation = converse(stream, mirror.clone());
                    connections.spawn(async move { (conversation.await, drop(permit)) });
                }
                Err(_) => sleep(RETRY).await,
            },
        }
        while connections.try_join_next().is_some() {}
    }
    // Closing the port would reset those that the kernel has accepted for us.
    let waiting =
        Vec::from_iter(std::iter::from_fn(|| SockRef::from(&listener).accept().ok()).take(CONNECTIONS));
    drop(listener);
    for (socket, _) in waiting {
        if let Ok(stream) = socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket.into())) {
            let conversation = converse(stream, mirror.clone());
            connections.spawn(async move { (conversation.await, ()) });
        }
    }
    connections.join_all().await;
}

async fn converse(stream: TcpStream, mirror: Sender<Mirror>) {
    let Ok(at) = stream.local_addr() else { return };
    let service = service_fn(|request: Request<_>| {
        let response = answer(&mirror.borrow(), at, request.uri().path());
        async { response }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    _ = timeout(CONNECTION_TIMEOUT, connection).await;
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
