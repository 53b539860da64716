//! The name server, as `dig` sees it.

pub mod resolver;

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Namespace, eventually};
use selvedge_model::Family::{V4, V6};

use self::resolver::{OUTSIDE, Resolver, question};
use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, IO_TIMEOUT, PLAIN, Setup, status},
    list,
    load::Load,
};

pub fn tests() -> Vec<Test> {
    list![
        services_and_workloads_resolve["dig"],
        only_clients_in_the_cluster_are_answered["dig"],
        a_container_cannot_shadow_an_external_name_or_another_service["dig"],
        upstream_responses_are_cached_and_identical_queries_merged["dig"],
        a_restart_of_the_agent_fails_no_lookup,
        a_single_node_holds_queries_for_a_restart_and_otherwise_refuses_them
    ]
}

pub fn dig(from: &impl Caller, question: &str) -> Result<Vec<String>> {
    let printed = from.shell(&format!("dig @10.48.0.1 +short +tries=1 +time=20 {question}"))?;
    let mut lines: Vec<_> = printed.lines().map(String::from).collect();
    lines.sort();
    Ok(lines)
}

fn services_and_workloads_resolve(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let many = Vec::from_iter((1..=200).map(|number| format!("198.51.100.{number}"))).join(", ");
    bed.apply(&format!("web: {{ports: [\"8000:80\"]}}\n  many: {{ports: [80], backends: [{many}]}}"))?;
    let (near, far) = (bed.workload(0, "web-near")?, bed.workload(1, "web-far")?);
    let [near4, far4] = [&near, &far].map(|workload| workload.addresses[0].to_string());
    let (web4, web6) =
        (bed.virtual_address("web", V4)?.to_string(), bed.virtual_address("web", V6)?.to_string());

    for from in [near.netns(), far.netns(), bed.nodes[0].netns()] {
        for transport in ["+notcp", "+tcp"] {
            let ask = |question: &str| dig(from, &format!("{transport} {question}"));
            assert_eq!(ask("web")?, [&*web4]);
            assert_eq!(ask("web.selvedge.internal AAAA")?, [&*web6]);
            assert_eq!(ask("tasks.web")?, [&*near4, &*far4]);
            assert_eq!(ask("web-far AAAA")?, [far.addresses[1].to_string()]);
            assert_eq!(ask("_80._tcp.web SRV")?, ["0 1 80 web.selvedge.internal."]);
            assert_eq!(ask(&format!("-x {web6}"))?, ["web.selvedge.internal."]);
            assert_eq!(ask(&format!("-x {far4}"))?, ["web-far.selvedge.internal."]);
        }
    }
    let tasks = dig(&near, "tasks.web SRV")?;
    let targets = tasks.iter().map(|record| dig(&near, record.rsplit(' ').next().unwrap()));
    assert_eq!(targets.collect::<Result<Vec<_>>>()?.concat(), [&*near4, &*far4]);

    for (size, flag) in [(512, "+noedns"), (1232, "+bufsize=4096")] {
        let cut = near.shell(&format!("dig @10.48.0.1 +ignore {flag} tasks.many"))?;
        let received: usize = cut.split("rcvd: ").nth(1).unwrap().trim().parse()?;
        assert!(
            cut.contains(" tc ") && !cut.contains("malformed") && (size - 32..=size).contains(&received),
            "{cut}"
        );
    }
    assert_eq!(dig(&near, "tasks.many")?.len(), 200);
    for (question, status) in [
        ("nobody.selvedge.internal", "NXDOMAIN"),
        ("_tcp.web.selvedge.internal", "NOERROR"),
        ("_udp.web.selvedge.internal", "NXDOMAIN"),
        ("tasks.selvedge.internal", "NOERROR"),
        ("web MX", "NOERROR"),
        ("example.org", "SERVFAIL"),
    ] {
        assert!(
            near.shell(&format!("dig @10.48.0.1 {question}"))?.contains(&format!("status: {status}")),
            "{question}"
        );
    }

    bed.selvedge("drain web-far --wait")?;
    assert_eq!(dig(&near, "tasks.web")?, [near4]);
    bed.remove(far)?;
    assert_eq!(dig(&near, "web-far.selvedge.internal")?, [""; 0]);
    Ok(())
}

fn only_clients_in_the_cluster_are_answered(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, PLAIN)?;
    let web = bed.workload(0, "web")?;
    assert_eq!(dig(&web, "web")?, [web.addresses[0].to_string()]);
    let node = bed.nodes[0].addresses[0];
    bed.client.shell(&format!("ip route add 10.0.0.0/8 via {node}"))?;
    let gateway = web.shell("ip -4 route show default")?.split(' ').nth(2).unwrap().to_owned();
    for to in ["@10.48.0.1".into(), format!("@{gateway} -p 7472"), format!("@{node} -p 7472")] {
        for transport in ["+notcp", "+tcp"] {
            let output = bed.client.shell(&format!("dig {to} {transport} +tries=1 +time=1 web || true"))?;
            assert!(!output.contains("status:"), "{output}");
        }
    }
    Ok(())
}

fn a_container_cannot_shadow_an_external_name_or_another_service(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, DUAL)?;
    let _resolver = Resolver::start(&bed.nodes[0])?;
    bed.apply("db: {ports: [80]}\n  git.example.org: {ports: [80], addresses: [10.48.0.80]}")?;
    let (db, cache) = (bed.workload(0, "db-1")?, bed.workload(0, "cache-1")?);
    let attach = |name: &str, arguments: &str, aliases: &[&str]| {
        let mut plugin = bed.plugin(1, name, arguments)?;
        plugin.configuration["runtimeConfig"] = serde_json::json!({ "aliases": { "selvedge": aliases } });
        bed.attach(plugin)
    };
    let target = format!("ip-{}", db.addresses[0]).replace('.', "-");
    let aliases = ["example.com", "localhost", "tasks.db", "db", "cache", &target];
    let rival = attach("api.example.com", "SELVEDGE_SERVICE=registry.example.org", &aliases)?;
    let compose = attach("db.shop", "", &[])?;

    for name in ["api.example.com", "example.com", "registry.example.org", "tasks.registry.example.org"] {
        assert_eq!(dig(&db, name)?, [OUTSIDE.to_string()], "{name}");
        assert_eq!(dig(&db, &format!("{name}.selvedge.internal"))?, [""; 0], "{name} with the search domain");
        // The other node has no resolver.
        assert_eq!(dig(&compose, &format!("{name} AAAA"))?, [""; 0], "{name}");
    }
    let address_name = format!("ip-{}.selvedge.internal.", rival.addresses[0].to_string().replace('.', "-"));
    for (question, answer) in [
        ("localhost", "127.0.0.1".into()),
        ("localhost AAAA", "::1".into()),
        ("db", bed.virtual_address("db", V4)?.to_string()),
        ("tasks.db", db.addresses[0].to_string()),
        ("tasks.db AAAA", db.addresses[1].to_string()),
        ("cache", cache.addresses[0].to_string()),
        (&format!("{target}.selvedge.internal"), db.addresses[0].to_string()),
        (&format!("-x {}", rival.addresses[0]), address_name),
        ("db.shop", compose.addresses[0].to_string()),
        ("git.example.org", "10.48.0.80".into()),
    ] {
        for from in [&db, &compose] {
            assert_eq!(dig(from, question)?, [&*answer], "{question}");
        }
    }
    assert_eq!(dig(&db, "localhost.selvedge.internal")?, [""; 0]);

    let problems = status(&bed.nodes[1])?["problems"].to_string();
    for name in aliases.iter().chain(&["api.example.com", "registry.example.org"]) {
        assert!(problems.contains(&format!("withholds the name \\\"{name}\\\"")), "{name} in {problems}");
    }
    assert_eq!(status(&bed.nodes[0])?["problems"], serde_json::json!([]));
    Ok(())
}

fn upstream_responses_are_cached_and_identical_queries_merged(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    let resolver = Resolver::start(&bed.nodes[0])?;
    let workloads = [bed.workload(0, "one")?, bed.workload(0, "two")?];

    for (name, words) in [("good.example", "192.0.2.99"), ("absent.example", "NXDOMAIN")] {
        for (from, name) in workloads.iter().zip([name.to_owned(), name.to_uppercase()]) {
            let output = from.shell(&format!("dig @10.48.0.1 {name}"))?;
            assert!(output.contains(words) && output.contains(&format!(";{name}.")), "{output}");
        }
        assert_eq!(resolver.questions_about(name), 1);
    }
    for (flags, count) in [("+dnssec", 2), ("+cdflag", 3), ("+subnet=192.0.2.0/24", 4), ("+nocookie", 4)] {
        dig(&workloads[0], &format!("{flags} good.example"))?;
        assert_eq!(resolver.questions_about("good.example"), count, "{flags}");
    }
    eventually(|| {
        dig(&workloads[0], "brief.example")?;
        ensure!(resolver.questions_about("brief.example") > 1, "it outlives its TTL");
        Ok(())
    })?;

    // The resolver ignores the first datagram, and the answer may not be cached.
    let mut sockets = Vec::new();
    for (id, from) in (0..10).zip(workloads.iter().cycle()) {
        let socket = from.netns().enter(|| UdpSocket::bind("0.0.0.0:0"))?;
        socket.set_read_timeout(Some(IO_TIMEOUT))?;
        socket.send_to(&question(id, "lossy.example"), "10.48.0.1:53")?;
        sockets.push((id, socket));
    }
    for (id, socket) in sockets {
        let mut answer = [0; 512];
        let len = socket.recv(&mut answer)?;
        assert!(answer.starts_with(&id.to_be_bytes()) && answer[..len].ends_with(&OUTSIDE.octets()));
    }
    assert_eq!(resolver.questions_about("lossy.example"), 1);
    Ok(())
}

/// Queries `web` up to `tries` times. Like a stub resolver, it gives up when a second query is refused.
fn look_up(from: &Namespace, port: u16, tries: u32, timeout: Duration) -> io::Result<()> {
    let socket = from.enter(|| UdpSocket::bind(("0.0.0.0", port)))?;
    socket.connect("10.48.0.1:53")?;
    socket.set_read_timeout(Some(timeout))?;
    let mut was_refused = false;
    for _ in 0..tries {
        socket.send(&question(1, "web"))?;
        let mut answer = [0; 512];
        match socket.recv(&mut answer) {
            Ok(_) if answer[3] & 15 == 0 && answer[7] == 1 => return Ok(()),
            Ok(_) => return Err(io::Error::other("the answer has no address")),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused && !was_refused => {
                was_refused = true
            }
            Err(error) => return Err(error),
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

fn a_restart_of_the_agent_fails_no_lookup(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, PLAIN)?;
    bed.apply("web: {ports: [80]}")?;
    let asker = bed.workload(0, "asker")?;
    let node = bed.nodes[0].clone();
    let asking = |tries, timeout| {
        let from = asker.netns().clone();
        Load::default().client(asker.netns(), SocketAddr::from(([10, 48, 0, 1], 53)), move || {
            look_up(&from, 0, tries, timeout)
        })
    };

    // During a graceful restart another node answers, so no datagram is lost.
    let mut load = asking(1, IO_TIMEOUT);
    for port in 5000..5003 {
        load.await_calls(20)?;
        look_up(asker.netns(), port, 1, IO_TIMEOUT)?;
        bed.stop(&node, Signal::TERM)?;
        look_up(asker.netns(), port, 1, IO_TIMEOUT).context("from a port that has asked before")?;
        load.await_calls(20)?;
        bed.start(&node)?;
    }
    load.finish()?;

    let mut load = asking(100, Duration::from_millis(300));
    load.await_calls(20)?;
    look_up(asker.netns(), 5003, 1, IO_TIMEOUT)?;
    bed.stop(&node, Signal::KILL)?;
    look_up(asker.netns(), 5003, 2, IO_TIMEOUT).context("from a port that has asked before")?;
    look_up(node.netns(), 0, 1, IO_TIMEOUT).context("from the node")?;
    load.await_calls(20)?;
    bed.start(&node)?;
    load.await_calls(20)?;
    load.finish()
}

fn a_single_node_holds_queries_for_a_restart_and_otherwise_refuses_them(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 1, ..PLAIN })?;
    bed.apply("web: {ports: [80]}")?;
    let (asker, node) = (bed.workload(0, "asker")?, bed.nodes[0].clone());
    let failure = |timeout| look_up(asker.netns(), 0, 2, timeout).err().map(|error| error.kind());

    let stopping = Instant::now();
    bed.stop(&node, Signal::TERM)?;
    let held = failure(Duration::from_millis(100));
    assert!(held == Some(io::ErrorKind::TimedOut) || stopping.elapsed() > Duration::from_secs(4), "{held:?}");
    bed.start(&node)?;
    look_up(asker.netns(), 0, 1, IO_TIMEOUT)?;

    // These are more refusals than the kernel's rate limit for ICMP allows.
    bed.stop(&node, Signal::KILL)?;
    for _ in 0..20 {
        assert_eq!(failure(IO_TIMEOUT), Some(io::ErrorKind::ConnectionRefused));
    }
    bed.start(&node)?;
    Ok(look_up(asker.netns(), 0, 1, IO_TIMEOUT)?)
}
