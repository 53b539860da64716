//! Parses Pods and Namespaces, which only network policy needs.

use std::{net::IpAddr, sync::Arc};

use selvedge_model::{
    NamespaceName, Networks, NodeName, Protocol, Timestamp,
    policy::{self, Endpoint, Labels, NamedPort},
};
use serde::{Deserialize, Serialize};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::{Condition, Identity, Kind, LabelMap, Metadata, parse_unicast};

/// The type of the Pod condition whose message is an [`Announcement`].
const CONDITION: &str = "selvedge/addresses";

/// A pod's addresses as its node's agent has published them. The kubelet reports them only after the containers have
/// started, which is too late for their first connections.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Announcement {
    pub addresses: Vec<IpAddr>,
    pub since: Timestamp,
    /// What the kubelet had reported at the time. Once it reports any other addresses, the announcement is obsolete.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaces: Vec<IpAddr>,
}

impl Announcement {
    /// The patch for a Pod's status. The kubelet keeps conditions that are not its own, whereas it would erase `podIPs`.
    pub fn patch(&self, uid: &str) -> Value {
        let condition = json!({ "type": CONDITION, "status": "True", "message": json!(self).to_string() });
        json!({ "metadata": { "uid": uid }, "status": { "conditions": [condition] } })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct PodInfo {
    pub uid: String,
    /// For the mirror of a static pod, the UID by which the kubelet and the runtime know it.
    pub static_uid: Option<String>,
    /// The addresses that the kubelet has reported. Sorted, as are the endpoint's.
    pub reported: Vec<IpAddr>,
    pub endpoint: Arc<Endpoint>,
}

#[derive(Serialize, Deserialize)]
pub struct Pod {
    metadata: Metadata<LabelMap, Annotations>,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Serialize, Deserialize)]
struct Annotations {
    #[serde(rename = "kubernetes.io/config.mirror")]
    static_uid: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<NodeName>,
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    ports: Vec<ContainerPort>,
    restart_policy: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerPort {
    name: Option<Arc<str>>,
    container_port: u16,
    protocol: Option<Protocol>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Status {
    #[serde(rename = "podIPs")]
    addresses: Vec<PodIp>,
    conditions: Vec<Condition>,
}

#[derive(Serialize, Deserialize)]
struct PodIp {
    ip: String,
}

impl Kind for Pod {
    const PATH: &str = "/api/v1/pods";
    const PLURAL: &str = "Pods";
    /// A pod that has finished keeps reporting an address that is no longer its own.
    const FIELD_SELECTOR: Option<&str> = Some("status.phase!=Succeeded,status.phase!=Failed,spec.nodeName!=");
    /// None for a pod that has no network of its own.
    type Info = Option<PodInfo>;

    fn fields_in_use(&self) -> Option<Box<RawValue>> {
        to_raw_value(self).ok()
    }

    fn into_info(self) -> (Identity, Option<PodInfo>) {
        let Self { metadata, spec, status } = self;
        let Some(node) = spec.node_name.filter(|_| !spec.host_network) else {
            return (metadata.identity(), None);
        };
        let mut reported =
            Vec::from_iter(status.addresses.iter().filter_map(|listed| parse_unicast(&listed.ip).ok()));
        reported.sort();
        let condition = status.conditions.iter().find(|condition| condition.kind == CONDITION);
        let announced =
            condition.and_then(|condition| serde_json::from_str::<Announcement>(&condition.message).ok());
        let (addresses, since) = match announced {
            Some(Announcement { addresses, since, replaces })
                if reported == replaces || reported.iter().all(|address| addresses.contains(address)) =>
            {
                (addresses, since)
            }
            _ => (reported.clone(), metadata.created()),
        };

        let sidecars =
            spec.init_containers.into_iter().filter(|init| init.restart_policy.as_deref() == Some("Always"));
        let ports = spec.containers.into_iter().chain(sidecars).flat_map(|container| container.ports);
        let ports = ports.filter_map(|ContainerPort { name, container_port, protocol }| {
            Some(NamedPort {
                name: name?,
                protocol: protocol.unwrap_or(Protocol::Tcp),
                number: container_port,
            })
        });
        let mut ports = Vec::from_iter(ports);
        ports.shrink_to_fit();
        let identity = policy::Identity::Workload {
            namespace: NamespaceName::new(metadata.namespace.as_str()),
            labels: metadata.labels.iter().collect(),
            ports,
        };
        let info = PodInfo {
            uid: metadata.uid.clone(),
            static_uid: metadata.annotations.static_uid.clone(),
            reported,
            endpoint: Arc::new(Endpoint {
                node,
                addresses,
                is_attached: false,
                siblings: Vec::new(),
                since,
                identity,
                networks: Networks::default(),
            }),
        };
        (metadata.identity(), Some(info))
    }
}

#[derive(Deserialize)]
pub struct Namespace {
    metadata: Metadata<LabelMap>,
}

impl Kind for Namespace {
    const PATH: &str = "/api/v1/namespaces";
    const PLURAL: &str = "Namespaces";
    const METADATA_ONLY: bool = true;
    type Info = Labels;

    fn into_info(self) -> (Identity, Labels) {
        let labels = self.metadata.labels.iter().collect();
        (self.metadata.identity(), labels)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_announcement_holds_until_the_kubelet_reports_something_newer() {
        let address = |last: u8| IpAddr::from([10, 244, 0, last]);
        let announcement =
            Announcement { addresses: vec![address(2)], since: Timestamp(5), replaces: vec![address(1)] };
        for (reported, expected) in [(None, 2), (Some(1), 2), (Some(2), 2), (Some(3), 3)] {
            let mut pod = announcement.patch("uid");
            pod["spec"]["nodeName"] = "node0".into();
            pod["status"]["podIPs"] = reported.iter().map(|&last| json!({ "ip": address(last) })).collect();
            let info = Pod::deserialize(pod).unwrap().into_info().1.unwrap();
            assert_eq!(info.endpoint.addresses, [address(expected)], "{reported:?}");
        }
    }
}
