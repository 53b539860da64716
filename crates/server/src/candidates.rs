//! Reads and describes the stored [`Candidate`]s: the different ways in which containers' labels declare one service.

use selvedge_model::{ServiceName, words::quoted};
use selvedge_protocol::record::{Candidate, Key};

use crate::transaction::{Result, Transaction};

/// Describes the container whose labels define a service, as a phrase for messages.
pub fn owner(transaction: &mut Transaction, name: &ServiceName) -> Result<String> {
    let candidates = load(transaction, name)?;
    Ok(describe(candidates.first()))
}

/// Prevents the current candidates from recreating a deleted service. Returns whether any of them could have.
pub fn mark_deleted(transaction: &mut Transaction, name: &ServiceName) -> Result<bool> {
    let mut candidates = load(transaction, name)?;
    if !candidates.iter().any(can_define) {
        return Ok(false);
    }
    for candidate in &mut candidates {
        candidate.deleted = true;
    }
    transaction.put(Key::Labels(name.clone()), &candidates).map(|()| true)
}

/// Whether this candidate may define the service, as opposed to only restricting it.
pub fn can_define(candidate: &Candidate) -> bool {
    !candidate.deleted && !candidate.spec.is_only_restricting()
}

pub fn describe(candidate: Option<&Candidate>) -> String {
    match candidate.and_then(|candidate| candidate.containers.first_key_value()) {
        Some((node, container)) => {
            format!("the labels of container {} on node {:?}", quoted(container), node.as_str())
        }
        None => "the labels of a container".into(),
    }
}

pub fn load(transaction: &mut Transaction, name: &ServiceName) -> Result<Vec<Candidate>> {
    Ok(transaction.get(Key::Labels(name.clone()))?.unwrap_or_default())
}
