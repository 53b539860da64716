//! Creates and checks a workload's veth pair. The pair is routed and has permanent neighbour entries at both ends, so
//! the workload never sends or receives ARP or neighbour discovery.

use std::{
    net::IpAddr,
    os::fd::BorrowedFd,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use ring::digest::{SHA256, digest};
use selvedge_model::WorkloadId;
use selvedge_netlink::{
    namespace,
    route::{Address, Link, Mac, NextHop, Route, Routing, VethEnd},
    sysctl,
};

use crate::{
    Attached, Interface, NodeContext,
    container_routes::{route_interface, source_table},
    previous_network,
};

/// The prefix of the host-side name of every workload's veth.
pub const LINK_PREFIX: &str = "slv-";

/// Marks the routes to workloads and inside them: `ip route show proto 75`.
pub const ROUTE_PROTOCOL: u8 = 75;

/// The index of every namespace's loopback.
pub const LOOPBACK: u32 = 1;

// Each pair is a separate point-to-point link, so all pairs can use the same MAC addresses.
pub const HOST_MAC: Mac = Mac([0x0e, 0xff, 0, 0, 0, 1]);
pub const WORKLOAD_MAC: Mac = Mac([0x0e, 0xff, 0, 0, 0, 2]);

/// The name is derived from the id, so that the plugin can find the link while the agent is down.
pub fn host_link(id: &WorkloadId) -> String {
    let hash = hex::encode(digest(&SHA256, id.as_str().as_bytes()));
    format!("{LINK_PREFIX}{}", &hash[..libc::IFNAMSIZ - 1 - LINK_PREFIX.len()])
}

/// The name of the container end of an [`Endpoint`](crate::Endpoint)'s veth while that end is in the host's namespace.
pub fn container_end_name(id: &WorkloadId) -> String {
    host_link(id).replacen('-', "e", 1)
}

/// Creates a veth pair whose container end Docker will move into the container. Neighbour entries would not survive
/// that move. Both ends therefore share one MAC and have ARP off, so each reaches the other by addressing frames to its
/// own MAC.
pub fn prepare(host: &mut Routing, id: &WorkloadId, mac: Mac, addresses: &[IpAddr], mtu: u32) -> Result<()> {
    let end = VethEnd { name: &container_end_name(id), mac, namespace: None };
    let host_end = host.add_veth(&host_link(id), mac, end, mtu).context("cannot create a veth pair")?;
    let container_end = host.link(end.name)?.context("the new interface disappeared")?;
    host.set_no_arp(host_end.index)?;
    host.set_no_arp(container_end.index)?;
    if addresses.iter().any(IpAddr::is_ipv6) {
        sysctl::enable_ipv6(&host_end.name)?;
    }
    host.set_up(host_end.index)?;
    for &address in addresses {
        host.set_route(&route(address.into(), NextHop::Link(host_end.index)))?;
    }
    Ok(())
}

/// The names of all workloads' links.
pub fn all(host: &mut Routing) -> Result<Vec<String>> {
    Ok(crate::workload_links(host)?.into_iter().map(|link| link.name).collect())
}

pub fn count_links() -> Result<usize> {
    Ok(all(&mut Routing::open()?)?.len())
}

/// Removes every workload's link, and returns how many were removed.
pub fn remove_all_links() -> Result<usize> {
    let mut host = Routing::open()?;
    let names = all(&mut host)?;
    let routes = host.routes()?;
    for name in &names {
        host.delete_link(name)?;
    }
    for route in routes.iter().filter(|route| route.protocol == ROUTE_PROTOCOL) {
        previous_network::remove_neighbour_proxy(&mut host, route.destination.addr())?;
    }
    Ok(names.len())
}

/// The workload's side of its link.
pub struct ContainerSide<'a> {
    namespace: BorrowedFd<'a>,
    interface: &'a Interface,
    routing: Routing,
}

impl<'a> ContainerSide<'a> {
    pub fn open(namespace: BorrowedFd<'a>, interface: &'a Interface) -> Result<Self> {
        let routing = namespace::within(namespace, Routing::open)
            .context("cannot enter the container's network namespace")??;
        Ok(Self { namespace, interface, routing })
    }

    pub fn check_name_is_free(&mut self) -> Result<()> {
        let name = &self.interface.name;
        ensure!(self.routing.link(name)?.is_none(), "the container already has an interface {name:?}");
        Ok(())
    }

    /// Creates and configures the veth pair. When this returns, packets pass in both directions.
    pub fn connect(
        &mut self,
        host: &mut Routing,
        addresses: &[IpAddr],
        is_internal: bool,
        context: &NodeContext<'_>,
    ) -> Result<Attached> {
        let name = self.interface.name.as_str();
        let end = VethEnd { name, mac: WORKLOAD_MAC, namespace: Some(self.namespace) };
        let host_end = (host.add_veth(&host_link(&self.interface.id()), HOST_MAC, end, context.mtu))
            .context("cannot create a veth pair")?;
        let container_end = self.routing.link(name)?.context("the new interface disappeared")?;
        if addresses.iter().any(IpAddr::is_ipv6) {
            sysctl::enable_ipv6(&host_end.name)?;
            namespace::within(self.namespace, || sysctl::enable_ipv6(name))??;
        }
        host.set_up(host_end.index)?;
        self.routing.set_up(container_end.index)?;

        for (&address, subnet) in addresses.iter().zip(context.subnets) {
            let own = Address { link: container_end.index, net: address.into() };
            self.routing.add_address(own)?;
            self.routing.set_neighbour(container_end.index, subnet.gateway(), HOST_MAC)?;
            route_interface(&mut self.routing, own, subnet.gateway(), is_internal, context.network)?;
            previous_network::add_neighbour_proxy(host, address)?;
            host.set_neighbour(host_end.index, address, WORKLOAD_MAC)?;
            host.set_route(&route(address.into(), NextHop::Link(host_end.index)))?;
        }
        self.await_carrier(host, &host_end, addresses)?;
        self.describe(host, addresses, context)
    }

    /// Fails if anything that [`connect`](Self::connect) set up is missing.
    pub fn describe(
        &mut self,
        host: &mut Routing,
        addresses: &[IpAddr],
        context: &NodeContext<'_>,
    ) -> Result<Attached> {
        let name = &self.interface.name;
        let host_name = host_link(&self.interface.id());
        let host_end = host.link(&host_name)?.with_context(|| format!("its link {host_name} is gone"))?;
        let container_end =
            self.routing.link(name)?.with_context(|| format!("it has no interface {name:?}"))?;
        ensure!(host_end.up, "its link {host_name} is down");
        ensure!(container_end.up, "its interface {name:?} is down");

        let own = self.routing.addresses()?;
        let neighbours = self.routing.neighbours(container_end.index)?;
        let routes: Vec<_> = (self.routing.routes()?.into_iter())
            .filter_map(|route| match route.next_hop {
                NextHop::Gateway(link, gateway) if link == container_end.index => {
                    Some((route.destination, gateway))
                }
                _ => None,
            })
            .collect();
        let by_source = self.routing.routes_of(source_table(container_end.index))?;
        let addresses: Vec<_> = addresses
            .iter()
            .zip(context.subnets)
            .map(|(&address, subnet)| (address, subnet.gateway()))
            .collect();
        for &(address, gateway) in &addresses {
            let has_address = own.contains(&Address { link: container_end.index, net: address.into() });
            ensure!(has_address, "its interface {name:?} has lost the address {address}");

            let is_routed = routes.iter().any(|&(_, next_hop)| next_hop == gateway)
                || by_source.iter().any(|route| route.destination.contains(&gateway));
            ensure!(is_routed, "it has lost its route via {gateway}");
            ensure!(
                neighbours.contains(&(gateway, HOST_MAC)),
                "it has lost the neighbour entry of {gateway}"
            );
            ensure!(
                link_to(host, address) == Some(host_end.index),
                "the node has lost its route to {address}"
            );
        }
        let mac = |link: &Link| link.mac.map(|mac| mac.to_string()).unwrap_or_default();
        let (host_mac, mac) = (mac(&host_end), mac(&container_end));
        let name_servers = context.network.name_servers().collect();
        Ok(Attached {
            host_link: host_name,
            host_mac,
            mac,
            mtu: container_end.mtu,
            addresses,
            routes,
            name_servers,
        })
    }

    /// The kernel uses a work queue to start the transmit queue of the end that came up first, and to enable delivery
    /// to an IPv6 address. A packet sent before then would be lost, and cost a one-second retransmission.
    fn await_carrier(&mut self, host: &mut Routing, host_end: &Link, addresses: &[IpAddr]) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(10);
        while !(host.link_at(host_end.index)?.running
            && addresses.iter().all(|&address| link_to(&mut self.routing, address) == Some(LOOPBACK)))
        {
            ensure!(Instant::now() < deadline, "its link {} did not come up", host_end.name);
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

pub fn route(destination: IpNet, next_hop: NextHop) -> Route {
    Route::new(destination, next_hop, ROUTE_PROTOCOL)
}
