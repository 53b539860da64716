//! The client side of a watch: checks that an update follows the position that a node already has.

use crate::{Position, Update};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Continuity {
    /// The update continues the history that the node knows, or is the node's first.
    Continues,
    /// The store was restored to an earlier state, which the node must now follow.
    Restored,
    OtherStore,
}

/// The node must drop the update and request a snapshot.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the server sent an update that does not follow what this node holds")]
pub struct OutOfOrder;

pub fn check_order(held: Option<Position>, update: &Update) -> Result<Continuity, OutOfOrder> {
    let new = update.position.ok_or(OutOfOrder)?;
    let Some(held) = held else {
        return if update.after.is_none() { Ok(Continuity::Continues) } else { Err(OutOfOrder) };
    };
    let same_run = held.is_comparable(new);
    let earlier = new.revision < held.revision;
    match update.after {
        Some(after) if !same_run || after != held.revision => Err(OutOfOrder),
        _ if same_run && earlier => Err(OutOfOrder),
        _ if new.store != held.store => Ok(Continuity::OtherStore),
        _ if earlier => Ok(Continuity::Restored),
        _ => Ok(Continuity::Continues),
    }
}

impl Position {
    /// Whether this position is `goal`, or a later one in the same run.
    pub fn has_reached(self, goal: Self) -> bool {
        self.is_comparable(goal) && self.revision >= goal.revision
    }

    fn is_comparable(self, other: Self) -> bool {
        (self.store, self.run) == (other.store, other.run)
    }
}

#[cfg(test)]
mod tests {
    use super::{Continuity::*, *};

    #[test]
    fn a_node_never_goes_back_or_skips_a_change_within_a_run() {
        let held = Some(Position { store: 1, run: 1, revision: 10 });
        let check = |held, (store, run, revision), after| {
            check_order(
                held,
                &Update { position: Some(Position { store, run, revision }), after, records: vec![] },
            )
        };
        assert_eq!(check(held, (1, 1, 11), Some(10)), Ok(Continues));
        assert_eq!(check(held, (1, 1, 15), None), Ok(Continues));
        assert_eq!(check(held, (1, 2, 10), None), Ok(Continues));
        assert_eq!(check(held, (1, 2, 9), None), Ok(Restored));
        assert_eq!(check(held, (2, 2, 50), None), Ok(OtherStore));

        assert_eq!(check(held, (1, 1, 9), None), Err(OutOfOrder), "an older snapshot");
        assert_eq!(check(held, (1, 1, 12), Some(11)), Err(OutOfOrder), "a gap");
        assert_eq!(check(held, (1, 1, 10), Some(9)), Err(OutOfOrder), "a repeat");
        assert_eq!(check(held, (1, 2, 11), Some(10)), Err(OutOfOrder), "a change of another run");
        assert_eq!(check(None, (1, 1, 1), Some(0)), Err(OutOfOrder), "a change before any snapshot");
    }
}
