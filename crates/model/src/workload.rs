//! A container that is attached to the network.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{
    Backend, BackendGroup, BackendState, Family, Frontend, NodeName, Origin, Port, Protocol, Scope, Service,
    ServiceName, Target, Timestamp, Weight, unspecified,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// The workload as a backend of `services`.
    pub fn group(&self, node: &NodeName, state: BackendState, services: Vec<ServiceName>) -> BackendGroup {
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
            let (scope, target) = (Scope::Published { take_over: false }, host_port.target);
            (host_port.frontends(self.addresses.iter().copied().map(Family::of)))
                .map(move |frontend| Port::new(frontend, Origin::Typed, scope, Target::Number(target)))
        };
        let ports: Vec<_> = self.host_ports.iter().flat_map(claims).collect();
        (!ports.is_empty()).then_some(Service { created: Timestamp::default(), ports })
    }
}
