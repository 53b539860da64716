//! No client of a listener can starve another.

mod ports;

use std::{
    fs,
    io::{self, Read, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    os::unix::net::UnixStream,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use selvedge_beds::http_get;
use selvedge_lab::{Daemon, Workload, eventually};
use selvedge_model::MESH_PORT;

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, IO_TIMEOUT, PLAIN, Setup, at, log, status},
    list,
    names::{
        dig,
        resolver::{OUTSIDE, Resolver, question},
    },
    peers::await_probes,
};

pub fn tests() -> Vec<Test> {
    let own = list![
        hanging_checks_do_not_starve_other_checks["prlimit"],
        a_check_or_probe_that_cannot_run_is_not_a_failure,
        failing_lookups_delay_only_their_own_workload["prlimit", "dig"],
        idle_connections_do_not_block_other_clients["prlimit", "dig"],
    ];
    own.into_iter().chain(ports::tests()).collect()
}

const ONE_NODE: Setup = Setup { nodes: 1, ..PLAIN };
const DESCRIPTORS: usize = 256;

/// Restarts the first node's agent with a hard limit of [`DESCRIPTORS`], and a soft limit of half that.
fn restart_with_few_descriptors(bed: &mut Bed, flags: &[&str]) -> Result<Daemon> {
    let node = bed.nodes[0].clone();
    bed.stop(&node, Signal::TERM)?;
    let mut command = node.command("prlimit");
    command.arg(format!("--nofile={}:{DESCRIPTORS}", DESCRIPTORS / 2)).arg(node.program()).arg("agent");
    let mut agent = Daemon::start(&node, command.args(flags), "log")?;
    agent
        .await_ready(|output| output.contains("ready for workloads").then_some(Ok(())).context("it waits"))?;
    let limits = fs::read_to_string(agent.process()?.join("limits"))?;
    let line = limits.lines().find(|line| line.starts_with("Max open files")).context("it has no limit")?;
    ensure!(line.matches(&DESCRIPTORS.to_string()).count() == 2, "the soft limit was not raised: {line}");
    Ok(agent)
}

fn hanging_checks_do_not_starve_other_checks(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, ONE_NODE)?;
    let agent = restart_with_few_descriptors(&mut bed, &[])?;
    let _web = bed.workload(0, "web-1")?;
    bed.apply("web: {ports: [\"8000:80\"], check: tcp interval=100ms failures=1}")?;

    // There are more checks than descriptors. Each check connects, and then waits for a response that never comes.
    let services = Vec::from_iter((0..30).map(|number| format!("app{number}")));
    let mut hanging = Vec::new();
    for number in 0..10 {
        let plugin =
            bed.plugin(0, &format!("hung{number}"), &format!("SELVEDGE_SERVICE={}", services.join(",")))?;
        let listener = plugin.namespace.enter(|| TcpListener::bind("0.0.0.0:80"))?;
        hanging.push((listener, Workload::start(plugin, &[])?));
    }
    let declare = |name| format!("{name}: {{ports: [80], check: http timeout=1h}}");
    bed.apply(&Vec::from_iter(services.iter().map(declare)).join("\n  "))?;

    // A new backend is down until it has passed a check.
    let _new = bed.workload(0, "web-2")?;
    eventually(|| {
        let responders = bed.client.responders(at(&bed.nodes[0].addresses, 8000))?;
        (responders.len() == 2).then_some(()).context("one backend is out")
    })?;
    let output = agent.output();
    assert!(!output.contains("fails its check") && !output.contains("Too many open files"), "{output}");
    Ok(())
}

fn a_check_or_probe_that_cannot_run_is_not_a_failure(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let node = bed.nodes[0].clone();
    let _web = bed.workload(0, "web")?;
    await_probes(&node, 1)?;
    bed.apply("web: {ports: [\"8000:80\"], check: tcp interval=100ms failures=1}")?;
    let about = fs::read_to_string(bed.lab.daemon(&node)?.process()?.join("status"))?;
    let ids = about.lines().find_map(|line| line.strip_prefix("NSpid:")).context("it has no process id")?;
    let agent = Pid::from_raw(ids.rsplit('\t').next().unwrap_or_default().parse()?).context("its id is 0")?;

    let limit = rustix::process::getrlimit(Resource::Nofile);
    let before = prlimit(Some(agent), Resource::Nofile, Rlimit { current: Some(8), ..limit })?;
    eventually(|| log(&node).contains("cannot be checked").then_some(()).context("the check still runs"))?;
    // The other node probes about once a second, so after this wait the first node has been unable to probe for longer
    // than its failure timeout.
    await_probes(&bed.nodes[1], 2)?;
    bed.client.tcp(at(&node.addresses, 8000))?;
    prlimit(Some(agent), Resource::Nofile, before)?;
    bed.await_sync()?;
    let output = log(&node);
    assert!(!output.contains("fails its check") && !output.contains("probes"), "{output}");
    Ok(())
}

fn failing_lookups_delay_only_their_own_workload(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, ONE_NODE)?;
    let _agent = restart_with_few_descriptors(&mut bed, &[])?;
    let resolver = Resolver::start(&bed.nodes[0])?;
    let (busy, other) = (bed.workload(0, "busy")?, bed.workload(0, "other")?);
    let socket = busy.netns().enter(|| UdpSocket::bind("0.0.0.0:0"))?;
    socket.connect("10.48.0.1:53")?;
    socket.set_nonblocking(true)?;
    for round in 0..3 {
        let name = format!("good.{round}.example");
        for number in 0..400 {
            socket.send(&question(number, &format!("dead.{round}.{number}.example")))?;
        }
        // The other workload's identical query must not wait for this one, which is last in the busy workload's queue.
        socket.send(&question(0, &name))?;
        assert_eq!(dig(&other, &format!("+noedns +noadflag {name}"))?, [OUTSIDE.to_string()]);
    }
    // A slot would only have become free when the first failing lookup timed out, so later ones were never forwarded.
    assert_eq!(resolver.questions_about("dead.0.0.example"), 1);
    assert_eq!(resolver.questions_about("dead.2.399.example"), 0);
    Ok(())
}

fn idle_connections_do_not_block_other_clients(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    let agent = restart_with_few_descriptors(&mut bed, &["--metrics-address", "0.0.0.0:7476"])?;
    let node = bed.nodes[0].clone();
    let busy = bed.workload(0, "busy")?;
    let other = bed.workload(0, "other")?;
    let metrics = at(&node.addresses, 7476);

    // These connections are older than all the idle ones, but must survive because their clients are within their
    // shares.
    let mut lookup = other.netns().enter(|| TcpStream::connect("10.48.0.1:53"))?;
    let mut scrape = bed.client.netns().enter(|| TcpStream::connect(metrics))?;

    let mut idle = Vec::new();
    let mut idle_local = Vec::new();
    let gateway = ([10, 32, 0, 1], MESH_PORT).into();
    for (from, to) in
        [(busy.netns(), "10.48.0.1:53".parse()?), (busy.netns(), metrics), (bed.nodes[1].netns(), gateway)]
    {
        idle.push(from.enter(|| (0..100).map(|_| TcpStream::connect(to)).collect::<io::Result<Vec<_>>>())?);
    }
    for path in ["run/agent.sock", "docker/selvedge.sock"] {
        idle_local
            .push((0..100).map(|_| UnixStream::connect(node.path(path))).collect::<io::Result<Vec<_>>>()?);
    }

    let asked = question(1, "other");
    lookup.set_read_timeout(Some(IO_TIMEOUT))?;
    lookup.write_all(&[&[0, asked.len() as u8], &asked[..]].concat())?;
    lookup.read_exact(&mut [0; 14]).context("the name server")?;
    scrape.set_read_timeout(Some(IO_TIMEOUT))?;
    scrape.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    assert!(io::read_to_string(scrape)?.contains("selvedge_frontends"));

    // Even the client with the idle connections is served.
    assert_eq!(dig(&busy, "+tcp other")?, [other.addresses[0].to_string()]);
    assert_eq!(http_get(busy.netns(), metrics, "/metrics")?.0, 200);
    bed.nodes[1].selvedge(["mesh"], b"")?;
    status(&node)?;
    bed.workload(0, "new")?;
    let mut plugin = UnixStream::connect(node.path("docker/selvedge.sock"))?;
    plugin.set_read_timeout(Some(IO_TIMEOUT))?;
    plugin.write_all(b"POST /Plugin.Activate HTTP/1.1\r\nHost: plugin\r\n\r\n")?;
    assert!(io::read_to_string(plugin)?.contains("NetworkDriver"));

    let open = fs::read_dir(agent.process()?.join("fd"))?.count();
    assert!(open < DESCRIPTORS / 2, "the agent has {open} descriptors open");
    Ok(())
}
