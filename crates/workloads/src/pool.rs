//! Allocates workload addresses. The most recently freed address is reused last, so that stale references to its
//! previous owner have time to expire.

use std::{
    collections::{HashSet, VecDeque},
    net::IpAddr,
};

use selvedge_model::Subnet;
use serde::{Deserialize, Serialize};

/// Freed slots are reused once more than this many are queued, even if unused slots remain. Without this limit the
/// queue would grow forever in an IPv6 subnet, which never runs out.
const MAX_QUEUED_FREE: usize = 256;

/// A slot is a host index that applies to all of the node's subnets, so it stands for one address in each IP family.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pool {
    subnets: Vec<Subnet>,
    /// The first slot that has never been allocated. No higher slot has been either.
    unused: u64,
    /// Free slots, in the order in which they were freed.
    freed: VecDeque<u64>,
}

impl Pool {
    pub fn has_subnets(&self, subnets: &[Subnet]) -> bool {
        self.subnets == subnets
    }

    pub fn new(subnets: &[Subnet]) -> Self {
        Self { subnets: subnets.into(), ..Self::default() }
    }

    pub fn size(&self) -> u64 {
        self.subnets.iter().map(|subnet| subnet.host_count()).min().unwrap_or(0)
    }

    pub fn addresses(&self, slot: u64) -> Vec<IpAddr> {
        self.subnets.iter().map(|subnet| subnet.host(slot)).collect()
    }

    /// Allocates the next slot. One with a `quarantined` address is skipped but keeps its position in the queue. One
    /// that is `in_use` moves to the back of the queue.
    pub fn take(
        &mut self,
        quarantined: &HashSet<IpAddr>,
        mut in_use: impl FnMut(IpAddr) -> bool,
    ) -> Option<u64> {
        let mut skipped = Vec::new();
        let mut used = Vec::new();
        let mut found = None;
        while let Some(slot) = self.next() {
            let addresses = self.addresses(slot);
            if addresses.iter().any(|address| quarantined.contains(address)) {
                skipped.push(slot);
            } else if addresses.into_iter().any(&mut in_use) {
                used.push(slot);
            } else {
                found = Some(slot);
                break;
            }
        }
        for slot in skipped.into_iter().rev() {
            self.freed.push_front(slot);
        }
        self.freed.extend(used);
        found
    }

    /// Allocates the slot that has exactly these addresses, if there is one.
    pub fn claim(&mut self, addresses: &[IpAddr]) -> Option<u64> {
        let slot = self
            .subnets
            .first()?
            .index_of(*addresses.first()?)
            .filter(|&slot| self.addresses(slot) == addresses)?;
        self.freed.retain(|&free| free != slot);
        self.freed.extend((self.unused..slot).take(MAX_QUEUED_FREE));
        self.unused = self.unused.max(slot + 1);
        Some(slot)
    }

    /// The slot is freed only if it has these `addresses`. Otherwise it belongs to subnets that the node had earlier.
    pub fn free(&mut self, slot: u64, addresses: &[IpAddr]) {
        if slot < self.unused && self.addresses(slot) == addresses && !self.freed.contains(&slot) {
            self.freed.push_back(slot);
        }
    }

    fn next(&mut self) -> Option<u64> {
        if self.unused < self.size() && self.freed.len() <= MAX_QUEUED_FREE {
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
        for slot in [3, 0, 1] {
            pool.free(slot, &pool.addresses(slot));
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
        for slot in [3, 0, 1] {
            pool.free(slot, &pool.addresses(slot));
        }
        assert_eq!(pool.take(&HashSet::from_iter(pool.addresses(3)), |_| false), Some(0));
        assert_eq!(pool.take(&HashSet::new(), |_| false), Some(3));
    }

    #[test]
    fn endless_churn_in_a_large_subnet_takes_bounded_memory() {
        let mut pool = pool("fd00::/64");
        for _ in 0..10 * MAX_QUEUED_FREE {
            let slot = pool.take(&HashSet::new(), |_| false).unwrap();
            pool.free(slot, &pool.addresses(slot));
        }
        assert_eq!(pool.freed.len(), MAX_QUEUED_FREE + 1);
    }
}
