//! Where the driver's cluster comes from, and whom it tells how the node is.

use std::{
    collections::BTreeSet,
    sync::mpsc::SyncSender,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_model::{Cluster, NodeName, Problem};
use selvedge_plan::{Plan, Planner, Query};
use selvedge_protocol::Position;
use selvedge_workloads::Workloads;
use tokio::sync::watch;

use crate::{Directories, Status, kernel::Kernel, own_workloads::OwnWorkloads, trace::Traced};

pub trait Source: Send + 'static {
    /// What its other half puts in the driver's queue.
    type News: Send + 'static;
    /// Whether it opens other software's firewall, and says when it has by [`Event::Firewall`](crate::event::Event).
    const OPENS_FIREWALL: bool = false;

    /// Returns why the cluster may be out of date, if it may.
    fn hear(&mut self, news: Self::News, cluster: &mut Cluster, own: &mut OwnWorkloads) -> Option<String>;

    /// Adds what the node itself finds out, to its workloads and to the cluster. It is called before each plan.
    fn tend(&mut self, _: &mut Workloads, _: &mut Cluster, _: &OwnWorkloads) {}

    /// Decides which addresses of removed workloads may be given out again. It is called before each allocation.
    fn review_quarantine(&mut self, _: &mut Workloads, _: &Cluster) {}

    /// Why a file of its own is not up to date. [`tend`](Self::tend) is called every second until it is.
    fn write_failure(&self) -> Option<String> {
        None
    }

    /// A link or an address of the host has changed.
    fn hear_of_interfaces(&mut self) {}

    fn hear_of_unreachable(&mut self, _: &BTreeSet<NodeName>) {}

    /// For the data planes that it has of its own.
    fn pause_repair(&mut self, _: Duration) {}

    /// Has others do what only a running agent can. Returns whether that changed the cluster.
    fn hand_over(&mut self, _: &mut Cluster) -> bool {
        false
    }

    /// Follows [`hand_over`](Self::hand_over), once what was on its way is answered.
    fn withdraw(&mut self, _: &mut Cluster) {}

    /// Whether the cluster is complete, however old. Nothing is planned until it is.
    fn is_complete(&self) -> bool;

    fn position(&self) -> Option<Position>;

    /// Until when a [leased](selvedge_model::Capabilities::lease) network may be served.
    fn lease(&self) -> Option<Instant> {
        None
    }

    fn problems(&self) -> Vec<Problem>;

    /// Whether runtimes should be sent to the agent, if only to hear why it refuses.
    fn wants_workloads(&self, outcome: &Outcome<'_>) -> bool;

    /// Tells runtimes of the CNI plugin.
    fn announce(&mut self, directories: &Directories) -> Result<()>;

    /// Call this when any workload has come or gone, and once at the start.
    fn report_workloads(&self, workloads: &Workloads);

    fn report(&mut self, outcome: &Outcome<'_>);

    fn describe(&self, status: &mut Status);

    /// `planner` is the node's.
    fn explain(&self, planner: &Planner, query: Query, reply: SyncSender<Traced>) {
        _ = reply.send(Traced {
            explanation: selvedge_plan::explain(planner, query, |_| Vec::new()),
            namespace: None,
        });
    }
}

/// What has become of the cluster on this node.
pub struct Outcome<'a> {
    pub cluster: &'a Cluster,
    pub plan: &'a Plan,
    pub kernel: &'a Kernel,
    /// Why no workload can be attached.
    pub obstacle: Option<String>,
    pub problems: &'a BTreeSet<Problem>,
}

/// Wakes the session only if the value differs.
pub fn post<T: PartialEq>(slot: &watch::Sender<T>, new: T) {
    if *slot.borrow() != new {
        slot.send_replace(new);
    }
}
