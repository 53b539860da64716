//! Measures a real server and one real agent, by the size of a service and of the cluster.

use std::{
    fs,
    net::IpAddr,
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_beds::shell;
use selvedge_files::Stored;
use selvedge_lab::{DEADLINE, Host, Lab, Plugin, Workload};
use selvedge_model::{ServiceName, ServiceSpec};
use selvedge_netlink::nftables::Nftables;
use selvedge_protocol::{
    Client, Credentials,
    call::{Apply, Await},
};
use tokio::runtime::Runtime;

use crate::{
    farm::{Farm, PORT, backend, spare},
    report::{Report, Sample, figure, heading, milliseconds},
    usage::Usage,
};

pub type Declared = (ServiceName, ServiceSpec);

pub struct Standalone {
    pub lab: Lab,
    farm: Farm,
    pub node: Host,
    /// The source of the test connections.
    pub caller: Workload,
    runtime: Runtime,
    client: Client,
}

pub fn service(name: &str, backends: impl IntoIterator<Item = IpAddr>) -> Result<Declared> {
    let backends =
        backends.into_iter().map(|address| address.to_string().parse()).collect::<Result<_, _>>()?;
    let ports = vec![PORT.to_string().parse()?];
    Ok((ServiceName::new(name), ServiceSpec { ports, backends, ..ServiceSpec::default() }))
}

/// The service with this number. It has nine backends of its own, plus `last`.
pub fn numbered(number: usize, last: IpAddr) -> Result<Declared> {
    service(&format!("s{number}"), (10 * number..10 * number + 9).map(backend).chain([last]))
}

fn add_node(lab: &mut Lab, farm: &Farm) -> Result<(Host, Workload)> {
    let node = lab.add_host(&format!("host{}", lab.hosts().count()))?;
    farm.route_from(&node)?;
    lab.start_agent(&node, &[])?;
    lab.await_agent(&node)?;
    let caller = Workload::start(Plugin::new(lab.sandbox(), &node, &format!("on-{}", node.name))?, &[])?;
    Ok((node, caller))
}

fn stop(lab: &mut Lab, host: &Host) -> Result<()> {
    lab.signal(host, Signal::TERM)?;
    lab.await_end(host).map(drop)
}

impl Standalone {
    pub fn new(mut lab: Lab, farm: Farm) -> Result<Self> {
        // For more than 65,000 services.
        lab.start_server(&["--service-range", "10.48.0.0/14"])?;
        let (node, caller) = add_node(&mut lab, &farm)?;
        let credentials =
            Credentials::load(&lab.server().path("state/admin.json"))?.context("no credentials")?;
        let runtime = Runtime::new()?;
        let client =
            lab.server().namespace.enter(|| anyhow::Ok(runtime.block_on(Client::connect(&credentials))?))?;
        Ok(Self { lab, farm, node, caller, runtime, client })
    }

    /// Stops the cluster, and returns the lab ready for another one.
    pub fn stop(mut self) -> Result<Lab> {
        let server = self.lab.server().clone();
        stop(&mut self.lab, &self.node)?;
        stop(&mut self.lab, &server)?;
        self.node.selvedge(["uninstall"], b"")?;
        // All namespaces share the kernel's conntrack hash table, and a conntrack dump walks all of it.
        for host in self.lab.hosts() {
            shell(&host.namespace, "conntrack --flush")?;
        }
        fs::remove_dir_all(server.path("state"))?;
        Ok(self.lab)
    }

    /// Returns the virtual address of the first service.
    pub fn apply(&self, services: impl Into<Vec<Declared>>, wait: bool) -> Result<IpAddr> {
        self.runtime.block_on(async {
            let applied = self.client.call(Apply { services: services.into(), dry_run: false }).await?;
            let start = Instant::now();
            while wait && self.client.call(Await { position: applied.position }).await?.applied == 0 {
                ensure!(start.elapsed() < DEADLINE, "the agent does not catch up");
            }
            Ok(applied.services[0].addresses[0])
        })
    }

    /// Creates services with ten backends each. Returns the virtual address of the first.
    pub fn declare(&self, numbers: Range<usize>) -> Result<IpAddr> {
        let all = numbers.map(|number| numbered(number, backend(10 * number + 9)));
        self.apply(all.collect::<Result<Vec<_>>>()?, true)
    }

    pub fn await_backend(&self, to: IpAddr, backend: IpAddr) -> Result<()> {
        self.farm.await_backend(self.caller.namespace(), (to, PORT).into(), |found| found == backend)
    }

    /// Replaces a service's only backend. Returns the milliseconds until a connection reaches the new one.
    pub fn change(&self, round: usize) -> Result<f64> {
        let start = Instant::now();
        self.await_backend(self.apply([service("changing", [spare(round)])?], false)?, spare(round))?;
        Ok(milliseconds(start))
    }

    pub fn agent(&mut self) -> Result<Usage> {
        Usage::of(self.lab.daemon(&self.node)?)
    }

    pub fn by_backends(&mut self, _: &mut Report) -> Result<()> {
        heading("By the size of a service", &["backends", "a connection, µs", "relative to no service"]);
        let sizes = [1, 2, 16, 100, 5000];
        let services =
            sizes.map(|size| self.apply([service(&format!("size{size}"), (0..size).map(backend))?], true));
        let targets = [Ok(backend(0))].into_iter().chain(services).collect::<Result<Vec<_>>>()?;
        let times =
            Sample::take_in_turn(41, &targets, |&to| self.farm.time_connection(self.caller.namespace(), to))?;
        for (size, time) in sizes.iter().zip(&times[1..]) {
            println!("| {size} | {time} | {:.2} |", time.median() / times[0].median());
        }
        Ok(())
    }

    /// Compares a node with 10 services to one with 10,000. The first node's agent is stopped before the cluster grows,
    /// so its table keeps the 10.
    pub fn first_packet(&mut self, report: &mut Report) -> Result<()> {
        let to = self.declare(0..10)?;
        stop(&mut self.lab, &self.node)?;
        let (node, caller) = add_node(&mut self.lab, &self.farm)?;
        self.node = node;
        let few = std::mem::replace(&mut self.caller, caller);
        self.declare(10..10_000)?;
        let callers = [&few, &self.caller];
        let times =
            Sample::take_in_turn(101, &callers, |from| self.farm.time_connection(from.namespace(), to))?;
        heading("The first packet", &["services", "a connection, µs"]);
        println!("| 10 | {} |\n| 10000 | {} |", times[0], times[1]);
        report.limit(
            "a connection, with 10,000 services against 10",
            times[1].median() / times[0].median(),
            1.1,
        );
        Ok(())
    }

    pub fn repairs(&mut self, _: &mut Report) -> Result<()> {
        heading("Repairs", &["another program changes a", "median, ms", "slowest, ms"]);
        let own = self.caller.addresses[0];
        let link = "$(ls /proc/sys/net/ipv4/conf | grep ^slv-)";
        for (what, damage) in [
            ("route", format!("ip route del {own}")),
            ("neighbour", format!("ip neighbour replace {own} lladdr 02:00:00:00:00:01 dev {link}")),
            ("link", format!("ip link set {link} down")),
            ("sysctl", "echo 0 >/proc/sys/net/ipv4/ip_forward".into()),
        ] {
            // Sysctls are polled, so the changes are spread over the polling interval.
            let times = Sample::take(15, |round| {
                thread::sleep(Duration::from_millis(50 * round as u64));
                self.repair(&damage)
            })?;
            println!("| {what} | {:.0} | {:.0} |", times.median(), times.quantile(1.0));
        }
        Ok(())
    }

    pub fn by_services(&mut self, report: &mut Report) -> Result<()> {
        const CHANGES: usize = 2000;
        let columns = [
            "services",
            "one change, ms",
            "agent's CPU for it, µs",
            "of which in the kernel, %",
            "start, ms",
            "after a flush, ms",
            "peak memory, MiB",
            "idle, %",
        ];
        heading("By the size of the cluster", &columns);
        let mut declared = 0;
        let mut rows = Vec::new();
        for count in [100, 1000, 10_000, 100_000] {
            // The service that changes brings the total to `count`.
            self.declare(std::mem::replace(&mut declared, count - 1)..count - 1)?;
            let flush = Sample::take(3, |_| self.repair("nft flush ruleset"))?;
            let start = Sample::take(3, |_| self.start())?;
            let agent = self.agent()?;
            agent.await_idle()?;
            let memory = agent.peak_memory()?;
            let (idle, writes) = self.idle(&agent)?;

            let (cpu, before) = (agent.cpu()?, agent.times()?);
            let change = Sample::take(CHANGES, |round| self.change(round + 1))?;
            let (cpu, after) = ((agent.cpu()? - cpu) * 1e3 / CHANGES as f64, agent.times()?);
            let [own, kernel] = [0, 1].map(|side| after[side] - before[side]);
            let share = kernel / (own + kernel);
            let [percent, peak, load] = [100.0 * share, memory, idle].map(figure);
            println!("| {count} | {change} | {cpu:.0} | {percent} | {start} | {flush} | {peak} | {load} |");
            rows.push([cpu * (1.0 - share), start.median(), memory, idle, writes]);
        }
        let [few, _, tenth, all] = rows[..] else { unreachable!() };
        report.limit(
            "the agent's own time for a change, with 10,000 services against 100",
            tenth[0] / few[0],
            2.0,
        );
        report.limit("start, with 100,000 services against 10,000", all[1] / tenth[1], 10.0);
        report.limit("memory, with 100,000 services against 10,000", all[2] / tenth[2], 10.0);
        report.limit("idle with 100,000 services, % of a core", all[3], 0.5);
        report.limit("idle with 100,000 services, writes to nftables", all[4], 0.0);
        Ok(())
    }

    /// Returns the agent's load, and how many transactions nftables saw.
    fn idle(&self, agent: &Usage) -> Result<(f64, f64)> {
        let mut nftables = self.node.namespace.enter(Nftables::open)?;
        let before = nftables.generation()?;
        Ok((agent.load(Duration::from_secs(5))?, (nftables.generation()? - before).into()))
    }

    /// Returns the milliseconds from the start of the `damage` command to the first successful connection after it
    /// exits. `nft` exits some time after its change takes effect.
    fn repair(&self, damage: &str) -> Result<f64> {
        let to = self.apply([service("changing", [spare(0)])?], true)?;
        let start = Instant::now();
        shell(&self.node.namespace, damage)?;
        self.await_backend(to, spare(0)).map(|()| milliseconds(start))
    }

    /// Returns the milliseconds from the agent's start, with no table and no cache, to the first successful connection.
    fn start(&mut self) -> Result<f64> {
        let to = self.apply([service("changing", [spare(0)])?], true)?;
        stop(&mut self.lab, &self.node)?;
        shell(&self.node.namespace, "nft flush ruleset")?;
        fs::remove_file(self.node.path("state/cluster.cache"))?;
        let start = Instant::now();
        self.lab.start_agent(&self.node, &[])?;
        self.await_backend(to, spare(0)).map(|()| milliseconds(start))
    }
}
