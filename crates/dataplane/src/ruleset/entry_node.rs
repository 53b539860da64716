//! Remembers by which node a connection came, when that node has left the client's address on it.
//!
//! The inner source MAC names the node, and chooses a conntrack zone for the original direction. That also keeps
//! apart one client port that arrives through two nodes at once. For the time of the route lookup, the zone is the
//! upper half of each packet's mark, and chooses a [routing table](crate::overlay). The lower half is left alone.

use selvedge_model::{Family, NodeNumber};
use selvedge_netlink::nftables::{Field::Source, Rule, Verdict::Goto};

use super::{Chain, Stack, chain};
use crate::{
    allocations::{ENTRY_NODE_MARK_BITS, ENTRY_NODE_MARK_SHIFT, ENTRY_NODE_MARKS, ENTRY_NODE_ZONES},
    schema::Set,
};

const MARKING: &str = "mark_entry_node";

pub(super) fn marking_chain() -> Chain {
    // Before Linux 6.13 a rule cannot join two values, so the number is copied bit by bit.
    let bits = (0..NodeNumber::BITS).map(|bit| {
        let mark_bit = 1 << (ENTRY_NODE_MARK_SHIFT + bit);
        Rule::default().in_zone(1 << bit, 1 << bit).set_mark(mark_bit, mark_bit)
    });
    let mark =
        [Rule::default().set_mark(ENTRY_NODE_MARKS.value, ENTRY_NODE_MARK_BITS)].into_iter().chain(bits);
    chain(MARKING, mark)
}

/// For the end of a chain just before the route lookup.
pub(super) fn mark_ours() -> Rule {
    Rule::default().in_zone(ENTRY_NODE_ZONES.value, ENTRY_NODE_ZONES.mask).then(Goto(MARKING.into()))
}

/// For the forward hook. The outer packet would inherit the mark, and be routed by it.
pub(super) fn unmark() -> Rule {
    Rule::default()
        .marked(ENTRY_NODE_MARKS.value, ENTRY_NODE_MARKS.mask)
        .in_zone(ENTRY_NODE_ZONES.value, ENTRY_NODE_ZONES.mask)
        .set_mark(0, ENTRY_NODE_MARK_BITS)
}

impl Stack {
    /// For the guard, which runs before conntrack.
    pub(super) fn note_entry_node(&self, underlay: Family) -> Rule {
        let from_outside = self.arrived_by_tunnel().not_in_set(&[Source], &self.set(Set::Workloads));
        self.tunnel.set_zone_by_sender(from_outside, &Set::Zones.name(underlay))
    }
}
