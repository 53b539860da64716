//! Permanent revocations: the keys of deleted nodes, and replaced tokens and admin ids.
//!
//! The store has a record of each. Every server also keeps them in memory and in a file, because the store can be
//! lost or rolled back. The sets only grow, so two copies can be merged without knowing which is newer.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use selvedge_files::Stored;
use selvedge_model::NodeName;
use selvedge_protocol::{Fingerprint, Role};
use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::transaction::{Result, Transaction};

/// A key prefix, followed by the fingerprint of a deleted node's key. It distinguishes a deleted node from one that
/// joined after the backup that the store was restored from.
pub const REMOVED: &str = "removed/";
/// A key prefix, followed by the SHA-256 of a token's secret or of an admin id.
pub const REVOKED: &str = "revoked/";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Revocations {
    /// The CA fingerprint of the cluster that these revocations belong to.
    pub authority: Fingerprint,
    pub nodes: BTreeMap<Fingerprint, NodeName>,
    pub secrets: BTreeSet<Fingerprint>,
}

impl Stored for Revocations {
    const FORMAT: u32 = 1;
}

/// The store key that marks a node's public key as revoked.
pub fn removed_key(key: Fingerprint) -> String {
    format!("{REMOVED}{key}")
}

pub fn revoke_secret(transaction: &mut Transaction, secret: &str) -> Result<()> {
    transaction.put(format!("{REVOKED}{}", Fingerprint::of(secret.as_bytes())), &true)
}

impl Revocations {
    pub fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("revocations.json")
    }

    pub fn none(authority: Fingerprint) -> Self {
        Self { authority, nodes: BTreeMap::new(), secrets: BTreeSet::new() }
    }

    pub fn read(transaction: &mut Transaction, authority: Fingerprint) -> Result<Self> {
        let nodes = transaction.list(REMOVED)?;
        let secrets = transaction.list::<IgnoredAny>(REVOKED)?;
        Ok(Self {
            authority,
            nodes: nodes.into_iter().filter_map(|(key, name)| Some((key.parse().ok()?, name))).collect(),
            secrets: secrets.into_iter().filter_map(|(hash, _)| hash.parse().ok()).collect(),
        })
    }

    pub fn merge(&mut self, other: Self) {
        self.nodes.extend(other.nodes);
        self.secrets.extend(other.secrets);
    }

    pub fn has_node(&self, key: Fingerprint) -> bool {
        self.nodes.contains_key(&key)
    }

    pub fn has_secret(&self, secret: &str) -> bool {
        self.secrets.contains(&Fingerprint::of(secret.as_bytes()))
    }

    pub fn has_role(&self, role: &Role, admin_id: Option<&str>) -> bool {
        match role {
            Role::Node(_, key) => self.has_node(*key),
            Role::Admin => admin_id.is_some_and(|id| self.has_secret(id)),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_released_file_loads_without_loss() {
        selvedge_files::samples::assert_loads_without_loss::<super::Revocations>("1/revocations.json");
    }
}
