//! The records that the store holds and the watch carries.

use std::fmt;

use selvedge_model::{Node, NodeName, ServiceName, ServiceSpec, Timestamp, Workload, WorkloadId};
use serde::{Deserialize, Serialize};

use crate::Fingerprint;

pub const NODES: &str = "node/";
pub const SERVICES: &str = "service/";
pub const WORKLOADS: &str = "workload/";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    /// Of a [`Network`](selvedge_model::Network).
    Network,
    Node(NodeName),
    Service(ServiceName),
    Workload(NodeName, WorkloadId),
}

impl Key {
    /// None for a kind of record that this release does not know, or that is the server's own business.
    pub fn parse(key: &str) -> Option<Self> {
        let workload = || key.strip_prefix(WORKLOADS)?.split_once('/');
        ((key == "network").then_some(Self::Network))
            .or_else(|| key.strip_prefix(NODES).map(|name| Self::Node(NodeName::new(name))))
            .or_else(|| key.strip_prefix(SERVICES).map(|name| Self::Service(ServiceName::new(name))))
            .or_else(|| workload().map(|(node, id)| Self::Workload(NodeName::new(node), WorkloadId::new(id))))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Network => f.write_str("network"),
            Self::Node(name) => write!(f, "{NODES}{name}"),
            Self::Service(name) => write!(f, "{SERVICES}{name}"),
            Self::Workload(node, id) => write!(f, "{WORKLOADS}{node}/{id}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub node: Node,
    /// Of the one public key that may speak for it.
    pub key: Fingerprint,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceRecord {
    pub created: Timestamp,
    /// With all of its addresses filled in.
    pub spec: ServiceSpec,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkloadRecord {
    /// As its node reported it.
    pub workload: Workload,
    /// As an operator set it.
    pub draining: bool,
}
