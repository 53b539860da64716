//! Translates the server's records into the model. All that it takes from those of this node's own workloads is
//! whether an operator has drained them.

use std::collections::BTreeMap;

use selvedge_model::{BackendState, Change, Cluster, GroupId, NodeName, Problem, Subject};
use selvedge_protocol::{
    Position, Record, Update,
    record::{Key, NodeRecord, ServiceRecord, WorkloadRecord},
};
use serde::de::DeserializeOwned;

use crate::own_workloads::OwnWorkloads;

pub struct Mirror {
    node: NodeName,
    pub position: Option<Position>,
    /// Why each record that cannot be read counts as absent.
    unreadable: BTreeMap<String, String>,
}

impl Mirror {
    pub fn new(node: NodeName) -> Self {
        Self { node, position: None, unreadable: BTreeMap::new() }
    }

    pub fn update(&mut self, cluster: &mut Cluster, own: &mut OwnWorkloads, update: Update) {
        self.position = update.position;
        if update.after.is_none() {
            self.unreadable.clear();
            own.start_over();
        }
        let changes = update.records.into_iter().flat_map(|record| self.translate(&record, own));
        match update.after {
            None => cluster.replace(changes),
            Some(_) => changes.for_each(|change| cluster.apply(change)),
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.unreadable.iter().map(|(key, why)| {
            Problem::error(Subject::Record(key.clone()), format!("this release cannot read it: {why}"))
        })
    }

    fn translate(&mut self, record: &Record, own: &mut OwnWorkloads) -> Vec<Change> {
        let group = || GroupId::new(record.key.as_str());
        match Key::parse(&record.key) {
            None => vec![],
            Some(Key::Network) => vec![Change::Network(self.read(record))],
            Some(Key::Node(name)) => {
                vec![Change::Node(name, self.read(record).map(|record: NodeRecord| record.node))]
            }
            Some(Key::Service(name)) => {
                let record: Option<ServiceRecord> = self.read(record);
                let backends = record.as_ref().and_then(|record| record.spec.group(&name));
                let service = record.map(|record| record.spec.service(record.created));
                vec![Change::Group(group(), backends), Change::Service(name, service)]
            }
            Some(Key::Workload(node, id)) if node == self.node => {
                let drained = self.read(record).filter(|record: &WorkloadRecord| record.draining);
                own.set_drained(id, drained.map(|record| record.workload.created));
                vec![]
            }
            Some(Key::Workload(node, _)) => {
                let backends = self.read(record).map(|WorkloadRecord { workload, draining }| {
                    workload.group(&node, BackendState::of_workload(draining), workload.services.clone())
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
