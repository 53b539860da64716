//! Keys and values with one revision for the whole store, compare-and-swap, and a feed of what was committed.
//!
//! They are in a file, or else in [etcd], and each server then reads from a copy in its memory.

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
    records::{Expected, Reading, Writes},
};
use self::{
    etcd::{Log, Sequel},
    records::Records,
};
use crate::mutex::lock;

/// A watcher that falls further behind than this gets a snapshot.
const FEED_LENGTH: usize = 256;
/// A server that has not heard from etcd for this long sends its nodes to the others. An election is shorter.
const OUT_OF_TOUCH: Duration = Duration::from_secs(5);

const REOPENINGS: usize = 20;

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
    /// Locked from before a commit until it is announced, so that the feed is in order.
    feed: Mutex<Feed>,
    /// Transactions that have lost a race take turns.
    turn: Mutex<()>,
    /// Why what is read may be out of date.
    pub fault: watch::Sender<Option<String>>,
    pub commits: Timer,
}

enum Backing {
    File(PathBuf),
    Etcd(Log),
    Memory,
}

impl Store {
    /// If the store is missing or has no records, `may_be_empty` is asked before anything is written.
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
                let (log, mut may_be_empty) = (Log::connect(etcd)?, Some(may_be_empty));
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

    /// An empty one that nothing else can see.
    pub fn in_memory() -> Result<Arc<Self>> {
        Ok(Self::new(Records::in_memory(0)?, Backing::Memory))
    }

    fn new(records: Records, backing: Backing) -> Arc<Self> {
        let (feed, turn, fault) =
            (Mutex::new(Feed::new(FEED_LENGTH)), Mutex::default(), watch::Sender::default());
        let commits =
            Timer::new("server_commit_duration_seconds", "From asking to write until it is stored.");
        Arc::new(Self { records: RwLock::new(Some(records)), backing, feed, turn, fault, commits })
    }

    fn follow_etcd(self: &Arc<Self>) -> Result<()> {
        if let Backing::Etcd(log) = &self.backing {
            self.refresh()?;
            log.check_for_gap()?;
            let (followed, watched, failure) =
                (Arc::downgrade(self), Arc::downgrade(self), Arc::new(Mutex::new(None)));
            let failed = failure.clone();
            thread::Builder::new().name("follower".into()).spawn(move || follow(&followed, &failed))?;
            thread::Builder::new().name("watchdog".into()).spawn(move || judge_touch(&watched, &failure))?;
        }
        Ok(())
    }

    /// Whether other servers may have it too.
    pub fn is_shared(&self) -> bool {
        matches!(self.backing, Backing::Etcd(_))
    }

    pub fn read(&self) -> Result<Reading> {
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

    /// After this, [`read`](Self::read) has all that any server has acknowledged.
    pub fn refresh(&self) -> Result<()> {
        let Backing::Etcd(log) = &self.backing else { return Ok(()) };
        self.catch_up(log, &mut *self.feed_in_touch()?)
    }

    /// Those who queue here must not each wait for an etcd that is away.
    fn feed_in_touch(&self) -> Result<MutexGuard<'_, Feed>> {
        let check = || self.fault.borrow().clone().map_or(Ok(()), |why| Err(anyhow!(why)));
        let feed = check().map(|()| lock(&self.feed))?;
        check().map(|()| feed)
    }

    /// Hears of every commit that a later [`read`](Self::read) does not include. It may wait for the disk.
    pub fn subscribe(&self) -> Subscription {
        lock(&self.feed).subscribe()
    }

    pub fn take_turn(&self) -> MutexGuard<'_, ()> {
        lock(&self.turn)
    }

    /// Writes all or nothing, and returns once that is on disk. None if the store is no longer as `expected`, which is how
    /// it was `at` some position.
    pub fn swap(&self, at: Position, expected: &Expected, writes: Writes) -> Result<Option<Position>> {
        let start = Instant::now();
        let (mut feed, mut staged) = (self.feed_in_touch()?, None);
        loop {
            let reading = self.read()?;
            let now = reading.position;
            if now != at && !(now.has_reached(at) && reading.is_as(expected)?) {
                return Ok(None);
            }
            drop(reading);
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
            match log.sequel()? {
                Sequel::None => return Ok(()),
                Sequel::Commits(commits) => commits
                    .into_iter()
                    .try_for_each(|(revision, writes)| self.commit(feed, revision, writes).map(drop))?,
                Sequel::Lost => {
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

    /// redb does nothing more after an error, such as a full disk, until it is opened again. If the file is as it was
    /// `before`, watchers need not know.
    fn reopen(&self, path: &Path, feed: &mut Feed, before: Position) {
        let mut records = self.records.write().unwrap_or_else(PoisonError::into_inner);
        *records = None;
        // The file stays locked while anyone is still reading it.
        *records = (0..REOPENINGS)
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

/// As of etcd's last checkpoint.
fn copy_of(log: &Log) -> Result<Records> {
    let (id, revision, writes) = log.rewind()?;
    let records = Records::in_memory(id)?;
    records.write(revision, &writes)?;
    Ok(records)
}

/// Since when something has failed, and why it did last.
type Failure = Mutex<Option<(Instant, String)>>;

/// Takes in what other servers write, and keeps the log short.
fn follow(store: &Weak<Store>, failure: &Failure) {
    while let Some(store) = store.upgrade() {
        let Backing::Etcd(log) = &store.backing else { return };
        log.await_news();
        let result = store.catch_up(log, &mut lock(&store.feed));
        match result {
            Ok(()) => *lock(failure) = None,
            Err(why) => lock(failure).get_or_insert((Instant::now(), String::new())).1 = format!("{why:#}"),
        }
        if log.is_long()
            && let Err(error) = store.read().and_then(|reading| log.checkpoint(&reading))
        {
            tracing::warn!("cannot write a checkpoint: {error:#}");
        }
    }
}

/// On a thread of its own, since all others may be waiting for etcd.
fn judge_touch(store: &Weak<Store>, failure: &Failure) {
    while let Some(store) = store.upgrade() {
        let Backing::Etcd(log) = &store.backing else { return };
        let mut troubles = [log.silence(), lock(failure).clone()].into_iter().flatten();
        let fault = troubles.find(|(since, _)| since.elapsed() >= OUT_OF_TOUCH).map(|(_, why)| why);
        store.fault.send_if_modified(|old| {
            match (&old, &fault) {
                (None, Some(why)) => tracing::error!("{why}"),
                (Some(_), None) => tracing::info!("etcd answers again"),
                _ => return false,
            }
            *old = fault;
            true
        });
        drop(store);
        thread::sleep(OUT_OF_TOUCH / 20);
    }
}
