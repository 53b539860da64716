//! Reads and appends commits, and writes checkpoints. The parent module describes the keys.

use std::{sync::Mutex, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use bytes::{Bytes, BytesMut};
use prost::Message;
use selvedge_protocol::{Record, random};

use super::{
    client::Client,
    location::Etcd,
    payload::{self, encode},
    wire::{Compare, KeyValue, Operation},
};
use crate::{
    mutex::lock,
    store::{
        damaged::Damaged,
        records::{FORMAT, Reading, Writes},
    },
};

const PART_BYTES: usize = 256 << 10;
/// How many keys are read at once.
const PAGE: i64 = 128;
/// A checkpoint is due when the commits since the last take more room than it does, and at least this much. Each counts
/// for a kilobyte at least, since each costs time to replay.
const LEAST_LOG_BYTES: usize = 1 << 20;
const LEAST_COMMIT_BYTES: usize = 1 << 10;

#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct Head {
    /// It tells the parts of one attempt from those of others, and lets a writer whose answer was lost know its own.
    #[prost(fixed64, tag = "1")]
    nonce: u64,
    #[prost(uint32, tag = "2")]
    parts: u32,
    /// The revision that its parts were written for, if that is not its own.
    #[prost(uint64, optional, tag = "3")]
    home: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct Base {
    #[prost(uint32, tag = "1")]
    format: u32,
    #[prost(fixed64, tag = "2")]
    id: u64,
    #[prost(uint64, tag = "3")]
    revision: u64,
    #[prost(message, required, tag = "4")]
    checkpoint: Head,
    /// That of the commit at `revision`.
    #[prost(message, required, tag = "5")]
    last: Head,
}

pub struct Log {
    pub(super) client: Client,
    pub(super) prefix: String,
    /// For errors.
    pub(super) url: String,
    pub(super) tip: Mutex<Tip>,
}

/// How far this server has read.
#[derive(Clone, Copy, Default)]
pub(super) struct Tip {
    base: Base,
    pub(super) revision: u64,
    pub(super) head: Head,
    checkpoint_bytes: usize,
    log_bytes: usize,
}

/// The parts of a large commit, which are written once however often it loses its place to smaller ones.
pub struct Staged {
    head: Head,
    bytes: usize,
    /// With a later one, the parts could be deleted before their head.
    base: Base,
}

pub enum Sequel {
    None,
    /// The next few, each with its revision.
    Commits(Vec<(u64, Writes)>),
    /// A checkpoint has swallowed them, or etcd was restored. [Rewind](Log::rewind).
    Lost,
}

impl Log {
    pub fn connect(etcd: &Etcd) -> Result<Self> {
        let client = Client::start(etcd, format!("{}log/", etcd.prefix))?;
        Ok(Self { client, prefix: etcd.prefix.clone(), url: etcd.to_string(), tip: Mutex::default() })
    }

    /// Starts an empty log, unless another server has just done so.
    pub fn create(&self) -> Result<()> {
        let last = Head { nonce: u64::from_ne_bytes(random()), parts: 0, home: None };
        let base = Base {
            format: FORMAT,
            id: u64::from_ne_bytes(random()),
            revision: 0,
            checkpoint: Head::default(),
            last,
        };
        let start = vec![Operation::put(self.base_key(), &base), Operation::put(self.key("log", 0), &last)];
        self.client.transact(vec![Compare::is_absent(self.base_key())], start, vec![]).map(drop)
    }

    pub(super) fn damaged(&self, cause: impl Into<String>) -> anyhow::Error {
        Damaged { store: self.url.clone(), cause: cause.into() }.into()
    }

    fn decode(&self, bytes: &[u8], what: &str) -> Result<Writes> {
        payload::decode(bytes).ok_or_else(|| self.damaged(format!("{what} fails its checksum")))
    }

    pub(super) fn base_key(&self) -> String {
        format!("{}base", self.prefix)
    }

    pub(super) fn key(&self, kind: &str, revision: u64) -> String {
        format!("{}{kind}/{revision:020}", self.prefix)
    }

    /// Since when etcd has not answered, and why.
    pub fn silence(&self) -> Option<(Instant, String)> {
        self.client.silence()
    }

    /// Returns when a commit may have been made, or after a second.
    pub fn await_news(&self) {
        self.client.await_news();
    }

    fn base(&self) -> Result<Base> {
        let (_, found) = self.client.transact(vec![], vec![Operation::get(self.base_key())], vec![])?;
        let base = Base::decode(
            found
                .first()
                .context("etcd has lost the store; restore it, and restart this server")?
                .value
                .clone(),
        );
        let base = base.map_err(|_| {
            self.damaged(format!("{} cannot be read, or is another program's", self.base_key()))
        })?;
        selvedge_files::check_format("the store in etcd".as_ref(), base.format, FORMAT).map(|()| base)
    }

    /// Goes back to the last checkpoint. Returns the store's id, that revision and all records.
    pub fn rewind(&self) -> Result<(u64, u64, Writes)> {
        loop {
            let (base, known) = (self.base()?, lock(&self.tip).base.id);
            ensure!(
                known == 0 || known == base.id,
                "etcd has another store than before; restart this server"
            );
            match self.parts(&self.key("base", base.revision), base.checkpoint)? {
                Some(bytes) => {
                    let writes = match base.revision {
                        0 => Writes::new(),
                        _ => self.decode(&bytes, "its checkpoint")?,
                    };
                    *lock(&self.tip) = Tip {
                        base,
                        revision: base.revision,
                        head: base.last,
                        checkpoint_bytes: bytes.len(),
                        log_bytes: 0,
                    };
                    return Ok((base.id, base.revision, writes));
                }
                None => {
                    ensure!(self.base()? != base, self.damaged("its checkpoint lacks a part"))
                }
            }
        }
    }

    /// None if any is missing.
    fn parts(&self, key: &str, head: Head) -> Result<Option<BytesMut>> {
        let mut bytes = BytesMut::new();
        for index in 0..head.parts {
            let (_, found) =
                self.client.transact(vec![], vec![Operation::get(part_key(key, head, index))], vec![])?;
            let Some(part) = found.first() else { return Ok(None) };
            bytes.extend_from_slice(&part.value);
        }
        Ok(Some(bytes))
    }

    /// Writes all parts but the last, and returns that.
    fn stage(&self, key: &str, mut bytes: Bytes) -> Result<(Head, Operation)> {
        let head = Head {
            nonce: u64::from_ne_bytes(random()),
            parts: bytes.len().div_ceil(PART_BYTES).max(1).try_into()?,
            home: None,
        };
        for index in 0..head.parts - 1 {
            self.client.transact(
                vec![],
                vec![Operation::put_bytes(part_key(key, head, index), bytes.split_to(PART_BYTES))],
                vec![],
            )?;
        }
        Ok((head, Operation::put_bytes(part_key(key, head, head.parts - 1), bytes)))
    }

    /// The caller must take in what it returns before it calls this or [`append`](Self::append) again.
    pub fn sequel(&self) -> Result<Sequel> {
        let mut tip = *lock(&self.tip);
        // The parts of a commit that has no head yet are not worth reading.
        let (last, next) = (self.key("log", tip.revision), self.key("log", tip.revision + 1));
        let is_newest = vec![Compare::has(last.clone(), &tip.head), Compare::is_absent(next.clone())];
        let rest =
            vec![Operation::get(last.clone()), Operation::range(next, self.key("log", u64::MAX), PAGE)];
        let (false, page) = self.client.transact(is_newest, vec![], rest)? else { return Ok(Sequel::None) };
        if !page.first().is_some_and(|it| it.key == last.as_bytes() && it.value == tip.head.encode_to_vec()) {
            let base = self.base()?;
            ensure!((base.revision, base.last) != (tip.revision, tip.head), self.damaged("its log is gone"));
            return Ok(Sequel::Lost);
        }
        let (value, mut commits) = (
            |key: &str| page.iter().find(|it| it.key == key.as_bytes()).map(|it: &KeyValue| it.value.clone()),
            Vec::new(),
        );
        while let Some(head) = value(&self.key("log", tip.revision + 1)) {
            let commit = format!("commit {}", tip.revision + 1);
            let head = Head::decode(head).map_err(|_| self.damaged(format!("{commit} cannot be read")))?;
            let key = self.key("log", head.home.unwrap_or(tip.revision + 1));
            let paged =
                (0..head.parts).map(|index| value(&part_key(&key, head, index))).collect::<Option<Vec<_>>>();
            let bytes = match paged {
                Some(parts) => BytesMut::from(&parts.concat()[..]),
                None if !commits.is_empty() => break,
                None => match self.parts(&key, head)? {
                    Some(bytes) => bytes,
                    None if self.base()?.revision > tip.revision => return Ok(Sequel::Lost),
                    None => bail!(self.damaged(format!("{commit} lacks a part"))),
                },
            };
            tip.advance(head, bytes.len());
            commits.push((tip.revision, self.decode(&bytes, &commit)?));
        }
        *lock(&self.tip) = tip;
        Ok(if commits.is_empty() { Sequel::None } else { Sequel::Commits(commits) })
    }

    /// Makes this the next commit. Returns false if there is another to be read first.
    pub fn append(&self, writes: &Writes, staged: &mut Option<Staged>) -> Result<bool> {
        let tip = *lock(&self.tip);
        let (key, encoded) = (self.key("log", tip.revision + 1), || {
            encode(writes.iter().map(|(key, value)| Record { key: key.clone(), value: value.clone() }))
        });
        let mut is_next =
            vec![Compare::has(self.key("log", tip.revision), &tip.head), Compare::is_absent(key.clone())];
        let (head, size, last_part) = if writes
            .iter()
            .map(|(key, value)| key.len() + value.as_ref().map_or(0, Bytes::len))
            .sum::<usize>()
            < PART_BYTES / 2
        {
            let bytes = encoded();
            let size = bytes.len();
            self.stage(&key, bytes).map(|(head, last_part)| (head, size, Some(last_part)))?
        } else {
            let base = self.base()?;
            if base.revision > tip.revision {
                return Ok(false);
            }
            if staged.as_ref().is_none_or(|staged| staged.base != base) {
                let bytes = encoded();
                let (size, (head, last_part)) = (bytes.len(), self.stage(&key, bytes)?);
                self.client.transact(vec![], vec![last_part], vec![])?;
                *staged =
                    Some(Staged { head: Head { home: Some(tip.revision + 1), ..head }, bytes: size, base });
            }
            is_next.push(Compare::has(self.base_key(), &base));
            staged.as_ref().map(|staged| (staged.head, staged.bytes, None)).context("nothing is staged")?
        };
        let change = last_part.into_iter().chain([Operation::put(key.clone(), &head)]).collect();
        let written = self.client.transact(is_next, change, vec![Operation::get(key)]);
        // The client asks again when an answer is lost.
        let (is_written, found) = written.context("the change may or may not be stored")?;
        let is_ours = is_written || found.first().is_some_and(|found| found.value == head.encode_to_vec());
        if is_ours {
            lock(&self.tip).advance(head, size);
        }
        Ok(is_ours)
    }

    pub fn is_long(&self) -> bool {
        let tip = lock(&self.tip);
        tip.log_bytes > tip.checkpoint_bytes.max(LEAST_LOG_BYTES)
    }

    /// The commits since the checkpoint before stay, for servers that are a little behind.
    pub fn checkpoint(&self, reading: &Reading) -> Result<()> {
        let (old, tip) = (self.base()?, *lock(&self.tip));
        let settle = |base| {
            let mut tip = lock(&self.tip);
            (tip.base, tip.log_bytes) = (base, 0);
        };
        if old != tip.base {
            settle(old);
            return Ok(());
        }
        let revision = reading.position.revision;
        let (_, last) =
            self.client.transact(vec![], vec![Operation::get(self.key("log", revision))], vec![])?;
        let last = Head::decode(last.first().context("the log has changed")?.value.clone())?;
        let mut records = Vec::new();
        reading.scan("", |key, _, value| {
            records.push(Record { key: key.into(), value: Some(Bytes::copy_from_slice(value)) })
        })?;
        let bytes = encode(records.into_iter());
        // If this fails, the next try is not at once.
        settle(old);
        lock(&self.tip).checkpoint_bytes = bytes.len();

        let (checkpoint, last_part) = self.stage(&self.key("base", revision), bytes)?;
        let base = Base { revision, checkpoint, last, ..old };
        let is_unchanged =
            vec![Compare::has(self.base_key(), &old), Compare::has(self.key("log", tip.revision), &tip.head)];
        let change = vec![
            last_part,
            Operation::put(self.base_key(), &base),
            Operation::delete(self.key("base", 0), self.key("base", revision)),
            Operation::delete(self.key("log", 0), self.key("log", old.revision)),
        ];
        if self.client.transact(is_unchanged, change, vec![])?.0 {
            lock(&self.tip).base = base;
        }
        Ok(())
    }
}

impl Tip {
    fn advance(&mut self, head: Head, bytes: usize) {
        (self.revision, self.head) = (self.revision + 1, head);
        self.log_bytes += bytes.max(LEAST_COMMIT_BYTES);
    }
}

fn part_key(key: &str, head: Head, index: u32) -> String {
    format!("{key}/{:016x}/{index:06}", head.nonce)
}
