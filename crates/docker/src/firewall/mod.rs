//! Docker's rules for forwarded packets, which drop ours, and which an accept in our own table cannot undo.
//!
//! One chain of ours accepts them, after everything that the operator has in `DOCKER-USER`. It is written with the
//! `iptables` program that Docker uses, and only when it is missing or out of place. Reading takes no lock and no
//! process.

use std::{
    collections::BTreeSet,
    io::Write,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use selvedge_firewall::{Action, Backend, Field, Reader, Rule, Ruleset, Summary, Table};
use selvedge_model::{Family, InterfaceName, Subnet};
use selvedge_netlink::nftables::Ip;

pub const USER_CHAIN: &str = "DOCKER-USER";
pub const OWN_CHAIN: &str = "SELVEDGE-FORWARD";
/// A rule that is replaced in place may leave no other trace.
const REREADING_PERIOD: Duration = Duration::from_secs(60);

/// Of one IP version.
pub struct Firewall {
    family: Family,
    reader: Reader,
    /// Of the rules when they were last read, and when that was.
    read: Option<(Summary, Instant)>,
}

/// What the operator and Docker have in the way of forwarded packets.
pub type Rules = Ruleset;

/// Whether it is a `filter` table in which Docker has its chains.
pub fn is_dockers(table: &Table) -> bool {
    is_filter(table) && table.chains.contains_key(USER_CHAIN)
}

/// Whether it is the one that iptables calls so.
fn is_filter(table: &Table) -> bool {
    table.name == "filter" && table.backend != Backend::Nftables { is_inet: true }
}

/// The rules of our chain on a host whose containers are in `range`. Docker's own bridges are left to Docker's rules.
pub fn for_workloads(table: &Table, range: Subnet) -> Vec<String> {
    let of_docker = table.chains.iter().filter(|(name, _)| name.starts_with("DOCKER") && *name != USER_CHAIN);
    let mut bridges = BTreeSet::new();
    for rule in of_docker.flat_map(|(_, chain)| &chain.rules) {
        for field in [Field::InInterface, Field::OutInterface] {
            for link in rule.values_of(field).flat_map(|values| values.column(field)) {
                if let InterfaceName::Exact(name) = link.to_name()
                    && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
                {
                    bridges.insert(name);
                }
            }
        }
    }
    let left =
        bridges.into_iter().flat_map(|bridge| ["-i", "-o"].map(|way| format!("{way} {bridge} -j RETURN")));
    let ours = [format!("-s {range}"), format!("-d {range}"), "-m conntrack --ctstate DNAT".into()];
    left.chain(ours.map(|packets| format!("{packets} -j ACCEPT"))).collect()
}

impl Firewall {
    pub fn open(ip: Ip) -> Result<Self> {
        let family = if ip == Ip::V4 { Family::V4 } else { Family::V6 };
        Ok(Self { family, reader: Reader::open()?, read: None })
    }

    /// Gives our chain the `wanted` rules, each as [`Rule::text`] writes it. Returns all the rules, unless they are as
    /// they were at the last call.
    pub fn reconcile(&mut self, wanted: impl Fn(&Table) -> Vec<String>) -> Result<Option<Rules>> {
        let (read, summary) = (self.read.take(), self.reader.forwarding_summary(self.family)?);
        self.read = read.filter(|(old, at)| *old == summary && at.elapsed() < REREADING_PERIOD);
        if self.read.is_some() {
            return Ok(None);
        }
        let rules = self.reader.read_forwarding(self.family)?;
        for table in rules.tables.iter().filter(|table| is_dockers(table)) {
            write(table.iptables(), &repairs(table, &wanted(table)))?;
        }
        self.read = Some((summary, Instant::now()));
        Ok(Some(rules))
    }

    /// Describes what it removed.
    pub fn remove(&mut self) -> Result<Vec<String>> {
        let (rules, mut done) = (self.reader.read_forwarding(self.family)?, Vec::new());
        for table in
            rules.tables.iter().filter(|table| is_filter(table) && table.chains.contains_key(OWN_CHAIN))
        {
            let jumps = [USER_CHAIN, "FORWARD"].into_iter().flat_map(|chain| unhook(table, chain));
            write(
                table.iptables(),
                &Vec::from_iter(jumps.chain([format!("-F {OWN_CHAIN}"), format!("-X {OWN_CHAIN}")])),
            )?;
            done.push(format!("removed chain {OWN_CHAIN} of {}", table.iptables()));
        }
        Ok(done)
    }
}

/// The lines for `iptables-restore` that put our rules right.
fn repairs(table: &Table, wanted: &[String]) -> Vec<String> {
    let mut lines = Vec::new();
    if !table.rules(OWN_CHAIN).iter().map(|rule| rule.text(table.family)).eq(wanted.iter().cloned()) {
        lines.push(format!(":{OWN_CHAIN} - [0:0]"));
        lines.extend(wanted.iter().map(|rule| format!("-A {OWN_CHAIN} {rule}")));
    }
    let others = |chain| table.rules(chain).iter().filter(|rule| !leads_to(rule, OWN_CHAIN));
    // Since Docker 28.2 the chain has no last rule to stay ahead of, and a block that is appended would come after ours.
    let end = others(USER_CHAIN).position(|rule| rule.matches.is_empty() && rule.action == Action::Return);
    // What the operator lets through by RETURN skips the rest of that chain, and our jump with it.
    let returns = |rule: &Rule| matches!(rule.action, Action::Return | Action::Goto(_));
    let is_passed_by = end.is_none_or(|end| others(USER_CHAIN).take(end).any(returns));
    let after_user = others("FORWARD").position(|rule| leads_to(rule, USER_CHAIN)).map(|index| index + 1);
    // Docker takes its own jump away for a moment whenever it makes a network. Ours stays where it is then.
    let in_forward = after_user.map(|index| ("FORWARD", is_passed_by.then_some(index)));
    for (chain, wanted) in [(USER_CHAIN, end)].into_iter().chain(in_forward) {
        let jumps = table.rules(chain).iter().enumerate().filter(|(_, rule)| leads_to(rule, OWN_CHAIN));
        if !jumps.map(|(index, _)| index).eq(wanted) {
            lines.extend(unhook(table, chain));
            lines.extend(wanted.map(|index| format!("-I {chain} {} -j {OWN_CHAIN}", index + 1)));
        }
    }
    lines
}

fn leads_to(rule: &Rule, chain: &str) -> bool {
    rule.action.chain() == Some(chain)
}

/// By their text, since another program may change their positions meanwhile.
fn unhook<'a>(table: &'a Table, chain: &'a str) -> impl Iterator<Item = String> {
    let jumps = table.rules(chain).iter().filter(|rule| leads_to(rule, OWN_CHAIN));
    jumps.map(move |rule| format!("-D {chain} {}", rule.text(table.family)))
}

/// In one transaction.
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
    // A distribution that has only one kind may not name it.
    let started = start(program).or_else(|_| start(&program.replace("-nft", "").replace("-legacy", "")));
    let mut child = started.with_context(|| format!("cannot run {program}"))?;
    // If it has already ended, its status says why.
    child.stdin.take().into_iter().for_each(|mut stdin| _ = stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
