//! Source NAT: the rules that decide which client address a backend sees.
//!
//! The source address is changed where the reply would otherwise not pass this node, and where a frontend asks for
//! masquerading. The source port is kept where possible, because a random one can collide with another connection's
//! TIME_WAIT at the backend, and cost a second SYN.

use selvedge_model::{Masquerade, Subnet};
use selvedge_netlink::nftables::{
    Field::{Destination, Source},
    Rule,
    Verdict::{Accept, Drop, Goto, Jump, Return},
};

use super::{Chain, Stack, chain, host, loopback, per_protocol, policy::published};
use crate::schema::{At, Set};

pub(super) const REPLACE_SOURCE: &str = "replace_source";

fn masquerade(rule: Rule) -> Rule {
    rule.then(Goto(host::MASQUERADE.into()))
}

impl Stack {
    pub(super) fn return_path(&self) -> Vec<Rule> {
        let replace = || Goto(self.name(REPLACE_SOURCE));
        let mut rules = vec![
            // Hairpin: a backend that receives its own request would reply to itself directly.
            self.rule().in_set(&[Source, Destination], &self.set(Set::Hairpin)).then(replace()),
        ];
        if let Some(subnet) = self.subnet.filter(|_| self.has_policy) {
            rules.push(self.rule().in_set(&[Source, Destination], &self.set(Set::Siblings)).then(replace()));
            let crossing = published(self.rule().within(Source, subnet.net()), self.family, &self.services);
            rules.push(crossing.verdict_from(&[Destination], &self.set(Set::BehindNetworks)));
            // A workload is judged by its address. Its replies pass through its own node anyway.
            let from_here =
                self.rule().within(Source, subnet.net()).in_set(&[Destination], &self.set(Set::Workloads));
            rules.push(from_here.then(Accept));
        }
        rules.extend(self.keeping_source(self.rule().in_set(&[Destination], &self.set(Set::JudgingClients))));
        rules.push(self.rule().translated(true).then(Jump(self.name("masquerade"))));
        // Without an overlay, the remaining cases are left to the network that carries the workloads.
        rules.extend(self.subnet.into_iter().flat_map(|subnet| self.source_nat(subnet)));
        rules
    }

    fn source_nat(&self, subnet: Subnet) -> Vec<Rule> {
        let here = subnet.net();
        let gateway = subnet.gateway();
        let to_workload = |rule: Rule| rule.in_set(&[Destination], &self.set(Set::Workloads));
        let mut rules = vec![
            to_workload(self.rule().within(Source, loopback(self.family))).snat_to(gateway),
            // A local workload's replies always pass through this node.
            self.rule().within(Destination, here).then(Accept),
            // It keeps its address within the cluster, and the rest is left to `egress`.
            self.rule().within(Source, here).then(Accept),
        ];
        // An outside client that routes the workloads' range to this node.
        rules.extend(self.keeping_source(self.rule().translated(false)));
        rules.extend([
            // A workload on another node would send its reply to an outside client from that node, not through this
            // one.
            self.workload(Destination).snat_to(gateway),
            self.rule().translated(false).then(Return),
        ]);
        // The remaining packets go to a backend outside the cluster. They are masqueraded if we translated them.
        rules.extend(At::BOTH.into_iter().flat_map(|at| self.was_for(at, Set::Frontends)).map(masquerade));
        rules
    }

    /// Masquerades what leaves the cluster, where nobody has a route to a workload. These rules run after the host's own, so
    /// that an operator can choose another address.
    pub(super) fn egress(&self) -> Vec<Rule> {
        let Some(subnet) = self.subnet else { return Vec::new() };
        vec![
            self.workload(Destination).then(Accept),
            self.rule().within(Source, subnet.net()).then(Goto(host::EGRESS.into())),
            // Another node's workload sends its replies through this one, which may have forgotten their connection.
            self.workload(Source).translated(false).then(Goto(host::EGRESS.into())),
        ]
    }

    /// An invalid packet skips NAT, so it would leave with a workload's address. A FIN or a reset that comes after its
    /// conntrack entry has expired is one.
    pub(super) fn drop_invalid_egress(&self) -> Option<Rule> {
        let workloads = self.set(Set::Workloads);
        let invalid = self.subnet.map(|_| self.rule().invalid().not_leaving_by("lo"))?;
        Some(invalid.in_set(&[Source], &workloads).not_in_set(&[Destination], &workloads).then(Drop))
    }

    pub(super) fn return_chains(&self) -> Vec<Chain> {
        let to_gateway = self.subnet.map(|subnet| self.workload(Destination).snat_to(subnet.gateway()));
        let mut chains =
            vec![chain(self.name(REPLACE_SOURCE), to_gateway.into_iter().chain([masquerade(self.rule())]))];

        chains.extend(self.subnet.filter(|_| self.has_policy).map(|subnet| self.keep_source(subnet)));

        let name = |at: At| self.name(&format!("masquerade_{}", at.word()));
        chains.extend(At::BOTH.map(|at| chain(name(at), self.masquerade_rules(at))));
        let find = |at| self.was_for(at, Set::Frontends).map(move |rule| rule.then(Goto(name(at))));
        chains.push(chain(self.name("masquerade"), At::BOTH.into_iter().flat_map(find)));
        chains
    }

    /// None unless the cluster has a network policy.
    fn keeping_source(&self, rule: Rule) -> Option<Rule> {
        (self.has_policy && self.subnet.is_some()).then(|| rule.then(Jump(self.name("keep_source"))))
    }

    /// A workload's node judges a client by the address that it sees. So this chain accepts a packet for a workload as it
    /// is, wherever the reply can be brought back through this node.
    fn keep_source(&self, subnet: Subnet) -> Chain {
        let mut rules = vec![
            self.rule().not_in_set(&[Destination], &self.set(Set::Workloads)).then(Return),
            self.rule().sent_by_this_host().then(Return),
            self.rule().within(Destination, subnet.net()).then(Accept),
        ];
        if self.gets_replies {
            rules.extend([
                self.workload(Source).then(Return),
                self.rule().in_set(&[Source], &self.set(Set::Nodes)).then(Return),
                self.rule()
                    .leaving_by_any(self.tunnel.links())
                    .in_set(&[Destination], &self.set(Set::RoutingReplies))
                    .then(Accept),
            ]);
        }
        chain(self.name("keep_source"), rules)
    }

    fn masquerade_rules(&self, at: At) -> Vec<Rule> {
        let masquerading = |clients| self.was_for(at, Set::Masquerading(clients));
        let replace = |rule: Rule| rule.then(Goto(self.name(REPLACE_SOURCE)));
        (masquerading(Masquerade::Everybody).map(replace))
            .chain([self.workload(Source).then(Return)])
            .chain(masquerading(Masquerade::NonWorkloads).filter_map(|rule| self.keeping_source(rule)))
            .chain(masquerading(Masquerade::NonWorkloads).map(replace))
            .chain(masquerading(Masquerade::Host).map(Rule::sent_by_this_host).map(replace))
            .chain(self.preserve(at))
            .collect()
    }

    fn preserve(&self, at: At) -> Vec<Rule> {
        if self.subnet.is_none() {
            return Vec::new();
        }
        let mut rules = vec![self.rule().sent_by_this_host().then(Return)];
        for net in self.attached.iter().map(|attached| attached.net()) {
            // Two containers on one bridge would reply to each other directly.
            rules.push(self.rule().within(Source, net).then(Return));
            rules.push(self.rule().within(Destination, net).then(Accept));
        }
        if self.gets_replies {
            // The client may be the backend's own node, which would drop a packet from its own address, and deliver the
            // reply locally.
            rules.push(self.rule().in_set(&[Source], &self.set(Set::Nodes)).then(Return));
            rules.extend(
                self.was_for(at, Set::Preserving)
                    .map(|rule| rule.leaving_by_any(self.tunnel.links()).then(Accept)),
            );
        }
        rules
    }

    /// Rules for the translated packets whose frontend is in `set`.
    fn was_for(&self, at: At, set: Set) -> impl Iterator<Item = Rule> {
        per_protocol(self.family).map(move |rule| rule.in_set(&self.original_key(at, &[]), &self.set(set)))
    }
}
