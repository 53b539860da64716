//! The records as agents get them: a snapshot, and then each change.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use selvedge_protocol::{Position, Record, Update, random};
use serde::Serialize;
use tokio::sync::broadcast;

use crate::records::Key;

/// A watcher that falls further behind than this is hung up on, and comes back for a snapshot.
const LENGTH: usize = 1024;

pub struct Feed {
    records: BTreeMap<String, Bytes>,
    uncommitted: Vec<Record>,
    position: Position,
    /// Encoded updates.
    updates: broadcast::Sender<Bytes>,
}

impl Feed {
    pub fn new() -> Self {
        Self {
            records: BTreeMap::new(),
            uncommitted: Vec::new(),
            position: Position { store: 0, run: u64::from_ne_bytes(random()), revision: 0 },
            updates: broadcast::Sender::new(LENGTH),
        }
    }

    pub fn put(&mut self, key: Key, value: Option<impl Serialize>) {
        let value = value.and_then(|value| serde_json::to_vec(&value).ok()).map(Bytes::from);
        let key = key.to_string();
        if self.records.get(&key) != value.as_ref() {
            match value.clone() {
                Some(value) => self.records.insert(key.clone(), value),
                None => self.records.remove(&key),
            };
            self.uncommitted.push(Record { key, value });
        }
    }

    pub fn commit(&mut self) {
        if !self.uncommitted.is_empty() {
            let records = std::mem::take(&mut self.uncommitted);
            self.position.revision += 1;
            self.send(self.position.revision - 1, records);
        }
    }

    /// An update with nothing in it.
    pub fn beat(&self) {
        self.send(self.position.revision, Vec::new());
    }

    /// On every watcher.
    pub fn hang_up(&mut self) {
        self.updates = broadcast::Sender::new(LENGTH);
    }

    /// A snapshot, and all that follows it.
    pub fn subscribe(&self) -> (Bytes, broadcast::Receiver<Bytes>) {
        let record =
            |(key, value): (&String, &Bytes)| Record { key: key.clone(), value: Some(value.clone()) };
        let records = self.records.iter().map(record).collect();
        let snapshot = Update { position: Some(self.position), after: None, records };
        (snapshot.encode_to_vec().into(), self.updates.subscribe())
    }

    fn send(&self, after: u64, records: Vec<Record>) {
        let update = Update { position: Some(self.position), after: Some(after), records };
        _ = self.updates.send(update.encode_to_vec().into());
    }
}
