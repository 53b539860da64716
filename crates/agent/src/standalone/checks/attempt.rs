//! One attempt of a health check, over TCP or HTTP.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use selvedge_listener::descriptors::is_exhaustion;
use selvedge_model::Check;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy, sink},
    net::{TcpSocket, TcpStream},
    time::timeout,
};

const MOST_READ: u64 = 64 << 10;
/// How long a server gets to close the connection in order, unless the check's timeout is short.
const CLOSING: Duration = Duration::from_millis(100);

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
    let (mut stream, line) = match timeout(check.timeout, exchange(check, socket, at)).await {
        Ok(Ok(answered)) => answered,
        Ok(Err(error)) if error.downcast_ref().is_some_and(is_exhaustion) => return Outcome::NotRun(error),
        Ok(Err(error)) => return Outcome::Failed(error),
        Err(_) => return Outcome::Failed(anyhow!("no answer in {:?}", check.timeout)),
    };
    // Servers log a reset, so each gets a moment to end in order.
    _ = timeout(CLOSING.min(check.timeout / 2), copy(&mut (&mut stream).take(MOST_READ), &mut sink())).await;
    _ = stream.shutdown().await;
    match check.path.as_ref().map(|path| judge(path, &line)) {
        Some(Err(error)) => Outcome::Failed(error),
        Some(Ok(())) | None => Outcome::Passed,
    }
}

fn open(from: IpAddr) -> io::Result<TcpSocket> {
    let socket = if from.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.bind(SocketAddr::new(from, 0))?;
    // A connection that the server leaves open is reset, or a drain would wait for it.
    socket.set_zero_linger()?;
    Ok(socket)
}

/// Returns the connection, and for HTTP the first line of the answer.
async fn exchange(
    check: &Check,
    socket: TcpSocket,
    at: SocketAddr,
) -> Result<(BufReader<TcpStream>, Vec<u8>)> {
    let stream = socket.connect(at).await.with_context(|| format!("cannot connect to {at}"))?;
    let (mut stream, mut line) = (BufReader::new(stream), Vec::new());
    if let Some(path) = &check.path {
        let request =
            format!("GET {path} HTTP/1.1\r\nHost: {at}\r\nUser-Agent: selvedge\r\nConnection: close\r\n\r\n");
        stream.write_all(request.as_bytes()).await?;
        (&mut stream).take(MOST_READ).read_until(b'\n', &mut line).await?;
    } else {
        _ = stream.shutdown().await;
    }
    Ok((stream, line))
}

fn judge(path: &str, status_line: &[u8]) -> Result<()> {
    let line = String::from_utf8_lossy(status_line);
    let status = line.strip_prefix("HTTP/").and_then(|rest| rest.split_whitespace().nth(1)?.parse().ok());
    let status: u16 = status.context("the answer is not HTTP")?;
    ensure!((200..400).contains(&status), "the status of {path} is {status}");
    Ok(())
}
