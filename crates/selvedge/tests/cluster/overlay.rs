//! Workloads reach each other, their nodes and the outside, in every combination of families.

use anyhow::{Context, Result};
use selvedge_lab::{Host, Responder};
use selvedge_model::{
    Family::{self, V4, V6},
    Protocol::{Tcp, Udp},
};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, PORTS, Setup, at, status},
};

pub fn tests() -> Vec<Test> {
    let (v4, v6, dual): (&[_], &[_], &[_]) = (&[], &["--ip-family", "ipv6"], DUAL.server);
    let stacks: [(_, _, &[Family]); 6] = [
        ("ipv4_over_ipv4", v4, &[V4]),
        ("ipv6_over_ipv6", v6, &[V6]),
        ("ipv4_over_ipv6", v4, &[V6, V4]),
        ("ipv6_over_ipv4", v6, &[V4, V6]),
        ("dual_stack_over_ipv4", dual, &[V4, V6]),
        ("dual_stack_over_ipv6", dual, &[V6, V4]),
    ];
    let mut tests = crate::list![
        the_mtu_follows_the_underlay["ip"],
        a_direct_node_and_an_encapsulating_one_talk,
        outer_packets_are_neither_tracked_nor_corrupted["ethtool", "conntrack"],
    ];
    for (name, server, underlay) in stacks {
        for agent in [&["--routing", "vxlan"], &["--routing", "direct"]] {
            let setup = Setup { server, underlay, agent, ..PLAIN };
            tests.push(Test::new(module_path!(), &format!("{name}_{}", agent[1]), &[], move |env| {
                every_path_works(env, setup)
            }));
        }
    }
    tests
}

fn every_path_works(env: TestEnv, setup: Setup) -> Result<()> {
    let bed = Bed::new(env, setup)?;
    // Enables strict reverse path filtering, as some distributions do.
    for node in &bed.nodes {
        node.shell("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter")?;
    }
    let (near, far) = (bed.workload(0, "near")?, bed.workload(1, "web")?);
    let _outside = Responder::start(&bed.client.namespace, "outside", &PORTS)?;
    let _host = Responder::start(&bed.nodes[1].namespace, "host", &PORTS)?;
    bed.apply(r#"web: {ports: ["8000:80", "5300:53/udp"]}"#)?;

    for (&own, &address) in near.addresses.iter().zip(&far.addresses) {
        let family = Family::of(address);
        let before = encapsulated(&bed.nodes[0])?;
        assert_eq!(near.connect(Tcp, None, (address, 80))?.exchange(1 << 20)?.client, own);
        assert_eq!(near.connect(Udp, None, (address, 53))?.exchange(50_000)?.client, own);
        let direct = setup.agent[1] == "direct" && family == setup.underlay[0];
        // The device does not count what the fast path encapsulates, but fragments never go that way.
        assert_eq!(encapsulated(&bed.nodes[0])? - before > 50_000, !direct);

        let service = bed.virtual_address("web", family)?;
        for (protocol, port, published) in [(Tcp, 80, 8000), (Udp, 53, 5300)] {
            assert_eq!(near.call(protocol, (service, port))?.client, own);
            for node in &bed.nodes {
                let entry = node.address(family).context("no address")?;
                assert_eq!(node.call(protocol, (address, port))?.name, "web");
                assert_eq!(node.call(protocol, (service, port))?.name, "web");
                assert_eq!(node.call(protocol, (entry, published))?.name, "web");
                assert_eq!(near.call(protocol, (entry, published))?.name, "web");
                assert_eq!(bed.client.call(protocol, (entry, published))?.name, "web");
            }
        }

        // Packets of the underlay's full size have to fit through the overlay, both ways.
        let entry = bed.nodes[0].address(family).context("no address")?;
        bed.client.connect(Tcp, None, (entry, 8000))?.exchange(1 << 20)?;
        for host in [&bed.client, &bed.nodes[1]] {
            let leaving = near
                .connect(Tcp, None, (host.address(family).context("no address")?, 80))?
                .exchange(1 << 20)?;
            assert_eq!(leaving.client, entry, "traffic that leaves the cluster is masqueraded");
        }
    }
    Ok(())
}

/// The bytes that a node has sent through its VXLAN device.
fn encapsulated(node: &Host) -> Result<u64> {
    let devices = node.proc_net("dev")?;
    let counters = devices.split_once("selvedge0:").context("no device")?.1;
    Ok(counters.split_whitespace().nth(8).context("no counter")?.parse()?)
}

fn the_mtu_follows_the_underlay(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let small = bed.lab.add_host("small")?;
    small.shell("ip link set eth0 mtu 1300")?;
    bed.start(&small)?;
    bed.nodes.push(small);
    let (a, b) = (bed.workload(0, "a")?, bed.workload(1, "b")?);
    assert!(a.shell("ip link show eth0")?.contains("mtu 1450"));
    assert!(b.shell("ip link show eth0")?.contains("mtu 1250"));
    a.connect(Tcp, None, at(&b.addresses, 80))?.exchange(1 << 20)?;
    bed.nodes[0].connect(Udp, None, at(&b.addresses, 53))?.exchange(1400)?;
    Ok(())
}

fn a_direct_node_and_an_encapsulating_one_talk(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { agent: &["--routing", "direct"], ..DUAL })?;
    let (a, b) = (bed.workload(0, "a")?, bed.workload(1, "b")?);
    let node = bed.nodes[1].clone();
    assert_eq!(status(&bed.nodes[0])?["direct_peers"], 1);

    bed.stop(&node, rustix::process::Signal::TERM)?;
    bed.lab.start_agent(&node, &[])?;
    bed.lab.await_agent(&node)?;
    bed.await_sync()?;
    assert_eq!(status(&bed.nodes[0])?["direct_peers"], 0);
    b.addresses.iter().try_for_each(|&address| a.tcp((address, 80)).map(drop))
}

fn outer_packets_are_neither_tracked_nor_corrupted(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let _web = bed.workload(1, "web")?;
    bed.apply(r#"web: {ports: ["80"]}"#)?;
    // With offload, a veth would mark checksums as valid although nobody computed them.
    for node in &bed.nodes {
        node.shell("ethtool -K eth0 tx off rx off")?;
        // A peer's probes are tracked if they arrive while a node's first table is being written.
        node.shell("conntrack -D -p udp || true")?;
    }

    bed.nodes[0].connect(Tcp, None, (bed.virtual_address("web", V4)?, 80))?.exchange(100_000)?;
    for node in &bed.nodes {
        let flows = node.shell("conntrack -L")?;
        let is_tracked = |port| flows.split_whitespace().any(|word| word == format!("dport={port}"));
        assert!(is_tracked(80) && !is_tracked(4789), "{flows}");
        assert_eq!(node.counter("Udp", "InCsumErrors")?, 0);
    }
    Ok(())
}
