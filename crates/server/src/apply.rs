//! The administrator's `apply` and `delete service`. Both may change which services from labels can be served.

use std::collections::HashSet;

use selvedge_model::{Part, words::quoted};
use selvedge_protocol::{
    Position,
    call::{Applied, Apply, DeleteServices, Outcome, Refusal},
    record::Key,
};

use crate::{
    allow_lists, candidates,
    claims::Totals,
    labels,
    prune::{self, Prune},
    services,
    state::State,
    transaction::Result,
};

pub fn apply(state: &State, Apply { services, dry_run }: Apply, prune: Option<Prune>) -> Result<Applied> {
    // Checking a service expands its port ranges, so too many of them are refused first.
    if !Totals::fit_alone(&services, &state.network) {
        state.store.transact(|transaction| {
            labels::migrate(transaction, state)?;
            services::check_limits(transaction, &state.network, &services)
        })?;
    }
    let mut names = HashSet::new();
    for (name, spec) in &services {
        services::check(state, name, spec)?;
        spec.check_source_families(&state.network)
            .map_err(|reason| Refusal::service(name, Part::Whole, reason))?;
        if !names.insert(name) {
            return Err(Refusal::service(name, Part::Whole, "it is declared twice".into()));
        }
    }
    let ((services, pruned), position) = state.store.transact(|transaction| {
        labels::migrate(transaction, state)?;
        allow_lists::check_nodes(transaction, &services)?;
        // Pruning comes first, so that a renamed service can have its old ports and addresses.
        let removed = match prune {
            Some(prune) => prune.remove_unlisted(transaction, state, &names)?,
            None => Vec::new(),
        };
        let (mut applied, displaced) =
            services::write(transaction, &state.network, &services, dry_run, false)?;
        let pruned = prune::hand_over_to_labels(transaction, state, removed, dry_run)?;
        let changed =
            services.iter().zip(&applied).filter(|(_, applied)| applied.outcome != Outcome::Unchanged);
        labels::reevaluate(transaction, state, changed.map(|((name, _), _)| name).chain(&displaced))?;
        allow_lists::warn_of_unknown_names(transaction, &services, &mut applied)?;
        if dry_run {
            transaction.discard_writes();
        }
        Ok((applied, pruned))
    })?;
    Ok(Applied { position, services, pruned })
}

/// Deletes services. Containers whose labels currently declare one of them do not recreate it.
pub fn delete(state: &State, DeleteServices { mut names }: DeleteServices) -> Result<Position> {
    names.sort();
    names.dedup();
    let deleted = state.store.transact(|transaction| {
        labels::migrate(transaction, state)?;
        for name in &names {
            let was_declared = candidates::mark_deleted(transaction, name)?;
            match transaction.get(Key::Service(name.clone()))? {
                Some(record) => services::remove(transaction, &state.network, name, &record)?,
                None if was_declared => {}
                None => {
                    return Err(Refusal::Denied(format!("there is no service {}", quoted(name.as_str()))));
                }
            }
        }
        labels::reevaluate(transaction, state, &names)
    });
    deleted.map(|((), position)| position)
}
