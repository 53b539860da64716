//! `apply --prune`: deletes the services from files that are no longer in any file.

use std::collections::HashSet;

use selvedge_model::{
    ServiceName, ServiceSpec,
    words::{counted, some},
};
use selvedge_protocol::{
    call::{PrunedService, Refusal},
    record::{Key, SERVICES, ServiceRecord},
};

use crate::{
    allow_lists, candidates, labels, services,
    state::State,
    transaction::{Result, Transaction},
};

#[derive(Clone, Copy)]
pub struct Prune {
    /// The most services to delete. None means as many as are kept, because an empty, truncated or wrong file keeps few.
    pub limit: Option<usize>,
}

impl Prune {
    /// Removes the services from files that are not `listed`, and returns them.
    pub fn remove_unlisted(
        self,
        transaction: &mut Transaction,
        state: &State,
        listed: &HashSet<&ServiceName>,
    ) -> Result<Vec<(ServiceName, ServiceSpec)>> {
        let stored = transaction.list_current::<ServiceRecord>(SERVICES)?.into_iter();
        let from_files = stored.filter(|(_, record)| !record.by_labels);
        let (kept, unlisted): (Vec<_>, Vec<_>) = from_files
            .map(|(name, record)| (ServiceName::new(name), record))
            .partition(|(name, _)| listed.contains(name));
        let count = unlisted.len();
        if count > self.limit.unwrap_or(kept.len()) {
            let why = match self.limit {
                Some(limit) => format!("but --max-prune is {limit}"),
                None => format!("and keep {}, so the file may be incomplete", kept.len()),
            };
            return Err(Refusal::Denied(format!(
                "nothing was changed: --prune would delete {} ({}) {why}; if that is intended, pass --max-prune {count}",
                counted(count, "service"),
                some(unlisted.iter().map(|(name, _)| name)),
            )));
        }
        for (name, record) in &unlisted {
            services::remove(transaction, &state.network, name, record)?;
        }
        Ok(unlisted.into_iter().map(|(name, record)| (name, record.spec)).collect())
    }
}

/// Lets labels define those of the `removed` services that they declare, and describes what became of each service. Call
/// it after the file's services have been written.
pub fn hand_over_to_labels(
    transaction: &mut Transaction,
    state: &State,
    removed: Vec<(ServiceName, ServiceSpec)>,
    dry_run: bool,
) -> Result<Vec<PrunedService>> {
    let mut pruned = Vec::new();
    for (name, old) in removed {
        let declared = candidates::load(transaction, &name)?;
        if declared.iter().any(candidates::can_define) {
            // The labels replace this placeholder and inherit its addresses, unless the file has taken those.
            let placeholder = ServiceSpec { addresses: old.addresses.clone(), ..ServiceSpec::default() };
            match transaction.attempt(|transaction| services::declare(transaction, state, &name, placeholder))
            {
                Ok(()) | Err(Refusal::Service { .. }) => {}
                Err(failure) => return Err(failure),
            }
        }
        if !declared.is_empty() {
            labels::reevaluate(transaction, state, [&name])?;
        }
        let new = transaction.get::<ServiceRecord>(Key::Service(name.clone()))?.map(|record| record.spec);
        let mut warnings =
            allow_lists::warn_of_removal(&old, new.as_ref().unwrap_or(&ServiceSpec::default()));
        if new.as_ref().is_some_and(|new| new.restricted_by(&old, &state.network) != *new) {
            let owner = candidates::owner(transaction, &name)?;
            warnings.push(format!("is open to clients that the file kept out, as {owner} declare"));
        }
        let before = dry_run.then_some(old);
        pruned.push(PrunedService { name, before, is_left_to_labels: new.is_some(), warnings });
    }
    Ok(pruned)
}
