//! Policy applies by every way in and out.

use anyhow::Result;
use selvedge_beds::kubernetes::policy::app;
use selvedge_lab::{eventually, has_sctp};
use selvedge_model::{
    Family::V4,
    Protocol::{Sctp, Tcp, Udp},
};
use serde_json::json;

use super::{Shop, allowed, await_allowed, check, db_accepts, denied};
use crate::{
    Test, TestEnv,
    bed::{Caller, at},
    diagnosis::CommandOutput,
    kubernetes::{
        bed::{
            Cluster, DUAL, flannel,
            objects::{cluster_ip, gateway, public_ip, service, slices},
        },
        list,
    },
};

pub fn tests() -> Vec<Test> {
    list![
        policy_holds_by_every_way_in["nft"],
        pods_of_the_previous_network_are_restricted_once_selvedge_has_the_node["iptables-legacy", "/usr/lib/cni/bridge"],
    ]
}

fn policy_holds_by_every_way_in(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::new(env, DUAL, &[])?;
    let shop = Shop::restricted(&cluster)?;
    let Shop { db, web, other, near } = &shop;
    let (client, nodes) = (cluster.client.clone(), cluster.nodes.clone());
    let external = json!({ "spec": { "type": "NodePort", "externalIPs": Vec::from_iter(DUAL.iter().map(|&family| public_ip(1, family))) } });
    let preserving = json!({ "metadata": { "annotations": { "selvedge/client-ip": "preserve" } }, "spec": { "type": "NodePort" } });
    let services = [service("db", 1, DUAL, external), service("kept", 2, DUAL, preserving)];
    cluster.apply([slices("db", &[db]), slices("kept", &[db]), services.into()].concat())?;
    let node_port = |node: usize, family, port| (nodes[node].address(family).unwrap(), port);

    let by_selector = DUAL.iter().flat_map(|&family| {
        let straight = (db.address(family).unwrap(), 80);
        let virtual_ip = cluster_ip(1, family);
        let mut calls =
            vec![allowed(web, (virtual_ip, 53)).over(Udp), denied(other, (virtual_ip, 53)).over(Udp)];
        if has_sctp() {
            calls.extend([allowed(web, straight).over(Sctp), denied(other, straight).over(Sctp)]);
        }
        calls.push(allowed(web, node_port(1, family, 30_001)));
        for to in [straight, (virtual_ip, 80), (public_ip(1, family), 80), node_port(0, family, 30_001)] {
            calls.extend([allowed(web, to), denied(other, to), denied(near, to), denied(&nodes[0], to)]);
        }
        for to in [(virtual_ip, 80), node_port(1, family, 30_001), node_port(1, family, 8080)] {
            // The pod's own node is exempt, but neither a client that it masquerades nor a hairpin is.
            calls.extend([
                allowed(&nodes[1], to),
                denied(near, to),
                denied(other, to),
                denied(db, to),
                denied(&client, to),
            ]);
        }
        calls.extend([allowed(&nodes[1], straight), denied(&client, node_port(0, family, 30_002))]);
        calls
    });
    let by_selector = Vec::from_iter(by_selector);
    check(by_selector.clone())?;

    let trace = |line: String| CommandOutput::on(&nodes[0], &format!("selvedge trace {line}"));
    trace(format!("{}:80 --from {}", cluster_ip(1, V4), web.addresses[0]))?.expect(
        0,
        &[
            "egress from pod default/web",
            "ingress to pod default/db is allowed: NetworkPolicy default/db, rule ingress[0]",
        ],
    )?;
    trace(format!("{} --from {}", shop.db(), other.addresses[0]))?.expect(
        1,
        &["is denied: it is isolated by NetworkPolicy default/db, NetworkPolicy default/default-deny"],
    )?;
    trace(shop.db().to_string())?.expect(1, &["ingress to pod default/db is denied"])?;
    CommandOutput::on(&nodes[1], &format!("selvedge trace {} --connect", shop.db()))?
        .expect(0, &["own node always reaches it"])?;

    // Outside clients are judged by their own address, and do not gain the rights of the node that they enter by.
    let blocks = |except: &[_]| {
        let block = |all, family| {
            let except = except
                .iter()
                .filter(|address: &&std::net::IpAddr| selvedge_model::Family::of(**address) == family);
            json!({ "ipBlock": { "cidr": all, "except": Vec::from_iter(except.map(|&address| ipnet::IpNet::from(address))) } })
        };
        json!([block("0.0.0.0/0", DUAL[0]), block("::/0", DUAL[1])])
    };
    client.shell(&format!("ip route add 10.244.0.0/16 via {}", nodes[0].addresses[0]))?;
    let ports = [(0, 30_001), (0, 30_002), (1, 30_001), (1, 30_002), (1, 8080)];
    let published = Vec::from_iter(DUAL.iter().flat_map(|&family| {
        ports
            .map(|(node, port)| node_port(node, family, port))
            .into_iter()
            .chain([(public_ip(1, family), 80)])
    }));
    let routed = [(cluster_ip(1, V4), 80), (db.addresses[0], 80)];
    let all_but_clients = db_accepts(blocks(&[client.addresses.clone(), other.addresses.clone()].concat()));
    cluster.restrict("db", all_but_clients.clone())?;
    await_allowed(near, shop.db())?;
    await_allowed(&nodes[0], shop.db())?;
    eventually(|| nodes[0].shell("nft list ruleset | grep -A3 'set routing_replies4' | grep 10.244.1.0"))?;
    let from_client = published.iter().chain(&routed).map(|&to| denied(&client, to));
    check(from_client.chain([
        denied(other, shop.db()),
        denied(other, node_port(1, V4, 30_001)),
        allowed(db, (cluster_ip(1, V4), 80)),
    ]))?;

    let clients = Vec::from_iter(
        client.addresses.iter().map(|&address| json!({ "ipBlock": { "cidr": ipnet::IpNet::from(address) } })),
    );
    cluster.restrict("db", db_accepts(clients.into()))?;
    await_allowed(&client, published[0].into())?;
    for &to in published.iter().chain(&routed) {
        assert!(client.addresses.contains(&client.tcp(to)?.client), "{to:?}");
    }
    let through_node = format!("{} --from {}", at(&nodes[0].addresses, 30_001), client.addresses[0]);
    eventually(|| trace(through_node.clone())?.expect(0, &[&format!("source {}", client.addresses[0])]))?;

    // Egress is judged by the backend, not by the service's address, and also towards the pod's own node.
    cluster.restrict("db", db_accepts(json!([{ "podSelector": app("web") }])))?;
    let egress = json!([{ "to": [{ "podSelector": app("db") }], "ports": [{ "port": "web" }] }]);
    cluster.restrict("egress", json!({ "podSelector": {}, "policyTypes": ["Egress"], "egress": egress }))?;
    let outside = at(&cluster.api.host.addresses, 80);
    eventually(|| check([denied(web, outside), denied(near, outside)]))?;
    await_allowed(web, shop.db())?;
    let health = at(&nodes[0].addresses, 10_256);
    check([
        allowed(web, (cluster_ip(1, V4), 80)),
        denied(web, at(&db.addresses, 81)),
        denied(web, health),
        denied(web, (gateway(0, V4), 10_256)),
    ])?;
    assert!(nodes[0].tcp(at(&web.addresses, 80)).is_ok() && nodes[0].connect(Tcp, None, health).is_ok());
    CommandOutput::on(&nodes[0], "selvedge mesh")?.expect(0, &["every pair works"])?;
    cluster.api.delete("networkpolicies/egress")?;

    for node in &nodes {
        cluster.stop_agent(node)?;
        cluster.start_agent(node, &["--routing", "direct"])?;
    }
    for (node, pod) in [(&nodes[0], db), (&nodes[1], web)] {
        eventually(|| node.shell(&format!("ip route get {} | grep 'dev eth0'", pod.addresses[0])))?;
    }
    check(by_selector)?;

    // Direct routing cannot keep a client's address, so both the client and the entry node must be allowed.
    cluster.restrict("db", all_but_clients)?;
    await_allowed(&nodes[0], shop.db())?;
    eventually(|| {
        trace(through_node.clone())?
            .expect(1, &["is denied", &format!("for the source {} that this node gives", gateway(0, V4))])
    })?;
    check(published.iter().map(|&to| denied(&client, to)))?;
    cluster.restrict("db", db_accepts(blocks(&[])))?;
    published.iter().try_for_each(|&to| await_allowed(&client, to.into()))
}

fn pods_of_the_previous_network_are_restricted_once_selvedge_has_the_node(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::without_agents(env, DUAL)?;
    let nodes = cluster.nodes.clone();
    flannel::install(&nodes, DUAL)?;
    let shop = Shop::start(&cluster)?;
    shop.restrict(&cluster)?;
    let Shop { db, web, other, near } = &shop;

    for node in &nodes {
        cluster.start_agent(node, &["--services-only"])?;
        assert!(!node.shell("nft list ruleset")?.contains("policy_"));
    }
    check([allowed(other, shop.db())])?;

    for node in &nodes {
        cluster.stop_agent(node)?;
        cluster.start_agent(node, &[])?;
    }
    // Pods on one bridge pass the rules only if the bridge calls netfilter, as flannel requires.
    let is_filtered = nodes[1]
        .shell("cat /proc/sys/net/bridge/bridge-nf-call-ip6tables")
        .is_ok_and(|value| value.trim() == "1");
    let (new_web, newcomer) =
        (cluster.run(cluster.scheduled(1, "new-web", "web")?)?, cluster.app(1, "newcomer")?);
    for pod in [db, near] {
        pod.shell("ip neigh flush all")?;
    }
    check(db.addresses.iter().flat_map(|&address| {
        let to = (address, 80);
        let calls = [
            allowed(web, to),
            allowed(&new_web, to),
            allowed(&nodes[1], to),
            denied(other, to),
            denied(&newcomer, to),
        ];
        calls.into_iter().chain(is_filtered.then(|| denied(near, to)))
    }))
}
