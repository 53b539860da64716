//! Measures this node's paths to all others.

use std::{io, time::Duration};

use selvedge_api::mesh::{Members, Path};
use selvedge_dataplane::tunnel::wireguard;
use selvedge_netlink::ping;

use crate::{
    encryption,
    probe::{Via, probe_all},
};

pub fn measure(members: &Members) -> io::Result<Vec<Path>> {
    let mut paths = Vec::new();
    for (node, peer) in &members.peers {
        for &address in &peer.gateways {
            paths.push(Path {
                to: node.clone(),
                address,
                round_trip_microseconds: None,
                mtu: peer.mtu,
                full_size: None,
                encryption: Default::default(),
            });
        }
    }
    let echoes = ping::ping_all(&Vec::from_iter(paths.iter().map(|path| (path.address, path.mtu))))?;
    for (path, echoes) in paths.iter_mut().zip(echoes) {
        path.round_trip_microseconds = echoes.round_trip.map(microseconds);
        path.full_size = echoes.round_trip.map(|_| echoes.full_size);
    }

    // A firewall may drop only ICMP, so the silent paths get a TCP probe.
    let silent = paths.iter_mut().filter(|path| path.round_trip_microseconds.is_none());
    let (targets, mut silent): (Vec<_>, Vec<_>) = silent
        .filter_map(|path| Some(((Via::Address(members.source_for(path.address)?), path.address), path)))
        .unzip();
    probe_all(&targets, |index, reply| {
        silent[index].round_trip_microseconds = reply.map(|reply| microseconds(reply.round_trip));
    });

    // The pings may have caused handshakes.
    if members.peers.values().any(|peer| peer.key.is_some()) {
        let handshakes = wireguard::handshakes();
        for path in &mut paths {
            path.encryption = encryption::pair(members.peers[&path.to].key, &handshakes);
        }
    }
    Ok(paths)
}

fn microseconds(time: Duration) -> u32 {
    time.as_micros().try_into().unwrap_or(u32::MAX)
}
