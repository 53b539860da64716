//! Sends the same odd packets through nodes with and without the fast path, and compares what arrives, byte by byte.

use std::{
    net::{IpAddr, SocketAddr, UdpSocket},
    os::fd::AsRawFd,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    process::Signal,
    thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity},
};
use selvedge_lab::Namespace;
use selvedge_model::Family;
use socket2::SockRef;

use super::{
    DIRECT, FAMILIES, OVER_IPV6, Pair, await_fast,
    capture::{Capture, Packet, UDP},
    fast_path,
    flow::{Datagrams, receive},
};
use crate::{
    Test, TestEnv,
    bed::{Caller, DUAL, Setup},
    packet::{self, Header},
};

const PACKETS: usize = 40;
const MARKER: &[u8] = b"marker";

pub fn tests() -> Vec<Test> {
    crate::list![with &["root", "ip", "ethtool"]; vxlan_over_ipv4, vxlan_over_ipv6, direct_routing]
}

fn vxlan_over_ipv4(env: TestEnv) -> Result<()> {
    compare(env, DUAL)
}

fn vxlan_over_ipv6(env: TestEnv) -> Result<()> {
    compare(env, OVER_IPV6)
}

fn direct_routing(env: TestEnv) -> Result<()> {
    compare(env, DIRECT)
}

fn compare(env: TestEnv, setup: Setup) -> Result<()> {
    let mut pair = Pair::new(env, setup)?;
    let neighbour = pair.bed.workload(1, "neighbour")?;
    pair.await_attached()?;
    // Each CPU has its own queues, so packets stay in order only if one CPU sends them all.
    let mut cpus = CpuSet::new();
    cpus.set(sched_getcpu());
    let all_cpus = sched_getaffinity(None)?;
    let Pair { bed, caller, web } = &mut pair;
    for node in &bed.nodes {
        // ICMP errors must not depend on timing, and outer checksums must be real.
        node.shell("cd /proc/sys/net; echo 0 >ipv4/icmp_ratemask; echo 0 >ipv6/icmp/ratelimit; ethtool -K eth0 tx off")?;
    }
    let mut flows = Vec::new();
    for family in FAMILIES {
        let service = bed.virtual_address("web", family)?;
        let address = |addresses: &[IpAddr]| family.pick(addresses).unwrap();
        let client = bed.client.netns();
        let cases: [(_, &Namespace, _, &Namespace); _] = [
            ("to a service on another node", caller.netns(), service, web.netns()),
            ("to a workload on another node", caller.netns(), address(&web.addresses), web.netns()),
            ("to a service on its node", neighbour.netns(), service, web.netns()),
            ("to its own service", web.netns(), service, web.netns()),
            ("to a port of the backend's node", client, address(&bed.nodes[1].addresses), web.netns()),
            ("to a port of another node", client, address(&bed.nodes[0].addresses), web.netns()),
            ("to the outside", caller.netns(), address(&bed.client.addresses), client),
        ];
        for (name, from, to, server) in cases {
            let flow = Datagrams::from_port(from, 20_000 + flows.len() as u16, to, server)?;
            await_fast(&bed.nodes, || flow.round_trip()).with_context(|| format!("{name}, {family:?}"))?;
            flows.push((format!("{name}, {family:?}"), [from.clone(), server.clone()], flow));
        }
    }
    let record = || -> Result<Vec<_>> {
        let mut random = fastrand::Rng::with_seed(7);
        let mut transcript = Vec::new();
        sched_setaffinity(None, &cpus)?;
        for (name, [from, to], flow) in &flows {
            for (ends, sockets) in
                [([from, to], [&flow.client, &flow.server]), ([to, from], [&flow.server, &flow.client])]
            {
                let seen = send_odd_packets(&mut random, ends, sockets).with_context(|| name.clone())?;
                transcript.extend(seen.into_iter().map(|seen| (name, seen)));
            }
        }
        sched_setaffinity(None, &all_cpus)?;
        Ok(transcript)
    };

    // The nodes learn path MTUs from the first run, which may change what they fragment.
    record().context("first")?;
    let before = fast_path(&bed.nodes[1])?["packets"].as_u64().unwrap();
    let mut transcripts = vec![record().context("fast")?];
    let count = fast_path(&bed.nodes[1])?["packets"].as_u64().unwrap() - before;
    ensure!(count as usize > flows.len() * PACKETS, "only {count} packets went fast");
    // First one node with the fast path and one without, and then both without.
    for node in bed.nodes.clone() {
        bed.stop(&node, Signal::TERM)?;
        bed.lab.start_agent(&node, &[setup.agent, &["--fast-path", "off"]].concat())?;
        bed.lab.await_agent(&node)?;
        super::await_status(&node, "--fast-path is off")?;
        transcripts.push(record()?);
    }
    let slow = transcripts.pop().unwrap();
    for kind in ["ICMP", "UDP"] {
        ensure!(
            slow.iter().any(|(_, (_, seen))| seen.iter().any(|seen| seen.starts_with(kind))),
            "no {kind} arrived"
        );
    }
    for transcript in transcripts {
        for (fast, slow) in transcript.iter().zip(&slow) {
            assert_eq!(fast, slow);
        }
    }
    Ok(())
}

/// Returns each packet's description, with what arrived because of it at either end.
fn send_odd_packets(
    random: &mut fastrand::Rng,
    [sender, receiver]: [&Namespace; 2],
    [from, to]: [&UdpSocket; 2],
) -> Result<Vec<(String, Vec<String>)>> {
    let (source, destination) = (from.local_addr()?, from.peer_addr()?);
    let family = Family::of(source.ip());
    let captures = [Capture::incoming(receiver, family)?, Capture::incoming(sender, family)?];
    let raw = sender.enter(|| packet::raw_socket_of(family))?;
    // The sender ignores what it learns of the path's MTU.
    let (level, option) = if family == Family::V4 {
        (libc::SOL_IP, libc::IP_MTU_DISCOVER)
    } else {
        (libc::SOL_IPV6, libc::IPV6_MTU_DISCOVER)
    };
    let probe = std::ptr::from_ref(&libc::IP_PMTUDISC_PROBE).cast();
    // SAFETY: the pointer and the length describe one integer.
    let status = unsafe { libc::setsockopt(raw.as_raw_fd(), level, option, probe, 4) };
    assert_eq!(status, 0);
    let mtu = sender.shell("ip -o link show eth0")?.split_whitespace().nth(4).unwrap().parse::<usize>()?;
    let largest = mtu - packet::udp(source, destination, "").len();

    let mut transcript = Vec::new();
    for number in 0..PACKETS {
        let ttl = *random.choice(&[1, 2, 3, 64, 64, 64, 64, 255]).unwrap();
        let traffic_class = random.choice([0, 0, 0, 46 << 2]).unwrap() | random.u8(..4);
        let header = Header { ttl, traffic_class, dont_fragment: random.bool() };
        let len = random.choice([0, 1, 7, 100, 401, 1000, 1300, largest]).unwrap();
        let payload = Vec::from_iter(std::iter::repeat_with(|| random.u8(..)).take(len));
        let mut bytes = packet::udp_with(header, source, destination, &payload);
        let checksum_at = bytes.len() - len - 2;
        let damage = random.choice(["", "", "", "", "", "no checksum", "a wrong checksum"]).unwrap();
        match damage {
            "no checksum" => bytes[checksum_at..][..2].fill(0),
            "a wrong checksum" => bytes[checksum_at] ^= 1,
            _ => {}
        }
        // It goes twice, because a packet that is the first of its kind takes the slow path.
        for _ in 0..2 {
            raw.send_to(&bytes, &SocketAddr::new(destination.ip(), 0).into())
                .with_context(|| format!("{len} bytes"))?;
        }
        let mut seen = Vec::new();
        for (capture, (from, to)) in captures.iter().zip([(from, to), (to, from)]) {
            // With a new TTL the marker takes the slow path, and so overtakes nothing.
            let (socket, ttl) = (SockRef::from(from), 100 + number as u32);
            if family == Family::V4 { socket.set_ttl_v4(ttl) } else { socket.set_unicast_hops_v6(ttl) }?;
            // Each ICMP error fails one call.
            (0..4).find_map(|_| from.send(MARKER).ok()).context("cannot send")?;
            (0..8).find(|_| receive(to).is_ok_and(|received| received == MARKER)).with_context(|| {
                format!("the flow is cut after {header:?} with {len} bytes and {damage:?}")
            })?;
            loop {
                let packet = capture.next()?;
                if packet.0.ends_with(MARKER) && packet.ports()[1] == to.local_addr()?.port() {
                    break;
                }
                seen.extend(describe(&packet));
            }
        }
        // Conntrack verifies checksums and the fast path does not, so a damaged packet may be lost in another place.
        seen.retain(|seen| damage != "a wrong checksum" || seen.starts_with("UDP"));
        transcript.push((format!("{header:?} with {len} bytes and {damage:?} from {source}"), seen));
    }
    Ok(transcript)
}

/// None for what no application would see.
fn describe(packet: &Packet) -> Option<String> {
    const ICMP: [u8; 2] = [1, 58];
    const NEIGHBOUR_DISCOVERY: u8 = 133;
    const IPV6_FRAGMENT: u8 = 44;
    let transport = packet.transport();
    match packet.protocol() {
        UDP if !packet.is_ipv6() && (packet.0[6] & 0x3f, packet.0[7]) != (0, 0) => {
            Some(format!("a fragment of {}", transport.len()))
        }
        UDP if packet.0.ends_with(MARKER) || !packet.has_valid_checksums() => None,
        UDP => Some(format!("UDP {:02x?}", packet.0)),
        IPV6_FRAGMENT => Some(format!("a fragment of {}", transport.len())),
        // The type, the code and the MTU.
        protocol if ICMP.contains(&protocol) && transport[0] < NEIGHBOUR_DISCOVERY => {
            Some(format!("ICMP {:?} {:?}", &transport[..2], &transport[4..8]))
        }
        _ => None,
    }
}
