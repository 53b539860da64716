//! Parses an EndpointSlice into one group of backends.

use std::sync::Arc;

use selvedge_model::{Backend, BackendGroup, BackendState, Hints, NodeName, ServiceName, Weight};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::{Identity, Kind, Metadata, parse_unicast, service::port_name};

/// Go writes an empty list of ports or endpoints as `null`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EndpointSlice {
    metadata: Metadata<Labels>,
    #[serde(default)]
    address_type: String,
    endpoints: Option<Vec<Endpoint>>,
    ports: Option<Vec<Port>>,
}

#[derive(Default, Serialize, Deserialize)]
struct Labels {
    #[serde(rename = "kubernetes.io/service-name")]
    service: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Endpoint {
    /// Kubernetes defines a meaning only for the first address.
    addresses: Vec<String>,
    #[serde(default)]
    conditions: Conditions,
    node_name: Option<NodeName>,
    hints: Option<EndpointHints>,
}

#[derive(Default, Serialize, Deserialize)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EndpointHints {
    for_nodes: Vec<Named<NodeName>>,
    for_zones: Vec<Named<Arc<str>>>,
}

#[derive(Serialize, Deserialize)]
struct Named<T> {
    name: T,
}

/// The API server does not validate the port number, so it may be out of range.
#[derive(Serialize, Deserialize)]
struct Port {
    name: Option<String>,
    protocol: Option<String>,
    port: Option<i64>,
}

pub struct EndpointSliceInfo {
    /// None if the slice names no Service, or if its address type is FQDN.
    pub group: Option<BackendGroup>,
    /// One message for each port or endpoint that was skipped as invalid.
    pub errors: Vec<String>,
}

impl Kind for EndpointSlice {
    const PATH: &str = "/apis/discovery.k8s.io/v1/endpointslices";
    const PLURAL: &str = "EndpointSlices";
    const SELECTOR: Option<&str> =
        Some("!service.kubernetes.io/headless,!service.kubernetes.io/service-proxy-name");
    type Info = EndpointSliceInfo;

    fn fields_in_use(&self) -> Option<Box<RawValue>> {
        to_raw_value(self).ok()
    }

    fn into_info(self) -> (Identity, EndpointSliceInfo) {
        let Self { metadata, address_type, endpoints, ports } = self;
        let mut errors = Vec::new();
        let service = metadata.labels.service.as_ref().filter(|_| address_type != "FQDN");
        let group = service.map(|service| {
            let services = vec![ServiceName::new(format!("{}/{service}", metadata.namespace))];
            let ports = ports.into_iter().flatten().filter_map(Port::named);
            let named_ports =
                ports.filter_map(|port| port.map_err(|reason| errors.push(reason)).ok()).collect();
            let mut backends = Vec::with_capacity(endpoints.as_ref().map_or(0, Vec::len));
            let endpoints = endpoints.into_iter().flatten().filter_map(Endpoint::backend);
            backends
                .extend(endpoints.filter_map(|backend| backend.map_err(|reason| errors.push(reason)).ok()));
            BackendGroup { services, named_ports, backends }
        });
        (metadata.identity(), EndpointSliceInfo { group, errors })
    }
}

impl Port {
    /// None for a port without a number, which a service proxy does not serve.
    fn named(self) -> Option<Result<(Arc<str>, u16), String>> {
        let number = self.port?;
        let protocol = self.protocol.as_deref().unwrap_or("TCP");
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
        let hints = self.hints.map(|hints| Hints {
            nodes: hints.for_nodes.into_iter().map(|node| node.name).collect(),
            zones: hints.for_zones.into_iter().map(|zone| zone.name).collect(),
        });
        Some(parse_unicast(self.addresses.first()?).map(|address| Backend {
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
