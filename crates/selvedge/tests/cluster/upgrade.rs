//! The previous release beside this one. `scripts/test --full` builds it, and names it in `SELVEDGE_TEST_PREVIOUS`.

use std::{env, fs, os::unix::fs::symlink, path::Path};

use anyhow::{Context, Result};
use rustix::process::Signal;
use selvedge_lab::{Host, eventually};
use selvedge_model::{Family::V4, Protocol::Tcp};

use crate::{
    PROGRAM, Test, TestEnv,
    bed::{Bed, Caller, PLAIN, at, fails_with, names},
    load::Load,
};

/// The previous release would not enforce this.
const RESTRICTED: &str = "worker: {allow_to: []}";

pub fn tests() -> Vec<Test> {
    crate::list![the_server_first, the_agents_first]
}

fn the_server_first(env: TestEnv) -> Result<()> {
    upgrade(env, |bed| [&bed.server, &bed.nodes[0], &bed.nodes[1]])
}

fn the_agents_first(env: TestEnv) -> Result<()> {
    upgrade(env, |bed| [&bed.nodes[0], &bed.nodes[1], &bed.server])
}

/// Installs the binary that commands, plugins and daemons use from now on.
fn install(bed: &Bed, program: &Path) -> Result<()> {
    let installed = bed.lab.layout().program();
    symlink(program, installed.with_extension("new"))?;
    Ok(fs::rename(installed.with_extension("new"), installed)?)
}

fn upgrade(env: TestEnv, order: fn(&Bed) -> [&Host; 3]) -> Result<()> {
    let previous = env::var_os("SELVEDGE_TEST_PREVIOUS").context("SELVEDGE_TEST_PREVIOUS is not set")?;
    let releases = [Path::new(&previous), Path::new(PROGRAM)];
    let mut bed = Bed::running(releases[0], env, PLAIN)?;
    let (caller, _web) = (bed.workload(0, "caller")?, bed.workload(1, "web")?);
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    let mut load = Load::default()
        .calling(bed.client.netns(), Tcp, at(&bed.nodes[0].addresses, 8000))
        .holding(caller.netns(), (bed.virtual_address("web", V4)?, 80).into())?;

    let mut ports = 9000..;
    for host in order(&bed).map(Host::clone) {
        install(&bed, releases[1])?;
        fails_with(bed.apply(RESTRICTED), "too old")?;
        bed.restart(&host, Signal::TERM)?;
        for (release, port) in releases.into_iter().zip(&mut ports) {
            install(&bed, release)?;
            work(&mut bed, port)
                .with_context(|| format!("with {}, after {}", release.display(), host.name))?;
            load.await_calls(20)?;
        }
    }
    eventually(|| bed.apply(RESTRICTED))?;
    load.finish()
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
