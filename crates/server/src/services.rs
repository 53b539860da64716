//! Writes and removes service records, together with their claims on ports and addresses.

mod precedence;
mod totals;

use std::{collections::HashSet, time::SystemTime};

use selvedge_model::{Family, Network, Part, Protocol, ServiceName, ServiceSpec, check_name, limits};
use selvedge_protocol::{
    call::{AppliedService, Outcome, Refusal},
    record::{Key, ServiceRecord},
};

use self::precedence::Displaced;
pub use self::totals::recount;
use crate::{
    allow_lists, candidates,
    claims::{self, Claim, Totals},
    state::State,
    transaction::{Result, Transaction},
};

/// A service that is about to be written.
struct Pending<'a> {
    name: &'a ServiceName,
    old: Option<ServiceRecord>,
    spec: ServiceSpec,
    /// How many of the spec's addresses the operator specified. They come first in the list.
    specified_addresses: usize,
    by_labels: bool,
    /// Sentences for the administrator, such as what this service overrides in containers' labels.
    warnings: Vec<String>,
}

/// Refuses a declaration from labels, unless it is valid or the store already serves the same spec.
pub fn check_declaration(
    state: &State,
    name: &ServiceName,
    spec: &ServiceSpec,
    stored: Option<&ServiceRecord>,
) -> Result<()> {
    if let Some(stored) = stored
        && *spec == (ServiceSpec { addresses: spec.addresses.clone(), ..stored.spec.clone() })
        && spec.addresses.iter().all(|address| stored.spec.addresses.contains(address))
    {
        return Ok(());
    }
    let frontends = spec.usage(&state.network).frontends;
    let limit = limits::FRONTENDS_PER_DECLARATION;
    if frontends > limit {
        let reason =
            format!("it has {frontends} frontends, and labels may declare {limit}; use a services file");
        return Err(Refusal::service(name, Part::Whole, reason));
    }
    check(state, name, spec)
}

/// Creates or replaces a service for containers' labels, which have passed [`check_declaration`].
pub fn declare(
    transaction: &mut Transaction,
    state: &State,
    name: &ServiceName,
    spec: ServiceSpec,
) -> Result<()> {
    precedence::check_ports_are_free(transaction, &state.network, name, &spec)?;
    write(transaction, &state.network, &[(name.clone(), spec)], false, true).map(drop)
}

pub fn check(state: &State, name: &ServiceName, spec: &ServiceSpec) -> Result<()> {
    check_name("service", name.as_str()).map_err(|reason| Refusal::service(name, Part::Whole, reason.0))?;
    spec.check(&state.network).map_err(|(part, reason)| Refusal::service(name, part, reason))?;
    let families: Vec<_> = state.network.families().collect();
    match spec.published(&families).find(|(_, f, _)| (f.protocol, f.port) == (Protocol::Tcp, state.port)) {
        Some((index, own, _)) => Err(Refusal::service(
            name,
            Part::Port(index),
            format!("{own} cannot be published: Selvedge's server uses it"),
        )),
        None => Ok(()),
    }
}

/// Refuses the services of a file if they would take the cluster past one of its limits.
pub fn check_limits(
    transaction: &mut Transaction,
    network: &Network,
    services: &[(ServiceName, ServiceSpec)],
) -> Result<()> {
    let all = Pending::all(transaction, services, false)?;
    totals_after(transaction, network, all.iter()).map(drop)
}

/// Returns the totals after these services have replaced their stored versions. Refuses the first service that
/// exceeds a limit.
fn totals_after<'a>(
    transaction: &mut Transaction,
    network: &Network,
    changed: impl Iterator<Item = &'a Pending<'a>> + Clone,
) -> Result<Totals> {
    let before = Totals::read(transaction)?;
    let mut totals = before.clone();
    for old in changed.clone().flat_map(|pending| &pending.old) {
        totals.subtract(old, network);
    }
    for pending in changed {
        totals.add(&pending.spec, pending.by_labels, network);
        totals.check(&before, pending.name, pending.by_labels)?;
    }
    Ok(totals)
}

/// Creates or replaces services. Also returns the names of the services from labels that it removed to make room.
pub fn write(
    transaction: &mut Transaction,
    network: &Network,
    services: &[(ServiceName, ServiceSpec)],
    dry_run: bool,
    by_labels: bool,
) -> Result<(Vec<AppliedService>, Vec<ServiceName>)> {
    let mut all = Pending::all(transaction, services, by_labels)?;
    let outcomes: Vec<_> = all.iter().map(Pending::outcome).collect();
    let changed = all.iter_mut().zip(&outcomes).filter(|(_, outcome)| **outcome != Outcome::Unchanged);
    let mut changed: Vec<_> = changed.map(|(pending, _)| pending).collect();
    let totals = totals_after(transaction, network, changed.iter().map(|pending| &**pending))?;
    if !changed.is_empty() {
        totals.write(transaction)?;
    }

    // All old claims are released before any is taken, so that two services can swap ports. Claims that a service
    // already had are taken first, then new ones, and then addresses are allocated.
    for Pending { name, old, .. } in &changed {
        if let Some(old) = old {
            release(transaction, name, &old.spec)?;
        }
    }
    let mut displaced = Vec::new();
    for pending in changed.iter_mut().filter(|_| !by_labels) {
        pending.report_takeover(transaction, network)?;
        pending.report_lifted_restrictions();
        if totals.labelled_services > 0 {
            displaced.extend(pending.displace_labels(transaction, network)?);
        }
    }
    for kept in [true, false] {
        for pending in &changed {
            pending.claim(transaction, network, kept)?;
        }
    }
    let now = SystemTime::now().into();
    for pending in &mut changed {
        pending.pick_addresses(transaction, network)?;
        let record = ServiceRecord {
            created: pending.old.as_ref().map_or(now, |old| old.created),
            spec: pending.spec.clone(),
            by_labels,
        };
        transaction.put(Key::Service(pending.name.clone()), &record)?;
    }
    let describe = |(Pending { old, mut spec, warnings, .. }, outcome)| {
        spec.addresses.sort();
        let before = old.filter(|_| dry_run && outcome == Outcome::Changed).map(|old| old.spec);
        AppliedService { outcome, addresses: spec.addresses, before, warnings }
    };
    Ok((all.into_iter().zip(outcomes).map(describe).collect(), displaced))
}

impl<'a> Pending<'a> {
    /// A service keeps its address in each family for which the new spec names none.
    fn new(
        transaction: &mut Transaction,
        name: &'a ServiceName,
        spec: &ServiceSpec,
        by_labels: bool,
    ) -> Result<Self> {
        let old: Option<ServiceRecord> = transaction.get(Key::Service(name.clone()))?;
        let kept = old
            .iter()
            .flat_map(|old| &old.spec.addresses)
            .filter(|&&old| Family::of(old).pick(&spec.addresses).is_none());
        let addresses = spec.addresses.iter().chain(kept).copied().collect();
        let specified_addresses = spec.addresses.len();
        let spec = ServiceSpec { addresses, ..spec.clone() };
        Ok(Self { name, old, specified_addresses, spec, by_labels, warnings: Vec::new() })
    }

    fn all(
        transaction: &mut Transaction,
        services: &'a [(ServiceName, ServiceSpec)],
        by_labels: bool,
    ) -> Result<Vec<Self>> {
        services.iter().map(|(name, spec)| Self::new(transaction, name, spec, by_labels)).collect()
    }

    /// Tells the administrator if a file replaces a service from labels with something else.
    fn report_takeover(&mut self, transaction: &mut Transaction, network: &Network) -> Result<()> {
        let Some(old) = self.old.as_ref().filter(|old| old.by_labels) else { return Ok(()) };
        let is_more_open = self.spec.restricted_by(&old.spec, network) != self.spec;
        if is_more_open || !self.spec.includes(&old.spec) {
            let owner = candidates::owner(transaction, self.name)?;
            let effect = if is_more_open { ", and is open to clients that they kept out" } else { "" };
            self.warnings.push(format!("overrides {owner}{effect}"));
        }
        Ok(())
    }

    /// Tells the administrator if a file drops a restriction that it had, as a file that was cut short does.
    fn report_lifted_restrictions(&mut self) {
        let Some(old) = self.old.as_ref().filter(|old| !old.by_labels) else { return };
        self.warnings.extend(allow_lists::warn_of_removal(&old.spec, &self.spec));
        if old.spec.source_ranges.is_some() && self.spec.source_ranges.is_none() && self.spec.publishes() {
            self.warnings
                .push("loses its source_ranges, which opens its published ports to all clients".into());
        }
    }

    /// Removes the services from labels that own a port or an address that this service wants, and returns their
    /// names.
    fn displace_labels(
        &mut self,
        transaction: &mut Transaction,
        network: &Network,
    ) -> Result<Vec<ServiceName>> {
        let mut names = Vec::new();
        for Displaced { name, record, contested } in
            precedence::displaced_by(transaction, network, &self.spec)?
        {
            let owner = candidates::owner(transaction, &name)?;
            self.warnings
                .push(format!("takes {contested} from service {:?}, which {owner} declare", name.as_str()));
            remove(transaction, network, &name, &record)?;
            names.push(name);
        }
        Ok(names)
    }

    fn outcome(&self) -> Outcome {
        let mut spec = self.spec.clone();
        spec.addresses.sort();
        match &self.old {
            None => Outcome::Created,
            Some(old) if (&old.spec, old.by_labels) == (&spec, self.by_labels) => Outcome::Unchanged,
            Some(_) => Outcome::Changed,
        }
    }

    /// Takes the claims that the service already had if `kept`, and otherwise its new ones. Taking kept claims first
    /// blames a conflict on the newcomer.
    fn claim(&self, transaction: &mut Transaction, network: &Network, kept: bool) -> Result<()> {
        let families: Vec<_> = network.families().collect();
        let old = self.old.as_ref().map(|old| &old.spec);
        for (index, &address) in self.spec.addresses.iter().enumerate() {
            if kept == old.is_some_and(|old| old.addresses.contains(&address))
                && let Err(owner) = Claim::Address(address).take(transaction, self.name.as_str())?
            {
                let part = if index < self.specified_addresses { Part::Address(index) } else { Part::Whole };
                return Err(Refusal::service(
                    self.name,
                    part,
                    format!("address {address} belongs to service {owner:?}"),
                ));
            }
        }
        let had: HashSet<_> =
            old.iter().flat_map(|old| old.published(&families)).map(|(_, frontend, _)| frontend).collect();
        for (index, frontend, _) in
            self.spec.published(&families).filter(|(_, frontend, _)| kept == had.contains(frontend))
        {
            if let Err(owner) = Claim::Port(frontend).take(transaction, self.name.as_str())? {
                return Err(Refusal::service(
                    self.name,
                    Part::Port(index),
                    format!("{frontend} is already published by service {owner:?}"),
                ));
            }
        }
        Ok(())
    }

    fn pick_addresses(&mut self, transaction: &mut Transaction, network: &Network) -> Result<()> {
        for &range in &network.services {
            if range.family().pick(&self.spec.addresses).is_none() {
                let claim = |index| Claim::Address(range.host(index));
                let Some(index) =
                    claims::take_next(transaction, range, range.host_count(), claim, self.name.as_str())?
                else {
                    return Err(Refusal::service(
                        self.name,
                        Part::Whole,
                        format!("every address of the service range {range} is taken"),
                    ));
                };
                self.spec.addresses.push(range.host(index));
            }
        }
        self.spec.addresses.sort();
        Ok(())
    }
}

pub fn remove(
    transaction: &mut Transaction,
    network: &Network,
    name: &ServiceName,
    stored: &ServiceRecord,
) -> Result<()> {
    let mut totals = Totals::read(transaction)?;
    totals.subtract(stored, network);
    release(transaction, name, &stored.spec)?;
    transaction.delete(Key::Service(name.clone()))?;
    totals.write(transaction)
}

fn release(transaction: &mut Transaction, name: &ServiceName, stored: &ServiceSpec) -> Result<()> {
    let families: Vec<_> = stored.addresses.iter().copied().map(Family::of).collect();
    let ports = stored.published(&families).map(|(_, frontend, _)| Claim::Port(frontend));
    for claim in stored.addresses.iter().copied().map(Claim::Address).chain(ports) {
        claim.release(transaction, name.as_str())?;
    }
    Ok(())
}
