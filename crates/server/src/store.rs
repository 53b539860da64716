//! Keys and values in a redb file, with one revision for the whole store, compare-and-swap, and a feed of
//! what was committed.

use std::{
    collections::{BTreeMap, HashMap},
    fs::OpenOptions,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use prost::Message;
use redb::{
    Database, DatabaseError, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition, TableError,
};
use selvedge_protocol::{Position, Record, Update, random, record::Key};
use tokio::sync::broadcast;

const FORMAT: u32 = 1;

/// Holds `format`, `id` and `revision`. Its shape never changes, so every release can read the format.
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// Each value with the revision that wrote it.
const RECORDS: TableDefinition<&str, (u64, &[u8])> = TableDefinition::new("records");

/// A watcher that falls further behind than this gets a snapshot.
const FEED_LENGTH: usize = 256;
const CACHE_BYTES: usize = 64 << 20;

pub struct Store {
    database: Database,
    id: u64,
    run: u64,
    /// Locked from before a commit until it is announced, so that the feed is in order.
    feed: Mutex<broadcast::Sender<Arc<Commit>>>,
    /// Transactions that have lost a race take turns.
    turn: Mutex<()>,
}

pub struct Commit {
    pub revision: u64,
    /// An encoded [`Update`] with the watched records that it wrote.
    pub update: Bytes,
    /// Whether it deleted a node.
    pub removes_node: bool,
}

/// What must still be true for a write to go through.
#[derive(Default)]
pub struct Expected {
    /// The revision of each key, or None if it does not exist.
    pub keys: HashMap<String, Option<u64>>,
    /// How many keys begin with each prefix.
    pub counts: HashMap<String, usize>,
}

/// The store at one revision.
pub struct Reading {
    records: ReadOnlyTable<&'static str, (u64, &'static [u8])>,
    pub position: Position,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let explain = |error| match error {
            DatabaseError::DatabaseAlreadyOpen => {
                anyhow!("another server is using the store {}", path.display())
            }
            error => anyhow!(error).context(format!("cannot open the store {}", path.display())),
        };
        // Opening it to write would touch it. After a crash, though, it cannot be read before redb has rolled
        // back what was unfinished, which changes no record.
        if path.metadata().is_ok_and(|file| file.len() > 0) {
            match Database::builder().open_read_only(path) {
                Err(DatabaseError::RepairAborted) => {}
                opened => check_format(&opened.map_err(explain)?, path)?,
            }
        }
        let file =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
        let file = file.with_context(|| format!("cannot open the store {}", path.display()))?;
        let backend = redb::backends::FileBackend::new(file);
        let database =
            Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(backend).map_err(explain)?;
        check_format(&database, path)?;

        let write = database.begin_write()?;
        write.open_table(RECORDS)?;
        let mut meta = write.open_table(META)?;
        if meta.get("format")?.is_none() {
            for (key, value) in
                [("format", FORMAT.into()), ("id", u64::from_ne_bytes(random())), ("revision", 0)]
            {
                meta.insert(key, value)?;
            }
        }
        let id = number(&meta, "id")?;
        drop(meta);
        write.commit()?;
        let (feed, run) = (Mutex::new(broadcast::Sender::new(FEED_LENGTH)), u64::from_ne_bytes(random()));
        Ok(Self { database, id, run, feed, turn: Mutex::default() })
    }

    pub fn read(&self) -> Result<Reading> {
        let read = self.database.begin_read()?;
        let position = self.position(number(&read.open_table(META)?, "revision")?);
        Ok(Reading { records: read.open_table(RECORDS)?, position })
    }

    /// Hears of every commit that a later [`read`](Self::read) does not include. It may wait for the disk.
    pub fn subscribe(&self) -> broadcast::Receiver<Arc<Commit>> {
        self.feed.lock().unwrap_or_else(PoisonError::into_inner).subscribe()
    }

    pub fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes all or nothing, and returns once that is on disk. None if the store is no longer as `expected`.
    pub fn swap(
        &self,
        expected: &Expected,
        writes: BTreeMap<String, Option<Bytes>>,
    ) -> Result<Option<Position>> {
        let feed = self.feed.lock().unwrap_or_else(PoisonError::into_inner);
        let write = self.database.begin_write()?;
        let (mut meta, mut records) = (write.open_table(META)?, write.open_table(RECORDS)?);
        for (key, revision) in &expected.keys {
            if records.get(key.as_str())?.map(|entry| entry.value().0) != *revision {
                return Ok(None);
            }
        }
        for (prefix, count) in &expected.counts {
            let mut found = 0;
            scan(&records, prefix, |_, _, _| found += 1)?;
            if found != *count {
                return Ok(None);
            }
        }
        let after = number(&meta, "revision")?;
        let position = self.position(after + 1);
        meta.insert("revision", position.revision)?;
        for (key, value) in &writes {
            match value {
                Some(value) => records.insert(key.as_str(), (position.revision, &value[..]))?,
                None => records.remove(key.as_str())?,
            };
        }
        drop((meta, records));
        write.commit()?;

        let removes_node = writes
            .iter()
            .any(|(key, value)| value.is_none() && matches!(Key::parse(key), Some(Key::Node(_))));
        let watched = writes.into_iter().filter(|(key, _)| Key::parse(key).is_some());
        let records = watched.map(|(key, value)| Record { key, value }).collect();
        let update = Update { position: Some(position), after: Some(after), records }.encode_to_vec().into();
        _ = feed.send(Arc::new(Commit { revision: position.revision, update, removes_node }));
        Ok(Some(position))
    }

    fn position(&self, revision: u64) -> Position {
        Position { store: self.id, run: self.run, revision }
    }
}

impl Reading {
    /// The value, with the revision that wrote it.
    pub fn get(&self, key: &str) -> Result<Option<(u64, Bytes)>> {
        Ok(self.records.get(key)?.map(|entry| (entry.value().0, Bytes::copy_from_slice(entry.value().1))))
    }

    /// Visits each key that begins with `prefix`, with its revision and value.
    pub fn scan(&self, prefix: &str, visit: impl FnMut(&str, u64, &[u8])) -> Result<()> {
        scan(&self.records, prefix, visit)
    }
}

fn scan(
    records: &impl ReadableTable<&'static str, (u64, &'static [u8])>,
    prefix: &str,
    mut visit: impl FnMut(&str, u64, &[u8]),
) -> Result<()> {
    for entry in records.range(prefix..)? {
        let (key, value) = entry?;
        if !key.value().starts_with(prefix) {
            break;
        }
        visit(key.value(), value.value().0, value.value().1);
    }
    Ok(())
}

fn number(meta: &impl ReadableTable<&'static str, u64>, key: &str) -> Result<u64> {
    Ok(meta.get(key)?.with_context(|| format!("the store has no {key}"))?.value())
}

fn check_format(database: &impl ReadableDatabase, path: &Path) -> Result<()> {
    let read = database.begin_read()?;
    match read.open_table(META) {
        Err(TableError::TableDoesNotExist(_)) => {
            ensure!(read.list_tables()?.next().is_none(), "{} is another program's database", path.display());
            Ok(())
        }
        meta => selvedge_files::check_format(
            path,
            number(&meta?, "format")?.try_into().unwrap_or(u32::MAX),
            FORMAT,
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_store_is_refused_and_keeps_every_byte() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("store.redb");
        let store = Store::open(&path).unwrap();
        let write = store.database.begin_write().unwrap();
        write.open_table(META).unwrap().insert("format", u64::from(FORMAT) + 1).unwrap();
        write.commit().unwrap();
        drop(store);

        let before = std::fs::read(&path).unwrap();
        let error = Store::open(&path).err().unwrap().to_string();
        assert!(error.contains("format version 2"), "{error}");
        assert!(std::fs::read(&path).unwrap() == before);
    }

    #[test]
    fn a_file_that_is_no_store_is_left_alone() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("notes.txt");
        std::fs::write(&path, "my notes").unwrap();
        assert!(Store::open(&path).is_err());
        assert_eq!(std::fs::read(&path).unwrap(), b"my notes");
    }
}
