//! An agent whose disk is full.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};
use rustix::{
    mount::{self, MountFlags, MountPropagationFlags},
    process::Signal,
    thread::{UnshareFlags, unshare_unsafe},
};
use selvedge_lab::{Host, Workload, eventually};
use selvedge_model::Protocol::Tcp;
use selvedge_workloads::{Interface, Reply, Request, socket};
use serde_json::json;

use crate::{
    PROGRAM, Test, TestEnv,
    bed::{Bed, Caller, PLAIN, PORTS, Setup, at, fails_with, status},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        the_agent_restarts_and_catches_up_when_there_is_room,
        a_cache_that_cannot_even_be_removed_is_not_served,
        the_plugin_is_installed_when_there_is_room,
    ]
}

/// Returns a bed without nodes, and a host that has a file system of its own at each of these directories.
fn host_with_disks(env: TestEnv, directories: &[&str]) -> Result<(Bed, Host)> {
    // SAFETY: the file descriptor table is not unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let mut bed = Bed::new(env, Setup { nodes: 0, ..PLAIN })?;
    let node = bed.lab.add_host("node")?;
    for directory in directories {
        fs::create_dir_all(node.path(directory))?;
        mount::mount("small", node.path(directory), "tmpfs", MountFlags::empty(), c"size=1m,mode=700")?;
    }
    bed.nodes.push(node.clone());
    Ok((bed, node))
}

/// Fills the directory's file system, and returns the filler file.
fn fill(node: &Host, directory: &str) -> Result<PathBuf> {
    let filler = node.path(directory).join("filler");
    node.shell(&format!("cat /dev/zero >>{} || true", filler.display()))?;
    Ok(filler)
}

fn await_problem(node: &Host, words: &str, is_reported: bool) -> Result<()> {
    eventually(|| {
        let problems = status(node)?["problems"].to_string();
        ensure!(problems.contains(words) == is_reported, "{problems}");
        Ok(())
    })
}

/// Polls a file. Unlike a status request, this does not wake the agent.
fn await_file(path: PathBuf, is_right: impl Fn(&str) -> bool) -> Result<()> {
    eventually(|| {
        ensure!(is_right(&String::from_utf8_lossy(&fs::read(&path)?)), "{} is out of date", path.display());
        Ok(())
    })
}

fn the_agent_restarts_and_catches_up_when_there_is_room(env: TestEnv) -> Result<()> {
    let (mut bed, node) = host_with_disks(env, &["state"])?;
    let server = bed.server.clone();
    bed.start(&node)?;
    let mut plugin = bed.plugin(0, "web", "SELVEDGE_SERVICE=web")?;
    plugin.configuration["runtimeConfig"] =
        json!({ "portMappings": [{ "hostPort": 18080, "containerPort": 80 }] });
    let _web = bed.await_known(Workload::start(plugin, &PORTS)?)?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    let has_latest_state = |bed: &Bed| {
        bed.client.tcp(at(&node.addresses, 8001))?;
        for closed in [8000, 18080] {
            ensure!(bed.client.is_refused(Tcp, at(&node.addresses, closed)), "port {closed} is open again");
        }
        Ok(())
    };

    // Closes a host port as Docker does, while the workload keeps running.
    await_file(node.path("state/ports.json"), |text| text.contains("8000"))?;
    let filler = fill(&node, "state")?;
    let interface = Interface { container: "web".into(), name: "eth0".into() };

    socket::call::<Reply>(&socket::path(&node.path("run")), &Request::Publish(interface, Vec::new()), None)??;
    await_problem(&node, "workloads.json: No space left", true)?;
    fails_with(bed.plugin(0, "more", "")?.run("ADD"), "No space left")?;

    let many = Vec::from_iter((0..200).map(|number| format!("s{number}: {{ports: [80]}}")));
    bed.apply(&format!(r#"{{web: {{ports: ["8001:80"]}}, {}}}"#, many.join(", ")))?;
    await_problem(&node, "cluster.cache: No space left", true)?;
    has_latest_state(&bed)?;

    fill(&node, "state")?;
    bed.restart(&node, Signal::KILL)?;
    has_latest_state(&bed)?;

    bed.stop(&server, Signal::TERM)?;
    fs::remove_file(filler)?;
    await_file(node.path("state/cluster.cache"), |text| text.contains("s199"))?;
    await_file(node.path("state/workloads.json"), |text| {
        text.contains("web:eth0") && !text.contains("18080")
    })?;
    await_file(node.path("state/ports.json"), |text| text.contains("8001"))?;
    await_problem(&node, "No space left", false)?;

    bed.stop(&node, Signal::KILL)?;
    fs::remove_dir_all(node.path("run"))?;
    bed.start(&node)?;
    has_latest_state(&bed)
}

fn a_cache_that_cannot_even_be_removed_is_not_served(env: TestEnv) -> Result<()> {
    let (mut bed, node) = host_with_disks(env, &["state"])?;
    let server = bed.server.clone();
    bed.start(&node)?;
    let _web = bed.workload(0, "web")?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    bed.stop(&node, Signal::TERM)?;
    mount::mount_remount(node.path("state"), MountFlags::RDONLY, "")?;
    bed.start(&node)?;
    bed.apply(r#"web: {ports: ["8001:80"]}"#)?;

    bed.stop(&server, Signal::TERM)?;
    bed.stop(&node, Signal::KILL)?;
    bed.lab.start_agent(&node, &[])?;
    let output = eventually(|| {
        let output = status(&node)?;
        ensure!(output["stale"].as_str().is_some_and(|error| error.contains("cannot reach")), "{output}");
        Ok(output)
    })?;
    assert!(output["revision"].is_null(), "{output}");
    assert!(bed.client.is_refused(Tcp, at(&node.addresses, 8000)));
    bed.client.tcp(at(&node.addresses, 8001)).map(drop)
}

fn the_plugin_is_installed_when_there_is_room(env: TestEnv) -> Result<()> {
    let (mut bed, node) = host_with_disks(env, &["bin", "cni"])?;
    let filler = fill(&node, "cni")?;
    bed.start(&node)?;
    await_problem(&node, "bin/selvedge: No space left", true)?;
    await_problem(&node, "10-selvedge.conflist: No space left", true)?;

    fs::remove_file(filler)?;
    let size = 2 * fs::metadata(PROGRAM)?.len();
    mount::mount_remount(node.path("bin"), MountFlags::empty(), format!("size={size}"))?;
    await_problem(&node, "No space left", false)?;
    assert!(node.path("netavark/selvedge").exists());
    let web = bed.workload(0, "web")?;
    node.tcp(at(&web.addresses, 80)).map(drop)
}
