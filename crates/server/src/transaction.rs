//! Typed reads and writes that take effect only if nothing that was read has changed since.

use std::{collections::BTreeMap, fmt::Display};

use anyhow::Context;
use bytes::Bytes;
use selvedge_protocol::{Position, call::Refusal};
use serde::{Serialize, de::DeserializeOwned};

use crate::store::{Expected, ReadView, Store, Writes};

pub type Result<T> = std::result::Result<T, Refusal>;

pub fn failed(error: anyhow::Error) -> Refusal {
    tracing::error!("{error:#}");
    Refusal::Failed(format!("{error:#}"))
}

pub struct Transaction {
    view: ReadView,
    expected: Expected,
    writes: Writes,
}

impl Store {
    /// Runs `work`, and retries it until its writes commit without a conflict. If it writes nothing, the revision
    /// does not change.
    pub fn transact<T>(&self, mut work: impl FnMut(&mut Transaction) -> Result<T>) -> Result<(T, Position)> {
        let mut retry_lock = None;
        loop {
            let view = self.read().map_err(failed)?;
            let mut transaction = Transaction { view, expected: Expected::default(), writes: Writes::new() };
            let result = work(&mut transaction)?;
            let Transaction { view, expected, writes } = transaction;
            if writes.is_empty() {
                return Ok((result, view.position));
            }
            let at = view.position;
            drop(view);
            if let Some(position) = self.swap(at, &expected, writes).map_err(failed)? {
                return Ok((result, position));
            }
            retry_lock = retry_lock.or_else(|| Some(self.lock_retries()));
        }
    }
}

impl Transaction {
    /// Sees this transaction's own writes.
    pub fn get<T: DeserializeOwned>(&mut self, key: impl Display) -> Result<Option<T>> {
        let key = key.to_string();
        let value = match self.writes.get(&key) {
            Some(written) => written.clone(),
            None => self.stored(&key)?,
        };
        value.map(|value| decode(&key, &value)).transpose()
    }

    /// Returns each key that begins with `prefix`, without that prefix, and its value. It does not see this
    /// transaction's writes.
    pub fn list<T: DeserializeOwned>(&mut self, prefix: &str) -> Result<Vec<(String, T)>> {
        let mut found = Vec::new();
        let visit = |key: &str, revision, value: &[u8]| {
            self.expected.keys.insert(key.into(), Some(revision));
            found.push(decode(key, value).map(|value| (key[prefix.len()..].into(), value)));
        };
        self.view.scan(prefix, visit).map_err(failed)?;
        self.expected.counts.insert(prefix.into(), found.len());
        found.into_iter().collect()
    }

    /// Like [`list`](Self::list), but it sees this transaction's own writes.
    pub fn list_current<T: DeserializeOwned>(&mut self, prefix: &str) -> Result<Vec<(String, T)>> {
        let mut found: BTreeMap<String, T> = self.list(prefix)?.into_iter().collect();
        for (key, value) in self.writes.range(prefix.to_owned()..) {
            let Some(rest) = key.strip_prefix(prefix) else { break };
            match value {
                Some(value) => found.insert(rest.to_owned(), decode(key, value)?),
                None => found.remove(rest),
            };
        }
        Ok(found.into_iter().collect())
    }

    /// Every key, whether or not its value can be read.
    pub fn keys(&mut self) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        let visit = |key: &str, revision, _: &[u8]| {
            self.expected.keys.insert(key.into(), Some(revision));
            keys.push(key.to_owned());
        };
        self.view.scan("", visit).map_err(failed)?;
        self.expected.counts.insert(String::new(), keys.len());
        Ok(keys)
    }

    pub fn put(&mut self, key: impl Display, value: &impl Serialize) -> Result<()> {
        let value = serde_json::to_vec(value).map_err(|error| failed(error.into()))?;
        self.write(key.to_string(), Some(value.into()))
    }

    pub fn delete(&mut self, key: impl Display) -> Result<()> {
        self.write(key.to_string(), None)
    }

    /// Puts `value`, or deletes the key if `value` is None.
    pub fn set(&mut self, key: impl Display, value: Option<&impl Serialize>) -> Result<()> {
        match value {
            Some(value) => self.put(key, value),
            None => self.delete(key),
        }
    }

    /// Runs `work`, and rolls back its writes if it fails.
    pub fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let before = self.writes.clone();
        work(self).inspect_err(|_| self.writes = before)
    }

    pub fn discard_writes(&mut self) {
        self.writes.clear();
    }

    /// Writing the value that is already stored is a no-op.
    fn write(&mut self, key: String, value: Option<Bytes>) -> Result<()> {
        if self.stored(&key)? == value {
            self.writes.remove(&key);
        } else {
            self.writes.insert(key, value);
        }
        Ok(())
    }

    fn stored(&mut self, key: &str) -> Result<Option<Bytes>> {
        let (revision, value) = self.view.get(key).map_err(failed)?.unzip();
        self.expected.keys.insert(key.into(), revision);
        Ok(value)
    }
}

fn decode<T: DeserializeOwned>(key: &str, value: &[u8]) -> Result<T> {
    serde_json::from_slice(value).with_context(|| format!("record {key} cannot be read")).map_err(failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `work`, lets `competitor` commit in the middle of its first attempt, and counts the attempts.
    fn race(
        work: impl Fn(&mut Transaction) -> Result<()>,
        competitor: impl Fn(&mut Transaction) -> Result<()>,
    ) -> u32 {
        let store = Store::in_memory().unwrap();
        let mut attempts = 0;
        let attempt = |transaction: &mut Transaction| {
            work(transaction)?;
            attempts += 1;
            if attempts == 1 {
                store.transact(&competitor)?;
            }
            transaction.put("result", &attempts)
        };
        store.transact(attempt).unwrap();
        attempts
    }

    #[test]
    fn a_transaction_runs_again_exactly_if_what_it_read_has_changed() {
        assert_eq!(
            race(
                |transaction| transaction.get::<u8>("claim/a").map(drop),
                |transaction| transaction.put("claim/a", &1)
            ),
            2
        );
        assert_eq!(
            race(
                |transaction| transaction.list::<u8>("claim/").map(drop),
                |transaction| transaction.put("claim/a", &1)
            ),
            2
        );
        assert_eq!(
            race(
                |transaction| transaction.get::<u8>("claim/a").map(drop),
                |transaction| transaction.put("claim/b", &1)
            ),
            1
        );
    }
}
