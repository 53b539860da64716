//! The procedures of docs/kubernetes-migration.md, on flannel's layout with the real kube-proxy.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use selvedge_lab::{Host, Workload, eventually};
use selvedge_model::{
    Family::{self, V4, V6},
    Protocol::{Tcp, Udp},
};
use serde_json::json;

use super::bed::{
    Cluster, DUAL, SINGLE, await_http, await_report, flannel,
    kube_proxy::KubeProxy,
    objects::{self, cluster_ip, ingress, public_ip, service, slices},
    report,
};
use crate::{
    Test, TestEnv,
    bed::{Caller, at, log, names},
    load::Load,
};

pub fn tests() -> Vec<Test> {
    super::list![
            kube_proxy_with_iptables_is_replaced_and_brought_back["kube-proxy", "iptables-legacy", "/usr/lib/cni/bridge"],
            kube_proxy_with_nftables_is_replaced_and_brought_back["kube-proxy", "nft", "/usr/lib/cni/bridge"],
            flannel_is_left_while_old_and_new_pods_talk["iptables-legacy", "nft", "/usr/lib/cni/bridge"],
            a_node_that_leaves_the_overlay_is_reached_by_the_former_network_again["iptables-legacy", "/usr/lib/cni/bridge"],
    a_pod_network_that_ignores_pod_cidrs_needs_its_range_named["iptables-legacy", "/usr/lib/cni/bridge"],
        ]
}

fn kube_proxy_with_iptables_is_replaced_and_brought_back(env: TestEnv) -> Result<()> {
    replace_kube_proxy(env, "iptables")
}

fn kube_proxy_with_nftables_is_replaced_and_brought_back(env: TestEnv) -> Result<()> {
    replace_kube_proxy(env, "nftables")
}

fn replace_kube_proxy(env: TestEnv, mode: &str) -> Result<()> {
    let mut cluster = Cluster::without_agents(env, SINGLE)?;
    let nodes = cluster.nodes.clone();
    let client = cluster.client.clone();
    flannel::install(&cluster.nodes, cluster.families)?;
    let start_proxies = |cluster: &Cluster| {
        nodes
            .iter()
            .map(|node| KubeProxy::start(&cluster.api, cluster.families, node, mode))
            .collect::<Result<Vec<_>>>()
    };
    let proxies = start_proxies(&cluster)?;
    let (near, far, caller) = (cluster.pod(0, "near")?, cluster.pod(1, "far")?, cluster.pod(0, "caller")?);
    let balancer = |name, number: u8, more| {
        let base =
            json!({ "spec": { "type": "LoadBalancer" }, "status": ingress([public_ip(number, V4)], "VIP") });
        service(name, number.into(), SINGLE, objects::with(base, json!({ "spec": more })))
    };
    let walled = |range: &str| balancer("walled", 4, json!({ "loadBalancerSourceRanges": [range] }));
    let local =
        balancer("local", 5, json!({ "externalTrafficPolicy": "Local", "healthCheckNodePort": 32_000 }));
    cluster.apply(
        ["web", "moved", "deleted", "walled", "local"].iter().flat_map(|name| slices(name, &[&near, &far])),
    )?;
    cluster.apply([
        balancer("web", 1, json!({})),
        balancer("moved", 2, json!({})),
        balancer("empty", 3, json!({})),
        walled("192.0.2.0/24"),
        local,
    ])?;
    cluster.apply([balancer("deleted", 6, json!({}))])?;
    let routes = || nodes[0].shell("ip route; ip -brief link");
    let before = (routes()?, std::fs::read_dir(nodes[0].path("cni"))?.count());

    let web = (cluster_ip(1, V4), 80).into();
    let mut load = Load::default()
        .calling(caller.namespace(), Tcp, web)
        .calling(near.namespace(), Tcp, web)
        .calling(caller.namespace(), Udp, (cluster_ip(1, V4), 53).into())
        .calling(&nodes[1].namespace, Tcp, web)
        .calling(&client.namespace, Tcp, at(&nodes[1].addresses, 30_001))
        .calling(&client.namespace, Tcp, (public_ip(5, V4), 80).into())
        .holding(caller.namespace(), web)?
        .holding(&client.namespace, at(&nodes[0].addresses, 30_001))?;
    for node in &nodes {
        load.await_calls(20)?;
        cluster.start_agent(node, &["--services-only"])?;
        await_report(node, "such as kube-proxy, answers load balancers at port 10256")?;
    }
    load.await_calls(20)?;
    assert!(
        !log(&nodes[0]).contains("kube-proxy left behind"),
        "the rules of a running kube-proxy were removed"
    );
    proxies.into_iter().try_for_each(KubeProxy::stop)?;
    for node in &nodes {
        eventually(|| {
            log(node).contains("which kube-proxy left behind").then_some(()).context("its rules stay")
        })?;
        await_report(node, "none reported")?;
    }
    for port in [10256, 32_000] {
        await_http(&client, at(&nodes[0].addresses, port), "/healthz", 200)?;
    }
    assert_eq!((routes()?, std::fs::read_dir(nodes[0].path("cni"))?.count()), before);
    assert_eq!(
        cluster.api.await_condition("node0", "NoRouteCreated")?["status"],
        "True",
        "it is the pod network's"
    );

    // Each of these changes contradicts the rules that kube-proxy left.
    cluster.api.delete("services/deleted")?;
    cluster.apply(
        [slices("moved", &[&caller]), slices("empty", &[&far]), vec![walled("198.18.0.0/16")]].concat(),
    )?;
    for from in [near.netns(), nodes[0].netns(), client.netns()] {
        for (number, expected) in [(2, "caller"), (3, "far")] {
            let node_port = at(&nodes[0].addresses, 30_000 + u16::from(number));
            for to in
                [(cluster_ip(number.into(), V4), 80).into(), (public_ip(number, V4), 80).into(), node_port]
            {
                assert_eq!(from.responders(to)?, names([expected]), "{to}");
            }
        }
        assert!(from.is_refused(Tcp, (cluster_ip(6, V4), 80)));
        assert!(from.is_refused(Tcp, at(&nodes[0].addresses, 30_006)), "a node port outlives its service");
    }
    eventually(|| client.tcp((public_ip(4, V4), 80)))
        .context("the source ranges that kube-proxy last knew still hold")?;
    // Only the second node runs kube-proxy's cleanup. The first rolls back with what is left of the old rules.
    KubeProxy::clean_up(&nodes[1])?;
    load.await_calls(50)?;

    // Rolls back to kube-proxy. The kernel keeps serving while the agents are stopped.
    for node in &nodes {
        cluster.stop_agent(node)?;
    }
    let _proxies = start_proxies(&cluster)?;
    for node in &nodes {
        await_http(&client, at(&node.addresses, 32_000), "/healthz", 200)?;
        load.await_calls(20)?;
        node.selvedge(["uninstall"], b"")?;
    }
    cluster.apply(slices("moved", &[&far]))?;
    assert_eq!(caller.responders((cluster_ip(2, V4), 80))?, names(["far"]));
    load.await_calls(50)?;
    load.finish()
}

fn flannel_is_left_while_old_and_new_pods_talk(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::without_agents(env, DUAL)?;
    let nodes = cluster.nodes.clone();
    flannel::install(&cluster.nodes, cluster.families)?;
    for node in &nodes {
        cluster.start_agent(node, &["--services-only"])?;
    }
    // The old pods leave a gap at the start of the subnet, where a new allocator would begin.
    let first = cluster.pod(0, "first")?;
    let old = [cluster.pod(0, "old-0")?, cluster.pod(1, "old-1")?, cluster.pod(0, "old-2")?];
    first.stop()?;
    cluster.apply(slices("web", &[&old[0], &old[1]]).into_iter().chain([service(
        "web",
        1,
        DUAL,
        json!({ "spec": { "type": "NodePort" } }),
    )]))?;

    let talk = |load: Load, a: &Workload, b: &Workload| {
        let pairs = DUAL.iter().flat_map(|&family| [(a, b, family), (b, a, family)]);
        pairs.fold(load, |load, (from, to, family)| {
            load.calling(from.namespace(), Tcp, (to.address(family).unwrap(), 80).into())
        })
    };
    let mut load = talk(Load::default(), &old[0], &old[1])
        .holding(old[0].namespace(), at(&old[1].addresses, 80))?
        .calling(old[2].namespace(), Tcp, (cluster_ip(1, V4), 80).into())
        .calling(&cluster.client.namespace, Tcp, at(&nodes[1].addresses, 30_001));
    let link_to = |from: &Host, to: &Workload, family: Family| {
        from.shell(&format!("ip route get {} | grep -o 'dev [^ ]*'", to.address(family).unwrap()))
    };
    let switch = |cluster: &mut Cluster, node, flags: &[&str]| {
        cluster.stop_agent(node).and_then(|()| cluster.start_agent(node, flags))
    };

    // A firewall that was set up for flannel lets Selvedge's VXLAN port through in one direction only.
    nodes[1].shell(
        "nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; }
                         add rule inet wall in udp dport 4789 drop'",
    )?;
    switch(&mut cluster, &nodes[0], &[])?;
    await_report(
        &nodes[0],
        r#"node "node1": it is still reached by flannel.1: it does not run Selvedge's overlay"#,
    )?;
    let new_0 = cluster.pod(0, "new-0")?;
    assert!(nodes[0].shell("ip link")?.contains("slv-"), "the pod was attached by flannel's plugin");
    load = talk(talk(load, &new_0, &old[0]), &new_0, &old[1]);
    load.await_calls(10)?;

    switch(&mut cluster, &nodes[1], &[])?;
    for node in &nodes {
        await_report(node, "nothing comes back from it through the overlay; let UDP port 4789 through")?;
        cluster.api.await_condition(&node.name, "SelvedgeIsTakingOver")?;
    }
    assert_eq!(link_to(&nodes[1], &old[0], V4)?, "dev flannel.1\n");

    let new = [new_0, cluster.pod(1, "new-1")?];
    load = talk(load, &new[0], &new[1]);
    load.await_calls(10)?;

    for node in &nodes {
        switch(&mut cluster, node, &["--vxlan-port", "4790"])?;
    }
    cluster.await_overlay()?;
    switch(&mut cluster, &nodes[0], &["--vxlan-port", "4790"])?;
    for &family in DUAL {
        assert_eq!(
            [link_to(&nodes[0], &old[1], family)?, link_to(&nodes[1], &new[0], family)?],
            ["dev selvedge0\n"; 2]
        );
    }
    for node in &nodes {
        load.await_calls(10)?;
        flannel::remove_overlay(node, cluster.families)?;
    }
    load.await_calls(10)?;
    assert_eq!(Some(old[2].tcp(at(&new[0].addresses, 80))?.client), old[2].address(V4));
    assert_eq!(old[2].tcp(at(&cluster.api.host.addresses, 80))?.client, nodes[0].addresses[0]);
    assert!(report(&nodes[0])?.contains("none reported"), "{}", report(&nodes[0])?);
    load.finish()?;

    // An address that a slice lists is never allocated, so the old pod that is removed below is taken out of the slice.
    cluster.apply(slices("web", &[&old[1]]))?;

    // Fill the subnet. The addresses that the old pods hold are the only ones left out.
    let mut given = BTreeSet::from_iter(new[0].addresses.clone());
    let mut others = Vec::new();
    for number in 0..250 {
        others.push(cluster.plugin(0, &format!("filler-{number}"))?);
        let result = others[number].run("ADD")?;
        let addresses = result["ips"]
            .as_array()
            .into_iter()
            .flatten()
            .flat_map(|ip| ip["address"].as_str()?.split('/').next());
        given.extend(addresses.map(|text| text.parse::<std::net::IpAddr>().unwrap()));
    }
    assert_eq!(given.len(), 2 * 251);
    assert!([&old[0], &old[2]].iter().flat_map(|pod| &pod.addresses).all(|held| !given.contains(held)));
    crate::bed::fails_with(cluster.plugin(0, "surplus")?.run("ADD"), "are in use")?;

    // The runtime removes an old pod through the new plugin, so host-local never releases its address.
    let [gone, _old_1, staying] = old;
    let freed = gone.addresses.clone();
    // Another old pod keeps the neighbour entry for longer than a call's timeout.
    staying.shell(
        "for family in 4 6; do echo 600000 >/proc/sys/net/ipv$family/neigh/eth0/base_reachable_time_ms; done",
    )?;
    for &address in &freed {
        staying.tcp((address, 80))?;
    }
    cluster.plugin(0, gone.name())?.run("DEL")?;
    drop(gone);
    let heir = eventually(|| cluster.pod(0, "heir"))?;
    assert_eq!(heir.addresses, freed);
    for address in freed {
        assert_eq!(staying.tcp((address, 80))?.name, "heir");
    }

    drop(staying);
    nodes[0].shell("ip link delete cni0")?;
    heir.tcp(at(&new[1].addresses, 80))?;
    DUAL.iter().try_for_each(|&family| nodes[0].tcp((new[1].address(family).unwrap(), 80)).map(drop))
}

/// In this test the previous network has a single route for all other nodes.
fn a_node_that_leaves_the_overlay_is_reached_by_the_former_network_again(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::without_agents(env, &[V6])?;
    let nodes = cluster.nodes.clone();
    flannel::install(&cluster.nodes, cluster.families)?;
    for (node, peer) in nodes.iter().zip([1, 0]) {
        let all = flannel::range(V6);
        let theirs = objects::subnet(peer, V6);
        node.shell(&format!(
            "ip route add {all} via fd00:244:{peer}:: dev flannel-v6.1 onlink; ip route del {theirs}"
        ))?;
    }
    let (here, there) = (cluster.pod(0, "here")?, cluster.pod(1, "there")?);
    let mut load = Load::default().calling(here.namespace(), Tcp, at(&there.addresses, 80));
    let mut await_link = |link: &str| {
        eventually(|| nodes[0].shell(&format!("ip route get {} | grep 'dev {link}'", there.addresses[0])))?;
        load.await_calls(5)
    };
    cluster.start_agent(&nodes[0], &[])?;
    await_report(&nodes[0], "it is still reached by flannel-v6.1")?;
    await_link("flannel")?;

    cluster.start_agent(&nodes[1], &[])?;
    await_link("selvedge0")?;
    cluster.stop_agent(&nodes[1])?;
    cluster.start_agent(&nodes[1], &["--vxlan-port", "4790"])?;
    await_link("flannel")?;
    await_report(&nodes[0], "its overlay has port 4790 and VNI 747, and this node's 4789 and 747")?;

    cluster.stop_agent(&nodes[1])?;
    cluster.start_agent(&nodes[1], &[])?;
    await_link("selvedge0")?;
    let new = cluster.pod(1, "new")?;
    cluster.stop_agent(&nodes[1])?;
    let mut refused = cluster.api.spawn_agent(&nodes[1], &["--services-only"])?;
    assert!(!refused.await_end()?.success() && refused.output().contains("drain the node first"));
    new.tcp(at(&here.addresses, 80))?;
    new.stop()?;
    cluster.start_agent(&nodes[1], &["--services-only"])?;
    await_link("flannel")?;
    cluster.pod(1, "flannels-again")?.tcp(at(&here.addresses, 80))?;

    cluster.stop_agent(&nodes[1])?;
    cluster.start_agent(&nodes[1], &[])?;
    await_link("selvedge0")?;
    cluster.stop_agent(&nodes[1])?;
    let kubeconfig = cluster.api.kubeconfig("agent");
    nodes[1].selvedge(["uninstall", "--kubernetes", "--kubeconfig", kubeconfig.to_str().unwrap()], b"")?;
    await_link("flannel")?;
    load.finish()
}

fn a_pod_network_that_ignores_pod_cidrs_needs_its_range_named(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::without_agents(env, SINGLE)?;
    let nodes = cluster.nodes.clone();
    flannel::install(&cluster.nodes, cluster.families)?;
    let (web, caller) = (cluster.pod(1, "web")?, cluster.pod(0, "caller")?);
    for (node, subnets) in nodes.iter().zip([vec![], vec!["10.244.99.0/24".into()]]) {
        cluster.api.delete(&format!("nodes/{}", node.name))?;
        cluster.api.put(&objects::node(node, &subnets))?;
    }
    cluster.api.put_all(&[slices("web", &[&web]).remove(0), service("web", 1, SINGLE, json!({}))])?;

    let mut waiting = cluster.api.spawn_agent(&nodes[0], &["--services-only"])?;
    await_report(
        &nodes[0],
        "it has no subnet, so workloads cannot be told from other clients; give --workload-range",
    )?;
    waiting.signal(rustix::process::Signal::TERM)?;
    waiting.await_end()?;
    cluster.start_agent(&nodes[1], &["--services-only"])?;
    await_report(&nodes[1], &format!("endpoint {} is outside its podCIDRs", web.addresses[0]))?;
    cluster.stop_agent(&nodes[1])?;

    for node in &nodes {
        cluster.start_agent(node, &["--services-only", "--workload-range", flannel::range(V4)])?;
    }
    assert_eq!(caller.tcp((cluster_ip(1, V4), 80))?.client, caller.addresses[0]);
    web.tcp((cluster_ip(1, V4), 80))?;
    nodes.iter().try_for_each(|node| await_report(node, "none reported"))
}
