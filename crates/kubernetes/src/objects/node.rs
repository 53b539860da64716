//! A Node.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use selvedge_model::{Family, Subnet, Timestamp, Vxlan, unspecified};
use serde::{Deserialize, Serialize};

use super::{Identity, Kind, Metadata, range, unicast};

/// By which an agent says that it runs the overlay, and what its Node does not tell.
pub const ANNOTATION: &str = "selvedge/overlay";
pub const CONDITION: &str = "NetworkUnavailable";
/// The cluster autoscaler sets it before it takes a node away.
const DOOMED: &str = "ToBeDeletedByClusterAutoscaler";

#[derive(Deserialize)]
pub struct Node {
    metadata: Metadata<Labels, Annotations>,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
struct Labels {
    #[serde(rename = "topology.kubernetes.io/zone")]
    zone: Option<Arc<str>>,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "selvedge/overlay")]
    overlay: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "podCIDRs")]
    subnets: Vec<String>,
    taints: Vec<Taint>,
}

#[derive(Deserialize)]
struct Taint {
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<Address>,
    conditions: Vec<Condition>,
}

#[derive(Deserialize)]
struct Address {
    #[serde(rename = "type")]
    kind: String,
    address: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn is_ours(&self) -> bool {
        self.reason.starts_with("Selvedge")
    }
}

/// The value of the [`ANNOTATION`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Announcement {
    pub vxlan: Vxlan,
    pub mtu: u32,
    /// Only if it is not the Node's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub direct: Option<IpNet>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeDigest {
    pub created: Timestamp,
    /// IPv4 first.
    pub subnets: Vec<Subnet>,
    /// At most one for each family, IPv4 first.
    pub addresses: Vec<IpAddr>,
    /// All that it lists.
    pub aliases: Vec<IpAddr>,
    pub zone: Option<Arc<str>>,
    /// The error is why it cannot be read.
    pub announcement: Option<Result<Announcement, String>>,
    pub condition: Option<Condition>,
    /// Whether it is about to be taken away.
    pub is_leaving: bool,
}

impl Kind for Node {
    const PATH: &str = "/api/v1/nodes";
    const PLURAL: &str = "Nodes";
    type Digest = NodeDigest;

    fn digest(self) -> (Identity, NodeDigest) {
        let Self { metadata, spec, status } = self;
        let of_kind = |kind: &'static str| status.addresses.iter().filter(move |listed| listed.kind == kind);
        let listed = if of_kind("InternalIP").next().is_some() { "InternalIP" } else { "ExternalIP" };
        let listed: Vec<_> = of_kind(listed).filter_map(|listed| unicast(&listed.address).ok()).collect();
        let mut subnets: Vec<_> = spec.subnets.iter().filter_map(|text| range(text)).collect();
        subnets.sort();
        let announcement = |text: &String| serde_json::from_str(text).map_err(|why| why.to_string());
        let digest = NodeDigest {
            created: metadata.created(),
            subnets,
            addresses: [Family::V4, Family::V6]
                .into_iter()
                .filter_map(|family| family.pick(&listed))
                .collect(),
            aliases: status.addresses.iter().filter_map(|listed| unicast(&listed.address).ok()).collect(),
            zone: metadata.labels.zone.clone().filter(|zone| !zone.is_empty()),
            announcement: metadata.annotations.overlay.as_ref().map(announcement),
            condition: status.conditions.into_iter().find(|condition| condition.kind == CONDITION),
            is_leaving: metadata.deletion_timestamp.is_some()
                || spec.taints.iter().any(|taint| taint.key == DOOMED),
        };
        (metadata.identity(), digest)
    }
}

impl NodeDigest {
    pub fn node(&self, announcement: Option<Announcement>) -> selvedge_model::Node {
        let address = announcement.and_then(|it| it.address).or(self.addresses.first().copied());
        let address = address.unwrap_or(unspecified(Family::V4));
        // Until it says otherwise, it is taken to have room for any packet of ours.
        let mtu = announcement.map_or(u32::MAX, |it| it.mtu);
        selvedge_model::Node {
            direct: announcement.and_then(|it| it.direct),
            zone: self.zone.clone(),
            aliases: self.aliases.clone(),
            awaited: announcement.is_none(),
            ..selvedge_model::Node::new(self.created, self.subnets.clone(), address, mtu)
        }
    }
}
