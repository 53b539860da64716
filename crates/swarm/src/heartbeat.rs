//! What each node's agent sends to every manager. This is a wire format between agents of different releases.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use selvedge_model::{Encryption, Protocol, Underlay};
use serde::{Deserialize, Serialize};

/// The calls that a manager serves. The reply is `Result<(), Refusal>`.
#[derive(Serialize, Deserialize)]
pub enum Request {
    #[serde(rename = "attendance")]
    Heartbeat(NodeHeartbeat),
}

/// The current state of one node. Managers keep heartbeats in memory only.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeHeartbeat {
    pub underlay: Underlay,
    pub aliases: Vec<IpAddr>,
    /// It counts only while the node is serving.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Encryption>,
    /// Whether the node's kernel accepts the connections that other nodes relay to its tasks.
    pub is_serving: bool,
    /// Whether the agent is starting, while the previous agent's table still accepts relayed connections.
    pub is_resuming: bool,
    /// The tasks whose containers are running and healthy, by id.
    pub tasks: BTreeMap<Arc<str>, TaskReport>,
    #[serde(rename = "hazards")]
    pub firewall_conflicts: Vec<FirewallConflict>,
}

/// The facts about a task that only its own node knows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskReport {
    /// Whether the container was told to stop or dockerd has stopped, regardless of Swarm's desired state.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_stopping: bool,
    /// Whether the container has no address on Docker's bridge, which is where published ports lead.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_off_bridge: bool,
    /// The ports on which the container listens, but not at its bridge address.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub bound_elsewhere: BTreeSet<(Protocol, u16)>,
}

/// An operator's firewall rule that would treat packets differently if Selvedge translated them. Selvedge leaves
/// the ports that such a rule covers to Swarm.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FirewallConflict {
    /// None means every protocol.
    pub protocol: Option<Protocol>,
    /// The first and last port of each range. None means every port.
    pub ports: Option<Vec<(u16, u16)>>,
    pub rule: String,
}

impl FirewallConflict {
    pub fn covers(&self, protocol: Protocol, port: u16) -> bool {
        self.protocol.is_none_or(|covered| covered == protocol)
            && self
                .ports
                .as_ref()
                .is_none_or(|ranges| ranges.iter().any(|&(first, last)| (first..=last).contains(&port)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json, to_value};

    use super::*;

    #[test]
    fn a_heartbeat_has_the_released_wire_format() {
        let released = json!({ "attendance": {
            "underlay": { "address": "192.0.2.1", "mtu": 1500, "direct": null },
            "aliases": [],
            "is_serving": true,
            "is_resuming": false,
            "tasks": { "task": { "is_stopping": true } },
            "hazards": [{ "protocol": null, "ports": [[80, 81]], "rule": "-j DROP" }],
        }});
        assert_eq!(to_value(from_value::<Request>(released.clone()).unwrap()).unwrap(), released);
    }
}
