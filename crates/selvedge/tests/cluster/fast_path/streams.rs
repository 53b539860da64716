//! What the fast path puts on the wire, with and without offloads.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use selvedge_lab::{Namespace, eventually};
use selvedge_model::Family::{V4, V6};

use super::{
    FAMILIES, OVER_IPV6, Pair, await_fast,
    capture::{Capture, Packet, UDP},
    fast_path,
    flow::{Datagrams, PORT, Stream},
    forwarded,
};
use crate::{
    Test, TestEnv,
    bed::{Caller, DUAL, PLAIN, Setup},
    packet::{self, Header, USUAL},
};

const VXLAN_PORT: u16 = 4789;
const ECT_0: u8 = 2;
const CE: u8 = 3;

pub fn tests() -> Vec<Test> {
    crate::list![with &["root", "ip", "ethtool", "nft"];
        every_offload_leaves_streams_intact_over_ipv4,
        every_offload_leaves_streams_intact_over_ipv6,
        the_wire_is_plain_vxlan_with_ecn_and_varied_source_ports,
        a_busy_flow_is_renewed_without_a_lost_or_repeated_packet,
        a_path_that_gets_narrower_is_reported_to_the_sender,
        a_workload_that_routes_stops_getting_merged_packets_by_the_fast_path,
    ]
}

fn every_offload_leaves_streams_intact_over_ipv4(env: TestEnv) -> Result<()> {
    offloads(env, DUAL)
}

fn every_offload_leaves_streams_intact_over_ipv6(env: TestEnv) -> Result<()> {
    offloads(env, OVER_IPV6)
}

fn offloads(env: TestEnv, setup: Setup) -> Result<()> {
    let pair = Pair::new(env, setup)?;
    let Pair { bed, caller, web } = &pair;
    let mut random = fastrand::Rng::with_seed(3);
    let bytes = Vec::from_iter(std::iter::repeat_with(|| random.u8(..)).take(1 << 20));
    let switch = Namespace::open("/proc/self/ns/net".into())?;
    let on_nodes = |command: &str| bed.nodes.iter().try_for_each(|node| node.shell(command).map(drop));
    let steps: [(_, &dyn Fn() -> Result<()>); _] = [
        ("large packets throughout", &|| Ok(())),
        ("segments and checksums made by the sending node", &|| on_nodes("ethtool -K eth0 tx off")),
        ("segments merged by the receiving node", &|| {
            on_nodes("ethtool -K eth0 gro on")?;
            // A veth merges only what its peer could not have sent in one piece, and only for as long as it waits.
            switch.shell("ethtool -K node0 tso off; ethtool -K node1 tso off")?;
            on_nodes(
                "unshare -m sh -c 'mount -t sysfs none /sys; echo 100000 >/sys/class/net/eth0/gro_flush_timeout'",
            )
        }),
        ("no offloads in workloads", &|| {
            [caller, web].iter().try_for_each(|end| end.shell("ethtool -K eth0 tx off").map(drop))
        }),
    ];
    for (step, set_up) in steps {
        set_up()?;
        for family in FAMILIES {
            let stream = pair.stream(family)?;
            eventually(|| {
                let fast_bytes =
                    || fast_path(&bed.nodes[1]).map(|status| status["bytes"].as_u64().unwrap() as usize);
                let before = fast_bytes()?;
                let exchanged = stream.exchange(&bytes);
                ensure!(
                    exchanged.is_err() || fast_bytes()? - before > bytes.len() * 3 / 2,
                    "it took the slow path"
                );
                Ok(exchanged)
            })
            .flatten()
            .with_context(|| format!("{step}, {family:?}"))?;
            Stream::open(&bed.client, bed.nodes[0].address(family).unwrap(), web)?
                .exchange(&bytes)
                .context(step)?;

            let datagrams = pair.datagrams(family)?;
            for len in [1, 1200, 9000, 1200] {
                datagrams
                    .exchange(&bytes[..len])
                    .with_context(|| format!("{step}, {family:?}, {len} bytes"))?;
            }
        }
    }
    // TCP would hide a few damaged packets.
    for place in [caller.netns(), web.netns(), bed.client.netns(), bed.nodes[0].netns(), bed.nodes[1].netns()]
    {
        for (group, name) in [("Tcp", "InCsumErrors"), ("Udp", "InCsumErrors"), ("Ip", "InHdrErrors")] {
            assert_eq!(place.counter(group, name)?, 0, "{group} {name}");
        }
    }
    Ok(())
}

fn the_wire_is_plain_vxlan_with_ecn_and_varied_source_ports(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    let Pair { bed, caller, web } = &pair;
    let flow = pair.datagrams(V4)?;
    bed.nodes[0].shell("ethtool -K eth0 tx off")?;
    let wire = Capture::everything(&bed.nodes[1])?;
    let outer = |text: &str| {
        wire.find(|packet| {
            packet.protocol() == UDP && packet.ports()[1] == VXLAN_PORT && packet.0.ends_with(text.as_bytes())
        })
    };

    let mut source_ports = HashSet::new();
    for _ in 0..16 {
        let flow = Datagrams::open(caller, bed.virtual_address("web", V4)?, web)?;
        await_fast(&bed.nodes, || flow.round_trip())?;
        flow.exchange(b"fast")?;
        let (slow, fast) = (outer("hello")?, outer("fast")?);
        // The addresses and ports, and VXLAN's header with the inner Ethernet header.
        let fixed = |packet: &Packet| [&packet.0[12..24], &packet.0[28..50]].concat();
        assert_eq!(fixed(&fast), fixed(&slow));
        assert!(fast.has_valid_checksums());
        source_ports.insert(fast.ports()[0]);
    }
    ensure!(source_ports.len() > 12, "16 flows have only the source ports {source_ports:?}");

    // The switch marks congestion on the outer header, as a router would.
    let switch = Namespace::open("/proc/self/ns/net".into())?;
    switch.shell(&format!(
        "nft 'table bridge t {{ chain c {{ type filter hook forward priority 0; udp dport {VXLAN_PORT} ip ecn ect0 ip ecn set ce; }}; }}'"
    ))?;
    let inside = Capture::incoming(web, V4)?;
    let (from, to) = (flow.client.local_addr()?, flow.client.peer_addr()?);
    await_fast(&bed.nodes, || {
        packet::send(
            caller,
            to.ip(),
            &packet::udp_with(Header { traffic_class: ECT_0, ..USUAL }, from, to, b"ect"),
        )?;
        assert_eq!(inside.find(|packet| packet.0.ends_with(b"ect"))?.traffic_class(), CE);
        super::flow::receive(&flow.server).map(drop)
    })
}

fn a_busy_flow_is_renewed_without_a_lost_or_repeated_packet(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    let flow = pair.datagrams(V4)?;
    let (start, before) = (Instant::now(), forwarded(&pair.bed.nodes)?);
    let mut count = 0u64;
    while start.elapsed() < Duration::from_millis(2500) && count < 100_000 {
        flow.exchange(&count.to_be_bytes())?;
        count += 1;
        std::thread::sleep(Duration::from_micros(500));
    }
    let slow = forwarded(&pair.bed.nodes)? - before;
    // Two directions on two nodes, twice each.
    ensure!((8..count).contains(&slow), "{slow} packets took the slow path in {count} round trips");
    Ok(())
}

fn a_path_that_gets_narrower_is_reported_to_the_sender(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, DUAL)?;
    let Pair { bed, caller, .. } = &pair;
    for family in [V4, V6] {
        let outside = bed.client.address(family).unwrap();
        let flow = Datagrams::open(caller, outside, &bed.client)?;
        await_fast(&bed.nodes, || flow.exchange(&[0; 1350]))?;
        bed.nodes[0].shell(&format!("ip route add {outside} dev eth0 mtu lock 1300"))?;
        // Small packets keep the path alive, and must not keep its old size alive.
        eventually(|| {
            _ = flow.client.send(b"small");
            _ = flow.client.send(&[0; 1350]);
            let route = caller.shell(&format!("ip route get {outside} dport {PORT}"))?;
            ensure!(route.contains("mtu 1300"), "{route}");
            Ok(())
        })?;
    }
    Ok(())
}

/// It would pass them on to hardware, still marked as a tunnel's.
fn a_workload_that_routes_stops_getting_merged_packets_by_the_fast_path(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    let Pair { bed, caller, web } = &pair;
    web.shell(&format!(
        "echo 1 >/proc/sys/net/ipv4/ip_forward
         nft 'table ip t {{ chain a {{ type nat hook prerouting priority 0; tcp dport {PORT} dnat to {}; }};
                           chain b {{ type nat hook postrouting priority 0; masquerade; }}; }}'",
        bed.client.addresses[0]
    ))?;
    let stream = Stream::open(caller, web.addresses[0], &bed.client)?;
    await_fast(&bed.nodes, || stream.round_trip())?;
    let bytes = vec![5; 1 << 20];
    (0..4).try_for_each(|_| stream.exchange(&bytes))?;
    let before = forwarded(&bed.nodes[1..])?;
    stream.exchange(&bytes)?;
    let slow = forwarded(&bed.nodes[1..])? - before;
    ensure!(slow >= 16, "only {slow} packets took the slow path");
    await_fast(&bed.nodes, || stream.round_trip())
}
