//! Finds container ports that listen on a specific address other than the container's address on Docker's bridge.
//!
//! Swarm's mesh delivers to a task's ingress network address, so a server that binds only that address works under
//! Swarm. Selvedge delivers to the bridge address, and would not reach such a server.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    net::{IpAddr, Ipv4Addr},
    path::Path,
};

use selvedge_model::{Protocol, Subnet};
use selvedge_netlink::{listeners::SocketList, namespace, route::Routing};

type Ports = BTreeSet<(Protocol, u16)>;
/// By the container's address on the bridge.
pub type BoundElsewhere = HashMap<IpAddr, Ports>;

/// `directory` contains Docker's network namespaces. One that cannot be read is being created or removed, and is
/// skipped.
pub fn bound_elsewhere(directory: &Path, bridge: Option<Subnet>) -> BoundElsewhere {
    let files =
        fs::read_dir(directory).into_iter().flatten().flatten().flat_map(|entry| File::open(entry.path()));
    files.filter_map(|file| namespace::within(file, || read(bridge?)).ok()?).collect()
}

fn read(bridge: Subnet) -> Option<(IpAddr, Ports)> {
    let mut sockets = SocketList::open().ok()?;
    let mut elsewhere = Ports::new();
    for protocol in Protocol::ALL {
        let listening = sockets.listening(protocol.number()).ok()?;
        let (reachable, others): (Vec<_>, Vec<_>) =
            (listening.into_iter().filter(|socket| socket.is_ipv4() && !socket.ip().is_loopback()))
                .partition(|socket| socket.ip() == Ipv4Addr::UNSPECIFIED || bridge.contains(socket.ip()));
        let unreachable =
            others.iter().filter(|other| !reachable.iter().any(|socket| socket.port() == other.port()));
        elsewhere.extend(unreachable.map(|socket| (protocol, socket.port())));
    }
    elsewhere.first()?;
    let addresses = Routing::open().ok()?.addresses().ok()?;
    Some((addresses.iter().map(|own| own.net.addr()).find(|&own| bridge.contains(own))?, elsewhere))
}
