//! The server's Prometheus metrics.

use selvedge_metrics::Page;
use selvedge_model::{NodeName, Severity};
use selvedge_protocol::record::{NODES, WORKLOADS};

use crate::{claims::Totals, state::State};

pub fn page(state: &State) -> anyhow::Result<String> {
    let (totals, _) = state.store.transact(Totals::read)?;
    let view = state.store.read()?;
    let mut reports = Vec::new();
    let mut workloads = 0_u32;
    view.scan(NODES, |key, _, _| reports.push(state.presence.progress(&NodeName::new(&key[NODES.len()..]))))?;
    view.scan(WORKLOADS, |_, _, _| workloads += 1)?;

    let revision = view.position.revision;
    let connected = || reports.iter().flatten();
    let lags = || {
        connected()
            .map(|progress| revision.saturating_sub(progress.applied.map_or(0, |applied| applied.revision)))
    };
    let present = connected().count();
    let behind = lags().filter(|&lag| lag > 0).count();
    let nodes = [("current", present - behind), ("behind", behind), ("absent", reports.len() - present)];
    let failing = connected()
        .filter(|progress| progress.problems.iter().any(|problem| problem.severity == Severity::Error));
    let is_store_up = state.store.failure.borrow().is_none();
    let page = Page::default()
        .by("server_build_info", "The server's release.", "version", [(env!("CARGO_PKG_VERSION"), 1.0)])
        .value("server_revision", "The store's revision.", revision as f64)
        .value(
            "server_revision_lag",
            "How many revisions the slowest connected node's kernel is behind.",
            lags().max().unwrap_or(0) as f64,
        )
        .by(
            "server_nodes",
            "Members of the cluster.",
            "state",
            nodes.map(|(state, count)| (state, count as f64)),
        )
        .value("server_nodes_with_errors", "Connected nodes that report an error.", failing.count() as f64)
        .value("server_services", "Declared services.", totals.services as f64)
        .value(
            "server_fixed_backends",
            "Backends that services name by address.",
            totals.fixed_backends as f64,
        )
        .value("server_workloads", "Attached workloads.", workloads.into())
        .value("server_store_up", "0 while etcd does not answer.", is_store_up.into())
        .timer(&state.store.commits);
    Ok(page.finish())
}
