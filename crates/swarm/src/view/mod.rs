//! One node's view of its Swarm, and the changes to the model that follow from it. No I/O.
//!
//! The node's own network namespace and the balancer of each overlay network are a cluster each.

mod labels;
mod published;
mod virtual_addresses;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
};

use selvedge_model::{Change, Charge, Network, NodeName, Problem, ServiceName, Subject, Vxlan};
use selvedge_protocol::{Record, Update};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use self::labels::Wishes;
use crate::{
    containers::Containers,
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
    /// Why each record that cannot be read counts as absent.
    unreadable: BTreeMap<String, String>,

    stale_nodes: HashSet<NodeName>,
    stale_services: HashSet<Id>,
    is_all_stale: bool,
    /// What became of each service.
    served: HashMap<Id, Served>,
}

struct Served {
    name: ServiceName,
    networks: Vec<Id>,
    ports: usize,
    ports_with_swarm: usize,
    problems: Vec<Problem>,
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
        let (stale_nodes, stale_services, is_all_stale, served) = Default::default();
        Self {
            node,
            swarm,
            nodes,
            services,
            tasks,
            tasks_of,
            containers,
            unreadable,
            stale_nodes,
            stale_services,
            is_all_stale,
            served,
        }
    }

    pub fn update(&mut self, update: Update) {
        if update.after.is_none() {
            self.stale_nodes.extend(self.nodes.drain().map(|(name, _)| name));
            (self.services, self.tasks, self.tasks_of, self.unreadable) = Default::default();
            self.is_all_stale = true;
        }
        for record in update.records {
            match Key::parse(&record.key) {
                None => {}
                Some(Key::Swarm) => (self.swarm, self.is_all_stale) = (self.read(&record), true),
                Some(Key::Node(name)) => {
                    match self.read(&record) {
                        Some(node) => self.nodes.insert(name.clone(), node),
                        None => self.nodes.remove(&name),
                    };
                    self.stale_nodes.insert(name);
                    self.is_all_stale = true;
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
        Some(Network { workloads: vec![swarm.range], services: Vec::new(), vxlan, charge: Charge::Ingress })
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
    pub fn take_changes(&mut self) -> Changes {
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
        let now = self.services.get(&id).zip(self.swarm.as_ref()).map(|(service, swarm)| {
            let (name, wishes) =
                (ServiceName::new(service.name.as_str()), Wishes::new(&swarm.defaults, &service.labels));
            let subject = || Subject::Service(name.clone());
            let left = self.publish(&id, service, &wishes, &mut changes.host);
            let addresses =
                service.addresses.iter().filter(|(network, _)| Some(network) != swarm.ingress.as_ref());
            for (network, address) in addresses.clone() {
                changes
                    .networks
                    .entry(network.clone())
                    .or_default()
                    .extend(self.balance(&id, service, &wishes, network, *address));
            }
            let problems = wishes.faults.iter().map(|why| Problem::error(subject(), why));
            let problems = problems.chain(left.iter().map(|why| Problem::warning(subject(), why))).collect();
            let networks = addresses.map(|(network, _)| network.clone()).collect();
            Served { name, networks, ports: service.ports.len(), ports_with_swarm: left.len(), problems }
        });
        if let Some(Served { name, networks, .. }) = before {
            changes.host.extend(published::withdrawal(&name).into_iter().filter(|_| now.is_none()));
            for network in
                networks.into_iter().filter(|it| !now.as_ref().is_some_and(|now| now.networks.contains(it)))
            {
                changes.networks.entry(network).or_default().extend(virtual_addresses::withdrawal(&name));
            }
        }
        self.served.extend(now.map(|now| (id, now)));
    }

    /// Those that count. This node knows of its own containers' deaths before any manager does, and with none.
    fn tasks_of(&self, service: &Id) -> impl Iterator<Item = (&Id, &TaskRecord)> {
        let tasks = self.tasks_of.get(service).into_iter().flatten().map(|id| (id, &self.tasks[id]));
        tasks.filter(|(id, task)| task.node != self.node || self.containers.tasks.contains_key(*id))
    }

    fn hostname<'a>(&'a self, node: &'a NodeName) -> &'a str {
        self.nodes.get(node).map_or(node.as_str(), |record| &record.hostname)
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
