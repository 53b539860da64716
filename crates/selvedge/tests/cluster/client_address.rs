//! Backends see the client's address, whichever node the client connects to.

use std::net::SocketAddr;

use anyhow::Result;
use rustix::process::Signal;
use selvedge_lab::Host;
use selvedge_model::{
    Family::{V4, V6},
    Protocol::{Tcp, Udp},
};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, Setup, at, status},
    load::Load,
};

pub fn tests() -> Vec<Test> {
    crate::list![
        is_preserved_despite_reverse_path_filters_and_marks["ip", "nft"],
        one_source_port_can_connect_through_several_nodes_at_once,
        preserved_connections_survive_restarts_and_changes["nft"],
        the_node_warns_where_it_cannot_be_preserved["ip"],
    ]
}

const WEB: &str = r#"web: {ports: ["8000:80", "5300:53/udp"]}"#;

fn is_preserved_despite_reverse_path_filters_and_marks(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 3, ..DUAL })?;
    let (_web, caller) = (bed.workload(1, "web")?, bed.workload(1, "caller")?);
    bed.apply(WEB)?;
    // The client has addresses that only the first node has a route to.
    let entry = &bed.nodes[0];
    let far = ["192.0.2.7", "2001:db8:7::7"];
    for (index, address) in far.iter().enumerate() {
        bed.client.shell(&format!("ip address add {address} dev eth0"))?;
        entry.shell(&format!("ip route add {address} via {}", bed.client.addresses[index]))?;
    }
    for node in &bed.nodes {
        // Installs firewalld's IPv6 reverse path filter, and another program's packet mark, which must arrive
        // unchanged.
        node.shell(
            "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
             nft 'add table inet host
                  add chain inet host tag { type filter hook prerouting priority mangle; }
                  add rule inet host tag meta mark set 0x4001
                  add chain inet host strict { type filter hook prerouting priority 10; }
                  add rule inet host strict meta l4proto { tcp, udp } fib saddr . mark . iif oif missing drop
                  add chain inet host check { type filter hook forward priority 10; }
                  add rule inet host check meta mark != 0x4001 drop'",
        )?;
    }
    for (family, far) in [V4, V6].into_iter().zip(far) {
        let from = SocketAddr::new(far.parse()?, 0);
        let to = entry.address(family).unwrap();
        assert_eq!(bed.client.connect(Tcp, Some(from), (to, 8000))?.exchange(4 << 20)?.client, from.ip());

        let mut datagrams = bed.client.connect(Udp, Some(from), (to, 5300))?;
        assert_eq!(datagrams.exchange(1000)?.client, from.ip());
        for node in &bed.nodes {
            assert_eq!(
                Some(bed.client.tcp((node.address(family).unwrap(), 8000))?.client),
                bed.client.address(family)
            );
            // Nodes call each other too, including the backend's own node.
            for from in &bed.nodes {
                from.tcp((node.address(family).unwrap(), 8000))?;
            }
            caller.tcp((node.address(family).unwrap(), 8000))?;
        }
    }
    assert_eq!(status(entry)?["problems"], serde_json::json!([]));
    Ok(())
}

fn one_source_port_can_connect_through_several_nodes_at_once(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 3, ..DUAL })?;
    let _web = bed.workload(2, "web")?;
    bed.apply(WEB)?;
    for (family, (protocol, port)) in
        [V4, V6].into_iter().flat_map(|family| [(family, (Tcp, 8000)), (family, (Udp, 5300))])
    {
        let from = SocketAddr::new(bed.client.address(family).unwrap(), 40_000);
        let connect =
            |node: &Host| bed.client.connect(protocol, Some(from), (node.address(family).unwrap(), port));
        let mut connections = bed.nodes.iter().map(connect).collect::<Result<Vec<_>, _>>()?;
        for round in 0..3 {
            // The connections are told apart by the size of their responses.
            for (connection, size) in connections.iter_mut().zip(1..) {
                connection.request("/", 100 * size + round)?;
            }
            for (connection, size) in connections.iter_mut().zip(1..) {
                assert_eq!(connection.response(100 * size + round)?.client, from.ip());
            }
        }
    }
    Ok(())
}

fn preserved_connections_survive_restarts_and_changes(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 3, ..PLAIN })?;
    let _web = bed.workload(2, "web")?;
    bed.apply(WEB)?;
    let nodes = bed.nodes.clone();
    let client = bed.client.clone();
    let to = at(&nodes[1].addresses, 8000);
    let mut load = Load::default().holding(&client.namespace, to)?.calling(&client.namespace, Tcp, to);

    bed.selvedge("delete node node0 --wait")?;
    bed.add_node()?;
    bed.apply(r#"web: {ports: ["8000:80"], client_ip: masquerade}"#)?;
    assert_ne!(client.tcp(to)?.client, client.addresses[0]);
    for node in &nodes[1..] {
        load.await_calls(5)?;
        bed.restart(node, Signal::KILL)?;
    }
    bed.apply(WEB)?;
    assert_eq!(client.tcp(to)?.client, client.addresses[0]);
    load.finish()
}

fn the_node_warns_where_it_cannot_be_preserved(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { agent: &["--routing", "direct"], ..DUAL })?;
    let _web = bed.workload(1, "web")?;
    let node = &bed.nodes[0];
    let _outside = selvedge_lab::Responder::start(&bed.server.namespace, "outside", &crate::bed::PORTS)?;
    assert!(!node.shell("ip rule")?.contains("fwmark"), "nothing needs the rules yet");
    let outer =
        |more| format!(r#"outer: {{ports: ["8001:80"], backends: [{}]{more}}}"#, bed.server.addresses[0]);
    bed.apply(&format!("{WEB}\n  {}", outer("")))?;

    assert_ne!(bed.client.tcp(at(&node.addresses, 8000))?.client, bed.client.addresses[0]);
    assert_eq!(bed.client.tcp((node.addresses[1], 8000))?.client, bed.client.addresses[1]);
    assert_eq!(bed.client.tcp(at(&node.addresses, 8001))?.client, node.addresses[0]);
    let output = status(node)?["problems"].to_string();
    assert!(
        output.contains("IPv4 goes to some of them by direct routing") && output.contains("not workloads"),
        "{output}"
    );
    bed.apply(&outer(", client_ip: masquerade"))?;
    assert!(!status(node)?["problems"].to_string().contains("not workloads"));
    Ok(())
}
