//! What has been revoked for good: the keys of deleted nodes, and replaced tokens and admin ids.
//!
//! The store has a record of each. Every server also keeps them in its memory and in a file, because the store can be
//! lost or put back to an earlier time. The sets only grow, so two copies are merged without knowing which is newer.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use selvedge_files::Stored;
use selvedge_model::NodeName;
use selvedge_protocol::{
    Fingerprint, Role,
    record::{Key, NodeRecord},
};
use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::{
    State, TOKEN_LIFETIME, admin, nodes, tokens,
    transaction::{Result, Transaction},
};

/// Followed by the fingerprint of a deleted node's key. It tells such a node from one that a restored store has not heard of.
pub const REMOVED: &str = "removed/";
/// Followed by the SHA-256 of a token's secret or of an admin id.
pub const REVOKED: &str = "revoked/";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Revocations {
    /// Of the cluster that they belong to.
    pub authority: Fingerprint,
    nodes: BTreeMap<Fingerprint, NodeName>,
    secrets: BTreeSet<Fingerprint>,
}

impl Stored for Revocations {
    const FORMAT: u32 = 1;
}

/// What had to be revoked again in a store that was put back.
#[derive(Default)]
pub struct Enforced {
    pub nodes: Vec<NodeName>,
    pub token: bool,
    pub admin: bool,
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
        let (nodes, secrets) = (transaction.list(REMOVED)?, transaction.list::<IgnoredAny>(REVOKED)?);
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

/// Gives the store and the server's memory each what only the other has. It writes nothing unless the store lacks
/// something.
pub fn enforce(state: &State) -> Result<Enforced> {
    let remembered = state.revocations().clone();
    let ((all, enforced), _) = state.store.transact(|transaction| {
        let (stored, mut enforced) =
            (Revocations::read(transaction, remembered.authority)?, Enforced::default());
        for (&key, name) in remembered.nodes.iter().filter(|(key, _)| !stored.has_node(**key)) {
            transaction.put(format!("{REMOVED}{key}"), name)?;
            let record = transaction.get::<NodeRecord>(Key::Node(name.clone()))?;
            if record.is_some_and(|record| record.key == key) {
                nodes::remove(transaction, state, name)?;
                enforced.nodes.push(name.clone());
            }
        }
        for hash in remembered.secrets.difference(&stored.secrets) {
            transaction.put(format!("{REVOKED}{hash}"), &true)?;
        }
        let mut all = stored;
        all.merge(remembered.clone());
        enforced.admin = all.has_secret(&admin::id(transaction)?);
        enforced.token = enforced.admin || all.has_secret(&tokens::secrets(transaction)?.token_secret);
        if enforced.admin {
            admin::replace(transaction)?;
        } else if enforced.token {
            tokens::replace(transaction, Some(TOKEN_LIFETIME))?;
        }
        Ok((all, enforced))
    })?;
    state.revocations().merge(all);
    Ok(enforced)
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_a_release_wrote_opens_whole() {
        selvedge_files::samples::assert_opens_whole::<super::Revocations>("1/revocations.json");
    }
}
