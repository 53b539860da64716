//! Compares the encrypted overlay's speed with that of plain WireGuard between two hosts.

use std::net::{Ipv6Addr, SocketAddr};

use anyhow::{Context, Result};
use rustix::process::Signal;
use selvedge_beds::shell;
use selvedge_dataplane::tunnel::wireguard::check_available;
use selvedge_lab::{Host, Plugin, Workload};
use selvedge_netlink::wireguard::{Peer, WireGuard};

use crate::{
    paths::measure,
    report::Report,
    standalone::Standalone,
    traffic::{Ends, WORKS},
};

/// The share of plain WireGuard's speed that the overlay aims for.
const GOAL: f64 = 0.85;
const PLAIN_PORT: u16 = 51820;

pub fn compare(Standalone { lab, .. }: &mut Standalone, report: &mut Report) -> Result<()> {
    if let Err(reason) = check_available() {
        println!("\nEncryption is not measured: {reason}");
        return Ok(());
    }
    let plain = [lab.add_host("plain0")?, lab.add_host("plain1")?];
    let to = (connect_plain(&plain)?, 9000).into();
    let mut paths =
        vec![("plain WireGuard".into(), Ends::connect(&plain[0].namespace, to, &plain[1].namespace, 9000)?)];

    let (nodes, mut workloads) = ([lab.add_host("sealed0")?, lab.add_host("sealed1")?], Vec::new());
    for node in &nodes {
        lab.start_agent(node, &["--encryption", "wireguard"])?;
        lab.await_agent(node)?;
        workloads
            .push(Workload::start(Plugin::new(lab.sandbox(), node, &format!("on-{}", node.name))?, &[])?);
    }
    let to = (workloads[1].addresses[0], 9000).into();
    paths.push((
        "Selvedge".into(),
        Ends::connect(workloads[0].namespace(), to, workloads[1].namespace(), 9000)?,
    ));

    for (times, (work, _)) in measure("Between two workloads, encrypted", &paths)?.iter().zip(WORKS) {
        report.limit(
            &format!("encrypted: {work}, against plain WireGuard"),
            times[1].median() / times[0].median(),
            (100.0 / GOAL).floor() / 100.0,
        );
    }
    nodes.iter().try_for_each(|node| lab.signal(node, Signal::TERM))
}

/// Returns the second host's address in the tunnel.
fn connect_plain(hosts: &[Host; 2]) -> Result<Ipv6Addr> {
    let address = |end: u16| Ipv6Addr::new(0xfd99, 0, 0, 0, 0, 0, 0, 1 + end);
    let mut ends = Vec::new();
    for (end, host) in (0..).zip(hosts) {
        shell(
            &host.namespace,
            &format!("ip link add wg0 up type wireguard; ip address add {}/64 dev wg0", address(end)),
        )?;
        let mut wireguard = host.namespace.enter(|| anyhow::Ok(WireGuard::open()?))?;
        wireguard.set_private_key("wg0", [8 << end; 32])?;
        wireguard.set_port("wg0", PLAIN_PORT)?;
        let key = wireguard.device("wg0")?.public_key.context("it has no key")?;
        let peer = Peer { endpoint: SocketAddr::new(host.addresses[0], PLAIN_PORT), allowed: address(end) };
        ends.push((wireguard, (key, Some(peer))));
    }
    for end in 0..2 {
        let other = ends[1 - end].1;
        ends[end].0.change_peers("wg0", &[other])?;
    }
    Ok(address(1))
}
