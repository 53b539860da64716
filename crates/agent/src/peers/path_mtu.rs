//! Finds the largest packet that reaches each peer, by sending probes of several sizes (RFC 8899).
//!
//! A hop between two nodes may carry less than their links do, and drop the rest without a word. Small requests then work
//! and large ones hang. Once the peer's route has the right MTU, this node tells each sender, as that hop should have.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::mpsc::{Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use selvedge_model::NodeName;
use selvedge_netlink::route::Routing;

use super::sized_probes;

/// Every IPv4 host must accept this much.
const SMALLEST: u32 = 576;
/// Into how many parts each round divides the sizes that are still in doubt.
const PARTS: u32 = 8;
/// How often a peer is measured again, if the rate allows it.
const INTERVAL: Duration = Duration::from_secs(10);
/// The pause after each batch, which has as many peers as the rate of probes.
const PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub struct Path {
    /// The two gateways.
    pub from: IpAddr,
    pub to: IpAddr,
    pub underlay_address: IpAddr,
    /// What the tunnel adds to a packet.
    pub overhead: u32,
    /// The overlay's MTU if the path is as wide as the two nodes' links.
    pub link_mtu: u32,
}

/// Measures the paths that `updates` names until that closes, and calls `notify` when a peer's narrow MTU changes.
pub fn run(
    updates: &Receiver<(NodeName, Option<Path>)>,
    mut narrow: HashMap<NodeName, u32>,
    rate: u16,
    notify: impl Fn(NodeName, Option<u32>),
) {
    let mut paths = HashMap::<NodeName, (Path, Instant)>::new();
    let mut queued = Vec::new();
    loop {
        let next = paths.values().map(|(_, due)| due.saturating_duration_since(Instant::now())).min();
        let timeout = if queued.is_empty() { next.unwrap_or(Duration::MAX) } else { Duration::ZERO };
        let first = match updates.recv_timeout(timeout) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        let mut results = Vec::new();
        for (node, path) in queued.drain(..).chain(first).chain(updates.try_iter()) {
            match path {
                Some(path) if paths.get(&node).is_some_and(|(old, _)| *old == path) => {}
                Some(path) => _ = paths.insert(node, (path, Instant::now())),
                None => {
                    paths.remove(&node);
                    results.push((node, None));
                }
            }
        }
        let mut due = Vec::from_iter(paths.iter_mut().filter(|(_, (_, due))| *due <= Instant::now()));
        due.sort_by_key(|(_, (_, due))| *due);
        due.truncate(rate.into());
        let batch = Vec::from_iter(due.iter().map(|(node, (path, _))| (*path, narrow.get(*node).copied())));
        let measured = measure(&batch);
        queued.extend(updates.try_iter());
        for ((node, (path, due)), mtu) in due.into_iter().zip(measured) {
            // A link whose MTU was lowered meanwhile would look like a narrow path.
            let mtu =
                mtu.filter(|_| queued.iter().all(|(changed, new)| changed != node || *new == Some(*path)));
            // A peer that does not answer may only be starting.
            *due = Instant::now() + if mtu.is_some() { INTERVAL } else { INTERVAL / 4 };
            results.extend(mtu.map(|mtu| (node.clone(), (mtu < path.link_mtu).then_some(mtu))));
        }
        for (node, mtu) in results {
            let old = narrow.remove(&node);
            narrow.extend(mtu.map(|mtu| (node.clone(), mtu)));
            if old != mtu {
                notify(node, mtu);
            }
        }
        if !batch.is_empty() {
            thread::sleep(PAUSE);
        }
    }
}

/// Each path comes with its last result. None is returned for a peer that does not answer.
fn measure(paths: &[(Path, Option<u32>)]) -> Vec<Option<u32>> {
    let mut routing = Routing::open().ok();
    let mut searches = Vec::from_iter(paths.iter().map(|&(path, known)| {
        let of_route = routing.as_mut().and_then(|routing| route_mtu(routing, path.underlay_address));
        let ceiling =
            of_route.map_or(path.link_mtu, |mtu| path.link_mtu.min(mtu.saturating_sub(path.overhead)));
        Search::new(ceiling, known)
    }));
    while searches.iter().any(|search| !search.sizes.is_empty()) {
        let probes =
            paths.iter().zip(&searches).map(|((path, _), search)| (path.from, path.to, &search.sizes[..]));
        let answers = sized_probes::largest_answered(&Vec::from_iter(probes)).unwrap_or_else(|error| {
            tracing::debug!("cannot probe the paths' MTUs: {error}");
            vec![None; paths.len()]
        });
        for (search, largest) in
            searches.iter_mut().zip(answers).filter(|(search, _)| !search.sizes.is_empty())
        {
            search.record(largest);
        }
    }
    searches.into_iter().map(|search| search.passes).collect()
}

/// The route to a peer may lead through a narrower link than the one that has the node's address.
fn route_mtu(routing: &mut Routing, to: IpAddr) -> Option<u32> {
    let route = routing.route_to(to).ok()?;
    let link = routing.link_at(route.next_hop.link()?).ok()?;
    Some(route.mtu.map_or(link.mtu, |mtu| mtu.min(link.mtu)))
}

/// Narrows one path's MTU down. Every round tries the full size again, so that a few lost packets cannot lower the result.
struct Search {
    ceiling: u32,
    /// The largest size that was answered in the last round.
    passes: Option<u32>,
    /// Those of the next round, in ascending order. Empty when the search has ended.
    sizes: Vec<u32>,
}

impl Search {
    fn new(ceiling: u32, known: Option<u32>) -> Self {
        let mut search = Self { ceiling, passes: None, sizes: Vec::new() };
        search
            .set_sizes(known.into_iter().flat_map(|known| [known, known + 1]).chain([SMALLEST.min(ceiling)]));
        search
    }

    fn set_sizes(&mut self, sizes: impl Iterator<Item = u32>) {
        self.sizes = sizes.filter(|&size| size < self.ceiling).chain([self.ceiling]).collect();
        self.sizes.sort_unstable();
        self.sizes.dedup();
    }

    fn record(&mut self, largest_answered: Option<u32>) {
        self.passes = largest_answered;
        let fails = self.sizes.iter().copied().find(|&size| Some(size) > self.passes);
        match self.passes.zip(fails) {
            Some((passes, fails)) if passes + 1 < fails => {
                self.set_sizes((0..=PARTS).map(|part| passes + (fails - passes) * part / PARTS));
            }
            _ => self.sizes.clear(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the result, and the number of rounds. `carries` gets the round's number.
    fn search(ceiling: u32, known: Option<u32>, carries: impl Fn(u32) -> u32) -> (Option<u32>, u32) {
        let (mut search, mut rounds) = (Search::new(ceiling, known), 0);
        while !search.sizes.is_empty() {
            search.record(search.sizes.iter().copied().filter(|&size| size <= carries(rounds)).max());
            rounds += 1;
        }
        (search.passes, rounds)
    }

    #[test]
    fn every_mtu_is_found_exactly_and_confirmed_in_one_round() {
        for mtu in SMALLEST..=8950 {
            for known in [None, Some(1350)] {
                let (found, rounds) = search(8950, known, |_| mtu);
                assert!(found == Some(mtu) && rounds <= 6, "{found:?} for {mtu} in {rounds} rounds");
            }
            assert_eq!(search(8950, Some(mtu), |_| mtu), (Some(mtu), 1));
        }
    }

    #[test]
    fn loss_does_not_make_a_path_narrow() {
        assert_eq!(search(1450, None, |round| if round < 2 { 1000 } else { 1450 }).0, Some(1450));
        assert_eq!(search(1450, None, |round| if round < 2 { 1000 } else { 0 }).0, None);
    }
}
