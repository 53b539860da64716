//! Works out the expected kernel from the server's records, without using the model or the planner.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fmt::Debug,
    hash::Hash,
    net::{Ipv4Addr, SocketAddr},
};

use anyhow::{Result, ensure};
use selvedge_model::{BackendState, Frontend, Health, NodeName, Protocol, Workload, WorkloadId};
use selvedge_protocol::call::View;

pub type Frontends = HashMap<Frontend, BTreeSet<SocketAddr>>;

/// Every service and workload has this one port, over TCP.
pub const PORT: u16 = 80;

/// Rule 2, in the store.
pub fn check_owners(view: &View) -> Result<()> {
    check_unique("subnet", view.nodes.values().flat_map(|record| &record.node.subnets))?;
    check_unique("address", view.services.values().flat_map(|spec| &spec.addresses))?;
    check_unique("address", view.workloads.iter().flat_map(|(.., record)| &record.workload.addresses))?;
    check_unique(
        "port",
        view.services
            .values()
            .flat_map(|spec| &spec.ports)
            .flat_map(|mapping| mapping.pairs())
            .map(|(port, _)| port),
    )
}

fn check_unique<T: Debug + Eq + Hash + Copy>(what: &str, all: impl Iterator<Item = T>) -> Result<()> {
    let mut seen = HashSet::new();
    for value in all {
        ensure!(seen.insert(value), "rule 2: the {what} {value:?} has two owners");
    }
    Ok(())
}

/// What a member's kernel should hold, when it has received `view` and has these workloads itself.
pub fn frontends(
    view: &View,
    name: &NodeName,
    own: &BTreeMap<WorkloadId, Workload>,
    coverage: &mut Vec<&'static str>,
) -> Frontends {
    let me = &view.nodes[name];
    let is_drained = |id, workload: &Workload| {
        let mut records = view.workloads.iter().filter(|(node, other, _)| node == name && other == id);
        me.draining
            || records.any(|(.., record)| {
                record.draining && !record.with_node && record.workload.created == workload.created
            })
    };
    let own =
        Vec::from_iter(own.iter().filter(|(_, workload)| me.node.subnets[0].contains(workload.addresses[0])));
    let others = view
        .workloads
        .iter()
        .filter(|(node, ..)| node != name)
        .map(|(.., record)| (&record.workload, record.draining));
    let workloads =
        Vec::from_iter(others.chain(own.iter().map(|&(id, workload)| (workload, is_drained(id, workload)))));

    let at = |address, port| Frontend { address, protocol: Protocol::Tcp, port };
    let published = |port| at(Ipv4Addr::UNSPECIFIED.into(), port);
    let mut frontends = Frontends::new();
    for (service, spec) in &view.services {
        let members = workloads.iter().filter(|(workload, _)| {
            workload.services.contains(service) && workload.health != Health::Unhealthy
        });
        let members = members.map(|&(workload, is_drained)| {
            (SocketAddr::new(workload.addresses[0], PORT), workload.health == Health::Healthy && !is_drained)
        });
        let fixed = spec.backends.iter().map(|backend| {
            (
                SocketAddr::new(backend.address, backend.port.unwrap_or(PORT)),
                backend.state == BackendState::Ready,
            )
        });
        let (ready, draining): (Vec<_>, Vec<_>) = members.chain(fixed).partition(|&(_, is_ready)| is_ready);
        coverage
            .extend((!ready.is_empty() && !draining.is_empty()).then_some("a draining backend was left out"));
        coverage.extend((ready.len() > 512).then_some("a big service was served"));
        let backends = BTreeSet::from_iter(
            if ready.is_empty() { draining } else { ready }.into_iter().map(|(address, _)| address),
        );
        let ports = spec.ports.iter().flat_map(|mapping| mapping.pairs()).map(|(port, _)| published(port));
        frontends
            .extend(ports.chain([at(spec.addresses[0], PORT)]).map(|frontend| (frontend, backends.clone())));
    }
    for (_, workload) in own {
        for host_port in &workload.host_ports {
            let lost = frontends
                .insert(published(host_port.port), [SocketAddr::new(workload.addresses[0], PORT)].into());
            coverage.extend(lost.map(|_| "a host port met a published one"));
        }
    }
    frontends
}
