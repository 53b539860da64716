//! Answers `status`, `trace` and `mesh`, and Prometheus.

use std::{
    collections::{BTreeSet, HashSet},
    sync::mpsc::SyncSender,
};

use selvedge_api::{PolicyStatus, Status, TraceResponse, mesh::Members};
use selvedge_model::{ServiceName, policy::Direction};
use selvedge_plan::Query;

use crate::{
    encryption,
    host::Host,
    metrics,
    problems::truncate_problems,
    reconciler::Reconciler,
    source::{Inquiry, Source},
};

/// Also reads the host's firewall again, which a scrape of the metrics does not.
pub fn fresh_status<S: Source>(host: &mut Host<S>) -> Status {
    host.invalidate_warnings();
    status(host)
}

pub fn metrics<S: Source>(host: &mut Host<S>) -> String {
    let status = status(host);
    let failing_for =
        host.reconciler.failure.as_ref().map(|failure| failure.since.elapsed()).unwrap_or_default();
    let (planner, unserved) = (&host.reconciler.planner, services_without_backends(host));
    metrics::page(&status, planner, &host.problems, &unserved, failing_for, &host.programming_time)
}

/// A frontend also has no backend if only other nodes have any and it may not use them, which is no fault.
fn services_without_backends<S: Source>(host: &Host<S>) -> BTreeSet<ServiceName> {
    let planner = &host.reconciler.planner;
    let empty = planner
        .plan()
        .frontends
        .values()
        .filter(|planned| !planned.foreign && planned.inside.members.is_empty());
    let suspects = HashSet::<_>::from_iter(empty.map(|planned| &planned.service));
    let services = host.source.services(planner.cluster(), &|name| suspects.contains(name)).into_iter();
    services
        .filter(|service| service.backends.ready + service.backends.draining == 0)
        .map(|service| service.name)
        .collect()
}

pub fn members<S: Source>(host: &Host<S>) -> Option<Members> {
    let mut members = host.mesh.members()?;
    members.unchecked.push("the links of workloads".into());
    if host.reconciler.planner.plan().peers.values().any(|peer| peer.overlay_pending) {
        members.unchecked.push("the pod network that still carries some nodes".into());
    }
    host.source.inspect(Inquiry::Members(&mut members));
    Some(members)
}

pub fn explain<S: Source>(host: &mut Host<S>, query: Query, reply: SyncSender<TraceResponse>) {
    host.reconcile();
    let planner = &host.reconciler.planner;
    let explanation = selvedge_plan::explain(planner, query, |_| Vec::new());
    let mut response = TraceResponse { explanation, namespace: None };
    host.source.inspect(Inquiry::Trace { query, planner, response: &mut response });
    if !response.namespace.take().is_some_and(|path| host.namespaces.explain(&path, query, reply.clone())) {
        _ = reply.send(response);
    }
}

fn status<S: Source>(host: &mut Host<S>) -> Status {
    host.reconcile();
    let policy = policy_status(&mut host.reconciler);
    let (planner, repair) = (&host.reconciler.planner, &host.reconciler.repair);
    let plan = planner.plan();
    let overlay = plan.local.as_ref().and_then(|local| local.overlay.as_ref());
    let peers = || plan.peers.values().filter(|_| overlay.is_some());
    let name_servers = ServiceName::of_name_servers();
    let problems = if host.is_starting() { &host.startup_problems() } else { &host.problems };
    let mut status = Status {
        blocked_by_firewall: host.firewall.drops_cluster_traffic,
        firewall_unchecked: host.firewall.is_unchecked(),
        node: host.node().clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        stale: host.sync.stale.clone(),
        stale_seconds: host.stale_since.map(|since| since.elapsed().as_secs()),
        starting: host.is_starting(),
        address: overlay.map(|overlay| overlay.address),
        subnets: overlay.iter().flat_map(|overlay| overlay.subnets.clone()).collect(),
        ranges: plan.local.iter().flat_map(|local| local.network.ranges()).map(|(_, range)| range).collect(),
        mtu: overlay.map(|overlay| overlay.mtu),
        peers: peers().count(),
        direct_peers: peers().filter(|peer| peer.direct).count(),
        frontends: plan
            .frontends
            .values()
            .filter(|frontend| !frontend.foreign && frontend.service != name_servers)
            .count(),
        workloads: host.workloads.iter().len(),
        full_checks: repair.full_checks,
        conntrack_scans: host.reconciler.dataplane.conntrack_scans(),
        repairs: repair.total.clone(),
        unreachable: planner.cluster().unreachable().clone(),
        policy,
        settings: host.options.settings.clone(),
        encryption: encryption::status(&host.reconciler),
        fast_path: host.reconciler.dataplane.fast_path(),
        problems: truncate_problems(problems, host.node()),
        ..Status::default()
    };
    host.source.inspect(Inquiry::Status(&mut status));
    status
}

fn policy_status(Reconciler { planner, dataplane, .. }: &mut Reconciler) -> Option<PolicyStatus> {
    let plan = planner.plan();
    let local = plan.local.as_ref().filter(|local| local.has_policy)?;
    // A table that cannot be read is being rebuilt, which resets its counters.
    let mut denied = |direction| dataplane.denied(direction).unwrap_or(0);
    Some(PolicyStatus {
        policies: planner
            .cluster()
            .policy()
            .policies()
            .filter(|(_, policy)| policy.ingress.is_some() || policy.egress.is_some())
            .count(),
        networks: planner.cluster().policy().named_network_count(),
        log_only: local.network.capabilities.policy_only_logs,
        isolated_addresses: plan.policy.subjects.values().filter(|subject| subject.is_isolated()).count(),
        denied_ingress: denied(Direction::Ingress),
        denied_egress: denied(Direction::Egress),
    })
}
