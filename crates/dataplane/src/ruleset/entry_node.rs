//! Remembers by which node a connection came, when that node has left the client's address on it.
//!
//! The inner source MAC names the node, and chooses a conntrack zone for the original direction. That also keeps
//! apart one client port that arrives through two nodes at once. For the time of the route lookup, the zone is the
//! upper half of each packet's mark, and chooses a [routing table](crate::overlay). The lower half is left alone.

use selvedge_model::{Family, NodeNumber};
use selvedge_netlink::nftables::{Field::Source, Rule, Verdict::Goto};

use super::{Chain, Stack, chain};
use crate::{DEVICE, schema::Set};

/// The three bits above a node's number, by which a zone or a mark is ours.
const ZONE_SIGN: u16 = 0x6000;
const ZONE_SIGN_MASK: u16 = 0xe000;
pub const SIGN: u32 = (ZONE_SIGN as u32) << 16;
pub const SIGN_MASK: u32 = (ZONE_SIGN_MASK as u32) << 16;
pub const MARK_MASK: u32 = 0xffff_0000;

const MARKING: &str = "mark_entry_node";

pub fn zone(number: NodeNumber) -> u16 {
    ZONE_SIGN | number.get()
}

pub fn mark(number: NodeNumber) -> u32 {
    u32::from(zone(number)) << 16
}

pub(super) fn marking_chain() -> Chain {
    // Before Linux 6.13 a rule cannot join two values, so the number is copied bit by bit.
    let bits = (0..NodeNumber::BITS)
        .map(|bit| Rule::default().in_zone(1 << bit, 1 << bit).set_mark(1 << (16 + bit), 1 << (16 + bit)));
    let mark = [Rule::default().set_mark(SIGN, MARK_MASK)].into_iter().chain(bits);
    chain(MARKING, mark)
}

/// For the end of a chain just before the route lookup.
pub(super) fn mark_ours() -> Rule {
    Rule::default().in_zone(ZONE_SIGN, ZONE_SIGN_MASK).then(Goto(MARKING.into()))
}

/// For the forward hook. The outer packet would inherit the mark, and be routed by it.
pub(super) fn unmark() -> Rule {
    Rule::default().marked(SIGN, SIGN_MASK).in_zone(ZONE_SIGN, ZONE_SIGN_MASK).set_mark(0, MARK_MASK)
}

impl Stack {
    /// For the guard, which runs before conntrack.
    pub(super) fn note_entry_node(&self, underlay: Family) -> Rule {
        let of_stranger = self.rule().arrived_on(DEVICE).not_in_set(&[Source], &self.set(Set::Workloads));
        of_stranger.zone_by_mac(&Set::Zones.name(underlay))
    }
}
