//! What an operator sees of policy: its cost, its rehearsal, and its errors.

use anyhow::{Context, Result, ensure};
use selvedge_beds::kubernetes::policy::{app, cluster_policy, cluster_policy_definition};
use selvedge_lab::{Host, eventually};
use selvedge_model::Protocol::Tcp;
use serde_json::json;

use super::{Shop, allowed, await_allowed, check, denied};
use crate::{
    Test, TestEnv,
    bed::{Caller, at, localhost, log},
    kubernetes::{
        bed::{Cluster, SINGLE, await_report, http_get},
        list,
    },
};

const METRICS: [&str; 2] = ["--metrics-address", "127.0.0.1:7476"];

pub fn tests() -> Vec<Test> {
    list![policy_is_rehearsed_enforced_and_fails_closed["nft"]]
}

fn denied_packets(node: &Host) -> Result<u64> {
    let (_, page) = http_get(&node.namespace, localhost(7476), "/metrics")?;
    let series = "selvedge_policy_denied_packets_total{direction=\"ingress\"} ";
    page.lines().find_map(|line| line.strip_prefix(series)?.parse().ok()).with_context(|| page.clone())
}

fn policy_is_rehearsed_enforced_and_fails_closed(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::new(env, SINGLE, &[&METRICS[..], &["--network-policy", "log-only"]].concat())?;
    let nodes = cluster.nodes.clone();
    let shop = Shop::start(&cluster)?;
    let Shop { web, other, near, .. } = &shop;
    let has_policy_rules =
        |node: &Host| node.shell("nft list ruleset").map(|rules| rules.contains("policy_"));
    let announced = cluster.api.get("pods/web")?["status"]["conditions"].to_string().contains("selvedge");
    assert!(!has_policy_rules(&nodes[1])? && !announced, "a cluster without policy pays for it");

    let mut open = other.connect(Tcp, None, shop.db())?;
    shop.restrict(&cluster)?;
    await_report(&nodes[1], "2 only logged")?;
    check([allowed(web, shop.db()), allowed(near, shop.db())])?;
    let line = format!("{} to {}/tcp: ingress to pod default/db", near.addresses[0], shop.db());
    eventually(|| {
        log(&nodes[1]).contains(&line).then_some(()).with_context(|| format!("{line:?} is not logged"))
    })?;
    assert!(log(&nodes[1]).contains("would be denied: it is isolated by NetworkPolicy default/db"));
    assert_eq!(denied_packets(&nodes[1])?, 1);
    assert!(!other.times_out(Tcp, shop.db()) && open.round_trip().is_ok());

    for node in &nodes {
        cluster.stop_agent(node)?;
        cluster.start_agent(node, &METRICS)?;
    }
    check(shop.calls())?;
    assert!(
        !nodes[1].shell("ip rule")?.contains("740:"),
        "selectors need no routing rules, which slow every connection"
    );
    ensure!(denied_packets(&nodes[1])? >= 2, "denials are not counted");
    eventually(|| open.round_trip().err().context("a connection from the rehearsal goes on"))?;

    // `near` is opened, and then closed by policies that cannot be enforced as written.
    let to_near = at(&near.addresses, 80);
    let ports = Vec::from_iter((1..=4097).map(|port| json!({ "port": port })));
    cluster
        .restrict("near", json!({ "podSelector": app("near"), "ingress": [{ "ports": ports[..4096] }] }))?;
    await_allowed(web, to_near)?;
    cluster.restrict("near", json!({ "podSelector": app("near"), "ingress": [{ "ports": ports }] }))?;
    await_report(
        &nodes[1],
        "NetworkPolicy default/near: it closes the workloads that it selects, because it has 4097 ports",
    )?;
    check([denied(web, to_near), allowed(web, shop.db())])?;
    cluster.restrict("near", json!({ "podSelector": app("near"), "ingress": [{}] }))?;
    await_allowed(web, to_near)?;

    cluster.api.put(&cluster_policy_definition())?;
    let subject = |name| json!({ "pods": { "namespaceSelector": {}, "podSelector": app(name) } });
    let typo = json!({ "tier": "Admin", "priority": 1, "subject": subject("near"), "ingress": [{ "action": "Allow", "from": [{ "namespaces": {} }] }] });
    eventually(|| cluster.api.put(&cluster_policy("typo", typo.clone())))?;
    let rules = json!([{ "action": "Accept", "to": [{ "domainNames": ["example.com"] }] }, { "action": "Deny", "to": [{ "networks": ["198.18.0.0/16"] }] }]);
    cluster.api.put(&cluster_policy(
        "names",
        json!({ "tier": "Admin", "priority": 2, "subject": subject("web"), "egress": rules }),
    ))?;
    await_report(
        &nodes[1],
        "ClusterNetworkPolicy typo: it closes the workloads that it selects, because it is invalid",
    )?;
    await_report(&nodes[0], "rule egress[0] matches nothing, because domainNames are not supported")?;
    let outside = at(&cluster.api.host.addresses, 80);
    check([denied(web, to_near), denied(web, outside), allowed(web, shop.db()), allowed(other, outside)])?;

    // An agent that may not read pods leaves the kernel as it is.
    cluster.revoke("pods")?;
    eventually(|| {
        let answer =
            cluster.api.kubectl("auth can-i list pods --as system:serviceaccount:kube-system:selvedge", "");
        answer.err().context("the agent may still read pods")
    })?;
    cluster.stop_agent(&nodes[1])?;
    let _waiting = cluster.api.spawn_agent(&nodes[1], &[])?;
    await_report(&nodes[1], "is forbidden")?;
    check(shop.calls())?;

    // Without a policy it does not need them.
    for policy in
        ["networkpolicies", "customresourcedefinitions/clusternetworkpolicies.policy.networking.k8s.io"]
    {
        cluster.api.delete(policy)?;
    }
    await_allowed(other, shop.db())?;
    for node in &nodes {
        eventually(|| (!has_policy_rules(node)?).then_some(()).context("the rules stay"))?;
        await_report(node, "none reported")?;
    }
    Ok(())
}
