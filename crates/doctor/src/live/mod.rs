//! Checks the local node, with or without Selvedge. The checks do not change the node's network.

mod features;
mod firewall;
mod host;
mod leftovers;
mod lock;
mod packets;
mod swarm;

use std::{fs, net::IpAddr, path::PathBuf, process::Command, thread, time::Duration};

use anyhow::{Context, Result};
use selvedge_api::Status;
use selvedge_model::{
    Subnet,
    words::{counted, some},
};
use selvedge_netlink::nftables::Nftables;

use crate::{Evidence, Finding, Report, Rule, Text, examine, report::advice};

/// Swarm's state is read again after this delay, so that transient states of a rollout are not reported.
const RECHECK_DELAY: Duration = Duration::from_secs(2);

pub struct Options {
    pub run_dir: PathBuf,
    pub docker_socket: PathBuf,
    pub docker_exec_root: PathBuf,
    /// The address ranges of a cluster that the node has not joined yet.
    pub ranges: Vec<Subnet>,
    /// How long the xtables lock is sampled.
    pub watch: Duration,
}

/// The inputs that all checks share.
struct Node<'a> {
    options: &'a Options,
    agent: Option<Status>,
    /// The address at which other nodes reach this one.
    address: Option<IpAddr>,
    has_table: bool,
    is_in_swarm: bool,
}

impl Node<'_> {
    /// The cluster's address ranges, as far as they are known.
    fn ranges(&self) -> impl Iterator<Item = Subnet> {
        self.agent
            .iter()
            .flat_map(|agent| agent.ranges.iter().chain(&agent.subnets))
            .chain(&self.options.ranges)
            .copied()
    }
}

/// Runs all live checks. Also returns the listings that were collected, each with a name that is a valid file name.
pub fn examine_node(options: &Options, on_check: impl Fn(Rule)) -> Result<(Report, Vec<Text>)> {
    Nftables::open().and_then(|mut nftables| nftables.tables()).context("cannot read this node's network, which requires root and CONFIG_NF_TABLES; to examine saved output, name its files")?;
    let agent = selvedge_api::client::status(&options.run_dir).ok();
    let mut swarm = swarm::Snapshot::take(options);
    let mut report = examine(&swarm.texts);
    if !report.findings.is_empty() {
        thread::sleep(RECHECK_DELAY);
        swarm = swarm::Snapshot::take(options);
        let first = std::mem::replace(&mut report, examine(&swarm.texts));
        report
            .findings
            .retain(|finding| first.findings.iter().any(|before| before.summary == finding.summary));
    }
    let address = agent.as_ref().and_then(|agent| agent.address).or(swarm.address);
    let node = Node {
        options,
        agent,
        address,
        has_table: selvedge_dataplane::is_installed()?,
        is_in_swarm: swarm.is_member,
    };
    type Check = fn(&Node<'_>, &mut Report) -> Result<()>;
    let checks: [(Rule, Check); 9] = [
        (Rule::Agent, check_agent),
        (Rule::KernelFeatures, features::check),
        (Rule::Forwarding, host::forwarding),
        (Rule::Firewall, firewall::check),
        (Rule::Ranges, host::ranges),
        (Rule::Mtu, host::mtu),
        (Rule::Conntrack, host::conntrack),
        (Rule::Leftovers, leftovers::check),
        (Rule::XtablesLock, lock::check),
    ];
    for (rule, check) in checks {
        on_check(rule);
        match check(&node, &mut report) {
            Ok(()) => report.count(rule),
            Err(error) => report.skipped.push(format!("{}: {error:#}", rule.words())),
        }
    }
    on_check(Rule::SwarmOverlays);
    swarm.check(&node, &mut report);
    on_check(Rule::Packets);
    if let Err(error) = packets::check(&node, &mut report) {
        report.skip(format!("{}: {error:#}", Rule::Packets.words()));
    }
    let has_passed =
        [Rule::Packets, Rule::SwarmOverlays].iter().any(|rule| report.checked.contains_key(rule));
    if !has_passed && report.findings.is_empty() {
        if node.agent.is_none() && !node.is_in_swarm {
            report.skip("no packet was sent, because neither Selvedge nor Swarm runs on this node");
        } else if report.skipped.is_empty() {
            report.skip("no packet was sent, because there is neither a workload nor another node");
        }
    }
    Ok((report, swarm.texts))
}

fn check_agent(node: &Node<'_>, report: &mut Report) -> Result<()> {
    const STATUS: &str = "selvedge status";
    let Some(agent) = &node.agent else {
        let socket = node.options.run_dir.display().to_string();
        if node.has_table {
            let fix = [advice("start the agent; or, to leave the cluster, run `selvedge uninstall`")];
            report.add_finding(
                Rule::Agent,
                "Selvedge's table is in the kernel, and no agent runs".into(),
                [(socket, "no agent answers here".into())],
                "the node keeps serving the last cluster state that it received",
                fix,
            );
        } else {
            report.note("Selvedge does not run on this node");
        }
        return Ok(());
    };
    if let Some(error) = &agent.stale {
        report.add_finding(
            Rule::Agent,
            "the agent is disconnected from its server".into(),
            [(STATUS.into(), error.clone())],
            "the node keeps serving the last cluster state that it received",
            [advice("start the server, or restore the way to it")],
        );
    }
    if agent.starting && agent.stale.is_none() {
        report.skipped.push("the agent is still starting".into());
    }
    if agent.firewall_unchecked {
        report.skip("the agent cannot evaluate the host's firewall; `selvedge status` says why");
    }
    let hostnames = agent.hostnames();
    if !agent.unreachable.is_empty() {
        let peers = some(agent.unreachable.iter().map(|peer| hostnames.of(peer)));
        let summary = format!("{} does not reach {peers}", hostnames.of(&agent.node));
        let silent = [(
            STATUS.into(),
            format!("no answer to probes from {}", counted(agent.unreachable.len(), "node")),
        )];
        report.add_finding(
            Rule::Agent,
            summary,
            silent,
            "their backends are out of rotation here",
            [advice("`selvedge mesh` shows whether other nodes reach them")],
        );
    }
    for problem in agent.faults().take(20) {
        report.add_finding(
            Rule::Agent,
            hostnames.show(&problem.to_string()),
            [(STATUS.into(), "it is listed as an error".into())],
            "it is not served as it was declared",
            [advice("correct what the error names")],
        );
    }
    Ok(())
}

impl Report {
    /// Adds a finding. Each piece of evidence is a pair of its source and its text.
    fn add_finding(
        &mut self,
        rule: Rule,
        summary: String,
        evidence: impl IntoIterator<Item = (String, String)>,
        effect: &str,
        fix: impl IntoIterator<Item = impl Into<String>>,
    ) {
        let evidence = evidence.into_iter().map(|(file, text)| Evidence { file, line: None, text }).collect();
        self.findings.push(Finding {
            rule,
            summary,
            evidence,
            effect: effect.into(),
            fix: fix.into_iter().map(Into::into).collect(),
        });
    }
}

/// A program's standard output. None if the program is missing or fails.
fn output(program: &str, arguments: &[&str]) -> Option<String> {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    let output = Command::new(program).args(arguments).env("PATH", path).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

fn process_name(process: &str) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/{process}/comm")).ok()?.trim().to_owned())
}
