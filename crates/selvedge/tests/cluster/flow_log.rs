//! `selvedge flows`, and the commands that take or list names, in a standalone cluster.

use std::{fs, net::UdpSocket, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_beds::http_get;
use selvedge_lab::{Daemon, Host, eventually};
use selvedge_model::{
    AGENT_PORT,
    Family::{V4, V6},
    MESH_PORT,
    Protocol::{Tcp, Udp},
};
use serde_json::Value;

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, Setup, at, fails_with, status},
    diagnosis::CommandOutput,
    list,
};

pub fn tests() -> Vec<Test> {
    list![
        each_connection_is_shown_with_its_names_and_outcome["nft"],
        the_suggested_services_file_allows_only_what_was_seen,
        only_what_doctor_could_have_sent_is_left_out,
        connections_after_a_pause_are_all_counted,
        a_flood_is_sampled_and_hides_no_other_client,
    ]
}

/// Each flow as `CLIENT > DESTINATION:PORT SERVICE OUTCOME COUNT`, sorted.
pub fn summarize(json: &str) -> Result<Vec<String>> {
    let report: Value = serde_json::from_str(json).context(json.to_owned())?;
    let word = |value: &Value| value.as_str().map_or("-".into(), String::from);
    let end = |end: &Value| match &end["workload"]["name"] {
        Value::Null if end["is_node"] == true => "node".into(),
        Value::Null => word(&end["address"]),
        name => word(name),
    };
    let line = |flow: &Value| {
        let (client, destination, port) = (end(&flow["client"]), end(&flow["destination"]), &flow["port"]);
        format!(
            "{client} > {destination}:{port} {} {} {}",
            word(&flow["service"]),
            word(&flow["outcome"]),
            flow["count"]
        )
    };
    let mut lines = Vec::from_iter(report["flows"].as_array().into_iter().flatten().map(line));
    lines.sort();
    Ok(lines)
}

pub fn flows(node: &Host, flags: &str) -> Result<Vec<String>> {
    summarize(&node.selvedge(["flows", "-o", "json"].into_iter().chain(flags.split_whitespace()), b"")?)
}

pub fn has_words(text: &str, words: &[&str]) -> Result<()> {
    let flat = Vec::from_iter(text.split_whitespace()).join(" ");
    words.iter().try_for_each(|words| {
        flat.contains(words).then_some(()).with_context(|| format!("{words:?} is not in:\n{text}"))
    })
}

fn each_connection_is_shown_with_its_names_and_outcome(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, DUAL)?;
    let (web, other, _db) =
        (bed.workload(0, "web-1")?, bed.workload(0, "other-1")?, bed.workload(1, "db-1")?);
    let (nodes, outsider) = (bed.nodes.clone(), bed.client.addresses[0]);
    bed.apply(
        r#"{db: {ports: [80, "53/udp"], allow_from: [web]}, empty: {ports: [80]},
            web: {ports: ["8000:80"]}, other: {ports: ["127.0.0.1:8002:81", "8001:80"], source_ranges: [192.0.2.0/24]}}"#,
    )?;
    let mut command = nodes[0].command(nodes[0].program());
    let mut following =
        Daemon::start(&nodes[0], command.args(["flows", "--follow", "--cluster"]), "follow.log")?;
    let (db, empty) = (bed.virtual_address("db", V4)?, bed.virtual_address("empty", V4)?);

    // Most of these packets take the fast path.
    let mut connection = web.connect(Tcp, None, (db, 80))?;
    (0..50).try_for_each(|_| connection.round_trip().map(drop))?;
    following.await_ready(|output| has_words(output, &["web-1 -> db-1 80/tcp"]).map(Ok))?;
    web.count_responses((db, 80), 9)?;
    web.call(Udp, (bed.virtual_address("db", V6)?, 53))?;
    bed.client.tcp(at(&nodes[0].addresses, 8000))?;
    ensure!(other.times_out(Tcp, (db, 80)) && other.is_refused(Tcp, (empty, 80)));
    ensure!(bed.client.times_out(Tcp, at(&nodes[0].addresses, 8001)));

    let expected = [
        format!("{outsider} > node:8001 other denied 1"),
        format!("{outsider} > web-1:80 web forwarded 1"),
        format!("other-1 > {empty}:80 empty refused 1"),
        "other-1 > db-1:80 db denied 1".into(),
        "web-1 > db-1:53 db forwarded 1".into(),
        "web-1 > db-1:80 db forwarded 10".into(),
    ];
    for node in &nodes {
        assert_eq!(flows(node, "--cluster")?, expected);
    }
    for (filter, rows) in [
        ("--denied", &[0, 3][..]),
        ("--workload web", &[1, 4, 5]),
        ("--workload other-1 --service db", &[3]),
        ("--port 8000", &[1]),
        ("--namespace shop", &[]),
    ] {
        let rows = Vec::from_iter(rows.iter().map(|&row| expected[row].clone()));
        assert_eq!(flows(&nodes[0], &format!("--cluster {filter}"))?, rows, "{filter}");
    }
    // Connections within one tick of the kernel's clock have no order, so this one comes well after the others.
    ensure!(other.is_refused(Tcp, (empty, 80)));
    assert_eq!(flows(&nodes[0], "--cluster --last 1")?, [format!("other-1 > {empty}:80 empty refused 2")]);
    let denial = "denied: ingress: it is isolated by service db, and no rule matches";
    has_words(&nodes[1].selvedge(["flows"], b"")?, &[&format!("other-1 db-1 80/tcp - 1 {denial}")])?;
    following
        .await_ready(|output| has_words(output, &[denial, "not in the service's source ranges"]).map(Ok))?;
    let output = following.output();
    ensure!(output.lines().filter(|line| line.contains("db-1 53/udp")).count() == 1, "{output}");
    has_words(
        &nodes[0].selvedge(["flows", "--cluster", "--html", "-"], b"")?,
        &[">outside clients<", denial],
    )?;

    // Another node's agent does not take a connection from the gateway for an operator's.
    let (code, body) = http_get(&nodes[0].namespace, ([10, 32, 1, 1], MESH_PORT), "/flows/0123")?;
    ensure!(code == 503 && !body.contains("db-1"), "{code} {body}");
    // The rules can be saved and restored like any others, and a listing has no flows.
    let listing = nodes[0].shell("nft list ruleset")?;
    ensure!(!listing.contains(&outsider.to_string()), "{listing}");
    bed.client.namespace.run(bed.client.command("nft").args(["-f", "-"]), listing.as_bytes())?;

    let trace = |words: &str| CommandOutput::on(&nodes[0], &format!("selvedge trace {words}"));
    trace("db:80 --from web-1")?.expect(0, &["db-1 on node1"])?;
    trace("db-1:80 --from other-1")?.expect(1, &["isolated by service db"])?;
    let denied = trace("db:80 --connect")?.expect(1, &["isolated by service db", "timed out"])?;
    ensure!(denied.text.matches("Error").count() == 1, "the denial is the only cause:\n{}", denied.text);
    trace("web:8000")?.expect(0, &["port 8000/tcp at any address"])?;
    trace(&at(&nodes[0].addresses, 8002).to_string())?
        .expect(1, &["publishes this port only at 127.0.0.1"])?;
    trace("cache:80")?.expect(2, &["there is no service or workload \"cache\""])?;
    has_words(&bed.selvedge("get policies")?, &["service db db allow web -"])?;

    bed.stop(&nodes[1], Signal::TERM)?;
    let missing = CommandOutput::on(&nodes[0], "selvedge flows --cluster --port 1")?;
    has_words(&missing.text, &["the flows of node1 are missing"])?;
    let waiting =
        CommandOutput::on(&bed.server, "echo 'services: {}' | selvedge apply -f - --wait --timeout 3s")?;
    has_words(&waiting.text, &["waiting: not"])?;
    bed.lab.start_agent(&nodes[1], &["--flows", "off"])?;
    bed.lab.await_agent(&nodes[1])?;
    fails_with(flows(&nodes[1], ""), "its agent has --flows off")?;
    has_words(&nodes[1].selvedge(["status"], b"")?, &["flows=off"])?;
    let settings = status(&nodes[1])?["settings"].take();
    ensure!(settings["routing"]["source"] == "default" && settings["token"].is_null(), "{settings}");
    Ok(())
}

fn only_what_doctor_could_have_sent_is_left_out(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    bed.apply("{closed: {ports: [80], allow_to: []}}")?;
    let (open, closed) = (bed.workload(0, "open")?, bed.workload(0, "closed")?);
    let gateway = [10, 32, 1, 1];
    ensure!(open.is_refused(Tcp, (gateway, AGENT_PORT)) && open.is_refused(Udp, (gateway, AGENT_PORT)));
    ensure!(closed.times_out(Tcp, (gateway, MESH_PORT)));
    let seen = flows(&bed.nodes[0], "")?;
    let is_expected = matches!(&seen[..], [denied, datagram]
        if denied.starts_with("closed > ") && denied.contains(":7475 - denied")
            && datagram.starts_with("open > ") && datagram.ends_with(":7471 - forwarded 1"));
    ensure!(is_expected, "{seen:?}");
    Ok(())
}

fn the_suggested_services_file_allows_only_what_was_seen(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let (web, db, job) = (bed.workload(0, "web-1")?, bed.workload(1, "db-1")?, bed.workload(1, "job-1")?);
    let nodes = bed.nodes.clone();
    bed.apply(r#"{db: {ports: [80, 81], affinity: 1h}, web: {ports: ["8000:80"]}}"#)?;
    let (database, published) = (bed.virtual_address("db", V4)?, at(&nodes[1].addresses, 8000));
    // This connection is older than the agent, and than the kernel's counts.
    let mut old = job.connect(Tcp, None, (database, 81))?;
    old.round_trip()?;
    for _ in 0..2 {
        bed.restart(&nodes[1], Signal::TERM)?;
        bed.await_sync()?;
    }
    let seen = || web.tcp((database, 80)).and(bed.client.tcp(published));
    seen()?;

    let file = nodes[0].selvedge(["flows", "--suggest-policy"], b"")?;
    fs::write(bed.server.path("suggested.yaml"), &file)?;
    bed.selvedge(&format!("apply --wait -f {}", bed.server.path("suggested.yaml").display()))
        .context(file.clone())?;
    seen().and(job.tcp((database, 81))).context(file.clone())?;
    old.round_trip()?;
    ensure!(web.times_out(Tcp, (database, 81)) && job.times_out(Tcp, (database, 80)), "{file}");
    ensure!(db.times_out(Tcp, at(&web.addresses, 80)) && bed.server.times_out(Tcp, published), "{file}");
    assert_eq!(bed.get("services db")?["services"]["db"]["affinity"], "1h");
    Ok(())
}

fn a_flood_is_sampled_and_hides_no_other_client(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let (scanner, web, db) = (bed.workload(0, "scanner")?, bed.workload(0, "web")?, bed.workload(0, "db")?);
    let socket = scanner.netns().enter(|| UdpSocket::bind("0.0.0.0:0"))?;
    for port in 1000..31_000 {
        socket.send_to(b"", at(&db.addresses, port))?;
        if port % 10_000 == 0 {
            web.tcp(at(&db.addresses, 80))?;
        }
    }
    eventually(|| {
        let json = bed.nodes[0].selvedge(["flows", "-o", "json"], b"")?;
        let (all, warnings) = (summarize(&json)?, serde_json::from_str::<Value>(&json)?["warnings"].take());
        ensure!(
            all.contains(&"web > db:80 - forwarded 3".into()) && (2..=2501).contains(&all.len()),
            "{} flows, with {:?}",
            all.len(),
            all.iter().find(|flow| flow.starts_with("web"))
        );
        has_words(&warnings.to_string(), &["node0 sampled under a flood, and left out"])
    })
}

fn connections_after_a_pause_are_all_counted(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let (web, db) = (bed.workload(0, "web")?, bed.workload(0, "db")?);
    web.count_responses(at(&db.addresses, 80), 2)?;
    assert_eq!(flows(&bed.nodes[0], "")?, ["web > db:80 - forwarded 2"]);
    // The kernel forgets a flow after 5 seconds.
    thread::sleep(Duration::from_secs(6));
    assert_eq!(flows(&bed.nodes[0], "")?, ["web > db:80 - forwarded 2"]);
    web.count_responses(at(&db.addresses, 80), 9)?;
    assert_eq!(flows(&bed.nodes[0], "")?, ["web > db:80 - forwarded 11"]);
    Ok(())
}
