//! The records that the store holds and the watch carries.

use std::{collections::BTreeMap, fmt, ops::Not};

use selvedge_model::{
    Node, NodeName, Origin, Service, ServiceName, ServiceSpec, Timestamp, Workload, WorkloadId,
};
use serde::{Deserialize, Serialize};

use crate::Fingerprint;

pub const LABELS: &str = "labels/";
pub const NODES: &str = "node/";
pub const SERVICES: &str = "service/";
pub const WORKLOADS: &str = "workload/";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    /// The value is a [`Network`](selvedge_model::Network).
    Network,
    /// The value lists the [`Candidate`]s for a service, oldest first.
    Labels(ServiceName),
    Node(NodeName),
    Service(ServiceName),
    Workload(NodeName, WorkloadId),
}

impl Key {
    /// None for a kind of record that this release does not know, or that is internal to the server.
    pub fn parse(key: &str) -> Option<Self> {
        let workload = || key.strip_prefix(WORKLOADS)?.split_once('/');
        ((key == "network").then_some(Self::Network))
            .or_else(|| key.strip_prefix(LABELS).map(|name| Self::Labels(ServiceName::new(name))))
            .or_else(|| key.strip_prefix(NODES).map(|name| Self::Node(NodeName::new(name))))
            .or_else(|| key.strip_prefix(SERVICES).map(|name| Self::Service(ServiceName::new(name))))
            .or_else(|| workload().map(|(node, id)| Self::Workload(NodeName::new(node), WorkloadId::new(id))))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Network => f.write_str("network"),
            Self::Labels(name) => write!(f, "{LABELS}{name}"),
            Self::Node(name) => write!(f, "{NODES}{name}"),
            Self::Service(name) => write!(f, "{SERVICES}{name}"),
            Self::Workload(node, id) => write!(f, "{WORKLOADS}{node}/{id}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub node: Node,
    /// The fingerprint of the only public key that may act as this node.
    pub key: Fingerprint,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub draining: bool,
    /// The last [`CountConnections`](crate::call::CountConnections) request for this node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<CountRecord>,
    /// False if the node's agent last connected as a release that ignores allow lists.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub enforces_policy: bool,
    /// False if the node's agent last connected as a release that ignores workloads' networks, or to such a server.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub isolates_networks: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CountRecord {
    pub number: u64,
    pub absent: Vec<NodeName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceRecord {
    pub created: Timestamp,
    /// The spec, with all of its virtual addresses filled in.
    pub spec: ServiceSpec,
    /// Whether the service comes from its first [`Candidate`], and not from a services file.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub by_labels: bool,
}

impl ServiceRecord {
    pub fn service(&self) -> Service {
        let mut service = self.spec.service(self.created);
        for port in &mut service.ports {
            if self.by_labels && port.origin == Origin::UserSpecified {
                port.origin = Origin::Labelled;
            }
        }
        service
    }
}

/// One definition of a service that containers' labels declare. Several may compete for the same name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidate {
    pub spec: ServiceSpec,
    /// On each node, the oldest container that declares this definition. Never empty.
    pub containers: BTreeMap<NodeName, String>,
    /// Why the service differs from this definition, if it does.
    #[serde(rename = "objection")]
    pub rejection: Option<String>,
    /// Whether the administrator deleted the service while these containers declared it. If so, they cannot recreate
    /// it.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub deleted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkloadRecord {
    /// The workload as its node reported it.
    pub workload: Workload,
    /// Whether an operator has drained the workload or its node.
    pub draining: bool,
    /// Whether the workload is draining only because its node is.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub with_node: bool,
}

impl WorkloadRecord {
    pub fn new(workload: Workload, is_drained_itself: bool, node_is_drained: bool) -> Self {
        Self {
            workload,
            draining: is_drained_itself || node_is_drained,
            with_node: node_is_drained && !is_drained_itself,
        }
    }

    pub fn is_drained_itself(&self) -> bool {
        self.draining && !self.with_node
    }

    /// Whether two records of one node are the same, or those of one container on several isolated networks.
    pub fn is_same_container(&self, other: &Self) -> bool {
        let (own, other) = (&self.workload, &other.workload);
        own.addresses == other.addresses
            || own.name == other.name
                && own.other_networks.contains(&other.network)
                && other.other_networks.contains(&own.network)
                && !own.networks().is_default()
    }

    /// Whether `word` is the workload's name, its id or one of its addresses.
    pub fn is_called(&self, id: &WorkloadId, word: &str) -> bool {
        self.workload.name == word
            || id.as_str() == word
            || word.parse().is_ok_and(|ip| self.workload.addresses.contains(&ip))
    }
}
