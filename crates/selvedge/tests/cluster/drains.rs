//! Health checks declared by services, and `drain --wait`.

use std::thread;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Daemon, Workload, eventually};
use selvedge_model::Protocol::Tcp;

use crate::{
    PROGRAM, Test, TestEnv,
    bed::{Bed, Caller, PLAIN, PORTS, Setup, at, fails_with, names},
    list,
    load::Load,
};

const WEB: &str = r#"web: {ports: ["8000:80"]}"#;

pub fn tests() -> Vec<Test> {
    list![
        a_backend_is_ready_only_while_it_passes_its_check["nft"],
        a_drain_waits_for_connections_and_for_a_replacement,
        a_drain_names_lagging_nodes_and_skips_dead_ones,
        a_drain_waits_until_every_node_knows_the_replacement,
        a_drained_node_takes_no_connections_until_that_is_undone,
    ]
}

fn await_state(bed: &Bed, name: &str, state: &str) -> Result<()> {
    eventually(|| {
        let found = bed.get(&format!("workloads {name}"))?;
        ensure!(found["workloads"][0]["state"] == state, "{found}");
        Ok(())
    })?;
    bed.await_sync()
}

fn a_backend_is_ready_only_while_it_passes_its_check(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    bed.apply(WEB)?;
    let steady = bed.workload(0, "web-steady")?;
    let to = at(&bed.nodes[1].addresses, 8000);

    // No call fails when a check is added, a backend does not listen, or an agent restarts.
    let mut load = Load::default().calling(&bed.client.namespace, Tcp, to);
    bed.apply(r#"web: {ports: ["8000:80"], check: "tcp interval=100ms"}"#)?;
    let _deaf = bed.await_known(Workload::start(bed.plugin(1, "web-deaf", "SELVEDGE_SERVICE=web")?, &[])?)?;
    for node in bed.nodes.clone() {
        load.await_calls(20)?;
        bed.restart(&node, Signal::KILL)?;
    }
    load.finish()?;
    await_state(&bed, "web-deaf", "down")?;

    let _other = bed.workload(1, "web-other")?;
    await_state(&bed, "web-other", "ready")?;
    steady.shell("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; tcp dport 80 reject with tcp reset; }'")?;
    await_state(&bed, "web-steady", "down")?;
    assert_eq!(bed.client.responders(to)?, names(["web-other"]));
    steady.shell("nft flush ruleset")?;
    await_state(&bed, "web-steady", "ready")?;
    assert_eq!(bed.client.responders(to)?, names(["web-other", "web-steady"]));

    // The health checks' own connections do not delay a drain.
    bed.selvedge("drain web-steady --wait").map(drop)
}

fn a_drain_waits_for_connections_and_for_a_replacement(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    bed.apply(WEB)?;
    let old = bed.workload(0, "web-old")?;
    let mut connections = Vec::new();
    for node in &bed.nodes {
        connections.push(bed.client.connect(Tcp, None, at(&node.addresses, 8000))?);
        connections.push(node.connect(Tcp, None, at(&old.addresses, 80))?);
    }

    connections.push(bed.nodes[0].connect(Tcp, None, at(&bed.nodes[0].addresses, 8000))?);

    let briefly = || bed.selvedge("drain web-old --wait --timeout 1s");
    eventually(|| fails_with(briefly(), "no other backend is ready in web"))?;
    let _new = bed.workload(1, "web-new")?;
    eventually(|| fails_with(briefly(), "not drained yet:\n  5 connections still open"))?;
    thread::scope(|scope| {
        let drain = scope.spawn(|| bed.selvedge("drain web-old --wait"));
        while let Some(mut connection) = connections.pop() {
            eventually(|| fails_with(briefly(), &format!("  {} connection", connections.len() + 1)))?;
            assert!(connection.round_trip()?.name == "web-old" && !drain.is_finished());
        }
        drain.join().unwrap()
    })?;
    bed.selvedge("drain web-new --wait --allow-last")?;
    fails_with(bed.selvedge("drain nobody"), "there is no workload or node \"nobody\"")
}

fn a_drain_names_lagging_nodes_and_skips_dead_ones(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 3, ..PLAIN })?;
    bed.apply(WEB)?;
    let _old = bed.workload(0, "web-old")?;
    let _new = bed.workload(1, "web-new")?;
    let third = bed.nodes[2].clone();

    bed.lab.signal(&third, Signal::STOP)?;
    eventually(|| {
        fails_with(bed.selvedge("drain web-old --wait --timeout 1s"), "may still come from node2")
    })?;
    bed.stop(&third, Signal::KILL)?;
    eventually(|| fails_with(bed.selvedge("drain web-old --wait --timeout 3s"), "node2, which is still up"))?;
    assert!(bed.client.responders(at(&third.addresses, 8000))?.contains("web-old"));
    bed.selvedge("drain web-old --wait --allow-absent")?;

    bed.lab.set_connected(&third, false)?;
    bed.selvedge("drain web-old --wait").map(drop)
}

fn a_drain_waits_until_every_node_knows_the_replacement(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    bed.apply(WEB)?;
    let _old = bed.workload(0, "web-old")?;
    let slow = bed.nodes[1].clone();
    let arguments = ["drain", "web-old", "--wait"];
    let mut drain = Daemon::start(&bed.server, bed.server.command(PROGRAM).args(arguments), "drain.log")?;
    let await_words =
        |drain: &Daemon, words| eventually(|| drain.output().contains(words).then_some(()).context(words));
    await_words(&drain, "no other backend")?;

    bed.lab.signal(&slow, Signal::STOP)?;
    let _new = Workload::start(bed.plugin(0, "web-new", "SELVEDGE_SERVICE=web")?, &PORTS)?;
    await_words(&drain, "may still come from node1")?;
    bed.lab.signal(&slow, Signal::CONT)?;
    assert!(drain.await_end()?.success());
    assert_eq!(bed.client.responders(at(&slow.addresses, 8000))?, names(["web-new"]));
    Ok(())
}

fn a_drained_node_takes_no_connections_until_that_is_undone(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    bed.apply(WEB)?;
    let _workloads = [bed.workload(0, "web-a")?, bed.workload(0, "web-b")?, bed.workload(1, "web-c")?];
    let expect = |wanted| {
        bed.nodes.iter().try_for_each(|node| {
            assert_eq!(bed.client.responders(at(&node.addresses, 8000))?, wanted);
            anyhow::Ok(())
        })
    };
    bed.selvedge("drain web-b --wait")?;
    assert_eq!(bed.selvedge("drain node0 --wait")?.trim(), "node node0 is draining");
    let _late = bed.workload(0, "web-late")?;
    expect(names(["web-c"]))?;
    assert_eq!(bed.get("nodes node0")?["nodes"]["node0"]["draining"], true);
    fails_with(bed.selvedge("drain web-a --undo"), "its whole node is drained")?;

    bed.selvedge("drain node/node0 --undo --wait")?;
    expect(names(["web-a", "web-c", "web-late"]))
}
