//! Selvedge exposes nothing that a host had closed: neither its other networks nor its loopback listeners.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use rustix::process::Signal;
use selvedge_lab::{Host, Namespace, Responder, eventually};
use selvedge_model::Protocol::{Tcp, Udp};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, PORTS, Setup, at, localhost},
    packet,
    spoofing::Inbox,
};

pub fn tests() -> Vec<Test> {
    crate::list![
        a_host_that_did_not_route_forwards_only_for_the_cluster["ip", "nft"],
        a_host_that_routed_goes_on_routing["ip"],
        per_link_forwarding_is_preserved["ip"],
        other_programs_bridges_work_and_an_uplink_bridge_routes_nothing["ip"],
        loopback_stays_closed_without_agent_or_rules["root", "nft"],
        loopback_reaches_every_kind_of_backend["nft"],
    ]
}

const NO_FORWARDING: &str = "cd /proc/sys/net; echo 0 >ipv4/ip_forward; echo 0 >ipv6/conf/all/forwarding";

/// A machine on a second network of a node, to which the bed's client has a route through that node.
struct PrivateHost {
    namespace: Namespace,
    addresses: [IpAddr; 2],
    _responder: Responder,
}

impl PrivateHost {
    /// The network is on the node's link `name`, which is a veth or a bridge.
    fn new(bed: &Bed, node: &Host, name: &str, number: u8, is_bridge: bool) -> Result<Self> {
        let namespace = Namespace::new(bed.lab.sandbox())?;
        let port = if is_bridge { format!("port{number}") } else { name.into() };
        node.shell(&format!(
            "ip link add {port} up type veth peer name eth0 netns {}",
            namespace.path().display()
        ))?;
        if is_bridge {
            node.shell(&format!("ip link add {name} up type bridge; ip link set {port} master {name}"))?;
        }
        namespace.shell("ip link set eth0 up")?;
        let prefixes = [(format!("172.20.{number}."), "/24"), (format!("2001:db8:{number}::"), "/64 nodad")];
        for ((prefix, length), through) in prefixes.iter().zip(&node.addresses) {
            node.shell(&format!("ip address add {prefix}1{length} dev {name}"))?;
            namespace.shell(&format!(
                "ip address add {prefix}2{length} dev eth0; ip route add default via {prefix}1"
            ))?;
            bed.client.shell(&format!("ip route add {prefix}2 via {through}"))?;
        }
        let [v4, v6] = prefixes.map(|(prefix, _)| format!("{prefix}2").parse());
        let _responder = Responder::start(&namespace, name, &PORTS)?;
        Ok(Self { namespace, addresses: [v4?, v6?], _responder })
    }
}

/// A dual-stack bed with one machine that has not joined yet. The bed's client also accepts calls.
fn before_joining(env: TestEnv, settings: &str) -> Result<(Bed, Host, Responder)> {
    let mut bed = Bed::new(env, Setup { nodes: 0, ..DUAL })?;
    let node = bed.lab.add_host("node")?;
    node.shell(settings)?;
    bed.nodes.push(node.clone());
    let responder = Responder::start(&bed.client.namespace, "client", &PORTS)?;
    Ok((bed, node, responder))
}

/// The calls run concurrently, because each has to wait for its timeout.
fn assert_time_out(calls: &[(&Namespace, &[IpAddr])]) {
    std::thread::scope(|scope| {
        for &(from, addresses) in calls {
            for &address in addresses {
                scope.spawn(move || assert!(from.times_out(Tcp, (address, 80)), "{address} is reached"));
            }
        }
    });
}

fn await_answers(from: &impl Caller, addresses: &[IpAddr], port: u16) -> Result<()> {
    addresses.iter().try_for_each(|&address| eventually(|| from.tcp((address, port))).map(drop))
}

fn a_host_that_did_not_route_forwards_only_for_the_cluster(env: TestEnv) -> Result<()> {
    let (mut bed, node, _client) = before_joining(env, NO_FORWARDING)?;
    let private = PrivateHost::new(&bed, &node, "eth1", 1, false)?;
    bed.start(&node)?;
    let workload = bed.workload(0, "workload")?;
    let [v4, v6] = private.addresses;
    bed.apply(&format!(r#"db: {{ports: ["5432:80"], backends: [{v4}, "{v6}"]}}"#))?;
    let client = bed.client.clone();
    let check = || {
        await_answers(&workload, &private.addresses, 80)?;
        await_answers(&client, &node.addresses, 5432)?;
        assert_time_out(&[(&client.namespace, &private.addresses), (&private.namespace, &client.addresses)]);
        anyhow::Ok(())
    };
    check()?;
    // The restarted agent finds forwarding enabled, and no table that shows that Selvedge enabled it.
    bed.stop(&node, Signal::KILL)?;
    node.shell("nft flush ruleset")?;
    bed.start(&node)?;
    check()
}

fn a_host_that_routed_goes_on_routing(env: TestEnv) -> Result<()> {
    let (mut bed, node, _client) = before_joining(env, &format!("{NO_FORWARDING}; echo 1 >ipv4/ip_forward"))?;
    let private = PrivateHost::new(&bed, &node, "eth1", 1, false)?;
    bed.start(&node)?;
    let workload = bed.workload(0, "workload")?;
    await_answers(&workload, &private.addresses, 80)?;
    assert_eq!(bed.client.tcp(at(&private.addresses, 80))?.name, "eth1");
    assert_time_out(&[(&bed.client.namespace, &private.addresses[1..])]);

    // Disabling forwarding shows that the host should not route. The agent re-enables it for the cluster only.
    node.shell("echo 0 >/proc/sys/net/ipv4/ip_forward")?;
    await_answers(&workload, &private.addresses, 80)?;
    assert_time_out(&[(&bed.client.namespace, &private.addresses)]);
    Ok(())
}

fn per_link_forwarding_is_preserved(env: TestEnv) -> Result<()> {
    let (mut bed, node, _client) = before_joining(env, NO_FORWARDING)?;
    let (one, two) =
        (PrivateHost::new(&bed, &node, "eth1", 1, false)?, PrivateHost::new(&bed, &node, "eth2", 2, false)?);
    node.shell("cd /proc/sys/net/ipv4/conf; echo 1 >eth1/forwarding; echo 1 >eth2/forwarding")?;
    let check = |client: &Host| {
        await_answers(&one.namespace, &two.addresses[..1], 80)?;
        assert_time_out(&[(&client.namespace, &two.addresses)]);
        anyhow::Ok(())
    };
    bed.start(&node)?;
    bed.await_sync()?;
    check(&bed.client)?;
    bed.restart(&node, Signal::TERM)?;
    bed.await_sync()?;
    check(&bed.client)?;
    bed.stop(&node, Signal::TERM)?;
    node.selvedge(["uninstall"], b"")?;
    await_answers(&one.namespace, &two.addresses[..1], 80)
}

fn other_programs_bridges_work_and_an_uplink_bridge_routes_nothing(env: TestEnv) -> Result<()> {
    let (mut bed, node, _client) = before_joining(env, NO_FORWARDING)?;
    let private = PrivateHost::new(&bed, &node, "eth1", 1, false)?;
    bed.start(&node)?;
    let workload = bed.workload(0, "workload")?;
    let (machine, container) = (
        PrivateHost::new(&bed, &node, "virbr0", 2, true)?,
        PrivateHost::new(&bed, &node, "docker0", 3, true)?,
    );
    let client = &bed.client;
    for guest in [&machine, &container] {
        await_answers(&guest.namespace, &client.addresses, 80)?;
    }
    await_answers(client, &machine.addresses, 80)?;
    // If Docker had enabled forwarding itself, it would have isolated its bridge, so Selvedge does too.
    assert_time_out(&[
        (&client.namespace, &container.addresses),
        (workload.namespace(), &container.addresses),
    ]);

    // With a port to other machines, the bridge counts as one of the host's own networks.
    node.shell("ip link add link eth1 name trunk type macvlan; ip link set trunk master virbr0")?;
    eventually(|| {
        anyhow::ensure!(client.times_out(Tcp, at(&machine.addresses, 80)), "it still routes to the uplink");
        Ok(())
    })?;
    assert_time_out(&[(&machine.namespace, &private.addresses)]);
    await_answers(&workload, &machine.addresses, 80)?;

    bed.stop(&node, Signal::TERM)?;
    assert!(
        node.selvedge(["uninstall"], b"")?.contains("left forwarding on for the owner of bridge docker0")
    );
    Ok(())
}

fn loopback_stays_closed_without_agent_or_rules(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let node = bed.nodes[0].clone();
    let workload = bed.workload(0, "web")?;
    bed.apply(r#"web: {ports: ["127.0.0.1:9000:80"]}"#)?;
    // Recreates the state left by an older agent, which served loopback through `route_localnet`.
    bed.stop(&node, Signal::TERM)?;
    let noted = node.path("run/sysctls.json");
    let name = "ipv4/conf/all/route_localnet";
    let mut originals: serde_json::Value = serde_json::from_slice(&std::fs::read(&noted)?)?;
    originals["values"][name] = 0.into();
    std::fs::write(&noted, originals.to_string())?;
    node.shell(&format!("echo 1 >/proc/sys/net/{name}"))?;
    bed.start(&node)?;
    bed.await_sync()?;

    bed.stop(&node, Signal::KILL)?;
    assert_eq!(node.tcp(localhost(9000))?.name, "web");
    node.shell("nft flush ruleset")?;
    let inbox = Inbox::open(&node, ([0, 0, 0, 0], Inbox::PORT))?;
    let towards = node.addresses[0];
    let own = SocketAddr::new(towards, Inbox::PORT);
    let other_loopback = SocketAddr::from(([127, 0, 0, 2], 1));
    for (sender, address) in
        [(&bed.client.namespace, &bed.client.addresses), (workload.namespace(), &workload.addresses)]
    {
        packet::send(sender, towards, &packet::udp(at(address, 1), localhost(Inbox::PORT), "to loopback"))?;
        packet::send(sender, towards, &packet::udp(other_loopback, own, "from loopback"))?;
        packet::send(sender, towards, &packet::udp(at(address, 1), own, "honest"))?;
        assert_eq!(inbox.next()?, b"honest");
    }
    Ok(())
}

fn loopback_reaches_every_kind_of_backend(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let node = &bed.nodes[0];
    let _near = bed.workload(0, "near")?;
    let _far = bed.workload(1, "far")?;
    let _fixed = [
        Responder::start(&bed.client.namespace, "outside", &PORTS)?,
        Responder::start(&node.namespace, "host", &PORTS)?,
    ];
    let service = |name, port: u16, more: String| {
        format!(r#"{name}: {{ports: ["{port}:80", "{port}:53/udp"], {more}}}"#)
    };
    let services = [
        service("near", 8000, "affinity: 1h".into()),
        service("far", 8001, "source_ranges: [127.0.0.0/8]".into()),
        service("outside", 8002, format!("backends: [{}]", bed.client.addresses[0])),
        service("host", 8003, format!("backends: [{}]", node.addresses[0])),
        service("empty", 8004, String::new()),
    ];
    bed.apply(&services.join("\n  "))?;
    for (name, port) in ["near", "far", "outside", "host"].into_iter().zip(8000..) {
        for protocol in [Tcp, Udp] {
            let from = SocketAddr::from(([127, 0, 0, 7], 0));
            let mut connection = node.connect(protocol, Some(from), ([127, 0, 0, 9], port))?;
            // More than one packet each way, and for UDP more than one fragment.
            for padding in [0, 5000] {
                assert_eq!(connection.exchange(padding)?.name, name, "{protocol}");
            }
        }
    }
    assert!(node.is_refused(Tcp, localhost(8004)));
    Ok(())
}
