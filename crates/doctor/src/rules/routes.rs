//! Checks that a container bridge has its subnet to itself.

use super::{Checker, grouped};
use crate::{Rule, facts::Route, report::advice};

/// More bridges on one node are not examined.
const MAX_BRIDGES: usize = 1000;

pub fn check(checker: &mut Checker<'_, '_>) {
    let is_subnet = |route: &&Route<'_>| {
        let net = route.destination;
        net.prefix_len() < net.max_prefix_len()
            && !net.addr().is_multicast()
            && !net.to_string().starts_with("fe80:")
    };
    let is_bridge = |route: &&&Route<'_>| {
        !route.has_gateway
            && ["docker", "br-", "cni", "cbr", "podman"].iter().any(|start| route.device.starts_with(start))
    };
    for routes in
        grouped(checker.facts.routes.iter().filter(is_subnet).map(|route| (route.at.listing, route)))
    {
        for &bridge in routes.iter().filter(is_bridge).take(MAX_BRIDGES) {
            checker.report.count(Rule::Ranges);
            // A wider route, such as flannel's for the whole cluster, takes nothing from the bridge.
            let Some(&inner) = routes.iter().find(|route| {
                route.device != bridge.device && bridge.destination.contains(&route.destination)
            }) else {
                continue;
            };
            let on_node = checker.on_node(bridge.at);
            let [first, second] =
                if inner.at.line < bridge.at.line { [inner, bridge] } else { [bridge, inner] };
            let summary = match inner.destination == bridge.destination {
                true => format!(
                    "{}{on_node} has routes to both {} and {}; the first wins",
                    bridge.destination, first.device, second.device
                ),
                false => format!(
                    "{} of {}{on_node} overlaps {}, which is routed to {}",
                    bridge.destination, bridge.device, inner.destination, inner.device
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
