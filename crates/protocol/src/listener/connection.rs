//! A TCP connection that the listener can still close after handing it to TLS and HTTP/2.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
    time::{Instant, Sleep, sleep},
};
use tonic::transport::server::{Connected, TcpConnectInfo};

/// Closes a silent connection. HTTP/2 pings start only after the client's preface, so they cannot detect a client
/// that never sends one.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(20);

type CloseCondition = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Once the close condition has completed, every read and write fails, which makes the connection's owner drop it.
pub struct Connection {
    stream: TcpStream,
    /// The close condition. None once it has completed.
    close_condition: Option<CloseCondition>,
    silence: Pin<Box<Sleep>>,
    _descriptor: OwnedSemaphorePermit,
}

impl Connection {
    pub fn new(
        stream: TcpStream,
        descriptor: OwnedSemaphorePermit,
        close_condition: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        _ = stream.set_nodelay(true);
        let silence = Box::pin(sleep(SILENCE_TIMEOUT));
        Self { stream, close_condition: Some(Box::pin(close_condition)), silence, _descriptor: descriptor }
    }

    /// Replaces the close condition, and drops the previous one.
    pub fn close_when(&mut self, close_condition: impl Future<Output = ()> + Send + 'static) {
        self.close_condition = Some(Box::pin(close_condition));
    }

    fn check_open(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        self.close_condition.take_if(|close_condition| close_condition.as_mut().poll(context).is_ready());
        if self.close_condition.is_some() { Ok(()) } else { Err(io::ErrorKind::ConnectionAborted.into()) }
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.check_open(context)?;
        if let Poll::Ready(read) = Pin::new(&mut self.stream).poll_read(context, buffer) {
            self.silence.as_mut().reset(Instant::now() + SILENCE_TIMEOUT);
            return Poll::Ready(read);
        }
        ready!(self.silence.as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.check_open(context)?;
        if let Poll::Ready(written) = Pin::new(&mut self.stream).poll_write_vectored(context, slices) {
            return Poll::Ready(written);
        }
        // HTTP/2 stops reading while it cannot write, so this is where a client that does not read times out.
        ready!(self.silence.as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl Connected for Connection {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        self.stream.connect_info()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::{io::AsyncReadExt, sync::Semaphore};

    use super::*;

    /// A socket pair stands in for TCP, so that the test needs no network.
    fn connect(close_condition: impl Future<Output = ()> + Send + 'static) -> (Connection, socket2::Socket) {
        let (near, far) =
            socket2::Socket::pair(socket2::Domain::UNIX, socket2::Type::STREAM.nonblocking(), None).unwrap();
        let descriptor = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
        (Connection::new(TcpStream::from_std(near.into()).unwrap(), descriptor, close_condition), far)
    }

    #[tokio::test]
    async fn a_waiting_read_fails_after_silence_or_when_told_to() {
        let (mut silent, _client) = connect(std::future::pending());
        silent.silence.as_mut().reset(Instant::now() + Duration::from_millis(10));
        assert_eq!(silent.read_u8().await.unwrap_err().kind(), io::ErrorKind::TimedOut);

        let (mut evicted, _client) = connect(sleep(Duration::from_millis(10)));
        for _ in 0..2 {
            assert_eq!(evicted.read_u8().await.unwrap_err().kind(), io::ErrorKind::ConnectionAborted);
        }
    }
}
