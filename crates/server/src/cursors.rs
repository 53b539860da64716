//! A copy, outside the store, of how far subnets and addresses have been given out.
//!
//! A copy of the store's file or a snapshot of etcd that is put back would give out again what was given out since, which
//! nodes may still use. The copy here shows that this has happened, and where allocation can safely go on.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use selvedge_files::Stored;
use selvedge_model::Network;
use serde::{Deserialize, Serialize};

use crate::{claims, store::Store};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Cursors {
    /// The store's id.
    store: u64,
    /// The revision that last changed one of them.
    revision: u64,
    /// By the key of each range's record.
    cursors: BTreeMap<String, u64>,
}

impl Stored for Cursors {
    const FORMAT: u32 = 1;
}

impl Cursors {
    fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("cursors.json")
    }

    fn read(store: &Store) -> Result<Self> {
        let reading = store.read()?;
        let mut found = Self { store: reading.position.store, revision: 0, cursors: BTreeMap::new() };
        reading.scan("cursor/", |key, revision, value| {
            found.revision = found.revision.max(revision);
            found.cursors.extend(serde_json::from_slice(value).ok().map(|next| (key.to_owned(), next)));
        })?;
        Ok(found)
    }
}

/// Moves allocation on if the store has gone back in time, and then saves where it stands. `last` is what the previous
/// call found, which a full disk may have kept from the file.
pub fn update(store: &Store, state_dir: &Path, network: &Network, last: &mut Option<Cursors>) -> Result<()> {
    let (path, now) = (Cursors::path(state_dir), store.read()?.position);
    let saved = Cursors::load(&path).context("remove this file to have it written anew")?;
    if let Some(known) = last.as_ref().or(saved.as_ref())
        && known.store == now.store
        && known.revision > now.revision
    {
        store.transact(|transaction| {
            for (key, next) in &known.cursors {
                transaction.put(key, next)?;
            }
            // The copy may lack the last second's allocations.
            claims::skip_ahead(transaction, network)
        })?;
        tracing::warn!(
            "the store is from an earlier time, so allocation goes on from the far side of each range"
        );
    }
    let current = last.insert(Cursors::read(store)?);
    if saved.as_ref() == Some(current) { Ok(()) } else { current.save(&path) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_a_release_wrote_opens_whole() {
        selvedge_files::samples::assert_opens_whole::<super::Cursors>("1/cursors.json");
    }
}
