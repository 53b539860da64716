//! Which nodes are connected, and what their kernels hold. It is in memory only: stored, each report would be
//! a new revision that every node would have to report in turn.

use std::{collections::HashMap, time::Duration};

use selvedge_model::NodeName;
use selvedge_protocol::{
    Position,
    call::{Barrier, Progress},
};
use tokio::sync::watch;

/// A barrier answers after this long at the latest, so that its caller can show who is behind.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Presence(watch::Sender<HashMap<NodeName, Present>>);

#[derive(Default)]
struct Present {
    /// A node that reconnects may be back before its old connection is found dead. Never zero.
    watches: usize,
    progress: Progress,
}

/// The node counts as connected until this is dropped.
pub struct Visit {
    nodes: watch::Sender<HashMap<NodeName, Present>>,
    name: NodeName,
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.nodes.send_modify(|nodes| {
            nodes.entry(self.name.clone()).and_modify(|present| present.watches -= 1);
            if nodes.get(&self.name).is_some_and(|present| present.watches == 0) {
                nodes.remove(&self.name);
            }
        });
    }
}

impl Presence {
    pub fn enter(&self, name: NodeName) -> Visit {
        self.0.send_modify(|nodes| nodes.entry(name.clone()).or_default().watches += 1);
        Visit { nodes: self.0.clone(), name }
    }

    pub fn note(&self, name: &NodeName, progress: Progress) {
        self.0.send_modify(|nodes| _ = nodes.get_mut(name).map(|present| present.progress = progress));
    }

    pub fn progress(&self, name: &NodeName) -> Option<Progress> {
        self.0.borrow().get(name).map(|present| present.progress.clone())
    }

    pub async fn barrier(&self, members: Vec<NodeName>, position: Position) -> Barrier {
        let reached = |present: &Present| present.progress.applied.is_some_and(|at| at.has_reached(position));
        // Those that have got there are not looked at again, so that 5,000 reports are not 5,000 full scans.
        let mut behind = members.iter().peekable();
        let all = |nodes: &HashMap<NodeName, Present>| {
            while behind.next_if(|name| nodes.get(name).is_none_or(reached)).is_some() {}
            behind.peek().is_none()
        };
        _ = tokio::time::timeout(PATIENCE, self.0.subscribe().wait_for(all)).await;

        let (nodes, mut barrier) = (self.0.borrow(), Barrier::default());
        for name in members {
            let Some(present) = nodes.get(&name) else {
                barrier.absent.push(name);
                continue;
            };
            barrier
                .problems
                .extend(present.progress.problems.iter().map(|problem| (name.clone(), problem.clone())));
            if reached(present) { barrier.applied += 1 } else { barrier.pending.push(name) }
        }
        barrier
    }
}
