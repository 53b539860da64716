//! Applies revocations again to a store that was rolled back to a time before them.

use selvedge_model::NodeName;
use selvedge_protocol::record::{Key, NodeRecord};

use crate::{
    admin, nodes,
    revocations::{REMOVED, REVOKED, Revocations},
    state::State,
    tokens::{self, TOKEN_LIFETIME},
    transaction::Result,
};

/// What had to be revoked again in a store that was rolled back.
#[derive(Default)]
pub struct Enforced {
    pub nodes: Vec<NodeName>,
    pub token: bool,
    pub admin: bool,
}

/// Merges the revocations in the store and in the server's memory, in both directions. It writes nothing unless the
/// store lacks a revocation.
pub fn enforce_revocations(state: &State) -> Result<Enforced> {
    let in_memory = state.revocations().clone();
    let ((all, enforced), _) = state.store.transact(|transaction| {
        let stored = Revocations::read(transaction, in_memory.authority)?;
        let mut enforced = Enforced::default();
        for (&key, name) in in_memory.nodes.iter().filter(|(key, _)| !stored.has_node(**key)) {
            transaction.put(format!("{REMOVED}{key}"), name)?;
            let record = transaction.get::<NodeRecord>(Key::Node(name.clone()))?;
            if record.is_some_and(|record| record.key == key) {
                nodes::remove(transaction, state, name)?;
                enforced.nodes.push(name.clone());
            }
        }
        for hash in in_memory.secrets.difference(&stored.secrets) {
            transaction.put(format!("{REVOKED}{hash}"), &true)?;
        }
        let mut all = stored;
        all.merge(in_memory.clone());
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
