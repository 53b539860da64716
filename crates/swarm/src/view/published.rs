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

use super::{Task, View};
use crate::{
    labels::Wishes,
    records::{Id, PublishedPort, ServiceRecord},
    restriction::Restriction,
};

/// dockerd keeps every published port open, only so that nobody else takes it.
const SCOPE: Scope = Scope::Published { take_over: true };

#[derive(Default)]
pub struct Published {
    pub groups: Vec<GroupId>,
    /// Why each port that stays with Swarm does.
    pub left: Vec<String>,
}

impl View {
    pub(super) fn publish(
        &self,
        id: &Id,
        service: &ServiceRecord,
        wishes: &Wishes,
        restriction: Option<&Restriction>,
        changes: &mut Vec<Change>,
    ) -> Published {
        let name = ServiceName::new(service.name.as_str());
        if service.ports.is_empty() {
            changes.extend(withdrawal(&name));
            return Published::default();
        }
        let counts = |task: &Task<'_>| {
            task.record.is_published && (task.record.node == self.node || wishes.outside == Locality::Cluster)
        };
        let tasks: Vec<_> = self.tasks_of(id).filter(counts).collect();

        let (mut entrances, mut relays, mut left) = (Vec::new(), Vec::new(), Vec::new());
        for &port in &service.ports {
            match self.obstacle(port, &tasks) {
                None => entrances.extend(self::entrances(port, wishes, restriction)),
                Some(why) => {
                    entrances
                        .extend(restriction.into_iter().flat_map(|restriction| delegated(restriction, port)));
                    left.push(format!("port {}/{} stays with Swarm: {why}", port.published, port.protocol));
                }
            }
            relays.extend(self.gateway(&self.node).map(|gateway| frontend(gateway, port, wishes)));
        }

        let (groups, relay) = (self.groups(id, service, &tasks), relay_name(&name));
        let published = Published { groups: groups.keys().cloned().collect(), left };
        changes.extend(groups.into_iter().map(|(id, group)| Change::Group(id, Some(group))));
        changes.extend([
            Change::Service(relay, Some(Service { created: service.created, ports: relays })),
            Change::Service(name, Some(Service { created: service.created, ports: entrances })),
        ]);
        published
    }

    /// One for each frontend's service and set of target ports.
    fn groups(
        &self,
        id: &Id,
        service: &ServiceRecord,
        tasks: &[Task<'_>],
    ) -> BTreeMap<GroupId, BackendGroup> {
        let name = ServiceName::new(service.name.as_str());
        let (relay, mut groups) = (relay_name(&name), BTreeMap::new());
        let mut add = |to: &ServiceName, targets: Vec<u16>, backend| {
            let group = groups.entry(GroupId::new(format!("{to} {targets:?}"))).or_insert_with(|| {
                let named_ports = service.ports.iter().map(port_name).zip(targets).collect();
                BackendGroup { services: vec![to.clone()], named_ports, backends: Vec::new() }
            });
            group.backends.push(backend);
        };

        for (id, container) in self.containers.tasks.iter().filter(|(_, container)| container.service == *id)
        {
            let (Some(address), record) = (container.address, self.tasks.get(id)) else { continue };
            let targets = Vec::from_iter(
                service.ports.iter().map(|port| record.map_or(port.target, |it| it.target(port))),
            );
            // Another node may hear that a task is ready before this one does, so any that lives is a last resort.
            let is_draining =
                record.is_none_or(|record| Task { record, report: &container.report }.is_draining());
            let backend =
                Backend::new(address, Some(self.node.clone()), BackendState::of_workload(is_draining));
            if record.is_some_and(|record| record.is_published) {
                add(&name, targets.clone(), backend.clone());
            }
            add(&relay, targets, backend);
        }

        let mut ready_on = BTreeMap::<_, usize>::new();
        for task in tasks.iter().filter(|task| task.record.node != self.node) {
            *ready_on.entry(&task.record.node).or_default() += usize::from(!task.is_draining());
        }
        for backend in ready_on.into_iter().filter_map(|(node, ready)| self.as_backend(node, ready)) {
            add(&name, service.ports.iter().map(|port| port.published).collect(), backend);
        }
        groups
    }

    fn as_backend(&self, node: &NodeName, ready: usize) -> Option<Backend> {
        let weight = Weight::try_from(ready.clamp(1, Weight::MAX.into()) as i64).ok()?;
        let gateway = self.gateway(node).filter(|_| self.why_not_relay_to(node).is_none())?;
        Some(Backend {
            weight,
            ..Backend::new(gateway, Some(node.clone()), BackendState::of_workload(ready == 0))
        })
    }
}

fn delegated(restriction: &Restriction, port: PublishedPort) -> impl Iterator<Item = Port> {
    restriction.delegated((port.protocol, port.published), Origin::Allocated)
}

/// The frontends of a port that Selvedge serves.
fn entrances(port: PublishedPort, wishes: &Wishes, restriction: Option<&Restriction>) -> Vec<Port> {
    let open = |address, sources| Port {
        inside: wishes.outside,
        outside: wishes.outside,
        sources,
        ..frontend(address, port, wishes)
    };
    let Some(restriction) = restriction else {
        // With no backends it refuses. Left alone, IPv6 would hang on dockerd's socket.
        let target = Target::Named("".into());
        let refusing = Port { target, preserves: false, ..frontend(unspecified(Family::V6), port, wishes) };
        return vec![open(unspecified(Family::V4), None), refusing];
    };
    let take_over = |theirs: Port| match (theirs.scope, theirs.frontend.family()) {
        (Scope::Delegated, Family::V4) => open(theirs.frontend.address, theirs.sources),
        _ => Port { scope: Scope::Closed, sources: None, ..theirs },
    };
    delegated(restriction, port).map(take_over).collect()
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

pub fn withdrawal(name: &ServiceName) -> [Change; 2] {
    [name.clone(), relay_name(name)].map(|name| Change::Service(name, None))
}
