//! Turns the policies that select a workload into its [`Class`].

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use selvedge_model::{
    Networks, Subnet,
    policy::{Action, Direction, NamedPort, Namespaces, Peer, Policy, Ports, Rule, Selector, Tier},
};

use super::{
    Class, PortBlock, SetId, Stage, Who,
    sets::{Definition, NamedPortClause, has_name},
};

/// Up to this many sets are looked up one after another, so that each can be shared with other classes. More are merged,
/// so that the cost of a connection does not grow with the number of policies.
const MAX_LOOKUPS: usize = 8;
/// A set with more selectors or ranges than this is not copied into a union.
const MAX_MERGED_PARTS: usize = 64;

pub(super) struct Compiler<'a> {
    /// Receives the definition of every set that a class uses, and of some that none does.
    pub definitions: &'a mut HashMap<SetId, Definition>,
    pub direction: Direction,
    /// The subject's own named ports, which ingress rules refer to.
    pub ports: &'a [NamedPort],
}

impl Compiler<'_> {
    /// `policies` must be in the order of evaluation. Returns None if the class would allow everything.
    pub fn class(&mut self, policies: &[&Policy]) -> Option<Class> {
        let direction = self.direction;
        let of_tier = |tier| {
            policies
                .iter()
                .filter(move |policy| policy.tier == tier)
                .filter_map(move |policy| policy.rules(direction))
        };
        let is_isolated = of_tier(Tier::AllowList).next().is_some();
        let [admin, rest] = [Tier::Admin, if is_isolated { Tier::AllowList } else { Tier::Baseline }]
            .map(|tier| Vec::from_iter(of_tier(tier).flatten()));
        if !is_isolated && admin.is_empty() && rest.is_empty() {
            return None;
        }
        let requires_identity = admin.iter().chain(&rest).any(|rule| rule.requires_identity());
        let identified = requires_identity.then(|| self.define(Definition::Identified));
        let judges_clients =
            direction == Direction::Ingress && admin.iter().chain(&rest).any(|rule| rule.has_partial_block());
        Some(Class::new(
            direction,
            identified,
            self.stages(&admin),
            self.stages(&rest),
            !is_isolated,
            judges_clients,
        ))
    }

    /// The stages that keep a workload to its networks. `ranges` are those of the cluster's workloads.
    ///
    /// Each end of a connection is checked by its own node. A workload that is only on the default network therefore needs
    /// no stage: any connection that it must not have is denied at the other end.
    pub fn networks(&mut self, networks: &Networks, ranges: &[Subnet]) -> Vec<Stage> {
        let stage = |action, any_port| Stage { action, any_port, by_port: BTreeMap::new() };
        let mut set = |definition| Who::Set(self.define(definition));
        let mut allowed =
            Vec::from_iter(networks.names().iter().map(|name| set(Definition::Network(name.clone()))));
        if networks.is_internal() && self.direction == Direction::Egress {
            return vec![stage(Action::Pass, allowed), stage(Action::Deny, vec![Who::Everyone])];
        }
        let blocks = Vec::from_iter(ranges.iter().map(|&range| Peer::Block { range, except: Vec::new() }));
        // The nodes' gateways are in the workloads' ranges too.
        let [nodes, workloads] =
            [Definition::Endpoints(vec![Peer::Nodes(Selector::default())]), Definition::of_blocks(&blocks)]
                .map(|definition| Who::Set(self.define(definition)));
        allowed.extend([Who::Published, nodes]);
        vec![stage(Action::Pass, allowed), stage(Action::Deny, vec![workloads])]
    }

    fn stages(&mut self, rules: &[&Rule]) -> Vec<Stage> {
        rules.chunk_by(|one, other| one.action == other.action).map(|rules| self.stage(rules)).collect()
    }

    fn stage(&mut self, rules: &[&Rule]) -> Stage {
        let mut any_port = BTreeSet::new();
        let mut by_port = BTreeMap::<_, BTreeSet<_>>::new();
        for rule in rules {
            let Some(ports) = &rule.ports else {
                any_port.extend(self.peers(rule));
                continue;
            };
            let (blocks, names) = self.resolve(ports);
            if !blocks.is_empty() {
                let peers = self.peers(rule);
                for block in blocks {
                    by_port.entry(block).or_default().extend(&peers);
                }
            }
            if !names.is_empty() {
                let clause = NamedPortClause { peers: rule.peers.clone(), ports: names };
                any_port.insert(Who::Set(self.define(Definition::NamedPorts(vec![Arc::new(clause)]))));
            }
        }
        // Many ports usually have the same peers, whose union is then worked out once.
        let mut merged = HashMap::new();
        let by_port = by_port.into_iter().map(|(block, peers)| {
            (block, merged.entry(peers).or_insert_with_key(|peers| self.merge(peers)).clone())
        });
        let by_port = by_port.collect();
        Stage { action: rules[0].action, any_port: self.merge(&any_port), by_port }
    }

    /// Returns the ports that are the same for every peer, and the names that each peer resolves for itself.
    fn resolve(&self, ports: &[Ports]) -> (Vec<PortBlock>, Vec<Ports>) {
        let (mut blocks, mut names) = (Vec::new(), Vec::new());
        for wanted in ports {
            match wanted {
                Ports::Range(protocol, range) => blocks.extend(PortBlock::covering(*protocol, range)),
                Ports::Named(..) if self.direction == Direction::Egress => names.push(wanted.clone()),
                Ports::Named(..) => {
                    let own = self.ports.iter().filter(|port| has_name(port, wanted));
                    blocks.extend(own.map(|port| PortBlock {
                        mask: u16::MAX,
                        protocol: port.protocol,
                        first: port.number,
                    }));
                }
            }
        }
        (blocks, names)
    }

    fn peers(&mut self, rule: &Rule) -> Vec<Who> {
        let Some(peers) = &rule.peers else { return vec![Who::Everyone] };
        let selectors = peers.iter().filter(|peer| !matches!(peer, Peer::Block { .. }));
        let definitions = (selectors.map(|peer| Definition::Endpoints(vec![peer.clone()])))
            .chain(Some(Definition::of_blocks(peers)).filter(|ranges| ranges.parts() > 0));
        let sets = definitions.map(|definition| Who::Set(self.define(definition))).collect();
        self.merge(&sets)
    }

    fn merge(&mut self, peers: &BTreeSet<Who>) -> Vec<Who> {
        if peers.contains(&Who::Everyone) {
            return vec![Who::Everyone];
        }
        // A selector across namespaces may match the whole cluster. It is kept apart from those within one namespace,
        // so that it is not copied into a union for each of them.
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for who in peers {
            let Who::Set(id) = *who else { continue };
            let is_local = |peer: &Peer| matches!(peer, Peer::Workloads(selector) if matches!(selector.namespaces, Namespaces::Named(_)));
            let is_narrow =
                matches!(&self.definitions[&id], Definition::Endpoints(peers) if peers.iter().all(is_local));
            kinds.entry((id.kind, is_narrow)).or_default().push(id);
        }
        let mut merged = Vec::new();
        for mut sets in kinds.into_values() {
            if sets.len() > MAX_LOOKUPS {
                let small = Vec::from_iter(
                    sets.extract_if(.., |id| self.definitions[id].parts() <= MAX_MERGED_PARTS),
                );
                let union = (!small.is_empty())
                    .then(|| Definition::union(small.iter().map(|id| &self.definitions[id])));
                sets.extend(union.map(|union| self.define(union)));
            }
            merged.extend(sets.into_iter().map(Who::Set));
        }
        merged
    }

    fn define(&mut self, definition: Definition) -> SetId {
        let id = definition.id();
        self.definitions.entry(id).or_insert(definition);
        id
    }
}
