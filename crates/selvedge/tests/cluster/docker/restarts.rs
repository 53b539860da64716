//! Restarts of the agent, of dockerd and of the whole host.

use anyhow::Result;
use selvedge_beds::{
    Node,
    standalone::await_agent,
    swarm::{await_port, request},
};
use selvedge_lab::eventually;
use selvedge_model::Protocol::Tcp;

use super::{
    CREATE_NETWORK, await_state, get, hosts,
    isolation::{server_on, start},
    serve,
};
use crate::{Test, TestEnv, bed::Caller, load::Load};

const WEB: &str =
    "--restart always -p 9000:80 -l selvedge.service=web -l selvedge.ports=8000:80 -l selvedge.check=tcp";

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS;
        containers_keep_their_network_through_restarts,
        containers_recover_from_a_reboot_in_either_start_order
    ]
}

fn containers_keep_their_network_through_restarts(env: TestEnv) -> Result<()> {
    let mut hosts = hosts(env, &["docker", "docker"])?;
    hosts.nodes[0].stop_docker("TERM")?;
    hosts.nodes[0].run(r#"mkdir -p /etc/docker; echo '{"live-restore": true}' >/etc/docker/daemon.json"#)?;
    hosts.nodes[0].start_docker()?;
    serve(&hosts.nodes[0], "web", WEB)?;
    let address = await_state(&hosts, "web", "ready")?;

    let client = hosts.client.namespace.clone();
    let mut load = [hosts.nodes[1].port(8000), hosts.nodes[0].port(9000)].into_iter().fold(
        Load::default(),
        |load, to| {
            let from = client.clone();
            load.client(&client, to, move || request(&from, to).map(drop))
        },
    );
    let node = &mut hosts.nodes[0];
    for signal in ["TERM", "KILL"] {
        node.stop_agent(signal)?;
        load.await_calls(5)?;
        node.start_agent("")?;
        await_agent(node)?;
        node.stop_docker(signal)?;
        load.await_calls(5)?;
        node.run("rm -f /run/docker.pid")?;
        node.start_docker()?;
        load.await_calls(5)?;
    }
    load.finish()?;
    assert_eq!(await_state(&hosts, "web", "ready")?, address);

    // Without live restore, dockerd restarts the container. Docker waits for an agent that is down.
    let node = &mut hosts.nodes[1];
    node.stop_agent("KILL")?;
    node.run(&format!("(docker run -d --network selvedge --name late --hostname late {WEB} busybox serve &) >/dev/null 2>&1; sleep 1"))?;
    node.start_agent("")?;
    await_port(&hosts.client, node.port(8000), &["late", "web"])?;
    node.stop_docker("TERM")?;
    await_port(&hosts.client, node.port(8000), &["web"])?;
    node.start_docker()?;
    await_port(&hosts.client, node.port(8000), &["late", "web"])?;
    assert_eq!(get(&hosts, "workloads")?["workloads"].as_array().map(Vec::len), Some(2));
    Ok(())
}

/// Simulates a power failure: only the files on disk survive.
fn cut_power(node: &mut Node) -> Result<()> {
    node.stop_agent("KILL")?;
    node.run(
        "pkill -STOP -x dockerd; pkill -KILL containerd; pkill -KILL -x httpd; pkill -KILL -x serve; true",
    )?;
    node.stop_docker("KILL")?;
    node.run(
        "umount /run/docker/netns/* 2>/dev/null; rm -rf /run/docker /run/docker.pid /run/containerd /run/selvedge
        for link in $(ls /sys/class/net | grep -vx -e lo -e eth0); do ip link delete $link 2>/dev/null; done
        nft flush ruleset",
    )
    .map(drop)
}

fn containers_recover_from_a_reboot_in_either_start_order(env: TestEnv) -> Result<()> {
    let mut hosts = hosts(env, &["docker"])?;
    serve(&hosts.nodes[0], "web", WEB)?;
    await_state(&hosts, "web", "ready")?;
    hosts.nodes[0].run(&format!("{CREATE_NETWORK} front; {CREATE_NETWORK} --internal back"))?;
    start(&hosts.nodes[0], "app", &["front", "back"], "--restart always -p 9001:80 busybox serve")?;

    for (agent_is_first, loses_names) in [(true, false), (false, false), (true, true)] {
        let node = &mut hosts.nodes[0];
        cut_power(node)?;
        if loses_names {
            node.run("rm /var/lib/selvedge/docker-networks.json")?;
        }
        if agent_is_first {
            node.start_agent("")?;
            await_agent(node)?;
            node.start_docker()?;
        } else {
            // By the time the agent starts, dockerd has given up on the container.
            node.start_docker()?;
            eventually(|| node.run("docker inspect -f '{{.State.Error}}' web | grep selvedge"))?;
            node.start_agent("")?;
        }
        for port in [8000, 9000] {
            await_port(&hosts.client, node.port(port), &["web"])?;
        }
        await_port(&hosts.client, node.port(9001), &["app"])?;
        assert!(node.namespace_of("web")?.times_out(Tcp, server_on(node, "app", "front")?));
        assert_eq!(node.status()?["workloads"], 3);
    }
    Ok(())
}
