//! Translates the server's records into the model and the name server's directory. All that it takes from those of
//! this node's own workloads is whether an operator has drained them, and which addresses other nodes know of.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
};

use selvedge_dns::{Directory, Member};
use selvedge_model::{
    Change, Cluster, GroupId, Network, NodeName, Problem, RecordKey, ServiceName, ServiceSpec, Subject,
};
use selvedge_protocol::{
    Position, Record, Update,
    record::{Candidate, CountRecord, Key, NodeRecord, ServiceRecord, WorkloadRecord},
};
use serde::de::DeserializeOwned;

use super::checks::Probe;
use crate::own_workloads::OwnWorkloads;

pub struct Mirror {
    node: NodeName,
    pub position: Option<Position>,
    pub services: HashMap<ServiceName, Option<Probe>>,
    /// The services that labels declare, as the server has them.
    labelled: HashMap<ServiceName, ServiceSpec>,
    /// The last that this node was asked for.
    pub count: CountRecord,
    /// Why each service is not as the labels of this node's containers have it.
    objections: BTreeMap<ServiceName, Vec<String>>,
    /// Why each record that cannot be read counts as absent.
    unreadable: BTreeMap<String, String>,
    /// The addresses in the records of this node's workloads that have arrived since they were last taken.
    own_addresses: HashSet<IpAddr>,
    is_touched: bool,
}

impl Mirror {
    pub fn new(node: NodeName) -> Self {
        let (position, services, count, objections, unreadable, own_addresses, is_touched) =
            Default::default();
        Self {
            labelled: HashMap::new(),
            node,
            position,
            services,
            count,
            objections,
            unreadable,
            own_addresses,
            is_touched,
        }
    }

    pub fn update(
        &mut self,
        cluster: &mut Cluster,
        own: &mut OwnWorkloads,
        directory: &mut Directory,
        update: Update,
    ) {
        self.position = update.position;
        if update.after.is_some() {
            let changes = update.records.iter().flat_map(|record| self.translate(record, own, directory));
            return changes.for_each(|change| cluster.apply(change));
        }
        self.services.clear();
        self.labelled.clear();
        self.objections.clear();
        self.unreadable.clear();
        self.is_touched = true;
        own.start_over();
        cluster.replace(update.records.iter().flat_map(|record| self.translate(record, own, directory)));
        let keys: HashSet<_> = update.records.iter().map(|record| record.key.as_str()).collect();
        directory.retain(&self.services.keys().cloned().collect(), |node, id| {
            *node == self.node || keys.contains(Key::Workload(node.clone(), id.clone()).to_string().as_str())
        });
    }

    /// Whether anything but other nodes' workloads has changed since the last call.
    pub fn take_dirty(&mut self) -> bool {
        std::mem::take(&mut self.is_touched)
    }

    /// Whether a service from labels lets in clients that this declaration of it keeps out.
    pub fn is_more_open(&self, cluster: &Cluster, service: &ServiceName, declared: &ServiceSpec) -> bool {
        let served = self.labelled.get(service).zip(cluster.network());
        served.is_some_and(|(served, network)| served.restricted_by(declared, network) != *served)
    }

    pub fn take_own_addresses(&mut self) -> Vec<IpAddr> {
        self.own_addresses.drain().collect()
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let unreadable = self.unreadable.iter().map(|(key, why)| {
            Problem::error(
                Subject::Record(RecordKey::new(key.as_str())),
                format!("this release cannot read it: {why}"),
            )
        });
        let objections = self.objections.iter().flat_map(|(name, objections)| {
            let problem = if self.services.contains_key(name) { Problem::warning } else { Problem::error };
            objections.iter().map(move |why| problem(Subject::Service(name.clone()), why))
        });
        unreadable.chain(objections)
    }

    fn translate(
        &mut self,
        record: &Record,
        own: &mut OwnWorkloads,
        directory: &mut Directory,
    ) -> Vec<Change> {
        let (key, group) = (Key::parse(&record.key), || GroupId::new(record.key.as_str()));
        self.is_touched |= !matches!(&key, Some(Key::Workload(node, _)) if *node != self.node);
        match key {
            None => vec![],
            Some(Key::Network) => {
                let network: Option<Network> = self.read(record);
                directory.set_network(network.clone());
                vec![Change::Network(network)]
            }
            Some(Key::Labels(name)) => {
                let rivals = self.read(record).unwrap_or_default();
                self.note_objections(name, rivals);
                vec![]
            }
            Some(Key::Node(name)) => {
                let record: Option<NodeRecord> = self.read(record);
                if let Some(record) = record.as_ref().filter(|_| name == self.node) {
                    own.set_node_drained(record.draining);
                    self.count = record.count.clone().unwrap_or_default();
                }
                vec![Change::Node(name, record.map(|record| record.node))]
            }
            Some(Key::Service(name)) => {
                let record: Option<ServiceRecord> = self.read(record);
                let by_labels = record.as_ref().is_some_and(|record| record.by_labels);
                directory.set_service(&name, record.as_ref().map(|record| &record.spec), by_labels);
                match &record {
                    Some(record) => self.services.insert(name.clone(), record.spec.probe()),
                    None => self.services.remove(&name),
                };
                let backends = record.as_ref().and_then(|record| record.spec.group(&name));
                let service = record.as_ref().map(ServiceRecord::service);
                match record.filter(|record| record.by_labels) {
                    Some(record) => self.labelled.insert(name.clone(), record.spec),
                    None => self.labelled.remove(&name),
                };
                vec![Change::Group(group(), backends), Change::Service(name, service)]
            }
            Some(Key::Workload(node, id)) if node == self.node => {
                let record: Option<WorkloadRecord> = self.read(record);
                self.own_addresses.extend(record.iter().flat_map(|record| &record.workload.addresses));
                let drained = record.filter(WorkloadRecord::is_drained_itself);
                own.set_drained(id, drained.map(|record| record.workload.created));
                vec![]
            }
            Some(Key::Workload(node, id)) => {
                let record: Option<WorkloadRecord> = self.read(record);
                let backends = record.as_ref().map(|record| record.workload.group(&node, record.draining));
                let member = record.map(|it| Member {
                    workload: it.workload,
                    is_drained: it.draining,
                    is_awaited: false,
                });
                directory.set_member(&node, &id, member);
                vec![Change::Group(group(), backends)]
            }
        }
    }

    fn note_objections(&mut self, service: ServiceName, rivals: Vec<Candidate>) {
        let own = |rival: Candidate| {
            let (container, why) = rival.containers.get(&self.node).zip(rival.rejection)?;
            Some(format!("it is not as the labels of container {container:?} declare it: {why}"))
        };
        match Vec::from_iter(rivals.into_iter().filter_map(own)) {
            none if none.is_empty() => self.objections.remove(&service),
            objections => self.objections.insert(service, objections),
        };
    }

    fn read<T: DeserializeOwned>(&mut self, Record { key, value }: &Record) -> Option<T> {
        self.unreadable.remove(key);
        serde_json::from_slice(value.as_ref()?)
            .map_err(|why| self.unreadable.insert(key.clone(), why.to_string()))
            .ok()
    }
}
