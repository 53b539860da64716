//! Conntrack entries stay consistent with the services.

use std::{
    io::Write,
    net::{SocketAddr, UdpSocket},
    os::fd::AsRawFd,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use selvedge_lab::{Connection, Responder, eventually};
use selvedge_model::{
    Family::V4,
    Protocol::{Tcp, Udp},
};

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, PLAIN, PORTS, at, status},
    fast_path::await_settled,
    packet,
};

pub fn tests() -> Vec<Test> {
    crate::list![
        a_udp_socket_gets_replies_from_each_backend_in_turn,
        a_retransmitted_syn_goes_to_the_new_backend["ip"],
        conntrack_is_scanned_only_for_a_backend_with_an_unanswered_attempt["ip"],
        a_connection_outlives_its_service,
        a_segment_outside_the_window_does_no_harm["ip"],
        reused_source_ports_avoid_a_draining_backend,
        idle_connections_stay_in_conntrack_for_an_hour["conntrack"],
    ]
}

fn a_udp_socket_gets_replies_from_each_backend_in_turn(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let caller = bed.workload(0, "caller")?;
    let node = &bed.nodes[0];
    let mut sockets = Vec::new();
    for (from, to) in [
        (bed.client.netns(), SocketAddr::new(node.addresses[0], 5300)),
        (bed.client.netns(), SocketAddr::new(node.addresses[1], 5300)),
        (node.netns(), crate::bed::localhost(5300)),
        (caller.netns(), ([10, 48, 0, 53], 53).into()),
    ] {
        let socket = from.enter(|| {
            UdpSocket::bind((selvedge_model::unspecified(selvedge_model::Family::of(to.ip())), 0))
        })?;
        socket.set_read_timeout(Some(crate::bed::IO_TIMEOUT))?;
        sockets.push((socket, to));
    }
    // With no backend, a refusal may come back as an error of the send.
    let send_all = || {
        for (socket, to) in &sockets {
            _ = socket.send_to(b"?", to);
        }
    };
    let expect_replies_from = |name: &str| -> Result<()> {
        send_all();
        for (socket, to) in &sockets {
            let mut reply = [0; 200];
            let (_, from) = socket.recv_from(&mut reply).with_context(|| format!("{to} is silent"))?;
            ensure!(
                from == *to && reply.starts_with(name.as_bytes()),
                "{from} said {}",
                String::from_utf8_lossy(&reply)
            );
        }
        Ok(())
    };

    send_all();
    bed.apply(r#"dns: {addresses: [10.48.0.53], ports: ["5300:53/udp"]}"#)?;
    send_all();
    let first = bed.workload(1, "dns-1")?;
    expect_replies_from("dns-1")?;
    let second = bed.workload(0, "dns-2")?;
    expect_replies_from("dns-1")?;
    bed.remove(first)?;
    expect_replies_from("dns-2")?;

    // The same holds for a change while the agent is down: the agent deletes stale flows when it starts.
    let mut bed = bed;
    let node = sockets[0].1;
    let agent = bed.nodes.iter().find(|host| host.addresses[0] == node.ip()).cloned().context("no node")?;
    bed.stop(&agent, rustix::process::Signal::KILL)?;
    second.stop()?;
    let _third = selvedge_lab::Workload::start(bed.plugin(1, "dns-3", "SELVEDGE_SERVICE=dns")?, &PORTS)?;
    eventually(|| bed.get("workloads dns-3"))?;
    bed.start(&agent)?;
    bed.await_removed("dns-2")?;
    expect_replies_from("dns-3")
}

fn a_retransmitted_syn_goes_to_the_new_backend(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let (silent, good) = (bed.workload(1, "mute")?, bed.workload(1, "good")?);
    silent.shell("ip route del default")?;
    let use_backend = |address| bed.apply(&format!(r#"web: {{ports: ["8000:80"], backends: [{address}]}}"#));
    use_backend(silent.addresses[0])?;
    let client = &bed.client;
    let to = at(&bed.nodes[0].addresses, 8000);
    let received = silent.counter("Ip", "InReceives")?;
    thread::scope(|scope| {
        let call = scope.spawn(|| client.tcp(to));
        eventually(|| (silent.counter("Ip", "InReceives")? > received).then_some(()).context("no SYN yet"))?;
        use_backend(good.addresses[0])?;
        assert_eq!(call.join().unwrap()?.name, "good");
        Ok(())
    })
}

fn conntrack_is_scanned_only_for_a_backend_with_an_unanswered_attempt(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, DUAL)?;
    let backends = [bed.workload(1, "first")?, bed.workload(0, "second")?, bed.workload(1, "third")?];
    bed.nodes.iter().try_for_each(await_settled)?;
    let node = bed.nodes[0].clone();
    let use_backend = |bed: &Bed, index: usize| {
        let [v4, v6] = backends[index].addresses[..] else { unreachable!() };
        bed.apply(&format!(r#"web: {{ports: ["8000:80"], backends: ["{v4}", "{v6}"]}}"#))
    };
    let scans = || Ok::<_, anyhow::Error>(status(&node)?["conntrack_scans"].as_u64().unwrap());
    use_backend(&bed, 0)?;
    let before = scans()?;
    for index in [1, 2, 0] {
        for &address in &node.addresses {
            bed.client.count_responses((address, 8000), 5)?;
            node.count_responses((address, 8000), 5)?;
        }
        use_backend(&bed, index)?;
    }
    assert_eq!(scans()?, before);

    // The counters of a new table know nothing of an attempt that came before it.
    for (silent, restart) in [(0, false), (2, true)] {
        use_backend(&bed, silent)?;
        backends[silent].shell("ip -6 route del default")?;
        assert!(bed.client.times_out(Tcp, (node.addresses[1], 8000)));
        if restart {
            bed.restart(&node, rustix::process::Signal::KILL)?;
            bed.await_sync()?;
        }
        let before = scans()?;
        use_backend(&bed, 1)?;
        assert_eq!(scans()?, before + 1);
    }
    Ok(())
}

fn a_connection_outlives_its_service(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let (_web, caller) = (bed.workload(1, "web")?, bed.workload(0, "caller")?);
    bed.apply(r#"web: {ports: ["8000:80", "8000:53/udp"]}"#)?;
    let to = at(&bed.nodes[0].addresses, 8000);
    let mut connections = [
        bed.client.connect(Tcp, None, to)?,
        caller.connect(Tcp, None, (bed.virtual_address("web", V4)?, 80))?,
    ];
    let mut flow = bed.client.connect(Udp, None, to)?;
    flow.round_trip()?;

    bed.selvedge("delete service web --wait")?;
    assert!(bed.client.is_refused(Tcp, to));
    assert_eq!(flow.round_trip().unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
    connections.iter_mut().try_for_each(|connection| Ok(connection.round_trip().map(drop)?))
}

/// The connection's next sequence number to send, and the next one that it expects.
fn sequence_numbers(connection: &Connection) -> [u32; 2] {
    const SEND_QUEUE: i32 = 2;
    const RECEIVE_QUEUE: i32 = 1;
    const OFF_QUIETLY: i32 = -1;
    let fd = connection.socket().as_raw_fd();
    let set = |option, value: i32| {
        // SAFETY: each of these options is one 32-bit number.
        let failed = unsafe { libc::setsockopt(fd, libc::SOL_TCP, option, (&raw const value).cast(), 4) };
        assert_eq!(failed, 0);
    };
    set(libc::TCP_REPAIR, 1);
    let numbers = [SEND_QUEUE, RECEIVE_QUEUE].map(|queue| {
        set(libc::TCP_REPAIR_QUEUE, queue);
        let (mut number, mut len) = (0u32, 4);
        let place = (&raw mut number).cast();
        // SAFETY: `place` has room for the `len` bytes of this option.
        let failed = unsafe { libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_QUEUE_SEQ, place, &mut len) };
        assert_eq!(failed, 0);
        number
    });
    set(libc::TCP_REPAIR, OFF_QUIETLY);
    numbers
}

fn a_segment_outside_the_window_does_no_harm(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let (web, caller) = (bed.workload(1, "web")?, bed.workload(0, "caller")?);
    bed.apply(r#"web: {ports: ["80"]}"#)?;
    let mut connection = caller.connect(Tcp, None, (bed.virtual_address("web", V4)?, 80))?;
    connection.round_trip()?;

    // If the segment arrived untranslated, the caller would reply with a reset that the backend accepts.
    let own = connection.socket().local_addr()?.as_socket().context("no address")?;
    let [sent, expected] = sequence_numbers(&connection);
    let received = caller.counter("Tcp", "InSegs")?;
    packet::send(
        &web,
        own.ip(),
        &packet::tcp(at(&web.addresses, 80), own, expected.wrapping_add(1 << 30), sent),
    )?;
    eventually(|| {
        (caller.counter("Tcp", "InSegs")? > received).then_some(()).context("the segment did not arrive")
    })?;
    connection.round_trip()?;
    assert_eq!(caller.counter("Tcp", "OutRsts")?, 0);

    // With asymmetric routing a node that is also a router sees only one direction of a foreign connection. Conntrack marks those packets
    // invalid, and they must still pass.
    let _beyond = Responder::start(&bed.server.namespace, "beyond", &PORTS)?;
    bed.server.shell("ip address add 192.0.2.1 dev lo")?;
    let router = bed.lab.add_host("router")?;
    router.shell(&format!(
        "ip route add 192.0.2.1 via {}; cd /proc/sys/net/ipv4; echo 1 >ip_forward; echo 0 | tee conf/*/send_redirects",
        bed.server.addresses[0]
    ))?;
    bed.nodes.push(router.clone());
    bed.start(&router)?;
    bed.await_sync()?;
    bed.client.shell(&format!("ip route add 192.0.2.1 via {}", router.addresses[0]))?;
    bed.client.connect(Tcp, None, ([192, 0, 2, 1], 80))?.exchange(100_000)?;
    Ok(())
}

fn reused_source_ports_avoid_a_draining_backend(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let _old = bed.workload(1, "web-old")?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    let to = at(&bed.nodes[0].addresses, 8000);
    bed.nodes.iter().try_for_each(await_settled)?;
    // The client resets, the backend resets, or the backend closes. In each case the source port is free again at once.
    let call = |port: u16| -> Result<String> {
        let mut connection =
            eventually(|| Ok(bed.client.connect(Tcp, Some(at(&bed.client.addresses, port)), to)?))?;
        let name = connection.round_trip()?.name;
        match port % 3 {
            0 => return Ok(connection.socket().set_linger(Some(Duration::ZERO)).map(|()| name)?),
            1 => connection.request("/reset", 0)?,
            _ => {
                connection.socket().write_all(b"GET / HTTP/1.0\r\n\r\n")?;
                connection.response(0)?;
            }
        }
        assert!(connection.response(0).is_err());
        Ok(name)
    };
    let ports = || (20000..20006).cycle().take(200);

    for port in ports() {
        call(port)?;
    }
    let _new = bed.workload(1, "web-new")?;
    bed.selvedge("drain web-old --wait")?;
    bed.nodes.iter().try_for_each(await_settled)?;
    for port in ports() {
        assert_eq!(call(port)?, "web-new", "from port {port}");
    }
    assert_eq!(bed.client.counter("TcpExt", "TCPSynRetrans")?, 0, "a SYN that is sent again costs a second");
    Ok(())
}

/// Checks only the timeouts. `long::idle_connections_survive` actually waits.
fn idle_connections_stay_in_conntrack_for_an_hour(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let _web = bed.workload(1, "web")?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    let to = at(&bed.nodes[0].addresses, 8000);
    let (mut idle, mut half_closed) =
        (bed.client.connect(Tcp, None, to)?, bed.client.connect(Tcp, None, to)?);
    idle.round_trip()?;
    half_closed.request("/after/1000", 0)?;
    half_closed.socket().shutdown(std::net::Shutdown::Write)?;
    for state in ["ESTABLISHED", "CLOSE_WAIT"] {
        eventually(|| {
            let flow = bed.nodes[0].shell(&format!("conntrack -L -p tcp --dport 8000 --state {state}"))?;
            let seconds: u32 = flow.split_whitespace().nth(2).context("no such flow")?.parse()?;
            ensure!(seconds > 3000, "{flow}");
            Ok(())
        })?;
    }
    Ok(())
}
