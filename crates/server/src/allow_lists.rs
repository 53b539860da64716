//! Checks the allow lists of a services file against the rest of the cluster.

use std::collections::{BTreeSet, HashSet};

use selvedge_model::{
    Part, ServiceName, ServiceSpec,
    words::{quoted, some},
};
use selvedge_protocol::{
    call::{AppliedService, Refusal},
    record::{Key, NODES, NodeRecord},
};
use serde::de::IgnoredAny;

use crate::{
    transaction::{Result, Transaction},
    workloads,
};

/// Refuses an allow list while any node would ignore it.
pub fn check_nodes(transaction: &mut Transaction, services: &[(ServiceName, ServiceSpec)]) -> Result<()> {
    let Some((service, _)) = services.iter().find(|(_, spec)| spec.has_allow_list()) else { return Ok(()) };
    let mut outdated = transaction.list::<NodeRecord>(NODES)?;
    outdated.retain(|(_, record)| !record.enforces_policy);
    if outdated.is_empty() {
        return Ok(());
    }
    let reason = format!(
        "the agent on {} is too old to enforce allow_from and allow_to, or has not connected since it was \
         upgraded; upgrade it, or delete the node",
        some(outdated.iter().map(|(name, _)| name))
    );
    Err(Refusal::service(service, Part::Whole, reason))
}

/// Warns of each list that `old` has and `new` lacks.
pub fn warn_of_removal(old: &ServiceSpec, new: &ServiceSpec) -> Vec<String> {
    let lists = [
        (&old.allow_from, &new.allow_from, "allow_from", "accept connections from anyone"),
        (&old.allow_to, &new.allow_to, "allow_to", "can connect anywhere"),
    ];
    let removed = lists.into_iter().filter(|(old, new, ..)| old.is_some() && new.is_none());
    let describe = |(_, _, key, effect)| {
        format!(
            "loses its {key}, which opens its workloads: they {effect}, unless something else restricts them"
        )
    };
    removed.map(describe).collect()
}

/// Warns of names that match nothing. That is no error, because the service may be declared later.
pub fn warn_of_unknown_names(
    transaction: &mut Transaction,
    services: &[(ServiceName, ServiceSpec)],
    applied: &mut [AppliedService],
) -> Result<()> {
    let mut joined = None;
    for ((_, spec), applied) in services.iter().zip(applied) {
        let lists = spec.allow_lists();
        let mut unknown = Vec::new();
        for name in BTreeSet::from_iter(lists.services()) {
            if transaction.get::<IgnoredAny>(Key::Service(name.clone()))?.is_some() {
                continue;
            }
            if joined.is_none() {
                joined = Some(services_of_workloads(transaction)?);
            }
            if joined.as_ref().is_some_and(|joined| !joined.contains(name)) {
                unknown.push(quoted(name.as_str()));
            }
        }
        if !unknown.is_empty() {
            applied.warnings.push(format!("allows {}, but there is no such service yet", some(unknown)));
        }
    }
    Ok(())
}

fn services_of_workloads(transaction: &mut Transaction) -> Result<HashSet<ServiceName>> {
    let workloads = workloads::all(transaction)?.into_iter().map(|(.., record)| record.workload);
    Ok(workloads.flat_map(|workload| workload.services.into_iter().chain(workload.counts_as)).collect())
}
