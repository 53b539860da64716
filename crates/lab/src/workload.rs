//! Acts as a container runtime: calls the CNI plugin that an agent installed, with the agent's configuration.

use std::{fs, net::IpAddr};

use anyhow::{Context, Result, anyhow};
use ipnet::IpNet;
use selvedge_model::{Family, Protocol};
use serde_json::Value;

use crate::{Host, Namespace, Responder, Sandbox};

/// One container's calls to the plugin of one node.
#[derive(Clone, Debug)]
pub struct Plugin {
    pub node: Host,
    pub container: String,
    pub interface: String,
    pub namespace: Namespace,
    /// `CNI_ARGS`.
    pub arguments: String,
    /// The plugin's standard input.
    pub configuration: Value,
}

impl Plugin {
    /// Creates the container's namespace. Like a runtime, it uses the node's first CNI configuration in name order.
    pub fn new(sandbox: Sandbox, node: &Host, container: &str) -> Result<Self> {
        let files = fs::read_dir(node.path("cni"))?.flatten().map(|entry| entry.path());
        let first = files.filter(|path| path.extension().is_some_and(|end| end == "conflist")).min();
        let list: Value =
            serde_json::from_slice(&fs::read(first.context("the node has no CNI configuration")?)?)?;
        let newest = list["cniVersions"].as_array().and_then(|all| all.last()).unwrap_or(&list["cniVersion"]);
        let mut configuration = list["plugins"][0].clone();
        configuration["name"] = list["name"].clone();
        configuration["cniVersion"] = newest.clone();
        Ok(Self {
            node: node.clone(),
            container: container.into(),
            interface: "eth0".into(),
            namespace: Namespace::new(sandbox)?,
            arguments: String::new(),
            configuration,
        })
    }

    /// Runs a CNI command. The inner error is the error object that the plugin printed.
    pub fn call(&self, command: &str) -> Result<Result<Value, Value>> {
        let program = self.configuration["type"].as_str().context("the configuration names no plugin")?;
        let mut plugin = self.node.command(self.node.path("bin").join(program));
        plugin
            .env("CNI_COMMAND", command)
            .env("CNI_CONTAINERID", &self.container)
            .env("CNI_IFNAME", &self.interface);
        plugin
            .env("CNI_NETNS", self.namespace.path())
            .env("CNI_ARGS", &self.arguments)
            .env("CNI_PATH", self.node.path("bin"));
        let output = self.node.namespace.output(&mut plugin, &serde_json::to_vec(&self.configuration)?)?;
        let printed =
            if output.stdout.is_empty() { Value::Null } else { serde_json::from_slice(&output.stdout)? };
        Ok(if output.status.success() { Ok(printed) } else { Err(printed) })
    }

    /// Runs a CNI command that must succeed.
    pub fn run(&self, command: &str) -> Result<Value> {
        self.call(command)?
            .map_err(|error| anyhow!("CNI {command} of {} failed: {}", self.container, error["msg"]))
    }
}

/// Dropping a workload models a container that dies without a CNI DEL.
pub struct Workload {
    pub plugin: Plugin,
    pub addresses: Vec<IpAddr>,
    responder: Responder,
}

impl Workload {
    /// The workload listens before CNI ADD, because it can receive connections as soon as it is attached.
    pub fn start(plugin: Plugin, ports: &[(Protocol, u16)]) -> Result<Self> {
        let responder = Responder::start(&plugin.namespace, &plugin.container, ports)?;
        let result = plugin.run("ADD")?;
        let address = |ip: &Value| Some(ip["address"].as_str()?.parse::<IpNet>().ok()?.addr());
        let addresses = result["ips"].as_array().and_then(|ips| ips.iter().map(address).collect());
        Ok(Self { plugin, addresses: addresses.context("the plugin's result has no addresses")?, responder })
    }

    pub fn name(&self) -> &str {
        &self.plugin.container
    }

    pub fn namespace(&self) -> &Namespace {
        &self.plugin.namespace
    }

    pub fn address(&self, family: Family) -> Option<IpAddr> {
        family.pick(&self.addresses)
    }

    /// Stops the workload as a runtime does: the process exits first, and CNI DEL follows.
    pub fn stop(self) -> Result<()> {
        drop(self.responder);
        self.plugin.run("DEL").map(drop)
    }
}
