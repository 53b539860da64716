//! The labels `selvedge.allow-from` and `selvedge.allow-to`.

use std::net::IpAddr;

use anyhow::{Context, Result};
use rustix::process::Signal;
use selvedge_beds::{Node, standalone::await_agent};
use selvedge_model::Protocol::Tcp;

use super::{await_state, hosts, serve};
use crate::{Test, TestEnv, bed::Caller};

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS; labels_hold_from_a_containers_first_packet]
}

/// Runs a container whose first act is one request. If that gets a response in time, returns its TCP counters.
fn first_request(node: &Node, flags: &str, to: IpAddr, seconds: u8) -> Result<String> {
    let request = format!("busybox timeout {seconds} wget -q -O /tmp/response http://{to}/cgi-bin/who");
    let script = format!("{request} && busybox grep ^Tcp: /proc/net/snmp; true");
    node.run(&format!("{} run --rm --network selvedge {flags} busybox sh -c '{script}'", node.program))
}

fn is_denied(node: &Node, flags: &str, to: IpAddr) -> Result<bool> {
    Ok(first_request(node, flags, to, 1)?.is_empty())
}

fn needs_one_syn(node: &Node, flags: &str, to: IpAddr) -> Result<bool> {
    let printed = first_request(node, flags, to, 10)?;
    let (names, values) = printed.split_once('\n').context("it got no response")?;
    Ok(names.split(' ').zip(values.split(' ')).any(|counter| counter == ("RetransSegs", "0")))
}

fn labels_hold_from_a_containers_first_packet(env: TestEnv) -> Result<()> {
    let mut hosts = hosts(env, &["docker", "docker", "podman-netavark"])?;
    let [one, two, podman] = &hosts.nodes[..] else { unreachable!() };
    serve(two, "open", "")?;
    let open = await_state(&hosts, "open", "ready")?;
    for node in [one, podman] {
        assert!(is_denied(node, "-l selvedge.allow-to=none", open)?, "{} leaked", node.program);
    }

    let compose =
        |service: &str| format!("-l com.docker.compose.project=shop -l com.docker.compose.service={service}");
    serve(two, "db", &format!("{} -l selvedge.allow-from=web", compose("db")))?;
    let db = await_state(&hosts, "db", "ready")?;
    let one_off = format!("{} -l com.docker.compose.oneoff=True -l selvedge.allow-to=db:80", compose("web"));
    for node in [one, podman] {
        assert!(needs_one_syn(node, &one_off, db)?, "{} lost an allowed container's first SYN", node.program);
    }
    assert!(is_denied(one, "-l selvedge.service=web", db)?, "it is not the project's web");

    let server = hosts.lab.server().clone();
    hosts.lab.signal(&server, Signal::TERM)?;
    hosts.lab.await_end(&server)?;
    assert!(is_denied(one, "-l selvege.allow-to=0.0.0.0/0", open)?, "a misspelt label left it open");
    assert!(needs_one_syn(one, "", open)?);

    // An agent that cannot ask Docker neither opens nor closes the containers that it knew.
    let stranger = two.namespace_of("open")?;
    let two = &mut hosts.nodes[1];
    two.stop_agent("KILL")?;
    two.start_agent("--docker-socket /run/missing.sock")?;
    hosts.lab.start_server(&[])?;
    for node in &hosts.nodes {
        await_agent(node)?;
    }
    assert!(stranger.times_out(Tcp, (db, 80)));
    assert!(needs_one_syn(&hosts.nodes[0], &one_off, db)?);
    Ok(())
}
