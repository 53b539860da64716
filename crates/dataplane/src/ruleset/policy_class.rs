//! The chains and sets of one policy [`Class`], for one address family. They never change: a subject whose rules change
//! is given another class.

use std::collections::{BTreeMap, HashMap};

use selvedge_model::{
    Family, Subnet,
    policy::{Action, Direction},
};
use selvedge_netlink::nftables::{
    self, Data, Element,
    Field::{self, Destination},
    Rule, SetKind, Type, Value,
    Verdict::{self, Accept, Goto, Jump, Return},
};
use selvedge_plan::policy::{self, AddressSet, Class, Member, PortBlock, SetId, Stage, Who};

use super::{
    Chain, chain,
    policy::{denied_chain, published, subject_and_peer},
    return_path::REPLACE_SOURCE,
};
use crate::schema::{Set, in_family, ip};

/// Up to this many port blocks are compared one by one. More are looked up in verdict maps.
const MAX_INLINE_BLOCKS: usize = 8;

pub fn class_chain(class: &Class, family: Family) -> String {
    in_family(&format!("{}_{:016x}_", class.direction, class.id()), family)
}

/// The chain that decides on the source address of a workload that calls a published port of the class's subject.
pub fn crossing_chain(class: &Class, family: Family) -> String {
    format!("{}_crossing", class_chain(class, family))
}

pub fn set_name(id: SetId, family: Family) -> String {
    in_family(&format!("peers_{:016x}_", id.number), family)
}

pub fn declare_set(id: SetId, family: Family) -> nftables::Set {
    let address = Type::Address(ip(family));
    let (key, kind) = match id.kind {
        policy::SetKind::Addresses => (vec![address], SetKind::Plain),
        policy::SetKind::NamedPorts => (vec![address, Type::Protocol, Type::Port], SetKind::Plain),
        policy::SetKind::Ranges => (vec![address], SetKind::Intervals),
    };
    nftables::Set { name: set_name(id, family), key, kind, size: None }
}

pub fn set_elements(set: &AddressSet, family: Family) -> impl Iterator<Item = Element> {
    let members = set.members().filter(move |member| Family::of(member.address) == family).map(element);
    let ranges = set.ranges().iter().filter(move |range| Family::of(*range.start()) == family);
    let key = |address: &_| Data::default().address(*address);
    members.chain(ranges.map(move |range| Element::between(key(range.start()), key(range.end()))))
}

pub fn element(Member { address, port }: Member) -> Element {
    let key = Data::default().address(address);
    Element::new(port.map_or(key, |(protocol, port)| key.protocol(protocol.number()).port(port)), Value::None)
}

pub struct ClassRules<'a> {
    class: &'a Class,
    family: Family,
    services: &'a [Subnet],
    /// The verdict maps from a protocol and port to one of `by_port`.
    pub maps: Vec<(nftables::Set, Vec<Element>)>,
    /// The chains that those maps lead to.
    pub by_port: Vec<Chain>,
    /// The chains that use the maps. Each comes after those that it jumps to.
    pub chains: Vec<Chain>,
}

impl<'a> ClassRules<'a> {
    /// `services` are the ranges of virtual addresses.
    pub fn new(class: &'a Class, family: Family, services: &'a [Subnet]) -> Self {
        let mut this =
            Self { class, family, services, maps: Vec::new(), by_port: Vec::new(), chains: Vec::new() };
        let name = class_chain(class, family);
        let mut rules = Vec::new();
        if let Some(identified) = class.identified {
            let (_, peer) = subject_and_peer(class.direction);
            let workload = this.rule().not_in_set(&[peer], &set_name(identified, family));
            rules.push(workload.in_set(&[peer], &Set::Workloads.name(family)).then(this.deny()));
        }
        for (tier, stages) in [("networks", &class.networks), ("admin", &class.admin)] {
            if !stages.is_empty() {
                let tier = chain(format!("{name}_{tier}"), this.stages(stages, &Return));
                rules.push(Rule::default().then(Jump(tier.name.clone())));
                this.chains.push(tier);
            }
        }
        rules.extend(this.stages(&class.rest, &Accept));
        rules.push(Rule::default().then(if class.allows_by_default { Accept } else { this.deny() }));
        this.chains.push(chain(name, rules));
        if class.direction == Direction::Ingress && !class.networks.is_empty() {
            let keep = class.network_peers().map(|id| this.with_peer(this.rule(), Who::Set(id)).then(Accept));
            let replace = Rule::default().then(Goto(in_family(REPLACE_SOURCE, family)));
            this.chains.push(chain(crossing_chain(class, family), keep.chain([replace])));
        }
        this
    }

    fn stages(&mut self, stages: &[Stage], pass: &Verdict) -> Vec<Rule> {
        let mut rules = Vec::new();
        for stage in stages {
            let verdict = match stage.action {
                Action::Accept => Accept,
                Action::Deny => self.deny(),
                Action::Pass => pass.clone(),
            };
            // A chain that a map leads to could return only from itself, not from the tier.
            if stage.by_port.len() <= MAX_INLINE_BLOCKS || verdict == Return {
                for (&block, peers) in &stage.by_port {
                    rules.extend(
                        peers
                            .iter()
                            .map(|&who| self.with_peer(self.in_block(block), who).then(verdict.clone())),
                    );
                }
            } else {
                rules.extend(self.look_up_ports(stage, &verdict));
            }
            rules.extend(
                stage.any_port.iter().map(|&who| self.with_peer(self.rule(), who).then(verdict.clone())),
            );
        }
        rules
    }

    /// Returns one rule for each size of block.
    fn look_up_ports(&mut self, stage: &Stage, verdict: &Verdict) -> Vec<Rule> {
        let name = class_chain(self.class, self.family);
        let mut targets = HashMap::new();
        let mut by_mask = BTreeMap::<_, Vec<_>>::new();
        for (block, peers) in &stage.by_port {
            let target = targets.entry(peers).or_insert_with(|| {
                if peers[..] == [Who::Everyone] {
                    return verdict.clone();
                }
                let rules = Vec::from_iter(
                    peers.iter().map(|&who| self.with_peer(self.rule(), who).then(verdict.clone())),
                );
                let target = format!("{name}_peers{}", self.by_port.len());
                self.by_port.push(chain(&target, rules));
                Jump(target)
            });
            let key = Data::default().protocol(block.protocol.number()).port(block.first);
            by_mask.entry(block.mask).or_default().push(Element::new(key, Value::Verdict(target.clone())));
        }
        let mut rules = Vec::new();
        for (mask, elements) in by_mask.into_iter().rev() {
            let name = format!("{name}_ports{}", self.maps.len());
            let port = if mask == u16::MAX { Field::Port } else { Field::MaskedPort(mask) };
            rules.push(Rule::default().verdict_from(&[Field::Protocol, port], &name));
            let map = nftables::Set {
                name,
                key: vec![Type::Protocol, Type::Port],
                kind: SetKind::VerdictMap,
                size: None,
            };
            self.maps.push((map, elements));
        }
        rules
    }

    fn in_block(&self, block: PortBlock) -> Rule {
        let rule = self.rule().protocol(block.protocol.number());
        match block.mask {
            0 => rule,
            u16::MAX => rule.port(block.first),
            _ => rule.between(Field::Port, Data::only_port(block.first), Data::only_port(block.last())),
        }
    }

    fn with_peer(&self, rule: Rule, who: Who) -> Rule {
        let id = match who {
            Who::Everyone => return rule,
            Who::Published => return published(rule, self.family, self.services),
            Who::Set(id) => id,
        };
        let (_, peer) = subject_and_peer(self.class.direction);
        let key: &[_] = if id.kind == policy::SetKind::NamedPorts {
            &[Destination, Field::Protocol, Field::Port]
        } else {
            &[peer]
        };
        rule.in_set(key, &set_name(id, self.family))
    }

    fn rule(&self) -> Rule {
        Rule::on(ip(self.family))
    }

    fn deny(&self) -> Verdict {
        Goto(denied_chain(self.class.direction))
    }
}
