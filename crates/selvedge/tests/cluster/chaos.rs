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
    Ground, Test,
    bed::{Bed, PLAIN, PORTS, Place, Setup, at, status},
    healing::routing,
    list,
    load::Load,
};

const NODES: usize = 4;
/// The services `s0`, `s1`, … rotate among the ports from this one on.
const FIRST_PORT: usize = 9000;
const SERVICES: usize = 5;

pub fn tests() -> Vec<Test> {
    list![chaos_leaves_every_kernel_right["nft", "bridge"]]
}

fn chaos_leaves_every_kernel_right(ground: Ground) -> Result<()> {
    run(ground, 80)
}

struct Chaos {
    bed: Bed,
    /// One long-lived workload on each node.
    steady: Vec<Workload>,
    passing: Vec<Workload>,
    cut: Option<Host>,
    /// The backends that each port should lead to.
    wanted: BTreeMap<usize, BTreeSet<IpAddr>>,
    dice: DefaultHasher,
}

pub fn run(ground: Ground, rounds: usize) -> Result<()> {
    let bed = Bed::new(ground, Setup { nodes: NODES, agent: &["--check-period", "off"], ..PLAIN })?;
    let steady =
        (0..NODES).map(|node| bed.workload(node, &format!("web-{node}"))).collect::<Result<Vec<_>>>()?;
    bed.apply(&format!(
        "web: {{ports: [\"8000:80\"]}}\n  calm: {{ports: [\"8001:80\"], backends: [{}]}}",
        steady[0].addresses[0]
    ))?;
    let right = bed.nodes.iter().map(routing).collect::<Result<Vec<_>>>()?;
    let (client, spared) = (bed.client.namespace.clone(), bed.nodes[0].clone());

    // The first node gets no faults, so its own backend must answer every call. The other nodes are called only to
    // create flows.
    let mut load = Load::default()
        .calling(&client, Tcp, at(&spared.addresses, 8001))
        .holding(&client, at(&spared.addresses, 8001))?;
    for to in bed.nodes.iter().map(|node| at(&node.addresses, 8000)) {
        load =
            load.client(&client, to, move || call(Tcp, to, Duration::from_millis(50)).map(drop).or(Ok(())));
    }
    let mut chaos = Chaos {
        bed,
        steady,
        passing: Vec::new(),
        cut: None,
        wanted: BTreeMap::new(),
        dice: DefaultHasher::new(),
    };
    std::env::var("CHAOS_SEED").unwrap_or_default().hash(&mut chaos.dice);

    let mut footprints = Vec::new();
    for rounds in [rounds / 4, rounds - rounds / 4] {
        (0..rounds).try_for_each(|_| chaos.strike().and_then(|()| load.carry_on(1)))?;
        chaos.calm_down()?;
        for (node, right) in chaos.bed.nodes.iter().zip(&right) {
            eventually(|| chaos.check(node, right))?;
        }
        footprints.push(footprint(&spared)?);
    }
    assert!(footprints[1].0 <= footprints[0].0 + 2048, "its memory has grown, in KiB: {footprints:?}");
    eventually(|| {
        let descriptors = footprint(&spared)?.1;
        ensure!(
            descriptors <= footprints[0].1,
            "it has {descriptors} descriptors, and had {}",
            footprints[0].1
        );
        Ok(())
    })?;
    load.finish()
}

impl Chaos {
    fn roll(&mut self, sides: usize) -> usize {
        self.dice.write_u8(0);
        self.dice.finish() as usize % sides
    }

    fn strike(&mut self) -> Result<()> {
        let number = 1 + self.roll(NODES - 1);
        let node = self.bed.nodes[number].clone();
        match self.roll(10) {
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
                node.shell(&format!("{} || true", damage[self.roll(damage.len())])).map(drop)
            }
            5 if self.passing.len() > 2 => self.passing.remove(0).stop(),
            5 | 6 => {
                let (node, name) = (self.roll(NODES), format!("passing{}", self.roll(usize::MAX)));
                // The plugin may fail while its node is repairing drift, so it is retried.
                let workload = eventually(|| {
                    Workload::start(self.bed.plugin(node, &name, "SELVEDGE_SERVICE=web")?, &PORTS)
                })?;
                self.passing.push(workload);
                Ok(())
            }
            _ => self.redeclare(),
        }
    }

    /// Gives every service another service's port, and a new set of backends.
    fn redeclare(&mut self) -> Result<()> {
        let (shift, mut lines) = (self.roll(SERVICES), Vec::new());
        for service in 0..SERVICES {
            let (port, chosen) = (FIRST_PORT + (service + shift) % SERVICES, 1 + self.roll((1 << NODES) - 1));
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

    fn calm_down(&mut self) -> Result<()> {
        self.cut.take().map_or(Ok(()), |cut| self.bed.lab.set_connected(&cut, true))?;
        self.passing.drain(..).try_for_each(Workload::stop)?;
        self.wanted.insert(8000, self.steady.iter().map(|workload| workload.addresses[0]).collect());
        self.wanted.insert(8001, [self.steady[0].addresses[0]].into());
        eventually(|| self.bed.settle())
    }

    /// Checks the node's kernel state with `ip` and `nft`, independently of the agent.
    fn check(&self, node: &Host, right: &str) -> Result<()> {
        let now = routing(node)?;
        ensure!(now == right, "{} has\n{now}\nand not\n{right}", node.name);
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
fn footprint(node: &Host) -> Result<(u64, usize)> {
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
