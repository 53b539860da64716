//! Which nodes are connected, and which position each has applied. This is kept in memory only. If it were stored,
//! each report would create a revision that every node would have to report in turn.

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

/// A barrier or a long poll returns after this long at the latest, so that its caller can show which nodes are
/// behind.
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Presence(watch::Sender<Nodes>);

struct Nodes {
    own: HashMap<NodeName, ConnectedNode>,
    /// Counts the changes to `own`.
    version: u64,
    /// The nodes that are connected to peer servers, by server.
    on_peers: HashMap<SocketAddr, HashMap<NodeName, Progress>>,
    /// When each node last connected, disconnected or applied a change, at any server.
    last_change: HashMap<NodeName, Instant>,
    /// Used as the time of the last change for a node that this server has not seen.
    started: Instant,
}

impl Default for Nodes {
    fn default() -> Self {
        Self {
            own: HashMap::new(),
            version: 0,
            on_peers: HashMap::new(),
            last_change: HashMap::new(),
            started: Instant::now(),
        }
    }
}

#[derive(Default)]
struct ConnectedNode {
    /// The number of open watches, never zero. A node may reconnect before its old connection times out.
    watches: usize,
    progress: Progress,
}

impl Nodes {
    fn get(&self, name: &NodeName) -> Option<&Progress> {
        let on_peers = self.on_peers.values().filter_map(|nodes| nodes.get(name));
        let all = on_peers.chain(self.own.get(name).map(|present| &present.progress));
        all.max_by_key(|progress| progress.applied.map(|applied| applied.revision))
    }

    fn record_change(&mut self, name: &NodeName) {
        self.last_change.insert(name.clone(), Instant::now());
    }

    /// Replaces or removes the nodes of a peer server. Returns whether that server had an entry before.
    fn set_on_peer(&mut self, server: SocketAddr, new: Option<HashMap<NodeName, Progress>>) -> bool {
        let old = self.on_peers.remove(&server);
        let applied = |nodes: &Option<HashMap<NodeName, Progress>>, name| {
            nodes.as_ref()?.get(name).map(|progress| progress.applied)
        };
        for name in old.iter().chain(&new).flat_map(HashMap::keys) {
            if applied(&old, name) != applied(&new, name) {
                self.record_change(name);
            }
        }
        self.on_peers.extend(new.map(|nodes| (server, nodes)));
        old.is_some()
    }

    fn own_mut(&mut self) -> &mut HashMap<NodeName, ConnectedNode> {
        self.version += 1;
        &mut self.own
    }
}

/// The node counts as connected until this is dropped.
pub struct ConnectionGuard {
    nodes: watch::Sender<Nodes>,
    name: NodeName,
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        self.nodes.send_modify(|nodes| {
            nodes.record_change(&self.name);
            let nodes = nodes.own_mut();
            nodes.entry(self.name.clone()).and_modify(|present| present.watches -= 1);
            if nodes.get(&self.name).is_some_and(|present| present.watches == 0) {
                nodes.remove(&self.name);
            }
        });
    }
}

impl Presence {
    pub fn enter(&self, name: NodeName) -> ConnectionGuard {
        self.0.send_modify(|nodes| {
            nodes.record_change(&name);
            nodes.own_mut().entry(name.clone()).or_default().watches += 1;
        });
        ConnectionGuard { nodes: self.0.clone(), name }
    }

    pub fn set_progress(&self, name: &NodeName, progress: Progress) {
        self.0.send_modify(|nodes| {
            if let Some(present) = nodes.own_mut().get_mut(name)
                && std::mem::replace(&mut present.progress, progress).applied != present.progress.applied
            {
                nodes.record_change(name);
            }
        });
    }

    pub fn progress(&self, name: &NodeName) -> Option<Progress> {
        self.0.borrow().get(name).cloned()
    }

    /// Returns this server's own nodes and their version, as soon as the version differs from `after`, or after
    /// about a second.
    pub async fn connected_nodes(&self, after: Option<u64>) -> (u64, HashMap<NodeName, Progress>) {
        _ = timeout(LONG_POLL_TIMEOUT, self.0.subscribe().wait_for(|nodes| Some(nodes.version) != after))
            .await;
        let nodes = self.0.borrow();
        (
            nodes.version,
            nodes.own.iter().map(|(name, present)| (name.clone(), present.progress.clone())).collect(),
        )
    }

    pub fn set_peer_nodes(&self, server: SocketAddr, peer_nodes: HashMap<NodeName, Progress>) {
        self.0.send_modify(|nodes| _ = nodes.set_on_peer(server, Some(peer_nodes)));
    }

    /// Forgets the nodes of a peer server. Returns whether that server had an entry.
    pub fn forget_peer(&self, server: SocketAddr) -> bool {
        self.0.send_if_modified(|nodes| nodes.set_on_peer(server, None))
    }

    pub async fn barrier(&self, members: Vec<NodeName>, position: Position) -> Barrier {
        let reached = |progress: &Progress| progress.applied.is_some_and(|at| at.has_reached(position));
        // Nodes that have reached the position are not checked again, so that 5,000 reports do not cause 5,000 full
        // scans.
        let mut behind = members.iter().peekable();
        let all = |nodes: &Nodes| {
            while behind.next_if(|name| nodes.get(name).is_none_or(reached)).is_some() {}
            behind.peek().is_none()
        };
        _ = timeout(LONG_POLL_TIMEOUT, self.0.subscribe().wait_for(all)).await;

        let nodes = self.0.borrow();
        let mut barrier = Barrier::default();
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
