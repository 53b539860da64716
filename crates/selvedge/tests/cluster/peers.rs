//! Nodes that die, or cannot reach each other. The failure detector's unit tests check the detection time, in virtual
//! time.

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Host, Workload, eventually};
use serde_json::json;

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, PLAIN, Setup, at, log, names, status},
    list,
};

pub fn tests() -> Vec<Test> {
    list![
        a_dead_nodes_backends_leave_and_rejoin_the_rotation_without_a_server,
        an_unreachable_peer_is_removed_only_on_the_node_that_cannot_reach_it["nft"],
        a_firewall_that_drops_the_probes_does_no_harm["nft"],
        nodes_send_each_other_hints_about_a_dead_peer,
        a_node_that_cannot_answer_probes_counts_as_alive_after_its_first_workload["nft"],
    ]
}

/// Starts a cluster in which each node has one backend of `web`, named after the node.
fn cluster(env: TestEnv, setup: Setup) -> Result<(Bed, Vec<Workload>)> {
    let bed = Bed::new(env, setup)?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    let workloads =
        (0..setup.nodes).map(|node| bed.workload(node, &format!("web-{node}"))).collect::<Result<_>>()?;
    for node in &bed.nodes {
        await_probes(node, setup.nodes)?;
    }
    Ok((bed, workloads))
}

/// Waits until the node has probed every peer, because a peer that has never answered gets a grace period. A probe is
/// answered with a reset, which counts as a failed connection attempt.
pub fn await_probes(node: &Host, nodes: usize) -> Result<()> {
    let answers = || node.counter("Tcp", "AttemptFails");
    let goal = answers()? + 2 * nodes as u64;
    eventually(|| (answers()? >= goal).then_some(()).context("it does not probe"))
}

pub fn await_unreachable(node: &Host, peers: &[&str]) -> Result<()> {
    eventually(|| {
        let found = status(node)?["unreachable"].take();
        ensure!(found == json!(peers), "{} cannot reach {found}", node.name);
        Ok(())
    })
}

pub fn drop_at(node: &Host, hook: &str, packets: &str) -> Result<()> {
    node.shell(&format!("nft 'add table inet wall; add chain inet wall {hook} {{ type filter hook {hook} priority -400; {packets} counter drop; }}'")).map(drop)
}

fn a_dead_nodes_backends_leave_and_rejoin_the_rotation_without_a_server(env: TestEnv) -> Result<()> {
    let (mut bed, _workloads) = cluster(env, Setup { nodes: 3, ..PLAIN })?;
    let _only = bed.workload(2, "lone")?;
    bed.apply(r#"lone: {ports: ["8001:80"]}"#)?;
    let [first, second, dead] = bed.nodes.clone().try_into().unwrap();
    let server = bed.server.clone();

    // A node whose agent is down still answers probes, so the link is cut too.
    bed.stop(&dead, Signal::KILL)?;
    bed.stop(&server, Signal::KILL)?;
    bed.lab.set_connected(&dead, false)?;
    for node in [&first, &second] {
        await_unreachable(node, &["node2"])?;
        assert_eq!(bed.client.responders(at(&node.addresses, 8000))?, names(["web-0", "web-1"]));
    }
    assert!(
        bed.client.times_out(selvedge_model::Protocol::Tcp, at(&first.addresses, 8001)),
        "it is not refused"
    );

    bed.restart(&first, Signal::KILL)?;
    assert_eq!(status(&first)?["unreachable"], json!(["node2"]));

    bed.lab.set_connected(&dead, true)?;
    for node in [&first, &second] {
        await_unreachable(node, &[])?;
        assert_eq!(bed.client.responders(at(&node.addresses, 8000))?, names(["web-0", "web-1", "web-2"]));
    }
    assert_eq!(log(&second).matches("\"node2\": it does not answer").count(), 1);
    Ok(())
}

fn an_unreachable_peer_is_removed_only_on_the_node_that_cannot_reach_it(env: TestEnv) -> Result<()> {
    let (bed, _workloads) = cluster(env, Setup { nodes: 4, ..PLAIN })?;
    drop_at(&bed.nodes[0], "prerouting", &format!("ip saddr {}", bed.nodes[3].addresses[0]))?;
    await_unreachable(&bed.nodes[0], &["node3"])?;
    assert_eq!(bed.client.responders(at(&bed.nodes[0].addresses, 8000))?, names(["web-0", "web-1", "web-2"]));
    assert_eq!(bed.client.count_responses(at(&bed.nodes[1].addresses, 8000), 100)?.len(), 4);
    assert!(bed.selvedge("status")?.contains("on node0: node \"node3\": it does not answer probes"));
    Ok(())
}

fn a_firewall_that_drops_the_probes_does_no_harm(env: TestEnv) -> Result<()> {
    let (bed, _workloads) = cluster(env, Setup { nodes: 3, ..PLAIN })?;
    let logs =
        || bed.nodes.iter().map(|node| log(node).matches("does not answer").count()).collect::<Vec<_>>();
    for node in &bed.nodes {
        await_unreachable(node, &[])?;
    }
    let before = logs();

    // The first node receives no replies, and the second can neither probe nor reply.
    drop_at(&bed.nodes[0], "input", "iifname selvedge0")?;
    drop_at(&bed.nodes[1], "output", "oifname selvedge0")?;
    for node in &bed.nodes[..2] {
        eventually(|| {
            status(node)?["problems"]
                .to_string()
                .contains("no node answers its probes")
                .then_some(())
                .context("it has not noticed")
        })?;
    }
    eventually(|| bed.nodes[1].shell("nft list table inet wall | grep -E 'packets ([3-9][0-9]|[0-9]{3})'"))?;
    assert_eq!(logs(), before);
    for node in &bed.nodes {
        assert_eq!(bed.client.responders(at(&node.addresses, 8000))?, names(["web-0", "web-1", "web-2"]));
    }
    Ok(())
}

fn nodes_send_each_other_hints_about_a_dead_peer(env: TestEnv) -> Result<()> {
    let (mut bed, _workloads) = cluster(env, Setup { nodes: 5, agent: &["--probe-rate", "2"], ..PLAIN })?;
    let received_hints = |node: &Host| node.counter("Udp", "InDatagrams");
    let before = received_hints(&bed.nodes[0])?;
    let dead = bed.nodes[2].clone();
    bed.lab.set_connected(&dead, false)?;
    for node in [0, 1, 3, 4] {
        await_unreachable(&bed.nodes[node], &["node2"])?;
    }
    assert!(received_hints(&bed.nodes[0])? > before);
    Ok(())
}

fn a_node_that_cannot_answer_probes_counts_as_alive_after_its_first_workload(env: TestEnv) -> Result<()> {
    let (bed, mut workloads) = cluster(env, Setup { nodes: 3, ..PLAIN })?;
    bed.remove(workloads.remove(2))?;
    drop_at(&bed.nodes[2], "output", "oifname selvedge0")?;
    await_unreachable(&bed.nodes[0], &["node2"])?;
    let _late = bed.workload(2, "web-late")?;
    await_unreachable(&bed.nodes[0], &[])?;
    assert!(bed.client.responders(at(&bed.nodes[0].addresses, 8000))?.contains("web-late"));
    Ok(())
}
