//! Reads the host's firewall on request. A thread can also follow its changes.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_firewall::{InputPolicy, Reader, Ruleset, Summary, nat_exemptions};
use selvedge_model::FlowMatch;

use super::xtables_lock;

/// For the changes that the kernel does not announce.
const POLL_INTERVAL: Duration = Duration::from_millis(750);
/// A program's changes are gathered for this long, so that they are not read in the middle of a reload.
const DEBOUNCE: Duration = Duration::from_millis(100);
/// Rules that show no sign of a change are read again after this multiple of the time that reading them took.
const IDLE_FACTOR: u32 = 100;

/// Where published ports do not depend on the rules, the thread rests for this multiple of the time that a read took.
const LEISURELY_FACTOR: u32 = 20;

pub type Waker = Arc<dyn Fn() + Send + Sync>;

#[derive(Default)]
pub struct Snapshot {
    pub ruleset: Ruleset,
    /// Accepts everything where published ports do not obey the input rules.
    pub input: InputPolicy,
    pub nat_exemptions: Vec<FlowMatch>,
}

#[derive(Clone, Default)]
pub struct Reading {
    /// The last rules that could be read.
    pub snapshot: Arc<Snapshot>,
    /// Why there is no newer one, if the last attempt failed.
    pub failure: Option<String>,
}

pub struct Watcher {
    waker: Waker,
    shared: Arc<Shared>,
    /// Wakes the thread.
    changes: Option<SyncSender<()>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    /// The newest result that the loop has not taken. It has its own lock, so that no update waits for a read.
    result: Mutex<Option<Reading>>,
    /// Whether nftables has announced a change since the thread last woke.
    is_announced: AtomicBool,
}

#[derive(Default)]
struct State {
    reader: Option<Reader>,
    evaluates_input: bool,
    reads_source_nat: bool,
    snapshot: Arc<Snapshot>,
    failure: Option<String>,
    /// The last rules that were read, with the error, if they were too complex to evaluate. That is costly to find out again.
    too_complex: Option<(Ruleset, String)>,
    /// The nftables generation just before the last read.
    generation: Option<u32>,
    summary: Summary,
    /// When volatile rules are read again, or a failed read is retried.
    next_read: Option<Instant>,
}

impl Watcher {
    pub fn new(waker: Waker) -> Self {
        Self { waker, shared: Arc::default(), changes: None }
    }

    pub fn notify(&self) {
        if let Some(changes) = &self.changes {
            self.shared.is_announced.store(true, Relaxed);
            // If the queue is full, the thread is about to wake.
            _ = changes.try_send(());
        }
    }

    pub fn take(&self) -> Option<Reading> {
        lock(&self.shared.result).take()
    }

    /// Afterwards, [`take`](Self::take) has any change up to now.
    pub fn read_now(&mut self, filters_input: bool, masquerades: bool) {
        let mut state = lock(&self.shared.state);
        state.evaluates_input = filters_input;
        let generation = state.reader.as_mut().and_then(|reader| reader.generation().ok());
        if std::mem::replace(&mut state.reads_source_nat, masquerades) != masquerades
            || generation.is_none()
            || generation != state.generation
            || state.next_read.is_some()
            || state.has_changed()
        {
            self.shared.read(&mut state);
        }
    }

    /// Starts the thread, unless it is running.
    pub fn follow(&mut self) {
        if self.changes.is_none() {
            let (changes, inbox) = mpsc::sync_channel(1);
            let (shared, waker) = (self.shared.clone(), self.waker.clone());
            if let Err(error) = xtables_lock::watch(changes.clone()) {
                tracing::debug!("iptables-legacy is only polled: {error}");
            }
            match thread::Builder::new()
                .name("host-firewall".into())
                .spawn(move || shared.watch(&inbox, waker))
            {
                Ok(_) => self.changes = Some(changes),
                Err(error) => tracing::error!("cannot watch the host's firewall: {error}"),
            }
        }
    }
}

impl Shared {
    fn watch(&self, changes: &Receiver<()>, wake: Waker) {
        loop {
            if changes.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Disconnected) {
                return;
            }
            let is_announced = self.is_announced.load(Relaxed);
            if is_announced {
                thread::sleep(DEBOUNCE);
                self.is_announced.store(false, Relaxed);
            }
            let (mut state, began) = (lock(&self.state), Instant::now());
            let is_due =
                is_announced || state.next_read.is_some_and(|at| at <= Instant::now()) || state.has_changed();
            if is_due && self.read(&mut state) {
                wake();
            }
            let rest = if state.evaluates_input { 1 } else { LEISURELY_FACTOR };
            drop(state);
            // A program that never stops changing a large ruleset must not keep this thread busy all the time.
            if is_due {
                thread::sleep(rest * began.elapsed());
            }
        }
    }

    /// Returns whether the result differs from the last.
    fn read(&self, state: &mut State) -> bool {
        let (began, before) = (Instant::now(), state.snapshot.clone());
        let failure = match state.read() {
            Ok(()) => state.too_complex.as_ref().map(|(_, error)| error.clone()),
            Err(error) => {
                state.next_read = Some(Instant::now() + 10 * began.elapsed());
                Some(format!("{error:#}"))
            }
        };
        let has_changed = !Arc::ptr_eq(&before, &state.snapshot) || failure != state.failure;
        if has_changed {
            *lock(&self.result) =
                Some(Reading { snapshot: state.snapshot.clone(), failure: failure.clone() });
        }
        state.failure = failure;
        has_changed
    }
}

impl State {
    /// Whether iptables-legacy or an IP set has visibly changed.
    fn has_changed(&mut self) -> bool {
        self.reader
            .as_mut()
            .is_some_and(|reader| reader.summary().is_ok_and(|summary| summary != self.summary))
    }

    fn read(&mut self) -> Result<()> {
        let reader = match &mut self.reader {
            Some(reader) => reader,
            none => none.insert(Reader::open()?),
        };
        reader.reads_source_nat = self.reads_source_nat;
        (self.generation, self.summary) = (Some(reader.generation()?), reader.summary()?);
        let (began, ruleset) = (Instant::now(), reader.read()?);
        self.next_read = reader.is_volatile().then(|| began + IDLE_FACTOR * began.elapsed());
        self.too_complex.take_if(|(old, _)| *old != ruleset);
        if ruleset != self.snapshot.ruleset && self.too_complex.is_none() {
            let input =
                if self.evaluates_input { InputPolicy::new(&ruleset) } else { Ok(InputPolicy::default()) };
            match input.and_then(|input| Ok((input, nat_exemptions(&ruleset)?))) {
                Ok((input, nat_exemptions)) => {
                    self.snapshot = Arc::new(Snapshot { ruleset, input, nat_exemptions })
                }
                Err(error) => self.too_complex = Some((ruleset, format!("{error:#}"))),
            }
        }
        Ok(())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
