//! The services and workloads that one client can see, and the addresses at which it sees them.

use std::{collections::HashSet, net::IpAddr};

use selvedge_model::{BackendState, NetworkName, Networks, ServiceName, Workload};

use crate::directory::{Backend, Directory, Located, Member, Service};

/// The directory as one client sees it.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub directory: &'a Directory,
    /// The search domains of the host.
    pub host_domains: &'a [String],
    /// The client's Compose project.
    pub project: Option<&'a str>,
    /// The client's networks. None for a node, which reaches all of them.
    pub networks: Option<&'a Networks>,
}

impl<'a> View<'a> {
    pub fn is_on(&self, network: &NetworkName) -> bool {
        self.networks.is_none_or(|networks| networks.contains(network))
    }

    /// Whether the client shares any network with the workload's container.
    pub fn reaches(&self, workload: &Workload) -> bool {
        workload.other_networks.iter().chain([&workload.network]).any(|network| self.is_on(&network.name))
    }

    /// The client's networks, except the default.
    pub fn named_networks(&self) -> impl Iterator<Item = &'a NetworkName> + use<'a> {
        self.networks.into_iter().flat_map(Networks::names).filter(|name| !name.is_default())
    }

    /// A name or an alias counts only on the network where the container has it.
    pub fn named(&self, name: &str) -> impl Iterator<Item = Located<'a>> {
        self.directory.named(name).filter(|(_, member)| self.is_on(&member.workload.network.name))
    }

    fn serving(&self, name: &str) -> impl Iterator<Item = Located<'a>> {
        self.directory.serving(name).filter(|(_, member)| self.reaches(&member.workload))
    }

    /// A declared service is on the networks of its containers. Without any, or with fixed backends, a service from a
    /// file is on every network where no container has its name.
    pub fn service(&self, name: &str) -> Option<&'a Service> {
        let service = self.directory.service(name)?;
        if self.networks.is_none() || self.serving(name).next().is_some() {
            return Some(service);
        }
        let is_elsewhere = service.fixed_backends.is_empty() && self.directory.serving(name).next().is_some();
        let is_own = self.project.is_some() && self.project == name.rsplit_once('.').map(|(_, last)| last);
        let is_offered = !service.by_labels || is_own || self.is_on(&NetworkName::default());
        let is_taken =
            self.named_networks().any(|network| self.directory.on_network(network, name).next().is_some());
        (is_offered && !is_elsewhere && !is_taken).then_some(service)
    }

    /// Whether a service of this name is declared, or named by a workload.
    pub fn is_service(&self, name: &str) -> bool {
        self.serving(name).next().is_some() || self.service(name).is_some()
    }

    /// Whether a container of `project` is named `name`, or serves a service of that name.
    pub fn is_in_project(&self, name: &str, project: &str) -> bool {
        let mut members = self.named(name).chain(self.serving(name));
        members.any(|(_, member)| member.workload.project.as_deref() == Some(project))
    }

    /// The workloads that a name resolves to, one for each container. For a service, they are the workloads that serve
    /// it, and otherwise the workloads with that name. `db.shop` resolves only to the containers of project `shop` if
    /// any of them has that name.
    fn workloads_of(&self, name: &str) -> Vec<Located<'a>> {
        if self.is_service(name) {
            return self.serving(name).collect();
        }
        let mut found = Vec::from_iter(self.named(name));
        if let Some((_, project)) = name.rsplit_once('.')
            && self.is_in_project(name, project)
        {
            found.retain(|(_, member)| member.workload.project.as_deref() == Some(project));
        }
        let mut seen = HashSet::new();
        found.retain(|&(node, Member { workload, .. })| {
            workload.other_networks.is_empty() || seen.insert((node, &workload.name))
        });
        found
    }

    /// The container's addresses on a network that the client is on. It serves a service through only one workload,
    /// which may be on another.
    fn addresses_of(&self, (node, member): Located<'a>) -> &'a [IpAddr] {
        let workload = &member.workload;
        if self.is_on(&workload.network.name) {
            return &workload.addresses;
        }
        let name = workload.name.to_lowercase();
        let sibling = self.named(&name).find(|(other_node, other)| {
            *other_node == node
                && other.workload.name == workload.name
                && workload.other_networks.contains(&other.workload.network)
        });
        sibling.map_or(&workload.addresses, |(_, sibling)| &sibling.workload.addresses)
    }

    /// The workloads of a name that have the best `state`. As in a backend pool, among workloads that are not down,
    /// those on reachable nodes are preferred.
    fn best(&self, name: &str, state: impl Fn(&Member) -> BackendState) -> Vec<Located<'a>> {
        let rank = |(node, member): &Located<'_>| {
            let state = state(member);
            (state == BackendState::Down, self.directory.unreachable.contains(*node), state)
        };
        let mut found = self.workloads_of(name);
        let best = found.iter().map(rank).min();
        found.retain(|located| Some(rank(located)) == best);
        found
    }

    /// What `NAME` resolves to: a declared service's virtual addresses, or else the addresses of its workloads.
    pub fn addresses(&self, name: &str) -> Vec<IpAddr> {
        if let Some(service) = self.service(name) {
            return service.addresses.clone();
        }
        // Readiness is not required, because a workload that is starting must be able to resolve itself, and so must
        // its peers.
        let best = self.best(name, |member| member.workload.state(None, member.is_drained));
        best.into_iter().flat_map(|located| self.addresses_of(located)).copied().collect()
    }

    /// What `tasks.NAME` resolves to: the backends that are ready.
    pub fn backends(&self, name: &str) -> Vec<Backend> {
        let service_name = ServiceName::new(name);
        let state = |member: &Member| member.workload.state(Some(&service_name), member.is_drained);
        let best = self.best(name, state).into_iter();
        let ready = best.filter(|(_, member)| state(member) == BackendState::Ready);
        let backends = ready.flat_map(|(node, member)| {
            let weight = member.workload.weight.get();
            self.addresses_of((node, member)).iter().map(move |&address| Backend {
                address,
                port: None,
                weight,
            })
        });
        let fixed = self.service(name).into_iter().flat_map(|service| &service.fixed_backends);
        backends.chain(fixed.copied()).collect()
    }
}
