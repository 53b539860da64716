//! Keeps the model's policies and endpoints up to date with the allow lists of services and of containers' labels.
//!
//! The endpoints are derived from the name server's directory, and only while the cluster has a policy or a network other
//! than the default.

mod compile;
mod coverage;
mod networks;
mod rollout;
mod start_guard;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use selvedge_dns::Directory;
use selvedge_model::{
    AllowLists, Change, Cluster, EndpointId, Membership, Networks, NodeName, PolicyName, Problem,
    ServiceName, Timestamp, Workload, WorkloadId,
    policy::{Direction, Endpoint, Identity, Labels},
};

use self::{
    compile::{Declared, labels, namespace, service_policy_name, services_of},
    coverage::Coverage,
    networks::NetworkUse,
};
pub use self::{
    rollout::Rollout,
    start_guard::{Directions, StartGuard},
};
use crate::name_service::gateways;

type WorkloadKey = (NodeName, WorkloadId);

/// What has changed since the last refresh.
#[derive(Default)]
pub struct PolicyInputs {
    /// Whether a snapshot has removed every policy and endpoint from the model.
    pub is_snapshot: bool,
    pub services: HashMap<ServiceName, AllowLists>,
    pub workloads: HashSet<WorkloadKey>,
    pub nodes: HashSet<NodeName>,
    /// Whether this node has links of no known workload that may be isolated. Policy's rules close unknown addresses.
    pub has_unknown_links: bool,
}

/// What other nodes' policies need to know of a workload.
#[derive(PartialEq)]
pub struct Published(Timestamp, Labels, bool, Networks);

impl Published {
    pub fn of(workload: &Workload) -> Self {
        Self(workload.created, labels(workload, &[]), workload.labels_pending, workload.networks())
    }
}

/// A workload that is in the model.
struct Listed {
    id: EndpointId,
    /// The policies for its own labels.
    policies: Vec<PolicyName>,
    /// What it was counted as in the [`Coverage`].
    services: Vec<ServiceName>,
    directions: Directions,
    network: Membership,
}

#[derive(Default)]
pub struct Policies {
    node: NodeName,
    declared: HashMap<PolicyName, Declared>,
    /// The number of workloads that have each policy of a label.
    users: HashMap<PolicyName, usize>,
    /// The policies that name each service. They contain its fixed backends.
    naming: HashMap<ServiceName, HashSet<PolicyName>>,
    /// The policies whose entries in the model are out of date.
    dirty: BTreeSet<PolicyName>,

    /// Whether the model has the endpoints.
    is_active: bool,
    listed: HashMap<WorkloadKey, Listed>,
    ids: HashSet<EndpointId>,
    coverage: Coverage,
    pub networks: NetworkUse,
    /// Whether the model has a policy without rules, which keeps policy's fixed rules in the kernel.
    has_placeholder: bool,
}

impl Policies {
    pub fn new(node: NodeName) -> Self {
        Self { node, ..Self::default() }
    }

    pub fn is_active(&self) -> bool {
        self.is_active
    }

    pub fn has_allow_lists(&self) -> bool {
        !self.declared.is_empty()
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.coverage.problems()
    }

    /// `guarded` are the directions in which a workload stays closed while its labels are pending, whatever else is declared.
    pub fn refresh(
        &mut self,
        inputs: PolicyInputs,
        guarded: Directions,
        directory: &Directory,
        cluster: &Cluster,
    ) -> Vec<Change> {
        let PolicyInputs { is_snapshot, services, mut workloads, mut nodes, has_unknown_links } = inputs;
        if is_snapshot {
            *self = Self::new(self.node.clone());
            workloads = every_workload(directory);
        }
        if self.declare_services(services) {
            let labelled = self.listed.iter().filter(|(_, listed)| !listed.policies.is_empty());
            workloads.extend(labelled.map(|(key, _)| key.clone()));
        }
        let [from, to] = [Direction::Ingress, Direction::Egress].map(|side| guarded.has(side).then(Vec::new));
        let name = PolicyName::new("labels that are not known yet");
        self.declare(name, Some(Declared::for_pending(AllowLists { from, to })));

        let mut changes = Vec::new();
        let is_restricted = |(node, id): &WorkloadKey| {
            directory.member(node, id).is_some_and(|member| {
                member.workload.allowed.restricts() || !member.workload.network.name.is_default()
            })
        };
        if !self.is_active
            && (has_unknown_links || !self.declared.is_empty() || workloads.iter().any(is_restricted))
        {
            self.is_active = true;
            changes.push(Change::Namespace(namespace(), Some(Labels::default())));
            workloads = every_workload(directory);
            nodes.extend(cluster.nodes().map(|(name, _)| name.clone()));
        }
        if !self.is_active {
            return changes;
        }

        for key in workloads {
            let workload = directory.member(&key.0, &key.1).map(|member| &member.workload);
            self.set_workload(key, workload, &mut changes);
        }
        for name in &nodes {
            changes.push(Change::Endpoint(node_id(name), self.node_endpoint(name, cluster)));
        }
        for name in std::mem::take(&mut self.dirty) {
            let policy = self.declared.get(&name).map(|declared| Arc::new(declared.policy(cluster)));
            changes.push(Change::Policy(name, policy));
        }
        let needs_placeholder = has_unknown_links || self.networks.is_lingering();
        if std::mem::replace(&mut self.has_placeholder, needs_placeholder) != needs_placeholder {
            let placeholder = Declared::for_pending(AllowLists::default()).policy(cluster);
            // It must come first, and go last, so that the model never stops restricting in between.
            let index = if needs_placeholder { 0 } else { changes.len() };
            changes.insert(
                index,
                Change::Policy(
                    PolicyName::new("recent networks"),
                    needs_placeholder.then(|| placeholder.into()),
                ),
            );
        }
        if self.declared.is_empty() && self.networks.is_empty() && !needs_placeholder {
            let ids = std::mem::replace(self, Self::new(self.node.clone())).ids;
            let ids = ids.into_iter().chain(cluster.nodes().map(|(name, _)| node_id(name)));
            changes.extend(ids.map(|id| Change::Endpoint(id, None)));
            changes.push(Change::Namespace(namespace(), None));
        }
        changes
    }

    /// Returns whether any service has started or stopped restricting a direction.
    fn declare_services(&mut self, services: HashMap<ServiceName, AllowLists>) -> bool {
        let mut has_changed = false;
        for (service, lists) in services {
            self.dirty.extend(self.naming.get(&service).into_iter().flatten().cloned());
            has_changed |= self.restricted_by(&service) != Directions::of(&lists);
            self.declare(service_policy_name(&service), Some(Declared::by_service(&service, lists)));
        }
        has_changed
    }

    fn restricted_by(&self, service: &ServiceName) -> Directions {
        let declared = self.declared.get(&service_policy_name(service));
        declared.map(|declared| Directions::of(&declared.lists)).unwrap_or_default()
    }

    fn declare(&mut self, name: PolicyName, new: Option<Declared>) {
        let new = new.filter(|new| new.lists.restricts());
        if self.declared.get(&name) == new.as_ref() {
            return;
        }
        for service in self.declared.remove(&name).iter().flat_map(|old| old.lists.services()) {
            if self.naming.get_mut(service).is_some_and(|names| names.remove(&name) && names.is_empty()) {
                self.naming.remove(service);
            }
        }
        if let Some(new) = new {
            for service in new.lists.services() {
                self.naming.entry(service.clone()).or_default().insert(name.clone());
            }
            self.declared.insert(name.clone(), new);
        }
        self.dirty.insert(name);
    }

    fn set_workload(&mut self, key: WorkloadKey, workload: Option<&Workload>, changes: &mut Vec<Change>) {
        let old = self.listed.remove(&key);
        if let Some(old) = &old {
            self.ids.remove(&old.id);
            self.coverage.count(&old.services, old.directions, -1);
            self.networks.count(&old.network, -1);
        }
        let new = workload.map(|workload| {
            let listed = Listed {
                id: self.take_id(&key, workload),
                policies: self.acquire_policies(workload),
                services: workload.services.clone(),
                directions: Directions::of(&workload.allowed),
                network: workload.network.clone(),
            };
            self.coverage.count(&listed.services, listed.directions, 1);
            self.networks.count(&listed.network, 1);
            let endpoint = self.workload_endpoint(&key.0, workload, &listed.policies);
            changes.push(Change::Endpoint(listed.id.clone(), Some(endpoint)));
            listed
        });
        if let Some(Listed { id, policies, .. }) = old {
            if !self.ids.contains(&id) {
                changes.push(Change::Endpoint(id, None));
            }
            for name in policies {
                self.release_policy(name);
            }
        }
        self.listed.extend(new.map(|new| (key, new)));
    }

    /// Workloads of one node may share a name, and then all but one also get their id.
    fn take_id(&mut self, (node, id): &WorkloadKey, workload: &Workload) -> EndpointId {
        let mut endpoint = EndpointId::new(format!("workload {} on {node}", workload.name));
        while !self.ids.insert(endpoint.clone()) {
            endpoint = EndpointId::new(format!("{endpoint} ({id})"));
        }
        endpoint
    }

    fn acquire_policies(&mut self, workload: &Workload) -> Vec<PolicyName> {
        let mut names = Vec::new();
        for direction in Direction::BOTH {
            let Some(peers) = workload.allowed.get(direction) else { continue };
            let narrows = services_of(workload).any(|service| self.restricted_by(service).has(direction));
            let (name, declared) = Declared::by_label(direction, peers, narrows);
            *self.users.entry(name.clone()).or_default() += 1;
            self.declare(name.clone(), Some(declared));
            names.push(name);
        }
        names
    }

    fn release_policy(&mut self, name: PolicyName) {
        let Some(users) = self.users.get_mut(&name) else { return };
        *users -= 1;
        if *users == 0 {
            self.users.remove(&name);
            self.declare(name, None);
        }
    }

    fn workload_endpoint(&self, node: &NodeName, workload: &Workload, own: &[PolicyName]) -> Arc<Endpoint> {
        let identity = if workload.labels_pending {
            Identity::Pending { namespace: namespace() }
        } else {
            Identity::Workload { namespace: namespace(), labels: labels(workload, own), ports: Vec::new() }
        };
        Arc::new(Endpoint {
            node: node.clone(),
            addresses: workload.addresses.clone(),
            is_attached: *node == self.node,
            since: workload.created,
            networks: workload.networks(),
            siblings: workload.other_addresses.clone(),
            identity,
        })
    }

    fn node_endpoint(&self, name: &NodeName, cluster: &Cluster) -> Option<Arc<Endpoint>> {
        let node = cluster.node(name)?;
        let mut addresses = [&[node.address][..], &node.aliases, &gateways(cluster, name)].concat();
        addresses.sort();
        addresses.dedup();
        Some(Arc::new(Endpoint {
            node: name.clone(),
            addresses,
            // Several nodes may have the same alias, such as the address of Docker's bridge.
            is_attached: *name == self.node,
            siblings: Vec::new(),
            since: Timestamp::default(),
            networks: Networks::default(),
            identity: Identity::Node { labels: Labels::default() },
        }))
    }
}

fn every_workload(directory: &Directory) -> HashSet<WorkloadKey> {
    directory.members().map(|(node, id)| (node.clone(), id.clone())).collect()
}

fn node_id(name: &NodeName) -> EndpointId {
    EndpointId::new(format!("node {name}"))
}
