//! One node's view of its Swarm, and the changes to the model that follow from it. No I/O.
//!
//! The node's own network namespace and the balancer of each overlay network are a cluster each.

mod obstacles;
mod published;
mod restricted;
mod virtual_addresses;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    time::Instant,
};

use selvedge_model::{
    Change, Charge, GroupId, Network, NodeName, Problem, ServiceName, Subject, Subnet, Vxlan,
};
use selvedge_protocol::{Record, Update};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use self::{published::Published, restricted::Restricted};
use crate::{
    containers::Containers,
    heartbeat::{FirewallConflict, TaskReport},
    labels::Wishes,
    records::{Id, Key, NodeRecord, ServiceRecord, SwarmRecord, TaskRecord},
};

pub struct View {
    node: NodeName,
    swarm: Option<SwarmRecord>,
    nodes: HashMap<NodeName, NodeRecord>,
    services: HashMap<Id, ServiceRecord>,
    tasks: HashMap<Id, TaskRecord>,
    tasks_of: HashMap<Id, BTreeSet<Id>>,
    containers: Containers,
    /// This node's, which it heeds before any manager has heard of them.
    firewall_conflicts: Vec<FirewallConflict>,
    /// Whether the overlay passes packets to each gateway that was tried.
    reached: HashMap<IpAddr, bool>,
    /// Why each record that cannot be read counts as absent.
    unreadable: BTreeMap<String, String>,

    stale_nodes: HashSet<NodeName>,
    stale_services: HashSet<Id>,
    is_all_stale: bool,
    /// What became of each service.
    served: HashMap<Id, Served>,
    restricted: Restricted,
}

struct Served {
    name: ServiceName,
    groups: Vec<GroupId>,
    networks: Vec<Id>,
    ports: usize,
    ports_with_swarm: usize,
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
    /// For the balancer of each network.
    pub networks: HashMap<Id, Vec<Change>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub hostname: String,
    pub nodes: usize,
    /// How many of them have an agent that serves.
    pub agents: usize,
    pub services: usize,
    pub ports: usize,
    /// How many of them this node leaves to Swarm's own mesh.
    pub ports_with_swarm: usize,
}

impl View {
    pub fn new(node: NodeName) -> Self {
        let (swarm, nodes, services, tasks, tasks_of, containers, unreadable) = Default::default();
        let (firewall_conflicts, reached, stale_nodes, stale_services, is_all_stale, served) =
            Default::default();
        Self {
            node,
            swarm,
            nodes,
            services,
            tasks,
            tasks_of,
            containers,
            firewall_conflicts,
            reached,
            unreadable,
            stale_nodes,
            stale_services,
            is_all_stale,
            served,
            restricted: Restricted::default(),
        }
    }

    pub fn update(&mut self, update: Update) {
        if update.after.is_none() {
            let listed: HashSet<_> = update.records.iter().map(|record| record.key.as_str()).collect();
            let is_gone =
                |name: &&NodeName| !listed.contains(Key::Node((*name).clone()).to_string().as_str());
            Vec::from_iter(self.nodes.keys().filter(is_gone).cloned())
                .into_iter()
                .for_each(|name| self.set_node(name, None));
            (self.services, self.tasks, self.tasks_of, self.unreadable) = Default::default();
            self.is_all_stale = true;
        }
        for record in update.records {
            match Key::parse(&record.key) {
                None => {}
                Some(Key::Swarm) => (self.swarm, self.is_all_stale) = (self.read(&record), true),
                Some(Key::Node(name)) => {
                    let node = self.read(&record);
                    self.set_node(name, node);
                }
                Some(Key::Service(id)) => {
                    match self.read(&record) {
                        Some(service) => self.services.insert(id.clone(), service),
                        None => self.services.remove(&id),
                    };
                    self.stale_services.insert(id);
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
            self.stale_services.extend(differing.map(|(_, container)| container.service.clone()));
        }
        self.stale_nodes.extend((old.subnet != self.containers.subnet).then(|| self.node.clone()));
    }

    pub fn containers(&self) -> &Containers {
        &self.containers
    }

    pub fn network(&self) -> Option<Network> {
        let swarm = self.swarm.as_ref()?;
        let vxlan = Vxlan { port: swarm.port, ..Vxlan::default() };
        // Only the subnets that nodes have are routed. The rest of the range may be somebody's LAN.
        Some(Network { workloads: Vec::new(), services: Vec::new(), vxlan, charge: Charge::Ingress })
    }

    /// What nodes' subnets are cut from.
    pub fn range(&self) -> Option<Subnet> {
        self.swarm.as_ref().map(|swarm| swarm.range)
    }

    pub fn firewall_conflicts(&self) -> &[FirewallConflict] {
        &self.firewall_conflicts
    }

    pub fn set_firewall_conflicts(&mut self, firewall_conflicts: Vec<FirewallConflict>) {
        self.is_all_stale |= self.firewall_conflicts != firewall_conflicts;
        self.firewall_conflicts = firewall_conflicts;
    }

    pub fn set_reachable(&mut self, gateway: IpAddr, has_answered: bool) {
        self.is_all_stale |= self.reached.insert(gateway, has_answered) != Some(has_answered);
    }

    /// The gateways of the other nodes that serve and have not answered, each with whether it has been tried.
    pub fn unconfirmed_gateways(&self) -> impl Iterator<Item = (IpAddr, bool)> {
        let others = self.nodes.iter().filter(|(name, node)| node.is_present && **name != self.node);
        let verdicts =
            others.filter_map(|(name, _)| self.gateway(name)).map(|it| (it, self.reached.get(&it)));
        verdicts.filter(|(_, verdict)| *verdict != Some(&true)).map(|(it, verdict)| (it, verdict.is_some()))
    }

    /// Whether the other nodes have been told that this one serves, and so take its packets.
    pub fn is_present(&self) -> bool {
        self.nodes.get(&self.node).is_some_and(|own| own.is_present)
    }

    pub fn has_subnet(&self) -> bool {
        self.nodes.get(&self.node).is_some_and(|own| own.node.is_some())
    }

    pub fn managers(&self) -> BTreeSet<IpAddr> {
        self.nodes.values().filter_map(|node| node.manager).collect()
    }

    /// All since the last call, but for the [network](Self::network).
    pub fn take_changes(&mut self, now: Instant) -> Changes {
        let mut changes = Changes::default();
        for name in std::mem::take(&mut self.stale_nodes) {
            let mut node = self.nodes.get(&name).and_then(|record| record.node.clone());
            if let Some(own) = node.as_mut().filter(|_| name == self.node) {
                own.attached.extend(self.containers.subnet);
            }
            changes.host.push(Change::Node(name, node));
        }
        if std::mem::take(&mut self.is_all_stale) {
            self.stale_services.extend(self.services.keys().chain(self.served.keys()).cloned());
        }
        // A new service may have the name of one that is gone.
        let mut stale = Vec::from_iter(std::mem::take(&mut self.stale_services));
        stale.sort_by_key(|id| self.services.contains_key(id));
        stale.into_iter().for_each(|id| self.translate(id, &mut changes));
        changes.host.extend(self.close_removed_ports(now));
        changes
    }

    /// The networks on which any service has a virtual address.
    pub fn networks(&self) -> HashSet<&Id> {
        self.served.values().flat_map(|served| &served.networks).collect()
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let unreadable = self.unreadable.iter().map(|(key, why)| {
            Problem::error(Subject::Record(key.clone()), format!("this release cannot read it: {why}"))
        });
        unreadable.chain(self.served.values().flat_map(|served| &served.problems).cloned())
    }

    pub fn summary(&self) -> Summary {
        Summary {
            hostname: self.hostname(&self.node).into(),
            nodes: self.nodes.len(),
            agents: self.nodes.values().filter(|node| node.is_present).count(),
            services: self.services.len(),
            ports: self.served.values().map(|served| served.ports).sum(),
            ports_with_swarm: self.served.values().map(|served| served.ports_with_swarm).sum(),
        }
    }

    fn translate(&mut self, id: Id, changes: &mut Changes) {
        let before = self.served.remove(&id);
        let mut restrictions = [None, None];
        let now = self.services.get(&id).zip(self.swarm.as_ref()).map(|(service, swarm)| {
            let (name, wishes) =
                (ServiceName::new(service.name.as_str()), Wishes::new(&swarm.defaults, service));
            let subject = || Subject::Service(name.clone());
            restrictions = self.restrictions_of(service, &wishes);
            let Published { groups, left } =
                self.publish(&id, service, &wishes, restrictions[0].as_ref(), &mut changes.host);
            let addresses =
                service.addresses.iter().filter(|(network, _)| Some(network) != swarm.ingress.as_ref());
            for (network, address) in addresses.clone() {
                changes
                    .networks
                    .entry(network.clone())
                    .or_default()
                    .extend(self.balance(&id, service, &wishes, network, *address));
            }
            let mut problems = self.gaps(service, &wishes, restrictions.iter().any(Option::is_some));
            problems.extend(wishes.errors.iter().map(|why| Problem::error(subject(), why)));
            problems.extend(wishes.warnings.iter().chain(&left).map(|why| Problem::warning(subject(), why)));
            let networks = addresses.map(|(network, _)| network.clone()).collect();
            Served {
                name,
                groups,
                networks,
                ports: service.ports.len(),
                ports_with_swarm: left.len(),
                problems,
            }
        });
        if let Some(served) = now.as_ref().or(before.as_ref()) {
            self.restricted.note(&served.name, &restrictions, &mut changes.host);
        }
        if let Some(Served { name, groups, networks, .. }) = before {
            let is_gone = |group: &GroupId| !now.as_ref().is_some_and(|now| now.groups.contains(group));
            changes.host.extend(groups.into_iter().filter(is_gone).map(|group| Change::Group(group, None)));
            changes.host.extend(published::withdrawal(&name).into_iter().filter(|_| now.is_none()));
            for network in
                networks.into_iter().filter(|it| !now.as_ref().is_some_and(|now| now.networks.contains(it)))
            {
                changes.networks.entry(network).or_default().extend(virtual_addresses::withdrawal(&name));
            }
        }
        self.served.extend(now.map(|now| (id, now)));
    }

    /// Those that count. This node knows what has become of its own before any manager does, and with none.
    fn tasks_of(&self, service: &Id) -> impl Iterator<Item = Task<'_>> {
        self.tasks_of.get(service).into_iter().flatten().filter_map(|id| {
            let (record, container) = (&self.tasks[id], self.containers.tasks.get(id));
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
        let place =
            |record: &NodeRecord| record.node.as_ref().map(|node| (node.address, node.subnets.clone()));
        if self.nodes.get(&name).and_then(place) != node.as_ref().and_then(place) {
            let gateway = self.gateway(&name);
            self.reached.retain(|&reached, _| Some(reached) != gateway && name != self.node);
        }
        match node {
            Some(node) => self.nodes.insert(name.clone(), node),
            None => self.nodes.remove(&name),
        };
        self.stale_nodes.insert(name);
        self.is_all_stale = true;
    }

    fn set_task(&mut self, id: Id, task: Option<TaskRecord>) {
        if let Some(old) = self.tasks.remove(&id) {
            if self.tasks_of.get_mut(&old.service).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
                self.tasks_of.remove(&old.service);
            }
            self.stale_services.insert(old.service);
        }
        if let Some(task) = task {
            self.tasks_of.entry(task.service.clone()).or_default().insert(id.clone());
            self.stale_services.insert(task.service.clone());
            self.tasks.insert(id, task);
        }
    }

    fn read<T: DeserializeOwned>(&mut self, Record { key, value }: &Record) -> Option<T> {
        self.unreadable.remove(key);
        serde_json::from_slice(value.as_ref()?)
            .map_err(|why| self.unreadable.insert(key.clone(), why.to_string()))
            .ok()
    }
}
