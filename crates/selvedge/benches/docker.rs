//! Measures the Docker figures of `docs/performance.md`, on real dockerds.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use selvedge_beds::{
    Node,
    standalone::Hosts,
    swarm::{await_port, request},
};
use selvedge_lab::{DEADLINE, Lab, Layout, Sandbox};
use selvedge_model::Family::V4;

const ROUNDS: usize = 15;
const WEB: &str = "--network selvedge -l selvedge.service=web -l selvedge.ports=8000:80";

fn main() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let program = env!("CARGO_BIN_EXE_selvedge").as_ref();
    let lab = Lab::new(Sandbox::enter()?, Layout(directory.path().into()), program, &[V4])?;
    let hosts = Hosts::new(lab, &[], &["docker", "docker"])?;
    let [one, two] = &hosts.nodes[..] else { unreachable!() };
    for node in [one, two] {
        node.run("docker network create -d selvedge --ipam-driver selvedge selvedge")?;
    }
    // The spare container is drained, so it gets connections only from a node that has no other backend.
    two.run(&format!("docker run -d --name spare --hostname spare {WEB} busybox serve"))?;
    await_port(&hosts.client, one.port(8000), &["spare"])?;
    two.run("selvedge drain spare")?;

    let mut times: [Vec<Duration>; 4] = Default::default();
    for _ in 0..ROUNDS {
        one.run(&format!("docker run -d --name web --hostname web {WEB} busybox serve"))?;
        await_port(&hosts.client, two.port(8000), &["web"])?;
        times[0].push(time(two, "selvedge drain spare --wait")?);
        times[1].push(failover_time(&hosts)?);
        one.run("docker rm -f web")?;
        times[2].push(time(one, "docker run --rm --network selvedge busybox hostname")?);
        times[3].push(time(one, "docker run --rm --network bridge busybox hostname")?);
    }
    for (what, mut times) in
        ["drain --wait", "failover", "run, selvedge", "run, bridge"].into_iter().zip(times)
    {
        times.sort();
        println!("{what:14} median {:>7.0?}  slowest {:>7.0?}", times[ROUNDS / 2], times[ROUNDS - 1]);
    }
    Ok(())
}

fn time(node: &Node, line: &str) -> Result<Duration> {
    let start = Instant::now();
    node.run(line).map(|_| start.elapsed())
}

fn failover_time(hosts: &Hosts) -> Result<Duration> {
    let pid = hosts.nodes[0].run("docker inspect -f '{{.State.Pid}}' web")?;
    let start = Instant::now();
    hosts.nodes[0].run(&format!("kill -KILL {pid}"))?;
    for node in &hosts.nodes {
        while !request(&hosts.client.namespace, node.port(8000)).is_ok_and(|(name, _)| name == "spare") {
            ensure!(start.elapsed() < DEADLINE, "the killed container never left rotation");
        }
    }
    Ok(start.elapsed())
}
