//! Caches the newest encoded snapshot, so that all nodes share one when they connect at the same time.

use std::sync::Mutex;

use anyhow::Result;
use bytes::Bytes;
use selvedge_protocol::{
    Record,
    feed::EncodedUpdate,
    record::{Key, LABELS, NODES, SERVICES, WORKLOADS},
};

use crate::{mutex::lock, store::ReadView};

#[derive(Default)]
pub struct SnapshotCache(Mutex<Option<EncodedUpdate>>);

impl SnapshotCache {
    /// Returns a snapshot at the revision of `view`, or at a later one.
    pub fn get(&self, view: &ReadView) -> Result<EncodedUpdate> {
        let mut newest = lock(&self.0);
        if let Some(snapshot) = newest.as_ref().filter(|cached| cached.position.has_reached(view.position)) {
            return Ok(snapshot.clone());
        }
        let mut records = Vec::new();
        for prefix in [&Key::Network.to_string(), LABELS, NODES, SERVICES, WORKLOADS] {
            view.scan(prefix, |key, _, value| {
                records.push(Record { key: key.into(), value: Some(Bytes::copy_from_slice(value)) })
            })?;
        }
        Ok(newest.insert(EncodedUpdate::snapshot(view.position, records)).clone())
    }
}
