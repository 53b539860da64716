//! A decision diagram: a function from packets to [`Outcome`]s that tests one [`Field`] after the other.
//!
//! Its size depends on how many distinctions the rules make, and not on how many packets they apply to. Equal
//! functions have equal diagrams.

use std::{
    collections::HashMap,
    hash::{Hash, Hasher},
    sync::Arc,
};

use anyhow::{Result, ensure};

use crate::{Field, Interval, field::merged, outcome::Outcome};

#[derive(Clone, Debug, Eq)]
pub enum Diagram {
    Leaf(Outcome),
    Branch(Arc<Branch>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Branch {
    /// A hash of the other fields. It is declared first, so that the derived comparison of different branches returns
    /// immediately.
    hash: u64,
    field: Field,
    /// Each edge applies from its value up to the next edge's value. The first value is 0. Adjacent edges lead to
    /// different diagrams, which test only later fields.
    edges: Vec<(u128, Diagram)>,
}

/// Limits the work of building diagrams, which some rules would make exponential.
pub struct Budget(u64);

impl Default for Budget {
    fn default() -> Self {
        Self(30_000_000)
    }
}

type Operation<'a> = &'a dyn Fn(Outcome, Outcome) -> Outcome;

impl Diagram {
    /// [`Outcome::ANY`] within the intervals, and [`Outcome::NONE`] elsewhere. `max` is the field's greatest value.
    pub fn within(field: Field, intervals: impl IntoIterator<Item = Interval>, max: u128) -> Self {
        let mut edges = vec![(0, Self::Leaf(Outcome::NONE))];
        for Interval { first, last } in merged(intervals) {
            edges.pop_if(|(start, _)| *start == first);
            edges.push((first, Self::Leaf(Outcome::ANY)));
            edges.extend((last < max).then(|| (last + 1, Self::Leaf(Outcome::NONE))));
        }
        Self::branch(field, edges)
    }

    fn branch(field: Field, mut edges: Vec<(u128, Self)>) -> Self {
        edges.dedup_by(|next, kept| next.1 == kept.1);
        if edges.len() == 1 {
            return edges.remove(0).1;
        }
        let mix = |hash: u64, word: u64| (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = edges.iter().fold(field as u64, |hash, (start, next)| {
            mix(mix(mix(hash, *start as u64), (start >> 64) as u64), next.digest())
        });
        Self::Branch(Arc::new(Branch { hash, field, edges }))
    }

    fn digest(&self) -> u64 {
        match self {
            Self::Leaf(outcome) => outcome.bits().into(),
            Self::Branch(branch) => branch.hash,
        }
    }

    /// Applies `operation` to the outcomes of both diagrams, for each packet.
    pub fn combine(&self, other: &Self, budget: &mut Budget, operation: Operation<'_>) -> Result<Self> {
        Combination { operation, budget, cached: HashMap::new() }.of(self, other)
    }

    pub fn map(&self, budget: &mut Budget, change: impl Fn(Outcome) -> Outcome) -> Result<Self> {
        self.combine(&Self::Leaf(Outcome::NONE), budget, &|outcome, _| change(outcome))
    }

    /// Combines the diagrams of all items, in order, with an associative operation. The list is split in halves,
    /// because folding in one item at a time would take quadratic time.
    pub fn combine_all<T>(
        items: &[T],
        budget: &mut Budget,
        of_item: &mut dyn FnMut(&T, &mut Budget) -> Result<Self>,
        (of_none, operation): (Outcome, Operation<'_>),
    ) -> Result<Self> {
        match items {
            [] => Ok(Self::Leaf(of_none)),
            [item] => of_item(item, budget),
            _ => {
                let (first, second) = items.split_at(items.len() / 2);
                let first = Self::combine_all(first, budget, of_item, (of_none, operation))?;
                let second = Self::combine_all(second, budget, of_item, (of_none, operation))?;
                first.combine(&second, budget, operation)
            }
        }
    }

    /// The sub-diagram for one value of a field. `self` must not test an earlier field.
    pub fn at(&self, field: Field, value: u128) -> &Self {
        match self {
            Self::Branch(branch) if branch.field == field => {
                &branch.edges[branch.edges.partition_point(|(start, _)| *start <= value) - 1].1
            }
            _ => self,
        }
    }

    /// The sub-diagram for each interval of a field, in order. `self` must not test an earlier field.
    pub fn edges(&self, field: Field, max: u128) -> Vec<(Interval, &Self)> {
        match self {
            Self::Branch(branch) if branch.field == field => {
                let lasts = branch.edges[1..].iter().map(|(start, _)| start - 1).chain([max]);
                let edges = branch.edges.iter().zip(lasts);
                edges.map(|((first, next), last)| (Interval::new(*first, last), next)).collect()
            }
            _ => vec![(Interval::new(0_u8, max), self)],
        }
    }

    /// Like [`edges`](Self::edges), but groups the intervals that lead to the same sub-diagram.
    pub fn groups(&self, field: Field, max: u128) -> Vec<(Vec<Interval>, &Self)> {
        let mut groups = Vec::new();
        let mut indices = HashMap::new();
        for (interval, next) in self.edges(field, max) {
            let index = *indices.entry(next).or_insert(groups.len());
            if index == groups.len() {
                groups.push((Vec::new(), next));
            }
            groups[index].0.push(interval);
        }
        groups
    }

    /// Whether the diagram has this outcome for every packet.
    pub fn is(&self, outcome: Outcome) -> bool {
        *self == Self::Leaf(outcome)
    }
}

impl PartialEq for Diagram {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Leaf(one), Self::Leaf(other)) => one == other,
            (Self::Branch(one), Self::Branch(other)) => Arc::ptr_eq(one, other) || one == other,
            _ => false,
        }
    }
}

impl Hash for Diagram {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.digest());
    }
}

struct Combination<'a> {
    operation: Operation<'a>,
    budget: &'a mut Budget,
    cached: HashMap<(Diagram, Diagram), Diagram>,
}

impl Combination<'_> {
    fn of(&mut self, left: &Diagram, right: &Diagram) -> Result<Diagram> {
        let operation = self.operation;
        let field = match (left, right) {
            (Diagram::Leaf(left), Diagram::Leaf(right)) => {
                return Ok(Diagram::Leaf(operation(*left, *right)));
            }
            (Diagram::Branch(left), Diagram::Branch(right)) => left.field.min(right.field),
            (Diagram::Branch(only), _) | (_, Diagram::Branch(only)) => only.field,
        };
        let key = (left.clone(), right.clone());
        if let Some(cached) = self.cached.get(&key) {
            return Ok(cached.clone());
        }
        let short = match (left, right) {
            (Diagram::Leaf(left), _) => shortcut(right, |right| operation(*left, right)),
            (_, Diagram::Leaf(right)) => shortcut(left, |left| operation(left, *right)),
            _ => None,
        };
        let result = short.map_or_else(|| self.merge(field, left, right), Ok)?;
        self.cached.insert(key, result.clone());
        Ok(result)
    }

    fn merge(&mut self, field: Field, left: &Diagram, right: &Diagram) -> Result<Diagram> {
        let lefts = left.edges(field, u128::MAX);
        let rights = right.edges(field, u128::MAX);
        let steps = (lefts.len() + rights.len()) as u64;
        ensure!(steps <= self.budget.0, "its rules make too many distinctions between packets");
        self.budget.0 -= steps;
        let mut edges = Vec::new();
        let (mut l, mut r) = (0, 0);
        while let (Some((here, left)), Some((there, right))) = (lefts.get(l), rights.get(r)) {
            edges.push((here.first.max(there.first), self.of(left, right)?));
            l += usize::from(here.last <= there.last);
            r += usize::from(there.last <= here.last);
        }
        Ok(Diagram::branch(field, edges))
    }
}

/// Applies `change` to each outcome without traversing the diagram. None unless `change` is constant or the identity.
fn shortcut(diagram: &Diagram, change: impl Fn(Outcome) -> Outcome) -> Option<Diagram> {
    let constant = change(Outcome::NONE);
    if Outcome::all().all(|outcome| change(outcome) == constant) {
        return Some(Diagram::Leaf(constant));
    }
    Outcome::all().all(|outcome| change(outcome) == outcome).then(|| diagram.clone())
}
