//! The tunnel between nodes: one VXLAN device with learning off, and static entries for each peer.
//!
//! Only this module knows the device's name and kind, how its packets are recognised, and how peers are addressed on
//! it. Rules and routes are given a `Tunnel` and ask it. The planner needs the size of the headers to work out MTUs, so
//! that one fact is in [`Vxlan::overhead`].

mod device;

use std::net::{IpAddr, Ipv6Addr};

use anyhow::Result;
use selvedge_model::{Family, Network, Protocol, Subnet, Vxlan};
use selvedge_netlink::{
    nftables::{Data, Rule, Type},
    route::{LinkKind, Mac, Routing},
};
use selvedge_plan::Peer;

pub(crate) use self::device::{Device, remove};

const NAME: &str = "selvedge0";

/// The name of the link that carries packets to and from other nodes, for firewall rules and messages.
pub const fn link_name() -> &'static str {
    NAME
}

/// Whether the link with this name is part of the tunnel.
pub fn is_ours(link_name: &str) -> bool {
    link_name == NAME
}

/// How many packets have arrived through the tunnel in the calling thread's network namespace. None without a tunnel.
pub fn received_packets() -> Option<u64> {
    let statistics = std::fs::read_to_string("/proc/thread-self/net/dev").ok()?;
    let counters =
        statistics.lines().find_map(|line| line.trim_start().strip_prefix(NAME)?.strip_prefix(':'))?;
    counters.split_whitespace().nth(1)?.parse().ok()
}

/// The local underlay address of the tunnel in the kernel, if there is a tunnel.
pub(crate) fn local_address(routing: &mut Routing) -> Result<Option<IpAddr>> {
    Ok(routing.link(NAME)?.and_then(|link| match link.kind {
        LinkKind::Vxlan(settings) => settings.local,
        _ => None,
    }))
}

/// Where the kernel's tunnel sends the packets for each of its next hops.
#[derive(Default)]
pub struct NextHops {
    link: Option<u32>,
    neighbours: Vec<(IpAddr, Mac)>,
    fdb: Vec<(Mac, IpAddr)>,
}

impl NextHops {
    pub fn read(routing: &mut Routing) -> Result<Self> {
        let Some(link) = routing.link(NAME)? else { return Ok(Self::default()) };
        Ok(Self {
            link: Some(link.index),
            neighbours: routing.neighbours(link.index)?,
            fdb: routing.remotes(link.index)?,
        })
    }

    /// Whether a route by the link with this index leads into the tunnel.
    pub fn is_tunnel(&self, link: u32) -> bool {
        self.link == Some(link)
    }

    /// The underlay address that packets for `next_hop` are sent to, if the kernel knows one.
    pub fn remote(&self, next_hop: IpAddr) -> Option<IpAddr> {
        let (_, mac) = self.neighbours.iter().find(|(address, _)| *address == next_hop)?;
        self.fdb.iter().find(|(entry, _)| entry == mac).map(|&(_, remote)| remote)
    }
}

/// The tunnel of one network, as rules and routes see it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tunnel {
    vxlan: Vxlan,
}

impl Tunnel {
    pub fn of(network: &Network) -> Self {
        Self { vxlan: network.vxlan }
    }

    /// The link on which inner packets arrive and leave.
    pub fn name(self) -> &'static str {
        NAME
    }

    /// The UDP port that firewalls between the nodes must let through.
    pub fn port(self) -> u16 {
        self.vxlan.port
    }

    /// Narrows `rule` to the tunnel's outer packets. Other overlays may share the port, so the VNI is matched too.
    pub fn match_outer_packets(self, rule: Rule) -> Rule {
        const VNI_OFFSET: u32 = 12;
        rule.protocol(Protocol::Udp.number())
            .port(self.vxlan.port)
            .transport_bytes(VNI_OFFSET, &self.vxlan.vni.to_be_bytes()[1..])
    }

    /// Makes `rule` set an inner packet's conntrack zone from `map`, which is keyed by the sender's [`PeerId`].
    pub fn set_zone_by_sender(self, rule: Rule, map: &str) -> Rule {
        rule.zone_by_mac(map)
    }

    pub fn peer_id(self, peer: &Peer) -> PeerId {
        PeerId(mac(&peer.subnets))
    }

    /// The gateway of the route to `subnet`, which is one of the peer's.
    pub fn next_hop(self, peer: &Peer, subnet: Subnet) -> IpAddr {
        next_hop(subnet, mac(&peer.subnets))
    }
}

/// Identifies the peer that sent an inner packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PeerId(Mac);

impl PeerId {
    pub const KEY_TYPE: Type = Type::Mac;

    pub fn key(self) -> Data {
        Data::only_mac(self.0)
    }
}

/// A node's MAC ends in the last 40 bits of its first subnet's prefix. It is unique because the subnet is, so no node
/// has to publish its MAC.
fn mac(subnets: &[Subnet]) -> Mac {
    let net = subnets[0].net();
    let prefix = match net.addr() {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits().unbounded_shr((128 - net.prefix_len()).into()),
    };
    let [.., a, b, c, d, e] = prefix.to_be_bytes();
    Mac([0x0e, a, b, c, d, e])
}

/// A node's address as a next hop. For IPv6 it is link-local, because the kernel refuses a gateway that is routed by
/// another link, as an address in the peer's subnet is while its route changes from direct to encapsulated.
fn next_hop(subnet: Subnet, Mac([a, b, c, d, e, f]): Mac) -> IpAddr {
    match subnet.family() {
        Family::V4 => subnet.gateway(),
        Family::V6 => Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]).into(),
    }
}
