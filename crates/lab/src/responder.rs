//! The server that runs in a lab workload. It responds to HTTP over TCP and SCTP, and to any UDP datagram, with a
//! [`Response`] followed by as many spaces as the request's body had bytes.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::{Context, Result};
use selvedge_model::Protocol;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream, UdpSocket},
    runtime::{Builder, Runtime},
    task::JoinSet,
};

use crate::{Namespace, Response, traffic};

const MAX_BODY_BYTES: u64 = 64 << 20;

/// All responders of a process share one thread.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a thread can be started")
});

/// Dropping a responder closes its ports and connections, as the exit of a process would.
pub struct Responder(JoinSet<io::Result<()>>);

impl Responder {
    /// The responder is listening on all addresses when this returns.
    pub fn start(namespace: &Namespace, name: &str, ports: &[(Protocol, u16)]) -> Result<Self> {
        let _runtime = RUNTIME.enter();
        let name = Arc::<str>::from(name);
        let mut tasks = JoinSet::new();
        let sockets = namespace.enter(|| -> Result<Vec<_>> {
            let listen = |&(protocol, port)| {
                listen(protocol, port).with_context(|| format!("cannot listen on port {port}/{protocol}"))
            };
            ports.iter().map(listen).collect()
        })?;
        for (socket, (protocol, _)) in sockets.into_iter().zip(ports) {
            match protocol {
                Protocol::Udp => {
                    tasks.spawn(serve_datagrams(UdpSocket::from_std(socket.into())?, name.clone()))
                }
                _ => tasks.spawn(accept_connections(TcpListener::from_std(socket.into())?, name.clone())),
            };
        }
        Ok(Self(tasks))
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        RUNTIME.block_on(self.0.shutdown());
    }
}

fn listen(protocol: Protocol, port: u16) -> io::Result<socket2::Socket> {
    let open = |address: SocketAddr| traffic::socket(protocol, address).map(|socket| (socket, address));
    let (socket, address) =
        open((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|_| open((Ipv4Addr::UNSPECIFIED, port).into()))?;
    socket.set_nonblocking(true)?;
    socket.set_reuse_address(protocol != Protocol::Udp)?;
    socket.bind(&address.into())?;
    if protocol != Protocol::Udp {
        socket.listen(4096)?;
    }
    Ok(socket)
}

fn body(name: &str, client: SocketAddr, reached: SocketAddr, padding: usize) -> String {
    let reached = SocketAddr::new(reached.ip().to_canonical(), reached.port());
    format!(
        "{}\n{}",
        Response { name: name.into(), client: client.ip().to_canonical(), reached },
        " ".repeat(padding)
    )
}

async fn serve_datagrams(socket: UdpSocket, name: Arc<str>) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let (len, client) = socket.recv_from(&mut buffer).await?;
        let padding = buffer[..len].iter().rev().take_while(|&&byte| byte == b' ').count();
        _ = socket.send_to(body(&name, client, socket.local_addr()?, padding).as_bytes(), client).await;
    }
}

async fn accept_connections(listener: TcpListener, name: Arc<str>) -> io::Result<()> {
    let mut connections = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((stream, client)) => _ = connections.spawn(serve_connection(stream, client, name.clone())),
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
        while connections.try_join_next().is_some() {}
    }
}

async fn serve_connection(stream: TcpStream, client: SocketAddr, name: Arc<str>) -> io::Result<()> {
    let reached = stream.local_addr()?;
    let mut stream = BufReader::new(stream);
    loop {
        let mut head = String::new();
        while !head.ends_with("\n\r\n") && !head.ends_with("\n\n") {
            if (&mut stream).take(8192 - head.len() as u64).read_line(&mut head).await? == 0 {
                return Ok(());
            }
        }
        head.make_ascii_lowercase();
        let number = |after: &str| head.split_once(after)?.1.split_whitespace().next()?.parse::<u64>().ok();
        let mut request = (&mut stream).take(number("\ncontent-length:").unwrap_or(0).min(MAX_BODY_BYTES));
        let padding = tokio::io::copy(&mut request, &mut tokio::io::sink()).await?;
        if head.contains(" /reset ") {
            return socket2::SockRef::from(stream.get_ref()).set_linger(Some(Duration::ZERO));
        }
        if let Some(seconds) = number(" /after/") {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
        }
        let body = body(&name, client, reached, padding as usize);
        let length = body.len();
        let body = if head.starts_with("head ") { "" } else { &body };
        stream
            .write_all(
                format!(
                    "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: {length}\r\n\r\n{body}"
                )
                .as_bytes(),
            )
            .await?;
        if head.contains(" http/1.0") || head.contains("\nconnection: close") {
            return Ok(());
        }
    }
}
