//! Evaluates a base chain for all packets at once, following its jumps.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Result, ensure};
use selvedge_model::Family;
use selvedge_netlink::nftables::Hook;

use crate::{
    Action, ChainRef, Connection, Field, Interval, Match, Rule, Ruleset, Table, Values,
    diagram::{Budget, Diagram},
    outcome::Outcome,
};

/// The maximum depth of jumps. nftables allows 16. The limit also ends a loop in rules that changed while they were
/// being read.
pub const MAX_JUMPS: usize = 48;

/// What all the packets of one evaluation have in common.
#[derive(Clone, Copy, Debug)]
pub struct Context {
    pub family: Family,
    hook: Hook,
    connection: Connection,
    is_local: bool,
    may_be_marked: bool,
}

pub enum Binding {
    /// The value differs between packets, and always equals this field.
    Variable(Field),
    Fixed(u128),
    Unknown,
}

impl Context {
    /// `is_local` says whether the packets are addressed to this host.
    pub fn new(
        ruleset: &Ruleset,
        family: Family,
        hook: Hook,
        connection: Connection,
        is_local: bool,
    ) -> Self {
        Self { family, hook, connection, is_local, may_be_marked: ruleset.may_mark(family, hook) }
    }

    pub fn bind(&self, field: Field) -> Binding {
        let is_translated = self.connection.is_translated;
        match field {
            Field::OriginalDestination if !is_translated => Binding::Variable(Field::Destination),
            Field::OriginalPort if !is_translated => Binding::Variable(Field::Port),
            Field::OutInterface if matches!(self.hook, Hook::Prerouting | Hook::Input) => Binding::Fixed(0),
            Field::InInterface if self.hook == Hook::Output => Binding::Fixed(0),
            Field::Connection => Binding::Fixed(self.connection.number()),
            Field::IsLocal => Binding::Fixed(self.is_local.into()),
            Field::Mark if self.may_be_marked => Binding::Unknown,
            Field::Mark => Binding::Fixed(0),
            _ => Binding::Variable(field),
        }
    }

    pub fn can_evaluate(&self, values: &Values) -> bool {
        values.fields.iter().all(|&field| !matches!(self.bind(field), Binding::Unknown))
    }
}

/// The result has no outcomes but [`Outcome::ACCEPT`] and [`Outcome::DROP`].
pub fn base_chain(base: ChainRef<'_>, context: Context, budget: &mut Budget) -> Result<Diagram> {
    let drops = base.chain.base.is_some_and(|base| base.drops_by_default);
    rules(base, context, budget)?.map(budget, |outcome| outcome.with_policy(drops))
}

/// What a chain's rules do, before any policy applies.
pub fn rules(chain: ChainRef<'_>, context: Context, budget: &mut Budget) -> Result<Diagram> {
    Evaluation { table: chain.table, context, chains: HashMap::new(), sets: HashMap::new() }
        .chain(chain.name, 0, budget)
}

struct Evaluation<'a> {
    table: &'a Table,
    context: Context,
    chains: HashMap<String, Diagram>,
    /// Keyed by the address of the rows, which are shared by all rules that use the same set in the same way.
    sets: HashMap<*const Interval, Diagram>,
}

impl Evaluation<'_> {
    fn chain(&mut self, name: &str, depth: usize, budget: &mut Budget) -> Result<Diagram> {
        if let Some(cached) = self.chains.get(name) {
            return Ok(cached.clone());
        }
        ensure!(depth <= MAX_JUMPS, "its chains are nested more than {MAX_JUMPS} deep");
        let rules = self.table.rules(name);
        let of_rule = &mut |rule: &Rule, budget: &mut Budget| self.rule(rule, depth, budget);
        let diagram = Diagram::combine_all(rules, budget, of_rule, (Outcome::NEXT, &Outcome::then))?;
        self.chains.insert(name.into(), diagram.clone());
        Ok(diagram)
    }

    fn rule(&mut self, rule: &Rule, depth: usize, budget: &mut Budget) -> Result<Diagram> {
        if rule.action == Action::Continue {
            return Ok(Diagram::Leaf(Outcome::NEXT));
        }
        let mut matched = Diagram::Leaf(Outcome::ANY);
        let mut if_unknown = Outcome::NONE;
        for found in &rule.matches {
            match found {
                Match::Never => matched = Diagram::Leaf(Outcome::NONE),
                Match::In(values) if self.context.can_evaluate(values) => {
                    matched = matched.combine(&self.values(values, budget)?, budget, &|a, b| a & b)?;
                }
                Match::In(_) | Match::Unknown(_) => if_unknown = Outcome::NEXT,
            }
        }
        let action = match &rule.action {
            _ if matched.is(Outcome::NONE) => Diagram::Leaf(Outcome::NEXT),
            Action::Continue => Diagram::Leaf(Outcome::NEXT),
            Action::Accept => Diagram::Leaf(Outcome::ACCEPT),
            Action::Drop => Diagram::Leaf(Outcome::DROP),
            Action::Return => Diagram::Leaf(Outcome::RETURN),
            Action::Unknown(_) => Diagram::Leaf(Outcome::UNKNOWN),
            Action::Jump(chain) => self.chain(chain, depth + 1, budget)?.map(budget, Outcome::after_jump)?,
            Action::Goto(chain) => self.chain(chain, depth + 1, budget)?.map(budget, Outcome::after_goto)?,
        };
        matched.combine(&action, budget, &|matched, action| {
            if matched == Outcome::NONE { Outcome::NEXT } else { action | if_unknown }
        })
    }

    fn values(&mut self, values: &Values, budget: &mut Budget) -> Result<Diagram> {
        let context = self.context;
        let key = Arc::as_ptr(&values.rows).cast();
        let within = match self.sets.get(&key) {
            Some(cached) => cached.clone(),
            None if values.fields.len() == 1 => column(context, values.fields[0], &values.rows),
            None => {
                let of_row = &mut |row: &&[Interval], budget: &mut Budget| {
                    let mut cells = values.fields.iter().zip(*row);
                    cells.try_fold(Diagram::Leaf(Outcome::ANY), |so_far, (&field, &cell)| {
                        so_far.combine(&column(context, field, &[cell]), budget, &|a, b| a & b)
                    })
                };
                let rows = Vec::from_iter(values.rows());
                Diagram::combine_all(&rows, budget, of_row, (Outcome::NONE, &|a, b| a | b))?
            }
        };
        if values.set.is_some() {
            self.sets.insert(key, within.clone());
        }
        if values.is_negated {
            return within.map(budget, |matched| Outcome::of_match(matched == Outcome::NONE));
        }
        Ok(within)
    }
}

fn column(context: Context, field: Field, intervals: &[Interval]) -> Diagram {
    match context.bind(field) {
        Binding::Variable(field) => {
            Diagram::within(field, intervals.iter().copied(), field.max(context.family))
        }
        Binding::Fixed(value) => {
            Diagram::Leaf(Outcome::of_match(intervals.iter().any(|interval| interval.contains(value))))
        }
        Binding::Unknown => Diagram::Leaf(Outcome::ANY),
    }
}
