//! Clients that hold connections to the server open do not lock others out.

use std::{
    net::{IpAddr, SocketAddr},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Daemon, Host, eventually};
use selvedge_model::{Family, NodeName, Protocol::Tcp, SERVER_PORT, Underlay};
use selvedge_protocol::{
    Client, Credentials, Token,
    call::{Join, Ready},
};
use tokio::{runtime::Builder, task::JoinSet, time::sleep};

use super::{connected, credentials};
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, Setup, fails_with, log},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        idle_connections_lock_nobody_out["ip"],
        many_nodes_behind_one_address_all_get_through,
        a_node_has_a_limited_number_of_watches_and_connections,
        a_second_server_cannot_share_the_port,
    ]
}

/// Restarts the server with a limit of 128 open files.
fn with_few_descriptors(bed: &mut Bed) -> Result<Daemon> {
    let server = bed.server.clone();
    bed.stop(&server, Signal::TERM)?;
    let line = "ulimit -n 128; exec selvedge server";
    let daemon = Daemon::start(&server, server.command("sh").args(["-c", line]), "log")?;
    eventually(|| bed.await_sync())?;
    Ok(daemon)
}

/// Runs `work` while `host` holds up to `count` HTTP/2 connections open, as many as the server allows. The connections
/// answer pings.
fn while_connected(
    host: &Host,
    credentials: &Credentials,
    count: usize,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (say_ready, ready) = mpsc::channel();
    let (say_done, done) = tokio::sync::oneshot::channel::<()>();
    let hold = async move {
        let mut clients = Vec::new();
        for _ in 0..count {
            clients.extend(Client::connect(credentials).await.ok());
        }
        say_ready.send(())?;
        _ = done.await;
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            host.namespace.enter(|| Builder::new_current_thread().enable_all().build()?.block_on(hold))
        });
        let _stop = say_done;
        ready.recv().context("the connections were not made")?;
        work()
    })
}

fn open_connections(server: &Host, from: &Host) -> Result<usize> {
    let line = format!("ss -Htn state established sport {SERVER_PORT} dst {}", from.addresses[0]);
    Ok(server.shell(&line)?.lines().count())
}

fn idle_connections_lock_nobody_out(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..DUAL })?;
    let _server = with_few_descriptors(&mut bed)?;
    let client = bed.client.clone();
    client.shell("for host in $(seq 150); do echo address add 198.18.9.$host/16 dev eth0; echo address add 2001:db8::9:$host/64 dev eth0 nodad; done | ip -batch -")?;
    let mut idle = Vec::new();
    for host in 1..=150 {
        for source in
            [client.addresses[0].to_string(), format!("198.18.9.{host}"), format!("2001:db8::9:{host}")]
        {
            let source: IpAddr = source.parse()?;
            let server = bed.server.address(Family::of(source)).context("no such family")?;
            idle.push(client.connect(Tcp, Some(SocketAddr::new(source, 0)), (server, SERVER_PORT))?);
        }
    }
    let stranger = Credentials { certificate: None, ..credentials(&bed.nodes[0])? };
    while_connected(&bed.lab.add_host("stranger")?, &stranger, 150, || {
        bed.apply("web: {ports: [80]}")?;
        bed.restart(&bed.nodes[0].clone(), Signal::KILL)?;
        bed.add_node()?;
        bed.await_sync()
    })?;
    let output = log(&bed.server);
    ensure!(!output.contains("Too many open files"), "{output}");
    assert_eq!(output.matches("closing some of the").count(), 2, "each pool warns once: {output}");
    Ok(())
}

/// More nodes connect at once than the server has handshake slots for, and each retries as an agent does.
fn many_nodes_behind_one_address_all_get_through(env: TestEnv) -> Result<()> {
    const NODES: u8 = 60;
    let mut bed = Bed::new(env, Setup { nodes: 0, ..PLAIN })?;
    let _server = with_few_descriptors(&mut bed)?;
    let token = bed.selvedge("token")?.parse::<Token>()?;
    let servers = vec![SocketAddr::new(bed.server.addresses[0], SERVER_PORT).into()];
    let node = async move |number: u8| {
        let mut own = Credentials::generate(servers, token.authority)?;
        for _ in 0..600 {
            let attempt = async {
                if own.certificate.is_none() {
                    let join = Join {
                        name: NodeName::new(format!("node{number}")),
                        signing_request: own.signing_request()?,
                        secret: Some(token.secret.clone()),
                        underlay: Underlay { address: [192, 0, 2, number].into(), mtu: 1500, direct: None },
                        subnets: Vec::new(),
                    };
                    own.certificate = Some(Client::connect(&own).await?.call(join).await?);
                }
                let client = Client::connect(&own).await?;
                anyhow::Ok((client.watch(None).await?, client))
            };
            if let Ok(connection) = attempt.await {
                return Ok(connection);
            }
            sleep(Duration::from_millis(50 + 3 * u64::from(number))).await;
        }
        anyhow::bail!("node {number} never got through")
    };
    bed.client.namespace.enter(|| {
        Builder::new_current_thread().enable_all().build()?.block_on(async {
            let nodes = JoinSet::from_iter((1..=NODES).map(|number| {
                let node = node.clone();
                async move { node(number).await }
            }));
            let connections = nodes.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
            for (_watch, client) in &connections {
                client.call(Ready {}).await?;
            }
            Ok(())
        })
    })
}

fn a_node_has_a_limited_number_of_watches_and_connections(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let _server = with_few_descriptors(&mut bed)?;
    let greedy = bed.nodes[0].clone();
    bed.stop(&greedy, Signal::TERM)?;
    let own = credentials(&greedy)?;
    connected(&greedy, &own, async |client| {
        let mut watches = Vec::new();
        for _ in 0..8 {
            watches.push(client.watch(None).await?);
        }
        ensure!(
            tokio::time::timeout(crate::bed::NO_REPLY_TIMEOUT, client.watch(None)).await.is_err(),
            "a ninth was served"
        );
        watches.pop();
        Ok(client.watch(None).await.map(drop)?)
    })?;
    while_connected(&greedy, &own, 130, || {
        bed.restart(&bed.nodes[1].clone(), Signal::KILL)?;
        bed.selvedge("delete node node0 --wait").map(drop)
    })
}

fn a_second_server_cannot_share_the_port(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 0, ..DUAL })?;
    let [v4, v6] = [0, 1].map(|index| SocketAddr::new(bed.server.addresses[index], SERVER_PORT));
    for address in ["0.0.0.0:7470".into(), "[::]:7470".into(), v4.to_string(), v6.to_string()] {
        let line = format!("server --listen {address} --state-dir {}", bed.server.path("second").display());
        fails_with(bed.selvedge(&line), "another process has that port")?;
    }
    Ok(())
}

/// This test waits for the idle timeouts, so it is one of the long tests.
pub fn idle_connections_are_closed(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let stranger = Credentials { certificate: None, ..credentials(&bed.nodes[0])? };
    let _silent = bed.client.connect(Tcp, None, (bed.server.addresses[0], SERVER_PORT))?;
    while_connected(&bed.client, &stranger, 3, || {
        assert_eq!(open_connections(&bed.server, &bed.client)?, 4);
        thread::sleep(Duration::from_secs(20));
        eventually(|| {
            ensure!(open_connections(&bed.server, &bed.client)? == 0, "some are still open");
            Ok(())
        })
    })?;
    assert!(!log(&bed.nodes[0]).contains("broke"), "a member that is as quiet keeps its connection");
    Ok(())
}
