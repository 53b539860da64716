//! Finds the rules that were written for the containers of a bridge, and that miss a container which moves to Selvedge.
//!
//! The chain is evaluated twice: with one end of the connection on the bridge, and with that end on Selvedge. A rule is
//! reported only if the verdicts differ for packets that it matches. So any way of covering both counts, in any chain.

use std::{
    collections::{BTreeSet, HashMap},
    ptr,
};

use anyhow::Result;
use ipnet::IpNet;
use selvedge_model::Subnet;
use selvedge_netlink::nftables::Hook;

use crate::{
    Action, Chain, ChainRef, Connection, Field, Interval, Match, OwnLinks, Rule, Ruleset, State, Table,
    Values,
    diagram::{Budget, Diagram},
    evaluate::{self, Context},
    outcome::Outcome,
};

/// The link and the address of a connection's source, and those of its destination.
const ENDS: [[Field; 2]; 2] =
    [[Field::InInterface, Field::Source], [Field::OutInterface, Field::Destination]];

pub struct Bridge {
    pub name: String,
    pub subnet: Option<IpNet>,
}

/// Where containers move to.
#[derive(Clone, Copy)]
pub struct Workloads {
    pub links: OwnLinks,
    /// The addresses of the whole cluster.
    pub range: Subnet,
    /// The addresses of this node.
    pub subnet: Subnet,
}

pub struct Missed<'a> {
    pub chain: ChainRef<'a>,
    /// The rule's position in its chain, counted from 1.
    pub number: usize,
    pub rule: &'a Rule,
    pub scope: Scope,
}

pub enum Scope {
    /// The rule is for a whole bridge.
    Bridge {
        /// The same rule for Selvedge's workloads.
        copy: Rule,
        /// Whether the copy could also drop traffic between workloads, which the original did not.
        affects_cluster: bool,
    },
    /// The rule is for everything but a bridge.
    AllButBridge,
    /// The rule is for some addresses of a bridge.
    Addresses(Interval),
}

/// Fixed values for some of a packet's fields.
type Place = Vec<(Field, u128)>;

/// The same end, or both ends, of a connection before and after its container has moved.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Move {
    before: Place,
    after: Place,
}

/// A rule that tells a bridge's containers from Selvedge's.
struct Suspect<'a> {
    missed: Missed<'a>,
    moved: Move,
}

/// Searches `start` and the chains that it leads to. Jumps to a chain that `is_foreign` are ignored.
pub fn find<'a>(
    ruleset: &Ruleset,
    start: ChainRef<'a>,
    is_foreign: impl Fn(&str) -> bool,
    bridges: &[Bridge],
    workloads: Workloads,
) -> Result<Vec<Missed<'a>>> {
    let chains = reachable(start, is_foreign);
    let mut suspects = Vec::new();
    for &chain in &chains {
        for (index, rule) in chain.chain.rules.iter().enumerate() {
            let found = bridges.iter().find_map(|bridge| suspect(rule, bridge, workloads));
            if let Some((moved, scope)) = found.filter(|_| rule.action != Action::Continue) {
                suspects.push(Suspect { missed: Missed { chain, number: index + 1, rule, scope }, moved });
            }
        }
    }
    // An exception to a DROP makes a difference only once the DROP has been copied, so this is repeated.
    let (mut missed, mut budget) = (Vec::new(), Budget::default());
    loop {
        let mut comparison =
            Comparison { ruleset, chains: &chains, copied: &missed, workloads, verdicts: HashMap::new() };
        let mut differing = Vec::new();
        for suspect in std::mem::take(&mut suspects) {
            if comparison.differs(&suspect, &mut budget)? {
                differing.push(suspect.missed);
            } else {
                suspects.push(suspect);
            }
        }
        if differing.is_empty() {
            missed.sort_by_key(|missed| (missed.chain.name != start.name, missed.chain.name, missed.number));
            return Ok(missed);
        }
        missed.extend(differing);
    }
}

/// Begins with `start`.
pub fn reachable<'a>(start: ChainRef<'a>, is_foreign: impl Fn(&str) -> bool) -> Vec<ChainRef<'a>> {
    let (mut chains, mut seen) = (vec![start], BTreeSet::from([start.name]));
    let mut done = 0;
    while let Some(&ChainRef { table, chain, .. }) = chains.get(done) {
        let targets = chain.rules.iter().filter_map(|rule| rule.action.chain());
        let new = targets.filter(|&name| !is_foreign(name) && seen.insert(name));
        chains.extend(new.filter_map(|name| table.chain(name)));
        done += 1;
    }
    chains
}

fn suspect(rule: &Rule, bridge: &Bridge, workloads: Workloads) -> Option<(Move, Scope)> {
    let own_address = Interval::network(workloads.subnet.net()).middle();
    let own_link = Interval::interface(&format!("{}0", workloads.links.workload_prefix)).first;
    let subnet = bridge.subnet.map(Interval::network);
    let (mut named, mut exempted, mut addresses) = (Move::default(), Move::default(), None);
    for [link, address] in ENDS {
        let mut listed = rule
            .values_of(address)
            .filter(|values| !values.is_negated)
            .flat_map(|values| values.column(address));
        let part = match subnet {
            Some(subnet) => listed.find(|&row| row != subnet && subnet.intersection(row) == Some(row)),
            // Only the rule itself can say what the subnet of a removed bridge was.
            None => listed.next().filter(|_| rule.values_of(link).any(|values| !values.is_negated)),
        };
        let before = [
            (link, Interval::interface(&bridge.name).first),
            (address, part.or(subnet).map_or(own_address, Interval::middle)),
        ];
        let after = [(link, own_link), (address, own_address)];
        let selects = |matched: &[_], unmatched: &[_], is_negated| {
            let mut matches = rule.matches.iter();
            matches.clone().all(|found| holds(found, matched) != Some(false))
                && matches.any(|found| {
                    matches!(found, Match::In(values) if values.is_negated == is_negated)
                        && holds(found, unmatched) == Some(false)
                })
        };
        let moved = if selects(&before, &after, false) {
            addresses = addresses.or(part.filter(|_| subnet.is_some()));
            &mut named
        } else if selects(&after, &before, true) {
            &mut exempted
        } else {
            continue;
        };
        moved.before.extend(before);
        moved.after.extend(after);
    }
    if named.before.is_empty() {
        return (!exempted.before.is_empty()).then_some((exempted, Scope::AllButBridge));
    }
    let scope = addresses.map_or_else(|| copy(rule, &named, workloads), Scope::Addresses);
    Some((named, scope))
}

fn copy(rule: &Rule, moved: &Move, workloads: Workloads) -> Scope {
    let mut copy = Rule { comment: None, ..rule.clone() };
    for found in copy.matches.iter_mut().filter(|found| holds(found, &moved.after) == Some(false)) {
        let Match::In(Values { fields, .. }) = found else { continue };
        let field = fields[0];
        let own = if field.is_interface() {
            Interval::interfaces(workloads.links.workload_prefix.as_bytes())
        } else {
            Interval::network(workloads.range.net())
        };
        *found = Match::within(field, [own], false);
    }
    let address = Interval::network(workloads.range.net()).middle();
    let overlay = Interval::interface(workloads.links.overlay).first;
    let remote = unmoved_ends(moved).flat_map(|[link, field]| [(link, overlay), (field, address)]);
    let remote = Vec::from_iter(remote);
    let affects_cluster = !remote.is_empty()
        && !matches!(rule.action, Action::Accept | Action::Return)
        && copy.matches.iter().all(|found| holds(found, &remote) != Some(false));
    Scope::Bridge { copy, affects_cluster }
}

fn unmoved_ends(moved: &Move) -> impl Iterator<Item = [Field; 2]> {
    ENDS.into_iter().filter(|[link, _]| moved.before.iter().all(|(field, _)| field != link))
}

/// None if the match is about a field that `place` leaves open.
fn holds(found: &Match, place: &[(Field, u128)]) -> Option<bool> {
    let Match::In(values) = found else { return None };
    let &(_, value) = place.iter().find(|&&(field, _)| values.fields == [field])?;
    Some(values.rows.iter().any(|row| row.contains(value)) != values.is_negated)
}

/// The rule as it applies to the packets of `place`.
fn resolve(rule: &Rule, place: &[(Field, u128)]) -> Rule {
    let matches = rule.matches.iter().filter_map(|found| match holds(found, place) {
        None => Some(found.clone()),
        Some(true) => None,
        Some(false) => Some(Match::Never),
    });
    Rule { matches: matches.collect(), action: rule.action.clone(), ..Rule::default() }
}

struct Comparison<'a> {
    ruleset: &'a Ruleset,
    /// Begins with the chain that is evaluated.
    chains: &'a [ChainRef<'a>],
    /// The rules that are assumed to cover Selvedge already.
    copied: &'a [Missed<'a>],
    workloads: Workloads,
    /// The verdicts before and after a move, for each [`Connection::number`].
    verdicts: HashMap<(Move, u128), [Diagram; 2]>,
}

impl Comparison<'_> {
    fn differs(&mut self, Suspect { missed, moved }: &Suspect<'_>, budget: &mut Budget) -> Result<bool> {
        let is_exemption = matches!(missed.scope, Scope::AllButBridge);
        let mut matched = resolve(missed.rule, if is_exemption { &moved.after } else { &moved.before });
        matched.action = Action::Drop;
        // Traffic within the cluster has no counterpart on a bridge.
        let Workloads { links, range, .. } = self.workloads;
        for [link, address] in unmoved_ends(moved) {
            let own_links =
                [Interval::interface(links.overlay), Interval::interfaces(links.workload_prefix.as_bytes())];
            matched.matches.push(Match::within(link, own_links, true));
            matched.matches.push(Match::within(address, [Interval::network(range.net())], true));
        }
        let matched = [(self.chains[0].name.to_owned(), Chain { base: None, rules: vec![matched] })];

        // From outside, a container can be reached only through a published port.
        let is_translated = unmoved_ends(moved).eq([ENDS[0]]);
        for state in [State::New, State::Established] {
            let connection = Connection { state, is_translated };
            let key = (moved.clone(), connection.number());
            if !self.verdicts.contains_key(&key) {
                let before = self.verdicts_after(moved, |_| true, connection, budget)?;
                let after = self.verdicts_after(moved, |_| false, connection, budget)?;
                self.verdicts.insert(key.clone(), [before, after]);
            }
            let [before, after] = &self.verdicts[&key];
            let matched = self.evaluate(matched.to_vec(), connection, budget)?;
            let differing = before.combine(after, budget, &differ)?.combine(&matched, budget, &intersect)?;
            let differing = differing.map(budget, |outcome| outcome & Outcome::DROP)?;
            if differing.is(Outcome::NONE) {
                continue;
            }
            // Another rule may be the cause. This one is if a copy of it, and of the chains that it leads to, would help.
            let target = missed.rule.action.chain().and_then(|name| missed.chain.table.chain(name));
            let beyond = target.map(|target| reachable(target, |_| false)).unwrap_or_default();
            let is_copied = |rule: &Rule| {
                ptr::eq(rule, missed.rule)
                    || beyond
                        .iter()
                        .any(|chain| chain.chain.rules.as_ptr_range().contains(&ptr::from_ref(rule)))
            };
            let changed =
                self.verdicts_after(moved, is_copied, connection, budget)?.combine(after, budget, &differ)?;
            if !changed.combine(&differing, budget, &intersect)?.is(Outcome::NONE) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The verdicts for the moved container. A rule that `is_copied` sees it as if it were still on the bridge.
    fn verdicts_after(
        &self,
        moved: &Move,
        is_copied: impl Fn(&Rule) -> bool,
        connection: Connection,
        budget: &mut Budget,
    ) -> Result<Diagram> {
        let place = |rule| {
            let is_copied = is_copied(rule) || self.copied.iter().any(|copied| ptr::eq(copied.rule, rule));
            if is_copied { &moved.before } else { &moved.after }
        };
        let chains = self.chains.iter().map(|ChainRef { name, chain, .. }| {
            let rules = chain.rules.iter().map(|rule| resolve(rule, place(rule))).collect();
            (name.to_string(), Chain { base: chain.base, rules })
        });
        self.evaluate(chains.collect(), connection, budget)
    }

    fn evaluate(
        &self,
        chains: Vec<(String, Chain)>,
        connection: Connection,
        budget: &mut Budget,
    ) -> Result<Diagram> {
        let ChainRef { table: &Table { backend, family, .. }, name, .. } = self.chains[0];
        let table = Table { backend, family, name: String::new(), chains: chains.into_iter().collect() };
        let start = ChainRef { table: &table, name, chain: &table.chains[name] };
        evaluate::base_chain(
            start,
            Context::new(self.ruleset, family, Hook::Forward, connection, false),
            budget,
        )
    }
}

fn differ(one: Outcome, other: Outcome) -> Outcome {
    Outcome::of_match(one != other)
}

fn intersect(one: Outcome, other: Outcome) -> Outcome {
    one & other
}
