//! What a rule or a chain may do with a packet, and how the outcomes of rules combine.

use std::ops::{BitAnd, BitOr};

/// A set of possible results. It has more than one member if a rule cannot be evaluated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Outcome(u8);

impl Outcome {
    pub const NONE: Self = Self(0);
    pub const ACCEPT: Self = Self(1);
    pub const DROP: Self = Self(2);
    /// The packet goes on to the next rule.
    pub const NEXT: Self = Self(4);
    pub const RETURN: Self = Self(8);
    pub const ANY: Self = Self(15);
    /// The outcome of an action that cannot be evaluated.
    pub const UNKNOWN: Self = Self(1 | 2 | 4);

    pub fn all() -> impl Iterator<Item = Self> {
        (0..=Self::ANY.0).map(Self)
    }

    /// [`ANY`](Self::ANY) and [`NONE`](Self::NONE) stand for true and false.
    pub fn of_match(holds: bool) -> Self {
        if holds { Self::ANY } else { Self::NONE }
    }

    pub fn bits(self) -> u8 {
        self.0
    }

    pub fn may(self, possibility: Self) -> bool {
        self & possibility != Self::NONE
    }

    pub fn is_uncertain(self) -> bool {
        self.0.count_ones() > 1
    }

    /// The outcome of this rule followed by rules with the outcome `rest`.
    pub fn then(self, rest: Self) -> Self {
        self.replace(Self::NEXT, rest)
    }

    /// The outcome of a `jump` to a chain with this outcome.
    pub fn after_jump(self) -> Self {
        self.replace(Self::RETURN, Self::NEXT)
    }

    /// The outcome of a `goto` to a chain with this outcome. The packet does not return to the calling chain.
    pub fn after_goto(self) -> Self {
        self.replace(Self::NEXT, Self::RETURN)
    }

    /// The outcome of a base chain whose rules have this outcome, after its policy is applied.
    pub fn with_policy(self, drops: bool) -> Self {
        self.replace(Self::NEXT | Self::RETURN, if drops { Self::DROP } else { Self::ACCEPT })
    }

    /// The outcome of this base chain followed by another. An accept in one base chain is not final.
    pub fn then_base_chain(self, next: Self) -> Self {
        self.replace(Self::ACCEPT, next)
    }

    fn replace(self, old: Self, new: Self) -> Self {
        if self.may(old) { Self(self.0 & !old.0) | new } else { self }
    }
}

impl BitOr for Outcome {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Outcome {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}
