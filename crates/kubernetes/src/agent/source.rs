//! Passes the mirror's changes to the agent, and the node's readiness back.

use std::{collections::BTreeSet, net::IpAddr, path::PathBuf, sync::mpsc::SyncSender};

use kube::Client;
use selvedge_agent::{
    Catalog, Changes, Inquiry, Observation, Options, Outcome, Source, SyncState, Update, send_if_changed,
};
use selvedge_api::{KubernetesStatus, WorkloadList, WorkloadName, WorkloadQuery};
use selvedge_model::{Cluster, Node, NodeName, Problem, Subject};
use selvedge_workloads::{
    Workloads,
    cni::{self, Precedence},
    socket,
};
use tokio::{runtime::Handle, sync::watch};

use super::{config::Config, local_pods::LocalPods, pod_list, quarantine::Quarantine};
use crate::{
    events,
    feed::Feed,
    objects::Name,
    settings::{NodeState, Readiness},
};

/// The most that this agent has programmed so far.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    Nothing,
    /// Services, but not the overlay that the node should have.
    Services,
    Complete,
}

pub struct KubernetesSource {
    node: NodeName,
    client: Client,
    runtime: Handle,
    feed: Feed,
    status: KubernetesStatus,
    progress: watch::Sender<Progress>,
    quarantine: Quarantine,
    local_pods: LocalPods,
    /// Whether the cluster had a network policy at the last observation.
    had_policy: bool,
    routes_replies: bool,
    is_stale: bool,
    /// The pods whose addresses could not be announced.
    unannounced: BTreeSet<Name>,
    agent_socket: PathBuf,
    cni_conf_dir: PathBuf,
    cni_bin_dir: PathBuf,
    /// Whether the CNI configuration could be installed. None until that was tried.
    is_cni_installed: Option<bool>,
}

impl KubernetesSource {
    pub fn new(
        node: NodeName,
        options: &Options,
        config: &Config,
        api_server: String,
        client: Client,
        feed: Feed,
        progress: watch::Sender<Progress>,
    ) -> Self {
        Self {
            quarantine: Quarantine::new(node.clone()),
            local_pods: LocalPods::new(node.clone()),
            had_policy: false,
            routes_replies: false,
            is_stale: true,
            unannounced: BTreeSet::new(),
            node,
            client,
            runtime: Handle::current(),
            feed,
            status: KubernetesStatus {
                api_server,
                services_only: config.services_only,
                nodes: 0,
                services: 0,
            },
            progress,
            agent_socket: socket::path(&options.run_dir),
            cni_conf_dir: config.cni_conf_dir.clone(),
            cni_bin_dir: config.cni_bin_dir.clone(),
            is_cni_installed: None,
        }
    }

    /// A node without a pod CIDR may belong to a pod network that needs none. A node without an address must stay usable
    /// for the cloud controller, which gives it one. Any other node gets the plugin, if only to say why it refuses pods.
    fn wants_cni(&self, outcome: &Outcome<'_>) -> bool {
        let is_initialized = |node: &Node| !node.subnets.is_empty() && !node.address.is_unspecified();
        !self.status.services_only
            && outcome.cluster.node(&self.node).is_some_and(is_initialized)
            && outcome.failing_since.is_none()
    }

    fn install_cni(&mut self, outcome: &Outcome<'_>) {
        let result = cni::install_configuration(
            &self.cni_conf_dir,
            &self.cni_bin_dir,
            &self.agent_socket,
            Precedence::First,
        );
        self.is_cni_installed = Some(result.is_ok());
        if let Some(problem) = self.shadowed_configuration() {
            tracing::warn!("{problem}");
        }
        match result {
            Ok(()) if outcome.not_ready_reason.is_none() => tracing::info!("ready for workloads"),
            Ok(()) => {}
            Err(error) => {
                tracing::error!("runtimes will not find the CNI plugin; see --cni-conf-dir: {error:#}")
            }
        }
    }

    fn shadowed_configuration(&self) -> Option<Problem> {
        self.is_cni_installed.filter(|&is_installed| is_installed)?;
        let name = cni::preceding_configuration(&self.cni_conf_dir)?;
        let message =
            format!("the CNI configuration {name} comes before Selvedge's, so new pods get that one");
        Some(Problem::warning(Subject::Node(self.node.clone()), message))
    }

    /// None leaves the Node's condition as it is.
    fn readiness(&self, outcome: &Outcome<'_>) -> Option<Readiness> {
        let local = outcome.plan.local.as_ref()?;
        if self.status.services_only {
            return Some(Readiness::ServicesOnly);
        }
        self.is_cni_installed.filter(|&is_installed| is_installed)?;
        match (&local.overlay, &outcome.not_ready_reason) {
            (None, reason) => reason.clone().map(Readiness::Refusing),
            // A write that failed is retried, and is no reason to evict pods.
            (Some(_), Some(_)) => None,
            (Some(_), None) if outcome.is_taking_over => Some(Readiness::TakingOver),
            (Some(_), None) => Some(Readiness::Up),
        }
    }
}

impl Catalog for KubernetesSource {
    /// Another node's pod is known only while the cluster has a policy.
    fn workload_at(&self, address: IpAddr, cluster: &Cluster, local: &Workloads) -> Option<WorkloadName> {
        let followed = cluster.policy().owner(address).and_then(|(id, endpoint)| {
            let name = id.as_str().strip_prefix("pod ")?.split(' ').next()?;
            Some(pod_list::name_of(name, &endpoint.identity))
        });
        followed.or_else(|| {
            let (_, workload) = local.iter().find(|(_, workload)| workload.addresses.contains(&address))?;
            Some(pod_list::local(workload, &self.node).name)
        })
    }

    fn list_workloads(&self, query: WorkloadQuery, local: &Workloads, reply: SyncSender<WorkloadList>) {
        let local = local.iter().map(|(_, workload)| pod_list::local(workload, &self.node)).collect();
        let listing = pod_list::list(self.client.clone(), self.feed.clone(), query, local);
        self.runtime.spawn(async move { _ = reply.send(listing.await) });
    }
}

impl Source for KubernetesSource {
    /// Only says that the feed has something new. Changes merge there, so they never pile up in the agent's queue.
    type Event = ();

    fn handle(&mut self, (): ()) -> Update {
        let taken = self.feed.take();
        (self.status.nodes, self.status.services) = (taken.nodes, taken.services);
        let sync = SyncState {
            is_complete: taken.changes.is_some(),
            stale: taken.stale,
            not_ready: taken.not_ready,
        };
        self.local_pods.set_pods(taken.local_pods);
        (self.is_stale, self.unannounced) = (sync.stale.is_some(), taken.unannounced);
        let changes = taken.changes.unwrap_or_default();
        for change in &changes {
            self.quarantine.note_change(change);
        }
        self.quarantine.set_stale(sync.stale.is_some());
        Update {
            changes: Changes::Incremental(changes),
            sync: Some(sync),
            problems: Some(taken.problems),
            ..Update::default()
        }
    }

    fn observe(&mut self, node: Observation<'_>) -> Update {
        if node.interfaces_changed {
            _ = self.feed.read_interfaces();
        }
        if node.needs_address {
            self.quarantine.review(node.workloads, node.cluster);
        }
        let mut update = Update::default();
        let has_policy = node.cluster.policy().has_policies();
        let is_dirty = self.local_pods.take_dirty() || node.workloads.has_changed();
        if std::mem::replace(&mut self.had_policy, has_policy) != has_policy || has_policy && is_dirty {
            self.local_pods.adopt(node.workloads);
            let (changes, announcements) =
                self.local_pods.refresh(node.workloads.iter().filter(|_| has_policy));
            update.changes = Changes::Incremental(changes);
            self.feed.set_announcements(announcements);
        }
        // Waiting is of no use to a pod that cannot be announced.
        let awaited = self
            .local_pods
            .awaited
            .iter()
            .filter(|(_, pod)| !self.is_stale && !self.unannounced.contains(*pod));
        update.awaited = Some(awaited.map(|(id, _)| id.clone()).collect());
        update
    }

    fn report(&mut self, outcome: &Outcome<'_>) {
        if self.is_cni_installed.is_none() && self.wants_cni(outcome) {
            self.install_cni(outcome);
        }
        let (local, failing_since) = (outcome.plan.local.as_ref(), outcome.failing_since);
        // Without its overlay, a node would lose what a load balancer sent it.
        let is_complete = local.is_some_and(|local| local.overlay.is_some() || self.status.services_only);
        let reached = match (local, failing_since) {
            (Some(_), None) if is_complete => Progress::Complete,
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
        let serving = is_complete && reached.max(before) == Progress::Complete;
        self.routes_replies =
            self.routes_replies || failing_since.is_none() && outcome.plan.policy.judges_clients();
        send_if_changed(&self.feed.events, events::messages(outcome.problems, outcome.cluster, &self.node));
        let (routes_replies, readiness) = (self.routes_replies, self.readiness(outcome));
        self.feed.set_node_state(NodeState {
            serving,
            failing_since,
            routes_replies,
            encryption: outcome.encryption,
            readiness,
        });
    }

    fn inspect(&self, inquiry: Inquiry<'_>) {
        if let Inquiry::Status(status) = inquiry {
            status.kubernetes = Some(self.status.clone());
            status.problems.extend(self.shadowed_configuration());
        }
    }
}
