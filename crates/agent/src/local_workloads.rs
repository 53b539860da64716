//! Puts this node's own workloads into the model. The node learns of them before any server does, and must keep serving
//! them while the server is unreachable.

use std::collections::{BTreeMap, BTreeSet};

use selvedge_model::{
    Change, Cluster, GroupId, NodeName, Problem, ServiceName, Subject, Subnet, Workload, WorkloadId,
};

pub struct LocalWorkloads {
    node: NodeName,
    /// The node's subnets as of the last [`add_to`](Self::add_to).
    subnets: Option<Vec<Subnet>>,
    drained: BTreeSet<WorkloadId>,
    /// The workloads whose entries in the cluster are out of date.
    dirty: BTreeSet<WorkloadId>,
    all_dirty: bool,
    /// The names of the workloads whose addresses are from a subnet that the node no longer has.
    stranded: BTreeMap<WorkloadId, String>,
}

impl LocalWorkloads {
    pub fn new(node: NodeName) -> Self {
        Self {
            node,
            subnets: None,
            drained: BTreeSet::new(),
            dirty: BTreeSet::new(),
            all_dirty: false,
            stranded: BTreeMap::new(),
        }
    }

    /// Call this when a snapshot has replaced everything in the cluster.
    pub fn invalidate(&mut self) {
        self.all_dirty = true;
    }

    pub fn set_drained(&mut self, drained: BTreeSet<WorkloadId>) {
        self.dirty.extend(self.drained.symmetric_difference(&drained).cloned());
        self.drained = drained;
    }

    /// Call this before each replan.
    pub fn add_to<'a>(
        &mut self,
        cluster: &mut Cluster,
        changed: BTreeSet<WorkloadId>,
        all: impl Iterator<Item = &'a WorkloadId>,
        get: impl Fn(&WorkloadId) -> Option<&'a Workload>,
    ) {
        self.dirty.extend(changed);
        let subnets = cluster.node(&self.node).map(|node| node.subnets.clone());
        if std::mem::take(&mut self.all_dirty) || subnets != self.subnets {
            self.dirty.extend(all.cloned());
        }
        self.subnets = subnets;
        for id in std::mem::take(&mut self.dirty) {
            let mut workload = get(&id);
            self.stranded.remove(&id);
            if let Some(stranded) = workload.take_if(|workload| !self.is_in_subnets(workload)) {
                self.stranded.insert(id.clone(), stranded.name.clone());
            }
            let host_ports = ServiceName::of_host_ports(&id);
            let group = workload.map(|workload| {
                let mut group = workload.group(&self.node, self.drained.contains(&id));
                // As with any runtime, host ports lead to the workload whatever its health.
                group.services.push(host_ports.clone());
                group
            });
            cluster.apply(Change::Service(host_ports, workload.and_then(Workload::host_port_service)));
            cluster.apply(Change::Group(GroupId::new(format!("workload/{}/{id}", self.node)), group));
        }
    }

    /// True while the node's subnets are unknown.
    fn is_in_subnets(&self, workload: &Workload) -> bool {
        self.subnets.as_ref().is_none_or(|subnets| {
            workload.addresses.iter().all(|&address| subnets.iter().any(|subnet| subnet.contains(address)))
        })
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.stranded.values().map(|name| {
            let message =
                format!("workload {name:?} has an address that is no longer this node's; restart it");
            Problem::warning(Subject::Node(self.node.clone()), message)
        })
    }
}
