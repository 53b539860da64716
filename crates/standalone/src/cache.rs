//! Caches the last state that the node received, so that it can start while no server is reachable.
//!
//! The file is a line with the format version, a snapshot, and the updates since, each with its length and
//! checksum. An update is written before the kernel sees it, so a restarted agent never programs an
//! older state. It is not flushed: a power cut loses the kernel's state too, and a torn end is ignored.
//!
//! When an update cannot be written, the file is out of date and must not be read again, so it is removed. Its content
//! is kept in memory until there is room for it.

use std::{
    collections::BTreeMap,
    fs::{File, OpenOptions},
    io::Write,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};
use prost::Message;
use selvedge_files::deferred::RETRY_PERIOD;
use selvedge_protocol::{Position, Record, Update, check_order};

const FORMAT: u32 = 1;
const HEADER: &str = "selvedge cache ";
/// Updates are folded into the snapshot when they are larger than both the snapshot and this.
const MIN_TAIL_BYTES: usize = 1 << 20;

pub struct Cache {
    path: PathBuf,
    /// None until the file is known to end with the last update.
    open: Option<Open>,
    /// A file in the run directory that says to ignore a cache which could not even be removed, as on a read-only disk.
    stale_marker: PathBuf,
    unwritten: Option<Unwritten>,
}

struct Unwritten {
    contents: Contents,
    error: String,
    retry: Instant,
}

/// A snapshot with the updates since folded in.
#[derive(Default)]
struct Contents {
    /// None if no snapshot is known.
    position: Option<Position>,
    records: BTreeMap<String, Bytes>,
}

impl Contents {
    fn apply(&mut self, update: Update) {
        if update.after.is_none() {
            self.records.clear();
        } else if check_order(self.position, &update).is_err() {
            return *self = Self::default();
        }
        self.position = update.position;
        for Record { key, value } in update.records {
            match value {
                Some(value) => self.records.insert(key, value),
                None => self.records.remove(&key),
            };
        }
    }

    fn snapshot(&self) -> Option<Update> {
        let records =
            self.records.iter().map(|(key, value)| Record { key: key.clone(), value: Some(value.clone()) });
        self.position.map(|_| Update { position: self.position, after: None, records: records.collect() })
    }
}

struct Open {
    file: File,
    /// How many more bytes may be appended.
    room: usize,
}

impl Cache {
    pub fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("cluster.cache")
    }

    pub fn stale_marker(run_dir: &Path) -> PathBuf {
        run_dir.join("cluster.cache.stale")
    }

    /// Also returns the cached state, as a snapshot. Writes nothing.
    pub fn open(state_dir: &Path, run_dir: &Path) -> Result<(Self, Option<Update>)> {
        let (path, stale_marker) = (Self::path(state_dir), Self::stale_marker(run_dir));
        let snapshot = replay(&path)?.snapshot().filter(|_| !stale_marker.exists());
        Ok((Self { path, open: None, stale_marker, unwritten: None }, snapshot))
    }

    pub fn record(&mut self, update: &Update) {
        if let Some(unwritten) = &mut self.unwritten {
            return unwritten.contents.apply(update.clone());
        }
        if let Err(error) = self.write(update) {
            self.open = None;
            let mut contents = replay(&self.path).unwrap_or_default();
            contents.apply(update.clone());
            if selvedge_files::remove(&self.path).is_err()
                && let Err(error) = selvedge_files::replace(&self.stale_marker, b"", 0o600)
            {
                tracing::error!("remove {} before the agent next starts: {error:#}", self.path.display());
            }
            self.unwritten = Some(Unwritten { contents, error: format!("{error:#}"), retry: Instant::now() });
            // The removal may have made enough room.
            self.retry();
        }
    }

    /// Writes what could not be written, if it is time to try again.
    pub fn retry(&mut self) {
        let now = Instant::now();
        let Some(mut unwritten) = self.unwritten.take_if(|unwritten| unwritten.retry <= now) else { return };
        match unwritten.contents.snapshot().map(|snapshot| self.rewrite(&snapshot)) {
            Some(Ok(())) => return,
            Some(Err(error)) => unwritten.error = format!("{error:#}"),
            None => {}
        }
        // A large cluster's snapshot must not keep the agent's loop busy.
        unwritten.retry = now + RETRY_PERIOD.max(20 * now.elapsed());
        self.unwritten = Some(unwritten);
    }

    pub fn failure(&self) -> Option<String> {
        let error = &self.unwritten.as_ref()?.error;
        Some(format!("it could not start without a server now: {error}"))
    }

    fn write(&mut self, update: &Update) -> Result<()> {
        let Some(after) = update.after else { return self.rewrite(update) };
        // A watch that resumes begins with such an update. It is no reason to write the whole file again.
        if update.records.is_empty() && update.position.is_some_and(|position| position.revision == after) {
            return Ok(());
        }
        if self.open.as_ref().is_none_or(|open| open.room == 0) {
            let lost = || format!("{} is lost; restart the agent to get it back", self.path.display());
            self.rewrite(&replay(&self.path)?.snapshot().with_context(lost)?)?;
        }
        if let Some(Open { file, room }) = &mut self.open {
            let frame = frame(update);
            *room = room.saturating_sub(frame.len());
            file.write_all(&frame).with_context(|| format!("cannot write {}", self.path.display()))?;
        }
        Ok(())
    }

    fn rewrite(&mut self, snapshot: &Update) -> Result<()> {
        let content = [format!("{HEADER}{FORMAT}\n").into_bytes(), frame(snapshot)].concat();
        selvedge_files::replace(&self.path, &content, 0o600)?;
        selvedge_files::remove(&self.stale_marker)?;
        let file = OpenOptions::new().append(true).open(&self.path)?;
        self.open = Some(Open { file, room: content.len().max(MIN_TAIL_BYTES) });
        Ok(())
    }
}

fn frame(update: &Update) -> Vec<u8> {
    let body = update.encode_to_vec();
    [&(body.len() as u64).to_be_bytes()[..], &crc32fast::hash(&body).to_be_bytes(), &body].concat()
}

fn next_frame(bytes: &mut Bytes) -> Option<Update> {
    let (len, checksum) = (usize::try_from(bytes.try_get_u64().ok()?).ok()?, bytes.try_get_u32().ok()?);
    let body = (len <= bytes.len()).then(|| bytes.split_to(len))?;
    Update::decode(Some(body).filter(|body| crc32fast::hash(body) == checksum)?).ok()
}

fn replay(path: &Path) -> Result<Contents> {
    let mut contents = Contents::default();
    let Some(mut bytes) = selvedge_files::read(path)?.map(Bytes::from) else { return Ok(contents) };
    let line = bytes.split_to(bytes.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1));
    let format = str::from_utf8(&line).ok().and_then(|line| line.strip_prefix(HEADER)?.trim().parse().ok());
    let Some(format) = format else {
        tracing::warn!("{} is damaged, and is ignored", path.display());
        return Ok(contents);
    };
    selvedge_files::check_format(path, format, FORMAT)?;

    while let Some(update) =
        next_frame(&mut bytes).filter(|update| check_order(contents.position, update).is_ok())
    {
        contents.apply(update);
    }
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(revision: u64, after: Option<u64>, records: &[(&str, Option<&str>)]) -> Update {
        let record = |&(key, value): &(&str, Option<&str>)| Record {
            key: key.into(),
            value: value.map(|value| value.to_owned().into()),
        };
        Update {
            position: Some(Position { store: 1, run: 1, revision }),
            after,
            records: records.iter().map(record).collect(),
        }
    }

    #[test]
    fn truncated_anywhere_it_holds_an_earlier_state_and_takes_more_updates() {
        let directory = tempfile::tempdir().unwrap();
        let (mut cache, _) = Cache::open(directory.path(), directory.path()).unwrap();
        let first = update(1, None, &[("a", Some("1"))]);
        cache.record(&first);
        cache.record(&update(2, Some(1), &[("a", None), ("b", Some("2"))]));
        let states = [None, Some(first), Some(update(2, None, &[("b", Some("2"))]))];

        let whole = std::fs::read(&cache.path).unwrap();
        let mut seen = Vec::new();
        for len in 0..=whole.len() {
            std::fs::write(&cache.path, &whole[..len]).unwrap();
            seen.push(Cache::open(directory.path(), directory.path()).unwrap().1);
        }
        seen.dedup();
        assert_eq!(seen, states);

        std::fs::write(&cache.path, &whole[..whole.len() - 1]).unwrap();
        Cache::open(directory.path(), directory.path()).unwrap().0.record(&update(
            2,
            Some(1),
            &[("c", Some("3"))],
        ));
        assert_eq!(
            replay(&cache.path).unwrap().snapshot(),
            Some(update(2, None, &[("a", Some("1")), ("c", Some("3"))]))
        );
    }

    #[test]
    fn endless_updates_take_bounded_space() {
        let directory = tempfile::tempdir().unwrap();
        let (mut cache, _) = Cache::open(directory.path(), directory.path()).unwrap();
        let value = "x".repeat(100_000);
        cache.record(&update(0, None, &[]));
        for revision in 1..=50 {
            cache.record(&update(revision, Some(revision - 1), &[("a", Some(&value))]));
        }
        assert!(cache.path.metadata().unwrap().len() < 2 * MIN_TAIL_BYTES as u64);
        assert_eq!(replay(&cache.path).unwrap().snapshot(), Some(update(50, None, &[("a", Some(&value))])));
    }
}
