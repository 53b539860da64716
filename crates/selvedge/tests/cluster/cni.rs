//! The CNI plugin, called as runtimes call it.

use std::{collections::HashSet, fs, net::IpAddr, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Plugin, Workload, eventually};
use selvedge_model::Protocol::{Tcp, Udp};
use serde_json::{Value, json};

use crate::{
    PROGRAM, Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, PORTS, Setup, at, fails_with, localhost, status},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        the_result_format_follows_the_cni_version,
        bad_input_gets_the_specifications_error_and_attaches_nothing,
        check_detects_a_missing_route_link_or_address["ip"],
        gc_keeps_only_valid_attachments,
        a_container_with_several_interfaces_replies_through_the_right_one["ip"],
        a_host_port_belongs_to_one_workload_on_one_node,
        a_late_del_leaves_the_new_owner_alone,
        addresses_survive_the_agent_and_are_not_reused_at_once,
        del_succeeds_while_the_agent_is_down,
        a_reboot_frees_the_addresses_of_dead_containers,
        no_address_is_given_twice_or_leaked_while_the_agent_is_killed,
        the_agent_installs_a_plugin_that_works,
    ]
}

const ONE: Setup = Setup { nodes: 1, ..PLAIN };

fn with(mut plugin: Plugin, key: &str, value: Value) -> Plugin {
    plugin.configuration[key] = value;
    plugin
}

fn mapping(plugin: Plugin, mappings: Value) -> Plugin {
    with(plugin, "runtimeConfig", json!({ "portMappings": mappings }))
}

#[track_caller]
fn assert_fails(called: Result<Value, Value>, code: u64, words: &str) {
    let error = called.expect_err(words);
    assert!(
        error["code"] == code && error["msg"].as_str().is_some_and(|text| text.contains(words)),
        "{error}"
    );
    assert!(error["cniVersion"].is_string());
}

fn the_result_format_follows_the_cni_version(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 1, ..DUAL })?;
    for version in ["0.3.1", "0.4.0", "1.0.0", "1.1.0"] {
        let plugin = with(bed.plugin(0, "c", "IgnoreUnknown=1;OTHER=x")?, "cniVersion", version.into());
        assert!(
            plugin.run("VERSION")?["supportedVersions"]
                .as_array()
                .context("no list")?
                .contains(&version.into())
        );
        let result = plugin.run("ADD")?;
        assert_eq!(result["cniVersion"], version);
        for (index, family) in ["4", "6"].into_iter().enumerate() {
            let ip = &result["ips"][index];
            assert_eq!(ip["version"].as_str(), (version < "1.0.0").then_some(family));
            let interface = &result["interfaces"][ip["interface"].as_u64().context("no index")? as usize];
            assert_eq!(
                (interface["name"].as_str(), interface["sandbox"].as_str()),
                (Some("eth0"), plugin.namespace.path().to_str())
            );
            assert_eq!(interface["mtu"].as_u64(), (version == "1.1.0").then_some(1450));
            assert_eq!(
                result["routes"][index],
                json!({ "dst": (["0.0.0.0/0", "::/0"][index]), "gw": ip["gateway"] })
            );
        }
        let plugin = with(plugin, "prevResult", result);
        for (command, since) in [("CHECK", "0.4.0"), ("STATUS", "1.1.0"), ("GC", "1.1.0")] {
            match plugin.call(command)? {
                called if version < since => assert_fails(called, 1, since),
                called => assert_eq!(called, Ok(Value::Null)),
            }
        }
        assert_eq!([plugin.run("DEL")?, plugin.run("DEL")?], [Value::Null, Value::Null]);
        assert!(!plugin.proc_net("dev")?.contains("eth0"));
    }
    Ok(())
}

fn bad_input_gets_the_specifications_error_and_attaches_nothing(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, ONE)?;
    let good = bed.plugin(0, "c", "")?;
    let arguments = |text: &str| Plugin { arguments: text.into(), ..good.clone() };
    let port = |port| json!({ "hostPort": port, "containerPort": 80 });
    for (plugin, code, words) in [
        (with(good.clone(), "cniVersion", "0.2.0".into()), 1, "0.2.0"),
        (with(good.clone(), "name", 7.into()), 6, "cannot be read"),
        (Plugin { container: "a/b".into(), ..good.clone() }, 4, "CNI_CONTAINERID"),
        (Plugin { namespace: bed.nodes[0].namespace.clone(), ..good.clone() }, 4, "the node's own"),
        (arguments("SELVEDGE_SERVICE=a/b"), 7, "service name"),
        (arguments("SELVEDGE_WEIGHT=0"), 7, "weight"),
        (mapping(good.clone(), json!([port(70000)])), 7, "70000"),
        (mapping(good.clone(), json!([port(80), port(80)])), 100, "mapped twice"),
        (
            mapping(good.clone(), json!([{ "hostPort": 1, "containerPort": 1, "hostIP": "10.48.0.9" }])),
            100,
            "service range",
        ),
        (mapping(good.clone(), json!([port(7471)])), 100, "Selvedge's agent uses it"),
    ] {
        assert_fails(plugin.call("ADD")?, code, words);
        assert!(!good.proc_net("dev")?.contains("eth0"), "{words}");
    }
    assert_eq!(status(&bed.nodes[0])?["workloads"], 0);

    let first = Workload::start(good.clone(), &PORTS)?;
    assert_fails(good.call("ADD")?, 100, "already has an interface");
    bed.nodes[0].tcp(at(&first.addresses, 80)).map(drop)
}

fn check_detects_a_missing_route_link_or_address(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, ONE)?;
    assert_fails(bed.plugin(0, "stranger", "")?.call("CHECK")?, 3, "not attached");
    for (damage, words) in [
        ("route del default", "route"),
        ("link set eth0 down", "is down"),
        ("address flush eth0", "lost the address"),
    ] {
        let plugin = bed.plugin(0, "c", "")?;
        plugin.run("ADD")?;
        plugin.run("CHECK")?;
        plugin.shell(&format!("ip {damage}"))?;
        assert_fails(plugin.call("CHECK")?, 100, words);
    }
    Ok(())
}

fn a_container_with_several_interfaces_replies_through_the_right_one(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let peer = bed.workload(1, "peer")?;
    let plugin = bed.plugin(0, "web", "SELVEDGE_SERVICE=web")?;
    plugin.shell("ip link add other up type veth peer name its-peer; ip link set its-peer up; ip route add default dev other; ip -6 route add default dev other")?;
    let web = bed.attach(plugin)?;
    let plain = bed.workload(0, "plain")?;
    bed.apply(r#"{web: {ports: ["8000:80"]}, plain: {ports: ["8001:80"]}}"#)?;
    for workload in [&web, &plain] {
        let second = Plugin { interface: "eth1".into(), arguments: String::new(), ..workload.plugin.clone() };
        let result = second.run("ADD")?;
        second.run("CHECK")?;
        let address: ipnet::IpNet = result["ips"][0]["address"].as_str().context("no address")?.parse()?;
        peer.tcp((address.addr(), 80))?;
        for (&own, &address) in workload.addresses.iter().zip(&peer.addresses) {
            assert_eq!(workload.tcp((address, 80))?.client, own);
        }
    }
    for &entry in bed.nodes.iter().flat_map(|node| &node.addresses) {
        assert_eq!(
            [bed.client.tcp((entry, 8000))?.name, bed.client.tcp((entry, 8001))?.name],
            ["web", "plain"]
        );
    }
    assert!(web.shell("ip route show default")?.contains("other"));
    Ok(())
}

fn gc_keeps_only_valid_attachments(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, ONE)?;
    let (kept, leaked) = (bed.workload(0, "kept")?, bed.workload(0, "leaked")?);
    let foreign = bed.attach(with(bed.plugin(0, "foreign", "")?, "name", "another-network".into()))?;
    with(
        kept.plugin.clone(),
        "cni.dev/valid-attachments",
        json!([{ "containerID": "kept", "ifname": "eth0" }]),
    )
    .run("GC")?;
    assert!(!leaked.proc_net("dev")?.contains("eth0"));
    bed.await_removed("leaked")?;
    kept.tcp(at(&foreign.addresses, 80)).map(drop)
}

fn a_host_port_belongs_to_one_workload_on_one_node(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let node = &bed.nodes[0];
    let port = |port| json!([{ "hostPort": port, "containerPort": 80 }]);
    bed.apply(r#"{web: {ports: ["8000:80"]}, late: {ports: [80]}}"#)?;
    let mappings = json!([ { "hostPort": 8080, "containerPort": 80, "protocol": "tcp" },
        { "hostPort": 5353, "containerPort": 53, "protocol": "udp", "hostIP": "127.0.0.1" },
    ]);
    let first = Workload::start(mapping(bed.plugin(0, "first", "")?, mappings), &PORTS)?;
    for (&address, &client) in node.addresses.iter().zip(&bed.client.addresses) {
        assert_eq!(bed.client.tcp((address, 8080))?.client, client);
        assert_eq!(first.tcp((address, 8080))?.name, "first");
    }
    assert_eq!(node.call(Udp, localhost(5353))?.name, "first");
    assert!(bed.client.is_refused(Udp, at(&node.addresses, 5353)));
    assert!(bed.client.is_refused(Tcp, at(&bed.nodes[1].addresses, 8080)));

    let _elsewhere = bed.attach(mapping(bed.plugin(1, "elsewhere", "")?, port(8080)))?;
    assert_eq!(bed.client.tcp(at(&bed.nodes[1].addresses, 8080))?.name, "elsewhere");
    let _sshd = node.namespace.enter(|| std::net::TcpListener::bind("0.0.0.0:22"))?;
    for (taken, words) in [
        (8080, "already mapped to workload \"first\""),
        (8000, "by service \"web\""),
        (22, "process of the host"),
    ] {
        for address in [String::new(), node.addresses[0].to_string()] {
            let mappings = json!([{ "hostPort": taken, "containerPort": 80, "hostIP": address }]);
            assert_fails(mapping(bed.plugin(0, "second", "")?, mappings).call("ADD")?, 100, words);
        }
    }

    // The older host port keeps the port, and the service takes over when that workload is removed.
    let _late = bed.workload(1, "late")?;
    fails_with(
        bed.apply(r#"late: {ports: ["8080:80"]}"#),
        "port 8080/tcp belongs to workload \"first:eth0\"",
    )?;
    assert_eq!(bed.client.tcp(at(&node.addresses, 8080))?.name, "first");
    first.stop()?;
    assert_eq!(bed.client.tcp(at(&node.addresses, 8080))?.name, "late");
    Ok(())
}

/// Starts and stops `count` workloads on node 0, to use up addresses that were never allocated. Returns their
/// addresses.
fn cycle(bed: &Bed, count: usize) -> Result<Vec<IpAddr>> {
    let once = |number| {
        let workload = Workload::start(bed.plugin(0, &format!("passing{number}"), "")?, &[])?;
        let address = workload.addresses[0];
        workload.stop().map(|()| address)
    };
    (0..count).map(once).collect()
}

fn a_late_del_leaves_the_new_owner_alone(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, ONE)?;
    let port = json!([{ "hostPort": 8080, "containerPort": 80 }]);
    let dead = bed.attach(mapping(bed.plugin(0, "dead", "")?, port.clone()))?;
    let address = dead.addresses[0];
    let late = Plugin { namespace: bed.plugin(0, "x", "")?.namespace, ..dead.plugin.clone() };
    drop(dead);
    bed.await_removed("dead")?;

    assert!(!cycle(&bed, 252)?.contains(&address), "a freed address is not reused while any other is free");
    let next_owner = bed.attach(mapping(bed.plugin(0, "heir", "")?, port))?;
    assert_eq!(next_owner.addresses[0], address);
    late.run("DEL")?;
    assert_eq!(bed.client.tcp(at(&bed.nodes[0].addresses, 8080))?.name, "heir");
    next_owner.plugin.run("CHECK").map(drop)
}

fn addresses_survive_the_agent_and_are_not_reused_at_once(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, ONE)?;
    let node = bed.nodes[0].clone();
    let running = bed.workload(0, "living")?;
    let mut given = HashSet::from([running.addresses[0]]);
    for signal in [Signal::TERM, Signal::KILL] {
        assert!(given.insert(cycle(&bed, 1)?[0]));
        bed.restart(&node, signal)?;
        running.plugin.run("CHECK")?;
    }
    assert!(given.insert(cycle(&bed, 1)?[0]));

    // Simulates an agent that was killed after replying, but before the file was renamed into place.
    bed.stop(&node, Signal::TERM)?;
    fs::rename(node.path("state/workloads.json"), node.path("state/.workloads.json.new"))?;
    bed.start(&node)?;
    running.plugin.run("CHECK")?;

    bed.stop(&node, Signal::KILL)?;
    assert!(selvedge_files::remove(&node.path("state/workloads.json"))?);
    bed.start(&node)?;
    assert_ne!(cycle(&bed, 1)?[0], running.addresses[0], "not even with the file lost");
    assert!(node.selvedge(["status"], b"")?.contains("belongs to no known workload"));
    node.tcp(at(&running.addresses, 80)).map(drop)
}

fn del_succeeds_while_the_agent_is_down(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, ONE)?;
    let node = bed.nodes[0].clone();
    let leaving = bed.workload(0, "leaving")?;
    bed.stop(&node, Signal::KILL)?;
    leaving.plugin.run("DEL")?;
    assert!(!leaving.proc_net("dev")?.contains("eth0"));
    leaving.plugin.run("STATUS").context("a runtime would report the node as not ready")?;
    assert_fails(leaving.plugin.call("ADD")?, 11, "does not answer");
    bed.start(&node)?;
    bed.await_removed("leaving")
}

fn a_reboot_frees_the_addresses_of_dead_containers(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, ONE)?;
    let node = bed.nodes[0].clone();
    let start = |bed: &Bed, name: String| Workload::start(bed.plugin(0, &name, "")?, &[]);
    let mut all = (0..253).map(|number| start(&bed, format!("c{number}"))).collect::<Result<Vec<_>>>()?;
    fails_with(start(&bed, "more".into()).map(drop), "all 253 addresses")?;

    bed.stop(&node, Signal::KILL)?;
    let dead: HashSet<_> = all.drain(..5).map(|workload| workload.addresses[0]).collect();
    eventually(|| {
        (node.proc_net("dev")?.matches("slv-").count() == 248).then_some(()).context("links linger")
    })?;
    bed.start(&node)?;
    let new = (0..5).map(|number| start(&bed, format!("new{number}"))).collect::<Result<Vec<_>>>()?;
    assert_eq!(new.iter().map(|workload| workload.addresses[0]).collect::<HashSet<_>>(), dead);
    fails_with(start(&bed, "more".into()).map(drop), "all 253 addresses")
}

fn no_address_is_given_twice_or_leaked_while_the_agent_is_killed(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, ONE)?;
    let node = bed.nodes[0].clone();
    let plugins =
        (0..60).map(|number| bed.plugin(0, &format!("c{number}"), "")).collect::<Result<Vec<_>>>()?;
    // A runtime whose ADD fails calls DEL and tries again.
    let start = |plugin: &Plugin| {
        eventually(|| {
            Workload::start(plugin.clone(), &PORTS).or_else(|error| plugin.run("DEL").and(Err(error)))
        })
    };
    let workloads = thread::scope(|scope| {
        let runtimes: Vec<_> = plugins
            .chunks(15)
            .map(|some| scope.spawn(|| some.iter().map(start).collect::<Result<Vec<_>>>()))
            .collect();
        for _ in (0..30).take_while(|_| !runtimes.iter().all(|runtime| runtime.is_finished())) {
            let goal = status(&node)?["workloads"].as_u64().unwrap_or(0) + 3;
            eventually(|| {
                (status(&node)?["workloads"].as_u64() >= Some(goal.min(60)))
                    .then_some(())
                    .context("no progress")
            })?;
            bed.restart(&node, Signal::KILL)?;
        }
        runtimes.into_iter().map(|runtime| runtime.join().unwrap()).collect::<Result<Vec<_>>>()
    })?;
    for workload in workloads.iter().flatten() {
        assert_eq!(node.tcp(at(&workload.addresses, 80))?.name, workload.name());
    }
    assert_eq!(status(&node)?["workloads"], 60);
    workloads.into_iter().flatten().try_for_each(Workload::stop)?;
    ensure!(status(&node)?["workloads"] == 0 && !node.proc_net("dev")?.contains("slv-"));
    Ok(())
}

fn the_agent_installs_a_plugin_that_works(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 0, ..PLAIN })?;
    // The path of the agent's socket is longer than a socket address can hold.
    let node = bed.lab.add_host("node")?;
    let (installed, run) = (node.path("bin/selvedge"), node.path(&"run".repeat(40)));
    fs::remove_file(&installed)?;
    fs::write(&installed, "an older release")?;
    bed.lab.start_agent(&node, &["--run-dir", run.to_str().context("not UTF-8")?])?;
    bed.lab.await_agent(&node)?;
    assert!(fs::read(installed)? == fs::read(PROGRAM)?);
    bed.nodes.push(node);
    let web = bed.workload(0, "web")?;
    bed.nodes[0].tcp(at(&web.addresses, 80)).map(drop)
}
