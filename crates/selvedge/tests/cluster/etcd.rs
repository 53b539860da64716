//! Several servers with their store in a real etcd. Selected tests of other modules also run again on etcd.

use std::{
    fs, thread,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use selvedge_beds::Etcd;
use selvedge_lab::{Host, Namespace, eventually};
use serde_json::Value;

use crate::{
    Test, TestEnv,
    backups::restore,
    bed::{Bed, Caller, PLAIN, Setup, at, fails_with, log, status},
    list,
};

/// The name prefix of the tests that are run again with their store in etcd.
pub const RERUN_PREFIX: &str = "on_etcd::";

const RERUN_TESTS: [&str; 14] = [
    "a_port_never_has_two_owners",
    "exactly_one_of_many_concurrent_claims_gets_the_port",
    "no_subnet_or_address_is_given_out_twice",
    "subnets_are_reused_and_a_removed_node_cannot_take_its_old_one",
    "acknowledged_writes_survive_kill_9",
    "an_agent_that_falls_behind_gets_a_snapshot",
    "what_get_prints_can_be_applied_again",
    "a_dry_run_shows_the_difference_and_changes_nothing",
    "services_can_swap_their_ports",
    "a_drained_node_takes_no_connections_until_that_is_undone",
    "a_token_can_be_replaced_and_can_expire",
    "a_leaked_admin_json_can_be_replaced",
    "a_restore_over_the_store_undoes_no_revocation",
    "restoring_an_old_backup_reallocates_nothing_that_is_in_use",
];

pub fn tests() -> Vec<Test> {
    let modules = [
        crate::core_guarantees::tests,
        crate::membership::tests,
        crate::services_files::tests,
        crate::drains::tests,
        crate::server_access::tests,
        crate::backups::tests,
        crate::credentials::tests,
    ];
    let is_in_suite = |test: &Test| RERUN_TESTS.iter().any(|name| test.name.ends_with(name));
    let reruns = modules.into_iter().flat_map(|tests| tests()).filter(is_in_suite);
    let reruns = Vec::from_iter(reruns.map(|test| Test {
        name: format!("{RERUN_PREFIX}{}", test.name),
        needs: &["etcd", "curl", "ip", "nft"],
        ..test
    }));
    for name in RERUN_TESTS {
        let count = reruns.iter().filter(|test| test.name.ends_with(name)).count();
        assert_eq!(count, 1, "{name:?} in etcd's SUITE must name exactly one test");
    }
    let own = list![
        either_server_serves_the_whole_cluster_and_agents_fail_over["etcd", "curl", "nft"],
        no_write_is_lost_or_repeated_when_the_leader_dies["etcd", "curl"],
        commits_of_any_size_outlast_compaction_and_checkpoints["etcd", "curl"],
        servers_follow_a_restored_etcd["etcd", "curl"],
        errors_from_etcd_are_reported["etcd", "curl"],
        a_renewed_client_certificate_is_used["etcd", "curl"],
        a_server_keeps_up_over_a_slow_link["etcd", "curl", "tc"],
    ];
    reruns.into_iter().chain(own).collect()
}

/// A cluster that started with a file store, and then moved to etcd and gained a second server. `node1` prefers the
/// second server.
fn cluster_on_etcd(env: TestEnv, members: usize, flags: &[&str]) -> Result<(Bed, Etcd, Host)> {
    let mut bed = Bed::new(env, Setup { nodes: 0, ..PLAIN })?;
    let hosts =
        (0..members).map(|number| bed.lab.add_host(&format!("etcd{number}"))).collect::<Result<Vec<_>>>()?;
    let etcd = Etcd::start(&hosts, flags)?;
    let first = bed.server.clone();
    let second = bed.lab.add_host("second")?;
    for (number, [preferred, other]) in [[&first, &second], [&second, &first]].into_iter().enumerate() {
        let node = bed.lab.add_host(&format!("node{number}"))?;
        let token = bed.selvedge("token")?;
        let line = format!(
            "exec selvedge agent --server {},{} --token {}",
            preferred.addresses[0],
            other.addresses[0],
            token.trim()
        );
        selvedge_lab::Daemon::start(&node, node.command("sh").args(["-c", &line]), "log")?;
        eventually(|| bed.get(&format!("nodes node{number}")))?;
        bed.nodes.push(node);
    }
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;

    let file = first.path("backup.json").display().to_string();
    bed.selvedge(&format!("backup {file}"))?;
    bed.stop(&first, Signal::TERM)?;
    bed.store_flags = etcd.store_flags();
    restore(&bed, &file, &[])?;
    for server in [&second, &first] {
        bed.start_server_on(server)?;
    }
    bed.await_sync()?;
    Ok((bed, etcd, second))
}

/// Runs a command with the admin credentials that this server wrote on its host.
fn ask(server: &Host, line: &str, input: &str) -> Result<String> {
    let credentials = server.path("state/admin.json").display().to_string();
    server.selvedge(line.split(' ').chain(["--credentials", &credentials]), input.as_bytes())
}

fn services(server: &Host) -> Result<Value> {
    Ok(serde_json::from_str::<Value>(&ask(server, "get services -o json", "")?)?["services"].take())
}

fn server_of(node: &Host) -> Result<String> {
    Ok(node
        .shell("ss -Htn state established dport 7470")?
        .split_whitespace()
        .last()
        .unwrap_or_default()
        .replace(":7470", ""))
}

fn either_server_serves_the_whole_cluster_and_agents_fail_over(env: TestEnv) -> Result<()> {
    let (mut bed, etcd, second) = cluster_on_etcd(env, 1, &[])?;
    let first = bed.server.clone();
    let _web = bed.workload(1, "web")?;
    let publish = |bed: &Bed, server: &Host, port: u16| {
        ask(server, "apply -f - --wait", &format!("services: {{web: {{ports: [\"{port}:80\"]}}}}"))?;
        bed.nodes.iter().try_for_each(|node| bed.client.tcp(at(&node.addresses, port)).map(drop))
    };
    publish(&bed, &first, 8001)?;
    publish(&bed, &second, 8002)?;

    // The same port is claimed through both servers at once, and only one claim succeeds.
    for port in 9000..9010 {
        let claim = |server: &Host| {
            ask(
                server,
                "apply -f -",
                &format!("services: {{{}{port}: {{ports: [\"{port}:80\"]}}}}", server.name),
            )
        };
        let results = thread::scope(|scope| {
            [&first, &second]
                .map(|server| scope.spawn(move || claim(server)))
                .map(|call| call.join().unwrap())
        });
        assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 1, "{results:?}");
    }
    assert_eq!(services(&first)?, services(&second)?);

    bed.stop(&first, Signal::KILL)?;
    publish(&bed, &second, 8003)?;
    bed.start(&first)?;
    // No node is connected to the first server now, but its `--wait` still covers all nodes.
    publish(&bed, &first, 8004)?;
    ask(&first, "drain web --wait --allow-last", "")?;

    // A server that has lost etcd disconnects its nodes, so that they fail over.
    second.shell(&format!("ip route add blackhole {}", etcd.hosts[0].addresses[0]))?;
    for node in &bed.nodes {
        eventually(|| {
            ensure!(server_of(node)? == first.addresses[0].to_string() && status(node)?["stale"].is_null());
            Ok(())
        })?;
    }
    publish(&bed, &first, 8005)?;
    // In this server's stale copy the request would change nothing, but it must still fail.
    fails_with(publish(&bed, &second, 8004), "etcd at")?;
    services(&second)?;
    let both = format!("apply -f - --server {},{}", second.addresses[0], first.addresses[0]);
    ask(&second, &both, "services: {other: {ports: [80]}}").map(drop)
}

fn no_write_is_lost_or_repeated_when_the_leader_dies(env: TestEnv) -> Result<()> {
    let (bed, mut etcd, second) = cluster_on_etcd(env, 3, &[])?;
    let revision = || {
        anyhow::Ok(
            serde_json::from_str::<Value>(&bed.selvedge("status -o json")?)?["cluster"]["revision"]
                .as_u64()
                .unwrap(),
        )
    };
    let before = revision()?;
    let mut written = 0;
    // Each member is killed in turn, so the leader is killed at least once.
    for member in 0..3 {
        thread::scope(|scope| {
            let write = |server| {
                (0..10).try_for_each(|number| {
                    ask(
                        server,
                        "apply -f -",
                        &format!("services: {{{}-{member}-{number}: {{ports: [80]}}}}", server.name),
                    )
                    .map(drop)
                })
            };
            let writers = [&bed.server, &second].map(|server| scope.spawn(move || write(server)));
            thread::sleep(Duration::from_millis(100));
            etcd.kill_member(member)?;
            writers.into_iter().try_for_each(|writer| writer.join().unwrap())
        })?;
        written += 20;
        etcd.start_member(member)?;
        etcd.await_member(member)?;
    }
    bed.await_sync()?;
    assert_eq!(revision()? - before, written);
    assert_eq!(services(&second)?.as_object().unwrap().len() as u64, 1 + written);
    Ok(())
}

fn commits_of_any_size_outlast_compaction_and_checkpoints(env: TestEnv) -> Result<()> {
    let (mut bed, etcd, second) = cluster_on_etcd(env, 1, &[])?;
    let keys = || etcd.post(0, "kv/range", r#"{"key": "AA==", "range_end": "AA==", "count_only": true}"#);
    // Each of these commits exceeds etcd's transaction limits of 1.5 MiB and 128 writes.
    let big = |round: usize| {
        let backends =
            |service| {
                Vec::from_iter((1..=150).map(|host| {
                    format!("{{address: \"198.19.{service}.{host}:{}\", state: down}}", 100 + round)
                }))
                .join(",")
            };
        Vec::from_iter(
            (0..250).map(|service| format!("s{service}: {{ports: [80], backends: [{}]}}", backends(service))),
        )
        .join("\n  ")
    };
    bed.lab.signal(&second, Signal::STOP)?;
    for round in 0..7 {
        bed.apply_with(&big(round), "")?;
        let revision = keys()?["header"]["revision"].take();
        etcd.post(0, "kv/compaction", &format!(r#"{{"revision": {revision}, "physical": true}}"#))?;
    }
    bed.lab.signal(&second, Signal::CONT)?;
    assert!(keys()?["count"].as_str().unwrap().parse::<usize>()? < 60, "the log is kept short");

    let all = services(&bed.server)?;
    assert!(all.to_string().len() > 1_600_000 && all["s249"].to_string().contains(":106"));
    eventually(|| {
        ensure!(services(&second)? == all, "the second server is behind");
        Ok(())
    })?;
    assert!(log(&second).contains("reads everything again"));

    // A large commit succeeds while the other server keeps making small ones.
    thread::scope(|scope| {
        let large = scope.spawn(|| bed.apply_with(&big(7), ""));
        for round in (0..2000).take_while(|_| !large.is_finished()) {
            ask(&second, if round % 2 == 0 { "drain node0" } else { "drain node0 --undo" }, "")?;
        }
        large.join().unwrap()
    })?;
    let all = services(&second)?;
    assert!(all["s0"].to_string().contains(":107"));
    bed.restart(&bed.server.clone(), Signal::KILL)?;
    assert!(services(&bed.server)? == all);
    bed.await_sync()?;

    Ok(())
}

fn servers_follow_a_restored_etcd(env: TestEnv) -> Result<()> {
    let (bed, mut etcd, second) = cluster_on_etcd(env, 1, &[])?;
    let _web = bed.workload(0, "web")?;
    let data = etcd.hosts[0].path("etcd").display().to_string();
    let mut interrupt = |line: String| {
        etcd.kill_member(0)?;
        bed.server.shell(&line)?;
        etcd.start_member(0).and_then(|()| etcd.await_member(0))
    };
    interrupt(format!("cp -a {data} {data}.old"))?;
    eventually(|| bed.apply(r#"web: {ports: ["8001:80"]}"#))?;
    fs::copy(second.path("state/admin.json"), bed.client.path("leaked.json"))?;
    let with_leaked = format!("get nodes --credentials {}", bed.client.path("leaked.json").display());
    bed.selvedge("rotate-admin")?;
    fails_with(bed.selvedge(&with_leaked), "were replaced")?;
    // The second server also writes the new credentials, and still gets node status from the first.
    eventually(|| ask(&second, "apply -f - --wait", "services: {}"))?;
    interrupt(format!("rm -r {data}; mv {data}.old {data}"))?;
    for node in &bed.nodes {
        eventually(|| bed.client.tcp(at(&node.addresses, 8000)))?;
    }
    eventually(|| ask(&second, "apply -f - --wait", r#"services: {web: {ports: ["8002:80"]}}"#))?;
    fails_with(bed.selvedge(&with_leaked), "were replaced")?;
    bed.client.tcp(at(&bed.nodes[1].addresses, 8002)).map(drop)
}

fn errors_from_etcd_are_reported(env: TestEnv) -> Result<()> {
    let (mut bed, etcd, second) = cluster_on_etcd(env, 1, &["--quota-backend-bytes=1000000"])?;
    let flags = etcd.store_flags();
    let without_certificate = ["server", "--listen=127.0.0.1:1", &flags[0], &flags[1]];
    fails_with(bed.client.selvedge(without_certificate, b""), "etcd at 198.18.")?;

    let backends =
        Vec::from_iter((0..20_000).map(|number| format!("198.19.{}.{}", number / 250, 1 + number % 250)))
            .join(",");
    // etcd enforces its quota with some delay.
    let (count, refused) = (0..20)
        .map(|number| (number, bed.apply(&format!("big{number}: {{ports: [80], backends: [{backends}]}}"))))
        .find(|(_, result)| result.is_err())
        .unwrap();
    // If etcd exceeds its quota between accepting a write and applying it, it stores the write and still reports the error.
    let is_undecided = format!("{refused:?}").contains("may or may not be stored");
    fails_with(refused, "database space exceeded; run `etcdctl compact")?;
    let stored = services(&second)?.as_object().unwrap().len();
    assert!(stored == 1 + count || is_undecided && stored == 2 + count, "{stored} after {count}");
    bed.await_sync()?;

    // A new server cannot register itself now. It starts all the same, and learns how far the others' nodes are.
    let third = bed.lab.add_host("third")?;
    bed.start_server_on(&third)?;
    eventually(|| ask(&third, "apply -f - --wait", "services: {}")).map(drop)
}

fn a_renewed_client_certificate_is_used(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 0, ..PLAIN })?;
    let mut etcd = Etcd::start(&[bed.lab.add_host("etcd0")?], &[])?;
    let server = bed.lab.add_host("second")?;
    let expiry = SystemTime::now() + Duration::from_secs(10);
    etcd.renew_client_certificate(Some(expiry))?;
    bed.store_flags = etcd.store_flags();
    bed.start_server_on(&server)?;

    etcd.renew_client_certificate(None)?;
    thread::sleep(expiry.duration_since(SystemTime::now()).unwrap_or_default());
    etcd.kill_member(0)?;
    etcd.start_member(0)?;
    eventually(|| ask(&server, "apply -f -", r#"services: {web: {ports: ["80"]}}"#)).map(drop)
}

fn a_server_keeps_up_over_a_slow_link(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(TestEnv { has_etcd: true, ..env }, Setup { nodes: 0, ..PLAIN })?;
    let second = bed.lab.add_host("second")?;
    bed.start_server_on(&second)?;
    let limit = "root tbf rate 10mbit burst 64k latency 100ms";
    second.shell(&format!("tc qdisc add dev eth0 {limit}"))?;
    let switch = Namespace::open("/proc/thread-self/ns/net".into())?;
    switch.shell(&format!("tc qdisc add dev second {limit}"))?;

    // This commit has 4 MB, which take more than 3 seconds.
    let backend = |number| format!("{{address: 198.19.{}.{}, weight: 2}}", number / 250, 1 + number % 250);
    let backends = Vec::from_iter((0..10_000).map(backend)).join(",");
    let large = (0..12).map(|number| format!("big{number}: {{ports: [80], backends: [{backends}]}}"));
    bed.apply_with(&Vec::from_iter(large).join("\n  "), "")?;
    eventually(|| ask(&second, "get services big11", ""))?;
    ask(&second, "delete service big0", "")?;
    assert!(!log(&second).contains("does not answer"), "{}", log(&second));
    Ok(())
}
