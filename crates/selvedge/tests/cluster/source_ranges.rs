//! Source ranges apply to every client, and their cost depends only on the number of ranges.

use anyhow::{Result, ensure};
use selvedge_lab::eventually;
use selvedge_model::Protocol::{Tcp, Udp};
use serde_json::Value;

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, NO_REPLY_TIMEOUT, PLAIN, Setup, at, log, status},
    load::Load,
};

pub fn tests() -> Vec<Test> {
    crate::list![
        a_workload_is_matched_by_its_own_address_at_every_node,
        many_ports_share_one_set_of_ranges["nft"],
        a_change_of_ranges_lets_no_stranger_in,
    ]
}

fn a_workload_is_matched_by_its_own_address_at_every_node(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let (db, stranger, friend) =
        (bed.workload(1, "db")?, bed.workload(0, "stranger")?, bed.workload(0, "friend")?);
    let other = &bed.nodes[1].addresses;
    let ports = format!(r#"["5432:80", "5432:53/udp", "{}:5433:80", "[{}]:5433:80"]"#, other[0], other[1]);
    let allow = |clients: &[_]| {
        bed.apply(&format!("db: {{ports: {ports}, source_ranges: {}}}", serde_json::json!(clients)))
    };
    let targets = Vec::from_iter(other.iter().flat_map(|&address| [(address, 5432), (address, 5433)]));

    // The stranger's node is allowed, and masquerading would give the stranger that node's address.
    bed.apply(&format!("db: {{ports: {ports}}}"))?;
    let mut flow = stranger.connect(Udp, None, targets[0])?;
    flow.round_trip()?;
    allow(&bed.nodes[0].addresses)?;
    flow.socket().set_read_timeout(Some(NO_REPLY_TIMEOUT))?;
    assert!(flow.round_trip().is_err(), "a flow from before the restriction goes on");
    for &target in &targets {
        bed.nodes[0].tcp(target)?;
        assert!(stranger.times_out(Tcp, target), "{target:?}");
    }
    let target = at(other, 5432).to_string();
    let from = stranger.addresses[0].to_string();
    let traced = bed.nodes[0]
        .selvedge(["trace", &target, "--from", &from], b"")
        .unwrap_or_else(|error| format!("{error:#}"));
    assert!(traced.contains("not in the service's source ranges"), "{traced}");

    // Now the friend is allowed, but its node is not.
    allow(&friend.addresses)?;
    for &target in &targets {
        assert_eq!(friend.tcp(target)?.name, "db");
    }
    assert!(bed.nodes[0].times_out(Tcp, targets[0]) && stranger.times_out(Tcp, targets[0]));

    // The friend's UDP flow moves when its backend is replaced.
    let mut flow = friend.connect(Udp, None, targets[0])?;
    flow.round_trip()?;
    let _next = bed.workload(1, "db-2")?;
    bed.remove(db)?;
    assert_eq!(flow.round_trip()?.name, "db-2");
    Ok(())
}

fn many_ports_share_one_set_of_ranges(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 1, agent: &["--check-period", "100ms"], ..PLAIN })?;
    let node = &bed.nodes[0];
    let _backend = bed.workload(0, "rtp")?;
    let elements_of_sets = || {
        let listed: Value = serde_json::from_str(&node.shell("nft --json list sets")?)?;
        let sets = listed["nftables"].as_array().into_iter().flatten().map(|item| &item["set"]);
        let of_ranges =
            sets.filter(|set| set["name"].as_str().is_some_and(|name| name.starts_with("sources_")));
        anyhow::Ok(Vec::from_iter(of_ranges.map(|set| set["elem"].as_array().map_or(0, Vec::len))))
    };
    let ranges = Vec::from_iter((0..100).map(|number| format!("172.16.{}.0/24", 2 * number))).join(", ");
    for (allowed, other) in [(&bed.client, &bed.server), (&bed.server, &bed.client)] {
        let allowed_address = allowed.addresses[0];
        bed.apply(&format!(
            r#"rtp: {{ports: ["10000-10499:80"], source_ranges: [{ranges}, {allowed_address}]}}"#
        ))?;
        assert_eq!(elements_of_sets()?, [101]);
        for port in [10000, 10499] {
            allowed.tcp(at(&node.addresses, port))?;
            assert!(other.times_out(Tcp, at(&node.addresses, port)));
        }
    }
    assert_eq!(status(node)?["repairs"], serde_json::json!({}), "{}", log(node));
    assert!(!log(node).contains("rebuilding table"), "{}", log(node));

    bed.apply(r#"rtp: {ports: ["10000:80"]}"#)?;
    assert_eq!(elements_of_sets()?, [0; 0]);
    Ok(())
}

fn a_change_of_ranges_lets_no_stranger_in(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let _db = bed.workload(0, "db")?;
    let target = at(&bed.nodes[0].addresses, 5432);
    let allow = |count: usize| {
        let ranges =
            Vec::from_iter((0..count).map(|number| format!("172.16.{}.0/24", 2 * number))).join(", ");
        bed.apply(&format!(
            r#"db: {{ports: ["5432:53/udp"], source_ranges: [{ranges}, {}]}}"#,
            bed.server.addresses[0]
        ))
    };
    allow(1)?;
    let stranger = bed.client.namespace.clone();
    let mut load = Load::default().client(&bed.client.namespace, target, move || {
        let brief = std::time::Duration::from_millis(2);
        match stranger.enter(|| selvedge_lab::call(Udp, target, brief)) {
            Ok(_) => Err(std::io::Error::other("a stranger was answered")),
            Err(_) => Ok(()),
        }
    });
    for count in [2, 40, 41, 3].repeat(3) {
        allow(count)?;
        load.await_calls(10)?;
    }
    load.finish()?;
    eventually(|| {
        ensure!(bed.server.call(Udp, target)?.name == "db");
        Ok(())
    })
}
