//! What managers tell agents. Each record is JSON under a key, as in the [watch](selvedge_protocol::Update).

use std::{fmt, net::IpAddr, sync::Arc};

use selvedge_model::{Node, NodeName, Protocol, Subnet, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    heartbeat::{FirewallConflict, TaskReport},
    objects::Labels,
};

/// Of a service, a task or a network.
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
    /// What nodes' subnets are cut from.
    pub range: Subnet,
    /// Swarm's own, for VXLAN. Firewalls already let it through.
    pub port: u16,
    pub ingress: Option<Id>,
    pub ingress_is_encrypted: bool,
    /// For the services that do not have these labels themselves.
    pub defaults: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub hostname: String,
    /// Where it is reached, if it is a manager.
    pub manager: Option<IpAddr>,
    /// None until its agent has called and has a subnet.
    pub node: Option<Node>,
    /// Whether its agent has lately said that it serves.
    pub is_present: bool,
    #[serde(rename = "hazards")]
    pub firewall_conflicts: Vec<FirewallConflict>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceRecord {
    pub name: String,
    pub created: Timestamp,
    /// Only ours.
    pub labels: Labels,
    /// Ours among those of its containers, where a stack file's `labels:` puts them.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub container_labels: Labels,
    /// Those in ingress mode.
    pub ports: Vec<PublishedPort>,
    /// Those in host mode. The published number is 0 where each node picks its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub host_ports: Vec<PublishedPort>,
    /// Its virtual address on each network.
    pub addresses: Vec<(Id, IpAddr)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PublishedPort {
    pub protocol: Protocol,
    pub published: u16,
    pub target: u16,
}

/// Only a task that runs has one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskRecord {
    pub service: Id,
    pub node: NodeName,
    /// Whether Swarm is about to stop it.
    pub is_unwanted: bool,
    /// Whether it is on the ingress network. One from before its service published a port is not.
    pub is_published: bool,
    /// On each other network.
    pub addresses: Vec<(Id, IpAddr)>,
    /// Its service's when it started, if they have changed since. It listens on those targets until it is replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_ports: Option<Vec<PublishedPort>>,
    #[serde(flatten)]
    pub report: TaskReport,
}

impl TaskRecord {
    /// Where it listens for one of its service's ports.
    pub fn target(&self, port: &PublishedPort) -> u16 {
        let is_same =
            |former: &&PublishedPort| (former.protocol, former.published) == (port.protocol, port.published);
        self.former_ports.iter().flatten().find(is_same).unwrap_or(port).target
    }
}
