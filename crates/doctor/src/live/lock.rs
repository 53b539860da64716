//! Measures which processes hold the xtables lock, and for how much of the time. It samples `/proc/locks` and never
//! takes the lock.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use rustix::fs::{major, minor};

use super::{Node, process_name};
use crate::{Report, Rule};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(10);
/// Waiting processes retry about once a second and give up after five, so at this share they begin to fail.
const STARVING_PERCENT: usize = 50;

pub fn check(node: &Node<'_>, report: &mut Report) -> Result<()> {
    let path = std::env::var("XTABLES_LOCKFILE").unwrap_or("/run/xtables.lock".into());
    // iptables-legacy creates the file when it first runs. The agent's pod sees the host's file through the root of PID
    // 1.
    let Ok(file) = fs::metadata(&path).or_else(|_| fs::metadata(format!("/proc/1/root{path}"))) else {
        return Ok(());
    };
    let id = format!("{:02x}:{:02x}:{}", major(file.dev()), minor(file.dev()), file.ino());
    let start = Instant::now();
    let mut samples = 0;
    let mut holders = BTreeMap::<_, usize>::new();
    while samples == 0 || start.elapsed() < node.options.watch {
        // The line of a waiting process has `->` before `FLOCK`, so only the holder matches.
        let locks = fs::read_to_string("/proc/locks")?;
        let holder = locks.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
            [_, "FLOCK", _, _, process, file, ..] if file == id => Some(describe(process)),
            _ => None,
        });
        if let Some(holder) = holder {
            *holders.entry(holder).or_default() += 1;
        }
        samples += 1;
        thread::sleep(SAMPLE_INTERVAL);
    }
    let mut holders = Vec::from_iter(holders);
    holders.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let Some((first, _)) = holders.first() else { return Ok(()) };
    let percent = 100 * holders.iter().map(|(_, count)| count).sum::<usize>() / samples;
    let summary = format!("the xtables lock was held {percent} % of the time, most of all by {first}");
    if percent < STARVING_PERCENT {
        report.note(summary);
        return Ok(());
    }
    let evidence = holders
        .iter()
        .take(5)
        .map(|(who, count)| (path.clone(), format!("{who}: {} %", 100 * count / samples)));
    let effect = "kube-proxy, Docker and the like wait for it, and their updates fail or come late; Selvedge's do not need it";
    report.add_finding(Rule::XtablesLock, summary, evidence, effect, ["# have that program check its rules less often, as with flannel's --iptables-resync; or use iptables-nft, which has no lock"]);
    Ok(())
}

/// Names a process and its parent. The holder is nearly always a short-lived iptables, so the parent is more
/// informative.
fn describe(process: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let parent = status.lines().find_map(|line| Some(line.strip_prefix("PPid:")?.trim()));
    match (process_name(process), parent.and_then(|parent| Some((process_name(parent)?, parent)))) {
        (Some(name), Some((parent, id))) => format!("{name}, started by {parent} ({id})"),
        (name, _) => name.unwrap_or("a process that has ended, or cannot be seen".into()),
    }
}
