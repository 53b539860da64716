//! Isolated networks and chosen addresses, through the CNI plugin.

use std::{net::SocketAddr, thread};

use anyhow::Result;
use rustix::process::Signal;
use selvedge_lab::{Plugin, Responder, Workload, eventually};
use selvedge_model::{
    Family::{V4, V6},
    Protocol::{Tcp, Udp},
};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, NO_REPLY_TIMEOUT, PLAIN, PORTS, Setup, at, fails_with},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        only_a_shared_network_or_a_published_port_connects_workloads["ip"],
        a_workload_gets_the_address_that_it_chooses,
        services_treat_a_container_on_two_networks_as_one,
        the_only_isolated_workload_stays_closed_when_its_node_forgets_it
    ]
}

fn internal(mut plugin: Plugin) -> Plugin {
    plugin.configuration["internal"] = true.into();
    plugin
}

fn add_interface(workload: &Workload, network: &str) -> Result<Workload> {
    let mut plugin = Plugin { interface: "eth1".into(), arguments: String::new(), ..workload.plugin.clone() };
    plugin.configuration["network"] = network.into();
    Workload::start(plugin, &[])
}

fn ways(workload: &Workload) -> Vec<SocketAddr> {
    workload.addresses.iter().map(|&address| (address, 80).into()).collect()
}

fn assert_reaches(from: &Workload, ways: &[SocketAddr], name: &str) -> Result<()> {
    for &way in ways {
        assert_eq!(from.tcp(way)?.name, name, "from {} to {way}", from.name());
    }
    Ok(())
}

/// The calls run in parallel, since each must time out.
fn assert_closed(pairs: &[(&Workload, &[SocketAddr])]) {
    thread::scope(|scope| {
        for &(from, ways) in pairs {
            let (name, from) = (from.name(), from.namespace());
            for &way in ways {
                scope.spawn(move || assert!(from.times_out(Tcp, way), "{name} reaches {way}"));
            }
        }
    });
}

fn only_a_shared_network_or_a_published_port_connects_workloads(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, DUAL)?;
    let plain = bed.workload(0, "plain")?;
    let db = bed.attach(internal(bed.plugin_on("back", 1, "db")?))?;
    let proxy = bed.attach(bed.plugin_on("front", 1, "proxy")?)?;
    let (near, far) =
        (bed.attach(bed.plugin_on("other", 1, "near")?)?, bed.attach(bed.plugin_on("other", 0, "far")?)?);
    let app = bed.attach(bed.plugin_on("front", 0, "app")?)?;
    bed.apply("db: {ports: [80]}\n  proxy: {ports: [\"8000:80\"]}")?;
    let to_db = [
        ways(&db),
        vec![(bed.virtual_address("db", V4)?, 80).into(), (bed.virtual_address("db", V6)?, 80).into()],
    ]
    .concat();
    let to_proxy = [ways(&proxy), vec![(bed.virtual_address("proxy", V4)?, 80).into()]].concat();
    let addresses = bed.nodes.iter().flat_map(|node| &node.addresses);
    let published = Vec::from_iter(addresses.map(|&address| SocketAddr::new(address, 8000)));

    // A second interface works from its first packet, in both directions and at both of the container's addresses.
    let mut back =
        Plugin { interface: "eth1".into(), arguments: String::new(), ..internal(app.plugin.clone()) };
    back.configuration["network"] = "back".into();
    let second = Workload::start(back, &[])?;
    assert_reaches(&app, &to_db, "db")?;
    assert_eq!(app.counter("TcpExt", "TCPSynRetrans")?, 0);
    assert_reaches(&app, &to_proxy, "proxy")?;
    for caller in [&db, &proxy] {
        assert_reaches(caller, &[ways(&app), ways(&second)].concat(), "app")?;
    }
    assert_reaches(&far, &ways(&near), "near")?;
    for caller in [&plain, &near, &far, &app, &proxy] {
        assert_reaches(caller, &published, "proxy")?;
    }
    for &way in &published {
        assert_eq!(bed.client.tcp(way)?.name, "proxy");
    }
    for node in &bed.nodes {
        node.tcp(at(&db.addresses, 80))?;
    }

    let hosts = [&bed.client, &bed.nodes[0], &bed.nodes[1]];
    let _listening = hosts.map(|host| Responder::start(&host.namespace, "host", &PORTS[..1]).unwrap());
    let to_hosts =
        Vec::from_iter(hosts.iter().flat_map(|host| &host.addresses).map(|&address| (address, 80).into()));
    assert_reaches(&app, &to_hosts, "host")?;
    // It is the node that must close the way out, and not the lack of a route.
    db.shell(
        "ip route add default via 10.32.1.1 dev eth0 onlink; ip -6 route add default via fe80::1 dev eth0",
    )?;
    let (to_plain, to_far) = (ways(&plain), ways(&far));
    let closed: [(_, &[_]); 11] = [
        (&proxy, &to_db),
        (&plain, &to_db),
        (&plain, &to_proxy),
        (&plain, &to_far),
        (&near, &to_proxy),
        (&far, &to_proxy),
        (&far, &to_plain),
        (&proxy, &to_plain),
        (&db, &to_proxy),
        (&db, &published),
        (&db, &to_hosts),
    ];
    assert_closed(&closed);
    assert!(near.times_out(Udp, at(&proxy.addresses, 53)));

    bed.selvedge("drain app")?;
    assert_eq!(bed.selvedge("get workloads app -o json")?.matches("\"draining\"").count(), 2);

    // Leaving a network cuts its connections, and the remaining interface takes over the routes.
    let mut open = app.connect(Tcp, None, at(&proxy.addresses, 80))?;
    let mut inbound = proxy.connect(Tcp, None, at(&second.addresses, 80))?;
    open.round_trip().and(inbound.round_trip())?;
    app.plugin.run("DEL")?;
    for connection in [&mut open, &mut inbound] {
        connection.socket().set_read_timeout(Some(NO_REPLY_TIMEOUT))?;
        eventually(|| fails_with(connection.round_trip().map_err(Into::into), ""))?;
    }
    assert_reaches(&app, &to_db, "db")?;

    bed.stop(&bed.server.clone(), Signal::TERM)?;
    for node in bed.nodes.clone() {
        bed.stop(&node, Signal::KILL)?;
    }
    assert_closed(&closed);
    for node in &bed.nodes {
        bed.lab.start_agent(node, &[])?;
    }
    let late = eventually(|| Workload::start(bed.plugin_on("front", 1, "late")?, &PORTS))?;
    eventually(|| Workload::start(bed.plugin(0, "ready", "")?, &PORTS))?;
    assert_reaches(&late, &ways(&proxy), "proxy")?;
    assert_reaches(&app, &to_db, "db")?;
    let to_late = ways(&late);
    assert_closed(&[&closed[..], &[(&near, &to_late[..]), (&plain, &to_late), (&app, &to_proxy)]].concat());
    Ok(())
}

fn services_treat_a_container_on_two_networks_as_one(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let app = bed.attach(bed.plugin_on("front", 0, "app")?)?;
    let second = add_interface(&app, "back")?;
    let friend = bed.attach(bed.plugin_on("front", 1, "friend")?)?;
    let stranger = bed.attach(bed.plugin_on("back", 1, "stranger")?)?;
    bed.apply("app: {ports: [\"8000:80\"], allow_from: [app, friend]}\n  friend: {ports: [80]}")?;

    let virtual_address = SocketAddr::new(bed.virtual_address("app", V4)?, 80);
    for source in [app.addresses[0], second.addresses[0]] {
        app.connect(Tcp, Some((source, 0).into()), virtual_address)?.round_trip()?;
    }
    let published = Vec::from_iter(bed.nodes.iter().map(|node| at(&node.addresses, 8000)));
    assert_reaches(&friend, &published, "app")?;
    assert_closed(&[(&stranger, &[ways(&app), ways(&second), published].concat())]);
    Ok(())
}

fn a_workload_gets_the_address_that_it_chooses(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, DUAL)?;
    let start = |bed: &Bed, name: &str, addresses: &str| {
        Workload::start(bed.plugin(0, name, &format!("IP={addresses}"))?, &PORTS)
    };
    let any = bed.workload(0, "any")?;
    let fixed = bed.await_known(start(&bed, "fixed", "10.32.0.77")?)?;
    assert_eq!(fixed.addresses[0].to_string(), "10.32.0.77");
    assert_reaches(&bed.workload(1, "caller")?, &ways(&fixed), "fixed")?;
    for (addresses, error) in [
        ("10.32.0.77", "in use by workload \\\"fixed"),
        ("10.32.1.77", "not among this node's addresses, 10.32.0.2 to 10.32.0.254"),
        ("10.32.0.1", "not among this node's addresses"),
        ("10.32.0.78,10.32.0.79", "do not go together"),
        ("ten", "not an IP address"),
    ] {
        fails_with(start(&bed, "rival", addresses).map(drop), error)?;
    }

    let isolated =
        bed.attach(Plugin { arguments: "IP=10.32.0.88".into(), ..bed.plugin_on("back", 0, "isolated")? })?;
    let moved = bed.await_known(start(&bed, "moved", "10.32.0.99")?)?;
    let back = add_interface(&moved, "back")?.plugin;

    // Neither a successor nor the same container has to wait for the server to end the quarantine.
    bed.stop(&bed.server.clone(), Signal::TERM)?;
    fixed.stop()?;
    start(&bed, "successor", "10.32.0.77")?;
    isolated.stop()?;
    fails_with(start(&bed, "stranger", "10.32.0.88").map(drop), "the traffic of its last owner")?;
    // Other nodes have not heard that this one has left its isolated network.
    back.run("DEL")?;
    moved.stop()?;
    fails_with(start(&bed, "stranger", "10.32.0.99").map(drop), "the traffic of its last owner")?;
    any.plugin.run("DEL")?;
    let again = Plugin { arguments: format!("IP={}", any.addresses[1]), ..any.plugin.clone() };
    assert_eq!(Workload::start(again, &[])?.addresses, any.addresses);
    Ok(())
}

fn the_only_isolated_workload_stays_closed_when_its_node_forgets_it(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let (db, node) = (bed.attach(bed.plugin_on("back", 0, "db")?)?, bed.nodes[0].clone());
    bed.stop(&node, Signal::TERM)?;
    std::fs::remove_file(node.path("state/workloads.json"))?;
    bed.start(&node)?;
    bed.await_removed("db")?;
    // Not even the server knows of the workload now.
    bed.stop(&node, Signal::TERM)?;
    bed.start(&node)?;
    let caller = bed.workload(0, "caller")?;
    node.tcp(at(&db.addresses, 80))?;
    assert_closed(&[(&caller, &ways(&db))]);
    Ok(())
}
