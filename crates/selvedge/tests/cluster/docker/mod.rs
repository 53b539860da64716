//! A standalone cluster with real dockerds and real Podmans.

mod allow_lists;
mod example;
mod firewall;
pub mod isolation;
mod labels;
mod names;
mod network;
mod podman;
mod readiness;
mod restarts;

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use selvedge_beds::{Node, standalone::Hosts};
use selvedge_lab::{Lab, eventually};
use selvedge_model::Family::V4;
use serde_json::Value;

use crate::{PROGRAM, Test, TestEnv};

const NEEDS: &[&str] = &[
    "root",
    "/sys/fs/cgroup/memory",
    "/bin/busybox",
    "dockerd",
    "docker",
    "docker-compose",
    "podman",
    "musl-gcc",
    "dnsmasq",
    "dig",
    "nsenter",
];
const CREATE_NETWORK: &str = "docker network create -d selvedge --ipam-driver selvedge";
const NAME_SERVER: &str = "--dns 10.48.0.1 --dns-search selvedge.internal --dns-option ndots:1";

pub fn tests() -> Vec<Test> {
    let modules = [
        example::tests,
        network::tests,
        isolation::tests,
        labels::tests,
        firewall::tests,
        allow_lists::tests,
        names::tests,
        readiness::tests,
        restarts::tests,
        podman::tests,
    ];
    modules.into_iter().flat_map(|tests| tests()).collect()
}

fn bare_hosts(env: TestEnv, server_flags: &[&str], runtimes: &[&str]) -> Result<Hosts> {
    Hosts::new(Lab::new(env.sandbox, env.layout, PROGRAM.as_ref(), &[V4])?, server_flags, runtimes)
}

/// Starts one host for each runtime, each with a network named `selvedge`.
fn hosts(env: TestEnv, runtimes: &[&str]) -> Result<Hosts> {
    let hosts = bare_hosts(env, &[], runtimes)?;
    for (node, runtime) in hosts.nodes.iter().zip(runtimes) {
        match *runtime {
            "docker" => node.run(&format!("{CREATE_NETWORK} selvedge"))?,
            "podman-netavark" => node.run("podman network create -d selvedge selvedge")?,
            _ => eventually(|| node.run("podman network exists selvedge"))?,
        };
    }
    Ok(hosts)
}

/// Starts a web server that answers with `name`, and waits until it listens: `run -d` returns before that.
fn serve(node: &Node, name: &str, flags: &str) -> Result<()> {
    let program = node.program;
    node.run(&format!(
        "{program} run -d --network selvedge --name {name} --hostname {name} {flags} busybox serve"
    ))?;
    eventually(|| node.request_from(name, "127.0.0.1")).map(drop)
}

fn get(hosts: &Hosts, what: &str) -> Result<Value> {
    let printed = hosts.lab.server().selvedge(format!("get {what} -o json").split(' '), b"")?;
    Ok(serde_json::from_str(&printed)?)
}

/// Waits until the server lists the workload in this state and every node has applied that. Returns the workload's
/// first address.
fn await_state(hosts: &Hosts, name: &str, state: &str) -> Result<IpAddr> {
    let found = eventually(|| {
        let found = get(hosts, &format!("workloads {name}"))?["workloads"][0].take();
        ensure!(found["state"] == state, "{name} is not {state}: {found}");
        Ok(found)
    })?;
    apply(hosts, "{}")?;
    Ok(found["addresses"][0].as_str().context("it has no address")?.parse()?)
}

fn apply(hosts: &Hosts, services: &str) -> Result<()> {
    hosts
        .lab
        .server()
        .selvedge(["apply", "-f", "-", "--wait"], format!("services:\n  {services}").as_bytes())
        .map(drop)
}
