//! Routes, of the main table unless another is named.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_route::{
    AddressFamily,
    RouteNetlinkMessage::{DelRoute, GetRoute, NewRoute},
    route::{
        RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteMetric, RouteScope,
        RouteType, RouteVia,
    },
};

use super::{REPLACE, Routing, decode, family, unexpected};
use crate::{
    Result,
    socket::{Socket, unless},
};

pub const MAIN_TABLE: u32 = RouteHeader::RT_TABLE_MAIN as u32;
/// The table of the host's own addresses.
pub const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;
/// The protocol of the routes and rules that the kernel adds by itself.
pub const KERNEL_PROTOCOL: u8 = libc::RTPROT_KERNEL;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub destination: IpNet,
    pub next_hop: NextHop,
    /// The preferred source address for this host's own packets.
    pub source: Option<IpAddr>,
    pub mtu: Option<u32>,
    /// Of several routes to one destination, the one with the lowest metric is used. None for the kernel's default.
    pub metric: Option<u32>,
    /// Says which program the route belongs to.
    pub protocol: u8,
}

impl Route {
    pub fn new(destination: IpNet, next_hop: NextHop, protocol: u8) -> Self {
        Self { destination, next_hop, source: None, mtu: None, metric: None, protocol }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextHop {
    Unreachable,
    /// The destination is on this link.
    Link(u32),
    /// A gateway that is assumed to be on this link (`onlink`), whatever its address.
    Gateway(u32, IpAddr),
}

impl NextHop {
    pub fn link(self) -> Option<u32> {
        match self {
            Self::Unreachable => None,
            Self::Link(link) | Self::Gateway(link, _) => Some(link),
        }
    }
}

impl Routing {
    pub fn routes(&mut self) -> Result<Vec<Route>> {
        self.routes_of(MAIN_TABLE)
    }

    pub fn routes_of(&mut self, table: u32) -> Result<Vec<Route>> {
        Ok(self
            .tables()?
            .into_iter()
            .filter_map(|(route_table, route)| (route_table == table).then_some(route))
            .collect())
    }

    /// Every route, with its table. A multipath route is listed once for each next hop.
    pub fn tables(&mut self) -> Result<Vec<(u32, Route)>> {
        let routes = self.dump(GetRoute(RouteMessage::default()), |reply| {
            let NewRoute(message) = reply else { return None };
            let (table, _) = table_and_destination(&message)?;
            Some(read(message).map(move |route| (table, route)))
        });
        Ok(routes?.into_iter().flatten().collect())
    }

    /// The route that a packet to `destination` would take, with its source address. Nothing is sent.
    pub fn route_to(&mut self, destination: IpAddr) -> Result<Route> {
        match self.get(GetRoute(addressed(destination.into())))? {
            NewRoute(message) => read(message).next(),
            _ => None,
        }
        .ok_or_else(|| unexpected().into())
    }

    /// Adds the route, or atomically replaces the one with the same destination and metric.
    pub fn set_route(&mut self, route: &Route) -> Result<()> {
        self.set_route_in(MAIN_TABLE, route)
    }

    pub fn set_route_in(&mut self, table: u32, route: &Route) -> Result<()> {
        self.change(NewRoute(message(table, route)), REPLACE)
    }

    /// Deletes this very route, and succeeds if there is none.
    pub fn delete_exact_route(&mut self, route: &Route) -> Result<()> {
        let message = message(MAIN_TABLE, &Route { mtu: None, ..*route });
        unless(self.change(DelRoute(message), 0), &[libc::ESRCH, libc::ENODEV])
    }

    /// Deletes a route only if it belongs to `protocol`, and succeeds if there is none.
    pub fn delete_route(&mut self, destination: IpNet, protocol: u8) -> Result<()> {
        self.delete_route_in(MAIN_TABLE, destination, protocol)
    }

    pub fn delete_route_in(&mut self, table: u32, destination: IpNet, protocol: u8) -> Result<()> {
        let mut message = owned(destination, protocol);
        message.attributes.push(RouteAttribute::Table(table));
        message.header.scope = RouteScope::NoWhere;
        unless(self.change(DelRoute(message), 0), &[libc::ESRCH])
    }
}

/// Reports the routes that are added to any table.
#[derive(Debug)]
pub struct NewRoutes(Socket);

impl NewRoutes {
    pub fn open() -> Result<Self> {
        let socket = Socket::open(None)?;
        for group in [libc::RTNLGRP_IPV4_ROUTE, libc::RTNLGRP_IPV6_ROUTE] {
            socket.set_option(libc::NETLINK_ADD_MEMBERSHIP, group as i32)?;
        }
        Ok(Self(socket))
    }

    /// Waits for new routes, and passes them to `each`. In a large burst, some are lost.
    pub fn wait(&mut self, mut each: impl FnMut(Route)) -> Result<()> {
        let received = self.0.notifications(|message| {
            if let Ok(NewRoute(message)) = decode(&message) {
                read(message).for_each(&mut each);
            }
        });
        received.map(drop)
    }
}

fn message(table: u32, route: &Route) -> RouteMessage {
    let mut message = owned(route.destination, route.protocol);
    message.attributes.push(RouteAttribute::Table(table));
    message.header.kind = RouteType::Unicast;
    match route.next_hop {
        NextHop::Unreachable => message.header.kind = RouteType::Unreachable,
        NextHop::Link(_) => message.header.scope = RouteScope::Link,
        NextHop::Gateway(_, gateway) => {
            message.header.flags = RouteFlags::Onlink;
            message.attributes.push(RouteAttribute::Gateway(gateway.into()));
        }
    }
    message.attributes.extend(route.next_hop.link().map(RouteAttribute::Oif));
    message.attributes.extend(route.source.map(|source| RouteAttribute::PrefSource(source.into())));
    message.attributes.extend(route.mtu.map(|mtu| RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)])));
    message.attributes.extend(route.metric.map(RouteAttribute::Priority));
    message
}

fn addressed(destination: IpNet) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = family(destination.addr());
    message.header.destination_prefix_length = destination.prefix_len();
    message.attributes.push(RouteAttribute::Destination(destination.addr().into()));
    message
}

fn owned(destination: IpNet, protocol: u8) -> RouteMessage {
    let mut message = addressed(destination);
    message.header.table = RouteHeader::RT_TABLE_MAIN;
    message.header.protocol = protocol.into();
    message
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}

/// A route's table and destination.
pub(super) fn table_and_destination(message: &RouteMessage) -> Option<(u32, IpNet)> {
    let mut table = message.header.table.into();
    let mut destination = match message.header.address_family {
        AddressFamily::Inet => IpAddr::from(Ipv4Addr::UNSPECIFIED),
        AddressFamily::Inet6 => IpAddr::from(Ipv6Addr::UNSPECIFIED),
        _ => return None,
    };
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Table(number) => table = *number,
            RouteAttribute::Destination(address) => destination = ip(address)?,
            _ => {}
        }
    }
    Some((table, IpNet::new(destination, message.header.destination_prefix_length).ok()?))
}

/// One route for each next hop.
pub(super) fn read(message: RouteMessage) -> impl Iterator<Item = Route> {
    let destination = table_and_destination(&message).map(|(_, destination)| destination);
    let mut next_hops = Vec::new();
    let mut source = None;
    let mut mtu = None;
    let mut metric = None;
    let default_metric = if message.header.address_family == AddressFamily::Inet { 0 } else { 1024 };
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::PrefSource(address) => source = ip(address),
            RouteAttribute::Oif(link) => next_hops.push(next_hop(*link, &message.attributes)),
            RouteAttribute::MultiPath(hops) => {
                next_hops.extend(hops.iter().map(|hop| next_hop(hop.interface_index, &hop.attributes)))
            }
            RouteAttribute::Priority(number) => {
                metric = Some(*number).filter(|&number| number != default_metric)
            }
            RouteAttribute::Metrics(metrics) => {
                mtu = metrics
                    .iter()
                    .find_map(|metric| if let RouteMetric::Mtu(mtu) = metric { Some(*mtu) } else { None });
            }
            _ => {}
        }
    }
    if message.header.kind == RouteType::Unreachable {
        next_hops = vec![NextHop::Unreachable];
    }
    let protocol = message.header.protocol.into();
    (next_hops.into_iter()).filter_map(move |next_hop| {
        Some(Route { destination: destination?, next_hop, source, mtu, metric, protocol })
    })
}

fn next_hop(link: u32, attributes: &[RouteAttribute]) -> NextHop {
    let gateway = attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        RouteAttribute::Via(RouteVia::Inet6(address)) => Some((*address).into()),
        _ => None,
    });
    gateway.map_or(NextHop::Link(link), |gateway| NextHop::Gateway(link, gateway))
}
