//! `--encryption wireguard`. The tests that need a kernel with WireGuard run in the VM.

use std::{
    fs,
    io::{ErrorKind, Read},
    net::{Ipv6Addr, SocketAddr, UdpSocket},
    os::unix::fs::PermissionsExt,
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_dataplane::tunnel::wireguard::check_available;
use selvedge_lab::{Host, Workload, eventually};
use selvedge_model::{
    Family::{self, V6},
    Protocol::{Tcp, Udp},
    WIREGUARD_PORT,
};
use selvedge_netlink::{
    route::Routing,
    wireguard::{Peer, WireGuard},
};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, Setup, at, fails_with, log, status},
    load::Load,
    underlay::{PUBLIC, await_path, put_behind_nat},
};

pub const WIREGUARD: &[&str] = &["--encryption", "wireguard"];
/// The name of a workload, which is in each of its responses.
pub const MARKER: &str = "plaintextmarker";
const SEALED: &str = "selvedge1 wg-selvedge";

pub fn tests() -> Vec<Test> {
    let mut in_vm = crate::list![with &["root", "ip", "nft"];
        it_is_switched_on_and_off_under_load,
        it_is_switched_on_and_off_beside_direct_routing,
        an_agent_that_ends_in_mid_switch_leaves_no_clear_lane,
        nothing_is_clear_while_the_agent_and_the_table_are_away,
        keys_are_replaced_and_deleted_nodes_shut_out,
        services_policy_and_networks_work_over_an_ipv6_underlay,
        a_node_behind_nat_is_encrypted,
        one_of_5000_peers_is_changed_alone,
    ];
    for test in &mut in_vm {
        test.name.insert_str(0, "stock_kernel::");
    }
    in_vm.extend(crate::list![a_node_that_cannot_encrypt_exchanges_nothing["root", "ip", "nft"]]);
    in_vm
}

/// Whether the [`MARKER`] crosses the lab's switch, which is in the test's own namespace, during `traffic`.
pub fn is_on_the_wire(traffic: impl FnOnce() -> Result<()>) -> Result<bool> {
    let socket =
        Socket::new(Domain::PACKET, Type::RAW, Some(i32::from((libc::ETH_P_ALL as u16).to_be()).into()))?;
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 256 << 20)?;
    traffic()?;
    // From here on it accepts nothing, so that other traffic cannot keep it from running empty.
    socket.attach_filter(&[socket2::SockFilter::new(libc::BPF_RET as u16, 0, 0, 0)])?;
    socket.set_nonblocking(true)?;
    let mut frame = vec![0; 1 << 16];
    loop {
        match (&socket).read(&mut frame) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            len if frame[..*len.as_ref().unwrap_or(&0)]
                .windows(MARKER.len())
                .any(|bytes| bytes == MARKER.as_bytes()) =>
            {
                return Ok(true);
            }
            len => len.map(drop)?,
        }
    }
}

/// `names` are the tunnel's links, sorted.
pub fn await_lanes(nodes: &[Host], names: &str) -> Result<()> {
    nodes.iter().try_for_each(|node| {
        eventually(|| {
            let links = node.namespace.enter(|| anyhow::Ok(Routing::open()?.links()?))?;
            let mut found = Vec::from_iter(
                links.into_iter().map(|link| link.name).filter(|name| name.contains("selvedge")),
            );
            found.sort();
            ensure!(found.join(" ") == names, "{} has {found:?}", node.name);
            Ok(())
        })
    })
}

pub fn rotate_key(node: &Host) -> Result<()> {
    let old = public_key(node)?;
    // The last one may not have come back from the control plane yet.
    eventually(|| node.selvedge(["rotate-key"], b""))?;
    ensure!(public_key(node)? != old);
    Ok(())
}

fn public_key(node: &Host) -> Result<String> {
    Ok(status(node)?["encryption"]["public_key"].as_str().context("it has no key")?.into())
}

fn restart_with(bed: &mut Bed, node: &Host, flags: &[&str]) -> Result<()> {
    bed.stop(node, Signal::TERM)?;
    bed.lab.start_agent(node, flags)?;
    bed.lab.await_agent(node)
}

/// Enough round trips for the fast path, and datagrams that fill the MTU of a clear overlay.
fn call_everywhere(from: &impl Caller, to: &Workload) -> Result<()> {
    for &address in &to.addresses {
        let mut connection = from.connect(Tcp, None, (address, 80))?;
        (0..20).try_for_each(|_| connection.round_trip().map(drop))?;
        connection.exchange(100_000)?;
        from.connect(Udp, None, (address, 53))?.exchange(1350)?;
    }
    Ok(())
}

/// Sends the marker, and expects no reply.
fn send_marker(from: &impl Caller, to: SocketAddr) -> Result<()> {
    let socket =
        from.netns().enter(|| UdpSocket::bind((selvedge_model::unspecified(Family::of(to.ip())), 0)))?;
    _ = socket.send_to(MARKER.as_bytes(), to);
    ensure!(from.times_out(Tcp, to) || from.tcp(to).is_err(), "{to} is reachable");
    Ok(())
}

fn await_problem(node: &Host, words: &str) -> Result<()> {
    eventually(|| {
        let problems = status(node)?["problems"].to_string();
        ensure!(problems.contains(words), "{problems}");
        Ok(())
    })
}

fn a_node_that_cannot_encrypt_exchanges_nothing(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { agent: &["--routing", "direct"], underlay: PLAIN.underlay, ..DUAL })?;
    let (client, near, server) =
        (bed.workload(0, "client")?, bed.workload(0, "near")?, bed.workload(1, MARKER)?);
    let node = bed.nodes[0].clone();
    node.shell(&format!("ip route add default via {}", bed.server.addresses[0]))?;
    assert!(is_on_the_wire(|| call_everywhere(&client, &server))?);

    let _taken = node.namespace.enter(|| UdpSocket::bind(("0.0.0.0", WIREGUARD_PORT)))?;
    let reason =
        if check_available().is_ok() { "cannot open UDP port 7474" } else { "this kernel has no WireGuard" };
    bed.stop(&node, Signal::TERM)?;
    bed.lab.start_agent(&node, &["--routing", "direct", "--encryption", "wireguard"])?;
    await_problem(&node, reason)?;
    assert!(log(&node).contains(reason));
    client.tcp(at(&near.addresses, 80))?;

    let received = client.counter("Udp", "InDatagrams")?;
    assert!(client.addresses.iter().all(|&address| server.times_out(Udp, (address, 53))));
    assert_eq!(client.counter("Udp", "InDatagrams")?, received);
    bed.stop(&node, Signal::KILL)?;
    node.shell("nft flush ruleset")?;
    assert!(!is_on_the_wire(|| server
        .addresses
        .iter()
        .try_for_each(|&address| send_marker(&client, (address, 53).into())))?);

    bed.start(&node)?;
    await_path(&client, &server)
}

fn it_is_switched_on_and_off_under_load(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 3, ..DUAL })?;
    let (client, server, nodes) = (bed.workload(0, "client")?, bed.workload(1, MARKER)?, bed.nodes.clone());
    let _web = bed.workload(1, "web")?;
    bed.apply(r#"web: {ports: ["8000:80"], client_ip: preserve}"#)?;
    let mut load = Load::default().holding(bed.client.netns(), at(&nodes[0].addresses, 8000))?;
    for &address in &server.addresses {
        load = load
            .calling(client.netns(), Udp, (address, 53).into())
            .holding(client.netns(), (address, 80).into())?;
    }
    let check = |is_clear: bool, mtu: u32| {
        for workload in [&client, &server] {
            eventually(|| workload.shell(&format!("ip link show eth0 | grep 'mtu {mtu} '")))?;
        }
        ensure!(is_on_the_wire(|| call_everywhere(&client, &server))? == is_clear);
        anyhow::Ok(())
    };
    check(true, 1450)?;

    restart_with(&mut bed, &nodes[0], WIREGUARD)?;
    await_lanes(&nodes[..1], SEALED)?;
    check(false, 1450)?;
    let pairs = &status(&nodes[1])?["encryption"]["peers"];
    assert!(
        pairs["node0"]["handshake_seconds"].is_u64() && pairs["node2"] == json!({ "encrypted": false }),
        "{pairs}"
    );
    let (mesh, shown) = (nodes[1].selvedge(["mesh"], b"")?, nodes[1].selvedge(["status"], b"")?);
    assert!(mesh.contains("not from node1 to node2, node2 to node1"), "{mesh}");
    assert!(shown.contains("to 1 of 2 peers, required by other nodes"), "{shown}");

    nodes[1..].iter().try_for_each(|node| restart_with(&mut bed, node, WIREGUARD))?;
    await_lanes(&nodes, SEALED)?;
    check(false, 1370)?;
    assert!(nodes[1].selvedge(["mesh"], b"")?.contains("on every pair"));

    nodes.iter().try_for_each(|node| restart_with(&mut bed, node, &[]))?;
    await_lanes(&nodes, "selvedge0")?;
    check(true, 1450)?;
    load.finish()
}

fn it_is_switched_on_and_off_beside_direct_routing(env: TestEnv) -> Result<()> {
    const DIRECT: &[&str] = &["--routing", "direct"];
    let mut bed = Bed::new(env, Setup { agent: DIRECT, ..PLAIN })?;
    let (client, server, nodes) = (bed.workload(0, "client")?, bed.workload(1, MARKER)?, bed.nodes.clone());
    let to = at(&server.addresses, 80);
    let load = Load::default().calling(client.netns(), Tcp, to).holding(client.netns(), to)?;
    for (flags, lanes, direct_peers) in [(WIREGUARD, SEALED, 0), (&[][..], "selvedge0", 1)] {
        nodes.iter().try_for_each(|node| restart_with(&mut bed, node, &[DIRECT, flags].concat()))?;
        await_lanes(&nodes, lanes)?;
        assert_eq!(status(&nodes[0])?["direct_peers"], direct_peers);
        assert_eq!(is_on_the_wire(|| client.tcp(to).map(drop))?, flags.is_empty());
    }
    load.finish()
}

/// The peer's agent is down, so it makes no key, and the switch would take its full time.
fn an_agent_that_ends_in_mid_switch_leaves_no_clear_lane(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let node = bed.nodes[0].clone();
    bed.stop(&bed.nodes[1].clone(), Signal::KILL)?;
    for signal in [Signal::TERM, Signal::KILL] {
        restart_with(&mut bed, &node, WIREGUARD)?;
        await_problem(&node, "its traffic is not encrypted yet")?;
        bed.stop(&node, signal)?;
        if signal == Signal::KILL {
            bed.lab.start_agent(&node, WIREGUARD)?;
            bed.lab.await_agent(&node)?;
        }
        ensure!(node.shell("ip link show selvedge0").is_err(), "the clear lane outlives {signal:?}");
        if signal == Signal::TERM {
            bed.start(&node)?;
            await_lanes(std::slice::from_ref(&node), "selvedge0")?;
        }
    }
    Ok(())
}

fn nothing_is_clear_while_the_agent_and_the_table_are_away(env: TestEnv) -> Result<()> {
    let mut bed =
        Bed::new(env, Setup { agent: &["--encryption", "wireguard", "--routing", "direct"], ..DUAL })?;
    let (client, server, node) = (bed.workload(0, "client")?, bed.workload(1, MARKER)?, bed.nodes[1].clone());
    let is_clear =
        || is_on_the_wire(|| await_path(&client, &server).and_then(|()| call_everywhere(&client, &server)));
    assert!(!is_clear()?);

    // The peer routes to the workload directly.
    let (peer, target) = (bed.nodes[0].clone(), server.addresses[0]);
    peer.shell(&format!("ip route add {target} via {} src 10.32.0.1", node.addresses[0]))?;
    assert!(peer.times_out(Udp, (target, 53)));
    peer.shell(&format!("ip route del {target}"))?;
    peer.call(Udp, (target, 53))?;

    bed.stop(&node, Signal::KILL)?;
    node.shell("nft flush ruleset")?;
    assert!(!is_clear()?);
    for (vni, remote) in [(747, node.addresses[0]), (747, node.addresses[1]), (0, node.addresses[1])] {
        let mac = "0e:00:0a:20:01:00";
        bed.client.shell(&format!(
            "ip link add forged up type vxlan id {vni} remote {remote} dstport 4789
             ip neighbour add {target} lladdr {mac} dev forged; ip route add {target} dev forged"
        ))?;
        let before = server.counter("Udp", "InDatagrams")?;
        assert!(
            node.shell("ip link show selvedge1")?.contains(mac) && bed.client.times_out(Udp, (target, 53))
        );
        assert_eq!(server.counter("Udp", "InDatagrams")?, before, "VNI {vni} to {remote}");
        bed.client.shell("ip link del forged")?;
    }

    // A boot without the server.
    bed.stop(&bed.server.clone(), Signal::KILL)?;
    assert!(!is_on_the_wire(|| {
        node.shell("ip link del wg-selvedge")?;
        send_marker(&server, at(&client.addresses, 53))?;
        bed.lab.start_agent(&node, &["--encryption", "wireguard", "--routing", "direct"])?;
        await_path(&client, &server)
    })?);
    for damage in ["ip link del wg-selvedge", "ip link set wg-selvedge down", "ip link del selvedge1"] {
        node.shell(damage)?;
        assert!(!is_clear().context(damage)?);
    }
    Ok(())
}

fn keys_are_replaced_and_deleted_nodes_shut_out(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { agent: WIREGUARD, ..PLAIN })?;
    let (client, server, nodes) = (bed.workload(0, "client")?, bed.workload(1, MARKER)?, bed.nodes.clone());
    let to = at(&server.addresses, 80);
    await_path(&client, &server)?;
    let mut load = Load::default().calling(client.netns(), Tcp, to).holding(client.netns(), to)?;
    for node in nodes.iter().cycle().take(4) {
        rotate_key(node)?;
        load.await_calls(20)?;
    }

    let (file, old) = (nodes[0].path("state/wireguard.json"), public_key(&nodes[0])?);
    bed.stop(&nodes[0], Signal::TERM)?;
    fails_with(nodes[1].selvedge(["rotate-key"], b""), "a new key would cut off node0")?;
    let mut stored: Value = serde_json::from_slice(&fs::read(&file)?)?;
    assert_eq!(fs::metadata(&file)?.permissions().mode() & 0o777, 0o600);
    stored["created"] = 0.into();
    fs::write(&file, stored.to_string())?;
    bed.start(&nodes[0])?;
    assert_eq!(public_key(&nodes[0])?, old);
    eventually(|| (public_key(&nodes[0])? != old).then_some(()).context("the old key is still in use"))?;
    load.finish()?;

    // The server fails before it has the new key.
    let published = public_key(&nodes[0])?;
    bed.stop(&bed.server.clone(), Signal::KILL)?;
    nodes[0].selvedge(["rotate-key", "--force"], b"")?;
    await_path(&client, &server)?;
    assert_eq!(public_key(&nodes[0])?, published);
    bed.start(&bed.server.clone())?;

    // A new node that cannot make a key.
    let keyless = bed.lab.add_host("keyless")?;
    let _taken = keyless.namespace.enter(|| UdpSocket::bind(("0.0.0.0", WIREGUARD_PORT)))?;
    bed.lab.start_agent(&keyless, &[])?;
    await_problem(&nodes[0], "it has published no WireGuard key")?;
    await_problem(&keyless, "it cannot reach the nodes that require encryption")?;
    assert!(!is_on_the_wire(|| send_marker(&client, ([10, 32, 2, 1], 53).into()))?);

    bed.stop(&nodes[1], Signal::KILL)?;
    server.tcp(at(&client.addresses, 80))?;
    bed.selvedge("delete node node1")?;
    eventually(|| {
        let peers =
            nodes[0].namespace.enter(|| anyhow::Ok(WireGuard::open()?.device("wg-selvedge")?.peers.len()))?;
        (peers == 0).then_some(()).context("it is still a peer")
    })?;
    assert!(server.times_out(Tcp, at(&client.addresses, 80)));
    nodes[1].selvedge(["uninstall"], b"")?;
    assert!(!nodes[1].path("state/wireguard.json").exists());
    await_lanes(&nodes[1..], "")
}

fn services_policy_and_networks_work_over_an_ipv6_underlay(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { agent: WIREGUARD, underlay: &[V6], ..DUAL })?;
    let (client, other, server) =
        (bed.workload(0, "client")?, bed.workload(0, "other")?, bed.workload(1, MARKER)?);
    let [front, back] =
        [0, 1].map(|node| bed.attach(bed.plugin_on("private", node, &format!("private{node}"))?));
    let (front, back) = (front?, back?);
    let _web = bed.workload(1, "web")?;
    bed.apply(&format!(
        r#"{{web: {{ports: ["8000:80"], client_ip: preserve}}, client: {{ports: ["80"]}}, {MARKER}: {{ports: ["80"], allow_from: [client]}}}}"#
    ))?;
    await_path(&client, &server)?;
    assert!(!is_on_the_wire(|| call_everywhere(&client, &server))?);
    assert_eq!(status(&bed.nodes[0])?["mtu"], 1350);
    assert_eq!(bed.client.tcp(at(&bed.nodes[0].addresses, 8000))?.client, bed.client.addresses[0]);
    front.tcp(at(&back.addresses, 80))?;
    assert!(other.times_out(Tcp, at(&server.addresses, 80)) && other.times_out(Tcp, at(&back.addresses, 80)));

    bed.nodes[1].shell("nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; }; add rule inet wall in udp dport 7474 drop'")?;
    await_problem(&bed.nodes[1], "firewalls must allow UDP port 7474")
}

fn a_node_behind_nat_is_encrypted(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, agent: WIREGUARD, ..PLAIN })?;
    let hidden = bed.lab.add_host("hidden")?;
    put_behind_nat(&hidden, &bed.lab.add_host("router")?)?;
    bed.lab.start_agent(&hidden, &["--address", PUBLIC])?;
    bed.lab.await_agent(&hidden)?;
    bed.nodes.push(hidden);
    let (client, server) = (bed.workload(0, "client")?, bed.workload(1, MARKER)?);
    assert!(!is_on_the_wire(
        || await_path(&client, &server).and_then(|()| call_everywhere(&client, &server))
    )?);
    call_everywhere(&server, &client)
}

fn one_of_5000_peers_is_changed_alone(_: TestEnv) -> Result<()> {
    Routing::open()?.add_wireguard("many")?;
    let mut wireguard = WireGuard::open()?;
    let key = |number: u32| number.to_be_bytes().repeat(8).try_into().unwrap();
    let peer = |number: u32| Peer {
        endpoint: ([198, 18, 0, 1], 1 + number as u16).into(),
        allowed: Ipv6Addr::from_bits(number.into()),
    };
    wireguard
        .change_peers("many", &Vec::from_iter((1..=5000).map(|number| (key(number), Some(peer(number))))))?;
    wireguard.change_peers("many", &[(key(9999), Some(peer(7))), (key(7), None)])?;
    let found =
        Vec::from_iter(wireguard.device("many")?.peers.into_iter().map(|peer| (peer.key, peer.settings)));
    let unchanged = (1..=5000).filter(|&number| number != 7).map(|number| (key(number), Some(peer(number))));
    assert!(found == Vec::from_iter(unchanged.chain([(key(9999), Some(peer(7)))])));
    Ok(())
}
