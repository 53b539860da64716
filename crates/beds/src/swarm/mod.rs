//! A Swarm of real dockerds.

mod fake_worker;
mod node;

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, Result, ensure};
use selvedge_lab::{Host, Lab, Namespace, eventually};

pub use self::fake_worker::FakeWorker;
pub use crate::Node;
use crate::{http_get, image};

pub struct Swarm {
    /// The first is the manager, and the others are workers.
    pub nodes: Vec<Node>,
    pub client: Host,
    pub image: String,
    /// The node on which [`docker`](Self::docker) runs.
    pub manager: usize,
    pub lab: Lab,
}

impl Swarm {
    /// `iptables` is the variant that Docker uses: `nft` or `legacy`.
    pub fn new(mut lab: Lab, size: usize, iptables: &str) -> Result<Self> {
        let client = lab.add_host("client")?;
        let files = image(&client, "")?;
        let start =
            |number| Node::start(&lab.add_host(&format!("node{number}"))?, "docker", iptables, "--swarm");
        let nodes: Vec<_> = (0..size).map(start).collect::<Result<_>>()?;
        for node in &nodes {
            node.await_runtime()?;
        }
        // An imported image's id depends on the time, so the first node's image is copied to give all nodes the same
        // id.
        let image = nodes[0].run(&format!("docker import {}", files.display()))?;
        nodes[0].run(&format!("docker save -o {} {image}", files.display()))?;
        let manager = nodes[0].host().addresses[0];
        nodes[0].run(&format!("docker swarm init --advertise-addr {manager}"))?;
        let token = nodes[0].run("docker swarm join-token -q worker")?;
        for node in &nodes[1..] {
            node.run(&format!("docker load -i {}", files.display()))?;
            node.run(&format!("docker swarm join --token {token} {manager}"))?;
        }
        Ok(Self { nodes, client, image, manager: 0, lab })
    }

    /// Adds a host that is not part of the Swarm.
    pub fn add_host(&mut self, name: &str) -> Result<Host> {
        self.lab.add_host(name)
    }

    pub fn docker(&self, line: &str) -> Result<String> {
        self.nodes[self.manager].run(&format!("docker {line}"))
    }

    /// Creates a service whose tasks have the hostname `NAME.NODE`.
    pub fn create(&self, name: &str, flags: &str) -> Result<()> {
        let hostname = format!("--hostname '{name}.{{{{.Node.Hostname}}}}'");
        let image = &self.image;
        self.docker(&format!(
            "service create -d --no-resolve-image --name {name} {hostname} {flags} {image} serve"
        ))
        .map(drop)
    }

    pub fn update(&self, name: &str, flags: &str) -> Result<()> {
        // Swarm rejects an update that races with its own write to the service, so the update is retried.
        eventually(|| self.docker(&format!("service update -d --no-resolve-image {flags} {name}"))).map(drop)
    }

    pub fn virtual_address(&self, service: &str, network: &str) -> Result<IpAddr> {
        let id = self.docker(&format!("network inspect -f '{{{{.Id}}}}' {network}"))?;
        let each = "{{range .Endpoint.VirtualIPs}}{{println .NetworkID .Addr}}{{end}}";
        let all = self.docker(&format!("service inspect -f '{each}' {service}"))?;
        let address = all.lines().find_map(|line| line.strip_prefix(&id)?.trim().split('/').next());
        Ok(address.with_context(|| format!("{service} is not on {network}"))?.parse()?)
    }

    pub fn start_agents(&mut self, flags: &str) -> Result<()> {
        self.nodes.iter_mut().try_for_each(|node| node.start_agent(flags))
    }

    /// Waits until the client reaches all of `tasks`, and no other, through every node.
    pub fn await_everywhere(&self, port: u16, tasks: &[&str]) -> Result<()> {
        self.nodes.iter().try_for_each(|node| await_port(&self.client, node.port(port), tasks))
    }
}

/// Sends an HTTP request. Returns the task that responded and the source address that it saw.
pub fn request(from: &Namespace, to: SocketAddr) -> io::Result<(String, String)> {
    let (_, body) = http_get(from, to, "/cgi-bin/who")?;
    let (task, client) =
        body.trim().split_once(' ').ok_or_else(|| io::Error::other(format!("invalid response {body:?}")))?;
    Ok((task.into(), client.into()))
}

/// Waits until 24 requests in a row succeed, and reach all of `tasks` and no other.
pub fn await_tasks(tasks: &[&str], request: impl Fn() -> Result<String>) -> Result<()> {
    eventually(|| {
        let found = (0..24).map(|_| request()).collect::<Result<BTreeSet<_>>>()?;
        ensure!(found.iter().eq(tasks), "{found:?} responded, not {tasks:?}");
        Ok(())
    })
}

pub fn await_port(from: &Host, to: SocketAddr, tasks: &[&str]) -> Result<()> {
    await_tasks(tasks, || Ok(request(&from.namespace, to)?.0))
        .map_err(|error| error.context(format!("{} to {to}", from.name)))
}
