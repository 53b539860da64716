//! Which endpoints are used.

use anyhow::{Context, Result};
use selvedge_lab::{Responder, eventually};
use selvedge_model::{
    Family::V4,
    Protocol::{Tcp, Udp},
};
use serde_json::{Value, json};

use super::bed::{
    Cluster, SINGLE, await_stale,
    objects::{cluster_ip, endpoint, service, slice, terminating, unready, with},
};
use crate::{
    Test, TestEnv,
    bed::{Caller, PORTS, at, fails_with, names},
    load::Load,
    ownership::addresses::{cycle, reserve},
};

pub fn tests() -> Vec<Test> {
    super::list![
        ready_endpoints_are_preferred_and_terminating_ones_keep_their_flows,
        topology_hints_apply_only_when_complete,
        slices_may_differ_overlap_and_lead_out_of_the_pod_network,
        an_address_is_not_reused_while_a_slice_may_list_it["nft"],
    ]
}

fn ready_endpoints_are_preferred_and_terminating_ones_keep_their_flows(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, SINGLE, &[])?;
    let (old, new, caller) = (cluster.pod(1, "old")?, cluster.pod(1, "new")?, cluster.pod(0, "caller")?);
    let (web, dns) = ((cluster_ip(1, V4), 80), (cluster_ip(1, V4), 53));
    let set = |old: Value, new: Value| cluster.apply([slice("web-a", V4, [old, new])]);
    let (old, new) = (endpoint(&old, V4), endpoint(&new, V4));
    cluster.api.put(&service("web", 1, SINGLE, json!({})))?;

    set(old.clone(), unready(new.clone()))?;
    assert_eq!(caller.responders(web)?, names(["old"]));
    let (mut connection, mut flow) = (caller.connect(Tcp, None, web)?, caller.connect(Udp, None, dns)?);
    assert_eq!(flow.round_trip()?.name, "old");

    set(terminating(old.clone()), unready(new.clone()))?;
    assert_eq!(caller.responders(web)?, names(["old"]));
    set(terminating(old.clone()), new.clone())?;
    assert_eq!(caller.responders(web)?, names(["new"]));
    assert_eq!((connection.round_trip()?.name, flow.round_trip()?.name), ("old".into(), "old".into()));

    let stopped = with(terminating(old), json!({ "conditions": { "serving": false } }));
    set(stopped.clone(), new.clone())?;
    eventually(|| {
        (flow.round_trip()?.name == "new")
            .then_some(())
            .context("the flow stays with a pod that does not serve")
    })?;
    assert_eq!(connection.round_trip()?.name, "old");
    set(stopped, unready(new))?;
    assert!(caller.is_refused(Tcp, web) && caller.is_refused(Udp, dns));
    Ok(())
}

fn topology_hints_apply_only_when_complete(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, SINGLE, &[])?;
    let (a, b, c) = (cluster.pod(0, "a")?, cluster.pod(1, "b")?, cluster.pod(1, "c")?);
    let web = (cluster_ip(1, V4), 80);
    let node = &cluster.nodes[0];
    let set_zone = |zone| {
        cluster.api.patch(
            "nodes/node0",
            json!({ "metadata": { "labels": { "topology.kubernetes.io/zone": zone } } }),
        )
    };
    let hinted = |pod, zone: Option<&str>, node: Option<&str>| {
        let list = |name: Option<&str>| name.map(|name| json!([{ "name": name }]));
        with(endpoint(pod, V4), json!({ "hints": { "forZones": list(zone), "forNodes": list(node) } }))
    };
    let reached = |endpoints: [Value; 3]| {
        // Uses two slices, because the hints must be complete across the whole service.
        let [first, second, third] = endpoints;
        cluster.apply([slice("web-a", V4, [first, second]), slice("web-b", V4, [third])])?;
        node.responders(web)
    };
    let (north, south) = (Some("north"), Some("south"));
    let zoned = || [hinted(&a, north, None), hinted(&b, north, None), hinted(&c, south, None)];
    cluster.api.put(&service(
        "web",
        1,
        SINGLE,
        json!({ "spec": { "trafficDistribution": "PreferSameNode" } }),
    ))?;

    assert_eq!(reached(zoned())?, names(["a", "b", "c"]), "the node is in no zone");
    for (zone, expected) in [("south", names(["c"])), ("north", names(["a", "b"]))] {
        set_zone(zone)?;
        eventually(|| {
            (node.responders(web)? == expected).then_some(()).context("the node's zone is not heeded")
        })?;
    }
    let [a_north, b_north, c_south] = zoned();
    assert_eq!(reached([a_north.clone(), b_north.clone(), endpoint(&c, V4)])?, names(["a", "b", "c"]));
    assert_eq!(reached([a_north.clone(), b_north.clone(), unready(endpoint(&c, V4))])?, names(["a", "b"]));
    assert_eq!(reached([terminating(a_north), unready(b_north), c_south])?, names(["c"]));

    let on = |pod, zone, node| hinted(pod, zone, Some(node));
    assert_eq!(
        reached([on(&a, north, "node0"), on(&b, north, "node1"), on(&c, south, "node1")])?,
        names(["a"])
    );
    assert_eq!(
        reached([unready(on(&a, north, "node0")), on(&b, north, "node1"), on(&c, south, "node1")])?,
        names(["b"])
    );
    Ok(())
}

fn slices_may_differ_overlap_and_lead_out_of_the_pod_network(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, SINGLE, &[])?;
    let (old, new, caller) = (cluster.pod(0, "old")?, cluster.pod(1, "new")?, cluster.pod(0, "caller")?);
    let web = (cluster_ip(1, V4), 80);
    let nodes = &cluster.nodes;
    let port = |slice, name, number| with(slice, json!({ "ports": [{ "name": name, "port": number }] }));
    cluster.apply([
        service("web", 1, SINGLE, json!({ "spec": { "type": "NodePort" } })),
        slice("web-old", V4, [endpoint(&old, V4)]),
        port(slice("web-new", V4, [endpoint(&new, V4)]), "http", 81),
        port(slice("web-other", V4, [endpoint(&caller, V4)]), "metrics", 80),
    ])?;
    let reached =
        (0..60).map(|_| Ok(caller.tcp(web)?.reached)).collect::<Result<std::collections::BTreeSet<_>>>()?;
    assert_eq!(reached, [at(&old.addresses, 80), at(&new.addresses, 81)].into());

    // An endpoint that moves is in both slices for a while, and must stay one backend throughout.
    cluster.api.delete("endpointslices/web-new")?;
    cluster.await_sync()?;
    let mut load = Load::default().calling(caller.namespace(), Tcp, web.into());
    for round in 0..10 {
        let (to, from) = if round % 2 == 0 { ("web-new", "web-old") } else { ("web-old", "web-new") };
        cluster.apply([slice(to, V4, [endpoint(&old, V4)])])?;
        cluster.apply([slice(from, V4, [])])?;
        load.await_calls(5)?;
    }
    load.finish()?;
    cluster.apply([
        slice("web-new", V4, [endpoint(&old, V4), endpoint(&new, V4)]),
        slice("web-third", V4, [endpoint(&old, V4)]),
    ])?;
    let counts = caller.count_responses(web, 800)?;
    assert!(counts["new"] > 300, "a pod in three slices has more than one share: {counts:?}");

    let _on_hosts = [
        Responder::start(&nodes[0].namespace, "here", &PORTS)?,
        Responder::start(&nodes[1].namespace, "there", &PORTS)?,
    ];
    let hosts =
        [&nodes[0], &nodes[1], &cluster.api.host].map(|host| json!({ "addresses": [host.addresses[0]] }));
    cluster.apply([
        service("bare", 2, SINGLE, json!({ "spec": { "type": "NodePort" } })),
        slice("bare-a", V4, hosts),
    ])?;
    for from in [caller.netns(), nodes[0].netns(), cluster.client.netns()] {
        for to in [(cluster_ip(2, V4), 80).into(), at(&nodes[0].addresses, 30_002)] {
            assert_eq!(from.responders(to)?, names(["here", "there", "outside"]), "{to}");
        }
    }
    Ok(())
}

fn an_address_is_not_reused_while_a_slice_may_list_it(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::new(env, SINGLE, &[])?;
    let small = cluster.add_node(&["10.244.9.0/29".into()])?;
    let index = cluster.nodes.len() - 1;
    cluster.start_agent(&small, &[])?;
    cluster.await_overlay()?;
    let (listed, unconfirmed) = (cluster.pod(index, "listed")?, cluster.pod(index, "doubtful")?);
    let first = listed.addresses[0];
    let second = unconfirmed.addresses[0];
    let publish = |cluster: &Cluster, endpoints: Vec<Value>, responder: Option<&str>| {
        cluster.apply([service("web", 1, SINGLE, json!({})), slice("web-a", V4, endpoints)])?;
        let web = (cluster_ip(1, V4), 80);
        eventually(|| match responder {
            Some(name) => (small.tcp(web)?.name == name).then_some(()).context("another pod answers"),
            None => small.is_refused(Tcp, web).then_some(()).context("the slice is still in force"),
        })
    };
    publish(&cluster, vec![endpoint(&listed, V4)], Some("listed"))?;
    listed.stop()?;
    assert!(!cycle(10, |name| cluster.plugin(index, name))?.contains(&first));

    // The node only notices the broken connection when the API server next sends it an event.
    let chain = "add table ip cut; add chain ip cut in { type filter hook input priority 0; }";
    let rule = format!("ip saddr {} tcp dport 6443 reject with tcp reset", small.addresses[0]);
    cluster.api.host.shell(&format!("nft '{chain}; add rule ip cut in {rule}'"))?;
    cluster.api.put(&slice("other-a", V4, []))?;
    await_stale(&small, true)?;
    unconfirmed.stop()?;
    let passing = cycle(10, |name| cluster.plugin(index, name))?;
    assert!(!passing.contains(&first) && !passing.contains(&second), "{passing:?}");
    let _rest =
        ["a", "b", "c"].map(|name| cluster.pod(index, name)).into_iter().collect::<Result<Vec<_>>>()?;
    fails_with(reserve(&small), "an EndpointSlice still lists it")?;

    // A former backend's address is reused last, in case other nodes lag.
    cluster.api.host.shell("nft delete table ip cut")?;
    await_stale(&small, false)?;
    publish(&cluster, Vec::new(), None)?;
    assert_eq!(cycle(3, |name| cluster.plugin(index, name))?, [second].into());
    assert_eq!([reserve(&small)?, reserve(&small)?], [second, first]);
    Ok(())
}
