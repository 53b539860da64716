//! Translates the server's records into the model and the name server's directory.
//!
//! The node knows its own workloads better than the server does. From their records it takes only whether an operator has
//! drained them, and what other nodes know of them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
};

use selvedge_agent::Changes;
use selvedge_dns::{Directory, Member};
use selvedge_model::{
    AllowLists, Change, Cluster, GroupId, Network, NodeName, Problem, RecordKey, ServiceName, ServiceSpec,
    Subject, Subnet, Timestamp, Workload, WorkloadId, words::some,
};
use selvedge_protocol::{
    Position, Record, Update,
    record::{Candidate, CountRecord, Key, NodeRecord, ServiceRecord, WorkloadRecord},
};
use serde::de::DeserializeOwned;

use crate::{
    health_checks::PortCheck,
    policy::{PolicyInputs, Published},
};

#[derive(Default)]
pub struct Mirror {
    node: NodeName,
    pub position: Option<Position>,
    /// Each service's health check.
    pub services: HashMap<ServiceName, Option<PortCheck>>,
    /// This node's, as of its last record.
    pub subnets: Vec<Subnet>,
    /// The server's last request to count connections on this node.
    pub count: CountRecord,
    /// The services that labels declare, as the server has them.
    labelled: HashMap<ServiceName, ServiceSpec>,
    /// This node's drained workloads, each with its time of creation. A new workload with the same id is not drained.
    drained: HashMap<WorkloadId, Timestamp>,
    is_node_drained: bool,
    /// Why each service differs from what the labels of this node's containers declare.
    objections: BTreeMap<ServiceName, Vec<String>>,
    /// The error for each record that cannot be parsed. Such a record counts as absent.
    unreadable: BTreeMap<String, String>,
    /// The addresses in the records of this node's workloads that have arrived since they were last taken.
    own_addresses: HashSet<IpAddr>,
    /// How other nodes know this node's workloads, and the position of each one's record.
    published: HashMap<WorkloadId, (Published, Option<Position>)>,
    /// The nodes whose agents ignore allow lists.
    outdated_nodes: BTreeSet<NodeName>,
    /// The nodes whose agents ignore workloads' networks. It has all of them if the server does.
    pub flat_nodes: BTreeSet<NodeName>,
    /// Whether any record has shown a workload of this node on a network other than the default.
    pub had_isolated_workload: bool,
    pub policy_inputs: PolicyInputs,
    is_dirty: bool,
}

impl Mirror {
    pub fn new(node: NodeName) -> Self {
        Self { node, ..Self::default() }
    }

    pub fn update(&mut self, update: Update, directory: &mut Directory) -> Changes {
        self.position = update.position;
        if update.after.is_some() {
            return Changes::Incremental(self.translate_all(&update.records, directory));
        }
        self.services.clear();
        self.labelled.clear();
        self.drained.clear();
        self.objections.clear();
        self.unreadable.clear();
        self.published.clear();
        self.outdated_nodes.clear();
        self.flat_nodes.clear();
        self.policy_inputs = PolicyInputs { is_snapshot: true, ..PolicyInputs::default() };
        self.is_dirty = true;
        let snapshot = self.translate_all(&update.records, directory);
        let keys: HashSet<_> = update.records.iter().map(|record| record.key.as_str()).collect();
        directory.retain(&self.services.keys().cloned().collect(), |node, id| {
            *node == self.node || keys.contains(Key::Workload(node.clone(), id.clone()).to_string().as_str())
        });
        Changes::Snapshot(snapshot)
    }

    /// Whether anything other than other nodes' workloads has changed since the last call.
    pub fn take_dirty(&mut self) -> bool {
        std::mem::take(&mut self.is_dirty)
    }

    /// Which of this node's workloads an operator has drained, by themselves or with the node.
    pub fn drained<'a>(
        &self,
        workloads: impl Iterator<Item = (&'a WorkloadId, &'a Workload)>,
    ) -> BTreeSet<WorkloadId> {
        let drained = workloads
            .filter(|(id, workload)| self.is_node_drained || self.drained.get(id) == Some(&workload.created));
        drained.map(|(id, _)| id.clone()).collect()
    }

    /// Whether a service from labels lets in clients that this declaration of it keeps out.
    pub fn is_more_open(&self, cluster: &Cluster, service: &ServiceName, declared: &ServiceSpec) -> bool {
        let served = self.labelled.get(service).zip(cluster.network());
        served.is_some_and(|(served, network)| served.restricted_by(declared, network) != *served)
    }

    /// The position of a local workload's record, if that says all that other nodes' policies need to know of it.
    pub fn published_at(&self, id: &WorkloadId, workload: &Workload) -> Option<Position> {
        self.published.get(id).filter(|(published, _)| *published == Published::of(workload))?.1
    }

    /// To be reported while the cluster has an allow list.
    pub fn outdated_node_warnings(&self) -> impl Iterator<Item = Problem> {
        // This node is listed too if the server is the one that is too old.
        let is_known = !self.outdated_nodes.contains(&self.node);
        self.outdated_nodes.iter().filter(move |_| is_known).map(|node| {
            let message =
                "its agent is too old to enforce allow lists, so its workloads are open; upgrade it";
            Problem::warning(Subject::Node(node.clone()), message)
        })
    }

    /// Why a workload cannot join a network other than the default. An old agent cannot open one that `is_in_use`, since
    /// each member's own node guards it, so it does not keep such a network's containers from restarting.
    pub fn network_refusal(&self, is_in_use: bool) -> Option<String> {
        if self.flat_nodes.contains(&self.node) {
            return Some("the server is too old, or this node has not reached it since the upgrade".into());
        }
        (!is_in_use && !self.flat_nodes.is_empty()).then(|| {
            format!(
                "the agent on {} is too old, or has not connected since it was upgraded; upgrade it, or delete the node",
                some(&self.flat_nodes)
            )
        })
    }

    /// To be reported while a workload is on a network other than the default.
    pub fn flat_node_warnings(&self) -> Vec<Problem> {
        let warning = |node: &NodeName, message| Problem::warning(Subject::Node(node.clone()), message);
        if self.flat_nodes.contains(&self.node) {
            return vec![warning(
                &self.node,
                "the server is too old for networks, so they do not span nodes; upgrade it",
            )];
        }
        let message = "its agent is too old for networks, so it tells its workloads the names on all of them; upgrade it";
        self.flat_nodes.iter().map(|node| warning(node, message)).collect()
    }

    pub fn take_own_addresses(&mut self) -> Vec<IpAddr> {
        self.own_addresses.drain().collect()
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let unreadable = self.unreadable.iter().map(|(key, reason)| {
            Problem::error(
                Subject::Record(RecordKey::new(key.as_str())),
                format!("this release cannot read it: {reason}"),
            )
        });
        let objections = self.objections.iter().flat_map(|(name, objections)| {
            let problem = if self.services.contains_key(name) { Problem::warning } else { Problem::error };
            objections.iter().map(move |reason| problem(Subject::Service(name.clone()), reason))
        });
        unreadable.chain(objections)
    }

    fn translate_all(&mut self, records: &[Record], directory: &mut Directory) -> Vec<Change> {
        records.iter().flat_map(|record| self.translate(record, directory)).collect()
    }

    fn translate(&mut self, record: &Record, directory: &mut Directory) -> Vec<Change> {
        let (key, group) = (Key::parse(&record.key), || GroupId::new(record.key.as_str()));
        self.is_dirty |= !matches!(&key, Some(Key::Workload(node, _)) if *node != self.node);
        match key {
            None => vec![],
            Some(Key::Network) => {
                let network: Option<Network> = self.read(record);
                directory.set_network(network.clone());
                vec![Change::Network(network)]
            }
            Some(Key::Labels(name)) => {
                let candidates = self.read(record).unwrap_or_default();
                self.note_objections(name, candidates);
                vec![]
            }
            Some(Key::Node(name)) => {
                let record: Option<NodeRecord> = self.read(record);
                if let Some(record) = record.as_ref().filter(|_| name == self.node) {
                    self.is_node_drained = record.draining;
                    self.subnets = record.node.subnets.clone();
                    self.count = record.count.clone().unwrap_or_default();
                }
                if record.as_ref().is_some_and(|record| !record.enforces_policy) {
                    self.outdated_nodes.insert(name.clone());
                } else {
                    self.outdated_nodes.remove(&name);
                }
                if record.as_ref().is_some_and(|record| !record.isolates_networks) {
                    self.flat_nodes.insert(name.clone());
                } else {
                    self.flat_nodes.remove(&name);
                }
                self.policy_inputs.nodes.insert(name.clone());
                vec![Change::Node(name, record.map(|record| record.node))]
            }
            Some(Key::Service(name)) => {
                let stored = record.value.as_deref().unwrap_or_default();
                let record: Option<ServiceRecord> = self.read(record);
                let lists =
                    record.as_ref().map_or_else(|| closed_lists(stored), |record| record.spec.allow_lists());
                if lists.restricts() || !self.policy_inputs.is_snapshot {
                    self.policy_inputs.services.insert(name.clone(), lists);
                } else {
                    self.policy_inputs.services.remove(&name);
                }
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
                self.had_isolated_workload |=
                    record.as_ref().is_some_and(|record| !record.workload.networks().is_default());
                self.own_addresses.extend(record.iter().flat_map(|record| &record.workload.addresses));
                match &record {
                    Some(record) => {
                        self.published.insert(id.clone(), (Published::of(&record.workload), self.position))
                    }
                    None => self.published.remove(&id),
                };
                match record.filter(WorkloadRecord::is_drained_itself) {
                    Some(record) => self.drained.insert(id, record.workload.created),
                    None => self.drained.remove(&id),
                };
                vec![]
            }
            Some(Key::Workload(node, id)) => {
                let record: Option<WorkloadRecord> = self.read(record);
                let backends = record.as_ref().map(|record| record.workload.group(&node, record.draining));
                let member = record.map(|record| Member {
                    workload: record.workload,
                    is_drained: record.draining,
                    is_awaited: false,
                });
                directory.set_member(&node, &id, member);
                self.policy_inputs.workloads.insert((node, id));
                vec![Change::Group(group(), backends)]
            }
        }
    }

    fn note_objections(&mut self, service: ServiceName, candidates: Vec<Candidate>) {
        let own = |candidate: Candidate| {
            let (container, reason) = candidate.containers.get(&self.node).zip(candidate.rejection)?;
            Some(format!("it is not as the labels of container {container:?} declare it: {reason}"))
        };
        match Vec::from_iter(candidates.into_iter().filter_map(own)) {
            none if none.is_empty() => self.objections.remove(&service),
            objections => self.objections.insert(service, objections),
        };
    }

    fn read<T: DeserializeOwned>(&mut self, Record { key, value }: &Record) -> Option<T> {
        self.unreadable.remove(key);
        serde_json::from_slice(value.as_ref()?)
            .map_err(|reason| self.unreadable.insert(key.clone(), reason.to_string()))
            .ok()
    }
}

/// Closes each direction that a service's unreadable record mentions.
fn closed_lists(record: &[u8]) -> AllowLists {
    let text = String::from_utf8_lossy(record);
    let [from, to] = ["\"allow_from\"", "\"allow_to\""].map(|key| text.contains(key).then(Vec::new));
    AllowLists { from, to }
}
