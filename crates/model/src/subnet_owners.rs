//! Finds the nodes that claim a subnet. Two subnets conflict if they overlap, even when they are not equal.

use std::collections::{BTreeMap, BTreeSet};

use crate::{NodeName, Subnet, Timestamp};

/// The older node wins, then the one with the lower name.
type Claim = (Timestamp, NodeName);

/// The claims to each subnet. No set of claims is empty.
#[derive(Debug, Default)]
pub(crate) struct SubnetOwners(BTreeMap<Subnet, BTreeSet<Claim>>);

impl SubnetOwners {
    pub fn claim(&mut self, subnet: Subnet, claim: Claim) {
        self.0.entry(subnet).or_default().insert(claim);
    }

    pub fn release(&mut self, subnet: Subnet, claim: &Claim) {
        if self.0.get_mut(&subnet).is_some_and(|claims| claims.remove(claim) && claims.is_empty()) {
            self.0.remove(&subnet);
        }
    }

    /// Every claim that overlaps `subnet`. The subnets contained in it follow it directly in the map's order.
    pub fn claims(&self, subnet: Subnet) -> impl Iterator<Item = &Claim> {
        let wider = std::iter::successors(subnet.net().supernet(), |net| net.supernet());
        let within = self.0.range(subnet..).take_while(move |(other, _)| subnet.net().contains(&other.net()));
        wider.filter_map(|net| self.0.get(&net.into())).chain(within.map(|(_, claims)| claims)).flatten()
    }
}
