//! Tells the overlay's routes from other programs'.
//!
//! systemd-networkd deletes the routes that it did not add, if they have no link or are on one that it manages. It spares
//! only those with the kernel's protocol, so ours that do not lead into the tunnel have that. They are known by their
//! preferred source, which is the tunnel's address.

use std::net::IpAddr;

use anyhow::Result;
use selvedge_netlink::route::{KERNEL_PROTOCOL, NextHop, Route, Routing};

use crate::{allocations::ROUTE_PROTOCOL, tunnel};

pub struct OwnRoutes {
    tunnel_addresses: Vec<IpAddr>,
}

impl OwnRoutes {
    pub fn read(routing: &mut Routing) -> Result<Self> {
        let devices = tunnel::links(routing)?;
        let addresses = routing.addresses()?.into_iter().filter(|own| devices.contains(&own.link));
        Ok(Self { tunnel_addresses: addresses.map(|own| own.net.addr()).collect() })
    }

    /// Another pod network's bridge may have the tunnel's address too, and the kernel's route to that is not ours.
    pub fn contains(&self, route: &Route) -> bool {
        route.protocol == ROUTE_PROTOCOL
            || route.protocol == KERNEL_PROTOCOL
                && !matches!(route.next_hop, NextHop::Link(_))
                && route.source.is_some_and(|source| self.tunnel_addresses.contains(&source))
    }
}

/// The protocol for a new route.
pub fn protocol(source: Option<IpAddr>, is_tunnelled: bool) -> u8 {
    if source.is_some() && !is_tunnelled { KERNEL_PROTOCOL } else { ROUTE_PROTOCOL }
}
