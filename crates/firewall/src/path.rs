//! Follows one packet through a base chain, to find the rules that decide on it.

use std::{collections::HashMap, net::IpAddr};

use selvedge_model::{Family, Protocol};
use selvedge_netlink::nftables::Hook;

use crate::{
    Action, ChainRef, Connection, Field, Interval, Match, Rule, Ruleset, Values,
    evaluate::{Binding, Context, MAX_JUMPS},
    field::address_number,
    outcome::Outcome,
};

/// The priority at which Selvedge applies DNAT to published ports. Earlier chains see the packets untranslated.
const DNAT_PRIORITY: i32 = -110;

/// The first packet of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: Protocol,
    pub source_port: u16,
    pub port: u16,
    pub in_interface: String,
    /// Empty if the packet is for this host.
    pub out_interface: String,
}

impl Packet {
    /// A source port within the ephemeral range of every common system.
    pub const CLIENT_PORT: u16 = 50_000;

    fn value(&self, field: Field) -> u128 {
        match field {
            Field::Source => address_number(self.source),
            Field::Destination | Field::OriginalDestination => address_number(self.destination),
            Field::InInterface => Interval::interface(&self.in_interface).first,
            Field::OutInterface => Interval::interface(&self.out_interface).first,
            Field::Protocol => self.protocol.number().into(),
            Field::SourcePort => self.source_port.into(),
            Field::Port | Field::OriginalPort => self.port.into(),
            Field::Connection | Field::IsLocal | Field::Mark => 0,
        }
    }
}

/// What one base chain does with a packet.
#[derive(Debug)]
pub struct Path<'a> {
    pub base: ChainRef<'a>,
    pub(crate) ruleset: &'a Ruleset,
    pub(crate) outcome: Outcome,
    /// The rule of the base chain at which traversal certainly stops. None if the packet can reach the end of the
    /// chain.
    pub(crate) last_rule: Option<&'a Rule>,
    /// The rule that drops the packet. None if the chain's policy drops it, or if it is not dropped.
    pub dropped_by: Option<(ChainRef<'a>, &'a Rule)>,
    /// The first rule that affects the result but cannot be evaluated, with a description of its match or action.
    pub unknown: Option<(ChainRef<'a>, &'a str)>,
    /// The chains that the packet may enter, in order.
    pub(crate) visited: Vec<&'a str>,
}

impl Path<'_> {
    pub fn is_dropped(&self) -> bool {
        self.outcome == Outcome::DROP
    }

    pub fn is_uncertain(&self) -> bool {
        self.outcome.is_uncertain()
    }
}

impl Ruleset {
    /// The paths of a packet addressed to a local process, through each chain that a published port would bypass.
    pub fn input_paths(&self, packet: &Packet, connection: Connection) -> Vec<Path<'_>> {
        let chains = self.input_chains(Family::of(packet.source), connection);
        chains.into_iter().map(|(base, context)| self.path(base, context, packet)).collect()
    }

    pub(crate) fn input_chains(
        &self,
        family: Family,
        connection: Connection,
    ) -> Vec<(ChainRef<'_>, Context)> {
        let mut chains = Vec::new();
        for hook in [Hook::Prerouting, Hook::Input] {
            let context = Context::new(self, family, hook, connection, true);
            let is_bypassed = |base: &ChainRef<'_>| {
                hook == Hook::Input || base.chain.base.is_some_and(|base| base.priority >= DNAT_PRIORITY)
            };
            chains.extend(
                self.base_chains(family, hook).into_iter().filter(is_bypassed).map(|base| (base, context)),
            );
        }
        chains
    }

    pub(crate) fn path<'a>(&'a self, base: ChainRef<'a>, context: Context, packet: &Packet) -> Path<'a> {
        let mut walk = Walk { context, packet, cached: HashMap::new(), visited: Vec::new() };
        let Step { outcome, last_rule, dropped_by, unknown } = walk.chain(base, 0);
        let drops = base.chain.base.is_some_and(|base| base.drops_by_default);
        let dropped_by = dropped_by.filter(|_| !(drops && outcome.may(Outcome::NEXT | Outcome::RETURN)));
        let outcome = outcome.with_policy(drops);
        Path { base, ruleset: self, outcome, last_rule, dropped_by, unknown, visited: walk.visited }
    }
}

/// What a rule or a chain does with the packet. The fields are those of [`Path`].
#[derive(Clone, Copy)]
struct Step<'a> {
    outcome: Outcome,
    last_rule: Option<&'a Rule>,
    dropped_by: Option<(ChainRef<'a>, &'a Rule)>,
    unknown: Option<(ChainRef<'a>, &'a str)>,
}

impl Step<'_> {
    fn new(outcome: Outcome) -> Self {
        Self { outcome, last_rule: None, dropped_by: None, unknown: None }
    }
}

struct Walk<'a, 'p> {
    context: Context,
    packet: &'p Packet,
    cached: HashMap<&'a str, Step<'a>>,
    visited: Vec<&'a str>,
}

impl<'a> Walk<'a, '_> {
    fn chain(&mut self, chain: ChainRef<'a>, depth: usize) -> Step<'a> {
        if let Some(&cached) = self.cached.get(chain.name) {
            return cached;
        }
        if depth > MAX_JUMPS {
            return Step { unknown: Some((chain, "deeply nested chains")), ..Step::new(Outcome::UNKNOWN) };
        }
        self.visited.push(chain.name);
        let mut so_far = Step::new(Outcome::NEXT);
        for rule in &chain.chain.rules {
            let step = self.rule(chain, rule, depth);
            so_far.outcome = so_far.outcome.then(step.outcome);
            so_far.dropped_by = step.dropped_by.or(so_far.dropped_by);
            so_far.unknown = so_far.unknown.or(step.unknown.filter(|_| step.outcome.is_uncertain()));
            if !so_far.outcome.may(Outcome::NEXT) {
                so_far.last_rule = Some(rule);
                break;
            }
        }
        self.cached.insert(chain.name, so_far);
        so_far
    }

    fn rule(&mut self, chain: ChainRef<'a>, rule: &'a Rule, depth: usize) -> Step<'a> {
        let mut unknown = None;
        for found in &rule.matches {
            match found {
                Match::Unknown(what) => unknown = Some(what.as_str()),
                Match::In(values) if !self.context.can_evaluate(values) => unknown = Some("a mark"),
                Match::In(values) if self.is_in(values) => {}
                Match::In(_) | Match::Never => return Step::new(Outcome::NEXT),
            }
        }
        let mut enter = |name, after: fn(Outcome) -> Outcome| {
            let step =
                chain.table.chain(name).map_or(Step::new(Outcome::NEXT), |next| self.chain(next, depth + 1));
            Step { outcome: after(step.outcome), ..step }
        };
        let step = match &rule.action {
            Action::Continue => Step::new(Outcome::NEXT),
            Action::Accept => Step::new(Outcome::ACCEPT),
            Action::Drop => Step { dropped_by: Some((chain, rule)), ..Step::new(Outcome::DROP) },
            Action::Return => Step::new(Outcome::RETURN),
            Action::Unknown(what) => Step { unknown: Some((chain, what)), ..Step::new(Outcome::UNKNOWN) },
            Action::Jump(name) => enter(name, Outcome::after_jump),
            Action::Goto(name) => enter(name, Outcome::after_goto),
        };
        match unknown {
            Some(what) => {
                Step { outcome: step.outcome | Outcome::NEXT, unknown: Some((chain, what)), ..step }
            }
            None => step,
        }
    }

    fn is_in(&self, values: &Values) -> bool {
        let key = Vec::from_iter(values.fields.iter().map(|&field| match self.context.bind(field) {
            Binding::Variable(field) => self.packet.value(field),
            Binding::Fixed(value) => value,
            Binding::Unknown => 0,
        }));
        let has_key = |row: &[Interval]| row.iter().zip(&key).all(|(cell, &value)| cell.contains(value));
        values.rows().any(has_key) != values.is_negated
    }
}
