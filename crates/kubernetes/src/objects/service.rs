//! A Service. Each of its ports is a frontend at each of its addresses.

use std::{collections::HashSet, net::IpAddr, num::NonZeroU16, sync::Arc, time::Duration};

use ipnet::IpNet;
use selvedge_model::{
    ClientIp, Conceal, Family, Frontend, Locality, Origin, Port, Protocol, Scope, Severity, Subnet, Target,
    Timestamp, common_ranges, unspecified, words::quoted,
};
use serde::Deserialize;

use super::{Identity, Kind, Metadata, range, unicast};

const DEFAULT_AFFINITY_SECONDS: u64 = 10_800;
const RANGES_ANNOTATION: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

#[derive(Deserialize)]
pub struct Service {
    metadata: Metadata<Labels, Annotations>,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
struct Labels {
    #[serde(rename = "service.kubernetes.io/service-proxy-name")]
    proxy: Option<String>,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "selvedge/client-ip")]
    client_ip: Option<String>,
    /// The older form of `loadBalancerSourceRanges`, separated by commas.
    #[serde(rename = "service.beta.kubernetes.io/load-balancer-source-ranges")]
    source_ranges: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    #[serde(rename = "type")]
    kind: String,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs")]
    external_ips: Vec<String>,
    ports: Vec<WrittenPort>,
    internal_traffic_policy: Locality,
    external_traffic_policy: Locality,
    load_balancer_source_ranges: Vec<String>,
    health_check_node_port: u16,
    session_affinity: String,
    session_affinity_config: AffinityConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WrittenPort {
    #[serde(default)]
    name: String,
    protocol: String,
    port: NonZeroU16,
    #[serde(default)]
    node_port: u16,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: ByClient,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ByClient {
    timeout_seconds: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    load_balancer: LoadBalancer,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct LoadBalancer {
    ingress: Vec<Ingress>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ingress {
    ip: Option<String>,
    ip_mode: Option<String>,
}

/// A headless or ExternalName service has no cluster addresses, and so no frontends.
#[derive(Debug, Default, PartialEq)]
pub struct ServiceDigest {
    pub created: Timestamp,
    /// Whether another proxy serves it.
    is_foreign: bool,
    cluster_addresses: Vec<IpAddr>,
    external_addresses: Vec<IpAddr>,
    balancer_addresses: Vec<IpAddr>,
    /// The only clients that the load balancer's addresses let in, if that is limited.
    sources: Option<Vec<Subnet>>,
    ports: Vec<ServicePort>,
    internal: Locality,
    external: Locality,
    affinity: Option<Duration>,
    preserves: bool,
    pub health_port: Option<u16>,
    pub faults: Vec<(Severity, String)>,
}

#[derive(Debug, PartialEq)]
struct ServicePort {
    target: Target,
    protocol: Protocol,
    port: u16,
    node_port: Option<u16>,
}

/// What a Service's frontends depend on besides itself.
#[derive(Debug, Default, PartialEq)]
pub struct Surroundings {
    /// Of this Node.
    pub addresses: Vec<IpAddr>,
    /// Where node ports are open. None for everywhere.
    pub node_ports: Option<Vec<IpAddr>>,
}

/// A slice's port serves the Service's port that has the same name and protocol.
pub fn port_name(name: &str, protocol: &str) -> Arc<str> {
    format!("{name}/{protocol}").into()
}

impl Kind for Service {
    const PATH: &str = "/api/v1/services";
    const PLURAL: &str = "Services";
    type Digest = ServiceDigest;

    fn digest(self) -> (Identity, ServiceDigest) {
        let Self { metadata, spec, status } = self;
        if spec.kind == "ExternalName" || spec.cluster_ips.first().is_none_or(|first| first == "None") {
            return (metadata.identity(), ServiceDigest::default());
        }
        let mut faults = Vec::new();
        let mut addresses = |field: &str, texts: &mut dyn Iterator<Item = &String>| -> Vec<_> {
            let note = |why| (Severity::Error, format!("{field}: {why}"));
            let valid = texts.filter_map(|text| unicast(text).map_err(|why| faults.push(note(why))).ok());
            let mut seen = HashSet::new();
            valid.filter(|&address| seen.insert(address)).collect()
        };
        // A balancer that is a proxy sends its packets to a node's address or a pod's, and wants to see them all.
        let ingress = status.load_balancer.ingress.iter();
        let virtual_ingress = ingress.filter(|it| it.ip_mode.as_ref().is_none_or(|mode| mode == "VIP"));
        let is_balancer = spec.kind == "LoadBalancer";
        let timeout =
            spec.session_affinity_config.client_ip.timeout_seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS);
        let mut digest = ServiceDigest {
            created: metadata.created(),
            is_foreign: metadata.labels.proxy.is_some(),
            cluster_addresses: addresses("clusterIPs", &mut spec.cluster_ips.iter()),
            external_addresses: addresses("externalIPs", &mut spec.external_ips.iter()),
            balancer_addresses: addresses("its load balancer", &mut virtual_ingress.flat_map(|it| &it.ip)),
            internal: spec.internal_traffic_policy,
            external: spec.external_traffic_policy,
            affinity: (spec.session_affinity == "ClientIP").then(|| Duration::from_secs(timeout.max(1))),
            health_port: Some(spec.health_check_node_port).filter(|&port| port != 0 && is_balancer),
            faults,
            ..Default::default()
        };
        spec.ports.into_iter().for_each(|port| digest.add_port(port));
        match metadata.annotations.client_ip.as_ref().map(|text| text.parse()) {
            Some(Err(why)) => {
                digest.faults.push((Severity::Warning, format!("annotation selvedge/client-ip: {why}")))
            }
            chosen => digest.preserves = chosen == Some(Ok(ClientIp::Preserve)),
        }
        digest.restrict(&spec.load_balancer_source_ranges, metadata.annotations.source_ranges.as_deref());
        if digest.is_foreign {
            (digest.health_port, digest.faults) = Default::default();
        }
        (metadata.identity(), digest)
    }
}

impl ServiceDigest {
    fn add_port(&mut self, WrittenPort { name, protocol, port, node_port }: WrittenPort) {
        let (target, port) = (Target::Named(port_name(&name, &protocol)), port.get());
        let node_port = Some(node_port).filter(|&port| port != 0);
        match protocol.parse() {
            Ok(protocol) => self.ports.push(ServicePort { target, protocol, port, node_port }),
            Err(why) => self.faults.push((Severity::Error, format!("port {port}: {why}"))),
        }
    }

    /// Where the ranges are blank or cannot be read, nobody is let in. The addresses stay the service's, so that no other
    /// frontend or process gets their clients.
    fn restrict(&mut self, field: &[String], annotation: Option<&str>) {
        let read = |texts: &mut dyn Iterator<Item = &str>| -> Result<Vec<Subnet>, String> {
            texts
                .map(|text| {
                    range(text).ok_or_else(|| format!("source range {} cannot be read", quoted(text)))
                })
                .collect()
        };
        let of_field = (!field.is_empty()).then(|| read(&mut field.iter().map(String::as_str)));
        let of_annotation = match annotation.map(str::trim) {
            Some("") if field.is_empty() => Some(Err(format!("annotation {RANGES_ANNOTATION} is empty"))),
            Some("") | None => None,
            Some(list) => Some(read(&mut list.split(','))),
        };
        let ranges = match (of_field, of_annotation) {
            (None, None) => return,
            (Some(Err(why)), _) | (_, Some(Err(why))) => {
                self.faults.push((
                    Severity::Error,
                    format!("{why}, so its load balancer's addresses let nobody in"),
                ));
                self.sources = Some(Vec::new());
                return;
            }
            (Some(Ok(ranges)), None) | (None, Some(Ok(ranges))) => ranges,
            (Some(Ok(of_field)), Some(Ok(of_annotation))) => {
                let common = common_ranges(&of_field, &of_annotation);
                if common != of_field {
                    let why = format!(
                        "annotation {RANGES_ANNOTATION} is stricter than loadBalancerSourceRanges, and both hold"
                    );
                    self.faults.push((Severity::Warning, why));
                }
                common
            }
        };
        for family in [Family::V4, Family::V6] {
            if let Some(address) = family.pick(&self.balancer_addresses)
                && !ranges.iter().any(|range| range.family() == family)
            {
                let why = format!(
                    "none of its source ranges is {family}, so {address} lets nobody in; to open it, add {}",
                    family.everything()
                );
                self.faults.push((Severity::Warning, why));
            }
        }
        self.sources = Some(ranges);
    }

    /// How many frontends it has, or source ranges at all of its addresses if those are more. It is known without making
    /// them, and is the same on every node, so a node port counts once in each family.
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

    pub fn service(&self, here: &Surroundings) -> Option<selvedge_model::Service> {
        // The ports at one address share its source ranges.
        let with_sources = |&address| (address, self.sources_at(address, here));
        let balancers: Vec<_> = self.balancer_addresses.iter().map(with_sources).collect();
        let mut ports = Vec::new();
        for port in &self.ports {
            for &address in &self.cluster_addresses {
                self.add_frontends(port, address, &balancers, here, &mut ports);
            }
        }
        (!ports.is_empty()).then_some(selvedge_model::Service { created: self.created, ports })
    }

    /// Those of one port, in the family of the cluster address.
    fn add_frontends(
        &self,
        port: &ServicePort,
        cluster: IpAddr,
        balancers: &[(IpAddr, Option<Arc<[Subnet]>>)],
        here: &Surroundings,
        into: &mut Vec<Port>,
    ) {
        let at = |address, number, origin, scope| {
            let frontend = Frontend { address, protocol: port.protocol, port: number };
            Port::new(frontend, origin, scope, port.target.clone())
        };
        if self.is_foreign {
            return into.push(at(cluster, port.port, Origin::Allocated, Scope::Foreign));
        }
        let (inside, affinity, conceal) = (self.internal, self.affinity, Conceal::Strangers);
        let internal = at(cluster, port.port, Origin::Allocated, Scope::Virtual);
        into.push(Port { inside, outside: inside, affinity, conceal, ..internal });

        // Pods and nodes are treated as if they had gone out to the load balancer and come back by any node.
        let preserves = self.preserves;
        let conceal =
            if self.external == Locality::Local || preserves { Conceal::Host } else { Conceal::Everybody };
        let external = |port| Port {
            inside: Locality::Cluster,
            outside: self.external,
            affinity,
            conceal,
            preserves,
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
            into.push(external(at(address, port.port, Origin::Typed, Scope::Virtual)));
        }
        let Some(number) = port.node_port else { return };
        for &address in here.node_ports.as_deref().unwrap_or(&[unspecified(family)]).iter().filter(in_family)
        {
            into.push(external(at(address, number, Origin::Allocated, Scope::Published { take_over: true })));
        }
    }

    /// A node that has the balancer's address calls it from that address, so it is let in with the node's own.
    fn sources_at(&self, balancer: IpAddr, here: &Surroundings) -> Option<Arc<[Subnet]>> {
        let all = self.sources.as_ref()?;
        let ranges = || all.iter().copied().filter(|range| range.family() == Family::of(balancer));
        let admits_node = ranges().any(|range| here.addresses.iter().any(|&own| range.contains(own)));
        Some(ranges().chain(admits_node.then(|| IpNet::from(balancer).into())).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The source ranges at the balancer's IPv4 and IPv6 address, and the first fault.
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
        let (_, digest) = Service::deserialize(object).unwrap().digest();
        let service = digest.service(&Surroundings::default()).unwrap();
        assert_eq!(service.ports.len(), digest.size());
        let at = |address: &str| {
            let port =
                service.ports.iter().find(|port| port.frontend.address.to_string() == address).unwrap();
            port.sources.as_deref().map(selvedge_model::words::some)
        };
        (
            ["203.0.113.1", "2001:db8::1"].map(at),
            digest.faults.first().map(|(_, why)| why.clone()).unwrap_or_default(),
        )
    }

    #[test]
    fn source_ranges_fail_closed() {
        assert_eq!(sources(&[], None), ([None, None], String::new()));
        for (field, annotation, expected, words) in [
            (&["10.0.0.0/8"][..], None, ["10.0.0.0/8", ""], "2001:db8::1 lets nobody in"),
            (&[], Some("fd00::/8"), ["", "fd00::/8"], "203.0.113.1 lets nobody in"),
            (&[], Some(" 10.0.0.0/8, ::/0 "), ["10.0.0.0/8", "::/0"], ""),
            (&["10.0.0.0/8", "::/0"], Some("10.1.0.0/16,::/0"), ["10.1.0.0/16", "::/0"], "both hold"),
            (&["10.0.0.0/8", "::/0"], Some(""), ["10.0.0.0/8", "::/0"], ""),
            (&[], Some(" "), ["", ""], "is empty"),
            (&["10.0.0.0/8", "10.0.0.0/33"], None, ["", ""], "cannot be read"),
            (&["10.0.0.0/8"], Some("office"), ["", ""], "\"office\" cannot be read"),
        ] {
            let (found, fault) = sources(field, annotation);
            assert_eq!(found, expected.map(|ranges| Some(ranges.to_owned())), "{field:?} and {annotation:?}");
            assert!(fault.contains(words) && fault.is_empty() == words.is_empty(), "{fault}");
        }
    }
}
