//! A running standalone cluster, and the helpers with which tests drive it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    fs, io,
    net::{IpAddr, SocketAddr},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use selvedge_beds::Etcd;
pub use selvedge_beds::IO_TIMEOUT;
use selvedge_lab::{Connection, Host, Lab, Namespace, Plugin, Response, Workload, eventually};
use selvedge_model::{Family, Protocol};
use serde_json::Value;

use crate::{PROGRAM, TestEnv};

/// How long to wait for a call that should get no reply. Each such test also makes a call that succeeds, to show that
/// the path works.
pub const NO_REPLY_TIMEOUT: Duration = Duration::from_millis(500);

/// What every workload listens on.
pub const PORTS: [(Protocol, u16); 3] = [(Protocol::Tcp, 80), (Protocol::Tcp, 81), (Protocol::Udp, 53)];

#[derive(Clone, Copy)]
pub struct Setup {
    pub nodes: usize,
    pub underlay: &'static [Family],
    pub server: &'static [&'static str],
    pub agent: &'static [&'static str],
}

pub const PLAIN: Setup = Setup { nodes: 2, underlay: &[Family::V4], server: &[], agent: &[] };
pub const DUAL: Setup =
    Setup { underlay: &[Family::V4, Family::V6], server: &["--ip-family", "dual"], ..PLAIN };

pub struct Bed {
    pub lab: Lab,
    pub nodes: Vec<Host>,
    pub client: Host,
    pub server: Host,
    setup: Setup,
    /// The store flags that every server is started with.
    pub store_flags: Vec<String>,
    _etcd: Option<Etcd>,
}

impl Bed {
    pub fn new(env: TestEnv, setup: Setup) -> Result<Self> {
        Self::running(PROGRAM.as_ref(), env, setup)
    }

    pub fn running(program: &Path, env: TestEnv, setup: Setup) -> Result<Self> {
        let mut lab = Lab::new(env.sandbox, env.layout, program, setup.underlay)?;
        let etcd = env.has_etcd.then(|| Etcd::start(&[lab.server().clone()], &[])).transpose()?;
        let store_flags = etcd.iter().flat_map(Etcd::store_flags).collect();
        let client = lab.add_host("client")?;
        let server = lab.server().clone();
        let mut bed = Self { lab, nodes: Vec::new(), client, server, setup, store_flags, _etcd: etcd };
        bed.start_server_on(&bed.server.clone())?;
        for _ in 0..setup.nodes {
            bed.add_node()?;
        }
        bed.await_sync()?;
        Ok(bed)
    }

    pub fn add_node(&mut self) -> Result<Host> {
        let mut names = (self.nodes.len()..).map(|number| format!("node{number}"));
        let name = names.find(|name| self.lab.hosts().all(|host| host.name != *name)).unwrap_or_default();
        let node = self.lab.add_host(&name)?;
        self.nodes.push(node.clone());
        self.start(&node)?;
        Ok(node)
    }

    /// Starts the server or an agent.
    pub fn start(&mut self, host: &Host) -> Result<()> {
        if host.name == self.server.name {
            return self.start_server_on(host);
        }
        self.lab.start_agent(host, self.setup.agent)?;
        self.lab.await_agent(host)
    }

    pub fn start_server_on(&mut self, host: &Host) -> Result<()> {
        let flags = self.setup.server.iter().copied().chain(self.store_flags.iter().map(String::as_str));
        self.lab.start_server_on(host, &Vec::from_iter(flags))
    }

    pub fn stop(&mut self, host: &Host, signal: Signal) -> Result<()> {
        self.lab.signal(host, signal)?;
        let status = self.lab.await_end(host)?;
        ensure!(signal == Signal::KILL || status.success(), "{} ended with {status}", host.name);
        Ok(())
    }

    pub fn restart(&mut self, host: &Host, signal: Signal) -> Result<()> {
        self.stop(host, signal)?;
        self.start(host)
    }

    /// Runs a `selvedge` command as the administrator, on the server's host.
    pub fn selvedge(&self, line: &str) -> Result<String> {
        self.server.selvedge(line.split_whitespace(), b"")
    }

    pub fn get(&self, what: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.selvedge(&format!("get {what} -o json"))?)?)
    }

    /// Applies a services file. `services` is the YAML under `services:`, in one line or indented.
    pub fn apply_with(&self, services: &str, flags: &str) -> Result<String> {
        let arguments = ["apply", "-f", "-"].into_iter().chain(flags.split_whitespace());
        self.server.selvedge(arguments, format!("services:\n  {services}").as_bytes())
    }

    pub fn apply(&self, services: &str) -> Result<()> {
        self.apply_with(services, "--wait").map(drop)
    }

    /// Waits until every node has programmed the server's current state.
    pub fn await_sync(&self) -> Result<()> {
        self.apply("{}")
    }

    pub fn virtual_address(&self, service: &str, family: Family) -> Result<IpAddr> {
        let addresses: Vec<IpAddr> = serde_json::from_value(
            self.get(&format!("services {service}"))?["services"][service]["addresses"].take(),
        )?;
        family.pick(&addresses).context("it has no such address")
    }

    pub fn plugin(&self, node: usize, name: &str, arguments: &str) -> Result<Plugin> {
        Ok(Plugin {
            arguments: arguments.into(),
            ..Plugin::new(self.lab.sandbox(), &self.nodes[node], name)?
        })
    }

    /// Starts a workload, and waits until every node knows it. It is a backend of the service named by the part of
    /// `name` before the first `-`.
    pub fn workload(&self, node: usize, name: &str) -> Result<Workload> {
        let service = name.split('-').next().unwrap_or(name);
        self.attach(self.plugin(node, name, &format!("SELVEDGE_SERVICE={service}"))?)
    }

    /// Like [`plugin`](Self::plugin), for a backend of the service `name` on a network other than the default.
    pub fn plugin_on(&self, network: &str, node: usize, name: &str) -> Result<Plugin> {
        let mut plugin = self.plugin(node, name, &format!("SELVEDGE_SERVICE={name}"))?;
        plugin.configuration["network"] = network.into();
        Ok(plugin)
    }

    pub fn attach(&self, plugin: Plugin) -> Result<Workload> {
        self.await_known(Workload::start(plugin, &PORTS)?)
    }

    /// Waits until every node knows the workload.
    pub fn await_known(&self, workload: Workload) -> Result<Workload> {
        eventually(|| self.get(&format!("workloads {}", workload.name())))?;
        self.await_sync()?;
        Ok(workload)
    }

    pub fn remove(&self, workload: Workload) -> Result<()> {
        let name = workload.name().to_owned();
        workload.stop()?;
        self.await_removed(&name)
    }

    pub fn await_removed(&self, name: &str) -> Result<()> {
        eventually(|| fails_with(self.get(&format!("workloads {name}")), "there is no workload"))?;
        self.await_sync()
    }
}

/// The status that the host's agent reports.
pub fn status(host: &Host) -> Result<Value> {
    Ok(serde_json::to_value(selvedge_api::client::status(&host.path("run"))?)?)
}

pub fn log(host: &Host) -> String {
    fs::read_to_string(host.path("log")).unwrap_or_default()
}

/// Succeeds if `result` is an error whose message contains `words`.
pub fn fails_with<T: Debug>(result: Result<T>, words: &str) -> Result<()> {
    let text = result.map_err(|error| format!("{error:#}"));
    ensure!(
        text.as_ref().is_err_and(|text| text.contains(words)),
        "expected an error with {words:?}, got {text:?}"
    );
    Ok(())
}

pub fn names<const N: usize>(names: [&str; N]) -> BTreeSet<String> {
    names.map(String::from).into()
}

/// A host, workload or namespace from which a test makes calls.
pub trait Caller {
    fn netns(&self) -> &Namespace;

    fn connect(
        &self,
        protocol: Protocol,
        from: Option<SocketAddr>,
        to: impl Into<SocketAddr>,
    ) -> io::Result<Connection> {
        let to = to.into();
        self.netns().enter(|| Connection::open(protocol, from, to, IO_TIMEOUT))
    }

    fn call(&self, protocol: Protocol, to: impl Into<SocketAddr>) -> Result<Response> {
        let to = to.into();
        self.connect(protocol, None, to)
            .and_then(|mut connection| connection.round_trip())
            .with_context(|| format!("{to}/{protocol}"))
    }

    fn tcp(&self, to: impl Into<SocketAddr>) -> Result<Response> {
        self.call(Protocol::Tcp, to)
    }

    /// How often each backend answered.
    fn count_responses(&self, to: impl Into<SocketAddr>, calls: usize) -> Result<BTreeMap<String, usize>> {
        let to = to.into();
        let mut counts = BTreeMap::new();
        self.netns().enter(|| {
            for _ in 0..calls {
                let answer =
                    selvedge_lab::call(Protocol::Tcp, to, IO_TIMEOUT).with_context(|| to.to_string())?;
                *counts.entry(answer.name).or_default() += 1;
            }
            Ok(counts)
        })
    }

    /// The names of the backends that reply. With 60 calls, one of three equal backends is missed once in 10¹⁰ runs.
    fn responders(&self, to: impl Into<SocketAddr>) -> Result<BTreeSet<String>> {
        Ok(self.count_responses(to, 60)?.into_keys().collect())
    }

    fn is_refused(&self, protocol: Protocol, to: impl Into<SocketAddr>) -> bool {
        let called = self.connect(protocol, None, to).and_then(|mut connection| connection.round_trip());
        called.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    }

    fn times_out(&self, protocol: Protocol, to: impl Into<SocketAddr>) -> bool {
        let to = to.into();
        let called = self.netns().enter(|| selvedge_lab::call(protocol, to, NO_REPLY_TIMEOUT));
        called.is_err_and(|error| matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock))
    }

    /// Waits until a call succeeds, and the backend sees it come from `source`.
    fn await_seen_as(&self, to: impl Into<SocketAddr>, source: IpAddr) -> Result<()> {
        let to = to.into();
        eventually(|| {
            let seen = self.netns().enter(|| selvedge_lab::call(Protocol::Tcp, to, NO_REPLY_TIMEOUT))?.client;
            ensure!(seen == source, "it sees {seen}");
            Ok(())
        })
        .with_context(|| format!("{to} should see {source}"))
    }

    fn shell(&self, line: &str) -> Result<String> {
        selvedge_beds::shell(self.netns(), line)
    }

    /// Reads a file of this namespace's `/proc/net`.
    fn proc_net(&self, name: &str) -> Result<String> {
        Ok(self.netns().enter(|| fs::read_to_string(format!("/proc/thread-self/net/{name}")))?)
    }

    /// One of the counters that `nstat` shows, such as `Tcp` `OutRsts`.
    fn counter(&self, group: &str, name: &str) -> Result<u64> {
        let text = self.proc_net("snmp")? + &self.proc_net("netstat")?;
        let mut lines =
            text.lines().filter(|line| line.starts_with(&format!("{group}:"))).map(str::split_whitespace);
        let (names, values) = lines.next().zip(lines.next()).context("no such group")?;
        Ok(names.zip(values).find(|(found, _)| *found == name).context("no such counter")?.1.parse()?)
    }
}

impl Caller for Namespace {
    fn netns(&self) -> &Namespace {
        self
    }
}

impl Caller for Host {
    fn netns(&self) -> &Namespace {
        &self.namespace
    }
}

impl Caller for Workload {
    fn netns(&self) -> &Namespace {
        self.namespace()
    }
}

impl Caller for Plugin {
    fn netns(&self) -> &Namespace {
        &self.namespace
    }
}

/// The first address of a host or a workload, with a port.
pub fn at(addresses: &[IpAddr], port: u16) -> SocketAddr {
    SocketAddr::new(addresses[0], port)
}

pub fn localhost(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

/// Runs `work` so that the sockets that it opens belong to user `uid`.
pub fn as_user<T: Send>(uid: u32, work: impl FnOnce() -> T + Send) -> T {
    let switched = || {
        // SAFETY: the call takes no pointer, and changes only this thread.
        unsafe { libc::setfsuid(uid) };
        work()
    };
    std::thread::scope(|scope| scope.spawn(switched).join().unwrap())
}

/// An agent saves its published ports in the background, which `--wait` does not cover.
pub fn await_saved_ports(node: &Host, words: &str) -> Result<()> {
    eventually(|| {
        ensure!(fs::read_to_string(node.path("state/ports.json"))?.contains(words), "{words} is not saved");
        Ok(())
    })
}
