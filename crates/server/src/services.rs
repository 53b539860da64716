//! Creates, replaces and deletes services, together with their claims.

use std::{collections::HashSet, time::SystemTime};

use selvedge_model::{Family, Network, Part, Protocol, ServiceName, ServiceSpec, check_name, limits};
use selvedge_protocol::{
    Position,
    call::{Applied, AppliedService, Apply, DeleteServices, Outcome, Refusal},
    record::{Key, ServiceRecord},
};

use crate::{
    State,
    claims::{self, Claim, Totals},
    labels,
    transaction::{Result, Transaction},
};

/// One service on its way into the store.
struct Pending<'a> {
    name: &'a ServiceName,
    old: Option<ServiceRecord>,
    spec: ServiceSpec,
    /// How many of the spec's addresses were written by the operator. They come first.
    written_addresses: usize,
    by_labels: bool,
}

pub fn apply(state: &State, Apply { services, dry_run }: Apply) -> Result<Applied> {
    let mut names = HashSet::new();
    for (name, spec) in &services {
        check(state, name, spec)?;
        if !names.insert(name) {
            return Err(refusal(name, Part::Whole, "it is declared twice".into()));
        }
    }
    let (services, position) = state.store.transact(|transaction| {
        let applied = write(transaction, &state.network, &services, dry_run, false)?;
        let changed = services.iter().zip(&applied).filter(|(_, it)| it.outcome != Outcome::Unchanged);
        labels::reconsider(transaction, state, changed.map(|((name, _), _)| name))?;
        if dry_run {
            transaction.discard_writes();
        }
        Ok(applied)
    })?;
    Ok(Applied { position, services })
}

/// Creates or replaces a service for a container's labels.
pub fn declare(
    transaction: &mut Transaction,
    state: &State,
    name: &ServiceName,
    spec: &ServiceSpec,
) -> Result<()> {
    check(state, name, spec)?;
    write(transaction, &state.network, &[(name.clone(), spec.clone())], false, true).map(drop)
}

fn check(state: &State, name: &ServiceName, spec: &ServiceSpec) -> Result<()> {
    check_name("service", name.as_str()).map_err(|why| refusal(name, Part::Whole, why.0))?;
    spec.check(&state.network).map_err(|(part, why)| refusal(name, part, why))?;
    let families: Vec<_> = state.network.families().collect();
    match spec.published(&families).find(|(_, f, _)| (f.protocol, f.port) == (Protocol::Tcp, state.port)) {
        Some((index, own, _)) => Err(refusal(
            name,
            Part::Port(index),
            format!("{own} cannot be published: Selvedge's server uses it"),
        )),
        None => Ok(()),
    }
}

fn write(
    transaction: &mut Transaction,
    network: &Network,
    services: &[(ServiceName, ServiceSpec)],
    dry_run: bool,
    by_labels: bool,
) -> Result<Vec<AppliedService>> {
    let mut all = services
        .iter()
        .map(|(name, spec)| Pending::new(transaction, name, spec, by_labels))
        .collect::<Result<Vec<_>>>()?;
    let outcomes: Vec<_> = all.iter().map(Pending::outcome).collect();
    let mut changed: Vec<_> =
        all.iter_mut().filter(|pending| pending.outcome() != Outcome::Unchanged).collect();

    // All release before any claims, so that two services can swap ports. What was kept is claimed before
    // what was asked for, and that before any address is picked.
    let mut totals = Totals::read(transaction)?;
    for Pending { name, old, .. } in &changed {
        old.iter().try_for_each(|old| release(transaction, &mut totals, name, &old.spec))?;
    }
    for kept in [true, false] {
        changed.iter().try_for_each(|pending| pending.claim(transaction, network, kept))?;
    }
    let now = SystemTime::now().into();
    for pending in &mut changed {
        pending.pick_addresses(transaction, network)?;
        totals.services += 1;
        totals.fixed_backends += pending.spec.backends.len();
        for (what, total, limit) in [
            ("services", totals.services, limits::SERVICES),
            ("backends", totals.fixed_backends, limits::BACKENDS),
        ] {
            if total > limit {
                return Err(refusal(
                    pending.name,
                    Part::Whole,
                    format!("the cluster would pass the limit of {limit} {what}"),
                ));
            }
        }
        let record = ServiceRecord {
            created: pending.old.as_ref().map_or(now, |old| old.created),
            spec: pending.spec.clone(),
            by_labels,
        };
        transaction.put(Key::Service(pending.name.clone()), &record)?;
    }
    if !changed.is_empty() {
        totals.write(transaction)?;
    }
    let describe = |(Pending { old, mut spec, .. }, outcome)| {
        spec.addresses.sort();
        let before = old.filter(|_| dry_run && outcome == Outcome::Changed).map(|old| old.spec);
        AppliedService { outcome, addresses: spec.addresses, before, overridden: Vec::new() }
    };
    Ok(all.into_iter().zip(outcomes).map(describe).collect())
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
        let (written_addresses, spec) = (spec.addresses.len(), ServiceSpec { addresses, ..spec.clone() });
        let pending = Self { name, old, written_addresses, spec, by_labels };
        // A file takes a service over from labels only by agreeing with them.
        if let Some(old) = pending.old.as_ref().filter(|old| old.by_labels && !by_labels)
            && !pending.spec.includes(&old.spec)
        {
            let owner = labels::owner(transaction, name)?;
            let why = format!(
                "it is declared otherwise by {owner}; to take it over, first apply what `selvedge get service {name} -o yaml` prints"
            );
            return Err(refusal(name, Part::Whole, why));
        }
        Ok(pending)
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

    /// Claims either what the service already had, or the rest. So a conflict is blamed on the newcomer.
    fn claim(&self, transaction: &mut Transaction, network: &Network, kept: bool) -> Result<()> {
        let families: Vec<_> = network.families().collect();
        let old = self.old.as_ref().map(|old| &old.spec);
        for (index, &address) in self.spec.addresses.iter().enumerate() {
            if kept == old.is_some_and(|old| old.addresses.contains(&address))
                && let Err(owner) = Claim::Address(address).take(transaction, self.name.as_str())?
            {
                let part = if index < self.written_addresses { Part::Address(index) } else { Part::Whole };
                return Err(refusal(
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
                return Err(refusal(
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
                    return Err(refusal(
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

pub fn delete(state: &State, DeleteServices { mut names }: DeleteServices) -> Result<Position> {
    names.sort();
    names.dedup();
    let deleted = state.store.transact(|transaction| {
        for name in &names {
            match transaction.get(Key::Service(name.clone()))? {
                None => return Err(Refusal::Denied(format!("there is no service {:?}", name.as_str()))),
                Some(ServiceRecord { by_labels: true, .. }) => {
                    let owner = labels::owner(transaction, name)?;
                    return Err(refusal(
                        name,
                        Part::Whole,
                        format!("it is declared by {owner}, and goes with the last such container"),
                    ));
                }
                Some(ServiceRecord { spec, .. }) => remove(transaction, name, &spec)?,
            }
        }
        labels::reconsider(transaction, state, &names)
    });
    deleted.map(|((), position)| position)
}

pub fn remove(transaction: &mut Transaction, name: &ServiceName, stored: &ServiceSpec) -> Result<()> {
    let mut totals = Totals::read(transaction)?;
    release(transaction, &mut totals, name, stored)?;
    transaction.delete(Key::Service(name.clone()))?;
    totals.write(transaction)
}

fn release(
    transaction: &mut Transaction,
    totals: &mut Totals,
    name: &ServiceName,
    stored: &ServiceSpec,
) -> Result<()> {
    totals.services -= 1;
    totals.fixed_backends -= stored.backends.len();
    let families: Vec<_> = stored.addresses.iter().copied().map(Family::of).collect();
    let ports = stored.published(&families).map(|(_, frontend, _)| Claim::Port(frontend));
    (stored.addresses.iter().copied().map(Claim::Address).chain(ports))
        .try_for_each(|claim| claim.release(transaction, name.as_str()))
}

fn refusal(service: &ServiceName, part: Part, message: String) -> Refusal {
    Refusal::Service { service: service.clone(), part, message }
}
