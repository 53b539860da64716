//! A workload's veth pair. It is routed, with permanent neighbours at both ends, so the workload never
//! sends or hears ARP or neighbour discovery.

use std::{
    net::IpAddr,
    os::fd::BorrowedFd,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use ring::digest::{SHA256, digest};
use selvedge_model::{Family, WorkloadId, unspecified};
use selvedge_netlink::{
    namespace,
    route::{Address, Link, LinkKind, Mac, NextHop, Route, Routing, VethEnd},
    sysctl,
};

use crate::{Attached, Interface, Site};

/// How the name of every workload's link on the host begins.
pub const LINK_PREFIX: &str = "slv-";

/// Marks the routes to and of workloads: `ip route show proto 75`.
const ROUTE_PROTOCOL: u8 = 75;

// Each pair is a link of its own, so all can have the same addresses.
const HOST_MAC: Mac = Mac([0x0e, 0xff, 0, 0, 0, 1]);
const WORKLOAD_MAC: Mac = Mac([0x0e, 0xff, 0, 0, 0, 2]);

/// The name follows from the id, so that the plugin can find the link while the agent is down.
pub fn host_link(id: &WorkloadId) -> String {
    let hash = hex::encode(digest(&SHA256, id.as_str().as_bytes()));
    format!("{LINK_PREFIX}{}", &hash[..libc::IFNAMSIZ - 1 - LINK_PREFIX.len()])
}

/// Returns how many there were.
pub fn remove_all_links() -> Result<usize> {
    let mut host = Routing::open()?;
    let mut links = host.links()?;
    links.retain(|link| link.kind == LinkKind::Veth && link.name.starts_with(LINK_PREFIX));
    links.iter().try_for_each(|link| host.delete_link(&link.name))?;
    Ok(links.len())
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
    pub fn connect(&mut self, host: &mut Routing, addresses: &[IpAddr], site: &Site<'_>) -> Result<Attached> {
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
            for destination in destinations(subnet.family(), &existing, site) {
                self.routing
                    .set_route(&route(destination, NextHop::Gateway(inner.index, subnet.gateway())))?;
            }
            host.set_neighbour(outer.index, address, WORKLOAD_MAC)?;
            host.set_route(&route(address.into(), NextHop::Link(outer.index)))?;
        }
        self.await_carrier(host, &outer, addresses)?;
        self.describe(host, addresses, site)
    }

    /// Fails if anything that [`connect`](Self::connect) set up is missing.
    pub fn describe(
        &mut self,
        host: &mut Routing,
        addresses: &[IpAddr],
        site: &Site<'_>,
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
        let addresses: Vec<_> = addresses.iter().zip(site.subnets).map(|(&a, s)| (a, s.gateway())).collect();
        for &(address, gateway) in &addresses {
            let has = own.contains(&Address { link: inner.index, net: address.into() });
            ensure!(has, "its interface {name:?} has lost the address {address}");
            ensure!(routes.iter().any(|&(_, via)| via == gateway), "it has lost its route by {gateway}");
            ensure!(
                neighbours.contains(&(gateway, HOST_MAC)),
                "it has lost the neighbour entry of {gateway}"
            );
            ensure!(link_to(host, address) == Some(outer.index), "the node has lost its route to {address}");
        }
        let mac = |link: &Link| link.mac.map(|mac| mac.to_string()).unwrap_or_default();
        let (host_mac, mac) = (mac(&outer), mac(&inner));
        Ok(Attached { host_link: host_name, host_mac, mac, mtu: inner.mtu, addresses, routes })
    }

    /// The kernel starts the queue of the end that came up first, and the delivery to an IPv6 address, from
    /// a work queue. A first packet that came before that would cost its sender a second.
    fn await_carrier(&mut self, host: &mut Routing, outer: &Link, addresses: &[IpAddr]) -> Result<()> {
        const LOOPBACK: u32 = 1;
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

/// Everything, or only the cluster if another network already gives the container its default route.
fn destinations(family: Family, existing: &[Route], site: &Site<'_>) -> Vec<IpNet> {
    let default = IpNet::new_assert(unspecified(family), 0);
    if !existing.iter().any(|route| route.destination == default) {
        return vec![default];
    }
    let ranges = site.network.ranges().map(|(_, range)| range);
    ranges.filter(|range| range.family() == family).map(|range| range.net()).collect()
}

fn route(destination: IpNet, next_hop: NextHop) -> Route {
    Route { destination, next_hop, source: None, mtu: None, protocol: ROUTE_PROTOCOL }
}
