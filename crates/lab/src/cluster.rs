//! The lab itself: its hosts, and the server and agents on them.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::symlink,
    path::Path,
    process::ExitStatus,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::Signal;
use selvedge_model::Family;
use selvedge_netlink::MODULES;

use crate::{Host, Layout, Namespace, Sandbox, daemon::Daemon, switch::Switch};

/// The host that the server runs on.
pub const SERVER: &str = "server";

pub struct Lab {
    sandbox: Sandbox,
    layout: Layout,
    switch: Switch,
    hosts: BTreeMap<String, Host>,
    /// By the name of their host.
    daemons: BTreeMap<String, Daemon>,
}

impl Lab {
    /// Each host gets an address in each family of `underlay`, and the cluster uses the first family. The lab starts
    /// with one host, the [`SERVER`], on which nothing runs yet.
    pub fn new(sandbox: Sandbox, layout: Layout, program: &Path, underlay: &[Family]) -> Result<Self> {
        fs::create_dir_all(layout.0.join("bin"))?;
        symlink(program, layout.program())?;
        let switch = Switch::new(underlay.into())?;
        let mut lab = Self { sandbox, layout, switch, hosts: BTreeMap::new(), daemons: BTreeMap::new() };
        lab.add_host(SERVER)?;
        Ok(lab)
    }

    pub fn sandbox(&self) -> Sandbox {
        self.sandbox
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.hosts.values()
    }

    pub fn server(&self) -> &Host {
        &self.hosts[SERVER]
    }

    pub fn add_host(&mut self, name: &str) -> Result<Host> {
        let namespace = Namespace::new(self.sandbox)?;
        let addresses = self.switch.plug(name, &namespace)?;
        let host = Host::new(name, addresses, namespace, self.layout.clone())?;
        self.hosts.insert(name.into(), host.clone());
        Ok(host)
    }

    pub fn set_connected(&mut self, host: &Host, connected: bool) -> Result<()> {
        self.switch.set_connected(&host.name, connected)
    }

    /// Returns when the server has printed its join command.
    pub fn start_server(&mut self, flags: &[&str]) -> Result<()> {
        self.start_server_on(&self.server().clone(), flags)
    }

    /// Like [`start_server`](Self::start_server), for an additional server on another host.
    pub fn start_server_on(&mut self, host: &Host, flags: &[&str]) -> Result<()> {
        let address = host.addresses[0].to_string();
        let arguments = [&["server", "--advertise", &address], flags].concat();
        let mut daemon = Daemon::start(host, host.command(self.layout.program()).args(arguments), "log")?;
        let printed =
            |log: &str| log.contains("--token").then_some(Ok(())).context("no join command was printed");
        daemon.await_ready(printed).context("the server did not start")?;
        self.daemons.insert(host.name.clone(), daemon);
        Ok(())
    }

    /// Starts an agent without waiting for it. See [`await_agent`](Self::await_agent).
    pub fn start_agent(&mut self, host: &Host, flags: &[&str]) -> Result<()> {
        ensure!(!self.daemons.contains_key(&host.name), "a daemon is already running on {}", host.name);
        let address = self.server().addresses[0].to_string();
        let token = fs::read_to_string(self.server().path("state/token"))?;
        let arguments = [&["agent", "--server", &address], flags].concat();
        let mut command = host.command(self.layout.program());
        command.args(arguments).env("SELVEDGE_TOKEN", token.trim());
        self.daemons.insert(host.name.clone(), Daemon::start(host, &mut command, "log")?);
        Ok(())
    }

    /// Waits until the agent accepts workloads.
    pub fn await_agent(&mut self, host: &Host) -> Result<()> {
        let mut first_error = None;
        let is_ready = |log: &str| {
            if log.contains("ready for workloads") {
                return Ok(Ok(()));
            }
            // An agent retries forever if the kernel lacks a feature. The lab gives up after five seconds of errors.
            let failing =
                log.contains(" ERROR node ").then(|| first_error.get_or_insert_with(Instant::now).elapsed());
            ensure!(failing > Some(Duration::from_secs(5)), "the agent is not ready");
            Ok(Err(anyhow!("cannot configure the kernel. Without root, try `sudo modprobe -a {MODULES}`")))
        };
        self.daemon(host)?
            .await_ready(is_ready)
            .with_context(|| format!("the agent on {} did not start", host.name))
    }

    pub fn signal(&mut self, host: &Host, signal: Signal) -> Result<()> {
        self.daemon(host)?.signal(signal)
    }

    /// Waits for the host's server or agent to exit.
    pub fn await_end(&mut self, host: &Host) -> Result<ExitStatus> {
        let status = self.daemon(host)?.await_end()?;
        self.daemons.remove(&host.name);
        Ok(status)
    }

    /// The host's server or agent.
    pub fn daemon(&mut self, host: &Host) -> Result<&mut Daemon> {
        self.daemons.get_mut(&host.name).with_context(|| format!("no daemon is running on {}", host.name))
    }
}
