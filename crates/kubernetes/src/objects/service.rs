//! Parses a Service and translates it into the model. Each port becomes a frontend at each of the Service's addresses.

use std::{collections::HashSet, net::IpAddr, num::NonZeroU16, sync::Arc, time::Duration};

use ipnet::IpNet;
use selvedge_model::{
    ClientIp, Family, Frontend, Locality, Masquerade, Origin, Port, Protocol, Scope, Severity, Subnet,
    Target, Timestamp, common_ranges, unspecified, words::quoted,
};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::{Identity, Kind, Metadata, parse_cidr, parse_unicast};

const DEFAULT_AFFINITY_SECONDS: u64 = 10_800;
const RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

#[derive(Serialize, Deserialize)]
pub struct Service {
    metadata: Metadata<Labels, Annotations>,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Serialize, Deserialize)]
struct Labels {
    #[serde(rename = "service.kubernetes.io/service-proxy-name")]
    proxy: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Annotations {
    #[serde(rename = "selvedge/client-ip")]
    client_ip: Option<String>,
    /// The older form of `loadBalancerSourceRanges`, separated by commas.
    #[serde(rename = "service.beta.kubernetes.io/load-balancer-source-ranges")]
    source_ranges: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    #[serde(rename = "type")]
    kind: String,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs")]
    external_ips: Vec<String>,
    ports: Vec<PortSpec>,
    internal_traffic_policy: Locality,
    external_traffic_policy: Locality,
    load_balancer_source_ranges: Vec<String>,
    health_check_node_port: u16,
    session_affinity: String,
    session_affinity_config: AffinityConfig,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PortSpec {
    #[serde(default)]
    name: String,
    protocol: String,
    port: NonZeroU16,
    #[serde(default)]
    node_port: u16,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: ClientIpConfig,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClientIpConfig {
    timeout_seconds: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    load_balancer: LoadBalancer,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct LoadBalancer {
    ingress: Vec<Ingress>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ingress {
    ip: Option<String>,
    ip_mode: Option<String>,
}

/// A headless or ExternalName service has no cluster addresses, and so no frontends.
#[derive(Debug, Default, PartialEq)]
pub struct ServiceInfo {
    pub created: Timestamp,
    /// Whether the `service-proxy-name` label assigns the Service to another proxy.
    is_foreign: bool,
    cluster_addresses: Vec<IpAddr>,
    external_addresses: Vec<IpAddr>,
    balancer_addresses: Vec<IpAddr>,
    /// The client ranges that may use the load balancer's addresses. None means no restriction.
    sources: Option<Vec<Subnet>>,
    ports: Vec<ServicePort>,
    internal: Locality,
    external: Locality,
    affinity: Option<Duration>,
    preserves: bool,
    pub health_port: Option<u16>,
    pub problems: Vec<(Severity, String)>,
}

#[derive(Debug, PartialEq)]
struct ServicePort {
    target: Target,
    protocol: Protocol,
    port: u16,
    node_port: Option<u16>,
}

/// The addresses of this node, on which a Service's frontends depend.
#[derive(Debug, Default, PartialEq)]
pub struct NodeAddresses {
    /// The Node's primary addresses, at most one for each IP family.
    pub addresses: Vec<IpAddr>,
    /// The addresses at which node ports are open. None means every address.
    pub node_ports: Option<Vec<IpAddr>>,
}

/// An EndpointSlice port matches the Service port that has the same name and protocol.
pub fn port_name(name: &str, protocol: &str) -> Arc<str> {
    format!("{name}/{protocol}").into()
}

impl Kind for Service {
    const PATH: &str = "/api/v1/services";
    const PLURAL: &str = "Services";
    type Info = ServiceInfo;

    fn fields_in_use(&self) -> Option<Box<RawValue>> {
        to_raw_value(self).ok()
    }

    fn into_info(self) -> (Identity, ServiceInfo) {
        let Self { metadata, spec, status } = self;
        if spec.kind == "ExternalName" || spec.cluster_ips.first().is_none_or(|first| first == "None") {
            return (metadata.identity(), ServiceInfo::default());
        }
        let mut problems = Vec::new();
        let mut addresses = |field: &str, texts: &mut dyn Iterator<Item = &String>| -> Vec<_> {
            let problem = |reason| (Severity::Error, format!("{field}: {reason}"));
            let valid = texts
                .filter_map(|text| parse_unicast(text).map_err(|reason| problems.push(problem(reason))).ok());
            let mut seen = HashSet::new();
            valid.filter(|&address| seen.insert(address)).collect()
        };
        // With `ipMode: Proxy`, the load balancer sends packets to a node's or pod's address and must see all traffic,
        // so its address is not intercepted.
        let ingress = status.load_balancer.ingress.iter();
        let virtual_ingress =
            ingress.filter(|ingress| ingress.ip_mode.as_ref().is_none_or(|mode| mode == "VIP"));
        let is_balancer = spec.kind == "LoadBalancer";
        let timeout =
            spec.session_affinity_config.client_ip.timeout_seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS);
        let mut info = ServiceInfo {
            created: metadata.created(),
            is_foreign: metadata.labels.proxy.is_some(),
            cluster_addresses: addresses("clusterIPs", &mut spec.cluster_ips.iter()),
            external_addresses: addresses("externalIPs", &mut spec.external_ips.iter()),
            balancer_addresses: addresses(
                "its load balancer",
                &mut virtual_ingress.flat_map(|ingress| &ingress.ip),
            ),
            internal: spec.internal_traffic_policy,
            external: spec.external_traffic_policy,
            affinity: (spec.session_affinity == "ClientIP").then(|| Duration::from_secs(timeout.max(1))),
            health_port: Some(spec.health_check_node_port).filter(|&port| port != 0 && is_balancer),
            problems,
            ..Default::default()
        };
        for port in spec.ports {
            info.add_port(port);
        }
        match metadata.annotations.client_ip.as_ref().map(|text| text.parse()) {
            Some(Err(reason)) => {
                info.problems.push((Severity::Warning, format!("annotation selvedge/client-ip: {reason}")))
            }
            chosen => info.preserves = chosen == Some(Ok(ClientIp::Preserve)),
        }
        info.restrict(&spec.load_balancer_source_ranges, metadata.annotations.source_ranges.as_deref());
        if info.is_foreign {
            info.health_port = None;
            info.problems.clear();
        }
        (metadata.identity(), info)
    }
}

impl ServiceInfo {
    fn add_port(&mut self, PortSpec { name, protocol, port, node_port }: PortSpec) {
        let target = Target::Named(port_name(&name, &protocol));
        let port = port.get();
        let node_port = Some(node_port).filter(|&port| port != 0);
        match protocol.parse() {
            Ok(protocol) => self.ports.push(ServicePort { target, protocol, port, node_port }),
            Err(reason) => self.problems.push((Severity::Error, format!("port {port}: {reason}"))),
        }
    }

    /// Applies the source ranges. If they are blank or cannot be parsed, every client is denied. The Service still owns
    /// the addresses, so that no other frontend or process receives their traffic.
    fn restrict(&mut self, field: &[String], annotation: Option<&str>) {
        let read = |texts: &mut dyn Iterator<Item = &str>| -> Result<Vec<Subnet>, String> {
            texts
                .map(|text| {
                    parse_cidr(text).ok_or_else(|| format!("source range {} cannot be read", quoted(text)))
                })
                .collect()
        };
        let from_field = (!field.is_empty()).then(|| read(&mut field.iter().map(String::as_str)));
        let from_annotation = match annotation.map(str::trim) {
            Some("") if field.is_empty() => Some(Err(format!("annotation {RANGES_ANNOTATION} is empty"))),
            Some("") | None => None,
            Some(list) => Some(read(&mut list.split(','))),
        };
        let ranges = match (from_field, from_annotation) {
            (None, None) => return,
            (Some(Err(reason)), _) | (_, Some(Err(reason))) => {
                self.problems.push((
                    Severity::Error,
                    format!("{reason}, so its load balancer's addresses deny all clients"),
                ));
                self.sources = Some(Vec::new());
                return;
            }
            (Some(Ok(ranges)), None) | (None, Some(Ok(ranges))) => ranges,
            (Some(Ok(from_field)), Some(Ok(from_annotation))) => {
                let common = common_ranges(&from_field, &from_annotation);
                if common != from_field {
                    let reason = format!(
                        "annotation {RANGES_ANNOTATION} is stricter than loadBalancerSourceRanges, and both hold"
                    );
                    self.problems.push((Severity::Warning, reason));
                }
                common
            }
        };
        for family in [Family::V4, Family::V6] {
            if let Some(address) = family.pick(&self.balancer_addresses)
                && !ranges.iter().any(|range| range.family() == family)
            {
                let reason = format!(
                    "none of its source ranges is {family}, so {address} denies all clients; to open it, add {}",
                    family.everything()
                );
                self.problems.push((Severity::Warning, reason));
            }
        }
        self.sources = Some(ranges);
    }

    /// The Service's cost against the node's capacity: its number of frontends, or its source ranges times its load
    /// balancer addresses if that is larger. This is computed without building the frontends. It must be equal on every
    /// node, so a node port counts once for each IP family.
    pub fn size(&self) -> usize {
        let mut addresses = 0;
        for &cluster in &self.cluster_addresses {
            let others = self.balancer_addresses.iter().chain(&self.external_addresses);
            addresses += 1 + others.filter(|&&other| Family::of(other) == Family::of(cluster)).count();
        }
        let node_ports = self.ports.iter().filter(|port| port.node_port.is_some()).count();
        let frontends =
            self.ports.len().saturating_mul(addresses) + node_ports * self.cluster_addresses.len();
        frontends.max(self.sources.as_ref().map_or(0, Vec::len).saturating_mul(self.balancer_addresses.len()))
    }

    pub fn service(&self, node: &NodeAddresses) -> Option<selvedge_model::Service> {
        // The ports at one address share its source ranges.
        let with_sources = |&address| (address, self.sources_at(address, node));
        let balancers: Vec<_> = self.balancer_addresses.iter().map(with_sources).collect();
        let mut ports = Vec::new();
        for port in &self.ports {
            for &address in &self.cluster_addresses {
                self.add_frontends(port, address, &balancers, node, &mut ports);
            }
        }
        (!ports.is_empty()).then_some(selvedge_model::Service { created: self.created, ports })
    }

    /// Adds the frontends of one port, in the IP family of the ClusterIP `cluster`.
    fn add_frontends(
        &self,
        port: &ServicePort,
        cluster: IpAddr,
        balancers: &[(IpAddr, Option<Arc<[Subnet]>>)],
        node: &NodeAddresses,
        into: &mut Vec<Port>,
    ) {
        let at = |address, number, origin, scope| {
            let frontend = Frontend { address, protocol: port.protocol, port: number };
            Port::new(frontend, origin, scope, port.target.clone())
        };
        if self.is_foreign {
            return into.push(at(cluster, port.port, Origin::Allocated, Scope::Foreign));
        }
        let inside = self.internal;
        let affinity = self.affinity;
        let masquerade = Masquerade::NonWorkloads;
        let internal = at(cluster, port.port, Origin::Allocated, Scope::Virtual);
        into.push(Port { inside, outside: inside, affinity, masquerade, ..internal });

        // Traffic from pods and nodes is treated as if it had gone out to the load balancer and come back through any
        // node.
        let preserves = self.preserves;
        let masquerade = if self.external == Locality::Local || preserves {
            Masquerade::Host
        } else {
            Masquerade::Everybody
        };
        let external = |port| Port {
            inside: Locality::Cluster,
            outside: self.external,
            affinity,
            masquerade,
            preserves_client_ip: preserves,
            ..port
        };
        let family = Family::of(cluster);
        let in_family = |address: &&IpAddr| Family::of(**address) == family;
        for (address, sources) in balancers.iter().filter(|(address, _)| in_family(&address)).cloned() {
            into.push(Port {
                sources,
                ..external(at(address, port.port, Origin::Allocated, Scope::Virtual))
            });
        }
        for &address in self.external_addresses.iter().filter(in_family) {
            into.push(external(at(address, port.port, Origin::UserSpecified, Scope::Virtual)));
        }
        let Some(number) = port.node_port else { return };
        for &address in node.node_ports.as_deref().unwrap_or(&[unspecified(family)]).iter().filter(in_family)
        {
            into.push(external(at(address, number, Origin::Allocated, Scope::Published { take_over: true })));
        }
    }

    /// If the node holds the load balancer's address, its own connections to that address also come from it. The
    /// address is therefore an allowed source whenever one of the node's addresses is.
    fn sources_at(&self, balancer: IpAddr, node: &NodeAddresses) -> Option<Arc<[Subnet]>> {
        let all = self.sources.as_ref()?;
        let ranges = || all.iter().copied().filter(|range| range.family() == Family::of(balancer));
        let admits_node = ranges().any(|range| node.addresses.iter().any(|&own| range.contains(own)));
        Some(ranges().chain(admits_node.then(|| IpNet::from(balancer).into())).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Returns the source ranges at the load balancer's IPv4 and IPv6 addresses, and the first problem.
    fn sources(field: &[&str], annotation: Option<&str>) -> ([Option<String>; 2], String) {
        let annotations = annotation.map_or(json!({}), |value| json!({ RANGES_ANNOTATION: value }));
        let object: Value = json!({
            "metadata": { "annotations": annotations },
            "spec": {
                "type": "LoadBalancer",
                "clusterIPs": ["10.96.0.9", "fd00:96::9"],
                "ports": [{ "protocol": "TCP", "port": 80 }],
                "loadBalancerSourceRanges": field,
            },
            "status": { "loadBalancer": { "ingress": [{ "ip": "203.0.113.1" }, { "ip": "2001:db8::1" }] } },
        });
        let (_, info) = Service::deserialize(object).unwrap().into_info();
        let service = info.service(&NodeAddresses::default()).unwrap();
        assert_eq!(service.ports.len(), info.size());
        let at = |address: &str| {
            let port =
                service.ports.iter().find(|port| port.frontend.address.to_string() == address).unwrap();
            port.sources.as_deref().map(selvedge_model::words::some)
        };
        (
            ["203.0.113.1", "2001:db8::1"].map(at),
            info.problems.first().map(|(_, reason)| reason.clone()).unwrap_or_default(),
        )
    }

    #[test]
    fn source_ranges_fail_closed() {
        assert_eq!(sources(&[], None), ([None, None], String::new()));
        for (field, annotation, expected, fragment) in [
            (&["10.0.0.0/8"][..], None, ["10.0.0.0/8", ""], "2001:db8::1 denies all clients"),
            (&[], Some("fd00::/8"), ["", "fd00::/8"], "203.0.113.1 denies all clients"),
            (&[], Some(" 10.0.0.0/8, ::/0 "), ["10.0.0.0/8", "::/0"], ""),
            (&["10.0.0.0/8", "::/0"], Some("10.1.0.0/16,::/0"), ["10.1.0.0/16", "::/0"], "both hold"),
            (&["10.0.0.0/8", "::/0"], Some(""), ["10.0.0.0/8", "::/0"], ""),
            (&[], Some(" "), ["", ""], "is empty"),
            (&["10.0.0.0/8", "10.0.0.0/33"], None, ["", ""], "cannot be read"),
            (&["10.0.0.0/8"], Some("office"), ["", ""], "\"office\" cannot be read"),
        ] {
            let (found, problem) = sources(field, annotation);
            assert_eq!(found, expected.map(|ranges| Some(ranges.to_owned())), "{field:?} and {annotation:?}");
            assert!(problem.contains(fragment) && problem.is_empty() == fragment.is_empty(), "{problem}");
        }
    }
}
