//! A cached path admits nothing that nftables would not, and stops when nftables would.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use selvedge_lab::eventually;
use selvedge_model::Family::V4;

use super::{
    DIRECT, FAMILIES, Pair, await_fast, await_slow, await_status,
    capture::{Capture, UDP},
    flow::PORT,
};
use crate::{
    Test, TestEnv,
    bed::{Caller, DUAL, NO_REPLY_TIMEOUT, PLAIN},
    packet,
};

pub fn tests() -> Vec<Test> {
    crate::list![with &["root", "ip", "nft", "conntrack", "iptables-legacy"];
        forged_packets_find_no_path,
        a_neighbour_cannot_join_a_directly_routed_flow,
        a_flow_stops_when_its_conntrack_entry_is_deleted,
        a_flow_that_policy_forbids_stops,
        the_hosts_firewall_cuts_and_changes_fast_flows,
        a_rule_that_must_see_every_packet_turns_the_fast_path_off,
        ipsec_is_not_bypassed,
    ]
}

/// Each forgery copies a flow that is going fast. The flow's next round trip fails if one arrives.
fn forged_packets_find_no_path(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, DUAL)?;
    let Pair { bed, web, .. } = &pair;
    let liars = [bed.workload(0, "liar")?, bed.workload(1, "cheat")?];
    pair.await_attached()?;
    let tunnel = SocketAddr::new(bed.nodes[1].addresses[0], 4789);
    for family in FAMILIES {
        let flow = pair.datagrams(family)?;
        let (client, service, server) =
            (flow.client.local_addr()?, flow.client.peer_addr()?, flow.server.local_addr()?);
        let wire = Capture::everything(&bed.nodes[1])?;
        flow.exchange(b"copy me")?;
        let tunnelled = wire.find(|packet| {
            packet.protocol() == UDP && packet.ports()[1] == tunnel.port() && packet.0.ends_with(b"copy me")
        })?;
        let vxlan = [&tunnelled.transport()[8..30], &packet::udp(client, server, "forged")].concat();

        for _ in 0..10 {
            for liar in &liars {
                for (from, to) in [(client, service), (client, server), (server, client)] {
                    packet::send(liar, to.ip(), &packet::udp(from, to, "forged"))?;
                }
                liar.netns().enter(|| UdpSocket::bind("0.0.0.0:0")?.send_to(&vxlan, tunnel))?;
            }
            bed.client.netns().enter(|| UdpSocket::bind("0.0.0.0:0")?.send_to(&vxlan, tunnel))?;
            packet::send(
                &bed.client,
                bed.nodes[1].address(family).unwrap(),
                &packet::udp(client, server, "forged"),
            )?;
            await_fast(&bed.nodes, || flow.round_trip())?;
        }
        // The same bytes do arrive from the real peer.
        bed.nodes[0].netns().enter(|| UdpSocket::bind("0.0.0.0:0")?.send_to(&vxlan, tunnel))?;
        assert_eq!(super::flow::receive(&flow.server)?, b"forged", "{}", web.name());
    }
    Ok(())
}

fn a_neighbour_cannot_join_a_directly_routed_flow(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, DIRECT)?;
    let Pair { bed, .. } = &pair;
    let flow = pair.datagrams(V4)?;
    let (client, server) = (flow.client.local_addr()?, flow.server.local_addr()?);
    // Only the sender's MAC tells the two apart, so a rule has to name it.
    let mac = bed.client.shell("ip -brief link show eth0")?.split_whitespace().nth(2).unwrap().to_owned();
    bed.nodes[1].shell(&format!(
        "nft 'table inet t {{ chain c {{ type filter hook prerouting priority -400; ether saddr {mac} drop; }}; }}'"
    ))?;
    bed.client.shell(&format!(
        "ip neigh replace {} lladdr {} dev eth0",
        bed.nodes[1].addresses[0],
        bed.nodes[1].shell("ip -brief link show eth0")?.split_whitespace().nth(2).unwrap()
    ))?;
    for _ in 0..3 {
        await_fast(&bed.nodes, || flow.round_trip())?;
        packet::send(&bed.client, bed.nodes[1].addresses[0], &packet::udp(client, server, "forged"))?;
    }
    flow.round_trip()
}

/// It needs no agent. The service is gone, so a new entry cannot be made.
fn a_flow_stops_when_its_conntrack_entry_is_deleted(env: TestEnv) -> Result<()> {
    let mut pair = Pair::new(env, DUAL)?;
    let flows = [pair.datagrams(FAMILIES[0])?, pair.datagrams(FAMILIES[1])?];
    let node = pair.bed.nodes[0].clone();
    pair.bed.stop(&node, Signal::KILL)?;
    node.shell(
        "nft 'table inet t { chain c { type filter hook forward priority 0; ct state new drop; }; }'",
    )?;
    for (flow, family) in flows.iter().zip(["ipv4", "ipv6"]) {
        await_fast(&pair.bed.nodes, || flow.round_trip())?;
        node.shell(&format!("conntrack -D -f {family} -p udp --dport {PORT}; sleep 0.01"))?;
        ensure!(!flow.passes()?, "the {family} flow goes on");
    }
    Ok(())
}

fn a_flow_that_policy_forbids_stops(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    pair.declare("allow_from: [caller]")?;
    let (datagrams, stream) = (pair.datagrams(V4)?, pair.stream(V4)?);
    pair.declare("allow_from: [web]")?;
    eventually(|| {
        ensure!(!datagrams.passes()?, "the UDP flow goes on");
        Ok(())
    })?;
    eventually(|| {
        ensure!(stream.round_trip().is_err(), "the connection goes on");
        Ok(())
    })
}

fn the_hosts_firewall_cuts_and_changes_fast_flows(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    let Pair { bed, web, .. } = &pair;
    let flow = pair.datagrams(V4)?;
    let rule = |hook: &str, rule: &str| {
        format!("nft 'table inet t {{ chain c {{ type filter hook {hook} priority 0; {rule}; }}; }}'")
    };
    let undo = "nft delete table inet t";
    let legacy = format!("iptables-legacy -w -A FORWARD -p udp --dport {PORT} -j DROP");
    for (node, command, undo) in [
        (0, rule("forward", &format!("udp dport {PORT} drop")), undo),
        (0, rule("output", "udp dport 4789 @th,240,8 0x45 @th,312,8 17 drop"), undo),
        (1, rule("input", "udp dport 4789 udp length 62 drop"), undo),
        // The kernel does not announce this one.
        (1, legacy.clone(), &legacy.replace("-A", "-D")),
    ] {
        let node = &bed.nodes[node];
        await_fast(&bed.nodes, || flow.round_trip())?;
        node.shell(&format!("export XTABLES_LOCKFILE={}; {command}", node.path("xtables.lock").display()))?;
        eventually(|| {
            ensure!(!flow.passes()?, "the flow goes on after {command}");
            Ok(())
        })?;
        // A rule that reads the payload turns the fast path off, so the links get their programs again after it.
        if command.contains("@th") {
            await_status(node, "a rule in chain c of table inet t")?;
        }
        node.shell(&format!("export XTABLES_LOCKFILE={}; {undo}", node.path("xtables.lock").display()))?;
        pair.await_attached()?;
    }

    bed.nodes[0].shell(&rule("forward", "ip dscp set ef"))?;
    await_slow(&bed.nodes[0], || flow.round_trip())?;
    let inside = Capture::incoming(web, V4)?;
    flow.round_trip()?;
    assert_eq!(inside.next()?.traffic_class(), 46 << 2);
    Ok(())
}

fn a_rule_that_must_see_every_packet_turns_the_fast_path_off(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    let node = &pair.bed.nodes[0];
    let flow = pair.datagrams(V4)?;
    // None of these can act on an established connection's packets.
    node.shell(
        "nft 'table inet t { chain c { type filter hook forward priority 0;
            icmp type echo-request limit rate 5/second accept; tcp flags syn limit rate over 100/second drop;
            limit rate 1/minute log; ct state new limit rate over 100/second drop; ct state established accept;
            limit rate over 1/second drop; }; }'",
    )?;
    await_status(node, "Fast path on")?;
    await_fast(&pair.bed.nodes, || flow.round_trip())?;

    node.shell(&format!("nft insert rule inet t c udp dport {PORT} quota over 100 kbytes drop"))?;
    await_status(
        node,
        "a rule in chain c of table inet t limits or samples the packets of established connections",
    )?;
    flow.server.set_read_timeout(Some(NO_REPLY_TIMEOUT))?;
    let passed = (0..200).take_while(|_| flow.exchange(&[0; 1000]).is_ok()).count();
    ensure!((80..110).contains(&passed), "{passed} kB passed");

    node.shell("nft delete table inet t")?;
    for (family, hook, rule) in [
        ("inet", "forward", "tcp flags & (syn | ack) == ack limit rate over 1000000/second drop"),
        ("inet", "prerouting", "meta length > 9000 meta mark set 1"),
        ("inet", "input", "udp dport 4789 limit rate over 1000000/second drop"),
        ("netdev", "ingress device eth0", "limit rate over 1000000/second drop"),
    ] {
        await_status(node, "Fast path on")?;
        node.shell(&format!(
            "nft 'table {family} t {{ chain c {{ type filter hook {hook} priority 0; {rule}; }}; }}'"
        ))?;
        await_status(node, &format!("a rule in chain c of table {family} t"))?;
        node.shell(&format!("nft delete table {family} t"))?;
    }
    pair.await_attached()?;
    pair.datagrams(V4).map(drop)
}

/// A policy that demands IPsec, and has no keys, blocks whatever it matches.
fn ipsec_is_not_bypassed(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, PLAIN)?;
    let nodes = &pair.bed.nodes;
    let flow = pair.datagrams(V4)?;
    let [from, to] = [0, 1].map(|node| nodes[node].addresses[0]);
    for (node, direction) in [(&nodes[0], "out"), (&nodes[1], "in")] {
        await_fast(nodes, || flow.round_trip())?;
        node.shell(&format!(
            "ip xfrm policy add src {from} dst {to} proto udp dir {direction} tmpl proto esp mode transport"
        ))?;
        eventually(|| {
            ensure!(!flow.passes()?, "cleartext goes {direction}");
            Ok(())
        })?;
        node.shell("ip xfrm policy flush")?;
    }
    Ok(())
}
