//! Uplinks that are not plain Ethernet cards.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::AsRawFd,
    thread,
};

use anyhow::{Context, Result, ensure};
use selvedge_lab::Host;

use super::{
    FAMILIES, Pair, ROUND_TRIPS, await_fast,
    flow::Datagrams,
    routes::{add_cable, packets_sent, route_by},
};
use crate::{
    Test, TestEnv,
    bed::{Caller, DUAL},
};

pub fn tests() -> Vec<Test> {
    crate::list![an_uplink_without_ethernet_headers["root", "ip", "/dev/net/tun"], a_bridge_as_uplink["root", "ip"]]
}

/// Shows that flows of both families and protocols go fast by `link`.
fn check(pair: &Pair, link: &str) -> Result<()> {
    let nodes = &pair.bed.nodes;
    route_by(nodes, link)?;
    for family in FAMILIES {
        let before = packets_sent(&nodes[0], link)?;
        pair.datagrams(family)?.exchange(&[1; 5000]).with_context(|| format!("{link}, {family:?}"))?;
        pair.stream(family)?.exchange(&vec![2; 300_000]).with_context(|| format!("{link}, {family:?}"))?;
        ensure!(packets_sent(&nodes[0], link)? - before >= 2 * ROUND_TRIPS, "{link} is not used");
    }
    Ok(())
}

fn on_both(pair: &Pair, commands: &str) -> Result<()> {
    pair.bed.nodes.iter().try_for_each(|node| node.shell(commands).map(drop))
}

fn an_uplink_without_ethernet_headers(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, DUAL)?;
    let nodes = &pair.bed.nodes;
    let ends = [open_tun(&nodes[0])?, open_tun(&nodes[1])?];
    for [from, to] in [[0, 1], [1, 0]] {
        let (mut from, mut to) = (ends[from].try_clone()?, ends[to].try_clone()?);
        thread::spawn(move || {
            let mut packet = [0; 2048];
            for _ in 0..1_000_000 {
                let Ok(len) = from.read(&mut packet) else { break };
                _ = to.write(&packet[..len]);
            }
        });
    }
    check(&pair, "tun0")?;

    // Packets that are not the tunnel's, to and from such a link.
    nodes[1].shell("ip address add 198.51.100.1 dev lo")?;
    nodes[0].shell("ip route add 198.51.100.1 dev tun0")?;
    pair.bed.apply("web: {ports: [\"80\"]}")?;
    let flow = Datagrams::open(&pair.caller, "198.51.100.1".parse()?, &nodes[1])?;
    await_fast(nodes, || flow.round_trip())
}

fn open_tun(node: &Host) -> Result<File> {
    node.netns().enter(|| {
        let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
        // A `struct ifreq`: the name, and then the flags.
        let mut request = [0u8; 40];
        request[..4].copy_from_slice(b"tun0");
        request[16..18].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
        // SAFETY: the request has the size that the call reads and writes.
        let status = unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
        ensure!(status == 0, "cannot create a tun device: {}", std::io::Error::last_os_error());
        Ok(tun)
    })
}

fn a_bridge_as_uplink(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, DUAL)?;
    add_cable(&pair.bed.nodes)?;
    on_both(&pair, "ip link add lan type bridge; ip link set eth1 master lan")?;
    check(&pair, "lan")
}

pub fn a_bond_and_a_vlan_on_it_as_uplinks(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, DUAL)?;
    add_cable(&pair.bed.nodes)?;
    on_both(
        &pair,
        "ip link add bond9 type bond mode active-backup; ip link set eth1 down; ip link set eth1 master bond9",
    )?;
    check(&pair, "bond9")?;
    on_both(&pair, "ip link add link bond9 name vlan7 type vlan id 7")?;
    check(&pair, "vlan7")
}

/// The card has the node's address, and so has the programs too.
pub fn a_vlan_on_the_nodes_own_card_as_uplink(env: TestEnv) -> Result<()> {
    let pair = Pair::new(env, DUAL)?;
    on_both(&pair, "ip link add link eth0 name vlan7 type vlan id 7")?;
    check(&pair, "vlan7")
}
