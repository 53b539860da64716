//! The cluster's objects as one agent knows them. The field names are the keys of `selvedge get -o json`.

use std::{collections::BTreeMap, net::IpAddr};

use selvedge_model::{BackendState, NodeName, PolicyName, Protocol, ServiceName, Subnet, Timestamp};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WorkloadQuery {
    pub namespace: Option<String>,
    /// As in [`WorkloadName`].
    pub name: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct WorkloadList {
    pub workloads: Vec<WorkloadSummary>,
    /// Why some may be missing.
    pub warning: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkloadName {
    /// `NAMESPACE/POD` on Kubernetes, `SERVICE.TASK` on Swarm, and otherwise the container's name.
    pub name: String,
    /// The Kubernetes namespace, or the Compose project.
    pub namespace: Option<String>,
    /// What it is a replica of: a service, or on Kubernetes an application.
    pub group: Option<String>,
}

impl WorkloadName {
    pub fn matches(&self, query: &WorkloadQuery) -> bool {
        query.name.as_ref().is_none_or(|name| *name == self.name)
            && query.namespace.as_ref().is_none_or(|wanted| self.namespace.as_ref() == Some(wanted))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkloadSummary {
    #[serde(flatten)]
    pub name: WorkloadName,
    pub node: NodeName,
    pub addresses: Vec<IpAddr>,
    /// Before this time, its addresses were another workload's or nobody's.
    pub since: Timestamp,
    /// Only a Pod has any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ServiceSummary {
    pub name: ServiceName,
    /// The virtual addresses first, and then those of load balancers.
    pub addresses: Vec<IpAddr>,
    /// The ports at those addresses. On Swarm there are none, because all ports are served.
    pub ports: Vec<(u16, Protocol)>,
    /// The ports on the nodes, each with the address that it is limited to, if any.
    pub published: Vec<(u16, Protocol, Option<IpAddr>)>,
    pub backends: BackendCounts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BackendCounts {
    pub ready: usize,
    pub draining: usize,
    pub down: usize,
}

impl BackendCounts {
    pub fn count(&mut self, state: BackendState) {
        *match state {
            BackendState::Ready => &mut self.ready,
            BackendState::Draining => &mut self.draining,
            BackendState::Down => &mut self.down,
        } += 1;
    }
}

impl FromIterator<BackendState> for BackendCounts {
    fn from_iter<I: IntoIterator<Item = BackendState>>(states: I) -> Self {
        let mut counts = Self::default();
        states.into_iter().for_each(|state| counts.count(state));
        counts
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeSummary {
    pub name: NodeName,
    /// `ready`, `absent` without an agent, `unreachable`, or `failing` if this node cannot use it.
    pub state: String,
    pub address: Option<IpAddr>,
    pub subnets: Vec<Subnet>,
    /// How this node reaches it: `vxlan`, `direct` or `wireguard`.
    pub routing: Option<String>,
}

/// A direction that is None is not restricted.
#[derive(Debug, Serialize, Deserialize)]
pub struct PolicySummary {
    pub name: PolicyName,
    pub selects: String,
    pub ingress: Option<Vec<String>>,
    pub egress: Option<Vec<String>>,
}
