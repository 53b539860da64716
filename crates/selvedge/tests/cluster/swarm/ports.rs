//! Published ports and virtual addresses, of every kind.

use anyhow::{Result, ensure};
use selvedge_beds::swarm::{await_port, await_tasks, request};
use selvedge_lab::{Connection, Responder, call};
use selvedge_model::Protocol::{Tcp, Udp};

use super::{WEB, load, swarm};
use crate::{
    Test, TestEnv,
    bed::{Caller, NO_REPLY_TIMEOUT, localhost},
    fast_path::await_fast,
};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS;
        ports_and_addresses_are_served_through_a_rollout,
        udp_and_ranges_are_served_and_host_mode_and_dnsrr_are_left_alone,
    ]
}

fn ports_and_addresses_are_served_through_a_rollout(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    swarm.docker("network create -d overlay shop")?;
    swarm.docker("network create -d overlay other")?;
    let healthy = "--health-cmd 'wget -q -O /dev/null http://127.0.0.1/cgi-bin/who' --health-interval 1s";
    swarm.create(
        "web",
        &format!("--mode global --restart-condition none --network shop -p 8080:80 {healthy}"),
    )?;
    swarm.create("caller", "--network shop --constraint node.hostname==node1")?;
    swarm.create("stranger", "--network other --constraint node.hostname==node1")?;
    swarm.start_agents("")?;

    swarm.await_everywhere(8080, &WEB)?;
    for node in &swarm.nodes {
        await_port(node.host(), localhost(8080), &WEB)?;
        node.await_status("1 of 1 port")?;
    }
    let worker = &swarm.nodes[1];
    let (caller, stranger) = (worker.container("caller")?, worker.container("stranger")?);
    await_tasks(&WEB, || worker.request_from(&caller, "web"))?;
    await_tasks(&WEB, || worker.request_from(&stranger, &worker.port(8080).to_string()))?;
    let itself = worker.container("web")?;
    await_tasks(&WEB, || worker.request_from(&itself, &worker.port(8080).to_string()))?;
    await_tasks(&WEB, || worker.request_from(&itself, "web.shop"))?;
    for network in ["ingress", "shop"] {
        let address = &swarm.virtual_address("web", network)?.to_string();
        ensure!(worker.request_from(&stranger, address).is_err(), "another network reaches {address}");
    }

    swarm.update("web", "--label-add selvedge.client-ip=preserve")?;
    let client = swarm.client.addresses[0].to_string();
    await_tasks(&[&client], || Ok(request(&swarm.client.namespace, swarm.nodes[0].port(8080))?.1))?;

    // No call fails while every task is replaced by one on another port, and then every agent is restarted.
    let mut load = load(&swarm, 0..2);
    let moved = "--publish-rm 80 --publish-add 8080:81 --args 'serve 0.0.0.0:81' --health-cmd 'wget -q -O /dev/null http://127.0.0.1:81/cgi-bin/who'";
    swarm.update("web", &format!("--hostname 'new.{{{{.Node.Hostname}}}}' {moved}"))?;
    let new = ["new.node0", "new.node1"];
    await_port(&swarm.client, swarm.nodes[1].port(8080), &new)?;
    for node in &mut swarm.nodes {
        node.stop_agent("KILL")?;
        load.await_calls(10)?;
        node.start_agent("")?;
        node.await_status("1 of 1 port")?;
    }
    // Now all agents restart at once.
    for node in &mut swarm.nodes {
        node.stop_agent("KILL")?;
    }
    swarm.start_agents("")?;
    for node in &swarm.nodes {
        node.await_status("1 peer,")?;
    }
    load.finish()?;

    // Even with no manager's agent running, a node notices that its own container has died.
    let container = swarm.nodes[1].container("web")?;
    swarm.nodes[0].stop_agent("KILL")?;
    swarm.nodes[1].run(&format!("docker kill {container}"))?;
    await_port(&swarm.client, swarm.nodes[1].port(8080), &new[..1])
}

fn udp_and_ranges_are_served_and_host_mode_and_dnsrr_are_left_alone(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    swarm.docker("network create -d overlay shop")?;
    swarm.create("web", "--mode global --network shop -p 9000-9002:90-92 -p 9000-9001:50-51/udp")?;
    let alone = "--network shop --constraint node.hostname==node1 --endpoint-mode dnsrr";
    swarm.create("alone", &format!("{alone} -p mode=host,published=8081,target=80"))?;
    swarm.start_agents("")?;

    let ports = [(Tcp, 9000, 90), (Tcp, 9001, 91), (Tcp, 9002, 92), (Udp, 9000, 50), (Udp, 9001, 51)];
    let targets = ports.map(|(protocol, _, target)| (protocol, target));
    let listen = |node: usize| Responder::start(&swarm.nodes[node].inside("web")?, WEB[node], &targets);
    let _responders = [listen(0)?, listen(1)?];
    let (manager, worker) = (&swarm.nodes[0], &swarm.nodes[1]);
    let caller = worker.inside("alone")?;
    let address = swarm.virtual_address("web", "shop")?;
    let call_all = || {
        for (protocol, published, target) in ports {
            for (from, to) in [
                (&swarm.client.namespace, manager.port(published)),
                (&worker.host().namespace, localhost(published)),
                (&caller, manager.port(published)),
                (&caller, (address, target).into()),
            ] {
                await_tasks(&WEB, || {
                    let answer = from.enter(|| call(protocol, to, NO_REPLY_TIMEOUT))?;
                    ensure!(answer.reached.port() == target, "{to}/{protocol}: {answer}");
                    Ok(answer.name)
                })?;
            }
        }
        anyhow::Ok(())
    };
    // Both to a task on the entry node and through the overlay.
    let go_fast = || {
        let hosts = [manager.host().clone(), worker.host().clone()];
        [Tcp, Udp].into_iter().try_for_each(|protocol| {
            await_tasks(&WEB, || {
                let mut connection = swarm.client.connect(protocol, None, manager.port(9000))?;
                await_fast(&hosts, || Ok(connection.round_trip().map(drop)?))?;
                Ok(connection.round_trip()?.name)
            })
        })
    };
    call_all()?;
    go_fast()?;
    swarm.update("web", "--label-add selvedge.client-ip=preserve")?;
    let client = swarm.client.addresses[0].to_string();
    for node in &swarm.nodes {
        await_tasks(&[&client], || {
            let answer = swarm.client.namespace.enter(|| call(Udp, node.port(9001), NO_REPLY_TIMEOUT))?;
            Ok(answer.client.to_string())
        })?;
    }
    call_all()?;
    go_fast()?;

    // The client drops ICMP, so it never learns that its packets are too big for the overlay.
    let deaf = "add table ip deaf; add chain ip deaf in { type filter hook input priority 0; }; add rule ip deaf in ip protocol icmp drop";
    swarm.client.namespace.run(swarm.client.command("nft").arg(deaf), b"")?;
    await_tasks(&WEB, || {
        let mut connection = swarm
            .client
            .namespace
            .enter(|| Connection::open(Tcp, None, manager.port(9000), 10 * NO_REPLY_TIMEOUT))?;
        Ok(connection.exchange(100_000)?.name)
    })?;

    manager.await_status("5 of 5 ports")?;
    await_port(&swarm.client, worker.port(8081), &["alone.node1"])?;
    ensure!(
        request(&swarm.client.namespace, manager.port(8081)).is_err(),
        "a host-mode port is on another node"
    );
    let web = manager.container("web")?;
    await_tasks(&["alone.node1"], || manager.request_from(&web, "alone"))
}
