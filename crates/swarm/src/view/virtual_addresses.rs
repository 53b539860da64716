//! A service's virtual address on an overlay network. It stands for every port, and leads to the tasks' addresses
//! on that network alone, so networks stay apart.

use std::net::IpAddr;

use selvedge_model::{
    Backend, BackendGroup, BackendState, Change, Charge, Conceal, Frontend, GroupId, Network, Node, Origin,
    Port, Protocol, Scope, Service, ServiceName, Target, Timestamp, Vxlan, unspecified,
};

use super::View;
use crate::{
    labels::Wishes,
    records::{Id, ServiceRecord},
};

impl View {
    /// The network that a virtual address is on, and the name of its service.
    pub fn owner_of(&self, address: IpAddr) -> Option<(&Id, &str)> {
        self.services.values().find_map(|service| {
            let (network, _) = service.addresses.iter().find(|(_, its)| *its == address)?;
            Some((network, service.name.as_str()))
        })
    }

    /// Everything for a balancer that has just appeared.
    pub fn snapshot_of(&self, network: &Id) -> Vec<Change> {
        let settings = Network {
            workloads: Vec::new(),
            services: Vec::new(),
            vxlan: Vxlan::default(),
            charge: Charge::Balancer,
        };
        let own = Node::new(Timestamp::default(), Vec::new(), unspecified(selvedge_model::Family::V4), 0);
        let mut changes = vec![Change::Network(Some(settings)), Change::Node(self.node.clone(), Some(own))];
        for (id, service) in &self.services {
            for (swarm, (_, address)) in
                self.swarm.iter().zip(service.addresses.iter().find(|(its, _)| its == network))
            {
                changes.extend(self.balance(
                    id,
                    service,
                    &Wishes::new(&swarm.defaults, service),
                    network,
                    *address,
                ));
            }
        }
        changes
    }

    pub(super) fn balance(
        &self,
        id: &Id,
        service: &ServiceRecord,
        wishes: &Wishes,
        network: &Id,
        address: IpAddr,
    ) -> [Change; 2] {
        let name = ServiceName::new(service.name.as_str());
        let port = |protocol| Port {
            inside: wishes.inside,
            outside: wishes.inside,
            affinity: wishes.affinity.map(Into::into),
            // A task on the same network would answer its client directly.
            conceal: Conceal::Everybody,
            ..Port::new(
                Frontend { address, protocol, port: 0 },
                Origin::Allocated,
                Scope::Virtual,
                Target::Number(0),
            )
        };
        let backends = self.tasks_of(id).filter_map(|task| {
            let (_, address) = task.record.addresses.iter().find(|(its, _)| its == network)?;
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

pub fn withdrawal(name: &ServiceName) -> [Change; 2] {
    [Change::Group(GroupId::new(name.as_str()), None), Change::Service(name.clone(), None)]
}
