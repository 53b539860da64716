//! A machine with dockerd, and perhaps an agent.

use std::{fs, net::SocketAddr, path::PathBuf, time::Instant};

use anyhow::{Context, Result, ensure};
use selvedge_lab::{Daemon, Host, Namespace, eventually};
use selvedge_swarm::Engine;
use serde_json::Value;
use tokio::runtime::Builder;

use crate::Machine;

const LOG: &str = "dockerd.log";

pub struct Node {
    machine: Machine,
    agent: Option<Daemon>,
}

impl Node {
    pub(super) fn start(host: &Host, iptables: &str) -> Result<Self> {
        let init = format!(
            "for tool in iptables iptables-save iptables-restore; do
                 ln -sf /usr/sbin/xtables-{iptables}-multi /etc/alternatives/$tool
             done
             mkfifo /run/again
             while true; do
                 dockerd --storage-driver overlay2 --default-ulimit nofile=1024:1024 & wait $!
                 touch /run/ended
                 cat /run/again
             done"
        );
        Ok(Self { machine: Machine::start(host, &[&"sh", &"-c", &init], LOG)?, agent: None })
    }

    pub(super) fn await_docker(&self) -> Result<()> {
        // Until then, `docker` might not be on the node's own /run.
        eventually(|| {
            let log = fs::read_to_string(self.host().path(LOG))?;
            log.contains("API listen on").then_some(()).context("dockerd has not started")
        })?;
        eventually(|| self.run("docker version")).map(drop)
    }

    pub fn stop_docker(&self, signal: &str) -> Result<()> {
        self.run(&format!("kill -{signal} $(cat /run/docker.pid)"))?;
        eventually(|| self.run("rm /run/ended")).map(drop)
    }

    pub fn start_docker(&self) -> Result<()> {
        self.run("true >/run/again")?;
        self.await_docker()
    }

    pub fn host(&self) -> &Host {
        &self.machine.host
    }

    pub(super) fn file(&self, path: &str) -> Result<PathBuf> {
        self.machine.file(path)
    }

    pub fn port(&self, port: u16) -> SocketAddr {
        (self.host().addresses[0], port).into()
    }

    pub fn run(&self, line: &str) -> Result<String> {
        let mut shell = self.machine.shell(line)?;
        shell.env("DOCKER_HOST", "unix:///run/docker.sock").env_remove("DOCKER_CONTEXT");
        let printed = self.host().namespace.run(&mut shell, b"");
        Ok(printed.with_context(|| format!("`{line}` on {}", self.host().name))?.trim().into())
    }

    /// Returns the id of a service's one container here, once it runs.
    pub fn container(&self, service: &str) -> Result<String> {
        eventually(|| {
            let id = self.run(&format!("docker ps -q -f label=com.docker.swarm.service.name={service}"))?;
            ensure!(
                id.lines().count() == 1,
                "{service} has these containers on {}: {id:?}",
                self.host().name
            );
            Ok(id)
        })
    }

    /// The network namespace of that container.
    pub fn inside(&self, service: &str) -> Result<Namespace> {
        let id = self.container(service)?;
        let path = self.run(&format!("docker inspect -f '{{{{.NetworkSettings.SandboxKey}}}}' {id}"))?;
        // From outside, the link at /var/run would lead to this machine's own /run.
        Namespace::open(self.file(path.trim_start_matches("/var"))?)
    }

    /// The task that answers a container of this node.
    pub fn ask_from(&self, container: &str, to: &str) -> Result<String> {
        let line = format!("docker exec {container} busybox timeout 5 wget -q -O - http://{to}/cgi-bin/who");
        Ok(self.run(&line)?.split(' ').next().unwrap_or_default().into())
    }

    /// Returns when the request was sent, which the `docker` command would blur.
    pub fn scale(&self, service: &str, replicas: usize) -> Result<Instant> {
        let (engine, path) = (Engine::new(self.file("/run/docker.sock")?), format!("/services/{service}"));
        Builder::new_current_thread().enable_all().build()?.block_on(async {
            let mut found: Value = engine.get(&path).await?;
            found["Spec"]["Mode"]["Replicated"]["Replicas"] = replicas.into();
            let (path, asked) =
                (format!("{path}/update?version={}", found["Version"]["Index"]), Instant::now());
            engine.post(&path, found["Spec"].take()).await.map(|()| asked)
        })
    }

    pub fn start_agent(&mut self, flags: &str) -> Result<()> {
        let line = format!("echo $$ >/run/agent.pid; exec selvedge agent --swarm {flags}");
        self.agent = Some(Daemon::start(&self.machine.host, &mut self.machine.shell(&line)?, "log")?);
        Ok(())
    }

    pub fn stop_agent(&mut self, signal: &str) -> Result<()> {
        self.run(&format!("kill -{signal} $(cat /run/agent.pid)"))?;
        self.agent.take().context("no agent runs")?.await_end().map(drop)
    }

    /// The node's part of `selvedge status`.
    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_str::<Value>(&self.run("selvedge status -o json")?)?["node"].take())
    }

    pub fn await_status(&self, words: &str) -> Result<()> {
        eventually(|| {
            let said = self.run("selvedge status 2>&1; true")?;
            let flat = said.split_whitespace().collect::<Vec<_>>().join(" ");
            ensure!(flat.contains(words), "status on {} does not say {words:?}:\n{said}", self.host().name);
            Ok(())
        })
    }
}
