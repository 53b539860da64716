//! Measures this node's paths to all others.

use std::{
    io,
    net::IpAddr,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use selvedge_listener::descriptors;
use selvedge_netlink::ping;

use super::{Path, Roster};
use crate::peers::probe::Probe;

/// Long enough for a SYN to be sent twice.
const PATIENCE: Duration = Duration::from_millis(1500);
/// Each takes a descriptor.
const PROBES_AT_ONCE: usize = 400;

pub fn survey(roster: &Roster) -> io::Result<Vec<Path>> {
    let targets =
        Vec::from_iter(roster.peers.iter().flat_map(|peer| peer.gateways.iter().map(move |&it| (peer, it))));
    let echoes = ping::ping_all(&Vec::from_iter(targets.iter().map(|&(peer, address)| (address, peer.mtu))))?;
    let paths = targets.into_iter().zip(echoes).map(|((peer, address), echoes)| Path {
        to: peer.node.clone(),
        address,
        round_trip_microseconds: echoes.round_trip.map(microseconds),
        mtu: peer.mtu,
        full_size: echoes.round_trip.map(|_| echoes.full_size),
    });
    let mut paths = Vec::from_iter(paths);
    // A firewall may drop ICMP alone.
    let mut silent = Vec::from_iter(paths.iter_mut().filter(|path| path.round_trip_microseconds.is_none()));
    for paths in silent.chunks_mut(descriptors::budget(10, PROBES_AT_ONCE)) {
        probe(paths, |to| roster.own_gateway(to));
    }
    Ok(paths)
}

fn probe(paths: &mut [&mut Path], own_gateway: impl Fn(IpAddr) -> Option<IpAddr>) {
    let probes = paths
        .iter_mut()
        .filter_map(|path| Some((Probe::send(own_gateway(path.address)?, path.address).ok()?, path)));
    let (mut probes, end) = (Vec::from_iter(probes), Instant::now() + PATIENCE);
    while let Some(left) = end.checked_duration_since(Instant::now()).filter(|_| !probes.is_empty()) {
        let mut ends = Vec::from_iter(probes.iter().map(|(probe, _)| PollFd::new(probe, PollFlags::OUT)));
        _ = poll(&mut ends, Timespec::try_from(left).ok().as_ref());
        let mut ended = Vec::from_iter(ends.iter().map(|end| !end.revents().is_empty())).into_iter();
        for (probe, path) in probes.extract_if(.., |_| ended.next() == Some(true)) {
            path.round_trip_microseconds = probe.was_answered().then(|| microseconds(probe.sent.elapsed()));
        }
    }
}

fn microseconds(time: Duration) -> u32 {
    time.as_micros().try_into().unwrap_or(u32::MAX)
}
