//! Backup and restore, and a server whose disk is full.

use std::{collections::BTreeSet, fs};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Daemon, Host, eventually};
use selvedge_model::{Family::V4, Protocol::Tcp};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, PLAIN, Setup, at, fails_with, status},
    list,
};

pub fn tests() -> Vec<Test> {
    list![
        restoring_an_old_backup_reallocates_nothing_that_is_in_use,
        an_old_copy_of_the_store_reallocates_nothing_that_is_in_use,
        a_full_disk_refuses_the_write_and_loses_nothing["mount"],
        state_files_are_written_once_a_full_disk_has_room["mount"],
    ]
}

/// Runs a shell line in which `selvedge` uses this host's directories.
pub fn script(host: &Host, line: &str) -> Result<String> {
    host.namespace.run(host.command("sh").args(["-c", line]), b"")
}

/// Writes a backup, and returns its path.
pub fn back_up(bed: &Bed) -> Result<String> {
    let file = bed.server.path("backup.json").display().to_string();
    bed.selvedge(&format!("backup {file}")).map(|_| file)
}

pub fn restore(bed: &Bed, file: &str, flags: &[&str]) -> Result<String> {
    let arguments = ["restore", file]
        .into_iter()
        .chain(flags.iter().copied())
        .chain(bed.store_flags.iter().map(String::as_str));
    bed.server.selvedge(arguments, b"")
}

fn restoring_an_old_backup_reallocates_nothing_that_is_in_use(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let server = bed.server.clone();
    let file = bed.server.path("backup.json").display().to_string();
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    assert!(bed.selvedge(&format!("backup {file}"))?.starts_with("saved 1 node and 1 service"));

    let later = bed.add_node()?;
    let web = bed.workload(1, "web")?;
    bed.apply("web: {ports: [\"8001:80\"]}\n  lost: {ports: [80]}")?;
    let lost = bed.virtual_address("lost", V4)?;
    bed.stop(&later, Signal::TERM)?;
    bed.stop(&server, Signal::TERM)?;
    fails_with(restore(&bed, &file, &[]), "add --force")?;
    restore(&bed, &file, &["--force"])?;
    bed.start(&server)?;

    // A new node and a new service are added before the node that is missing from the backup reconnects.
    bed.add_node()?;
    bed.apply("new: {ports: [80]}")?;
    assert_ne!(bed.virtual_address("new", V4)?, lost);
    bed.start(&later)?;
    eventually(|| bed.get("workloads web"))?;
    bed.await_sync()?;
    let subnets = bed
        .nodes
        .iter()
        .map(|node| Ok(status(node)?["subnets"].to_string()))
        .collect::<Result<BTreeSet<_>>>()?;
    assert_eq!(subnets.len(), 3);
    for node in &bed.nodes {
        assert_eq!(bed.client.tcp(at(&node.addresses, 8000))?.name, "web");
        assert!(bed.client.is_refused(Tcp, at(&node.addresses, 8001)));
        node.tcp(at(&web.addresses, 80))?;
    }

    for (content, error) in [
        ("{", "is damaged"),
        (r#"{"format": 2}"#, "format version 2"),
        (r#"{"format": 1, "records": {}}"#, "has no cluster"),
    ] {
        fs::write(&file, content)?;
        fails_with(restore(&bed, &file, &["--force"]), error)?;
    }
    Ok(())
}

fn an_old_copy_of_the_store_reallocates_nothing_that_is_in_use(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 0, ..PLAIN })?;
    let server = bed.server.clone();
    let (store, copy) = (server.path("state/store.redb"), server.path("copy"));
    bed.stop(&server, Signal::TERM)?;
    fs::copy(&store, &copy)?;
    bed.start(&server)?;
    let later = bed.add_node()?;
    bed.apply("lost: {ports: [80]}")?;
    let subnets = status(&later)?["subnets"].take();
    let address = bed.virtual_address("lost", V4)?;
    eventually(|| {
        ensure!(fs::read_to_string(server.path("state/cursors.json"))?.contains("10.48.0.0/16"));
        Ok(())
    })?;
    bed.stop(&later, Signal::TERM)?;
    bed.stop(&server, Signal::KILL)?;
    fs::copy(&copy, &store)?;
    bed.start(&server)?;

    let new = bed.add_node()?;
    bed.apply("new: {ports: [80]}")?;
    assert_ne!(status(&new)?["subnets"], subnets);
    assert_ne!(bed.virtual_address("new", V4)?, address);
    Ok(())
}

fn a_full_disk_refuses_the_write_and_loses_nothing(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let server = bed.server.clone();
    let disk = bed.server.path("state").display().to_string();
    bed.stop(&server, Signal::TERM)?;
    server.shell(&format!("mv {disk} {disk}.old; mkdir {disk}; mount -t tmpfs -o size=8m,mode=700 small {disk}; cp -a {disk}.old/* {disk}"))?;
    bed.start(&server)?;
    let _web = bed.workload(0, "web")?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;

    server.shell(&format!("cat /dev/zero >{disk}/filler || true"))?;
    let backends =
        Vec::from_iter((0..20_000).map(|number| format!("198.19.{}.{}", number / 250, 1 + number % 250)))
            .join(",");
    let big = format!("big: {{ports: [80], backends: [{backends}]}}\n  web: {{ports: [\"8001:80\"]}}");
    for restarts in [false, true] {
        fails_with(bed.apply(&big), "No space left")?;
        if restarts {
            bed.restart(&server, Signal::KILL)?;
        }
        assert_eq!(Vec::from_iter(bed.get("services")?["services"].as_object().unwrap().keys()), ["web"]);
        bed.await_sync()?;
        bed.client.tcp(at(&bed.nodes[0].addresses, 8000))?;
    }
    fails_with(bed.apply(&big), "No space left")?;
    fs::remove_file(format!("{disk}/filler"))?;
    bed.apply(&big)?;
    bed.client.tcp(at(&bed.nodes[0].addresses, 8001)).map(drop)
}

/// The store is on another disk, so writes to it keep succeeding.
fn state_files_are_written_once_a_full_disk_has_room(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let server = bed.server.clone();
    let disk = bed.server.path("state").display().to_string();
    bed.stop(&server, Signal::TERM)?;
    server.shell(&format!(
        "mv {disk} {disk}.old; mkdir {disk}; mount -t tmpfs -o size=1m,mode=700 small {disk}"
    ))?;
    server.shell(&format!(
        "cp -a {disk}.old/*.json {disk}.old/token {disk}; cat /dev/zero >{disk}/filler || true"
    ))?;

    // The server's log is on the full disk too. `--advertise` means that admin.json has to be rewritten.
    let line =
        format!("exec selvedge server --store {disk}.old/store.redb --advertise moved >{disk}/log 2>&1");
    let _server = Daemon::start(&server, server.command("sh").args(["-c", &line]), "log")?;
    eventually(|| bed.await_sync())?;
    let token = bed.selvedge("token --rotate")?;
    bed.selvedge("delete node node0")?;
    let current = || -> Result<[bool; 3]> {
        let has = |name: &str, text: &str| {
            fs::read_to_string(format!("{disk}/{name}")).map(|all| all.contains(text))
        };
        Ok([has("token", &token)?, has("admin.json", "moved")?, has("revocations.json", "node0")?])
    };
    assert_eq!(current()?, [false; 3]);
    fs::remove_file(format!("{disk}/filler"))?;
    eventually(|| {
        ensure!(current()? == [true; 3]);
        Ok(())
    })
}
