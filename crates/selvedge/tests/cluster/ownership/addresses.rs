//! Quarantine: a removed workload's address is not reused while other nodes may not know of the removal.

use std::{collections::HashSet, net::IpAddr};

use anyhow::{Context, Result};
use rustix::process::Signal;
use selvedge_lab::{Host, Plugin, Workload, eventually};
use selvedge_workloads::{Reply, Request, socket};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, Setup, at, fails_with, status},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        an_address_is_quarantined_while_the_server_is_down["ip"],
        an_address_is_quarantined_while_another_nodes_agent_is_down["ip"],
        an_address_is_quarantined_until_a_partitioned_node_is_deleted["ip"],
    ]
}

/// Attaches and removes workloads one after the other, and returns the addresses that they had.
pub fn cycle(count: usize, plugin: impl Fn(&str) -> Result<Plugin>) -> Result<HashSet<IpAddr>> {
    let mut given = HashSet::new();
    for number in 0..count {
        let workload = Workload::start(plugin(&format!("job-{number}"))?, &[])?;
        given.extend(&workload.addresses);
        workload.stop()?;
    }
    Ok(given)
}

/// Requests an address as Docker's driver does. Unlike the plugin, this does not wait for one to become free.
pub fn reserve(node: &Host) -> Result<IpAddr> {
    let reply: Reply = socket::call(&socket::path(&node.path("run")), &Request::Reserve, None)?;
    Ok(reply?.context("the answer is empty")?.addresses[0].0)
}

/// Leaves node 0 only the addresses from .2 to .7, since an address that has a route counts as in use.
fn shrink_subnet(bed: &Bed) -> Result<()> {
    let subnets = status(&bed.nodes[0])?["subnets"].take();
    let prefix =
        subnets[0].as_str().and_then(|subnet| subnet.strip_suffix("0/24")).context("it has no /24")?;
    for part in ["8/29", "16/28", "32/27", "64/26", "128/25"] {
        bed.nodes[0].shell(&format!("ip route add {prefix}{part} dev eth0"))?;
    }
    Ok(())
}

/// Cycles twice through the six available addresses.
fn churn(bed: &Bed) -> Result<HashSet<IpAddr>> {
    cycle(12, |name| bed.plugin(0, name, "SELVEDGE_SERVICE=batch"))
}

fn fill(bed: &Bed, count: usize) -> Result<Vec<Workload>> {
    (0..count).map(|number| Workload::start(bed.plugin(0, &format!("filler-{number}"), "")?, &[])).collect()
}

fn an_address_is_quarantined_while_the_server_is_down(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, DUAL)?;
    let server = bed.server.clone();
    let node = bed.nodes[0].clone();
    shrink_subnet(&bed)?;
    let pay = bed.workload(0, "pay")?;
    let old = HashSet::from_iter(pay.addresses.clone());
    bed.stop(&server, Signal::KILL)?;
    pay.stop()?;
    assert!(churn(&bed)?.is_disjoint(&old));

    // The cache still lists the workload, so the node knows even without its own file.
    bed.stop(&node, Signal::TERM)?;
    selvedge_files::remove(&node.path("state/workloads.json"))?;
    bed.start(&node)?;
    assert!(churn(&bed)?.is_disjoint(&old));
    let _rest = fill(&bed, 5)?;
    fails_with(reserve(&node), "the server has not confirmed")?;

    bed.start(&server)?;
    assert!(old.contains(&eventually(|| reserve(&node))?));
    Ok(())
}

fn an_address_is_quarantined_while_another_nodes_agent_is_down(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let (node, other) = (bed.nodes[0].clone(), bed.nodes[1].clone());
    shrink_subnet(&bed)?;
    let pay = bed.workload(0, "pay")?;
    let old = pay.addresses[0];
    bed.apply(r#"pay: {ports: ["8000:80"]}"#)?;
    bed.stop(&other, Signal::KILL)?;
    pay.stop()?;
    eventually(|| fails_with(bed.get("workloads pay"), "there is no workload"))?;

    // Neither the store nor the cache lists the workload any longer. Addresses that the other node never learned of are
    // reused.
    bed.restart(&node, Signal::KILL)?;
    for number in 0..7 {
        let name = format!("batch-{number}");
        let passing = Workload::start(bed.plugin(0, &name, "SELVEDGE_SERVICE=batch")?, &[])?;
        assert_ne!(passing.addresses[0], old);
        eventually(|| bed.get(&format!("workloads {name}")))?;
        passing.stop()?;
    }
    let _rest = fill(&bed, 5)?;
    eventually(|| fails_with(reserve(&node), "node \"node1\" is not connected to the server"))?;

    bed.start(&other)?;
    let heir = bed.workload(0, "heir")?;
    assert_eq!(heir.addresses[0], old);
    assert!(bed.client.is_refused(selvedge_model::Protocol::Tcp, at(&other.addresses, 8000)));
    Ok(())
}

fn an_address_is_quarantined_until_a_partitioned_node_is_deleted(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { agent: &["--probe-rate", "0"], ..PLAIN })?;
    let (node, other) = (bed.nodes[0].clone(), bed.nodes[1].clone());
    shrink_subnet(&bed)?;
    let pay = bed.workload(0, "pay")?;
    let _rest = fill(&bed, 5)?;
    let old = pay.addresses[0];
    bed.lab.set_connected(&other, false)?;
    pay.stop()?;
    eventually(|| fails_with(reserve(&node), "node \"node1\""))?;

    bed.selvedge("delete node node1")?;
    assert_eq!(eventually(|| reserve(&node))?, old);
    Ok(())
}
