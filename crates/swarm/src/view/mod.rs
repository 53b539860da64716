//! One node's view of the Swarm, and its translation into changes to the model. Does no I/O.
//!
//! The host's network namespace and the load balancer namespace of each overlay network are each modelled as a separate
//! cluster.

mod capacity;
mod listing;
mod published;
mod restricted;
mod takeover;
#[cfg(test)]
mod tests;
mod virtual_addresses;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    time::Instant,
};

use selvedge_api::SwarmSummary;
use selvedge_model::{
    Change, GroupId, Network, NodeName, Problem, Protocol, RecordKey, ServiceName, Subject, Subnet, Vxlan,
};
use selvedge_protocol::{Record, Update};
use serde::de::DeserializeOwned;

pub use self::published::relayed_service;
use self::{
    capacity::{Capacity, Demand},
    published::Published,
    restricted::Restricted,
};
use crate::{
    containers::Containers,
    heartbeat::{FirewallConflict, TaskReport},
    labels::ServiceOptions,
    records::{Id, Key, NodeRecord, ServiceRecord, SwarmRecord, TaskRecord},
};

pub struct View {
    node: NodeName,
    swarm: Option<SwarmRecord>,
    nodes: HashMap<NodeName, NodeRecord>,
    services: HashMap<Id, ServiceRecord>,
    tasks: HashMap<Id, TaskRecord>,
    tasks_of: HashMap<Id, BTreeSet<Id>>,
    /// By their addresses on overlay networks.
    task_at: HashMap<IpAddr, Id>,
    containers: Containers,
    /// This node's firewall conflicts. They apply immediately, before any manager knows of them.
    firewall_conflicts: Vec<FirewallConflict>,
    /// For each peer gateway that was probed, whether it answered through the overlay.
    probe_results: HashMap<IpAddr, bool>,
    /// The parse error of each record that cannot be read. Such a record is treated as absent.
    unreadable: BTreeMap<String, String>,

    dirty_nodes: HashSet<NodeName>,
    dirty_services: HashSet<Id>,
    is_all_dirty: bool,
    /// The result of the last translation of each service.
    served: HashMap<Id, Served>,
    restricted: Restricted,
    capacity: Capacity,
}

struct Served {
    name: ServiceName,
    groups: Vec<GroupId>,
    networks: Vec<Id>,
    ports: usize,
    /// A problem for each published port that stays with Swarm.
    ports_with_swarm: Vec<((Protocol, u16), Problem)>,
    problems: Vec<Problem>,
}

#[derive(Clone, Copy)]
struct Task<'a> {
    record: &'a TaskRecord,
    report: &'a TaskReport,
}

impl Task<'_> {
    fn is_draining(self) -> bool {
        self.record.is_unwanted || self.report.is_stopping
    }
}

#[derive(Default)]
pub struct Changes {
    pub host: Vec<Change>,
    /// The changes for each overlay network's load balancer namespace, by network id.
    pub networks: HashMap<Id, Vec<Change>>,
}

impl View {
    pub fn new(node: NodeName) -> Self {
        Self {
            node,
            swarm: None,
            nodes: HashMap::new(),
            services: HashMap::new(),
            tasks: HashMap::new(),
            tasks_of: HashMap::new(),
            task_at: HashMap::new(),
            containers: Containers::default(),
            firewall_conflicts: Vec::new(),
            probe_results: HashMap::new(),
            unreadable: BTreeMap::new(),
            dirty_nodes: HashSet::new(),
            dirty_services: HashSet::new(),
            is_all_dirty: false,
            served: HashMap::new(),
            restricted: Restricted::default(),
            capacity: Capacity::default(),
        }
    }

    pub fn update(&mut self, update: Update) {
        if update.after.is_none() {
            let listed: HashSet<_> = update.records.iter().map(|record| record.key.as_str()).collect();
            let is_gone =
                |name: &&NodeName| !listed.contains(Key::Node((*name).clone()).to_string().as_str());
            for name in Vec::from_iter(self.nodes.keys().filter(is_gone).cloned()) {
                self.set_node(name, None);
            }
            self.services = HashMap::new();
            self.tasks = HashMap::new();
            self.tasks_of = HashMap::new();
            self.task_at = HashMap::new();
            self.unreadable = BTreeMap::new();
            self.is_all_dirty = true;
        }
        for record in update.records {
            match Key::parse(&record.key) {
                None => {}
                Some(Key::Swarm) => {
                    self.swarm = self.read(&record);
                    self.is_all_dirty = true;
                }
                Some(Key::Node(name)) => {
                    let node = self.read(&record);
                    self.set_node(name, node);
                }
                Some(Key::Service(id)) => {
                    match self.read(&record) {
                        Some(service) => self.services.insert(id.clone(), service),
                        None => self.services.remove(&id),
                    };
                    self.dirty_services.insert(id);
                }
                Some(Key::Task(id)) => {
                    let task = self.read(&record);
                    self.set_task(id, task);
                }
            }
        }
    }

    pub fn set_containers(&mut self, containers: Containers) {
        let old = std::mem::replace(&mut self.containers, containers);
        for (one, other) in [(&old, &self.containers), (&self.containers, &old)] {
            let differing =
                one.tasks.iter().filter(|(id, container)| other.tasks.get(*id) != Some(container));
            self.dirty_services.extend(differing.map(|(_, container)| container.service.clone()));
        }
        self.dirty_nodes.extend((old.subnet != self.containers.subnet).then(|| self.node.clone()));
    }

    pub fn containers(&self) -> &Containers {
        &self.containers
    }

    pub fn network(&self) -> Option<Network> {
        let swarm = self.swarm.as_ref()?;
        let vxlan = Vxlan { port: swarm.port, ..Vxlan::default() };
        // Only the subnets assigned to nodes are routed, because the rest of the range may be in use on a LAN.
        Some(Network {
            workloads: Vec::new(),
            services: Vec::new(),
            vxlan,
            capabilities: crate::ingress::CAPABILITIES,
        })
    }

    pub fn ingress_is_encrypted(&self) -> bool {
        self.swarm.as_ref().is_some_and(|swarm| swarm.ingress_is_encrypted)
    }

    /// The VNI in which Swarm's own mesh sends its packets, unless it encrypts them.
    pub fn clear_ingress_vni(&self) -> Option<u32> {
        self.swarm.as_ref().filter(|swarm| !swarm.ingress_is_encrypted)?.ingress_vni
    }

    /// The range from which the nodes' subnets are allocated.
    pub fn range(&self) -> Option<Subnet> {
        self.swarm.as_ref().map(|swarm| swarm.range)
    }

    pub fn firewall_conflicts(&self) -> &[FirewallConflict] {
        &self.firewall_conflicts
    }

    pub fn set_firewall_conflicts(&mut self, firewall_conflicts: Vec<FirewallConflict>) {
        self.is_all_dirty |= self.firewall_conflicts != firewall_conflicts;
        self.firewall_conflicts = firewall_conflicts;
    }

    pub fn set_reachable(&mut self, gateway: IpAddr, has_answered: bool) {
        self.is_all_dirty |= self.probe_results.insert(gateway, has_answered) != Some(has_answered);
    }

    /// The gateways of serving peers that have not answered a probe, each with whether it has been probed yet.
    pub fn unconfirmed_gateways(&self) -> impl Iterator<Item = (IpAddr, bool)> {
        let others = self.nodes.iter().filter(|(name, node)| node.is_present && **name != self.node);
        let gateways = others.filter_map(|(name, _)| self.gateway(name));
        gateways.filter_map(|gateway| match self.probe_results.get(&gateway) {
            Some(true) => None,
            result => Some((gateway, result.is_some())),
        })
    }

    /// Whether the managers list this node as serving, so that other nodes accept its packets.
    pub fn is_present(&self) -> bool {
        self.nodes.get(&self.node).is_some_and(|own| own.is_present)
    }

    pub fn has_subnet(&self) -> bool {
        self.nodes.get(&self.node).is_some_and(|own| own.node.is_some())
    }

    pub fn managers(&self) -> BTreeSet<IpAddr> {
        self.nodes.values().filter_map(|node| node.manager).collect()
    }

    /// Returns all changes since the last call, except to the [network](Self::network).
    pub fn take_changes(&mut self, now: Instant) -> Changes {
        let mut changes = Changes::default();
        for name in std::mem::take(&mut self.dirty_nodes) {
            let mut node = self.nodes.get(&name).and_then(|record| record.node.clone());
            if let Some(own) = node.as_mut().filter(|_| name == self.node) {
                own.attached.extend(self.containers.subnet);
            }
            changes.host.push(Change::Node(name, node));
        }
        if std::mem::take(&mut self.is_all_dirty) {
            self.dirty_services.extend(self.services.keys().chain(self.served.keys()).cloned());
        }
        self.update_capacity();
        // Removals go first, because a new service may reuse the name of a removed one.
        let mut dirty = Vec::from_iter(std::mem::take(&mut self.dirty_services));
        dirty.sort_by_key(|id| self.services.contains_key(id));
        for id in dirty {
            self.translate(id, &mut changes);
        }
        changes.host.extend(self.restricted.close_over_limit_ports());
        changes.host.extend(self.close_removed_ports(now));
        changes
    }

    /// The networks on which any service has a virtual address.
    pub fn networks(&self) -> HashSet<&Id> {
        self.served.values().flat_map(|served| &served.networks).collect()
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let unreadable = self.unreadable.iter().map(|(key, reason)| {
            Problem::error(
                Subject::Record(RecordKey::new(key.as_str())),
                format!("this release cannot read it: {reason}"),
            )
        });
        unreadable.chain(self.served.values().flat_map(|served| &served.problems).cloned())
    }

    /// The problems that concern one published port.
    pub fn problems_at(&self, protocol: Protocol, port: u16) -> impl Iterator<Item = &Problem> {
        let all = self.served.values().flat_map(|served| &served.ports_with_swarm);
        all.filter(move |(published, _)| *published == (protocol, port)).map(|(_, problem)| problem)
    }

    pub fn summary(&self) -> SwarmSummary {
        SwarmSummary {
            hostname: self.hostname(&self.node).into(),
            nodes: self.nodes.len(),
            agents: self.nodes.values().filter(|node| node.is_present).count(),
            services: self.services.len(),
            ports: self.served.values().map(|served| served.ports).sum(),
            ports_with_swarm: self.served.values().map(|served| served.ports_with_swarm.len()).sum(),
        }
    }

    /// Measures the dirty services, and marks as dirty any other service that is admitted or refused as a result.
    fn update_capacity(&mut self) {
        let demands = self.dirty_services.iter().map(|id| {
            let demand =
                self.services.get(id).zip(self.swarm.as_ref()).map(|(service, swarm)| {
                    Demand::of(service, &ServiceOptions::new(&swarm.defaults, service))
                });
            (id.clone(), demand)
        });
        let affected = self.capacity.update(demands);
        self.dirty_services.extend(affected);
    }

    fn translate(&mut self, id: Id, changes: &mut Changes) {
        let before = self.served.remove(&id);
        let mut restrictions = [None, None];
        let mut over_limit_ports = Vec::new();
        let now = self.services.get(&id).zip(self.swarm.as_ref()).map(|(service, swarm)| {
            let name = ServiceName::new(service.name.as_str());
            let options = ServiceOptions::new(&swarm.defaults, service);
            let subject = || Subject::Service(name.clone());
            restrictions = self.restrictions_of(service, &options);
            let is_restricted = restrictions.iter().any(Option::is_some);
            let mut problems = self.enforcement_gaps(service, &options, is_restricted);
            let mut ports_with_swarm = Vec::new();
            let groups = if let Some(reason) = self.capacity.refusal(&id) {
                let effect = if is_restricted { "are closed" } else { "stay with Swarm" };
                let problem = Problem::error(
                    subject(),
                    format!("its ports {effect}: {reason}; give it fewer ports, addresses or source ranges"),
                );
                if !is_restricted {
                    let ports = service.ports.iter().map(|port| (port.protocol, port.published));
                    ports_with_swarm.extend(ports.map(|port| (port, problem.clone())));
                }
                problems.push(problem);
                for restriction in std::mem::take(&mut restrictions).into_iter().flatten() {
                    over_limit_ports.extend(restriction.ports);
                }
                changes.host.extend(published::removal(&name));
                Vec::new()
            } else {
                let Published { groups, left_to_swarm } =
                    self.publish(&id, service, &options, restrictions[0].as_ref(), &mut changes.host);
                for (port, reason) in left_to_swarm {
                    let warning = Problem::warning(subject(), reason);
                    problems.push(warning.clone());
                    ports_with_swarm.push((port, warning));
                }
                groups
            };
            let addresses =
                service.addresses.iter().filter(|(network, _)| Some(network) != swarm.ingress.as_ref());
            for (network, address) in addresses.clone() {
                changes
                    .networks
                    .entry(network.clone())
                    .or_default()
                    .extend(self.virtual_address_changes(&id, service, &options, network, *address));
            }
            problems.extend(options.errors.iter().map(|reason| Problem::error(subject(), reason)));
            problems.extend(options.warnings.iter().map(|reason| Problem::warning(subject(), reason)));
            let networks = addresses.map(|(network, _)| network.clone()).collect();
            Served { name, groups, networks, ports: service.ports.len(), ports_with_swarm, problems }
        });
        self.restricted.set_over_limit(&id, over_limit_ports);
        if let Some(served) = now.as_ref().or(before.as_ref()) {
            self.restricted.record(&served.name, &restrictions, &mut changes.host);
        }
        if let Some(Served { name, groups, networks, .. }) = before {
            let is_gone = |group: &GroupId| !now.as_ref().is_some_and(|now| now.groups.contains(group));
            changes.host.extend(groups.into_iter().filter(is_gone).map(|group| Change::Group(group, None)));
            changes.host.extend(published::removal(&name).into_iter().filter(|_| now.is_none()));
            for network in networks
                .into_iter()
                .filter(|network| !now.as_ref().is_some_and(|now| now.networks.contains(network)))
            {
                changes.networks.entry(network).or_default().extend(virtual_addresses::removal(&name));
            }
        }
        self.served.extend(now.map(|now| (id, now)));
    }

    /// The service's live tasks. For local tasks, the local container state is used, because it is newer than any
    /// manager's and is available without one.
    fn tasks_of(&self, service: &Id) -> impl Iterator<Item = Task<'_>> {
        self.tasks_of.get(service).into_iter().flatten().filter_map(|id| {
            let record = &self.tasks[id];
            let container = self.containers.tasks.get(id);
            let report = if record.node == self.node { &container?.report } else { &record.report };
            Some(Task { record, report })
        })
    }

    fn hostname<'a>(&'a self, node: &'a NodeName) -> &'a str {
        self.nodes.get(node).map_or(node.as_str(), |record| &record.hostname)
    }

    fn gateway(&self, node: &NodeName) -> Option<IpAddr> {
        Some(self.nodes.get(node)?.node.as_ref()?.subnets.first()?.gateway())
    }

    fn set_node(&mut self, name: NodeName, node: Option<NodeRecord>) {
        // The mesh takes the ports back during the probes, so a new key causes them only where the mesh is encrypted too.
        let probes_encryption = self.ingress_is_encrypted();
        let location = |record: &NodeRecord| {
            record.node.as_ref().map(|node| {
                (node.address, node.subnets.clone(), probes_encryption && node.encryption.is_some())
            })
        };
        if self.nodes.get(&name).and_then(location) != node.as_ref().and_then(location) {
            let gateway = self.gateway(&name);
            self.probe_results.retain(|&probed, _| Some(probed) != gateway && name != self.node);
        }
        match node {
            Some(node) => self.nodes.insert(name.clone(), node),
            None => self.nodes.remove(&name),
        };
        self.dirty_nodes.insert(name);
        self.is_all_dirty = true;
    }

    fn set_task(&mut self, id: Id, task: Option<TaskRecord>) {
        if let Some(old) = self.tasks.remove(&id) {
            if self.tasks_of.get_mut(&old.service).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
                self.tasks_of.remove(&old.service);
            }
            for (_, address) in &old.addresses {
                if self.task_at.get(address) == Some(&id) {
                    self.task_at.remove(address);
                }
            }
            self.dirty_services.insert(old.service);
        }
        if let Some(task) = task {
            self.tasks_of.entry(task.service.clone()).or_default().insert(id.clone());
            self.dirty_services.insert(task.service.clone());
            self.task_at.extend(task.addresses.iter().map(|&(_, address)| (address, id.clone())));
            self.tasks.insert(id, task);
        }
    }

    fn read<T: DeserializeOwned>(&mut self, Record { key, value }: &Record) -> Option<T> {
        self.unreadable.remove(key);
        serde_json::from_slice(value.as_ref()?)
            .map_err(|error| self.unreadable.insert(key.clone(), error.to_string()))
            .ok()
    }
}
