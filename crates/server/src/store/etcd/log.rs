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
        records::{FORMAT, ReadView, Writes},
    },
};

const PART_BYTES: usize = 256 << 10;
/// How many keys are read at once.
const PAGE: i64 = 128;
/// A checkpoint is due when the commits since the last checkpoint are larger than that checkpoint, and larger than
/// this. Each commit counts as at least a kilobyte, because each takes time to replay.
const MIN_LOG_BYTES: usize = 1 << 20;
const MIN_COMMIT_BYTES: usize = 1 << 10;

#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct Head {
    /// Distinguishes the parts of one write attempt from those of others, and lets a writer recognize its own head
    /// after a lost response.
    #[prost(fixed64, tag = "1")]
    nonce: u64,
    #[prost(uint32, tag = "2")]
    parts: u32,
    /// The revision under whose key the parts are stored, if it may differ from the head's own.
    #[prost(uint64, optional, tag = "3")]
    parts_revision: Option<u64>,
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
    /// The head of the commit at `revision`.
    #[prost(message, required, tag = "5")]
    last: Head,
}

pub struct Log {
    pub(super) client: Client,
    pub(super) prefix: String,
    /// The store's URL, for error messages.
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

/// The parts of a large commit. They are written only once, even if smaller commits repeatedly take its revision.
pub struct Staged {
    head: Head,
    bytes: usize,
    /// The checkpoint at the time of staging. A later checkpoint could delete the parts before their head is
    /// written.
    base: Base,
}

pub enum NextCommits {
    None,
    /// The next few commits, each with its revision.
    Commits(Vec<(u64, Writes)>),
    /// The next commits were compacted into a checkpoint, or etcd was restored. The caller must
    /// [rewind](Log::rewind).
    Lost,
}

impl Log {
    pub fn connect(etcd: &Etcd) -> Result<Self> {
        let client = Client::start(etcd, format!("{}log/", etcd.prefix))?;
        Ok(Self { client, prefix: etcd.prefix.clone(), url: etcd.to_string(), tip: Mutex::default() })
    }

    /// Starts an empty log, unless another server has just done so.
    pub fn create(&self) -> Result<()> {
        let last = Head { nonce: u64::from_ne_bytes(random()), parts: 0, parts_revision: None };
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

    /// Since when etcd has not responded, and the last error.
    pub fn outage(&self) -> Option<(Instant, String)> {
        self.client.outage()
    }

    /// Returns when a commit may have been made, or after a second.
    pub fn wait_for_change(&self) {
        self.client.wait_for_change();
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
            let base = self.base()?;
            let known = lock(&self.tip).base.id;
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

    /// Reads and concatenates the parts of a commit or a checkpoint. Returns None if a part is missing.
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

    /// Writes all parts but the last. Returns the head, and the operation that writes the last part.
    fn stage(&self, key: &str, mut bytes: Bytes) -> Result<(Head, Operation)> {
        let head = Head {
            nonce: u64::from_ne_bytes(random()),
            parts: bytes.len().div_ceil(PART_BYTES).max(1).try_into()?,
            parts_revision: None,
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

    /// Reads the commits after the tip. The caller must apply them before it calls this or [`append`](Self::append)
    /// again.
    pub fn read_next(&self) -> Result<NextCommits> {
        let mut tip = *lock(&self.tip);
        // The parts of a commit that has no head yet are not worth reading.
        let last = self.key("log", tip.revision);
        let next = self.key("log", tip.revision + 1);
        let is_newest = vec![Compare::has(last.clone(), &tip.head), Compare::is_absent(next.clone())];
        let rest =
            vec![Operation::get(last.clone()), Operation::range(next, self.key("log", u64::MAX), PAGE)];
        let (false, page) = self.client.transact(is_newest, vec![], rest)? else {
            return Ok(NextCommits::None);
        };
        if !page
            .first()
            .is_some_and(|pair| pair.key == last.as_bytes() && pair.value == tip.head.encode_to_vec())
        {
            let base = self.base()?;
            ensure!((base.revision, base.last) != (tip.revision, tip.head), self.damaged("its log is gone"));
            return Ok(NextCommits::Lost);
        }
        let value = |key: &str| {
            page.iter().find(|pair| pair.key == key.as_bytes()).map(|pair: &KeyValue| pair.value.clone())
        };
        let mut commits = Vec::new();
        while let Some(head) = value(&self.key("log", tip.revision + 1)) {
            let commit = format!("commit {}", tip.revision + 1);
            let head = Head::decode(head).map_err(|_| self.damaged(format!("{commit} cannot be read")))?;
            let key = self.key("log", head.parts_revision.unwrap_or(tip.revision + 1));
            let paged =
                (0..head.parts).map(|index| value(&part_key(&key, head, index))).collect::<Option<Vec<_>>>();
            let bytes = match paged {
                Some(parts) => BytesMut::from(&parts.concat()[..]),
                None if !commits.is_empty() => break,
                None => match self.parts(&key, head)? {
                    Some(bytes) => bytes,
                    None if self.base()?.revision > tip.revision => return Ok(NextCommits::Lost),
                    None => bail!(self.damaged(format!("{commit} lacks a part"))),
                },
            };
            tip.advance(head, bytes.len());
            commits.push((tip.revision, self.decode(&bytes, &commit)?));
        }
        *lock(&self.tip) = tip;
        Ok(if commits.is_empty() { NextCommits::None } else { NextCommits::Commits(commits) })
    }

    /// Appends `writes` as the next commit. Returns false if another server's commit has to be read first.
    pub fn append(&self, writes: &Writes, staged: &mut Option<Staged>) -> Result<bool> {
        let tip = *lock(&self.tip);
        let key = self.key("log", tip.revision + 1);
        let encoded =
            || encode(writes.iter().map(|(key, value)| Record { key: key.clone(), value: value.clone() }));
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
                let size = bytes.len();
                let (head, last_part) = self.stage(&key, bytes)?;
                self.client.transact(vec![], vec![last_part], vec![])?;
                *staged = Some(Staged {
                    head: Head { parts_revision: Some(tip.revision + 1), ..head },
                    bytes: size,
                    base,
                });
            }
            is_next.push(Compare::has(self.base_key(), &base));
            staged.as_ref().map(|staged| (staged.head, staged.bytes, None)).context("nothing is staged")?
        };
        let change = last_part.into_iter().chain([Operation::put(key.clone(), &head)]).collect();
        let written = self.client.transact(is_next, change, vec![Operation::get(key)]);
        // The client retries after a lost response, so the head that is found may be this writer's own.
        let (is_written, found) = written.context("the change may or may not be stored")?;
        let is_ours = is_written || found.first().is_some_and(|found| found.value == head.encode_to_vec());
        if is_ours {
            lock(&self.tip).advance(head, size);
        }
        Ok(is_ours)
    }

    pub fn needs_checkpoint(&self) -> bool {
        let tip = lock(&self.tip);
        tip.log_bytes > tip.checkpoint_bytes.max(MIN_LOG_BYTES)
    }

    /// Writes a checkpoint. The commits since the previous checkpoint are kept, for servers that are slightly
    /// behind.
    pub fn checkpoint(&self, view: &ReadView) -> Result<()> {
        let old = self.base()?;
        let tip = *lock(&self.tip);
        let reset_log_size = |base| {
            let mut tip = lock(&self.tip);
            (tip.base, tip.log_bytes) = (base, 0);
        };
        if old != tip.base {
            reset_log_size(old);
            return Ok(());
        }
        let revision = view.position.revision;
        let (_, last) =
            self.client.transact(vec![], vec![Operation::get(self.key("log", revision))], vec![])?;
        let last = Head::decode(last.first().context("the log has changed")?.value.clone())?;
        let mut records = Vec::new();
        view.scan("", |key, _, value| {
            records.push(Record { key: key.into(), value: Some(Bytes::copy_from_slice(value)) })
        })?;
        let bytes = encode(records.into_iter());
        // The log's size is reset first, so that a failed checkpoint is not retried at once.
        reset_log_size(old);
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
        self.log_bytes += bytes.max(MIN_COMMIT_BYTES);
    }
}

fn part_key(key: &str, head: Head, index: u32) -> String {
    format!("{key}/{:016x}/{index:06}", head.nonce)
}
