//! The mirror's inputs from the agent: the operator's settings and the node's current state.

use std::{str::FromStr, time::Instant};

use selvedge_agent::underlay::Preferences;
use selvedge_model::{Invalid, NodeName, Subnet, Vxlan};

/// The port on which cloud load balancers check whether a node can receive traffic.
pub const HEALTH_PORT: u16 = 10256;

#[derive(Clone, Debug)]
pub struct Settings {
    pub node: NodeName,
    /// Whether another CNI plugin provides the pod network.
    pub services_only: bool,
    pub encrypts: bool,
    pub policy: PolicyMode,
    pub vxlan: Vxlan,
    /// The ranges of pod addresses. If empty, the nodes' `podCIDRs` are used.
    pub workloads: Vec<Subnet>,
    pub underlay: Preferences,
    pub node_ports: NodePortAddresses,
    /// 0 disables the node's health port.
    pub health_port: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PolicyMode {
    #[default]
    Enforce,
    /// A connection that network policy denies is logged, and then let through.
    LogOnly,
}

impl FromStr for PolicyMode {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().to_ascii_lowercase().as_str() {
            "enforce" => Ok(Self::Enforce),
            "log-only" => Ok(Self::LogOnly),
            _ => Err(Invalid("write \"enforce\" or \"log-only\"".into())),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum NodePortAddresses {
    All,
    /// The Node's primary addresses, one for each IP family.
    Primary,
    Within(Vec<Subnet>),
}

impl FromStr for NodePortAddresses {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().to_ascii_lowercase().as_str() {
            "" => Err(Invalid("it is empty; write \"all\", \"primary\" or address ranges".into())),
            "all" => Ok(Self::All),
            "primary" => Ok(Self::Primary),
            list => {
                list.split(',').map(|range| range.trim().parse()).collect::<Result<_, _>>().map(Self::Within)
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeState {
    /// Whether the kernel serves the cluster's Services.
    pub serving: bool,
    /// When kernel updates began to fail. None while they succeed.
    pub failing_since: Option<Instant>,
    /// Whether a policy has needed clients' addresses since the agent started. The kernel then has the routes for replies.
    pub routes_replies: bool,
    /// What the Node's annotation should say.
    pub encryption: Option<selvedge_model::Encryption>,
    /// None while there is nothing to report in the Node's condition.
    pub readiness: Option<Readiness>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Readiness {
    /// Selvedge serves only Services on this node, and runs no overlay.
    ServicesOnly,
    Up,
    /// The node accepts pods, but still reaches some other node through the previous pod network.
    TakingOver,
    /// The node refuses new pods, for the given reason.
    Refusing(String),
}
