//! The API server is down, or its responses are cut off.

use std::{thread, time::Duration};

use anyhow::{Context, Result};
use selvedge_beds::kubernetes::policy::app;
use selvedge_lab::{Host, eventually};
use selvedge_model::{Family::V4, Protocol::Tcp};
use serde_json::json;

use super::bed::{
    Cluster, SINGLE, await_http, await_report, await_stale,
    objects::{cluster_ip, endpoint, service, slice, slices},
};
use crate::{
    PROGRAM, Test, TestEnv,
    bed::{Caller, at, fails_with, log, names},
    load::Load,
};

pub fn tests() -> Vec<Test> {
    super::list![
        an_interrupted_list_changes_nothing["nft", "ss"],
        an_absent_api_server_changes_nothing["nft"],
        a_node_that_boots_without_the_api_server_serves_what_it_last_knew["nft"],
        a_closed_watch_is_resumed_without_a_new_list["ss"],
        an_agent_reports_why_it_cannot_use_the_api_server,
    ]
}

fn kernel(node: &Host) -> Result<String> {
    node.shell("nft --stateless list ruleset | sed 's/^table .*//' | tr -s ', \t' '\\n' | sort; ip route; ip neigh show nud permanent | sort")
}

fn an_interrupted_list_changes_nothing(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, SINGLE, &[])?;
    let old = cluster.pod(1, "old")?;
    let new = cluster.pod(1, "new")?;
    let node = &cluster.nodes[0];
    let (changed, deleted) = ((cluster_ip(1, V4), 80), (cluster_ip(2, V4), 80));
    // Lists are sorted by name, so the slices of "a" and "z" are on the first and the last page.
    let filler = (0..600).map(|number| slice(&format!("filler-{number}"), V4, [endpoint(&old, V4)]));
    let services = [service("a", 1, SINGLE, json!({})), service("z", 2, SINGLE, json!({}))];
    cluster.apply(filler.chain(services).chain(slices("a", &[&old])).chain(slices("z", &[&old])))?;
    let before = kernel(node)?;

    // First all of the node's connections are reset, and later each one after it has carried 100 kB.
    let cut = |when: &str| {
        let rule = format!("ip saddr {} tcp dport 6443 {when} reject with tcp reset", node.addresses[0]);
        let table = "add table ip cut; add chain ip cut in { type filter hook input priority 0; }; flush table ip cut";
        cluster.api.host.shell(&format!("nft '{table}; add rule ip cut in {rule}'"))
    };
    cluster.api.host.shell(
        "nft 'add table ip count; add chain ip count in { type filter hook input priority -1; }
                                 add rule ip count in ct reply bytes > 0'",
    )?;
    cut("")?;
    cluster.api.put(&slice("filler-0", V4, []))?;
    await_stale(node, true)?;
    // Another kind's watch may have been cut before that of the slices.
    eventually(|| node.shell("! ss -Ht state established dport 6443 | grep ."))?;
    cluster.api.put(&slices("a", &[&new])[0])?;
    cluster.api.delete("endpointslices/z-ipv4")?;
    cut("ct reply bytes > 100000 counter")?;
    eventually(|| {
        let rules = cluster.api.host.shell("nft list table ip cut")?;
        (!rules.contains("packets 0 ")).then_some(()).context("no list has broken off yet")
    })?;
    await_report(node, "stale: cannot follow the EndpointSlices")?;
    assert_eq!(kernel(node)?, before);
    assert_eq!((node.responders(changed)?, node.responders(deleted)?), (names(["old"]), names(["old"])));

    cluster.api.host.shell("nft delete table ip cut")?;
    await_stale(node, false)?;
    assert_eq!(node.responders(changed)?, names(["new"]));
    assert!(node.is_refused(Tcp, deleted));
    Ok(())
}

fn an_absent_api_server_changes_nothing(env: TestEnv) -> Result<()> {
    api_server_outage(env, Duration::ZERO)
}

pub fn api_server_outage(env: TestEnv, at_least: Duration) -> Result<()> {
    let mut cluster = Cluster::new(env, SINGLE, &[])?;
    let (old, new, caller) = (cluster.pod(1, "old")?, cluster.pod(1, "new")?, cluster.pod(0, "caller")?);
    let nodes = cluster.nodes.clone();
    let client = cluster.client.clone();
    let web = (cluster_ip(1, V4), 80);
    cluster.apply(slices("web", &[&old]).into_iter().chain([service(
        "web",
        1,
        SINGLE,
        json!({ "spec": { "type": "NodePort" } }),
    )]))?;
    let before = [kernel(&nodes[0])?, kernel(&nodes[1])?];
    let mut load = Load::default().calling(caller.namespace(), Tcp, web.into()).calling(
        &client.namespace,
        Tcp,
        at(&nodes[1].addresses, 30_001),
    );

    cluster.api.kill_api_server()?;
    await_stale(&nodes[0], true)?;
    cluster.stop_agent(&nodes[1])?;
    let _restarted = cluster.api.spawn_agent(&nodes[1], &[])?;
    await_report(&nodes[1], "stale: cannot follow")?;
    // It builds the next generation of the table, from what it last knew.
    eventually(|| {
        (kernel(&nodes[1])? == before[1] && log(&nodes[1]).matches(" INFO serving ").count() == 2)
            .then_some(())
            .context("its kernel differs")
    })?;
    thread::sleep(at_least);
    load.await_calls(20)?;
    assert_eq!([kernel(&nodes[0])?, kernel(&nodes[1])?], before);
    for node in &nodes {
        await_http(&client, at(&node.addresses, 10256), "/healthz", 200)?;
    }
    cluster.pod(0, "meanwhile")?.tcp(web)?;
    load.finish()?;

    // The last state that the agent received is enough to repair the kernel.
    nodes[0].shell("nft flush ruleset")?;
    eventually(|| {
        Ok(caller.namespace().enter(|| selvedge_lab::call(Tcp, web.into(), crate::bed::NO_REPLY_TIMEOUT))?)
    })?;

    cluster.api.start_api_server()?;
    cluster.apply(slices("web", &[&new]))?;
    assert_eq!((caller.responders(web)?, nodes[1].responders(web)?), (names(["new"]), names(["new"])));
    nodes
        .iter()
        .try_for_each(|node| await_report(node, "none reported").and_then(|()| await_stale(node, false)))
}

fn a_node_that_boots_without_the_api_server_serves_what_it_last_knew(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::new(env, SINGLE, &[])?;
    let (old, new, node) = (cluster.pod(0, "old")?, cluster.pod(1, "new")?, cluster.nodes[1].clone());
    let local = json!({ "spec": { "type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 32_000 } });
    let services = [service("web", 1, SINGLE, local), service("deleted", 2, SINGLE, json!({}))];
    cluster.apply(services.into_iter().chain(slices("web", &[&old])).chain(slices("deleted", &[&old])))?;
    cluster.api.delete("services/deleted")?;
    cluster.apply(slices("web", &[&new]))?;

    let web = (cluster_ip(1, V4), 80);
    cluster.api.add_namespace("default", json!({}))?;
    cluster.restrict("deny", json!({ "podSelector": app("closed") }))?;
    await_report(&cluster.nodes[1], "1 enforced")?;
    let closed = cluster.app(1, "closed")?;
    assert!(cluster.nodes[0].times_out(Tcp, at(&closed.addresses, 80)));
    cluster.await_sync()?;

    cluster.api.kill_api_server()?;
    cluster.stop_agent(&node)?;
    node.shell("nft flush ruleset; ip link del selvedge0")?;
    cluster.start_agent(&node, &[])?;
    await_report(&node, "stale: cannot follow")?;
    assert_eq!(node.responders(web)?, names(["new"]));
    assert!(node.is_refused(Tcp, (cluster_ip(2, V4), 80)));
    assert!(
        cluster.nodes[0].times_out(Tcp, at(&closed.addresses, 80))
            && node.tcp(at(&closed.addresses, 80)).is_ok()
    );
    await_http(&cluster.client, at(&node.addresses, 32_000), "/", 200)?;
    cluster.pod(1, "meanwhile").map(drop)
}

/// Cuts the watches as a load balancer does when it closes idle connections.
fn a_closed_watch_is_resumed_without_a_new_list(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, SINGLE, &[])?;
    let node = &cluster.nodes[0];
    let lists = || {
        let metrics = cluster.api.kubectl("get --raw /metrics", "")?;
        let counts = |line: &&str| {
            ["apiserver_request_total", "\"endpointslices\"", "\"LIST\""]
                .iter()
                .all(|label| line.contains(label))
        };
        anyhow::Ok(metrics.lines().filter(counts).collect::<String>())
    };
    let before = lists()?;
    for _ in 0..3 {
        // Several watches in a row that end immediately would count as an error.
        thread::sleep(Duration::from_millis(1500));
        let cut = cluster.api.host.shell(&format!("ss -HK sport 6443 dst {}", node.addresses[0]))?;
        assert!(cut.lines().count() >= 5, "this kernel cannot close another process's socket");
        cluster.await_sync()?;
    }
    // A kind that is not defined is polled and not watched, so a cut may hit its list.
    let is_warning = |line: &str| line.contains("WARN") && !line.contains("the ClusterNetworkPolicies");
    assert!(!before.is_empty() && lists()? == before && !log(node).lines().any(is_warning));
    Ok(())
}

fn an_agent_reports_why_it_cannot_use_the_api_server(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::without_agents(env, SINGLE)?;
    let nodes = cluster.nodes.clone();
    let agent = |flags: &str| {
        nodes[0].namespace.run(nodes[0].command(PROGRAM).arg("agent").args(flags.split(' ')), b"")
    };
    fails_with(agent("--kubernetes"), "give --kubeconfig")?;
    fails_with(agent("--kubernetes --kubeconfig /nonexistent"), "cannot use /nonexistent")?;
    fails_with(agent("--services-only"), "requires --kubernetes")?;
    fails_with(agent("--kubernetes --server 192.0.2.1"), "see --api-server")?;
    fails_with(agent("--kubernetes --nodeport-addresses 10.0.0.1/8"), "did you mean 10.0.0.0/8")?;
    fails_with(agent("--kubernetes --vni 0"), "the VNI must be")?;
    let kubeconfig = cluster.api.kubeconfig("agent").display().to_string();
    fails_with(
        agent(&format!("--kubernetes --kubeconfig {kubeconfig} --api-server http://192.0.2.1")),
        "must use https",
    )?;

    // The agent works without the permissions that are only used for warnings, and without write permission.
    for resource in ["nodes/status", "servicecidrs", "endpointslices"] {
        cluster.revoke(resource)?;
    }
    let question = "auth can-i list endpointslices --as system:serviceaccount:kube-system:selvedge";
    eventually(|| cluster.api.kubectl(question, "").err().context("the agent may still read slices"))?;
    let _denied = cluster.api.spawn_agent(&nodes[0], &[])?;
    await_report(&nodes[0], r#"cannot list resource "endpointslices""#)?;
    assert!(!log(&nodes[0]).contains(" INFO serving "));
    await_http(&cluster.client, at(&nodes[0].addresses, 10256), "/livez", 503)?;

    let rule =
        r#"{"apiGroups":["discovery.k8s.io"],"resources":["endpointslices"],"verbs":["list","watch"]}"#;
    cluster.api.kubectl(
        &format!(
            r#"patch clusterrole selvedge --type json -p [{{"op":"add","path":"/rules/-","value":{rule}}}]"#
        ),
        "",
    )?;
    cluster.start_agent(&nodes[1], &["--api-server", &at(&cluster.api.host.addresses, 6443).to_string()])?;
    await_report(&nodes[0], "cannot tell its Node that the network is up")?;
    await_report(&nodes[0], "cannot follow the ServiceCIDRs")?;
    let (web, caller) = (cluster.pod(1, "web")?, cluster.pod(0, "caller")?);
    cluster.apply(slices("web", &[&web]).into_iter().chain([service("web", 1, SINGLE, json!({}))]))?;
    caller.tcp((cluster_ip(1, V4), 80)).map(drop)
}
