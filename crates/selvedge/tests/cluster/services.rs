//! Where a new connection to a service ends up.

use std::{collections::BTreeSet, net::Ipv6Addr};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Responder, eventually};
use selvedge_model::{
    Family::{V4, V6},
    Protocol::{Tcp, Udp},
};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, PORTS, Setup, at, fails_with, localhost, names},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        curl_localhost_on_any_node_reaches_a_backend_on_another["curl"],
        a_port_published_on_one_address_answers_only_there["ip"],
        a_range_of_ports_maps_one_to_one,
        inside_and_outside_views_have_their_own_backends,
        source_ranges_keep_other_clients_out,
        connections_are_shared_by_weight,
        a_client_keeps_its_backend_until_that_drains,
        affinity_ends_after_its_timeout["nft"],
        a_draining_backend_keeps_its_connections_and_is_the_last_resort,
        a_workload_reaches_itself_through_its_service,
        a_service_with_no_backend_refuses_at_once,
        a_fixed_backend_may_be_outside_the_cluster_or_on_a_node,
        a_port_that_the_host_listens_on_is_left_to_it,
        a_udp_client_does_not_take_a_published_port,
        maps_grow_under_a_connection,
    ]
}

fn curl_localhost_on_any_node_reaches_a_backend_on_another(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 3, ..DUAL })?;
    let _web = bed.workload(2, "web")?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    for node in &bed.nodes {
        assert!(node.shell("curl -sS --max-time 30 localhost:8000")?.starts_with("web at "));
        assert!(node.is_refused(Tcp, (Ipv6Addr::LOCALHOST, 8000)), "so that a client goes on to 127.0.0.1");
    }
    Ok(())
}

fn a_port_published_on_one_address_answers_only_there(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let (node, other) = (&bed.nodes[0], &bed.nodes[1]);
    node.shell("ip address add 198.18.9.9/16 dev eth0")?;
    let (_one, _all) = (bed.workload(1, "one")?, bed.workload(1, "all")?);
    bed.apply(r#"{one: {ports: ["198.18.9.9:8000:80", "198.18.9.9:8002:80", "127.0.0.1:8001:80"]}, all: {ports: ["8002:80"]}}"#)?;

    assert_eq!(bed.client.tcp(([198, 18, 9, 9], 8000))?.name, "one");
    assert_eq!(other.tcp(([198, 18, 9, 9], 8000))?.name, "one");
    assert!(bed.client.is_refused(Tcp, at(&node.addresses, 8000)) && node.is_refused(Tcp, localhost(8000)));

    assert_eq!(node.tcp(localhost(8001))?.name, "one");
    assert!(
        bed.client.is_refused(Tcp, at(&node.addresses, 8001))
            && node.is_refused(Tcp, at(&node.addresses, 8001))
    );

    assert_eq!(bed.client.tcp(([198, 18, 9, 9], 8002))?.name, "one", "the exact address wins");
    assert_eq!(bed.client.tcp(at(&node.addresses, 8002))?.name, "all");
    assert!(node.is_refused(Tcp, at(&bed.client.addresses, 8002)), "another machine's port is not ours");
    Ok(())
}

fn a_range_of_ports_maps_one_to_one(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let _web = bed.workload(1, "web")?;
    bed.apply(r#"web: {ports: ["8000-8001:80-81", "10000-10999:81"]}"#)?;
    for (published, target) in [(8000, 80), (8001, 81), (10000, 81), (10999, 81)] {
        assert_eq!(bed.client.tcp(at(&bed.nodes[0].addresses, published))?.reached.port(), target);
    }
    assert!(bed.client.is_refused(Tcp, at(&bed.nodes[0].addresses, 11000)));
    Ok(())
}

fn inside_and_outside_views_have_their_own_backends(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 3, ..PLAIN })?;
    let _workloads = [bed.workload(0, "web-0")?, bed.workload(1, "web-1")?];
    let caller = bed.workload(0, "caller")?;
    let (with, without) = (at(&bed.nodes[0].addresses, 8000), at(&bed.nodes[2].addresses, 8000));

    bed.apply(r#"web: {ports: ["8000:80"], outside: local}"#)?;
    assert_eq!(bed.client.responders(with)?, names(["web-0"]));
    assert_eq!(bed.client.tcp(with)?.client, bed.client.addresses[0], "the client's address is kept");
    assert!(bed.client.is_refused(Tcp, without));
    assert_eq!(caller.responders(with)?, names(["web-0", "web-1"]));
    assert_eq!(bed.nodes[2].responders(without)?, names(["web-0", "web-1"]));

    bed.apply(r#"web: {ports: ["8000:80"], inside: local}"#)?;
    let service = (bed.virtual_address("web", V4)?, 80);
    assert_eq!(caller.responders(service)?, names(["web-0"]));
    assert!(bed.nodes[2].is_refused(Tcp, service));
    assert_eq!(bed.client.responders(without)?, names(["web-0", "web-1"]));
    Ok(())
}

fn source_ranges_keep_other_clients_out(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let _web = bed.workload(1, "web")?;
    let (friend, stranger) = (&bed.client, &bed.server);
    let allow = |ranges: &str| {
        bed.apply(&format!(
            r#"web: {{ports: ["8000:80", "8000:53/udp"], affinity: 1h, source_ranges: [{ranges}]}}"#
        ))
    };

    allow(&format!(r#""{}", "{}", 192.0.2.0/24, 192.0.2.128/25"#, friend.addresses[0], friend.addresses[1]))?;
    for (protocol, &address) in [Tcp, Udp]
        .into_iter()
        .flat_map(|protocol| bed.nodes[0].addresses.iter().map(move |address| (protocol, address)))
    {
        assert_eq!(friend.call(protocol, (address, 8000))?.name, "web");
        assert!(stranger.times_out(protocol, (address, 8000)));
    }
    assert_eq!(bed.nodes[0].tcp((bed.virtual_address("web", V4)?, 80))?.name, "web");

    // Affinity must not keep the old client in, and a family that has no range denies all clients.
    allow(&stranger.addresses[0].to_string())?;
    assert_eq!(stranger.tcp(at(&bed.nodes[0].addresses, 8000))?.name, "web");
    assert!(friend.times_out(Tcp, at(&bed.nodes[0].addresses, 8000)));
    assert!(stranger.times_out(Tcp, (bed.nodes[0].addresses[1], 8000)));
    Ok(())
}

fn connections_are_shared_by_weight(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let _light = bed.workload(0, "web-light")?;
    let _heavy = bed.attach(bed.plugin(1, "web-heavy", "SELVEDGE_SERVICE=web;SELVEDGE_WEIGHT=4")?)?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    // Six standard deviations to either side of a fifth.
    let counts = bed.client.count_responses(at(&bed.nodes[0].addresses, 8000), 1500)?;
    assert!((207..=393).contains(&counts["web-light"]), "{counts:?}");
    Ok(())
}

fn a_client_keeps_its_backend_until_that_drains(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, DUAL)?;
    let _workloads = [bed.workload(0, "web-0")?, bed.workload(1, "web-1")?, bed.workload(1, "web-2")?];
    bed.apply(r#"web: {ports: ["8000:80"], affinity: 1h}"#)?;
    let node = bed.nodes[0].clone();
    let frontends = [
        (&bed.client, node.addresses[0], 8000),
        (&bed.client, node.addresses[1], 8000),
        (&node, bed.virtual_address("web", V4)?, 80),
    ];
    let frontends = frontends.map(|(from, address, port)| (from.clone(), (address, port)));
    let chosen = || -> Result<Vec<String>> {
        let only = |all: BTreeSet<String>| {
            all.first().filter(|_| all.len() == 1).cloned().with_context(|| format!("{all:?}"))
        };
        frontends.iter().map(|(from, to)| only(from.responders(*to)?)).collect()
    };

    let first = chosen()?;
    for _ in 0..3 {
        bed.restart(&node, Signal::KILL)?;
        assert_eq!(chosen()?, first, "a restart forgets nobody");
    }
    bed.selvedge(&format!("drain {} --wait", first[0]))?;
    for (before, after) in first.iter().zip(chosen()?) {
        assert_eq!(*before == after, *before != first[0], "only the clients of {} move", first[0]);
    }
    Ok(())
}

fn affinity_ends_after_its_timeout(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let _workloads = (0..8)
        .map(|number| bed.workload(number % 2, &format!("web-{number}")))
        .collect::<Result<Vec<_>>>()?;
    bed.apply(r#"web: {ports: ["8000:80"], affinity: 2s}"#)?;
    let node = &bed.nodes[0];
    let to = at(&bed.nodes[0].addresses, 8000);
    let remembered = || {
        node.shell("nft list ruleset")
            .map(|rules| rules.contains(&format!("{} timeout 2s", bed.client.addresses[0])))
    };
    let first = bed.client.tcp(to)?.name;
    for _ in 0..12 {
        eventually(|| (!remembered()?).then_some(()).context("the client is still remembered"))?;
        if bed.client.tcp(to)?.name != first {
            // Each call renews the affinity entry, so the test sees it however slow the machine is.
            return eventually(|| {
                bed.client.tcp(to).and_then(|_| remembered()?.then_some(()).context("nobody is remembered"))
            });
        }
    }
    anyhow::bail!("the client never got another backend than {first}")
}

fn a_draining_backend_keeps_its_connections_and_is_the_last_resort(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let _old = bed.workload(1, "web-old")?;
    bed.apply(r#"web: {ports: ["8000:80", "8000:53/udp"]}"#)?;
    let to = at(&bed.nodes[0].addresses, 8000);
    let mut connections = [bed.client.connect(Tcp, None, to)?, bed.client.connect(Udp, None, to)?];
    for connection in &mut connections {
        connection.round_trip()?;
    }

    let new = bed.workload(0, "web-new")?;
    eventually(|| fails_with(bed.selvedge("drain web-old --wait --timeout 2s"), "1 connection still open"))?;
    assert_eq!(bed.client.responders(to)?, names(["web-new"]));
    for connection in &mut connections {
        assert_eq!(connection.round_trip()?.name, "web-old");
    }
    bed.selvedge("drain web-old --undo --wait")?;
    assert_eq!(bed.client.responders(to)?, names(["web-new", "web-old"]));

    drop(connections);
    bed.selvedge("drain web-old --wait")?;
    bed.remove(new)?;
    assert_eq!(bed.client.responders(to)?, names(["web-old"]));
    Ok(())
}

fn a_workload_reaches_itself_through_its_service(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let web = bed.workload(0, "web")?;
    bed.apply(r#"web: {ports: ["8000:80", "8000:53/udp"]}"#)?;
    for filtered in [0, 1] {
        // Without br_netfilter there is no such setting.
        bed.nodes[0].shell(&format!(
            "for f in /proc/sys/net/bridge/bridge-nf-call-ip*; do [ ! -e $f ] || echo {filtered} >$f; done"
        ))?;
        for (protocol, port) in [(Tcp, 80), (Udp, 53)] {
            let published = bed.nodes.iter().flat_map(|node| &node.addresses).map(|&address| (address, 8000));
            for to in published
                .chain([(bed.virtual_address("web", V4)?, port), (bed.virtual_address("web", V6)?, port)])
            {
                assert_eq!(web.call(protocol, to)?.name, "web");
            }
        }
    }
    Ok(())
}

fn a_service_with_no_backend_refuses_at_once(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let node = &bed.nodes[0];
    let caller = bed.workload(0, "caller")?;
    let _outside = Responder::start(&bed.server.namespace, "outside", &PORTS)?;
    let backend = bed.server.addresses[0];
    bed.apply(&format!(
        r#"{{empty: {{ports: ["8000:80", "8000:53/udp"], backends: [{{address: {backend}, state: down}}]}},
            old: {{ports: ["8004:80"], backends: [{backend}]}}}}"#
    ))?;
    for (family, &entry) in [V4, V6].into_iter().zip(&node.addresses) {
        let service = bed.virtual_address("empty", family)?;
        assert!(caller.is_refused(Tcp, (service, 80)) && caller.is_refused(Udp, (service, 53)));
        assert!(node.is_refused(Tcp, (service, 80)) && node.is_refused(Tcp, (entry, 8000)));
        assert!(bed.client.is_refused(Tcp, (entry, 8000)) && bed.client.is_refused(Udp, (entry, 8000)));
        assert!(caller.is_refused(Tcp, (service, 99)), "a port that the service does not have");
    }
    assert_eq!(bed.client.tcp((node.addresses[0], 8004))?.name, "outside");
    assert!(bed.client.is_refused(Tcp, (node.addresses[1], 8004)), "an IPv6 client, and only IPv4 backends");
    Ok(())
}

fn a_fixed_backend_may_be_outside_the_cluster_or_on_a_node(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let caller = bed.workload(0, "caller")?;
    for host in [&bed.server, &bed.nodes[0], &bed.nodes[1]] {
        let _listening = Responder::start(&host.namespace, &host.name, &PORTS)?;
        let [v4, v6] = [0, 1].map(|family| std::net::SocketAddr::new(host.addresses[family], 81));
        bed.apply(&format!(r#"db: {{ports: ["5432:5432"], backends: ["{v4}", "{v6}"]}}"#))?;
        assert_eq!(bed.nodes[0].tcp(localhost(5432))?.name, host.name);
        for (family, &entry) in [V4, V6].into_iter().zip(&bed.nodes[0].addresses) {
            let service = (bed.virtual_address("db", family)?, 5432);
            for answer in [
                caller.tcp(service),
                bed.nodes[0].tcp(service),
                bed.client.tcp((entry, 5432)),
                bed.server.tcp((entry, 5432)),
            ] {
                assert_eq!(answer?.name, host.name);
            }
        }
    }
    Ok(())
}

fn a_port_that_the_host_listens_on_is_left_to_it(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let _git = bed.workload(1, "git")?;
    let sshd = Responder::start(&bed.nodes[0].namespace, "sshd", &[(Tcp, 22)])?;
    let [busy, free] = [0, 1].map(|node| at(&bed.nodes[node].addresses, 22));
    let answers = |name: &str| {
        let answer = bed.client.tcp(busy)?;
        ensure!(answer.name == name, "{answer}");
        Ok(())
    };

    fails_with(
        bed.apply(r#"git: {ports: ["22:80"]}"#),
        "on node0: service \"git\": port 22/tcp is left to the process",
    )?;
    answers("sshd")?;
    assert_eq!(bed.client.tcp(free)?.name, "git");
    assert!(bed.selvedge("status")?.contains("port 22/tcp is left to the process"));

    bed.apply(r#"git: {ports: ["22:80"], take_over_host_ports: true}"#)?;
    answers("git")?;
    fails_with(bed.apply(r#"git: {ports: ["22:80"]}"#), "left to the process")?;
    drop(sshd);
    eventually(|| answers("git"))?;
    let _sshd = Responder::start(&bed.nodes[0].namespace, "sshd", &[(Tcp, 22)])?;
    eventually(|| answers("sshd"))?;

    // A port published at another node's address does not conflict with this node's listener.
    bed.apply(&format!(r#"git: {{ports: ["{free}:80"]}}"#))?;
    fails_with(bed.apply(&format!(r#"git: {{ports: ["{busy}:80"]}}"#)), "left to the process")?;

    // A resolver that listens on one loopback address keeps the port at that address only.
    let stub = bed.nodes[0].namespace.enter(|| std::net::TcpListener::bind("127.0.0.53:53"))?;
    bed.apply(r#"git: {ports: ["53:80"]}"#)?;
    assert_eq!(bed.client.tcp(at(&bed.nodes[0].addresses, 53))?.name, "git");
    let connection = bed.nodes[0].connect(Tcp, None, stub.local_addr()?)?;
    stub.set_nonblocking(true)?;
    assert_eq!(Some(eventually(|| Ok(stub.accept()?))?.1), connection.socket().local_addr()?.as_socket());
    Ok(())
}

fn a_udp_client_does_not_take_a_published_port(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let node = &bed.nodes[0];
    let _media = bed.workload(1, "media")?;
    let bind = |port| node.namespace.enter(|| std::net::UdpSocket::bind(("0.0.0.0", port)));
    let _server = bind(51820)?;
    fails_with(bed.apply(r#"media: {ports: ["51820:53/udp"]}"#), "left to the process")?;

    bed.apply(r#"media: {ports: ["40000:53/udp"]}"#)?;
    let _client = bind(40000)?;
    // A new port makes the agent look at the host's sockets.
    bed.apply(r#"media: {ports: ["40000:53/udp", "8000:80"]}"#)?;
    bed.client.call(Udp, at(&node.addresses, 40000)).map(drop)
}

fn maps_grow_under_a_connection(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let _web = bed.workload(1, "web")?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    let to = at(&bed.nodes[0].addresses, 8000);
    let load = crate::load::Load::default()
        .calling(&bed.client.namespace, Tcp, to)
        .holding(&bed.client.namespace, to)?;
    for last in [11000, 13000, 18000] {
        bed.apply(&format!(r#"web: {{ports: ["8000:80", "10000-{last}:80"]}}"#))?;
        assert_eq!(bed.client.tcp(at(&bed.nodes[0].addresses, last))?.name, "web");
    }
    assert!(crate::bed::log(&bed.nodes[0]).contains("rebuilding table"));
    load.finish()
}
