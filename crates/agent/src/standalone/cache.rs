//! The last that the node heard from its server, so that it can come up while no server answers.
//!
//! The file is a line with the format version, a snapshot, and the updates since, each with its length and
//! checksum. An update is written before the kernel sees it, so a restarted agent never takes the kernel
//! back. It is not flushed: a power cut loses the kernel's state too, and a torn end is ignored.

use std::{
    collections::BTreeMap,
    fs::{File, OpenOptions},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};
use prost::Message;
use selvedge_protocol::{Record, Update, succession};

const FORMAT: u32 = 1;
const HEADING: &str = "selvedge cache ";
/// Updates are folded into the snapshot when they outweigh both it and this.
const LEAST_TAIL_BYTES: usize = 1 << 20;

pub struct Cache {
    path: PathBuf,
    /// None until the file is known to end with the last update.
    open: Option<Open>,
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

    /// Also returns what it holds, as a snapshot. Writes nothing.
    pub fn open(state_dir: &Path) -> Result<(Self, Option<Update>)> {
        let path = Self::path(state_dir);
        let snapshot = replay(&path)?;
        Ok((Self { path, open: None }, snapshot))
    }

    /// A cache that cannot be kept up is removed, until the next snapshot: none is better than an old one.
    pub fn record(&mut self, update: &Update) {
        if let Err(error) = self.write(update) {
            self.open = None;
            tracing::warn!(
                "this node cannot come up without a server until it next gets a snapshot: {error:#}"
            );
            _ = selvedge_files::remove(&self.path);
        }
    }

    fn write(&mut self, update: &Update) -> Result<()> {
        if update.after.is_none() {
            return self.start_from(update);
        }
        if self.open.as_ref().is_none_or(|open| open.room == 0) {
            let Some(snapshot) = replay(&self.path)? else { return Ok(()) };
            self.start_from(&snapshot)?;
        }
        if let Some(Open { file, room }) = &mut self.open {
            let frame = frame(update);
            *room = room.saturating_sub(frame.len());
            file.write_all(&frame).with_context(|| format!("cannot write {}", self.path.display()))?;
        }
        Ok(())
    }

    fn start_from(&mut self, snapshot: &Update) -> Result<()> {
        let content = [format!("{HEADING}{FORMAT}\n").into_bytes(), frame(snapshot)].concat();
        selvedge_files::replace(&self.path, &content, 0o600)?;
        let file = OpenOptions::new().append(true).open(&self.path)?;
        self.open = Some(Open { file, room: content.len().max(LEAST_TAIL_BYTES) });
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

fn replay(path: &Path) -> Result<Option<Update>> {
    let Some(mut bytes) = selvedge_files::read(path)?.map(Bytes::from) else { return Ok(None) };
    let line = bytes.split_to(bytes.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1));
    let format = str::from_utf8(&line).ok().and_then(|line| line.strip_prefix(HEADING)?.trim().parse().ok());
    let Some(format) = format else {
        tracing::warn!("{} is damaged, and is ignored", path.display());
        return Ok(None);
    };
    selvedge_files::check_format(path, format, FORMAT)?;

    let (mut position, mut records) = (None, BTreeMap::new());
    while let Some(update) = next_frame(&mut bytes).filter(|update| succession(position, update).is_ok()) {
        position = update.position;
        records.extend(update.records.into_iter().map(|Record { key, value }| (key, value)));
    }
    let records =
        records.into_iter().filter(|(_, value)| value.is_some()).map(|(key, value)| Record { key, value });
    Ok(position.map(|_| Update { position, after: None, records: records.collect() }))
}

#[cfg(test)]
mod tests {
    use selvedge_protocol::Position;

    use super::*;

    fn update(revision: u64, after: Option<u64>, records: &[(&str, Option<&str>)]) -> Update {
        let record = |&(key, value): &(&str, Option<&str>)| Record {
            key: key.into(),
            value: value.map(|v| v.to_owned().into()),
        };
        Update {
            position: Some(Position { store: 1, run: 1, revision }),
            after,
            records: records.iter().map(record).collect(),
        }
    }

    #[test]
    fn cut_off_anywhere_it_holds_a_state_that_once_was_and_carries_on() {
        let directory = tempfile::tempdir().unwrap();
        let (mut cache, _) = Cache::open(directory.path()).unwrap();
        let first = update(1, None, &[("a", Some("1"))]);
        cache.record(&first);
        cache.record(&update(2, Some(1), &[("a", None), ("b", Some("2"))]));
        let states = [None, Some(first), Some(update(2, None, &[("b", Some("2"))]))];

        let whole = std::fs::read(&cache.path).unwrap();
        let mut seen = Vec::new();
        for len in 0..=whole.len() {
            std::fs::write(&cache.path, &whole[..len]).unwrap();
            seen.push(Cache::open(directory.path()).unwrap().1);
        }
        seen.dedup();
        assert_eq!(seen, states);

        std::fs::write(&cache.path, &whole[..whole.len() - 1]).unwrap();
        Cache::open(directory.path()).unwrap().0.record(&update(2, Some(1), &[("c", Some("3"))]));
        assert_eq!(
            replay(&cache.path).unwrap(),
            Some(update(2, None, &[("a", Some("1")), ("c", Some("3"))]))
        );
    }

    #[test]
    fn endless_updates_take_bounded_space() {
        let directory = tempfile::tempdir().unwrap();
        let (mut cache, _) = Cache::open(directory.path()).unwrap();
        let value = "x".repeat(100_000);
        cache.record(&update(0, None, &[]));
        (1..=50)
            .for_each(|revision| cache.record(&update(revision, Some(revision - 1), &[("a", Some(&value))])));
        assert!(cache.path.metadata().unwrap().len() < 2 * LEAST_TAIL_BYTES as u64);
        assert_eq!(replay(&cache.path).unwrap(), Some(update(50, None, &[("a", Some(&value))])));
    }
}
