//! No connection fails while backends and daemons come and go.

use std::{fs, net::SocketAddr};

use anyhow::Result;
use rustix::process::Signal;
use selvedge_lab::Workload;
use selvedge_model::{
    Family::{V4, V6},
    Protocol::{Tcp, Udp},
};

use crate::{
    PROGRAM, Test, TestEnv,
    bed::{Bed, Caller, DUAL, Setup, at, localhost},
    load::Load,
};

pub fn tests() -> Vec<Test> {
    crate::list![
        heavy_churn_of_backends_fails_no_connection,
        stopping_killing_and_upgrading_daemons_fails_no_connection
    ]
}

/// Calls the service `web` through node 0: from outside, from the node and from a workload.
fn load(bed: &Bed, caller: &Workload) -> Result<Load> {
    let node = &bed.nodes[0];
    let client = bed.client.netns();
    let service = |family| bed.virtual_address("web", family).map(|address| SocketAddr::new(address, 80));
    Load::default()
        .calling(client, Tcp, at(&node.addresses, 8000))
        .calling(client, Tcp, (node.addresses[1], 8000).into())
        .calling(node.netns(), Tcp, localhost(8000))
        .calling(caller.netns(), Tcp, service(V4)?)
        .holding(client, at(&node.addresses, 8000))?
        .holding(caller.netns(), service(V6)?)
}

fn heavy_churn_of_backends_fails_no_connection(env: TestEnv) -> Result<()> {
    churn(env, 1..=150)
}

/// Every round changes most backends and their number, across all tiers of the ladder.
pub fn churn(env: TestEnv, rounds: impl Iterator<Item = u64>) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let caller = bed.workload(0, "caller")?;
    let ports: Vec<_> = (1000..1100).map(|port| (Tcp, port)).collect();
    let pool = (0..4)
        .map(|number| Workload::start(bed.plugin(number % 2, &format!("pool{number}"), "")?, &ports))
        .collect::<Result<Vec<_>>>()?;
    let declare = |round: u64| {
        let mut random = std::iter::successors(Some(round + 1), |x| {
            Some(x.wrapping_mul(6364136223846793005).wrapping_add(1))
        })
        .map(|x| (x >> 33) as usize)
        .skip(2);
        let mut next = |below: usize| random.next().unwrap_or(0) % below;
        let count = [1, 1, 2, 3, 9, 16, 17, 40, 300][next(9)];
        let first = next(400);
        let mut backends = Vec::new();
        for index in (first..first + count).map(|index| index % 400) {
            let state = ["ready", "ready", "draining"][next(3)];
            let weight = 1 + next(2);
            let sockets = pool[index % 4]
                .addresses
                .iter()
                .map(|&address| SocketAddr::new(address, 1000 + index as u16 / 4));
            backends.extend(
                sockets.map(|socket| format!(r#"{{address: "{socket}", state: {state}, weight: {weight}}}"#)),
            );
        }
        let affinity = if next(5) == 0 { "affinity: 1m, " } else { "" };
        format!(r#"web: {{ports: ["8000:80"], {affinity}backends: [{}]}}"#, backends.join(", "))
    };

    bed.apply(&declare(0))?;
    let mut load = load(&bed, &caller)?;
    for round in rounds {
        bed.apply_with(&declare(round), "")?;
        load.await_calls(2)?;
    }
    load.finish()
}

fn stopping_killing_and_upgrading_daemons_fails_no_connection(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 3, ..DUAL })?;
    let caller = bed.workload(0, "caller")?;
    let _backends = [bed.workload(1, "web-1")?, bed.workload(2, "web-2")?];
    bed.apply(r#"web: {ports: ["8000:80", "8000:53/udp"]}"#)?;
    let mut load = load(&bed, &caller)?.calling(bed.client.netns(), Udp, at(&bed.nodes[0].addresses, 8000));
    let server = bed.server.clone();
    let hosts = [&bed.nodes[..], &[bed.server.clone()]].concat();

    for (round, signal) in [Signal::TERM, Signal::KILL, Signal::TERM].into_iter().enumerate() {
        if round == 2 {
            // An upgrade replaces the program's file under the running daemons.
            let program = bed.lab.layout().program();
            fs::copy(PROGRAM, program.with_extension("new"))?;
            fs::rename(program.with_extension("new"), program)?;
        }
        for host in &hosts {
            bed.stop(host, signal)?;
            load.await_calls(30)?;
            bed.start(host)?;
            load.await_calls(30)?;
        }
    }

    // A server that restarts before the backends' nodes must not tell the other nodes that those backends are gone.
    for host in &hosts {
        bed.stop(host, Signal::KILL)?;
    }
    bed.start(&server)?;
    bed.start(&hosts[0])?;
    bed.apply_with("{}", "--wait --allow-absent")?;
    load.await_calls(30)?;
    load.finish()
}
