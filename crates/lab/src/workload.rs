//! Plays the container runtime: calls the CNI plugin that an agent installed, as its configuration says.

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
    /// What goes to the plugin's standard input.
    pub configuration: Value,
}

impl Plugin {
    /// Makes the container's namespace. As a runtime does, it takes the node's first configuration.
    pub fn new(sandbox: Sandbox, node: &Host, container: &str) -> Result<Self> {
        let files = fs::read_dir(node.path("cni"))?.flatten().map(|entry| entry.path());
        let first = files.filter(|path| path.extension().is_some_and(|end| end == "conflist")).min();
        let list: Value =
            serde_json::from_slice(&fs::read(first.context("the node has no CNI configuration")?)?)?;
        let newest = list["cniVersions"].as_array().and_then(|all| all.last()).unwrap_or(&list["cniVersion"]);
        let mut configuration = list["plugins"][0].clone();
        (configuration["name"], configuration["cniVersion"]) = (list["name"].clone(), newest.clone());
        let (node, namespace) = (node.clone(), Namespace::new(sandbox)?);
        Ok(Self {
            node,
            container: container.into(),
            interface: "eth0".into(),
            namespace,
            arguments: String::new(),
            configuration,
        })
    }

    /// The inner error is the plugin's own.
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

    /// A call that must succeed.
    pub fn run(&self, command: &str) -> Result<Value> {
        self.call(command)?
            .map_err(|error| anyhow!("CNI {command} of {} failed: {}", self.container, error["msg"]))
    }
}

/// Dropping it is a container's death with no word to the plugin.
pub struct Workload {
    pub plugin: Plugin,
    pub addresses: Vec<IpAddr>,
    responder: Responder,
}

impl Workload {
    /// It listens before it is attached, because from then on it is a backend.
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

    /// As a runtime does it: first the process ends, then the plugin is told.
    pub fn stop(self) -> Result<()> {
        drop(self.responder);
        self.plugin.run("DEL").map(drop)
    }
}
