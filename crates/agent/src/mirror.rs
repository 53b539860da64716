//! Translates the server's records and this node's own workloads into the model.
//!
//! The node knows its own workloads better than the server does, and needs them while that is away. All that
//! it takes from their records is whether an operator has drained them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use selvedge_model::{
    BackendState, Change, Cluster, GroupId, NodeName, Problem, ServiceName, Subject, Timestamp, Workload,
    WorkloadId,
};
use selvedge_protocol::{
    Position, Record, Update,
    record::{Key, NodeRecord, ServiceRecord, WorkloadRecord},
};
use selvedge_workloads::Workloads;
use serde::de::DeserializeOwned;

pub struct Mirror {
    node: NodeName,
    pub position: Option<Position>,
    /// Why each record that cannot be read counts as absent.
    unreadable: BTreeMap<String, String>,
    /// This node's drained workloads, each with when it was created.
    drained: HashMap<WorkloadId, Timestamp>,
    /// This node's workloads that the cluster must be told of again.
    stale: BTreeSet<WorkloadId>,
    all_stale: bool,
    /// The names of this node's workloads whose addresses are from subnets that it no longer has.
    stranded: BTreeMap<WorkloadId, String>,
}

impl Mirror {
    pub fn new(node: NodeName) -> Self {
        let (unreadable, drained, stale, stranded) = Default::default();
        Self { node, position: None, unreadable, drained, stale, all_stale: false, stranded }
    }

    /// Call [`add_workloads`](Self::add_workloads) before the cluster is next planned from.
    pub fn update(&mut self, cluster: &mut Cluster, update: Update) {
        self.position = update.position;
        if update.after.is_none() {
            self.unreadable.clear();
            self.drained.clear();
            self.all_stale = true;
        }
        let changes = update.records.into_iter().flat_map(|record| self.translate(&record));
        match update.after {
            None => cluster.replace(changes),
            Some(_) => changes.for_each(|change| cluster.apply(change)),
        }
    }

    pub fn add_workloads(
        &mut self,
        cluster: &mut Cluster,
        workloads: &Workloads,
        changed: BTreeSet<WorkloadId>,
    ) {
        self.stale.extend(changed);
        if std::mem::take(&mut self.all_stale) {
            self.stale.extend(workloads.iter().map(|(id, _)| id.clone()));
        }
        let subnets = cluster.node(&self.node).map(|node| node.subnets.clone());
        let fits = |workload: &Workload| {
            let within = |&address| subnets.iter().flatten().any(|subnet| subnet.contains(address));
            subnets.is_none() || workload.addresses.iter().all(within)
        };
        for id in std::mem::take(&mut self.stale) {
            self.stranded.remove(&id);
            let stranded = workloads.get(&id).filter(|workload| !fits(workload));
            self.stranded.extend(stranded.map(|workload| (id.clone(), workload.name.clone())));

            let (workload, host_ports) =
                (workloads.get(&id).filter(|workload| fits(workload)), ServiceName::of_host_ports(&id));
            let group = workload.map(|workload| {
                let services = workload.services.iter().chain([&host_ports]).cloned().collect();
                workload.group(&self.node, state(self.drained.get(&id) == Some(&workload.created)), services)
            });
            cluster.apply(Change::Service(host_ports, workload.and_then(Workload::host_port_service)));
            cluster
                .apply(Change::Group(GroupId::new(Key::Workload(self.node.clone(), id).to_string()), group));
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let unreadable = self.unreadable.iter().map(|(key, why)| {
            Problem::error(Subject::Record(key.clone()), format!("this release cannot read it: {why}"))
        });
        unreadable.chain(self.stranded.values().map(|name| {
            let message =
                format!("workload {name:?} has an address that is no longer this node's; restart it");
            Problem::warning(Subject::Node(self.node.clone()), message)
        }))
    }

    fn translate(&mut self, record: &Record) -> Vec<Change> {
        let group = || GroupId::new(record.key.as_str());
        match Key::parse(&record.key) {
            None => vec![],
            Some(Key::Network) => vec![Change::Network(self.read(record))],
            Some(Key::Node(name)) => {
                self.all_stale |= name == self.node;
                vec![Change::Node(name, self.read(record).map(|record: NodeRecord| record.node))]
            }
            Some(Key::Service(name)) => {
                let record: Option<ServiceRecord> = self.read(record);
                let backends = record.as_ref().and_then(|record| record.spec.group(&name));
                let service = record.map(|record| record.spec.service(record.created));
                vec![Change::Group(group(), backends), Change::Service(name, service)]
            }
            Some(Key::Workload(node, id)) if node == self.node => {
                match self.read(record).filter(|record: &WorkloadRecord| record.draining) {
                    Some(record) => self.drained.insert(id.clone(), record.workload.created),
                    None => self.drained.remove(&id),
                };
                self.stale.insert(id);
                vec![]
            }
            Some(Key::Workload(node, _)) => {
                let backends = self.read(record).map(|WorkloadRecord { workload, draining }| {
                    workload.group(&node, state(draining), workload.services.clone())
                });
                vec![Change::Group(group(), backends)]
            }
        }
    }

    fn read<T: DeserializeOwned>(&mut self, Record { key, value }: &Record) -> Option<T> {
        self.unreadable.remove(key);
        serde_json::from_slice(value.as_ref()?)
            .map_err(|why| self.unreadable.insert(key.clone(), why.to_string()))
            .ok()
    }
}

fn state(draining: bool) -> BackendState {
    if draining { BackendState::Draining } else { BackendState::Ready }
}
