//! Checks that each address and MAC has one owner on a network that spans nodes.

use std::{collections::HashSet, fmt, net::IpAddr};

use selvedge_netlink::route::Mac;

use super::{Checker, grouped};
use crate::{
    Rule,
    facts::{Endpoint, EndpointKind},
    report::{advice, quoted},
};

/// What two endpoints must not share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Subject {
    Address(IpAddr),
    Mac(Mac),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Mac(mac) => write!(f, "MAC {mac}"),
        }
    }
}

pub fn check(checker: &mut Checker<'_, '_>) {
    let all = &checker.facts.endpoints;
    if all.iter().any(|endpoint| is_cluster_wide(endpoint).is_none()) {
        checker.report.note(
            "some endpoints were left out, because the input does not say whether their network spans nodes",
        );
    }
    let interfaces = all.iter().filter(|endpoint| endpoint.kind != EndpointKind::Docker);
    let nodes = HashSet::<_>::from_iter(interfaces.map(|endpoint| checker.scope(endpoint.at).node));
    let shared = || {
        let comparable =
            all.iter().filter(|endpoint| endpoint.kind == EndpointKind::Docker || nodes.len() > 1);
        comparable.filter(|endpoint| is_cluster_wide(endpoint) == Some(true))
    };
    let by_address =
        shared().filter_map(|endpoint| Some((Subject::Address(endpoint.address?.addr()), endpoint)));
    let by_mac = shared().filter_map(|endpoint| Some((Subject::Mac(endpoint.mac?), endpoint)));
    let by_subject = by_address.chain(by_mac).map(|(subject, endpoint)| (subject, (subject, endpoint)));
    let mut reported = HashSet::new();
    for same in grouped(by_subject) {
        checker.report.count(Rule::OneOwnerForAnAddress);
        // Every node also lists the endpoints of other nodes, so duplicates are removed.
        let distinct = grouped(same.iter().map(|(_, endpoint)| {
            (
                (
                    endpoint.id,
                    endpoint.name,
                    endpoint.host,
                    endpoint.is_local.then(|| checker.scope(endpoint.at).node),
                    endpoint.id.is_none().then_some(endpoint.at.line),
                ),
                *endpoint,
            )
        }));
        let distinct = Vec::from_iter(distinct.into_iter().map(|same| same[0]).take(64));
        let pairs = distinct
            .iter()
            .enumerate()
            .flat_map(|(index, one)| distinct[index + 1..].iter().map(move |other| (*one, *other)));
        let Some((one, other)) = pairs.into_iter().find(|&(one, other)| are_in_conflict(checker, one, other))
        else {
            continue;
        };
        // Docker derives the MAC from the address, so a duplicate of both is reported once.
        if reported.insert([one, other].map(|endpoint| (endpoint.at.listing, endpoint.at.line))) {
            report(checker, same[0].0, one, other);
        }
    }
}

/// Whether the endpoint's network spans nodes. None if the input does not say.
fn is_cluster_wide(endpoint: &Endpoint<'_>) -> Option<bool> {
    let name = endpoint.name.unwrap_or_default();
    let is_task = name.rsplit('.').next().is_some_and(|id| id.len() == 25);
    // Swarm's default pool. Docker takes the ranges of its bridges from 172.16.0.0/12 and 192.168.0.0/16.
    let is_from_pool = endpoint
        .address
        .is_some_and(|net| matches!(net.addr(), IpAddr::V4(address) if address.octets()[0] == 10));
    match (endpoint.network.is_cluster_wide, endpoint.network.name) {
        _ if name.starts_with("gateway_") => Some(false),
        _ if name == "ingress-endpoint" || !endpoint.is_local => Some(true),
        (Some(known), _) => Some(known),
        (None, Some("docker_gwbridge" | "bridge")) => Some(false),
        (None, Some("ingress")) => Some(true),
        _ if is_task || name.ends_with("-endpoint") || is_from_pool && endpoint.name.is_none() => Some(true),
        _ => None,
    }
}

fn are_in_conflict<'a>(checker: &Checker<'_, 'a>, one: &Endpoint<'a>, other: &Endpoint<'a>) -> bool {
    let differ = |one: Option<&str>, other: Option<&str>| one.zip(other).map(|(one, other)| one != other);
    let [here, there] = [one, other].map(|endpoint| checker.scope(endpoint.at).node);
    if [one, other].iter().any(|endpoint| endpoint.kind != EndpointKind::Docker) {
        return one.kind == other.kind && here != there;
    }
    let is_one_listing = one.at.listing == other.at.listing;
    let are_local = one.is_local && other.is_local;
    // Addresses are reused, so two listings of one node may show the same address on different endpoints.
    let are_from_different_times = !is_one_listing
        && here == there
        && [one, other].iter().all(|endpoint| checker.facts.listing(endpoint.at).names_node);
    // Each node has its own load balancer endpoint, and all of them have the same name.
    let exists_on_every_node = one.name.is_none_or(|name| name.ends_with("-endpoint"));
    let are_distinct = differ(one.id, other.id).unwrap_or_else(|| {
        differ(one.name, other.name) == Some(true)
            || one.host.zip(other.host).is_some_and(|(one, other)| one != other)
            || are_local && (here != there || is_one_listing && exists_on_every_node)
    });
    are_distinct && !are_from_different_times && differ(one.network.name, other.network.name) != Some(true)
}

fn report<'a>(checker: &mut Checker<'_, 'a>, subject: Subject, one: &Endpoint<'a>, other: &Endpoint<'a>) {
    let describe = |endpoint: &Endpoint<'a>| {
        let scope = endpoint.host.map_or_else(
            || if endpoint.is_local { checker.place(endpoint.at) } else { String::new() },
            |host| format!(" on {host}"),
        );
        format!("{}{scope}", endpoint.name.unwrap_or("an endpoint"))
    };
    let network =
        one.network.name.or(other.network.name).map_or(String::new(), |name| format!(" of network {name}"));
    let mac = one
        .mac
        .filter(|&mac| other.mac == Some(mac) && matches!(subject, Subject::Address(_)))
        .map_or(String::new(), |mac| format!(", both with MAC {mac}"));
    let summary =
        format!("{subject}{network} has two owners: {} and {}{mac}", describe(one), describe(other));
    let service =
        [one, other].iter().find_map(|endpoint| endpoint.name?.split_once('.')).map(|(service, _)| service);
    let (effect, fix) = match service {
        _ if one.kind != EndpointKind::Docker => (
            "other nodes send it to only one node, so the other is cut off",
            advice(match subject {
                Subject::Mac(_) => {
                    "cloned machines get the same MACs; give one a new /etc/machine-id, and reboot it"
                }
                Subject::Address(_) => "give one of the nodes another address or subnet",
            }),
        ),
        Some(service) => (
            "other nodes send it to only one node, so one of the two gets the packets of both",
            format!("docker service update --force {}", quoted(service)),
        ),
        None => (
            "other nodes send it to only one node, so their replies go to the wrong node, and requests through the other time out",
            advice(
                "the address is stored with the node, so a reboot does not help; demote one of the two, have it leave the Swarm, remove it with `docker node rm`, and have it join again",
            ),
        ),
    };
    checker.add_finding(Rule::OneOwnerForAnAddress, summary, [one.at, other.at], effect, vec![fix]);
}
