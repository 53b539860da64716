//! An agent's status. The field names are the keys of `selvedge status -o json`.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use selvedge_model::{FastPathStatus, NodeName, Problem, PublicKey, Repairs, Severity, Subject, Subnet};
use serde::{Deserialize, Serialize};

use crate::Hostnames;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub node: NodeName,
    pub version: String,
    /// Why the agent is not connected to its control plane, if it is not. It then serves the last state that it received.
    pub stale: Option<String>,
    /// Whether the agent still lacks the state that it needs to program the kernel.
    pub starting: bool,
    /// How long the agent has been disconnected.
    pub stale_seconds: Option<u64>,
    /// The last revision that the agent received.
    pub revision: Option<u64>,
    /// The last revision that is in effect in the kernel.
    pub applied_revision: Option<u64>,
    pub address: Option<IpAddr>,
    pub subnets: Vec<Subnet>,
    /// The cluster's workload and service ranges.
    pub ranges: Vec<Subnet>,
    pub mtu: Option<u32>,
    pub peers: usize,
    /// How many of `peers` are reached without encapsulation.
    pub direct_peers: usize,
    pub frontends: usize,
    pub workloads: usize,
    /// How often the agent has read everything back from the kernel since it started.
    pub full_checks: u64,
    /// How often it has searched conntrack for stale flows.
    #[serde(default)]
    pub conntrack_scans: u64,
    /// What the agent has repaired since it started, after other programs changed it.
    pub repairs: Repairs,
    /// The peers that do not answer probes.
    pub unreachable: BTreeSet<NodeName>,
    /// Whether the host's firewall drops the cluster's traffic. A warning names the chain.
    #[serde(default)]
    pub blocked_by_firewall: bool,
    /// Whether the agent cannot tell if it does. A warning says why.
    #[serde(default)]
    pub firewall_unchecked: bool,
    #[serde(default)]
    pub fast_path: FastPathStatus,
    /// None while no node requires encryption.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption: Option<EncryptionStatus>,
    /// None while the cluster has no network policy, and no network but the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<PolicyStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<KubernetesStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swarm: Option<SwarmStatus>,
    /// By the flag's name. A flag whose default the agent has to work out is missing.
    #[serde(default)]
    pub settings: BTreeMap<String, Setting>,
    pub problems: Vec<Problem>,
}

impl Status {
    /// The errors that make the node unhealthy. On Kubernetes, anyone may write a wrong Service or policy, which is not the
    /// node's fault.
    pub fn faults(&self) -> impl Iterator<Item = &Problem> {
        let errors = self.problems.iter().filter(|problem| problem.severity == Severity::Error);
        // Problems are sorted, so those of nodes are never the ones that overflow.
        let overflow = Problem::overflow(&self.node, Severity::Error);
        errors.filter(move |&problem| {
            self.kubernetes.is_none() || matches!(problem.subject, Subject::Node(_)) && *problem != overflow
        })
    }

    pub fn is_healthy(&self) -> bool {
        !self.starting && self.stale.is_none() && !self.blocked_by_firewall && self.faults().next().is_none()
    }

    pub fn hostnames(&self) -> Hostnames {
        self.swarm.as_ref().map(|swarm| swarm.hostnames.clone()).unwrap_or_default()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setting {
    pub value: String,
    pub source: SettingSource,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SettingSource {
    Flag,
    Environment,
    Default,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EncryptionStatus {
    /// Whether this node encrypts all of its traffic, and not only that with the peers that require it.
    pub required: bool,
    /// None if the node cannot encrypt.
    pub public_key: Option<PublicKey>,
    pub peers: BTreeMap<NodeName, PairEncryption>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PairEncryption {
    pub encrypted: bool,
    /// How long ago the last WireGuard handshake was, if there has been one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handshake_seconds: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PolicyStatus {
    pub policies: usize,
    /// The cluster's networks, not counting the default.
    #[serde(default)]
    pub networks: usize,
    /// Whether denied connections are let through, and only logged.
    pub log_only: bool,
    /// The addresses of this node's workloads that a policy or a network restricts.
    pub isolated_addresses: usize,
    /// The packets that were denied since the node's table was last built.
    pub denied_ingress: u64,
    pub denied_egress: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KubernetesStatus {
    pub api_server: String,
    pub services_only: bool,
    pub nodes: usize,
    pub services: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SwarmStatus {
    #[serde(flatten)]
    pub summary: SwarmSummary,
    /// The manager that the agent is connected to.
    pub manager: Option<IpAddr>,
    /// The number of overlay networks whose virtual addresses this node serves.
    pub networks: usize,
    /// The time left on the lease. At 0, new connections go to Swarm's own mesh.
    pub lease_seconds: u64,
    #[serde(default)]
    pub hostnames: Hostnames,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SwarmSummary {
    pub hostname: String,
    pub nodes: usize,
    /// How many of the nodes have an agent that is serving.
    pub agents: usize,
    pub services: usize,
    pub ports: usize,
    /// How many of the ports this node leaves to Swarm's own mesh.
    pub ports_with_swarm: usize,
}
