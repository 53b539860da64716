//! Checks that a container bridge has its subnet to itself.

use std::net::IpAddr;

use super::{Checker, grouped};
use crate::{Rule, facts::Route, report::advice};

/// More bridges on one node are not examined.
const MAX_BRIDGES: usize = 1000;

pub fn check(checker: &mut Checker<'_, '_>) {
    let is_subnet = |route: &&Route<'_>| {
        let is_link_local = match route.destination.addr() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local() || address.is_multicast(),
        };
        (1..route.destination.max_prefix_len()).contains(&route.destination.prefix_len()) && !is_link_local
    };
    let is_bridge = |route: &&&Route<'_>| {
        let is_dockers = route.device.strip_prefix("br-").is_some_and(|id| id.len() == 12);
        !route.has_gateway
            && (is_dockers
                || ["docker", "cni", "cbr", "podman"].iter().any(|start| route.device.starts_with(start)))
    };
    for routes in
        grouped(checker.facts.routes.iter().filter(is_subnet).map(|route| (route.at.listing, route)))
    {
        for &bridge in routes.iter().filter(is_bridge).take(MAX_BRIDGES) {
            checker.report.count(Rule::Ranges);
            // A tunnel's wider route, such as flannel's for the whole cluster, is meant to give way to the bridge.
            let overlaps = |route: &&&Route<'_>| {
                bridge.destination.contains(&route.destination)
                    || route.is_uplinks && route.destination.contains(&bridge.destination)
            };
            let Some(&other) = routes.iter().filter(|route| route.device != bridge.device).find(overlaps)
            else {
                continue;
            };
            let on_node = checker.on_node(bridge.at);
            let [first, second] =
                if other.at.line < bridge.at.line { [other, bridge] } else { [bridge, other] };
            let summary = match other.destination == bridge.destination {
                true => format!(
                    "{}{on_node} has routes to both {} and {}; the first wins",
                    bridge.destination, first.device, second.device
                ),
                false => format!(
                    "{} of {}{on_node} overlaps {}, which is routed to {}",
                    bridge.destination, bridge.device, other.destination, other.device
                ),
            };
            let fix = advice(
                "give one of them another range; for Docker, set bip and default-address-pools in daemon.json",
            );
            let effect = "only one of the two can be reached from this node";
            checker.add_finding(Rule::Ranges, summary, [first.at, second.at], effect, vec![fix]);
        }
    }
}
