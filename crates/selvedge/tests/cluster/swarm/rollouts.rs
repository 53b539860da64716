//! An ordinary stack on three nodes, changed in every usual way under load.

use std::fs;

use anyhow::{Result, ensure};
use selvedge_lab::eventually;

use super::bed::{Swarm, await_port};
use crate::Ground;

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

pub fn roll(ground: Ground) -> Result<()> {
    let mut swarm = Swarm::new(ground, 3, "nft")?;
    swarm.nodes.iter_mut().try_for_each(|node| node.start_agent(""))?;
    let deploy = |version, order, replicas| {
        let file = swarm.client.path("stack.yaml");
        fs::write(&file, stack(&swarm.image, version, order, replicas))?;
        swarm.docker(&format!("stack deploy --resolve-image never -c {} shop", file.display()))
    };
    // Every container that is left, on whichever node, is a healthy one of this version.
    let await_only = |version: &str, replicas: usize| {
        eventually(|| {
            let list =
                "docker ps -q | xargs -r docker inspect -f '{{.Config.Hostname}} {{.State.Health.Status}}'";
            let found = swarm.nodes.iter().map(|node| node.run(list)).collect::<Result<Vec<_>>>()?;
            let all: Vec<_> = found.iter().flat_map(|listed| listed.lines()).collect();
            ensure!(all == vec![format!("{version} healthy"); replicas], "the nodes have {found:?}");
            Ok(())
        })?;
        swarm.nodes.iter().try_for_each(|node| await_port(&swarm.client, node.port(8080), &[version]))
    };
    deploy("one", "stop-first", 3)?;
    await_only("one", 3)?;

    let load = swarm.load(8080);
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
