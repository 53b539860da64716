//! Users' traffic that happens to have one of Selvedge's port numbers, at either end.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use anyhow::{Context, Result};
use selvedge_lab::{Connection, Namespace, Responder};
use selvedge_model::Protocol::{self, Tcp, Udp};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, IO_TIMEOUT, PLAIN, PORTS, as_user, at},
    packet,
    spoofing::Inbox,
};

pub fn tests() -> Vec<Test> {
    crate::list![our_port_numbers_catch_no_other_traffic]
}

const OUR_PORTS: [u16; 7] = [4789, 7470, 7471, 7472, 7473, 7474, 7475];
const NOBODY: u32 = 65_534;

fn call_from(caller: &Namespace, port: u16, protocol: Protocol, to: SocketAddr) -> Result<()> {
    let from = Some(SocketAddr::from(([0; 4], port)));
    let call = || as_user(NOBODY, || Connection::open(protocol, from, to, IO_TIMEOUT)?.round_trip());
    caller.enter(call).map(drop).with_context(|| format!("from port {port} to {to}/{protocol}"))
}

fn our_port_numbers_catch_no_other_traffic(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let (caller, near, far) = (bed.workload(0, "caller")?, bed.workload(0, "near")?, bed.workload(1, "web")?);
    let listening = Vec::from_iter(OUR_PORTS.iter().flat_map(|&port| [(Tcp, port), (Udp, port)]));
    let _outside = Responder::start(&bed.client.namespace, "outside", &PORTS)?;
    let servers = [&near, &far].map(|workload| Responder::start(workload.namespace(), "server", &listening));
    let mappings = OUR_PORTS.map(|port| format!("\"1{port}:{port}\", \"1{port}:{port}/udp\"")).join(", ");
    bed.apply(&format!("web: {{ports: [{mappings}]}}"))?;
    let (entry, outside) = (bed.nodes[0].addresses[0], bed.client.addresses[0]);

    for (&from, &(protocol, to)) in
        OUR_PORTS.iter().flat_map(|from| listening.iter().map(move |to| (from, to)))
    {
        for server in [&near, &far] {
            call_from(caller.netns(), from, protocol, at(&server.addresses, to))?;
        }
        // The entry node masquerades this client, and keeps its port.
        call_from(bed.client.netns(), from, protocol, (entry, 10_000 + to).into())?;
    }
    for from in OUR_PORTS {
        call_from(caller.netns(), from, Tcp, (outside, 80).into())?;
        call_from(caller.netns(), from, Udp, (outside, 53).into())?;
    }

    // A process of the host can get one of the numbers only while the agent does not hold it.
    let node = bed.nodes[0].clone();
    bed.stop(&node, rustix::process::Signal::KILL)?;
    for &(protocol, port) in listening.iter().filter(|&&used| used != (Udp, 4789)) {
        call_from(node.netns(), port, protocol, at(&far.addresses, port))?;
    }

    // Workloads can run an overlay of their own, even with the same VNI.
    let datagram = packet::vxlan(747, [2, 0, 0, 0, 0, 1], b"between workloads");
    drop(servers);
    for server in [&near, &far] {
        let inbox = Inbox::open(server, at(&server.addresses, 4789))?;
        caller.netns().enter(|| {
            UdpSocket::bind((IpAddr::from([0; 4]), 0))?.send_to(&datagram, at(&server.addresses, 4789))
        })?;
        assert_eq!(inbox.next()?, datagram);
    }
    Ok(())
}
