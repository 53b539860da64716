//! The accept loop of every TCP and Unix listener.

use std::{convert::Infallible, io, net::IpAddr, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    time::sleep,
};

/// The delay after a failed `accept`, which usually means that the process has no file descriptor left.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Accepts connections until the future is dropped, and passes each to `admit` together with its client.
///
/// The next connection is accepted only when `admit` has completed. So `admit` applies backpressure by waiting, and
/// must spawn a task to serve the connection.
pub async fn accept_loop<L: Listener, F: Future<Output = ()>>(
    listener: &L,
    mut admit: impl FnMut(L::Stream, L::Client) -> F,
) -> Infallible {
    let mut is_failing = false;
    loop {
        match listener.next().await {
            Ok((stream, client)) => {
                is_failing = false;
                admit(stream, client).await;
            }
            Err(error) => {
                if !is_failing {
                    tracing::warn!("cannot accept a connection: {error}");
                }
                is_failing = true;
                sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

/// A listening socket that identifies the client of each connection.
pub trait Listener {
    type Stream;
    type Client;

    fn next(&self) -> impl Future<Output = io::Result<(Self::Stream, Self::Client)>> + Send;
}

/// Clients are identified by source address.
impl Listener for TcpListener {
    type Stream = TcpStream;
    type Client = IpAddr;

    async fn next(&self) -> io::Result<(TcpStream, IpAddr)> {
        let (stream, peer) = self.accept().await?;
        Ok((stream, peer.ip().to_canonical()))
    }
}

/// Clients are identified by process id. Only root and this process's own user are accepted.
impl Listener for UnixListener {
    type Stream = UnixStream;
    type Client = i32;

    async fn next(&self) -> io::Result<(UnixStream, i32)> {
        loop {
            let (stream, _) = self.accept().await?;
            let peer = stream.peer_cred()?;
            if crate::bind::is_trusted(peer.uid()) {
                return Ok((stream, peer.pid().unwrap_or_default()));
            }
        }
    }
}
