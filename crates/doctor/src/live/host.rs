//! The host's own settings: forwarding, addresses, MTUs and the room in conntrack.

use anyhow::Result;
use ipnet::IpNet;
use selvedge_dataplane::tunnel;
use selvedge_model::{Family, overlap};
use selvedge_netlink::{
    route::{Link, LinkKind, Routing},
    sysctl,
};

use super::Node;
use crate::{Report, Rule, report::quoted};

const NEARLY_FULL_PERCENT: i64 = 90;

fn setting(name: &str, value: i64) -> (String, String) {
    (format!("/proc/sys/net/{name}"), value.to_string())
}

pub fn forwarding(node: &Node<'_>, report: &mut Report) -> Result<()> {
    let own = node.agent.iter().flat_map(|it| &it.subnets).map(|it| it.family());
    let needed = Vec::from_iter(
        own.chain((node.is_in_swarm || node.has_table && node.agent.is_none()).then_some(Family::V4)),
    );
    for (family, name) in [(Family::V4, "ipv4/ip_forward"), (Family::V6, "ipv6/conf/all/forwarding")] {
        if needed.contains(&family) && sysctl::get(name)? == 0 {
            let mend = [format!("sysctl -w net.{}=1", name.replace('/', "."))];
            report.find(
                Rule::Forwarding,
                format!("the node does not forward {family}"),
                [setting(name, 0)],
                "no packet passes between a container and anything but this node",
                mend,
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
    // Without the module, nothing is tracked.
    if let [Ok(count), Ok(most)] = names.map(sysctl::get) {
        judge_conntrack(count, most, report);
    }
    Ok(())
}

fn judge_conntrack(count: i64, most: i64, report: &mut Report) {
    if most > 0 && 100 * count >= NEARLY_FULL_PERCENT * most {
        let evidence =
            [setting("netfilter/nf_conntrack_count", count), setting("netfilter/nf_conntrack_max", most)];
        let mend = [format!("sysctl -w net.netfilter.nf_conntrack_max={}", 2 * most)];
        report.find(
            Rule::Conntrack,
            format!("the conntrack table is {} % full", 100 * count / most),
            evidence,
            "when it is full, new connections are dropped at random",
            mend,
        );
    }
}

/// The networks that the host is on, each with its link. Ours are left out.
pub fn networks() -> Result<Vec<(IpNet, Link)>> {
    let mut routing = Routing::open()?;
    let (links, addresses) = (routing.links()?, routing.addresses()?);
    let is_network = |net: &IpNet| {
        net.prefix_len() < net.max_prefix_len()
            && !matches!(net.addr(), std::net::IpAddr::V6(it) if it.is_unicast_link_local())
    };
    let link = |index| {
        links
            .iter()
            .find(|it| it.index == index && it.up && !["lo", tunnel::link_name()].contains(&it.name.as_str()))
            .cloned()
    };
    Ok(addresses
        .into_iter()
        .filter(|it| is_network(&it.net))
        .filter_map(|it| Some((it.net.trunc(), link(it.link)?)))
        .collect())
}

pub fn address_of((net, link): &(IpNet, Link)) -> (String, String) {
    ("ip address".into(), format!("{} is on {net}", link.name))
}

pub fn ranges(node: &Node<'_>, report: &mut Report) -> Result<()> {
    const EFFECT: &str = "only one of the two can be reached from this node";
    let networks = networks()?;
    for (index, one) in networks.iter().enumerate() {
        // Two cards on one network are usual.
        let rivals = networks[index + 1..].iter().filter(|it| {
            it.1.index != one.1.index && [&it.1, &one.1].iter().any(|it| it.kind == LinkKind::Bridge)
        });
        for other in rivals.filter(|it| overlap(&it.0, &one.0)) {
            let summary = format!("{} on {} overlaps {} on {}", one.0, one.1.name, other.0, other.1.name);
            let mend = [
                "# give the bridge another range; for Docker, set bip and default-address-pools in daemon.json",
            ];
            report.find(Rule::Ranges, summary, [address_of(one), address_of(other)], EFFECT, mend);
        }
    }
    // On Kubernetes, the bridge of another pod network is within the cluster's range.
    let is_former = |(net, link): &(IpNet, Link)| {
        node.agent.iter().filter(|it| it.kubernetes.is_some()).any(|it| {
            it.subnets.is_empty() && link.kind == LinkKind::Bridge
                || it.subnets.iter().any(|own| overlap(&own.net(), net))
        })
    };
    for own in networks.iter().filter(|it| !is_former(it)) {
        if let Some(range) = node.ranges().find(|range| overlap(&range.net(), &own.0)) {
            let summary = format!("the cluster's range {range} overlaps {} on {}", own.0, own.1.name);
            report.find(Rule::Ranges, summary, [address_of(own)], EFFECT, ["# renumber that network, or found the cluster with another --workload-range or --service-range"]);
        }
    }
    if node.ranges().next().is_none() {
        report.note(
            "to hold the ranges of a cluster against this node's networks before it joins, give --range",
        );
    }
    Ok(())
}

/// The link of the node's address, or else that of its default route.
pub fn uplink(node: &Node<'_>) -> Result<Option<Link>> {
    let mut routing = Routing::open()?;
    let own = routing
        .addresses()?
        .into_iter()
        .find(|it| Some(it.net.addr()) == node.agent.as_ref().and_then(|it| it.address));
    let default = routing
        .routes()?
        .into_iter()
        .filter(|it| it.destination.prefix_len() == 0)
        .find_map(|it| it.next_hop.link());
    Ok(own
        .map(|it| it.link)
        .or(default)
        .map(|index| routing.link_at(index))
        .transpose()?
        .filter(|it| it.name != "lo"))
}

pub fn mtu(node: &Node<'_>, report: &mut Report) -> Result<()> {
    let Some(uplink) = uplink(node)? else {
        report.note("the node has no default route, so no MTU was held against its link's");
        return Ok(());
    };
    let mut routing = Routing::open()?;
    let (links, addresses) = (routing.links()?, routing.addresses()?);
    for link in links.iter().filter(|it| it.up && it.index != uplink.index) {
        let local = if let LinkKind::Vxlan(vxlan) = link.kind { vxlan.local } else { None };
        let index = addresses.iter().find(|it| Some(it.net.addr()) == local).map(|it| it.link);
        let uplink = links.iter().find(|it| Some(it.index) == index && it.name != "lo").unwrap_or(&uplink);
        let (most, mend) = match link.kind {
            // One with no VNI is steered by a program, which has its own idea of sizes.
            LinkKind::Vxlan(vxlan) if vxlan.vni > 0 => {
                let most = uplink.mtu.saturating_sub(if vxlan.local.is_some_and(|it| it.is_ipv6()) {
                    70
                } else {
                    50
                });
                (most, format!("ip link set {} mtu {most}", quoted(&link.name)))
            }
            LinkKind::Bridge
                if link.running
                    && ["docker", "br-", "cni", "podman"]
                        .iter()
                        .any(|start| link.name.starts_with(start)) =>
            {
                (
                    uplink.mtu,
                    format!(
                        "# make its network again with an MTU of {}; Docker's option is com.docker.network.driver.mtu",
                        uplink.mtu
                    ),
                )
            }
            _ => continue,
        };
        if link.mtu > most {
            let summary = format!(
                "{} has an MTU of {}, and {} carries only {most} for it",
                link.name, link.mtu, uplink.name
            );
            let evidence =
                [link, uplink].map(|it| ("ip link".into(), format!("{}: mtu {}", it.name, it.mtu)));
            report.find(
                Rule::Mtu,
                summary,
                evidence,
                "small requests work, and large ones hang wherever ICMP is dropped",
                [mend],
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit is the whole machine's, so no test may lower it.
    #[test]
    fn conntrack_is_nearly_full_at_nine_tenths() {
        let summaries = |count, most| {
            let mut report = Report::default();
            judge_conntrack(count, most, &mut report);
            Vec::from_iter(report.findings.into_iter().map(|it| it.summary))
        };
        assert!(summaries(899, 1000).is_empty() && summaries(5, 0).is_empty());
        assert_eq!(summaries(900, 1000), ["the conntrack table is 90 % full"]);
    }
}
