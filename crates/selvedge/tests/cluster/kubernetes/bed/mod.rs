//! A Kubernetes cluster with no kubelets: tests write its Nodes and slices, and attach its pods.

pub mod kubelet;

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::atomic::{AtomicU16, Ordering::Relaxed},
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
pub use selvedge_beds::{
    http_get,
    kubernetes::{control_plane, flannel, kube_proxy, objects},
};
use selvedge_lab::{Daemon, Host, Lab, Plugin, Responder, Workload, eventually};
use selvedge_model::{
    Family::{self, V4, V6},
    Protocol::Tcp,
};
use serde_json::{Value, json};

use self::{
    control_plane::ControlPlane,
    objects::{cluster_ip, service, slice, subnet, with},
};
use crate::{
    PROGRAM, TestEnv,
    bed::{Caller, NO_REPLY_TIMEOUT, PORTS, status},
};

pub const SINGLE: &[Family] = &[V4];
pub const DUAL: &[Family] = &[V4, V6];

/// The number of the marker service, by which [`Cluster::await_sync`] detects that a change has arrived.
const MARKER: u16 = 2700;

pub struct Cluster {
    pub lab: Lab,
    pub api: ControlPlane,
    pub families: &'static [Family],
    pub nodes: Vec<Host>,
    /// A host outside the cluster. It routes public and cluster addresses to the first node.
    pub client: Host,
    agents: HashMap<String, Daemon>,
    markers: AtomicU16,
    /// A server on the control plane's host, which serves as a backend outside the cluster. It answers as `outside`.
    _outside: Responder,
}

impl Cluster {
    /// Two nodes whose agents are up, and know each other.
    pub fn new(env: TestEnv, families: &'static [Family], flags: &[&str]) -> Result<Self> {
        let mut cluster = Self::without_agents(env, families)?;
        for node in &cluster.nodes.clone() {
            cluster.start_agent(node, flags)?;
        }
        cluster.await_overlay()?;
        Ok(cluster)
    }

    pub fn without_agents(env: TestEnv, families: &'static [Family]) -> Result<Self> {
        let mut lab = Lab::new(env.sandbox, env.layout, PROGRAM.as_ref(), families)?;
        let ranges =
            families.iter().map(|&family| if family == V4 { "10.96.0.0/16" } else { "fd00:96::/112" });
        let api = ControlPlane::start(lab.server(), &Vec::from_iter(ranges).join(","))?;
        api.kubectl("apply -f deploy/kubernetes.yaml", "")?;
        let client = lab.add_host("client")?;
        let _outside = Responder::start(&api.host.namespace, "outside", &PORTS)?;
        let mut cluster = Self {
            lab,
            api,
            families,
            nodes: Vec::new(),
            client,
            agents: HashMap::new(),
            markers: AtomicU16::new(0),
            _outside,
        };
        for index in 0..2 {
            cluster.add_node(&Vec::from_iter(families.iter().map(|&family| subnet(index, family))))?;
        }
        for address in &cluster.nodes[0].addresses {
            let ranges = if address.is_ipv4() {
                "203.0.113.0/24 10.96.0.0/16"
            } else {
                "2001:db8:1::/64 fd00:96::/112"
            };
            cluster
                .client
                .shell(&format!("for range in {ranges}; do ip route add $range via {address}; done"))?;
        }
        Ok(cluster)
    }

    pub fn add_node(&mut self, subnets: &[String]) -> Result<Host> {
        let node = self.lab.add_host(&format!("node{}", self.nodes.len()))?;
        self.api.register(&node, subnets)?;
        self.nodes.push(node.clone());
        Ok(node)
    }

    /// Starts an agent, and waits until it serves.
    pub fn start_agent(&mut self, node: &Host, flags: &[&str]) -> Result<()> {
        let mut agent = self.api.spawn_agent(node, flags)?;
        agent.await_ready(|output| {
            output.contains(" INFO serving ").then_some(Ok(())).context("it does not serve")
        })?;
        self.agents.insert(node.name.clone(), agent);
        Ok(())
    }

    pub fn stop_agent(&mut self, node: &Host) -> Result<()> {
        let mut agent = self.agents.remove(&node.name).context("it has no agent")?;
        agent.signal(Signal::TERM)?;
        ensure!(agent.await_end()?.success(), "the agent failed");
        Ok(())
    }

    pub fn await_overlay(&self) -> Result<()> {
        self.nodes.iter().try_for_each(|node| self.api.await_condition(&node.name, "SelvedgeIsUp").map(drop))
    }

    pub fn plugin(&self, node: usize, name: &str) -> Result<Plugin> {
        Plugin::new(self.lab.sandbox(), &self.nodes[node], name)
    }

    pub fn pod(&self, node: usize, name: &str) -> Result<Workload> {
        Workload::start(self.plugin(node, name)?, &PORTS)
    }

    /// Writes the objects, and waits until the first two nodes serve them.
    pub fn apply(&self, objects: impl IntoIterator<Item = Value>) -> Result<()> {
        self.api.put_all(&Vec::from_iter(objects))?;
        self.await_sync()
    }

    /// Waits until the first two nodes have applied all earlier changes. A watch delivers changes in order, so it is
    /// enough that they serve a new port of a marker service.
    pub fn await_sync(&self) -> Result<()> {
        let port = 1000 + self.markers.fetch_add(1, Relaxed);
        let ports = |number| json!([{ "name": format!("p{port}"), "port": number, "protocol": "TCP" }]);
        self.api.put(&service(
            "marker",
            MARKER,
            self.families,
            json!({ "spec": { "ports": ports(port) } }),
        ))?;
        for (index, &family) in self.families.iter().enumerate() {
            let endpoint = json!({ "addresses": [self.api.host.address(family)] });
            let slice = slice(&format!("marker-{index}"), family, [endpoint]);
            self.api.put(&with(slice, json!({ "ports": ports(80) })))?;
        }
        for (node, &family) in
            self.nodes[..2].iter().flat_map(|node| self.families.iter().map(move |family| (node, family)))
        {
            let marker = (cluster_ip(MARKER, family), port).into();
            let call = || Ok(node.namespace.enter(|| selvedge_lab::call(Tcp, marker, NO_REPLY_TIMEOUT))?);
            eventually(call).with_context(|| format!("{} does not follow the API server", node.name))?;
        }
        Ok(())
    }

    /// Removes the rule of the agents' role that starts with `resource`.
    pub fn revoke(&self, resource: &str) -> Result<()> {
        let role: Value = serde_json::from_str(&self.api.kubectl("get clusterrole selvedge -o json", "")?)?;
        let index =
            role["rules"].as_array().into_iter().flatten().position(|rule| rule["resources"][0] == resource);
        let path = format!("/rules/{}", index.with_context(|| format!("no rule allows {resource}"))?);
        let patch = json!([{ "op": "remove", "path": path }]).to_string();
        self.api.kubectl("patch clusterrole selvedge --type json --patch-file /dev/stdin", &patch).map(drop)
    }
}

/// Waits until `path` is answered with `code`, and returns the body.
pub fn await_http(from: &Host, to: SocketAddr, path: &str, code: u16) -> Result<Value> {
    eventually(|| {
        let (found, body) = http_get(&from.namespace, to, path)?;
        ensure!(found == code, "{to}{path} answers {found}, not {code}: {body}");
        Ok(serde_json::from_str(&body).unwrap_or_default())
    })
}

/// What `selvedge status` prints.
pub fn report(node: &Host) -> Result<String> {
    node.selvedge(["status"], b"")
}

pub fn await_report(node: &Host, words: &str) -> Result<()> {
    eventually(|| {
        let output = report(node)?;
        ensure!(output.contains(words), "{} does not say {words:?}:\n{output}", node.name);
        Ok(())
    })
}

pub fn await_stale(node: &Host, is_stale: bool) -> Result<()> {
    eventually(|| {
        let stale = status(node)?["stale"].take();
        ensure!(stale.is_string() == is_stale, "{} has stale = {stale}", node.name);
        Ok(())
    })
}
