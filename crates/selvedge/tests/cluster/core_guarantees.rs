//! The five failures of other cluster networks that Selvedge was built to prevent.

use std::{
    collections::{BTreeSet, HashSet},
    fs::{self, File},
    io::{BufRead, BufReader},
    net::{IpAddr, Ipv4Addr},
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    mount::{self, MountFlags, MountPropagationFlags},
    process::Signal,
    thread::{UnshareFlags, unshare_unsafe},
};
use selvedge_lab::{Connection, DEADLINE, Host, Responder, Workload, call, eventually};
use selvedge_model::{Family::V4, Protocol::Tcp};

use crate::{
    Test, TestEnv,
    bed::{
        Bed, Caller, DUAL, IO_TIMEOUT, PLAIN, PORTS, Setup, at, await_saved_ports, fails_with, localhost,
        log, names, status,
    },
    load::Load,
};

pub fn tests() -> Vec<Test> {
    crate::list![
        a_service_of_any_size_uses_every_backend_and_disturbs_no_other["ip", "conntrack"],
        a_rollout_of_32_replicas_on_20_nodes_fails_no_request,
        a_draining_backend_gets_no_connection_however_its_state_arrived,
        a_port_never_has_two_owners,
        exactly_one_of_many_concurrent_claims_gets_the_port,
        no_subnet_or_address_is_given_out_twice,
        updates_go_through_while_the_xtables_lock_is_held["iptables-legacy"],
        an_idle_agent_writes_nothing["nft", "ip"],
    ]
}

fn a_port_never_has_two_owners(env: TestEnv) -> Result<()> {
    const ROUNDS: usize = 9;
    let mut bed = Bed::new(env, Setup { nodes: 4, ..PLAIN })?;
    // The workloads of deleted services keep running, so that a stale rule would be noticed.
    let _workloads =
        (0..=ROUNDS).map(|round| bed.workload(0, &format!("s{round}"))).collect::<Result<Vec<_>>>()?;
    bed.apply(r#"s0: {ports: ["8000:80"]}"#)?;
    let nodes = bed.nodes.clone();
    let done = AtomicBool::new(false);

    // With two owners, replies would alternate between them. With one owner at a time, the number only increases.
    let watch = |node: &Host| -> Result<()> {
        let mut newest = 0;
        let start = Instant::now();
        // Each call has its own source port, because conntrack would treat a SYN from the port of an unanswered attempt
        // as a retransmission.
        let ports = (10_000..u16::MAX).cycle().take(100_000);
        for port in ports.take_while(|_| !done.load(Relaxed) && start.elapsed() < 10 * DEADLINE) {
            let connection =
                Connection::open(Tcp, Some(localhost(port)), localhost(8000), crate::bed::NO_REPLY_TIMEOUT);
            if let Ok(answer) = connection.and_then(|mut connection| connection.round_trip()) {
                let owner: usize = answer.name[1..].parse()?;
                ensure!(owner >= newest, "{} went back from s{newest} to s{owner}", node.name);
                newest = owner;
            }
            thread::sleep(std::time::Duration::from_millis(3));
        }
        Ok(())
    };
    let mut churn = || -> Result<()> {
        for round in 1..=ROUNDS {
            let cut_off = &nodes[1 + round % 3];
            let killed = &nodes[1 + (round + 1) % 3];
            let server = bed.server.clone();
            bed.lab.set_connected(cut_off, false)?;
            bed.stop(killed, Signal::KILL)?;
            let next_owner = format!(r#"s{round}: {{ports: ["8000:80"]}}"#);
            fails_with(
                bed.apply_with(&next_owner, ""),
                &format!("port 8000/tcp is already published by service \"s{}\"", round - 1),
            )?;
            bed.selvedge(&format!("delete service s{}", round - 1))?;
            bed.apply_with(&next_owner, "")?;
            if round % 3 == 0 {
                bed.restart(&server, Signal::KILL)?;
                bed.restart(cut_off, Signal::KILL)?;
            }
            bed.start(killed)?;
            bed.lab.set_connected(cut_off, true)?;
        }
        eventually(|| bed.await_sync())
    };
    thread::scope(|scope| {
        let watchers: Vec<_> =
            nodes.iter().map(|node| scope.spawn(|| node.namespace.enter(|| watch(node)))).collect();
        let churned = churn();
        done.store(true, Relaxed);
        watchers.into_iter().try_for_each(|watcher| watcher.join().unwrap()).and(churned)
    })?;
    for node in &bed.nodes {
        assert_eq!(bed.client.responders(at(&node.addresses, 8000))?, names([&format!("s{ROUNDS}")]));
    }
    Ok(())
}

fn exactly_one_of_many_concurrent_claims_gets_the_port(env: TestEnv) -> Result<()> {
    let bed = &Bed::new(env, Setup { nodes: 0, ..PLAIN })?;
    let results: Vec<_> = thread::scope(|scope| {
        let apply = |number| {
            move || {
                bed.apply_with(
                    &format!(r#"{{own{number}: {{ports: [80]}}, s{number}: {{ports: ["8000:80"]}}}}"#),
                    "",
                )
            }
        };
        let racers: Vec<_> = (0..16).map(|number| scope.spawn(apply(number))).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).collect()
    });
    let winner = results.iter().position(Result::is_ok).context("nobody won")?;
    for (_, result) in results.into_iter().enumerate().filter(|(number, _)| *number != winner) {
        fails_with(result, &format!("already published by service \"s{winner}\""))?;
    }
    assert_eq!(
        bed.get("services")?["services"].as_object().context("no services")?.len(),
        2,
        "a loser leaves nothing"
    );
    Ok(())
}

fn no_subnet_or_address_is_given_out_twice(env: TestEnv) -> Result<()> {
    const NODES: usize = 12;
    let mut bed = Bed::new(env, Setup { nodes: 0, ..DUAL })?;
    let server = bed.server.clone();
    bed.nodes = (0..NODES).map(|number| bed.lab.add_host(&format!("node{number}"))).collect::<Result<_>>()?;
    let nodes = bed.nodes.clone();
    // All nodes join at once, while the agents and the server are killed at arbitrary points.
    for node in &nodes {
        bed.lab.start_agent(node, &[])?;
    }
    for (number, node) in nodes.iter().enumerate() {
        bed.stop(node, Signal::KILL)?;
        bed.lab.start_agent(node, &[])?;
        if number % 4 == 1 {
            bed.restart(&server, Signal::KILL)?;
        }
    }
    for node in &nodes {
        bed.lab.await_agent(node)?;
    }

    let bed = &bed;
    let workloads = thread::scope(|scope| {
        let start =
            |number| move || Workload::start(bed.plugin(number % NODES, &format!("w{number}"), "")?, &PORTS);
        let starting: Vec<_> = (0..3 * NODES).map(|number| scope.spawn(start(number))).collect();
        starting.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>>>()
    })?;
    let addresses: HashSet<_> = workloads.iter().flat_map(|workload| &workload.addresses).collect();
    assert_eq!(addresses.len(), 2 * workloads.len());
    let listed = bed.get("nodes")?;
    let subnets = listed["nodes"]
        .as_object()
        .context("no nodes")?
        .values()
        .flat_map(|node| [&node["subnets"][0], &node["subnets"][1]]);
    assert_eq!(subnets.collect::<HashSet<_>>().len(), 2 * NODES);

    eventually(|| bed.await_sync())?;
    for (from, to) in workloads[..NODES]
        .iter()
        .flat_map(|from| workloads[NODES..][..NODES].iter().map(move |to| (from, to)))
    {
        for (&own, &address) in from.addresses.iter().zip(&to.addresses) {
            let answer = from.tcp((address, 80))?;
            assert_eq!((answer.name.as_str(), answer.client), (to.name(), own));
        }
    }
    Ok(())
}

fn a_draining_backend_gets_no_connection_however_its_state_arrived(env: TestEnv) -> Result<()> {
    let mut bed = Bed::new(env, Setup { nodes: 4, ..PLAIN })?;
    let _workloads = [bed.workload(0, "web-ready")?, bed.workload(1, "web-stopping")?];
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    let [_, own, absent, cached] = <[Host; 4]>::try_from(bed.nodes.clone()).unwrap();
    let server = bed.server.clone();
    let check = |bed: &Bed| {
        bed.nodes.iter().try_for_each(|node| {
            let responders = bed.client.responders(at(&node.addresses, 8000))?;
            ensure!(responders == names(["web-ready"]), "through {}: {responders:?}", node.name);
            Ok(())
        })
    };

    // The drain reaches two nodes as a change. It reaches two in a snapshot: one knew the backend as ready, and one is
    // new.
    bed.stop(&absent, Signal::KILL)?;
    bed.selvedge("drain web-stopping --wait --allow-absent")?;
    bed.start(&absent)?;
    bed.add_node()?;
    bed.await_sync()?;
    check(&bed)?;

    // Now the state comes from the cache, with no server. Then the backend's node reports it again to a restarted
    // server.
    bed.stop(&server, Signal::KILL)?;
    bed.restart(&cached, Signal::KILL)?;
    bed.restart(&own, Signal::KILL)?;
    check(&bed)?;
    bed.start(&server)?;
    bed.await_sync()?;
    check(&bed)
}

/// Waits until the workload has no open connection, as a server does in a graceful shutdown.
pub fn await_no_connections(workload: &Workload) -> Result<()> {
    eventually(|| {
        let sockets = workload.proc_net("tcp6")?;
        let is_open = |line: &&str| matches!(line.split_whitespace().nth(3), Some("01" | "03"));
        sockets.lines().find(is_open).map_or(Ok(()), |line| Err(anyhow::anyhow!("still open: {line}")))
    })
}

fn a_rollout_of_32_replicas_on_20_nodes_fails_no_request(env: TestEnv) -> Result<()> {
    let bed = Bed::new(env, Setup { nodes: 20, agent: &["--probe-rate", "2"], ..PLAIN })?;
    let old = (0..32)
        .map(|replica| bed.workload(replica % 20, &format!("web-old{replica}")))
        .collect::<Result<Vec<_>>>()?;
    bed.apply(r#"web: {ports: ["8000:80"]}"#)?;
    let mut load =
        Load::default().calling(&bed.nodes[19].namespace, Tcp, (bed.virtual_address("web", V4)?, 80).into());
    for node in bed.nodes.iter().step_by(7) {
        load = load.calling(&bed.client.namespace, Tcp, at(&node.addresses, 8000));
    }

    let mut new = Vec::new();
    for (replica, workload) in old.into_iter().enumerate() {
        new.push(bed.workload((replica + 7) % 20, &format!("web-new{replica}"))?);
        bed.selvedge(&format!("drain {} --wait", workload.name()))?;
        load.await_calls(2)?;
        await_no_connections(&workload)?;
        let accepted = workload.counter("Tcp", "PassiveOpens")?;
        for node in &bed.nodes {
            bed.client.count_responses(at(&node.addresses, 8000), 4)?;
        }
        assert_eq!(
            workload.counter("Tcp", "PassiveOpens")?,
            accepted,
            "{} still gets connections",
            workload.name()
        );
        workload.stop()?;
    }
    load.finish()?;
    let responders: BTreeSet<_> =
        bed.client.count_responses(at(&bed.nodes[0].addresses, 8000), 900)?.into_keys().collect();
    assert_eq!(responders, new.iter().map(|workload| workload.name().to_owned()).collect());
    Ok(())
}

pub fn hold_xtables_lock() -> Result<File> {
    // Mounts a private /run, so that the machine's own lock stays free.
    // SAFETY: the file descriptor table is not unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount::mount("tmpfs", "/run", "tmpfs", MountFlags::empty(), None)?;
    let lock = File::create("/run/xtables.lock")?;
    lock.lock()?;
    Ok(lock)
}

fn updates_go_through_while_the_xtables_lock_is_held(env: TestEnv) -> Result<()> {
    let _lock = hold_xtables_lock()?;
    let bed = Bed::new(env, PLAIN)?;
    fails_with(bed.nodes[0].shell("iptables-legacy -w 1 -L"), "xtables lock")?;
    let workloads = [bed.workload(1, "blue")?, bed.workload(1, "green")?];
    for workload in &workloads {
        let service = |number| {
            format!(
                r#"s{number}: {{ports: ["{}:80"], backends: [{}]}}"#,
                10000 + number,
                workload.addresses[0]
            )
        };
        bed.apply(&(0..818).map(service).collect::<Vec<_>>().join("\n  "))?;
        for port in 10000..10818 {
            assert_eq!(bed.client.tcp(at(&bed.nodes[0].addresses, port))?.name, workload.name());
        }
    }
    Ok(())
}

fn an_idle_agent_writes_nothing(env: TestEnv) -> Result<()> {
    let mut bed =
        Bed::new(env, Setup { agent: &["--check-period", "100ms", "--routing", "direct"], ..DUAL })?;
    let unchecked = bed.lab.add_host("unchecked")?;
    bed.lab.start_agent(&unchecked, &["--check-period", "off"])?;
    bed.lab.await_agent(&unchecked)?;
    let _workloads = [bed.workload(0, "web-0")?, bed.workload(1, "web-1")?];
    bed.apply(r#"web: {ports: ["8000:80", "127.0.0.1:53:53/udp"], affinity: 1h, outside: local, source_ranges: [198.18.0.0/16]}"#)?;
    let node = &bed.nodes[0];
    bed.client.tcp(at(&node.addresses, 8000))?;

    // A first marker shows that each monitor is listening, and a second one that it has caught up.
    let mut monitors = Vec::new();
    for (monitor, marker) in [
        ("nft monitor", "nft add table ip NAME; nft delete table ip NAME"),
        ("ip monitor route neigh", "ip route add unreachable 192.0.2.1 metric 7; ip route del 192.0.2.1"),
    ] {
        let file = node.path(&monitor.replace(' ', "-"));
        node.namespace.spawn(
            node.command("sh")
                .args(["-c", &format!("exec stdbuf -oL {monitor}")])
                .stdout(File::create(&file)?)
                .stderr(Stdio::null()),
        )?;
        // `nft monitor` first reads the ruleset, and restarts that at every change. So the delay between markers
        // doubles.
        let mut delay = std::time::Duration::from_millis(20);
        eventually(|| {
            delay *= 2;
            thread::sleep(delay);
            node.shell(marker)
                .and_then(|_| (fs::metadata(&file)?.len() > 0).then_some(()).context("not listening yet"))
        })?;
        monitors.push((file, marker));
    }
    let written =
        || node.shell(&format!("cd {}; stat -c '%n %y' state/* run/* cni/* log", node.path("").display()));
    await_saved_ports(node, "8000")?;
    let files = written()?;
    let revision = status(node)?["revision"].take();
    let checks = || status(node).map(|status| status["full_checks"].as_u64().unwrap_or(0));
    let goal = checks()? + 15;
    eventually(|| (checks()? >= goal).then_some(()).context("too few full checks"))?;

    for (file, marker) in monitors {
        let len = fs::metadata(&file)?.len();
        node.shell(marker)?;
        eventually(|| (fs::metadata(&file)?.len() > len).then_some(()).context("no marker yet"))?;
        for line in BufReader::new(File::open(&file)?).lines() {
            let line = line?;
            let is_marker = line.contains("NAME") || line.contains("192.0.2.1") || line.contains("(nft)");
            // The kernel keeps dynamic neighbours and link-local routes by itself.
            let is_ours = line.contains("proto 7")
                || line.contains("PERMANENT")
                || line.contains("permanent")
                || marker.starts_with("nft");
            ensure!(is_marker || !is_ours, "an idle agent wrote: {line}");
        }
    }
    assert_eq!((written()?, status(node)?["revision"].take()), (files, revision));
    assert_eq!(status(&unchecked)?["full_checks"], 0);
    Ok(())
}

fn a_service_of_any_size_uses_every_backend_and_disturbs_no_other(env: TestEnv) -> Result<()> {
    const SIZES: [u32; 7] = [250, 511, 512, 513, 1000, 5000, 20_000];
    let mut bed = Bed::new(env, PLAIN)?;
    let node = bed.nodes[0].clone();
    let farm = bed.lab.add_host("farm")?;
    farm.shell("ip route add local 198.19.0.0/16 dev lo")?;
    for node in &bed.nodes {
        node.shell(&format!("ip route add 198.19.0.0/16 via {}", farm.addresses[0]))?;
    }
    let _farm = Responder::start(&farm.namespace, "farm", &PORTS)?;
    let _small = bed.workload(1, "small")?;
    bed.apply(r#"small: {ports: ["8000:80"]}"#)?;
    let load = Load::default().calling(&bed.client.namespace, Tcp, at(&node.addresses, 8000));

    let backends =
        |size: u32| (1..=size).map(|number| IpAddr::from(Ipv4Addr::from_bits(0xc613_0000 + number)));
    for size in SIZES {
        let list = backends(size).map(|address| address.to_string()).collect::<Vec<_>>().join(", ");
        bed.apply(&format!(r#"big{size}: {{ports: ["80", "9/udp"], backends: [{list}]}}"#))?;
    }
    for restarted in [false, true] {
        if restarted {
            let server = bed.server.clone();
            bed.restart(&server, Signal::KILL)?;
            bed.restart(&node, Signal::KILL)?;
        }
        for size in SIZES {
            let service = bed.virtual_address(&format!("big{size}"), V4)?;
            let mut unused: HashSet<_> = backends(size).collect();
            assert!(unused.contains(
                &node.namespace.enter(|| call(Tcp, (service, 80).into(), IO_TIMEOUT))?.reached.ip()
            ));
            crate::backend_coverage::remove_reached(&node, &farm, (service, 9).into(), &mut unused)?;
            assert!(unused.is_empty(), "{} of {size} backends get nothing", unused.len());
        }
    }
    assert!(!log(&node).contains("ERROR"));
    load.finish()
}
