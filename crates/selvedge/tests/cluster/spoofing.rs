//! Spoofed packets must not get through. Each forged packet is followed by a legitimate one on the same path, which
//! must be the first to arrive.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use anyhow::Result;
use selvedge_lab::Responder;
use selvedge_model::{Family::V4, Protocol::Tcp};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, IO_TIMEOUT, PLAIN, PORTS, at, localhost},
    packet,
};

pub fn tests() -> Vec<Test> {
    crate::list![
        a_workload_cannot_send_from_anothers_address["ip"],
        only_peers_can_send_into_the_overlay,
        a_neighbouring_host_reaches_only_published_ports["ip"],
        loopback_listeners_stay_private,
    ]
}

pub struct Inbox(UdpSocket);

impl Inbox {
    pub const PORT: u16 = 999;

    pub fn open(caller: &impl Caller, address: impl Into<SocketAddr>) -> Result<Self> {
        let address = address.into();
        let socket = caller.netns().enter(|| UdpSocket::bind(address))?;
        socket.set_read_timeout(Some(IO_TIMEOUT))?;
        Ok(Self(socket))
    }

    pub fn next(&self) -> Result<Vec<u8>> {
        let mut buffer = [0; 200];
        let len = self.0.recv(&mut buffer)?;
        Ok(buffer[..len].into())
    }
}

fn send_udp(caller: &impl Caller, from: IpAddr, to: SocketAddr, bytes: &[u8]) -> Result<()> {
    caller.netns().enter(|| UdpSocket::bind((from, 0))?.send_to(bytes, to))?;
    Ok(())
}

fn a_workload_cannot_send_from_anothers_address(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let (spoofer, neighbour, victim) =
        (bed.workload(0, "liar")?, bed.workload(0, "neighbour")?, bed.workload(1, "victim")?);
    let far = bed.workload(1, "far")?;
    for family in 0..2 {
        let to = SocketAddr::new(victim.addresses[family], Inbox::PORT);
        let inbox = Inbox::open(&victim, to)?;
        for stolen in
            [&neighbour.addresses, &far.addresses, &bed.client.addresses].map(|addresses| addresses[family])
        {
            spoofer.shell(&format!(
                "ip address add {stolen} dev eth0 {}",
                if family == 1 { "nodad" } else { "" }
            ))?;
            send_udp(&spoofer, stolen, to, b"forged")?;
        }
        send_udp(&spoofer, spoofer.addresses[family], to, b"honest")?;
        assert_eq!(inbox.next()?, b"honest");
    }
    Ok(())
}

fn only_peers_can_send_into_the_overlay(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let (sender, victim) = (bed.workload(0, "sender")?, bed.workload(1, "victim")?);
    let (to, device) = (at(&victim.addresses, Inbox::PORT), at(&bed.nodes[1].addresses, 4789));
    let inbox = Inbox::open(&victim, to)?;
    let wrap = |vni, text| {
        packet::vxlan(vni, [0x0e, 0, 10, 32, 1, 0], &packet::udp(at(&sender.addresses, 1), to, text))
    };

    send_udp(&bed.client, bed.client.addresses[0], device, &wrap(747, "from a stranger"))?;
    send_udp(&sender, sender.addresses[0], device, &wrap(747, "from a workload"))?;
    send_udp(&bed.nodes[0], bed.nodes[0].addresses[0], device, &wrap(747, "from a peer"))?;
    assert_eq!(inbox.next()?, b"from a peer");

    // Another overlay that uses the same UDP port is not affected.
    let other = at(&bed.client.addresses, 4789);
    let inbox = Inbox::open(&bed.client, other)?;
    send_udp(&sender, sender.addresses[0], other, &wrap(4097, "other"))?;
    assert_eq!(inbox.next()?, wrap(4097, "other"));
    Ok(())
}

fn a_neighbouring_host_reaches_only_published_ports(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let (web, other) = (bed.workload(0, "web")?, bed.workload(1, "other")?);
    bed.apply(r#"web: {ports: ["8000:80", "999:999/udp"]}"#)?;
    let node = bed.nodes[0].addresses[0];
    bed.client.shell(&format!("ip route add 10.0.0.0/8 via {node}"))?;
    assert!(bed.client.times_out(Tcp, at(&web.addresses, 80)));
    assert!(bed.client.times_out(Tcp, (bed.virtual_address("web", V4)?, 80)));

    let inside = at(&web.addresses, Inbox::PORT);
    let inbox = Inbox::open(&web, inside)?;
    packet::send(&bed.client, node, &packet::udp(at(&other.addresses, 1), inside, "as a workload"))?;
    packet::send(
        &bed.client,
        node,
        &packet::udp(at(&bed.client.addresses, 1), (node, Inbox::PORT).into(), "published"),
    )?;
    assert_eq!(inbox.next()?, b"published");
    Ok(())
}

fn loopback_listeners_stay_private(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let node = &bed.nodes[0];
    let workload = bed.workload(0, "workload")?;
    let _host = Responder::start(&node.namespace, "host", &PORTS)?;
    let inbox = Inbox::open(node, ([0, 0, 0, 0], Inbox::PORT))?;
    let towards = node.addresses[0];
    packet::send(
        &bed.client,
        towards,
        &packet::udp(at(&bed.client.addresses, 1), localhost(Inbox::PORT), "to loopback"),
    )?;
    packet::send(
        &bed.client,
        towards,
        &packet::udp(localhost(1), (towards, Inbox::PORT).into(), "from loopback"),
    )?;
    packet::send(
        &workload,
        towards,
        &packet::udp(at(&workload.addresses, 1), localhost(Inbox::PORT), "from a workload"),
    )?;
    packet::send(
        &bed.client,
        towards,
        &packet::udp(at(&bed.client.addresses, 1), (towards, Inbox::PORT).into(), "honest"),
    )?;
    assert_eq!(inbox.next()?, b"honest");
    assert_eq!(node.tcp(localhost(80))?.name, "host");
    Ok(())
}
