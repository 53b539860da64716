//! Restarts of dockerd, which replace its namespaces and may lock its keys.

use anyhow::{Context, Result, ensure};
use selvedge_beds::swarm::{Swarm, await_port, await_tasks};
use selvedge_lab::eventually;

use super::{WEB, swarm};
use crate::{Test, TestEnv, bed::log};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS; a_restart_of_dockerd_is_followed, autolock_needs_no_flag, tasks_are_polled_without_swarmkits_watch]
}

/// The other node's task is reached through Docker's own overlay, so the error includes Docker's list of peers.
fn await_by_name(swarm: &Swarm, node: usize) -> Result<()> {
    let node = &swarm.nodes[node];
    await_tasks(&WEB, || node.request_from(&node.container("web")?, "web.shop")).with_context(|| {
        let peers = node.run("docker network inspect -f '{{json .Peers}}' shop");
        format!("Docker's peers on {}: {}", node.host().name, peers.unwrap_or_else(|error| error.to_string()))
    })
}

fn a_restart_of_dockerd_is_followed(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    // A long heartbeat, so that Swarm never marks a node down during the test.
    swarm.docker("swarm update --dispatcher-heartbeat 10m")?;
    swarm.docker("network create -d overlay shop")?;
    swarm.create("web", "--mode global --restart-delay 1s --network shop -p 8080:80")?;
    swarm.start_agents("")?;
    swarm.await_everywhere(8080, &WEB)?;
    await_by_name(&swarm, 1)?;

    for (node, signal) in [(0, "TERM"), (1, "TERM"), (1, "KILL")] {
        swarm.nodes[node].stop_docker(signal)?;
        swarm.nodes[node].await_status("Docker does not answer")?;
        await_port(&swarm.client, swarm.nodes[node].port(8080), &[WEB[1 - node]])?;
        if node == 1 {
            await_port(&swarm.client, swarm.nodes[0].port(8080), &WEB[..1])?;
        }
        swarm.nodes[node].start_docker()?;
        swarm.await_everywhere(8080, &WEB)?;
        if node == 0 {
            // Docker's gossip may stay split after its only manager restarts, until the worker starts and joins anew.
            let manager = &swarm.nodes[0];
            eventually(|| {
                ensure!(manager.request_from(&manager.container("web")?, "web.shop")? == WEB[0]);
                Ok(())
            })?;
        } else {
            for node in 0..2 {
                await_by_name(&swarm, node)?;
            }
        }
    }

    // Docker deletes a network's namespace with its last task, and creates a new one for the next task.
    swarm.update("web", "--constraint-add node.hostname==node0")?;
    swarm.nodes[1].await_status("and 0 networks")?;
    swarm.update("web", "--constraint-rm node.hostname==node0")?;
    await_by_name(&swarm, 1)
}

fn autolock_needs_no_flag(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    let key_file = "/var/lib/docker/swarm/certificates/swarm-node.key";
    let await_new_key = |swarm: &Swarm, old: &str| {
        eventually(|| {
            let key = swarm.nodes[0].run(&format!("cat {key_file}"))?;
            let body = key.split_once("\n\n").map_or("", |(_, body)| body);
            ensure!(key.contains("ENCRYPTED") && body != old, "the key is not locked anew");
            Ok(body.to_owned())
        })
    };
    swarm.docker("swarm update --autolock")?;
    let first = await_new_key(&swarm, "")?;
    swarm.create("web", "--mode global -p 8080:80")?;
    swarm.start_agents("")?;
    swarm.await_everywhere(8080, &WEB)?;

    // After the rotation, a new connection needs the current key.
    let unlock_key = swarm.docker("swarm unlock-key --rotate -q")?;
    await_new_key(&swarm, &first)?;
    swarm.nodes[1].stop_agent("TERM")?;
    swarm.nodes[1].start_agent("")?;
    swarm.create("other", "-p 8081:80 --constraint node.hostname==node1")?;
    swarm.await_everywhere(8081, &["other.node1"])?;

    swarm.nodes[0].stop_docker("TERM")?;
    swarm.nodes[0].start_docker()?;
    swarm.nodes[0].await_status("needs to be unlocked")?;
    swarm.nodes[0].run(&format!("echo {unlock_key} | docker swarm unlock"))?;
    // The task runs on the worker, because after so quick an unlock the manager sometimes cannot start tasks with a
    // network.
    eventually(|| swarm.create("late", "-p 8082:80 --constraint node.hostname==node1"))?;
    swarm.await_everywhere(8082, &["late.node1"])?;
    ensure!(!log(swarm.nodes[0].host()).contains("SWMKEY"), "the unlock key is logged");
    Ok(())
}

fn tasks_are_polled_without_swarmkits_watch(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    swarm.nodes[0].run("rm /run/docker/swarm/control.sock")?;
    swarm.create("web", "--mode global -p 8080:80")?;
    swarm.start_agents("")?;
    swarm.await_everywhere(8080, &WEB)?;
    ensure!(log(swarm.nodes[0].host()).contains("tasks are polled"), "it does not say that it polls");

    let load = super::load(&swarm, 0..2);
    swarm.update("web", "--hostname 'new.{{.Node.Hostname}}'")?;
    swarm.await_everywhere(8080, &["new.node0", "new.node1"])?;
    load.finish()
}
