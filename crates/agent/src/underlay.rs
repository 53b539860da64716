//! Finds out how this node is attached to the network beneath the cluster.

use std::{
    collections::{HashMap, hash_map::Entry},
    net::IpAddr,
};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use selvedge_dataplane::tunnel;
use selvedge_model::{Network, Underlay, limits, overlap};
use selvedge_netlink::route::{Address, Link, Routing, RtnetlinkEvent};
use selvedge_workloads::LINK_PREFIX;

/// For an address on loopback, if it is not known which link it is reached by.
const DEFAULT_MTU: u32 = 1500;

/// An address of the host with its prefix, and the MTU of its link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interface {
    pub net: IpNet,
    pub mtu: u32,
}

/// Without an `address`, the node's is the one from which it reaches `server`.
pub fn detect(server: IpAddr, address: Option<IpAddr>, direct: bool) -> Result<Underlay> {
    let mut routing = Routing::open()?;
    let own = own_addresses(&mut routing)?;
    let route = routing.route_to(server.to_canonical()).ok();
    let towards_server = route.and_then(|route| route.source).filter(|&source| is_reachable(source));
    let address = match address.or(towards_server) {
        Some(address) => address,
        None => main_address()?,
    };
    let found = own.iter().find(|own| own.net.addr() == address);
    let Address { link, net } =
        *found.with_context(|| format!("no interface of this node has the address {address}"))?;

    // An address on loopback is reached through some other link, whose MTU is the one that counts.
    let mut link = routing.link_at(link)?;
    if link.name == "lo" {
        let outward = route.and_then(|route| route.next_hop.link()).filter(|&index| index != link.index);
        link.mtu = outward.map_or(Ok(DEFAULT_MTU), |index| routing.link_at(index).map(|link| link.mtu))?;
    }
    Ok(Underlay { address, mtu: link.mtu, direct: direct.then(|| net.trunc()) })
}

pub fn may_be_changed_by(event: &RtnetlinkEvent) -> bool {
    match event {
        RtnetlinkEvent::Link { link, .. } => !is_ours(link),
        RtnetlinkEvent::Address { address, .. } => is_reachable(address.net.addr()),
        RtnetlinkEvent::Lost => true,
        RtnetlinkEvent::Route { .. } | RtnetlinkEvent::RoutingRule | RtnetlinkEvent::Neighbour { .. } => {
            false
        }
    }
}

/// The addresses besides its main one that the machine may call from.
pub fn aliases(main: IpAddr) -> Result<Vec<IpAddr>> {
    let own = own_addresses(&mut Routing::open()?)?.into_iter().map(|own| own.net.addr());
    Ok(own.filter(|&address| address != main).take(limits::ALIASES).collect())
}

/// The machine's addresses, other than those on Selvedge's links.
pub fn interfaces(routing: &mut Routing) -> Result<Vec<Interface>> {
    let addresses = routing.addresses()?.into_iter().filter(|own| is_reachable(own.net.addr()));
    let (mut interfaces, mut links) = (Vec::new(), HashMap::new());
    for Address { link, net } in addresses {
        let link = match links.entry(link) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(routing.link_at(link)?),
        };
        let mtu = if link.name == "lo" { DEFAULT_MTU } else { link.mtu };
        interfaces.extend((!is_ours(link)).then_some(Interface { net, mtu }));
    }
    Ok(interfaces)
}

/// Refuses a cluster whose routes would hide something that this node uses. A wider route, such as the default,
/// is fine: it only says where to send what nothing else claims.
pub fn check_no_overlap(network: &Network, server: IpAddr, advice: impl Fn(&str) -> String) -> Result<()> {
    let mut routing = Routing::open()?;
    let (own, mut routes) = (own_addresses(&mut routing)?, routing.routes()?);
    routes.retain(|route| {
        ![selvedge_dataplane::ROUTE_PROTOCOL, selvedge_workloads::ROUTE_PROTOCOL].contains(&route.protocol)
    });
    let links = routing.links()?;
    let device = links.iter().find(|link| tunnel::is_ours(&link.name)).map(|link| link.index);
    routes.retain(|route| device.is_none() || route.next_hop.link() != device);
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
