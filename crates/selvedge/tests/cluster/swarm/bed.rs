//! A Swarm of real dockerds.

use std::{collections::BTreeSet, fs, io, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use selvedge_lab::{Daemon, Host, Lab, Namespace, eventually};
use selvedge_model::Family::V4;

use crate::{
    Ground, PROGRAM,
    kubernetes::http_get,
    load::Load,
    machine::{Machine, file},
};

/// The first node is the manager.
pub struct Swarm {
    pub nodes: Vec<Node>,
    pub client: Host,
    pub image: String,
    _lab: Lab,
}

pub struct Node {
    pub machine: Machine,
    agent: Option<Daemon>,
}

impl Swarm {
    /// `iptables` is the variant that Docker uses: `nft` or `legacy`.
    pub fn new(ground: Ground, size: usize, iptables: &str) -> Result<Self> {
        let mut lab = Lab::new(ground.sandbox, ground.layout, PROGRAM.as_ref(), &[V4])?;
        let client = lab.add_host("client")?;
        let files = client.path("image.tar");
        fs::write(
            &files,
            client.namespace.output(client.command("bash").arg(file("swarm/image.sh")), b"")?.stdout,
        )?;

        let init = format!(
            "for tool in iptables iptables-save iptables-restore; do
                 ln -sf /usr/sbin/xtables-{iptables}-multi /etc/alternatives/$tool
             done
             dockerd --storage-driver overlay2 --default-ulimit nofile=1024:1024 & wait"
        );
        let start = |host: Host| {
            let machine = Machine::start(&host, &[&"sh", &"-c", &init], "dockerd.log")?;
            Ok(Node { machine, agent: None })
        };
        let nodes: Vec<_> =
            (0..size).map(|number| start(lab.add_host(&format!("node{number}"))?)).collect::<Result<_>>()?;
        for node in &nodes {
            // Until then, `docker` would not be on the node's own /run.
            eventually(|| {
                let log = fs::read_to_string(node.host().path("dockerd.log"))?;
                log.contains("API listen on").then_some(()).context("dockerd has not started")
            })?;
        }
        // An import is stamped with its time, so one node's image is copied to give all the same id.
        let image = nodes[0].run(&format!("docker import {}", files.display()))?;
        nodes[0].run(&format!("docker save -o {} {image}", files.display()))?;
        let manager = nodes[0].host().addresses[0];
        nodes[0].run(&format!("docker swarm init --advertise-addr {manager}"))?;
        let token = nodes[0].run("docker swarm join-token -q worker")?;
        for node in &nodes[1..] {
            node.run(&format!(
                "docker load -i {} && docker swarm join --token {token} {manager}",
                files.display()
            ))?;
        }
        Ok(Self { nodes, client, image, _lab: lab })
    }

    /// Runs `docker` on the manager.
    pub fn docker(&self, line: &str) -> Result<String> {
        self.nodes[0].run(&format!("docker {line}"))
    }

    /// Its tasks call themselves `NAME.NODE`.
    pub fn create(&self, name: &str, flags: &str) -> Result<()> {
        let hostname = format!("--hostname '{name}.{{{{.Node.Hostname}}}}'");
        let image = &self.image;
        self.docker(&format!(
            "service create -d --no-resolve-image --name {name} {hostname} {flags} {image} serve"
        ))
        .map(drop)
    }

    /// The client keeps calling a port through every node.
    pub fn load(&self, port: u16) -> Load {
        self.nodes.iter().map(|node| node.port(port)).fold(Load::default(), |load, to| {
            let from = self.client.namespace.clone();
            load.client(&self.client.namespace, to, move || ask(&from, to).map(drop))
        })
    }

    /// Returns the id of a service's container on a node, once it runs.
    pub fn container(&self, node: usize, service: &str) -> Result<String> {
        eventually(|| {
            let id = self.nodes[node]
                .run(&format!("docker ps -q -f label=com.docker.swarm.service.name={service}"))?;
            ensure!(id.lines().count() == 1, "{service} has these containers on node{node}: {id:?}");
            Ok(id)
        })
    }
}

impl Node {
    pub fn host(&self) -> &Host {
        &self.machine.host
    }

    pub fn port(&self, port: u16) -> SocketAddr {
        (self.host().addresses[0], port).into()
    }

    pub fn run(&self, line: &str) -> Result<String> {
        let mut shell = self.machine.shell(line)?;
        let printed = self
            .host()
            .namespace
            .run(shell.env("DOCKER_HOST", "unix:///run/docker.sock").env_remove("DOCKER_CONTEXT"), b"");
        Ok(printed.with_context(|| format!("`{line}` on {}", self.host().name))?.trim().into())
    }

    /// The task that answers a container of this node.
    pub fn ask_from(&self, container: &str, to: &str) -> Result<String> {
        let line = format!("docker exec {container} busybox timeout 5 wget -q -O - http://{to}/cgi-bin/who");
        Ok(self.run(&line)?.split(' ').next().unwrap_or_default().into())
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

    pub fn await_status(&self, words: &str) -> Result<()> {
        eventually(|| {
            let said = self.run("selvedge status 2>&1; true")?;
            let flat = said.split_whitespace().collect::<Vec<_>>().join(" ");
            ensure!(flat.contains(words), "status does not say {words:?}:\n{said}");
            Ok(())
        })
    }
}

/// The task that answers, and the address that it sees.
pub fn ask(from: &Namespace, to: SocketAddr) -> io::Result<(String, String)> {
    let (_, body) = http_get(from, to, "/cgi-bin/who")?;
    let (task, client) =
        body.trim().split_once(' ').ok_or_else(|| io::Error::other(format!("{body:?} is no answer")))?;
    Ok((task.into(), client.into()))
}

/// Waits until 24 questions in a row are answered, by all of `tasks` and no other.
pub fn await_tasks(tasks: &[&str], ask: impl Fn() -> Result<String>) -> Result<()> {
    eventually(|| {
        let found = (0..24).map(|_| ask()).collect::<Result<BTreeSet<_>>>()?;
        ensure!(found.iter().eq(tasks), "{found:?} answer, not {tasks:?}");
        Ok(())
    })
}

pub fn await_port(from: &Host, to: SocketAddr, tasks: &[&str]) -> Result<()> {
    await_tasks(tasks, || Ok(ask(&from.namespace, to)?.0))
        .map_err(|why| why.context(format!("{} to {to}", from.name)))
}
