//! Swarm's desired state, assembled from whichever Docker listings are available.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use super::Checker;
use crate::facts::{Backend, Claim, Facts, Host, Node, Port, Service, Task, Tool, VirtualService};

/// As many characters as `docker service ps` shows.
const SHORT_ID: usize = 12;
/// Only this many ports of a published range are indexed.
const MAX_RANGE_PORTS: usize = 2000;

#[derive(Default)]
pub struct Swarm<'f, 'a> {
    by_port: HashMap<u16, Vec<&'f Service<'a>>>,
    by_address: HashMap<IpAddr, &'f Service<'a>>,
    by_name: HashMap<&'a str, Vec<&'f Service<'a>>>,
    by_mark: HashMap<(Node<'a>, u32), &'f Service<'a>>,
    /// The stopping tasks, by address. An address that has since been assigned to another endpoint is left out.
    pub stopping: HashMap<IpAddr, (&'f Task<'a>, crate::facts::Location<'a>)>,
    pub tasks: HashMap<&'a str, &'f Task<'a>>,
    virtual_services: HashMap<(usize, u32), &'f VirtualService<'a>>,
}

/// Swarm's desired state for the service that a claim belongs to.
pub struct DesiredService<'f, 'a> {
    pub name: &'a str,
    /// The service's mark on the claim's node.
    pub mark: Option<u32>,
    /// The task addresses, with the fact that lists them.
    pub tasks: Option<(&'f HashSet<IpAddr>, &'f Service<'a>)>,
    pub replicas: Option<(usize, &'f Service<'a>)>,
}

impl<'f, 'a> Swarm<'f, 'a> {
    pub fn new(facts: &'f Facts<'a>) -> Self {
        let tasks = HashMap::from_iter(facts.tasks.iter().map(|task| (&task.id[..SHORT_ID], task)));
        let virtual_services = facts
            .virtual_services
            .iter()
            .filter_map(|virtual_service| {
                Some(((virtual_service.at.listing, virtual_service.mark?), virtual_service))
            })
            .collect();
        let mut swarm = Self { tasks, virtual_services, ..Self::default() };
        for service in &facts.services {
            let ports =
                service.ports.iter().flat_map(|&(first, last, _)| (first..=last).take(MAX_RANGE_PORTS));
            // Every node lists the same services, so a few entries for each key are enough.
            let add = |all: &mut Vec<_>| {
                if all.len() < 4 || all.len() < 8 && service.replicas.is_some() {
                    all.push(service)
                }
            };
            for port in ports {
                add(swarm.by_port.entry(port).or_default());
            }
            add(swarm.by_name.entry(service.name).or_default());
            swarm.by_address.extend(service.address.map(|address| (address, service)));
            swarm
                .by_mark
                .extend(service.mark.map(|mark| ((facts.listing(service.at).scope.node, mark), service)));
        }
        let mut taken = HashSet::new();
        for (endpoint, address) in
            facts.endpoints.iter().filter_map(|endpoint| Some((endpoint, endpoint.address?.addr())))
        {
            match endpoint.name.and_then(|name| swarm.task_named(name)).filter(|task| task.is_stopping) {
                Some(task) => _ = swarm.stopping.insert(address, (task, endpoint.at)),
                None => taken.extend(endpoint.name.map(|_| address)),
            }
        }
        swarm.stopping.retain(|address, _| !taken.contains(address));
        swarm
    }

    /// Finds a task by its container's name, `SERVICE.SLOT.ID`, or its DNS name, which appends the network.
    pub fn task_named(&self, name: &str) -> Option<&'f Task<'a>> {
        name.rsplit('.').take(3).find_map(|part| self.tasks.get(part.get(..SHORT_ID)?)).copied()
    }

    pub fn desired(&self, checker: &Checker<'_, 'a>, claim: &Claim<'a>) -> Option<DesiredService<'f, 'a>> {
        let candidates: Vec<&Service<'a>> = match (claim.port, claim.destination) {
            (Some((Port::Number(port), protocol)), _) => {
                let has = |service: &Service<'_>, exactly| {
                    service
                        .ports
                        .iter()
                        .any(|&(first, last, listed)| (first..=last).contains(&port) && listed == exactly)
                };
                let all = self.by_port.get(&port)?.iter().copied();
                // Two services may publish the same port number, and only `service ls` shows their protocols.
                let name =
                    all.clone().find(|service| has(service, Some(protocol))).map(|service| service.name);
                let is_other = |name| self.by_name[name].iter().any(|service| service.replicas.is_some());
                all.filter(|service| name.map_or(!is_other(service.name), |name| service.name == name))
                    .collect()
            }
            (None, Some(Host::Address(address))) => vec![self.by_address.get(&address)?],
            _ => return None,
        };
        let name = candidates
            .first()
            .map(|service| service.name)
            .filter(|&name| candidates.iter().all(|service| service.name == name))?;
        let is_here = |service: &&Service<'a>| checker.scope(service.at).node == checker.scope(claim.at).node;
        let mut nearest = candidates.iter().copied().filter(is_here).chain(candidates.iter().copied());
        Some(DesiredService {
            name,
            mark: candidates.iter().copied().filter(is_here).find_map(|service| service.mark),
            tasks: nearest.find_map(|service| Some((service.tasks.as_ref()?, service))),
            replicas: self.by_name[name].iter().find_map(|&service| {
                service.replicas.map(|(running, desired)| (running.max(desired), service))
            }),
        })
    }

    /// The service to which Docker on this node has assigned the mark.
    pub fn service_with_mark(&self, node: Node<'a>, mark: u32) -> Option<&'f Service<'a>> {
        self.by_mark.get(&(node, mark)).copied()
    }

    /// Looks up the IPVS service for a mark that is set in an iptables listing.
    pub fn mark_target(&self, checker: &Checker<'_, 'a>, listing: usize, mark: u32) -> MarkTarget<'f, 'a> {
        let listings = checker.related_listings(listing, Tool::Ipvs);
        match listings.iter().find_map(|&index| self.virtual_services.get(&(index, mark))) {
            Some(virtual_service) => MarkTarget::VirtualService(virtual_service),
            None if listings.iter().any(|&index| checker.facts.listings[index].is_complete()) => {
                MarkTarget::Nothing
            }
            None => MarkTarget::Unknown,
        }
    }
}

#[derive(Clone, Copy)]
pub enum MarkTarget<'f, 'a> {
    VirtualService(&'f VirtualService<'a>),
    Nothing,
    Unknown,
}

impl<'a> VirtualService<'a> {
    pub fn weighted(&self) -> impl Iterator<Item = &Backend<'a>> + Clone {
        self.backends.iter().filter(|backend| backend.weight > 0)
    }

    /// Whether some backend has weight. None if one that has may be missing from the listing.
    pub fn has_weight(&self, facts: &Facts<'a>) -> Option<bool> {
        let listing = facts.listing(self.at);
        let is_complete =
            self.is_complete || listing.is_complete() || !listing.is_partial && !self.backends.is_empty();
        Some(self.weighted().next().is_some()).filter(|&has_weight| has_weight || is_complete)
    }
}

impl<'a> DesiredService<'_, 'a> {
    /// The backends that have weight but are not tasks of this service.
    pub fn stale_backends<'b>(&self, virtual_service: &'b VirtualService<'a>) -> Vec<&'b Backend<'a>> {
        let is_stale = |backend: &&Backend<'_>| {
            self.tasks
                .as_ref()
                .zip(backend.host.address())
                .is_some_and(|((tasks, _), address)| !tasks.contains(&address))
        };
        virtual_service.weighted().filter(is_stale).collect()
    }

    pub fn may_have(&self, backends: usize) -> bool {
        let counts = self
            .tasks
            .map(|(tasks, _)| (tasks.len(), tasks.len()))
            .or(self.replicas.and_then(|(_, source)| source.replicas));
        counts.is_none_or(|(one, other)| (one.min(other)..=one.max(other)).contains(&backends))
    }

    pub fn size(&self) -> Option<usize> {
        self.tasks.as_ref().map(|(tasks, _)| tasks.len()).or(self.replicas.map(|(replicas, _)| replicas))
    }
}

/// Formats a mark in hexadecimal, as iptables prints it, and in decimal, as ipvsadm does.
pub fn format_mark(mark: u32) -> String {
    format!("{mark:#x} ({mark})")
}
