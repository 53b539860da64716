//! The records that managers send to agents. Each is a JSON value under a key, as in the
//! [watch](selvedge_protocol::Update).

use std::{fmt, net::IpAddr, sync::Arc};

use selvedge_model::{Node, NodeName, Protocol, Subnet, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    heartbeat::{FirewallConflict, TaskReport},
    objects::Labels,
};

/// The Swarm id of a service, a task or a network.
pub type Id = Arc<str>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    Swarm,
    Node(NodeName),
    Service(Id),
    Task(Id),
}

impl Key {
    /// None for a kind of record that this release does not know.
    pub fn parse(key: &str) -> Option<Self> {
        match key.split_once('/') {
            None => (key == "swarm").then_some(Self::Swarm),
            Some(("node", id)) => Some(Self::Node(NodeName::new(id))),
            Some(("service", id)) => Some(Self::Service(id.into())),
            Some(("task", id)) => Some(Self::Task(id.into())),
            Some(_) => None,
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Swarm => f.write_str("swarm"),
            Self::Node(id) => write!(f, "node/{id}"),
            Self::Service(id) => write!(f, "service/{id}"),
            Self::Task(id) => write!(f, "task/{id}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SwarmRecord {
    /// The range from which the nodes' subnets are allocated.
    pub range: Subnet,
    /// Swarm's VXLAN port. Selvedge uses the same one, because firewalls already allow it.
    pub port: u16,
    pub ingress: Option<Id>,
    pub ingress_is_encrypted: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ingress_vni: Option<u32>,
    /// Default labels, for services that do not set them.
    pub defaults: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub hostname: String,
    /// The node's manager address, if it is a manager.
    pub manager: Option<IpAddr>,
    /// None until the node's agent has sent a heartbeat and has been assigned a subnet.
    pub node: Option<Node>,
    /// Whether a recent heartbeat from the node's agent said that it is serving.
    pub is_present: bool,
    #[serde(rename = "hazards")]
    pub firewall_conflicts: Vec<FirewallConflict>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceRecord {
    pub name: String,
    pub created: Timestamp,
    /// Only the `selvedge.*` labels, and likely misspellings of them.
    pub labels: Labels,
    /// The same selection from the container labels, which is where `labels:` in a stack file puts them.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub container_labels: Labels,
    /// The ports that are published in ingress mode.
    pub ports: Vec<PublishedPort>,
    /// The ports that are published in host mode. The published port is 0 if each node picks its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub host_ports: Vec<PublishedPort>,
    /// The service's virtual address on each network.
    pub addresses: Vec<(Id, IpAddr)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PublishedPort {
    pub protocol: Protocol,
    pub published: u16,
    pub target: u16,
}

/// Exists only for a running task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskRecord {
    pub service: Id,
    pub node: NodeName,
    /// Whether Swarm is about to stop the task.
    pub is_unwanted: bool,
    /// Whether the task is on the ingress network. A task that started before its service published any port is not.
    pub is_published: bool,
    /// The task's address on each network other than ingress.
    pub addresses: Vec<(Id, IpAddr)>,
    /// The service's ports when the task started, if they have changed since. The task listens on the old target ports
    /// until it is replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_ports: Option<Vec<PublishedPort>>,
    #[serde(flatten)]
    pub report: TaskReport,
}

impl TaskRecord {
    /// The port on which the task listens for one of its service's published ports.
    pub fn target(&self, port: &PublishedPort) -> u16 {
        let is_same =
            |former: &&PublishedPort| (former.protocol, former.published) == (port.protocol, port.published);
        self.former_ports.iter().flatten().find(is_same).unwrap_or(port).target
    }
}
