//! Checks that each node's VXLAN forwarding and neighbour entries agree with the endpoint's real location, and with the
//! entries of other nodes.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    net::IpAddr,
};

use selvedge_netlink::route::Mac;

use super::{Checker, grouped};
use crate::{
    Rule,
    facts::{FdbEntry, Host, Location, Tool},
    report::quoted,
};

const MISROUTED_EFFECT: &str =
    "this node's packets for it go to a node that drops them, so that one pair cannot talk";

/// The endpoint that a forwarding entry is for.
struct Subject {
    mac: Mac,
    address: Option<IpAddr>,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{address} ({})", self.mac),
            None => write!(f, "{}", self.mac),
        }
    }
}

pub fn check(checker: &mut Checker<'_, '_>) {
    remotes(checker);
    neighbours(checker);
}

fn remotes<'a>(checker: &mut Checker<'_, 'a>) {
    let facts = checker.facts;
    let addresses = facts.neighbours.iter().map(|neighbour| (neighbour.mac, neighbour.address));
    let addresses = HashMap::<_, _>::from_iter(addresses.chain(
        facts.endpoints.iter().filter_map(|endpoint| Some((endpoint.mac?, endpoint.address?.addr()))),
    ));
    let mut hosts = HashMap::<_, HashMap<_, _>>::new();
    for (address, host, at) in facts
        .endpoints
        .iter()
        .filter_map(|endpoint| Some((endpoint.address?.addr(), endpoint.host?, endpoint.at)))
    {
        hosts.entry(address).or_default().insert(host, at);
    }
    for same in grouped(facts.remotes.iter().map(|remote| (remote.mac, remote))) {
        let mac = same[0].mac;
        let address = addresses.get(&same[0].mac);
        let subject = Subject { mac, address: address.copied() };
        let fix = |checker: &Checker<'_, 'a>, wrong: &FdbEntry<'a>, correct: &dyn ToString| {
            let device = quoted(Some(wrong.device).filter(|device| !device.is_empty()).unwrap_or("vxlan0"));
            checker.in_namespace(
                wrong.at,
                "1-NETWORK",
                &format!(
                    "bridge fdb replace {mac} dev {device} dst {} self permanent",
                    quoted(&correct.to_string())
                ),
            )
        };
        // An address on two hosts has two owners, which `addresses` reports.
        if let Some((&host, &source)) = address
            .and_then(|address| hosts.get(address))
            .filter(|hosts| hosts.len() == 1)
            .and_then(|hosts| hosts.iter().next())
        {
            for remote in same.iter().filter(|remote| remote.node.address().is_some()) {
                checker.report.count(Rule::ForwardingEntries);
                if remote.node != Host::Address(host) {
                    let summary = format!(
                        "{subject} is sent to {}{}, but it is on {host}",
                        remote.node,
                        checker.on_node(remote.at)
                    );
                    checker.add_finding(
                        Rule::ForwardingEntries,
                        summary,
                        [remote.at, source],
                        MISROUTED_EFFECT,
                        vec![fix(checker, remote, &host)],
                    );
                }
            }
            continue;
        }
        let is_comparable = |one: &FdbEntry<'a>, other: &FdbEntry<'a>| {
            let are_independent = checker.scope(one.at).node != checker.scope(other.at).node
                || one.at.listing == other.at.listing && one.device == other.device;
            are_independent
                && !std::ptr::eq(one, other)
                && one.node.address().is_some() == other.node.address().is_some()
        };
        let mut by_destination = grouped(same.iter().map(|&remote| (remote.node, remote)));
        by_destination.sort_by_key(|entries| std::cmp::Reverse(entries.len()));
        let majority = by_destination[0][0];
        let outlier =
            by_destination[1..].iter().flatten().copied().find(|remote| is_comparable(majority, remote));
        if same.iter().any(|remote| is_comparable(majority, remote)) {
            checker.report.count(Rule::ForwardingEntries);
        }
        if let Some(outlier) = outlier {
            let summary = format!(
                "{subject} is sent to {}{}, and to {}{}",
                outlier.node,
                checker.on_node(outlier.at),
                majority.node,
                checker.on_node(majority.at)
            );
            let fix = vec![
                "# if `docker network inspect -v` agrees that this is its host:".into(),
                fix(checker, outlier, &majority.node),
            ];
            checker.add_finding(
                Rule::ForwardingEntries,
                summary,
                [outlier.at, majority.at],
                "one of the two is wrong, or the MAC has two owners; one pair of nodes cannot talk",
                fix,
            );
        }
    }
}

fn neighbours<'a>(checker: &mut Checker<'_, 'a>) {
    let facts = checker.facts;
    let known = HashSet::<_>::from_iter(facts.remotes.iter().map(|entry| (entry.at.listing, entry.mac)));
    let mut macs = HashMap::<_, HashMap<_, Location<'a>>>::new();
    for (address, mac, at) in facts
        .endpoints
        .iter()
        .filter_map(|endpoint| Some((endpoint.address?.addr(), endpoint.mac?, endpoint.at)))
    {
        macs.entry(address).or_default().insert(mac, at);
    }
    for neighbours in grouped(facts.neighbours.iter().map(|neighbour| (neighbour.at.listing, neighbour))) {
        let listings = checker.related_listings(neighbours[0].at.listing, Tool::Fdb);
        let is_complete = listings.iter().any(|&index| facts.listings[index].is_complete());
        for neighbour in neighbours {
            let (address, mac) = (neighbour.address, neighbour.mac);
            let on_node = checker.on_node(neighbour.at);
            let endpoint_macs = macs.get(&address);
            if is_complete || endpoint_macs.is_some() {
                checker.report.count(Rule::ForwardingEntries);
            }
            if let Some((correct, &source)) = endpoint_macs
                .filter(|macs| macs.len() == 1 && !macs.contains_key(&mac))
                .and_then(|macs| macs.iter().next())
            {
                let fix = checker.in_namespace(
                    neighbour.at,
                    "1-NETWORK",
                    &format!("ip neigh replace {address} lladdr {correct} dev vxlan0 nud permanent"),
                );
                let summary =
                    format!("{address} has a neighbour entry for {mac}{on_node}, but its MAC is {correct}");
                checker.add_finding(
                    Rule::ForwardingEntries,
                    summary,
                    [neighbour.at, source],
                    MISROUTED_EFFECT,
                    vec![fix],
                );
            } else if is_complete && !listings.iter().any(|&index| known.contains(&(index, mac))) {
                let fix = checker.in_namespace(
                    neighbour.at,
                    "1-NETWORK",
                    &format!("bridge fdb add {mac} dev vxlan0 dst NODE self permanent"),
                );
                let summary =
                    format!("{} has no forwarding entry{on_node}", Subject { mac, address: Some(address) });
                let fix = vec!["# with the address of the node that it is on:".into(), fix];
                checker.add_finding(
                    Rule::ForwardingEntries,
                    summary,
                    [neighbour.at],
                    "this node drops its packets for it",
                    fix,
                );
            }
        }
    }
}
