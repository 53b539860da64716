//! A key-value store with one revision counter, compare-and-swap, and a feed of commits.
//!
//! The records are in a local file or in [etcd]. With etcd, each server reads from a copy in its memory.

mod damaged;
mod etcd;
mod file;
mod records;

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, Weak},
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, anyhow};
use selvedge_metrics::Timer;
use selvedge_model::Timestamp;
use selvedge_protocol::{
    Position, Record,
    feed::{EncodedUpdate, Feed, Subscription},
    record::Key,
};
use tokio::sync::watch;

pub use self::{
    damaged::Damaged,
    etcd::Etcd,
    records::{Expected, ReadView, Writes},
};
use self::{
    etcd::{Log, NextCommits},
    records::Records,
};
use crate::mutex::lock;

/// A watcher that falls further behind than this gets a snapshot.
const FEED_BACKLOG: usize = 256;
/// If etcd has not responded for this long, the server ends its watches, so that nodes move to other servers. An
/// etcd election takes less time.
const ETCD_UNREACHABLE_AFTER: Duration = Duration::from_secs(5);

const REOPEN_ATTEMPTS: usize = 20;

pub enum Location {
    File(PathBuf),
    Etcd(Etcd),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Etcd(etcd) => etcd.fmt(f),
        }
    }
}

impl Location {
    /// Moves a damaged store out of the way, and returns where it is now.
    pub fn set_aside(&self) -> Result<String> {
        let suffix = format!("damaged-{}", Timestamp::from(SystemTime::now()).0);
        match self {
            Self::File(path) => Ok(file::set_aside(path, &suffix)?.display().to_string()),
            Self::Etcd(etcd) => Log::connect(etcd)?.set_aside(&suffix),
        }
    }
}

pub struct Store {
    /// None after a failed write, until the file can be opened again.
    records: RwLock<Option<Records>>,
    backing: Backing,
    /// Locked from before a commit until the commit is published, so that the feed is in order.
    feed: Mutex<Feed>,
    /// Serializes the retries of transactions that have had a conflict.
    retry_lock: Mutex<()>,
    /// Why reads may be out of date. None while the store is healthy.
    pub failure: watch::Sender<Option<String>>,
    pub commits: Timer,
}

enum Backing {
    File(PathBuf),
    Etcd(Log),
    Memory,
}

impl Store {
    /// Opens the store. If it is missing or has no records, `may_be_empty` is called before anything is written, and
    /// can refuse.
    pub fn open(location: &Location, may_be_empty: impl FnOnce() -> Result<()>) -> Result<Arc<Self>> {
        match location {
            Location::File(path) => {
                if let Some(records) = file::open(path)?
                    && !records.read()?.is_empty()?
                {
                    return Ok(Self::new(records, Backing::File(path.clone())));
                }
                may_be_empty()?;
                Ok(Self::new(file::create(path)?, Backing::File(path.clone())))
            }
            Location::Etcd(etcd) => {
                let log = Log::connect(etcd)?;
                let mut may_be_empty = Some(may_be_empty);
                let mut ask_once = || may_be_empty.take().map_or(Ok(()), |ask| ask());
                if !log.exists()? {
                    ask_once()?;
                    log.create()?;
                }
                let store = Self::new(copy_of(&log)?, Backing::Etcd(log));
                store.follow_etcd()?;
                if store.read()?.is_empty()? {
                    ask_once()?;
                }
                Ok(store)
            }
        }
    }

    /// An empty store that is private to this process.
    pub fn in_memory() -> Result<Arc<Self>> {
        Ok(Self::new(Records::in_memory(0)?, Backing::Memory))
    }

    fn new(records: Records, backing: Backing) -> Arc<Self> {
        let commits = Timer::new(
            "server_commit_duration_seconds",
            "Time from the start of a write until it is stored.",
        );
        Arc::new(Self {
            records: RwLock::new(Some(records)),
            backing,
            feed: Mutex::new(Feed::new(FEED_BACKLOG)),
            retry_lock: Mutex::default(),
            failure: watch::Sender::default(),
            commits,
        })
    }

    fn follow_etcd(self: &Arc<Self>) -> Result<()> {
        if let Backing::Etcd(log) = &self.backing {
            self.refresh()?;
            log.check_for_gap()?;
            let followed = Arc::downgrade(self);
            let watched = Arc::downgrade(self);
            let failure = Arc::new(Mutex::new(None));
            let failed = failure.clone();
            thread::Builder::new().name("follower".into()).spawn(move || follow(&followed, &failed))?;
            thread::Builder::new().name("watchdog".into()).spawn(move || monitor_etcd(&watched, &failure))?;
        }
        Ok(())
    }

    /// Whether other servers may use the same store.
    pub fn is_shared(&self) -> bool {
        matches!(self.backing, Backing::Etcd(_))
    }

    pub fn read(&self) -> Result<ReadView> {
        self.with_records(Records::read)
    }

    fn with_records<T>(&self, work: impl FnOnce(&Records) -> Result<T>) -> Result<T> {
        if let Some(records) = &*self.records.read().unwrap_or_else(PoisonError::into_inner) {
            return work(records);
        }
        let mut records = self.records.write().unwrap_or_else(PoisonError::into_inner);
        if let (None, Backing::File(path)) = (&*records, &self.backing) {
            *records = file::open(path)?;
        }
        work(records.as_ref().context("the store's file is gone")?)
    }

    /// Catches up with etcd, so that [`read`](Self::read) includes every write that any server has acknowledged.
    pub fn refresh(&self) -> Result<()> {
        let Backing::Etcd(log) = &self.backing else { return Ok(()) };
        self.catch_up(log, &mut *self.lock_feed_if_reachable()?)
    }

    /// Locks the feed, unless etcd is unreachable. The check is repeated after locking, so that queued callers do
    /// not each wait for etcd to time out.
    fn lock_feed_if_reachable(&self) -> Result<MutexGuard<'_, Feed>> {
        let check = || self.failure.borrow().clone().map_or(Ok(()), |reason| Err(anyhow!(reason)));
        let feed = check().map(|()| lock(&self.feed))?;
        check().map(|()| feed)
    }

    /// Subscribes to every commit that a later [`read`](Self::read) does not include. It may block on the disk.
    pub fn subscribe(&self) -> Subscription {
        lock(&self.feed).subscribe()
    }

    pub fn lock_retries(&self) -> MutexGuard<'_, ()> {
        lock(&self.retry_lock)
    }

    /// Writes atomically, and returns once the write is on disk. `expected` describes what was read at position
    /// `at`. Returns None if any of that has changed.
    pub fn swap(&self, at: Position, expected: &Expected, writes: Writes) -> Result<Option<Position>> {
        let start = Instant::now();
        let mut feed = self.lock_feed_if_reachable()?;
        let mut staged = None;
        loop {
            let view = self.read()?;
            let now = view.position;
            if now != at && !(now.has_reached(at) && view.matches(expected)?) {
                return Ok(None);
            }
            drop(view);
            match &self.backing {
                Backing::Etcd(log) if !log.append(&writes, &mut staged)? => self.catch_up(log, &mut feed)?,
                _ => {
                    let committed = self.commit(&mut feed, now.revision + 1, writes);
                    self.commits.observe(start.elapsed());
                    return committed.map(Some);
                }
            }
        }
    }

    fn catch_up(&self, log: &Log, feed: &mut Feed) -> Result<()> {
        loop {
            match log.read_next()? {
                NextCommits::None => return Ok(()),
                NextCommits::Commits(commits) => {
                    for (revision, writes) in commits {
                        self.commit(feed, revision, writes)?;
                    }
                }
                NextCommits::Lost => {
                    tracing::warn!(
                        "etcd no longer has what this server last read, so it reads everything again"
                    );
                    let copy = copy_of(log)?;
                    *self.records.write().unwrap_or_else(PoisonError::into_inner) = Some(copy);
                    // Watchers start over, since revisions compare only within one run.
                    feed.reset();
                }
            }
        }
    }

    /// Reopens the file, because redb refuses all work after an error such as a full disk. If the file is still at
    /// position `before`, watches continue undisturbed.
    fn reopen(&self, path: &Path, feed: &mut Feed, before: Position) {
        let mut records = self.records.write().unwrap_or_else(PoisonError::into_inner);
        *records = None;
        // The file stays locked while anyone is still reading it.
        *records = (0..REOPEN_ATTEMPTS)
            .find_map(|_| file::open(path).inspect_err(|_| thread::sleep(Duration::from_millis(10))).ok())
            .flatten();
        if !records.as_mut().is_some_and(|records| records.resume(before)) {
            feed.reset();
        }
    }

    /// See [`Records::seal`]. It waits for the disk twice, so call it when the store is quiet.
    pub fn seal(&self) -> Result<()> {
        let Backing::File(path) = &self.backing else { return Ok(()) };
        let mut feed = lock(&self.feed);
        let before = self.read()?.position;
        self.with_records(Records::seal).inspect_err(|_| self.reopen(path, &mut feed, before))
    }

    fn commit(&self, feed: &mut Feed, revision: u64, writes: Writes) -> Result<Position> {
        let before = self.read()?.position;
        let written = self.with_records(|records| records.write(revision, &writes));
        if let (Err(_), Backing::File(path)) = (&written, &self.backing) {
            self.reopen(path, feed, before);
        }
        let position = written.context("cannot write to the store")?;

        let watched = writes.into_iter().filter(|(key, _)| Key::parse(key).is_some());
        let records = watched.map(|(key, value)| Record { key, value }).collect();
        feed.publish(EncodedUpdate::changes(position, revision - 1, records));
        Ok(position)
    }
}

/// Builds an in-memory copy of the records as of the last checkpoint in etcd.
fn copy_of(log: &Log) -> Result<Records> {
    let (id, revision, writes) = log.rewind()?;
    let records = Records::in_memory(id)?;
    records.write(revision, &writes)?;
    Ok(records)
}

/// Since when catching up with etcd has been failing, and the last error.
type Failure = Mutex<Option<(Instant, String)>>;

/// Applies other servers' commits, and writes checkpoints to keep the log short.
fn follow(store: &Weak<Store>, failure: &Failure) {
    while let Some(store) = store.upgrade() {
        let Backing::Etcd(log) = &store.backing else { return };
        log.wait_for_change();
        let result = store.catch_up(log, &mut lock(&store.feed));
        match result {
            Ok(()) => *lock(failure) = None,
            Err(reason) => {
                lock(failure).get_or_insert((Instant::now(), String::new())).1 = format!("{reason:#}")
            }
        }
        if log.needs_checkpoint()
            && let Err(error) = store.read().and_then(|view| log.checkpoint(&view))
        {
            tracing::warn!("cannot write a checkpoint: {error:#}");
        }
    }
}

/// Sets the store's `failure` while etcd is unreachable. It has its own thread, because all others may be blocked on
/// etcd.
fn monitor_etcd(store: &Weak<Store>, failure: &Failure) {
    while let Some(store) = store.upgrade() {
        let Backing::Etcd(log) = &store.backing else { return };
        let mut failures = [log.outage(), lock(failure).clone()].into_iter().flatten();
        let reason =
            failures.find(|(since, _)| since.elapsed() >= ETCD_UNREACHABLE_AFTER).map(|(_, reason)| reason);
        store.failure.send_if_modified(|old| {
            match (&old, &reason) {
                (None, Some(reason)) => tracing::error!("{reason}"),
                (Some(_), None) => tracing::info!("etcd answers again"),
                _ => return false,
            }
            *old = reason;
            true
        });
        drop(store);
        thread::sleep(ETCD_UNREACHABLE_AFTER / 20);
    }
}
