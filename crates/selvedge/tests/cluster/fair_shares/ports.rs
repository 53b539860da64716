//! No other process can share the agent's ports, or gain anything by binding them while the agent is down.

use std::{
    fs, io,
    net::{SocketAddr, TcpListener, UdpSocket},
    os::unix::fs::PermissionsExt,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    process::Signal,
    thread::{self, Gid, Uid},
};
use selvedge_beds::http_get;
use selvedge_lab::{Daemon, Host, eventually};
use selvedge_model::{DNS_PORT, HINT_PORT, MESH_PORT};
use socket2::{Domain, SockAddr, Socket, Type};

use super::ONE_NODE;
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, NO_REPLY_TIMEOUT, Setup, fails_with, localhost, log, status},
    list,
    names::{dig, resolver::question},
};

pub fn tests() -> Vec<Test> {
    list![
        no_port_is_shared_by_accident,
        another_user_gains_nothing_while_the_agent_is_away["root", "dig"],
        another_user_cannot_lock_the_agents_directory["root"],
    ]
}

const METRICS: &[&str] = &["--metrics-address", "127.0.0.1:7476"];
const GATEWAY: [u8; 4] = [10, 32, 0, 1];

/// Runs `work` on a thread of the user `nobody`.
fn as_nobody<T: Send>(host: &Host, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    host.namespace.enter(|| {
        thread::set_thread_groups(&[])?;
        thread::set_thread_gid(Gid::from_raw(65534))?;
        thread::set_thread_uid(Uid::from_raw(65534))?;
        work()
    })
}

/// Binds with both of the options that let sockets share a port.
fn bind_shared(kind: Type, address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, kind, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

fn await_exclusive(node: &Host) -> Result<()> {
    let gateway = |port| SocketAddr::from((GATEWAY, port));
    for (kind, address) in [
        (Type::DGRAM, gateway(DNS_PORT)),
        (Type::STREAM, gateway(DNS_PORT)),
        (Type::DGRAM, gateway(HINT_PORT)),
        (Type::STREAM, gateway(MESH_PORT)),
        (Type::STREAM, localhost(7476)),
    ] {
        let join = || Ok(node.namespace.enter(|| bind_shared(kind, address))?);
        eventually(|| fails_with(join(), "Address already in use")).with_context(|| address.to_string())?;
    }
    Ok(())
}

fn no_port_is_shared_by_accident(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { server: METRICS, agent: METRICS, ..ONE_NODE })?;
    await_exclusive(&bed.nodes[0])?;
    for (host, command) in [(&bed.server, "agent"), (&bed.nodes[0], "server")] {
        let mut second = host.command(host.program());
        second.arg(command).args(METRICS).env("SELVEDGE_STATE_DIR", host.path("second"));
        let mut second = Daemon::start(host, &mut second, "second.log")?;
        assert!(!second.await_end()?.success());
        assert!(second.output().contains("give each its own --metrics-address"), "{}", second.output());
    }
    Ok(())
}

fn another_user_gains_nothing_while_the_agent_is_away(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { agent: METRICS, ..ONE_NODE })?;
    let node = bed.nodes[0].clone();
    let web = bed.workload(0, "web")?;
    bed.stop(&node, Signal::KILL)?;
    let (names, others) = as_nobody(&node, || {
        // The squatter on the instance lock accepts no connections, and its backlog is full.
        let name = SockAddr::unix("\0selvedge-agent")?;
        let [lock, caller] = [(); 2].map(|()| Socket::new(Domain::UNIX, Type::STREAM, None).unwrap());
        lock.bind(&name).and_then(|()| lock.listen(0)).and_then(|()| caller.connect(&name))?;
        let hints = bind_shared(Type::DGRAM, (GATEWAY, HINT_PORT).into())?;
        let listeners = [TcpListener::bind(("0.0.0.0", MESH_PORT))?, TcpListener::bind(localhost(7476))?];
        Ok((UdpSocket::bind(SocketAddr::from((GATEWAY, DNS_PORT)))?, (lock, caller, hints, listeners)))
    })?;

    // A forged DNS response must not reach the workload.
    let asker = web.netns().enter(|| UdpSocket::bind("0.0.0.0:0"))?;
    asker.send_to(&question(1, "web"), "10.48.0.1:53")?;
    for socket in [&names, &asker] {
        socket.set_read_timeout(Some(NO_REPLY_TIMEOUT))?;
    }
    _ = names.recv_from(&mut [0; 512]).and_then(|(_, client)| names.send_to(b"forged", client));
    ensure!(asker.recv(&mut [0; 512]).is_err(), "another user's process answered for the name server");

    bed.start(&node)?;
    assert_eq!(dig(&web, "web")?, [web.addresses[0].to_string()]);
    assert!(status(&node)?["problems"].to_string().contains("cannot listen on port 7472"));
    assert!(log(&node).contains("until another user's process frees that port"));

    drop((names, others));
    eventually(|| {
        let problems = status(&node)?["problems"].to_string();
        ensure!(problems == "[]" && node.proc_net("unix")?.contains("@selvedge-agent"), "{problems}");
        Ok(http_get(&node.namespace, localhost(7476), "/metrics")?)
    })?;
    assert_eq!(dig(&web, "web")?, [web.addresses[0].to_string()]);
    await_exclusive(&node)
}

fn another_user_cannot_lock_the_agents_directory(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 0, ..ONE_NODE })?;
    let node = bed.lab.add_host("node")?;
    let parent = tempfile::tempdir()?;
    // Creates the directory with the mode that the kubelet gives it.
    let directory = parent.path().join("selvedge");
    fs::create_dir(&directory)?;
    for path in [parent.path(), &directory] {
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
    }
    let open = || as_nobody(&node, || fs::File::open(&directory));
    open()?;
    bed.lab.start_agent(&node, &["--run-dir", directory.to_str().context("the path is not UTF-8")?])?;
    bed.lab.await_agent(&node)?;
    fails_with(open().map_err(Into::into), "Permission denied")
}
