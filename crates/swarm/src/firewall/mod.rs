//! Docker's rules for forwarded packets, which drop ours, and which an accept in our own table cannot undo.
//!
//! One chain of ours accepts them, after everything that the operator has in `DOCKER-USER`. It is written with the
//! `iptables` program that Docker uses, and only when it is missing or out of place. To notice that takes no lock and
//! no process.

mod hazards;
mod listing;

use std::{
    io::Write,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use selvedge_model::{Hazard, Subnet};
use selvedge_netlink::{
    nftables::{Chain, Hook, Ip, Nftables},
    xtables::LegacyTable,
};

use self::listing::{Listing, Rule};
use crate::containers::BRIDGE;

const USER: &str = "DOCKER-USER";
const OURS: &str = "SELVEDGE-FORWARD";
/// A rule that is replaced in place may leave no other trace.
const REREADING_PERIOD: Duration = Duration::from_secs(60);

pub struct Firewall {
    device: &'static str,
    nftables: Nftables,
    /// What the rules looked like from afar when they were last read, and when that was.
    read: Option<(Outline, Instant)>,
}

#[derive(PartialEq)]
struct Outline {
    handles: Vec<u64>,
    legacy_size: Option<usize>,
    /// The chains of nftables that drop forwarded packets, but for those of iptables.
    walls: Vec<String>,
}

/// What the operator and Docker have in the way of forwarded packets.
pub struct Rules {
    device: &'static str,
    listings: Vec<Listing>,
    /// What may drop our packets, and cannot be looked into.
    walls: Vec<String>,
}

impl Rules {
    /// `bridge` and `overlay` are where tasks and nodes have their addresses.
    pub fn hazards(&self, bridge: Option<Subnet>, overlay: Option<Subnet>) -> Vec<Hazard> {
        let paths = hazards::Paths { device: self.device, bridge, overlay };
        let walls = self.walls.iter().map(|wall| Hazard { protocol: None, ports: None, rule: wall.clone() });
        walls.chain(self.listings.iter().flat_map(|listing| hazards::find(listing, &paths))).collect()
    }
}

impl Firewall {
    /// `device` is the overlay's.
    pub fn open(device: &'static str) -> Result<Self> {
        Ok(Self { device, nftables: Nftables::open()?, read: None })
    }

    /// Mends our rules if they need it. Returns all the rules, unless they are as they were at the last call.
    pub fn tend(&mut self) -> Result<Option<Rules>> {
        let (read, outline) = (self.read.take(), self.outline()?);
        self.read = read.filter(|(old, at)| *old == outline && at.elapsed() < REREADING_PERIOD);
        if self.read.is_some() {
            return Ok(None);
        }
        let mut rules = Rules { device: self.device, listings: Vec::new(), walls: outline.walls.clone() };
        for program in programs(&outline) {
            let text = run(&format!("{program}-save"), &["-t", "filter"], "")?;
            // It says so in a comment, and succeeds.
            ensure!(
                text.contains(":FORWARD "),
                "{program}-save cannot list the table filter: {}",
                text.trim()
            );
            let listing = Listing::parse(&text);
            if listing.has(USER) {
                write(program, &repairs(&listing, self.device))?;
                rules.listings.push(listing);
            } else if text.contains(":FORWARD DROP") {
                rules.walls.push(format!("the policy of chain FORWARD of {program}"));
            }
        }
        self.read = Some((outline, Instant::now()));
        Ok(Some(rules))
    }

    /// Describes what it removed.
    pub fn remove(&mut self) -> Result<Vec<String>> {
        let mut done = Vec::new();
        for program in programs(&self.outline()?) {
            // Without the program, nothing was written with it.
            let Ok(text) = run(&format!("{program}-save"), &["-t", "filter"], "") else { continue };
            let listing = Listing::parse(&text);
            if listing.has(OURS) {
                let jumps = [USER, "FORWARD"].into_iter().flat_map(|chain| unhook(&listing, chain));
                write(program, &Vec::from_iter(jumps.chain([format!("-F {OURS}"), format!("-X {OURS}")])))?;
                done.push(format!("removed chain {OURS} of {program}"));
            }
        }
        Ok(done)
    }

    fn outline(&mut self) -> Result<Outline> {
        let legacy = LegacyTable::read(Ip::V4, "filter").context("cannot read iptables-legacy")?;
        Ok(Outline {
            handles: self.nftables.rule_handles_on(Ip::V4, "filter")?,
            legacy_size: legacy.map(|table| table.size()),
            walls: self.nftables.chains()?.iter().filter_map(wall).collect(),
        })
    }
}

/// Docker's own nftables backend drops what goes to a container's port that it has not published itself.
fn wall(chain: &Chain) -> Option<String> {
    let Chain { family, table, name, hook, drops_by_default } = chain;
    let is_of_iptables = (*family, table.as_str(), name.as_str()) == ("ip", "filter", "FORWARD");
    let drops = (*drops_by_default && !is_of_iptables) || table == "docker-bridges";
    (drops && *hook == Some(Hook::Forward) && *family != "ip6")
        .then(|| format!("chain {name} of table {family} {table}"))
}

fn programs(outline: &Outline) -> impl Iterator<Item = &'static str> + use<> {
    let nft = (!outline.handles.is_empty()).then_some("iptables-nft");
    nft.into_iter().chain(outline.legacy_size.map(|_| "iptables-legacy"))
}

/// The lines for `iptables-restore` that put our rules right.
fn repairs(listing: &Listing, device: &str) -> Vec<String> {
    let accept = |way, link| format!("-A {OURS} {way} {link} -m conntrack --ctstate DNAT -j ACCEPT");
    let rules = [accept("-i", device), accept("-o", device), accept("-i", BRIDGE), accept("-o", BRIDGE)];
    let mut lines = Vec::new();
    if !listing.chain(OURS).map(|rule| &rule.text).eq(&rules) {
        lines.extend([format!(":{OURS} - [0:0]")].into_iter().chain(rules));
    }
    let others = |chain| listing.chain(chain).filter(|rule| rule.target() != OURS);
    let is_end = |rule: &Rule| rule.text == format!("-A {USER} -j RETURN");
    // Since Docker 28.2 the chain has no last rule to stay ahead of, and a block that is appended would come after ours.
    let end = others(USER).position(is_end);
    // What the operator lets through by RETURN skips the rest of that chain, and our jump with it.
    let returns = |rule: &Rule| rule.target() == "RETURN" || rule.value("-g").is_some();
    let is_passed_by = end.is_none_or(|end| others(USER).take(end).any(returns));
    let after_user = others("FORWARD").position(|rule| rule.target() == USER).map(|index| index + 1);
    // Docker takes its own jump away for a moment whenever it makes a network. Ours stays where it is then.
    let in_forward = after_user.map(|index| ("FORWARD", is_passed_by.then_some(index)));
    for (chain, wanted) in [(USER, end)].into_iter().chain(in_forward) {
        let found = listing
            .chain(chain)
            .enumerate()
            .filter(|(_, rule)| rule.target() == OURS)
            .map(|(index, _)| index);
        if !found.eq(wanted) {
            lines.extend(
                unhook(listing, chain)
                    .chain(wanted.map(|index| format!("-I {chain} {} -j {OURS}", index + 1))),
            );
        }
    }
    lines
}

fn unhook<'a>(listing: &'a Listing, chain: &'a str) -> impl Iterator<Item = String> {
    listing.chain(chain).filter(|rule| rule.target() == OURS).map(|rule| rule.text.replacen("-A", "-D", 1))
}

/// In one transaction.
fn write(program: &str, lines: &[String]) -> Result<()> {
    if !lines.is_empty() {
        run(
            &format!("{program}-restore"),
            &["--noflush", "--wait", "5"],
            &format!("*filter\n{}\nCOMMIT\n", lines.join("\n")),
        )?;
        tracing::info!("changed chain {OURS} of {program}, or the jumps to it");
    }
    Ok(())
}

fn run(program: &str, arguments: &[&str], input: &str) -> Result<String> {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    let start = |program: &str| {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .env("PATH", &path)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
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
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
