//! Lets the cluster's traffic through Docker's FORWARD rules. Those rules drop it, and an accept in Selvedge's own
//! nftables table cannot override a drop in another table.
//!
//! The chain `SELVEDGE-FORWARD` accepts the traffic, after all of the operator's rules in `DOCKER-USER`. It is written
//! with the same `iptables` variant that Docker uses, and only when it is missing or misplaced. Reading the rules takes
//! no xtables lock and starts no process.
//!
//! Docker's nftables backend drops only packets of its own bridges, so it needs no exception.

mod user_rules;

use std::{
    collections::BTreeSet,
    io::Write,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use selvedge_firewall::{Action, Backend, Field, Interval, Reader, Rule, Ruleset, Summary, Table};
use selvedge_model::{Family, InterfaceName, Subnet};
use selvedge_netlink::nftables::Ip;

pub use self::user_rules::UserRules;

/// The table of Docker's nftables backend.
pub const NFTABLES_TABLE: &str = "docker-bridges";
pub const USER_CHAIN: &str = "DOCKER-USER";
pub const OWN_CHAIN: &str = "SELVEDGE-FORWARD";
/// Replacing a rule in place may not change the ruleset's summary, so the rules are also read again at this interval.
const REREAD_INTERVAL: Duration = Duration::from_secs(60);

/// Maintains Selvedge's chain for one IP version.
pub struct Firewall {
    family: Family,
    reader: Reader,
    /// The summary of the rules at the last full read, and the time of that read.
    last_read: Option<(Summary, Instant)>,
}

/// All rules that apply to forwarded packets, both the operator's and Docker's.
pub type Rules = Ruleset;

/// Whether `table` is a `filter` table that contains Docker's chains.
pub fn is_dockers(table: &Table) -> bool {
    is_filter(table) && table.chains.contains_key(USER_CHAIN)
}

/// Whether `table` is iptables' `filter` table, and not an nftables `inet` table of the same name.
fn is_filter(table: &Table) -> bool {
    table.name == "filter" && table.backend != Backend::Nftables { is_inet: true }
}

/// Returns the rules for [`OWN_CHAIN`] on a host whose containers are in `range`. Traffic on Docker's own bridges
/// returns early, so Docker's rules still apply to it.
pub fn for_workloads(rules: &Rules, range: Subnet) -> Vec<String> {
    let returns = bridges(rules)
        .into_iter()
        .flat_map(|bridge| ["-i", "-o"].map(|direction| format!("{direction} {bridge} -j RETURN")));
    let accepts = [format!("-s {range}"), format!("-d {range}"), "-m conntrack --ctstate DNAT".into()];
    returns.chain(accepts.map(|packets| format!("{packets} -j ACCEPT"))).collect()
}

/// The bridges for which Docker has rules, in either of its backends.
fn bridges(rules: &Rules) -> BTreeSet<String> {
    let mut bridges = BTreeSet::new();
    for table in &rules.tables {
        for (name, chain) in &table.chains {
            if table.name == NFTABLES_TABLE {
                bridges.extend(name.strip_prefix("filter-forward-in__").map(String::from));
            } else if is_dockers(table) && is_written_by_docker(name) {
                for link in chain.rules.iter().flat_map(links) {
                    if let InterfaceName::Exact(name) = link {
                        bridges.insert(name);
                    }
                }
            }
        }
    }
    bridges
        .retain(|name| name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter)));
    bridges
}

/// Operators name their own chains `DOCKER-…` too, so Docker's are listed.
fn is_written_by_docker(chain: &str) -> bool {
    let suffixes = ["", "-BRIDGE", "-CT", "-FORWARD", "-INGRESS", "-INTERNAL"];
    chain
        .strip_prefix("DOCKER")
        .is_some_and(|rest| suffixes.contains(&rest) || rest.starts_with("-ISOLATION"))
}

/// The links that a rule names.
fn links(rule: &Rule) -> impl Iterator<Item = InterfaceName> {
    [Field::InInterface, Field::OutInterface].into_iter().flat_map(move |field| {
        rule.values_of(field).flat_map(move |values| values.column(field)).map(Interval::to_name)
    })
}

impl Firewall {
    pub fn open(ip: Ip) -> Result<Self> {
        let family = if ip == Ip::V4 { Family::V4 } else { Family::V6 };
        Ok(Self { family, reader: Reader::open()?, last_read: None })
    }

    /// Makes [`OWN_CHAIN`] hold the `wanted` rules, which are in the format of [`Rule::text`]. Returns all forwarding
    /// rules, or None if they have not changed since the last call.
    pub fn reconcile(&mut self, wanted: impl Fn(&Rules) -> Vec<String>) -> Result<Option<Rules>> {
        let last_read = self.last_read.take();
        let summary = self.reader.forwarding_summary(self.family)?;
        self.last_read =
            last_read.filter(|(old, read_at)| *old == summary && read_at.elapsed() < REREAD_INTERVAL);
        if self.last_read.is_some() {
            return Ok(None);
        }
        let rules = self.reader.read_forwarding(self.family)?;
        for table in rules.tables.iter().filter(|table| is_dockers(table)) {
            write(table.iptables(), &repairs(table, &wanted(&rules)))?;
        }
        self.last_read = Some((summary, Instant::now()));
        Ok(Some(rules))
    }

    /// Removes the chain and the jumps to it. Returns a description of each removal.
    pub fn remove(&mut self) -> Result<Vec<String>> {
        let rules = self.reader.read_forwarding(self.family)?;
        let mut removed = Vec::new();
        for table in
            rules.tables.iter().filter(|table| is_filter(table) && table.chains.contains_key(OWN_CHAIN))
        {
            let jumps = [USER_CHAIN, "FORWARD"].into_iter().flat_map(|chain| delete_jumps(table, chain));
            write(
                table.iptables(),
                &Vec::from_iter(jumps.chain([format!("-F {OWN_CHAIN}"), format!("-X {OWN_CHAIN}")])),
            )?;
            removed.push(format!("removed chain {OWN_CHAIN} of {}", table.iptables()));
        }
        Ok(removed)
    }
}

/// Returns the `iptables-restore` lines that correct [`OWN_CHAIN`] and the jumps to it.
fn repairs(table: &Table, wanted: &[String]) -> Vec<String> {
    let mut lines = Vec::new();
    if !table.rules(OWN_CHAIN).iter().map(|rule| rule.text(table.family)).eq(wanted.iter().cloned()) {
        lines.push(format!(":{OWN_CHAIN} - [0:0]"));
        lines.extend(wanted.iter().map(|rule| format!("-A {OWN_CHAIN} {rule}")));
    }
    let others = |chain| table.rules(chain).iter().filter(|rule| !jumps_to(rule, OWN_CHAIN));
    // Before Docker 28.2, DOCKER-USER ends in an unconditional RETURN, and our jump goes just before it. Later releases
    // have no such rule, so a DROP that the operator appends would come after our jump. The jump then goes in FORWARD
    // instead.
    let end = others(USER_CHAIN).position(|rule| rule.matches.is_empty() && rule.action == Action::Return);
    // A packet that matches an operator's RETURN skips the rest of DOCKER-USER, including our jump, so FORWARD needs a
    // jump too.
    let returns = |rule: &Rule| matches!(rule.action, Action::Return | Action::Goto(_));
    let needs_forward_jump = end.is_none_or(|end| others(USER_CHAIN).take(end).any(returns));
    let after_user = others("FORWARD").position(|rule| jumps_to(rule, USER_CHAIN)).map(|index| index + 1);
    // Docker briefly removes its jump to DOCKER-USER whenever it creates a network. FORWARD is left unchanged during
    // that time.
    let in_forward = after_user.map(|index| ("FORWARD", needs_forward_jump.then_some(index)));
    for (chain, wanted) in [(USER_CHAIN, end)].into_iter().chain(in_forward) {
        let jumps = table.rules(chain).iter().enumerate().filter(|(_, rule)| jumps_to(rule, OWN_CHAIN));
        if !jumps.map(|(index, _)| index).eq(wanted) {
            lines.extend(delete_jumps(table, chain));
            lines.extend(wanted.map(|index| format!("-I {chain} {} -j {OWN_CHAIN}", index + 1)));
        }
    }
    lines
}

fn jumps_to(rule: &Rule, chain: &str) -> bool {
    rule.action.chain() == Some(chain)
}

/// Returns the lines that delete the jumps from `chain` to [`OWN_CHAIN`]. Rules are deleted by their text, because
/// another program may change their positions at any time.
fn delete_jumps<'a>(table: &'a Table, chain: &'a str) -> impl Iterator<Item = String> {
    let jumps = table.rules(chain).iter().filter(|rule| jumps_to(rule, OWN_CHAIN));
    jumps.map(move |rule| format!("-D {chain} {}", rule.text(table.family)))
}

/// Applies `lines` to the `filter` table in one transaction.
fn write(program: &str, lines: &[String]) -> Result<()> {
    if !lines.is_empty() {
        run(
            &format!("{program}-restore"),
            &["--noflush", "--wait", "5"],
            &format!("*filter\n{}\nCOMMIT\n", lines.join("\n")),
        )?;
        tracing::info!("changed chain {OWN_CHAIN} of {program}, or the jumps to it");
    }
    Ok(())
}

fn run(program: &str, arguments: &[&str], input: &str) -> Result<()> {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    let start = |program: &str| {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .env("PATH", &path)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
    };
    // A distribution that ships only one iptables variant may install it without the `-nft` or `-legacy` suffix.
    let started = start(program).or_else(|_| start(&program.replace("-nft", "").replace("-legacy", "")));
    let mut child = started.with_context(|| format!("cannot run {program}"))?;
    // A write error means that the program has already exited, and its exit status reports the cause.
    if let Some(mut stdin) = child.stdin.take() {
        _ = stdin.write_all(input.as_bytes());
    }
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
