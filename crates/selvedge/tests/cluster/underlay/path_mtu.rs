//! Paths between nodes that carry less than their links.

use anyhow::{Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Host, eventually};
use selvedge_model::{Family, Protocol::Tcp};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, Setup, at, status},
};

pub fn tests() -> Vec<Test> {
    crate::list![
        a_hop_that_silently_drops_large_packets_is_found["ip", "nft"],
        the_mtu_is_that_of_the_link_really_taken_or_of_the_flag["ip"],
    ]
}

fn await_route_mtu(node: &Host, expected: Option<u32>) -> Result<()> {
    eventually(|| {
        let routes = node.shell("ip route show proto 74 | grep via; ip -6 route show proto 74 | grep via")?;
        let is_right = |route: &str| {
            expected.map_or(!route.contains("mtu"), |mtu| route.contains(&format!("mtu {mtu} ")))
        };
        ensure!(routes.lines().all(is_right), "{routes}");
        Ok(())
    })
}

fn a_hop_that_silently_drops_large_packets_is_found(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 0, underlay: &[Family::V6, Family::V4], ..DUAL })?;
    for name in ["node0", "node1"] {
        let node = bed.lab.add_host(name)?;
        // The hosts also drop pings, as many do.
        node.shell(
            "nft 'add table inet hop; add chain inet hop in { type filter hook prerouting priority -400; }
                  add rule inet hop in udp dport 4789 meta length > 1400 drop
                  add rule inet hop in icmp type echo-request drop; add rule inet hop in icmpv6 type echo-request drop'
             ip link set eth0 gso_max_segs 1",
        )?;
        bed.lab.start_agent(&node, &["--fast-path", "off"])?;
        bed.lab.await_agent(&node)?;
        bed.nodes.push(node);
    }
    let (a, b) = (bed.workload(0, "a")?, bed.workload(1, "b")?);
    let nodes = bed.nodes.clone();
    nodes.iter().try_for_each(|node| await_route_mtu(node, Some(1330)))?;
    for &address in &b.addresses {
        a.connect(Tcp, None, (address, 80))?.exchange(1 << 20)?;
    }
    assert!(nodes[0].selvedge(["status"], b"")?.contains("its route has the MTU 1330"));

    bed.stop(&nodes[0], Signal::KILL)?;
    bed.start(&nodes[0])?;
    assert!(nodes[0].shell("ip route show 10.32.1.0/24")?.contains("mtu 1330"), "a restart forgets it");
    nodes[1].shell("nft delete table inet hop")?;
    await_route_mtu(&nodes[0], None)
}

fn the_mtu_is_that_of_the_link_really_taken_or_of_the_flag(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 0, ..PLAIN })?;
    let (routed, limited) = (bed.lab.add_host("routed")?, bed.lab.add_host("limited")?);
    routed.shell("ip link set eth0 mtu 1400; ip address add 192.0.2.7 dev lo")?;
    limited.shell(&format!("ip route add 192.0.2.7 via {} mtu 1200", routed.addresses[0]))?;
    for (node, flags, mtu) in
        [(&routed, ["--address", "192.0.2.7"], 1350), (&limited, ["--mtu", "1300"], 1250)]
    {
        bed.lab.start_agent(node, &flags)?;
        bed.lab.await_agent(node)?;
        bed.nodes.push(node.clone());
        assert_eq!(status(node)?["mtu"], mtu);
    }
    let (a, b) = (bed.workload(0, "a")?, bed.workload(1, "b")?);
    assert!(b.shell("ip link show eth0")?.contains("mtu 1250"));
    eventually(|| limited.shell("ip route show 10.32.0.0/24 | grep 'mtu 1150'"))?;
    a.connect(Tcp, None, at(&b.addresses, 80))?.exchange(1 << 20).map(drop).map_err(Into::into)
}
