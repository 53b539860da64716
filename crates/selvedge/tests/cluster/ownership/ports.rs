//! Conflicts between a published port and processes of the host's users that listen on it.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Host, Plugin, Responder, Workload, eventually, has_sctp};
use selvedge_model::Protocol::{self, Sctp, Tcp, Udp};
use serde_json::json;

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PORTS, Setup, as_user, at, await_saved_ports, fails_with, status},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        a_user_who_comes_later_gets_no_clients["root", "nft"],
        a_user_who_was_first_keeps_the_port["root", "nft"],
        a_workload_keeps_its_host_port_against_a_later_listener["root"],
    ]
}

const ONE: Setup = Setup { nodes: 1, ..DUAL };
const ALICE: u32 = 1001;
const BOB: u32 = 1002;

fn listen(node: &Host, uid: u32, ports: &[(Protocol, u16)]) -> Result<Responder> {
    as_user(uid, || Responder::start(&node.namespace, &format!("user-{uid}"), ports))
}

/// Fails unless `name` answers at each of these ports, in both families.
fn answers(bed: &Bed, ports: &[(Protocol, u16)], name: &str) -> Result<()> {
    for &address in &bed.nodes[0].addresses {
        for &(protocol, port) in ports {
            let answer = bed.client.call(protocol, (address, port))?;
            ensure!(answer.name == name, "{address} port {port}/{protocol}: {answer}");
        }
    }
    Ok(())
}

/// Waits until the agent has seen the user's listener, and warns that it gets no clients.
fn await_warning(node: &Host, uid: u32, place: &str) -> Result<()> {
    let words = format!("a process of user {uid} listens on {place} but gets none");
    eventually(|| {
        let problems = status(node)?["problems"].to_string();
        ensure!(problems.contains(&words), "{problems}");
        Ok(())
    })
}

/// Kills the agent once it has recorded `words`.
fn kill_after_recording(bed: &mut Bed, words: &str) -> Result<()> {
    let node = bed.nodes[0].clone();
    await_saved_ports(&node, words)?;
    bed.stop(&node, Signal::KILL)
}

fn a_user_who_comes_later_gets_no_clients(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, ONE)?;
    let node = bed.nodes[0].clone();
    let protocols = Vec::from_iter([Tcp, Udp].into_iter().chain(has_sctp().then_some(Sctp)));
    let on = |port| Vec::from_iter(protocols.iter().map(|&protocol| (protocol, port)));
    let _web = bed.await_known(Workload::start(bed.plugin(0, "web", "SELVEDGE_SERVICE=web")?, &on(80))?)?;
    let ports = Vec::from_iter(protocols.iter().map(|protocol| format!(r#""8000-8003:80/{protocol}""#)));
    let service = format!("web: {{ports: [{}]}}", ports.join(", "));
    bed.apply(&service)?;

    let _everywhere = listen(&node, ALICE, &on(8000))?;
    let one = at(&node.addresses, 8001);
    let _at_one_address = as_user(BOB, || node.namespace.enter(|| TcpListener::bind(one)))?;
    for protocol in &protocols {
        await_warning(&node, ALICE, &format!("port 8000/{protocol}"))?;
    }
    await_warning(&node, BOB, &format!("{one}/tcp"))?;
    answers(&bed, &[on(8000), on(8001)].concat(), "web")?;

    bed.selvedge("delete service web --wait")?;
    bed.apply(&service)?;
    answers(&bed, &on(8000), "web")?;

    // After a reboot, only the file shows that the port was served. After an upgrade from a release without that file,
    // only the kernel's table does.
    let mut listeners = Vec::new();
    let forget_file = format!("rm {}", node.path("state/ports.json").display());
    for (port, loss) in [(8002, "nft flush ruleset"), (8003, &forget_file)] {
        kill_after_recording(&mut bed, "8003")?;
        node.shell(loss)?;
        listeners.push(listen(&node, ALICE, &on(port))?);
        bed.start(&node)?;
        answers(&bed, &[on(8000), on(port)].concat(), "web")?;
    }
    Ok(())
}

fn a_user_who_was_first_keeps_the_port(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, ONE)?;
    let node = bed.nodes[0].clone();
    let _web = bed.workload(0, "web")?;
    let port = [(Tcp, 8000)];
    let first = listen(&node, ALICE, &port)?;
    let stub: SocketAddr = "127.0.0.53:8001".parse()?;
    let resolver = as_user(ALICE, || node.namespace.enter(|| TcpListener::bind(stub)))?;
    fails_with(bed.apply(r#"web: {ports: ["8000-8001:80"]}"#), "left to the process")?;
    answers(&bed, &port, "user-1001")?;

    // An older release left no record of who was first.
    kill_after_recording(&mut bed, "1001")?;
    fs::remove_file(node.path("state/ports.json"))?;
    bed.start(&node)?;
    answers(&bed, &port, "user-1001")?;
    assert!(status(&node)?["problems"].to_string().contains("127.0.0.53:8001/tcp is left to the process"));

    // Neither another user nor another address inherits the claim.
    drop((first, resolver));
    let (second, _wider) = (listen(&node, BOB, &port)?, listen(&node, ALICE, &[(Tcp, 8001)])?);
    await_warning(&node, BOB, "port 8000/tcp")?;
    await_warning(&node, ALICE, "port 8001/tcp")?;
    answers(&bed, &[(Tcp, 8000), (Tcp, 8001)], "web")?;
    drop(second);

    // After a reboot, the user's server starts later than the agent.
    kill_after_recording(&mut bed, "1001")?;
    node.shell("nft flush ruleset")?;
    bed.start(&node)?;
    answers(&bed, &port, "web")?;
    let _late = listen(&node, ALICE, &port)?;
    eventually(|| answers(&bed, &port, "user-1001"))?;

    for take_over in [true, false] {
        bed.apply(&format!(r#"web: {{ports: ["8000:80"], take_over_host_ports: {take_over}}}"#))?;
        answers(&bed, &port, "web")?;
    }
    Ok(())
}

fn a_workload_keeps_its_host_port_against_a_later_listener(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, ONE)?;
    let start = |name: &str, port: u16| {
        let mut plugin: Plugin = bed.plugin(0, name, "")?;
        plugin.configuration["runtimeConfig"] =
            json!({ "portMappings": [{ "hostPort": port, "containerPort": 80 }] });
        Workload::start(plugin, &PORTS)
    };
    let old = start("old", 8080)?;
    let _user = listen(&bed.nodes[0], ALICE, &[(Tcp, 8080), (Tcp, 8081)])?;
    await_warning(&bed.nodes[0], ALICE, "port 8080/tcp")?;
    answers(&bed, &[(Tcp, 8080)], "old")?;

    old.stop()?;
    let _new = start("new", 8080)?;
    answers(&bed, &[(Tcp, 8080)], "new")?;
    fails_with(start("other", 8081).map(drop), "process of the host")
}
