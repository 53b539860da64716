//! A machine of the cluster.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Subnet, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub created: Timestamp,
    /// Where its workloads get their addresses: one subnet for each family, IPv4 first.
    pub subnets: Vec<Subnet>,
    /// Where the other nodes reach it on the underlay. Unspecified while that is not known.
    pub address: IpAddr,
    /// Of the interface that has `address`.
    pub mtu: u32,
    /// The network of that interface, if the node exchanges packets unencapsulated with peers on it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub direct: Option<IpNet>,
    /// What backends' [`Hints`](crate::Hints) call the part of the cluster that it is in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<Arc<str>>,
    /// Whether it has yet to say that it runs the overlay. Another network may carry its workloads until then.
    #[serde(rename = "awaited", default, skip_serializing_if = "std::ops::Not::not")]
    pub overlay_pending: bool,
    /// The other addresses that it may call from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<IpAddr>,
    /// Other software's networks on it, whose containers answer through it. Only the node itself knows these.
    #[serde(skip)]
    pub attached: Vec<Subnet>,
}

/// Tells a node from the others in few bits, with no word from anyone. Nodes whose subnets come from one run of 8,192
/// all have their own.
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
            attached: Vec::new(),
        }
    }

    /// The last bits of its first subnet's prefix.
    pub(crate) fn number(&self) -> Option<NodeNumber> {
        let net = self.subnets.first()?.net();
        let bits = match net.addr() {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        let prefix = bits.unbounded_shr((net.max_prefix_len() - net.prefix_len()).into());
        Some(NodeNumber((prefix % (1 << NodeNumber::BITS)) as u16))
    }
    /// Whether the two route to each other without encapsulation. The answer is the same on both, so a
    /// reply always takes the path of its request.
    pub fn is_direct_to(&self, other: &Self) -> bool {
        let offers = |a: &Self, b: &Self| a.direct.is_some_and(|link| link.contains(&b.address));
        offers(self, other) && offers(other, self)
    }
}
