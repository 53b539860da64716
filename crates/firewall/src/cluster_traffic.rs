//! Finds the chains that drop the cluster's own packets. An accept in Selvedge's table cannot undo a drop in another.
//!
//! A chain is a conflict only if it drops all of one kind of traffic. A chain that accepts part of that traffic is
//! assumed to be a deliberate policy.

use std::fmt;

use anyhow::Result;
use selvedge_model::{Family, Protocol, Subnet};
use selvedge_netlink::nftables::Hook;

use crate::{
    ChainRef, Connection, Field, Interval, OwnLinks, Packet, Path, Rule, Ruleset,
    diagram::{Budget, Diagram},
    evaluate::{self, Context},
    field::{address, interface_name, merged, without},
    outcome::Outcome,
};

/// The cluster's traffic of one family on this node.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub family: Family,
    /// The range of workload addresses. None if another network plugin connects the workloads and Selvedge only handles
    /// services.
    pub workloads: Option<Subnet>,
    /// Whether `workloads` covers only this node's workloads, and not those of other nodes.
    pub is_only_this_nodes: bool,
    pub links: OwnLinks,
}

/// A base chain that drops one kind of the cluster's traffic.
#[derive(Debug)]
pub struct Conflict<'a> {
    pub path: Path<'a>,
    traffic: Traffic,
}

/// A kind of traffic, by the interfaces and addresses at its two ends.
struct TrafficKind<'a> {
    hook: Hook,
    from: &'a Side,
    to: &'a Side,
    connection: Connection,
}

struct Side {
    interfaces: Vec<Interval>,
    addresses: Vec<Interval>,
}

/// Returns at most one conflict for each base chain.
pub fn conflicts(ruleset: &Ruleset, traffic: Traffic) -> Result<Vec<Conflict<'_>>> {
    let Traffic { family, links, .. } = traffic;
    let own_links =
        [Interval::interface(links.overlay), Interval::interfaces(links.workload_prefix.as_bytes())];
    let range = Vec::from_iter(traffic.workloads.map(|range| Interval::network(range.net())));
    let not_outside = merged(own_links.into_iter().chain([Interval::interface("lo")]));
    let outside = Side {
        interfaces: without(Interval::new(1_u8, u128::MAX), &not_outside),
        addresses: without(Interval::network(family.everything()), &range),
    };
    let inside = Side { interfaces: own_links.into(), addresses: range };
    let overlay = Side { interfaces: own_links[..1].into(), addresses: inside.addresses.clone() };

    let kind = |hook, from, to, connection| TrafficKind { hook, from, to, connection };
    let kinds = match traffic.workloads {
        None => vec![kind(Hook::Forward, &outside, &outside, Connection::TRANSLATED)],
        Some(_) => vec![
            kind(Hook::Forward, &inside, &overlay, Connection::NEW),
            kind(Hook::Forward, &overlay, &inside, Connection::NEW),
            kind(Hook::Forward, &inside, &outside, Connection::NEW),
            kind(Hook::Forward, &outside, &inside, Connection::TRANSLATED),
            kind(Hook::Prerouting, &overlay, &inside, Connection::NEW),
            kind(Hook::Postrouting, &inside, &overlay, Connection::NEW),
            kind(Hook::Input, &overlay, &inside, Connection::NEW),
            kind(Hook::Output, &inside, &overlay, Connection::NEW),
        ],
    };

    let mut conflicts = Vec::<Conflict<'_>>::new();
    let budget = &mut Budget::default();
    for kind in kinds {
        let context = Context::new(ruleset, family, kind.hook, kind.connection, kind.hook == Hook::Input);
        for base in ruleset.base_chains(family, kind.hook) {
            let conflict = Conflict { path: ruleset.path(base, context, &kind.sample(family)), traffic };
            let is_listed = conflicts.iter().any(|other| std::ptr::eq(other.path.base.chain, base.chain));
            // Most hosts drop input by default, and workloads rarely need to reach the node. So outside the forward
            // hook, only a rule that names addresses or interfaces is reported.
            let matters = kind.hook == Hook::Forward || conflict.specific_rule().is_some();
            if conflict.path.is_dropped()
                && !is_listed
                && matters
                && kind.is_dropped(base, context, budget)?
            {
                conflicts.push(conflict);
            }
        }
    }
    Ok(conflicts)
}

impl TrafficKind<'_> {
    fn sample(&self, family: Family) -> Packet {
        let interface =
            |end: &Side| end.interfaces.first().map(|first| interface_name(first.first)).unwrap_or_default();
        let host = |end: &Side| address(end.addresses.last().map_or(0, |last| last.middle()), family);
        Packet {
            source: host(self.from),
            destination: host(self.to),
            protocol: Protocol::Tcp,
            source_port: Packet::CLIENT_PORT,
            port: 80,
            in_interface: interface(self.from),
            out_interface: interface(self.to),
        }
    }

    /// Whether the chain drops all traffic of this kind.
    fn is_dropped(&self, base: ChainRef<'_>, context: Context, budget: &mut Budget) -> Result<bool> {
        let protocols = Protocol::ALL.map(|protocol| Interval::point(protocol.number()));
        let limits = [
            (Field::InInterface, &self.from.interfaces[..]),
            (Field::Source, &self.from.addresses),
            (Field::OutInterface, &self.to.interfaces),
            (Field::Destination, &self.to.addresses),
            (Field::Protocol, &protocols),
        ];
        let mut passing =
            evaluate::base_chain(base, context, budget)?.map(budget, |outcome| outcome & Outcome::ACCEPT)?;
        for (field, intervals) in limits {
            let within = Diagram::within(field, intervals.iter().copied(), field.max(context.family));
            passing = passing.combine(&within, budget, &|a, b| a & b)?;
        }
        Ok(passing.is(Outcome::NONE))
    }
}

impl Conflict<'_> {
    /// The rule that drops the packets, if it names addresses or interfaces. None if they are dropped by default.
    pub fn specific_rule(&self) -> Option<(ChainRef<'_>, &Rule)> {
        let fields = [Field::Source, Field::Destination, Field::InInterface, Field::OutInterface];
        let is_specific = |rule: &Rule| {
            fields.iter().flat_map(|&field| rule.values_of(field)).any(|values| !values.is_negated)
        };
        self.path.dropped_by.filter(|(_, rule)| is_specific(rule))
    }

    /// Whether it is certain to break something. Without workloads of its own, a node may have no need to forward.
    pub fn is_fault(&self) -> bool {
        self.traffic.workloads.is_some() || self.specific_rule().is_some()
    }

    /// The shell commands that let the packets through.
    pub fn commands(&self) -> Vec<String> {
        match self.specific_rule() {
            Some((chain, rule)) => self.path.commands_to_undo(chain, rule, self.traffic),
            None => self.path.commands_to_forward(self.traffic),
        }
    }
}

impl fmt::Display for Conflict<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.specific_rule() {
            Some((chain, _)) => write!(f, "{chain} drops packets of the cluster"),
            None => write!(f, "{} drops forwarded packets by default", self.path.base),
        }
    }
}
