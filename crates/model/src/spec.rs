//! A service as its operator declares it, with its validation and its translation into the model.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Deserializer, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::{
    AllowLists, AllowedPeer, Backend, BackendGroup, Check, Family, FixedBackend, Frontend, HostPort, Invalid,
    Locality, Network, Origin, Port, PortMapping, Protocol, Scope, Service, ServiceName, Subnet, Target,
    Timestamp, check_name, limits, user_input, words::quoted,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceSpec {
    /// The virtual addresses. The server fills in those that the operator leaves out.
    #[serde(skip_serializing_if = "is_default")]
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<PortMapping>,
    /// Fixed backends, in addition to the workloads that name the service.
    #[serde(skip_serializing_if = "is_default")]
    pub backends: Vec<FixedBackend>,
    #[serde(skip_serializing_if = "is_default")]
    pub inside: Locality,
    #[serde(skip_serializing_if = "is_default")]
    pub outside: Locality,
    /// The only clients that may connect to the published ports.
    #[serde(skip_serializing_if = "is_default")]
    pub source_ranges: Option<Vec<Subnet>>,
    /// The only peers that may connect to the service's workloads.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_from: Option<Vec<AllowedPeer>>,
    /// The only peers that the service's workloads may connect to.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_to: Option<Vec<AllowedPeer>>,
    #[serde(skip_serializing_if = "is_default")]
    pub affinity: Option<Affinity>,
    #[serde(skip_serializing_if = "is_default")]
    pub take_over_host_ports: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub client_ip: ClientIp,
    /// The health check that a workload must pass to be in rotation. The workload's node runs it.
    #[serde(skip_serializing_if = "is_default")]
    pub check: Option<Check>,
}

/// Which source address a backend on another node sees for a client from outside the cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub enum ClientIp {
    #[default]
    Preserve,
    Masquerade,
}

impl fmt::Display for ClientIp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Preserve { "preserve" } else { "masquerade" })
    }
}

impl FromStr for ClientIp {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        ([Self::Preserve, Self::Masquerade]
            .into_iter()
            .find(|choice| text.trim().eq_ignore_ascii_case(&choice.to_string())))
        .ok_or_else(|| Invalid(format!("{} is neither preserve nor masquerade", quoted(text))))
    }
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The part of a [`ServiceSpec`] that an error concerns, so that the error can point to a line of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Whole,
    Address(usize),
    Port(usize),
    Backend(usize),
}

impl ServiceSpec {
    /// The frontends that the mapping at each index publishes, with their target ports.
    pub fn published(&self, families: &[Family]) -> impl Iterator<Item = (usize, Frontend, u16)> {
        self.ports.iter().enumerate().flat_map(move |(index, mapping)| {
            let address = mapping.published.and_then(|published| published.address);
            mapping.pairs().flat_map(move |(port, target)| {
                (HostPort { address, protocol: mapping.protocol, port, target }
                    .frontends(families.iter().copied()))
                .map(move |frontend| (index, frontend, target))
            })
        })
    }

    /// Whether any of the service's ports is published on the nodes.
    pub fn publishes(&self) -> bool {
        self.ports.iter().any(|mapping| mapping.published.is_some())
    }

    pub fn allow_lists(&self) -> AllowLists {
        AllowLists { from: self.allow_from.clone(), to: self.allow_to.clone() }
    }

    pub fn has_allow_list(&self) -> bool {
        self.allow_from.is_some() || self.allow_to.is_some()
    }

    pub(crate) fn allowed_peer_count(&self) -> usize {
        self.allow_from.iter().chain(&self.allow_to).map(Vec::len).sum()
    }

    pub fn service(&self, created: Timestamp) -> Service {
        let families: Vec<_> = self.addresses.iter().copied().map(Family::of).collect();
        let port = |frontend, origin, scope, target| Port {
            inside: self.inside,
            outside: self.outside,
            affinity: self.affinity.map(Into::into),
            ..Port::new(frontend, origin, scope, Target::Number(target))
        };
        let mut ports = Vec::new();
        let mut seen = HashSet::new();
        for mapping in &self.ports {
            for target in mapping.target.ports().filter(|&target| seen.insert((mapping.protocol, target))) {
                ports.extend(self.addresses.iter().map(|&address| {
                    let frontend = Frontend { address, protocol: mapping.protocol, port: target };
                    // A virtual address has no clients outside the cluster, so it needs no separate backend pool for
                    // them.
                    Port { outside: self.inside, ..port(frontend, Origin::Allocated, Scope::Virtual, target) }
                }));
            }
        }
        let scope = Scope::Published { take_over: self.take_over_host_ports };
        let sources = self.source_ranges.as_deref().map(Arc::from);
        ports.extend(self.published(&families).map(|(_, frontend, target)| Port {
            sources: sources.clone(),
            preserves_client_ip: self.client_ip == ClientIp::Preserve,
            ..port(frontend, Origin::UserSpecified, scope, target)
        }));
        Service { created, ports }
    }

    pub fn group(&self, service: &ServiceName) -> Option<BackendGroup> {
        let backend = |fixed: &FixedBackend| Backend {
            name: None,
            address: fixed.address,
            port: fixed.port,
            node: fixed.node.clone(),
            weight: fixed.weight,
            state: fixed.state,
            hints: None,
        };
        (!self.backends.is_empty()).then(|| BackendGroup {
            services: vec![service.clone()],
            backends: self.backends.iter().map(backend).collect(),
            ..Default::default()
        })
    }

    /// The service's health check, and the port that it runs against.
    pub fn probe(&self) -> Option<(Check, u16)> {
        let check = self.check.clone()?;
        let first = self.ports.iter().find(|mapping| mapping.protocol == Protocol::Tcp);
        let port = check.port.map(Into::into).or(first.map(|mapping| *mapping.target.ports().start()))?;
        Some((check, port))
    }

    /// Whether this spec has every setting of `other`. Settings that `other` leaves at their defaults are ignored.
    pub fn includes(&self, other: &Self) -> bool {
        fn agree<T: Default + PartialEq>(own: &T, other: &T) -> bool {
            is_default(other) || own == other
        }
        let Self {
            addresses,
            ports,
            backends,
            inside,
            outside,
            source_ranges,
            allow_from,
            allow_to,
            affinity,
            take_over_host_ports,
            client_ip,
            check,
        } = other;
        let has = |mapping: &PortMapping| {
            self.ports.iter().any(|own| own == mapping || *mapping == PortMapping { published: None, ..*own })
        };
        addresses.iter().all(|address| self.addresses.contains(address))
            && ports.iter().all(has)
            && agree(&self.backends, backends)
            && agree(&self.inside, inside)
            && agree(&self.outside, outside)
            && agree(&self.source_ranges, source_ranges)
            && agree(&self.allow_from, allow_from)
            && agree(&self.allow_to, allow_to)
            && agree(&self.affinity, affinity)
            && agree(&self.take_over_host_ports, take_over_host_ports)
            && agree(&self.client_ip, client_ip)
            && agree(&self.check, check)
    }

    /// Validates the spec, except for conflicts with other services.
    pub fn check(&self, network: &Network) -> Result<(), (Part, String)> {
        let families: Vec<_> = network.families().collect();
        self.check_addresses(network)?;
        self.check_ports(network, &families)?;
        self.check_source_ranges().map_err(|reason| (Part::Whole, reason))?;
        self.check_allow_lists().map_err(|reason| (Part::Whole, reason))?;
        self.check_probe().map_err(|reason| (Part::Whole, reason.into()))?;
        self.check_backends(network, &families)
    }

    pub fn check_source_ranges(&self) -> Result<(), String> {
        let Some(count) = self.source_ranges.as_ref().map(Vec::len) else { return Ok(()) };
        let limit = limits::SOURCE_RANGES_PER_SERVICE;
        if count > limit {
            Err(format!("it has {count} source ranges, and the limit is {limit}"))
        } else if !self.publishes() {
            Err("source_ranges guard only published ports, and it has none; \
                 publish one, as in \"8000:80\", or remove source_ranges"
                .into())
        } else {
            Ok(())
        }
    }

    /// Fails if no source range is of a family in which the service is published, so that no client can match.
    ///
    /// This is not part of [`check`](Self::check). Such a spec is safe to serve, so labels that declare it keep their
    /// ports closed, and are reported.
    pub fn check_source_families(&self, network: &Network) -> Result<(), String> {
        let Some(first) = self.source_ranges.iter().flatten().next() else { return Ok(()) };
        let is_published_in = |family: Family| {
            let mut published = self.ports.iter().filter_map(|mapping| mapping.published);
            !self.publishes()
                || published
                    .any(|published| published.address.is_none_or(|address| Family::of(address) == family))
        };
        let has_range_in =
            |family: Family| self.source_ranges.iter().flatten().any(|range| range.family() == family);
        if network.families().any(|family| is_published_in(family) && has_range_in(family)) {
            return Ok(());
        }
        let family = first.family();
        let cause = if network.families().any(|own| own == family) {
            format!("none of its ports is published on {family}")
        } else {
            format!("the cluster has no {family}")
        };
        Err(format!(
            "its source ranges are all {family}, but {cause}, so they deny all clients; add a range of the other family"
        ))
    }

    fn check_allow_lists(&self) -> Result<(), String> {
        let (count, limit) = (self.allowed_peer_count(), limits::ALLOWED_PEERS_PER_SERVICE);
        if count > limit {
            Err(format!("allow_from and allow_to have {count} items, and the limit is {limit}"))
        } else if self.has_allow_list() && !self.backends.is_empty() {
            Err("allow_from and allow_to are enforced by each workload's own node, so they cannot go with fixed \
                 backends; use source_ranges, or the backends' own firewall"
                .into())
        } else {
            Ok(())
        }
    }

    fn check_probe(&self) -> Result<(), &'static str> {
        match self.check {
            Some(_) if self.probe().is_none() => Err("it has no TCP port, so its check must name one"),
            Some(_) if !self.backends.is_empty() => {
                Err("a check is run by each workload's own node, so it cannot go with fixed backends")
            }
            _ => Ok(()),
        }
    }

    fn check_addresses(&self, network: &Network) -> Result<(), (Part, String)> {
        for (index, &address) in self.addresses.iter().enumerate() {
            let refuse = |reason| Err((Part::Address(index), reason));
            let family = Family::of(address);
            let Some(range) = network.services.iter().find(|range| range.family() == family) else {
                return refuse(format!("address {address}: the cluster has no {family}"));
            };
            if !range.contains(address) {
                return refuse(format!("address {address} is outside the service range {range}"));
            }
            if address <= range.gateway() || address == range.net().broadcast() {
                return refuse(format!("address {address} is reserved, as an end of the range {range}"));
            }
            if self.addresses[..index].iter().any(|&other| Family::of(other) == family) {
                return refuse(format!("address {address}: a service has only one {family} address"));
            }
        }
        Ok(())
    }

    fn check_ports(&self, network: &Network, families: &[Family]) -> Result<(), (Part, String)> {
        if self.ports.is_empty() && !self.has_allow_list() {
            return Err((Part::Whole, "it has no ports; add one, such as ports: [\"8000:80\"]".into()));
        }
        let mut frontends = 0;
        for (index, mapping) in self.ports.iter().enumerate() {
            frontends += mapping.frontend_count(families.len());
            if frontends * self.backends.len().max(1) > limits::PATHS_PER_SERVICE {
                let limit = limits::PATHS_PER_SERVICE;
                return Err((
                    Part::Port(index),
                    format!("its ports times its backends pass the limit of {limit}"),
                ));
            }
            let Some(address) = mapping.published.and_then(|published| published.address) else { continue };
            network
                .check_published_at(address)
                .map_err(|reason| (Part::Port(index), format!("port \"{mapping}\": {reason}")))?;
        }
        let mut seen = HashMap::new();
        for (index, frontend, _) in self.published(families) {
            let refuse = |reason| Err((Part::Port(index), reason));
            if let Some(user) = network.reserved_for(frontend.protocol, frontend.port) {
                return refuse(format!("{frontend} cannot be published: Selvedge's {user} uses it"));
            }
            if let Some(first) = seen.insert(frontend, index) {
                return refuse(format!("{frontend} is published twice, first by \"{}\"", self.ports[first]));
            }
        }
        Ok(())
    }

    fn check_backends(&self, network: &Network, families: &[Family]) -> Result<(), (Part, String)> {
        if self.backends.len() > limits::BACKENDS_PER_SERVICE {
            let count = self.backends.len();
            let limit = limits::BACKENDS_PER_SERVICE;
            return Err((Part::Backend(limit), format!("it has {count} backends, and the limit is {limit}")));
        }
        let mut seen = HashSet::new();
        for (index, backend) in self.backends.iter().enumerate() {
            let refuse = |reason: &str| Err((Part::Backend(index), format!("backend {backend} {reason}")));
            let address = backend.address;
            if !families.contains(&Family::of(address)) {
                return refuse(&format!("is {}, which the cluster does not have", Family::of(address)));
            }
            if address.is_unspecified()
                || address.is_loopback()
                || address.is_multicast()
                || address == Ipv4Addr::BROADCAST
            {
                return refuse("is not an address that other nodes can reach");
            }
            if network.services.iter().any(|range| range.contains(address)) {
                return refuse("is in the service range, and one service cannot be the backend of another");
            }
            if let Some(Err(reason)) = backend.node.as_ref().map(|node| check_name("node", node.as_str())) {
                return Err((Part::Backend(index), reason.0));
            }
            if !seen.insert((address, backend.port)) {
                return refuse("is listed twice");
            }
        }
        Ok(())
    }
}

/// The timeout of session affinity: whole seconds, from one to a day.
#[derive(Clone, Copy, Debug, PartialEq, Eq, SerializeDisplay)]
pub struct Affinity(Duration);

impl From<Affinity> for Duration {
    fn from(affinity: Affinity) -> Self {
        affinity.0
    }
}

impl FromStr for Affinity {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text)) {
            Ok(timeout) if timeout.subsec_nanos() == 0 && (1..=86_400).contains(&timeout.as_secs()) => {
                Ok(Self(timeout))
            }
            _ => Err(Invalid(format!("affinity {} is not a time from 1s to 24h, such as 10m", quoted(text)))),
        }
    }
}

impl fmt::Display for Affinity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl<'de> Deserialize<'de> for Affinity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        user_input::parsed(deserializer, "a timeout such as 10m")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Capabilities, Vxlan};

    fn list<T: FromStr<Err: fmt::Debug>>(text: &str) -> Vec<T> {
        text.split_whitespace().map(|item| item.parse().unwrap()).collect()
    }

    #[test]
    fn source_ranges_that_no_client_can_match_are_an_error_but_can_be_served() {
        let ipv4 = ["10.32.0.0/12", "10.48.0.0/16"];
        let ipv6 = ["fd00:1::/48", "fd00:2::/108"];
        let dual = ["10.32.0.0/12 fd00:1::/48", "10.48.0.0/16 fd00:2::/108"];
        for ([workloads, services], ports, ranges, error) in [
            (ipv4, "8000:80", "::/0", Some("the cluster has no IPv6")),
            (ipv6, "8000:80", "192.0.2.0/24", Some("the cluster has no IPv4")),
            (dual, "0.0.0.0:8000:80 90", "::/0", Some("none of its ports is published on IPv6")),
            (ipv4, "8000:80", "::/0 192.0.2.0/24", None),
            (ipv4, "8000:80", "", None),
            (dual, "8000:80", "::/0", None),
        ] {
            let network = Network {
                workloads: list(workloads),
                services: list(services),
                vxlan: Vxlan::default(),
                capabilities: Capabilities::default(),
            };
            let spec =
                ServiceSpec { ports: list(ports), source_ranges: Some(list(ranges)), ..Default::default() };
            assert_eq!(spec.check(&network), Ok(()));
            let reason = spec.check_source_families(&network).err();
            assert_eq!(reason.is_some(), error.is_some(), "{ports} from {ranges}");
            assert!(reason.unwrap_or_default().contains(error.unwrap_or_default()), "{ports} from {ranges}");
        }
    }
}
