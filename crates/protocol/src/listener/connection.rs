//! A TCP connection that can be ended from outside after it has been handed to TLS and HTTP/2.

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

/// HTTP/2's pings begin only after the client's preface, so they do not find a client that never sends one.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(20);

type Ending = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Once it is to end, every read and write fails, and that makes its owner drop it.
pub struct Connection {
    stream: TcpStream,
    /// None once it has completed.
    ending: Option<Ending>,
    silence: Pin<Box<Sleep>>,
    _descriptor: OwnedSemaphorePermit,
}

impl Connection {
    pub fn new(
        stream: TcpStream,
        descriptor: OwnedSemaphorePermit,
        ending: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        _ = stream.set_nodelay(true);
        let silence = Box::pin(sleep(SILENCE_TIMEOUT));
        Self { stream, ending: Some(Box::pin(ending)), silence, _descriptor: descriptor }
    }

    /// Replaces the earlier condition, which is dropped.
    pub fn close_when(&mut self, ending: impl Future<Output = ()> + Send + 'static) {
        self.ending = Some(Box::pin(ending));
    }

    fn check_open(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        self.ending.take_if(|ending| ending.as_mut().poll(context).is_ready());
        if self.ending.is_some() { Ok(()) } else { Err(io::ErrorKind::ConnectionAborted.into()) }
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
        // HTTP/2 stops reading while it cannot write, so a client that does not read is found here.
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
    fn connect(ending: impl Future<Output = ()> + Send + 'static) -> (Connection, socket2::Socket) {
        let (near, far) =
            socket2::Socket::pair(socket2::Domain::UNIX, socket2::Type::STREAM.nonblocking(), None).unwrap();
        let descriptor = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
        (Connection::new(TcpStream::from_std(near.into()).unwrap(), descriptor, ending), far)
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
