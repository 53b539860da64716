//! Selvedge beside Swarm's routing mesh, which only works on a kernel with IPVS.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use selvedge_beds::{
    Node,
    swarm::{Swarm, await_port, await_tasks, request},
};
use selvedge_lab::{Namespace, eventually};

use super::{IN_INGRESS, NEEDS, WEB, load, managers::cut_raft, swarm};
use crate::{
    Test, TestEnv,
    diagnosis::CommandOutput,
    encryption::{MARKER, await_lanes, is_on_the_wire},
    load::Load,
};

const LEASE: &str = "--lease 40s";
const API: [&str; 2] = ["api.node0", "api.node1"];
const IN_BALANCER: &str = "nsenter --net=$(echo /run/docker/netns/lb_*)";

pub fn tests() -> Vec<Test> {
    let test = |name, run: fn(TestEnv) -> Result<()>| Test::new("stock_kernel::swarm", name, NEEDS, run);
    vec![
        test("the_routing_mesh_is_taken_over_and_handed_back", take_over),
        test("stale_rules_and_backends_of_the_routing_mesh_do_no_harm", stale_state),
        test("a_lost_backend_is_restored_as_doctor_says", lost_backend),
        test("doctor_names_esp_for_an_encrypted_overlay", esp_is_named),
        test("an_encrypted_ingress_is_taken_over_with_wireguard", encrypted_ingress),
        test("encryption_is_switched_under_load", switch_encryption),
    ]
}

/// Docker relies on a load balancer inheriting this from the initial network namespace, where it usually runs.
fn enable_forwarding(node: &Node, in_balancer: &str) -> Result<()> {
    node.run(&format!("{in_balancer} sysctl -w net.ipv4.ip_forward=1")).map(drop)
}

/// A Swarm with a published port and a virtual address that work through the routing mesh. Also returns a namespace
/// that can call the virtual address, and that address.
fn working_swarm(env: TestEnv) -> Result<(Swarm, Namespace, SocketAddr)> {
    let swarm = swarm(env, 2, "nft")?;
    // Otherwise a leader that is losing its quorum may mark a node down and stop its tasks.
    swarm.docker("swarm update --dispatcher-heartbeat 10m")?;
    swarm.docker("network create -d overlay shop")?;
    // One at a time: nodes that join a network at the same moment can stall each other for over a minute.
    for (service, flags, balancer) in
        [("web", "-p 8080:80", IN_INGRESS), ("api", "--network shop", IN_BALANCER)]
    {
        swarm.create(service, &format!("--mode global --constraint node.labels.{service}==yes {flags}"))?;
        for node in &swarm.nodes {
            eventually(|| {
                swarm.docker(&format!("node update --label-add {service}=yes {}", node.host().name))
            })?;
            node.container(service)?;
            enable_forwarding(node, balancer)?;
        }
    }
    swarm.await_everywhere(8080, &WEB)?;
    await_served_by_swarm(&swarm, true)?;
    let caller = swarm.nodes[1].inside("api")?;
    let address = (swarm.virtual_address("api", "shop")?, 80).into();
    await_tasks(&API, || Ok(request(&caller, address)?.0))?;
    Ok((swarm, caller, address))
}

/// Through Swarm's routing mesh, tasks see a source address of the ingress network. Through Selvedge they do not.
fn await_served_by_swarm(swarm: &Swarm, expected: bool) -> Result<()> {
    swarm.nodes.iter().try_for_each(|node| {
        eventually(|| {
            let (_, seen) = request(&swarm.client.namespace, node.port(8080))?;
            let name = &node.host().name;
            ensure!(seen.starts_with("10.0.0.") == expected, "through {name}, a task sees {seen}");
            Ok(())
        })
    })
}

fn take_over(env: TestEnv) -> Result<()> {
    let (mut swarm, caller, address) = working_swarm(env)?;
    swarm.docker("node promote node1")?;
    eventually(|| swarm.nodes[1].run("docker node ls"))?;

    let load =
        load(&swarm, 0..2).client(&caller.clone(), address, move || request(&caller, address).map(drop));
    swarm.start_agents(LEASE)?;
    await_served_by_swarm(&swarm, false)?;
    for node in &mut swarm.nodes {
        node.stop_agent("KILL")?;
    }
    await_served_by_swarm(&swarm, true)?;
    swarm.start_agents(LEASE)?;
    await_served_by_swarm(&swarm, false)?;

    cut_raft(&swarm, true)?;
    await_served_by_swarm(&swarm, true)?;
    cut_raft(&swarm, false)?;
    await_served_by_swarm(&swarm, false)?;

    swarm.nodes[1].stop_agent("TERM")?;
    swarm.nodes[1].run("selvedge uninstall")?;
    await_served_by_swarm(&swarm, true)?;
    load.finish()
}

fn encrypted_ingress(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    swarm.nodes[0].run("echo y | docker network rm ingress")?;
    eventually(|| swarm.docker("network create -d overlay --ingress --opt encrypted secret"))?;
    eventually(|| swarm.create(MARKER, "--constraint node.hostname==node1 -p 8080:80"))?;
    swarm.nodes[1].container(MARKER)?;
    swarm.start_agents(LEASE)?;
    swarm.nodes[0].await_status("WireGuard to 1 of 1 peer")?;
    swarm.nodes[0].await_status("1 of 1 port")?;

    // The responses to a client on the switch would show the marker, so the node calls its own port.
    let (entry, port) = (swarm.nodes[0].host(), swarm.nodes[0].port(8080));
    let call = || {
        eventually(|| {
            let (task, seen) = request(&entry.namespace, port)?;
            ensure!(task.starts_with(MARKER) && !seen.starts_with("10.0."), "{task} sees {seen}");
            Ok(())
        })
    };
    ensure!(!is_on_the_wire(call)?);
    Ok(())
}

fn switch_encryption(env: TestEnv) -> Result<()> {
    let mut swarm = swarm(env, 2, "nft")?;
    swarm.docker("swarm update --dispatcher-heartbeat 10m")?;
    swarm.create(MARKER, "--constraint node.hostname==node1 -p 8080:80")?;
    swarm.nodes[1].container(MARKER)?;
    swarm.start_agents("")?;
    await_served_by_swarm(&swarm, false)?;
    let (hosts, port) =
        (Vec::from_iter(swarm.nodes.iter().map(|node| node.host().clone())), swarm.nodes[0].port(8080));
    // The responses to a client on the switch would show the marker, so the node calls its own port.
    let entry = hosts[0].namespace.clone();
    let load = Load::default().client(&hosts[0].namespace, port, move || request(&entry, port).map(drop));
    for (flags, lanes) in [("--encryption wireguard", "selvedge1 wg-selvedge"), ("", "selvedge0")] {
        for node in &mut swarm.nodes {
            node.stop_agent("TERM")?;
            node.start_agent(flags)?;
            node.await_status("1 of 1 port")?;
        }
        await_lanes(&hosts, lanes)?;
        ensure!(is_on_the_wire(|| Ok(request(&hosts[0].namespace, port).map(drop)?))? == flags.is_empty());
    }
    load.finish()
}

fn stale_state(env: TestEnv) -> Result<()> {
    let (mut swarm, caller, address) = working_swarm(env)?;
    let worker = &swarm.nodes[1];
    let port = swarm.nodes[1].port(8080);

    let doctor = |flags: &str, code, words: &[&str]| {
        CommandOutput::with_shell(|line| worker.run(line), &format!("selvedge doctor --watch 0s {flags}"))?
            .expect(code, words)
    };
    eventually(|| doctor("", 0, &["a backend with weight for each service", "Swarm's overlays"]))?;

    // Adds a second owner of the port, whose mark has no IPVS service.
    let stale_rule = "PREROUTING -p tcp --dport 8080 -j MARK --set-mark 9999";
    worker.run(&format!("{IN_INGRESS} iptables -w -t mangle -A {stale_rule}"))?;
    ensure!(request(&swarm.client.namespace, port).is_err(), "the stale rule does not break Swarm's mesh");

    // Adds a backend as a stopped task would leave it, still with weight.
    let table = || worker.run(&format!("{IN_BALANCER} ipvsadm -Sn"));
    let backend = table()?.lines().find(|line| line.starts_with("-a")).context("no backend")?.to_owned();
    let mark = backend.split(' ').nth(2).context("no mark")?;
    let stale_backend = format!("-a -f {mark} -r 10.0.1.200:0 -m -w 1");
    worker.run(&format!("{IN_BALANCER} ipvsadm {stale_backend}"))?;
    ensure!(
        (0..3).any(|_| request(&caller, address).is_err()),
        "the stale backend does not break Swarm's mesh"
    );

    let words = [
        "has 2 marks; the later, 0x270f (9999), wins; IPVS has no service for it",
        "leads to 10.0.1.200, which no task of api has",
        "2 findings",
    ];
    doctor("", 1, &words)?;
    for form in ["-ln", "-Sn"] {
        let listings = format!(
            "docker network inspect -v shop; {IN_BALANCER} sh -c 'iptables -w -t mangle -nvL; ipvsadm {form}'"
        );
        CommandOutput::with_shell(|line| worker.run(line), &format!("({listings}) | selvedge doctor -"))?
            .expect(1, &words[1..2])?;
    }
    let findings = doctor("-o json", 1, &[])?;

    swarm.start_agents(LEASE)?;
    await_port(&swarm.client, port, &WEB)?;
    await_tasks(&API, || Ok(request(&caller, address)?.0))?;
    swarm.nodes[1].run(&format!("{IN_INGRESS} iptables -w -t mangle -C {stale_rule}"))?;
    let left = swarm.nodes[1].run(&format!("{IN_BALANCER} ipvsadm -Sn"))?;
    ensure!(left.contains(&stale_backend), "the stale backend is gone:\n{left}");

    findings.run_fixes(|line| swarm.nodes[1].run(line))?;
    CommandOutput::with_shell(|line| swarm.nodes[1].run(line), "selvedge doctor --watch 0s")?
        .expect(0, &["healthy"])
        .map(drop)
}

fn lost_backend(env: TestEnv) -> Result<()> {
    let (swarm, _, address) = working_swarm(env)?;
    let manager = &swarm.nodes[0];
    let doctor = |code, words: &[&str]| {
        let run =
            || CommandOutput::with_shell(|line| manager.run(line), "selvedge doctor --watch 0s -o json");
        eventually(|| run()?.expect(code, words))
    };
    doctor(0, &[])?;
    manager.run(&format!(
        "{IN_BALANCER} ipvsadm -Sn | grep -m1 '^-a' | cut -d' ' -f2-5 | xargs {IN_BALANCER} ipvsadm -d"
    ))?;
    doctor(1, &["does not lead to 1 task of api"])?.run_fixes(|line| manager.run(line))?;
    // The update has replaced each node's only task, and with it the load balancer.
    enable_forwarding(&swarm.nodes[1], IN_BALANCER)?;
    manager.run(&format!("{IN_BALANCER} sysctl -w net.ipv4.ip_forward=0"))?;
    doctor(1, &["does not forward IPv4"])?.run_fixes(|line| manager.run(line))?;
    doctor(0, &[])?;
    let caller = manager.inside("api")?;
    await_tasks(&API, || Ok(request(&caller, address)?.0))
}

fn esp_is_named(env: TestEnv) -> Result<()> {
    let swarm = swarm(env, 2, "nft")?;
    swarm.docker("network create -d overlay --opt encrypted vault")?;
    swarm.create("web", "--mode global --network vault")?;
    let worker = &swarm.nodes[1];
    worker.container("web")?;
    enable_forwarding(worker, IN_BALANCER)?;
    let doctor = |code, words: &[&str]| {
        let run = || CommandOutput::with_shell(|line| worker.run(line), "selvedge doctor --watch 0s");
        eventually(|| run()?.expect(code, words)).map(drop)
    };
    doctor(0, &["Swarm's overlays", "healthy"])?;
    worker.run("iptables -I INPUT -p esp -j DROP")?;
    doctor(1, &["network vault does not reach", "let ESP (IP protocol 50) and UDP port 4789 through"])
}
