//! Names and lists the cluster's objects for operators. The model has most of that, and a source knows the rest.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::mpsc::SyncSender,
};

use selvedge_api::{
    BackendCounts, Hostnames, NodeSummary, PolicySummary, ServiceSummary, WorkloadList, WorkloadName,
    WorkloadQuery,
};
use selvedge_model::{
    Cluster, Family, Frontend, Node, NodeName, Origin, Scope, Service, ServiceKind, ServiceName,
    policy::{Direction, Tier},
};
use selvedge_plan::{Peer, Planner, Protection};
use selvedge_workloads::Workloads;

pub trait Catalog {
    /// Is called for both ends of every flow, so it must not depend on the cluster's size.
    fn workload_at(&self, address: IpAddr, cluster: &Cluster, local: &Workloads) -> Option<WorkloadName>;

    /// May reply later, from another thread.
    fn list_workloads(&self, query: WorkloadQuery, local: &Workloads, reply: SyncSender<WorkloadList>);

    /// The service that a client of `frontend` has called.
    fn service_at(&self, frontend: Frontend, planner: &Planner) -> Option<ServiceName> {
        planned_service(frontend, planner)
    }

    /// Those that are `wanted`, in any order.
    fn services(&self, cluster: &Cluster, wanted: &dyn Fn(&ServiceName) -> bool) -> Vec<ServiceSummary> {
        let declared =
            cluster.services().filter(|(name, _)| name.kind() == ServiceKind::Declared && wanted(name));
        declared.map(|(name, service)| summarize(cluster, name, service)).collect()
    }

    fn policies(&self, cluster: &Cluster) -> Vec<PolicySummary> {
        let summaries = cluster.policy().policies().map(|(name, policy)| {
            let [ingress, egress] = [Direction::Ingress, Direction::Egress].map(|direction| {
                let rules = policy.rules(direction)?.iter().map(ToString::to_string);
                Some(rules.collect())
                    .filter(|rules: &Vec<_>| policy.tier == Tier::AllowList || !rules.is_empty())
            });
            PolicySummary { name: name.clone(), selects: policy.subject.to_string(), ingress, egress }
        });
        summaries.collect()
    }

    fn has_agent(&self, _: &NodeName, node: &Node) -> bool {
        !node.overlay_pending
    }

    fn hostnames(&self) -> Hostnames {
        Hostnames::default()
    }
}

pub fn planned_service(frontend: Frontend, planner: &Planner) -> Option<ServiceName> {
    let frontends = &planner.plan().frontends;
    let planned = frontends.get(&frontend).or(frontends.get(&frontend.at_any_address()))?;
    Some(planned.service.clone()).filter(|service| !service.is_of_host_ports())
}

fn summarize(cluster: &Cluster, name: &ServiceName, service: &Service) -> ServiceSummary {
    let (mut addresses, mut ports, mut published) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    let in_range = |address| {
        cluster.network().iter().flat_map(|network| &network.services).any(|range| range.contains(address))
    };
    for port in &service.ports {
        let Frontend { address, protocol, port: number } = port.frontend;
        if matches!(port.scope, Scope::Virtual | Scope::Foreign) {
            let is_external = !in_range(address) || port.origin != Origin::Allocated;
            addresses.insert((is_external, port.masquerade, address));
            ports.insert((number, protocol));
        } else {
            published.insert((number, protocol, Some(address).filter(|address| !address.is_unspecified())));
        }
    }
    ServiceSummary {
        name: name.clone(),
        addresses: addresses.into_iter().map(|(.., address)| address).collect(),
        ports: ports.into_iter().collect(),
        published: published.into_iter().collect(),
        backends: count_backends(cluster, name),
    }
}

/// A dual-stack backend has an address in each family, so only the better family counts.
fn count_backends(cluster: &Cluster, service: &ServiceName) -> BackendCounts {
    let mut states = BTreeMap::new();
    for backend in cluster.groups_of(service).flat_map(|group| &group.backends) {
        let state = states.entry((backend.address, backend.port)).or_insert(backend.state);
        *state = backend.state.min(*state);
    }
    let [v4, v6] = [Family::V4, Family::V6].map(|family| {
        let of_family = states.iter().filter(|((address, _), _)| Family::of(*address) == family);
        BackendCounts::from_iter(of_family.map(|(_, &state)| state))
    });
    v4.max(v6)
}

pub fn nodes(catalog: &impl Catalog, planner: &Planner) -> Vec<NodeSummary> {
    let (cluster, plan) = (planner.cluster(), planner.plan());
    let has_overlay = cluster.network().is_some_and(|network| network.capabilities.overlay);
    let routing = |peer: &Peer| match peer.protection {
        Protection::Clear if peer.direct => "direct",
        Protection::Clear => "vxlan",
        Protection::AwaitingKey | Protection::Encrypted => "wireguard",
    };
    let summary = |name: NodeName| {
        let (node, peer) = (cluster.node(&name), plan.peers.get(&name));
        let is_usable = match &plan.local {
            Some(local) if name == *planner.node() => local.overlay.is_some() || !has_overlay,
            _ => peer.is_some(),
        };
        let state = match node {
            Some(_) if !is_usable => "failing",
            Some(_) if cluster.unreachable().contains(&name) => "unreachable",
            Some(node) if !has_overlay || catalog.has_agent(&name, node) => "ready",
            _ => "absent",
        };
        NodeSummary {
            state: state.into(),
            address: node.map(|node| node.address).filter(|address| !address.is_unspecified()),
            subnets: node.map(|node| node.subnets.clone()).unwrap_or_default(),
            routing: peer.filter(|_| has_overlay).map(|peer| routing(peer).into()),
            name,
        }
    };
    let names = cluster.nodes().map(|(name, _)| name.clone()).chain(catalog.hostnames().0.into_keys());
    BTreeSet::from_iter(names).into_iter().map(summary).collect()
}
