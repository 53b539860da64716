//! The cluster's names, and the services and workloads that they resolve to.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    hash::Hash,
    net::IpAddr,
    sync::Arc,
};

use selvedge_model::{
    BackendState, Family, Network, NetworkName, NodeName, PortMapping, ServiceName, ServiceSpec, Workload,
    WorkloadId,
};

use crate::{docker_resolver::DockerClient, project_names::ProjectNames, subdomains::Subdomains};

type Key = (NodeName, WorkloadId);

/// A workload and its node.
pub(crate) type Located<'a> = (&'a NodeName, &'a Member);

/// What only this node's runtimes know.
#[derive(Default)]
pub struct LocalContainers {
    /// Docker's containers, by each of their addresses.
    pub clients: HashMap<IpAddr, Arc<DockerClient>>,
    /// The name of each container, by its short id.
    pub names_by_id: HashMap<String, String>,
    /// Each `NAME.PROJECT` that a Compose container has, whether it runs or not.
    pub project_names: HashSet<String>,
}

#[derive(Debug, PartialEq)]
pub struct Member {
    pub workload: Workload,
    pub is_drained: bool,
    /// Whether the container runtime has not yet reported the workload's Compose project.
    pub is_awaited: bool,
}

pub(crate) struct Service {
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<PortMapping>,
    /// The fixed backends that are ready.
    pub fixed_backends: Vec<Backend>,
    /// Whether the service comes from containers' labels, and not from a services file.
    pub by_labels: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Backend {
    pub address: IpAddr,
    /// Overrides the target port of every port of the service.
    pub port: Option<u16>,
    pub weight: u16,
}

#[derive(Default)]
pub struct Directory {
    pub(crate) network: Option<Network>,
    services: HashMap<ServiceName, Service>,
    service_at: HashMap<IpAddr, ServiceName>,
    members: HashMap<Key, Member>,
    pub(crate) unreachable: BTreeSet<NodeName>,
    member_at: Index<IpAddr>,
    named: Index<Arc<str>>,
    /// The workloads that serve each service, including services that nobody has declared.
    serving: Index<Arc<str>>,
    /// The workloads of each network but the default, by their names and by their aliases without the project.
    on_network: Index<(NetworkName, String)>,
    project_names: ProjectNames,
    pub(crate) subdomains: Subdomains,
    pub(crate) local: LocalContainers,
}

/// Maps a name or an address to workloads. No set is empty.
struct Index<K>(HashMap<K, BTreeSet<Key>>);

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq> Index<K> {
    fn mark(&mut self, at: K, key: &Key, is_present: bool) {
        if is_present {
            self.0.entry(at).or_default().insert(key.clone());
        } else if self.0.get_mut(&at).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
            self.0.remove(&at);
        }
    }
}

impl Directory {
    /// The workloads that want to serve `service`, whatever their health.
    pub fn members_of(&self, service: &ServiceName) -> impl Iterator<Item = (&NodeName, &Member)> {
        self.serving(service.as_str())
    }

    pub fn set_local_containers(&mut self, local: LocalContainers) {
        self.local = local;
    }

    pub fn set_network(&mut self, network: Option<Network>) {
        self.network = network;
    }

    pub fn set_unreachable(&mut self, nodes: BTreeSet<NodeName>) {
        self.unreachable = nodes;
    }

    pub fn set_service(&mut self, name: &ServiceName, spec: Option<&ServiceSpec>, by_labels: bool) {
        if self.services.contains_key(name) != spec.is_some() {
            self.subdomains.count(name.as_str(), spec.is_some());
        }
        for address in self.services.remove(name).into_iter().flat_map(|old| old.addresses) {
            // Another service may already have taken over this address, if its update arrived first.
            if self.service_at.get(&address) == Some(name) {
                self.service_at.remove(&address);
            }
        }
        let Some(ServiceSpec { addresses, ports, backends, .. }) = spec else { return };
        let ready = backends.iter().filter(|fixed| fixed.state == BackendState::Ready);
        let fixed_backends = ready
            .map(|fixed| Backend { address: fixed.address, port: fixed.port, weight: fixed.weight.get() })
            .collect();
        self.service_at.extend(addresses.iter().map(|&address| (address, name.clone())));
        self.services.insert(
            name.clone(),
            Service { addresses: addresses.clone(), ports: ports.clone(), fixed_backends, by_labels },
        );
    }

    pub fn set_member(&mut self, node: &NodeName, id: &WorkloadId, member: Option<Member>) {
        let key = (node.clone(), id.clone());
        if self.members.get(&key) == member.as_ref() {
            return;
        }
        // This comes first, so that a project does not lose its names while its only workload changes.
        if let Some(new) = &member {
            self.project_names.add(&new.workload);
        }
        if let Some(old) = self.members.remove(&key) {
            self.project_names.remove(&old.workload);
            self.index(&key, &old.workload, false);
        }
        if let Some(new) = member {
            self.index(&key, &new.workload, true);
            self.members.insert(key, new);
        }
    }

    pub fn has_service(&self, name: &ServiceName) -> bool {
        self.services.contains_key(name)
    }

    /// Removes every service that is not in `services`, and every member for which `member` returns false.
    pub fn retain(
        &mut self,
        services: &HashSet<ServiceName>,
        member: impl Fn(&NodeName, &WorkloadId) -> bool,
    ) {
        let gone: Vec<_> = self.services.keys().filter(|name| !services.contains(name)).cloned().collect();
        for name in &gone {
            self.set_service(name, None, false);
        }
        let gone: Vec<_> = self.members.keys().filter(|(node, id)| !member(node, id)).cloned().collect();
        for (node, id) in &gone {
            self.set_member(node, id, None);
        }
    }

    fn index(&mut self, key: &Key, workload: &Workload, is_present: bool) {
        for &address in &workload.addresses {
            self.member_at.mark(address, key, is_present);
        }
        for name in &workload.services {
            self.serving.mark(name.as_str().into(), key, is_present);
            self.subdomains.count(name.as_str(), is_present);
        }
        let name = workload.name.to_lowercase();
        let aliases = Vec::from_iter(workload.aliases.iter().map(|alias| alias.to_lowercase()));
        // Podman passes a container's aliases before it is known which project they belong to.
        let aliases = aliases.iter().filter_map(|alias| match &workload.project {
            Some(project) => Some((alias.strip_suffix(project.as_str())?.strip_suffix('.')?, alias.as_str())),
            None => Some((alias.as_str(), alias.as_str())),
        });
        for (short, full) in aliases.chain([(name.as_str(), name.as_str())]) {
            self.named.mark(full.into(), key, is_present);
            self.subdomains.count(full, is_present);
            if !workload.network.name.is_default() {
                self.on_network.mark((workload.network.name.clone(), short.into()), key, is_present);
            }
        }
    }

    /// Whether `address` is a node's own address in its workload subnet.
    pub(crate) fn is_gateway(&self, address: IpAddr) -> bool {
        let prefix = Network::node_prefix(Family::of(address));
        match address {
            IpAddr::V4(address) => address.to_bits() & (u32::MAX >> prefix) == 1,
            IpAddr::V6(address) => address.to_bits() & (u128::MAX >> prefix) == 1,
        }
    }

    pub(crate) fn is_client(&self, address: IpAddr) -> bool {
        self.network.iter().flat_map(|network| &network.workloads).any(|range| range.contains(address))
    }

    pub fn members(&self) -> impl Iterator<Item = (&NodeName, &WorkloadId)> {
        self.members.keys().map(|(node, id)| (node, id))
    }

    pub fn member(&self, node: &NodeName, id: &WorkloadId) -> Option<&Member> {
        self.members.get(&(node.clone(), id.clone()))
    }

    pub fn member_at(&self, address: IpAddr) -> Option<&Member> {
        self.member_at
            .0
            .get(&address)?
            .iter()
            .map(|key| &self.members[key])
            .max_by_key(|member| member.workload.created)
    }

    pub(crate) fn service_at(&self, address: IpAddr) -> Option<&str> {
        self.service_at.get(&address).map(ServiceName::as_str)
    }

    pub(crate) fn service(&self, name: &str) -> Option<&Service> {
        self.services.get(&ServiceName::new(name))
    }

    /// Whether a container of `project` is called `name`, or was until it stopped.
    pub(crate) fn project_has(&self, project: &str, name: &str) -> bool {
        let full = format!("{name}.{project}");
        self.project_names.contains(project, &full) || self.local.project_names.contains(&full)
    }

    pub(crate) fn named(&self, name: &str) -> impl Iterator<Item = Located<'_>> + use<'_> {
        self.locate(self.named.0.get(name))
    }

    pub(crate) fn serving(&self, name: &str) -> impl Iterator<Item = Located<'_>> + use<'_> {
        self.locate(self.serving.0.get(name))
    }

    pub(crate) fn on_network(
        &self,
        network: &NetworkName,
        name: &str,
    ) -> impl Iterator<Item = Located<'_>> + use<'_> {
        self.locate(self.on_network.0.get(&(network.clone(), name.to_owned())))
    }

    fn locate<'a>(&'a self, keys: Option<&'a BTreeSet<Key>>) -> impl Iterator<Item = Located<'a>> {
        keys.into_iter().flatten().map(|key| (&key.0, &self.members[key]))
    }
}
