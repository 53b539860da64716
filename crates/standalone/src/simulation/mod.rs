//! A cluster in one process, under faults that a seed chooses. The server with its store and watch is the real one. So are
//! each node's cache, mirror and reconciler. Only the connections, the clocks and the kernels are simulated.
//!
//! The first five rules of `docs/architecture.md` are checked after every step, and convergence at the end. A failure prints its
//! steps. `SELVEDGE_SEED=N` takes the same ones again, though keys and the order of hash maps differ from run to run.

mod node;
mod oracle;
mod server;
mod world;

use std::{collections::BTreeMap, ops::Range};

use self::world::World;

const STEPS: usize = 400;

/// The situations that a run must have covered for its success to mean anything.
const REQUIRED_COVERAGE: [&str; 10] = [
    "a kernel was compared",
    "a change's cost was checked",
    "an update was out of order",
    "a restored store was followed",
    "a write failed",
    "a frontend was refused",
    "a host port met a published one",
    "a draining backend was left out",
    "a big service was served",
    "a node came back from its cache",
];

fn simulate(seeds: Range<u64>) {
    let chosen = std::env::var("SELVEDGE_SEED").ok().map(|seed| seed.parse::<u64>().unwrap());
    let mut coverage = BTreeMap::<_, usize>::new();
    for seed in chosen.map_or(seeds, |seed| seed..seed + 1) {
        let mut world = World::new(seed).unwrap();
        if let Err(error) = (0..STEPS).try_for_each(|_| world.step()).and_then(|()| world.converge()) {
            panic!("{}\nseed {seed}: {error:#}", world.steps.join("\n"));
        }
        for situation in world.coverage() {
            *coverage.entry(situation).or_default() += 1;
        }
    }
    println!("{coverage:#?}");
    assert!(chosen.is_some() || REQUIRED_COVERAGE.iter().all(|situation| coverage.contains_key(situation)));
}

#[test]
fn the_five_rules_hold_under_faults() {
    simulate(0..8);
}

#[test]
#[ignore = "takes minutes"]
fn the_five_rules_hold_under_many_more() {
    simulate(8..100);
}
