//! Identifies the node that makes a call, and checks that it is still a member.

use selvedge_model::NodeName;
use selvedge_protocol::{
    Fingerprint,
    call::Refusal,
    record::{Key, NodeRecord},
};

use crate::{
    revocations::removed_key,
    state::State,
    transaction::{Result, Transaction},
};

/// The calling node, as its certificate identifies it.
#[derive(Clone)]
pub struct Caller {
    pub name: NodeName,
    pub key: Fingerprint,
}

impl Caller {
    /// Checks the revocations in memory, so this works even just after the store was rolled back to when the node
    /// was a member.
    pub fn check_not_removed(&self, state: &State) -> Result<()> {
        if state.revocations().has_node(self.key) { Err(Refusal::Removed) } else { Ok(()) }
    }

    /// Returns the caller's record. A certificate is valid only while that record has its key, so removal needs no
    /// CRL.
    pub fn record(&self, transaction: &mut Transaction) -> Result<NodeRecord> {
        match transaction.get::<NodeRecord>(Key::Node(self.name.clone()))? {
            Some(record) if record.key == self.key => Ok(record),
            _ if transaction.get::<NodeName>(removed_key(self.key))?.is_some() => Err(Refusal::Removed),
            _ => Err(Refusal::NotAMember),
        }
    }
}
