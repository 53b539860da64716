//! A workload's veth pair. It is routed, with permanent neighbours at both ends, so the workload never
//! sends or hears ARP or neighbour discovery.

use std::{
    net::{IpAddr, Ipv6Addr},
    os::fd::BorrowedFd,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use ring::digest::{SHA256, digest};
use selvedge_model::{Family, WorkloadId};
use selvedge_netlink::{
    namespace,
    route::{Address, Link, LinkKind, Mac, NextHop, Route, Routing, VethEnd},
    sysctl,
};

use crate::{Attached, Interface, NodeContext, former};

/// How the name of every workload's link on the host begins.
pub const LINK_PREFIX: &str = "slv-";

/// Marks the routes to and of workloads: `ip route show proto 75`.
pub const ROUTE_PROTOCOL: u8 = 75;

/// The index of every namespace's loopback.
pub const LOOPBACK: u32 = 1;

// Each pair is a link of its own, so all can have the same addresses.
const HOST_MAC: Mac = Mac([0x0e, 0xff, 0, 0, 0, 1]);
pub const WORKLOAD_MAC: Mac = Mac([0x0e, 0xff, 0, 0, 0, 2]);

const LINK_LOCAL_GATEWAY: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1));

/// The name follows from the id, so that the plugin can find the link while the agent is down.
pub fn host_link(id: &WorkloadId) -> String {
    let hash = hex::encode(digest(&SHA256, id.as_str().as_bytes()));
    format!("{LINK_PREFIX}{}", &hash[..libc::IFNAMSIZ - 1 - LINK_PREFIX.len()])
}

/// What the other end of an [`Endpoint`](crate::Endpoint)'s link is called while it is not in its container.
pub fn container_end_name(id: &WorkloadId) -> String {
    host_link(id).replacen('-', "e", 1)
}

/// Makes a pair of which another program takes the [`container_end_name`]. Neighbour entries would not survive that move. So
/// both ends have one MAC and no ARP, and each sends to the other by sending to itself.
pub fn prepare(host: &mut Routing, id: &WorkloadId, mac: Mac, addresses: &[IpAddr], mtu: u32) -> Result<()> {
    let end = VethEnd { name: &container_end_name(id), mac, namespace: None };
    let outer = host.add_veth(&host_link(id), mac, end, mtu).context("cannot create a veth pair")?;
    let inner = host.link(end.name)?.context("the new interface disappeared")?;
    [outer.index, inner.index].into_iter().try_for_each(|index| host.set_no_arp(index))?;
    if addresses.iter().any(IpAddr::is_ipv6) {
        sysctl::enable_ipv6(&outer.name)?;
    }
    host.set_up(outer.index)?;
    Ok(addresses
        .iter()
        .try_for_each(|&address| host.set_route(&route(address.into(), NextHop::Link(outer.index))))?)
}

/// Has an [`Endpoint`](crate::Endpoint)'s container answer by the link that it was called on, whichever network has
/// its default route.
pub fn route_by_source(namespace: BorrowedFd<'_>, addresses: &[IpAddr]) -> Result<()> {
    let mut inside = namespace::within(namespace, Routing::open)??;
    for Address { link, net } in
        inside.addresses()?.into_iter().filter(|own| addresses.contains(&own.net.addr()))
    {
        let default = route(Family::of(net.addr()).everything(), NextHop::Link(link));
        inside.set_source_route(net.addr(), own_table(link), &default)?;
    }
    Ok(())
}

/// The names of all workloads' links.
pub fn all(host: &mut Routing) -> Result<Vec<String>> {
    let links = host.links()?.into_iter().filter(|link| link.kind == LinkKind::Veth);
    Ok(links.map(|link| link.name).filter(|name| name.starts_with(LINK_PREFIX)).collect())
}

pub fn count_links() -> Result<usize> {
    Ok(all(&mut Routing::open()?)?.len())
}

/// Returns how many there were.
pub fn remove_all_links() -> Result<usize> {
    let mut host = Routing::open()?;
    let (names, routes) = (all(&mut host)?, host.routes()?);
    names.iter().try_for_each(|name| host.delete_link(name))?;
    for route in routes.iter().filter(|route| route.protocol == ROUTE_PROTOCOL) {
        former::stand_down(&mut host, route.destination.addr())?;
    }
    Ok(names.len())
}

/// The workload's side of its link.
pub struct Inside<'a> {
    namespace: BorrowedFd<'a>,
    interface: &'a Interface,
    routing: Routing,
}

impl<'a> Inside<'a> {
    pub fn open(namespace: BorrowedFd<'a>, interface: &'a Interface) -> Result<Self> {
        let routing = namespace::within(namespace, Routing::open)
            .context("cannot enter the container's network namespace")??;
        Ok(Self { namespace, interface, routing })
    }

    pub fn check_vacant(&mut self) -> Result<()> {
        let name = &self.interface.name;
        ensure!(self.routing.link(name)?.is_none(), "the container already has an interface {name:?}");
        Ok(())
    }

    /// When this returns, packets pass both ways.
    pub fn connect(
        &mut self,
        host: &mut Routing,
        addresses: &[IpAddr],
        site: &NodeContext<'_>,
    ) -> Result<Attached> {
        let name = self.interface.name.as_str();
        let end = VethEnd { name, mac: WORKLOAD_MAC, namespace: Some(self.namespace) };
        let outer = (host.add_veth(&host_link(&self.interface.id()), HOST_MAC, end, site.mtu))
            .context("cannot create a veth pair")?;
        let inner = self.routing.link(name)?.context("the new interface disappeared")?;
        if addresses.iter().any(IpAddr::is_ipv6) {
            sysctl::enable_ipv6(&outer.name)?;
            namespace::within(self.namespace, || sysctl::enable_ipv6(name))??;
        }
        host.set_up(outer.index)?;
        self.routing.set_up(inner.index)?;

        let existing = self.routing.routes()?;
        for (&address, subnet) in addresses.iter().zip(site.subnets) {
            self.routing.add_address(Address { link: inner.index, net: address.into() })?;
            self.routing.set_neighbour(inner.index, subnet.gateway(), HOST_MAC)?;
            self.add_routes(address, NextHop::Gateway(inner.index, subnet.gateway()), &existing, site)?;
            former::stand_in(host, address)?;
            host.set_neighbour(outer.index, address, WORKLOAD_MAC)?;
            host.set_route(&route(address.into(), NextHop::Link(outer.index)))?;
        }
        self.await_carrier(host, &outer, addresses)?;
        self.describe(host, addresses, site)
    }

    /// The default route, unless another interface has it. Then it is only for what is sent from `address`,
    /// since a client may be anywhere, and the cluster's ranges get routes of their own.
    fn add_routes(
        &mut self,
        address: IpAddr,
        via: NextHop,
        existing: &[Route],
        site: &NodeContext<'_>,
    ) -> Result<()> {
        let default = route(Family::of(address).everything(), via);
        let find = |destination| existing.iter().find(|route| route.destination == destination);
        let Some(other) = find(default.destination) else { return Ok(self.routing.set_route(&default)?) };
        let link = via.link().unwrap_or(0);
        let by_source = if address.is_ipv6() {
            // Linux 6.1 refuses an IPv6 gateway that is routed by another link, as ours may be by now.
            self.routing.set_neighbour(link, LINK_LOCAL_GATEWAY, HOST_MAC)?;
            route(default.destination, NextHop::Gateway(link, LINK_LOCAL_GATEWAY))
        } else {
            default
        };
        self.routing.set_source_route(address, own_table(link), &by_source)?;
        let ranges = site.network.ranges().map(|(_, range)| range.net());
        for range in ranges.filter(|range| default.destination.contains(range)) {
            if other.protocol != ROUTE_PROTOCOL && find(range).is_none() {
                self.routing.set_route(&route(range, via))?;
            }
        }
        Ok(())
    }

    /// Fails if anything that [`connect`](Self::connect) set up is missing.
    pub fn describe(
        &mut self,
        host: &mut Routing,
        addresses: &[IpAddr],
        site: &NodeContext<'_>,
    ) -> Result<Attached> {
        let (name, host_name) = (&self.interface.name, host_link(&self.interface.id()));
        let outer = host.link(&host_name)?.with_context(|| format!("its link {host_name} is gone"))?;
        let inner = self.routing.link(name)?.with_context(|| format!("it has no interface {name:?}"))?;
        ensure!(outer.up, "its link {host_name} is down");
        ensure!(inner.up, "its interface {name:?} is down");

        let (own, neighbours) = (self.routing.addresses()?, self.routing.neighbours(inner.index)?);
        let routes: Vec<_> = (self.routing.routes()?.into_iter())
            .filter_map(|route| match route.next_hop {
                NextHop::Gateway(link, gateway) if link == inner.index => Some((route.destination, gateway)),
                _ => None,
            })
            .collect();
        let by_source = self.routing.routes_of(own_table(inner.index))?;
        let addresses: Vec<_> = addresses.iter().zip(site.subnets).map(|(&a, s)| (a, s.gateway())).collect();
        for &(address, gateway) in &addresses {
            let has = own.contains(&Address { link: inner.index, net: address.into() });
            ensure!(has, "its interface {name:?} has lost the address {address}");

            let is_routed = routes.iter().any(|&(_, by)| by == gateway)
                || by_source.iter().any(|route| route.destination.contains(&gateway));
            ensure!(is_routed, "it has lost its route by {gateway}");
            ensure!(
                neighbours.contains(&(gateway, HOST_MAC)),
                "it has lost the neighbour entry of {gateway}"
            );
            ensure!(link_to(host, address) == Some(outer.index), "the node has lost its route to {address}");
        }
        let mac = |link: &Link| link.mac.map(|mac| mac.to_string()).unwrap_or_default();
        let (host_mac, mac) = (mac(&outer), mac(&inner));
        let name_servers = site.network.name_servers().collect();
        Ok(Attached { host_link: host_name, host_mac, mac, mtu: inner.mtu, addresses, routes, name_servers })
    }

    /// The kernel starts the queue of the end that came up first, and the delivery to an IPv6 address, from
    /// a work queue. A first packet that came before that would cost its sender a second.
    fn await_carrier(&mut self, host: &mut Routing, outer: &Link, addresses: &[IpAddr]) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(10);
        while !(host.link_at(outer.index)?.running
            && addresses.iter().all(|&address| link_to(&mut self.routing, address) == Some(LOOPBACK)))
        {
            ensure!(Instant::now() < deadline, "its link {} did not come up", outer.name);
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

/// The link on which `address` is reached without a gateway, if there is one.
pub fn link_to(routing: &mut Routing, address: IpAddr) -> Option<u32> {
    match routing.route_to(address).ok()?.next_hop {
        NextHop::Link(link) => Some(link),
        _ => None,
    }
}

/// The routing table of one of a container's interfaces, well clear of those that people number by hand.
fn own_table(link: u32) -> u32 {
    link.wrapping_add(747_000)
}

pub fn route(destination: IpNet, next_hop: NextHop) -> Route {
    Route::new(destination, next_hop, ROUTE_PROTOCOL)
}
