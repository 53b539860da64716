//! The agent's Prometheus metrics. No label has more values in a larger cluster.

use std::{collections::BTreeSet, time::Duration};

use selvedge_api::Status;
use selvedge_metrics::{Page, Timer};
use selvedge_model::{Problem, Repaired, ServiceName, Severity};
use selvedge_plan::Planner;

const MAX_NAMED_SERVICES: usize = 50;

pub fn programming_timer() -> Timer {
    Timer::new("programming_duration_seconds", "Time from receiving a change until the kernel is programmed.")
}

pub fn page(
    status: &Status,
    planner: &Planner,
    problems: &BTreeSet<Problem>,
    unserved: &BTreeSet<ServiceName>,
    failing: Duration,
    programming: &Timer,
) -> String {
    let (cluster, plan) = (planner.cluster(), planner.plan());
    let count = |severity| problems.iter().filter(|problem| problem.severity == severity).count() as f64;
    let is_contested = |frontend| cluster.claims(frontend).nth(1).is_some();
    let lag = status.revision.unwrap_or(0).saturating_sub(status.applied_revision.unwrap_or(0));
    let repairs =
        Repaired::ALL.map(|kind| (kind.word(), status.repairs.0.get(&kind).copied().unwrap_or(0) as f64));
    let empty =
        plan.frontends.values().filter(|planned| !planned.foreign && planned.inside.members.is_empty());
    let policy = status.policy.clone().unwrap_or_default();
    let fast_path = &status.fast_path;
    Page::default()
        .by("build_info", "The agent's release.", "version", [(&status.version, 1.0)])
        .value("healthy", "0 if `selvedge status` calls this node unhealthy.", f64::from(status.is_healthy()))
        .timer(programming)
        .value(
            "programming_failing_seconds",
            "How long writes to the kernel have been failing. 0 if they succeed.",
            failing.as_secs_f64(),
        )
        .value("revision_lag", "Revisions that the agent has received and not yet programmed.", lag as f64)
        .value(
            "stale_seconds",
            "How long the agent has been disconnected from its control plane. 0 if it is connected.",
            status.stale_seconds.map_or(0.0, |seconds| seconds.max(1) as f64),
        )
        .value("frontends", "Frontends that this node serves.", status.frontends as f64)
        .value(
            "frontends_without_backends",
            "Frontends that have no backend in rotation.",
            empty.count() as f64,
        )
        .value(
            "services_without_backends",
            "Services that have no backend on any node.",
            unserved.len() as f64,
        )
        .by(
            "service_without_backends",
            "1 for each of the first 50 of those services.",
            "name",
            unserved.iter().take(MAX_NAMED_SERVICES).map(|name| (name, 1.0)),
        )
        .value("backends", "Backends that this node knows of.", cluster.backends().count() as f64)
        .value("workloads", "Workloads that are attached to this node.", status.workloads as f64)
        .value("peers", "Other nodes in the overlay.", status.peers as f64)
        .value("unreachable_peers", "Peers that do not answer probes.", status.unreachable.len() as f64)
        .value(
            "conflicts",
            "Frontends that more than one service claims.",
            plan.frontends.keys().filter(|frontend| is_contested(frontend)).count() as f64,
        )
        .value("policies", "Network policies in the cluster.", policy.policies as f64)
        .value(
            "policy_isolated_addresses",
            "Addresses of this node's workloads that a policy restricts.",
            policy.isolated_addresses as f64,
        )
        .by(
            "policy_denied_packets_total",
            "Packets that network policy dropped, or would have dropped in log-only mode.",
            "direction",
            [("ingress", policy.denied_ingress as f64), ("egress", policy.denied_egress as f64)],
        )
        .value("fast_path_enabled", "1 while the fast path is on.", f64::from(fast_path.on))
        .value(
            "fast_path_slow_links",
            "Links that should have the fast path and cannot.",
            fast_path.slow_links.len() as f64,
        )
        .value(
            "fast_path_packets_total",
            "Packets that took the fast path.",
            fast_path.counters.packets as f64,
        )
        .value(
            "fast_path_bytes_total",
            "Bytes of IP packets that took the fast path.",
            fast_path.counters.bytes as f64,
        )
        .by(
            "fast_path_paths_total",
            "Paths that the fast path learnt from the slow path, and those that it had no room for.",
            "outcome",
            [
                ("learnt", fast_path.counters.paths_learnt as f64),
                ("no_room", fast_path.counters.paths_without_room as f64),
            ],
        )
        .by(
            "problems",
            "What `selvedge status` lists for this node.",
            "severity",
            [("error", count(Severity::Error)), ("warning", count(Severity::Warning))],
        )
        .by("repairs_total", "Repairs of other programs' changes.", "kind", repairs)
        .value(
            "full_checks_total",
            "How often everything was read back from the kernel.",
            status.full_checks as f64,
        )
        .value(
            "conntrack_scans_total",
            "How often conntrack was searched for stale flows.",
            status.conntrack_scans as f64,
        )
        .finish()
}
