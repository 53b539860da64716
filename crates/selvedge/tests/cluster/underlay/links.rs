//! A node's links and addresses.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use selvedge_lab::{Daemon, eventually};
use selvedge_model::{Family::V4, Protocol::Tcp};

use super::{PUBLIC, add_bond, await_path, put_behind_nat, renumber};
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, Setup, at, fails_with, log, status},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        a_node_behind_nat_joins["ip", "nft"],
        a_new_address_needs_no_timeout["ip"],
        a_node_works_within_itself_while_its_uplink_is_made_again["ip"],
        a_later_link_keeps_its_router_advertisements["ip"],
        a_network_that_overlaps_the_workloads_is_named["ip"],
        an_old_kernel_is_named["setarch"],
    ]
}

fn a_node_behind_nat_joins(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let hidden = bed.lab.add_host("hidden")?;
    put_behind_nat(&hidden, &bed.lab.add_host("router")?)?;
    let token = bed.selvedge("token")?;
    let join = ["agent", "--server", "198.18.0.1", "--token", token.trim(), "--address", "192.168.7.3"];
    fails_with(hidden.selvedge(join, b""), "NAT cannot be the reason")?;

    bed.lab.start_agent(&hidden, &["--address", PUBLIC])?;
    bed.lab.await_agent(&hidden)?;
    bed.nodes.push(hidden.clone());
    let (a, web) = (bed.workload(0, "a")?, bed.workload(1, "web")?);
    assert_eq!(web.tcp(at(&a.addresses, 80))?.client, web.addresses[0]);
    let mut connection = a.connect(Tcp, None, at(&web.addresses, 80))?;
    connection.exchange(1 << 20)?;
    // Only requests arrive through the tunnel, so half of the packets would be slow if the fast path ignored those.
    if status(&hidden)?["fast_path"]["on"] == true {
        eventually(|| {
            let before = hidden.counter("Ip", "ForwDatagrams")?;
            (0..200).try_for_each(|_| connection.round_trip().map(drop))?;
            let slow = hidden.counter("Ip", "ForwDatagrams")? - before;
            ensure!(slow < 100, "{slow} packets took the slow path");
            Ok(())
        })?;
    }
    Ok(())
}

/// The old connection to the server takes 20 seconds to time out, and the server used to refuse the node until then.
fn a_new_address_needs_no_timeout(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let (a, b) = (bed.workload(0, "a")?, bed.workload(1, "b")?);
    renumber(&bed.nodes[1], "198.18.7.7")?;
    await_path(&a, &b)?;
    assert_eq!(status(&bed.nodes[1])?["address"], "198.18.7.7");
    assert!(!log(&bed.server).contains("claims to be"), "{}", log(&bed.server));
    Ok(())
}

fn a_node_works_within_itself_while_its_uplink_is_made_again(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { agent: &["--routing", "direct"], ..PLAIN })?;
    let (far, near, web) = (bed.workload(0, "far")?, bed.workload(1, "near")?, bed.workload(1, "web")?);
    bed.apply(r#"web: {ports: ["80"]}"#)?;
    let (node, service) = (&bed.nodes[1], (bed.virtual_address("web", V4)?, 80));
    add_bond(node)?;
    await_path(&far, &near)?;

    node.shell("ip link del bond0")?;
    let end = Instant::now() + Duration::from_secs(1);
    while Instant::now() < end {
        near.tcp(at(&web.addresses, 80)).and(near.tcp(service)).and(node.tcp(service))?;
    }
    add_bond(node)?;
    await_path(&far, &near)?;
    eventually(|| node.shell("ip route show 10.32.0.0/24 | grep bond0")).map(drop)
}

fn a_later_link_keeps_its_router_advertisements(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..DUAL })?;
    let node = bed.nodes[0].clone();
    let accept_ra = |link: &str| node.shell(&format!("cat /proc/sys/net/ipv6/conf/{link}/accept_ra"));
    for round in 0..2 {
        node.shell("ip link add docker0 type bridge; ip link add eth1 type veth peer name veth1")?;
        eventually(|| node.shell("grep 2 /proc/sys/net/ipv6/conf/eth1/accept_ra"))?;
        assert_eq!([accept_ra("docker0")?, accept_ra("veth1")?], ["1\n", "1\n"], "in round {round}");
        node.shell("ip link del docker0; ip link del eth1")?;
        bed.restart(&node, rustix::process::Signal::KILL)?;
    }
    Ok(())
}

fn a_network_that_overlaps_the_workloads_is_named(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let node = &bed.nodes[0];
    node.shell("ip address add 10.40.0.2/16 dev eth0; ip route add default via 10.40.0.1")?;
    eventually(|| {
        node.selvedge(["status"], b"")?
            .contains("overlaps its network 10.40.0.0/16")
            .then_some(())
            .ok_or_else(|| anyhow::anyhow!("it is not named"))
    })
}

fn an_old_kernel_is_named(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 0, ..PLAIN })?;
    let node = bed.lab.add_host("node")?;
    let line = format!(
        "exec setarch --uname-2.6 selvedge agent --server 198.18.0.1 --token {}",
        bed.selvedge("token")?
    );
    let mut agent = Daemon::start(&node, node.command("sh").args(["-c", &line]), "log")?;
    agent.await_ready(|log| {
        ensure!(log.contains("it runs Linux 2.6.") && log.contains("needs 5.9 or later"), "it is not named");
        Ok(Ok(()))
    })
}
