//! Checks that a container bridge has its subnet to itself.

use std::net::IpAddr;

use super::{Checker, grouped};
use crate::{
    Rule,
    facts::{Reach, Route},
    report::advice,
};

/// More bridges on one node are not examined.
const MAX_BRIDGES: usize = 1000;

pub const EFFECT: &str = "only one of the two can be reached from this node";
pub const FIX: &str =
    "give one of them another range; for Docker, set bip and default-address-pools in daemon.json";

pub struct Overlap<'r, 'a> {
    bridge: &'r Route<'a>,
    other: &'r Route<'a>,
}

pub(super) fn check(checker: &mut Checker<'_, '_>) {
    for routes in grouped(checker.facts.routes.iter().map(|route| (route.at.listing, route))) {
        for overlap in overlaps(&routes) {
            checker.report.count(Rule::Ranges);
            if let Some(overlap) = overlap {
                let summary = overlap.summary(&checker.on_node(overlap.bridge.at).to_string());
                let evidence = overlap.routes().map(|route| route.at);
                checker.add_finding(Rule::Ranges, summary, evidence, EFFECT, vec![advice(FIX)]);
            }
        }
    }
}

/// For each bridge in one node's table, the first route that competes with it, if any.
pub fn overlaps<'r, 'a>(routes: &[&'r Route<'a>]) -> impl Iterator<Item = Option<Overlap<'r, 'a>>> {
    let subnets = || routes.iter().copied().filter(|route| is_subnet(route));
    subnets().filter(|route| route.reach == Reach::Bridge).take(MAX_BRIDGES).map(move |bridge| {
        // A tunnel's wider route, such as flannel's for the whole cluster, is meant to give way to the bridge.
        let competes = |route: &&Route<'_>| {
            bridge.destination.contains(&route.destination)
                || route.reach == Reach::Uplink && route.destination.contains(&bridge.destination)
        };
        let other = subnets().filter(|route| route.device != bridge.device).find(competes)?;
        Some(Overlap { bridge, other })
    })
}

fn is_subnet(route: &Route<'_>) -> bool {
    let is_link_local = match route.destination.addr() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local() || address.is_multicast(),
    };
    (1..route.destination.max_prefix_len()).contains(&route.destination.prefix_len()) && !is_link_local
}

impl<'r, 'a> Overlap<'r, 'a> {
    /// In the order of the table.
    pub fn routes(&self) -> [&'r Route<'a>; 2] {
        let Self { bridge, other } = *self;
        if other.at.line < bridge.at.line { [other, bridge] } else { [bridge, other] }
    }

    pub fn summary(&self, on_node: &str) -> String {
        let Self { bridge, other } = *self;
        let [first, second] = self.routes().map(|route| route.device);
        match other.destination == bridge.destination {
            true => format!(
                "{}{on_node} has routes to both {first} and {second}; the first wins",
                bridge.destination
            ),
            false => format!(
                "{} of {}{on_node} overlaps {}, which is routed to {}",
                bridge.destination, bridge.device, other.destination, other.device
            ),
        }
    }
}
