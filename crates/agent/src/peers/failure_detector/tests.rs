//! Whole clusters of failure detectors, in virtual time.

use super::*;

const TICK: Duration = millis(10);

struct Nodes {
    detectors: Vec<FailureDetector>,
    now: Instant,
    probes: usize,
}

fn name(index: usize) -> NodeName {
    NodeName::new(format!("{index:04}"))
}

impl Nodes {
    fn new(size: usize, rate: u16) -> Self {
        let (now, names) = (Instant::now(), Vec::from_iter((0..size).map(name)));
        let detector = |own: usize| {
            let mut detector = FailureDetector::new(name(own), rate, now + TICK * (own * 37 % 100) as u32);
            for peer in names.iter().filter(|peer| **peer != names[own]) {
                detector.add(peer.clone(), false, None);
                detector.handle_reply(peer, false, now);
            }
            detector
        };
        let mut nodes = Self { detectors: (0..size).map(detector).collect(), now, probes: 0 };
        nodes.run(millis(2000), |_, _, _| true);
        nodes
    }

    /// `passes` says whether a probe from one node to another is answered.
    fn run(&mut self, time: Duration, passes: impl Fn(usize, usize, bool) -> bool) {
        let (end, size) = (self.now + time, self.detectors.len());
        while self.now < end {
            self.now += TICK;
            let now = self.now;
            for from in 0..size {
                if self.detectors[from].deadline().is_none_or(|deadline| deadline > now) {
                    continue;
                }
                let has_traffic = (0..size).any(|other| other != from && passes(other, from, false));
                let mut actions = Vec::from_iter(
                    self.detectors[from]
                        .tick(now, has_traffic.then_some(now))
                        .into_iter()
                        .map(|action| (from, action)),
                );
                while let Some((from, action)) = actions.pop() {
                    match action {
                        Action::Probe { node, via_workload } => {
                            self.probes += 1;
                            if passes(from, node.as_str().parse().unwrap(), via_workload) {
                                self.detectors[from].handle_reply(&node, via_workload, now);
                            }
                        }
                        Action::Hint(node) => {
                            for to in (0..size).filter(|&to| to != from && passes(from, to, false)) {
                                actions.extend(
                                    self.detectors[to]
                                        .handle_hint(&node, now)
                                        .into_iter()
                                        .map(|action| (to, action)),
                                );
                            }
                        }
                        Action::Suspect(_) => {}
                    }
                }
            }
        }
    }

    /// How many nodes take this one for unreachable.
    fn count_unreachable(&self, node: usize) -> usize {
        self.detectors.iter().filter(|detector| detector.unreachable().contains(&name(node))).count()
    }
}

#[test]
fn a_dead_node_is_out_everywhere_within_three_seconds_and_comes_back() {
    for (size, rate) in [(2, 20), (3, 20), (25, 20), (40, 20), (600, 20), (600, 3)] {
        for phase in [0, 330, 770] {
            let mut nodes = Nodes::new(size, rate);
            nodes.run(millis(phase), |_, _, _| true);
            nodes.run(millis(2950), |from, to, _| from != 1 && to != 1);
            assert_eq!(nodes.count_unreachable(1), size - 1, "of {size} nodes");
            nodes.run(millis(1900), |_, _, _| true);
            assert_eq!(nodes.count_unreachable(1), size - 1, "it is held down");
            nodes.run(millis(5000), |_, _, _| true);
            assert_eq!(nodes.count_unreachable(1), 0, "of {size} nodes");
        }
    }
}

#[test]
fn a_peer_that_only_one_node_cannot_reach_is_out_there_within_a_sweep() {
    for (size, time) in [(25, 2950), (600, 35_000)] {
        let mut nodes = Nodes::new(size, 20);
        let cut = [1, 3, size / 2, size - 1];
        nodes.run(millis(time), |from, to, _| from != 0 || !cut.contains(&to));
        assert_eq!(nodes.detectors[0].unreachable(), cut.map(name).into());
        assert!(cut.iter().all(|&node| nodes.count_unreachable(node) == 1));
    }
}

#[test]
fn the_rate_does_not_grow_with_the_cluster() {
    for (size, least, most) in [(2, 1, 1), (10, 8, 9), (100, 19, 20), (600, 19, 20)] {
        let mut nodes = Nodes::new(size, 20);
        nodes.probes = 0;
        nodes.run(millis(3000), |_, _, _| true);
        assert!((least..=most).contains(&(nodes.probes / size / 3)), "{} probes among {size}", nodes.probes);
    }
}

#[test]
fn a_firewall_in_the_way_of_the_probes_takes_nobody_out() {
    for size in [2, 5] {
        for blocked in [|_, to, via_workload: bool| to == 1 && !via_workload, |from, _, _| from == 0] {
            let mut nodes = Nodes::new(size, 20);
            for _ in 0..100 {
                nodes.run(millis(100), |from, to, via_workload| !blocked(from, to, via_workload));
                assert!(nodes.detectors[0].unreachable().is_empty(), "among {size}");
            }
        }
    }
}

#[test]
fn a_node_that_comes_and_goes_stays_out() {
    let (mut nodes, mut returns) = (Nodes::new(3, 20), 0);
    for _ in 0..12 {
        nodes.run(millis(3000), |from, to, _| from != 1 && to != 1);
        nodes.run(millis(5000), |_, _, _| true);
        returns += usize::from(nodes.count_unreachable(1) < 2);
    }
    assert!((1..=2).contains(&returns), "{returns}");
}

#[test]
fn a_node_that_is_still_starting_is_given_time() {
    let mut nodes = Nodes::new(3, 20);
    nodes.detectors[0].add(name(1), false, Some(nodes.now + millis(10_000)));
    nodes.run(millis(10_000), |_, to, _| to != 1);
    assert!(nodes.detectors[0].unreachable().is_empty());
    nodes.run(millis(3000), |_, to, _| to != 1);
    assert_eq!(nodes.detectors[0].unreachable(), [name(1)].into());
}

#[test]
fn a_node_finds_out_later_that_its_own_probes_are_blocked() {
    let mut nodes = Nodes::new(3, 20);
    nodes.run(millis(4000), |_, _, _| false);
    assert_eq!(nodes.detectors[0].unreachable().len(), 2);
    nodes.run(millis(7000), |from, _, _| from != 0);
    assert!(nodes.detectors[0].probes_are_blocked && nodes.detectors[0].unreachable().is_empty());
}

#[test]
fn a_network_that_loses_everything_gets_no_flood_of_probes() {
    let mut nodes = Nodes::new(300, 20);
    nodes.run(millis(3000), |_, _, _| false);
    nodes.probes = 0;
    nodes.run(millis(3000), |_, _, _| false);
    assert!(nodes.probes / 300 / 3 <= 2 * 20, "{}", nodes.probes);
}

#[test]
fn a_node_that_was_too_busy_to_probe_others_does_not_blame_its_firewall() {
    let (mut nodes, dead) = (Nodes::new(30, 2), name(7));
    let (detector, start) = (&mut nodes.detectors[0], nodes.now);
    detector.handle_hint(&dead, start);
    // No other peer has its turn meanwhile.
    (detector.next_watch, detector.next_sweep) = (start + FLAP_WINDOW, start + FLAP_WINDOW);
    for round in 1..10 {
        detector.tick(start + RETRY_INTERVAL * round, Some(start + RETRY_INTERVAL * round));
    }
    assert_eq!(detector.unreachable(), [dead].into());
}
