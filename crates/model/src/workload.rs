//! A container that is attached to the network.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{
    Backend, BackendGroup, BackendState, Family, Frontend, NodeName, Origin, Port, Protocol, Scope, Service,
    ServiceName, Target, Timestamp, Weight, spec::is_default, unspecified,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workload {
    pub name: String,
    pub created: Timestamp,
    /// One for each family of the cluster, IPv4 first.
    pub addresses: Vec<IpAddr>,
    /// The services that it is a backend of.
    #[serde(default)]
    pub services: Vec<ServiceName>,
    #[serde(default)]
    pub weight: Weight,
    #[serde(default)]
    pub host_ports: Vec<HostPort>,
    /// The Compose project that it is part of. Names are looked up there first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub project: Option<String>,
    /// The names that it shares with its replicas, each with its project.
    #[serde(default, skip_serializing_if = "is_default")]
    pub aliases: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub health: Health,
    /// Those of its services whose check it does not pass.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failing: Vec<ServiceName>,
    /// Whether its runtime listens on its host ports, only to keep others from them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ports_are_held: bool,
}

/// What its runtime says of a workload. The best comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    #[default]
    #[serde(rename = "well")]
    Healthy,
    /// It is well, and was told to end.
    Stopping,
    /// It does not run, is paused, or does not pass its runtime's check.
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
    /// What it claims for a workload that has addresses of these families.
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
    /// Its state in one of its services, or the worst that it has in any.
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

    /// Its host ports, as a service that only its own node knows of. It got them only because they were
    /// free, so it counts as older than any other service, however long ago that was created with other ports.
    pub fn host_port_service(&self) -> Option<Service> {
        let claims = |host_port: &HostPort| {
            let (scope, target) = (Scope::Published { take_over: self.ports_are_held }, host_port.target);
            (host_port.frontends(self.addresses.iter().copied().map(Family::of))).map(move |frontend| {
                Port::new(frontend, Origin::UserSpecified, scope, Target::Number(target))
            })
        };
        let ports: Vec<_> = self.host_ports.iter().flat_map(claims).collect();
        (!ports.is_empty()).then_some(Service { created: Timestamp::default(), ports })
    }
}
