//! An EndpointSlice, which is one group of backends.

use std::sync::Arc;

use selvedge_model::{Backend, BackendGroup, BackendState, Hints, NodeName, ServiceName, Weight};
use serde::Deserialize;

use super::{Identity, Kind, Metadata, service::port_name, unicast};

/// Go writes an empty list of ports or endpoints as `null`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Slice {
    metadata: Metadata<Labels>,
    #[serde(default)]
    address_type: String,
    endpoints: Option<Vec<Endpoint>>,
    ports: Option<Vec<Port>>,
}

#[derive(Default, Deserialize)]
struct Labels {
    #[serde(rename = "kubernetes.io/service-name")]
    service: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Endpoint {
    /// Only the first has a meaning.
    addresses: Vec<String>,
    #[serde(default)]
    conditions: Conditions,
    node_name: Option<NodeName>,
    hints: Option<WrittenHints>,
}

#[derive(Default, Deserialize)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WrittenHints {
    for_nodes: Vec<Named<NodeName>>,
    for_zones: Vec<Named<Arc<str>>>,
}

#[derive(Deserialize)]
struct Named<T> {
    name: T,
}

/// The API server does not check a port's number.
#[derive(Deserialize)]
struct Port {
    name: Option<String>,
    protocol: Option<String>,
    port: Option<i64>,
}

pub struct SliceDigest {
    /// None if it names no service, or has no IP addresses.
    pub group: Option<BackendGroup>,
    /// What was left out of it, and why.
    pub faults: Vec<String>,
}

impl Kind for Slice {
    const PATH: &str = "/apis/discovery.k8s.io/v1/endpointslices";
    const PLURAL: &str = "EndpointSlices";
    const SELECTOR: Option<&str> =
        Some("!service.kubernetes.io/headless,!service.kubernetes.io/service-proxy-name");
    type Digest = SliceDigest;

    fn digest(self) -> (Identity, SliceDigest) {
        let Self { metadata, address_type, endpoints, ports } = self;
        let mut faults = Vec::new();
        let service = metadata.labels.service.as_ref().filter(|_| address_type != "FQDN");
        let group = service.map(|service| {
            let services = vec![ServiceName::new(format!("{}/{service}", metadata.namespace))];
            let ports = ports.into_iter().flatten().filter_map(Port::named);
            let named_ports = ports.filter_map(|port| port.map_err(|why| faults.push(why)).ok()).collect();
            let mut backends = Vec::with_capacity(endpoints.as_ref().map_or(0, Vec::len));
            let endpoints = endpoints.into_iter().flatten().filter_map(Endpoint::backend);
            backends.extend(endpoints.filter_map(|backend| backend.map_err(|why| faults.push(why)).ok()));
            BackendGroup { services, named_ports, backends }
        });
        (metadata.identity(), SliceDigest { group, faults })
    }
}

impl Port {
    /// None if it has no number, which stands for nothing that a service proxy serves.
    fn named(self) -> Option<Result<(Arc<str>, u16), String>> {
        let (number, protocol) = (self.port?, self.protocol.as_deref().unwrap_or("TCP"));
        let valid = u16::try_from(number).ok().filter(|&number| number != 0);
        let name = port_name(self.name.as_deref().unwrap_or_default(), protocol);
        Some(
            valid
                .map(|number| (name, number))
                .ok_or_else(|| format!("{number} is not a port from 1 to 65535")),
        )
    }
}

impl Endpoint {
    fn backend(self) -> Option<Result<Backend, String>> {
        let Conditions { ready, serving, terminating } = self.conditions;
        let state = match (ready, serving, terminating) {
            (None | Some(true), ..) => BackendState::Ready,
            (_, None | Some(true), Some(true)) => BackendState::Draining,
            _ => BackendState::Down,
        };
        let hints = self.hints.map(|written| Hints {
            nodes: written.for_nodes.into_iter().map(|node| node.name).collect(),
            zones: written.for_zones.into_iter().map(|zone| zone.name).collect(),
        });
        Some(unicast(self.addresses.first()?).map(|address| Backend {
            name: None,
            address,
            port: None,
            node: self.node_name,
            weight: Weight::default(),
            state,
            hints: hints.map(Arc::new),
        }))
    }
}
