//! Clients that keep calling while a test does something else.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use selvedge_lab::{Connection, Namespace, call, eventually};
use selvedge_model::Protocol;

use crate::bed::IO_TIMEOUT;

const MAX_CALLS: usize = 500_000;
const MAX_DURATION: Duration = Duration::from_secs(1200);
/// The minimum delay between calls. It keeps a client within the 28,000 ephemeral ports that it can use in a minute.
const MIN_INTERVAL: Duration = Duration::from_micros(2200);

#[derive(Default)]
pub struct Load {
    stopping: Arc<AtomicBool>,
    clients: Vec<(Arc<AtomicUsize>, JoinHandle<Result<()>>)>,
}

impl Load {
    /// Adds a client that opens a new connection for every call.
    pub fn calling(self, from: &Namespace, protocol: Protocol, to: SocketAddr) -> Self {
        self.client(from, to, move || call(protocol, to, IO_TIMEOUT).map(drop))
    }

    /// Adds a client that uses one connection throughout.
    pub fn holding(self, from: &Namespace, to: SocketAddr) -> Result<Self> {
        let mut connection = from.enter(|| Connection::open(Protocol::Tcp, None, to, IO_TIMEOUT))?;
        Ok(self.client(from, to, move || connection.round_trip().map(drop)))
    }

    /// Adds a client that runs `call` repeatedly.
    pub fn client(
        mut self,
        from: &Namespace,
        to: SocketAddr,
        mut call: impl FnMut() -> std::io::Result<()> + Send + 'static,
    ) -> Self {
        let from = from.clone();
        let stopping = self.stopping.clone();
        let done = Arc::new(AtomicUsize::new(0));
        let counted = done.clone();
        let start = Instant::now();
        let run = move || {
            while !stopping.load(Relaxed) {
                let number = counted.load(Relaxed);
                ensure!(
                    number < MAX_CALLS && start.elapsed() < MAX_DURATION,
                    "the load ran out before the test ended"
                );
                let began = Instant::now();
                call().with_context(|| {
                    format!(
                        "call {number} to {to} failed at {}",
                        humantime::format_rfc3339_millis(SystemTime::now())
                    )
                })?;
                counted.fetch_add(1, Relaxed);
                // On an emulated machine the clients would otherwise leave no time for the daemons.
                thread::sleep((5 * began.elapsed()).clamp(MIN_INTERVAL, 50 * MIN_INTERVAL));
            }
            Ok(())
        };
        self.clients.push((done, thread::spawn(move || from.enter(run))));
        self
    }

    /// Waits until every client has made `calls` more calls. Returns the error of the first call that failed.
    pub fn await_calls(&mut self, calls: usize) -> Result<()> {
        let goals: Vec<_> = self.clients.iter().map(|(done, _)| done.load(Relaxed) + calls).collect();
        for (index, goal) in goals.into_iter().enumerate() {
            let (done, client) = &self.clients[index];

            eventually(|| {
                (done.load(Relaxed) >= goal || client.is_finished())
                    .then_some(())
                    .context("a client is stuck")
            })?;
            if client.is_finished() {
                self.clients.remove(index).1.join().unwrap()?;
                bail!("a client stopped");
            }
        }
        Ok(())
    }

    /// Stops the clients. Fails if any call failed.
    pub fn finish(mut self) -> Result<()> {
        self.await_calls(10)?;
        self.stopping.store(true, Relaxed);
        self.clients.into_iter().try_for_each(|(_, client)| client.join().unwrap())
    }
}
