//! A rollout from the previous release.

use anyhow::Result;
use selvedge_model::{Family::V4, Protocol::Tcp};
use serde_json::json;

use super::bed::{
    Cluster, SINGLE, await_report,
    objects::{cluster_ip, service, slices},
};
use crate::{
    PROGRAM, Test, TestEnv,
    bed::{Caller, at},
    load::Load,
    upgrade::{install, previous},
};

pub fn tests() -> Vec<Test> {
    vec![Test::new("upgrade", "kubernetes_rolls_under_load", &["etcd", "kube-apiserver", "kubectl"], roll)]
}

fn roll(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::without_agents(env, SINGLE)?;
    install(&cluster.lab, &previous()?)?;
    let nodes = cluster.nodes.clone();
    nodes.iter().try_for_each(|node| cluster.start_agent(node, &[]))?;
    cluster.await_overlay()?;
    let (caller, web) = (cluster.pod(0, "caller")?, cluster.pod(1, "web")?);
    let published = service("web", 1, SINGLE, json!({ "spec": { "type": "NodePort" } }));
    cluster.apply(slices("web", &[&web]).into_iter().chain([published]))?;
    let to = (cluster_ip(1, V4), 80).into();
    let mut load = Load::default()
        .calling(cluster.client.netns(), Tcp, at(&nodes[0].addresses, 30001))
        .calling(caller.netns(), Tcp, to)
        .holding(caller.netns(), to)?;

    install(&cluster.lab, PROGRAM.as_ref())?;
    let mut pods = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        cluster.stop_agent(node)?;
        cluster.start_agent(node, &[])?;
        await_report(node, "1 workload")?;
        cluster.await_sync()?;
        load.await_calls(20)?;
        // The stored addresses stay taken.
        let later = cluster.pod(index, "later")?;
        assert!(later.addresses != caller.addresses && later.addresses != web.addresses);
        assert_eq!(later.tcp(to)?.name, "web");
        pods.push(later);
    }
    load.finish()
}
