//! Managers that come and go, and nodes that are removed.

use std::fs;

use anyhow::{Result, ensure};
use selvedge_beds::swarm::{Node, Swarm, await_port, request};
use selvedge_lab::{Connection, Responder, eventually};
use selvedge_model::Protocol::Udp;

use super::{FELL_BACK_TO_SWARM, WEB, load, swarm};
use crate::{Test, TestEnv, bed::NO_REPLY_TIMEOUT, peers::await_probes};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS;
        managers_are_promoted_drained_lost_demoted_and_removed,
        without_a_quorum_the_lease_runs_out,
        a_manager_with_a_blocked_control_port_still_accepts_overlay_traffic,
        a_lost_nodes_tasks_lose_their_udp_flows,
        a_new_mtu_is_followed_and_a_dead_node_is_detected_before_swarm_does,
    ]
}

fn await_serving_others(node: &Node, expected: bool) -> Result<()> {
    eventually(|| {
        let listens = !node.run("ss -Hltn sport 7470")?.is_empty();
        ensure!(listens == expected, "{} listens: {listens}", node.host().name);
        Ok(())
    })
}

fn await_subnets(swarm: &Swarm, expected: usize) -> Result<()> {
    eventually(|| {
        let claims = swarm.docker("config ls -f name=selvedge-subnet --format '{{.Labels}}'")?;
        ensure!(claims.lines().count() == expected, "these subnets are claimed:\n{claims}");
        Ok(())
    })
}

fn managers_are_promoted_drained_lost_demoted_and_removed(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 3, "nft")?;
    // Without a check, a new task gets calls before it listens.
    swarm.create(
        "web",
        "--mode global -p 8080:80 --health-cmd 'wget -qO- 127.0.0.1/cgi-bin/who' --health-interval 500ms",
    )?;
    swarm.nodes[0].start_agent("--lease 20s")?;
    // These leases must outlast a leader election, which can take several rounds of 10 to 20 s.
    for node in &mut swarm.nodes[1..] {
        node.start_agent("--lease 3m")?;
    }
    swarm.await_everywhere(8080, &["web.node0", "web.node1", "web.node2"])?;
    let load = load(&swarm, 1..3);

    for number in 1..3 {
        eventually(|| swarm.docker(&format!("node promote node{number}")))?;
        await_serving_others(&swarm.nodes[number], true)?;
        eventually(|| swarm.nodes[number].run("docker node ls"))?;
    }
    eventually(|| swarm.docker("node update --availability drain node0"))?;
    swarm.await_everywhere(8080, &["web.node1", "web.node2"])?;

    // Kills the leader, which all agents have been connected to so far.
    swarm.nodes[0].stop_agent("KILL")?;
    swarm.nodes[0].stop_docker("KILL")?;
    swarm.manager = 1;
    // Creates a new service instead of updating the one under load, because a new leader may stop all of a service's
    // tasks at once, some without warning.
    eventually(|| {
        swarm
            .docker("service inspect new")
            .map(drop)
            .or_else(|_| swarm.create("new", "--mode global -p 8081:80"))
    })?;
    let new = ["new.node1", "new.node2"];
    await_port(&swarm.client, swarm.nodes[2].port(8081), &new)?;
    swarm.nodes[0].start_docker()?;
    swarm.nodes[0].start_agent("--lease 20s")?;
    swarm.await_everywhere(8081, &new)?;
    await_subnets(&swarm, 3)?;

    eventually(|| swarm.docker("node demote node0"))?;
    await_serving_others(&swarm.nodes[0], false)?;
    eventually(|| {
        let followed = swarm.nodes[0].status()?["swarm"]["manager"].clone();
        let managers = swarm.nodes[1..].iter().map(|node| node.host().addresses[0].to_string());
        ensure!(managers.into_iter().any(|manager| followed == manager), "node0 hears {followed}");
        Ok(())
    })?;

    // The removed node's certificate is still valid, so the managers must reject it by its identity.
    eventually(|| swarm.docker("node rm --force node0"))?;
    swarm.nodes[0].await_status("this node was removed")?;
    await_subnets(&swarm, 2)?;
    for node in &swarm.nodes[1..] {
        node.await_status("2 nodes, 2 with an agent")?;
        node.await_status("1 peer,")?;
    }
    swarm.nodes[0].await_status(FELL_BACK_TO_SWARM)?;
    load.finish()
}

/// Blocks or unblocks Raft between two managers. Their gossip and their overlay keep working.
pub fn cut_raft(swarm: &Swarm, is_cut: bool) -> Result<()> {
    let action = if is_cut { "-I" } else { "-D" };
    let rule =
        format!("iptables -w {action} INPUT -p tcp --dport 2377 ! -i lo -j REJECT --reject-with tcp-reset");
    swarm.nodes.iter().try_for_each(|node| node.run(&rule).map(drop))
}

fn without_a_quorum_the_lease_runs_out(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    swarm.docker("swarm update --dispatcher-heartbeat 10m")?;
    swarm.docker("node promote node1")?;
    swarm.create("web", "--mode global -p 8080:80")?;
    swarm.create("mortal", "--mode global -p 8081:80")?;
    eventually(|| swarm.nodes[1].run("docker node ls"))?;
    // Both claim subnets at once.
    swarm.start_agents("--lease 40s")?;
    swarm.await_everywhere(8080, &WEB)?;
    swarm.await_everywhere(8081, &["mortal.node0", "mortal.node1"])?;
    await_subnets(&swarm, 2)?;

    let doomed = swarm.nodes[1].container("mortal")?;
    cut_raft(&swarm, true)?;
    swarm.nodes[1].await_status("no manager's agent serves this node")?;
    swarm.nodes[1].run(&format!("docker kill {doomed}"))?;
    await_port(&swarm.client, swarm.nodes[1].port(8081), &["mortal.node0"])?;
    for node in &swarm.nodes {
        node.await_status(FELL_BACK_TO_SWARM)?;
    }
    eventually(|| {
        let log = fs::read_to_string(swarm.nodes[1].host().path("log"))?;
        ensure!(log.matches("the lease has run out").count() == 1, "{log}");
        Ok(())
    })?;

    cut_raft(&swarm, false)?;
    swarm.await_everywhere(8080, &WEB)
}

fn a_manager_with_a_blocked_control_port_still_accepts_overlay_traffic(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    swarm.docker("node promote node1")?;
    swarm.create("web", "--mode global -p 8080:80")?;
    eventually(|| swarm.nodes[1].run("docker node ls"))?;
    swarm.nodes[1].run("iptables -w -A INPUT -p tcp --dport 7470 ! -i lo -j REJECT")?;
    swarm.start_agents("")?;
    // Once the agent's own manager state is ready, the agent follows that one.
    swarm.nodes[1].await_status("2 nodes")?;
    await_port(&swarm.client, swarm.nodes[0].port(8080), &WEB)?;
    swarm.nodes[0].stop_agent("TERM")?;
    swarm.nodes[1].await_status("2 nodes, 1 with an agent")?;
    swarm.nodes[0].start_agent("")?;
    swarm.nodes[0].await_status("2 nodes, 2 with an agent")?;
    await_port(&swarm.client, swarm.nodes[0].port(8080), &WEB)?;
    swarm.nodes[1].await_status("2 nodes, 1 with an agent")
}

fn a_lost_nodes_tasks_lose_their_udp_flows(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    swarm.docker("swarm update --dispatcher-heartbeat 2s")?;
    swarm.docker("network create -d overlay shop")?;
    swarm.create("web", "--mode global --network shop")?;
    swarm.create("caller", "--network shop --constraint node.hostname==node0")?;
    let listen = |node: usize| Responder::start(&swarm.nodes[node].inside("web")?, WEB[node], &[(Udp, 53)]);
    let (_staying, lost) = (listen(0)?, listen(1)?);
    swarm.start_agents("")?;
    let caller = swarm.nodes[0].inside("caller")?;
    let to = (swarm.virtual_address("web", "shop")?, 53).into();
    let await_answer = |flow: &mut Connection, from: &str| {
        let answer = flow.round_trip()?;
        ensure!(answer.name == from, "{answer}");
        Ok(())
    };
    let mut flow = eventually(|| {
        let mut flow = caller.enter(|| Connection::open(Udp, None, to, NO_REPLY_TIMEOUT))?;
        await_answer(&mut flow, WEB[1]).map(|()| flow)
    })?;

    swarm.nodes[1].run("ip link set eth0 down")?;
    drop(lost);
    eventually(|| await_answer(&mut flow, WEB[0]))
}

fn a_new_mtu_is_followed_and_a_dead_node_is_detected_before_swarm_does(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    swarm.docker("swarm update --dispatcher-heartbeat 10m")?;
    swarm.create("web", "--mode global -p 8080:80")?;
    swarm.start_agents("")?;
    swarm.await_everywhere(8080, &WEB)?;
    let (living, dead) = (&swarm.nodes[0], &swarm.nodes[1]);

    dead.run("ip link set eth0 mtu 1400")?;
    eventually(|| {
        let routes = living.run("ip route")?;
        let own = dead.status()?["mtu"].take();
        ensure!(routes.contains("mtu 1350") && own == 1350, "its MTU is {own}, and its peer has {routes}");
        Ok(())
    })?;

    await_probes(living.host(), 2)?;
    dead.run("ip link set eth0 down")?;
    living.await_status("does not answer")?;
    for _ in 0..20 {
        assert_eq!(request(&swarm.client.namespace, living.port(8080))?.0, WEB[0]);
    }
    assert_eq!(swarm.docker("node ls --format {{.Status}}")?.matches("Ready").count(), 2);
    Ok(())
}
