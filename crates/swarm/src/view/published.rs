//! Translates a service's published ports into frontends and backends.
//!
//! A task has no address that other nodes can reach. The node where a client's connection arrives therefore picks
//! either one of its own tasks or another node, weighted by that node's number of tasks. In the second case it forwards
//! to the same port on that node's overlay address, where a second frontend, the relay, picks one of the local tasks.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use selvedge_model::{
    Backend, BackendGroup, BackendState, Change, Family, Frontend, GroupId, Locality, Masquerade, NodeName,
    Origin, Port, Protocol, Scope, Service, ServiceName, Target, Weight, unspecified,
};

use super::{Task, View};
use crate::{
    labels::ServiceOptions,
    records::{Id, PublishedPort, ServiceRecord},
    restriction::Restriction,
};

/// dockerd binds every published port, but only to reserve it, so Selvedge takes the port over despite that socket.
const SCOPE: Scope = Scope::Published { take_over: true };

const RELAY_SUFFIX: &str = " (relay)";

#[derive(Default)]
pub struct Published {
    pub groups: Vec<GroupId>,
    /// For each port that stays with Swarm, a message with the reason.
    pub left_to_swarm: Vec<((Protocol, u16), String)>,
}

impl View {
    pub(super) fn publish(
        &self,
        id: &Id,
        service: &ServiceRecord,
        options: &ServiceOptions,
        restriction: Option<&Restriction>,
        changes: &mut Vec<Change>,
    ) -> Published {
        let name = ServiceName::new(service.name.as_str());
        if service.ports.is_empty() {
            changes.extend(removal(&name));
            return Published::default();
        }
        let is_eligible = |task: &Task<'_>| {
            task.record.is_published
                && (task.record.node == self.node || options.outside == Locality::Cluster)
        };
        let tasks: Vec<_> = self.tasks_of(id).filter(is_eligible).collect();

        let mut entry_ports = Vec::new();
        let mut relays = Vec::new();
        let mut left_to_swarm = Vec::new();
        for &port in &service.ports {
            match self.reason_to_leave_to_swarm(port, &tasks) {
                None => entry_ports.extend(self::entry_ports(port, options, restriction)),
                Some(reason) => {
                    entry_ports
                        .extend(restriction.into_iter().flat_map(|restriction| delegated(restriction, port)));
                    let message =
                        format!("port {}/{} stays with Swarm: {reason}", port.published, port.protocol);
                    left_to_swarm.push(((port.protocol, port.published), message));
                }
            }
            relays.extend(self.gateway(&self.node).map(|gateway| frontend(gateway, port, options)));
        }

        let groups = self.groups(id, service, &tasks);
        let relay = relay_name(&name);
        let published = Published { groups: groups.keys().cloned().collect(), left_to_swarm };
        changes.extend(groups.into_iter().map(|(id, group)| Change::Group(id, Some(group))));
        changes.extend([
            Change::Service(relay, Some(Service { created: service.created, ports: relays })),
            Change::Service(name, Some(Service { created: service.created, ports: entry_ports })),
        ]);
        published
    }

    /// Builds the backend groups of the service and of its relay, one for each distinct set of target ports.
    fn groups(
        &self,
        id: &Id,
        service: &ServiceRecord,
        tasks: &[Task<'_>],
    ) -> BTreeMap<GroupId, BackendGroup> {
        let name = ServiceName::new(service.name.as_str());
        let relay = relay_name(&name);
        let mut groups = BTreeMap::new();
        let mut add = |owner: &ServiceName, targets: Vec<u16>, backend| {
            let group = groups.entry(GroupId::new(format!("{owner} {targets:?}"))).or_insert_with(|| {
                let named_ports = service.ports.iter().map(port_name).zip(targets).collect();
                BackendGroup { services: vec![owner.clone()], named_ports, backends: Vec::new() }
            });
            group.backends.push(backend);
        };

        for (id, container) in self.containers.tasks.iter().filter(|(_, container)| container.service == *id)
        {
            let (Some(address), record) = (container.address, self.tasks.get(id)) else { continue };
            let targets = Vec::from_iter(
                service.ports.iter().map(|port| record.map_or(port.target, |record| record.target(port))),
            );
            // Another node may learn that a task is ready before this node does, so any live container is a last-resort
            // backend.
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
        let gateway = self.gateway(node).filter(|_| self.reason_not_to_relay_to(node).is_none())?;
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
fn entry_ports(
    port: PublishedPort,
    options: &ServiceOptions,
    restriction: Option<&Restriction>,
) -> Vec<Port> {
    let open = |address, sources| Port {
        inside: options.outside,
        outside: options.outside,
        sources,
        ..frontend(address, port, options)
    };
    let Some(restriction) = restriction else {
        // The IPv6 frontend has no backends, so it refuses connections. Without it, they would hang on dockerd's
        // socket.
        let target = Target::Named("".into());
        let refusing =
            Port { target, preserves_client_ip: false, ..frontend(unspecified(Family::V6), port, options) };
        return vec![open(unspecified(Family::V4), None), refusing];
    };
    let take_over = |delegated_port: Port| match (delegated_port.scope, delegated_port.frontend.family()) {
        (Scope::Delegated, Family::V4) => open(delegated_port.frontend.address, delegated_port.sources),
        _ => Port { scope: Scope::Closed, sources: None, ..delegated_port },
    };
    delegated(restriction, port).map(take_over).collect()
}

fn frontend(address: IpAddr, port: PublishedPort, options: &ServiceOptions) -> Port {
    let frontend = Frontend { address, protocol: port.protocol, port: port.published };
    Port {
        affinity: options.affinity.map(Into::into),
        masquerade: if options.preserves { Masquerade::Host } else { Masquerade::Everybody },
        preserves_client_ip: options.preserves,
        ..Port::new(frontend, Origin::Allocated, SCOPE, Target::Named(port_name(&port)))
    }
}

fn port_name(port: &PublishedPort) -> Arc<str> {
    format!("{}/{}", port.published, port.protocol).into()
}

fn relay_name(name: &ServiceName) -> ServiceName {
    ServiceName::new(format!("{name}{RELAY_SUFFIX}"))
}

/// The service of a relay, or else `name` itself.
pub fn relayed_service(name: &ServiceName) -> ServiceName {
    ServiceName::new(name.as_str().trim_end_matches(RELAY_SUFFIX))
}

pub fn removal(name: &ServiceName) -> [Change; 2] {
    [name.clone(), relay_name(name)].map(|name| Change::Service(name, None))
}
