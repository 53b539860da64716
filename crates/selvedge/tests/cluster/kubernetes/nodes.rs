//! Nodes: their pods, their subnets, and the status that they report to Kubernetes and to load balancers.

use std::{fs, io, net::TcpStream, thread, time::Duration};

use anyhow::{Context, Result};
use rustix::process::Signal;
use selvedge_lab::{Responder, Workload, eventually};
use selvedge_listener::bind::{self, Sharing};
use selvedge_model::{Family::V4, Protocol::Tcp};
use serde_json::json;

use super::bed::{
    Cluster, DUAL, SINGLE, await_http, await_report, http_get,
    objects::{cluster_ip, service, slices, subnet},
    report,
};
use crate::{
    Test, TestEnv,
    bed::{Caller, IO_TIMEOUT, PORTS, at, fails_with, localhost, names, status},
    diagnosis::CommandOutput,
    load::Load,
    peers::{await_probes, await_unreachable},
};

pub fn tests() -> Vec<Test> {
    super::list![
            pods_reach_each_other_and_the_world_and_have_host_ports,
            the_newer_of_two_nodes_with_one_subnet_refuses_pods,
        a_dead_nodes_pods_leave_the_rotation_with_no_api_server,
            load_balancers_are_answered_even_while_the_agent_is_replaced,
            a_health_port_is_shared_with_no_other_program_and_outlasts_idle_clients,
            a_service_range_never_cuts_off_what_a_node_uses,
    a_node_without_an_address_reaches_the_api_server_but_is_not_ready,
    node_local_dns_works_and_a_forward_drop_policy_is_reported["iptables-legacy", "nft"],
        ]
}

fn pods_reach_each_other_and_the_world_and_have_host_ports(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::without_agents(env, DUAL)?;
    // This node predates IPv6 in the cluster, so it has only an IPv4 subnet.
    cluster.add_node(&[subnet(2, V4)])?.shell("ip link set eth0 mtu 1400")?;
    let nodes = cluster.nodes.clone();
    let client = cluster.client.clone();
    for node in &nodes {
        cluster.start_agent(node, &["--routing", "direct"])?;
    }
    cluster.await_overlay()?;
    assert_eq!(cluster.api.await_condition("node0", "SelvedgeIsUp")?["status"], "False");
    eventually(|| {
        (status(&nodes[0])?["direct_peers"] == 2).then_some(()).context("the routes are not direct")
    })?;

    let mut plugin = cluster.plugin(1, "web")?;
    plugin.configuration["runtimeConfig"] =
        json!({ "portMappings": [{ "hostPort": 8080, "containerPort": 80, "protocol": "tcp" }] });
    let web = Workload::start(plugin, &PORTS)?;
    let caller = cluster.pod(0, "caller")?;
    let small = cluster.pod(2, "small")?;
    for &family in DUAL {
        let pod = (web.address(family).unwrap(), 80);
        let node = nodes[0].address(family).unwrap();
        assert_eq!(Some(caller.tcp(pod)?.client), caller.address(family));
        nodes[0].tcp(pod)?;
        assert_eq!(caller.tcp((cluster.api.host.address(family).unwrap(), 80))?.client, node);
        assert_eq!(
            Some(client.tcp((nodes[1].address(family).unwrap(), 8080))?.client),
            client.address(family)
        );
        assert!(client.is_refused(Tcp, (node, 8080)));
    }
    assert_eq!(web.tcp(at(&nodes[1].addresses, 8080))?.name, "web");
    assert!(nodes[0].shell(&format!("ip route show {}", subnet(2, V4)))?.contains("mtu 1350"));
    caller.connect(Tcp, None, at(&small.addresses, 80))?.exchange(1 << 20)?;

    // Simulates a node that its cloud has not given a default route yet.
    nodes[0].shell("ip route del default")?;
    assert_eq!(http_get(&nodes[0].namespace, ([10, 96, 0, 1], 443), "/")?.0, 400, "the API server wants TLS");

    cluster.api.delete("nodes/node2")?;
    eventually(|| (status(&nodes[0])?["peers"] == 1).then_some(()).context("the node is still a peer"))?;
    assert!(!nodes[0].shell("ip route")?.contains(&subnet(2, V4)));
    await_report(&nodes[2], "the cluster has no Node of this name")
}

fn the_newer_of_two_nodes_with_one_subnet_refuses_pods(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::new(env, SINGLE, &[])?;
    let (web, caller) = (cluster.pod(1, "web")?, cluster.pod(0, "caller")?);
    cluster.apply(slices("web", &[&web]).into_iter().chain([service("web", 1, SINGLE, json!({}))]))?;
    let load = Load::default().calling(caller.namespace(), Tcp, (cluster_ip(1, V4), 80).into());
    // Creation timestamps in Kubernetes have a resolution of one second.
    thread::sleep(Duration::from_millis(1100));

    for (index, contested) in [(2, "10.244.1.0/24"), (3, "10.244.0.128/25")] {
        let newer = cluster.add_node(&[contested.into()])?;
        cluster.start_agent(&newer, &[])?;
        let reason = format!(r#"its subnet {contested} belongs to node "node{}""#, 3 - index);
        let condition = cluster.api.await_condition(&newer.name, "SelvedgeRefusesPods")?;
        assert_eq!((&condition["status"], &condition["message"]), (&json!("True"), &json!(reason)));
        fails_with(cluster.pod(index, "refused").map(drop), reason.split('"').next().unwrap())?;
        await_report(&cluster.nodes[0], &reason)?;
        await_http(&cluster.client, at(&newer.addresses, 10256), "/healthz", 503)?;
        assert_eq!(
            http_get(&newer.namespace, ([10, 96, 0, 1], 443), "/")?.0,
            400,
            "it still serves services"
        );
    }
    load.finish()?;

    cluster.api.delete("nodes/node1")?;
    assert_eq!(cluster.api.await_condition("node2", "SelvedgeIsUp")?["status"], "False");
    let next_owner = cluster.pod(2, "heir")?;
    eventually(|| {
        (caller.tcp(at(&next_owner.addresses, 80))?.name == "heir")
            .then_some(())
            .context("the old node answers")
    })
}

fn load_balancers_are_answered_even_while_the_agent_is_replaced(env: TestEnv) -> Result<()> {
    const METRICS: &str = "--metrics-address=127.0.0.1:7476";
    let mut cluster = Cluster::new(env, SINGLE, &[METRICS])?;
    let node = cluster.nodes[0].clone();
    let client = cluster.client.clone();
    let web = cluster.pod(0, "web")?;
    let spec =
        json!({ "type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 32_000 });
    cluster.apply(slices("web", &[&web]).into_iter().chain([service(
        "web",
        1,
        SINGLE,
        json!({ "spec": spec }),
    )]))?;
    let (own, of_service) = (at(&node.addresses, 10256), at(&node.addresses, 32_000));
    assert_eq!(await_http(&client, own, "/healthz", 200)?["nodeEligible"], true);
    await_http(&client, own, "/metrics", 404)?;

    // A load balancer needs at least two failures in a row to mark a node down, so one retry is allowed.
    let mut load = Load::default().calling(&client.namespace, Tcp, at(&node.addresses, 30_001));
    for port in [own, of_service] {
        let from = client.namespace.clone();
        let ask = move || http_get(&from, port, "/healthz").ok().filter(|(code, _)| *code == 200);
        load = load.client(&client.namespace, port, move || {
            ask().or_else(&ask).map(drop).ok_or(io::Error::other("unwell"))
        });
    }
    let ready = node.path("ready");
    let mut mistyped = cluster.api.spawn_agent(
        &node,
        &["--workload-range", "10.224.0.0/16", "--ready-file", ready.to_str().unwrap()],
    )?;
    let words = "cannot replace it: node \"node0\": its subnet 10.244.0.0/24 is outside";
    mistyped.await_ready(|output| output.contains(words).then_some(Ok(())).context("it has not said why"))?;
    assert!(!ready.exists(), "a rollout would go on");
    mistyped.signal(Signal::TERM)?;
    mistyped.await_end()?;
    let mut replacement =
        cluster.api.spawn_agent(&node, &[METRICS, "--ready-file", ready.to_str().unwrap()])?;
    eventually(|| node.selvedge(["ready", "--ready-file", ready.to_str().unwrap()], b""))?;
    assert!(!replacement.output().contains(" INFO serving "), "two agents have the node");
    load.await_calls(20)?;
    cluster.stop_agent(&node)?;
    replacement
        .await_ready(|output| output.contains("ready for workloads").then_some(Ok(())).context("it waits"))?;
    cluster.pod(0, "later")?.tcp((cluster_ip(1, V4), 80))?;
    load.finish()?;
    assert_eq!(http_get(&node.namespace, localhost(7476), "/metrics")?.0, 200);
    fs::remove_file(&ready)?;
    fails_with(node.selvedge(["ready", "--ready-file", ready.to_str().unwrap()], b""), "not ready")?;

    // An idle agent does not write to its Node, and neither does a new agent that finds the Node up to date.
    let version =
        || Ok::<_, anyhow::Error>(cluster.api.get("nodes/node0")?["metadata"]["resourceVersion"].take());
    let before = version()?;
    cluster.await_sync()?;
    assert_eq!(version()?, before);

    let taint = json!([{ "key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule" }]);
    cluster.api.patch("nodes/node0", json!({ "spec": { "taints": taint } }))?;
    assert_eq!(await_http(&client, own, "/healthz", 503)?["nodeEligible"], false);
    await_http(&client, own, "/livez", 200)?;
    await_http(&client, of_service, "/healthz", 200).map(drop)
}

fn a_health_port_is_shared_with_no_other_program_and_outlasts_idle_clients(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::without_agents(env, SINGLE)?;
    let node = cluster.nodes[0].clone();
    let client = cluster.client.clone();
    let own = at(&node.addresses, 10256);
    // This listener has SO_REUSEPORT, so the kernel would let the agent share its port.
    let other = node.namespace.enter(|| bind::tcp(([0; 4], 10256).into(), Sharing::WithPredecessor))?;
    cluster.start_agent(&node, &[])?;
    await_report(&node, "answers load balancers at port 10256")?;
    drop(other);
    await_http(&client, own, "/healthz", 200)?;

    let connect = || (0..300).map(|_| TcpStream::connect(own)).collect::<io::Result<Vec<_>>>();
    let idle = cluster.nodes[1].namespace.enter(connect)?;
    assert_eq!(http_get(&client.namespace, own, "/healthz")?.0, 200);
    idle[0].set_read_timeout(Some(IO_TIMEOUT))?;
    assert_eq!(io::read_to_string(&idle[0])?, "", "an idle connection is closed at its deadline");
    Ok(())
}

fn a_service_range_never_cuts_off_what_a_node_uses(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, SINGLE, &[])?;
    let web = cluster.pod(1, "web")?;
    let caller = cluster.pod(0, "caller")?;
    let node = &cluster.nodes[0];
    let range = |name, range| json!({ "apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR", "metadata": { "name": name }, "spec": { "cidrs": [range] } });
    let load = Load::default().calling(caller.namespace(), Tcp, at(&web.addresses, 80)).calling(
        caller.namespace(),
        Tcp,
        at(&cluster.api.host.addresses, 80),
    );
    cluster.apply([
        range("more", "10.100.0.0/16"),
        range("pods", "10.240.0.0/12"),
        range("underlay", "198.18.0.0/24"),
    ])?;

    await_report(node, r#"the service range 10.240.0.0/12 overlaps the addresses of node "node0""#)?;
    await_report(node, "the service range 198.18.0.0/24 overlaps this node's network 198.18.0.0/16")?;
    eventually(|| node.shell("ip route | grep 10.100.0.0/16"))?;
    cluster.await_sync()?;
    assert!(caller.is_refused(Tcp, ([10, 100, 0, 7], 80)), "{}", report(node)?);
    load.finish()
}

fn a_node_without_an_address_reaches_the_api_server_but_is_not_ready(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::without_agents(env, SINGLE)?;
    let (node, ready) = (cluster.nodes[0].clone(), cluster.nodes[0].path("ready"));
    cluster.api.patch("nodes/node0/status", json!({ "status": { "addresses": null } }))?;
    node.shell("echo 0 >/proc/sys/net/ipv4/ip_forward")?;
    cluster.start_agent(&node, &["--ready-file", ready.to_str().unwrap()])?;
    assert_eq!(http_get(&node.namespace, ([10, 96, 0, 1], 443), "/")?.0, 400, "the API server wants TLS");
    await_report(&node, "its Node has no InternalIP")?;
    assert!(!ready.exists() && !node.path("cni").exists());

    let addresses = json!([{ "type": "InternalIP", "address": node.addresses[0] }]);
    cluster.api.patch("nodes/node0/status", json!({ "status": { "addresses": addresses } }))?;
    cluster.api.await_condition("node0", "SelvedgeIsUp")?;
    eventually(|| ready.exists().then_some(()).context("it is not ready"))?;

    // Forwarding stays on when the node loses its overlay, but the host must not become a router.
    cluster.api.patch("nodes/node0/status", json!({ "status": { "addresses": null } }))?;
    await_report(&node, "its Node has no InternalIP")?;
    assert_eq!(node.shell("cat /proc/sys/net/ipv4/ip_forward")?.trim(), "1");
    let outside = cluster.lab.server().addresses[0];
    assert_eq!(cluster.client.tcp((outside, 80))?.name, "outside");
    cluster.client.shell(&format!("ip route add {outside} via {}", node.addresses[0]))?;
    assert!(cluster.client.times_out(Tcp, (outside, 80)));
    Ok(())
}

fn node_local_dns_works_and_a_forward_drop_policy_is_reported(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, DUAL, &[])?;
    let node = &cluster.nodes[0];
    let dns = cluster.pod(1, "dns")?;
    let caller = cluster.pod(0, "caller")?;
    let address = cluster_ip(1, V4);
    cluster.apply(slices("dns", &[&dns]).into_iter().chain([service("dns", 1, SINGLE, json!({}))]))?;

    // Sets up the address and `notrack` rules that NodeLocal DNSCache uses.
    let _cache = Responder::start(&node.namespace, "cache", &PORTS)?;
    node.shell(&format!("ip address add {address}/32 dev lo; nft add table ip cache"))?;
    for hook in ["prerouting", "output"] {
        node.shell(&format!(
            "nft 'add chain ip cache {hook} {{ type filter hook {hook} priority raw; }}
                  add rule ip cache {hook} ip daddr {address} notrack
                  add rule ip cache {hook} ip saddr {address} notrack'"
        ))?;
    }
    assert_eq!([node.tcp((address, 80))?.name, caller.tcp((address, 80))?.name], ["cache"; 2]);

    for program in ["iptables-legacy", "ip6tables-legacy"] {
        let lock = node.path("xtables.lock");
        let policy = |policy| {
            node.shell(&format!("XTABLES_LOCKFILE={} {program} -P FORWARD {policy}", lock.display()))
        };
        policy("DROP")?;
        await_report(node, &format!("chain FORWARD of {program} drops forwarded packets"))?;
        policy("ACCEPT")?;
        await_report(node, "none reported")?;
    }
    Ok(())
}

fn a_dead_nodes_pods_leave_the_rotation_with_no_api_server(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::new(env, SINGLE, &[])?;
    let (near, far, caller) = (cluster.pod(0, "near")?, cluster.pod(1, "far")?, cluster.pod(0, "caller")?);
    cluster.apply(slices("web", &[&near, &far]).into_iter().chain([service("web", 1, SINGLE, json!({}))]))?;
    let [alive, dead] = cluster.nodes.clone().try_into().unwrap();
    let to = (cluster_ip(1, V4), 80);
    await_probes(&alive, 2)?;
    let trace = format!("selvedge trace {}:80", cluster_ip(1, V4));
    CommandOutput::on(&alive, &format!("{trace} --connect"))?
        .expect(0, &["weight 1/2", "Result reachable"])?;
    CommandOutput::on(&alive, "selvedge mesh")?.expect(0, &["every pair works"])?;
    CommandOutput::on(&alive, "selvedge doctor --watch 0s")?.expect(0, &["healthy"])?;

    cluster.api.kill_api_server()?;
    dead.shell("ip link set eth0 down")?;
    await_unreachable(&alive, &["node1"])?;
    assert_eq!(caller.responders(to)?, names(["near"]));
    CommandOutput::on(&alive, &trace)?.expect(0, &["on node1: ready, its node does not answer probes"])?;
    dead.shell("ip link set eth0 up")?;
    await_unreachable(&alive, &[])?;
    assert_eq!(caller.responders(to)?, names(["far", "near"]));
    Ok(())
}
