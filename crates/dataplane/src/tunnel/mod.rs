//! The tunnel between nodes: a VXLAN device with learning off, and static entries for each peer. With encryption there is a
//! second one, on top of [`wireguard`].
//!
//! Only this module knows the devices' names and kinds, how their packets are recognised, and how peers are addressed on
//! them. Rules and routes are given a `Tunnel` and ask it. The planner needs the size of the headers to work out MTUs, so
//! that one fact is in [`Vxlan::overhead`].

mod device;
pub mod wireguard;

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
};

use anyhow::Result;
use selvedge_model::{Family, Network, Protocol, Subnet, Vxlan};
use selvedge_netlink::{
    nftables::{Data, Rule, Type},
    route::{LinkKind, Mac, Routing},
};
use selvedge_plan::Peer;

pub(crate) use self::{device::Device, wireguard::WireGuard};

/// The names of both lanes' devices begin with this.
const PREFIX: &str = "selvedge";
/// No other overlay uses it, and `--vni` cannot be set to it, so the two lanes can share a UDP port.
const ENCRYPTED_VNI: u32 = 0;

/// One of the tunnel's two VXLAN devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Clear,
    /// Its addresses are link-local on the WireGuard device, so the kernel lets it send and receive only there.
    Encrypted,
}

impl Lane {
    pub const BOTH: [Self; 2] = [Self::Clear, Self::Encrypted];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Clear => "selvedge0",
            Self::Encrypted => "selvedge1",
        }
    }

    /// The only lane of a node that requires encryption, and otherwise the clear one.
    pub fn main(encrypts: bool) -> Self {
        if encrypts { Self::Encrypted } else { Self::Clear }
    }

    /// The lane whose device has this name.
    pub fn named(link_name: &str) -> Option<Self> {
        Self::BOTH.into_iter().find(|lane| lane.name() == link_name)
    }
}

/// Whether the link with this name is part of the tunnel.
pub fn is_ours(link_name: &str) -> bool {
    Lane::named(link_name).is_some() || link_name == wireguard::NAME
}

/// The indexes of the lanes' devices that exist.
pub fn links(routing: &mut Routing) -> Result<Vec<u32>> {
    let mut links = Vec::new();
    for lane in Lane::BOTH {
        links.extend(routing.link(lane.name())?.map(|link| link.index));
    }
    Ok(links)
}

/// How many packets have arrived through the tunnel in the calling thread's network namespace. None without a tunnel.
pub fn received_packets() -> Option<u64> {
    let statistics = std::fs::read_to_string("/proc/thread-self/net/dev").ok()?;
    let of_lane = |line: &str| {
        let (_, counters) =
            line.trim_start().split_once(':').filter(|(name, _)| Lane::named(name).is_some())?;
        counters.split_whitespace().nth(1)?.parse().ok()
    };
    statistics.lines().filter_map(of_lane).reduce(u64::wrapping_add)
}

/// Deletes the devices that exist, and returns a description of each.
pub(crate) fn remove(routing: &mut Routing) -> Result<Vec<String>> {
    let mut done = Vec::new();
    for name in Lane::BOTH.map(Lane::name).into_iter().chain([wireguard::NAME]) {
        if routing.link(name)?.is_some() {
            routing.delete_link(name)?;
            done.push(format!("removed link {name}"));
        }
    }
    Ok(done)
}

/// The local underlay address of the tunnel in the kernel, if there is a tunnel.
pub(crate) fn local_address(routing: &mut Routing) -> Result<Option<IpAddr>> {
    Ok(routing.link(Lane::Clear.name())?.and_then(|link| match link.kind {
        LinkKind::Vxlan(settings) => settings.local,
        _ => None,
    }))
}

/// Where the kernel's tunnel sends the packets for each of its next hops.
#[derive(Default)]
pub struct NextHops {
    links: Vec<u32>,
    /// The underlay address for each link and next hop.
    remotes: HashMap<(u32, IpAddr), IpAddr>,
}

impl NextHops {
    pub fn read(routing: &mut Routing) -> Result<Self> {
        let (links, mut remotes) = (links(routing)?, HashMap::new());
        let endpoints = routing.link(wireguard::NAME)?.map(|_| wireguard::endpoints()).unwrap_or_default();
        for &link in &links {
            let fdb = HashMap::<_, _>::from_iter(routing.remotes(link)?);
            for (next_hop, mac) in routing.neighbours(link)? {
                remotes.extend(
                    fdb.get(&mac).map(|remote| ((link, next_hop), *endpoints.get(remote).unwrap_or(remote))),
                );
            }
        }
        Ok(Self { links, remotes })
    }

    /// Whether a route by the link with this index leads into the tunnel.
    pub fn is_tunnel(&self, link: u32) -> bool {
        self.links.contains(&link)
    }

    /// The underlay address that packets for `next_hop` are sent to, if the kernel knows one.
    pub fn remote(&self, link: u32, next_hop: IpAddr) -> Option<IpAddr> {
        self.remotes.get(&(link, next_hop)).copied()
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

    /// The name prefix of the links on which inner packets arrive and leave.
    pub fn links(self) -> &'static str {
        PREFIX
    }

    /// The UDP port that firewalls between the nodes must let through.
    pub fn port(self) -> u16 {
        self.vxlan.port
    }

    /// Narrows `rule` to the tunnel's outer packets. Other overlays may share the port, so the VNI is matched too.
    pub fn match_outer_packets(self, rule: Rule) -> Rule {
        self.match_vni(rule, self.vxlan.vni)
    }

    /// Narrows `rule` to the packets of any overlay on the tunnel's port.
    pub fn match_vni(self, rule: Rule, vni: u32) -> Rule {
        const VNI_OFFSET: u32 = 12;
        rule.protocol(Protocol::Udp.number())
            .port(self.vxlan.port)
            .transport_bytes(VNI_OFFSET, &vni.to_be_bytes()[1..])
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
fn next_hop(subnet: Subnet, mac: Mac) -> IpAddr {
    match subnet.family() {
        Family::V4 => subnet.gateway(),
        Family::V6 => link_local(mac).into(),
    }
}

/// It is also a node's address inside WireGuard.
fn link_local(Mac([a, b, c, d, e, f]): Mac) -> Ipv6Addr {
    Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
}
