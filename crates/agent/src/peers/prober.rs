//! Sends the [`FailureDetector`]'s probes and hints. It has its own thread, so that programming the kernel delays no probe.

use std::{
    cell::LazyCell,
    collections::{BTreeSet, HashMap, HashSet},
    io::{PipeReader, Read},
    net::{IpAddr, UdpSocket},
    os::fd::AsFd,
    sync::mpsc::Receiver,
    time::{Duration, Instant, SystemTime},
};

use rustix::net::sockopt;
use selvedge_dataplane::tunnel;
use selvedge_listener::{DatagramQueue, bind, descriptors};
use selvedge_model::{HINT_PORT, HINT_PREFIX, NodeName, Timestamp};

use super::failure_detector::{Action, DEAD_INTERVAL, FailureDetector};
use crate::probe::{Probes, Via};

/// Per round, so that a flood of hints cannot delay the handling of replies.
const MAX_HINTS: usize = 256;
const BIND_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long after joining a node may still be programming its kernel for the first time.
const STARTUP_GRACE: Duration = Duration::from_secs(60);

pub enum PeerEvent {
    /// The node has missed a probe. The prober would like a [`Command::Workload`] for it.
    Suspect(NodeName),
    Unreachable {
        nodes: BTreeSet<NodeName>,
        probes_are_blocked: bool,
    },
    /// The overlay's MTU on the path to the node, if the path is narrower than the two nodes' links.
    PathMtu(NodeName, Option<u32>),
}

pub enum Command {
    /// This node's gateway address. Without one, nothing is probed.
    Source(Option<IpAddr>),
    Peer(NodeName, Option<Target>),
    /// The address of a workload on that node, to probe in case a firewall blocks probes to the node itself.
    Workload(NodeName, IpAddr),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Target {
    pub gateway: IpAddr,
    /// The underlay address. When it changes, the peer's history is forgotten.
    pub address: IpAddr,
    pub joined: Timestamp,
}

pub struct Prober {
    detector: FailureDetector,
    source: Option<IpAddr>,
    hints: Option<UdpSocket>,
    /// When to try again to open `hints`, after a failure.
    next_bind: Option<Instant>,
    targets: HashMap<NodeName, Target>,
    workloads: HashMap<NodeName, IpAddr>,
    /// The peers that were unreachable for the previous agent, until each is added.
    saved: BTreeSet<NodeName>,
    /// Each is tagged with its peer, and with whether it went to a workload.
    probes: Probes<(NodeName, bool)>,
    /// The last reading of the tunnel's counter of received packets, and its time.
    received: Option<(u64, Instant)>,
    /// A packet is known to have come from the overlay after this time.
    last_arrival: Option<Instant>,
}

impl Prober {
    pub fn new(node: NodeName, rate: u16, saved: BTreeSet<NodeName>) -> Self {
        Self {
            detector: FailureDetector::new(node, rate, Instant::now()),
            source: None,
            hints: None,
            next_bind: None,
            targets: HashMap::new(),
            workloads: HashMap::new(),
            saved,
            probes: Probes::new(DEAD_INTERVAL),
            received: None,
            last_arrival: None,
        }
    }

    /// `wakeup` is a non-blocking pipe that gets a byte when there are commands. Closing its other end stops the prober.
    pub fn run(mut self, commands: &Receiver<Command>, mut wakeup: PipeReader, notify: impl Fn(PeerEvent)) {
        let (mut unreachable, mut probes_are_blocked) = (self.saved.clone(), false);
        loop {
            self.wait(&wakeup);
            if wakeup.read(&mut [0; 256]).is_ok_and(|len| len == 0) {
                return;
            }
            let mut had_commands = false;
            for command in commands.try_iter() {
                self.handle(command);
                had_commands = true;
            }
            if self.next_bind.is_some_and(|due| due <= Instant::now()) {
                self.open_hints();
            }
            let mut actions = self.receive_hints();
            let now = Instant::now();
            // The counter matters only while a reply is late, which is rare.
            let is_relevant = |(node, _): &(NodeName, bool)| {
                !unreachable.contains(node) || self.detector.has_no_replies(now)
            };
            if self.probes.older_than(DEAD_INTERVAL / 8).any(is_relevant) {
                self.read_counter(now);
            }
            if self.source.is_some() && self.detector.deadline().is_some_and(|due| due <= now) {
                actions.extend(self.detector.tick(now, self.last_arrival));
            }
            for action in actions {
                self.perform(action, &notify);
            }
            if self.detector.take_changed() || had_commands {
                let nodes = self.detector.unreachable();
                if nodes != unreachable || self.detector.probes_are_blocked != probes_are_blocked {
                    (unreachable, probes_are_blocked) = (nodes.clone(), self.detector.probes_are_blocked);
                    notify(PeerEvent::Unreachable { nodes, probes_are_blocked });
                }
            }
        }
    }

    /// Waits until there is something to do, and gives the detector the replies that have come.
    fn wait(&mut self, wakeup: &PipeReader) {
        let deadline = self
            .detector
            .deadline()
            .filter(|_| self.source.is_some())
            .into_iter()
            .chain(self.next_bind)
            .min();
        let others = Vec::from_iter(self.hints.iter().map(AsFd::as_fd).chain([wakeup.as_fd()]));
        for ((node, via_workload), reply) in self.probes.wait(deadline, &others) {
            if reply.is_some() {
                self.detector.handle_reply(&node, via_workload, Instant::now());
            }
        }
    }

    fn handle(&mut self, command: Command) {
        match command {
            Command::Source(source) if source != self.source => {
                (self.source, self.hints, self.next_bind) = (source, None, None);
                self.open_hints();
            }
            Command::Peer(node, Some(target)) if self.targets.get(&node) != Some(&target) => {
                self.targets.insert(node.clone(), target);
                self.detector.add(node.clone(), self.saved.remove(&node), starting_until(target.joined));
            }
            Command::Peer(node, None) => {
                self.detector.remove(&node);
                self.targets.remove(&node);
                self.workloads.remove(&node);
            }
            Command::Workload(node, address) if self.targets.contains_key(&node) => {
                self.workloads.insert(node, address);
            }
            _ => {}
        }
    }

    fn open_hints(&mut self) {
        match self.source.map(listen).transpose() {
            Ok(socket) => (self.hints, self.next_bind) = (socket, None),
            Err(error) => {
                if self.next_bind.replace(Instant::now() + BIND_RETRY_INTERVAL).is_none() {
                    tracing::warn!("cannot listen on UDP port {HINT_PORT} yet: {error}");
                }
            }
        }
    }

    /// A sender gets at most half of one round's hints. The rest of its datagrams are dropped.
    fn receive_hints(&mut self) -> Vec<Action> {
        let Some(socket) = &self.hints else { return Vec::new() };
        let (mut queue, mut actions) = (DatagramQueue::new(MAX_HINTS, DEAD_INTERVAL), Vec::new());
        let gateways =
            LazyCell::new(|| HashSet::<_>::from_iter(self.targets.values().map(|target| target.gateway)));
        queue.fill(|buffer| socket.recv_from(buffer), |sender| gateways.contains(&sender));
        while let Some((hint, _)) = queue.pop() {
            if let Some(node) = hint.strip_prefix(HINT_PREFIX).and_then(|name| str::from_utf8(name).ok()) {
                actions.extend(self.detector.handle_hint(&NodeName::new(node), Instant::now()));
            }
        }
        actions
    }

    fn perform(&mut self, action: Action, notify: impl Fn(PeerEvent)) {
        match action {
            Action::Probe { node, via_workload } => {
                let Some((source, target)) = self.source.zip(self.targets.get(&node)) else { return };
                let to =
                    self.workloads.get(&node).copied().filter(|_| via_workload).unwrap_or(target.gateway);
                // Any other error, such as a missing route, means that the peer really is unreachable.
                if let Err(error) = self.probes.send(Via::Address(source), to, (node.clone(), via_workload))
                    && descriptors::is_exhaustion(&error)
                {
                    self.detector.cancel_probe(&node);
                }
            }
            Action::Suspect(node) => notify(PeerEvent::Suspect(node)),
            Action::Hint(node) => {
                let Some(socket) = &self.hints else { return };
                let hint = [HINT_PREFIX, node.as_str().as_bytes()].concat();
                for target in self.targets.values() {
                    _ = socket.send_to(&hint, (target.gateway, HINT_PORT));
                }
            }
        }
    }

    /// A counter that has grown shows only that a packet came after the previous reading.
    fn read_counter(&mut self, now: Instant) {
        let previous =
            std::mem::replace(&mut self.received, tunnel::received_packets().map(|count| (count, now)));
        if let (Some((before, read_at)), Some((count, _))) = (previous, self.received)
            && count > before
        {
            self.last_arrival = Some(read_at);
        }
    }
}

fn starting_until(joined: Timestamp) -> Option<Instant> {
    let age = Duration::from_millis(Timestamp::from(SystemTime::now()).0.saturating_sub(joined.0));
    STARTUP_GRACE.checked_sub(age).map(|left| Instant::now() + left)
}

/// A hint goes to all peers at once, and the default send buffer holds only about 250 datagrams.
fn listen(address: IpAddr) -> std::io::Result<UdpSocket> {
    const BYTES: usize = 1024 * selvedge_model::limits::NODES;
    let socket = bind::udp_freebind((address, HINT_PORT).into())?;
    sockopt::set_socket_send_buffer_size_force(&socket, BYTES)
        .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, BYTES))?;
    Ok(socket)
}
