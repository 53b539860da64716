//! Keeps the planner told of the ports that the host's processes listen on. The kernel announces no such
//! thing, so it is asked: before a new port is planned, and every second while a published port could be hit.

use std::{
    collections::HashMap,
    fs,
    net::IpAddr,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_model::{Family, Frontend, Protocol};
use selvedge_netlink::{listeners::SocketList, route::Routing};
use selvedge_plan::Planner;

const PERIOD: Duration = Duration::from_secs(1);
/// A UDP client looks just like a server, and the kernel may give it a port that is published. So a socket on
/// such a port takes it from a service only if it stays this long.
const PROBATION: Duration = Duration::from_secs(30);

pub struct ListenerWatch {
    sockets: SocketList,
    routing: Routing,
    last: Instant,
    /// From when each socket that may be a client counts as a listener.
    doubtful: HashMap<Frontend, Instant>,
    /// What could not be read the last time, and why.
    pub failures: Vec<String>,
}

impl ListenerWatch {
    pub fn open(_state_dir: &std::path::Path) -> Result<Self> {
        let (sockets, routing) = (SocketList::open()?, Routing::open()?);
        Ok(Self { sockets, routing, last: Instant::now(), doubtful: HashMap::new(), failures: Vec::new() })
    }

    pub fn due(&self, planner: &Planner) -> Option<Instant> {
        planner.heeds_listeners().then(|| self.last + PERIOD)
    }

    pub fn refresh(&mut self, planner: &mut Planner) {
        let (now, ephemeral) = (Instant::now(), ephemeral_ports());
        self.last = now;
        let mut found = self.read();
        let before = std::mem::take(&mut self.doubtful);
        let is_served = |socket: &Frontend| {
            [*socket, socket.at_any_address()]
                .iter()
                .any(|frontend| planner.plan().frontends.contains_key(frontend))
        };
        for socket in
            found.iter().filter(|socket| socket.protocol == Protocol::Udp && ephemeral.contains(&socket.port))
        {
            let since =
                before.get(socket).copied().unwrap_or(if is_served(socket) { now + PROBATION } else { now });
            self.doubtful.insert(*socket, since);
        }
        found.retain(|socket| self.doubtful.get(socket).is_none_or(|since| *since <= now));
        planner.set_listeners(found.into_iter().collect());
    }

    fn read(&mut self) -> Vec<Frontend> {
        self.failures.clear();
        let mut note = |what: &str, error| {
            self.failures
                .push(format!("cannot read {what}, so services may take over the host's ports: {error}"));
        };
        let addresses = self.routing.addresses().map_err(|error| note("the host's addresses", error));
        let mut own: Vec<_> = addresses.iter().flatten().map(|own| own.net.addr()).collect();
        own.retain(|address| !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local()));

        let mut found = Vec::new();
        for protocol in Protocol::ALL {
            let sockets = self.sockets.listening(protocol.number());
            for at in
                sockets.map_err(|error| note(&format!("the {protocol} sockets"), error)).into_iter().flatten()
            {
                let covered = own
                    .iter()
                    .copied()
                    .filter(|&own| at.ip().is_unspecified() && Family::of(own) == Family::of(at.ip()));
                found.extend(covered.chain([at.ip()]).map(|address| Frontend {
                    address,
                    protocol,
                    port: at.port(),
                }));
            }
        }
        found
    }
}

/// Where the kernel picks a port for a socket that names none.
fn ephemeral_ports() -> RangeInclusive<u16> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut ends = text.split_whitespace().flat_map(str::parse);
    ends.next().unwrap_or(32768)..=ends.next().unwrap_or(60999)
}
