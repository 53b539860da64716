//! Every number that the data plane claims in a space that it shares with other programs. Allocate new ones here.
//!
//! | space | values | use |
//! |---|---|---|
//! | packet mark, bits 29 to 31 | `0b011` | says that bits 16 to 28 are ours |
//! | packet mark, bits 16 to 28 | a node's number | the entry node of a connection, during a route lookup |
//! | packet mark, bits 0 to 15 | none | left to other programs, such as kube-proxy (`0x4000`, `0x8000`) |
//! | conntrack zone, original direction | `0x6000` to `0x7fff` | the entry node of a connection |
//! | conntrack zone, original direction | `0x5fff` | DNS queries while the agent is not running |
//! | conntrack mark and labels | none | |
//! | packet priority | `7470:7470` | a forwarded packet that has no conntrack entry |
//! | tc filter priority and handle | 65535 and 7470 | the fast path's programs, on a link that has a qdisc for filters |
//! | routing table | 7,470,000 to 7,478,191 | the route back to each entry node |
//! | routing rule priority | 740 to 745, or just ahead of a VPN's | the rules that choose those tables, and the main one |
//! | link group | 7470 | no link may be in it, because it identifies those rules |
//! | route protocol | 74 | the routes through the tunnel |
//! | route protocol | 75 | the routes to local workloads, which the `workloads` crate writes |
//! | NFLOG group | 7470 | the packets that policy would deny, in log-only mode |
//! | route metric | 2048 | the overlay's routes, beside another pod network |

use std::ops::Range;

use selvedge_model::NodeNumber;
use selvedge_netlink::route::{FilterPosition, RuleOwner};

/// Matches the numbers whose bits under `mask` equal `value`.
#[derive(Clone, Copy, Debug)]
pub struct Masked<T> {
    pub value: T,
    pub mask: T,
}

/// The conntrack zones that name an entry node. The bits outside the mask are the node's number.
pub const ENTRY_NODE_ZONES: Masked<u16> = Masked { value: 0x6000, mask: 0xe000 };

pub const NAME_SERVER_ZONE: u16 = 0x5fff;

/// An entry node's packet mark is its zone, shifted left by this many bits.
pub const ENTRY_NODE_MARK_SHIFT: u32 = 16;

/// All the bits of the packet mark that hold an entry node's zone.
pub const ENTRY_NODE_MARK_BITS: u32 = (u16::MAX as u32) << ENTRY_NODE_MARK_SHIFT;

/// The packet marks that name an entry node.
pub const ENTRY_NODE_MARKS: Masked<u32> = Masked {
    value: (ENTRY_NODE_ZONES.value as u32) << ENTRY_NODE_MARK_SHIFT,
    mask: (ENTRY_NODE_ZONES.mask as u32) << ENTRY_NODE_MARK_SHIFT,
};

pub fn entry_node_zone(number: NodeNumber) -> u16 {
    ENTRY_NODE_ZONES.value | number.get()
}

pub fn entry_node_mark(number: NodeNumber) -> u32 {
    u32::from(entry_node_zone(number)) << ENTRY_NODE_MARK_SHIFT
}

/// One routing table for each node number, well clear of the tables that people number by hand.
pub const REPLY_TABLES: Range<u32> = 7_470_000..7_470_000 + (1 << NodeNumber::BITS);

pub fn reply_table(number: NodeNumber) -> u32 {
    REPLY_TABLES.start + u32::from(number.get())
}

/// The priority of the first routing rule, unless another program's rules make it lower.
pub const RULE_PRIORITY: u32 = 740;

pub const RULE_OWNER: RuleOwner = RuleOwner::Tag(7470);

/// Identifies the routes through the tunnel: `ip route show proto 74`.
pub const ROUTE_PROTOCOL: u8 = 74;

/// Keeps the fast path from learning from a packet. `bpf/learn.h` has the same number.
pub const UNTRACKED_PRIORITY: u32 = 0x7470_7470;

pub const FAST_PATH_FILTER: FilterPosition = FilterPosition { priority: u16::MAX, handle: 7470 };

pub const POLICY_LOG_GROUP: u16 = 7470;

/// Above the default metric of both families, so that our routes and another pod network's never replace each other.
pub const HANDOVER_METRIC: u32 = 2048;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_owners_share_a_bit_of_the_packet_mark() {
        let node_numbers = ((1 << NodeNumber::BITS) - 1) << ENTRY_NODE_MARK_SHIFT;
        let owners =
            [("other programs", 0xffff), ("node numbers", node_numbers), ("our tag", ENTRY_NODE_MARKS.mask)];
        let mut taken = 0;
        for (owner, bits) in owners {
            assert_eq!(taken & bits, 0, "the bits of {owner} are already taken");
            taken |= bits;
        }
        assert_eq!(node_numbers | ENTRY_NODE_MARKS.mask, ENTRY_NODE_MARK_BITS);
    }

    #[test]
    fn our_zones_exclude_the_default_zone_and_have_room_for_every_node() {
        let Masked { value, mask } = ENTRY_NODE_ZONES;
        assert!(value != 0 && value & !mask == 0);
        assert!(NAME_SERVER_ZONE != 0 && NAME_SERVER_ZONE & mask != value);
        assert_eq!(!mask, (1 << NodeNumber::BITS) - 1);
    }

    #[test]
    fn routing_numbers_are_distinct() {
        assert!((0..=255).all(|reserved| !REPLY_TABLES.contains(&reserved)));
        assert_ne!(ROUTE_PROTOCOL, selvedge_workloads::ROUTE_PROTOCOL);
    }
}
