//! Checks the host's settings: IP forwarding, address ranges, MTUs and conntrack capacity.

use std::collections::HashSet;

use anyhow::{Context, Result};
use ipnet::IpNet;
use selvedge_dataplane::tunnel;
use selvedge_model::{Family, overlap};
use selvedge_netlink::{
    route::{self, Link, LinkKind, Routing},
    sysctl,
};

use super::Node;
use crate::{
    Report, Rule,
    facts::{Location, Reach, Route, is_container_bridge},
    report::{advice, quoted},
    rules::routes,
};

const NEARLY_FULL_PERCENT: i64 = 90;

fn setting(name: &str, value: i64) -> (String, String) {
    (format!("/proc/sys/net/{name}"), value.to_string())
}

pub fn forwarding(node: &Node<'_>, report: &mut Report) -> Result<()> {
    let own = node.agent.iter().flat_map(|agent| &agent.subnets).map(|subnet| subnet.family());
    let needed = Vec::from_iter(
        own.chain((node.is_in_swarm || node.has_table && node.agent.is_none()).then_some(Family::V4)),
    );
    for (family, name) in [(Family::V4, "ipv4/ip_forward"), (Family::V6, "ipv6/conf/all/forwarding")] {
        if needed.contains(&family) && sysctl::get(name)? == 0 {
            let fix = [format!("sysctl -w net.{}=1", name.replace('/', "."))];
            report.add_finding(
                Rule::Forwarding,
                format!("the node does not forward {family}"),
                [setting(name, 0)],
                "no packet passes between a container and anything but this node",
                fix,
            );
        }
    }
    if needed.is_empty() && sysctl::get("ipv4/ip_forward")? == 0 {
        report.note("IPv4 forwarding is off; an agent switches it on");
    }
    Ok(())
}

pub fn conntrack(_: &Node<'_>, report: &mut Report) -> Result<()> {
    let names = ["netfilter/nf_conntrack_count", "netfilter/nf_conntrack_max"];
    // The sysctls are missing if the conntrack module is not loaded.
    if let [Ok(count), Ok(limit)] = names.map(sysctl::get) {
        check_conntrack_usage(count, limit, report);
    }
    Ok(())
}

fn check_conntrack_usage(count: i64, limit: i64, report: &mut Report) {
    if limit > 0 && 100 * count >= NEARLY_FULL_PERCENT * limit {
        let evidence =
            [setting("netfilter/nf_conntrack_count", count), setting("netfilter/nf_conntrack_max", limit)];
        let fix = [format!("sysctl -w net.netfilter.nf_conntrack_max={}", 2 * limit)];
        report.add_finding(
            Rule::Conntrack,
            format!("the conntrack table is {} % full", 100 * count / limit),
            evidence,
            "when it is full, new connections are dropped at random",
            fix,
        );
    }
}

fn is_network(net: &IpNet) -> bool {
    net.prefix_len() < net.max_prefix_len()
        && !matches!(net.addr(), std::net::IpAddr::V6(address) if address.is_unicast_link_local())
}

/// The networks that the host is attached to, each with its link, except loopback and the overlay.
pub fn networks() -> Result<Vec<(IpNet, Link)>> {
    let mut routing = Routing::open()?;
    let links = routing.links()?;
    let addresses = routing.addresses()?;
    let link = |index| {
        links
            .iter()
            .find(|link| link.index == index && link.up && link.name != "lo" && !tunnel::is_ours(&link.name))
            .cloned()
    };
    Ok(addresses
        .into_iter()
        .filter(|address| is_network(&address.net))
        .filter_map(|address| Some((address.net.trunc(), link(address.link)?)))
        .collect())
}

pub fn address_of((net, link): &(IpNet, Link)) -> (String, String) {
    ("ip address".into(), format!("{} is on {net}", link.name))
}

pub fn ranges(node: &Node<'_>, report: &mut Report) -> Result<()> {
    let mut networks = networks()?;
    // Of two routes to one subnet, the kernel lists first the one that it uses.
    let table = Routing::open()?.routes()?;
    networks.sort_by_cached_key(|(net, link)| {
        let is_its =
            |route: &route::Route| route.destination == *net && route.next_hop.link() == Some(link.index);
        table.iter().position(is_its).unwrap_or(usize::MAX)
    });
    check_bridges(&networks, report);
    // On Kubernetes, the bridge of another pod network is within the cluster's range.
    let is_previous_pod_network = |(net, link): &(IpNet, Link)| {
        node.agent.iter().filter(|agent| agent.kubernetes.is_some()).any(|agent| {
            agent.subnets.is_empty() && link.kind == LinkKind::Bridge
                || agent.subnets.iter().any(|own| overlap(&own.net(), net))
        })
    };
    for own in networks.iter().filter(|network| !is_previous_pod_network(network)) {
        if let Some(range) = node.ranges().find(|range| overlap(&range.net(), &own.0)) {
            let summary = format!("the cluster's range {range} overlaps {} on {}", own.0, own.1.name);
            report.add_finding(Rule::Ranges, summary, [address_of(own)], routes::EFFECT, ["# renumber that network, or create the cluster with another --workload-range or --service-range"]);
        }
    }
    if node.ranges().next().is_none() {
        report.note("to check a cluster's ranges against this node's networks before it joins, pass --range");
    }
    Ok(())
}

fn check_bridges(networks: &[(IpNet, Link)], report: &mut Report) {
    let table = Vec::from_iter(networks.iter().enumerate().map(|(line, (net, link))| {
        let reach = match link.kind {
            LinkKind::Bridge => Reach::Bridge,
            LinkKind::Vxlan(_) => Reach::Other,
            _ => Reach::Uplink,
        };
        Route { at: Location { listing: 0, line, text: "" }, destination: *net, device: &link.name, reach }
    }));
    let mut reported = HashSet::new();
    for overlap in routes::overlaps(&Vec::from_iter(&table)).flatten() {
        let lines = overlap.routes().map(|route| route.at.line);
        if reported.insert(lines) {
            let evidence = lines.map(|line| address_of(&networks[line]));
            report.add_finding(
                Rule::Ranges,
                overlap.summary(""),
                evidence,
                routes::EFFECT,
                [advice(routes::FIX)],
            );
        }
    }
}

pub fn mtu(node: &Node<'_>, report: &mut Report) -> Result<()> {
    let mut routing = Routing::open()?;
    let (links, addresses, routes) = (routing.links()?, routing.addresses()?, routing.routes()?);
    let link_at = |index| links.iter().find(|link| link.index == index && link.name != "lo");
    let link_with =
        |wanted| link_at(addresses.iter().find(|address| Some(address.net.addr()) == wanted)?.link);
    let mut default_routes = routes.iter().filter(|route| route.destination.prefix_len() == 0);
    let main_uplink =
        link_with(node.address).or_else(|| link_at(default_routes.find_map(|route| route.next_hop.link())?));
    // A bridge can have any name. One whose ports are all veths has no way out but the host's routes. If it has jumbo frames,
    // somebody chose them, presumably for traffic that does not leave.
    let is_for_containers = |bridge: &Link| {
        let mut ports = links.iter().filter(|port| port.bridge == Some(bridge.index)).peekable();
        let is_gateway =
            addresses.iter().any(|address| address.link == bridge.index && is_network(&address.net));
        let may_leave = is_gateway && main_uplink.is_some() && bridge.mtu <= 1500;
        is_container_bridge(&bridge.name)
            || may_leave && ports.peek().is_some() && ports.all(|port| port.kind == LinkKind::Veth)
    };
    let is_uplink = |link: &Link| main_uplink.is_some_and(|uplink| uplink.index == link.index);
    for link in links.iter().filter(|link| link.up && !is_uplink(link)) {
        let (local, overhead) = match link.kind {
            // A device without a VNI is in external mode, and the program that controls it handles packet sizes.
            LinkKind::Vxlan(vxlan) if vxlan.vni > 0 => {
                (vxlan.local, if vxlan.local.is_some_and(|address| address.is_ipv6()) { 70 } else { 50 })
            }
            LinkKind::Bridge if link.running && is_for_containers(link) => (None, 0),
            _ => continue,
        };
        let uplink = link_with(local).or(main_uplink).with_context(|| {
            format!("no default route shows which link carries the packets of {}", link.name)
        })?;
        let limit = uplink.mtu.saturating_sub(overhead);
        let fix = match link.kind {
            LinkKind::Bridge => advice(format!(
                "recreate its network with an MTU of {limit}; Docker's option is com.docker.network.driver.mtu"
            )),
            _ => format!("ip link set {} mtu {limit}", quoted(&link.name)),
        };
        if link.mtu > limit {
            let summary = format!(
                "{} has an MTU of {}, and {} carries only {limit} for it",
                link.name, link.mtu, uplink.name
            );
            let evidence =
                [link, uplink].map(|link| ("ip link".into(), format!("{}: mtu {}", link.name, link.mtu)));
            report.add_finding(
                Rule::Mtu,
                summary,
                evidence,
                "small requests work, and large ones hang wherever ICMP is dropped",
                [fix],
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `nf_conntrack_max` is global to the machine, so no cluster test may lower it.
    #[test]
    fn conntrack_is_nearly_full_at_nine_tenths() {
        let summaries = |count, limit| {
            let mut report = Report::default();
            check_conntrack_usage(count, limit, &mut report);
            Vec::from_iter(report.findings.into_iter().map(|finding| finding.summary))
        };
        assert!(summaries(899, 1000).is_empty() && summaries(5, 0).is_empty());
        assert_eq!(summaries(900, 1000), ["the conntrack table is 90 % full"]);
    }
}
