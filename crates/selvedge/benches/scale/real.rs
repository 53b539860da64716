//! Real agents, each with a full set of routes and rules in its own network namespace.

use std::{
    fs,
    net::IpAddr,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_beds::shell;
use selvedge_lab::{Host, Lab, Plugin, Workload, call, eventually};
use selvedge_model::{Protocol::Tcp, ServiceName};
use selvedge_netlink::{
    route::{Mac, NextHop, Route, Routing},
    sysctl,
};
use selvedge_protocol::call::{DeleteServices, Read};

use crate::{Admin, SERVICES, growing, memory, service};

const WORKLOADS: usize = 10;
/// The probe rate is low because all nodes share two cores.
const FLAGS: [&str; 2] = ["--probe-rate", "2"];
const CHURNED_PORTS: usize = 10;

pub fn run(lab: &mut Lab, admin: &Admin, size: usize) -> Result<()> {
    let (router, client) = (lab.add_host("router")?, lab.add_host("client")?);
    let nodes =
        (0..size).map(|number| lab.add_host(&format!("node{number:04}"))).collect::<Result<Vec<_>>>()?;
    route_through(&router, lab.hosts().filter(|host| host.name != router.name))?;
    let of_number = |number: usize| service(&format!("s{number}"), &format!("{}:80", 20_000 + number), []);
    admin.apply((0..SERVICES).map(of_number).collect::<Result<_>>()?)?;

    let start = Instant::now();
    for node in &nodes {
        lab.start_agent(node, &FLAGS)?;
    }
    admin.await_nodes(admin.apply(Vec::new())?, size)?;
    admin.await_nodes(admin.apply(Vec::new())?, size)?;
    println!("{size} agents joined and converged on {SERVICES} services: {:.1?}", start.elapsed());

    let attach = |number: usize| {
        let services =
            Vec::from_iter((number..SERVICES).step_by(WORKLOADS).map(|service| format!("s{service}")))
                .join(",");
        let plugin = Plugin::new(lab.sandbox(), &nodes[number * size / WORKLOADS], &format!("w{number}"))?;
        Workload::start(
            Plugin { arguments: format!("SELVEDGE_SERVICE={services},all"), ..plugin },
            &[(Tcp, 80)],
        )
    };
    let workloads = (0..WORKLOADS).map(attach).collect::<Result<Vec<_>>>()?;
    eventually(|| {
        ensure!(admin.call(Read { services: Some(Vec::new()) })?.workloads.len() == WORKLOADS);
        Ok(())
    })?;
    admin.await_nodes(admin.apply(vec![service("all", "8000:80", [])?])?, size)?;

    // A new service makes every node dump conntrack, whose hash table they all share here. Let that finish first.
    admin.await_nodes(admin.apply(growing(0, 1)?)?, size)?;
    thread::sleep(Duration::from_secs(5));
    admin.time_changes("a backend added, in every kernel", 100, size, |round| growing(0, 2 + round))?;
    admin.time_changes("a backend removed, and its flows deleted", 10, size, |round| {
        growing(1 + round, 100 - round)
    })?;

    // Each port passes to another service with another backend, before the nodes have caught up.
    let name = |round: usize, port: usize| format!("churn{round}-{port}");
    let rounds = 20_usize;
    let owner = |round: usize, port: usize| &workloads[(round + port) % WORKLOADS];
    for round in 0..rounds {
        if let Some(before) = round.checked_sub(1) {
            admin.call(DeleteServices {
                names: (0..CHURNED_PORTS).map(|port| ServiceName::new(name(before, port))).collect(),
            })?;
        }
        let claim = |port| {
            service(
                &name(round, port),
                &format!("{}:80", 9000 + port),
                [owner(round, port).addresses[0].to_string()],
            )
        };
        admin.apply((0..CHURNED_PORTS).map(claim).collect::<Result<_>>()?)?;
    }
    admin.await_nodes(admin.apply(Vec::new())?, size)?;
    let is_right = |node: &Host, port: usize| {
        let response = client
            .namespace
            .enter(|| call(Tcp, (node.addresses[0], 9000 + port as u16).into(), Duration::from_secs(5)));
        response.is_ok_and(|response| response.name == owner(rounds - 1, port).name())
    };
    let right = nodes.iter().filter(|node| (0..CHURNED_PORTS).all(|port| is_right(node, port))).count();
    println!("after churn, nodes on which each port leads to its one owner: {right} of {size}");

    let start = Instant::now();
    let mesh = nodes[0].selvedge(["mesh"], b"").unwrap_or_else(|error| format!("{error:#}"));
    println!("selvedge mesh, in {:.1?}:\n{mesh}", start.elapsed());

    let silent = |node: &Host| {
        fs::read_to_string(node.path("log")).unwrap_or_default().matches("does not answer").count()
    };
    println!("false alarms so far: {}", nodes.iter().map(silent).sum::<usize>());
    let dead = &workloads[WORKLOADS / 2].plugin.node;
    let died = SystemTime::now();
    // Without this route, the bridge would flood every probe of the disconnected host to all other hosts, at great CPU
    // cost.
    shell(&router.namespace, &format!("ip route add blackhole {}", dead.addresses[0]))?;
    lab.set_connected(dead, false)?;
    // Reading the logs sooner would take CPU time from the agents.
    thread::sleep(Duration::from_secs(30));
    let noticed = |node: &Host| -> Result<Duration> {
        let log = fs::read_to_string(node.path("log"))?;
        let words = format!("{:?}: it does not answer", dead.name);
        let line = log
            .lines()
            .rfind(|line| line.contains(&words))
            .context("the node has not detected the failure")?;
        Ok(humantime::parse_rfc3339(line.split(' ').next().unwrap_or_default())?.duration_since(died)?)
    };
    let times = Vec::from_iter(nodes.iter().filter(|node| node.name != dead.name).flat_map(noticed));
    println!(
        "a dead node out of rotation on {} of {} others: {:.1?}",
        times.len(),
        size - 1,
        times.iter().max().copied().unwrap_or_default()
    );

    let (peaks, shares) = (memory("agent", "status", "VmHWM:")?, memory("agent", "smaps_rollup", "Pss:")?);
    println!(
        "an agent's peak memory: median {:.1} MiB, most {:.1}; its own now: {:.1}, and with its share of the binary: {:.1}",
        peaks[size / 2],
        peaks[size - 1],
        memory("agent", "status", "RssAnon:")?[size / 2],
        shares[size / 2]
    );
    println!("the server's: {:.0} MiB", memory("server", "status", "VmHWM:")?[0]);
    // Kill the agents before the router's namespace is dropped. Otherwise the bridge floods all their packets, and
    // exiting takes minutes.
    nodes.iter().try_for_each(|node| lab.signal(node, Signal::KILL))
}

/// Routes all hosts through one router with static neighbours, because the kernel allows only 1,024 learnt neighbours
/// across all namespaces.
fn route_through<'a>(router: &Host, hosts: impl Iterator<Item = &'a Host>) -> Result<()> {
    let open = |host: &Host| -> Result<(Routing, u32, IpAddr, Mac)> {
        let mut routing = host.namespace.enter(|| anyhow::Ok(Routing::open()?))?;
        let link = routing.link("eth0")?.context("the host has no link")?;
        Ok((routing, link.index, host.addresses[0], link.mac.context("the host has no MAC")?))
    };
    let settings =
        [("ipv4/ip_forward", 1), ("ipv4/conf/all/send_redirects", 0), ("ipv4/conf/eth0/send_redirects", 0)];
    router.namespace.enter(|| settings.iter().try_for_each(|&(name, value)| sysctl::set(name, value)))?;
    let (mut middle, middle_link, middle_address, middle_mac) = open(router)?;
    for host in hosts {
        let (mut routing, link, address, mac) = open(host)?;
        middle.set_neighbour(middle_link, address, mac)?;
        routing.set_neighbour(link, middle_address, middle_mac)?;
        routing.set_route(&Route::new(
            "198.18.0.0/17".parse()?,
            NextHop::Gateway(link, middle_address),
            libc::RTPROT_STATIC,
        ))?;
    }
    Ok(())
}
