//! The rules of all policies that select a workload in one direction, arranged so that few lookups decide a connection.

use std::{collections::BTreeMap, ops::RangeInclusive};

use selvedge_model::{
    Protocol,
    policy::{Action, Direction},
};

use super::SetId;
use crate::content_id;

/// The stages of `networks` are tried in order, then those of `admin`, and then those of `rest`. The first that matches decides, except that
/// [`Action::Pass`] skips the remaining stages of its list.
#[derive(Debug)]
pub struct Class {
    id: u64,
    pub direction: Direction,
    /// If this is set, a peer that has a workload's address and is not in this set is denied before any stage. It might
    /// be a new workload that a rule denies.
    pub identified: Option<SetId>,
    /// These keep the subject to its networks, and never accept. Empty for the default network alone.
    pub networks: Vec<Stage>,
    pub admin: Vec<Stage>,
    pub rest: Vec<Stage>,
    /// Whether a connection is allowed if no stage decides.
    pub allows_by_default: bool,
    /// Whether an outside client and the node that masquerades it can get different verdicts.
    pub judges_clients: bool,
}

/// Consecutive rules with the same action, whose order therefore does not matter.
#[derive(Debug, Hash)]
pub struct Stage {
    pub action: Action,
    /// The peers that match whatever the protocol and port.
    pub any_port: Vec<Who>,
    pub by_port: BTreeMap<PortBlock, Vec<Who>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Who {
    Everyone,
    /// Anyone, if this node has translated the connection from a published port.
    Published,
    Set(SetId),
}

/// The ports that share their leading bits, as the addresses of a subnet do. However many ranges overlap, a port is in at
/// most 17 blocks, and each can be found by an exact lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortBlock {
    pub mask: u16,
    pub protocol: Protocol,
    pub first: u16,
}

impl PortBlock {
    /// The fewest blocks that make up a range.
    pub(super) fn covering(protocol: Protocol, ports: &RangeInclusive<u16>) -> impl Iterator<Item = Self> {
        let (mut first, end) = (u32::from(*ports.start()), u32::from(*ports.end()) + 1);
        std::iter::from_fn(move || {
            let bits = end.checked_sub(first)?.checked_ilog2()?.min(first.trailing_zeros());
            let block = Self { mask: u16::MAX.unbounded_shl(bits), protocol, first: first as u16 };
            first += 1 << bits;
            Some(block)
        })
    }

    pub fn last(self) -> u16 {
        self.first | !self.mask
    }
}

impl Class {
    /// The sets of the peers that the subject's networks let through.
    pub fn network_peers(&self) -> impl Iterator<Item = SetId> {
        let passed = self.networks.iter().filter(|stage| stage.action == Action::Pass);
        passed
            .flat_map(|stage| &stage.any_port)
            .filter_map(|who| if let Who::Set(id) = who { Some(*id) } else { None })
    }

    pub(super) fn new(
        direction: Direction,
        identified: Option<SetId>,
        admin: Vec<Stage>,
        rest: Vec<Stage>,
        allows_by_default: bool,
        judges_clients: bool,
    ) -> Self {
        let id = content_id((direction, identified, &admin, &rest, allows_by_default, judges_clients));
        Self {
            id,
            direction,
            identified,
            networks: Vec::new(),
            admin,
            rest,
            allows_by_default,
            judges_clients,
        }
    }

    /// A class without rules.
    pub(super) fn uniform(direction: Direction, allows: bool) -> Self {
        Self::new(direction, None, Vec::new(), Vec::new(), allows, false)
    }

    pub(super) fn within(self, networks: Vec<Stage>) -> Self {
        Self { id: content_id((self.id, &networks)), networks, ..self }
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn stages(&self) -> impl Iterator<Item = &Stage> {
        self.networks.iter().chain(&self.admin).chain(&self.rest)
    }

    /// May repeat a set.
    pub(super) fn sets(&self) -> impl Iterator<Item = SetId> {
        let all = self.stages().flat_map(|stage| stage.by_port.values().flatten().chain(&stage.any_port));
        all.filter_map(|who| if let Who::Set(id) = who { Some(*id) } else { None }).chain(self.identified)
    }

    pub(super) fn allows(&self, port: Option<(Protocol, u16)>, matches: impl Fn(&Who) -> bool) -> bool {
        let decide = |stages: &[Stage]| {
            let stage = stages.iter().find(|stage| stage.peers_at(port).any(&matches))?;
            (stage.action != Action::Pass).then_some(stage.action == Action::Accept)
        };
        [&self.networks, &self.admin, &self.rest]
            .into_iter()
            .find_map(|stages| decide(stages))
            .unwrap_or(self.allows_by_default)
    }
}

impl Stage {
    fn peers_at(&self, port: Option<(Protocol, u16)>) -> impl Iterator<Item = &Who> {
        let blocks = port.into_iter().flat_map(|(protocol, port)| {
            let masks = (0..=u16::BITS).map(|bits| u16::MAX.unbounded_shl(bits));
            masks.map(move |mask| PortBlock { mask, protocol, first: port & mask })
        });
        self.any_port.iter().chain(blocks.filter_map(|block| self.by_port.get(&block)).flatten())
    }
}

impl PartialEq for Class {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Class {}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn blocks_cover_exactly_their_range(
            first in prop_oneof![Just(0), any::<u16>()],
            last in prop_oneof![Just(u16::MAX), any::<u16>()],
        ) {
            let blocks = Vec::from_iter(PortBlock::covering(Protocol::Tcp, &(first..=last)));
            prop_assert!(blocks.len() <= 30);
            prop_assert!(blocks.iter().all(|block| block.first & block.mask == block.first));
            prop_assert!(blocks.iter().flat_map(|block| block.first..=block.last()).eq(first..=last));
        }
    }
}
