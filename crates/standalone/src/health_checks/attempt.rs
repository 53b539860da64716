//! One attempt of a health check, over TCP or HTTP.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use hyper::{
    Request, StatusCode,
    client::conn::http1,
    header::{CONNECTION, HOST, USER_AGENT},
};
use hyper_util::rt::TokioIo;
use selvedge_listener::descriptors::is_exhaustion;
use selvedge_model::Check;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, sink},
    net::{TcpSocket, TcpStream},
    time::timeout,
};

const MAX_READ: usize = 64 << 10;
/// How long a server gets to close the connection in order, unless the check's timeout is short.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);

pub enum Outcome {
    Passed,
    Failed(anyhow::Error),
    /// This node could not run the check, which says nothing about the workload.
    NotRun(anyhow::Error),
}

/// `from` is the node's gateway in the workload's subnet.
pub async fn run(check: &Check, from: Option<IpAddr>, at: SocketAddr) -> Outcome {
    let Some(from) = from else { return Outcome::Failed(anyhow!("its address is no longer this node's")) };
    let socket = match open(from) {
        Ok(socket) => socket,
        Err(error) => {
            return Outcome::NotRun(anyhow!(error).context(format!("cannot open a socket at {from}")));
        }
    };
    let (mut stream, status) = match timeout(check.timeout, exchange(check, socket, at)).await {
        Ok(Ok(answered)) => answered,
        Ok(Err(error)) if error.downcast_ref().is_some_and(is_exhaustion) => return Outcome::NotRun(error),
        Ok(Err(error)) => return Outcome::Failed(error),
        Err(_) => return Outcome::Failed(anyhow!("no answer in {:?}", check.timeout)),
    };
    // Servers log a reset, so each gets a moment to close the connection itself.
    _ = timeout(
        CLOSE_TIMEOUT.min(check.timeout / 2),
        copy(&mut (&mut stream).take(MAX_READ as u64), &mut sink()),
    )
    .await;
    _ = stream.shutdown().await;
    match check.path.as_ref().zip(status) {
        Some((path, status)) if !status.is_success() && !status.is_redirection() => {
            Outcome::Failed(anyhow!("the status of {path} is {}", status.as_u16()))
        }
        _ => Outcome::Passed,
    }
}

fn open(from: IpAddr) -> io::Result<TcpSocket> {
    let socket = if from.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.bind(SocketAddr::new(from, 0))?;
    // A connection that the server leaves open is reset, or a drain would wait for it.
    socket.set_zero_linger()?;
    Ok(socket)
}

/// Returns the connection, and for HTTP the response's status.
async fn exchange(
    check: &Check,
    socket: TcpSocket,
    at: SocketAddr,
) -> Result<(TcpStream, Option<StatusCode>)> {
    let mut stream = socket.connect(at).await.with_context(|| format!("cannot connect to {at}"))?;
    let Some(path) = &check.path else {
        _ = stream.shutdown().await;
        return Ok((stream, None));
    };
    let request = Request::get(path)
        .header(HOST, at.to_string())
        .header(USER_AGENT, "selvedge")
        .header(CONNECTION, "close")
        .body(String::new())?;
    let status = send(request, &mut stream).await.context("the answer is not HTTP")?;
    Ok((stream, Some(status)))
}

/// Only the status matters, so malformed headers are tolerated and the body is not awaited.
async fn send(request: Request<String>, stream: &mut TcpStream) -> hyper::Result<StatusCode> {
    let (mut sender, connection) = http1::Builder::new()
        .title_case_headers(true)
        .ignore_invalid_headers_in_responses(true)
        .max_buf_size(MAX_READ)
        .handshake(TokioIo::new(stream))
        .await?;
    let mut response = pin!(sender.send_request(request));
    let response = tokio::select! {
        response = &mut response => response,
        // The connection leaves its outcome with the response.
        _ = connection.without_shutdown() => response.await,
    };
    Ok(response?.status())
}
