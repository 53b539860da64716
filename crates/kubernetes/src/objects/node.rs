//! Parses a Node, including the annotation and the condition that Selvedge writes on it.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use selvedge_model::{
    Encryption, Family, Networks, NodeName, Subnet, Timestamp, Vxlan,
    policy::{self, Endpoint, Labels},
    unspecified,
};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::{Identity, Kind, LabelMap, Metadata, parse_cidr, parse_unicast};

/// An agent sets this annotation to say that it runs the overlay, and to publish settings that a Node has no field for.
pub const ANNOTATION: &str = "selvedge/overlay";
pub const CONDITION: &str = "NetworkUnavailable";
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// The taint that the cluster autoscaler sets before it deletes a node.
const AUTOSCALER_DELETION_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

#[derive(Serialize, Deserialize)]
pub struct Node {
    metadata: Metadata<LabelMap, Annotations>,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Serialize, Deserialize)]
struct Annotations {
    #[serde(rename = "selvedge/overlay")]
    overlay: Option<String>,
    #[serde(rename = "selvedge/address")]
    address: Option<String>,
    #[serde(rename = "flannel.alpha.coreos.com/public-ip-overwrite")]
    flannel_address: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "podCIDRs")]
    subnets: Vec<String>,
    taints: Vec<Taint>,
}

#[derive(Serialize, Deserialize)]
struct Taint {
    key: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<Address>,
    conditions: Vec<Condition>,
}

#[derive(Serialize, Deserialize)]
struct Address {
    #[serde(rename = "type")]
    kind: String,
    address: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
pub struct OverlayAnnotation {
    pub vxlan: Vxlan,
    pub mtu: u32,
    /// Set only if it differs from the Node's address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub direct: Option<IpNet>,
    /// See [`Node::routes_replies`](selvedge_model::Node::routes_replies).
    #[serde(default, rename = "routesReplies", skip_serializing_if = "std::ops::Not::not")]
    pub routes_replies: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption: Option<Encryption>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeInfo {
    pub created: Timestamp,
    /// IPv4 first.
    pub subnets: Vec<Subnet>,
    /// At most one for each family, IPv4 first.
    pub addresses: Vec<IpAddr>,
    /// Whether those are ExternalIPs, for lack of an InternalIP.
    pub is_external: bool,
    /// The address that an annotation gives, or why that cannot be used.
    pub annotated_address: Option<Result<IpAddr, String>>,
    /// Every IP address in the Node's status.
    pub aliases: Vec<IpAddr>,
    pub zone: Option<Arc<str>>,
    pub labels: Labels,
    /// None if the Node has no such annotation, and an error if the annotation cannot be parsed.
    pub overlay: Option<Result<OverlayAnnotation, String>>,
    pub condition: Option<Condition>,
    /// Whether the Node is being deleted, or the autoscaler is about to delete it.
    pub is_leaving: bool,
}

impl Kind for Node {
    const PATH: &str = "/api/v1/nodes";
    const PLURAL: &str = "Nodes";
    type Info = NodeInfo;

    fn fields_in_use(&self) -> Option<Box<RawValue>> {
        to_raw_value(self).ok()
    }

    fn into_info(self) -> (Identity, NodeInfo) {
        let Self { metadata, spec, status } = self;
        let of_kind = |kind: &'static str| status.addresses.iter().filter(move |listed| listed.kind == kind);
        let is_external = of_kind("InternalIP").next().is_none();
        let listed = if is_external { "ExternalIP" } else { "InternalIP" };
        let Annotations { address, flannel_address, .. } = &metadata.annotations;
        let listed: Vec<_> =
            of_kind(listed).filter_map(|listed| parse_unicast(&listed.address).ok()).collect();
        let mut subnets: Vec<_> = spec.subnets.iter().filter_map(|text| parse_cidr(text)).collect();
        subnets.sort();
        let overlay = |text: &String| serde_json::from_str(text).map_err(|error| error.to_string());
        let info = NodeInfo {
            created: metadata.created(),
            subnets,
            addresses: [Family::V4, Family::V6]
                .into_iter()
                .filter_map(|family| family.pick(&listed))
                .collect(),
            is_external,
            annotated_address: address
                .as_ref()
                .or(flannel_address.as_ref())
                .map(|text| parse_unicast(text.trim())),
            aliases: status
                .addresses
                .iter()
                .filter_map(|listed| parse_unicast(&listed.address).ok())
                .collect(),
            zone: metadata
                .labels
                .get(ZONE_LABEL)
                .filter(|zone| !zone.is_empty())
                .map(|zone| zone.as_str().into()),
            labels: metadata.labels.iter().collect(),
            overlay: metadata.annotations.overlay.as_ref().map(overlay),
            condition: status.conditions.into_iter().find(|condition| condition.kind == CONDITION),
            is_leaving: metadata.deletion_timestamp.is_some()
                || spec.taints.iter().any(|taint| taint.key == AUTOSCALER_DELETION_TAINT),
        };
        (metadata.identity(), info)
    }
}

impl NodeInfo {
    /// A node also has the gateway of each of its subnets, and under flannel the subnet's first address.
    pub fn endpoint(&self, node: NodeName) -> Endpoint {
        let in_subnets = self.subnets.iter().flat_map(|subnet| [subnet.net().network(), subnet.gateway()]);
        Endpoint {
            node,
            addresses: self.aliases.iter().copied().chain(in_subnets).collect(),
            is_attached: false,
            siblings: Vec::new(),
            since: self.created,
            networks: Networks::default(),
            identity: policy::Identity::Node { labels: self.labels.clone() },
        }
    }

    pub fn node(&self, overlay: Option<OverlayAnnotation>) -> selvedge_model::Node {
        let address = overlay.and_then(|overlay| overlay.address).or(self.addresses.first().copied());
        let address = address.unwrap_or(unspecified(Family::V4));
        // Until a node publishes its MTU, it is assumed to accept any packet that this node can send.
        let mtu = overlay.map_or(u32::MAX, |overlay| overlay.mtu);
        selvedge_model::Node {
            direct: overlay.and_then(|overlay| overlay.direct),
            zone: self.zone.clone(),
            aliases: self.aliases.clone(),
            overlay_pending: overlay.is_none(),
            encryption: self.overlay.iter().flatten().find_map(|stored| stored.encryption),
            routes_replies: overlay.is_some_and(|overlay| overlay.routes_replies),
            ..selvedge_model::Node::new(self.created, self.subnets.clone(), address, mtu)
        }
    }
}
