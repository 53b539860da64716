//! The interface between the agent and a control plane.

use std::{collections::BTreeSet, fs::File, path::PathBuf, time::Instant};

use selvedge_api::{Status, TraceResponse, mesh::Members};
use selvedge_dataplane::Ticket;
use selvedge_model::{Change, Cluster, Encryption, NetworkName, Problem, WorkloadId};
use selvedge_plan::{Plan, Planner, Query};
use selvedge_workloads::Workloads;
use tokio::sync::watch;

use crate::catalog::Catalog;

/// Translates a control plane's state into the model, and reports the node's state back.
///
/// Each round of the agent's loop calls `handle` for every queued event, then `observe`, programs the kernel, and calls
/// `report`. All of that happens on the loop's thread, so a source does its network I/O in tasks that send it events.
pub trait Source: Catalog + Send + 'static {
    type Event: Send + 'static;

    fn handle(&mut self, event: Self::Event) -> Update;

    /// Looks at the node before it is planned, and may annotate its workloads.
    fn observe(&mut self, node: Observation<'_>) -> Update;

    /// Learns what the kernel holds now. It is not called while the agent is still starting.
    fn report(&mut self, outcome: &Outcome<'_>);

    /// Adds what only this source knows to the answer for an operator.
    fn inspect(&self, inquiry: Inquiry<'_>);

    /// Why a workload cannot be put on a network other than the default, if it cannot.
    fn network_refusal(&self, _: &NetworkName) -> Option<String> {
        Some("only a standalone cluster has such networks".into())
    }

    /// Returns the next step of a graceful shutdown. The agent programs each step, and asks again until there is none.
    fn shut_down(&mut self, _: &Cluster) -> Option<Update> {
        None
    }
}

/// What a source has learned. A field that is None keeps its previous value.
#[derive(Default)]
pub struct Update {
    /// For the node's own network namespace.
    pub changes: Changes,
    pub namespaces: Vec<NamespaceUpdate>,
    /// The workloads of this node that an operator has drained.
    pub drained: Option<BTreeSet<WorkloadId>>,
    /// The workloads of this node whose policies the cluster cannot apply yet. The response to the runtime that attaches
    /// one is delayed until it leaves this set, for up to two seconds.
    pub awaited: Option<BTreeSet<WorkloadId>>,
    pub sync: Option<SyncState>,
    /// Until when a network with the lease capability takes new connections.
    pub lease: Option<Instant>,
    /// All of the source's current problems.
    pub problems: Option<Vec<Problem>>,
    /// When to call [`Source::observe`] again even if no event comes. It holds for one round.
    pub observe_at: Option<Instant>,
}

pub enum Changes {
    Incremental(Vec<Change>),
    /// Every object that it does not mention is removed.
    Snapshot(Vec<Change>),
}

impl Default for Changes {
    fn default() -> Self {
        Self::Incremental(Vec::new())
    }
}

/// For a network namespace other than the node's own, which is identified by the path of its file.
pub enum NamespaceUpdate {
    /// Starts a reconciler with an empty cluster in the namespace that `File` refers to.
    Add(PathBuf, File),
    Change(PathBuf, Vec<Change>),
    /// Stops the reconciler, which leaves the kernel as it is and releases the namespace.
    Remove(PathBuf),
}

#[derive(Clone, Default)]
pub struct SyncState {
    /// Whether the source has a complete cluster, however old. Nothing is planned before that.
    pub is_complete: bool,
    /// Why the cluster may be out of date, if it may.
    pub stale: Option<String>,
    /// Why no workload may be attached although the node is served, if none may.
    pub not_ready: Option<String>,
}

/// The node, just before it is planned.
pub struct Observation<'a> {
    pub cluster: &'a Cluster,
    pub workloads: &'a mut Workloads,
    /// Whether a link or an address of the host has changed since the last observation.
    pub interfaces_changed: bool,
    /// Whether an address is about to be allocated. The source should release those whose quarantine has ended.
    pub needs_address: bool,
}

/// The node, just after its kernel was programmed.
pub struct Outcome<'a> {
    pub cluster: &'a Cluster,
    pub plan: &'a Plan,
    /// Identifies the write that put `plan` in the kernel. None while writes fail.
    pub written: Option<Ticket>,
    /// Conntrack has no stale entry left from the writes up to this one.
    pub collected: Ticket,
    pub failing_since: Option<Instant>,
    /// Whether another network still carries the traffic to some peers.
    pub is_taking_over: bool,
    /// What the source must publish for the other nodes. The node's own record in `cluster` shows when it has.
    pub encryption: Option<Encryption>,
    /// Why no workload can be attached, if none can.
    pub not_ready_reason: Option<String>,
    pub problems: &'a BTreeSet<Problem>,
}

/// An answer that the agent has prepared for a command.
pub enum Inquiry<'a> {
    Status(&'a mut Status),
    Members(&'a mut Members),
    /// If the source names another namespace in `response`, that namespace's reconciler explains the query instead.
    Trace {
        query: Query,
        planner: &'a Planner,
        response: &'a mut TraceResponse,
    },
}

/// Wakes the channel's receivers only if the value differs.
pub fn send_if_changed<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    if *sender.borrow() != value {
        sender.send_replace(value);
    }
}
