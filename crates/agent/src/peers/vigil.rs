//! Whom to probe when, and what to make of the answers. No I/O, and no clock.
//!
//! A fixed number of probes a second goes to the two peers that follow this node in a ring, and to all others in turn.
//! A peer that misses one gets a few more at once. If it is one of the two, the other nodes are told to look too.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Excluded, Unbounded},
    time::{Duration, Instant},
};

use selvedge_model::NodeName;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// How many live peers after this node in the ring are watched closely, and how many of any kind at most.
const WATCHED: (usize, usize) = (2, 4);
const WATCH_PERIOD: Duration = millis(1000);
/// However few peers there are.
const SHORTEST_SWEEP: Duration = millis(1000);
/// With a sweep as short as this, every node finds out in time by itself.
const NO_NEED_OF_HINTS: Duration = millis(1500);
const FOLLOW_UP: Duration = millis(200);
/// A peer is unreachable when this many probes are unanswered, and the first of them is this old.
const MISSES: u32 = 4;
pub const SILENCE: Duration = millis(1300);
/// It is back when it has answered every probe for this long. That doubles each time that it fails again soon.
const TRIAL: Duration = millis(2000);
const LONGEST_TRIAL: Duration = millis(64_000);
const TRIAL_PERIOD: Duration = millis(500);
/// A peer that is merely far away misses every first probe, and a witness is costly to find.
const WITNESS_TERM: Duration = millis(5000);
/// The probes that follow misses may run this far ahead of the rate, and then the sweep waits. Misses may come from overload.
const CREDIT: Duration = millis(4000);
const DEAF_ROUNDS: u8 = 5;
const SOON: Duration = millis(120_000);

#[derive(Debug, PartialEq)]
pub enum Step {
    /// `by_witness` asks a workload of that node instead of the node.
    Probe { node: NodeName, by_witness: bool },
    /// It has missed a probe, so it is time to find a witness.
    Doubt(NodeName),
    /// Tell the others to look at it.
    Hint(NodeName),
}

pub struct Vigil {
    own: NodeName,
    /// Probes a second, not counting those that follow a miss or go to a dead neighbour.
    rate: f64,
    peers: BTreeMap<NodeName, Peer>,
    /// Those that need attention before their next turn.
    open: BTreeSet<NodeName>,
    swept: Option<NodeName>,
    next_sweep: Instant,
    next_watch: Instant,
    /// When the probes that followed misses would all have been sent, at the rate.
    paid_at: Instant,
    last_answer: Option<Instant>,
    /// Whether packets arrive from the overlay although no peer answers, so that the fault must be with the probes.
    pub is_deaf: bool,
    deaf_rounds: u8,
    has_changed: bool,
}

#[derive(Default)]
struct Peer {
    /// When the first and the last of the unanswered probes were sent, and how many there are.
    unanswered: Option<(Instant, Instant, u32)>,
    last_sent: Option<Instant>,
    /// The way that was tried last.
    by_witness: bool,
    doubted_at: Option<Instant>,
    has_answered: bool,
    starting_until: Option<Instant>,
    is_unreachable: bool,
    answering_since: Option<Instant>,
    trial: Duration,
    returned_at: Option<Instant>,
}

impl Vigil {
    pub fn new(own: NodeName, rate: u16, now: Instant) -> Self {
        let (peers, open, swept, last_answer, is_deaf, deaf_rounds, has_changed) = Default::default();
        Self {
            own,
            rate: rate.into(),
            peers,
            open,
            swept,
            next_sweep: now,
            next_watch: now,
            paid_at: now,
            last_answer,
            is_deaf,
            deaf_rounds,
            has_changed,
        }
    }

    /// It starts afresh. One that `was_unreachable` for the agent before is back with its first answer. One that is still
    /// starting may miss its turns, until it has answered once.
    pub fn add(&mut self, node: NodeName, was_unreachable: bool, starting_until: Option<Instant>) {
        self.open.remove(&node);
        self.peers.insert(node, Peer { is_unreachable: was_unreachable, starting_until, ..Peer::default() });
        self.has_changed = true;
    }

    pub fn remove(&mut self, node: &NodeName) {
        self.has_changed |= self.peers.remove(node).is_some();
        self.open.remove(node);
    }

    /// Whether [`unreachable`](Self::unreachable) may have, since the last call.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    pub fn unreachable(&self) -> BTreeSet<NodeName> {
        let silent = self.peers.iter().filter(|(_, peer)| peer.is_unreachable && !self.is_deaf);
        silent.map(|(node, _)| node.clone()).collect()
    }

    pub fn hear_answer(&mut self, node: &NodeName, by_witness: bool, now: Instant) {
        let Some(peer) = self.peers.get_mut(node) else { return };
        (peer.unanswered, peer.by_witness, self.last_answer) = (None, by_witness, Some(now));
        peer.answering_since.get_or_insert(now);
        // One that had never answered was only slow to start, and needs no trial.
        if !std::mem::replace(&mut peer.has_answered, true) && std::mem::take(&mut peer.is_unreachable) {
            self.has_changed = true;
        }
        if peer.is_unreachable {
            self.open.insert(node.clone());
        }
        if std::mem::take(&mut self.is_deaf) {
            self.has_changed = true;
            self.peers.values_mut().for_each(|peer| *peer = Peer::default());
        }
    }

    /// This node lacked the resources to send the last probe, which is no evidence against the peer.
    pub fn cancel_probe(&mut self, node: &NodeName) {
        if let Some(peer) = self.peers.get_mut(node).filter(|peer| !peer.is_unreachable) {
            peer.unanswered = None;
        }
    }

    /// A hint is only a reason to probe.
    pub fn hear_hint(&mut self, node: &NodeName, now: Instant) -> Vec<Step> {
        let is_idle = |peer: &Peer| peer.last_sent.is_none_or(|at| now >= at + FOLLOW_UP);
        Vec::from_iter(self.peers.get(node).is_some_and(is_idle).then(|| self.probe(node, now)))
    }

    pub fn due(&self) -> Option<Instant> {
        let open = self.open.iter().filter_map(|node| self.peers[node].due());
        open.chain([self.next_sweep, self.next_watch]).min().filter(|_| !self.peers.is_empty())
    }

    /// Give it every answer that has come first. `last_arrival` is when a packet last came from the overlay.
    pub fn act(&mut self, now: Instant, last_arrival: Option<Instant>) -> Vec<Step> {
        let (mut steps, watched) = (Vec::new(), self.watched());
        for node in std::mem::take(&mut self.open) {
            let is_heeded = watched.contains(&node) && self.sweep_time(watched.len()) > NO_NEED_OF_HINTS;
            self.attend(&node, now, last_arrival, is_heeded, &mut steps);
            self.open.extend(self.peers[&node].due().map(|_| node));
        }
        if now >= self.next_watch {
            self.next_watch = now + WATCH_PERIOD;
            self.judge_hearing(now, last_arrival);
            watched.iter().for_each(|node| self.take_turn(node, now, &mut steps));
        }
        self.next_sweep = self.next_sweep.max(self.paid_at.checked_sub(CREDIT).unwrap_or(now));
        if now >= self.next_sweep {
            let others = self.peers.len() - watched.len();
            let pause = self.sweep_time(watched.len()) / others.max(1) as u32;
            // One that is late makes up for it, but not for a long stall.
            self.next_sweep = now.max(self.next_sweep + pause);
            let next = ring(&self.peers, self.swept.as_ref().unwrap_or(&self.own))
                .find(|(node, _)| !watched.contains(node));
            self.swept = next.map(|(node, _)| node.clone());
            self.swept.clone().into_iter().for_each(|node| self.take_turn(&node, now, &mut steps));
        }
        steps
    }

    /// They get no more than half of the probes.
    fn watched(&self) -> Vec<NodeName> {
        let (mut live, most) = (0, WATCHED.1.min((self.rate / 2.0) as usize));
        let following = ring(&self.peers, &self.own).take(most).take_while(|(_, peer)| {
            let has_room = live < WATCHED.0;
            live += usize::from(!peer.is_unreachable);
            has_room
        });
        following.map(|(node, _)| node.clone()).collect()
    }

    fn sweep_time(&self, watched: usize) -> Duration {
        SHORTEST_SWEEP.max(Duration::from_secs_f64(
            (self.peers.len() - watched) as f64 / (self.rate - watched.min(WATCHED.0) as f64),
        ))
    }

    pub fn hears_nobody(&self, now: Instant) -> bool {
        self.last_answer.is_none_or(|at| now > at + 2 * WATCH_PERIOD)
    }

    /// Nothing may have arrived while the peers fell silent. A peer that returns sends before it has answered, but not for long.
    fn judge_hearing(&mut self, now: Instant, last_arrival: Option<Instant>) {
        let is_suspect = self.hears_nobody(now) && last_arrival.is_some_and(|at| now < at + 3 * WATCH_PERIOD);
        self.deaf_rounds = if is_suspect { self.deaf_rounds.saturating_add(1) } else { 0 };
        if self.deaf_rounds == DEAF_ROUNDS && !self.unreachable().is_empty() {
            (self.is_deaf, self.has_changed) = (true, true);
        }
    }

    fn take_turn(&mut self, node: &NodeName, now: Instant, steps: &mut Vec<Step>) {
        let Some(peer) = self.peers.get_mut(node).filter(|_| !self.open.contains(node)) else { return };
        // It may have got its first workload since.
        steps.extend((peer.is_unreachable && peer.needs_witness(now)).then(|| Step::Doubt(node.clone())));
        let is_spared = !peer.has_answered && peer.starting_until.is_some_and(|until| now < until);
        steps.push(if is_spared {
            Step::Probe { node: node.clone(), by_witness: false }
        } else {
            self.probe(node, now)
        });
    }

    /// After a miss it tries the other way, since a firewall may be in one.
    fn probe(&mut self, node: &NodeName, now: Instant) -> Step {
        let peer = self.peers.get_mut(node).expect("only peers are probed");
        let (first, count) = peer.unanswered.map_or((now, 0), |(first, _, count)| (first, count));
        peer.by_witness ^= count > 0;
        (peer.unanswered, peer.last_sent) = (Some((first, now, count.saturating_add(1))), Some(now));
        if peer.due().is_some() {
            self.open.insert(node.clone());
        }
        Step::Probe { node: node.clone(), by_witness: peer.by_witness }
    }

    fn attend(
        &mut self,
        node: &NodeName,
        now: Instant,
        last_arrival: Option<Instant>,
        is_heeded: bool,
        steps: &mut Vec<Step>,
    ) {
        let Some(peer) = self.peers.get_mut(node).filter(|peer| peer.due().is_some_and(|due| due <= now))
        else {
            return;
        };
        let hint = (is_heeded && peer.has_answered).then(|| Step::Hint(node.clone()));
        match (peer.is_unreachable, peer.unanswered) {
            (false, Some((first, _, MISSES..))) => {
                let fails_again = peer.returned_at.is_some_and(|at| now < at + SOON);
                peer.trial = if fails_again { (2 * peer.trial).clamp(TRIAL, LONGEST_TRIAL) } else { TRIAL };
                (peer.is_unreachable, peer.answering_since, self.has_changed) = (true, None, true);
                // The watched peers have had a turn since this one fell silent, and any that is alive has probed this node.
                let none_answers = self.last_answer.is_none_or(|at| at < first + FOLLOW_UP);
                // Unless this node was too busy to give them one.
                let others = || self.peers.iter().filter(|(other, _)| *other != node);
                let were_asked =
                    others().next().is_none() || others().any(|(_, other)| other.unanswered.is_some());
                self.is_deaf = none_answers && were_asked && last_arrival.is_some_and(|at| at > first);
                steps.extend(hint);
            }
            (false, Some((_, _, count))) => {
                steps.extend(peer.needs_witness(now).then(|| Step::Doubt(node.clone())));
                steps.extend(hint.filter(|_| count == MISSES - 1));
                self.paid_at = self.paid_at.max(now) + Duration::from_secs_f64(1.0 / self.rate);
                steps.push(self.probe(node, now));
            }
            (true, Some(_)) => peer.answering_since = None,
            (true, None) if peer.answering_since.is_some_and(|since| now >= since + peer.trial) => {
                (peer.is_unreachable, peer.returned_at, self.has_changed) = (false, Some(now), true);
                steps.extend(hint);
            }
            (true, None) => steps.push(self.probe(node, now)),
            (false, None) => {}
        }
    }
}

impl Peer {
    fn needs_witness(&mut self, now: Instant) -> bool {
        self.doubted_at.take_if(|at| now >= *at + WITNESS_TERM);
        let is_due = self.doubted_at.is_none();
        self.doubted_at.get_or_insert(now);
        is_due
    }

    /// When it needs attention, other than its turn.
    fn due(&self) -> Option<Instant> {
        match (self.is_unreachable, self.unanswered) {
            (false, None) => None,
            (false, Some((first, last, MISSES..))) => Some((first + SILENCE).max(last + FOLLOW_UP)),
            (false, Some((_, last, _))) => Some(last + FOLLOW_UP),
            (true, Some((_, last, _))) => self.answering_since.map(|_| last + SILENCE),
            (true, None) => self.answering_since.and(self.last_sent).map(|at| at + TRIAL_PERIOD),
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
