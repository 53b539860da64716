//! Reads and describes the stored [`Candidate`]s: the different ways in which containers' labels declare one service.

use selvedge_model::{ServiceName, words::quoted};
use selvedge_protocol::record::{Candidate, Key};

use crate::transaction::{Result, Transaction};

/// Who declares a service by labels, to stand in a sentence.
pub fn owner(transaction: &mut Transaction, name: &ServiceName) -> Result<String> {
    let rivals = load(transaction, name)?;
    Ok(described(rivals.first()))
}

/// Keeps the present declarations of a service from creating it again. Returns whether any could have.
pub fn mark_deleted(transaction: &mut Transaction, name: &ServiceName) -> Result<bool> {
    let mut rivals = load(transaction, name)?;
    if !rivals.iter().any(is_candidate) {
        return Ok(false);
    }
    for rival in &mut rivals {
        rival.deleted = true;
    }
    transaction.put(Key::Labels(name.clone()), &rivals).map(|()| true)
}

/// Whether the service may be what this rival says.
pub fn is_candidate(rival: &Candidate) -> bool {
    !rival.deleted && !rival.spec.is_only_restricting()
}

pub fn described(rival: Option<&Candidate>) -> String {
    match rival.and_then(|rival| rival.containers.first_key_value()) {
        Some((node, container)) => {
            format!("the labels of container {} on node {:?}", quoted(container), node.as_str())
        }
        None => "the labels of a container".into(),
    }
}

pub fn load(transaction: &mut Transaction, name: &ServiceName) -> Result<Vec<Candidate>> {
    Ok(transaction.get(Key::Labels(name.clone()))?.unwrap_or_default())
}
