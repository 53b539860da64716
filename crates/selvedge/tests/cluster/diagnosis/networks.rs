//! What `get`, `status` and `trace` say of isolated networks.

use std::{io::ErrorKind, net::SocketAddr, thread};

use anyhow::{Result, ensure};
use selvedge_lab::{Host, Namespace, Responder, Workload};
use selvedge_model::{Family::V4, Protocol::Tcp};
use serde_json::json;

use super::CommandOutput;
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, PLAIN, PORTS, at, fails_with},
};

pub fn tests() -> Vec<Test> {
    crate::list![networks_are_listed_and_trace_agrees_with_the_packets]
}

/// Starts a workload that is the only backend of a service of the same name.
fn start(bed: &Bed, node: usize, name: &str, network: &str, is_internal: bool) -> Result<Workload> {
    let mut plugin = bed.plugin(node, name, &format!("SELVEDGE_SERVICE={name}"))?;
    plugin.configuration["network"] = network.into();
    plugin.configuration["internal"] = is_internal.into();
    bed.attach(plugin)
}

/// One connection, and the node on which it is traced.
struct Case<'a> {
    node: &'a Host,
    client: &'a Namespace,
    flags: String,
    to: SocketAddr,
}

fn networks_are_listed_and_trace_agrees_with_the_packets(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    assert_eq!(bed.get("networks")?, json!({ "networks": {} }));
    let mut workloads = Vec::new();
    for node in [0, 1] {
        for network in ["selvedge", "front", "back"] {
            workloads.push(start(&bed, node, &format!("{network}{node}"), network, network == "back")?);
        }
    }
    let services = (8000..)
        .zip(&workloads)
        .map(|(port, workload)| format!("{}: {{ports: [\"{port}:80\"]}}", workload.name()));
    bed.apply(&Vec::from_iter(services).join("\n  "))?;

    let (near, far) = (&bed.nodes[0], &bed.nodes[1]);
    let run = |line: &str, code, words: &[&str]| {
        CommandOutput::on(near, &format!("selvedge {line}"))?.expect(code, words)
    };
    run("get networks", 0, &["back yes node0, node1 2 front no node0, node1 2 selvedge no node0, node1 2"])?;
    run("get network back -o yaml", 0, &["back: internal: true"])?;
    run("get workloads back1", 0, &["SERVICES NETWORKS", "back1 back"])?;
    assert_eq!(bed.get("workloads front0")?["workloads"][0]["networks"], json!(["front"]));
    let front = json!({ "internal": false, "nodes": ["node0", "node1"], "workloads": ["front0", "front1"], "problems": [] });
    assert_eq!(bed.get("networks front")?, json!({ "networks": { "front": front } }));
    fails_with(bed.get("networks frnt"), "no workload on a network named \"frnt\"")?;
    let status = near.selvedge(["status"], b"")?;
    assert!(
        status.contains("Networks  2 isolated, on 2 of this node's addresses")
            && !status.contains("Policies"),
        "{status}"
    );

    for (from, to) in [(1, 5), (1, 3), (0, 4), (2, 1)] {
        let line =
            format!("trace {} --from {}", at(&workloads[to].addresses, 80), workloads[from].addresses[0]);
        run(&line, 1, &["the two ends share no network"])?;
    }

    let _outside = Responder::start(&bed.client.namespace, "outside", &PORTS)?;
    let _on_node = Responder::start(&far.namespace, "node", &PORTS)?;
    let from = |addresses: &[_]| format!("--from {}", at(addresses, 0).ip());
    let mut cases = Vec::new();
    for (port, target) in (8000..).zip(&workloads) {
        let [own, virtual_one] = [target.addresses[0], bed.virtual_address(target.name(), V4)?]
            .map(|address| (address, 80).into());
        let published = [near, far].map(|node| at(&node.addresses, port));
        for caller in &workloads[..3] {
            let case = |node, to| Case { node, client: caller.netns(), flags: from(&caller.addresses), to };
            cases.extend([own, virtual_one].into_iter().chain(published).map(|to| case(near, to)));
            cases.push(case(far, own));
        }
        let to_near = [own, virtual_one, published[0]];
        cases.extend(to_near.map(|to| Case { node: near, client: near.netns(), flags: String::new(), to }));
        cases.push(Case {
            node: near,
            client: bed.client.netns(),
            flags: from(&bed.client.addresses),
            to: published[0],
        });
    }
    for (caller, host) in workloads[..3].iter().flat_map(|caller| [(caller, &bed.client), (caller, far)]) {
        cases.push(Case {
            node: near,
            client: caller.netns(),
            flags: from(&caller.addresses),
            to: at(&host.addresses, 80),
        });
    }
    let check = |Case { node, client, flags, to }: &Case<'_>| {
        let CommandOutput { text, code } = CommandOutput::on(node, &format!("selvedge trace {to} {flags}"))?;
        let has_no_route = || {
            client.connect(Tcp, None, *to).is_err_and(|error| error.kind() == ErrorKind::NetworkUnreachable)
        };
        let agrees =
            if code == 0 { client.tcp(*to).is_ok() } else { client.times_out(Tcp, *to) || has_no_route() };
        ensure!(agrees, "the packets disagree with:\n{text}");
        Ok(())
    };
    let failures: Vec<String> = thread::scope(|scope| {
        let failures_of = |cases: &[Case<'_>]| {
            Vec::from_iter(cases.iter().filter_map(|case| Some(check(case).err()?.to_string())))
        };
        let threads = Vec::from_iter(cases.chunks(12).map(|cases| scope.spawn(move || failures_of(cases))));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    ensure!(failures.is_empty(), "{}", failures.join("\n"));

    let _open = start(&bed, 1, "open", "back", false)?;
    let listed = bed.selvedge("get networks")?;
    assert!(listed.contains("partly") && listed.contains("is not internal on node1"), "{listed}");
    Ok(())
}
