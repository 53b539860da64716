//! A container that is attached to the network.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{
    AllowLists, Backend, BackendGroup, BackendState, Family, Frontend, Membership, Networks, NodeName,
    Origin, Port, Protocol, Scope, Service, ServiceName, Target, Timestamp, Weight, policy::Pod,
    spec::is_default, unspecified,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workload {
    pub name: String,
    pub created: Timestamp,
    /// One address for each family of the cluster, IPv4 first.
    pub addresses: Vec<IpAddr>,
    /// The services that the workload is a backend of.
    #[serde(default)]
    pub services: Vec<ServiceName>,
    #[serde(default)]
    pub weight: Weight,
    #[serde(default)]
    pub host_ports: Vec<HostPort>,
    /// The workload's Compose project. Its DNS queries are resolved in that project first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub project: Option<String>,
    /// The DNS names that the workload shares with its replicas, each qualified by its project.
    #[serde(default, skip_serializing_if = "is_default")]
    pub aliases: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub health: Health,
    /// The services whose health check the workload fails.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failing: Vec<ServiceName>,
    /// Whether the runtime listens on the workload's host ports, only to reserve them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ports_are_held: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub pod: Option<Pod>,
    /// Further services that allow lists count the workload among, although it is not their backend.
    #[serde(default, skip_serializing_if = "is_default")]
    pub counts_as: Vec<ServiceName>,
    /// The allow lists in the container's own labels.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allowed: AllowLists,
    /// Whether the container has labels that its runtime has not reported yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels_pending: bool,
    /// The network that this attachment is on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub network: Membership,
    /// The networks of the same container's other attachments.
    #[serde(default, skip_serializing_if = "is_default")]
    pub other_networks: Vec<Membership>,
    /// The addresses of those workloads.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_addresses: Vec<IpAddr>,
}

/// A workload's health according to its runtime, ordered from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    #[default]
    #[serde(rename = "well")]
    Healthy,
    /// The workload is healthy, and has been told to stop.
    Stopping,
    /// The workload is not running, is paused, or fails its runtime's health check.
    #[serde(rename = "unwell")]
    Unhealthy,
}

/// A port of one node that leads to one of its workloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostPort {
    /// None for every address of the node.
    pub address: Option<IpAddr>,
    pub protocol: Protocol,
    pub port: u16,
    pub target: u16,
}

impl HostPort {
    /// The frontends that this port claims for a workload with addresses of these families.
    pub fn frontends(self, families: impl Iterator<Item = Family>) -> impl Iterator<Item = Frontend> {
        families.filter_map(move |family| {
            let address = self.address.unwrap_or(unspecified(family));
            (Family::of(address) == family).then_some(Frontend {
                address,
                protocol: self.protocol,
                port: self.port,
            })
        })
    }
}

impl Workload {
    /// A container's routes choose among its addresses without regard to networks, so each address is on all of them.
    pub fn networks(&self) -> Networks {
        self.other_networks.iter().chain([&self.network]).collect()
    }

    /// The workload's state in `service`, or with None its worst state in any service.
    pub fn state(&self, service: Option<&ServiceName>, is_drained: bool) -> BackendState {
        let fails = service.map_or(!self.failing.is_empty(), |service| self.failing.contains(service));
        if fails || self.health == Health::Unhealthy {
            BackendState::Down
        } else if is_drained || self.health == Health::Stopping {
            BackendState::Draining
        } else {
            BackendState::Ready
        }
    }

    /// The workload as a backend of the services in which it is not down.
    pub fn group(&self, node: &NodeName, is_drained: bool) -> BackendGroup {
        let is_up = |service: &&ServiceName| self.state(Some(service), is_drained) != BackendState::Down;
        let services = self.services.iter().filter(is_up).cloned().collect();
        let is_leaving = is_drained || self.health == Health::Stopping;
        let state = if is_leaving { BackendState::Draining } else { BackendState::Ready };
        let backend = |&address| Backend {
            name: Some(self.name.as_str().into()),
            address,
            port: None,
            node: Some(node.clone()),
            weight: self.weight,
            state,
            hints: None,
        };
        BackendGroup {
            services,
            backends: self.addresses.iter().map(backend).collect(),
            ..Default::default()
        }
    }

    /// The workload's host ports, as a service that only its own node knows of. The ports were free when the workload
    /// got them, so this service counts as older than any other, even one that was created earlier with other ports.
    pub fn host_port_service(&self) -> Option<Service> {
        let claims = |host_port: &HostPort| {
            let scope = Scope::Published { take_over: self.ports_are_held };
            let target = host_port.target;
            (host_port.frontends(self.addresses.iter().copied().map(Family::of))).map(move |frontend| {
                Port::new(frontend, Origin::UserSpecified, scope, Target::Number(target))
            })
        };
        let ports: Vec<_> = self.host_ports.iter().flat_map(claims).collect();
        (!ports.is_empty()).then_some(Service { created: Timestamp::default(), ports })
    }
}
