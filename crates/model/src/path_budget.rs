//! Keeps frontends times backends, summed over all services, within [`limits::PATHS`].
//!
//! A server cannot enforce this limit in advance, because workloads and endpoints come and go. When the services
//! together need more, one common cap applies to each. That reduces the largest services and does not affect the
//! others.

use std::collections::{BTreeMap, HashMap};

use crate::{BackendGroup, BackendState, Family, Service, ServiceName, limits};

#[derive(Debug)]
pub(crate) struct PathBudget {
    /// The paths that each service would have with no cap. Never zero.
    demands: HashMap<ServiceName, usize>,
    /// How many services have each demand. Never zero.
    histogram: BTreeMap<usize, usize>,
    total: usize,
    cap: usize,
}

impl Default for PathBudget {
    fn default() -> Self {
        Self { demands: HashMap::new(), histogram: BTreeMap::new(), total: 0, cap: limits::PATHS_PER_SERVICE }
    }
}

impl PathBudget {
    /// The most paths that one service may have, as of the last [`update_cap`](Self::update_cap).
    pub fn cap(&self) -> usize {
        self.cap
    }

    pub fn set_demand(&mut self, service: ServiceName, demand: usize) {
        let old =
            if demand == 0 { self.demands.remove(&service) } else { self.demands.insert(service, demand) };
        if let Some(old) = old {
            self.total -= old;
            match self.histogram.get_mut(&old) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.histogram.remove(&old),
            }
        }
        if demand > 0 {
            self.total += demand;
            *self.histogram.entry(demand).or_default() += 1;
        }
    }

    /// Recomputes the cap, and returns the services that the change affects. The cap is halved or doubled, so it rarely
    /// changes.
    pub fn update_cap(&mut self) -> Vec<ServiceName> {
        let total_under = |cap: usize| -> usize {
            self.histogram.iter().map(|(&demand, &count)| demand.min(cap) * count).sum()
        };
        let mut cap = limits::PATHS_PER_SERVICE;
        while self.total > limits::PATHS && cap > 1 && total_under(cap) > limits::PATHS {
            cap /= 2;
        }
        let old = std::mem::replace(&mut self.cap, cap);
        if old == cap {
            return Vec::new();
        }
        let capped = self.demands.iter().filter(|&(_, &demand)| demand > old.min(cap));
        capped.map(|(service, _)| service.clone()).collect()
    }
}

/// A service's frontends times the map slots that its backends need in the family that has the most. Weights count
/// after division by their greatest common divisor, as they do in a plan.
pub(crate) fn demand<'a>(service: &Service, groups: impl Iterator<Item = &'a BackendGroup>) -> usize {
    let (mut sums, mut divisors) = ([0usize; 2], [0usize; 2]);
    for backend in groups.flat_map(|group| &group.backends) {
        if backend.state != BackendState::Down {
            let family = Family::of(backend.address) as usize;
            let weight = backend.weight.get().into();
            sums[family] += weight;
            divisors[family] = greatest_common_divisor(divisors[family], weight);
        }
    }
    let slots = sums.into_iter().zip(divisors).filter_map(|(sum, divisor)| sum.checked_div(divisor));
    service.ports.len().saturating_mul(slots.max().unwrap_or(0)).min(limits::PATHS_PER_SERVICE)
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    use crate::{Change, Cluster, GroupId, ServiceSpec, Timestamp};

    use super::*;

    /// Adds a service with two backends of these weights. The ports `1-1000` give it 1,000 frontends.
    fn add(cluster: &mut Cluster, number: u8, ports: &str, weights: [i64; 2]) {
        let backend = |(index, weight): (usize, i64)| crate::FixedBackend {
            weight: weight.try_into().unwrap(),
            ..format!("192.0.2.{}", index + 1).parse().unwrap()
        };
        let spec = ServiceSpec {
            addresses: vec![[10, 48, 0, number].into()],
            ports: vec![ports.parse().unwrap()],
            backends: weights.into_iter().enumerate().map(backend).collect(),
            ..Default::default()
        };
        let name = ServiceName::new(format!("s{number}"));
        cluster.apply(Change::Group(GroupId::new(name.as_str()), spec.group(&name)));
        cluster.apply(Change::Service(name, Some(spec.service(Timestamp(0)))));
    }

    #[test]
    fn the_largest_services_are_capped_while_the_sum_is_over_the_limit() {
        let mut cluster = Cluster::default();
        add(&mut cluster, 1, "80", [999, 1000]);
        for number in 2..10 {
            add(&mut cluster, number, "1-1000", [1000, 1000]);
        }
        for number in 10..12 {
            add(&mut cluster, number, "1-1000", [999, 1000]);
        }
        cluster.take_dirty();
        assert_eq!(cluster.paths_per_service(), limits::PATHS_PER_SERVICE);

        add(&mut cluster, 12, "1-1000", [999, 1000]);
        assert_eq!(cluster.take_dirty().frontends.len(), 3000, "only the three large ones are replanned");
        assert_eq!(cluster.paths_per_service(), limits::PATHS_PER_SERVICE / 2);

        cluster.apply(Change::Service(ServiceName::new("s10"), None));
        assert_eq!(cluster.take_dirty().frontends.len(), 3000);
        assert_eq!(cluster.paths_per_service(), limits::PATHS_PER_SERVICE);
    }
}
