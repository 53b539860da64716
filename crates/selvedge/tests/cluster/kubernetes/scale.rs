//! The failures in `core_guarantees` that occurred on Kubernetes.

use std::{
    collections::HashSet,
    net::{IpAddr, Ipv4Addr},
};

use anyhow::Result;
use selvedge_lab::Responder;
use selvedge_model::{Family::V4, Protocol::Tcp};
use serde_json::json;

use super::bed::{
    Cluster, SINGLE,
    objects::{cluster_ip, service, slice, slices, with},
};
use crate::{
    Test, TestEnv, backend_coverage,
    bed::{Caller, PORTS, fails_with, log},
    core_guarantees::hold_xtables_lock,
    load::Load,
};

pub fn tests() -> Vec<Test> {
    super::list![
        all_of_818_services_update_while_the_xtables_lock_is_held["iptables-legacy"],
        a_service_of_5000_endpoints_uses_them_all_and_disturbs_no_other["conntrack"],
    ]
}

fn all_of_818_services_update_while_the_xtables_lock_is_held(env: TestEnv) -> Result<()> {
    let _lock = hold_xtables_lock()?;
    let cluster = Cluster::new(env, SINGLE, &[])?;
    fails_with(cluster.nodes[0].shell("iptables-legacy -w 1 -L"), "xtables lock")?;
    let caller = cluster.pod(0, "caller")?;
    cluster.apply((0..818).map(|number| service(&format!("s{number}"), number, SINGLE, json!({}))))?;
    for pod in [cluster.pod(1, "blue")?, cluster.pod(1, "green")?] {
        cluster.apply((0..818).flat_map(|number| slices(&format!("s{number}"), &[&pod])))?;
        for number in 0..818 {
            assert_eq!(caller.tcp((cluster_ip(number, V4), 80))?.name, pod.name());
        }
    }
    Ok(())
}

fn a_service_of_5000_endpoints_uses_them_all_and_disturbs_no_other(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::new(env, SINGLE, &[])?;
    let node = cluster.nodes[0].clone();
    let farm = cluster.lab.add_host("farm")?;
    farm.shell("ip route add local 198.19.0.0/16 dev lo")?;
    node.shell(&format!("ip route add 198.19.0.0/16 via {}", farm.addresses[0]))?;
    let _farm = Responder::start(&farm.namespace, "farm", &PORTS)?;
    let (small, caller) = (cluster.pod(1, "small")?, cluster.pod(0, "caller")?);
    let mut load = Load::default();
    for (name, number) in [("before", 1), ("beyond", 3)] {
        cluster.apply(slices(name, &[&small]).into_iter().chain([service(
            name,
            number,
            SINGLE,
            json!({}),
        )]))?;
        load = load.calling(caller.namespace(), Tcp, (cluster_ip(number, V4), 80).into());
    }

    let all: Vec<_> =
        (1..=5000).map(|number| IpAddr::from(Ipv4Addr::from_bits(0xc613_0000 + number))).collect();
    let ports = json!([{ "name": "http", "port": 80, "protocol": "TCP" }, { "name": "sink", "port": 9, "protocol": "UDP" }]);
    let part = |(index, addresses): (usize, &[IpAddr])| {
        let endpoints = addresses.iter().map(|address| json!({ "addresses": [address] }));
        with(slice(&format!("big-{index}"), V4, endpoints), json!({ "ports": ports }))
    };
    cluster.api.put(&service("big", 2, SINGLE, json!({ "spec": { "ports": ports } })))?;
    cluster.apply(all.chunks(100).enumerate().map(part))?;
    for restarted in [false, true] {
        if restarted {
            cluster.stop_agent(&node)?;
            cluster.start_agent(&node, &[])?;
        }
        let mut unused: HashSet<_> = all.iter().copied().collect();
        assert!(unused.contains(&caller.tcp((cluster_ip(2, V4), 80))?.reached.ip()));
        backend_coverage::remove_reached(&node, &farm, (cluster_ip(2, V4), 9).into(), &mut unused)?;
        assert!(unused.is_empty(), "{} endpoints get nothing", unused.len());
    }
    assert!(!log(&node).contains("ERROR"));
    load.finish()
}
