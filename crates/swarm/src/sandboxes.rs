//! Finds the servers that would not answer at their container's address on Docker's bridge.
//!
//! Swarm's mesh delivers to the address on the ingress network, so under it a server may listen on that one alone.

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

/// `directory` has Docker's network namespaces. One that cannot be read is on its way in or out.
pub fn bound_elsewhere(directory: &Path, bridge: Option<Subnet>) -> BoundElsewhere {
    let files = fs::read_dir(directory).into_iter().flatten().flatten().flat_map(|it| File::open(it.path()));
    files.filter_map(|file| namespace::within(file, || read(bridge?)).ok()?).collect()
}

fn read(bridge: Subnet) -> Option<(IpAddr, Ports)> {
    let (mut sockets, mut elsewhere) = (SocketList::open().ok()?, Ports::new());
    for protocol in Protocol::ALL {
        let listening = sockets.listening(protocol.number()).ok()?;
        let (answering, others): (Vec<_>, Vec<_>) =
            (listening.into_iter().filter(|at| at.is_ipv4() && !at.ip().is_loopback()))
                .partition(|at| at.ip() == Ipv4Addr::UNSPECIFIED || bridge.contains(at.ip()));
        let deaf = others.iter().filter(|other| !answering.iter().any(|at| at.port() == other.port()));
        elsewhere.extend(deaf.map(|at| (protocol, at.port())));
    }
    elsewhere.first()?;
    let addresses = Routing::open().ok()?.addresses().ok()?;
    Some((addresses.iter().map(|own| own.net.addr()).find(|&own| bridge.contains(own))?, elsewhere))
}
