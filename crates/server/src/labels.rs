//! The services that containers declare by their labels.
//!
//! Each distinct declaration of a service is a [`Candidate`]. Candidates are ordered by when the server first
//! received them, so no node's clock matters. A candidate keeps its place for as long as any container declares it.
//!
//! The first candidate that can be served defines the service. The restrictions of every candidate apply too,
//! because the containers of all candidates are its backends. A services file overrides them all.

use std::collections::{BTreeMap, BTreeSet};

use selvedge_model::{NodeName, ServiceName, ServiceSpec};
use selvedge_protocol::{
    call::{Declaration, Refusal},
    record::{Candidate, Key, ServiceRecord},
};

use crate::{
    candidates::{self, can_define, describe},
    services,
    state::State,
    transaction::{Result, Transaction},
};

/// One node's declarations, by container runtime.
type Declarations = BTreeMap<String, Vec<Declaration>>;

/// The key of the list of services whose candidates were all refused. They are tried again when any service changes.
const WAITING: &str = "waiting-labels";

fn key_of(node: &NodeName) -> String {
    format!("declarations/{node}")
}

/// Replaces a node's declarations, for the runtimes that are listed in `reported`.
pub fn report(
    transaction: &mut Transaction,
    state: &State,
    node: &NodeName,
    reported: &Declarations,
) -> Result<()> {
    let old: Declarations = transaction.get(key_of(node))?.unwrap_or_default();
    let mut new = old.clone();
    new.extend(reported.clone());
    new.retain(|_, declarations| !declarations.is_empty());
    replace(transaction, state, node, &old, &new)
}

pub fn forget(transaction: &mut Transaction, state: &State, node: &NodeName) -> Result<()> {
    let old = transaction.get(key_of(node))?.unwrap_or_default();
    replace(transaction, state, node, &old, &Declarations::new())
}

fn replace(
    transaction: &mut Transaction,
    state: &State,
    node: &NodeName,
    old: &Declarations,
    new: &Declarations,
) -> Result<()> {
    if !(old.is_empty() && new.is_empty()) {
        migrate(transaction, state)?;
    }
    if old == new {
        return Ok(());
    }
    transaction.set(key_of(node), Some(new).filter(|new| !new.is_empty()))?;
    // Services are processed in declaration order, so that the older of two new services gets a port that both want.
    let mut names: Vec<_> = [old, new]
        .into_iter()
        .flat_map(BTreeMap::values)
        .flatten()
        .map(|declared| &declared.service)
        .collect();
    let mut seen = BTreeSet::new();
    names.retain(|name| seen.insert(*name));

    for name in names {
        let mut candidates = candidates::load(transaction, name)?;
        for candidate in &mut candidates {
            candidate.containers.remove(node);
        }
        for Declaration { container, spec, .. } in
            new.values().flatten().filter(|declared| declared.service == *name)
        {
            if !candidates.iter().any(|candidate| candidate.spec == *spec) {
                candidates.push(Candidate {
                    spec: spec.clone(),
                    containers: BTreeMap::new(),
                    rejection: None,
                    deleted: false,
                });
            }
            for candidate in candidates.iter_mut().filter(|candidate| candidate.spec == *spec) {
                candidate.containers.entry(node.clone()).or_insert_with(|| container.clone());
            }
        }
        candidates.retain(|candidate| !candidate.containers.is_empty());
        reconcile_service(transaction, state, name, candidates)?;
    }
    reevaluate(transaction, state, [])
}

/// Re-evaluates the `changed` services, and the waiting ones, which may now get ports or addresses that were freed.
/// Call it after services have been changed or deleted.
pub fn reevaluate<'a>(
    transaction: &mut Transaction,
    state: &State,
    changed: impl IntoIterator<Item = &'a ServiceName>,
) -> Result<()> {
    let waiting: Vec<ServiceName> = transaction.get(WAITING)?.unwrap_or_default();
    for name in changed.into_iter().cloned().chain(waiting) {
        let candidates = candidates::load(transaction, &name)?;
        if !candidates.is_empty() {
            reconcile_service(transaction, state, &name, candidates)?;
        }
    }
    Ok(())
}

/// Applies the current limits and rules for labels to a store that an older release last wrote, and otherwise does
/// nothing. Call it before a transaction changes any service.
pub fn migrate(transaction: &mut Transaction, state: &State) -> Result<()> {
    let labelled = services::recount(transaction, &state.network)?;
    if labelled.is_empty() { Ok(()) } else { reevaluate(transaction, state, &labelled) }
}

/// Creates, updates or removes a service according to its candidates, and records in each candidate why the service
/// differs from it.
fn reconcile_service(
    transaction: &mut Transaction,
    state: &State,
    name: &ServiceName,
    mut candidates: Vec<Candidate>,
) -> Result<()> {
    let stored: Option<ServiceRecord> = transaction.get(Key::Service(name.clone()))?;
    for candidate in &mut candidates {
        candidate.rejection = None;
    }

    let mut is_waiting = false;
    if let Some(ServiceRecord { spec, by_labels: false, .. }) = &stored {
        for candidate in &mut candidates {
            if !candidate.spec.is_only_restricting() && !spec.includes(&candidate.spec) {
                let reason =
                    "a services file declares it otherwise, which overrides labels and their restrictions";
                candidate.rejection = Some(reason.into());
            }
        }
    } else if !serve_first(transaction, state, name, stored.as_ref(), &mut candidates)? {
        if let Some(stored) = &stored {
            services::remove(transaction, &state.network, name, stored)?;
        }
        for candidate in candidates.iter_mut().filter(|candidate| candidate.deleted) {
            let reason = "the administrator deleted it; to declare it again, first remove every container with these labels";
            candidate.rejection = Some(reason.into());
        }
        is_waiting = candidates.iter().any(can_define);
    }

    let mut waiting: Vec<ServiceName> = transaction.get(WAITING)?.unwrap_or_default();
    match (is_waiting, waiting.contains(name)) {
        (true, false) => waiting.push(name.clone()),
        (false, true) => waiting.retain(|other| other != name),
        _ => {}
    }
    transaction.set(WAITING, Some(&waiting).filter(|names| !names.is_empty()))?;
    transaction.set(Key::Labels(name.clone()), Some(&candidates).filter(|candidates| !candidates.is_empty()))
}

/// Serves the first candidate that can be served, and moves it to the front. Returns whether there is one.
fn serve_first(
    transaction: &mut Transaction,
    state: &State,
    name: &ServiceName,
    stored: Option<&ServiceRecord>,
    candidates: &mut [Candidate],
) -> Result<bool> {
    for index in 0..candidates.len() {
        if !can_define(&candidates[index]) {
            continue;
        }
        match transaction.attempt(|transaction| declare(transaction, state, name, stored, candidates, index))
        {
            Ok(stricter) => {
                if let Some(ServiceRecord { spec, .. }) = transaction.get(Key::Service(name.clone()))? {
                    explain_differences(candidates, &spec, index, stricter);
                }
                for candidate in candidates.iter_mut() {
                    if let Err(reason) = candidate.spec.check_source_families(&state.network) {
                        candidate.rejection = Some(reason);
                    }
                }
                candidates[..=index].rotate_right(1);
                return Ok(true);
            }
            Err(Refusal::Service { message, .. }) => candidates[index].rejection = Some(message),
            Err(failure) => return Err(failure),
        }
    }
    Ok(false)
}

/// Writes the service as the candidate at index `owner` defines it, with the restrictions of all the others. Returns
/// the index of the first candidate that is stricter.
fn declare(
    transaction: &mut Transaction,
    state: &State,
    name: &ServiceName,
    stored: Option<&ServiceRecord>,
    candidates: &[Candidate],
    owner: usize,
) -> Result<Option<usize>> {
    let mut spec = candidates[owner].spec.clone();
    let mut stricter = None;
    services::check_declaration(state, name, &spec, stored)?;
    for (index, other) in candidates.iter().enumerate().filter(|&(index, _)| index != owner) {
        let restricted = spec.restricted_by(&other.spec, &state.network);
        if restricted != spec {
            spec = restricted;
            stricter.get_or_insert(index);
        }
    }
    services::declare(transaction, state, name, spec).map(|()| stricter)
}

/// Tells each candidate that differs from the `served` spec which container caused the difference.
fn explain_differences(
    candidates: &mut [Candidate],
    served: &ServiceSpec,
    owner: usize,
    stricter: Option<usize>,
) {
    let by_owner = format!("it is declared otherwise by {}", describe(candidates.get(owner)));
    let by_stricter = stricter.map(|index| {
        let candidate = &candidates[index];
        let who = describe(candidates.get(index));
        if candidate.spec.is_only_restricting() {
            format!("{who} are invalid, and restrict its published ports until that container is removed")
        } else {
            format!("{who} are stricter, and apply until that container is removed")
        }
    });
    for (index, candidate) in candidates.iter_mut().enumerate() {
        let has_other_ranges =
            candidate.spec.publishes() && candidate.spec.source_ranges != served.source_ranges;
        if index == owner {
            // An older release accepted source ranges that restrict nothing, and such a service is still served.
            candidate.rejection = by_stricter.clone().or_else(|| candidate.spec.check_source_ranges().err());
        } else if !candidate.spec.is_only_restricting()
            && (has_other_ranges || !served.includes(&candidate.spec))
        {
            candidate.rejection.get_or_insert_with(|| by_owner.clone());
        }
    }
}
