//! A restriction applies whether Selvedge or Swarm serves the port. Swarm's routing mesh needs IPVS, so the tests
//! replace it with a DNAT rule like Docker's and a server in the ingress sandbox.

use std::{
    io::ErrorKind::{ConnectionRefused, TimedOut},
    net::{SocketAddr, TcpStream},
};

use anyhow::{Context, Result, ensure};
use selvedge_beds::swarm::{Node, Swarm, await_port};
use selvedge_lab::{Host, Namespace, Responder, eventually};
use selvedge_model::Protocol::Tcp;

use super::swarm;
use crate::{
    Test, TestEnv,
    bed::{Caller, NO_REPLY_TIMEOUT, localhost},
};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS;
        a_restriction_outlives_typos_handbacks_and_reboots,
        a_restriction_outlives_the_lease,
    ]
}

const DB: [&str; 1] = ["db.node0"];

/// Returns the server, and its address on Docker's bridge.
fn stand_in_for_mesh(node: &Node, port: u16) -> Result<(Responder, SocketAddr)> {
    let format = r#"{{(index .Containers "ingress-sbox").IPv4Address}}"#;
    let listed =
        eventually(|| node.run(&format!("docker network inspect -f '{format}' docker_gwbridge | grep /")))?;
    let sandbox = SocketAddr::new(listed.parse::<ipnet::IpNet>()?.addr(), port);
    node.run(&format!(
        "iptables -w -t nat -I PREROUTING -m addrtype --dst-type LOCAL -p tcp --dport {port} -j DNAT --to {sandbox}
         iptables -w -I FORWARD 2 -o docker_gwbridge -p tcp --dport {port} -j ACCEPT"
    ))?;
    let namespace = Namespace::open(node.file("/run/docker/netns/ingress_sbox")?)?;
    Ok((Responder::start(&namespace, "mesh", &[(Tcp, port)])?, sandbox))
}

fn await_failure(from: &Host, to: SocketAddr, kind: std::io::ErrorKind) -> Result<()> {
    eventually(|| {
        let connected = from.namespace.enter(|| TcpStream::connect_timeout(&to, NO_REPLY_TIMEOUT));
        ensure!(
            connected.as_ref().is_err_and(|error| error.kind() == kind),
            "{} to {to}: {connected:?}",
            from.name
        );
        Ok(())
    })
}

fn await_mesh(from: &Host, to: SocketAddr) -> Result<()> {
    eventually(|| {
        let answer = from.namespace.enter(|| selvedge_lab::call(Tcp, to, NO_REPLY_TIMEOUT))?;
        (answer.name == "mesh").then_some(()).context("it is not Swarm's mesh that answers")
    })
}

/// A Swarm with a service that only allows its client. Also returns a second host, which is not allowed.
fn restricted(env: TestEnv) -> Result<(Swarm, Host)> {
    let mut swarm = swarm(env, 1, "nft")?;
    let stranger = swarm.add_host("stranger")?;
    swarm.create("db", &format!("-p 5432:80 -l selvedge.source-ranges={}", swarm.client.addresses[0]))?;
    swarm.nodes[0].container("db")?;
    Ok((swarm, stranger))
}

fn a_restriction_outlives_typos_handbacks_and_reboots(env: TestEnv) -> Result<()> {
    let (mut swarm, stranger) = restricted(env)?;
    let client = swarm.client.clone();
    let port = swarm.nodes[0].port(5432);
    let (_mesh, sandbox) = stand_in_for_mesh(&swarm.nodes[0], 5432)?;
    stranger.shell(&format!("ip route add {} via {}", sandbox.ip(), port.ip()))?;
    // Docker 28 drops packets that are routed to a container's address. Earlier versions leave that to Selvedge.
    swarm.nodes[0].run(&format!("iptables -w -t raw -I PREROUTING -d {} -j ACCEPT", sandbox.ip()))?;
    await_mesh(&stranger, port)?;
    await_mesh(&stranger, sandbox)?;
    swarm.start_agents("")?;
    await_port(&client, port, &DB)?;
    await_failure(&stranger, port, TimedOut)?;
    await_failure(&stranger, sandbox, TimedOut)?;

    let node = &swarm.nodes[0];
    for (label, value) in
        [("selvedge.publish-address", "127.0.0.l"), ("selvege.publish-address", "127.0.0.1")]
    {
        swarm.update("db", &format!("--label-add {label}={value}"))?;
        node.await_status(&format!("its ports are closed until label {label} is corrected"))?;
        await_failure(&client, port, ConnectionRefused)?;
        swarm.update("db", &format!("--label-rm {label}"))?;
        await_port(&client, port, &DB)?;
    }

    // This rule would not match packets that Selvedge has translated, so the port is handed back to Swarm.
    node.run("iptables -w -I DOCKER-USER -s 192.0.2.1 -p tcp --dport 5432 -j DROP")?;
    await_mesh(&client, port)?;
    await_failure(&stranger, port, TimedOut)?;
    swarm.update("db", "--label-add selvedge.publish-address=127.0.0.1")?;
    await_failure(&client, port, ConnectionRefused)?;
    swarm.update("db", "--label-rm selvedge.publish-address")?;
    await_mesh(&client, port)?;
    eventually(|| node.run("grep -qF 0.0.0.0 /var/lib/selvedge/restrictions.json"))?;

    // Simulates a reboot: the table is gone, and the agent cannot reach dockerd yet.
    swarm.nodes[0].stop_agent("KILL")?;
    swarm.nodes[0].run(
        "for table in $(nft list tables | grep -o 'selvedge.*'); do nft delete table inet $table; done",
    )?;
    await_mesh(&stranger, port)?;
    swarm.nodes[0].start_agent("--docker-socket /run/nowhere.sock")?;
    await_failure(&stranger, port, TimedOut)?;
    await_mesh(&client, port)?;
    swarm.nodes[0].stop_agent("TERM")?;
    swarm.start_agents("")?;

    // A restriction given as a container label, as a stack file's `labels:` does, and one for a host-mode port.
    let misplaced = "--container-label selvedge.publish-address=127.0.0.1";
    swarm.create("cache", &format!("-p 6379:80 -p mode=host,published=6380,target=80 {misplaced}"))?;
    swarm.nodes[0].await_status("is a container label; move it")?;
    for number in [6379, 6380] {
        await_port(swarm.nodes[0].host(), localhost(number), &["cache.node0"])?;
        await_failure(&client, swarm.nodes[0].port(number), ConnectionRefused)?;
    }

    // Swarm's routing mesh releases a port later than the agent does, so the restriction has to linger.
    swarm.docker("service rm db")?;
    await_failure(&stranger, port, ConnectionRefused)?;
    swarm.nodes[0].run("iptables -w -D DOCKER-USER 1")?;
    swarm.create("web", "-p 5432:80")?;
    await_port(&stranger, port, &["web.node0"])
}

fn a_restriction_outlives_the_lease(env: TestEnv) -> Result<()> {
    let (mut swarm, stranger) = restricted(env)?;
    swarm.create("cache", "-p 6379:80 -l selvedge.publish-address=127.0.0.1")?;
    let _meshes = [stand_in_for_mesh(&swarm.nodes[0], 5432)?, stand_in_for_mesh(&swarm.nodes[0], 6379)?];
    let [db, cache] = [5432, 6379].map(|port| swarm.nodes[0].port(port));
    await_mesh(&stranger, cache)?;
    swarm.start_agents("--lease 20s")?;
    await_port(&swarm.client, db, &DB)?;
    await_port(swarm.nodes[0].host(), localhost(6379), &["cache.node0"])?;

    swarm.nodes[0].stop_agent("KILL")?;
    await_mesh(&swarm.client, db)?;
    await_failure(&stranger, db, TimedOut)?;
    await_failure(&stranger, cache, ConnectionRefused)
}
