//! Measures the figures of `docs/performance.md` for many nodes: real agents in namespaces, and then simulated ones.
//!
//!     cargo bench --bench scale -- [real|simulated] [NODES]
//!     cargo bench --bench scale -- networks [WORKLOADS]

mod networks;
mod real;
mod simulated;

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use selvedge_files::Stored;
use selvedge_lab::{Lab, Layout, Sandbox};
use selvedge_model::{Family::V4, ServiceName, ServiceSpec};
use selvedge_protocol::{
    Client, Credentials, Position,
    call::{Apply, Await, Call},
};
use tokio::runtime::Runtime;

const SERVICES: usize = 1000;
const TIMEOUT: Duration = Duration::from_secs(600);

type Services = Vec<(ServiceName, ServiceSpec)>;

fn main() -> Result<()> {
    let words = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    let size = words.get(1).map(|size| size.parse()).transpose()?;
    let directory = tempfile::tempdir()?;
    let program = env!("CARGO_BIN_EXE_selvedge").as_ref();
    let mut lab = Lab::new(Sandbox::enter()?, Layout(directory.path().into()), program, &[V4])?;
    lab.start_server(&["--workload-range", "10.64.0.0/11"])?;
    let admin = Admin::connect(&lab)?;
    match words.first().map(String::as_str) {
        Some("simulated") => simulated::run(&lab, &admin, size.unwrap_or(5000)),
        Some("real") | None => real::run(&mut lab, &admin, size.unwrap_or(300)),
        Some("networks") => networks::run(&mut lab, &admin, size.unwrap_or(10_000)),
        Some(other) => anyhow::bail!("{other:?} is not real, simulated or networks"),
    }
}

struct Admin {
    runtime: Runtime,
    credentials: Credentials,
    client: Client,
}

impl Admin {
    /// The runtime's threads are in the server's network namespace.
    fn connect(lab: &Lab) -> Result<Self> {
        let credentials =
            Credentials::load(&lab.server().path("state/admin.json"))?.context("no credentials")?;
        lab.server().namespace.enter(|| {
            let runtime = Runtime::new()?;
            let client = runtime.block_on(Client::connect(&credentials))?;
            Ok(Self { runtime, credentials, client })
        })
    }

    fn call<C: Call>(&self, call: C) -> Result<C::Reply> {
        Ok(self.runtime.block_on(self.client.call(call))?)
    }

    fn apply(&self, services: Services) -> Result<Position> {
        Ok(self.call(Apply { services, dry_run: false })?.position)
    }

    /// Waits until this many nodes have applied `position`.
    fn await_nodes(&self, position: Position, nodes: usize) -> Result<()> {
        let start = Instant::now();
        loop {
            let barrier = self.call(Await { position })?;
            if barrier.applied >= nodes {
                return Ok(());
            }
            ensure!(start.elapsed() < TIMEOUT, "only {} nodes have applied it", barrier.applied);
            std::thread::sleep(Duration::from_millis(if barrier.pending.is_empty() { 100 } else { 0 }));
        }
    }

    /// Prints how long `change` takes to reach all nodes.
    fn time_changes(
        &self,
        what: &str,
        rounds: usize,
        nodes: usize,
        change: impl Fn(usize) -> Result<Services>,
    ) -> Result<()> {
        let time = |round| {
            let services = change(round)?;
            let start = Instant::now();
            self.await_nodes(self.apply(services)?, nodes).map(|()| start.elapsed())
        };
        let mut times = (0..rounds).map(time).collect::<Result<Vec<_>>>()?;
        times.sort();
        println!(
            "{what}: median {:.2?}, p99 {:.2?}, of {rounds}",
            times[rounds / 2],
            times[(rounds * 99).div_ceil(100) - 1]
        );
        Ok(())
    }
}

fn service(
    name: &str,
    port: &str,
    backends: impl IntoIterator<Item = String>,
) -> Result<(ServiceName, ServiceSpec)> {
    let backends = backends.into_iter().map(|backend| backend.parse()).collect::<Result<_, _>>()?;
    // `take_over_host_ports` skips the check for host listeners, which would walk the sockets of all namespaces.
    Ok((
        ServiceName::new(name),
        ServiceSpec {
            ports: vec![port.parse()?],
            backends,
            take_over_host_ports: true,
            ..ServiceSpec::default()
        },
    ))
}

/// The service `growing`, with `count` backends.
fn growing(first: usize, count: usize) -> Result<Services> {
    Ok(vec![service(
        "growing",
        "80",
        (first..first + count).map(|number| format!("198.19.0.{}", 1 + number)),
    )?])
}

/// Reads one `line` of `/proc/PID/status` or `smaps_rollup` for each process in the sandbox that runs this subcommand.
/// Returns the values in MiB, sorted.
fn memory(subcommand: &str, file: &str, line: &str) -> Result<Vec<f64>> {
    let own = fs::read_link("/proc/self/ns/pid")?;
    let read = |path: std::path::PathBuf| {
        let words = fs::read_to_string(path.join("cmdline"))
            .ok()
            .filter(|_| fs::read_link(path.join("ns/pid")).is_ok_and(|namespace| namespace == own))?;
        let text = fs::read_to_string(path.join(file))
            .ok()
            .filter(|_| words.split('\0').nth(1) == Some(subcommand))?;
        Some(
            text.lines()
                .find_map(|candidate| candidate.strip_prefix(line))?
                .split_whitespace()
                .next()?
                .parse::<f64>()
                .ok()?
                / 1024.0,
        )
    };
    let mut sizes = Vec::from_iter(fs::read_dir("/proc")?.flatten().filter_map(|entry| read(entry.path())));
    sizes.sort_by(f64::total_cmp);
    ensure!(!sizes.is_empty(), "no {subcommand} runs");
    Ok(sizes)
}
