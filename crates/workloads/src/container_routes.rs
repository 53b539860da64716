//! The routes inside a container, which may have several interfaces.
//!
//! The node drops a packet that arrives on another link than that of its source address. So where the main table may
//! choose another link, each address gets a table of its own. Each link also has its own way to the cluster, which takes
//! over when another link is disconnected.

use std::net::{IpAddr, Ipv6Addr};

use anyhow::Result;
use ipnet::IpNet;
use selvedge_model::{Family, Network, Subnet};
use selvedge_netlink::{
    nftables::Ip,
    route::{Action, Address, Condition, MAIN_TABLE, NextHop, Route, Routing, RoutingRule, RuleOwner},
};

use crate::link::{HOST_MAC, ROUTE_PROTOCOL, route};

const LINK_LOCAL_GATEWAY: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1));

/// The priorities of the routing rules, in the order in which they apply.
const BY_SOURCE: u32 = 32_000;
const TO_GATEWAY: u32 = 32_001;
const TO_CLUSTER: u32 = 32_002;

/// The number of a link's routing table, and the metric of its routes. It is far above those that people choose by hand.
pub fn source_table(link: u32) -> u32 {
    link.wrapping_add(747_000)
}

/// Completes the routes of an [`Endpoint`](crate::Endpoint) whose container has other networks. `subnets` are the node's.
///
/// Docker refuses to give a link an address that a route in the main table covers. The way to the cluster is therefore a
/// rule, which replaces any such route that Docker was given for the container's first endpoint.
pub fn route_endpoint(
    container: &mut Routing,
    addresses: &[IpAddr],
    network: &Network,
    subnets: &[Subnet],
) -> Result<()> {
    for Address { link, net } in
        container.addresses()?.into_iter().filter(|own| addresses.contains(&own.net.addr()))
    {
        let family = Family::of(net.addr());
        route_by_source(container, net.addr(), NextHop::Link(link))?;
        // Docker looks the gateway up to choose the link for a route.
        for subnet in subnets.iter().filter(|subnet| subnet.family() == family) {
            add_rule(container, family, TO_GATEWAY, Condition::To(subnet.gateway().into()), MAIN_TABLE)?;
        }
        for (_, range) in network.ranges().filter(|(_, range)| range.family() == family) {
            add_rule(container, family, TO_CLUSTER, Condition::To(range.net()), source_table(link))?;
        }
        for range in network.workloads.iter().filter(|range| range.family() == family) {
            container.delete_route(range.net(), libc::RTPROT_BOOT)?;
        }
    }
    Ok(())
}

/// Routes an address of a link that a plugin attaches. The first link that is not internal gets the default route.
pub fn route_interface(
    container: &mut Routing,
    own: Address,
    gateway: IpAddr,
    is_internal: bool,
    network: &Network,
) -> Result<()> {
    let (link, address) = (own.link, own.net.addr());
    let everything = Family::of(address).everything();
    let mut existing = container.routes()?;
    existing.retain(|found| everything.contains(&found.destination) && found.next_hop.link() != Some(link));
    let default = existing.iter().find(|found| found.destination == everything);
    let has_sibling = existing.iter().any(|found| found.protocol == ROUTE_PROTOCOL);
    if default.is_none() && !has_sibling && !is_internal {
        return Ok(container.set_route(&route(everything, NextHop::Gateway(link, gateway)))?);
    }

    // The first link has done without a table of its own so far.
    if let Some(first) = default.filter(|found| found.protocol == ROUTE_PROTOCOL && found.metric.is_none())
        && let Some(first_link) = first.next_hop.link()
    {
        for Address { link, net } in container.addresses()? {
            if link == first_link && net.prefix_len() == net.max_prefix_len() && everything.contains(&net) {
                let via = next_hop(container, link, gateway)?;
                route_by_source(container, net.addr(), via)?;
                route_to_cluster(container, net.addr(), via, network)?;
            }
        }
    }
    let via = next_hop(container, link, gateway)?;
    route_by_source(container, address, via)?;
    route_to_cluster(container, address, via, network)?;
    if !is_internal && (has_sibling || default.is_none()) {
        container.set_route(&with_metric(route(everything, via)))?;
    }
    Ok(())
}

/// Linux 6.1 rejects an IPv6 gateway that is routed through another interface, as the subnet's gateway may be.
fn next_hop(container: &mut Routing, link: u32, gateway: IpAddr) -> Result<NextHop> {
    if gateway.is_ipv4() {
        return Ok(NextHop::Gateway(link, gateway));
    }
    container.set_neighbour(link, LINK_LOCAL_GATEWAY, HOST_MAC)?;
    Ok(NextHop::Gateway(link, LINK_LOCAL_GATEWAY))
}

/// Clients may be anywhere, so the table has a default route.
fn route_by_source(container: &mut Routing, address: IpAddr, via: NextHop) -> Result<()> {
    let (table, family) = (source_table(via.link().unwrap_or(0)), Family::of(address));
    container.set_route_in(table, &route(family.everything(), via))?;
    add_rule(container, family, BY_SOURCE, Condition::From(IpNet::from(address)), table)
}

fn add_rule(
    container: &mut Routing,
    family: Family,
    priority: u32,
    condition: Condition,
    table: u32,
) -> Result<()> {
    let ip = if family == Family::V4 { Ip::V4 } else { Ip::V6 };
    let owner = RuleOwner::Protocol(ROUTE_PROTOCOL);
    Ok(container.add_rule(&RoutingRule { ip, priority, condition, action: Action::Table(table), owner })?)
}

fn route_to_cluster(container: &mut Routing, address: IpAddr, via: NextHop, network: &Network) -> Result<()> {
    for (_, range) in network.ranges().filter(|(_, range)| range.family() == Family::of(address)) {
        container.set_route(&with_metric(route(range.net(), via)))?;
    }
    Ok(())
}

fn with_metric(route: Route) -> Route {
    Route { metric: route.next_hop.link().map(source_table), ..route }
}
