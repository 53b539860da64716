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
    nftables::{Ip, Nftables},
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
    listings: Vec<Listing>,
}

#[derive(PartialEq)]
struct Outline {
    handles: Vec<u64>,
    legacy_size: Option<usize>,
}

impl Firewall {
    /// `device` is the overlay's.
    pub fn open(device: &'static str) -> Result<Self> {
        Ok(Self { device, nftables: Nftables::open()?, read: None, listings: Vec::new() })
    }

    /// Mends our rules if they need it.
    pub fn tend(&mut self) -> Result<()> {
        let outline = self.outline()?;
        if self.read.take_if(|(old, at)| *old != outline || at.elapsed() > REREADING_PERIOD).is_none()
            && self.read.is_some()
        {
            return Ok(());
        }
        let mut listings = Vec::new();
        for program in programs(&outline) {
            let listing = Listing::parse(&run(&format!("{program}-save"), &["-t", "filter"], "")?);
            if listing.has(USER) {
                write(program, &repairs(&listing, self.device))?;
                listings.push(listing);
            }
        }
        (self.read, self.listings) = (Some((outline, Instant::now())), listings);
        Ok(())
    }

    /// `bridge` and `overlay` are where tasks and nodes have their addresses.
    pub fn hazards(&self, bridge: Option<Subnet>, overlay: Option<Subnet>) -> Vec<Hazard> {
        let paths = hazards::Paths { device: self.device, bridge, overlay };
        self.listings.iter().flat_map(|listing| hazards::find(listing, &paths)).collect()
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
        })
    }
}

fn programs(outline: &Outline) -> impl Iterator<Item = &'static str> + use<> {
    let nft = (!outline.handles.is_empty()).then_some("iptables-nft");
    nft.into_iter().chain(outline.legacy_size.map(|_| "iptables-legacy"))
}

/// The lines for `iptables-restore` that put our rules right.
fn repairs(listing: &Listing, device: &str) -> Vec<String> {
    let translated = "-m conntrack --ctstate DNAT ";
    let accepted =
        [("-i", device, ""), ("-o", device, ""), ("-i", BRIDGE, translated), ("-o", BRIDGE, translated)];
    let rules = accepted.map(|(way, link, more)| format!("-A {OURS} {way} {link} {more}-j ACCEPT"));
    let mut lines = Vec::new();
    if !listing.chain(OURS).map(|rule| &rule.text).eq(&rules) {
        lines.extend([format!(":{OURS} - [0:0]")].into_iter().chain(rules));
    }
    let others = |chain| listing.chain(chain).filter(|rule| rule.target() != OURS);
    let is_end = |rule: &Rule| rule.text == format!("-A {USER} -j RETURN");
    let end = others(USER).take_while(|rule| !is_end(rule)).count();
    // What the operator lets through by RETURN skips the rest of that chain, and our jump with it.
    let returns_early =
        others(USER).take(end).any(|rule| rule.target() == "RETURN" || rule.value("-g").is_some());
    let after_user = others("FORWARD").position(|rule| rule.target() == USER).map(|index| index + 1);
    for (chain, wanted) in [(USER, Some(end)), ("FORWARD", after_user.filter(|_| returns_early))] {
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
