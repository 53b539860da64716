//! Sends the [`Vigil`]'s probes and hints, on a thread that does not wait while the kernel is written.

use std::{
    cell::LazyCell,
    collections::{BTreeSet, HashMap, HashSet},
    fs,
    io::{PipeReader, Read},
    net::{IpAddr, UdpSocket},
    sync::mpsc::Receiver,
    time::{Duration, Instant, SystemTime},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::sockopt,
};
use selvedge_dataplane::tunnel;
use selvedge_listener::{DatagramQueue, bind, descriptors};
use selvedge_model::{HINT_PORT, NodeName, Timestamp};

use super::{
    Finding,
    probe::Probe,
    vigil::{SILENCE, Step, Vigil},
};

const HINT: &[u8] = b"selvedge look at ";
/// So that a flood of hints cannot keep the thread from the answers.
const HINTS_AT_ONCE: usize = 256;
const BIND_RETRY: Duration = Duration::from_secs(1);

/// How long after it has joined a node may still be writing its kernel for the first time.
const STARTING: Duration = Duration::from_secs(60);

pub enum Order {
    /// This node's gateway. Without one nothing is probed.
    Own(Option<IpAddr>),
    Peer(NodeName, Option<Target>),
    /// A workload of that node.
    Witness(NodeName, IpAddr),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Target {
    pub gateway: IpAddr,
    /// On the underlay. A node that moves gets a new start.
    pub address: IpAddr,
    pub joined: Timestamp,
}

struct Awaited {
    probe: Probe,
    node: NodeName,
    by_witness: bool,
}

pub struct Prober {
    vigil: Vigil,
    own: Option<IpAddr>,
    hints: Option<UdpSocket>,
    /// When to try again to open `hints`, after a failure.
    next_bind: Option<Instant>,
    targets: HashMap<NodeName, Target>,
    witnesses: HashMap<NodeName, IpAddr>,
    /// Those that the agent before could not reach, until they are added.
    remembered: BTreeSet<NodeName>,
    probes: Vec<Awaited>,
    /// How many packets the overlay had brought when last looked at, and when that was last seen to grow.
    arrivals: (Option<(u64, Instant)>, Option<Instant>),
}

impl Prober {
    pub fn new(node: NodeName, rate: u16, remembered: BTreeSet<NodeName>) -> Self {
        let (own, hints, targets, witnesses, probes, arrivals) = Default::default();
        Self {
            vigil: Vigil::new(node, rate, Instant::now()),
            own,
            hints,
            next_bind: None,
            targets,
            witnesses,
            remembered,
            probes,
            arrivals,
        }
    }

    /// `bell` has a byte when there are orders. It returns when its other end is gone.
    pub fn run(mut self, orders: &Receiver<Order>, mut bell: PipeReader, tell: impl Fn(Finding)) {
        let mut told = (self.remembered.clone(), false);
        loop {
            if self.wait(&bell) && bell.read(&mut [0; 256]).is_ok_and(|len| len == 0) {
                return;
            }
            let has_orders = orders.try_iter().map(|order| self.obey(order)).count() > 0;
            if self.next_bind.is_some_and(|due| due <= Instant::now()) {
                self.open_hints();
            }
            let mut steps = self.hear_hints();
            let now = Instant::now();
            // Nearly always, none is late.
            if self.probes.iter().any(|Awaited { probe, node, .. }| {
                now > probe.sent + SILENCE / 8 && (!told.0.contains(node) || self.vigil.hears_nobody(now))
            }) {
                self.count_arrivals(now);
            }
            if self.own.is_some() && self.vigil.due().is_some_and(|due| due <= now) {
                steps.extend(self.vigil.act(now, self.arrivals.1));
            }
            steps.into_iter().for_each(|step| self.take(step, &tell));
            if self.vigil.take_changed() || has_orders {
                let found = (self.vigil.unreachable(), self.vigil.is_deaf);
                if found != told {
                    told = found.clone();
                    tell(Finding::Unreachable { nodes: found.0, is_deaf: found.1 });
                }
            }
        }
    }

    /// Passes on the answers that have come. Returns whether the bell has rung.
    fn wait(&mut self, bell: &PipeReader) -> bool {
        let due = self.vigil.due().filter(|_| self.own.is_some()).into_iter().chain(self.next_bind).min();
        let left = due.and_then(|due| Timespec::try_from(due.saturating_duration_since(Instant::now())).ok());
        let mut ends = Vec::from_iter(self.probes.iter().map(|it| PollFd::new(&it.probe, PollFlags::OUT)));
        ends.push(PollFd::new(bell, PollFlags::IN));
        ends.extend(self.hints.iter().map(|socket| PollFd::new(socket, PollFlags::IN)));
        _ = poll(&mut ends, left.as_ref());
        let mut ready = Vec::from_iter(ends.iter().map(|end| !end.revents().is_empty())).into_iter();

        let now = Instant::now();
        self.probes.retain(|Awaited { probe, node, by_witness }| {
            let has_ended = ready.next() == Some(true);
            if has_ended && probe.was_answered() {
                self.vigil.hear_answer(node, *by_witness, now);
            }
            !has_ended && now < probe.sent + SILENCE
        });
        ready.next() == Some(true)
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Own(own) if own != self.own => {
                (self.own, self.hints, self.next_bind) = (own, None, None);
                self.open_hints();
            }
            Order::Peer(node, Some(target)) if self.targets.get(&node) != Some(&target) => {
                self.targets.insert(node.clone(), target);
                self.vigil.add(node.clone(), self.remembered.remove(&node), starting_until(target.joined));
            }
            Order::Peer(node, None) => {
                self.vigil.remove(&node);
                self.targets.remove(&node);
                self.witnesses.remove(&node);
            }
            Order::Witness(node, address) if self.targets.contains_key(&node) => {
                _ = self.witnesses.insert(node, address)
            }
            _ => {}
        }
    }

    fn open_hints(&mut self) {
        match self.own.map(listen).transpose() {
            Ok(socket) => (self.hints, self.next_bind) = (socket, None),
            Err(why) => {
                if self.next_bind.replace(Instant::now() + BIND_RETRY).is_none() {
                    tracing::warn!("cannot listen on UDP port {HINT_PORT} yet: {why}");
                }
            }
        }
    }

    /// A sender gets at most half of one round's hints. The rest of its datagrams are dropped.
    fn hear_hints(&mut self) -> Vec<Step> {
        let Some(socket) = &self.hints else { return Vec::new() };
        let (mut queue, mut steps) = (DatagramQueue::new(HINTS_AT_ONCE, SILENCE), Vec::new());
        let gateways =
            LazyCell::new(|| HashSet::<_>::from_iter(self.targets.values().map(|target| target.gateway)));
        queue.fill(|buffer| socket.recv_from(buffer), |sender| gateways.contains(&sender));
        while let Some((hint, _)) = queue.pop() {
            if let Some(node) = hint.strip_prefix(HINT).and_then(|name| str::from_utf8(name).ok()) {
                steps.extend(self.vigil.hear_hint(&NodeName::new(node), Instant::now()));
            }
        }
        steps
    }

    fn take(&mut self, step: Step, tell: impl Fn(Finding)) {
        match step {
            Step::Probe { node, by_witness } => {
                let witness = self.witnesses.get(&node).copied().filter(|_| by_witness);
                let Some((own, target)) = self.own.zip(self.targets.get(&node)) else { return };
                match Probe::send(own, witness.unwrap_or(target.gateway)) {
                    Ok(probe) => self.probes.push(Awaited { probe, node, by_witness }),
                    Err(error) if descriptors::is_exhaustion(&error) => self.vigil.cancel_probe(&node),
                    // Without a route, for example, the peer really cannot be reached.
                    Err(_) => {}
                }
            }
            Step::Doubt(node) => tell(Finding::Doubt(node)),
            Step::Hint(node) => {
                let hint = [HINT, node.as_str().as_bytes()].concat();
                for (socket, target) in
                    self.hints.iter().flat_map(|socket| self.targets.values().map(move |it| (socket, it)))
                {
                    _ = socket.send_to(&hint, (target.gateway, HINT_PORT));
                }
            }
        }
    }

    /// A count that has grown says only that something came after the count before it.
    fn count_arrivals(&mut self, now: Instant) {
        let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap_or_default();
        let line = table
            .lines()
            .find_map(|line| line.trim_start().strip_prefix(tunnel::link_name())?.strip_prefix(':'));
        let count = line.and_then(|line| line.split_whitespace().nth(1)?.parse().ok());
        let before = std::mem::replace(&mut self.arrivals.0, count.map(|count| (count, now)));
        if let Some((_, at)) = before.filter(|&(before, _)| count.is_some_and(|count| count > before)) {
            self.arrivals.1 = Some(at);
        }
    }
}

fn starting_until(joined: Timestamp) -> Option<Instant> {
    let age = Duration::from_millis(Timestamp::from(SystemTime::now()).0.saturating_sub(joined.0));
    STARTING.checked_sub(age).map(|left| Instant::now() + left)
}

/// A hint goes to all peers at once, which the usual buffer has room for up to some 250.
fn listen(own: IpAddr) -> std::io::Result<UdpSocket> {
    const BYTES: usize = 1024 * selvedge_model::limits::NODES;
    let socket = bind::udp_freebind((own, HINT_PORT).into())?;
    sockopt::set_socket_send_buffer_size_force(&socket, BYTES)
        .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, BYTES))?;
    Ok(socket)
}
