//! The connections that a node has seen. The field names are the keys of `selvedge flows -o json`.

use std::net::{IpAddr, SocketAddr};

use selvedge_model::{NodeName, PolicyName, ServiceName, Timestamp, policy::Direction};
use serde::{Deserialize, Serialize};

use crate::WorkloadName;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct FlowQuery {
    /// The [`FlowReport::time`] of an earlier report, to get only what has changed since. Without it, the report also has
    /// the open connections that are older than the agent.
    pub after: Option<Timestamp>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FlowReport {
    pub node: NodeName,
    pub time: Timestamp,
    /// The time from which the node remembers every flow that it has counted.
    pub since: Timestamp,
    /// The connections that a flood has kept from being counted since the agent started.
    pub skipped: u64,
    pub last_skipped: Option<Timestamp>,
    pub flows: Vec<Flow>,
}

/// Connections that differ only in their time and their client's port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flow {
    /// The node that saw them.
    pub node: NodeName,
    pub first: Timestamp,
    pub last: Timestamp,
    /// Each packet of a connection that was not forwarded counts, because the client keeps trying.
    pub count: u64,
    #[serde(flatten)]
    pub connection: Connection,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Connection {
    pub client: End,
    /// The backend, if a service chose one.
    pub destination: End,
    /// A name such as `tcp` or `icmp`, or a number.
    pub protocol: String,
    pub port: Option<u16>,
    pub service: Option<ServiceName>,
    /// What the client called, if that was translated.
    pub frontend: Option<SocketAddr>,
    pub outcome: Outcome,
    pub reason: Option<String>,
    pub denial: Option<Denial>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct End {
    pub address: IpAddr,
    pub workload: Option<WorkloadName>,
    /// The node whose subnet has the address, or that has it itself.
    pub node: Option<NodeName>,
    pub is_node: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Forwarded,
    /// Policy only logs, so the connection was also forwarded.
    WouldBeDenied,
    /// By policy, by source ranges, or by the host's firewall.
    Denied,
    /// For want of a backend or of a service.
    Refused,
}

/// The part of a [`Decision`](selvedge_plan::policy::Decision) that programs need.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Denial {
    pub direction: Direction,
    pub policies: Vec<PolicyName>,
    pub rule: Option<String>,
}
