//! Reads the kernel's counts of every network namespace, regularly and before each report.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use rustix::rand::{GetRandomFlags, getrandom};
use selvedge_api::flows::{FlowQuery, FlowReport};
use selvedge_dataplane::{FlowReader, open_flows};

use super::Batch;

const INTERVAL: Duration = Duration::from_secs(1);
/// Long enough to ask every node of a large cluster.
const TOKEN_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Collector(Arc<Shared>);

struct Shared {
    /// Why no flows are recorded, if none are.
    off_because: Option<String>,
    readers: Mutex<Vec<Weak<Mutex<FlowReader>>>>,
    /// Returns false once the agent has stopped.
    send: Box<dyn Fn(Batch) -> bool + Send + Sync>,
    /// When each was issued.
    tokens: Mutex<HashMap<String, Instant>>,
}

/// Its network namespace is read, and held, until it is dropped.
pub type Subscription = Arc<Mutex<FlowReader>>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Collector {
    pub fn start(is_wanted: bool, send: impl Fn(Batch) -> bool + Send + Sync + 'static) -> Result<Self> {
        let available =
            if is_wanted { FlowReader::check_available() } else { Err(anyhow!("its agent has --flows off")) };
        let off_because = available.err().map(|error| format!("{error:#}"));
        let this = Self(Arc::new(Shared {
            off_because,
            readers: Mutex::default(),
            send: Box::new(send),
            tokens: Mutex::default(),
        }));
        if this.is_on() {
            let collector = this.clone();
            thread::Builder::new().name("flows".into()).spawn(move || {
                while collector.collect(Batch::default()) {
                    thread::sleep(INTERVAL);
                }
            })?;
        }
        Ok(this)
    }

    pub fn is_on(&self) -> bool {
        self.0.off_because.is_none()
    }

    /// Adds the calling thread's network namespace.
    pub fn subscribe(&self) -> Result<Subscription> {
        let reader = Arc::new(Mutex::new(FlowReader::open()?));
        let mut readers = lock(&self.0.readers);
        readers.retain(|reader| reader.strong_count() > 0);
        readers.push(Arc::downgrade(&reader));
        Ok(reader)
    }

    /// Blocks until the loop has answered.
    pub fn report(&self, FlowQuery { after }: FlowQuery) -> Result<FlowReport> {
        if let Some(reason) = &self.0.off_because {
            return Err(anyhow!("it records no flows: {reason}"));
        }
        let open = if after.is_none() { open_flows()?.into_iter().collect() } else { Vec::new() };
        let (reply, response) = mpsc::sync_channel(1);
        self.collect(Batch { open, request: Some((after.unwrap_or_default(), reply)), ..Batch::default() });
        response.recv().context("its agent has stopped")
    }

    /// The lock is held until the batch is sent, so that no report overtakes an earlier reading.
    fn collect(&self, mut batch: Batch) -> bool {
        let readers = lock(&self.0.readers);
        for reader in readers.iter().filter_map(Weak::upgrade) {
            // It fails while the table is being replaced.
            if let Err(error) = lock(&reader).read(&mut batch.reading) {
                tracing::debug!("cannot read the flows: {error:#}");
            }
        }
        let is_empty =
            batch.reading.sightings.is_empty() && batch.reading.skipped == 0 && batch.request.is_none();
        is_empty || (self.0.send)(batch)
    }

    /// Only root can ask for a token. So another agent that is shown one knows that an operator is asking, and not a workload
    /// or a user whose connection has this node's address.
    pub fn issue_token(&self) -> Result<String> {
        let mut bytes = [0; 16];
        getrandom(&mut bytes, GetRandomFlags::empty())?;
        let (token, mut tokens) = (format!("{:032x}", u128::from_ne_bytes(bytes)), lock(&self.0.tokens));
        tokens.retain(|_, issued| issued.elapsed() < TOKEN_LIFETIME);
        tokens.insert(token.clone(), Instant::now());
        Ok(token)
    }

    pub fn has_issued(&self, token: &str) -> bool {
        lock(&self.0.tokens).get(token).is_some_and(|issued| issued.elapsed() < TOKEN_LIFETIME)
    }
}
