//! The cluster's names, and the services and workloads that they resolve to.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    hash::Hash,
    net::IpAddr,
    sync::Arc,
};

use selvedge_model::{
    BackendState, Network, NodeName, PortMapping, ServiceName, ServiceSpec, Workload, WorkloadId,
};

type Key = (NodeName, WorkloadId);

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
    fixed_backends: Vec<Backend>,
    /// Whether the service comes from containers' labels, and not from a services file.
    by_labels: bool,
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
    unreachable: BTreeSet<NodeName>,
    member_at: Index<IpAddr>,
    named: Index<Arc<str>>,
    /// The workloads that serve each service, including services that nobody has declared.
    serving: Index<Arc<str>>,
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
        let keys = self.serving.0.get(service.as_str()).into_iter().flatten();
        keys.filter_map(|key| Some((&key.0, self.members.get(key)?)))
    }

    pub fn set_network(&mut self, network: Option<Network>) {
        self.network = network;
    }

    pub fn set_unreachable(&mut self, nodes: BTreeSet<NodeName>) {
        self.unreachable = nodes;
    }

    pub fn set_service(&mut self, name: &ServiceName, spec: Option<&ServiceSpec>, by_labels: bool) {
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
        if let Some(old) = self.members.remove(&key) {
            self.index(&key, &old.workload, false);
        }
        if let Some(new) = member {
            self.index(&key, &new.workload, true);
            self.members.insert(key, new);
        }
    }

    /// Whether a service or a workload has this name.
    pub fn has(&self, name: &str) -> bool {
        self.named.0.contains_key(name) || self.has_service(&ServiceName::new(name))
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
        }
        for name in workload.aliases.iter().chain([&workload.name]) {
            self.named.mark(name.to_lowercase().into(), key, is_present);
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

    pub(crate) fn member_at(&self, address: IpAddr) -> Option<&Member> {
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

    /// Whether the administrator declares a service of this name, in a services file.
    pub(crate) fn is_from_file(&self, name: &str) -> bool {
        self.service(name).is_some_and(|service| !service.by_labels)
    }

    /// Whether a service of this name is declared, or named by a workload.
    pub(crate) fn is_service(&self, name: &str) -> bool {
        self.serving.0.contains_key(name) || self.service(name).is_some()
    }

    /// Whether a container of `project` is named `name`, or serves a service of that name.
    pub(crate) fn is_in_project(&self, name: &str, project: &str) -> bool {
        let mut keys =
            [&self.named, &self.serving].into_iter().filter_map(|index| index.0.get(name)).flatten();
        keys.any(|key| self.members[key].workload.project.as_deref() == Some(project))
    }

    pub(crate) fn is_container(&self, name: &str) -> bool {
        self.named.0.contains_key(name)
    }

    pub(crate) fn service(&self, name: &str) -> Option<&Service> {
        self.services.get(&ServiceName::new(name))
    }

    /// The workloads that a name resolves to. For a service, they are the workloads that serve it, and otherwise the
    /// workloads with that name. `db.shop` resolves only to the containers of project `shop` if any of them has that
    /// name.
    fn workloads_of(&self, name: &str) -> Vec<&Key> {
        if self.is_service(name) {
            return self.serving.0.get(name).into_iter().flatten().collect();
        }
        let mut keys = Vec::from_iter(self.named.0.get(name).into_iter().flatten());
        if let Some((_, project)) = name.rsplit_once('.')
            && self.is_in_project(name, project)
        {
            keys.retain(|key| self.members[*key].workload.project.as_deref() == Some(project));
        }
        keys
    }

    /// The workloads of a name that have the best `state`. As in a backend pool, among workloads that are not down,
    /// those on reachable nodes are preferred.
    fn best(&self, name: &str, state: impl Fn(&Member) -> BackendState) -> Vec<&Member> {
        let rank = |key: &Key| {
            let state = state(&self.members[key]);
            (state == BackendState::Down, self.unreachable.contains(&key.0), state)
        };
        let keys = self.workloads_of(name);
        let best = keys.iter().map(|key| rank(key)).min();
        keys.into_iter().filter(|key| Some(rank(key)) == best).map(|key| &self.members[key]).collect()
    }

    /// What `NAME` resolves to: a declared service's virtual addresses, or else the addresses of its workloads.
    pub(crate) fn addresses(&self, name: &str) -> Vec<IpAddr> {
        if let Some(service) = self.service(name) {
            return service.addresses.clone();
        }
        // Readiness is not required, because a workload that is starting must be able to resolve itself, and so must
        // its peers.
        let members = self.best(name, |member| member.workload.state(None, member.is_drained));
        members.iter().flat_map(|member| member.workload.addresses.clone()).collect()
    }

    /// What `tasks.NAME` resolves to: the backends that are ready.
    pub(crate) fn backends(&self, name: &str) -> Vec<Backend> {
        let service_name = ServiceName::new(name);
        let state = |member: &Member| member.workload.state(Some(&service_name), member.is_drained);
        let ready = self.best(name, state).into_iter().filter(|member| state(member) == BackendState::Ready);
        let backends = ready.flat_map(|Member { workload, .. }| {
            let weight = workload.weight.get();
            workload.addresses.iter().map(move |&address| Backend { address, port: None, weight })
        });
        let fixed = self.service(name).into_iter().flat_map(|service| &service.fixed_backends);
        backends.chain(fixed.copied()).collect()
    }
}
