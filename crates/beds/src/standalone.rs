//! A standalone cluster whose hosts have real runtimes.

use std::fs;

use anyhow::{Result, ensure};
use selvedge_lab::{Host, Lab, eventually};

use crate::{Node, image};

pub struct Hosts {
    /// The nodes are named `host1`, `host2` and so on. Each has an image named `busybox`.
    pub nodes: Vec<Node>,
    pub client: Host,
    pub lab: Lab,
}

impl Hosts {
    /// Each of `runtimes` is passed to `node.sh`. The first host uses `iptables-nft`, and the others `iptables-legacy`.
    pub fn new(mut lab: Lab, server_flags: &[&str], runtimes: &[&str]) -> Result<Self> {
        lab.start_server(server_flags)?;
        let token = fs::read_to_string(lab.server().path("state/token"))?;
        let join_flags = format!("--server {} --token {}", lab.server().addresses[0], token.trim());
        let client = lab.add_host("client")?;
        let start = |(index, runtime): (usize, &&str)| {
            let host = lab.add_host(&format!("host{}", index + 1))?;
            Node::start(&host, runtime, if index == 0 { "nft" } else { "legacy" }, &join_flags)
        };
        let mut nodes: Vec<_> = runtimes.iter().enumerate().map(start).collect::<Result<_>>()?;
        let files = image(&client, "--resolvers")?;
        for node in &mut nodes {
            node.await_runtime()?;
            node.start_agent("")?;
            node.run(&format!(
                "{} import {} docker.io/library/busybox:latest",
                node.program,
                files.display()
            ))?;
        }
        for node in &nodes {
            await_agent(node)?;
        }
        Ok(Self { nodes, client, lab })
    }
}

/// Waits until the node's agent accepts workloads.
pub fn await_agent(node: &Node) -> Result<()> {
    eventually(|| {
        let status = node.status()?;
        ensure!(
            status["stale"].is_null() && status["applied_revision"].is_u64(),
            "the agent's status is {status}"
        );
        Ok(())
    })
}
