//! Measures the latency of changes while the agent is under load.

use std::{
    fs,
    net::UdpSocket,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use selvedge_beds::shell;
use selvedge_lab::DEADLINE;

use crate::{
    farm::{backend, spare},
    report::{Report, Sample, figure, heading, milliseconds},
    standalone::{Declared, Standalone, numbered, service},
};

/// Every 10 ms, ten of 5,000 services each get a different backend. Lag is measured from the time a change was due, so
/// it also shows a server that falls behind.
pub fn churn(bed: &mut Standalone, report: &mut Report) -> Result<()> {
    const SERVICES: usize = 5000;
    const TICKS: usize = 6000;
    bed.declare(0..SERVICES)?;
    let agent = bed.agent()?;
    agent.await_idle()?;

    let start = Instant::now();
    let cpu = agent.cpu()?;
    let mut lags = Vec::new();
    for tick in 0..TICKS {
        let due = start + Duration::from_millis(10 * tick as u64);
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let new = spare(10 * tick / SERVICES);
        let changes = (10 * tick..10 * tick + 10).map(|number| numbered(number % SERVICES, new));
        let first = bed.apply(changes.collect::<Result<Vec<_>>>()?, false)?;
        // Only every tenth batch is awaited, so that changes pile up if the agent is too slow.
        if tick % 10 == 9 {
            bed.await_backend(first, new)?;
            lags.push(milliseconds(due));
        }
    }
    let load = 100.0 * (agent.cpu()? - cpu) / milliseconds(start);

    heading(
        &format!("1,000 changes a second, at {load:.0} % of a core"),
        &["seconds", "lag, ms", "slowest, ms"],
    );
    let stretches: Vec<Sample> = lags.chunks(100).map(|lags| lags.iter().copied().collect()).collect();
    for (index, lag) in stretches.iter().enumerate() {
        println!("| {}–{} | {lag} | {} |", 10 * index, 10 * index + 10, figure(lag.quantile(1.0)));
    }
    let growth = stretches[stretches.len() - 1].median() / stretches[0].median();
    report.limit("lag after a minute of 1,000 changes a second, against that at first", growth, 1.5);
    Ok(())
}

/// Removes one of a UDP service's two backends, and times changes to another service while the agent deletes the
/// removed backend's conntrack entries.
pub fn flows(bed: &mut Standalone, report: &mut Report) -> Result<()> {
    const CLIENTS: u16 = 25_000;
    const PORTS: u16 = 8;
    let udp = |backends| -> Result<Declared> {
        let (name, mut spec) = service("udp", (0..backends).map(backend))?;
        spec.ports = (1..=PORTS).map(|port| format!("{port}/udp").parse()).collect::<Result<_, _>>()?;
        Ok((name, spec))
    };
    let to = bed.apply([udp(2)?], true)?;
    let before = Sample::take(200, |round| bed.change(round))?;

    let node = &bed.node.namespace;
    shell(node, "echo 600 >/proc/sys/net/netfilter/nf_conntrack_udp_timeout")?;
    bed.caller.namespace().enter(|| {
        (0..CLIENTS).try_for_each(|client| {
            let socket = UdpSocket::bind(("0.0.0.0", 2000 + client))?;
            (1..=PORTS).try_for_each(|port| socket.send_to(b"", (to, port)).map(drop))
        })
    })?;
    let tracked = || -> Result<u32> {
        Ok(node.enter(|| fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count"))?.trim().parse()?)
    };
    let all = tracked()?;
    ensure!(all >= u32::from(CLIENTS) * u32::from(PORTS), "conntrack has room for only {all} flows");

    let start = Instant::now();
    let (removal, during) = thread::scope(|scope| {
        let removal = scope.spawn(|| bed.apply([udp(1)?], true).map(|_| milliseconds(start)));
        let mut during = Vec::new();
        while !removal.is_finished() && start.elapsed() < DEADLINE {
            during.push(bed.change(200 + during.len())?);
            thread::sleep(Duration::from_millis(5));
        }
        anyhow::Ok((removal.join().expect("the thread panicked")?, Sample::from_iter(during)))
    })?;

    let title = format!("A UDP backend is removed: {all} flows become {} in {removal:.0} ms", tracked()?);
    heading(&title, &["a change to another service", "ms", "slowest, ms"]);
    for (when, times) in [("before", &before), ("meanwhile", &during)] {
        println!("| {when} | {times} | {} |", figure(times.quantile(1.0)));
    }
    report.limit(
        "a change while 100,000 flows are deleted, against one before",
        during.median() / before.median(),
        2.0,
    );
    Ok(())
}
