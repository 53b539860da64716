//! `selvedge agent --swarm`, on real dockerds.

mod bed;
mod own_mesh;
mod rollouts;

use anyhow::{Result, ensure};
use selvedge_lab::eventually;

use self::bed::{Swarm, ask, await_port, await_tasks};
use crate::{Ground, Test, bed::localhost};

const NEEDS: &[&str] =
    &["root", "/sys/fs/cgroup/memory", "/bin/busybox", "dockerd", "docker", "nsenter", "nft"];
const WEB: [&str; 2] = ["web.node0", "web.node1"];

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(module_path!(), "ports_and_addresses_are_served_through_a_rollout", NEEDS, serving),
        Test::new(module_path!(), "a_port_is_left_to_swarm_when_taking_it_would_do_harm", NEEDS, caution),
        Test::new(
            module_path!(),
            "a_stack_rolls_back_shrinks_and_drains_with_no_failed_request",
            NEEDS,
            rollouts::roll,
        ),
        Test::new(
            "stock_kernel",
            "swarms_own_mesh_is_taken_over_and_handed_back",
            NEEDS,
            own_mesh::take_over,
        ),
    ]
}

fn serving(ground: Ground) -> Result<()> {
    let mut swarm = Swarm::new(ground, 2, "nft")?;
    swarm.docker("network create -d overlay shop")?;
    swarm.docker("network create -d overlay other")?;
    let healthy = "--health-cmd 'wget -q -O /dev/null http://127.0.0.1/cgi-bin/who' --health-interval 1s";
    swarm.create(
        "web",
        &format!("--mode global --restart-condition none --network shop -p 8080:80 {healthy}"),
    )?;
    swarm.create("caller", "--network shop --constraint node.hostname==node1")?;
    swarm.create("stranger", "--network other --constraint node.hostname==node1")?;
    swarm.nodes.iter_mut().try_for_each(|node| node.start_agent(""))?;

    for node in &swarm.nodes {
        await_port(&swarm.client, node.port(8080), &WEB)?;
        await_port(node.host(), localhost(8080), &WEB)?;
        node.await_status("1 of 1 port")?;
    }
    let fetch = |container: &str, to: &str| swarm.nodes[1].ask_from(container, to);
    let (caller, stranger) = (swarm.container(1, "caller")?, swarm.container(1, "stranger")?);
    await_tasks(&WEB, || fetch(&caller, "web"))?;
    await_tasks(&WEB, || fetch(&stranger, &swarm.nodes[1].port(8080).to_string()))?;
    for address in
        swarm.docker("service inspect web -f '{{range .Endpoint.VirtualIPs}}{{.Addr}} {{end}}'")?.split(' ')
    {
        let address = address.split('/').next().unwrap_or_default();
        ensure!(fetch(&stranger, address).is_err(), "another network reaches {address}");
    }

    swarm.docker("service update -d --label-add selvedge.client-ip=preserve web")?;
    let client = swarm.client.addresses[0].to_string();
    await_tasks(&[&client], || Ok(ask(&swarm.client.namespace, swarm.nodes[0].port(8080))?.1))?;

    // Every task is replaced, and then every agent, and no call fails.
    let mut load = swarm.load(8080);
    swarm.docker("service update -d --no-resolve-image --hostname 'new.{{.Node.Hostname}}' web")?;
    let new = ["new.node0", "new.node1"];
    await_port(&swarm.client, swarm.nodes[1].port(8080), &new)?;
    for node in &mut swarm.nodes {
        node.stop_agent("KILL")?;
        load.carry_on(10)?;
        node.start_agent("")?;
        node.await_status("1 of 1 port")?;
    }
    load.finish()?;

    // With no manager to say so, a node sees its own container die.
    let container = swarm.container(1, "web")?;
    swarm.nodes[0].stop_agent("KILL")?;
    swarm.nodes[1].run(&format!("docker kill {container}"))?;
    await_port(&swarm.client, swarm.nodes[1].port(8080), &new[..1])
}

fn caution(ground: Ground) -> Result<()> {
    let mut swarm = Swarm::new(ground, 2, "legacy")?;
    swarm.create("web", "--mode global -p 8080:80")?;
    swarm.container(1, "web")?;
    swarm.nodes[0].start_agent("--lease 20s")?;
    swarm.nodes[0].await_status("0 of 1 port")?;
    swarm.nodes[0].await_status("no agent")?;
    swarm.nodes[1].start_agent("--lease 20s")?;
    let (client, port) = (swarm.client.clone(), swarm.nodes[0].port(8080));
    await_port(&client, port, &WEB)?;

    // A block by source still matches after our translation. One by port would not.
    let [manager, worker] = &mut swarm.nodes[..] else { unreachable!() };
    for (rule, serving) in [
        (format!("-s {}", client.addresses[0]), "1 of 1 port"),
        ("-p tcp --dport 8080".into(), "0 of 1 port"),
    ] {
        manager.run(&format!("iptables -w -I DOCKER-USER {rule} -j REJECT"))?;
        manager.await_status(serving)?;
        for _ in 0..4 {
            ensure!(ask(&client.namespace, port).is_err(), "the block {rule} does not hold");
        }
        manager.run(&format!("iptables -w -D DOCKER-USER {rule} -j REJECT"))?;
        await_port(&client, port, &WEB)?;
    }

    // Once the lease is out, the kernel translates nothing: the packet goes to Docker's ingress sandbox.
    manager.stop_agent("TERM")?;
    worker.await_status("Swarm's own mesh has new connections")?;
    eventually(|| {
        manager.run("conntrack -F")?;
        _ = ask(&client.namespace, port);
        let flows = manager.run("conntrack -L -p tcp --orig-port-dst 8080")?;
        ensure!(flows.matches("sport=8080").count() == 1, "the port is still translated: {flows}");
        Ok(())
    })?;
    worker.stop_agent("TERM")?;
    for node in &swarm.nodes {
        node.run("selvedge uninstall")?;
        let left = node.run("iptables-save; nft list ruleset; ip link; ip rule")?;
        ensure!(!left.to_lowercase().contains("selvedge"), "this is left:\n{left}");
    }
    Ok(())
}
