//! The Swarm's services and tasks as operators know them. The model has only what each network namespace must do.

use std::net::IpAddr;

use selvedge_api::{Hostnames, PolicySummary, ServiceSummary, WorkloadName, WorkloadSummary};
use selvedge_model::{BackendState, NodeName, PolicyName, ServiceName, Subnet, Timestamp};

use super::View;
use crate::{
    labels::ServiceOptions,
    records::{Id, PublishedPort},
    restriction::Access,
};

impl View {
    pub fn hostnames(&self) -> Hostnames {
        self.nodes.iter().map(|(id, node)| (id, node.hostname.as_str())).collect()
    }

    pub fn has_agent(&self, node: &NodeName) -> bool {
        self.nodes.get(node).is_some_and(|node| node.is_present)
    }

    /// The task that has this address on this node's bridge, or on an overlay network.
    pub fn task_at(&self, address: IpAddr) -> Option<WorkloadName> {
        match self.containers.tasks.iter().find(|(_, container)| container.address == Some(address)) {
            Some((id, container)) => self.task_name(id, &container.service),
            None => {
                self.task_at.get(&address).and_then(|id| self.task_name(id, &self.tasks.get(id)?.service))
            }
        }
    }

    /// The id is as short as in `docker service ps`.
    fn task_name(&self, id: &Id, service: &Id) -> Option<WorkloadName> {
        let service = &self.services.get(service)?.name;
        Some(WorkloadName {
            name: format!("{service}.{id:.12}"),
            namespace: None,
            group: Some(service.clone()),
        })
    }

    pub fn list_tasks(&self) -> impl Iterator<Item = WorkloadSummary> {
        self.tasks.iter().filter_map(|(id, task)| {
            let on_bridge = self.containers.tasks.get(id).and_then(|container| container.address);
            Some(WorkloadSummary {
                name: self.task_name(id, &task.service)?,
                node: task.node.clone(),
                addresses: task.addresses.iter().map(|&(_, address)| address).chain(on_bridge).collect(),
                since: Timestamp::default(),
                labels: None,
            })
        })
    }

    pub fn list_services(&self, wanted: &dyn Fn(&ServiceName) -> bool) -> Vec<ServiceSummary> {
        let ingress = self.swarm.as_ref().and_then(|swarm| swarm.ingress.as_ref());
        let summaries = self.services.iter().filter_map(|(id, service)| {
            let name = Some(ServiceName::new(service.name.as_str())).filter(wanted)?;
            let addresses = service.addresses.iter().filter(|(network, _)| Some(network) != ingress);
            Some(ServiceSummary {
                name,
                addresses: addresses.map(|&(_, address)| address).collect(),
                ports: Vec::new(),
                published: service.ports.iter().map(|port| (port.published, port.protocol, None)).collect(),
                backends: self
                    .tasks_of(id)
                    .map(|task| BackendState::of_workload(task.is_draining()))
                    .collect(),
            })
        });
        summaries.collect()
    }

    /// Swarm has no network policy. The labels that restrict published ports are the nearest thing.
    pub fn list_restrictions(&self) -> Vec<PolicySummary> {
        let summaries = self.services.values().filter_map(|service| {
            let options = ServiceOptions::new(&self.swarm.as_ref()?.defaults, service);
            let rules = [
                describe(&options.access, &service.ports),
                describe(&options.host_access, &service.host_ports),
            ];
            Some(PolicySummary {
                name: PolicyName::new(format!("service {}", service.name)),
                selects: service.name.clone(),
                ingress: Some(
                    Some(Vec::from_iter(rules.into_iter().flatten())).filter(|rules| !rules.is_empty())?,
                ),
                egress: None,
            })
        });
        summaries.collect()
    }
}

fn describe(access: &Access, ports: &[PublishedPort]) -> Option<String> {
    if *access == Access::default() || ports.is_empty() {
        return None;
    }
    let ranges = |ranges: &Vec<Subnet>| Vec::from_iter(ranges.iter().map(ToString::to_string)).join(" or ");
    let clients = if access.is_closed {
        "nobody".into()
    } else {
        access.sources.as_ref().map_or("anyone".into(), ranges)
    };
    let ports =
        Vec::from_iter(ports.iter().map(|port| format!("{}/{}", port.published, port.protocol))).join(", ");
    let place = access.addresses.as_ref().map(|addresses| format!(" of {}", ranges(addresses)));
    Some(format!("allow {clients} at {ports}{}", place.unwrap_or_default()))
}
