//! Runs each connection or request as a task that has a [`Slot`] and a deadline.

use std::{convert::Infallible, hash::Hash, io, net::IpAddr, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    time::{sleep, timeout},
};

use crate::{Slot, Slots};

/// The pause after a failed `accept`, which usually means that the process has no descriptor left.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A listening socket that can tell its clients apart.
pub trait Listener {
    type Stream;
    type Client;

    fn next(&self) -> impl Future<Output = io::Result<(Self::Stream, Self::Client)>> + Send;
}

/// A client is a source address.
impl Listener for TcpListener {
    type Stream = TcpStream;
    type Client = IpAddr;

    async fn next(&self) -> io::Result<(TcpStream, IpAddr)> {
        let (stream, peer) = self.accept().await?;
        Ok((stream, peer.ip().to_canonical()))
    }
}

/// A client is a process id. Only root and this process's own user are let in.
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

/// Clones share one capacity, so that several sockets can have one limit.
#[derive(Clone)]
pub struct Handlers<K> {
    slots: Slots<K>,
    deadline: Duration,
}

impl<K: Clone + Eq + Hash + Send + Sync + 'static> Handlers<K> {
    /// At most `capacity` tasks run at once, each for at most `deadline`.
    pub fn new(capacity: usize, deadline: Duration) -> Self {
        Self { slots: Slots::new(capacity), deadline }
    }

    /// Accepts connections until the future is dropped. Those that were accepted are then still served.
    pub async fn serve<L: Listener<Client = K>, F: Future<Output: Send> + Send + 'static>(
        &self,
        listener: &L,
        handle: impl Fn(L::Stream, Slot<K>) -> F,
    ) -> Infallible {
        loop {
            match listener.next().await {
                Ok((stream, client)) => self.spawn(client, |slot| handle(stream, slot)).await,
                Err(_) => sleep(ACCEPT_RETRY).await,
            }
        }
    }

    /// [Admits](Slots::admit) the client, and starts the task that `handle` returns.
    pub async fn spawn<F: Future<Output: Send> + Send + 'static>(
        &self,
        client: K,
        handle: impl FnOnce(Slot<K>) -> F,
    ) {
        let slot = self.slots.admit(client).await;
        let work = timeout(self.deadline, handle(slot.clone()));
        tokio::spawn(async move { _ = slot.run(work).await });
    }

    /// Returns when no task is running.
    pub async fn finish(&self) {
        while !self.slots.is_unused() {
            sleep(Duration::from_millis(5)).await;
        }
    }
}
