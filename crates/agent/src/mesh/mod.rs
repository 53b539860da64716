//! Which node reaches which. Each agent [measures](survey) its own paths when it is asked at its [`endpoint`], and whoever
//! wants the whole [gathers](gather) from all of them. No server takes part.

mod endpoint;
mod gather;
mod survey;

use std::net::IpAddr;

use selvedge_model::{Capabilities, Family, NodeName};
use selvedge_plan::Plan;
use serde::{Deserialize, Serialize};

pub use self::{endpoint::Endpoint, gather::gather};

#[derive(Debug, Serialize)]
pub struct Mesh {
    /// By name.
    pub nodes: Vec<Row>,
    /// The networks that this says nothing of.
    pub unchecked: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub node: NodeName,
    /// Why it could not be asked. It then has no paths.
    pub error: Option<String>,
    pub paths: Vec<Path>,
}

/// To another node and back, in one family.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Path {
    pub to: NodeName,
    /// Its gateway.
    pub address: IpAddr,
    /// None if nothing came back.
    pub round_trip_microseconds: Option<u32>,
    pub mtu: u32,
    /// Whether a packet of that size came back. None if ICMP does not pass at all.
    pub full_size: Option<bool>,
}

/// The overlay, as one node has it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Roster {
    own: Member,
    peers: Vec<Member>,
    unchecked: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Member {
    node: NodeName,
    /// The first is where its endpoint is. Empty if another network still carries it.
    gateways: Vec<IpAddr>,
    mtu: u32,
}

impl Roster {
    /// None if the node has no part in an overlay.
    pub fn new(node: &NodeName, plan: &Plan) -> Option<Self> {
        let (local, place) = plan.local.as_ref().and_then(|local| Some((local, local.overlay.as_ref()?)))?;
        let peers = plan.peers.iter().map(|(node, peer)| {
            let shared =
                peer.subnets.iter().filter(|it| !peer.overlay_pending && place.subnet(it.family()).is_some());
            Member {
                node: node.clone(),
                gateways: shared.map(|it| it.gateway()).collect(),
                mtu: peer.mtu.unwrap_or(place.mtu),
            }
        });
        let own = Member {
            node: node.clone(),
            gateways: place.subnets.iter().map(|it| it.gateway()).collect(),
            mtu: place.mtu,
        };
        let mut unchecked = vec!["the links of workloads".to_owned()];
        match local.network.capabilities {
            Capabilities { overlay_joins_nodes_only: true, .. } => {
                unchecked.push("Swarm's own overlay networks, which `selvedge doctor` pings across".into())
            }
            Capabilities { coexists_with_pod_network: true, .. }
                if plan.peers.values().any(|peer| peer.overlay_pending) =>
            {
                unchecked.push("the pod network that still carries some nodes".into());
            }
            _ => {}
        }
        Some(Self { own, peers: peers.collect(), unchecked })
    }

    fn own_gateway(&self, towards: IpAddr) -> Option<IpAddr> {
        Family::of(towards).pick(&self.own.gateways)
    }
}

/// A connection carries one of each, as JSON that ends where its sender stops writing.
#[derive(Serialize, Deserialize)]
struct Question {
    /// Whose paths are wanted. A node passes the question on for one that the caller cannot reach.
    node: NodeName,
    may_pass_on: bool,
}

type Answer = Result<Vec<Path>, String>;
