//! Chooses the Services that a node serves when together they have more frontends than it can hold.
//!
//! The API server stores Services of any size, so no refusal protects the nodes. The smallest are served first, then the
//! older, then the lower name. So one tenant's huge Services never crowd out ordinary ones, and every node chooses the same
//! in whatever order it hears of them.

use std::collections::BTreeSet;

use selvedge_model::{Timestamp, limits};

use crate::objects::{Name, ServiceDigest};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub size: usize,
    created: Timestamp,
    name: Name,
}

impl Rank {
    pub fn of(name: &Name, digest: &ServiceDigest) -> Self {
        Self { size: digest.size(), created: digest.created, name: name.clone() }
    }
}

/// Each that is served ranks before all that are left out.
#[derive(Default)]
pub struct Capacity {
    served: BTreeSet<Rank>,
    left_out: BTreeSet<Rank>,
    /// The sum of the sizes of those that are served.
    used: usize,
}

impl Capacity {
    /// Why a Service is not served, if it is not.
    pub fn refusal(&self, rank: &Rank) -> Option<String> {
        if !self.left_out.contains(rank) {
            return None;
        }
        let (limit, whose) = if rank.size > limits::FRONTENDS_PER_DECLARATION {
            (limits::FRONTENDS_PER_DECLARATION, "one Service")
        } else {
            (limits::FRONTENDS, "all Services together")
        };
        Some(format!(
            "it is not served: its addresses times its ports or source ranges come to {}, \
             and the limit for {whose} is {limit}; give it fewer",
            rank.size
        ))
    }

    /// Replaces one Service, and returns the others that this lets in or leaves out.
    pub fn replace(&mut self, old: Option<Rank>, new: Option<Rank>) -> Vec<Name> {
        let mut moved = Vec::new();
        if let Some(old) = old {
            self.left_out.remove(&old);
            if self.served.remove(&old) {
                self.used -= old.size;
            }
        }
        if let Some(new) = new.clone() {
            if self.served.last().is_some_and(|last| new < *last) {
                self.used += new.size;
                self.served.insert(new);
            } else {
                self.left_out.insert(new);
            }
        }
        while self.used > limits::FRONTENDS
            && let Some(last) = self.served.pop_last()
        {
            self.used -= last.size;
            moved.push(last.name.clone());
            self.left_out.insert(last);
        }
        while self.left_out.first().is_some_and(|first| self.has_room_for(first))
            && let Some(first) = self.left_out.pop_first()
        {
            self.used += first.size;
            moved.push(first.name.clone());
            self.served.insert(first);
        }
        moved.retain(|name| new.as_ref().is_none_or(|new| new.name != *name));
        moved
    }

    fn has_room_for(&self, rank: &Rank) -> bool {
        rank.size <= limits::FRONTENDS_PER_DECLARATION && self.used + rank.size <= limits::FRONTENDS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(name: &str, size: usize) -> Rank {
        Rank { size, created: Timestamp(0), name: name.into() }
    }

    #[test]
    fn the_largest_are_left_out_in_any_order_of_arrival() {
        let large = (0..6).map(|number| rank(&format!("large{number}"), 140_000 + number));
        let all = Vec::from_iter(large.chain([rank("small", 2), rank("huge", 150_001)]));
        let left_out =
            |capacity: &Capacity| Vec::from_iter(capacity.left_out.iter().map(|rank| rank.name.to_string()));
        for (start, is_reversed) in (0..all.len()).flat_map(|start| [(start, false), (start, true)]) {
            let (mut capacity, mut order) = (Capacity::default(), all.clone());
            order.rotate_left(start);
            if is_reversed {
                order.reverse();
            }
            for rank in order {
                capacity.replace(None, Some(rank));
            }
            assert_eq!(left_out(&capacity), ["large5", "huge"]);
            assert_eq!(capacity.replace(None, Some(rank("new", 110_000))), [Name::from("large4")]);
            assert_eq!(capacity.replace(Some(all[0].clone()), None), [Name::from("large4")]);
            assert_eq!(left_out(&capacity), ["large5", "huge"]);
        }
    }
}
