//! Published ports obey the host's input firewall.

pub mod frontends;
mod reader;

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_lab::{Host, Workload, eventually};
use selvedge_model::Protocol::{Tcp, Udp};
use serde_json::json;

use crate::{
    Test, TestEnv,
    bed::{Bed, Caller, DUAL, NO_REPLY_TIMEOUT, PORTS, Setup, at, status},
    diagnosis::CommandOutput,
    list,
};

pub fn tests() -> Vec<Test> {
    let own = list![
        a_closed_port_opens_with_the_printed_nft_command["nft"],
        a_closed_port_opens_with_the_printed_iptables_commands["iptables-nft", "iptables-legacy"],
        a_port_stays_closed_across_restarts_and_reloads["nft"],
        a_rule_that_is_not_understood_affects_only_its_own_ports["nft"],
        bans_apply_without_any_command_of_selvedge["iptables-legacy", "ipset", "nft"],
        many_closed_ports_make_few_warnings["nft"],
    ];
    [own, frontends::tests(), reader::tests()].into_iter().flatten().collect()
}

/// The rules that every stateful firewall begins with.
const STATEFUL: &str = "ct state established,related accept; iif lo accept; meta l4proto ipv6-icmp accept";

/// One dual-stack node, with a backend of the service `web`.
struct Fixture {
    bed: Bed,
    node: Host,
    web: Workload,
}

impl Fixture {
    fn new(env: TestEnv) -> Result<Self> {
        let bed = Bed::new(env, Setup { nodes: 1, ..DUAL })?;
        Ok(Self { node: bed.nodes[0].clone(), web: bed.workload(0, "web")?, bed })
    }

    /// Runs a shell line on the node, with a private xtables lock.
    fn shell(&self, line: &str) -> Result<String> {
        self.node
            .shell(&format!("export XTABLES_LOCKFILE={}; {line}", self.node.path("xtables.lock").display()))
    }

    fn load(&self, input_rules: &str) -> Result<()> {
        let chain = format!("chain input {{ type filter hook input priority 0; {input_rules}; }}");
        self.shell(&format!("nft 'flush ruleset; table inet host {{ {chain}; }}'")).map(drop)
    }

    /// Returns everything that `apply` prints, including warnings.
    fn apply(&self, ports: &str, flags: &str) -> Result<String> {
        let line =
            format!("echo 'services: {{web: {{ports: [{ports}]}}}}' | selvedge apply -f - {flags} 2>&1");
        self.bed.server.namespace.run(self.bed.server.command("sh").args(["-c", &line]), b"")
    }

    fn warnings(&self) -> Result<String> {
        let problems = status(&self.node)?["problems"].take();
        let messages =
            problems.as_array().into_iter().flatten().filter_map(|problem| problem["message"].as_str());
        Ok(Vec::from_iter(messages).join("\n"))
    }

    fn both_families(&self, port: u16) -> impl Iterator<Item = SocketAddr> {
        self.node.addresses.iter().map(move |&address| SocketAddr::new(address, port))
    }

    fn await_open(&self, client: &Host, port: u16) -> Result<()> {
        self.both_families(port).try_for_each(|to| eventually(|| call(client, to)))
    }

    /// The calls run concurrently, because each takes [`NO_REPLY_TIMEOUT`].
    fn is_closed(&self, client: &Host, port: u16) -> bool {
        std::thread::scope(|scope| {
            let calls = Vec::from_iter(
                self.both_families(port).map(|to| scope.spawn(move || client.times_out(Tcp, to))),
            );
            calls.into_iter().all(|call| call.join().unwrap())
        })
    }
}

fn call(client: &Host, to: SocketAddr) -> Result<()> {
    client
        .namespace
        .enter(|| selvedge_lab::call(Tcp, to, NO_REPLY_TIMEOUT))
        .map(drop)
        .with_context(|| to.to_string())
}

/// Runs the commands at the end of each warning.
fn run_printed(text: &str, shell: impl Fn(&str) -> Result<String>) -> Result<()> {
    let commands =
        |line| ["to open: ", "through: "].into_iter().find_map(|words| str::split_once(line, words));
    let lines = Vec::from_iter(text.lines().filter_map(commands));
    ensure!(!lines.is_empty(), "there is no command in:\n{text}");
    lines.into_iter().try_for_each(|(_, line)| shell(line).map(drop))
}

fn has(text: &str, words: &str) -> Result<()> {
    ensure!(text.contains(words), "{words:?} is not in:\n{text}");
    Ok(())
}

fn a_closed_port_opens_with_the_printed_nft_command(env: TestEnv) -> Result<()> {
    let fixture = Fixture::new(env)?;
    let (Bed { client, server, .. }, node) = (&fixture.bed, &fixture.node);
    fixture.load(&format!("{STATEFUL}; ip saddr {} tcp dport 8100 accept; reject", client.addresses[0]))?;
    let ports = r#""8000-8002:80", "8053:53/udp", "8100:80""#;
    let closes =
        "chain input of table inet host closes ports 8000-8002/tcp, 8053/udp, 8100/tcp; to open: nft ";
    eventually(|| has(&fixture.apply(ports, "")?, closes))?;
    has(&fixture.apply(ports, "--wait")?, closes)?;
    has(&fixture.bed.selvedge("status")?, closes)?;
    ensure!(fixture.is_closed(client, 8001) && client.times_out(Udp, at(&node.addresses, 8053)));

    // The rule for one client applies. Paths to the service that never pass the input hook stay open.
    client.tcp(at(&node.addresses, 8100))?;
    ensure!(server.times_out(Tcp, at(&node.addresses, 8100)));
    node.tcp(at(&node.addresses, 8001))?;
    fixture.web.tcp((fixture.bed.virtual_address("web", selvedge_model::Family::V4)?, 80))?;
    let trace = |from: &Host| {
        CommandOutput::on(
            node,
            &format!("selvedge trace {} --from {}", at(&node.addresses, 8100), from.addresses[0]),
        )
    };
    trace(client)?.expect(0, &[])?;
    trace(server)?
        .expect(1, &["chain input of table inet host closes the port to", "tcp dport 8100 accept"])?;

    // Over IPv4 a rule opens the port to one client, which counts as deliberate, so only IPv6 gets a warning.
    has(&fixture.apply(r#""8100:80""#, "--wait")?, "closes port 8100/tcp over IPv6; to open")?;
    run_printed(&fixture.apply(ports, "--wait")?, |line| fixture.shell(line))?;
    fixture.await_open(server, 8002)?;
    eventually(|| {
        Ok(client.namespace.enter(|| selvedge_lab::call(Udp, at(&node.addresses, 8053), NO_REPLY_TIMEOUT))?)
    })?;
    assert_eq!(fixture.warnings()?, "");
    Ok(())
}

fn a_closed_port_opens_with_the_printed_iptables_commands(env: TestEnv) -> Result<()> {
    let fixture = Fixture::new(env)?;
    let client = &fixture.bed.client;
    fixture.shell(
        "for program in iptables-nft ip6tables-nft iptables-legacy ip6tables-legacy; do
           $program -N 'known'; $program -A known -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
           $program -A INPUT -j known; $program -A INPUT -p 58 -j ACCEPT
         done
         iptables-nft -P INPUT DROP; ip6tables-nft -A INPUT -j REJECT
         iptables-legacy -A INPUT -j DROP; ip6tables-legacy -P INPUT DROP",
    )?;
    let printed = eventually(|| {
        let printed = fixture.apply(r#""8000-8002:80""#, "--wait")?;
        has(&printed, "ip6tables-legacy -A INPUT -p tcp --dport 8000:8002 -j ACCEPT").map(|()| printed)
    })?;
    has(&printed, "ip6tables-nft -I INPUT 3 -p tcp")?;
    // Each iptables backend closes the port independently.
    let (legacy, nft): (Vec<_>, Vec<_>) = printed.lines().partition(|line| line.contains("-legacy"));
    run_printed(&nft.join("\n"), |line| fixture.shell(line))?;
    ensure!(!fixture.warnings()?.contains("-nft") && fixture.is_closed(client, 8001));
    run_printed(&legacy.join("\n"), |line| fixture.shell(line))?;
    fixture.await_open(client, 8001)?;
    assert_eq!(fixture.warnings()?, "");
    Ok(())
}

fn a_port_stays_closed_across_restarts_and_reloads(env: TestEnv) -> Result<()> {
    let mut fixture = Fixture::new(env)?;
    let client = fixture.bed.client.clone();
    let node = fixture.node.clone();
    fixture.apply(r#""8000:80", "8001:80""#, "--wait")?;
    fixture.await_open(&client, 8000)?;
    let mut plugin = fixture.bed.plugin(0, "mapped", "")?;
    plugin.configuration["runtimeConfig"] =
        json!({ "portMappings": [{ "hostPort": 8080, "containerPort": 80 }] });
    let _mapped = Workload::start(plugin, &PORTS)?;
    fixture.await_open(&client, 8080)?;
    // The reload also deletes Selvedge's table, so any reply comes from the rebuilt table.
    fixture.load(&format!("policy drop; {STATEFUL}; tcp dport 8001 accept"))?;
    fixture.await_open(&client, 8001)?;
    ensure!(fixture.is_closed(&client, 8000));
    ensure!(fixture.is_closed(&client, 8080), "a CNI host port passes the input firewall");

    fixture.bed.stop(&node, Signal::KILL)?;
    ensure!(fixture.is_closed(&client, 8000));
    fixture.load(&format!("policy drop; {STATEFUL}; tcp dport 8000 accept"))?;
    fixture.bed.start(&node)?;
    fixture.await_open(&client, 8000)?;
    ensure!(fixture.is_closed(&client, 8001));

    fixture.shell("nft 'add table inet host { flags dormant; }'")?;
    fixture.await_open(&client, 8001)
}

fn a_rule_that_is_not_understood_affects_only_its_own_ports(env: TestEnv) -> Result<()> {
    let fixture = Fixture::new(env)?;
    let client = &fixture.bed.client;
    fixture
        .load(&format!("policy drop; {STATEFUL}; meta length 7 drop; tcp dport 8000 meta cpu 9999 accept"))?;
    fixture.apply(r#""8000:80", "8001:80""#, "--wait")?;
    let warnings = fixture.warnings()?;
    has(&warnings, "cannot understand a rule in chain input of table inet host")?;
    has(&warnings, "are served at port 8000/tcp,")?;
    has(&warnings, "closes port 8001/tcp;")?;
    fixture.await_open(client, 8000)?;
    ensure!(fixture.is_closed(client, 8001));
    Ok(())
}

/// This test never runs `status`, because that would make the agent read the rules again.
fn bans_apply_without_any_command_of_selvedge(env: TestEnv) -> Result<()> {
    let fixture = Fixture::new(env)?;
    let Bed { client, server, .. } = &fixture.bed;
    let to = at(&fixture.node.addresses, 8000);
    fixture.apply(r#""8000:80""#, "--wait")?;
    fixture.shell(
        "ipset create banned hash:ip; iptables-legacy -A INPUT -m set --match-set banned src -j DROP
         nft 'table ip bans { set banned { type ipv4_addr; flags timeout; }
                              chain input { type filter hook input priority -1; ip saddr @banned drop; }; }'",
    )?;
    let address = client.addresses[0];
    for (ban, unban) in [
        (format!("ipset add banned {address}"), "ipset flush banned".to_owned()),
        (
            format!("nft add element ip bans banned '{{ {address} timeout 1h }}'"),
            "nft flush set ip bans banned".to_owned(),
        ),
    ] {
        fixture.shell(&ban)?;
        eventually(|| client.times_out(Tcp, to).then_some(()).context("the client is still served"))?;
        server.tcp(to)?;
        fixture.shell(&unban)?;
        eventually(|| call(client, to))?;
    }
    Ok(())
}

fn many_closed_ports_make_few_warnings(env: TestEnv) -> Result<()> {
    let fixture = Fixture::new(env)?;
    fixture.load(&format!("policy drop; {STATEFUL}"))?;
    let services = (0..150).map(|number| format!(r#"s{number}: {{ports: ["{}:80"]}}"#, 9000 + number));
    fixture.bed.apply(&format!("{{{}}}", Vec::from_iter(services).join(", ")))?;
    let warnings = fixture.warnings()?;
    assert_eq!(warnings.lines().count(), 101);
    has(&warnings, "the ports of 50 more services")?;
    has(&fixture.apply(r#""8000:80""#, "--wait")?, "closes port 8000/tcp")
}
