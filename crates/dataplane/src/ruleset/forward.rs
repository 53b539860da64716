//! The rules that take a connection's first packet to its backend.

use selvedge_model::{AGENT_PORT, Family, Protocol, SERVER_PORT, Subnet};
use selvedge_netlink::nftables::{
    Field::{self, Destination, OriginalSource, Source, TranslatedPort},
    Rule,
    Verdict::{Accept, Drop, Goto, Jump, Return},
};

use super::{
    Chain, Stack, chain,
    flows::{self, Fate},
    host, loopback, per_protocol,
};
use crate::{
    ladder::Tier,
    schema::{At, Set, View, tier_name},
    tunnel::Lane,
};

/// The rules of the base chains.
impl Stack {
    pub(super) fn arriving(&self) -> Vec<Rule> {
        let mut rules = Vec::new();
        if self.capabilities.overlay_joins_nodes_only {
            rules.extend([
                // With or without a lease, only other nodes may reach the overlay's addresses.
                self.workload(Destination).not_arrived_on_any(self.tunnel.links()).then(Drop),
                // This reset tells another node that the overlay works.
                self.arrived_by_tunnel().protocol(Protocol::Tcp.number()).port(AGENT_PORT).reset(),
            ]);
        }
        // Answers other nodes' probes with a reset, before any input filter can drop them.
        let probed = self
            .subnet
            .filter(|_| !self.capabilities.overlay_joins_nodes_only)
            .map(|own| self.rule().within(Destination, own.gateway().into()));
        rules.extend(probed.map(|rule| rule.protocol(Protocol::Tcp.number()).port(AGENT_PORT).reset()));
        // Swarm's own load balancer has an address on a host bridge, and a neighbour could route to that to bypass
        // restrictions.
        for net in self.attached.iter().filter(|_| self.capabilities.lease) {
            let routed = |set| self.having(At::Any, set).within(Destination, net.net()).not_to_this_host();
            rules.extend([Set::Restricted, Set::Closed].map(|set| routed(set).then(Drop)));
        }
        rules.push(self.workload(Source).then(Goto(self.name("inside"))));
        if self.capabilities.exclusive_ranges {
            // Another node has already admitted this client, and preserved its address.
            rules.push(self.arrived_by_tunnel().then(Goto(self.name("outside"))));
            // A site behind a workload that is its gateway.
            rules.push(self.rule().arrived_on_any(self.workload_links).then(Goto(self.name("outside"))));
            // A neighbour that routes the cluster's ranges to this node may reach only the published ports.
            rules.extend(self.to_services().chain([self.workload(Destination)]).map(|rule| rule.then(Drop)));
        }
        rules.push(self.rule().then(Goto(self.name("outside"))));
        rules
    }

    pub(super) fn sent_by_host(&self) -> Vec<Rule> {
        vec![self.rule().then(Goto(self.name("inside")))]
    }

    /// Matches packets while the lease has expired. Packets relayed by another node are excluded and still served: that
    /// node has its own lease, and they have no fallback.
    fn lease_expired(&self) -> Rule {
        let lacks = |rule: Rule, turn| rule.not_in_set(&[Field::Unspecified], &self.set(Set::Lease(turn)));
        [false, true].into_iter().fold(self.rule(), lacks).not_arrived_on_any(self.tunnel.links())
    }

    fn translate(&self, rule: Rule, key: &[Field], map: Set) -> Rule {
        let dnat =
            if self.capabilities.any_port_frontends { Rule::dnat_address_from } else { Rule::dnat_from };
        dnat(rule, key, &self.set(map))
    }

    /// Rules for packets that leave untranslated. A packet that conntrack finds invalid skips every NAT chain, so those
    /// for a service range are dropped here.
    pub(super) fn untranslated(&self) -> Vec<Rule> {
        // A service's address may also be assigned to a host link, as for a node-local DNS cache.
        let is_ours = |rule: Rule| {
            rule.not_leaving_by("lo").not_in_set(&self.key(At::Exact, &[]), &self.set(Set::Left))
        };
        // The workloads do not know the overlay's MTU, and ICMP may not reach the client to tell it.
        let clamp = self
            .capabilities
            .clamps_mss
            .then(|| self.rule().leaving_by_any(self.tunnel.links()).clamp_segment_size(None));
        // A larger segment would be encrypted too, but then travel in fragments.
        let headers = if self.family == Family::V4 { 20 + 20 } else { 40 + 20 };
        let size = self.encrypted_mtu.and_then(|mtu| mtu.checked_sub(headers)?.try_into().ok());
        let encrypted =
            size.map(|size| self.rule().leaving_by(Lane::Encrypted.name()).clamp_segment_size(Some(size)));
        clamp
            .into_iter()
            .chain(encrypted)
            .chain(self.to_services().map(|rule| is_ours(rule).then(Drop)))
            .collect()
    }

    fn to_services(&self) -> impl Iterator<Item = Rule> {
        self.services.iter().map(|range| self.rule().within(Destination, range.net()))
    }
}

/// The names of chains.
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
    pub(super) fn forward_chains(&self, top_tier: Tier) -> Vec<Chain> {
        let mut chains = vec![self.refuse(), self.remember()];
        chains.extend(At::BOTH.map(|at| self.check_source(at)));
        for view in View::BOTH {
            for at in At::BOTH {
                chains.extend(top_tier.and_below().map(|tier| self.ladder(view, at, tier)));
                chains.push(self.pick(view, at, top_tier));
            }
        }
        for view in View::BOTH {
            chains
                .extend(At::BOTH.into_iter().flat_map(|at| [self.elsewhere(view, at), self.admit(view, at)]));
            chains.push(self.find(view));
        }
        chains
    }

    /// Looks up the frontend. One at the exact address wins over one at any address.
    fn find(&self, view: View) -> Chain {
        let mut rules = Vec::from_iter(self.divert_to_standby().filter(|_| view == View::Inside));
        rules.extend([
            self.having(At::Exact, Set::Frontends).then(Jump(self.step(view, At::Exact, ""))),
            self.having(At::Exact, Set::Left).then(Return),
        ]);
        // Refusing unused service addresses keeps a deleted service from being served by rules that another proxy left
        // behind.
        rules.extend(self.to_services().map(|rule| rule.then(Goto(self.name("refuse")))));
        rules.extend([
            self.rule().not_in_set(&self.key(At::Any, &[]), &self.set(Set::Frontends)).then(Return),
            self.rule().not_to_this_host().then(Jump(self.step(view, At::Any, "_elsewhere"))),
        ]);
        if self.family == Family::V6 {
            // A packet from ::1 cannot leave the host. A client that is refused at once falls back to 127.0.0.1.
            rules.push(self.rule().within(Destination, loopback(Family::V6)).then(Goto(self.name("refuse"))));
        }
        rules.push(self.rule().then(Goto(self.step(view, At::Any, ""))));
        chain(self.name(if view == View::Inside { "inside" } else { "outside" }), rules)
    }

    /// Handles a published port at an address that is not this node's. A packet that returns from this chain is served
    /// by this node.
    ///
    /// When this node forwards a client's packets to another node, it masquerades them, so they would pass the other
    /// node's source ranges as this node. The ranges are therefore checked here. A workload's connection is also served
    /// here, or the other node would drop it unless this node is in the ranges too, and network policy could
    /// judge neither its real source nor its real destination.
    fn elsewhere(&self, view: View, at: At) -> Chain {
        let nodes = self.set(Set::Nodes);
        let mut rules = Vec::from_iter(self.relays_to_local_ports(view, at).map(|subnet| {
            let from_workload = self.having(at, Set::Split).within(Source, subnet.net());
            from_workload
                .not_within(Source, subnet.gateway().into())
                .dnat_address_from(&[Destination], &self.set(Set::Gateways))
        }));
        rules.extend([
            self.rule().not_in_set(&self.key(at, &[]), &self.set(Set::ForPeers)).then(Accept),
            self.rule().sent_by_this_host().then(Accept),
        ]);
        if at == At::Any {
            rules.push(self.rule().not_in_set(&[Destination], &nodes).then(Accept));
        }
        if view == View::Inside {
            rules.push(self.rule().in_set(&[Destination], &nodes).then(Return));
        }
        rules.push(self.having(at, Set::Restricted).then(Jump(self.sources_chain(at))));
        rules.push(Rule::default().then(Accept));
        chain(self.step(view, at, "_elsewhere"), rules)
    }

    /// This node's subnet, if calls of this kind are [relayed](selvedge_model::Capabilities::relays_to_local_ports).
    fn relays_to_local_ports(&self, view: View, at: At) -> Option<Subnet> {
        self.subnet
            .filter(|_| self.capabilities.relays_to_local_ports && (view, at) == (View::Inside, At::Any))
    }

    /// Checks a frontend's restrictions, and then chooses a backend. Restrictions come first, so that they apply
    /// without a lease, and so that affinity cannot admit a client that is no longer allowed.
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
                self.lease_expired().then(Accept),
            ]);
        }
        if (self.family, view, at) == (Family::V6, View::Inside, At::Exact) {
            // A port at ::1 can be served only to a client that calls from another address of the node.
            rules.push(self.rule().within(Source, loopback(Family::V6)).then(Goto(self.name("refuse"))));
        }
        rules.extend(self.hide_loopback_source().filter(|_| view == View::Inside));
        let affinity_key = self.key(At::Exact, &[OriginalSource]);
        rules.push(self.translate(self.having(at, Set::Sticky), &affinity_key, Set::Affinity));
        let relayed = self.relays_to_local_ports(view, at).map(|subnet| {
            self.rule().within(Destination, subnet.gateway().into()).not_within(Source, subnet.net())
        });
        if let Some(outsiders) = relayed.or((view == View::Outside).then(|| self.rule())) {
            let split = outsiders.in_set(&self.key(at, &[]), &self.set(Set::Split));
            rules.push(split.then(Goto(self.step(View::Outside, at, "_pick"))));
        }
        rules.push(Rule::default().then(Goto(self.step(View::Inside, at, "_pick"))));
        chain(self.step(view, at, ""), rules)
    }

    /// Enters the [`ladder`](crate::ladder) at the frontend's tier.
    fn pick(&self, view: View, at: At, top_tier: Tier) -> Chain {
        let below = |tier: Tier| {
            let is_lower = self.rule().not_in_set(&self.key(at, &[]), &self.set(Set::Tier(tier)));
            Some(is_lower.then(Goto(self.rungs(view, at, tier.below()?))))
        };
        let top = Rule::default().then(Goto(self.rungs(view, at, top_tier)));
        chain(self.step(view, at, "_pick"), top_tier.and_below().filter_map(below).chain([top]))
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
        // SCTP ignores ICMP "port unreachable". Redirected to a closed port of this node, it gets a refusal that it
        // accepts.
        let closed = self.subnet.map(|subnet| (subnet.gateway(), SERVER_PORT).into());
        let rules = [
            Some(flows::record(Fate::Refused)),
            self.restore_loopback_source(),
            Some(Rule::default().protocol(Protocol::Tcp.number()).reset()),
            closed.map(|closed| self.rule().protocol(Protocol::Sctp.number()).dnat_to(closed)),
            Some(Rule::default().reject()),
        ];
        chain(self.name("refuse"), rules.into_iter().flatten())
    }

    /// Records session affinity, but only for a backend that is still in rotation. Otherwise a busy client could keep
    /// rewriting the entry of a backend that has just left, and stay with it for ever.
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
