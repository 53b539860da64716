//! WireGuard keys on Nodes.

use anyhow::{Result, ensure};
use selvedge_beds::kubernetes::policy::pod;
use selvedge_lab::eventually;
use selvedge_model::Family::V4;
use serde_json::json;

use super::bed::{
    Cluster, SINGLE,
    objects::{cluster_ip, service, slices},
};
use crate::{
    Test, TestEnv,
    bed::{Caller, fails_with},
    encryption::{MARKER, WIREGUARD, await_lanes, is_on_the_wire, rotate_key},
    load::Load,
};

pub fn tests() -> Vec<Test> {
    let mut tests = super::list![an_agent_can_write_only_to_its_own_node["curl"]];
    let name = "encryption_is_switched_under_load";
    tests.push(Test::new(
        "stock_kernel::kubernetes",
        name,
        &["etcd", "kube-apiserver"],
        encryption_is_switched_under_load,
    ));
    tests
}

fn an_agent_can_write_only_to_its_own_node(env: TestEnv) -> Result<()> {
    let Cluster { api, .. } = &Cluster::without_agents(env, SINGLE)?;
    api.add_namespace("default", json!({}))?;
    for node in ["node0", "node1"] {
        api.create(&pod("default", node, node, json!({}), 80))?;
    }
    // The kubelet gets the same kind of token for the agent's pod.
    let mut agent = pod("kube-system", "agent", "node0", json!({}), 80);
    agent["spec"]["serviceAccountName"] = "selvedge".into();
    api.create(&agent)?;
    let token = api.kubectl(
        "-n kube-system create token selvedge --bound-object-kind Pod --bound-object-name agent",
        "",
    )?;
    for kind in ["nodes", "pods"] {
        let patch = json!({ "metadata": { "annotations": { "selvedge/overlay": "forged" } } });
        let token = token.trim();
        let write = |name: &str| {
            let path = if kind == "nodes" { "" } else { "namespaces/default/" };
            let mut curl = api.host.command("curl");
            curl.args([
                "-ksS",
                "--fail-with-body",
                "-XPATCH",
                "-HContent-Type: application/merge-patch+json",
            ]);
            curl.arg(format!("-HAuthorization: Bearer {token}")).args([
                "-d",
                &patch.to_string(),
                "-o/dev/stderr",
            ]);
            api.host
                .namespace
                .run(curl.arg(format!("https://127.0.0.1:6443/api/v1/{path}{kind}/{name}/status")), b"")
        };
        eventually(|| fails_with(write("node1"), "can change only its own node"))?;
        write("node0")?;
    }
    Ok(())
}

fn encryption_is_switched_under_load(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::new(env, SINGLE, &[])?;
    let (client, server, nodes) = (cluster.pod(0, "client")?, cluster.pod(1, MARKER)?, cluster.nodes.clone());
    cluster.apply([service("web", 1, SINGLE, json!({}))].into_iter().chain(slices("web", &[&server])))?;
    let web = (cluster_ip(1, V4), 80).into();
    let load = Load::default()
        .calling(client.netns(), selvedge_model::Protocol::Tcp, web)
        .holding(client.netns(), web)?;
    for (flags, lanes) in [(WIREGUARD, "selvedge1 wg-selvedge"), (&[][..], "selvedge0")] {
        for node in &nodes {
            cluster.stop_agent(node)?;
            cluster.start_agent(node, flags)?;
        }
        await_lanes(&nodes, lanes)?;
        if !flags.is_empty() {
            rotate_key(&nodes[0])?;
        }
        ensure!(is_on_the_wire(|| client.tcp(web).map(drop))? == flags.is_empty());
    }
    load.finish()?;

    // No range covers the nodes' subnets, so only a route of its own keeps a deleted node's from the default route.
    cluster.stop_agent(&nodes[0])?;
    cluster.start_agent(&nodes[0], WIREGUARD)?;
    nodes[0].shell(&format!("ip route replace default via {}", nodes[1].addresses[0]))?;
    cluster.api.kubectl("delete node node1", "")?;
    let is_unreachable =
        || fails_with(nodes[0].shell(&format!("ip route get {}", server.addresses[0])), "No route");
    eventually(is_unreachable)?;
    cluster.stop_agent(&nodes[0])?;
    cluster.start_agent(&nodes[0], WIREGUARD)?;
    is_unreachable()
}
