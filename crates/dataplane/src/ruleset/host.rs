//! The rules that depend on the host and not on the cluster: what its input firewall blocks, and what it would not
//! forward without Selvedge.
//!
//! These rules change while the table is in use. Each version therefore has its own chains and sets, and each of the
//! [`ENTRIES`] jumps to the current version's chain.

use std::{collections::HashMap, ops::RangeInclusive};

use selvedge_model::{FlowMatch, InputFilter, InterfaceName};
use selvedge_netlink::nftables::{
    self, Data, Element,
    Field::{self, Destination},
    Rule, SetKind, Type,
    Verdict::{Drop, Return},
};

use super::{Chain, chain};
use crate::{
    Options,
    forwarding::{ForwardingGuard, GuardedFamily},
    schema::{Set, ip},
    tunnel::Tunnel,
};

/// The chain for new connections to published ports, before they are translated.
pub(super) const INPUT: &str = "host_input";
/// The chain for the forwarded packets that belong to no established connection.
pub(super) const FORWARD: &str = "host_forward";
pub const ENTRIES: [&str; 2] = [INPUT, FORWARD];

/// The name prefixes of Docker's bridges.
const DOCKER_BRIDGES: [&str; 2] = ["docker", "br-"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostRules {
    pub input: InputFilter,
    pub forwarding: ForwardingGuard,
}

/// One version of the rules.
pub struct Version {
    pub sets: Vec<(nftables::Set, Vec<Element>)>,
    /// In the order of the [`ENTRIES`].
    pub chains: [Chain; 2],
}

impl HostRules {
    pub fn version(&self, number: u64, options: &Options, tunnel: Tunnel) -> Version {
        let mut sets =
            IntervalSets { prefix: format!("{INPUT}_{number}"), numbers: HashMap::new(), sets: Vec::new() };
        let mut input = Vec::from_iter(self.input.blocked.iter().map(|flows| block(flows, &mut sets)));
        if !input.is_empty() {
            // The host's own connections do not arrive from the network, so they are exempt.
            input.insert(0, Rule::default().sent_by_this_host().then(Return));
        }
        let forward = forward(&self.forwarding, options, tunnel);
        Version {
            chains: [chain(sets.prefix, input), chain(format!("{FORWARD}_{number}"), forward)],
            sets: sets.sets,
        }
    }
}

fn block(flows: &FlowMatch, sets: &mut IntervalSets) -> Rule {
    let mut rule = Rule::on(ip(flows.family)).protocol(flows.protocol.number());
    rule = match &flows.interface {
        Some(InterfaceName::Exact(name)) => rule.arrived_on(name),
        Some(InterfaceName::Prefix(prefix)) => rule.arrived_on_any(prefix),
        None => rule,
    };
    for interface in &flows.except_interfaces {
        rule = match interface {
            InterfaceName::Exact(name) => rule.not_arrived_on(name),
            InterfaceName::Prefix(prefix) => rule.not_arrived_on_any(prefix),
        };
    }
    for (field, ports) in [(Field::Port, &flows.ports), (Field::SourcePort, &flows.source_ports)] {
        rule = sets.require(rule, field, Type::Port, ends(ports, Data::only_port));
    }
    for (field, addresses) in [(Field::Source, &flows.sources), (Destination, &flows.destinations)] {
        let ranges = ends(addresses, |address| Data::default().address(address));
        rule = sets.require(rule, field, Type::Address(ip(flows.family)), ranges);
    }
    rule.then(Drop)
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
            rule().arrived_on(tunnel.name()),
            to_bridge(rule()),
        ];
        rules.extend(allowed.into_iter().chain(to_workload).map(|rule| rule.then(Return)));
        rules.push(rule().then(Drop));
    }
    rules
}
