//! Distinguishes a missing log from a damaged one, and moves a damaged one aside.

use anyhow::{Result, ensure};

use super::{
    log::Log,
    wire::{Compare, KeyValue, Operation},
};
use crate::mutex::lock;

/// How many keys are read at once. Each may hold a whole part.
const PAGE: i64 = 16;

impl Log {
    /// The key ranges of checkpoints and of commits. The whole prefix cannot be used, because another cluster's
    /// prefix may be nested under it.
    fn ranges(&self) -> [(String, String); 2] {
        ["base", "log"].map(|kind| (self.key(kind, 0), self.key(kind, u64::MAX)))
    }

    pub fn exists(&self) -> Result<bool> {
        let any_key = self.ranges().map(|(start, end)| Operation::range(start, end, 1));
        let (lacks_base, others) =
            self.client.transact(vec![Compare::is_absent(self.base_key())], any_key.into(), vec![])?;
        ensure!(others.is_empty(), self.damaged(format!("{} is missing", self.base_key())));
        Ok(!lacks_base)
    }

    /// Checks that no commit exists beyond the end that was read. Otherwise a commit that was deleted from the
    /// middle would look like the end of the log.
    pub fn check_for_gap(&self) -> Result<()> {
        let tip = *lock(&self.tip);
        let next = self.key("log", tip.revision + 1);
        let is_at_end =
            vec![Compare::has(self.key("log", tip.revision), &tip.head), Compare::is_absent(next.clone())];
        let mut start = next.clone();
        loop {
            let range = Operation::range(start, self.key("log", u64::MAX), PAGE);
            let (_, page) = self.client.transact(is_at_end.clone(), vec![range], vec![])?;
            // Parts have longer keys than heads, and a failed write can leave some behind.
            let has_head = page.iter().any(|found| found.key.len() == next.len());
            ensure!(!has_head, self.damaged(format!("commit {} is missing", tip.revision + 1)));
            let Some(last) = page.last() else { return Ok(()) };
            start = format!("{}\0", String::from_utf8_lossy(&last.key));
        }
    }

    /// Moves all keys to a prefix that ends in `suffix`, and returns that store's URL.
    pub fn set_aside(&self, suffix: &str) -> Result<String> {
        let aside = format!("{}.{suffix}/", self.prefix.trim_end_matches('/'));
        let base = (self.base_key(), format!("{}\0", self.base_key()));
        let ranges = Vec::from_iter(self.ranges().into_iter().chain([base]));
        for (mut start, end) in ranges.clone() {
            loop {
                let range = Operation::range(start.clone(), end.clone(), PAGE);
                let (_, page) = self.client.transact(vec![], vec![range], vec![])?;
                if page.is_empty() {
                    break;
                }
                for KeyValue { key, value } in page {
                    let key = str::from_utf8(&key)?;
                    let copy = Operation::put_bytes(key.replacen(&self.prefix, &aside, 1), value);
                    self.client.transact(vec![], vec![copy], vec![])?;
                    start = format!("{key}\0");
                }
            }
        }
        let deletions = ranges.into_iter().map(|(start, end)| Operation::delete(start, end));
        self.client.transact(vec![], deletions.collect(), vec![])?;
        Ok(format!("{}.{suffix}", self.url))
    }
}
