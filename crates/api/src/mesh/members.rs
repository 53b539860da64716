//! The nodes of the overlay, as one node knows them.

use std::{collections::BTreeMap, net::IpAddr};

use selvedge_model::{Family, NodeName, PublicKey, Subnet};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Members {
    pub node: NodeName,
    pub own: Member,
    pub peers: BTreeMap<NodeName, Member>,
    /// The networks that measuring the overlay says nothing about.
    pub unchecked: Vec<String>,
    /// Whether this node has lost contact with its control plane.
    #[serde(default)]
    pub is_stale: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    /// The agent listens at the first. Empty while another network still carries the node's traffic.
    pub gateways: Vec<IpAddr>,
    #[serde(default)]
    pub subnets: Vec<Subnet>,
    pub mtu: u32,
    /// None unless the traffic with this peer is encrypted.
    #[serde(default)]
    pub key: Option<PublicKey>,
}

impl Members {
    /// The peers, and then this node.
    pub fn iter(&self) -> impl Iterator<Item = (&NodeName, &Member)> {
        self.peers.iter().chain([(&self.node, &self.own)])
    }

    /// This node's gateway address in the family of `destination`.
    pub fn source_for(&self, destination: IpAddr) -> Option<IpAddr> {
        Family::of(destination).pick(&self.own.gateways)
    }
}
