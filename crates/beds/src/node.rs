//! A machine with dockerd or Podman, and optionally an agent.

use std::{fs, net::SocketAddr, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use selvedge_lab::{Daemon, Host, Namespace, eventually};
use serde_json::Value;

use crate::{Machine, script};

const LOG: &str = "runtime.log";

pub struct Node {
    /// `docker` or `podman`.
    pub program: &'static str,
    machine: Machine,
    /// The flags with which the agent joins its cluster.
    join_flags: String,
    agent: Option<Daemon>,
}

impl Node {
    /// Starts the node without waiting for it. `runtime` and `iptables` are passed to `node.sh`.
    pub(crate) fn start(host: &Host, runtime: &str, iptables: &str, join_flags: &str) -> Result<Self> {
        let machine = Machine::start(host, &[&"bash", &script("node.sh"), &runtime, &iptables], LOG)?;
        let program = if runtime == "docker" { "docker" } else { "podman" };
        Ok(Self { program, machine, join_flags: join_flags.into(), agent: None })
    }

    pub(crate) fn await_runtime(&self) -> Result<()> {
        // Until node.sh has logged this line, a command could see the real machine's /run.
        eventually(|| {
            let log = fs::read_to_string(self.host().path(LOG))?;
            log.contains("the node is set up").then_some(()).context("the node has not started")
        })?;
        eventually(|| self.run(&format!("{} version", self.program.replace("podman", "podman --remote"))))
            .map(drop)
    }

    pub fn stop_docker(&self, signal: &str) -> Result<()> {
        self.run(&format!("kill -{signal} $(cat /run/docker.pid)"))?;
        eventually(|| self.run("rm /run/ended")).map(drop)
    }

    pub fn start_docker(&self) -> Result<()> {
        self.run("true >/run/again")?;
        self.await_runtime()
    }

    pub fn host(&self) -> &Host {
        &self.machine.host
    }

    pub fn file(&self, path: &str) -> Result<PathBuf> {
        self.machine.file(path)
    }

    pub fn port(&self, port: u16) -> SocketAddr {
        (self.host().addresses[0], port).into()
    }

    fn shell(&self, line: &str) -> Result<Command> {
        let mut shell = self.machine.shell(line)?;
        let variables: Vec<_> = shell.get_envs().map(|(name, _)| name.to_owned()).collect();
        for name in variables.iter().filter(|name| name.to_string_lossy().starts_with("SELVEDGE_")) {
            shell.env_remove(name);
        }
        shell.env("DOCKER_HOST", "unix:///run/docker.sock").env_remove("DOCKER_CONTEXT");
        Ok(shell)
    }

    /// Runs a shell command on the node, where Selvedge uses its default paths.
    pub fn run(&self, line: &str) -> Result<String> {
        let mut shell = self.shell(line)?;
        let printed = self.host().namespace.run(&mut shell, b"");
        Ok(printed.with_context(|| format!("`{line}` on {}", self.host().name))?.trim().into())
    }

    /// A container's network namespace.
    pub fn namespace_of(&self, container: &str) -> Result<Namespace> {
        let path = self
            .run(&format!("{} inspect -f '{{{{.NetworkSettings.SandboxKey}}}}' {container}", self.program))?;
        // Seen from outside, the symbolic link /var/run would lead to the real machine's /run.
        Namespace::open(self.file(path.trim_start_matches("/var"))?)
    }

    /// Sends an HTTP request from a container of this node, and returns the name of the container that responded.
    pub fn request_from(&self, container: &str, to: &str) -> Result<String> {
        let line = format!(
            "{} exec {container} busybox timeout 5 wget -q -O - http://{to}/cgi-bin/who",
            self.program
        );
        Ok(self.run(&line)?.split(' ').next().unwrap_or_default().into())
    }

    pub fn start_agent(&mut self, flags: &str) -> Result<()> {
        let line = format!("echo $$ >/run/agent.pid; exec selvedge agent {} {flags}", self.join_flags);
        self.agent = Some(Daemon::start(&self.machine.host, &mut self.shell(&line)?, "log")?);
        Ok(())
    }

    pub fn stop_agent(&mut self, signal: &str) -> Result<()> {
        self.run(&format!("kill -{signal} $(cat /run/agent.pid)"))?;
        self.agent.take().context("no agent is running")?.await_end().map(drop)
    }

    /// The node's part of `selvedge status`.
    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_str::<Value>(&self.run("selvedge status -o json")?)?["node"].take())
    }

    pub fn await_status(&self, text: &str) -> Result<()> {
        eventually(|| {
            let output = self.run("selvedge status 2>&1; true")?;
            let flat = output.split_whitespace().collect::<Vec<_>>().join(" ");
            ensure!(
                flat.contains(text),
                "status on {} does not contain {text:?}:\n{output}",
                self.host().name
            );
            Ok(())
        })
    }
}
