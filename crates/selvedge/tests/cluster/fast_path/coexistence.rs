//! Other programs' qdiscs, filters and tcx programs see every packet.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use selvedge_lab::{Host, eventually};
use selvedge_model::Family::V4;
use selvedge_netlink::route::Routing;

use super::{Pair, await_fast, await_slow, await_status, flow::Datagrams, link_of};
use crate::{
    Test, TestEnv,
    bed::{Caller, PLAIN},
};

pub fn tests() -> Vec<Test> {
    crate::list![with &["root", "ip", "tc"];
        a_bandwidth_qdisc_gets_every_packet,
        other_filters_keep_working_and_are_left_in_place,
        a_tcx_program_that_comes_later_runs_first,
        a_workloads_counters_include_fast_packets,
    ]
}

fn await_drop(flow: &Datagrams, by: &str) -> Result<()> {
    eventually(|| {
        ensure!(!flow.passes()?, "the flow goes round {by}");
        Ok(())
    })
}

fn a_bandwidth_qdisc_gets_every_packet(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    let nodes = &pair.bed.nodes;
    let (flow, stream) = (pair.datagrams(V4)?, pair.stream(V4)?);
    for (node, link) in
        [(&nodes[1], link_of(&pair.web)?), (&nodes[0], "eth0".into()), (&nodes[0], "selvedge0".into())]
    {
        // A large packet is split to fit the burst.
        node.shell(&format!("tc qdisc add dev {link} root tbf rate 1gbit burst 20k latency 50ms"))?;
        let sent = || -> Result<u64> {
            let qdiscs: serde_json::Value =
                serde_json::from_str(&node.shell(&format!("tc -s -j qdisc show dev {link} root"))?)?;
            qdiscs[0]["packets"].as_u64().context("no count")
        };
        eventually(|| {
            let before = sent()?;
            (0..100).try_for_each(|_| flow.round_trip())?;
            ensure!(sent()? - before >= 100, "packets go round the qdisc of {link}");
            Ok(())
        })?;
        if link == "selvedge0" {
            await_status(node, "not on selvedge0: it has a qdisc or a tc program")?;
        } else {
            await_fast(nodes, || flow.round_trip())?;
        }
        stream.exchange(&vec![7; 1 << 20])?;
    }
    Ok(())
}

fn other_filters_keep_working_and_are_left_in_place(env: TestEnv) -> Result<()> {
    // Classic BPF that returns a verdict: go on, accept, and drop.
    let [next, accept, drop] = [u32::MAX, 0, 2].map(|verdict| format!("bpf da bytecode '1,6 0 0 {verdict}'"));
    let mut pair = Pair::new(env, PLAIN)?;
    let nodes = pair.bed.nodes.clone();
    let flow = pair.datagrams(V4)?;
    let hooks = [(&nodes[0], link_of(&pair.caller)?, "ingress"), (&nodes[1], link_of(&pair.web)?, "egress")];
    for (node, link, hook) in &hooks {
        let filter = |verb: &str, program: &str| {
            node.shell(&format!("tc filter {verb} dev {link} {hook} prio 10 handle 1 {program}"))
        };
        node.shell(&format!("tc qdisc replace dev {link} clsact"))?;
        filter("add", &drop)?;
        await_drop(&flow, hook)?;
        filter("replace", &next)?;
        await_fast(&nodes, || flow.round_trip())?;
        filter("replace", &drop)?;
        ensure!(!flow.passes()?, "the flow goes round the filter on {hook}");
        // Ours never runs, so one direction takes the slow path.
        filter("replace", &accept)?;
        flow.round_trip()?;
        filter("replace", &next)?;
    }
    let (node, link, hook) = &hooks[0];
    pair.bed.stop(node, rustix::process::Signal::TERM)?;
    pair.bed.lab.start_agent(node, &["--fast-path", "off"])?;
    await_status(node, "--fast-path is off")?;
    await_slow(node, || flow.round_trip())?;
    let filters = node.shell(&format!("tc filter show dev {link} {hook}"))?;
    ensure!(filters.contains("pref 10") && !filters.contains("selvedge"), "{filters}");
    Ok(())
}

fn a_tcx_program_that_comes_later_runs_first(env: TestEnv) -> Result<()> {
    const INGRESS: u32 = 46;
    const EGRESS: u32 = 47;
    let pair = Pair::new(env, PLAIN)?;
    let nodes = &pair.bed.nodes;
    let flow = pair.datagrams(V4)?;
    let has_tcx = !nodes[0].shell("tc qdisc show dev eth0")?.contains("clsact");
    let program = dropping_program()?;
    for (node, link, hook) in
        [(&nodes[0], link_of(&pair.caller)?, INGRESS), (&nodes[1], link_of(&pair.web)?, EGRESS)]
    {
        let attached = change_tcx(node, &link, hook, &program, true);
        // The agent adds a qdisc only where the kernel has no tcx.
        ensure!(attached.is_ok() == has_tcx, "{attached:?}");
        if has_tcx {
            await_drop(&flow, "a tcx program")?;
            change_tcx(node, &link, hook, &program, false)?;
            await_fast(nodes, || flow.round_trip())?;
        }
    }
    Ok(())
}

fn bpf<const WORDS: usize>(command: i32, mut arguments: [u64; WORDS]) -> std::io::Result<i32> {
    // SAFETY: the callers pass only addresses that the command reads, and that outlive the call.
    let status = unsafe { libc::syscall(libc::SYS_bpf, command, arguments.as_mut_ptr(), 8 * WORDS) };
    if status < 0 { Err(std::io::Error::last_os_error()) } else { Ok(status as i32) }
}

fn dropping_program() -> Result<OwnedFd> {
    const LOAD: i32 = 5;
    const CLASSIFIER: u64 = 3;
    // r0 = TC_ACT_SHOT; exit
    let instructions = [0xb7 | 2 << 32, 0x95u64];
    let fd = bpf(LOAD, [CLASSIFIER | 2 << 32, instructions.as_ptr() as u64, c"MIT".as_ptr() as u64])?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

fn change_tcx(node: &Host, link: &str, hook: u32, program: &OwnedFd, attach: bool) -> Result<()> {
    node.netns().enter(|| {
        let index = Routing::open()?.link(link)?.context("no such link")?.index;
        bpf(
            if attach { 8 } else { 9 },
            [u64::from(index) | (program.as_raw_fd() as u64) << 32, hook.into()],
        )?;
        Ok(())
    })
}

/// The kubelet and `docker stats` report these.
fn a_workloads_counters_include_fast_packets(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    let flow = pair.datagrams(V4)?;
    let counters = || -> Result<[u64; 2]> {
        let links: serde_json::Value = serde_json::from_str(&pair.web.shell("ip -s -j link show eth0")?)?;
        Ok(["rx", "tx"].map(|direction| links[0]["stats64"][direction]["packets"].as_u64().unwrap()))
    };
    let before = counters()?;
    (0..500).try_for_each(|_| flow.round_trip())?;
    let after = counters()?;
    ensure!(after[0] - before[0] >= 500 && after[1] - before[1] >= 500, "{before:?} became {after:?}");
    Ok(())
}
