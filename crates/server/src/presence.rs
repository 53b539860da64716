//! Which nodes are connected, and what their kernels hold. It is in memory only: stored, each report would be
//! a new revision that every node would have to report in turn.

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use selvedge_model::NodeName;
use selvedge_protocol::{
    Position,
    call::{Barrier, Progress},
};
use tokio::{sync::watch, time::timeout};

/// A barrier answers after this long at the latest, so that its caller can show who is behind.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Presence(watch::Sender<Nodes>);

struct Nodes {
    own: HashMap<NodeName, Present>,
    /// Counts the changes to `own`.
    version: u64,
    /// By the server that they are connected to.
    elsewhere: HashMap<SocketAddr, HashMap<NodeName, Progress>>,
    /// When each node last connected, disconnected or applied a change, at any server.
    last_change: HashMap<NodeName, Instant>,
    /// Stands in for the last change of a node that this server has not heard of.
    started: Instant,
}

impl Default for Nodes {
    fn default() -> Self {
        let (own, version, elsewhere, last_change) = Default::default();
        Self { own, version, elsewhere, last_change, started: Instant::now() }
    }
}

#[derive(Default)]
struct Present {
    /// A node that reconnects may be back before its old connection is found dead. Never zero.
    watches: usize,
    progress: Progress,
}

impl Nodes {
    fn get(&self, name: &NodeName) -> Option<&Progress> {
        let elsewhere = self.elsewhere.values().filter_map(|nodes| nodes.get(name));
        let all = elsewhere.chain(self.own.get(name).map(|present| &present.progress));
        all.max_by_key(|progress| progress.applied.map(|applied| applied.revision))
    }

    fn note_change(&mut self, name: &NodeName) {
        self.last_change.insert(name.clone(), Instant::now());
    }

    /// Returns whether that server had been heard before.
    fn set_elsewhere(&mut self, server: SocketAddr, new: Option<HashMap<NodeName, Progress>>) -> bool {
        let old = self.elsewhere.remove(&server);
        let applied = |nodes: &Option<HashMap<NodeName, Progress>>, name| {
            nodes.as_ref()?.get(name).map(|progress| progress.applied)
        };
        for name in old.iter().chain(&new).flat_map(HashMap::keys) {
            if applied(&old, name) != applied(&new, name) {
                self.note_change(name);
            }
        }
        self.elsewhere.extend(new.map(|nodes| (server, nodes)));
        old.is_some()
    }

    fn own_mut(&mut self) -> &mut HashMap<NodeName, Present> {
        self.version += 1;
        &mut self.own
    }
}

/// The node counts as connected until this is dropped.
pub struct Visit {
    nodes: watch::Sender<Nodes>,
    name: NodeName,
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.nodes.send_modify(|nodes| {
            nodes.note_change(&self.name);
            let nodes = nodes.own_mut();
            nodes.entry(self.name.clone()).and_modify(|present| present.watches -= 1);
            if nodes.get(&self.name).is_some_and(|present| present.watches == 0) {
                nodes.remove(&self.name);
            }
        });
    }
}

impl Presence {
    pub fn enter(&self, name: NodeName) -> Visit {
        self.0.send_modify(|nodes| {
            nodes.note_change(&name);
            nodes.own_mut().entry(name.clone()).or_default().watches += 1;
        });
        Visit { nodes: self.0.clone(), name }
    }

    pub fn note(&self, name: &NodeName, progress: Progress) {
        self.0.send_modify(|nodes| {
            if let Some(present) = nodes.own_mut().get_mut(name)
                && std::mem::replace(&mut present.progress, progress).applied != present.progress.applied
            {
                nodes.note_change(name);
            }
        });
    }

    pub fn progress(&self, name: &NodeName) -> Option<Progress> {
        self.0.borrow().get(name).cloned()
    }

    /// This server's own nodes and their version, once that is no longer `after`, or else in a second or so.
    pub async fn attendees(&self, after: Option<u64>) -> (u64, HashMap<NodeName, Progress>) {
        _ = timeout(PATIENCE, self.0.subscribe().wait_for(|nodes| Some(nodes.version) != after)).await;
        let nodes = self.0.borrow();
        (
            nodes.version,
            nodes.own.iter().map(|(name, present)| (name.clone(), present.progress.clone())).collect(),
        )
    }

    pub fn hear_colleague(&self, server: SocketAddr, its: HashMap<NodeName, Progress>) {
        self.0.send_modify(|nodes| _ = nodes.set_elsewhere(server, Some(its)));
    }

    /// Returns whether it had been heard.
    pub fn forget_colleague(&self, server: SocketAddr) -> bool {
        self.0.send_if_modified(|nodes| nodes.set_elsewhere(server, None))
    }

    pub async fn barrier(&self, members: Vec<NodeName>, position: Position) -> Barrier {
        let reached = |progress: &Progress| progress.applied.is_some_and(|at| at.has_reached(position));
        // Those that have got there are not looked at again, so that 5,000 reports are not 5,000 full scans.
        let mut behind = members.iter().peekable();
        let all = |nodes: &Nodes| {
            while behind.next_if(|name| nodes.get(name).is_none_or(reached)).is_some() {}
            behind.peek().is_none()
        };
        _ = timeout(PATIENCE, self.0.subscribe().wait_for(all)).await;

        let (nodes, mut barrier) = (self.0.borrow(), Barrier::default());
        for name in members {
            let Some(progress) = nodes.get(&name) else {
                barrier.absent.push(name);
                continue;
            };
            barrier.problems.extend(progress.problems.iter().map(|problem| (name.clone(), problem.clone())));
            if reached(progress) { barrier.applied += 1 } else { barrier.pending.push(name) }
        }
        for name in barrier.pending.iter().chain(&barrier.absent) {
            let since = nodes.last_change.get(name).unwrap_or(&nodes.started);
            barrier.unchanged_for.insert(name.clone(), since.elapsed());
        }
        barrier
    }
}
