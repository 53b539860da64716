//! A service's published ports.
//!
//! A task has no address that other nodes can reach. So the node that a client enters by picks one of its own tasks,
//! or another node, weighted by that node's tasks. It sends to the same port at that node's address in our overlay,
//! where a second frontend, the relay, picks among the tasks there.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use selvedge_model::{
    Backend, BackendGroup, BackendState, Change, Conceal, Family, Frontend, GroupId, Locality, NodeName,
    Origin, Port, Scope, Service, ServiceName, Target, Weight, unspecified,
};

use super::{View, labels::Wishes};
use crate::records::{Id, PublishedPort, ServiceRecord, TaskRecord};

/// dockerd keeps every published port open, only so that nobody else takes it.
const SCOPE: Scope = Scope::Published { take_over: true };

impl View {
    /// Returns why each port that stays with Swarm does.
    pub(super) fn publish(
        &self,
        id: &Id,
        service: &ServiceRecord,
        wishes: &Wishes,
        changes: &mut Vec<Change>,
    ) -> Vec<String> {
        let name = ServiceName::new(service.name.as_str());
        if service.ports.is_empty() {
            changes.extend(withdrawal(&name));
            return Vec::new();
        }
        let tasks: Vec<_> = self.tasks_of(id).filter(|(_, task)| task.is_published).collect();
        let mut on_others = BTreeMap::<_, Vec<_>>::new();
        for (_, task) in
            tasks.iter().filter(|(_, task)| task.node != self.node && wishes.outside == Locality::Cluster)
        {
            on_others.entry(&task.node).or_default().push(*task);
        }
        let needed = on_others.iter().filter(|(_, tasks)| tasks.iter().any(|task| !task.is_draining));
        let needed: Vec<_> = needed.map(|(&node, _)| node).collect();

        let (mut entrances, mut relays, mut left) = (Vec::new(), Vec::new(), Vec::new());
        for &port in &service.ports {
            match self.obstacle(port, &needed) {
                None => entrances.extend(self.entrances(port, wishes)),
                Some(why) => {
                    left.push(format!("port {}/{} stays with Swarm: {why}", port.published, port.protocol))
                }
            }
            relays.extend(self.gateway(&self.node).map(|gateway| frontend(gateway, port, wishes)));
        }

        let own = |id: &Id, is_draining| {
            let address = self.containers.tasks.get(id)?.address?;
            Some(Backend::new(address, Some(self.node.clone()), BackendState::of_workload(is_draining)))
        };
        let here = tasks
            .iter()
            .filter(|(_, task)| task.node == self.node)
            .filter_map(|(id, task)| own(id, task.is_draining));
        let elsewhere = on_others.iter().filter_map(|(node, tasks)| self.as_backend(node, tasks));
        // Another node may hear that a task is ready before this one does, so any that lives is a last resort.
        let living = self.containers.tasks.iter().filter(|(_, container)| container.service == *id);
        let relayed =
            living.filter_map(|(id, _)| own(id, self.tasks.get(id).is_none_or(|task| task.is_draining)));

        let group = |service_name: &ServiceName, number: fn(&PublishedPort) -> u16, backends| {
            let named_ports = service.ports.iter().map(|port| (port_name(port), number(port))).collect();
            Some(BackendGroup { services: vec![service_name.clone()], named_ports, backends })
        };
        let ([here_id, elsewhere_id, relayed_id], relay) = (group_ids(&name), relay_name(&name));
        changes.extend([
            Change::Group(here_id, group(&name, |port| port.target, here.collect())),
            Change::Group(elsewhere_id, group(&name, |port| port.published, elsewhere.collect())),
            Change::Group(relayed_id, group(&relay, |port| port.target, relayed.collect())),
            Change::Service(relay, Some(Service { created: service.created, ports: relays })),
            Change::Service(name, Some(Service { created: service.created, ports: entrances })),
        ]);
        left
    }

    /// Why taking a port over would make things worse.
    fn obstacle(&self, port: PublishedPort, needed: &[&NodeName]) -> Option<String> {
        if self.swarm.as_ref()?.ingress_is_encrypted {
            return Some("the ingress network is encrypted, and Selvedge's overlay is not".into());
        }
        if let Some(user) = self.network()?.own_use(port.protocol, port.published) {
            return Some(format!("Selvedge's {user} uses that number"));
        }
        if let Some(absent) =
            needed.iter().find(|node| !self.nodes.get(node).is_some_and(|node| node.is_present))
        {
            return Some(format!("it has a task on node {:?}, where no agent serves", self.hostname(absent)));
        }
        [&self.node].iter().chain(needed).find_map(|node| {
            let hazards = &self.nodes.get(node)?.hazards;
            let hazard = hazards
                .iter()
                .find(|it| [port.published, port.target].iter().any(|&n| it.covers(port.protocol, n)))?;
            let hostname = self.hostname(node);
            Some(format!(
                "on node {hostname:?}, this rule would match other packets than it does now: {}",
                hazard.rule
            ))
        })
    }

    fn entrances(&self, port: PublishedPort, wishes: &Wishes) -> Vec<Port> {
        let open = |address| Port {
            inside: wishes.outside,
            outside: wishes.outside,
            ..frontend(address, port, wishes)
        };
        // With no backends it refuses. Left alone, IPv6 would hang on dockerd's socket, and IPv4 reach Swarm's mesh.
        let closed = |family| Port {
            target: Target::Named("".into()),
            preserves: false,
            ..frontend(unspecified(family), port, wishes)
        };
        let Some(ranges) = &wishes.addresses else {
            return vec![open(unspecified(Family::V4)), closed(Family::V6)];
        };
        let own = self.nodes.get(&self.node).and_then(|own| own.node.as_ref());
        let own: Vec<_> =
            own.iter().flat_map(|own| own.aliases.iter().chain([&own.address])).copied().collect();
        let addresses = ranges.iter().flat_map(|range| match range.net().prefix_len() {
            // Whichever node has it, whenever it does.
            32 => vec![range.net().addr()],
            _ => own
                .iter()
                .copied()
                .chain([[127, 0, 0, 1].into()])
                .filter(|&own| range.contains(own))
                .collect(),
        });
        addresses.map(open).chain([Family::V4, Family::V6].map(closed)).collect()
    }

    fn as_backend(&self, node: &NodeName, tasks: &[&TaskRecord]) -> Option<Backend> {
        let ready = tasks.iter().filter(|task| !task.is_draining).count();
        let weight = Weight::try_from(ready.clamp(1, Weight::MAX.into()) as i64).ok()?;
        let gateway = self.gateway(node).filter(|_| self.nodes[node].is_present)?;
        Some(Backend {
            weight,
            ..Backend::new(gateway, Some(node.clone()), BackendState::of_workload(ready == 0))
        })
    }

    fn gateway(&self, node: &NodeName) -> Option<IpAddr> {
        Some(self.nodes.get(node)?.node.as_ref()?.subnets.first()?.gateway())
    }
}

fn frontend(address: IpAddr, port: PublishedPort, wishes: &Wishes) -> Port {
    let frontend = Frontend { address, protocol: port.protocol, port: port.published };
    Port {
        affinity: wishes.affinity.map(Into::into),
        conceal: if wishes.preserves { Conceal::Host } else { Conceal::Everybody },
        preserves: wishes.preserves,
        ..Port::new(frontend, Origin::Allocated, SCOPE, Target::Named(port_name(&port)))
    }
}

fn port_name(port: &PublishedPort) -> Arc<str> {
    format!("{}/{}", port.published, port.protocol).into()
}

fn relay_name(name: &ServiceName) -> ServiceName {
    ServiceName::new(format!("{name} (relay)"))
}

fn group_ids(name: &ServiceName) -> [GroupId; 3] {
    ["here", "elsewhere", "relayed"].map(|kind| GroupId::new(format!("{name}/{kind}")))
}

pub fn withdrawal(name: &ServiceName) -> Vec<Change> {
    let services = [name.clone(), relay_name(name)].map(|name| Change::Service(name, None));
    group_ids(name).map(|id| Change::Group(id, None)).into_iter().chain(services).collect()
}
