//! The driver's side of the feed.

use std::path::PathBuf;

use anyhow::Result;
use selvedge_kubernetes::{Feed, NodeState, Readiness, Update};
use selvedge_model::{Cluster, Node, NodeName, Problem, Subject};
use selvedge_protocol::Position;
use selvedge_workloads::{
    Workloads,
    cni::{self, Precedence},
    socket,
};
use tokio::sync::watch;

use super::quarantine::Quarantine;
use crate::{
    Directories, KubernetesStatus, Status,
    own_workloads::OwnWorkloads,
    source::{Outcome, Source},
};

/// The furthest that this agent has brought the kernel.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    Nothing,
    /// But not the overlay that the node should have.
    Services,
    Whole,
}

pub struct ApiServer {
    node: NodeName,
    feed: Feed,
    status: KubernetesStatus,
    progress: watch::Sender<Progress>,
    is_complete: bool,
    problems: Vec<Problem>,
    /// Where runtimes were told of the plugin, once they were.
    announced_in: Option<PathBuf>,
    quarantine: Quarantine,
}

impl ApiServer {
    pub fn new(
        node: NodeName,
        feed: Feed,
        status: KubernetesStatus,
        progress: watch::Sender<Progress>,
    ) -> Self {
        Self {
            quarantine: Quarantine::new(node.clone()),
            node,
            feed,
            status,
            progress,
            is_complete: false,
            problems: Vec::new(),
            announced_in: None,
        }
    }

    fn readiness(&self, outcome: &Outcome<'_>) -> Option<Readiness> {
        let local = outcome.plan.local.as_ref()?;
        if self.status.services_only {
            return Some(Readiness::ServicesOnly);
        }
        self.announced_in.as_ref()?;
        match (&local.overlay, &outcome.obstacle) {
            (None, why) => why.clone().map(Readiness::Refusing),
            // A write that failed is tried again, and is no reason to send pods away.
            (Some(_), Some(_)) => None,
            (Some(_), None) if outcome.kernel.not_taken_over.is_empty() => Some(Readiness::Up),
            (Some(_), None) => Some(Readiness::TakingOver),
        }
    }

    fn configuration_ahead(&self) -> Option<Problem> {
        let name = cni::preceding_configuration(self.announced_in.as_ref()?)?;
        let message =
            format!("the CNI configuration {name} comes before Selvedge's, so new pods get that one");
        Some(Problem::warning(Subject::Node(self.node.clone()), message))
    }
}

impl Source for ApiServer {
    /// The feed has it.
    type News = ();

    fn hear(&mut self, (): (), cluster: &mut Cluster, _: &mut OwnWorkloads) -> Option<String> {
        let Update { changes, problems, stale, nodes, services } = self.feed.take();
        (self.is_complete, self.problems) = (changes.is_some(), problems);
        (self.status.nodes, self.status.services) = (nodes, services);
        for change in changes.into_iter().flatten() {
            self.quarantine.note_change(&change);
            cluster.apply(change);
        }
        self.quarantine.set_stale(stale.is_some());
        stale
    }

    fn review_quarantine(&mut self, workloads: &mut Workloads, cluster: &Cluster) {
        self.quarantine.review(workloads, cluster);
    }

    fn is_complete(&self) -> bool {
        self.is_complete
    }

    fn position(&self) -> Option<Position> {
        None
    }

    fn problems(&self) -> Vec<Problem> {
        self.problems.clone()
    }

    /// A node that has no subnet may belong to a pod network that needs none, and one that has no address must stay
    /// open to the cloud's controller, which gives it one.
    fn wants_workloads(&self, outcome: &Outcome<'_>) -> bool {
        let is_complete = |own: &Node| !own.subnets.is_empty() && !own.address.is_unspecified();
        !self.status.services_only
            && outcome.cluster.node(&self.node).is_some_and(is_complete)
            && outcome.kernel.failure().is_none()
    }

    fn announce(&mut self, directories: &Directories) -> Result<()> {
        cni::install_configuration(
            &directories.cni_conf,
            &socket::path(&directories.run),
            Precedence::First,
        )?;
        self.announced_in = Some(directories.cni_conf.clone());
        self.configuration_ahead().into_iter().for_each(|problem| tracing::warn!("{problem}"));
        Ok(())
    }

    /// The kubelet does that.
    fn report_workloads(&self, _: &Workloads) {}

    fn report(&mut self, outcome: &Outcome<'_>) {
        let (local, failing) = (outcome.plan.local.as_ref(), outcome.kernel.failing_since());
        // Without its overlay, a node would lose what a load balancer sent it.
        let is_whole = local.is_some_and(|local| local.overlay.is_some() || self.status.services_only);
        let reached = match (local, failing) {
            (Some(_), None) if is_whole => Progress::Whole,
            (Some(_), None) => Progress::Services,
            _ => Progress::Nothing,
        };
        let before = *self.progress.borrow();
        if reached > before {
            self.progress.send_replace(reached);
            if before == Progress::Nothing {
                tracing::info!("serving the cluster's Services");
            }
        }
        let serving = is_whole && reached.max(before) == Progress::Whole;
        self.feed.set_node_state(NodeState {
            serving,
            failing_since: failing,
            readiness: self.readiness(outcome),
        });
    }

    fn describe(&self, status: &mut Status) {
        status.kubernetes = Some(self.status.clone());
        status.problems.extend(self.configuration_ahead());
    }
}
