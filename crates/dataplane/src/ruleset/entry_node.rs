//! Records through which node a connection entered, when that node preserved the client's address.
//!
//! The tunnel identifies the sending node, which selects a conntrack zone for the original direction. The zone also
//! separates connections from one client port that arrive through two nodes at once. During the route lookup, the zone
//! is copied to the upper half of each packet's mark, which selects a [routing table](crate::overlay). The lower half
//! of the mark is not changed.

use selvedge_model::{Family, NodeNumber};
use selvedge_netlink::nftables::{Field::Source, Rule, Verdict::Goto};

use super::{Chain, Stack, chain};
use crate::{
    allocations::{ENTRY_NODE_MARK_BITS, ENTRY_NODE_MARK_SHIFT, ENTRY_NODE_MARKS, ENTRY_NODE_ZONES},
    schema::Set,
};

const MARKING: &str = "mark_entry_node";

pub(super) fn marking_chain() -> Chain {
    // Before Linux 6.13 a rule cannot combine two values, so the node's number is copied bit by bit.
    let bits = (0..NodeNumber::BITS).map(|bit| {
        let mark_bit = 1 << (ENTRY_NODE_MARK_SHIFT + bit);
        Rule::default().in_zone(1 << bit, 1 << bit).set_mark(mark_bit, mark_bit)
    });
    let mark =
        [Rule::default().set_mark(ENTRY_NODE_MARKS.value, ENTRY_NODE_MARK_BITS)].into_iter().chain(bits);
    chain(MARKING, mark)
}

/// Marks the packets in our zones. It must be the last rule of a chain that runs just before the route lookup.
pub(super) fn mark_ours() -> Rule {
    Rule::default().in_zone(ENTRY_NODE_ZONES.value, ENTRY_NODE_ZONES.mask).then(Goto(MARKING.into()))
}

/// Clears our mark in the forward hook. Otherwise the outer packet would inherit the mark, and be routed by it.
pub(super) fn unmark() -> Rule {
    Rule::default()
        .marked(ENTRY_NODE_MARKS.value, ENTRY_NODE_MARKS.mask)
        .in_zone(ENTRY_NODE_ZONES.value, ENTRY_NODE_ZONES.mask)
        .set_mark(0, ENTRY_NODE_MARK_BITS)
}

impl Stack {
    /// Sets the zone of a packet from an outside client. It belongs in the guard chain, which runs before conntrack.
    pub(super) fn record_entry_node(&self, underlay: Family) -> Rule {
        let from_outside = self.arrived_by_tunnel().not_in_set(&[Source], &self.set(Set::Workloads));
        self.tunnel.set_zone_by_sender(from_outside, &Set::Zones.name(underlay))
    }
}
