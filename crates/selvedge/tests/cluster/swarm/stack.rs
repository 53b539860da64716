//! An ordinary stack on three nodes, changed in every usual way under load.

use std::fs;

use anyhow::{Result, ensure};
use selvedge_beds::swarm::{Node, await_tasks};
use selvedge_lab::eventually;

use super::{IN_INGRESS, load, swarm};
use crate::{Test, TestEnv};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS;
        a_stack_rolls_back_shrinks_and_drains_with_no_failed_request,
        two_nodes_with_one_ingress_address_still_reach_every_task,
    ]
}

/// The server exits at once on SIGTERM.
fn stack(image: &str, version: &str, order: &str, replicas: usize) -> String {
    format!(
        r#"
version: "3.8"
services:
  web:
    image: {image}
    command: [sh, -c, "trap exit TERM; httpd -f -p 0.0.0.0:80 -h /www & wait"]
    hostname: {version}
    ports: ["8080:80"]
    healthcheck: {{test: "wget -q -O /dev/null http://127.0.0.1/cgi-bin/who", interval: 1s}}
    deploy:
      replicas: {replicas}
      update_config: {{order: {order}, monitor: 0s}}
      rollback_config: {{monitor: 0s}}
"#
    )
}

fn a_stack_rolls_back_shrinks_and_drains_with_no_failed_request(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 3, "nft")?;
    swarm.start_agents("")?;
    let deploy = |version, order, replicas| {
        let file = swarm.client.path("stack.yaml");
        fs::write(&file, stack(&swarm.image, version, order, replicas))?;
        swarm.docker(&format!("stack deploy --resolve-image never -c {} shop", file.display()))
    };
    // Waits until every remaining container, on any node, is healthy and has this version.
    let await_only = |version: &str, replicas: usize| {
        eventually(|| {
            let list =
                "docker ps -q | xargs -r docker inspect -f '{{.Config.Hostname}} {{.State.Health.Status}}'";
            let found = swarm.nodes.iter().map(|node| node.run(list)).collect::<Result<Vec<_>>>()?;
            let all: Vec<_> = found.iter().flat_map(|listed| listed.lines()).collect();
            ensure!(all == vec![format!("{version} healthy"); replicas], "the nodes have {found:?}");
            Ok(())
        })?;
        swarm.await_everywhere(8080, &[version])
    };
    deploy("one", "stop-first", 3)?;
    await_only("one", 3)?;

    for node in &swarm.nodes {
        let caller = node.container("shop_web")?;
        await_tasks(&["one"], || node.request_from(&caller, "web"))?;
    }

    let load = load(&swarm, 0..3);
    for (version, order) in [("two", "stop-first"), ("three", "start-first")] {
        deploy(version, order, 3)?;
        await_only(version, 3)?;
    }
    swarm.docker("service rollback -d shop_web")?;
    await_only("two", 3)?;
    swarm.docker("node update --availability drain node2")?;
    eventually(|| {
        ensure!(swarm.nodes[2].run("docker ps -q")?.is_empty(), "node2 still has a task");
        Ok(())
    })?;
    await_only("two", 3)?;
    swarm.docker("service scale -d shop_web=1")?;
    await_only("two", 1)?;
    load.finish()
}

fn two_nodes_with_one_ingress_address_still_reach_every_task(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 3, "nft")?;
    swarm.create("web", "--mode global -p 8080:80")?;
    let [third, other, victim] = &swarm.nodes[..] else { unreachable!() };
    let address = "{{.NetworkSettings.Networks.ingress.IPAddress}}";
    let task = third.run(&format!("docker inspect -f '{address}' {}", third.container("web")?))?;
    let over_ingress = |node: &Node| {
        node.run(&format!("{IN_INGRESS} busybox timeout 2 busybox wget -q -O - http://{task}/cgi-bin/who"))
    };
    for node in [other, victim] {
        node.container("web")?;
        eventually(|| over_ingress(node))?;
    }

    let [address, mac] = ["address", "link"]
        .map(|what| other.run(&format!("{IN_INGRESS} ip -br {what} show eth0 | awk '{{ print $3 }}'")));
    let address = address?;
    let mac = mac?;
    let change =
        format!("ip address flush eth0; ip link set eth0 address {mac}; ip address add {address} dev eth0");
    victim.run(&format!("{IN_INGRESS} sh -ec '{change}'"))?;
    ensure!(
        over_ingress(victim).is_err() || over_ingress(other).is_err(),
        "one address on two nodes does not break Swarm's ingress network"
    );

    swarm.start_agents("")?;
    swarm.await_everywhere(8080, &["web.node0", "web.node1", "web.node2"])
}
