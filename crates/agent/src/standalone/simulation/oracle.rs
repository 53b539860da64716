//! What is right, worked out from the server's records by other means than the model's and the plan's.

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
    once("subnet", view.nodes.values().flat_map(|it| &it.node.subnets))?;
    once("address", view.services.values().flat_map(|spec| &spec.addresses))?;
    once("address", view.workloads.iter().flat_map(|(.., record)| &record.workload.addresses))?;
    once(
        "port",
        view.services.values().flat_map(|spec| &spec.ports).flat_map(|it| it.pairs()).map(|(port, _)| port),
    )
}

fn once<T: Debug + Eq + Hash + Copy>(what: &str, all: impl Iterator<Item = T>) -> Result<()> {
    let mut seen = HashSet::new();
    all.into_iter().try_for_each(|it| {
        ensure!(seen.insert(it), "rule 2: the {what} {it:?} has two owners");
        Ok(())
    })
}

/// What a member's kernel should hold, when it has heard of `view` and has these workloads itself.
pub fn frontends(
    view: &View,
    name: &NodeName,
    own: &BTreeMap<WorkloadId, Workload>,
    occasions: &mut Vec<&'static str>,
) -> Frontends {
    let me = &view.nodes[name];
    let is_drained = |id, workload: &Workload| {
        let mut records = view.workloads.iter().filter(|(node, its, _)| node == name && its == id);
        me.draining
            || records.any(|(.., it)| it.draining && !it.with_node && it.workload.created == workload.created)
    };
    let own =
        Vec::from_iter(own.iter().filter(|(_, workload)| me.node.subnets[0].contains(workload.addresses[0])));
    let others =
        view.workloads.iter().filter(|(node, ..)| node != name).map(|(.., it)| (&it.workload, it.draining));
    let workloads =
        Vec::from_iter(others.chain(own.iter().map(|&(id, workload)| (workload, is_drained(id, workload)))));

    let at = |address, port| Frontend { address, protocol: Protocol::Tcp, port };
    let published = |port| at(Ipv4Addr::UNSPECIFIED.into(), port);
    let mut frontends = Frontends::new();
    for (service, spec) in &view.services {
        let members = workloads
            .iter()
            .filter(|(it, _)| it.services.contains(service) && it.health != Health::Unhealthy);
        let members = members.map(|&(it, is_drained)| {
            (SocketAddr::new(it.addresses[0], PORT), it.health == Health::Healthy && !is_drained)
        });
        let fixed = spec.backends.iter().map(|it| {
            (SocketAddr::new(it.address, it.port.unwrap_or(PORT)), it.state == BackendState::Ready)
        });
        let (ready, draining): (Vec<_>, Vec<_>) = members.chain(fixed).partition(|&(_, is_ready)| is_ready);
        occasions
            .extend((!ready.is_empty() && !draining.is_empty()).then_some("a draining backend was left out"));
        occasions.extend((ready.len() > 512).then_some("a big service was served"));
        let backends =
            BTreeSet::from_iter(if ready.is_empty() { draining } else { ready }.into_iter().map(|it| it.0));
        let ports = spec.ports.iter().flat_map(|it| it.pairs()).map(|(port, _)| published(port));
        frontends
            .extend(ports.chain([at(spec.addresses[0], PORT)]).map(|frontend| (frontend, backends.clone())));
    }
    for (_, workload) in own {
        for host_port in &workload.host_ports {
            let lost = frontends
                .insert(published(host_port.port), [SocketAddr::new(workload.addresses[0], PORT)].into());
            occasions.extend(lost.map(|_| "a host port met a published one"));
        }
    }
    frontends
}
