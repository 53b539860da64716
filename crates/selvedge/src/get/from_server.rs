//! `selvedge get` in a standalone cluster.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use anyhow::Result;
use selvedge_api::BackendCounts;
use selvedge_model::{
    AllowedPeer, BackendState, Health, HostPort, NetworkName, NodeName, Problem, ServiceName, ServiceSpec,
    Severity, Subject, Subnet, Weight, WorkloadId, words::some,
};
use selvedge_protocol::{
    call::{NodeView, Read, View},
    record::WorkloadRecord,
};
use serde::Serialize;

use super::{Args, Kind, backend_cell, networks, policies};
use crate::{
    barrier,
    output::{list, table},
};

pub async fn run(args: Args) -> Result<()> {
    let name = args.name.as_deref();
    let services = match args.kind {
        Kind::Services => name.map(|name| vec![ServiceName::new(name)]),
        Kind::Policies => None,
        _ => Some(vec![]),
    };
    let view = args.connection.connect().await?.call(Read { services }).await?;
    match args.kind {
        Kind::Services => {
            let rows = services_of(&view);
            args.check_found("service", rows.len())?;
            args.output.show(&HashMap::from([("services", &rows)]), || Ok(service_table(&rows)))
        }
        Kind::Nodes => {
            let mut rows = nodes_of(&view);
            rows.retain(|node, _| name.is_none_or(|name| name == node.as_str()));
            args.check_found("node", rows.len())?;
            args.output.show(&HashMap::from([("nodes", &rows)]), || Ok(node_table(&rows)))
        }
        Kind::Workloads => {
            let mut rows = workloads_of(&view);
            rows.retain(|row| name.is_none_or(|name| name == row.name));
            args.check_found("workload", rows.len())?;
            args.output.show(&HashMap::from([("workloads", &rows)]), || Ok(workload_table(&rows)))
        }
        Kind::Policies => policies::show(&args, policies::of_allow_lists(&view)),
        Kind::Networks => {
            let mut rows = networks::rows(&view);
            rows.retain(|network, _| name.is_none_or(|name| name == network.as_str()));
            args.check_found("workload on a network named", rows.len())?;
            args.output.show(&HashMap::from([("networks", &rows)]), || Ok(networks::text(&rows)))
        }
    }
}

/// Every problem that a connected node reports.
pub fn problems_of(view: &View) -> impl Iterator<Item = (NodeName, Problem)> {
    view.nodes.iter().flat_map(|(name, node)| {
        node.progress
            .iter()
            .flat_map(|progress| &progress.problems)
            .map(|problem| (name.clone(), problem.clone()))
    })
}

#[derive(Serialize)]
struct ServiceRow<'a> {
    #[serde(flatten)]
    spec: &'a ServiceSpec,
    /// `apply` ignores this field.
    status: ServiceStatus<'a>,
}

/// The counts include both workloads and fixed backends.
#[derive(Default, Serialize)]
struct ServiceStatus<'a> {
    #[serde(flatten)]
    backends: BackendCounts,
    workloads: Vec<&'a str>,
    problems: Vec<String>,
}

fn services_of(view: &View) -> BTreeMap<&ServiceName, ServiceRow<'_>> {
    let mut rows = BTreeMap::new();
    for (name, spec) in &view.services {
        let mut status = ServiceStatus::default();
        for backend in &spec.backends {
            status.backends.count(backend.state);
        }
        rows.insert(name, ServiceRow { spec, status });
    }
    for (.., record) in &view.workloads {
        for service in &record.workload.services {
            if let Some(ServiceRow { status, .. }) = rows.get_mut(service) {
                status.backends.count(record.workload.state(Some(service), record.draining));
                status.workloads.push(&record.workload.name);
            }
        }
    }
    for (problem, line) in barrier::describe(problems_of(view)) {
        if let Subject::Service(name) = &problem.subject
            && let Some(row) = rows.get_mut(name)
        {
            row.status.problems.push(line);
        }
    }
    rows
}

fn service_table(rows: &BTreeMap<&ServiceName, ServiceRow<'_>>) -> String {
    let row = |(name, ServiceRow { spec, status }): (&&ServiceName, &ServiceRow<'_>)| {
        vec![name.to_string(), list(&spec.addresses), some(&spec.ports), backend_cell(status.backends)]
    };
    let problems = rows
        .values()
        .flat_map(|row| &row.status.problems)
        .map(|line| format!("\n{line}"))
        .collect::<String>();
    format!("{}\n{problems}", table(["NAME", "ADDRESSES", "PORTS", "BACKENDS"], rows.iter().map(row)))
}

#[derive(Serialize)]
pub struct NodeRow<'a> {
    pub state: NodeState,
    draining: bool,
    address: IpAddr,
    subnets: &'a [Subnet],
    /// The MTU of the underlay.
    mtu: u32,
    routing: &'static str,
    workloads: usize,
    applied_revision: Option<u64>,
    problems: &'a [Problem],
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    Ready,
    /// The node has not applied the latest revision yet.
    Behind,
    /// The node reports an error about itself.
    Failing,
    Absent,
}

impl NodeState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Behind => "behind",
            Self::Failing => "failing",
            Self::Absent => "absent",
        }
    }
}

pub fn nodes_of(view: &View) -> BTreeMap<&NodeName, NodeRow<'_>> {
    let mut workloads = HashMap::<_, usize>::new();
    for (node, ..) in &view.workloads {
        *workloads.entry(node).or_default() += 1;
    }
    let rows = view.nodes.iter().map(|(name, NodeView { node, draining, progress })| {
        let applied = progress.as_ref().and_then(|progress| progress.applied);
        let problems = progress.as_ref().map_or(&[][..], |progress| &progress.problems);
        let is_own_error = |problem: &Problem| {
            problem.severity == Severity::Error && problem.subject == Subject::Node(name.clone())
        };
        let state = match applied {
            _ if progress.is_none() => NodeState::Absent,
            _ if problems.iter().any(is_own_error) => NodeState::Failing,
            Some(applied) if applied.has_reached(view.position) => NodeState::Ready,
            _ => NodeState::Behind,
        };
        let row = NodeRow {
            state,
            draining: *draining,
            address: node.address,
            subnets: &node.subnets,
            mtu: node.mtu,
            routing: if node.direct.is_some() { "direct" } else { "vxlan" },
            workloads: workloads.get(name).copied().unwrap_or(0),
            applied_revision: applied.map(|position| position.revision),
            problems,
        };
        (name, row)
    });
    rows.collect()
}

fn node_table(rows: &BTreeMap<&NodeName, NodeRow<'_>>) -> String {
    let row = |(name, row): (&&NodeName, &NodeRow<'_>)| {
        let state = [row.state.as_str(), if row.draining { ",draining" } else { "" }].concat();
        let address = row.address.to_string();
        vec![
            name.to_string(),
            state,
            address,
            list(row.subnets),
            row.routing.into(),
            row.workloads.to_string(),
        ]
    };
    table(["NAME", "STATE", "ADDRESS", "SUBNETS", "ROUTING", "WORKLOADS"], rows.iter().map(row))
}

#[derive(Serialize)]
struct WorkloadRow<'a> {
    name: &'a str,
    id: &'a WorkloadId,
    node: &'a NodeName,
    state: BackendState,
    addresses: &'a [IpAddr],
    /// The network of these addresses, and then the container's other networks.
    networks: Vec<&'a NetworkName>,
    services: &'a [ServiceName],
    weight: Weight,
    host_ports: &'a [HostPort],
    project: Option<&'a str>,
    aliases: &'a [String],
    health: Health,
    /// The services whose health check the workload fails.
    failing: &'a [ServiceName],
    /// The lists in the container's own labels.
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_from: Option<&'a [AllowedPeer]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_to: Option<&'a [AllowedPeer]>,
}

fn workloads_of(view: &View) -> Vec<WorkloadRow<'_>> {
    let rows =
        view.workloads.iter().map(|(node, id, record @ WorkloadRecord { workload, .. })| WorkloadRow {
            name: &workload.name,
            id,
            node,
            state: workload.state(None, record.draining),
            addresses: &workload.addresses,
            networks: [&workload.network]
                .into_iter()
                .chain(&workload.other_networks)
                .map(|network| &network.name)
                .collect(),
            services: &workload.services,
            weight: workload.weight,
            host_ports: &workload.host_ports,
            project: workload.project.as_deref(),
            aliases: &workload.aliases,
            health: workload.health,
            failing: &workload.failing,
            allow_from: workload.allowed.from.as_deref(),
            allow_to: workload.allowed.to.as_deref(),
        });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_key(|row| row.name);
    rows
}

fn workload_table(rows: &[WorkloadRow<'_>]) -> String {
    let row = |row: &WorkloadRow<'_>| {
        vec![
            row.name.into(),
            row.state.to_string(),
            row.node.to_string(),
            list(row.addresses),
            list(row.services),
            list(&row.networks),
        ]
    };
    table(["NAME", "STATE", "NODE", "ADDRESSES", "SERVICES", "NETWORKS"], rows.iter().map(row))
}
