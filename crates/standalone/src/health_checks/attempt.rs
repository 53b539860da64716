//! One attempt of a health check, over TCP or HTTP.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    pin::{Pin, pin},
    task::{self, Poll},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use hyper::{
    Request, StatusCode,
    client::conn::http1,
    header::{CONNECTION, HOST, USER_AGENT},
};
use hyper_util::rt::TokioIo;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use selvedge_listener::descriptors::is_exhaustion;
use selvedge_model::Check;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf, copy, join, sink, split},
    net::{TcpSocket, TcpStream},
    time::timeout,
};

/// The printable characters that a check's path may contain, and a request's target may not.
const NOT_IN_URI: &AsciiSet = &CONTROLS.add(b'"').add(b'#').add(b'<').add(b'>').add(b'`');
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
        Ok(Err(error)) if error.root_cause().downcast_ref().is_some_and(is_exhaustion) => {
            return Outcome::NotRun(error);
        }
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
    let status = get(&mut stream, at, path).await?;
    Ok((stream, Some(status)))
}

/// Only the status matters, so malformed headers are tolerated and the body is not awaited.
async fn get(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    host: SocketAddr,
    path: &str,
) -> Result<StatusCode> {
    let request = Request::get(utf8_percent_encode(path, NOT_IN_URI).to_string())
        .header(HOST, host.to_string())
        .header(USER_AGENT, "selvedge")
        .header(CONNECTION, "close")
        .body(String::new())?;
    let (reader, writer) = split(stream);
    let (mut sender, connection) = http1::Builder::new()
        .title_case_headers(true)
        .ignore_invalid_headers_in_responses(true)
        .max_buf_size(MAX_READ)
        .handshake(TokioIo::new(join(ReadAfterRequest { reader, has_yielded: false }, writer)))
        .await?;
    let mut response = pin!(sender.send_request(request));
    let response = tokio::select! {
        response = &mut response => response,
        // The connection leaves its outcome with the response.
        _ = connection.without_shutdown() => response.await,
    };
    Ok(response.context("no HTTP response")?.status())
}

/// Lets hyper write the request before its first read. It rejects a response that comes earlier, as one from `nc -l` does.
struct ReadAfterRequest<R> {
    reader: R,
    has_yielded: bool,
}

impl<R: AsyncRead + Unpin> AsyncRead for ReadAfterRequest<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.has_yielded, true) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Pin::new(&mut self.reader).poll_read(context, buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the status and the request, for a server that has responded before the request is sent.
    async fn get_from(response: &str, path: &str) -> (Result<StatusCode>, String) {
        let (client, mut server) = tokio::io::duplex(4096);
        server.write_all(response.as_bytes()).await.unwrap();
        let status = get(client, ([10, 32, 0, 2], 80).into(), path).await;
        let mut request = String::new();
        server.read_to_string(&mut request).await.unwrap();
        (status, request)
    }

    #[tokio::test]
    async fn a_minimal_server_that_responds_at_once_is_understood() {
        for response in ["HTTP/1.0 204 OK\n\n", "HTTP/1.1 204\r\nnot a header\r\n\r\n"] {
            assert_eq!(get_from(response, "/").await.0.unwrap(), 204, "{response:?}");
        }
        assert!(get_from("SSH-2.0-OpenSSH_9.2\r\n", "/").await.0.is_err());
    }

    #[tokio::test]
    async fn every_path_that_a_check_may_have_is_sent() {
        let printable = String::from_iter('!'..='~');
        for path in [format!("/{}", printable.replace('?', "")), format!("/?{printable}")] {
            let (status, request) = get_from("HTTP/1.1 200 OK\r\n\r\n", &path).await;
            assert_eq!(status.unwrap(), 200);
            let sent = request.split(' ').nth(1).unwrap();
            assert_eq!(percent_encoding::percent_decode_str(sent).decode_utf8().unwrap(), path);
        }
    }
}
