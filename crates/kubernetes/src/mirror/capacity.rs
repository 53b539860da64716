//! Chooses the Services that a node serves when together they have more frontends than it can hold.
//!
//! The API server accepts Services of any size, so each node must enforce its own limit. Services are ranked by size
//! (smallest first), then age (oldest first), then name. One tenant's huge Services therefore never crowd out ordinary
//! ones, and every node makes the same choice regardless of the order of events.

use std::collections::BTreeSet;

use selvedge_model::{Timestamp, limits};

use crate::objects::{Name, ServiceInfo};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub size: usize,
    created: Timestamp,
    name: Name,
}

impl Rank {
    pub fn of(name: &Name, info: &ServiceInfo) -> Self {
        Self { size: info.size(), created: info.created, name: name.clone() }
    }
}

/// Invariant: every Service in `served` ranks before every Service in `excluded`.
#[derive(Default)]
pub struct Capacity {
    served: BTreeSet<Rank>,
    excluded: BTreeSet<Rank>,
    /// The total size of the Services in `served`.
    used: usize,
}

impl Capacity {
    /// The reason why a Service is not served, or None if it is.
    pub fn refusal(&self, rank: &Rank) -> Option<String> {
        if !self.excluded.contains(rank) {
            return None;
        }
        let (limit, scope) = if rank.size > limits::FRONTENDS_PER_DECLARATION {
            (limits::FRONTENDS_PER_DECLARATION, "one Service")
        } else {
            (limits::FRONTENDS, "all Services together")
        };
        Some(format!(
            "it is not served: its addresses times its ports or source ranges come to {}, \
             and the limit for {scope} is {limit}; give it fewer",
            rank.size
        ))
    }

    /// Replaces one Service's rank. Returns the other Services that are admitted or excluded as a result.
    pub fn replace(&mut self, old: Option<Rank>, new: Option<Rank>) -> Vec<Name> {
        let mut moved = Vec::new();
        if let Some(old) = old {
            self.excluded.remove(&old);
            if self.served.remove(&old) {
                self.used -= old.size;
            }
        }
        if let Some(new) = new.clone() {
            if self.served.last().is_some_and(|last| new < *last) {
                self.used += new.size;
                self.served.insert(new);
            } else {
                self.excluded.insert(new);
            }
        }
        while self.used > limits::FRONTENDS
            && let Some(last) = self.served.pop_last()
        {
            self.used -= last.size;
            moved.push(last.name.clone());
            self.excluded.insert(last);
        }
        while self.excluded.first().is_some_and(|first| self.has_room_for(first))
            && let Some(first) = self.excluded.pop_first()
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
    fn the_largest_are_excluded_in_any_order_of_arrival() {
        let large = (0..6).map(|number| rank(&format!("large{number}"), 140_000 + number));
        let all = Vec::from_iter(large.chain([rank("small", 2), rank("huge", 150_001)]));
        let excluded =
            |capacity: &Capacity| Vec::from_iter(capacity.excluded.iter().map(|rank| rank.name.to_string()));
        for (start, is_reversed) in (0..all.len()).flat_map(|start| [(start, false), (start, true)]) {
            let mut capacity = Capacity::default();
            let mut order = all.clone();
            order.rotate_left(start);
            if is_reversed {
                order.reverse();
            }
            for rank in order {
                capacity.replace(None, Some(rank));
            }
            assert_eq!(excluded(&capacity), ["large5", "huge"]);
            assert_eq!(capacity.replace(None, Some(rank("new", 110_000))), [Name::from("large4")]);
            assert_eq!(capacity.replace(Some(all[0].clone()), None), [Name::from("large4")]);
            assert_eq!(excluded(&capacity), ["large5", "huge"]);
        }
    }
}
