//! The source address with which a workload's packets leave the cluster.

use std::net::{IpAddr, UdpSocket};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Host, Responder, eventually};
use selvedge_model::{
    Family::V4,
    Protocol::{Tcp, Udp},
};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, PORTS, Setup, at},
    spoofing::Inbox,
};

pub fn tests() -> Vec<Test> {
    crate::list![
        the_hosts_own_source_nat_and_exemptions_come_first["ip", "nft", "iptables-legacy", "iptables-nft"],
        some_ranges_are_not_masqueraded["ip"],
        workloads_leave_with_the_source_that_the_host_prefers["ip"],
        no_packet_leaves_with_a_workloads_address["conntrack", "nft"],
        a_workload_can_be_the_gateway_of_a_site["ip"],
    ]
}

const ONE_NODE: Setup = Setup { nodes: 1, ..PLAIN };

fn the_hosts_own_source_nat_and_exemptions_come_first(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, ONE_NODE)?;
    let (node, pod, other) = (&bed.nodes[0], bed.workload(0, "pod")?, bed.workload(0, "other")?);
    let (own, masqueraded, server) = (pod.addresses[0], node.addresses[0], bed.client.addresses[0]);
    let fixed = IpAddr::from([198, 18, 9, 9]);
    let _outside = Responder::start(&bed.client.namespace, "outside", &PORTS)?;
    node.shell(&format!("ip address add {fixed}/32 dev eth0"))?;
    bed.client.shell(&format!("ip route add 10.32.0.0/12 via {masqueraded}"))?;

    let mut cases = Vec::new();
    for iptables in ["iptables-legacy -t nat", "iptables-nft -t nat"] {
        let add = format!("{iptables} -A POSTROUTING");
        let rules = [
            (format!("{add} -s {own} -j SNAT --to-source {fixed}"), [fixed; 2]),
            (format!("{add} -s {own} -d {server} -j ACCEPT"), [own; 2]),
            (format!("{add} -s {own} -o eth+ -p tcp --dport 81 -j RETURN"), [masqueraded, own]),
            (
                format!(
                    "{iptables} -N site; {iptables} -A site -s {own} -j ACCEPT; {add} -d {server} -j site"
                ),
                [own; 2],
            ),
        ];
        cases.extend(rules.map(|(rule, seen)| (rule, format!("{iptables} -F; {iptables} -X"), seen)));
    }
    let chain = "add table inet own; add chain inet own out { type nat hook postrouting priority srcnat; }";
    for (rule, seen) in [
        (format!("ip saddr {own} snat ip to {fixed}"), [fixed; 2]),
        (format!("ip saddr {own} ip daddr {{ 192.0.2.1, {server} }} accept"), [own; 2]),
    ] {
        // The last rule only spells out the policy, and exempts nobody.
        let add =
            format!("nft '{chain}; add rule inet own out {rule}; add rule inet own out counter accept'");
        cases.push((add, "nft delete table inet own".into(), seen));
    }
    for (add, remove, seen) in cases {
        node.shell(&add)?;
        for (port, source) in [(81, seen[1]), (80, seen[0])] {
            pod.await_seen_as((server, port), source).context(add.clone())?;
        }
        assert_eq!(other.tcp((server, 81))?.client, masqueraded, "{add}");
        node.shell(&remove)?;
        pod.await_seen_as((server, 81), masqueraded)?;
    }
    Ok(())
}

fn some_ranges_are_not_masqueraded(env: TestEnv) -> Result<()> {
    let agent = &["--no-masquerade", "198.18.0.2/32, 2001:db8::2/128"];
    let bed = Bed::new(env, Setup { nodes: 1, agent, ..DUAL })?;
    let pod = bed.workload(0, "pod")?;
    let _servers =
        [&bed.client, &bed.server].map(|host| Responder::start(&host.namespace, &host.name, &PORTS));
    for family in 0..2 {
        let (own, node) = (pod.addresses[family], bed.nodes[0].addresses[family]);
        bed.client.shell(&format!("ip route add {own} via {node}"))?;
        assert_eq!(pod.tcp((bed.client.addresses[family], 80))?.client, own);
        assert_eq!(pod.tcp((bed.server.addresses[family], 80))?.client, node);
    }
    Ok(())
}

/// The node keeps its address on `lo`, as where a routing daemon announces it.
fn workloads_leave_with_the_source_that_the_host_prefers(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 1, ..DUAL })?;
    let (node, pod) = (&bed.nodes[0], bed.workload(0, "pod")?);
    let _outside = Responder::start(&bed.client.namespace, "outside", &PORTS)?;
    bed.apply(r#"far: {ports: ["8000:80"], backends: [203.0.113.9]}"#)?;
    for (family, own, far) in [(0, "192.0.2.7", "203.0.113.9"), (1, "2001:db8:7::7", "2001:db8:9::9")] {
        let (own, far): (IpAddr, IpAddr) = (own.parse()?, far.parse()?);
        let (link, router) = (node.addresses[family], bed.client.addresses[family]);
        bed.client.shell(&format!("ip address add {far} dev lo; ip route add {own} via {link}"))?;
        node.shell(&format!("ip address add {own} dev lo"))?;
        eventually(|| node.shell(&format!("ip route add default via {router} src {own}")))?;
        assert_eq!(node.tcp((far, 80))?.client, own);
        pod.await_seen_as((far, 80), own)?;
        assert_eq!(pod.tcp((router, 80))?.client, link, "a neighbour still sees the link's address");
        if family == 0 {
            let service = (bed.virtual_address("far", V4)?, 80);
            for response in [pod.tcp(service)?, node.tcp(service)?, bed.server.tcp((link, 8000))?] {
                assert_eq!(response.client, own);
            }
        }
        node.shell(&format!("ip route add {far} via {router} src {link}"))?;
        pod.await_seen_as((far, 80), link)?;
        node.shell(&format!("ip route del {far}"))?;
        pod.await_seen_as((far, 80), own)?;
    }
    Ok(())
}

fn leaked(outside: &Host) -> Result<u64> {
    let rules = outside.shell("nft list table ip seen")?;
    Ok(rules
        .split_whitespace()
        .skip_while(|word| *word != "packets")
        .nth(1)
        .context("no counter")?
        .parse()?)
}

fn no_packet_leaves_with_a_workloads_address(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let (node, outside) = (bed.nodes[0].clone(), bed.client.clone());
    let (pod, web) = (bed.workload(0, "pod")?, bed.workload(1, "web")?);
    bed.apply(r#"web: {ports: ["8000:80"], client_ip: preserve}"#)?;
    let _outside = Responder::start(&outside.namespace, "outside", &PORTS)?;
    outside.shell(
        "nft 'add table ip seen; add chain ip seen in { type filter hook prerouting priority 0; }
              add rule ip seen in ip saddr 10.32.0.0/12 counter'",
    )?;

    // The node forgets three connections. One ends with a FIN, one with a reset, and one gets a late response.
    let mut connections = [
        pod.connect(Tcp, None, at(&outside.addresses, 80))?,
        pod.connect(Tcp, None, at(&outside.addresses, 80))?,
    ];
    connections.iter_mut().try_for_each(|connection| connection.round_trip().map(drop))?;
    connections[1].socket().set_linger(Some(Default::default()))?;
    let mut entering = outside.connect(Tcp, None, at(&node.addresses, 8000))?;
    entering.request("/after/4", 0)?;
    std::thread::sleep(std::time::Duration::from_millis(300));
    node.shell("conntrack -F")?;
    drop(connections);
    eventually(|| {
        ensure!(
            web.counter("Tcp", "RetransSegs")? + web.counter("Tcp", "EstabResets")? > 0,
            "the response is not due yet"
        );
        Ok(())
    })?;
    pod.tcp(at(&outside.addresses, 80))?;
    assert_eq!(leaked(&outside)?, 0);

    // A flow that starts while the table is missing, beside a firewall that keeps conntrack on.
    bed.stop(&node, Signal::KILL)?;
    node.shell(
        "nft 'flush ruleset; add table ip wall; add chain ip wall out { type filter hook forward priority 0; }
              add rule ip wall out ct state new counter'",
    )?;
    let mut flow = pod.connect(Udp, None, at(&outside.addresses, 53))?;
    flow.socket().set_read_timeout(Some(crate::bed::NO_REPLY_TIMEOUT))?;
    assert!(flow.round_trip().is_err() && leaked(&outside)? > 0);
    bed.start(&node)?;
    assert_eq!(eventually(|| Ok(flow.round_trip()?))?.client, node.addresses[0]);
    Ok(())
}

fn a_workload_can_be_the_gateway_of_a_site(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let (gateway, near, far) =
        (bed.workload(0, "gateway")?, bed.workload(0, "near")?, bed.workload(1, "web")?);
    bed.apply(r#"web: {ports: ["80"]}"#)?;
    for (family, site, host, stranger) in [
        (0, "192.0.2.0/24", "192.0.2.9", "198.51.100.9"),
        (1, "2001:db8:5::/64", "2001:db8:5::9", "2001:db8:6::9"),
    ] {
        let (host, stranger): (IpAddr, IpAddr) = (host.parse()?, stranger.parse()?);
        gateway.shell(&format!("ip address add {host} dev lo; ip address add {stranger} dev lo"))?;
        bed.nodes[0].shell(&format!("ip route add {site} via {}", gateway.addresses[family]))?;
        let from_site = |to: IpAddr| {
            eventually(|| Ok(gateway.connect(Tcp, Some((host, 0).into()), (to, 80))?.round_trip()?))
        };
        assert_eq!(from_site(near.addresses[family])?.client, host);
        assert_eq!(from_site(far.addresses[family])?.name, "web");
        assert_eq!(from_site(bed.virtual_address("web", selvedge_model::Family::of(host))?)?.name, "web");
        assert_eq!(near.tcp((host, 80))?.name, "gateway");

        let to = (near.addresses[family], Inbox::PORT);
        let inbox = Inbox::open(&near, to)?;
        for (from, text) in [(stranger, "not routed to it"), (host, "from the site")] {
            gateway.netns().enter(|| UdpSocket::bind((from, 0))?.send_to(text.as_bytes(), to))?;
        }
        assert_eq!(inbox.next()?, b"from the site");
    }
    Ok(())
}
