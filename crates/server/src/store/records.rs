//! Keys and values in redb, each with the revision that wrote it.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use redb::{
    Database, ReadOnlyTable, ReadableDatabase, ReadableTable, ReadableTableMetadata, TableDefinition,
    TableError, backends::InMemoryBackend,
};
use selvedge_protocol::{Position, random};

pub const FORMAT: u32 = 1;

/// Holds `format`, `id` and `revision`. Its shape never changes, so every release can read the format.
pub const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const RECORDS: TableDefinition<&str, (u64, &[u8])> = TableDefinition::new("records");

/// The cache size for a database that is in memory anyway.
const CACHE_BYTES: usize = 8 << 20;

/// New values by key. None deletes the key.
pub type Writes = BTreeMap<String, Option<Bytes>>;

pub struct Records {
    database: Database,
    id: u64,
    run: u64,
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
pub struct ReadView {
    records: ReadOnlyTable<&'static str, (u64, &'static [u8])>,
    pub position: Position,
}

impl Records {
    /// An empty in-memory database, to hold a copy of the store with this id.
    pub fn in_memory(id: u64) -> Result<Self> {
        Self::of(
            Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(InMemoryBackend::new())?,
            id,
        )
    }

    /// Initializes the database if it is new. An existing one is not written to, so that it can be opened on a full
    /// disk.
    pub fn of(database: Database, id_if_new: u64) -> Result<Self> {
        if database.begin_read()?.list_tables()?.next().is_none() {
            let write = database.begin_write()?;
            write.open_table(RECORDS)?;
            let mut meta = write.open_table(META)?;
            for (key, value) in [("format", FORMAT.into()), ("id", id_if_new), ("revision", 0)] {
                meta.insert(key, value)?;
            }
            drop(meta);
            write.commit()?;
        }
        let id = number(&database.begin_read()?.open_table(META)?, "id")?;
        Ok(Self { database, id, run: u64::from_ne_bytes(random()) })
    }

    pub fn read(&self) -> Result<ReadView> {
        let read = self.database.begin_read()?;
        let position = Position {
            store: self.id,
            run: self.run,
            revision: number(&read.open_table(META)?, "revision")?,
        };
        Ok(ReadView { records: read.open_table(RECORDS)?, position })
    }

    /// Continues an earlier run, if that run ended at the current revision. Returns whether it did.
    pub fn resume(&mut self, end: Position) -> bool {
        let fits = self.read().is_ok_and(|view| Position { run: end.run, ..view.position } == end);
        self.run = if fits { end.run } else { self.run };
        fits
    }

    /// Makes an empty two-phase commit. After a crash, redb treats a last commit that fails its checksums as
    /// unfinished, and silently rolls it back. After a two-phase commit, redb reports such damage instead.
    pub fn seal(&self) -> Result<()> {
        let mut write = self.database.begin_write()?;
        write.set_two_phase_commit(true);
        Ok(write.commit()?)
    }

    /// Writes atomically, and returns once the write is on disk.
    pub fn write(&self, revision: u64, writes: &Writes) -> Result<Position> {
        let write = self.database.begin_write()?;
        let mut meta = write.open_table(META)?;
        let mut records = write.open_table(RECORDS)?;
        meta.insert("revision", revision)?;
        for (key, value) in writes {
            match value {
                Some(value) => records.insert(key.as_str(), (revision, &value[..]))?,
                None => records.remove(key.as_str())?,
            };
        }
        drop((meta, records));
        write.commit()?;
        Ok(Position { store: self.id, run: self.run, revision })
    }
}

impl ReadView {
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.records.is_empty()?)
    }

    /// The value, with the revision that wrote it.
    pub fn get(&self, key: &str) -> Result<Option<(u64, Bytes)>> {
        Ok(self.records.get(key)?.map(|entry| (entry.value().0, Bytes::copy_from_slice(entry.value().1))))
    }

    /// Visits each key that begins with `prefix`, with its revision and value.
    pub fn scan(&self, prefix: &str, mut visit: impl FnMut(&str, u64, &[u8])) -> Result<()> {
        for entry in self.records.range(prefix..)? {
            let (key, value) = entry?;
            if !key.value().starts_with(prefix) {
                break;
            }
            visit(key.value(), value.value().0, value.value().1);
        }
        Ok(())
    }

    pub fn matches(&self, expected: &Expected) -> Result<bool> {
        for (key, revision) in &expected.keys {
            if self.records.get(key.as_str())?.map(|entry| entry.value().0) != *revision {
                return Ok(false);
            }
        }
        for (prefix, count) in &expected.counts {
            let mut found = 0;
            self.scan(prefix, |_, _, _| found += 1)?;
            if found != *count {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn number(meta: &impl ReadableTable<&'static str, u64>, key: &str) -> Result<u64> {
    Ok(meta.get(key)?.with_context(|| format!("the store has no {key}"))?.value())
}

pub fn check_format(database: &impl ReadableDatabase, path: &Path) -> Result<()> {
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
