//! `selvedge status`. It queries the local agent and the server, and needs only one of them to respond.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use selvedge_api::{EncryptionStatus, PolicyStatus, Setting, SettingSource, Status, SwarmStatus};
use selvedge_model::{
    FastPathStatus, Network, NodeName, Problem, Severity,
    words::{counted, some},
};
use selvedge_protocol::call::{Read, View};
use serde::Serialize;

use crate::{
    barrier,
    connection::ConnectionArgs,
    get::{self, NodeState},
    local_agent::AgentArgs,
    output::{self, OutputArgs, list},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    agent: AgentArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
}

/// Exactly one of `node` and `node_error` is set, and likewise for `cluster`. Kubernetes and Swarm have no Selvedge
/// server, so there both `cluster` and `cluster_error` are null.
#[derive(Serialize)]
struct Report<'a> {
    node: Option<&'a Status>,
    node_error: Option<String>,
    cluster: Option<Summary<'a>>,
    cluster_error: Option<String>,
    /// See [`Status::is_healthy`]. Null if the agent is unreachable.
    #[serde(rename = "well")]
    healthy: Option<bool>,
    /// How many revisions the node's kernel is behind the server. Null unless both responded.
    revisions_behind: Option<u64>,
    problems: Vec<Finding>,
}

#[derive(Serialize)]
struct Summary<'a> {
    revision: u64,
    network: &'a Network,
    nodes: BTreeMap<&'a NodeName, NodeState>,
    services: usize,
    workloads: usize,
}

#[derive(Serialize)]
struct Finding {
    #[serde(flatten)]
    problem: Problem,
    /// The problem as text, with the nodes that report it.
    text: String,
}

pub async fn run(args: Args) -> Result<()> {
    let node = args.agent.ask(selvedge_api::client::status);
    let read = async { Ok(args.connection.connect().await?.call(Read { services: Some(vec![]) }).await?) };
    let has_server = !node.as_ref().is_ok_and(|node| node.kubernetes.is_some() || node.swarm.is_some());
    let view: Result<Option<View>> = if has_server { read.await.map(Some) } else { Ok(None) };
    if let (Err(node), Err(cluster)) = (&node, &view) {
        bail!("{node:#}; and {cluster:#}");
    }

    // The local agent's problems are more recent than those that it last reported to the server.
    let own =
        node.iter().flat_map(|node| node.problems.iter().map(|problem| (node.node.clone(), problem.clone())));
    let others = view
        .iter()
        .flatten()
        .flat_map(get::problems_of)
        .filter(|(name, _)| !node.as_ref().is_ok_and(|node| node.node == *name));
    let lag = node.iter().zip(view.iter().flatten()).next();
    let report = Report {
        healthy: node.as_ref().ok().map(Status::is_healthy),
        revisions_behind: lag
            .map(|(node, view)| view.position.revision.saturating_sub(node.applied_revision.unwrap_or(0))),
        node: node.as_ref().ok(),
        node_error: node.as_ref().err().map(|error| format!("{error:#}")),
        cluster: view.iter().flatten().next().map(|view| Summary {
            revision: view.position.revision,
            network: &view.network,
            nodes: get::nodes_of(view).into_iter().map(|(name, row)| (name, row.state)).collect(),
            services: view.service_count,
            workloads: view.workloads.len(),
        }),
        cluster_error: view.as_ref().err().map(|error| format!("{error:#}")),
        problems: barrier::describe(own.chain(others))
            .into_iter()
            .map(|(problem, text)| Finding { problem, text })
            .collect(),
    };
    args.output.show(&report, || Ok(text(&report)))
}

fn text(report: &Report<'_>) -> String {
    let mut lines: Vec<(&str, String)> = Vec::new();
    lines.extend(report.node_error.clone().map(|reason| ("Node", reason)));
    if let Some(node) = report.node {
        let serving = match (node.applied_revision, &node.kubernetes) {
            (Some(revision), _) => format!("revision {revision}"),
            (None, None) => match &node.swarm {
                Some(swarm) if swarm.lease_seconds == 0 => {
                    "nothing: new connections use Swarm's routing mesh".into()
                }
                Some(SwarmStatus { summary, networks, .. }) => {
                    let (ports, networks) = (counted(summary.ports, "port"), counted(*networks, "network"));
                    format!("{} of {ports} and {networks}", summary.ports - summary.ports_with_swarm)
                }
                None => "no revision".into(),
            },
            (None, Some(kubernetes)) if kubernetes.services_only => {
                format!("{} and no pods", counted(node.frontends, "frontend"))
            }
            (None, Some(_)) => "pods and Services".into(),
        };
        lines.push(("Node", format!("{}, selvedge {}, serving {serving}", node.node, node.version)));
        let lag = match (node.stale_seconds, report.revisions_behind) {
            (Some(seconds), _) => {
                format!(
                    "out of sync for {}",
                    humantime::format_duration(std::time::Duration::from_secs(seconds))
                )
            }
            _ if node.starting => "starting".into(),
            (None, Some(lag @ 1..)) => format!("{} behind", counted(lag as usize, "revision")),
            _ => "up to date".into(),
        };
        let health = match node.unreachable.len() {
            _ if !node.is_healthy() => "unhealthy".into(),
            0 if node.firewall_unchecked => "firewall unchecked".into(),
            0 => "healthy".into(),
            silent => format!("cut off from {}", counted(silent, "node")),
        };
        lines.push(("", format!("{health}, {lag}")));
        lines.extend(node.stale.as_ref().map(|reason| ("", format!("stale: {reason}"))));
        if let (Some(address), Some(mtu)) = (node.address, node.mtu) {
            lines.push(("", format!("at {address}, with {} and MTU {mtu}", list(&node.subnets))));
            let direct = if node.direct_peers > 0 {
                format!(" ({} direct)", node.direct_peers)
            } else {
                String::new()
            };
            let (workloads, frontends) =
                (counted(node.workloads, "workload"), counted(node.frontends, "frontend"));
            lines.push(("", format!("{}{direct}, {workloads}, {frontends}", counted(node.peers, "peer"))));
        }
        lines.extend(settings_line(&node.settings));
        lines.extend(node.encryption.iter().flat_map(encryption_lines));
        lines.extend(fast_path_lines(&node.fast_path));
        lines.extend(node.policy.as_ref().map(policy_line));
        lines.extend((!node.repairs.0.is_empty()).then(|| ("Repaired", node.repairs.to_string())));
    }
    if let Some(cluster) = report.node.and_then(|node| node.kubernetes.as_ref()) {
        let counts = list([counted(cluster.nodes, "node"), counted(cluster.services, "service")]);
        lines.push(("Cluster", format!("{counts}, at {}", cluster.api_server)));
    }
    if let Some(SwarmStatus { summary, .. }) = report.node.and_then(|node| node.swarm.as_ref()) {
        let (nodes, services) = (counted(summary.nodes, "node"), counted(summary.services, "service"));
        lines.push(("Cluster", format!("{nodes}, {} with an agent, {services}", summary.agents)));
    }
    lines.extend(report.cluster_error.clone().map(|reason| ("Cluster", reason)));
    if let Some(Summary { revision, network, nodes, services, workloads }) = &report.cluster {
        let counts = list([
            counted(nodes.len(), "node"),
            counted(*services, "service"),
            counted(*workloads, "workload"),
        ]);
        lines.extend([("Cluster", format!("{counts}, at revision {revision}")), ("", network.to_string())]);
        for state in [NodeState::Absent, NodeState::Failing, NodeState::Behind] {
            let names: Vec<_> =
                nodes.iter().filter(|(_, node_state)| **node_state == state).map(|(name, _)| name).collect();
            lines.extend((!names.is_empty()).then(|| ("", format!("{}: {}", state.as_str(), some(&names)))));
        }
    }
    lines.extend(report.problems.is_empty().then(|| ("Problems", "none reported".into())));
    for Finding { problem, text } in &report.problems {
        lines.push((if problem.severity == Severity::Error { "Error" } else { "Warning" }, text.clone()));
    }
    // Lines are not wrapped in a pipe, so that `grep` sees them whole.
    let hostnames = report.node.map(Status::hostnames).unwrap_or_default();
    lines
        .iter()
        .map(|(label, text)| {
            output::paragraph(label, 10, &hostnames.show(text), output::width().unwrap_or(1 << 30))
        })
        .collect()
}

/// Leaves the defaults and the paths to `-o json`.
fn settings_line(settings: &BTreeMap<String, Setting>) -> Option<(&'static str, String)> {
    let chosen = settings.iter().filter(|(_, Setting { value, source })| {
        *source != SettingSource::Default && !value.starts_with('/')
    });
    let words = Vec::from_iter(chosen.map(|(flag, setting)| format!("{flag}={}", setting.value)));
    (!words.is_empty()).then(|| ("Settings", words.join(" ")))
}

fn encryption_lines(status: &EncryptionStatus) -> Vec<(&'static str, String)> {
    let (mut encrypted, others): (Vec<_>, Vec<_>) = status.peers.iter().partition(|(_, pair)| pair.encrypted);
    // The peers that are most likely to be in trouble come first.
    encrypted.sort_by_key(|(_, pair)| std::cmp::Reverse(pair.handshake_seconds.unwrap_or(u64::MAX)));
    let handshakes = encrypted.iter().map(|(name, pair)| match pair.handshake_seconds {
        Some(seconds) => format!("{name} {seconds} s ago"),
        None => format!("{name} never"),
    });
    let asked_by = if status.required { "this node" } else { "other nodes" };
    let summary =
        format!("to {} of {}, required by {asked_by}", encrypted.len(), counted(status.peers.len(), "peer"));
    let details = [
        (!encrypted.is_empty()).then(|| format!("last handshake: {}", some(handshakes))),
        (!others.is_empty()).then(|| format!("not to {}", some(others.iter().map(|(name, _)| name)))),
    ];
    [("WireGuard", summary)].into_iter().chain(details.into_iter().flatten().map(|line| ("", line))).collect()
}

fn fast_path_lines(status: &FastPathStatus) -> Vec<(&'static str, String)> {
    const LABEL: &str = "Fast path";
    if !status.on {
        let off = |reason| (LABEL, format!("off, so nftables forwards every packet: {reason}"));
        return status.off_because.iter().map(off).collect();
    }
    let links = list(status.links.iter().cloned().chain([counted(status.workload_links, "workload link")]));
    let packets = counted(status.counters.packets as usize, "packet");
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for (link, reason) in &status.slow_links {
        by_reason.entry(reason).or_default().push(link);
    }
    let slow =
        by_reason.into_iter().map(|(reason, links)| ("", format!("not on {}: {reason}", some(&links))));
    [(LABEL, format!("on, with eBPF on {links}; it has forwarded {packets}"))]
        .into_iter()
        .chain(slow)
        .collect()
}

/// Networks and policies share their rules and their counters, so they share a line.
fn policy_line(status: &PolicyStatus) -> (&'static str, String) {
    let PolicyStatus { policies, networks, isolated_addresses, .. } = *status;
    let (mode, verb) =
        if status.log_only { ("only logged", "would have dropped") } else { ("enforced", "dropped") };
    let (label, what) = match (policies, networks) {
        (_, 0) => ("Policies", format!("{policies} {mode}")),
        (0, _) => ("Networks", format!("{networks} isolated")),
        _ => ("Policies", format!("{policies} {mode} and {}", counted(networks, "isolated network"))),
    };
    let denied = counted((status.denied_ingress + status.denied_egress) as usize, "packet");
    (label, format!("{what}, on {isolated_addresses} of this node's addresses; {verb} {denied}"))
}
