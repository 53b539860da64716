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
    facts::{Endpoint, EndpointKind, FdbEntry, Host, Neighbour, Tool},
    report::{advice, quoted},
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
            let end = format!("dst {} self permanent", quoted(&correct.to_string()));
            checker.for_tunnel(wrong.at, wrong.device, &format!("bridge fdb replace {mac}"), &end)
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
                checker.place(outlier.at),
                majority.node,
                checker.place(majority.at)
            );
            let fix = vec![
                "# if this is its host, as `docker network inspect -v` or `ip link` there would show:".into(),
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
    let misled = one_mac_for_an_address(checker);
    for neighbours in grouped(facts.neighbours.iter().map(|neighbour| (neighbour.at.listing, neighbour))) {
        let listings = checker.related_listings(neighbours[0].at.listing, Tool::Fdb);
        for &Neighbour { at, device, address, mac } in neighbours {
            let mut tables = listings.iter().map(|&index| &facts.listings[index]);
            if !tables.any(|table| {
                table.is_complete() && table.device.zip(device).is_none_or(|(one, other)| one == other)
            }) {
                continue;
            }
            checker.report.count(Rule::ForwardingEntries);
            if !misled.contains(&(at.listing, at.line))
                && !listings.iter().any(|&index| known.contains(&(index, mac)))
            {
                let subject = Subject { mac, address: Some(address) };
                let summary = format!("{subject} has no forwarding entry{}", checker.on_node(at));
                let device = device.unwrap_or("DEVICE");
                let fix = advice(format!(
                    "with the address of its node: bridge fdb add {mac} dev {device} dst NODE self permanent"
                ));
                checker.add_finding(
                    Rule::ForwardingEntries,
                    summary,
                    [at],
                    "this node drops its packets for it",
                    vec![fix],
                );
            }
        }
    }
}

/// Compares each neighbour entry with the endpoint that has the address or, failing that, with the other nodes' entries.
/// Returns the listing and line of those that are wrong.
fn one_mac_for_an_address<'a>(checker: &mut Checker<'_, 'a>) -> HashSet<(usize, usize)> {
    let facts = checker.facts;
    let mut owners = HashMap::<_, HashMap<_, &Endpoint<'a>>>::new();
    for endpoint in facts.endpoints.iter().filter(|endpoint| endpoint.kind != EndpointKind::Uplink) {
        if let Some((address, mac)) = endpoint.address.zip(endpoint.mac) {
            owners.entry(address.addr()).or_default().insert(mac, endpoint);
        }
    }
    let mut misled = HashSet::new();
    for same in grouped(facts.neighbours.iter().map(|neighbour| (neighbour.address, neighbour))) {
        let address = same[0].address;
        let mut by_mac = grouped(same.iter().map(|&neighbour| (neighbour.mac, neighbour)));
        by_mac.sort_by_key(|entries| std::cmp::Reverse(entries.len()));
        let majority = by_mac[0][0];
        let owner = owners.get(&address).filter(|macs| macs.len() == 1).and_then(|macs| macs.iter().next());
        let (correct, source) = owner.map_or((majority.mac, majority.at), |(&mac, owner)| (mac, owner.at));
        for neighbour in same {
            // Two listings of one node are from different times.
            if owner.is_none() && checker.scope(neighbour.at).node == checker.scope(source).node {
                continue;
            }
            checker.report.count(Rule::ForwardingEntries);
            if neighbour.mac == correct {
                continue;
            }
            let Neighbour { at, device, mac, .. } = *neighbour;
            let (here, there) = (checker.place(at), checker.place(source));
            let command = checker.for_tunnel(
                at,
                device,
                &format!("ip neigh replace {address} lladdr {correct}"),
                "nud permanent",
            );
            let (summary, fix) = match owner {
                Some(_) => (format!("but its MAC{there} is {correct}"), vec![command]),
                None => (
                    format!("and for {correct}{there}"),
                    vec![advice(format!("if `ip link` on its node shows {correct}:")), command],
                ),
            };
            let summary = format!("{address} has a neighbour entry for {mac}{here}, {summary}");
            checker.add_finding(Rule::ForwardingEntries, summary, [at, source], MISROUTED_EFFECT, fix);
            misled.insert((at.listing, at.line));
        }
    }
    misled
}
