//! Finds the source address that the host itself would use, where masquerading would choose another.
//!
//! Masquerading takes an address of the outgoing link, and ignores a route's `src`. On a host that keeps its address on
//! `lo` and announces it with BGP, the link's address is one that nobody can reply to.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    net::IpAddr,
};

use anyhow::Result;
use ipnet::IpNet;
use selvedge_model::Family;
use selvedge_netlink::route::{Address, LOCAL_TABLE, MAIN_TABLE, NextHop, Route, Routing, RtnetlinkEvent};

use crate::{overlay::OwnRoutes, tunnel};

/// Each is a rule that a new connection may have to pass. Beyond this many for a link, the longest prefixes are ignored.
const MAX_PER_LINK: usize = 256;

/// The first entry that matches a connection decides. It is empty on most hosts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PreferredSources(pub Vec<PreferredSource>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PreferredSource {
    pub link: String,
    pub destination: IpNet,
    /// None where masquerading is right.
    pub source: Option<IpAddr>,
}

impl PreferredSources {
    pub fn read(workload_links: &str) -> Result<Self> {
        let mut routing = Routing::open()?;
        let (addresses, own) = (routing.addresses()?, OwnRoutes::read(&mut routing)?);
        let mut by_link = BTreeMap::<_, Vec<_>>::new();
        for (table, route) in routing.tables()? {
            if let Some(link) =
                route.next_hop.link().filter(|_| table != LOCAL_TABLE && !own.contains(&route))
            {
                by_link.entry((link, Family::of(route.destination.addr()))).or_default().push((table, route));
            }
        }
        let mut all = Vec::new();
        for ((index, _), routes) in by_link {
            let sources = of_link(routes, |route| {
                route.source.filter(|_| route.source != masquerade(route, &addresses))
            });
            // The link may just have been deleted.
            if !sources.is_empty()
                && let Ok(link) = routing.link_at(index)
                && !tunnel::is_ours(&link.name)
                && !link.name.starts_with(workload_links)
            {
                let entry =
                    |(destination, source)| PreferredSource { link: link.name.clone(), destination, source };
                all.extend(sources.into_iter().map(entry));
            }
        }
        Ok(Self(all))
    }

    pub fn is_changed_by(&self, event: &RtnetlinkEvent) -> bool {
        match *event {
            RtnetlinkEvent::Route { table: LOCAL_TABLE, .. } => false,
            RtnetlinkEvent::Route { destination, .. } if destination.prefix_len() == 0 => true,
            // A routing daemon adds and removes many routes that have the same source as its default route.
            RtnetlinkEvent::Route { destination, source: source @ Some(_), .. } => {
                let mut covering =
                    self.0.iter().filter(|entry| entry.destination.contains(&destination)).peekable();
                covering.peek().is_none()
                    || covering.any(|entry| entry.source != source || entry.destination == destination)
            }
            // The kernel deletes the routes of a link or an address without an event for them.
            RtnetlinkEvent::Link { ref link, is_toggled, .. } => {
                is_toggled && self.0.iter().any(|entry| entry.link == link.name)
            }
            RtnetlinkEvent::Address { address, .. } => {
                self.0.iter().any(|entry| entry.source == Some(address.net.addr()))
            }
            _ => false,
        }
    }
}

/// The address that masquerading would choose, if that is certain. The kernel lists a link's primary addresses first.
fn masquerade(route: &Route, addresses: &[Address]) -> Option<IpAddr> {
    let (link, next) = match route.next_hop {
        NextHop::Gateway(link, gateway) => (link, gateway),
        next_hop => (next_hop.link()?, route.destination.addr()),
    };
    let is_global = |own: &&Address| match own.net.addr() {
        IpAddr::V4(address) => route.destination.addr().is_ipv4() && !address.is_link_local(),
        IpAddr::V6(address) => route.destination.addr().is_ipv6() && !address.is_unicast_link_local(),
    };
    let own =
        Vec::from_iter(addresses.iter().filter(|own| own.link == link).filter(is_global).map(|own| own.net));
    let chosen = own.iter().find(|own| own.contains(&next)).or(own.first())?;
    (chosen.addr().is_ipv4() || own.len() == 1).then(|| chosen.addr())
}

/// Reduces one link's routes of one family to those that change the source, with the longest prefix first. A packet that
/// leaves by the link has matched one of them, so the widest can stand for all addresses.
fn of_link(
    mut routes: Vec<(u32, Route)>,
    source_of: impl Fn(&Route) -> Option<IpAddr>,
) -> Vec<(IpNet, Option<IpAddr>)> {
    routes.sort_by_key(|(table, route)| {
        (route.destination.prefix_len(), *table != MAIN_TABLE, route.metric, route.destination)
    });
    let mut sources = HashMap::new();
    let mut needed = Vec::new();
    for (_, route) in &routes {
        let everything = Family::of(route.destination.addr()).everything();
        let (destination, source) =
            (if sources.is_empty() { everything } else { route.destination }, source_of(route));
        let inherited =
            std::iter::successors(destination.supernet(), IpNet::supernet).find_map(|net| sources.get(&net));
        let inherited = inherited.copied().flatten();
        if let Entry::Vacant(first) = sources.entry(destination) {
            needed.extend((source != inherited).then_some((destination, source)));
            first.insert(source);
        }
    }
    needed.truncate(MAX_PER_LINK);
    needed.reverse();
    needed
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reduced(routes: &[(&str, Option<u8>)]) -> Vec<(String, Option<IpAddr>)> {
        let route = |&(destination, host): &(&str, Option<u8>)| {
            let route = Route::new(destination.parse().unwrap(), NextHop::Link(2), 0);
            (MAIN_TABLE, Route { source: host.map(address), ..route })
        };
        let found = of_link(routes.iter().map(route).collect(), |route| route.source);
        found.into_iter().map(|(destination, source)| (destination.to_string(), source)).collect()
    }

    fn address(host: u8) -> IpAddr {
        [192, 0, 2, host].into()
    }

    #[test]
    fn only_the_routes_that_change_the_source_are_kept() {
        assert_eq!(reduced(&[("0.0.0.0/0", None), ("10.0.0.0/24", None)]), []);
        let bgp = [
            ("10.1.0.0/16", Some(1)),
            ("10.2.0.0/16", Some(1)),
            ("10.2.3.0/24", Some(1)),
            ("10.9.0.0/31", None),
        ];
        assert_eq!(reduced(&bgp), [("10.9.0.0/31".into(), None), ("0.0.0.0/0".into(), Some(address(1)))]);
        let one_site = [("0.0.0.0/0", None), ("10.1.0.0/16", Some(2))];
        assert_eq!(reduced(&one_site), [("10.1.0.0/16".into(), Some(address(2)))]);
    }
}
