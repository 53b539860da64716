//! Chooses the services whose published ports are served, when they need more than the [`limits`] allow.
//!
//! Swarm accepts services of any size, so each node must enforce the limits itself. Services are admitted smallest
//! first, then oldest first, so huge services never crowd out ordinary ones. Sizes do not depend on the node: nodes
//! relay connections to each other, so they must all make the same choice.

use std::collections::HashMap;

use selvedge_model::{Timestamp, limits};

use crate::{
    labels::ServiceOptions,
    records::{Id, ServiceRecord},
    restriction::Access,
};

/// The most that a service's published ports need on any node. It is computed without building any frontend.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Demand {
    frontends: usize,
    source_ranges: usize,
    created: Timestamp,
}

impl Demand {
    pub fn of(service: &ServiceRecord, options: &ServiceOptions) -> Self {
        let ingress_ports = service.ports.len();
        let is_host_restricted = options.host_access != Access::default();
        let host_ports = if is_host_restricted { service.host_ports.len() } else { 0 };
        // An ingress port also has a relay frontend.
        let mut demand = Self { frontends: ingress_ports, source_ranges: 0, created: service.created };
        for (ports, access) in [(ingress_ports, &options.access), (host_ports, &options.host_access)] {
            if ports > 0 {
                let frontends = ports.saturating_mul(access.max_frontends_per_port());
                demand.frontends = demand.frontends.saturating_add(frontends);
                demand.source_ranges = demand.source_ranges.max(access.sources.as_ref().map_or(0, Vec::len));
            }
        }
        demand
    }

    /// Returns the limit that this service exceeds, given what the admitted services already use.
    fn excess(&self, used: &Self) -> Option<String> {
        let check = |noun: &str, own: usize, used: usize, per_service: usize, total: usize| {
            if own > per_service {
                Some(format!("it needs {own} {noun}, and the limit for one service is {per_service}"))
            } else if used + own > total {
                Some(format!("it needs {own} {noun}, and the limit for all services together is {total}"))
            } else {
                None
            }
        };
        let frontends = check(
            "frontends",
            self.frontends,
            used.frontends,
            limits::FRONTENDS_PER_DECLARATION,
            limits::FRONTENDS,
        );
        frontends.or_else(|| {
            check(
                "source ranges",
                self.source_ranges,
                used.source_ranges,
                limits::SOURCE_RANGES_PER_SERVICE,
                limits::SOURCE_RANGES,
            )
        })
    }
}

#[derive(Default)]
pub(super) struct Capacity {
    demands: HashMap<Id, Demand>,
    /// The exceeded limit, for each service that is not served.
    refusals: HashMap<Id, String>,
}

impl Capacity {
    pub fn refusal(&self, id: &Id) -> Option<&str> {
        self.refusals.get(id).map(String::as_str)
    }

    /// Replaces some services' demands. None removes a service. Returns the services whose refusal has changed.
    pub fn update(&mut self, demands: impl Iterator<Item = (Id, Option<Demand>)>) -> Vec<Id> {
        let mut has_changed = false;
        for (id, demand) in demands {
            let old = match demand {
                Some(demand) => self.demands.insert(id, demand),
                None => self.demands.remove(&id),
            };
            has_changed |= old != demand;
        }
        if !has_changed {
            return Vec::new();
        }

        let mut ranked = Vec::from_iter(&self.demands);
        ranked.sort_unstable_by_key(|&(id, demand)| {
            (demand.frontends.saturating_add(demand.source_ranges), demand.created, id)
        });
        let old = std::mem::take(&mut self.refusals);
        let mut used = Demand::default();
        for (id, demand) in ranked {
            if let Some(reason) = demand.excess(&used) {
                self.refusals.insert(id.clone(), reason);
            } else {
                used.frontends += demand.frontends;
                used.source_ranges += demand.source_ranges;
            }
        }
        let refused = old.keys().chain(self.refusals.keys());
        refused.filter(|&id| old.get(id) != self.refusals.get(id)).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_service_is_refused_until_there_is_room() {
        for (frontends, source_ranges, fitting) in [(140_000_usize, 0, 5), (3, 65_000, 15)] {
            let demand =
                |extra: usize| Demand { frontends: frontends + extra, source_ranges, ..Demand::default() };
            let largest = Id::from("largest");
            let mut capacity = Capacity::default();
            assert!(capacity.update([(largest.clone(), Some(demand(1)))].into_iter()).is_empty());

            let others = (0..fitting).map(|number| (Id::from(number.to_string()), Some(demand(0))));
            assert_eq!(capacity.update(others), std::slice::from_ref(&largest));
            assert!(capacity.refusal(&largest).unwrap().contains("all services together"));

            assert_eq!(capacity.update([(Id::from("0"), None)].into_iter()), std::slice::from_ref(&largest));
            assert_eq!(capacity.refusal(&largest), None);
        }
    }
}
