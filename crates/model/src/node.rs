//! A machine of the cluster.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Encryption, Subnet, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub created: Timestamp,
    /// The subnets from which the node's workloads get addresses: one for each family, IPv4 first.
    pub subnets: Vec<Subnet>,
    /// The address at which other nodes reach this one. Behind NAT, none of its links has it. It is the unspecified address while unknown.
    pub address: IpAddr,
    /// The MTU of the interface that has `address`.
    pub mtu: u32,
    /// The network of that interface, if the node exchanges packets unencapsulated with peers on it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub direct: Option<IpNet>,
    /// The topology zone that backends' [`Hints`](crate::Hints) refer to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<Arc<str>>,
    /// Whether the node has not yet announced that it runs the overlay. Until then another network may carry its
    /// workloads' traffic.
    #[serde(rename = "awaited", default, skip_serializing_if = "std::ops::Not::not")]
    pub overlay_pending: bool,
    /// The other source addresses that the node's own connections may have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<IpAddr>,
    /// As the control plane has it, also for this node itself. So both nodes of a pair see a change at about the same time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Encryption>,
    /// Whether the node has announced that it sends replies back to the entry node for the sake of network policy, and not
    /// only for the services that ask for it.
    #[serde(skip)]
    pub routes_replies: bool,
    /// Other software's networks on this node, whose containers send their replies through it. Only the node itself
    /// knows these.
    #[serde(skip)]
    pub attached: Vec<Subnet>,
    /// The gateways of the node's default routes. Only the node itself knows these.
    #[serde(skip)]
    pub routers: Vec<IpAddr>,
}

/// A short identifier that every node derives from a node's subnet, without coordination. It is unique among nodes
/// whose subnets lie within 8,192 consecutive ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeNumber(u16);

impl NodeNumber {
    pub const BITS: u32 = 13;

    pub fn get(self) -> u16 {
        self.0
    }
}

impl Node {
    pub fn new(created: Timestamp, subnets: Vec<Subnet>, address: IpAddr, mtu: u32) -> Self {
        Self {
            created,
            subnets,
            address,
            mtu,
            direct: None,
            zone: None,
            overlay_pending: false,
            aliases: Vec::new(),
            encryption: None,
            routes_replies: false,
            attached: Vec::new(),
            routers: Vec::new(),
        }
    }

    /// The last bits of the prefix of the node's first subnet.
    pub(crate) fn number(&self) -> Option<NodeNumber> {
        let net = self.subnets.first()?.net();
        let bits = match net.addr() {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        let prefix = bits.unbounded_shr((net.max_prefix_len() - net.prefix_len()).into());
        Some(NodeNumber((prefix % (1 << NodeNumber::BITS)) as u16))
    }
    /// Whether the two nodes route to each other without encapsulation. The relation is symmetric, so a reply always
    /// takes the path of its request.
    pub fn is_direct_to(&self, other: &Self) -> bool {
        let offers = |a: &Self, b: &Self| a.direct.is_some_and(|link| link.contains(&b.address));
        offers(self, other) && offers(other, self)
    }
}

/// How a node is attached to the underlay network. The fields are those of [`Node`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Underlay {
    pub address: IpAddr,
    pub mtu: u32,
    pub direct: Option<IpNet>,
}
