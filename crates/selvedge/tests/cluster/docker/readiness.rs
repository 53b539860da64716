//! Which containers get connections, and when.

use anyhow::Result;
use selvedge_beds::swarm::{await_port, request};

use super::{await_state, hosts, serve};
use crate::{Test, TestEnv, load::Load};

const WEB: &str = "-l selvedge.service=web -l selvedge.ports=8000:80";

pub fn tests() -> Vec<Test> {
    crate::list![with super::NEEDS; readiness_follows_dockers_health_check, a_rollout_under_load_fails_no_request]
}

fn readiness_follows_dockers_health_check(env: TestEnv) -> Result<()> {
    let hosts = hosts(env, &["docker", "docker"])?;
    let ([one, two], client) = (&hosts.nodes[..], &hosts.client) else { unreachable!() };
    let expect = |name, state, responders: &[&str]| -> Result<()> {
        await_state(&hosts, name, state)?;
        hosts.nodes.iter().try_for_each(|node| await_port(client, node.port(8000), responders))
    };
    serve(one, "plain", WEB)?;
    serve(
        two,
        "checked",
        &format!("{WEB} --health-cmd '[ -e /well ]' --health-interval 300ms --health-retries 1"),
    )?;
    expect("checked", "down", &["plain"])?;
    two.run("docker exec checked busybox touch /well")?;
    expect("checked", "ready", &["checked", "plain"])?;
    one.run("docker pause plain")?;
    expect("plain", "down", &["checked"])?;
    one.run("docker unpause plain")?;
    two.run("docker exec checked busybox rm /well")?;
    expect("checked", "down", &["plain"])?;
    two.run("docker exec checked busybox touch /well")?;
    expect("checked", "ready", &["checked", "plain"])?;

    // The agent notices a dead container even while dockerd is frozen.
    one.run(
        "pid=$(docker inspect -f '{{.State.Pid}}' plain); kill -STOP $(cat /run/docker.pid); kill -KILL $pid",
    )?;
    expect("plain", "down", &["checked"])
}

fn a_rollout_under_load_fails_no_request(env: TestEnv) -> Result<()> {
    let hosts = hosts(env, &["docker", "docker", "podman-cni"])?;
    // The container starts listening only after a delay, and is killed without a grace period.
    let start = |number: usize, name: &str| {
        let node = &hosts.nodes[number];
        let flags = format!(
            "--network selvedge --name {name} --hostname {name} {WEB} -l selvedge.check=http/cgi-bin/who"
        );
        node.run(&format!("{} run -d {flags} busybox sh -c 'sleep 1; exec serve'", node.program))?;
        await_state(&hosts, name, "ready")
    };
    for number in 0..3 {
        start(number, &format!("old{number}"))?;
    }

    let client = &hosts.client.namespace;
    let mut load = hosts.nodes.iter().map(|node| node.port(8000)).fold(Load::default(), |load, to| {
        let from = client.clone();
        load.client(client, to, move || request(&from, to).map(drop))
    });
    for (number, node) in hosts.nodes.iter().enumerate() {
        load.await_calls(10)?;
        start(number, &format!("new{number}"))?;
        node.run(&format!("selvedge drain old{number} --wait && {} kill old{number}", node.program))?;
    }
    load.finish()?;
    await_port(&hosts.client, hosts.nodes[0].port(8000), &["new0", "new1", "new2"])
}
