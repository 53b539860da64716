//! Coexistence with other software on the host, and uninstalling.

use std::fs;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_lab::eventually;
use selvedge_model::Protocol::Tcp;

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, Setup, at, fails_with, log},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        a_flushed_ruleset_is_rebuilt_without_a_full_check["nft"],
        a_saved_ruleset_loads_and_is_superseded["nft"],
        another_programs_drop_policy_is_reported["nft"],
        other_programs_marks_and_tables_are_left_alone["nft"],
        the_full_check_repairs_routes["ip"],
        a_second_agent_is_refused,
        uninstall_leaves_the_node_as_it_was["nft", "ip"],
    ]
}

const EVERY_FEATURE: &str = r#"web: {ports: ["8000:80", "127.0.0.1:53:53/udp"], affinity: 1h, outside: local, source_ranges: [0.0.0.0/0, "::/0"]}"#;

fn a_flushed_ruleset_is_rebuilt_without_a_full_check(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { agent: &["--check-period", "off"], ..PLAIN })?;
    let _web = bed.workload(1, "web")?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    let node = &bed.nodes[0];
    let table = "$(nft list tables | cut -d' ' -f3 | tail -1)";
    for damage in [
        "flush ruleset",
        &format!("flush map inet {table} any_backends4"),
        &format!("flush chain inet {table} arriving"),
    ] {
        node.shell(&format!("nft {damage}"))?;
        eventually(|| bed.client.tcp(at(&node.addresses, 8000)))?;
        eventually(|| {
            (node.shell("nft list tables")?.lines().count() == 1)
                .then_some(())
                .context("the old table is still there")
        })?;
    }

    Ok(())
}

fn a_saved_ruleset_loads_and_is_superseded(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let _web = bed.workload(0, "web")?;
    bed.apply(EVERY_FEATURE)?;
    let node = &bed.nodes[0];
    let file = bed.nodes[0].path("saved.nft");
    for &address in &node.addresses {
        bed.client.tcp((address, 8000))?;
    }
    node.shell("nft list ruleset; nft --json list ruleset")?;
    // nft 1.0.6 can list a rule that writes an IPv6 address and a port to a map, but cannot compile one.
    bed.apply(&EVERY_FEATURE.replace("affinity: 1h,", ""))?;
    fs::write(&file, format!("flush ruleset\n{}", node.shell("nft list ruleset")?))?;

    bed.apply(r#"web: {ports: ["8001:80"]}"#)?;
    node.shell(&format!("nft -f {}", file.display()))?;
    eventually(|| {
        ensure!(bed.client.is_refused(Tcp, at(&node.addresses, 8000)), "the saved rules are still in force");
        bed.client.tcp(at(&node.addresses, 8001)).map(drop)
    })
}

fn another_programs_drop_policy_is_reported(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let node = &bed.nodes[0];
    assert!(node.selvedge(["status"], b"")?.contains("none reported"));
    node.shell("nft 'add table ip wall; add chain ip wall transit { type filter hook forward priority 0; policy drop; }'")?;
    let shown = node.selvedge(["status"], b"")?;
    assert!(shown.contains("chain transit of table ip wall drops forwarded packets"), "{shown}");
    Ok(())
}

fn other_programs_marks_and_tables_are_left_alone(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let _web = bed.workload(1, "web")?;
    let node = &bed.nodes[0];
    bed.apply(r#"web: {ports: ["8000:80"], affinity: 1h}"#)?;
    node.shell(
        "nft 'add table ip other
              add chain ip other early { type filter hook prerouting priority -150; }
              add chain ip other late { type filter hook postrouting priority 200; }
              add rule ip other early ct state new meta mark set 0x12345678 ct mark set 0x87654321
              add rule ip other late ct state new tcp dport 80 meta mark != 0x12345678 drop
              add rule ip other late ct state new tcp dport 80 ct mark != 0x87654321 drop'",
    )?;
    bed.apply(r#"web: {ports: ["8001:80"], affinity: 1h}"#)?;
    bed.client.tcp(at(&node.addresses, 8001))?;
    assert!(!log(node).contains("another program changed"), "another table's changes are not drift");
    Ok(())
}

fn the_full_check_repairs_routes(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { agent: &["--check-period", "200ms"], ..DUAL })?;
    let (a, b) = (bed.workload(0, "a")?, bed.workload(1, "b")?);
    for damage in [
        "ip route flush proto 74; ip -6 route flush proto 74",
        "ip link del selvedge0",
        "echo 0 >/proc/sys/net/ipv4/ip_forward",
    ] {
        bed.nodes[0].shell(damage)?;
        for &address in &b.addresses {
            eventually(|| a.tcp((address, 80)))?;
        }
    }
    Ok(())
}

fn a_second_agent_is_refused(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let node = &bed.nodes[0];
    let other = node.path("other").display().to_string();
    fails_with(node.selvedge(["agent"], b""), "a Selvedge agent is running with")?;
    fails_with(
        node.selvedge(["agent", "--state-dir", &other, "--run-dir", &other], b""),
        "running in this network namespace",
    )?;
    fails_with(node.selvedge(["uninstall"], b""), "stop it first")?;
    fails_with(
        bed.server.selvedge(["server", "--listen", "127.0.0.1:7000"], b""),
        "another server is using the store",
    )
}

fn uninstall_leaves_the_node_as_it_was(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 0, ..DUAL })?;
    let node = bed.lab.add_host("node")?;
    node.shell("nft add table ip other; ip route add 192.0.2.0/24 dev eth0")?;
    let look = || {
        node.shell(
            "nft list ruleset; ip -br address; ip route; ip -6 route; cd /proc/sys/net
             grep . ipv4/ip_forward ipv4/conf/all/route_localnet ipv6/conf/all/forwarding ipv6/conf/eth0/accept_ra netfilter/nf_conntrack_tcp_*",
        )
    };
    let before = look()?;
    bed.start(&node)?;
    bed.nodes.push(node.clone());
    let _web = bed.workload(0, "web")?;
    bed.apply(EVERY_FEATURE)?;
    assert_ne!(look()?, before);

    bed.stop(&node, Signal::KILL)?;
    node.selvedge(["uninstall"], b"")?;
    assert_eq!(look()?, before);
    assert_eq!(node.shell(&format!("cd {}; find . ! -type d", node.path("").display()))?, "./log\n");
    assert!(node.selvedge(["uninstall"], b"")?.contains("nothing"));
    Ok(())
}
