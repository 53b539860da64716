//! Taking a port over from Swarm's routing mesh never breaks or exposes it.

use std::net::{SocketAddr, TcpStream};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use selvedge_beds::swarm::{await_port, request};
use selvedge_lab::{Connection, Responder, eventually};
use selvedge_model::Protocol::Udp;
use selvedge_model::WIREGUARD_PORT;
use std::net::UdpSocket;

use super::{FELL_BACK_TO_SWARM, WEB, swarm};
use crate::{Test, TestEnv, bed::NO_REPLY_TIMEOUT};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS;
        a_port_is_left_to_swarm_when_taking_it_would_do_harm,
        a_port_is_left_to_swarm_until_its_packets_can_pass,
        a_port_is_left_to_swarm_if_its_tasks_answer_only_there,
        an_encrypted_ingress_is_never_carried_in_the_clear,
        encryption_closes_swarms_clear_ingress,
        after_the_lease_and_uninstall_nothing_is_left_open_or_stuck,
    ]
}

fn a_port_is_left_to_swarm_when_taking_it_would_do_harm(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "legacy")?;
    swarm.create("web", "--mode global -p 8080:80")?;
    swarm.nodes[1].container("web")?;
    swarm.nodes[0].start_agent("")?;
    swarm.nodes[0].await_status("0 of 1 port")?;
    swarm.nodes[0].await_status("no agent")?;
    swarm.nodes[1].start_agent("")?;
    let client = swarm.client.clone();
    let port = swarm.nodes[0].port(8080);
    await_port(&client, port, &WEB)?;

    // A firewall rule on the source still matches after Selvedge's DNAT. A rule on the port would not.
    let manager = &swarm.nodes[0];
    for (rule, serving) in [
        (format!("-s {}", client.addresses[0]), "1 of 1 port"),
        ("-p tcp --dport 8080".into(), "0 of 1 port"),
    ] {
        manager.run(&format!("iptables -w -I DOCKER-USER {rule} -j REJECT"))?;
        manager.await_status(serving)?;
        for _ in 0..4 {
            ensure!(request(&client.namespace, port).is_err(), "the block {rule} does not hold");
        }
        manager.run(&format!("iptables -w -D DOCKER-USER {rule} -j REJECT"))?;
        await_port(&client, port, &WEB)?;
    }

    // Docker before 28.2 ends the chain with RETURN, which makes appended rules unreachable.
    manager.run("iptables -w -D DOCKER-USER -j RETURN || true")?;
    eventually(|| manager.run("iptables -w -C FORWARD -j SELVEDGE-FORWARD"))?;
    await_port(&client, port, &WEB)?;
    swarm.nodes[0].stop_agent("TERM")?;
    swarm.nodes[0].run(&format!("iptables -w -A DOCKER-USER -s {} -j REJECT", client.addresses[0]))?;
    ensure!(request(&client.namespace, port).is_err(), "a block that is appended does not hold");
    Ok(())
}

fn a_port_is_left_to_swarm_until_its_packets_can_pass(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    let (manager, worker) = (&swarm.nodes[0], &swarm.nodes[1]);
    let first = worker.host().addresses[0];
    let second = "198.18.0.200";
    let token = swarm.docker("swarm join-token -q worker")?;
    let to = manager.host().addresses[0];
    worker.run(&format!("ip address add {second}/32 dev eth0 && docker swarm leave"))?;
    worker.run(&format!(
        "docker swarm join --token {token} --advertise-addr {first} --data-path-addr {second} {to}"
    ))?;
    // VXLAN is opened only on Swarm's data path address, and only for tracked packets.
    worker.run("iptables -w -A INPUT -p udp --dport 4789 -j DROP")?;
    let allow_vxlan = format!("iptables -w -I INPUT -d {second} -p udp -m state --state NEW -j ACCEPT");
    worker.run("iptables -w -A INPUT -i selvedge0 -m state --state NEW -j DROP")?;
    swarm.create("web", "--mode global -p 8080:80")?;
    swarm.start_agents("")?;
    swarm.nodes[0].await_status("node \"node1\", from which nothing comes back through the overlay")?;
    swarm.nodes[0].await_status("0 of 1 port")?;
    swarm.nodes[1].run(&allow_vxlan)?;
    swarm.await_everywhere(8080, &WEB)?;

    let wall =
        "add table inet wall; add chain inet wall gate { type filter hook forward priority 0; policy drop; }";
    swarm.nodes[1].run(&format!("nft '{wall}; add rule inet wall gate ct status dnat accept'"))?;
    for node in &swarm.nodes {
        node.await_status("differently if Selvedge served it: chain gate of table inet wall")?;
        node.await_status("0 of 1 port")?;
    }
    swarm.nodes[1].stop_agent("TERM")?;
    swarm.nodes[1].start_agent("--trust-firewall")?;
    swarm.await_everywhere(8080, &WEB)
}

fn a_port_is_left_to_swarm_if_its_tasks_answer_only_there(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    swarm.start_agents("")?;
    let there = "--constraint node.hostname==node1";
    swarm.create("bound", &format!("{there} -p 8080:80"))?;
    swarm.await_everywhere(8080, &["bound.node1"])?;
    swarm.update("bound", r#"--args "sh -c 'sleep 2; exec serve \$(busybox ip -4 -o address show eth0 | busybox egrep -o -m1 10.0.0.[0-9]+ | busybox head -1):80'""#)?;

    // A task whose network has its own gateway is not attached to docker_gwbridge.
    swarm.docker("network create -d bridge --scope swarm local")?;
    swarm.create("apart", &format!("{there} --network local -p 8081:80"))?;
    for node in &swarm.nodes {
        node.await_status(
            "port 8080/tcp stays with Swarm: its task on node \"node1\" listens on one address",
        )?;
        node.await_status(
            "port 8081/tcp stays with Swarm: its task on node \"node1\" is not on docker_gwbridge",
        )?;
    }
    Ok(())
}

fn after_the_lease_and_uninstall_nothing_is_left_open_or_stuck(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "legacy")?;
    swarm.create("web", "--constraint node.hostname==node1 -p 8080:80 -p 8053:53/udp")?;
    let _responder = Responder::start(&swarm.nodes[1].inside("web")?, "web", &[(Udp, 53)])?;
    swarm.start_agents("--lease 20s")?;
    swarm.nodes[0].await_status("2 of 2 ports")?;
    swarm.await_everywhere(8080, &["web.node1"])?;
    let client = swarm.client.clone();
    let entry = swarm.nodes[0].port(8053);
    let relay: IpNet = swarm.nodes[1].status()?["subnets"][0].as_str().unwrap_or_default().parse()?;
    let relay = SocketAddr::new(relay.hosts().next().unwrap(), 8080);
    let route = ["route", "add", &relay.ip().to_string(), "via", &entry.ip().to_string()];
    client.namespace.run(client.command("ip").args(route), b"")?;
    let mut flow = client.namespace.enter(|| Connection::open(Udp, None, entry, NO_REPLY_TIMEOUT))?;
    eventually(|| Ok(flow.round_trip()?))?;

    swarm.nodes[0].stop_agent("TERM")?;
    eventually(|| {
        flow.round_trip()?;
        ensure!(swarm.nodes[1].run("selvedge status")?.contains(FELL_BACK_TO_SWARM), "the lease still runs");
        Ok(())
    })?;
    // A new flow is left to Docker's rules.
    eventually(|| {
        let mut new = client.namespace.enter(|| Connection::open(Udp, None, entry, NO_REPLY_TIMEOUT))?;
        _ = new.round_trip();
        let port = new.socket().local_addr()?.as_socket().unwrap().port();
        let flow = swarm.nodes[0].run(&format!("conntrack -L -p udp --orig-port-src {port}"))?;
        ensure!(
            flow.contains("sport=8053 ") && !flow.contains(&format!("={} ", relay.ip())),
            "it is relayed: {flow}"
        );
        Ok(())
    })?;
    swarm.nodes[0].run("iptables -w -P FORWARD ACCEPT")?;
    let intruder = client.namespace.enter(|| TcpStream::connect_timeout(&relay, NO_REPLY_TIMEOUT));
    ensure!(intruder.is_err(), "a neighbour gets into the overlay");

    swarm.nodes[1].stop_agent("TERM")?;
    let relayed_flows = || swarm.nodes[0].run(&format!("conntrack -L -p udp --reply-src {}", relay.ip()));
    ensure!(!relayed_flows()?.is_empty(), "the UDP flow has ended by itself");
    for node in &swarm.nodes {
        node.run("selvedge uninstall")?;
        let left = node.run("iptables-save; nft list ruleset; ip link; ip rule")?;
        ensure!(!left.to_lowercase().contains("selvedge"), "this is left:\n{left}");
    }
    ensure!(relayed_flows()?.is_empty(), "a UDP client still goes to the overlay");
    Ok(())
}

/// The node requires encryption but cannot encrypt, and its agent has stopped.
fn encryption_closes_swarms_clear_ingress(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 1, "nft")?;
    let host = swarm.nodes[0].host().clone();
    let socket = host.namespace.enter(|| UdpSocket::bind(("0.0.0.0", WIREGUARD_PORT)))?;
    swarm.nodes[0].start_agent("--encryption wireguard")?;
    swarm.nodes[0].await_status("it cannot encrypt")?;
    swarm.nodes[0].stop_agent("KILL")?;
    let to = (swarm.client.addresses[0], 4789);
    let send =
        |vni: u32| socket.send_to(&[&[8, 0, 0, 0], &(vni << 8).to_be_bytes()[..], &[0; 60]].concat(), to);
    ensure!(send(4096).is_err() && send(4097).is_ok(), "only the ingress network must be closed");

    // A boot, before the agent has reached dockerd.
    swarm.nodes[0].run("nft flush ruleset")?;
    send(4096)?;
    swarm.nodes[0]
        .run("timeout 2 selvedge agent --swarm --encryption wireguard --docker-socket /run/none || true")?;
    ensure!(send(4096).is_err() && send(4097).is_ok(), "the ingress network is open after a boot");
    Ok(())
}

/// Swarm keeps the ports of a node without WireGuard. So it does here on any kernel, because WireGuard's port is taken.
fn an_encrypted_ingress_is_never_carried_in_the_clear(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 1, "nft")?;
    let _taken = swarm.nodes[0].host().namespace.enter(|| UdpSocket::bind(("0.0.0.0", WIREGUARD_PORT)))?;
    swarm.start_agents("")?;
    swarm.nodes[0].await_status("0 of 0 ports")?;
    swarm.nodes[0].run("echo y | docker network rm ingress")?;
    eventually(|| swarm.docker("network create -d overlay --ingress --opt encrypted secret"))?;
    eventually(|| swarm.create("web", "-p 8080:80"))?;
    swarm.nodes[0].await_status("port 8080/tcp stays with Swarm: the ingress network is encrypted")?;
    swarm.nodes[0].await_status("0 of 1 port")
}
