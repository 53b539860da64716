//! A copy of the allocation cursors for subnets and addresses, kept outside the store.
//!
//! If the store's file or an etcd snapshot is rolled back, the store would allocate subnets and addresses that nodes
//! still use. This copy detects the rollback, and shows where allocation can safely continue.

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
    /// The revision that last changed a cursor.
    revision: u64,
    /// The cursor of each range, by its key in the store.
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
        let view = store.read()?;
        let mut found = Self { store: view.position.store, revision: 0, cursors: BTreeMap::new() };
        view.scan("cursor/", |key, revision, value| {
            found.revision = found.revision.max(revision);
            found.cursors.extend(serde_json::from_slice(value).ok().map(|next| (key.to_owned(), next)));
        })?;
        Ok(found)
    }
}

/// Advances the cursors if the store was rolled back, and then saves them. `last` holds the cursors from the
/// previous call, which may be newer than the file if the disk is full.
pub fn update(store: &Store, state_dir: &Path, network: &Network, last: &mut Option<Cursors>) -> Result<()> {
    let path = Cursors::path(state_dir);
    let now = store.read()?.position;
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
    fn a_released_file_loads_without_loss() {
        selvedge_files::samples::assert_loads_without_loss::<super::Cursors>("1/cursors.json");
    }
}
