//! Each kind of Service, and each of its settings.

use std::{collections::BTreeSet, net::SocketAddr, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use selvedge_lab::eventually;
use selvedge_model::{
    Family::{V4, V6},
    Protocol::{Tcp, Udp},
};
use serde_json::json;

use super::bed::{
    Cluster, DUAL, SINGLE, await_http, await_report, http_get,
    objects::{cluster_ip, endpoint, gateway, ingress, public_ip, service, slice, slices, terminating},
    report,
};
use crate::{
    Test, TestEnv,
    bed::{Caller, at, localhost, names},
};

pub fn tests() -> Vec<Test> {
    super::list![
        every_kind_of_frontend_leads_to_the_pods,
        source_ranges_fail_closed_and_no_service_harms_another,
        local_traffic_policies_and_their_health_port,
        a_client_keeps_its_pod_until_its_affinity_runs_out,
        an_annotation_keeps_the_clients_address_through_any_node,
        node_ports_open_only_at_the_chosen_addresses,
        headless_external_name_and_other_proxies_services_are_ignored["nft"],
        an_object_that_cannot_be_used_is_reported_and_affects_no_other,
    ]
}

fn every_kind_of_frontend_leads_to_the_pods(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, DUAL, &[])?;
    let (near, far, caller) = (cluster.pod(0, "near")?, cluster.pod(1, "far")?, cluster.pod(0, "caller")?);
    let node = &cluster.nodes[0];
    let client = &cluster.client;
    let public = |number| Vec::from_iter(DUAL.iter().map(|&family| public_ip(number, family)));
    let balancer = |name, number: u8, mode, sources: &[String]| {
        let spec = json!({ "type": "LoadBalancer", "externalIPs": public(100 + number), "loadBalancerSourceRanges": sources });
        let service = service(
            name,
            number.into(),
            DUAL,
            json!({ "spec": spec, "status": ingress(public(number), mode) }),
        );
        slices(name, &[&near, &far]).into_iter().chain([service])
    };
    let only_client = [format!(" {}/32", client.addresses[0]), format!("{}/128", client.addresses[1])];
    cluster.apply(balancer("web", 1, "VIP", &[]).chain(balancer("walled", 2, "VIP", &only_client)))?;
    cluster.apply(balancer("proxied", 3, "Proxy", &[]).chain([service("empty", 4, DUAL, json!({}))]))?;

    for &family in DUAL {
        let node_port = |index: usize| (cluster.nodes[index].address(family).unwrap(), 30_001);
        let virtual_addresses = [cluster_ip(1, family), public_ip(1, family), public_ip(101, family)];
        for from in [caller.netns(), node.netns(), client.netns()] {
            for to in
                virtual_addresses.map(|address| (address, 80)).into_iter().chain([node_port(0), node_port(1)])
            {
                assert_eq!(from.responders(to)?, names(["near", "far"]), "{to:?}");
            }
            for address in virtual_addresses {
                from.call(Udp, (address, 53))?;
            }
            from.call(Udp, (node_port(0).0, 31_001))?;
            assert!(from.is_refused(Tcp, (cluster_ip(4, family), 80)), "a service with no endpoints");
            assert!(
                from.is_refused(Tcp, (cluster_ip(1, family), 81)),
                "a port that the service does not have"
            );
            assert!(from.is_refused(Tcp, (cluster_ip(99, family), 80)), "an address that no service has");
        }
        let seen = |from: &dyn Fn() -> Result<selvedge_lab::Response>| {
            (0..40).map(|_| Ok(from()?.client)).collect::<Result<BTreeSet<_>>>()
        };
        assert_eq!(
            seen(&|| caller.tcp((cluster_ip(1, family), 80)))?,
            caller.address(family).into_iter().collect()
        );
        assert_eq!(seen(&|| client.tcp(node_port(0)))?, [gateway(0, family)].into());
        assert_eq!(
            near.responders((cluster_ip(1, family), 80))?,
            names(["near", "far"]),
            "a pod calls itself"
        );

        client.tcp((public_ip(2, family), 80))?;
        assert!(caller.times_out(Tcp, (public_ip(2, family), 80)), "a source that is not allowed");
        caller
            .tcp((public_ip(102, family), 80))
            .context("source ranges are for the balancer's address alone")?;

        assert!(client.times_out(Tcp, (public_ip(3, family), 80)), "a balancer that is a proxy");
        client.tcp((node.address(family).unwrap(), 30_003))?;
    }
    assert_eq!(node.responders(localhost(30_001))?, names(["near", "far"]));
    assert!(report(node)?.contains("none reported"), "{}", report(node)?);

    cluster.api.delete("services/web")?;
    cluster.await_sync()?;
    assert!(
        caller.is_refused(Tcp, (cluster_ip(1, V4), 80))
            && client.is_refused(Tcp, at(&node.addresses, 30_001))
    );
    Ok(())
}

fn source_ranges_fail_closed_and_no_service_harms_another(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, DUAL, &[])?;
    let (web, thief) = (cluster.pod(1, "web")?, cluster.pod(0, "thief")?);
    let node = &cluster.nodes[0];
    let client = &cluster.client;
    let balancer = |name, number: u8, ranges: &[&str], annotation: Option<&str>| {
        let more = json!({
            "metadata": { "annotations": { "service.beta.kubernetes.io/load-balancer-source-ranges": annotation } },
            "spec": { "type": "LoadBalancer", "loadBalancerSourceRanges": ranges },
            "status": ingress([V4, V6].map(|family| public_ip(number, family)), "VIP"),
        });
        slices(name, &[&web]).into_iter().chain([service(name, number.into(), DUAL, more)])
    };
    cluster.apply(
        balancer("field", 1, &["0.0.0.0/0"], None)
            .chain(balancer("annotated", 2, &[], Some("::/0")))
            .chain(balancer("blank", 3, &[], Some(""))),
    )?;
    client.tcp((public_ip(1, V4), 80))?;
    client.tcp((public_ip(2, V6), 80))?;
    for (number, family) in [(1, V6), (2, V4), (3, V4), (3, V6)] {
        assert!(client.times_out(Tcp, (public_ip(number, family), 80)), "{number} in {family}");
    }
    await_report(node, "none of its source ranges is IPv6, so 2001:db8:1::1 denies all clients")?;

    // One Service claims a node's address with another Service's node port, and one expands to 25 million frontends.
    let ports = |numbers: std::ops::Range<u16>| {
        Vec::from_iter(numbers.map(|port| json!({ "name": format!("p{port}"), "port": port })))
    };
    let addresses =
        Vec::from_iter((0..5000).map(|number| format!("198.19.{}.{}", number / 250, number % 250 + 1)));
    let huge = json!({ "spec": { "ports": ports(1..5001), "externalIPs": addresses } });
    let on_node =
        json!({ "spec": { "ports": [{ "name": "http", "port": 30_001 }], "externalIPs": node.addresses } });
    let services = [service("huge", 4, DUAL, huge), service("thief", 5, DUAL, on_node)];
    cluster.apply(slices("thief", &[&thief]).into_iter().chain(services))?;
    await_report(node, r#"service "default/huge": it is not served"#)?;
    await_report(node, r#":30001/tcp belongs to service "default/field""#)?;
    for &address in &node.addresses {
        assert_eq!(client.tcp((address, 30_001))?.name, "web");
        assert_eq!(cluster.nodes[1].tcp((address, 30_001))?.name, "web");
    }
    cluster.api.delete("services/field")?;
    cluster.await_sync()?;
    assert_eq!(client.tcp(at(&node.addresses, 30_001))?.name, "thief");
    Ok(())
}

fn local_traffic_policies_and_their_health_port(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, SINGLE, &[])?;
    let (near, far) = (cluster.pod(0, "near")?, cluster.pod(1, "far")?);
    let caller = cluster.pod(0, "caller")?;
    let client = &cluster.client;
    let nodes = &cluster.nodes;
    let spec =
        json!({ "type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 32_000 });
    let external =
        service("outer", 1, SINGLE, json!({ "spec": spec, "status": ingress([public_ip(1, V4)], "VIP") }));
    let internal = service(
        "inner",
        2,
        SINGLE,
        json!({ "spec": { "type": "NodePort", "internalTrafficPolicy": "Local" } }),
    );
    let both = |endpoints: &[_]| ["outer-a", "inner-a"].map(|name| slice(name, V4, endpoints.to_vec()));
    cluster
        .apply([external, internal].into_iter().chain(both(&[endpoint(&near, V4), endpoint(&far, V4)])))?;
    let balancer = (public_ip(1, V4), 80);
    let node_port = at(&nodes[0].addresses, 30_001);
    let health = at(&nodes[0].addresses, 32_000);

    for to in [balancer.into(), node_port] {
        assert_eq!((client.responders(to)?, client.tcp(to)?.client), (names(["near"]), client.addresses[0]));
        assert_eq!(caller.responders(to)?, names(["near", "far"]));
        assert_eq!(nodes[0].responders(to)?, names(["near", "far"]));
    }
    assert_eq!(caller.responders((cluster_ip(2, V4), 80))?, names(["near"]));
    assert_eq!(nodes[1].responders((cluster_ip(2, V4), 80))?, names(["far"]));
    assert_eq!(client.responders(at(&nodes[0].addresses, 30_002))?, names(["near", "far"]));
    let expected = json!({ "service": { "namespace": "default", "name": "outer" }, "localEndpoints": 1, "serviceProxyHealthy": true });
    assert_eq!(await_http(client, health, "/healthz", 200)?, expected);

    // The node's last pod is terminating: the health check fails at once, and what the load balancer still sends is
    // served.
    cluster.apply(both(&[terminating(endpoint(&near, V4)), endpoint(&far, V4)]))?;
    assert_eq!(http_get(&client.namespace, health, "/healthz")?.0, 503);
    assert_eq!(http_get(&client.namespace, at(&nodes[1].addresses, 32_000), "/")?.0, 200);
    assert_eq!(client.responders(balancer)?, names(["near"]));
    assert_eq!(caller.responders(balancer)?, names(["far"]));
    assert_eq!(caller.responders((cluster_ip(2, V4), 80))?, names(["near"]));

    cluster.apply(both(&[endpoint(&far, V4)]))?;
    assert!(client.is_refused(Tcp, balancer) && caller.is_refused(Tcp, (cluster_ip(2, V4), 80)));
    assert_eq!(caller.responders(balancer)?, names(["far"]));

    cluster.api.delete("services/outer")?;
    eventually(|| client.is_refused(Tcp, health).then_some(()).context("the health port is still open"))
}

fn a_client_keeps_its_pod_until_its_affinity_runs_out(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, SINGLE, &[])?;
    let (one, other, caller) = (cluster.pod(0, "one")?, cluster.pod(1, "other")?, cluster.pod(0, "caller")?);
    let sticky = |name, number, seconds: u32| {
        let config = json!({ "clientIP": { "timeoutSeconds": seconds } });
        let spec =
            json!({ "type": "NodePort", "sessionAffinity": "ClientIP", "sessionAffinityConfig": config });
        slices(name, &[&one, &other]).into_iter().chain([service(
            name,
            number,
            SINGLE,
            json!({ "spec": spec }),
        )])
    };
    cluster.apply(sticky("long", 1, 3600).chain(sticky("brief", 2, 1)))?;
    let (long, brief) = ((cluster_ip(1, V4), 80), (cluster_ip(2, V4), 80));
    let chosen = caller.responders(long)?;
    assert_eq!(
        (chosen.len(), cluster.client.responders(at(&cluster.nodes[1].addresses, 30_001))?.len()),
        (1, 1)
    );

    // After each pause, the other pod is chosen with a probability of one half.
    let first = caller.tcp(brief)?.name;
    let moves = |_| {
        thread::sleep(Duration::from_millis(1200));
        caller.tcp(brief).is_ok_and(|answer| answer.name != first)
    };
    ensure!((0..35).any(moves), "the affinity never ran out");
    assert_eq!(caller.responders(long)?, chosen);

    let (leaving, staying) = if chosen.contains("one") { (&one, &other) } else { (&other, &one) };
    cluster.apply([slice("long-ipv4", V4, [terminating(endpoint(leaving, V4)), endpoint(staying, V4)])])?;
    eventually(|| {
        (caller.tcp(long)?.name == staying.name()).then_some(()).context("it keeps a terminating pod")
    })
}

fn an_annotation_keeps_the_clients_address_through_any_node(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, DUAL, &[])?;
    let web = cluster.pod(1, "web")?;
    let client = &cluster.client;
    let nodes = &cluster.nodes;
    let annotated = |value| {
        let annotations = json!({ "selvedge/client-ip": value });
        let public = DUAL.iter().map(|&family| public_ip(1, family));
        let more = json!({ "metadata": { "annotations": annotations }, "spec": { "type": "LoadBalancer" }, "status": ingress(public, "VIP") });
        service("web", 1, DUAL, more)
    };
    cluster.apply(slices("web", &[&web]).into_iter().chain([annotated("preserve")]))?;
    for &family in DUAL {
        let own = client.address(family);
        assert_eq!(
            Some(client.connect(Tcp, None, (public_ip(1, family), 80))?.exchange(1 << 20)?.client),
            own
        );
        for node in nodes {
            assert_eq!(Some(client.call(Udp, (node.address(family).unwrap(), 31_001))?.client), own);
            nodes[1].tcp((node.address(family).unwrap(), 30_001))?;
        }
    }
    cluster.apply([annotated("keep")])?;
    assert_eq!(client.tcp((public_ip(1, V4), 80))?.client, gateway(0, V4));
    await_report(&nodes[0], r#"annotation selvedge/client-ip: "keep" is neither preserve nor masquerade"#)
}

fn node_ports_open_only_at_the_chosen_addresses(env: TestEnv) -> Result<()> {
    let mut cluster = Cluster::without_agents(env, SINGLE)?;
    let nodes = cluster.nodes.clone();
    let client = cluster.client.clone();
    client.shell("ip address add 198.19.0.99/16 dev eth0")?;
    nodes[0].shell("ip address add 198.19.0.1/16 dev eth0")?;
    cluster.start_agent(&nodes[0], &["--nodeport-addresses", "primary"])?;
    cluster.start_agent(&nodes[1], &["--nodeport-addresses", "198.19.0.0/16, 127.0.0.0/8"])?;
    cluster.await_overlay()?;
    let pod = cluster.pod(0, "web")?;
    cluster.apply(slices("web", &[&pod]).into_iter().chain([service(
        "web",
        1,
        SINGLE,
        json!({ "spec": { "type": "NodePort" } }),
    )]))?;

    let second = |node: u8| SocketAddr::from(([198, 19, 0, node + 1], 30_001));
    client.tcp(at(&nodes[0].addresses, 30_001))?;
    assert!(client.is_refused(Tcp, second(0)) && nodes[0].is_refused(Tcp, localhost(30_001)));
    assert!(client.is_refused(Tcp, at(&nodes[1].addresses, 30_001)));
    nodes[1].tcp(localhost(30_001))?;
    // As when keepalived moves an address to the node.
    nodes[1].shell("ip address add 198.19.0.2/16 dev eth0")?;
    eventually(|| client.tcp(second(1)).map(drop))
}

fn headless_external_name_and_other_proxies_services_are_ignored(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, SINGLE, &[])?;
    let (web, theirs, caller) =
        (cluster.pod(1, "web")?, cluster.pod(1, "theirs")?, cluster.pod(0, "caller")?);
    let node = &cluster.nodes[0];
    let address = cluster_ip(1, V4);
    let other_proxy = format!(
        "nft 'add table ip other; add chain ip other nat {{ type nat hook prerouting priority -100; }}
              add rule ip other nat ip daddr {address} dnat to {}'",
        theirs.addresses[0]
    );
    node.shell(&other_proxy)?;
    let named = |proxy: Option<&str>| {
        let labels = json!({ "service.kubernetes.io/service-proxy-name": proxy });
        service("web", 1, SINGLE, json!({ "metadata": { "labels": labels }, "spec": { "type": "NodePort" } }))
    };
    let no_address = |kind, address| json!({ "type": kind, "clusterIP": address, "clusterIPs": null, "externalIPs": [public_ip(1, V4)] });
    let mut alias = service("alias", 3, SINGLE, json!({ "spec": no_address("ExternalName", None) }));
    alias["spec"] =
        json!({ "type": "ExternalName", "externalName": "example.com", "ports": alias["spec"]["ports"] });
    let headless = service("headless", 2, SINGLE, json!({ "spec": no_address("ClusterIP", Some("None")) }));
    cluster.apply(
        [named(Some("other")), headless, alias]
            .into_iter()
            .chain(["web", "headless", "alias"].map(|name| slices(name, &[&web]).remove(0))),
    )?;

    assert_eq!(caller.responders((address, 80))?, names(["theirs"]));
    assert!(cluster.client.is_refused(Tcp, at(&node.addresses, 30_001)));
    assert!(caller.times_out(Tcp, (public_ip(1, V4), 80)));
    // The only frontends are those of the marker service and the API server.
    assert_eq!(crate::bed::status(node)?["frontends"], 2);
    assert!(report(node)?.contains("none reported"));

    cluster.apply([named(None)])?;
    assert_eq!(caller.responders((address, 80))?, names(["web"]));
    cluster.apply([named(Some("other"))])?;
    assert_eq!(caller.responders((address, 80))?, names(["theirs"]));
    Ok(())
}

fn an_object_that_cannot_be_used_is_reported_and_affects_no_other(env: TestEnv) -> Result<()> {
    let cluster = Cluster::new(env, SINGLE, &[])?;
    let old = cluster.pod(0, "old")?;
    let young = cluster.pod(1, "young")?;
    let node = &cluster.nodes[0];
    let shared = (public_ip(1, V4), 80);
    let typed = |name, number, addresses| {
        service(name, number, SINGLE, json!({ "spec": { "externalIPs": addresses } }))
    };
    cluster.apply(slices("old", &[&old]).into_iter().chain([typed("old", 1, json!([shared.0]))]))?;
    // Creation timestamps have a resolution of one second. The newer service's name sorts first, so age must decide.
    thread::sleep(Duration::from_millis(1100));
    let thief = typed("athief", 2, json!([shared.0, cluster_ip(3, V4)]));
    cluster.apply(slices("athief", &[&young]).into_iter().chain([thief]))?;
    cluster.apply(slices("victim", &[&old]).into_iter().chain([service("victim", 3, SINGLE, json!({}))]))?;

    assert_eq!(cluster.client.responders(shared)?, names(["old"]));
    assert_eq!(
        young.responders((cluster_ip(3, V4), 80))?,
        names(["old"]),
        "an allocated address wins at any age"
    );
    await_report(node, r#"service "default/athief": 203.0.113.1:80/tcp belongs to service "default/old""#)?;
    assert_eq!(old.responders((cluster_ip(2, V4), 80))?, names(["young"]));

    // The API server accepts all of these objects.
    let mut bad_port = slice("victim-bad", V4, [endpoint(&young, V4)]);
    bad_port["ports"] = json!([{ "name": "http", "port": 70_000 }, { "name": "dns", "protocol": "UDP" }]);
    let everywhere =
        json!({ "spec": { "type": "LoadBalancer" }, "status": ingress([[0, 0, 0, 0].into()], "VIP") });
    cluster
        .api
        .patch("nodes/node1", json!({ "metadata": { "annotations": { "selvedge/overlay": "{" } } }))?;
    cluster.apply(
        slices("greedy", &[&young]).into_iter().chain([bad_port, service("greedy", 4, SINGLE, everywhere)]),
    )?;
    await_report(node, r#"EndpointSlice "default/victim-bad": 70000 is not a port"#)?;
    await_report(node, "its load balancer: 0.0.0.0 is not the address of one machine")?;
    assert!(cluster.client.is_refused(Tcp, at(&node.addresses, 80)));
    assert_eq!(young.responders((cluster_ip(3, V4), 80))?, names(["old"]));
    assert_eq!(old.responders((cluster_ip(4, V4), 80))?, names(["young"]));

    cluster.api.delete("services/old")?;
    cluster.await_sync()?;
    assert_eq!(cluster.client.responders(shared)?, names(["young"]));
    for object in ["services/athief", "services/greedy", "endpointslices/victim-bad"] {
        cluster.api.delete(object)?;
    }
    await_report(node, "none reported")
}
