//! Counts how much of the cluster's limits services use, and refuses a change that would exceed one.

use selvedge_model::{Network, Part, ServiceName, ServiceSpec, limits};
use selvedge_protocol::{
    call::Refusal,
    record::{SERVICES, ServiceRecord},
};

use crate::{
    claims::Totals,
    transaction::{Result, Transaction},
};

impl Totals {
    pub(super) fn add(&mut self, spec: &ServiceSpec, by_labels: bool, network: &Network) {
        self.services += 1;
        self.labelled_services += usize::from(by_labels);
        self.fixed_backends += spec.backends.len();
        *self.usage.get_or_insert_default() += spec.usage(network);
    }

    pub(super) fn subtract(
        &mut self,
        ServiceRecord { spec, by_labels, .. }: &ServiceRecord,
        network: &Network,
    ) {
        self.services = self.services.saturating_sub(1);
        self.labelled_services = self.labelled_services.saturating_sub(usize::from(*by_labels));
        self.fixed_backends = self.fixed_backends.saturating_sub(spec.backends.len());
        *self.usage.get_or_insert_default() -= spec.usage(network);
    }

    /// Each total, with its limit and its name in messages.
    fn measures(&self) -> [(usize, usize, &'static str); 6] {
        let usage = self.usage.unwrap_or_default();
        [
            (self.services, limits::SERVICES, "services"),
            (self.fixed_backends, limits::BACKENDS, "backends"),
            (usage.frontends, limits::FRONTENDS, "frontends"),
            (usage.paths, limits::PATHS, "frontends times backends"),
            (usage.source_ranges, limits::SOURCE_RANGES, "source ranges"),
            (usage.allowed_peers, limits::ALLOWED_PEERS, "allowed peers"),
        ]
    }

    /// Refuses the service that was added last if a total exceeds its limit. A cluster that exceeded the limit
    /// `before`, because an older release did not have it, may stay as large as it was.
    pub(super) fn check(&self, before: &Self, service: &ServiceName, by_labels: bool) -> Result<()> {
        for ((total, limit, what), (earlier, ..)) in self.measures().into_iter().zip(before.measures()) {
            // The last tenth is kept for services files, so that labels cannot lock the administrator out.
            let (limit, whose) =
                if by_labels { (limit / 10 * 9, " that holds for labels") } else { (limit, "") };
            if total > limit.max(earlier) {
                let advice = if what.starts_with("frontends") {
                    "a frontend is one port in one family, so use narrower port ranges, or delete other services"
                } else {
                    "declare fewer, or delete other services"
                };
                let reason = format!("the cluster would pass the limit of {limit} {what}{whose}; {advice}");
                return Err(Refusal::service(service, Part::Whole, reason));
            }
        }
        Ok(())
    }

    /// Whether these services would fit into an empty cluster.
    pub fn fit_alone(services: &[(ServiceName, ServiceSpec)], network: &Network) -> bool {
        let mut totals = Self::default();
        for (_, spec) in services {
            totals.add(spec, false, network);
        }
        totals.measures().into_iter().all(|(total, limit, _)| total <= limit)
    }
}

/// Recounts the stored services if the totals were last written by a release that does not track usage. In that case
/// it returns the services from labels, newest first. Call it before the transaction writes any service.
pub fn recount(transaction: &mut Transaction, network: &Network) -> Result<Vec<ServiceName>> {
    let stored = Totals::read(transaction)?;
    if stored.usage.is_some() || stored.services == 0 {
        return Ok(Vec::new());
    }
    let mut totals = Totals { services: 0, labelled_services: 0, fixed_backends: 0, ..stored };
    let mut labelled = Vec::new();
    for (name, record) in transaction.list::<ServiceRecord>(SERVICES)? {
        totals.add(&record.spec, record.by_labels, network);
        if record.by_labels {
            labelled.push((record.created, ServiceName::new(name)));
        }
    }
    totals.write(transaction)?;
    labelled.sort();
    Ok(labelled.into_iter().rev().map(|(_, name)| name).collect())
}
