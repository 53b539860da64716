//! Source ranges: a verdict map leads from a frontend to one chain for each distinct list.
//!
//! A single set keyed by frontend and range would do without chains. But it has an element for each port times each
//! range, and the kernel takes quadratic time to load such a concatenated interval set.

use selvedge_netlink::nftables::{
    Field::Source,
    Rule,
    Verdict::{Drop, Goto, Return},
};
use selvedge_plan::SourceRanges;

use super::{Chain, Stack, chain, flows::DROP_CLIENT};
use crate::schema::{At, Set, ip};

/// A list of up to this many ranges is written as rules. The kernel finds a table's sets by a linear search, so
/// thousands of services with a few ranges each must not take a set each.
const MAX_INLINE_RANGES: usize = 16;

/// The set that holds the ranges, if there are enough to need one.
pub fn set_of(sources: &SourceRanges) -> Option<Set> {
    (sources.ranges().len() > MAX_INLINE_RANGES).then(|| Set::SourceRanges(sources.id()))
}

pub fn chain_name(sources: &SourceRanges) -> String {
    Set::SourceRanges(sources.id()).name(sources.family())
}

/// The chain that returns for a client in the ranges, and drops any other.
pub fn chain_of(sources: &SourceRanges) -> Chain {
    let rule = || Rule::on(ip(sources.family()));
    let allowed = match set_of(sources) {
        Some(set) => vec![rule().in_set(&[Source], &set.name(sources.family()))],
        None => sources.ranges().iter().map(|&range| rule().within(Source, range)).collect(),
    };
    let allow = allowed.into_iter().map(|rule| rule.then(Return));
    chain(chain_name(sources), allow.chain([Rule::default().then(Goto(DROP_CLIENT.into()))]))
}

impl Stack {
    pub(super) fn sources_chain(&self, at: At) -> String {
        self.name(&format!("sources_{}", at.word()))
    }

    /// Looks up a restricted frontend's source chain. A packet in flight can miss an element that is being replaced,
    /// and is then dropped.
    pub(super) fn check_source(&self, at: At) -> Chain {
        let look_up = self.rule().verdict_from(&self.key(at, &[]), &self.set(Set::SourceChains));
        chain(self.sources_chain(at), [look_up, Rule::default().then(Drop)])
    }
}
