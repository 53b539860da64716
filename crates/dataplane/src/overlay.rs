//! The VXLAN device, and for each peer a route, a neighbour and a forwarding entry.

use std::{
    collections::HashMap,
    hash::Hash,
    net::{IpAddr, Ipv6Addr},
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use selvedge_model::{Family, NodeName, Problem, Subject, Subnet};
use selvedge_netlink::route::{Address, LinkKind, Mac, NextHop, Route, Routing, VxlanSettings};
use selvedge_plan::{Delta, Local, Peer, Plan};

use crate::{sysctls, tracker::Tracker};

pub const DEVICE: &str = "selvedge0";

/// Marks the overlay's routes: `ip route show proto 74`.
pub const ROUTE_PROTOCOL: u8 = 74;

pub struct Overlay {
    routing: Routing,
    /// None while it is not known what the kernel holds.
    links: Option<Links>,
    /// The peers whose entries are wanted.
    peers: HashMap<NodeName, Peer>,
    remotes: Tracker<Mac, IpAddr>,
    neighbours: Tracker<IpAddr, Mac>,
    routes: Tracker<IpNet, Route>,
    /// Why each pending route could not be written.
    refused: HashMap<IpNet, String>,
}

#[derive(Clone, Copy)]
struct Links {
    device: u32,
    /// The link that has the node's address, if one has.
    underlay: Option<u32>,
}

impl Overlay {
    pub fn open() -> Result<Self> {
        let (peers, remotes, neighbours, routes, refused) = Default::default();
        Ok(Self { routing: Routing::open()?, links: None, peers, remotes, neighbours, routes, refused })
    }

    pub fn distrust(&mut self) {
        self.links = None;
    }

    pub fn apply(&mut self, plan: &Plan, local: &Local, delta: &Delta) -> Result<()> {
        let (links, changed) = match self.links.take() {
            Some(links) => (links, delta.peers.clone()),
            None => (self.read_back(local)?, plan.peers.keys().cloned().collect()),
        };
        // All releases come first, because a subnet can pass from one peer to another.
        for name in &changed {
            if let Some(old) = self.peers.remove(name) {
                self.want(links, local, &old, false);
            }
        }
        for (name, peer) in changed.iter().filter_map(|name| plan.peers.get_key_value(name)) {
            self.want(links, local, peer, true);
            self.peers.insert(name.clone(), peer.clone());
        }
        self.write(links.device)?;
        self.links = Some(links);
        Ok(())
    }

    pub fn problems(&self, plan: &Plan) -> impl Iterator<Item = Problem> {
        self.refused.iter().filter_map(|(destination, why)| {
            let routed = |peer: &Peer| peer.subnets.iter().any(|subnet| subnet.net() == *destination);
            let (name, _) = plan.peers.iter().find(|(_, peer)| routed(peer))?;
            Some(Problem::error(
                Subject::Node(name.clone()),
                format!("the kernel refused the route to it: {why}"),
            ))
        })
    }

    /// Sets the device up, and starts the trackers over from what the kernel holds.
    fn read_back(&mut self, local: &Local) -> Result<Links> {
        let device =
            self.set_up_device(local).with_context(|| format!("cannot set up the VXLAN device {DEVICE}"))?;
        let addresses = self.routing.addresses()?;
        let gateways: Vec<_> = local
            .subnets
            .iter()
            .map(|subnet| Address { link: device, net: subnet.gateway().into() })
            .collect();
        for &address in gateways.iter().filter(|gateway| !addresses.contains(gateway)) {
            self.routing
                .add_address(address)
                .with_context(|| format!("cannot add {} to {DEVICE}", address.net))?;
        }

        self.peers.clear();
        self.remotes.reset(self.routing.remotes(device)?);
        self.neighbours.reset(self.routing.neighbours(device)?);
        let routes = self.routing.routes()?.into_iter().filter(|route| route.protocol == ROUTE_PROTOCOL);
        self.routes.reset(routes.map(|route| (route.destination, route)));

        let ranges = local.network.workloads.iter().zip(&local.network.services);
        for ((workloads, services), subnet) in ranges.zip(&local.subnets) {
            // An address that nobody has must not leak out by the default route.
            let nowhere = route(workloads.net(), NextHop::Unreachable, None);
            // The host needs some route to a virtual address before its packet can be translated.
            let translated = route(services.net(), NextHop::Link(device), Some(subnet.gateway()));
            [nowhere, translated]
                .into_iter()
                .for_each(|route| self.routes.want(route.destination, Some(route)));
        }
        let underlay = addresses.iter().find(|address| address.net.addr() == local.address);
        Ok(Links { device, underlay: underlay.map(|address| address.link) })
    }

    fn set_up_device(&mut self, local: &Local) -> Result<u32> {
        let (vxlan, mac) = (local.network.vxlan, mac(&local.subnets));
        let settings =
            VxlanSettings { vni: vxlan.vni, port: vxlan.port, local: Some(local.address), learning: false };
        let link = match self.routing.link(DEVICE)? {
            Some(link) if link.kind == LinkKind::Vxlan(settings) && link.mac == Some(mac) => link,
            _ => {
                self.routing.delete_link(DEVICE)?;
                self.routing
                    .add_vxlan(DEVICE, mac, settings)
                    .context("the kernel needs CONFIG_VXLAN, and a free VNI")?
            }
        };
        if link.mtu != local.mtu {
            self.routing.set_mtu(link.index, local.mtu)?;
        }
        if local.network.families().any(|family| family == Family::V6) {
            sysctls::enable_ipv6(DEVICE)?;
        }
        if !link.up {
            self.routing
                .set_up(link.index)
                .with_context(|| format!("cannot open UDP port {}", vxlan.port))?;
        }
        Ok(link.index)
    }

    /// A direct peer keeps its forwarding entry and neighbours: the other family may still need them.
    fn want(&mut self, links: Links, local: &Local, peer: &Peer, wanted: bool) {
        let mac = mac(&peer.subnets);
        self.remotes.want(mac, wanted.then_some(peer.address));
        for (subnet, own) in peer.subnets.iter().zip(&local.subnets) {
            let neighbour = neighbour(*subnet, mac);
            self.neighbours.want(neighbour, wanted.then_some(mac));
            let next_hop = match links.underlay {
                Some(link) if peer.direct && subnet.family() == Family::of(peer.address) => {
                    NextHop::Gateway(link, peer.address)
                }
                _ => NextHop::Gateway(links.device, neighbour),
            };
            let route = Route { mtu: peer.mtu, ..route(subnet.net(), next_hop, Some(own.gateway())) };
            self.routes.want(subnet.net(), wanted.then_some(route));
        }
    }

    /// A peer whose route the kernel refuses holds up no other, and is tried again with every change.
    fn write(&mut self, device: u32) -> Result<()> {
        let routing = &mut self.routing;
        let remotes = write_all(&mut self.remotes, |&mac, remote| match remote {
            Some(&remote) => routing.set_remote(device, mac, remote),
            None => routing.delete_remote(device, mac),
        });
        let neighbours = write_all(&mut self.neighbours, |&address, mac| match mac {
            Some(&mac) => routing.set_neighbour(device, address, mac),
            None => routing.delete_neighbour(device, address),
        });
        self.refused = write_all(&mut self.routes, |&destination, route| match route {
            Some(route) => routing.set_route(route),
            None => routing.delete_route(destination, ROUTE_PROTOCOL),
        });
        let of_peer = |net: &IpNet| {
            self.peers.values().flat_map(|peer| &peer.subnets).any(|subnet| subnet.net() == *net)
        };
        let own_routes = self.refused.iter().filter(|(net, _)| !of_peer(net)).map(|(_, why)| why);
        match remotes.values().chain(neighbours.values()).chain(own_routes).next() {
            Some(why) => anyhow::bail!("cannot write the routes and neighbours of {DEVICE}: {why}"),
            None => Ok(()),
        }
    }
}

/// Returns what failed, and why.
fn write_all<K: Clone + Hash + Eq, V: PartialEq>(
    tracker: &mut Tracker<K, V>,
    mut write: impl FnMut(&K, Option<&V>) -> selvedge_netlink::Result<()>,
) -> HashMap<K, String> {
    let mut failed = HashMap::new();
    tracker.settle(|key, value| {
        write(key, value).map_err(|why| failed.insert(key.clone(), why.to_string())).is_ok()
    });
    failed
}

fn route(destination: IpNet, next_hop: NextHop, source: Option<IpAddr>) -> Route {
    Route { destination, next_hop, source, mtu: None, protocol: ROUTE_PROTOCOL }
}

/// A node's MAC is the last 40 bits of its first subnet's prefix. It is unique because the subnet is, and
/// nobody has to publish it.
fn mac(subnets: &[Subnet]) -> Mac {
    let net = subnets[0].net();
    let prefix = match net.addr() {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits().unbounded_shr((128 - net.prefix_len()).into()),
    };
    let [.., a, b, c, d, e] = prefix.to_be_bytes();
    Mac([0x0e, a, b, c, d, e])
}

/// What a peer is called as a next hop. An IPv6 gateway must not be routed by another link, as one in the
/// peer's own subnet is while its route changes from direct to encapsulated. A link-local one never is.
fn neighbour(subnet: Subnet, Mac([a, b, c, d, e, f]): Mac) -> IpAddr {
    match subnet.family() {
        Family::V4 => subnet.gateway(),
        Family::V6 => Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]).into(),
    }
}
