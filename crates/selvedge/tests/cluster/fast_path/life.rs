//! How the programs come, stay and go, and what the commands say of them.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use selvedge_beds::kubernetes::control_plane::repository;
use selvedge_lab::{Daemon, Host, eventually};
use selvedge_model::{Family::V4, Protocol::Udp};
use selvedge_netlink::route::Routing;

use super::{
    Pair, await_fast, await_slow, await_status, fast_path,
    flow::{PORT, Stream},
};
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, PLAIN, Setup, status},
    flow_log::has_words,
    load::Load,
};

pub fn tests() -> Vec<Test> {
    crate::list![
        the_programs_outlive_the_agent_and_are_replaced_without_a_lost_packet["root"],
        removed_programs_are_repaired_and_uninstall_leaves_none["root", "tc"],
        another_programs_translated_connection_outlives_uninstall["root", "nft"],
        an_agent_that_may_not_load_programs_says_so_and_forwards["root", "setpriv"],
        status_trace_and_metrics_report_it["root"],
        the_committed_object_matches_its_source["clang-19", "bpftool", "/usr/include/bpf/skel_internal.h"],
    ]
}

/// The ids of the programs on a node's uplink, however they are attached.
fn programs(node: &Host) -> Result<Vec<u32>> {
    node.netns().enter(|| {
        let mut routing = Routing::open()?;
        let link = routing.link("eth0")?.unwrap().index;
        let mut ids = Vec::new();
        for hook in [selvedge_bpf::tcx::Hook::Ingress, selvedge_bpf::tcx::Hook::Egress] {
            ids.extend(selvedge_bpf::tcx::programs(link, hook)?.into_iter().flatten());
        }
        for hook in selvedge_netlink::route::TcHook::BOTH {
            ids.extend(routing.filters(link, hook)?.iter().filter_map(|filter| filter.program));
        }
        Ok(ids)
    })
}

fn the_programs_outlive_the_agent_and_are_replaced_without_a_lost_packet(env: TestEnv) -> Result<()> {
    let mut pair = Pair::new(env, PLAIN)?;
    let nodes = pair.bed.nodes.clone();
    let (steady, checked) = (pair.datagrams(V4)?, pair.stream(V4)?);
    let to = steady.client.peer_addr()?;
    let mut count = 0u64;
    let mut load = Load::default().client(pair.caller.netns(), to, move || {
        (0..20).try_for_each(|_| {
            count += 1;
            steady.exchange(&count.to_be_bytes()).map_err(std::io::Error::other)
        })
    });
    for (node, signal) in [(&nodes[0], Signal::KILL), (&nodes[1], Signal::TERM), (&nodes[1], Signal::KILL)] {
        let old = programs(node)?;
        pair.bed.stop(node, signal)?;
        await_fast(&nodes, || checked.round_trip())?;
        pair.bed.start(node)?;
        eventually(|| {
            let new = programs(node)?;
            assert_eq!(new.len(), 2, "a hook has no program, or two");
            ensure!(new.iter().all(|id| !old.contains(id)), "{old:?} are still attached");
            Ok(())
        })?;
        await_fast(&nodes, || checked.round_trip())?;
        load.await_calls(5)?;
    }
    // A connection that starts without an agent goes fast too.
    nodes.iter().try_for_each(|node| pair.bed.stop(node, Signal::KILL))?;
    pair.stream(V4)?;
    load.finish()
}

fn removed_programs_are_repaired_and_uninstall_leaves_none(env: TestEnv) -> Result<()> {
    let mut pair = Pair::new(env, PLAIN)?;
    let node = pair.bed.nodes[0].clone();
    let flow = pair.datagrams(V4)?;
    let qdiscs = || node.shell("tc qdisc show dev eth0");
    let attached = programs(&node)?;

    node.selvedge(["pause", "1h"], b"")?;
    if qdiscs()?.contains("clsact") {
        node.shell("tc qdisc delete dev eth0 clsact")?;
    } else {
        node.netns().enter(|| {
            let link = Routing::open()?.link("eth0")?.unwrap().index;
            for (hook, &id) in
                [selvedge_bpf::tcx::Hook::Ingress, selvedge_bpf::tcx::Hook::Egress].into_iter().zip(&attached)
            {
                selvedge_bpf::tcx::detach(link, hook, &selvedge_bpf::Program::by_id(id)?)?;
            }
            anyhow::Ok(())
        })?;
    }
    await_slow(&node, || flow.round_trip())?;
    ensure!(programs(&node)?.is_empty(), "they were repaired during a pause");
    node.selvedge(["pause", "--undo"], b"")?;
    await_status(&node, "BPF program (2)")?;
    await_fast(&pair.bed.nodes, || flow.round_trip())?;
    assert_eq!(programs(&node)?, attached);

    pair.bed.stop(&node, Signal::TERM)?;
    let report = node.selvedge(["uninstall"], b"")?;
    ensure!(report.contains("removed the fast path from eth0"), "{report}");
    assert_eq!(programs(&node)?, [0; 0]);
    ensure!(!qdiscs()?.contains("clsact"), "its qdisc is left");
    Ok(())
}

/// On Swarm, these are the tasks' own connections, and those through Swarm's routing mesh.
fn another_programs_translated_connection_outlives_uninstall(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 0, ..PLAIN })?;
    let (node, server) = (bed.lab.add_host("node")?, bed.lab.add_host("outside")?);
    node.shell(&format!(
        "echo 1 >/proc/sys/net/ipv4/ip_forward
         nft 'table ip t {{ chain a {{ type nat hook prerouting priority 0; tcp dport {PORT} dnat to {}; }};
                           chain b {{ type nat hook postrouting priority 0; ct status dnat masquerade; }}; }}'",
        server.addresses[0]
    ))?;
    bed.start(&node)?;
    await_status(&node, "on, with eBPF on eth0")?;
    let (stream, bytes) = (Stream::open(&bed.client, node.addresses[0], &server)?, vec![7; 1 << 20]);
    await_fast(std::slice::from_ref(&node), || stream.round_trip())?;
    (0..8).try_for_each(|_| stream.exchange(&bytes))?;

    bed.stop(&node, Signal::TERM)?;
    has_words(
        &node.selvedge(["uninstall"], b"")?,
        &["put back sysctl net/netfilter/nf_conntrack_tcp_be_liberal"],
    )?;
    stream.exchange(&bytes)
}

fn an_agent_that_may_not_load_programs_says_so_and_forwards(env: TestEnv) -> Result<()> {
    let mut pair = Pair::new(env, PLAIN)?;
    let node = pair.bed.nodes[0].clone();
    pair.bed.stop(&node, Signal::TERM)?;
    let mut command = node.command("setpriv");
    command.args(["--bounding-set", "-bpf,-sys_admin,-perfmon"]).arg(node.program()).arg("agent");
    let _agent = Daemon::start(&node, &mut command, "log")?;
    await_status(&node, "off, so nftables forwards every packet: the agent may not load BPF programs")?;
    assert_eq!(status(&node)?["problems"], serde_json::json!([]));
    pair.bed.apply(r#"web: {ports: ["53/udp"]}"#)?;
    assert_eq!(pair.caller.call(Udp, (pair.bed.virtual_address("web", V4)?, 53))?.name, "web");
    Ok(())
}

fn status_trace_and_metrics_report_it(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    let node = &pair.bed.nodes[0];
    let flow = pair.datagrams(V4)?;
    await_status(node, "Fast path on, with eBPF on eth0, 1 workload link; it has forwarded")?;
    let packets = fast_path(node)?["packets"].as_u64().unwrap();
    ensure!(packets >= super::ROUND_TRIPS, "it counts {packets} packets");
    let metrics = selvedge_api::client::metrics(&node.path("run"))?;
    for line in ["selvedge_fast_path_enabled 1".into(), format!("selvedge_fast_path_packets_total {packets}")]
    {
        ensure!(metrics.lines().any(|found| found == line), "{line} is not in {metrics}");
    }

    let to = format!("{}:{PORT}/udp", flow.client.peer_addr()?.ip());
    let from_caller = ["trace", &to, "--from", &pair.caller.addresses[0].to_string()];
    let says = |arguments: &[&str], words: &str| {
        let text = node.selvedge(arguments, b"")?;
        ensure!(text.lines().any(|line| line.starts_with("Fast path") && line.contains(words)), "{text}");
        Ok(())
    };
    says(&from_caller, "used once the connection is established")?;
    says(&from_caller[..2], "not used: the node's own connections are not forwarded")?;
    node.shell("tc qdisc add dev selvedge0 root pfifo")?;
    eventually(|| says(&from_caller, "not used: it is not on selvedge0"))
}

fn the_committed_object_matches_its_source(env: TestEnv) -> Result<()> {
    let built = Command::new(repository().join("scripts/build-bpf")).arg(&env.layout.0).output()?;
    ensure!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    for name in ["loader.bin", "object.bin"] {
        let committed = fs::read(repository().join("crates/dataplane/bpf/compiled").join(name))?;
        ensure!(
            fs::read(env.layout.0.join(name))? == committed,
            "{name} is out of date; run scripts/build-bpf"
        );
    }
    Ok(())
}
