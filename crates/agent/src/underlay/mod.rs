//! Finds out how this node is attached to the network beneath the cluster.

mod lost_address;
mod warnings;

use std::{
    collections::{HashMap, hash_map::Entry},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use selvedge_dataplane::{OwnRoutes, tunnel};
use selvedge_model::{Family, Network, Underlay, limits, overlap};
use selvedge_netlink::route::{Address, Link, LinkKind, NextHop, Routing, RtnetlinkEvent};
use selvedge_workloads::LINK_PREFIX;

pub(crate) use self::{lost_address::end_stranded_connections, warnings::Warnings};

/// For an address on loopback, if it is not known which link it is reached by.
const DEFAULT_MTU: u32 = 1500;
/// Documentation addresses, for which a host has only its default routes. Nothing is sent to them.
const ELSEWHERE: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)), IpAddr::V6(Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 1))];

/// An address of the host with its prefix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interface {
    pub net: IpNet,
    /// That of its link or, for an address on `lo` or a dummy link, of the link that its packets really take.
    pub mtu: u32,
    /// Whether the host sends from this address to the control plane, or by its default route.
    pub is_main: bool,
    /// The gateway of the default route, if that has this address as its source.
    pub router: Option<IpAddr>,
}

/// What the operator has said about the node's underlay. The fields are those of [`Options`](crate::Options).
#[derive(Clone, Copy, Debug, Default)]
pub struct Preferences {
    pub address: Option<IpAddr>,
    pub mtu: Option<u32>,
    pub direct_routing: bool,
}

impl Preferences {
    /// The underlay of a node that has `address` on one of its interfaces.
    pub fn on_interface(self, interfaces: &[Interface], address: IpAddr) -> Option<Underlay> {
        let own = interfaces.iter().find(|own| own.net.addr() == address)?;
        Some(Underlay {
            address,
            mtu: self.limit(own.mtu),
            direct: self.direct_routing.then(|| own.net.trunc()),
        })
    }

    /// The underlay of a node that others reach at `address`, which a router translates to one of its own.
    pub fn behind_nat(self, interfaces: &[Interface], address: IpAddr) -> Result<Underlay> {
        let missing = format!("no interface of this node has the address {address}");
        if let Some(own) = interfaces.iter().find(|own| own.net.contains(&address)) {
            bail!(
                "{missing}, and NAT cannot be the reason, because it is in the node's network {}",
                own.net.trunc()
            );
        }
        let in_family = interfaces.iter().filter(|own| Family::of(own.net.addr()) == Family::of(address));
        let own = in_family.min_by_key(|own| !own.is_main).context(missing)?;
        Ok(Underlay { address, mtu: self.limit(own.mtu), direct: None })
    }

    /// Without an address among the preferences, the node's is the one from which it reaches `server`.
    pub fn detect(self, server: IpAddr) -> Result<Underlay> {
        let mut routing = Routing::open()?;
        let route = routing.route_to(server.to_canonical()).ok();
        let towards_server = route.and_then(|route| route.source).filter(|&source| is_reachable(source));
        let address = self.address.or(towards_server).map_or_else(main_address, Ok)?;
        let interfaces = interfaces(&mut routing, Some(server))?;
        self.on_interface(&interfaces, address).map_or_else(|| self.behind_nat(&interfaces, address), Ok)
    }

    fn limit(self, mtu: u32) -> u32 {
        self.mtu.map_or(mtu, |limit| limit.min(mtu))
    }
}

pub fn may_be_changed_by(event: &RtnetlinkEvent) -> bool {
    match event {
        RtnetlinkEvent::Link { link, .. } => !is_ours(link),
        RtnetlinkEvent::Address { address, .. } => is_reachable(address.net.addr()),
        RtnetlinkEvent::Lost => true,
        RtnetlinkEvent::Route { destination, .. } => destination.prefix_len() == 0,
        RtnetlinkEvent::RoutingRule | RtnetlinkEvent::Neighbour { .. } => false,
    }
}

/// The addresses besides its main one that the machine may call from.
pub fn aliases(main: IpAddr) -> Result<Vec<IpAddr>> {
    let own = own_addresses(&mut Routing::open()?)?.into_iter().map(|own| own.net.addr());
    Ok(own.filter(|&address| address != main).take(limits::ALIASES).collect())
}

/// The machine's addresses, other than those on Selvedge's links. `control_plane` is where the node gets its state from.
pub fn interfaces(routing: &mut Routing, control_plane: Option<IpAddr>) -> Result<Vec<Interface>> {
    let mut route_to = |to: IpAddr| routing.route_to(to.to_canonical()).ok();
    let defaults = Vec::from_iter(ELSEWHERE.into_iter().filter_map(&mut route_to));
    let routes = Vec::from_iter(control_plane.and_then(route_to).into_iter().chain(defaults.iter().copied()));
    let taken = routes.iter().filter_map(|route| routing.link_at(route.next_hop.link()?).ok());
    let outward_mtu = taken.filter(|link| !only_holds_addresses(link)).map(|link| link.mtu).next();

    let addresses = routing.addresses()?.into_iter().filter(|own| is_reachable(own.net.addr()));
    let (mut interfaces, mut links) = (Vec::new(), HashMap::new());
    for Address { link, net } in addresses {
        let link = match links.entry(link) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(routing.link_at(link)?),
        };
        let router = defaults.iter().find_map(|route| match route.next_hop {
            NextHop::Gateway(_, router) if route.source == Some(net.addr()) => Some(router),
            _ => None,
        });
        interfaces.extend((!is_ours(link)).then(|| Interface {
            net,
            mtu: if only_holds_addresses(link) { outward_mtu.unwrap_or(DEFAULT_MTU) } else { link.mtu },
            is_main: routes.iter().any(|route| route.source == Some(net.addr())),
            router,
        }));
    }
    Ok(interfaces)
}

fn only_holds_addresses(link: &Link) -> bool {
    link.name == "lo" || link.kind == LinkKind::Dummy
}

/// Refuses a cluster whose routes would hide something that this node uses. A wider route, such as the default,
/// is fine: it only says where to send what nothing else claims.
pub fn check_no_overlap(network: &Network, server: IpAddr, advice: impl Fn(&str) -> String) -> Result<()> {
    let mut routing = Routing::open()?;
    let (own, mut routes) = (own_addresses(&mut routing)?, routing.routes()?);
    let own_routes = OwnRoutes::read(&mut routing)?;
    routes
        .retain(|route| !own_routes.contains(route) && route.protocol != selvedge_workloads::ROUTE_PROTOCOL);
    let devices = tunnel::links(&mut routing)?;
    routes.retain(|route| route.next_hop.link().is_none_or(|link| !devices.contains(&link)));
    for (kind, range) in network.ranges() {
        let attached = own.iter().map(|own| own.net.trunc()).find(|own| overlap(own, &range.net()));
        let routed = routes
            .iter()
            .map(|route| route.destination)
            .find(|destination| range.net().contains(destination));
        let hidden = (attached.map(|own| format!("this node's network {own}")))
            .or(routed.map(|destination| format!("this node's route to {destination}")))
            .or(range.contains(server).then(|| format!("the server's address {server}")));
        if let Some(hidden) = hidden {
            bail!("the cluster's {kind} range {range} overlaps {hidden}; change that, or {}", advice(kind));
        }
    }
    Ok(())
}

/// The address by which other machines most likely know this one: that of its default route, IPv4 first.
pub fn main_address() -> Result<IpAddr> {
    let mut routing = Routing::open()?;
    let mut own = own_addresses(&mut routing)?;
    let defaults: Vec<_> =
        routing.routes()?.into_iter().filter(|route| route.destination.prefix_len() == 0).collect();
    let has_default = |own: &Address| {
        (defaults.iter())
            .any(|route| route.next_hop.link() == Some(own.link) && route.destination.contains(&own.net))
    };
    own.sort_by_key(|own| (!has_default(own), own.net.addr().is_ipv6()));
    own.first().map(|own| own.net.addr()).context("this machine has no address that others could reach")
}

fn own_addresses(routing: &mut Routing) -> Result<Vec<Address>> {
    let links = routing.links()?;
    let ours: Vec<_> = links.iter().filter(|link| is_ours(link)).collect();
    let mut addresses = routing.addresses()?;
    addresses.retain(|own| is_reachable(own.net.addr()) && !ours.iter().any(|link| link.index == own.link));
    Ok(addresses)
}

fn is_ours(link: &Link) -> bool {
    tunnel::is_ours(&link.name) || link.name.starts_with(LINK_PREFIX)
}

fn is_reachable(address: IpAddr) -> bool {
    !address.is_loopback() && !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}
