//! Measures the Swarm figures of `docs/performance.md`, on real dockerds: how soon a task that Swarm has decided to
//! stop gets no more connections, and what Selvedge costs a manager that has nothing to do.

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use selvedge_beds::swarm::{FakeWorker, Node, Swarm, await_tasks};
use selvedge_lab::{Lab, Layout, Namespace, Responder, Sandbox, call, eventually};
use selvedge_model::{Family::V4, Protocol::Tcp};
use serde_json::Value;

const SERVICES: usize = 100;
const REPLICAS: usize = 100;
/// Swarm's own work grows with the square of the tasks on one node.
const FAKE_WORKERS: usize = 40;
const ROUNDS: usize = 9;
const IDLE: Duration = Duration::from_secs(30);
/// Docker waits this long before it stops a container. The requests continue for the same time.
const BEFORE_SIGTERM: Duration = Duration::from_secs(2);
/// The requests begin this long before the scale-down, so that both tasks have responded at least once.
const LEAD: Duration = Duration::from_millis(200);
const LIST_TASKS: &str = "curl -sf --unix-socket /run/docker.sock http://docker/tasks";
const NAMES: [&str; 2] = ["node0", "node1"];

fn main() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let program = env!("CARGO_BIN_EXE_selvedge").as_ref();
    let lab = Lab::new(Sandbox::enter()?, Layout(directory.path().into()), program, &[V4])?;
    let mut swarm = Swarm::new(lab, 3, "nft")?;
    swarm.docker("swarm update --dispatcher-heartbeat 2h --task-history-limit 0")?;
    swarm.docker("network create -d overlay --subnet 10.128.0.0/16 shop")?;
    let real = "--network shop --constraint node.hostname!=node2";
    swarm.create("caller", &format!("{real} --mode global"))?;
    swarm.create("web", &format!("{real} --replicas 2 --replicas-max-per-node 1 -p 8080:90"))?;
    let fake_workers = swarm.fake_workers(FAKE_WORKERS)?;

    println!(
        "tasks    read by   shutdown, ms: median  most   idle CPU, %: dockerd alone  dockerd  agent   agent's RSS, MiB"
    );
    measure(&mut swarm, "4        watch  ")?;
    add_tasks(&swarm, &fake_workers)?;
    let start = Instant::now();
    swarm.nodes[0].run(&format!("{LIST_TASKS} -o /dev/null"))?;
    let listing = start.elapsed();
    measure(&mut swarm, "10,004   watch  ")?;
    swarm.nodes[0].run("rm /run/docker/swarm/control.sock")?;
    measure(&mut swarm, "10,004   polling")?;
    println!("dockerd lists them all in {listing:.2?}");
    Ok(())
}

/// Adds tasks on the callers' network, so that each is a backend in the kernels of both real nodes.
fn add_tasks(swarm: &Swarm, fake_workers: &[FakeWorker]) -> Result<()> {
    let flags = format!("--network shop --constraint node.hostname==node2 --replicas {REPLICAS}");
    for number in 0..SERVICES {
        swarm.create(&format!("s{number}"), &flags)?;
    }
    let await_all = |state: &str| {
        eventually(|| {
            thread::sleep(Duration::from_secs(2));
            let tasks: Vec<Value> = serde_json::from_str(&swarm.nodes[0].run(LIST_TASKS)?)?;
            let is_match = |task: &Value| {
                task["Status"]["State"] == state
                    && fake_workers.iter().any(|worker| task["NodeID"] == worker.id)
            };
            let tasks = Vec::from_iter(tasks.into_iter().filter(is_match));
            ensure!(tasks.len() == SERVICES * REPLICAS, "{} tasks are {state}", tasks.len());
            Ok(tasks)
        })
    };
    let tasks = await_all("assigned")?;
    for worker in fake_workers {
        let assigned = tasks.iter().filter(|task| task["NodeID"] == worker.id);
        swarm.report_running(worker, &Vec::from_iter(assigned.filter_map(|task| task["ID"].as_str())))?;
    }
    await_all("running")?;
    for _ in 0..150 {
        if usage(&swarm.nodes[0], ["docker"], IDLE / 10)?[0] < 10.0 {
            return Ok(());
        }
    }
    bail!("the manager does not become idle")
}

fn measure(swarm: &mut Swarm, row: &str) -> Result<()> {
    let [alone] = usage(&swarm.nodes[0], ["docker"], IDLE)?;
    for node in &mut swarm.nodes[..2] {
        node.start_agent("")?;
    }
    // Until the agents have synced, the tables of the previous measurement would still serve.
    for node in &swarm.nodes[..2] {
        node.await_status("1 peer,")?;
    }
    let mut times = (0..ROUNDS).map(|_| shutdown(swarm)).collect::<Result<Vec<_>>>()?;
    times.sort();
    let (median, most) = (times[ROUNDS / 2].as_millis(), times[ROUNDS - 1].as_millis());
    let [dockerd, agent] = usage(&swarm.nodes[0], ["docker", "agent"], IDLE)?;
    let memory =
        swarm.nodes[0].run("awk '/^VmHWM/ { print int($2 / 1024) }' /proc/$(cat /run/agent.pid)/status")?;
    println!("{row}   {median:20}  {most:4}   {alone:26.2}  {dockerd:7.2}  {agent:5.2}   {memory:>16}");
    swarm.nodes[..2].iter_mut().try_for_each(|node| node.stop_agent("TERM"))
}

/// Returns the time from a scale-down request to the last connection that reaches the task being stopped, via either
/// node's published port or virtual address.
fn shutdown(swarm: &Swarm) -> Result<Duration> {
    let real = &swarm.nodes[..2];
    let address = swarm.virtual_address("web", "shop")?;
    let listen = |(node, name): (&Node, _)| Responder::start(&node.inside("web")?, name, &[(Tcp, 90)]);
    let responders = real.iter().zip(NAMES).map(listen).collect::<Result<Vec<_>>>();
    let _responders =
        responders.with_context(|| swarm.docker("service ps --no-trunc web").unwrap_or_default())?;
    let mut paths = Vec::from_iter(real.iter().map(|node| (swarm.client.namespace.clone(), node.port(8080))));
    for node in real {
        paths.push((node.inside("caller")?, (address, 90).into()));
    }
    let ask = |(from, to): &(Namespace, SocketAddr)| {
        anyhow::Ok(from.enter(|| call(Tcp, *to, BEFORE_SIGTERM))?.name)
    };
    paths.iter().try_for_each(|path| await_tasks(&NAMES, || ask(path)))?;

    let (sent_at, responses) = thread::scope(|scope| {
        let scaling = scope.spawn(|| {
            thread::sleep(LEAD);
            swarm.nodes[0].scale("web", 1)
        });
        let start = Instant::now();
        let mut responses = Vec::new();
        for path in paths.iter().cycle().take(10_000).take_while(|_| start.elapsed() < LEAD + BEFORE_SIGTERM)
        {
            responses.push((Instant::now(), ask(path)?));
            thread::sleep(Duration::from_micros(500));
        }
        scaling.join().ok().context("a thread panicked")?.map(|sent_at| (sent_at, responses))
    })?;
    let last = |name| responses.iter().rfind(|(_, task)| task == name).map(|&(at, _)| at);
    let last = NAMES.into_iter().map(last).min().flatten().context("a task never responded")?;

    eventually(|| {
        let left = swarm.docker("service ps -q web")?;
        ensure!(left.lines().count() == 1, "no task has stopped");
        Ok(())
    })?;
    swarm.update("web", "--replicas 2")?;
    Ok(last.saturating_duration_since(sent_at))
}

/// The share of one core that each process takes.
fn usage<const N: usize>(node: &Node, processes: [&str; N], time: Duration) -> Result<[f64; N]> {
    let seconds = |process| {
        let sum = format!(
            "cat /proc/$(cat /run/{process}.pid)/task/*/schedstat | awk '{{ s += $1 }} END {{ print s / 1e9 }}'"
        );
        anyhow::Ok(node.run(&sum)?.parse::<f64>()?)
    };
    // Let the preceding work finish first.
    thread::sleep(time / 3);
    let before = processes.into_iter().map(seconds).collect::<Result<Vec<_>>>()?;
    thread::sleep(time);
    let after = processes.into_iter().map(seconds).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| (after[index] - before[index]) / time.as_secs_f64() * 100.0))
}
