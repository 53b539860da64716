//! What the agent tells the adapter: its operator's choices, and how the node is.

use std::{net::IpAddr, str::FromStr, time::Instant};

use ipnet::IpNet;
use selvedge_model::{Invalid, NodeName, Subnet, Vxlan};

/// Where cloud load balancers ask whether a node may be sent traffic.
pub const HEALTH_PORT: u16 = 10256;

#[derive(Clone, Debug)]
pub struct Settings {
    pub node: NodeName,
    /// Whether another network carries the pods.
    pub services_only: bool,
    pub vxlan: Vxlan,
    /// Where pods have their addresses. If it is empty, in the nodes' `podCIDRs`.
    pub workloads: Vec<Subnet>,
    /// In place of the Node's own.
    pub address: Option<IpAddr>,
    pub direct_routing: bool,
    pub node_ports: NodePortAddresses,
    /// 0 for none.
    pub health_port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub enum NodePortAddresses {
    All,
    /// The Node's own, one for each family.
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

/// One of the machine's addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interface {
    /// The address itself, with the prefix length of its network.
    pub net: IpNet,
    pub mtu: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeState {
    /// Whether the kernel serves the cluster's Services.
    pub serving: bool,
    /// Since when it cannot be brought up to date.
    pub failing_since: Option<Instant>,
    /// None while there is nothing to tell the Node.
    pub readiness: Option<Readiness>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Readiness {
    /// The node has no overlay of ours, and is not meant to.
    ServicesOnly,
    Up,
    /// It takes pods, but still reaches some node through the former network.
    TakingOver,
    /// It refuses pods, for this reason.
    Refusing(String),
}
