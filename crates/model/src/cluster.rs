//! The cluster's present state, which sources update by applying [`Change`]s.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use crate::{
    Backend, BackendGroup, EndpointId, Frontend, GroupId, NamespaceName, Network, Node, NodeName, NodeNumber,
    Origin, PolicyName, Port, PublicKey, Scope, Service, ServiceName, Subnet, Timestamp,
    owners::Owners,
    path_budget::{self, PathBudget},
    policy::{DirtyPolicy, Endpoint, Labels, Policy, PolicyState},
    subnet_owners::SubnetOwners,
};

/// The complete new value of one object, or `None` if the object was deleted. A change does not depend on the previous
/// value, so it means the same when repeated or when part of a snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Network(Option<Network>),
    Node(NodeName, Option<Node>),
    Service(ServiceName, Option<Service>),
    Group(GroupId, Option<BackendGroup>),
    Policy(PolicyName, Option<Arc<Policy>>),
    Namespace(NamespaceName, Option<Labels>),
    Endpoint(EndpointId, Option<Arc<Endpoint>>),
}

/// Identifies the object that a [`Change`] is about.
#[derive(PartialEq, Eq, Hash)]
enum Object {
    Network,
    Node(NodeName),
    Service(ServiceName),
    Group(GroupId),
    Policy(PolicyName),
    Namespace(NamespaceName),
    Endpoint(EndpointId),
}

impl Change {
    fn object(&self) -> Object {
        match self {
            Self::Network(_) => Object::Network,
            Self::Node(name, _) => Object::Node(name.clone()),
            Self::Service(name, _) => Object::Service(name.clone()),
            Self::Group(id, _) => Object::Group(id.clone()),
            Self::Policy(name, _) => Object::Policy(name.clone()),
            Self::Namespace(name, _) => Object::Namespace(name.clone()),
            Self::Endpoint(id, _) => Object::Endpoint(id.clone()),
        }
    }
}

/// The objects that must be replanned because of the changes since the last [`Cluster::take_dirty`].
#[derive(Debug, Default)]
pub struct Dirty {
    /// Whether the network has changed, or whether policy [restricts](PolicyState::restricts) anything, or the [`EncryptionUse`].
    pub network: bool,
    pub nodes: HashSet<NodeName>,
    pub frontends: HashSet<Frontend>,
    pub policy: DirtyPolicy,
}

/// How many nodes announce encryption.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EncryptionUse {
    NoKeys,
    /// No node requires it any longer, but some have not withdrawn their keys.
    OnlyKeys,
    RequiredBySome,
    /// By at least half of those that run the overlay.
    RequiredByMost,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct FrontendClaim {
    origin: Origin,
    created: Timestamp,
    service: ServiceName,
    /// The index into the service's ports.
    index: usize,
}

#[derive(Debug, Default)]
pub struct Cluster {
    network: Option<Network>,
    nodes: HashMap<NodeName, Node>,
    services: HashMap<ServiceName, Service>,
    groups: HashMap<GroupId, BackendGroup>,
    policy: PolicyState,

    /// The nodes that fail this node's own probes. A snapshot does not change this set.
    unreachable: BTreeSet<NodeName>,
    /// Likewise, the overlay's MTU towards the nodes for which it is less than both ends' links allow.
    path_mtus: HashMap<NodeName, u32>,

    /// The groups of each service, including services that do not exist yet.
    groups_of: HashMap<ServiceName, BTreeSet<GroupId>>,
    frontend_owners: Owners<Frontend, FrontendClaim>,
    /// The claims to a port at one address that [may shadow](may_shadow) another service, keyed by the same port at any
    /// address.
    shadowing: Owners<Frontend, (IpAddr, ServiceName)>,
    path_budget: PathBudget,
    subnet_owners: SubnetOwners,
    number_owners: Owners<NodeNumber, (Timestamp, NodeName)>,
    key_owners: Owners<PublicKey, (Timestamp, NodeName)>,
    nodes_requiring_encryption: usize,
    nodes_without_overlay: usize,

    dirty: Dirty,
    /// Services that changed, or whose backends did. Their frontends are added to `dirty` only when that is taken.
    dirty_services: HashSet<ServiceName>,
}

impl Cluster {
    pub fn apply(&mut self, change: Change) {
        let before = (self.policy.restricts(), self.encryption_use());
        match change {
            Change::Network(network) => {
                self.dirty.network |= self.network != network;
                self.network = network;
            }
            Change::Node(name, node) if self.nodes.get(&name) != node.as_ref() => self.set_node(name, node),
            Change::Service(name, service) if self.services.get(&name) != service.as_ref() => {
                self.set_service(name, service);
            }
            Change::Group(id, group) if self.groups.get(&id) != group.as_ref() => self.set_group(id, group),
            Change::Policy(name, policy) => self.policy.set_policy(name, policy),
            Change::Namespace(name, labels) => self.policy.set_namespace(name, labels),
            Change::Endpoint(id, endpoint) => self.policy.set_endpoint(id, endpoint),
            _ => {}
        }
        self.dirty.network |= before != (self.policy.restricts(), self.encryption_use());
    }

    /// Applies a snapshot: these changes, and the removal of every object that they do not mention.
    pub fn replace(&mut self, snapshot: impl IntoIterator<Item = Change>) {
        let mut removals = Vec::from_iter(
            (std::iter::once(Change::Network(None)))
                .chain(self.nodes.keys().map(|name| Change::Node(name.clone(), None)))
                .chain(self.services.keys().map(|name| Change::Service(name.clone(), None)))
                .chain(self.groups.keys().map(|id| Change::Group(id.clone(), None)))
                .chain(self.policy.removals()),
        );
        let mut unmentioned: HashSet<_> = removals.iter().map(Change::object).collect();
        for change in snapshot {
            unmentioned.remove(&change.object());
            self.apply(change);
        }
        removals.retain(|removal| unmentioned.contains(&removal.object()));
        for removal in removals {
            self.apply(removal);
        }
    }

    /// Takes the whole set at once, because each call that changes it scans all backends.
    pub fn set_unreachable(&mut self, nodes: BTreeSet<NodeName>) {
        let changed: HashSet<_> = self.unreachable.symmetric_difference(&nodes).collect();
        let is_on_changed_node =
            |backend: &Backend| backend.node.as_ref().is_some_and(|node| changed.contains(node));
        let groups = self
            .groups
            .values()
            .filter(|group| !changed.is_empty() && group.backends.iter().any(is_on_changed_node));
        self.dirty_services.extend(groups.flat_map(|group| group.services.iter().cloned()));
        self.unreachable = nodes;
    }

    pub fn set_path_mtu(&mut self, node: NodeName, mtu: Option<u32>) {
        self.path_mtus.remove(&node);
        self.path_mtus.extend(mtu.map(|mtu| (node.clone(), mtu)));
        self.dirty.nodes.insert(node);
    }

    pub fn path_mtu(&self, node: &NodeName) -> Option<u32> {
        self.path_mtus.get(node).copied()
    }

    pub fn unreachable(&self) -> &BTreeSet<NodeName> {
        &self.unreachable
    }

    /// The backends of all services.
    pub fn backends(&self) -> impl Iterator<Item = &Backend> {
        self.groups.values().flat_map(|group| &group.backends)
    }

    pub fn take_dirty(&mut self) -> Dirty {
        for name in std::mem::take(&mut self.dirty_services) {
            let mut demand = 0;
            if let Some(service) = self.services.get(&name) {
                demand = path_budget::demand(service, self.groups_of(&name));
                self.dirty.frontends.extend(service.ports.iter().map(|port| port.frontend));
            }
            self.path_budget.set_demand(name, demand);
        }
        for name in self.path_budget.update_cap() {
            self.dirty.frontends.extend(self.services[&name].ports.iter().map(|port| port.frontend));
        }
        Dirty { policy: std::mem::take(&mut self.policy.dirty), ..std::mem::take(&mut self.dirty) }
    }

    /// The most frontends times backends that a service may have, as of [`take_dirty`](Self::take_dirty). It is lower
    /// than [the usual limit](crate::limits::PATHS_PER_SERVICE) while all services together exceed the cluster's limit.
    pub fn paths_per_service(&self) -> usize {
        self.path_budget.cap()
    }

    /// The frontends whose claims have changed since [`take_dirty`](Self::take_dirty).
    pub fn dirty_frontends(&self) -> impl Iterator<Item = &Frontend> {
        self.dirty.frontends.iter()
    }

    pub fn network(&self) -> Option<&Network> {
        self.network.as_ref()
    }

    pub fn policy(&self) -> &PolicyState {
        &self.policy
    }

    pub fn node(&self, name: &NodeName) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn nodes(&self) -> impl ExactSizeIterator<Item = (&NodeName, &Node)> {
        self.nodes.iter()
    }

    pub fn services(&self) -> impl ExactSizeIterator<Item = (&ServiceName, &Service)> {
        self.services.iter()
    }

    pub fn service(&self, name: &ServiceName) -> Option<&Service> {
        self.services.get(name)
    }

    pub fn group(&self, id: &GroupId) -> Option<&BackendGroup> {
        self.groups.get(id)
    }

    pub fn groups_of(&self, service: &ServiceName) -> impl Iterator<Item = &BackendGroup> {
        self.groups_of.get(service).into_iter().flatten().map(|id| &self.groups[id])
    }

    /// Every claim to a frontend, starting with the owner's. An allocated frontend wins over a user-specified one, then
    /// the older service wins, then the lower name.
    pub fn claims(&self, frontend: &Frontend) -> impl Iterator<Item = (&ServiceName, &Service, &Port)> {
        self.frontend_owners.claims(frontend).iter().map(|claim| {
            let service = &self.services[&claim.service];
            (&claim.service, service, &service.ports[claim.index])
        })
    }

    /// The service that prevents a frontend at one address from being served, by having the same port at all addresses.
    /// Neither a container's label nor an external address that belongs to a node may take that port over at one
    /// address.
    pub fn yields_to(&self, frontend: &Frontend) -> Option<&ServiceName> {
        let (_, port, other, others_port) = self.overlap(frontend)?;
        let takes_node_port = || {
            others_port.origin == Origin::Allocated
                && self.nodes.values().flat_map(addresses_of).any(|address| address == frontend.address)
        };
        (port.origin == Origin::Labelled || (is_external_address(port) && takes_node_port())).then_some(other)
    }

    /// The service that has this port at all other addresses, if a workload had it first at this address as a host
    /// port.
    pub fn shadowed_by_host_port(&self, frontend: &Frontend) -> Option<&ServiceName> {
        let (owner, _, other, _) = self.overlap(frontend)?;
        owner.is_of_host_ports().then_some(other)
    }

    /// The owner of a frontend at one address, and a different service that has the same port at all addresses.
    fn overlap(&self, frontend: &Frontend) -> Option<(&ServiceName, &Port, &ServiceName, &Port)> {
        let everywhere = frontend.at_any_address();
        if self.shadowing.claims(&everywhere).is_empty() {
            return None;
        }
        let (owner, _, port) = self.claims(frontend).next()?;
        let (other, _, others_port) = self.claims(&everywhere).next()?;
        (owner != other).then_some((owner, port, other, others_port))
    }

    /// The oldest of the nodes that claim any part of a subnet. The lower name breaks a tie.
    pub fn subnet_owner(&self, subnet: Subnet) -> Option<&NodeName> {
        self.subnet_owners.claims(subnet).min().map(|(_, name)| name)
    }

    /// The node's number, or None if an older node has the same number.
    pub fn number_of(&self, name: &NodeName) -> Option<NodeNumber> {
        let owns = |number: &NodeNumber| {
            self.number_owners.claims(number).first().is_some_and(|(_, owner)| owner == name)
        };
        self.node(name)?.number().filter(owns)
    }

    /// The oldest of the nodes that announce a key. Copies of one disk have the same.
    pub fn key_owner(&self, key: PublicKey) -> Option<&NodeName> {
        self.key_owners.claims(&key).first().map(|(_, owner)| owner)
    }

    pub fn encryption_use(&self) -> EncryptionUse {
        match self.nodes_requiring_encryption {
            0 if self.key_owners.is_empty() => EncryptionUse::NoKeys,
            0 => EncryptionUse::OnlyKeys,
            count if 2 * count < self.nodes.len() - self.nodes_without_overlay => {
                EncryptionUse::RequiredBySome
            }
            _ => EncryptionUse::RequiredByMost,
        }
    }

    fn index_key(&mut self, name: &NodeName, node: &Node, is_new: bool) {
        let Some(encryption) = node.encryption else { return };
        let claim = (node.created, name.clone());
        if is_new {
            self.key_owners.claim(encryption.key, claim);
            self.nodes_requiring_encryption += usize::from(encryption.required);
        } else {
            self.key_owners.release(&encryption.key, &claim);
            self.nodes_requiring_encryption -= usize::from(encryption.required);
        }
        self.dirty
            .nodes
            .extend(self.key_owners.claims(&encryption.key).iter().map(|(_, claimant)| claimant.clone()));
    }

    fn set_node(&mut self, name: NodeName, node: Option<Node>) {
        let old = self.nodes.remove(&name);
        let [was_pending, is_pending] =
            [&old, &node].map(|node| usize::from(node.as_ref().is_some_and(|node| node.overlay_pending)));
        self.nodes_without_overlay = self.nodes_without_overlay + is_pending - was_pending;
        if let Some(old) = &old {
            for &subnet in &old.subnets {
                self.subnet_owners.release(subnet, &(old.created, name.clone()));
            }
        }
        if let Some(node) = &node {
            for &subnet in &node.subnets {
                self.subnet_owners.claim(subnet, (node.created, name.clone()));
            }
        }
        for &subnet in old.iter().chain(&node).flat_map(|node| &node.subnets) {
            let claimants = self.subnet_owners.claims(subnet).map(|(_, claimant)| claimant.clone());
            self.dirty.nodes.extend(claimants);
        }
        for (version, is_new) in [(&old, false), (&node, true)] {
            if let Some(node) = version {
                self.index_key(&name, node, is_new);
            }
            let Some((number, created)) =
                version.as_ref().and_then(|node| Some((node.number()?, node.created)))
            else {
                continue;
            };
            if is_new {
                self.number_owners.claim(number, (created, name.clone()));
            } else {
                self.number_owners.release(&number, &(created, name.clone()));
            }
            self.dirty
                .nodes
                .extend(self.number_owners.claims(&number).iter().map(|(_, claimant)| claimant.clone()));
        }
        let [had, has] = [&old, &node].map(|node| Vec::from_iter(node.iter().flat_map(addresses_of)));
        if had != has {
            for (port, (address, _)) in self.shadowing.all() {
                if had.contains(address) != has.contains(address) {
                    self.dirty.frontends.insert(Frontend { address: *address, ..*port });
                }
            }
        }
        self.dirty.nodes.insert(name.clone());
        self.nodes.extend(node.map(|node| (name, node)));
    }

    fn set_service(&mut self, name: ServiceName, service: Option<Service>) {
        let old = self.services.remove(&name);
        for (frontend, claim) in old.iter().flat_map(|old| claims_of(&name, old)) {
            self.frontend_owners.release(&frontend, &claim);
            self.dirty.frontends.insert(frontend);
        }
        for (frontend, claim) in service.iter().flat_map(|new| claims_of(&name, new)) {
            self.frontend_owners.claim(frontend, claim);
            self.dirty.frontends.insert(frontend);
        }
        for (version, is_new) in [(&old, false), (&service, true)] {
            for port in version.iter().flat_map(|version| &version.ports) {
                self.index_shadowing(&name, port, is_new);
            }
        }
        self.dirty_services.insert(name.clone());
        self.services.extend(service.map(|service| (name, service)));
    }

    /// Call this for each port that a service gains or loses.
    fn index_shadowing(&mut self, service: &ServiceName, port: &Port, is_gained: bool) {
        let frontend = port.frontend;
        let everywhere = port.frontend.at_any_address();
        if frontend.is_any_address() {
            let overlapping = self.shadowing.claims(&frontend).iter();
            self.dirty.frontends.extend(overlapping.map(|&(address, _)| Frontend { address, ..frontend }));
        } else if may_shadow(service, port) {
            let claim = (frontend.address, service.clone());
            if is_gained {
                self.shadowing.claim(everywhere, claim);
            } else {
                self.shadowing.release(&everywhere, &claim);
            }
        }
    }

    fn set_group(&mut self, id: GroupId, group: Option<BackendGroup>) {
        for service in self.groups.remove(&id).into_iter().flat_map(|old| old.services) {
            if self.groups_of.get_mut(&service).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
                self.groups_of.remove(&service);
            }
            self.dirty_services.insert(service);
        }
        for service in group.iter().flat_map(|new| &new.services) {
            self.groups_of.entry(service.clone()).or_default().insert(id.clone());
            self.dirty_services.insert(service.clone());
        }
        self.groups.extend(group.map(|group| (id, group)));
    }
}

fn claims_of(name: &ServiceName, service: &Service) -> impl Iterator<Item = (Frontend, FrontendClaim)> {
    service.ports.iter().enumerate().map(|(index, port)| {
        let origin = port.origin;
        let created = service.created;
        let service = name.clone();
        (port.frontend, FrontendClaim { origin, created, service, index })
    })
}

/// Whether a port at one address is affected by another service having that port at all addresses.
fn may_shadow(service: &ServiceName, port: &Port) -> bool {
    port.origin == Origin::Labelled || is_external_address(port) || service.is_of_host_ports()
}

/// Whether the port is at a user-specified virtual address, as in a Kubernetes Service's `externalIPs`.
fn is_external_address(port: &Port) -> bool {
    port.origin == Origin::UserSpecified && port.scope == Scope::Virtual
}

fn addresses_of(node: &Node) -> impl Iterator<Item = IpAddr> {
    node.aliases.iter().copied().chain([node.address])
}
