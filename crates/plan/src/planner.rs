//! Keeps a node's plan up to date with the cluster, replanning only what a change affects.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    hash::Hash,
    sync::Arc,
};

use selvedge_model::{Cluster, Frontend, NodeName, Problem, Scope, Subject, Subnet};

use crate::{
    FrontendPlan, Listeners, Local, Peer,
    frontend::FrontendPlanner,
    overlay,
    policy::{PolicyDelta, PolicyPlan, PolicyPlanner},
};

/// If `local` is None, the node takes no part in the cluster, and the other fields are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub local: Option<Local>,
    pub peers: HashMap<NodeName, Peer>,
    pub frontends: HashMap<Frontend, Arc<FrontendPlan>>,
    pub policy: PolicyPlan,
}

impl Plan {
    /// The address ranges of the cluster's workloads. No two overlap.
    pub fn workloads(&self) -> impl Iterator<Item = Subnet> {
        self.local.iter().flat_map(|local| {
            local
                .workloads
                .iter()
                .chain(self.peers.values().flat_map(|peer| local.workloads_of(peer)))
                .copied()
        })
    }
}

/// The keys of a [`Plan`] whose values were changed, added or removed.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Delta {
    pub local: bool,
    pub peers: Vec<NodeName>,
    pub frontends: Vec<Frontend>,
    /// Empty if `local` has changed, which replaces the whole policy plan.
    pub policy: PolicyDelta,
}

#[derive(Debug)]
pub struct Planner {
    node: NodeName,
    cluster: Cluster,
    listeners: Listeners,
    plan: Plan,
    policy: PolicyPlanner,

    node_problems: HashMap<NodeName, Problem>,
    frontend_problems: HashMap<Frontend, Vec<Problem>>,
    /// The frontends that would yield to a host process, keyed by their port at any address.
    yielding: HashMap<Frontend, HashSet<Frontend>>,
    /// Frontends to replan because the host's listeners on their port have changed.
    listeners_changed: HashSet<Frontend>,
}

impl Planner {
    pub fn new(node: NodeName) -> Self {
        Self {
            policy: PolicyPlanner::new(node.clone(), Vec::new()),
            node,
            cluster: Cluster::default(),
            listeners: Listeners::default(),
            plan: Plan::default(),
            node_problems: HashMap::new(),
            frontend_problems: HashMap::new(),
            yielding: HashMap::new(),
            listeners_changed: HashSet::new(),
        }
    }

    pub fn node(&self) -> &NodeName {
        &self.node
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub fn cluster_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }

    /// The plan as of the last [`replan`](Self::replan).
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn problems(&self) -> BTreeSet<&Problem> {
        let of_frontends = self.frontend_problems.values().flatten();
        self.node_problems.values().chain(of_frontends).chain(self.policy.problems()).collect()
    }

    pub(crate) fn policy_planner(&self) -> &PolicyPlanner {
        &self.policy
    }

    /// Whether the host's listeners can affect the present plan.
    pub fn depends_on_listeners(&self) -> bool {
        !self.yielding.is_empty()
    }

    /// Whether the next [`replan`](Self::replan) will open a port of the node that it has not yet checked
    /// against the host's listeners.
    pub fn has_new_ports(&self) -> bool {
        let is_known = |frontend: &Frontend| self.yielding.contains_key(&frontend.at_any_address());
        self.cluster.dirty_frontends().any(|frontend| !is_known(frontend) && yields(&self.cluster, frontend))
    }

    /// Whether a frontend of the present plan would yield to a host process that listened on its port.
    pub fn yields_to_listeners(&self, frontend: Frontend) -> bool {
        self.yielding.get(&frontend.at_any_address()).is_some_and(|all| all.contains(&frontend))
    }

    pub fn set_listeners(&mut self, listeners: Listeners) {
        for port in listeners.differences(&self.listeners) {
            self.listeners_changed.extend(self.yielding.get(&port).into_iter().flatten());
        }
        self.listeners = listeners;
    }

    pub fn replan(&mut self) -> Delta {
        let mut dirty = self.cluster.take_dirty();
        dirty.frontends.extend(self.listeners_changed.drain());
        let mut delta = Delta::default();

        let is_first = self.plan.local.is_none() && !self.node_problems.contains_key(&self.node);
        if is_first || dirty.network || dirty.nodes.contains(&self.node) {
            let (local, error) = overlay::local(&self.cluster, &self.node);
            set(&mut self.node_problems, &self.node, node_problem(&self.node, error.as_ref()));
            delta.local = self.plan.local != local;
            self.plan.local = local;
            dirty.nodes.extend(self.cluster.nodes().map(|(name, _)| name.clone()));
            dirty.nodes.remove(&self.node);
        }
        if delta.local {
            let ports = self.cluster.services().flat_map(|(_, service)| &service.ports);
            dirty.frontends.extend(ports.map(|port| port.frontend));
        }

        delta.peers = dirty.nodes.into_iter().filter(|name| self.replan_peer(name)).collect();
        delta.frontends = self.replan_frontends(dirty.frontends);
        if delta.local {
            self.restart_policy();
        } else if self.has_policy() {
            delta.policy = self.policy.replan(self.cluster.policy(), dirty.policy, &mut self.plan.policy);
        }
        delta
    }

    fn has_policy(&self) -> bool {
        self.plan.local.as_ref().is_some_and(|local| local.has_policy)
    }

    fn restart_policy(&mut self) {
        let workloads = self.plan.local.iter().flat_map(|local| local.workloads.clone()).collect();
        self.policy = PolicyPlanner::new(self.node.clone(), workloads);
        self.plan.policy = PolicyPlan::default();
        if self.has_policy() {
            for frontend_plan in self.plan.frontends.values() {
                self.policy.replace_frontend(None, Some(frontend_plan));
            }
            let state = self.cluster.policy();
            self.policy.replan(state, state.all_dirty(), &mut self.plan.policy);
        }
    }

    fn replan_peer(&mut self, name: &NodeName) -> bool {
        let peer = match (&self.plan.local, self.cluster.node(&self.node), self.cluster.node(name)) {
            (Some(local), Some(me), Some(node)) => {
                Some(overlay::peer(&self.cluster, &local.network, me, name, node))
            }
            _ => None,
        };
        set(
            &mut self.node_problems,
            name,
            node_problem(name, peer.as_ref().and_then(|peer| peer.as_ref().err())),
        );
        set(&mut self.plan.peers, name, peer.and_then(Result::ok))
    }

    fn replan_frontends(&mut self, frontends: HashSet<Frontend>) -> Vec<Frontend> {
        let has_policy = self.has_policy();
        let Plan { local, frontends: planned, .. } = &mut self.plan;
        let mut planner = local
            .as_ref()
            .map(|local| FrontendPlanner::new(&self.cluster, &self.node, local, &self.listeners));
        let mut changed = Vec::new();
        for frontend in frontends {
            let mut problems = Vec::new();
            let frontend_plan = planner.as_mut().and_then(|planner| planner.plan(frontend, &mut problems));
            if has_policy {
                self.policy
                    .replace_frontend(planned.get(&frontend).map(|old| &**old), frontend_plan.as_ref());
            }
            if set(planned, &frontend, frontend_plan.map(Arc::new)) {
                changed.push(frontend);
            }
            set(
                &mut self.frontend_problems,
                &frontend,
                Some(problems).filter(|problems| !problems.is_empty()),
            );

            let port = frontend.at_any_address();
            if yields(&self.cluster, &frontend) {
                self.yielding.entry(port).or_default().insert(frontend);
            } else if self.yielding.get_mut(&port).is_some_and(|all| all.remove(&frontend) && all.is_empty())
            {
                self.yielding.remove(&port);
            }
        }
        changed
    }
}

/// Whether a frontend would yield to a host process that listened on its port.
fn yields(cluster: &Cluster, frontend: &Frontend) -> bool {
    cluster
        .claims(frontend)
        .next()
        .is_some_and(|(.., port)| port.scope == Scope::Published { take_over: false })
}

fn node_problem(name: &NodeName, reason: Option<&String>) -> Option<Problem> {
    reason.map(|reason| Problem::error(Subject::Node(name.clone()), reason))
}

/// Sets or removes an entry, and returns whether the map changed.
fn set<K: Clone + Hash + Eq, V: PartialEq>(map: &mut HashMap<K, V>, key: &K, value: Option<V>) -> bool {
    if map.get(key) == value.as_ref() {
        return false;
    }
    match value {
        Some(value) => map.insert(key.clone(), value),
        None => map.remove(key),
    };
    true
}
