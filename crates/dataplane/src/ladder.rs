//! Picks evenly among any number of backends, with a fixed ladder of rules.
//!
//! The `n` shares of a frontend fill slots `0..n` of a map. A rule draws a slot from `0..m`, and if that slot is empty,
//! the next rule draws from a smaller range. Every draw with `m ≥ n` that finds a backend is fair, so no rule has to
//! know `n`, and adding a backend is adding one element.
//!
//! Up to 16 slots there is a rung for every `m`, and the choice is exact. Above that there are four rungs to each
//! doubling, and a frontend enters at twice its size or more. Fewer than one connection in a hundred then gets down to
//! a rung that leaves some of its backends out.

use selvedge_plan::{BackendPool, FrontendPlan};

/// A section of the ladder. Its last rung continues to the tier below.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    Few,
    Several,
    Many,
    Most,
}

impl Tier {
    pub const ALL: [Self; 4] = [Self::Few, Self::Several, Self::Many, Self::Most];

    pub fn for_slots(count: usize) -> Self {
        match count {
            ..=4 => Self::Few,
            5..=16 => Self::Several,
            17..=256 => Self::Many,
            _ => Self::Most,
        }
    }

    /// From the lowest tier up to this one.
    pub fn and_below(self) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |&tier| tier <= self)
    }

    pub fn below(self) -> Option<Self> {
        match self {
            Self::Few => None,
            Self::Several => Some(Self::Few),
            Self::Many => Some(Self::Several),
            Self::Most => Some(Self::Many),
        }
    }

    /// The ranges to draw from, largest first.
    pub fn rungs(self) -> Vec<u32> {
        let doublings = |range: std::ops::Range<u32>| {
            range.rev().flat_map(|power| [8, 7, 6, 5].map(|quarters| quarters << (power - 2))).collect()
        };
        match self {
            // Slot 0 is tried twice, because a lookup that races with a commit can miss an element that is being
            // replaced.
            Self::Few => (1..=4).rev().chain([1]).collect(),
            Self::Several => (5..=16).rev().collect(),
            Self::Many => doublings(4..9),
            Self::Most => doublings(9..17),
        }
    }
}

pub fn tier_of(frontend_plan: &FrontendPlan) -> Tier {
    Tier::for_slots(frontend_plan.pools().map(BackendPool::total_shares).max().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use selvedge_plan::MAX_SHARES;

    use super::*;

    #[test]
    fn no_backend_is_more_than_one_percent_short_of_its_share() {
        let ladders = Tier::ALL.map(|tier| -> Vec<_> {
            std::iter::successors(Some(tier), |tier| tier.below()).flat_map(Tier::rungs).collect()
        });
        for slots in 1..=MAX_SHARES {
            // The last slot is the worst off: it gets its share of the fair draws, and nothing else.
            let fair =
                ladders[Tier::for_slots(slots) as usize].iter().filter(|&&rung| rung as usize >= slots);
            let unfair: f64 = fair.map(|&rung| 1.0 - slots as f64 / f64::from(rung)).product();
            assert!(unfair <= if slots <= 16 { 0.0 } else { 0.01 }, "{slots} slots: {unfair}");
        }
    }
}
