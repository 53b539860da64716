//! The previous release beside this one. `scripts/test --full` builds it, and names it in `SELVEDGE_TEST_PREVIOUS`.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::process::Signal;
use selvedge_beds::{
    standalone::{Hosts, await_agent},
    swarm::request,
};
use selvedge_lab::{Host, Lab, eventually};
use selvedge_model::{Family::V4, Protocol::Tcp};

use crate::{
    PROGRAM, Test, TestEnv,
    bed::{Bed, Caller, PLAIN, at, fails_with, log, names},
    docker::isolation::{server_on, start},
    load::Load,
};

/// The previous release would not enforce this.
const RESTRICTED: &str = "worker: {allow_to: []}";

pub fn tests() -> Vec<Test> {
    crate::list![the_server_first, the_agents_first, existing_docker_networks_are_the_default_network["root", "dockerd", "docker", "musl-gcc"]]
}

fn the_server_first(env: TestEnv) -> Result<()> {
    upgrade(env, |bed| [&bed.server, &bed.nodes[0], &bed.nodes[1]])
}

fn the_agents_first(env: TestEnv) -> Result<()> {
    upgrade(env, |bed| [&bed.nodes[0], &bed.nodes[1], &bed.server])
}

/// Installs the binary that commands, plugins and daemons use from now on.
pub fn install(lab: &Lab, program: &Path) -> Result<()> {
    let installed = lab.layout().program();
    symlink(program, installed.with_extension("new"))?;
    Ok(fs::rename(installed.with_extension("new"), installed)?)
}

pub fn previous() -> Result<PathBuf> {
    Ok(env::var_os("SELVEDGE_TEST_PREVIOUS").context("SELVEDGE_TEST_PREVIOUS is not set")?.into())
}

fn upgrade(env: TestEnv, order: fn(&Bed) -> [&Host; 3]) -> Result<()> {
    let previous = previous()?;
    let releases = [&previous, Path::new(PROGRAM)];
    let mut bed = Bed::running(releases[0], env, PLAIN)?;
    let (caller, _web) = (bed.workload(0, "caller")?, bed.workload(1, "web")?);
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    let mut load = Load::default()
        .calling(bed.client.netns(), Tcp, at(&bed.nodes[0].addresses, 8000))
        .holding(caller.netns(), (bed.virtual_address("web", V4)?, 80).into())?;

    let mut ports = 9000..;
    for (step, host) in order(&bed).map(Host::clone).into_iter().enumerate() {
        install(&bed.lab, releases[1])?;
        fails_with(bed.apply(RESTRICTED), "too old")?;
        // In either order, the first node's agent is new before the last step.
        if step == 2 {
            fails_with(bed.plugin_on("back", 0, "db")?.run("ADD"), "too old")?;
        }
        if host.name == bed.server.name {
            fails_with(bed.apply_with("web: {ports: [80]}", "--prune"), "too old for --prune")?;
        }
        bed.restart(&host, Signal::TERM)?;
        for (release, port) in releases.into_iter().zip(&mut ports) {
            install(&bed.lab, release)?;
            work(&mut bed, port)
                .with_context(|| format!("with {}, after {}", release.display(), host.name))?;
            load.await_calls(20)?;
        }
    }
    eventually(|| bed.apply(RESTRICTED))?;
    load.finish()?;

    // An agent that would put the workload on the default network does not start, and its table stays.
    let db = eventually(|| bed.attach(bed.plugin_on("back", 1, "db")?))?;
    let node = bed.nodes[1].clone();
    bed.stop(&node, Signal::TERM)?;
    install(&bed.lab, releases[0])?;
    bed.lab.start_agent(&node, &[])?;
    assert!(!bed.lab.await_end(&node)?.success() && log(&node).contains("run the newer release"));
    assert!(caller.times_out(Tcp, at(&db.addresses, 80)));
    Ok(())
}

fn existing_docker_networks_are_the_default_network(env: TestEnv) -> Result<()> {
    let create = "docker network create -d selvedge --ipam-driver selvedge";
    let lab = Lab::new(env.sandbox, env.layout, &previous()?, &[V4])?;
    let mut hosts = Hosts::new(lab, &[], &["docker", "docker"])?;
    hosts.nodes[0].run(&format!("{create} shop"))?;
    start(&hosts.nodes[0], "old", &["shop"], "busybox serve")?;

    install(&hosts.lab, PROGRAM.as_ref())?;
    let server = hosts.lab.server().clone();
    hosts.lab.signal(&server, Signal::TERM)?;
    hosts.lab.await_end(&server)?;
    hosts.lab.start_server(&[])?;
    for node in &mut hosts.nodes {
        node.stop_agent("TERM")?;
        node.start_agent("")?;
        await_agent(node)?;
    }
    let [one, two] = &hosts.nodes[..] else { unreachable!() };
    two.run(&format!("{create} selvedge; {create} shop; {create} back"))?;
    start(one, "later", &["shop"], "busybox serve")?;
    for network in ["selvedge", "shop", "back"] {
        start(two, network, &[network], "busybox serve")?;
    }
    for name in ["old", "later"] {
        let address = server_on(one, name, "shop")?;
        eventually(|| Ok(request(&two.namespace_of("selvedge")?, address)?))?;
        assert!(two.namespace_of("shop")?.times_out(Tcp, address));
    }
    one.await_status("its network \"shop\" is the default network")?;

    one.run(&format!("{create} back; docker network connect back old"))?;
    assert_eq!(request(&two.namespace_of("back")?, server_on(one, "old", "back")?)?.0, "old");
    assert_eq!(request(&one.namespace_of("old")?, server_on(two, "selvedge", "selvedge")?)?.0, "selvedge");
    Ok(())
}

/// Exercises the cluster: a node joins, a service gets three workloads, and these are drained, removed and deleted with
/// their node.
fn work(bed: &mut Bed, port: u16) -> Result<()> {
    let joined = bed.add_node()?;
    let [first, second, third] = [0, 1, 2].map(|number| format!("s{port}-{number}"));
    let workloads = [bed.workload(0, &first)?, bed.workload(1, &second)?, bed.workload(2, &third)?];
    bed.apply(&format!(r#"s{port}: {{ports: ["{port}:80"]}}"#))?;
    for node in &bed.nodes {
        assert_eq!(bed.client.responders(at(&node.addresses, port))?, names([&first, &second, &third]));
    }

    let [_drained, removed, _stays] = workloads;
    bed.selvedge(&format!("drain {first} --wait"))?;
    bed.remove(removed)?;
    for node in &bed.nodes {
        assert_eq!(bed.client.responders(at(&node.addresses, port))?, names([&third]));
        node.selvedge(["status"], b"")?;
    }

    bed.selvedge(&format!("delete node {}", joined.name))?;
    bed.lab.await_end(&joined)?;
    bed.nodes.pop();
    bed.await_sync()
}
