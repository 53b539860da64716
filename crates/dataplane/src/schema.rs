//! The table's sets and maps: what each holds, and how its keys are put together.

use std::{net::SocketAddr, time::Duration};

use selvedge_model::{Family, Frontend, Masquerade, Protocol, policy::Direction};
use selvedge_netlink::nftables::{self, Data, Element, Ip, SetKind, Type, Value};

pub use selvedge_plan::View;

use crate::{ladder::Tier, tunnel::PeerId};

/// Tables are called `selvedge_1`, `selvedge_2`, …: each generation takes the next number.
const TABLE_PREFIX: &str = "selvedge_";

/// The most affinity entries on one node, for each family. Further clients are balanced as if they were new.
const AFFINITY_SIZE: u32 = 1 << 18;

/// Enough for every backend. The kernel takes the low 16 bits for the number to make room for at once.
const METER_SIZE: u32 = 1 << 20;

pub fn table_name(number: u64) -> String {
    format!("{TABLE_PREFIX}{number}")
}

/// The generation in a table's name. None for another program's table.
pub fn table_number(name: &str) -> Option<u64> {
    name.strip_prefix(TABLE_PREFIX)?.parse().ok()
}

/// Whether a frontend is looked up by the packet's destination, or as being at any address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum At {
    Exact,
    Any,
}

impl At {
    pub const BOTH: [Self; 2] = [Self::Exact, Self::Any];

    pub fn of(frontend: Frontend) -> Self {
        if frontend.is_any_address() { Self::Any } else { Self::Exact }
    }
}

/// The table's sets, each of which exists once for each family. A "frontend" in a key is address, protocol and port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Set {
    /// Every frontend that has an owner.
    Frontends,
    /// Frontend and slot → backend. Each ladder has its own, because the kernel checks a new element against every
    /// rule that reads its map.
    Backends(View, At),
    /// The frontends that enter the ladder at this tier or above. The lowest tier has no set.
    Tier(Tier),
    /// The frontends that apply only if their address is one of this node's.
    Published,
    /// The frontends left to other programs: addresses at which a host process keeps a published port, and addresses in
    /// a service range that another program serves.
    Left,
    /// The frontends that have a separate backend pool for outside clients.
    Split,
    /// The frontends that have source ranges.
    Restricted,
    /// The frontends that are [served for other nodes](selvedge_plan::FrontendPlan::serves_for_peers).
    ForPeers,
    /// Frontend → the chain that checks its source ranges. Frontends with the same ranges share one.
    SourceChains,
    /// One long list of source ranges, named by its [id](selvedge_plan::SourceRanges::id). It is added and deleted with
    /// its chain.
    SourceRanges(u64),
    /// The frontends that another program serves, once their source ranges are checked.
    Delegated,
    /// The frontends that refuse everyone, with or without a lease.
    Closed,
    /// The frontends that have session affinity.
    Sticky,
    /// Frontend and backend, for each backend that may get an affinity entry.
    StickyBackends,
    /// Frontend → the chain that records affinity with its timeout.
    Timeouts,
    /// Original destination and client → backend. Rules add the entries as packets pass.
    Affinity,
    /// A backend's address, with the count of its [handshakes](crate::ruleset::handshakes)' SYNs.
    Attempts,
    /// The same for its SYN-ACKs.
    Answers,
    /// The same for the SYNs that were sent again.
    Retries,
    /// The same for the resets that it sent.
    Resets,
    /// The frontends that masquerade this class of clients.
    Masquerading(Masquerade),
    /// The frontends whose clients keep their address on the way to another node.
    Preserving,
    /// The addresses of the cluster's workloads.
    Workloads,
    /// Each backend on this node, as both source and destination.
    Hairpin,
    /// Every known source address of another node.
    Nodes,
    /// Another node's address → its gateway address, if calls are [relayed](selvedge_model::Capabilities::relays_to_local_ports).
    Gateways,
    /// One of the two sets that hold the unspecified address while the [`lease`](crate::lease) lasts.
    Lease(bool),
    /// Holds the unspecified address for a while after the kernel has refused a query to this node's name server.
    NameServerDown,
    /// Holds the unspecified address while the name server is [restarting](crate::hold_dns_queries).
    NameServerRestarting,
    /// The other nodes' underlay addresses.
    Peers,
    /// A peer's identity on the tunnel → the conntrack zone of the connections that enter through that peer.
    Zones,
    /// The address of a policy [subject](selvedge_plan::policy::Subject) → the chain of its class.
    Subjects(Direction),
    /// This node's workloads that policy restricts in either direction.
    Isolated,
    /// The subjects that [judge their clients](selvedge_plan::policy::Subject::judges_clients).
    JudgingClients,
    /// See [`Subject::is_behind_networks`](selvedge_plan::policy::Subject::is_behind_networks).
    BehindNetworks,
    /// Pairs of addresses that belong to one container.
    Siblings,
    /// The subnets of the peers that [route replies](selvedge_plan::Peer::routes_replies). Filled only for policy.
    RoutingReplies,
}

impl Set {
    pub const FOR_POLICY: [Self; 6] = [
        Self::Subjects(Direction::Egress),
        Self::Subjects(Direction::Ingress),
        Self::Isolated,
        Self::JudgingClients,
        Self::BehindNetworks,
        Self::Siblings,
    ];

    pub const FOR_NAME_SERVER: [Self; 2] = [Self::NameServerDown, Self::NameServerRestarting];

    pub const FOR_HANDSHAKES: [Self; 4] = [Self::Attempts, Self::Answers, Self::Retries, Self::Resets];

    pub const FOR_SERVICES: [Self; 29] = [
        Self::Frontends,
        Self::Backends(View::Inside, At::Exact),
        Self::Backends(View::Inside, At::Any),
        Self::Backends(View::Outside, At::Exact),
        Self::Backends(View::Outside, At::Any),
        Self::Tier(Tier::Several),
        Self::Tier(Tier::Many),
        Self::Tier(Tier::Most),
        Self::Published,
        Self::Left,
        Self::Split,
        Self::Restricted,
        Self::ForPeers,
        Self::SourceChains,
        Self::Delegated,
        Self::Closed,
        Self::Sticky,
        Self::StickyBackends,
        Self::Timeouts,
        Self::Affinity,
        Self::Masquerading(Masquerade::Host),
        Self::Masquerading(Masquerade::NonWorkloads),
        Self::Masquerading(Masquerade::Everybody),
        Self::Preserving,
        Self::Workloads,
        Self::RoutingReplies,
        Self::Hairpin,
        Self::Nodes,
        Self::Gateways,
    ];

    /// Whether the set's elements come or go without a write of ours.
    pub fn is_volatile(self) -> bool {
        use Set::*;
        matches!(self, Affinity | Lease(_) | NameServerDown | NameServerRestarting)
    }

    pub fn name(self, family: Family) -> String {
        let name = match self {
            Self::Frontends => "frontends",
            Self::Backends(View::Inside, At::Exact) => "backends",
            Self::Backends(View::Inside, At::Any) => "any_backends",
            Self::Backends(View::Outside, At::Exact) => "outside_backends",
            Self::Backends(View::Outside, At::Any) => "outside_any_backends",
            Self::Tier(tier) => tier_name(tier),
            Self::Published => "published",
            Self::Left => "left_to_host",
            Self::Split => "split",
            Self::Restricted => "restricted",
            Self::ForPeers => "for_peers",
            Self::SourceChains => "source_chains",
            Self::SourceRanges(id) => &format!("sources_{id:016x}_"),
            Self::Delegated => "delegated",
            Self::Closed => "closed",
            Self::Sticky => "sticky",
            Self::StickyBackends => "sticky_backends",
            Self::Timeouts => "timeouts",
            Self::Affinity => "affinity",
            Self::Attempts => "attempts",
            Self::Answers => "answers",
            Self::Retries => "retries",
            Self::Resets => "resets",
            Self::Masquerading(Masquerade::Nobody) => "masquerading_nobody",
            Self::Masquerading(Masquerade::Host) => "masquerading_host",
            Self::Masquerading(Masquerade::NonWorkloads) => "masquerading_non_workloads",
            Self::Masquerading(Masquerade::Everybody) => "masquerading_everybody",
            Self::Workloads => "workloads",
            Self::Hairpin => "hairpin",
            Self::Peers => "peers",
            Self::Preserving => "preserving",
            Self::Nodes => "nodes",
            Self::Gateways => "gateways",
            Self::Lease(turn) => {
                if turn {
                    "lease_odd"
                } else {
                    "lease_even"
                }
            }
            Self::NameServerDown => "dns_down",
            Self::NameServerRestarting => "dns_restarting",
            Self::Zones => "zones",
            Self::Subjects(direction) => &format!("{direction}_subjects"),
            Self::Isolated => "isolated",
            Self::JudgingClients => "judging_clients",
            Self::BehindNetworks => "behind_networks",
            Self::Siblings => "siblings",
            Self::RoutingReplies => "routing_replies",
        };
        in_family(name, family)
    }

    /// The frontend and backend sets are allocated once, for `capacity` elements. The other sets grow as needed.
    pub fn declare(self, family: Family, capacity: usize) -> nftables::Set {
        let address = Type::Address(ip(family));
        let frontend = |more: &[Type]| [&[address, Type::Protocol, Type::Port], more].concat();
        let backend = vec![address, Type::Port];
        let (key, kind, size) = match self {
            Self::Frontends => (frontend(&[]), SetKind::Plain, Some(capacity as u32)),
            Self::Backends(..) => (frontend(&[Type::Number]), SetKind::Map(backend), Some(capacity as u32)),
            Self::Tier(_)
            | Self::Published
            | Self::Left
            | Self::Split
            | Self::Restricted
            | Self::ForPeers
            | Self::Delegated
            | Self::Closed
            | Self::Sticky
            | Self::Preserving
            | Self::Masquerading(_) => (frontend(&[]), SetKind::Plain, None),
            Self::StickyBackends => (frontend(&backend), SetKind::Plain, None),
            Self::Timeouts | Self::SourceChains => (frontend(&[]), SetKind::VerdictMap, None),
            Self::Affinity => (frontend(&[address]), SetKind::DynamicMap(backend), Some(AFFINITY_SIZE)),
            Self::Workloads | Self::RoutingReplies | Self::SourceRanges(_) => {
                (vec![address], SetKind::Intervals, None)
            }
            Self::Hairpin | Self::Siblings => (vec![address, address], SetKind::Plain, None),
            Self::Subjects(_) | Self::BehindNetworks => (vec![address], SetKind::VerdictMap, None),
            Self::Peers | Self::Nodes | Self::Isolated | Self::JudgingClients => {
                (vec![address], SetKind::Plain, None)
            }
            Self::Lease(_) | Self::NameServerRestarting => (vec![address], SetKind::Expiring, None),
            Self::Attempts | Self::Answers | Self::Retries | Self::Resets => {
                (vec![address], SetKind::Meter, Some(METER_SIZE))
            }
            Self::NameServerDown => (vec![address], SetKind::Dynamic, Some(16)),
            Self::Gateways => (vec![address], SetKind::Map(vec![address]), None),
            Self::Zones => (vec![PeerId::KEY_TYPE], SetKind::Map(vec![Type::Zone]), None),
        };
        nftables::Set { name: self.name(family), key, kind, size }
    }
}

pub fn tier_name(tier: Tier) -> &'static str {
    match tier {
        Tier::Few => "few",
        Tier::Several => "several",
        Tier::Many => "many",
        Tier::Most => "most",
    }
}

pub fn in_family(name: &str, family: Family) -> String {
    format!("{name}{}", if family == Family::V4 { 4 } else { 6 })
}

pub fn timeout_chain(family: Family, timeout: Duration) -> String {
    in_family(&format!("remember_{}s_", timeout.as_secs()), family)
}

pub fn ip(family: Family) -> Ip {
    match family {
        Family::V4 => Ip::V4,
        Family::V6 => Ip::V6,
    }
}

pub fn frontend_key(frontend: Frontend) -> Data {
    Data::default().address(frontend.address).protocol(frontend.protocol.number()).port(frontend.port)
}

/// Takes a frontend off the start of a key.
pub fn take_frontend(key: &mut Data, family: Family) -> Option<Frontend> {
    let address = key.take_address(ip(family))?;
    Some(Frontend { address, protocol: Protocol::from_number(key.take_protocol()?)?, port: key.take_port()? })
}

/// The backend that an element maps to.
pub fn backend_of(element: &Element, family: Family) -> Option<SocketAddr> {
    let Value::Data(mut data) = element.value else { return None };
    Some(SocketAddr::new(data.take_address(ip(family))?, data.take_port()?))
}
