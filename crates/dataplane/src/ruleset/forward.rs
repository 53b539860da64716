//! The way of a first packet to its backend.

use selvedge_model::{AGENT_PORT, Family, Protocol, SERVER_PORT};
use selvedge_netlink::nftables::{
    Field::{self, Destination, OriginalSource, Source, TranslatedPort},
    Rule,
    Verdict::{Accept, Drop, Goto, Jump, Return},
};

use super::{Chain, Stack, chain, host, loopback, per_protocol};
use crate::{
    ladder::Tier,
    schema::{At, Set, View, tier_name},
};

/// What the hooks do.
impl Stack {
    pub(super) fn arriving(&self) -> Vec<Rule> {
        let mut rules = Vec::new();
        if self.capabilities.overlay_joins_nodes_only {
            rules.extend([
                // With or without a lease, only nodes have any business in the overlay.
                self.workload(Destination).not_arrived_on(self.tunnel.name()).then(Drop),
                // By this answer, another node knows that the overlay works.
                self.arrived_by_tunnel().protocol(Protocol::Tcp.number()).port(AGENT_PORT).reset(),
            ]);
        }
        // The answer to other nodes' probes, which no input filter keeps from them.
        let probed = self
            .subnet
            .filter(|_| !self.capabilities.overlay_joins_nodes_only)
            .map(|own| self.rule().within(Destination, own.gateway().into()));
        rules.extend(probed.map(|rule| rule.protocol(Protocol::Tcp.number()).port(AGENT_PORT).reset()));
        // Swarm's own balancer has an address on a bridge of the host, to which a neighbour could route.
        for net in self.attached.iter().filter(|_| self.capabilities.lease) {
            let routed = |set| self.having(At::Any, set).within(Destination, net.net()).not_to_this_host();
            rules.extend([Set::Restricted, Set::Closed].map(|set| routed(set).then(Drop)));
        }
        rules.push(self.workload(Source).then(Goto(self.name("inside"))));
        if self.capabilities.exclusive_ranges {
            // Another node has let this client in, and kept its address.
            rules.push(self.arrived_by_tunnel().then(Goto(self.name("outside"))));
            // A neighbour that routes the cluster's ranges to a node gets no further than what is published.
            rules.extend(self.to_services().chain([self.workload(Destination)]).map(|rule| rule.then(Drop)));
        }
        rules.push(self.rule().then(Goto(self.name("outside"))));
        rules
    }

    pub(super) fn sent_by_host(&self) -> Vec<Rule> {
        vec![self.rule().then(Goto(self.name("inside")))]
    }

    /// A rule for all packets, while the lease has run out. What another node sends on is served all the same: that
    /// has a lease of its own, and no other way.
    fn unleased(&self) -> Rule {
        let lacks = |rule: Rule, turn| rule.not_in_set(&[Field::Unspecified], &self.set(Set::Lease(turn)));
        [false, true].into_iter().fold(self.rule(), lacks).not_arrived_on(self.tunnel.name())
    }

    fn translate(&self, rule: Rule, key: &[Field], map: Set) -> Rule {
        let dnat =
            if self.capabilities.any_port_frontends { Rule::dnat_address_from } else { Rule::dnat_from };
        dnat(rule, key, &self.set(map))
    }

    /// A packet that conntrack finds invalid skips every NAT chain.
    pub(super) fn untranslated(&self) -> Vec<Rule> {
        // A service's address may be on a link of the host too, as for a node's own DNS cache.
        let is_ours = |rule: Rule| {
            rule.not_leaving_by("lo").not_in_set(&self.key(At::Exact, &[]), &self.set(Set::Left))
        };
        // Another system's workloads do not know the overlay's MTU, and a client may not hear of it by ICMP.
        let clamp = self
            .capabilities
            .clamps_mss
            .then(|| self.rule().leaving_by(self.tunnel.name()).clamp_segment_size());
        clamp.into_iter().chain(self.to_services().map(|rule| is_ours(rule).then(Drop))).collect()
    }

    fn to_services(&self) -> impl Iterator<Item = Rule> {
        self.services.iter().map(|range| self.rule().within(Destination, range.net()))
    }
}

/// Names.
impl Stack {
    fn step(&self, view: View, at: At, step: &str) -> String {
        let view = if view == View::Inside { "inside" } else { "outside" };
        self.name(&format!("{view}_{}{step}", at.word()))
    }

    fn rungs(&self, view: View, at: At, tier: Tier) -> String {
        self.step(view, at, &format!("_{}", tier_name(tier)))
    }
}

impl Stack {
    pub(super) fn forward_chains(&self) -> Vec<Chain> {
        let mut chains = vec![self.refuse(), self.remember()];
        chains.extend(At::BOTH.map(|at| self.check_source(at)));
        for view in View::BOTH {
            for at in At::BOTH {
                chains.extend(Tier::ALL.map(|tier| self.ladder(view, at, tier)));
                chains.extend([self.pick(view, at), self.elsewhere(view, at), self.admit(view, at)]);
            }
            chains.push(self.find(view));
        }
        chains
    }

    /// Finds the frontend. One at the exact address wins over one at any address.
    fn find(&self, view: View) -> Chain {
        let mut rules = vec![
            self.having(At::Exact, Set::Frontends).then(Jump(self.step(view, At::Exact, ""))),
            self.having(At::Exact, Set::Left).then(Return),
        ];
        // Refused here, a service that is gone cannot live on in the rules that another proxy left behind.
        rules.extend(self.to_services().map(|rule| rule.then(Goto(self.name("refuse")))));
        rules.extend([
            self.rule().not_in_set(&self.key(At::Any, &[]), &self.set(Set::Frontends)).then(Return),
            self.rule().not_to_this_host().then(Jump(self.step(view, At::Any, "_elsewhere"))),
        ]);
        if self.family == Family::V6 {
            // A packet from ::1 cannot leave the host. Refused at once, a client goes on to 127.0.0.1.
            rules.push(self.rule().within(Destination, loopback(Family::V6)).then(Goto(self.name("refuse"))));
        }
        rules.push(self.rule().then(Goto(self.step(view, At::Any, ""))));
        chain(self.name(if view == View::Inside { "inside" } else { "outside" }), rules)
    }

    /// For a published port at an address that is not this node's. What returns is served here all the same.
    ///
    /// A client whose packets this node forwards to another is masqueraded, and would pass that node's source ranges
    /// as this node. So they are checked here. A workload's call is also served here, or the other node would turn
    /// it away unless this node is in the ranges too.
    fn elsewhere(&self, view: View, at: At) -> Chain {
        let nodes = self.set(Set::Nodes);
        let mut rules = vec![
            self.rule().not_in_set(&self.key(at, &[]), &self.set(Set::Restricted)).then(Accept),
            self.rule().sent_by_this_host().then(Accept),
        ];
        if at == At::Any {
            rules.push(self.rule().not_in_set(&[Destination], &nodes).then(Accept));
        }
        if view == View::Inside {
            rules.push(self.rule().in_set(&[Destination], &nodes).then(Return));
        }
        rules.extend([Jump(self.sources_chain(at)), Accept].map(|verdict| Rule::default().then(verdict)));
        chain(self.step(view, at, "_elsewhere"), rules)
    }

    /// Restrictions come first, so that they hold without a lease, and so that affinity cannot keep a client in that
    /// is no longer allowed.
    fn admit(&self, view: View, at: At) -> Chain {
        let published = || if at == At::Exact { self.having(at, Set::Published) } else { Rule::default() };
        let mut rules = Vec::new();
        if at == At::Exact {
            rules.push(published().not_to_this_host().then(Jump(self.step(view, at, "_elsewhere"))));
        }
        if self.capabilities.obeys_input_firewall {
            rules.push(published().then(Jump(host::INPUT.into())));
        }
        rules.push(self.having(at, Set::Restricted).then(Jump(self.sources_chain(at))));
        if self.capabilities.lease {
            rules.extend([
                self.having(at, Set::Closed).then(Goto(self.name("refuse"))),
                self.having(at, Set::Delegated).then(Accept),
                self.unleased().then(Accept),
            ]);
        }
        rules.extend(self.hide_loopback_source().filter(|_| view == View::Inside));
        let tie = self.key(At::Exact, &[OriginalSource]);
        rules.push(self.translate(self.having(at, Set::Sticky), &tie, Set::Affinity));
        if view == View::Outside {
            rules.push(self.having(at, Set::Split).then(Goto(self.step(View::Outside, at, "_pick"))));
        }
        rules.push(Rule::default().then(Goto(self.step(View::Inside, at, "_pick"))));
        chain(self.step(view, at, ""), rules)
    }

    /// Enters the [`ladder`](crate::ladder) at the right height.
    fn pick(&self, view: View, at: At) -> Chain {
        let enter = |tier| {
            let rule = if tier == Tier::Few { Rule::default() } else { self.having(at, Set::Tier(tier)) };
            rule.then(Goto(self.rungs(view, at, tier)))
        };
        chain(self.step(view, at, "_pick"), Tier::ALL.into_iter().rev().map(enter))
    }

    fn ladder(&self, view: View, at: At, tier: Tier) -> Chain {
        let draw = |modulus| {
            let key = self.key(at, &[Field::Random { modulus }]);
            self.translate(self.rule(), &key, Set::Backends(view, at))
        };
        let next = tier.below().map_or_else(|| self.name("refuse"), |below| self.rungs(view, at, below));
        chain(
            self.rungs(view, at, tier),
            tier.rungs().into_iter().map(draw).chain([Rule::default().then(Goto(next))]),
        )
    }

    fn refuse(&self) -> Chain {
        // SCTP ignores "port unreachable". Sent to a closed port of this node, it gets an answer that it heeds.
        let closed = self.subnet.map(|subnet| (subnet.gateway(), SERVER_PORT).into());
        let rules = [
            self.restore_loopback_source(),
            Some(Rule::default().protocol(Protocol::Tcp.number()).reset()),
            closed.map(|closed| self.rule().protocol(Protocol::Sctp.number()).dnat_to(closed)),
            Some(Rule::default().reject()),
        ];
        chain(self.name("refuse"), rules.into_iter().flatten())
    }

    /// The backend is checked again here. Otherwise a busy client could write back, and so keep for ever,
    /// the entry of a backend that has just left.
    fn remember(&self) -> Chain {
        let rules = At::BOTH.into_iter().flat_map(|at| {
            per_protocol(self.family).map(move |rule| {
                rule.in_set(
                    &self.original_key(at, &[Destination, self.ports.field(TranslatedPort)]),
                    &self.set(Set::StickyBackends),
                )
                .verdict_from(&self.original_key(at, &[]), &self.set(Set::Timeouts))
            })
        });
        chain(self.name("remember"), rules)
    }
}
