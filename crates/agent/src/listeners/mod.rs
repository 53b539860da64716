//! Tells the planner which listeners of the host keep their ports: root's, and those that were there before the port was
//! published. The kernel announces no new listener, so it is asked before a new port is planned, and every second while a
//! published port could be affected.

mod history;

use std::{
    collections::HashMap,
    fs,
    net::IpAddr,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use selvedge_dataplane::served::ServedPorts;
use selvedge_files::{Stored, deferred};
use selvedge_model::{Family, Frontend, Origin, Problem, Protocol, Scope, Subject};
use selvedge_netlink::{
    listeners::{Listener, SocketList},
    route::Routing,
};
use selvedge_plan::Planner;

use self::history::{History, Record, Socket};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A UDP client looks just like a server, and the kernel may give it a port that is published. So a socket on
/// such a port counts as a listener only if it stays this long.
const PROBATION: Duration = Duration::from_secs(30);

pub struct ListenerWatch {
    sockets: SocketList,
    routing: Routing,
    path: PathBuf,
    /// What the file held, until the first plan.
    record: Option<Record>,
    history: History,
    last: Instant,
    /// From when each socket that may be a client counts as a listener, by its address and its user.
    on_probation: HashMap<(Frontend, u32), Instant>,
    /// The listeners on published ports that do not keep them.
    latecomers: Vec<Socket>,
    /// What could not be read the last time, and why.
    failures: Vec<String>,
}

impl ListenerWatch {
    pub fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("ports.json")
    }

    /// Writes nothing.
    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = Self::path(state_dir);
        let record = Record::load_latest(&path).context(
            "cannot tell who had each published port first (without the file, the present listeners count as first)",
        )?;
        Ok(Self {
            sockets: SocketList::open()?,
            routing: Routing::open()?,
            path,
            record: Some(record.unwrap_or_default()),
            history: History::default(),
            last: Instant::now(),
            on_probation: HashMap::new(),
            latecomers: Vec::new(),
            failures: Vec::new(),
        })
    }

    pub fn deadline(&self, planner: &Planner) -> Option<Instant> {
        let poll = planner.depends_on_listeners().then(|| self.last + POLL_INTERVAL);
        poll.into_iter().chain(self.history.next_expiry()).min()
    }

    /// Call this before each replan.
    pub fn refresh(&mut self, planner: &mut Planner) {
        let (now, is_first_plan) = (Instant::now(), self.record.is_some());
        if let Some(record) = self.record.take() {
            self.history = History::restore(record, now);
        }
        self.history.expire_ports(now);

        let cluster = planner.cluster();
        let (mut yielding, mut taken_over) = (Vec::new(), Vec::new());
        for &frontend in cluster.dirty_frontends() {
            // Kubernetes' node ports and Swarm's ports are allocated. They never give way, so they need no history.
            let owner =
                cluster.claims(&frontend).next().filter(|(.., port)| port.origin != Origin::Allocated);
            match owner.map(|(.., port)| port.scope) {
                Some(Scope::Published { take_over: false }) => yielding.push(frontend),
                Some(Scope::Published { take_over: true }) => taken_over.push(frontend),
                _ => self.history.withdraw(frontend, now),
            }
        }
        let new = Vec::from_iter(yielding.iter().copied().filter(|&frontend| !self.history.knows(frontend)));
        let is_due = planner.depends_on_listeners() && self.last + POLL_INTERVAL <= now;
        let sockets = (is_due || !new.is_empty() || planner.has_new_ports()).then(|| self.read(planner, now));

        if let Some(sockets) = &sockets {
            let mut first = self.history.first_on(&new, sockets);
            if is_first_plan && !first.is_empty() {
                self.discard_served(&mut first);
            }
            self.history.note_holders(first, sockets, now);
        }
        for frontend in yielding {
            self.history.publish(frontend);
        }
        for frontend in taken_over {
            self.history.take_over(frontend);
        }
        if let Some(sockets) = sockets {
            let (keeping, others): (Vec<_>, _) =
                sockets.into_iter().partition(|socket| self.history.keeps(socket));
            planner.set_listeners(keeping.iter().flat_map(Socket::frontends).collect());
            self.latecomers = others.into_iter().filter(|socket| self.history.is_contested(socket)).collect();
        }
        if let Some(record) = self.history.take_record() {
            let path = self.path.clone();
            deferred::write(&self.path, move || record.save(&path));
        }
    }

    /// The last agent may have served ports that are not in the file: an older release kept none, and the disk may have
    /// been full. Its table is still in the kernel, and a listener on one of its ports came too late.
    fn discard_served(&mut self, first: &mut Vec<&Socket>) {
        match ServedPorts::read() {
            Ok(served) => {
                first.retain(|socket| !socket.frontends().any(|frontend| served.contains(frontend)))
            }
            Err(error) => tracing::warn!("cannot tell which ports the last agent served: {error:#}"),
        }
    }

    pub fn problems(&self, planner: &Planner) -> Vec<Problem> {
        let own = || Subject::Node(planner.node().clone());
        let mut problems = Vec::from_iter(self.failures.iter().map(|error| Problem::warning(own(), error)));
        for socket in &self.latecomers {
            let planned = (socket.frontends().chain([socket.bound.at_any_address()]))
                .filter(|&frontend| planner.yields_to_listeners(frontend))
                .find_map(|frontend| planner.plan().frontends.get(&frontend));
            if let Some(planned) = planned {
                let message = format!(
                    "a process of user {} listens on {} but gets none of this service's clients, \
                     because the port was published first; give that process another port",
                    socket.uid, socket.bound
                );
                problems.push(Problem::warning(Subject::Service(planned.service.clone()), message));
            }
        }
        problems
    }

    /// Leaves out the UDP sockets that are still on probation.
    fn read(&mut self, planner: &Planner, now: Instant) -> Vec<Socket> {
        self.last = now;
        let (mut sockets, ephemeral) = (self.read_all(), ephemeral_ports());
        let before = std::mem::take(&mut self.on_probation);
        sockets.retain(|socket| {
            if socket.bound.protocol != Protocol::Udp || !ephemeral.contains(&socket.bound.port) {
                return true;
            }
            let is_served = (socket.frontends().chain([socket.bound.at_any_address()]))
                .any(|frontend| planner.plan().frontends.contains_key(&frontend));
            let key = (socket.bound, socket.uid);
            let since = before.get(&key).copied().unwrap_or(if is_served { now + PROBATION } else { now });
            self.on_probation.insert(key, since);
            since <= now
        });
        sockets
    }

    fn read_all(&mut self) -> Vec<Socket> {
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
            let listeners = self.sockets.listeners(protocol.number());
            let listeners = listeners.map_err(|error| note(&format!("the {protocol} sockets"), error));
            for Listener { address, uid } in listeners.unwrap_or_default() {
                let bound = Frontend { address: address.ip(), protocol, port: address.port() };
                let is_covered = |own: &IpAddr| bound.is_any_address() && Family::of(*own) == bound.family();
                found.push(Socket { bound, uid, covered: own.iter().copied().filter(is_covered).collect() });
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
