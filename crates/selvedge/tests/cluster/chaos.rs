//! Injects random faults under traffic. Set `CHAOS_SEED=N` for a different sequence.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Host, Workload, call, eventually};
use selvedge_model::Protocol::Tcp;

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, PLAIN, PORTS, Setup, at, status},
    healing::routing,
    list,
    load::Load,
};

const NODES: usize = 4;
/// The services `s0`, `s1`, … rotate among the ports from this one on.
const FIRST_PORT: usize = 9000;
const SERVICES: usize = 5;

pub fn tests() -> Vec<Test> {
    list![every_kernel_converges_after_random_faults["nft", "bridge"]]
}

fn every_kernel_converges_after_random_faults(env: TestEnv) -> Result<()> {
    run(env, 80)
}

struct Chaos {
    bed: Bed,
    /// One long-lived workload on each node.
    steady: Vec<Workload>,
    transient: Vec<Workload>,
    cut: Option<Host>,
    /// The backends that each port should lead to.
    wanted: BTreeMap<usize, BTreeSet<IpAddr>>,
    rng: DefaultHasher,
}

pub fn run(env: TestEnv, rounds: usize) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: NODES, agent: &["--check-period", "off"], ..PLAIN })?;
    let steady =
        (0..NODES).map(|node| bed.workload(node, &format!("web-{node}"))).collect::<Result<Vec<_>>>()?;
    bed.apply(&format!(
        "web: {{ports: [\"8000:80\"]}}\n  calm: {{ports: [\"8001:80\"], backends: [{}]}}",
        steady[0].addresses[0]
    ))?;
    let expected = bed.nodes.iter().map(routing).collect::<Result<Vec<_>>>()?;
    let client = bed.client.namespace.clone();
    let stable_node = bed.nodes[0].clone();

    // The first node gets no faults, so its own backend must answer every call. The other nodes are called only to
    // create flows.
    let mut load = Load::default()
        .calling(&client, Tcp, at(&stable_node.addresses, 8001))
        .holding(&client, at(&stable_node.addresses, 8001))?;
    for to in bed.nodes.iter().map(|node| at(&node.addresses, 8000)) {
        load =
            load.client(&client, to, move || call(Tcp, to, Duration::from_millis(50)).map(drop).or(Ok(())));
    }
    let mut chaos = Chaos {
        bed,
        steady,
        transient: Vec::new(),
        cut: None,
        wanted: BTreeMap::new(),
        rng: DefaultHasher::new(),
    };
    std::env::var("CHAOS_SEED").unwrap_or_default().hash(&mut chaos.rng);

    let mut usages = Vec::new();
    for rounds in [rounds / 4, rounds - rounds / 4] {
        for _ in 0..rounds {
            chaos.inject_fault().and_then(|()| load.await_calls(1))?;
        }
        chaos.stop_faults()?;
        for (node, expected) in chaos.bed.nodes.iter().zip(&expected) {
            eventually(|| chaos.check(node, expected))?;
        }
        usages.push(resource_usage(&stable_node)?);
    }
    assert!(usages[1].0 <= usages[0].0 + 2048, "its memory has grown, in KiB: {usages:?}");
    eventually(|| {
        let descriptors = resource_usage(&stable_node)?.1;
        ensure!(descriptors <= usages[0].1, "it has {descriptors} descriptors, and had {}", usages[0].1);
        Ok(())
    })?;
    load.finish()
}

impl Chaos {
    fn random_below(&mut self, sides: usize) -> usize {
        self.rng.write_u8(0);
        self.rng.finish() as usize % sides
    }

    fn inject_fault(&mut self) -> Result<()> {
        let number = 1 + self.random_below(NODES - 1);
        let node = self.bed.nodes[number].clone();
        match self.random_below(10) {
            0 => self.bed.restart(&node, Signal::KILL),
            1 => self.bed.restart(&self.bed.server.clone(), Signal::KILL),
            2 => match self.cut.take() {
                Some(cut) => self.bed.lab.set_connected(&cut, true),
                None => self.bed.lab.set_connected(self.cut.insert(node), false),
            },
            3 => node.shell("nft flush ruleset").map(drop),
            4 => {
                let damage = [
                    "ip route flush proto 74",
                    "ip route flush proto 75",
                    "ip link del selvedge0",
                    "ip neighbour flush nud permanent dev selvedge0",
                ];
                node.shell(&format!("{} || true", damage[self.random_below(damage.len())])).map(drop)
            }
            5 if self.transient.len() > 2 => self.transient.remove(0).stop(),
            5 | 6 => {
                let node = self.random_below(NODES);
                let name = format!("passing{}", self.random_below(usize::MAX));
                // The plugin may fail while its node is repairing drift, so it is retried.
                let workload = eventually(|| {
                    Workload::start(self.bed.plugin(node, &name, "SELVEDGE_SERVICE=web")?, &PORTS)
                })?;
                self.transient.push(workload);
                Ok(())
            }
            _ => self.redeclare(),
        }
    }

    /// Gives every service another service's port, and a new set of backends.
    fn redeclare(&mut self) -> Result<()> {
        let shift = self.random_below(SERVICES);
        let mut lines = Vec::new();
        for service in 0..SERVICES {
            let port = FIRST_PORT + (service + shift) % SERVICES;
            let chosen = 1 + self.random_below((1 << NODES) - 1);
            let backends: BTreeSet<_> = (0..NODES)
                .filter(|node| chosen >> node & 1 == 1)
                .map(|node| self.steady[node].addresses[0])
                .collect();
            lines.push(format!(
                "s{service}: {{ports: [\"{port}:80\"], backends: {:?}}}",
                Vec::from_iter(&backends)
            ));
            self.wanted.insert(port, backends);
        }
        self.bed.apply_with(&lines.join("\n  "), "").map(drop)
    }

    fn stop_faults(&mut self) -> Result<()> {
        self.cut.take().map_or(Ok(()), |cut| self.bed.lab.set_connected(&cut, true))?;
        self.transient.drain(..).try_for_each(Workload::stop)?;
        self.wanted.insert(8000, self.steady.iter().map(|workload| workload.addresses[0]).collect());
        self.wanted.insert(8001, [self.steady[0].addresses[0]].into());
        eventually(|| self.bed.await_sync())
    }

    /// Checks the node's kernel state with `ip` and `nft`, independently of the agent.
    fn check(&self, node: &Host, expected: &str) -> Result<()> {
        let now = routing(node)?;
        ensure!(now == expected, "{} has\n{now}\nand not\n{expected}", node.name);
        let tables = node.shell("nft list tables")?;
        ensure!(tables.lines().count() == 1, "{} has {tables}", node.name);

        let map = node.shell(&format!(
            "nft -n list map {} any_backends4",
            tables.trim().trim_start_matches("table ")
        ))?;
        let mut found = BTreeMap::<_, BTreeSet<_>>::new();
        for element in map.split_once("elements = {").context("the map is empty")?.1.split(',') {
            // ADDRESS . PROTOCOL . PORT . SLOT : BACKEND . PORT
            if let ["0.0.0.0", _, _, _, port, _, _, ":", backend, ..] =
                Vec::from_iter(element.split_whitespace())[..]
            {
                found.entry(port.parse()?).or_default().insert(backend.parse()?);
            }
        }
        ensure!(found == self.wanted, "{} has {found:?}, and not {:?}", node.name, self.wanted);
        ensure!(status(node)?["problems"] == serde_json::json!([]), "{}", status(node)?["problems"]);
        Ok(())
    }
}

/// The agent's anonymous memory in KiB, and its number of open file descriptors.
fn resource_usage(node: &Host) -> Result<(u64, usize)> {
    let own = format!("SELVEDGE_STATE_DIR={}", node.path("state").display());
    let has = |process: &PathBuf, file, word: &str| {
        fs::read_to_string(process.join(file)).is_ok_and(|text| text.split('\0').any(|part| part == word))
    };
    let mut processes = fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
    let agent = processes
        .find(|process| has(process, "cmdline", "agent") && has(process, "environ", &own))
        .context("no agent runs")?;
    let status = fs::read_to_string(agent.join("status"))?;
    let memory = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok());
    Ok((memory.context("it has no memory")?, fs::read_dir(agent.join("fd"))?.count()))
}
