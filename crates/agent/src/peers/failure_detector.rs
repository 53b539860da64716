//! Decides which peer to probe when, and which peers are unreachable. It does no I/O and reads no clock.
//!
//! A fixed number of probes per second is split between the two peers that follow this node in a ring, which are watched
//! closely, and a sweep over all others. A peer that misses a probe gets a few more at once. If it is a watched peer, the
//! other nodes get a hint to probe it too.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Excluded, Unbounded},
    time::{Duration, Instant},
};

use selvedge_model::NodeName;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// How many reachable peers after this node in the ring are watched closely.
const WATCHED_LIVE: usize = 2;
/// How many are watched at most, unreachable ones included.
const WATCHED_MAX: usize = 4;
const WATCH_INTERVAL: Duration = millis(1000);
/// A sweep takes at least this long, however few peers there are.
const MIN_SWEEP: Duration = millis(1000);
/// With a sweep up to this long, every node detects a failure in time without hints.
const MAX_SWEEP_WITHOUT_HINTS: Duration = millis(1500);
const RETRY_INTERVAL: Duration = millis(200);
/// A peer is unreachable when this many probes are unanswered, and the first of them is older than [`DEAD_INTERVAL`].
const MAX_MISSES: u32 = 4;
pub const DEAD_INTERVAL: Duration = millis(1300);
/// A peer is reachable again when it has answered every probe for this long. The time doubles with each flap.
const MIN_HOLD_DOWN: Duration = millis(2000);
const MAX_HOLD_DOWN: Duration = millis(64_000);
const HOLD_DOWN_PROBE_INTERVAL: Duration = millis(500);
/// A failure within this time of a recovery is a flap.
const FLAP_WINDOW: Duration = millis(120_000);
/// A peer is reported as suspect at most this often. A distant one misses every first probe, and finding one of its
/// workloads takes a pass over all backends.
const SUSPECT_INTERVAL: Duration = millis(5000);
/// Retries may run this far ahead of the rate before the sweep waits for them. Misses may come from overload.
const RETRY_BURST: Duration = millis(4000);
/// After this many watch rounds with traffic but no reply, the probes themselves are taken to be blocked.
const BLOCKED_ROUNDS: u8 = 5;

#[derive(Debug, PartialEq)]
pub enum Action {
    /// With `via_workload`, the probe goes to one of the node's workloads instead of its gateway.
    Probe { node: NodeName, via_workload: bool },
    /// The node has missed a probe, so the caller should find one of its workloads to probe.
    Suspect(NodeName),
    /// The other nodes should be told to probe this one.
    Hint(NodeName),
}

pub struct FailureDetector {
    own: NodeName,
    /// Probes per second, not counting retries and probes to unreachable watched peers.
    rate: f64,
    peers: BTreeMap<NodeName, Peer>,
    /// The peers with a timer that expires before their next regular probe.
    timed: BTreeSet<NodeName>,
    /// The peer that the sweep probed last.
    swept: Option<NodeName>,
    next_sweep: Instant,
    next_watch: Instant,
    /// When all retries so far would have been sent, had they kept to the rate.
    retries_done_at: Instant,
    last_reply: Option<Instant>,
    /// Whether packets arrive from the overlay although no peer replies. A local firewall must then be dropping the probes,
    /// so no peer counts as unreachable.
    pub probes_are_blocked: bool,
    blocked_rounds: u8,
    has_changed: bool,
}

#[derive(Default)]
struct Peer {
    /// When the first and the last of the unanswered probes were sent, and how many there are.
    unanswered: Option<(Instant, Instant, u32)>,
    last_sent: Option<Instant>,
    /// How the last probe was sent.
    via_workload: bool,
    suspected_at: Option<Instant>,
    has_answered: bool,
    starting_until: Option<Instant>,
    is_unreachable: bool,
    answering_since: Option<Instant>,
    hold_down: Duration,
    returned_at: Option<Instant>,
}

impl FailureDetector {
    pub fn new(own: NodeName, rate: u16, now: Instant) -> Self {
        Self {
            own,
            rate: rate.into(),
            peers: BTreeMap::new(),
            timed: BTreeSet::new(),
            swept: None,
            next_sweep: now,
            next_watch: now,
            retries_done_at: now,
            last_reply: None,
            probes_are_blocked: false,
            blocked_rounds: 0,
            has_changed: false,
        }
    }

    /// Forgets the peer's history. A peer that `was_unreachable` for the previous agent recovers with its first reply. Until
    /// `starting_until` or its first reply, its misses do not count.
    pub fn add(&mut self, node: NodeName, was_unreachable: bool, starting_until: Option<Instant>) {
        self.timed.remove(&node);
        self.peers.insert(node, Peer { is_unreachable: was_unreachable, starting_until, ..Peer::default() });
        self.has_changed = true;
    }

    pub fn remove(&mut self, node: &NodeName) {
        self.has_changed |= self.peers.remove(node).is_some();
        self.timed.remove(node);
    }

    /// Whether [`unreachable`](Self::unreachable) may have changed since the last call.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    pub fn unreachable(&self) -> BTreeSet<NodeName> {
        let silent = self.peers.iter().filter(|(_, peer)| peer.is_unreachable && !self.probes_are_blocked);
        silent.map(|(node, _)| node.clone()).collect()
    }

    pub fn handle_reply(&mut self, node: &NodeName, via_workload: bool, now: Instant) {
        let Some(peer) = self.peers.get_mut(node) else { return };
        (peer.unanswered, peer.via_workload, self.last_reply) = (None, via_workload, Some(now));
        peer.answering_since.get_or_insert(now);
        // A peer that had never replied was only slow to start, and needs no hold-down.
        if !std::mem::replace(&mut peer.has_answered, true) && std::mem::take(&mut peer.is_unreachable) {
            self.has_changed = true;
        }
        if peer.is_unreachable {
            self.timed.insert(node.clone());
        }
        if std::mem::take(&mut self.probes_are_blocked) {
            self.has_changed = true;
            for peer in self.peers.values_mut() {
                *peer = Peer::default();
            }
        }
    }

    /// This node lacked the resources to send the last probe, which is no evidence against the peer.
    pub fn cancel_probe(&mut self, node: &NodeName) {
        if let Some(peer) = self.peers.get_mut(node).filter(|peer| !peer.is_unreachable) {
            peer.unanswered = None;
        }
    }

    /// Another node's hint triggers a probe, and is never taken as evidence.
    pub fn handle_hint(&mut self, node: &NodeName, now: Instant) -> Vec<Action> {
        let is_idle = |peer: &Peer| peer.last_sent.is_none_or(|at| now >= at + RETRY_INTERVAL);
        Vec::from_iter(self.peers.get(node).is_some_and(is_idle).then(|| self.probe(node, now)))
    }

    pub fn deadline(&self) -> Option<Instant> {
        let timed = self.timed.iter().filter_map(|node| self.peers[node].deadline());
        timed.chain([self.next_sweep, self.next_watch]).min().filter(|_| !self.peers.is_empty())
    }

    /// Handle all pending replies before this. `last_arrival` is when a packet last came from the overlay.
    pub fn tick(&mut self, now: Instant, last_arrival: Option<Instant>) -> Vec<Action> {
        let (mut actions, watched) = (Vec::new(), self.watched());
        for node in std::mem::take(&mut self.timed) {
            let may_hint =
                watched.contains(&node) && self.sweep_time(watched.len()) > MAX_SWEEP_WITHOUT_HINTS;
            self.handle_timer(&node, now, last_arrival, may_hint, &mut actions);
            self.timed.extend(self.peers[&node].deadline().map(|_| node));
        }
        if now >= self.next_watch {
            self.next_watch = now + WATCH_INTERVAL;
            self.detect_blocked_probes(now, last_arrival);
            for node in &watched {
                self.probe_regularly(node, now, &mut actions);
            }
        }
        self.next_sweep = self.next_sweep.max(self.retries_done_at.checked_sub(RETRY_BURST).unwrap_or(now));
        if now >= self.next_sweep {
            let others = self.peers.len() - watched.len();
            let interval = self.sweep_time(watched.len()) / others.max(1) as u32;
            // A late sweep catches up, but not after a long stall.
            self.next_sweep = now.max(self.next_sweep + interval);
            let next = ring(&self.peers, self.swept.as_ref().unwrap_or(&self.own))
                .find(|(node, _)| !watched.contains(node));
            self.swept = next.map(|(node, _)| node.clone());
            if let Some(node) = self.swept.clone() {
                self.probe_regularly(&node, now, &mut actions);
            }
        }
        actions
    }

    /// The watched peers get no more than half of the probes.
    fn watched(&self) -> Vec<NodeName> {
        let (mut live, limit) = (0, WATCHED_MAX.min((self.rate / 2.0) as usize));
        let following = ring(&self.peers, &self.own).take(limit).take_while(|(_, peer)| {
            let has_room = live < WATCHED_LIVE;
            live += usize::from(!peer.is_unreachable);
            has_room
        });
        following.map(|(node, _)| node.clone()).collect()
    }

    fn sweep_time(&self, watched: usize) -> Duration {
        MIN_SWEEP.max(Duration::from_secs_f64(
            (self.peers.len() - watched) as f64 / (self.rate - watched.min(WATCHED_LIVE) as f64),
        ))
    }

    pub fn has_no_replies(&self, now: Instant) -> bool {
        self.last_reply.is_none_or(|at| now > at + 2 * WATCH_INTERVAL)
    }

    /// Detects blocked probes after the peers were marked unreachable, if no traffic arrived at that time. It takes several
    /// rounds, because a peer that recovers also sends traffic shortly before its first reply.
    fn detect_blocked_probes(&mut self, now: Instant, last_arrival: Option<Instant>) {
        let is_suspect =
            self.has_no_replies(now) && last_arrival.is_some_and(|at| now < at + 3 * WATCH_INTERVAL);
        self.blocked_rounds = if is_suspect { self.blocked_rounds.saturating_add(1) } else { 0 };
        if self.blocked_rounds == BLOCKED_ROUNDS && !self.unreachable().is_empty() {
            (self.probes_are_blocked, self.has_changed) = (true, true);
        }
    }

    fn probe_regularly(&mut self, node: &NodeName, now: Instant, actions: &mut Vec<Action>) {
        let Some(peer) = self.peers.get_mut(node).filter(|_| !self.timed.contains(node)) else { return };
        // The peer may have got its first workload since it was last suspected.
        actions.extend(
            (peer.is_unreachable && peer.should_report_suspect(now)).then(|| Action::Suspect(node.clone())),
        );
        let is_starting = !peer.has_answered && peer.starting_until.is_some_and(|until| now < until);
        actions.push(if is_starting {
            Action::Probe { node: node.clone(), via_workload: false }
        } else {
            self.probe(node, now)
        });
    }

    /// After a miss, alternates between the gateway and a workload, since a firewall may block only one of them.
    fn probe(&mut self, node: &NodeName, now: Instant) -> Action {
        let peer = self.peers.get_mut(node).expect("only peers are probed");
        let (first, count) = peer.unanswered.map_or((now, 0), |(first, _, count)| (first, count));
        peer.via_workload ^= count > 0;
        (peer.unanswered, peer.last_sent) = (Some((first, now, count.saturating_add(1))), Some(now));
        if peer.deadline().is_some() {
            self.timed.insert(node.clone());
        }
        Action::Probe { node: node.clone(), via_workload: peer.via_workload }
    }

    fn handle_timer(
        &mut self,
        node: &NodeName,
        now: Instant,
        last_arrival: Option<Instant>,
        may_hint: bool,
        actions: &mut Vec<Action>,
    ) {
        let Some(peer) =
            self.peers.get_mut(node).filter(|peer| peer.deadline().is_some_and(|deadline| deadline <= now))
        else {
            return;
        };
        let hint = (may_hint && peer.has_answered).then(|| Action::Hint(node.clone()));
        match (peer.is_unreachable, peer.unanswered) {
            (false, Some((first, _, MAX_MISSES..))) => {
                let fails_again = peer.returned_at.is_some_and(|at| now < at + FLAP_WINDOW);
                peer.hold_down = if fails_again {
                    (2 * peer.hold_down).clamp(MIN_HOLD_DOWN, MAX_HOLD_DOWN)
                } else {
                    MIN_HOLD_DOWN
                };
                (peer.is_unreachable, peer.answering_since, self.has_changed) = (true, None, true);
                // Since this peer fell silent, the watched peers were probed, and any that is alive has probed this node.
                let none_answers = self.last_reply.is_none_or(|at| at < first + RETRY_INTERVAL);
                // That does not hold if this node was too busy to probe them.
                let others = || self.peers.iter().filter(|(other, _)| *other != node);
                let were_asked =
                    others().next().is_none() || others().any(|(_, other)| other.unanswered.is_some());
                self.probes_are_blocked =
                    none_answers && were_asked && last_arrival.is_some_and(|at| at > first);
                actions.extend(hint);
            }
            (false, Some((_, _, count))) => {
                actions.extend(peer.should_report_suspect(now).then(|| Action::Suspect(node.clone())));
                actions.extend(hint.filter(|_| count == MAX_MISSES - 1));
                self.retries_done_at =
                    self.retries_done_at.max(now) + Duration::from_secs_f64(1.0 / self.rate);
                actions.push(self.probe(node, now));
            }
            (true, Some(_)) => peer.answering_since = None,
            (true, None) if peer.answering_since.is_some_and(|since| now >= since + peer.hold_down) => {
                (peer.is_unreachable, peer.returned_at, self.has_changed) = (false, Some(now), true);
                actions.extend(hint);
            }
            (true, None) => actions.push(self.probe(node, now)),
            (false, None) => {}
        }
    }
}

impl Peer {
    fn should_report_suspect(&mut self, now: Instant) -> bool {
        self.suspected_at.take_if(|at| now >= *at + SUSPECT_INTERVAL);
        let is_due = self.suspected_at.is_none();
        self.suspected_at.get_or_insert(now);
        is_due
    }

    /// When the peer's retry or hold-down timer expires.
    fn deadline(&self) -> Option<Instant> {
        match (self.is_unreachable, self.unanswered) {
            (false, None) => None,
            (false, Some((first, last, MAX_MISSES..))) => {
                Some((first + DEAD_INTERVAL).max(last + RETRY_INTERVAL))
            }
            (false, Some((_, last, _))) => Some(last + RETRY_INTERVAL),
            (true, Some((_, last, _))) => self.answering_since.map(|_| last + DEAD_INTERVAL),
            (true, None) => self.answering_since.and(self.last_sent).map(|at| at + HOLD_DOWN_PROBE_INTERVAL),
        }
    }
}

/// All peers, from the one that follows `node`.
fn ring<'a>(
    peers: &'a BTreeMap<NodeName, Peer>,
    node: &NodeName,
) -> impl Iterator<Item = (&'a NodeName, &'a Peer)> + use<'a> {
    peers.range::<NodeName, _>((Excluded(node), Unbounded)).chain(peers.range::<NodeName, _>(..=node))
}

#[cfg(test)]
mod tests;
