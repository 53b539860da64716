//! The rules that depend on the host and not on the cluster: what its input firewall blocks, what it would not forward
//! without Selvedge, what it exempts from masquerading, and which source address it prefers.
//!
//! These rules change while the table is in use. Each version therefore has its own chains and sets, and each of the
//! [`ENTRIES`] jumps to the current version's chain.

use std::{collections::HashMap, ops::RangeInclusive};

use selvedge_model::{Family, FlowMatch, HostPolicy, InterfaceName};
use selvedge_netlink::nftables::{
    self, Data, Element,
    Field::{self, Destination},
    Rule, SetKind, Type,
    Verdict::{Accept, Drop, Goto, Return},
};

use super::{Chain, chain, flows::DROP_CLIENT};
use crate::{
    Options,
    forwarding::{ForwardingGuard, GuardedFamily},
    preferred_sources::{PreferredSource, PreferredSources},
    schema::{Set, ip},
    tunnel::Tunnel,
};

/// The chain for new connections to published ports, before they are translated.
pub(super) const INPUT: &str = "host_input";
/// The chain for the forwarded packets that belong to no established connection.
pub(super) const FORWARD: &str = "host_forward";
/// The chain for a workload's new connections that leave the cluster.
pub(super) const EGRESS: &str = "host_egress";
/// The chain that gives a connection the source address that the host itself would use.
pub(super) const MASQUERADE: &str = "host_masquerade";
pub const ENTRIES: [&str; 4] = [INPUT, FORWARD, EGRESS, MASQUERADE];

/// The name prefixes of Docker's bridges.
const DOCKER_BRIDGES: [&str; 2] = ["docker", "br-"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostRules {
    pub policy: HostPolicy,
    pub forwarding: ForwardingGuard,
    pub sources: PreferredSources,
}

/// One version of the rules.
pub struct Version {
    pub sets: Vec<(nftables::Set, Vec<Element>)>,
    /// In the order of the [`ENTRIES`].
    pub chains: [Chain; ENTRIES.len()],
}

impl HostRules {
    pub fn version(&self, number: u64, options: &Options, tunnel: Tunnel) -> Version {
        let mut sets =
            IntervalSets { prefix: format!("{INPUT}_{number}"), numbers: HashMap::new(), sets: Vec::new() };
        let blocked = self.policy.input.blocked.iter();
        let mut input = Vec::from_iter(
            blocked.map(|flows| matching(flows, arriving(flows), &mut sets).then(Goto(DROP_CLIENT.into()))),
        );
        if !input.is_empty() {
            // The host's own connections do not arrive from the network, so they are exempt.
            input.insert(0, Rule::default().sent_by_this_host().then(Return));
        }
        let forward = forward(&self.forwarding, options, tunnel);
        let unmasqueraded = options.no_masquerade.iter();
        let mut egress = Vec::from_iter(
            unmasqueraded
                .map(|range| Rule::on(ip(range.family())).within(Destination, range.net()).then(Accept)),
        );
        let exempt = self.policy.nat_exemptions.iter();
        egress.extend(exempt.map(|flows| matching(flows, leaving(flows), &mut sets).then(Accept)));
        egress.push(Rule::default().then(Goto(MASQUERADE.into())));
        let masquerade = self.sources.0.iter().map(translate_source).chain([Rule::default().masquerade()]);

        let name = |entry| format!("{entry}_{number}");
        Version {
            chains: [
                chain(name(INPUT), input),
                chain(name(FORWARD), forward),
                chain(name(EGRESS), egress),
                chain(name(MASQUERADE), masquerade),
            ],
            sets: sets.sets,
        }
    }
}

fn translate_source(PreferredSource { link, destination, source }: &PreferredSource) -> Rule {
    let rule =
        Rule::on(ip(Family::of(destination.addr()))).leaving_by(link).within(Destination, *destination);
    match source {
        Some(source) => rule.snat_to(*source),
        None => rule.masquerade(),
    }
}

fn arriving(flows: &FlowMatch) -> Rule {
    on_interfaces(
        flows,
        [Rule::arrived_on, Rule::arrived_on_any],
        [Rule::not_arrived_on, Rule::not_arrived_on_any],
    )
}

fn leaving(flows: &FlowMatch) -> Rule {
    on_interfaces(
        flows,
        [Rule::leaving_by, Rule::leaving_by_any],
        [Rule::not_leaving_by, Rule::not_leaving_by_any],
    )
}

/// The conditions for an exact name and for a prefix.
type NameTests = [fn(Rule, &str) -> Rule; 2];

fn on_interfaces(flows: &FlowMatch, is: NameTests, is_not: NameTests) -> Rule {
    let tests = flows.interface.iter().map(|name| (name, is));
    let tests = tests.chain(flows.except_interfaces.iter().map(|name| (name, is_not)));
    tests.fold(Rule::on(ip(flows.family)), |rule, (name, [exact, prefix])| match name {
        InterfaceName::Exact(name) => exact(rule, name),
        InterfaceName::Prefix(name) => prefix(rule, name),
    })
}

/// Adds every condition but those on interfaces.
fn matching(flows: &FlowMatch, mut rule: Rule, sets: &mut IntervalSets) -> Rule {
    if let Some(protocol) = flows.protocol {
        rule = rule.protocol(protocol.number());
        for (field, ports) in [(Field::Port, &flows.ports), (Field::SourcePort, &flows.source_ports)] {
            rule = sets.require(rule, field, Type::Port, ends(ports, Data::only_port));
        }
    }
    for (field, addresses) in [(Field::Source, &flows.sources), (Destination, &flows.destinations)] {
        let ranges = ends(addresses, |address| Data::default().address(address));
        rule = sets.require(rule, field, Type::Address(ip(flows.family)), ranges);
    }
    rule
}

fn ends<T: Copy>(ranges: &[RangeInclusive<T>], encode: impl Fn(T) -> Data) -> Vec<(Data, Data)> {
    ranges.iter().map(|range| (encode(*range.start()), encode(*range.end()))).collect()
}

/// Rules with the same ranges, such as a ban list for each protocol, share one set.
struct IntervalSets {
    prefix: String,
    numbers: HashMap<Vec<(Data, Data)>, usize>,
    sets: Vec<(nftables::Set, Vec<Element>)>,
}

impl IntervalSets {
    /// Adds the condition that `field` is in one of the ranges.
    fn require(&mut self, rule: Rule, field: Field, kind: Type, ranges: Vec<(Data, Data)>) -> Rule {
        if let [(first, last)] = ranges[..] {
            return rule.between(field, first, last);
        }
        let number = *self.numbers.entry(ranges).or_insert_with_key(|ranges| {
            let name = format!("{}_{}", self.prefix, self.sets.len());
            let elements = ranges.iter().map(|&(first, last)| Element::between(first, last)).collect();
            self.sets.push((
                nftables::Set { name, key: vec![kind], kind: SetKind::Intervals, size: None },
                elements,
            ));
            self.sets.len() - 1
        });
        rule.in_set(&[field], &self.sets[number].0.name)
    }
}

/// The forwarding guard. A packet that returns from this chain is forwarded.
fn forward(guard: &ForwardingGuard, options: &Options, tunnel: Tunnel) -> Vec<Rule> {
    if guard.families.is_empty() {
        return Vec::new();
    }
    let uplinks = || guard.uplink_bridges.iter().map(String::as_str);
    // A bridge that is not an uplink serves containers or virtual machines, and its owner would have turned forwarding
    // on.
    let from_bridge = |rule: Rule| uplinks().fold(rule.arrived_on_bridge(), Rule::not_arrived_on);
    let to_bridge = |rule: Rule| uplinks().fold(rule.leaving_by_bridge(), Rule::not_leaving_by);

    let mut rules = vec![Rule::default().translated(true).then(Return)];
    // With br_netfilter, frames that only cross a bridge pass this hook too.
    rules.extend(uplinks().map(|bridge| Rule::default().arrived_on(bridge).leaving_by(bridge).then(Return)));
    rules.push(from_bridge(Rule::default()).then(Return));
    for GuardedFamily { family, forwarding_links, has_workloads } in &guard.families {
        let rule = || Rule::on(ip(*family));
        rules.extend(forwarding_links.iter().map(|link| rule().arrived_on(link).then(Return)));
        // Docker protects its bridges with the FORWARD policy, but sets that only when Docker itself turns forwarding
        // on.
        rules.extend(DOCKER_BRIDGES.map(|prefix| to_bridge(rule()).leaving_by_any(prefix).then(Drop)));
        let to_workload = has_workloads.then(|| rule().in_set(&[Destination], &Set::Workloads.name(*family)));
        let allowed = [
            rule().arrived_on_any(options.workload_links),
            rule().arrived_on_any(tunnel.links()),
            to_bridge(rule()),
        ];
        rules.extend(allowed.into_iter().chain(to_workload).map(|rule| rule.then(Return)));
        rules.push(rule().then(Drop));
    }
    rules
}
