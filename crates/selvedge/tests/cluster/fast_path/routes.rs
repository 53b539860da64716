//! A fast flow follows every change to its route.

use anyhow::{Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Host, eventually};
use selvedge_model::Family::V4;

use super::{Pair, await_fast, await_status, flow::Datagrams};
use crate::{
    Test, TestEnv,
    bed::{Caller, PLAIN},
};

pub fn tests() -> Vec<Test> {
    crate::list![with &["root", "ip", "nft"];
        a_flow_follows_its_next_hop_with_and_without_an_agent,
        a_flow_moves_to_another_uplink,
        a_peer_that_moves_is_followed_and_one_that_is_deleted_is_shut_out,
    ]
}

fn await_passing(flow: &Datagrams, passes: bool) -> Result<()> {
    eventually(|| {
        ensure!(flow.passes()? == passes, "the flow {}", if passes { "is cut" } else { "goes on" });
        Ok(())
    })
}

fn a_flow_follows_its_next_hop_with_and_without_an_agent(env: TestEnv) -> Result<()> {
    let mut pair = Pair::new(env, PLAIN)?;
    let nodes = pair.bed.nodes.clone();
    let flow = pair.datagrams(V4)?;
    let peer = nodes[1].addresses[0];
    for (round, mac) in ["02:00:00:00:77:01", "02:00:00:00:77:02"].into_iter().enumerate() {
        if round == 1 {
            pair.bed.stop(&nodes[0], Signal::KILL)?;
        }
        nodes[1].shell(&format!("ip link set eth0 address {mac}"))?;
        nodes[0].shell(&format!("ip neigh replace {peer} lladdr {mac} dev eth0 nud stale"))?;
        await_passing(&flow, true)?;
        await_fast(&nodes, || flow.round_trip())?;

        for (change, undo) in [
            ("route add blackhole", "route delete blackhole"),
            ("rule add prohibit to", "rule delete prohibit to"),
        ] {
            nodes[0].shell(&format!("ip {change} {peer}"))?;
            await_passing(&flow, false)?;
            nodes[0].shell(&format!("ip {undo} {peer}"))?;
            await_fast(&nodes, || flow.round_trip())?;
        }
    }
    Ok(())
}

/// Joins the two nodes by a second link, `eth1`.
pub fn add_cable(nodes: &[Host]) -> Result<()> {
    nodes[0].shell(&format!(
        "ip link add eth1 up type veth peer name eth1 netns {}",
        nodes[1].netns().path().display()
    ))?;
    nodes[1].shell("ip link set eth1 up").map(drop)
}

/// Sends what the two nodes exchange by `link`, and waits until it has the programs.
pub fn route_by(nodes: &[Host], link: &str) -> Result<()> {
    for (node, peer) in [(&nodes[0], &nodes[1]), (&nodes[1], &nodes[0])] {
        node.shell(&format!("ip link set {link} up; ip route replace {} dev {link}", peer.addresses[0]))?;
        await_status(node, &format!("{link}, 1 workload link"))?;
    }
    Ok(())
}

pub fn packets_sent(node: &Host, link: &str) -> Result<u64> {
    let links: serde_json::Value = serde_json::from_str(&node.shell(&format!("ip -s -j link show {link}"))?)?;
    Ok(links[0]["stats64"]["tx"]["packets"].as_u64().unwrap())
}

fn a_flow_moves_to_another_uplink(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    let nodes = &pair.bed.nodes;
    let stream = pair.stream(V4)?;
    add_cable(nodes)?;
    route_by(nodes, "eth1")?;
    let before = packets_sent(&nodes[0], "eth1")?;
    await_fast(nodes, || stream.round_trip())?;
    ensure!(packets_sent(&nodes[0], "eth1")? - before >= super::ROUND_TRIPS, "it still uses the old uplink");

    nodes[0].shell("ip link delete eth1")?;
    await_fast(nodes, || stream.round_trip())?;
    await_status(&nodes[0], "on eth0, 1 workload link")?;

    add_cable(nodes)?;
    nodes[0].shell("ip route add default dev eth1")?;
    await_status(&nodes[0], "on eth0, eth1, 1 workload link")
}

fn a_peer_that_moves_is_followed_and_one_that_is_deleted_is_shut_out(env: TestEnv) -> Result<()> {
    let mut pair = Pair::new(env, PLAIN)?;
    let nodes = pair.bed.nodes.clone();
    let flow = pair.datagrams(V4)?;
    let (old, new) = (nodes[0].addresses[0], "198.18.77.7");
    pair.bed.stop(&nodes[0], Signal::TERM)?;
    nodes[0].shell(&format!("ip address delete {old}/16 dev eth0; ip address add {new}/16 dev eth0"))?;
    pair.bed.start(&nodes[0])?;
    pair.bed.await_sync()?;
    await_passing(&flow, true)?;
    await_fast(&nodes, || flow.round_trip())?;

    pair.bed.stop(&nodes[0], Signal::KILL)?;
    await_fast(&nodes, || flow.round_trip())?;
    eventually(|| pair.bed.selvedge("delete node node0"))?;
    pair.bed.await_sync()?;
    ensure!(!flow.passes()?, "the deleted node's packets are still accepted");
    Ok(())
}
