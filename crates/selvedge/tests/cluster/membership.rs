//! Nodes joining and leaving, and the state that the server persists.

use std::{collections::BTreeSet, fs, thread};

use anyhow::{Context, Result};
use rustix::process::Signal;
use selvedge_lab::{Host, eventually};
use selvedge_model::Protocol::Tcp;
use serde_json::Value;

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, PLAIN, Setup, at, await_saved_ports, fails_with, log, status},
};

pub fn tests() -> Vec<Test> {
    crate::list![
           the_printed_command_joins_a_node,
           a_join_that_cannot_work_says_why["ip"],
           a_copy_of_a_node_cannot_take_its_place["ip"],
    a_node_can_read_but_not_write,
           an_invalid_certificate_is_renewed_without_a_token,
           subnets_are_reused_and_a_removed_node_cannot_take_its_old_one,
           acknowledged_writes_survive_kill_9,
           a_node_reboots_while_no_server_answers["nft", "ip"],
           agents_follow_a_restored_store,
           wait_names_the_nodes_that_lack_the_change,
    wait_fails_on_a_node_that_cannot_serve["ip"],
           an_agent_that_falls_behind_gets_a_snapshot,
           files_of_a_newer_release_are_refused_untouched,
           a_clusters_ranges_cannot_change,
       ]
}

fn token(bed: &Bed) -> Result<String> {
    Ok(fs::read_to_string(bed.server.path("state/token"))?.trim().into())
}

/// Runs an agent that is expected to exit with an error.
fn join(bed: &Bed, host: &Host, token: &str, more: &[&str]) -> Result<String> {
    host.selvedge(
        [&["agent", "--server", &bed.server.addresses[0].to_string(), "--token", token], more].concat(),
        b"",
    )
}

fn the_printed_command_joins_a_node(env: TestEnv) -> Result<()> {
    let mut lab = selvedge_lab::Lab::new(env.sandbox, env.layout, crate::PROGRAM.as_ref(), PLAIN.underlay)?;
    let server = lab.server().clone();
    let node = lab.add_host("node")?;
    let printed = server.path("printed");
    server.namespace.spawn(server.command("selvedge").arg("server").stdout(fs::File::create(&printed)?))?;
    let command = eventually(|| {
        fs::read_to_string(&printed)?
            .lines()
            .find(|line| line.contains("--token"))
            .map(String::from)
            .context("nothing yet")
    })?;
    // The server's own machine can be a node too.
    for host in [&node, &server] {
        host.namespace.spawn(host.command("sh").args(["-c", &command]))?;
    }
    eventually(|| (status(&node)?["peers"] == 1).then_some(()).context("no peer"))?;
    eventually(|| (status(&server)?["peers"] == 1).then_some(()).context("the server's agent has no peer"))?;
    assert_eq!(status(&server)?["address"], server.addresses[0].to_string());
    let open_to_others = server.shell(&format!(
        "find {} {} -perm /077",
        server.path("state").display(),
        node.path("state").display()
    ))?;
    assert_eq!(open_to_others, "");
    Ok(())
}

fn a_join_that_cannot_work_says_why(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let host = bed.lab.add_host("new")?;
    let token = token(&bed)?;
    let flipped = |at: usize| {
        format!("{}{}{}", &token[..at], if &token[at..=at] == "0" { 1 } else { 0 }, &token[at + 1..])
    };

    fails_with(host.selvedge(["agent"], b""), "has not joined a cluster")?;
    fails_with(join(&bed, &host, &token[..90], &[]), "cut short")?;
    fails_with(join(&bed, &host, &flipped(10), &[]), "belongs to another cluster")?;
    fails_with(join(&bed, &host, &flipped(token.len() - 1), &[]), "the token is not this cluster's")?;
    fails_with(join(&bed, &host, &token, &["--node-name", "node0"]), "is already named \"node0\"")?;
    fails_with(join(&bed, &host, &token, &["--node-name", "A/B"]), "node name \"A/B\" contains")?;
    fails_with(
        join(&bed, &host, &token, &["--address", "198.18.9.9"]),
        "no interface of this node has the address",
    )?;

    let taken = bed.nodes[0].addresses[0].to_string();
    host.shell(&format!("ip address add {taken} dev lo; ip address add 10.48.7.1/24 dev eth0"))?;
    fails_with(
        join(&bed, &host, &token, &[]),
        "service range 10.48.0.0/16 overlaps this node's network 10.48.7.0/24",
    )?;
    host.shell("ip address del 10.48.7.1/24 dev eth0; ip route add 10.32.1.0/24 dev eth0; ip route add 10.0.0.0/8 dev eth0")?;
    fails_with(join(&bed, &host, &token, &[]), "overlaps this node's route to 10.32.1.0/24")?;
    host.shell("ip route del 10.32.1.0/24")?;
    bed.server.shell("ip address add 10.40.0.1 dev lo")?;
    fails_with(
        host.selvedge(["agent", "--server", "10.40.0.1", "--token", &token], b""),
        "overlaps the server's address 10.40.0.1",
    )?;
    fails_with(join(&bed, &host, &token, &["--address", &taken]), "node \"node0\" already has the address")?;
    host.shell(&format!("ip address del {taken}/32 dev lo"))?;

    assert_eq!(bed.get("nodes")?["nodes"].as_object().context("no nodes")?.len(), 1);
    bed.start(&host)?;
    assert!(!log(&host).contains(&token[token.len() - 32..]));
    Ok(())
}

fn a_copy_of_a_node_cannot_take_its_place(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let original = bed.nodes[1].clone();
    let copy = bed.lab.add_host("copy")?;
    let _web = bed.workload(1, "web")?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    await_saved_ports(&original, "8000")?;
    copy.shell(&format!("cp -a {} {}", original.path("state").display(), copy.path("state").display()))?;
    bed.lab.start_agent(&copy, &["--node-name", "node1"])?;
    eventually(|| {
        log(&copy).contains("is already connected from").then_some(()).context("the copy was not refused")
    })?;
    bed.await_sync()?;
    assert_eq!(bed.client.tcp(at(&bed.nodes[0].addresses, 8000))?.name, "web");

    // The original node may change its address.
    bed.stop(&copy, Signal::KILL)?;
    bed.stop(&original, Signal::TERM)?;
    original.shell("ip address flush eth0; ip address add 198.18.7.7/16 dev eth0")?;
    bed.start(&original)?;
    eventually(|| {
        (bed.get("nodes")?["nodes"]["node1"]["address"] == "198.18.7.7")
            .then_some(())
            .context("it has not moved")
    })?;
    bed.await_sync()?;
    bed.client.tcp(at(&bed.nodes[0].addresses, 8000)).map(drop)
}

fn wait_fails_on_a_node_that_cannot_serve(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, crate::bed::DUAL)?;
    let node = bed.nodes[1].clone();
    bed.apply("web: {ports: [80]}")?;
    bed.stop(&node, Signal::TERM)?;
    node.shell("ip link set eth0 mtu 1300")?;
    bed.lab.start_agent(&node, &[])?;
    eventually(|| {
        (bed.get("nodes")?["nodes"]["node1"]["state"] == "failing").then_some(()).context("it is not failing")
    })?;
    fails_with(bed.selvedge("delete service web --wait"), "node \"node1\": its MTU of 1300 leaves less")
}

fn a_node_can_read_but_not_write(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let (node, own) = (&bed.nodes[0], bed.nodes[0].path("state/node.json"));
    let run = |line: &str| {
        node.selvedge(line.split(' ').chain(["--credentials", &own.to_string_lossy()]), b"services: {}")
    };
    assert!(run("get nodes")?.contains("node1"));
    for line in ["apply -f -", "delete node node1"] {
        fails_with(run(line), "can only read")?;
    }
    fails_with(run("drain node1"), "can drain only that node")?;
    run("drain node0")?;
    edit(&own, |credentials| credentials["certificate"] = Value::Null)?;
    fails_with(run("get nodes"), "do not allow")
}

fn edit(path: &std::path::Path, change: impl FnOnce(&mut Value)) -> Result<()> {
    let mut value = serde_json::from_slice(&fs::read(path)?)?;
    change(&mut value);
    Ok(fs::write(path, value.to_string())?)
}

fn an_invalid_certificate_is_renewed_without_a_token(env: TestEnv) -> Result<()> {
    use rcgen::{CertificateParams, DnType, KeyPair};

    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let node = bed.nodes[0].clone();
    bed.stop(&node, Signal::TERM)?;
    // The first certificate has expired by the node's own clock. The second looks valid to the node, but the server
    // rejects it.
    for year in [2001, 2999] {
        let mut params = CertificateParams::default();
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        params.distinguished_name.push(DnType::CommonName, "node0");
        params.distinguished_name.push(DnType::OrganizationalUnitName, "node");
        edit(&node.path("state/node.json"), |credentials| {
            let key = KeyPair::from_pem(credentials["key"].as_str().unwrap()).unwrap();
            credentials["certificate"] = params.self_signed(&key).unwrap().pem().into();
        })?;
        let mut agent = node.namespace.spawn(node.command("selvedge").arg("agent"))?;
        eventually(|| status(&node)?["stale"].is_null().then_some(()).context("it is not connected"))?;
        agent.kill()?;
        agent.wait()?;
    }
    Ok(())
}

fn subnets_are_reused_and_a_removed_node_cannot_take_its_old_one(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { server: &["--workload-range", "10.32.0.0/23"], ..PLAIN })?;
    let (stayer, old) = (bed.workload(0, "stayer")?, bed.workload(1, "old")?);
    let removed = bed.nodes[1].clone();
    let heir = bed.lab.add_host("heir")?;
    fails_with(join(&bed, &heir, &token(&bed)?, &[]), "all 2 subnets")?;

    bed.stop(&removed, Signal::KILL)?;
    bed.selvedge("delete node node1 --wait")?;
    bed.start(&heir)?;
    bed.nodes.push(heir.clone());
    let new = bed.workload(2, "new")?;
    assert_eq!(new.addresses, old.addresses);
    assert_eq!(stayer.tcp(at(&new.addresses, 80))?.name, "new");
    assert!(old.times_out(Tcp, at(&stayer.addresses, 80)), "its node is no peer any more");

    fails_with(join(&bed, &removed, &token(&bed)?, &[]), "this node was removed")?;
    assert!(!removed.proc_net("dev")?.contains("selvedge0"));
    assert_eq!(stayer.tcp(at(&new.addresses, 80))?.name, "new");

    // A node that is deleted while it runs also stops. After an uninstall, a deleted node can join again.
    bed.selvedge("delete node heir --wait")?;
    assert!(!bed.lab.await_end(&heir)?.success() && log(&heir).contains("this node was removed"));
    removed.selvedge(["uninstall"], b"")?;
    bed.start(&removed)
}

fn acknowledged_writes_survive_kill_9(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 0, ..PLAIN })?;
    let server = bed.server.clone();
    let mut acknowledged = BTreeSet::new();
    for round in 0..5 {
        let write = |writer: usize| {
            let names = (0..10_000).map(move |number| format!("s{round}-{writer}-{number}"));
            let apply = |name: &String| {
                server.selvedge(
                    ["apply", "-f", "-"],
                    format!("services: {{{name}: {{ports: [80]}}}}").as_bytes(),
                )
            };
            names.take_while(|name| apply(name).is_ok()).collect::<Vec<_>>()
        };
        thread::scope(|scope| {
            let writers = [0, 1, 2].map(|writer| scope.spawn(move || write(writer)));
            let under_way = eventually(|| bed.get(&format!("services s{round}-0-{}", round + 1)));
            bed.stop(&server, Signal::KILL)?;
            acknowledged.extend(writers.into_iter().flat_map(|writer| writer.join().unwrap()));
            under_way
        })?;
        bed.start(&server)?;
    }
    let listed = bed.get("services")?;
    let services = listed["services"].as_object().context("no services")?;
    assert!(acknowledged.len() >= 15 && acknowledged.iter().all(|name| services.contains_key(name)));
    assert_eq!(
        services.values().map(|service| service["addresses"].to_string()).collect::<BTreeSet<_>>().len(),
        services.len()
    );
    Ok(())
}

fn a_node_reboots_while_no_server_answers(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let node = bed.nodes[0].clone();
    let server = bed.server.clone();
    let _web = bed.workload(1, "web")?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    bed.lab.set_connected(&server, false)?;
    bed.stop(&node, Signal::KILL)?;
    node.shell(&format!("nft flush ruleset; ip link del selvedge0; rm -r {}", node.path("run").display()))?;

    bed.start(&node)?;
    assert_eq!(bed.client.tcp(at(&node.addresses, 8000))?.name, "web");
    assert!(node.selvedge(["status"], b"")?.contains("stale: "));
    let early = selvedge_lab::Workload::start(bed.plugin(0, "early", "")?, &[])?;
    assert_eq!(early.tcp(at(&node.addresses, 8000))?.name, "web");

    bed.lab.set_connected(&server, true)?;
    eventually(|| bed.get("workloads early"))?;
    eventually(|| status(&node)?["stale"].is_null().then_some(()).context("it is still stale"))
}

fn agents_follow_a_restored_store(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let server = bed.server.clone();
    let (store, backup) = (server.path("state/store.redb"), server.path("backup"));
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    bed.stop(&server, Signal::TERM)?;
    fs::copy(&store, &backup)?;
    bed.start(&server)?;

    let [skipped, later] = [bed.add_node()?, bed.add_node()?];
    bed.stop(&skipped, Signal::TERM)?;
    bed.selvedge("delete node node1")?;
    let _web = bed.workload(2, "web")?;
    for step in 1..20 {
        bed.apply(&format!(r#"web: {{ports: ["{}:80"]}}"#, 8000 + step))?;
    }
    bed.stop(&server, Signal::TERM)?;
    fs::copy(&backup, &store)?;
    bed.start(&server)?;

    // The node that the backup does not know joins again, and keeps the subnet that its workload uses.
    eventually(|| bed.get("workloads web"))?;
    bed.await_sync()?;
    for node in [&bed.nodes[0], &later] {
        assert_eq!(bed.client.tcp(at(&node.addresses, 8000))?.name, "web");
        assert!(bed.client.is_refused(Tcp, at(&node.addresses, 8019)));
    }
    assert!(log(&bed.nodes[0]).contains("was restored"));
    Ok(())
}

fn wait_names_the_nodes_that_lack_the_change(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let node = bed.nodes[1].clone();
    bed.lab.signal(&node, Signal::STOP)?;
    fails_with(bed.apply_with("a: {ports: [80]}", "--wait --timeout 1s"), "node1")?;
    bed.stop(&node, Signal::KILL)?;
    eventually(|| {
        (bed.get("nodes")?["nodes"]["node1"]["state"] == "absent")
            .then_some(())
            .context("it is still present")
    })?;
    fails_with(bed.apply_with("b: {ports: [80]}", "--wait"), "not connected: node1")?;
    bed.apply_with("c: {ports: [80]}", "--wait --allow-absent")?;
    assert_eq!(status(&bed.nodes[0])?["frontends"], 3);
    Ok(())
}

fn an_agent_that_falls_behind_gets_a_snapshot(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let node = bed.nodes[0].clone();
    let _web = bed.workload(0, "web")?;
    bed.lab.signal(&node, Signal::STOP)?;
    // The first changes fill every network buffer, and the rest overflow the server's queue for this agent.
    let down = (0..20_000)
        .map(|number| format!("{{address: 198.19.{}.{}, state: down}}", number / 250, number % 250));
    let down = down.collect::<Vec<_>>().join(", ");
    for port in 1..=6 {
        bed.apply_with(&format!("filler: {{ports: [{port}], backends: [{down}]}}"), "")?;
    }
    for port in 8000..=8300 {
        bed.apply_with(&format!(r#"web: {{ports: ["{port}:80"]}}"#), "")?;
    }
    bed.lab.signal(&node, Signal::CONT)?;
    eventually(|| bed.await_sync())?;
    assert_eq!(bed.client.tcp(at(&node.addresses, 8300))?.name, "web");
    // The server may close the connection first because a ping is unanswered, which also leads to a snapshot.
    assert!(log(&bed.server).contains("fell behind") || log(&node).contains("broke"));
    Ok(())
}

fn files_of_a_newer_release_are_refused_untouched(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let node = bed.nodes[0].clone();
    let _web = bed.workload(0, "web")?;
    bed.stop(&node, Signal::TERM)?;
    let look = || node.shell(&format!("cd {}; cksum *; stat -c %y *", node.path("state").display()));
    for (name, version) in [("node.json", 2), ("workloads.json", 3), ("cluster.cache", 2)] {
        let newer = if name.ends_with(".json") {
            format!(r#"{{"format": {version}}}"#)
        } else {
            format!("selvedge cache {version}\n")
        };
        let path = node.path("state").join(name);
        let own = fs::read(&path)?;
        fs::write(&path, newer)?;
        let before = look()?;
        fails_with(node.selvedge(["agent"], b""), &format!("{name} has format version {version}"))?;
        assert_eq!(look()?, before);
        fs::write(&path, own)?;
    }
    bed.start(&node)
}

fn a_clusters_ranges_cannot_change(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(
        env,
        Setup { nodes: 0, server: &["--service-range", "172.30.0.0/29", "--vni", "9"], ..PLAIN },
    )?;
    let server = bed.server.clone();
    let services = |count| {
        (0..count).map(|number| format!("s{number}: {{ports: [80]}}")).collect::<Vec<_>>().join("\n  ")
    };
    fails_with(
        bed.apply(&services(6)),
        "<stdin>:7: service \"s5\": every address of the service range 172.30.0.0/29 is taken",
    )?;
    bed.apply(&services(5))?;
    bed.stop(&server, Signal::TERM)?;
    fails_with(server.selvedge(["server", "--ip-family", "dual"], b""), "--ip-family cannot change")?;
    fails_with(
        server.selvedge(["server", "--service-range", "10.48.0.0/16"], b""),
        "services in 172.30.0.0/29",
    )?;
    bed.lab.start_server(&[])?;
    assert!(bed.selvedge("status")?.contains("VNI 9 "));
    Ok(())
}
