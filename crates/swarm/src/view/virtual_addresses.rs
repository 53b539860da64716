//! Translates a service's virtual address on an overlay network. The address covers every port, and its backends are
//! only the tasks' addresses on that network, so networks stay isolated.

use std::net::IpAddr;

use selvedge_model::{
    Backend, BackendGroup, BackendState, Capabilities, Change, Frontend, GroupId, Masquerade, Network, Node,
    Origin, Port, Protocol, Scope, Service, ServiceName, Target, Timestamp, Vxlan, unspecified,
};

use super::View;
use crate::{
    labels::ServiceOptions,
    records::{Id, ServiceRecord},
};

impl View {
    /// The network that a virtual address is on, and the name of its service.
    pub fn owner_of(&self, address: IpAddr) -> Option<(&Id, &str)> {
        self.services.values().find_map(|service| {
            let (network, _) = service.addresses.iter().find(|(_, vip)| *vip == address)?;
            Some((network, service.name.as_str()))
        })
    }

    /// Returns the complete state for a network's load balancer namespace that has just appeared.
    pub fn snapshot_of(&self, network: &Id) -> Vec<Change> {
        let settings = Network {
            workloads: Vec::new(),
            services: Vec::new(),
            vxlan: Vxlan::default(),
            capabilities: Capabilities {
                lease: true,
                any_port_frontends: true,
                dedicated_namespace: true,
                assigns_frontend_addresses: true,
                ..Capabilities::NONE
            },
        };
        let own = Node::new(Timestamp::default(), Vec::new(), unspecified(selvedge_model::Family::V4), 0);
        let mut changes = vec![Change::Network(Some(settings)), Change::Node(self.node.clone(), Some(own))];
        for (id, service) in &self.services {
            for (swarm, (_, address)) in
                self.swarm.iter().zip(service.addresses.iter().find(|(network_id, _)| network_id == network))
            {
                changes.extend(self.virtual_address_changes(
                    id,
                    service,
                    &ServiceOptions::new(&swarm.defaults, service),
                    network,
                    *address,
                ));
            }
        }
        changes
    }

    pub(super) fn virtual_address_changes(
        &self,
        id: &Id,
        service: &ServiceRecord,
        options: &ServiceOptions,
        network: &Id,
        address: IpAddr,
    ) -> [Change; 2] {
        let name = ServiceName::new(service.name.as_str());
        let port = |protocol| Port {
            inside: options.inside,
            outside: options.inside,
            affinity: options.affinity.map(Into::into),
            // Without masquerading, a task on the same network would reply to the client directly and bypass the
            // translation.
            masquerade: Masquerade::Everybody,
            ..Port::new(
                Frontend { address, protocol, port: 0 },
                Origin::Allocated,
                Scope::Virtual,
                Target::Number(0),
            )
        };
        let backends = self.tasks_of(id).filter_map(|task| {
            let (_, address) = task.record.addresses.iter().find(|(network_id, _)| network_id == network)?;
            Some(Backend::new(
                *address,
                Some(task.record.node.clone()),
                BackendState::of_workload(task.is_draining()),
            ))
        });
        let group =
            BackendGroup { services: vec![name.clone()], backends: backends.collect(), ..Default::default() };
        [
            Change::Group(GroupId::new(name.as_str()), Some(group)),
            Change::Service(
                name,
                Some(Service { created: service.created, ports: Protocol::ALL.map(port).into() }),
            ),
        ]
    }
}

pub fn removal(name: &ServiceName) -> [Change; 2] {
    [Change::Group(GroupId::new(name.as_str()), None), Change::Service(name.clone(), None)]
}
