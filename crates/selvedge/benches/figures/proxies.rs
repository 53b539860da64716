//! Compares Selvedge with kube-proxy: the cost of starting, and of applying one change. The proxies run one at a time.

use std::{
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_beds::kubernetes::objects::cluster_ip;
use selvedge_lab::{Daemon, Host};
use selvedge_model::Family::V4;
use serde_json::Value;

use crate::{
    farm::{PORT, spare},
    floor,
    kubernetes::{Kubernetes, Proxy, backends_of, service, slice},
    report::{Report, Sample, figure, heading, milliseconds},
    usage::Usage,
};

const SELVEDGE: Proxy = Proxy::Selvedge(&[]);
const PROXIES: [Proxy; 3] = [SELVEDGE, Proxy::KubeProxy("iptables"), Proxy::KubeProxy("nftables")];
const COLUMNS: [&str; 6] = ["work", "Selvedge", "iptables-legacy", "nftables", "ratio", "target"];
const SERVICES: u16 = 5000;
/// A run that has taken this long is not repeated any more.
const BUDGET: Duration = Duration::from_secs(20);

/// A Service whose first slice is rewritten with another backend, and the port at which the change is visible.
struct Changing {
    service: u16,
    port: u16,
    slice: fn(IpAddr) -> Value,
}

struct Costs {
    start: Sample,
    memory: Sample,
    /// The time until the API server responds to the write.
    write: Sample,
    /// The time until the first connection reaches the new backend.
    change: Sample,
    cpu: Sample,
    /// The part of `cpu` that Selvedge spends on scanning conntrack.
    conntrack_gc: Sample,
}

/// Among 5,000 backends a new one would take thousands of connections to find. So the slice that changes has it alone,
/// and has a second port besides the one that all slices have. Every proxy writes both ports in one transaction.
pub fn wide(bed: &mut Kubernetes, report: &mut Report) -> Result<()> {
    const NUMBER: u16 = 9000;
    let changing =
        Changing { service: NUMBER, port: PORT + 1, slice: |new| slice(NUMBER, 0, &[PORT, PORT + 1], [new]) };
    let others = Vec::from_iter(backends_of(0, 4999));
    let slices =
        (1..).zip(others.chunks(100)).map(|(part, all)| slice(NUMBER, part, &[PORT], all.iter().copied()));
    let objects: Vec<_> =
        slices.chain([(changing.slice)(spare(0)), service(NUMBER, &[PORT, PORT + 1])]).collect();
    bed.api.put_all(&objects)?;

    let costs = measure_each(bed, &[NUMBER], &changing)?;
    heading("1 service × 5,000", &COLUMNS);
    report.compare("1 × 5,000: one endpoint changes", "ms", &column(&costs, |cost| &cost.change), 15.0);
    print_writes(&costs);
    (0..objects.len() - 1)
        .try_for_each(|part| bed.api.delete(&format!("endpointslices/s{NUMBER}-{part}")))?;
    bed.api.delete(&format!("services/s{NUMBER}"))
}

pub fn many(bed: &mut Kubernetes, report: &mut Report) -> Result<()> {
    bed.declare(0..SERVICES, 10)?;
    let changing = Changing {
        service: 7,
        port: PORT,
        slice: |new| slice(7, 0, &[PORT], backends_of(7, 10).skip(1).chain([new])),
    };
    let costs = measure_each(bed, &some_services(), &changing)?;
    heading("5,000 services × 10", &COLUMNS);
    report.compare("5,000 × 10: start to first response", "ms", &column(&costs, |cost| &cost.start), 10.0);
    report.compare(
        "5,000 × 10: API write to the new backend",
        "ms",
        &column(&costs, |cost| &cost.change),
        50.0,
    );
    report.compare("5,000 × 10: CPU for one change", "ms", &column(&costs, |cost| &cost.cpu), 200.0);
    report.compare("5,000 × 10: peak memory", "MiB", &column(&costs, |cost| &cost.memory), 10.0);
    print_writes(&costs);
    println!("| of its CPU, for reading conntrack, ms | {} | | | | |", costs[0].conntrack_gc);
    Ok(())
}

pub fn large(bed: &mut Kubernetes, report: &mut Report) -> Result<()> {
    const BACKENDS: u16 = 50;
    bed.declare(0..SERVICES, BACKENDS.into())?;
    let mut loads = Vec::new();
    let mut lists = Vec::new();
    let mut starts = Vec::new();
    let mut peaks = Vec::new();
    for _ in 0..5 {
        loads.push(floor::time_map_load(bed.lab.sandbox(), SERVICES, BACKENDS)?);
        let began = Instant::now();
        let listed = thread::scope(|scope| {
            ["services", "endpointslices"]
                .map(|kind| scope.spawn(|| bed.api.read_all(kind)))
                .map(|thread| thread.join())
        });
        for result in listed {
            result.expect("the thread panicked")?;
        }
        lists.push(milliseconds(began));

        let (node, daemon, time) = start(bed, SELVEDGE, &some_services())?;
        starts.push(time);
        peaks.push(Usage::of(&daemon)?.peak_memory()?);
        bed.remove_node(&node, daemon)?;
    }
    let [list, load, start, memory] = [lists, loads, starts, peaks].map(Sample::from_iter);
    heading(
        "5,000 services × 50",
        &["listing them, ms", "loading a bare map, ms", "start to first response, ms", "peak memory, MiB"],
    );
    println!("| {list} | {load} | {start} | {memory} |");
    report.limit(
        "5,000 × 50: start, against listing and loading",
        start.median() / (list.median() + load.median()),
        2.0,
    );
    report.limit("5,000 × 50: peak memory, MiB", memory.median(), 100.0);
    Ok(())
}

fn some_services() -> Vec<u16> {
    (0..SERVICES).rev().step_by(500).collect()
}

fn column(costs: &[Costs], field: fn(&Costs) -> &Sample) -> Vec<Sample> {
    costs.iter().map(field).cloned().collect()
}

fn print_writes(costs: &[Costs]) {
    let cells: Vec<_> = costs.iter().map(|cost| figure(cost.write.median())).collect();
    println!("| of a change, until the API server responds, ms | {} | | |", cells.join(" | "));
}

fn measure_each(bed: &mut Kubernetes, services: &[u16], changing: &Changing) -> Result<Vec<Costs>> {
    PROXIES.into_iter().map(|proxy| measure(bed, proxy, services, changing)).collect()
}

fn measure(bed: &mut Kubernetes, proxy: Proxy, services: &[u16], changing: &Changing) -> Result<Costs> {
    bed.api.replace(&(changing.slice)(spare(0)))?;
    let began = Instant::now();
    let mut starts = Vec::new();
    let (node, daemon) = loop {
        let (node, daemon, time) = start(bed, proxy, services)?;
        starts.push(time);
        if starts.len() == 5 || began.elapsed() > BUDGET {
            break (node, daemon);
        }
        bed.remove_node(&node, daemon)?;
    };

    let usage = Usage::of(&daemon)?;
    let to = (cluster_ip(changing.service, V4), changing.port).into();
    let began = Instant::now();
    let mut rounds = Vec::new();
    while rounds.len() < 5 || (rounds.len() < 101 && began.elapsed() < BUDGET) {
        let new = spare(1 + rounds.len());
        let object = (changing.slice)(new);
        let (cpu, conntrack_gc) = (usage.cpu()?, usage.cpu_of("conntrack-gc")?);
        let start = Instant::now();
        let (write, change) = thread::scope(|scope| {
            let write = scope.spawn(|| bed.api.replace(&object).map(|()| milliseconds(start)));
            bed.farm.await_backend(&node.namespace, to, |found| found == new)?;
            let change = milliseconds(start);
            anyhow::Ok((write.join().expect("the thread panicked")?, change))
        })?;
        usage.await_idle()?;
        rounds.push([write, change, usage.cpu()? - cpu, usage.cpu_of("conntrack-gc")? - conntrack_gc]);
    }
    let memory = usage.peak_memory()?.into();
    bed.remove_node(&node, daemon)?;
    let [write, change, cpu, conntrack_gc] =
        [0, 1, 2, 3].map(|index| rounds.iter().map(|round| round[index]).collect());
    Ok(Costs { start: starts.into_iter().collect(), memory, write, change, cpu, conntrack_gc })
}

/// Starts the proxy on a new node and waits until it is idle. Returns the milliseconds until all of `services` had
/// responded.
fn start(bed: &mut Kubernetes, proxy: Proxy, services: &[u16]) -> Result<(Host, Daemon, f64)> {
    let node = bed.add_node()?;
    let start = Instant::now();
    let daemon = bed.start(proxy, &node)?;
    for &service in services {
        bed.farm.await_backend(&node.namespace, (cluster_ip(service, V4), PORT).into(), |_| true)?;
    }
    let time = milliseconds(start);
    Usage::of(&daemon)?.await_idle()?;
    Ok((node, daemon, time))
}
