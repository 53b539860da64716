//! Chooses a workload's addresses. An address that was just freed is the last to be used again, so that
//! whatever still remembers its old owner has had time to forget.

use std::{
    collections::{HashSet, VecDeque},
    net::IpAddr,
};

use selvedge_model::Subnet;
use serde::{Deserialize, Serialize};

/// How many freed places wait their turn while there are still unused ones. An IPv6 subnet never runs out.
const RESTING: usize = 256;

/// A place is an index into all of the node's subnets at once.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pool {
    subnets: Vec<Subnet>,
    /// No place from here on was ever given out.
    unused: u64,
    /// The longest free first.
    freed: VecDeque<u64>,
}

impl Pool {
    pub fn is_of(&self, subnets: &[Subnet]) -> bool {
        self.subnets == subnets
    }

    pub fn new(subnets: &[Subnet]) -> Self {
        Self { subnets: subnets.into(), ..Self::default() }
    }

    pub fn size(&self) -> u64 {
        self.subnets.iter().map(|subnet| subnet.host_count()).min().unwrap_or(0)
    }

    pub fn addresses(&self, place: u64) -> Vec<IpAddr> {
        self.subnets.iter().map(|subnet| subnet.host(place)).collect()
    }

    /// A place with a `quarantined` address keeps its turn. One that is `in_use` goes to the back of the queue.
    pub fn take(
        &mut self,
        quarantined: &HashSet<IpAddr>,
        mut in_use: impl FnMut(IpAddr) -> bool,
    ) -> Option<u64> {
        let (mut skipped, mut used, mut found) = (Vec::new(), Vec::new(), None);
        while let Some(place) = self.next() {
            let addresses = self.addresses(place);
            if addresses.iter().any(|address| quarantined.contains(address)) {
                skipped.push(place);
            } else if addresses.into_iter().any(&mut in_use) {
                used.push(place);
            } else {
                found = Some(place);
                break;
            }
        }
        for place in skipped.into_iter().rev() {
            self.freed.push_front(place);
        }
        self.freed.extend(used);
        found
    }

    /// Takes the place that has exactly these addresses, if one has.
    pub fn claim(&mut self, addresses: &[IpAddr]) -> Option<u64> {
        let place = self
            .subnets
            .first()?
            .index_of(*addresses.first()?)
            .filter(|&place| self.addresses(place) == addresses)?;
        self.freed.retain(|&free| free != place);
        self.freed.extend((self.unused..place).take(RESTING));
        self.unused = self.unused.max(place + 1);
        Some(place)
    }

    /// `addresses` tell a place of this pool from one of the subnets that the node had before.
    pub fn free(&mut self, place: u64, addresses: &[IpAddr]) {
        if place < self.unused && self.addresses(place) == addresses && !self.freed.contains(&place) {
            self.freed.push_back(place);
        }
    }

    fn next(&mut self) -> Option<u64> {
        if self.unused < self.size() && self.freed.len() <= RESTING {
            self.unused += 1;
            return Some(self.unused - 1);
        }
        self.freed.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(subnet: &str) -> Pool {
        Pool::new(&[subnet.parse().unwrap()])
    }

    #[test]
    fn the_longest_free_address_comes_first_even_after_all_were_used() {
        let mut pool = pool("10.32.0.0/29");
        assert_eq!(
            std::iter::from_fn(|| pool.take(&HashSet::new(), |_| false)).collect::<Vec<_>>(),
            [0, 1, 2, 3, 4]
        );
        for place in [3, 0, 1] {
            pool.free(place, &pool.addresses(place));
        }
        assert_eq!(
            std::iter::from_fn(|| pool.take(&HashSet::new(), |_| false)).collect::<Vec<_>>(),
            [3, 0, 1]
        );
    }

    #[test]
    fn an_address_that_is_in_use_is_passed_over_and_not_lost() {
        let mut pool = pool("10.32.0.0/30");
        assert_eq!(pool.take(&HashSet::new(), |_| true), None);
        assert_eq!(pool.take(&HashSet::new(), |_| false), Some(0));
    }

    #[test]
    fn a_quarantined_address_is_skipped_and_keeps_its_turn() {
        let mut pool = pool("10.32.0.0/29");
        while pool.take(&HashSet::new(), |_| false).is_some() {}
        for place in [3, 0, 1] {
            pool.free(place, &pool.addresses(place));
        }
        assert_eq!(pool.take(&HashSet::from_iter(pool.addresses(3)), |_| false), Some(0));
        assert_eq!(pool.take(&HashSet::new(), |_| false), Some(3));
    }

    #[test]
    fn endless_churn_in_a_large_subnet_takes_bounded_memory() {
        let mut pool = pool("fd00::/64");
        for _ in 0..10 * RESTING {
            let place = pool.take(&HashSet::new(), |_| false).unwrap();
            pool.free(place, &pool.addresses(place));
        }
        assert_eq!(pool.freed.len(), RESTING + 1);
    }
}
