//! The records that a manager publishes to agents. It turns writes into updates, and drops writes that change nothing.

use std::collections::BTreeMap;

use bytes::Bytes;
use selvedge_protocol::{
    Position, Record,
    feed::{EncodedUpdate, Feed, Subscription},
    random,
};
use serde::Serialize;

use crate::records::Key;

/// A watcher that falls more updates behind than this gets a new snapshot.
const FEED_BACKLOG: usize = 1024;

pub struct RecordTable {
    records: BTreeMap<String, Bytes>,
    uncommitted: Vec<Record>,
    position: Position,
    feed: Feed,
}

impl RecordTable {
    pub fn new() -> Self {
        Self {
            records: BTreeMap::new(),
            uncommitted: Vec::new(),
            position: Position { store: 0, run: u64::from_ne_bytes(random()), revision: 0 },
            feed: Feed::new(FEED_BACKLOG),
        }
    }

    /// None deletes the record.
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

    /// Publishes the writes since the last commit as one update.
    pub fn commit(&mut self) {
        if !self.uncommitted.is_empty() {
            let records = std::mem::take(&mut self.uncommitted);
            self.position.revision += 1;
            self.feed.publish(EncodedUpdate::changes(self.position, self.position.revision - 1, records));
        }
    }

    /// Publishes an empty update, which tells watchers that the records are still current.
    pub fn confirm(&self) {
        self.feed.publish(EncodedUpdate::unchanged(self.position));
    }

    pub fn end_subscriptions(&mut self) {
        self.feed.reset();
    }

    /// Returns a snapshot, and a subscription to all later updates.
    pub fn subscribe(&self) -> (EncodedUpdate, Subscription) {
        let records =
            self.records.iter().map(|(key, value)| Record { key: key.clone(), value: Some(value.clone()) });
        (EncodedUpdate::snapshot(self.position, records.collect()), self.feed.subscribe())
    }
}
