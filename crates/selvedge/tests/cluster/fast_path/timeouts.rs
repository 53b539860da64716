//! Conntrack's entries live and end as they would on the slow path, although it misses most packets.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use selvedge_lab::{Host, eventually};
use selvedge_model::{Family::V4, Protocol::Tcp};
use socket2::SockRef;

use super::{
    Pair, await_fast,
    flow::{PORT, Stream},
};
use crate::{
    Test, TestEnv,
    bed::{Caller, PLAIN},
};

pub fn tests() -> Vec<Test> {
    crate::list![with &["root", "conntrack", "ip", "nft"];
        a_busy_flow_outlives_its_timeout,
        an_idle_connection_keeps_its_long_timeout_and_a_dead_one_does_not,
        a_connection_from_the_port_of_one_that_was_reset_is_balanced_anew,
        an_idle_connection_keeps_its_long_timeout_after_the_fast_path_is_turned_off,
    ]
}

/// The state of the connection's entry, and the seconds that it has left.
fn entry(node: &Host, client: SocketAddr) -> Result<(String, u64)> {
    let line = node.shell(&format!("conntrack -L -p tcp --sport {} 2>/dev/null", client.port()))?;
    let words = Vec::from_iter(line.split_whitespace());
    Ok((words.get(3).context("it has no entry")?.to_string(), words[2].parse()?))
}

fn await_entries(nodes: &[Host], stream: &Stream, state: &str, is_right: impl Fn(u64) -> bool) -> Result<()> {
    nodes.iter().try_for_each(|node| {
        eventually(|| {
            let found = entry(node, stream.client.local_addr()?)?;
            ensure!(
                found.0 == state && is_right(found.1),
                "{} has {found:?}, and {state} was expected",
                node.name
            );
            Ok(())
        })
    })
}

fn a_busy_flow_outlives_its_timeout(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    let flow = pair.datagrams(V4)?;
    for node in &pair.bed.nodes {
        // The flow could not start again.
        node.shell(
            "cd /proc/sys/net/netfilter; echo 3 | tee nf_conntrack_udp_timeout nf_conntrack_udp_timeout_stream
             nft 'table inet t { chain c { type filter hook forward priority 0; ct state new drop; }; }'",
        )?;
    }
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(4) {
        flow.round_trip()?;
        thread::sleep(Duration::from_millis(20));
    }
    await_fast(&pair.bed.nodes, || flow.round_trip())
}

fn an_idle_connection_keeps_its_long_timeout_and_a_dead_one_does_not(env: TestEnv) -> Result<()> {
    const UNACKNOWLEDGED: u64 = 300;
    let is_long = |seconds| seconds > 10 * UNACKNOWLEDGED;
    let pair = Pair::new(env, PLAIN)?;
    let nodes = &pair.bed.nodes;
    let stream = pair.stream(V4)?;
    // Conntrack sees data whose acknowledgement goes fast: a first long packet, and packets after a pause.
    for pause in [0, 0, 1100] {
        thread::sleep(Duration::from_millis(pause));
        stream.exchange(&vec![0; 200_000])?;
        thread::sleep(Duration::from_millis(100));
        await_entries(nodes, &stream, "ESTABLISHED", is_long)?;
    }
    stream.client.shutdown(Shutdown::Write)?;
    (&stream.server).write_all(b"more")?;
    (&stream.client).read_exact(&mut [0; 4])?;
    await_entries(nodes, &stream, "CLOSE_WAIT", is_long)?;
    stream.server.shutdown(Shutdown::Write)?;
    await_entries(nodes, &stream, "TIME_WAIT", |seconds| seconds <= 120)?;

    // The server vanishes while the client has data to send.
    let stream = pair.stream(V4)?;
    pair.web.shell("ip route del default")?;
    (&stream.client).write_all(b"anyone?")?;
    await_entries(nodes, &stream, "ESTABLISHED", |seconds| seconds <= UNACKNOWLEDGED)
}

fn a_connection_from_the_port_of_one_that_was_reset_is_balanced_anew(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    let Pair { bed, caller, .. } = &pair;
    let stream = pair.stream(V4)?;
    let (from, service) = (stream.client.local_addr()?, stream.client.peer_addr()?);
    let successor = bed.workload(1, "web-2")?;
    let listener = successor.netns().enter(|| TcpListener::bind(("0.0.0.0", PORT)))?;
    bed.selvedge("drain web")?;
    bed.await_sync()?;

    await_fast(&bed.nodes, || stream.round_trip())?;
    SockRef::from(&stream.client).set_linger(Some(Duration::ZERO))?;
    drop(stream);
    for node in &bed.nodes {
        let (_, seconds) = entry(node, from)?;
        ensure!(seconds <= 10, "{} keeps the entry for {seconds} s", node.name);
    }
    // The old backend no longer listens, and would refuse it.
    let _connection = caller.connect(Tcp, Some(from), service)?;
    assert_eq!(listener.accept()?.1, from);
    Ok(())
}

fn an_idle_connection_keeps_its_long_timeout_after_the_fast_path_is_turned_off(env: TestEnv) -> Result<()> {
    let mut pair = Pair::new(env, PLAIN)?;
    let nodes = pair.bed.nodes.clone();
    let stream = pair.stream(V4)?;
    stream.exchange(&vec![0; 4 << 20])?;
    for node in &nodes {
        pair.bed.stop(node, rustix::process::Signal::TERM)?;
        pair.bed.lab.start_agent(node, &["--fast-path", "off"])?;
        super::await_status(node, "--fast-path is off")?;
    }
    stream.round_trip()?;
    thread::sleep(Duration::from_millis(100));
    await_entries(&nodes, &stream, "ESTABLISHED", |seconds| seconds > 3000)
}

/// Past 2 GiB, a sequence number counts as older than the last that conntrack saw.
pub fn a_reset_arrives_after_gigabytes(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    let Stream { client, mut server } = pair.stream(V4)?;
    let chunk = vec![0; 1 << 20];
    thread::scope(|scope| {
        let sent = scope.spawn(|| (0..3072).try_for_each(|_| (&client).write_all(&chunk)));
        let mut buffer = chunk.clone();
        (0..3072).try_for_each(|_| server.read_exact(&mut buffer)).and(sent.join().unwrap())
    })?;
    SockRef::from(&client).set_linger(Some(Duration::ZERO))?;
    drop(client);
    assert_eq!(server.read(&mut [0]).map_err(|error| error.kind()), Err(std::io::ErrorKind::ConnectionReset));
    Ok(())
}
