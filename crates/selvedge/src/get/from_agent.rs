//! `selvedge get` on Kubernetes and Swarm. Where a field has the same meaning as in a standalone cluster, it has the same key.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, bail};
use selvedge_api::{
    BackendCounts, NodeSummary, ServiceSummary, Status, WorkloadQuery, WorkloadSummary, client,
};
use selvedge_model::{ServiceName, Subject, words::some};
use serde::Serialize;

use super::{Args, Kind, backend_cell, policies};
use crate::output::{list, printable, table};

pub fn run(args: &Args, status: &Status) -> Result<()> {
    if let Some(reason) = &status.stale {
        eprintln!("warning: this may be out of date: {}", printable(reason));
    }
    match args.kind {
        Kind::Services => services(args, status),
        Kind::Nodes => nodes(args, status),
        Kind::Workloads => workloads(args, status),
        Kind::Policies => policies::show(args, args.agent.ask(client::policies)?),
        Kind::Networks => bail!("only a standalone cluster has networks of Selvedge's"),
    }
}

#[derive(Serialize)]
struct ServiceRow {
    addresses: Vec<std::net::IpAddr>,
    ports: Vec<String>,
    published: Vec<String>,
    status: ServiceStatus,
}

#[derive(Serialize)]
struct ServiceStatus {
    #[serde(flatten)]
    backends: BackendCounts,
    problems: Vec<String>,
}

fn services(args: &Args, status: &Status) -> Result<()> {
    let hostnames = status.hostnames();
    let mut problems = BTreeMap::<_, Vec<_>>::new();
    for problem in &status.problems {
        problems.entry(&problem.subject).or_default().push(hostnames.show(&problem.to_string()));
    }
    let row = |ServiceSummary { name, addresses, ports, mut published, backends }| {
        published.dedup_by_key(|&mut (port, protocol, _)| (port, protocol));
        let problems = problems.get(&Subject::Service(name.clone())).cloned().unwrap_or_default();
        let row = ServiceRow {
            addresses,
            ports: ports.iter().map(|(port, protocol)| format!("{port}/{protocol}")).collect(),
            published: published.iter().map(|(port, protocol, _)| format!("{port}/{protocol}")).collect(),
            status: ServiceStatus { backends, problems },
        };
        (name, row)
    };
    let found =
        args.agent.ask(|agent| client::services(agent, args.name.as_deref().map(ServiceName::new)))?;
    let rows = BTreeMap::from_iter(found.into_iter().map(row));
    args.check_found("service", rows.len())?;
    args.output.show(&HashMap::from([("services", &rows)]), || {
        let few = |items: &[String]| if items.is_empty() { "-".into() } else { some(items) };
        let cells = rows.iter().map(|(name, row)| {
            vec![
                name.to_string(),
                list(&row.addresses),
                few(&row.ports),
                few(&row.published),
                backend_cell(row.status.backends),
            ]
        });
        let problems =
            rows.values().flat_map(|row| &row.status.problems).map(|line| format!("\n{}", printable(line)));
        let table = table(["NAME", "ADDRESSES", "PORTS", "PUBLISHED", "BACKENDS"], cells);
        Ok(format!("{table}\n{}", String::from_iter(problems)))
    })
}

fn nodes(args: &Args, status: &Status) -> Result<()> {
    let (hostnames, nodes) = (status.hostnames(), args.agent.ask(client::nodes)?);
    let mut rows = BTreeMap::from_iter(nodes.iter().map(|node| (hostnames.of(&node.name), node)));
    rows.retain(|shown, node| {
        args.name.as_ref().is_none_or(|name| name == shown || name == node.name.as_str())
    });
    args.check_found("node", rows.len())?;
    let cells = |(name, node): (&&str, &&NodeSummary)| {
        vec![
            name.to_string(),
            node.state.clone(),
            list(node.address),
            list(&node.subnets),
            list(&node.routing),
        ]
    };
    let text = || Ok(table(["NAME", "STATE", "ADDRESS", "SUBNETS", "ROUTING"], rows.iter().map(cells)));
    args.output.show(&HashMap::from([("nodes", &rows)]), text)
}

fn workloads(args: &Args, status: &Status) -> Result<()> {
    let query = WorkloadQuery { name: args.name.clone(), namespace: None };
    let (hostnames, mut rows) = (status.hostnames(), args.agent.workloads(query)?);
    args.check_found("workload", rows.len())?;
    rows.sort_by(|one, other| one.name.cmp(&other.name));
    let cells = |row: &WorkloadSummary| {
        vec![
            row.name.name.clone(),
            hostnames.of(&row.node).into(),
            list(&row.addresses),
            list(&row.name.group),
        ]
    };
    let text = || Ok(table(["NAME", "NODE", "ADDRESSES", "GROUP"], rows.iter().map(cells)));
    args.output.show(&HashMap::from([("workloads", &rows)]), text)
}
