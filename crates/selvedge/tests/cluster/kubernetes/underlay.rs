//! Nodes' addresses, and the ports on them.

use std::{
    net::{Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_lab::{Host, Workload, eventually};
use selvedge_model::{
    Family::V4,
    Protocol::{Tcp, Udp},
};
use serde_json::json;

use super::bed::{
    Cluster, DUAL, SINGLE, await_report,
    objects::{cluster_ip, service, slices},
    report,
};
use crate::{
    Test, TestEnv,
    bed::{Caller, PORTS, at, names},
    underlay::{PUBLIC, add_bond, await_path, put_behind_nat, renumber},
};

pub fn tests() -> Vec<Test> {
    super::list![
        a_node_loses_its_uplink_changes_its_address_and_moves_behind_nat["nft", "ss"],
        mistakes_in_addressing_are_named,
        pods_reach_ports_on_nodes_as_the_conformance_suite_expects,
    ]
}

fn report_address(cluster: &Cluster, node: &Host, address: &str) -> Result<()> {
    let status = json!({ "status": { "addresses": [{ "type": "InternalIP", "address": address }] } });
    cluster.api.patch(&format!("nodes/{}/status", node.name), status)
}

fn a_node_loses_its_uplink_changes_its_address_and_moves_behind_nat(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::new(env, SINGLE, &[])?;
    let (far, near, web) = (cluster.pod(0, "far")?, cluster.pod(1, "near")?, cluster.pod(1, "web")?);
    cluster.apply(slices("web", &[&web]).into_iter().chain([service("web", 1, SINGLE, json!({}))]))?;
    let (node, service) = (cluster.nodes[1].clone(), (cluster_ip(1, V4), 80));

    let old = node.addresses[0];
    renumber(&node, "198.18.7.7")?;
    await_report(&node, &format!("no interface of this node has the address {old} now"))?;
    // Keepalive would end the watches only after 20 seconds, and they would then be listed again.
    eventually(|| node.shell(&format!("! ss -Ht state established src {old} | grep .")))?;
    report_address(&cluster, &node, "198.18.7.7")?;
    await_path(&far, &near)?;
    assert!(!crate::bed::log(&node).contains("timed out"));

    add_bond(&node)?;
    report_address(&cluster, &node, &old.to_string())?;
    await_path(&far, &near)?;
    node.shell("ip link del bond0")?;
    await_report(&node, &format!("no interface of this node has the address {old} now"))?;
    let end = Instant::now() + Duration::from_secs(1);
    while Instant::now() < end {
        near.tcp(at(&web.addresses, 80)).and(near.tcp(service)).and(node.tcp(service))?;
    }
    add_bond(&node)?;
    await_path(&far, &near)?;

    node.shell("ip link del bond0")?;
    put_behind_nat(&node, &cluster.lab.add_host("router")?)?;
    report_address(&cluster, &node, "192.168.7.2")?;
    let annotate = |value| {
        cluster
            .api
            .patch("nodes/node1", json!({ "metadata": { "annotations": { "selvedge/address": value } } }))
    };
    annotate("public")?;
    await_report(&node, r#"annotation selvedge/address: "public" is not an IP address"#)?;
    annotate(PUBLIC)?;
    await_path(&far, &near).and(await_path(&near, &far))
}

fn mistakes_in_addressing_are_named(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::new(env, SINGLE, &[])?;
    let [first, second] = [0, 1].map(|index| cluster.nodes[index].clone());

    // Every Vagrant machine has the same first address.
    for node in [&first, &second] {
        node.shell("ip address add 10.0.2.15/24 dev eth0")?;
        report_address(&cluster, node, "10.0.2.15")?;
    }
    for node in [&first, &second] {
        await_report(node, r#"nodes "node0", "node1" have the same address 10.0.2.15"#)?;
    }
    std::thread::sleep(Duration::from_secs(3));
    assert!(!report(&first)?.contains("firewall"));

    let third = cluster.add_node(&["198.18.0.0/30".into()])?;
    let _agent = cluster.api.spawn_agent(&third, &[])?;
    await_report(&third, "overlaps the nodes' network, and would hide its router 198.18.0.1")?;
    third.tcp(at(&cluster.api.host.addresses, 80)).map(drop)
}

fn pods_reach_ports_on_nodes_as_the_conformance_suite_expects(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, DUAL, &[])?;
    let (caller, near, far) = (cluster.pod(0, "caller")?, cluster.pod(0, "near")?, cluster.pod(1, "far")?);
    let local = json!({ "spec": { "type": "NodePort", "externalTrafficPolicy": "Local" } });
    cluster.apply(slices("web", &[&near, &far]).into_iter().chain([service("web", 1, DUAL, local)]))?;
    for (&own, &node) in caller.addresses.iter().zip(&cluster.nodes[1].addresses) {
        assert_eq!(caller.tcp((node, 30_001))?.client, own);
        assert_eq!(caller.responders((node, 30_001))?, names(["far"]), "the call is for that node's pod");
    }
    assert_eq!(
        cluster.nodes[0].tcp(at(&cluster.nodes[1].addresses, 30_001))?.client,
        cluster.nodes[0].addresses[0]
    );

    let mut plugin = cluster.plugin(0, "host-port")?;
    plugin.arguments = "K8S_POD_NAMESPACE=default;K8S_POD_NAME=host-port".into();
    plugin.configuration["runtimeConfig"]["portMappings"] = json!([
        { "hostPort": 54_323, "containerPort": 80, "hostIP": "::1" },
        { "hostPort": 54_323, "containerPort": 53, "hostIP": "::1", "protocol": "udp" },
        { "hostPort": 7470, "containerPort": 80 },
    ]);
    let _pod = Workload::start(plugin, &PORTS)?;
    let (node, port) = (&cluster.nodes[0], SocketAddr::from((Ipv6Addr::LOCALHOST, 54_323)));
    for protocol in [Tcp, Udp] {
        assert_eq!(
            node.connect(protocol, Some((node.addresses[1], 0).into()), port)?.round_trip()?.name,
            "host-port"
        );
    }
    assert!(node.is_refused(Tcp, port) && cluster.client.is_refused(Tcp, (node.addresses[1], port.port())));
    cluster.client.tcp(at(&node.addresses, 7470)).map(drop)
}
