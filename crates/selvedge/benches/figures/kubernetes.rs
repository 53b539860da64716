//! One real API server, and nodes that run Selvedge or kube-proxy against it.

use std::{net::IpAddr, ops::Range};

use anyhow::Result;
use rustix::process::Signal;
use selvedge_beds::{
    kubernetes::{
        control_plane::ControlPlane,
        kube_proxy::KubeProxy,
        objects::{self, subnet, with},
    },
    shell,
};
use selvedge_lab::{Daemon, Host, Lab};
use selvedge_model::Family::V4;
use serde_json::{Value, json};

use crate::farm::{Farm, PORT, backend};

pub struct Kubernetes {
    pub lab: Lab,
    pub farm: Farm,
    pub api: ControlPlane,
    nodes: usize,
}

#[derive(Clone, Copy)]
pub enum Proxy {
    Selvedge(&'static [&'static str]),
    /// kube-proxy with this `--proxy-mode`.
    KubeProxy(&'static str),
}

impl Kubernetes {
    pub fn new(lab: Lab, farm: Farm) -> Result<Self> {
        let api = ControlPlane::start(lab.server(), "10.96.0.0/16")?;
        api.kubectl("apply -f deploy/kubernetes.yaml", "")?;
        Ok(Self { lab, farm, api, nodes: 0 })
    }

    pub fn add_node(&mut self) -> Result<Host> {
        let node = self.lab.add_host(&format!("node{}", self.nodes))?;
        self.register(&node)?;
        Ok(node)
    }

    pub fn register(&mut self, node: &Host) -> Result<()> {
        self.api.register(node, &[subnet(self.nodes, V4)])?;
        self.nodes += 1;
        self.farm.route_from(node)
    }

    /// Starts the proxy without waiting for it.
    pub fn start(&self, proxy: Proxy, node: &Host) -> Result<Daemon> {
        match proxy {
            Proxy::Selvedge(flags) => self.api.spawn_agent(node, flags),
            Proxy::KubeProxy(mode) => KubeProxy::start(&self.api, &[V4], node, mode).map(|proxy| proxy.0),
        }
    }

    /// The lab cannot delete a host, so the node's rules and conntrack entries are flushed instead.
    pub fn remove_node(&self, node: &Host, mut daemon: Daemon) -> Result<()> {
        daemon.signal(Signal::KILL)?;
        daemon.await_end()?;
        shell(&node.namespace, "nft flush ruleset && conntrack --flush")?;
        self.api.delete(&format!("nodes/{}", node.name))
    }

    /// Creates Services that each have one EndpointSlice with `size` endpoints.
    pub fn declare(&self, numbers: Range<u16>, size: usize) -> Result<()> {
        for batch in Vec::from_iter(numbers).chunks(200) {
            let both = batch.iter().flat_map(|&number| {
                [service(number, &[PORT]), slice(number, 0, &[PORT], backends_of(number, size))]
            });
            let is_new = |object: &Value| {
                let name = object["metadata"]["name"].as_str().unwrap_or_default();
                object["kind"] != "Service" || self.api.get(&format!("services/{name}")).is_err()
            };
            self.api.put_all(&Vec::from_iter(both.filter(is_new)))?;
        }
        Ok(())
    }
}

pub fn backends_of(service: u16, size: usize) -> impl Iterator<Item = IpAddr> {
    (0..size).map(move |index| backend(usize::from(service) * size + index))
}

/// A Service whose ports all lead to the farm's port.
pub fn service(number: u16, ports: &[u16]) -> Value {
    let ports = Vec::from_iter(ports.iter().map(|port| json!({ "name": format!("p{port}"), "port": port })));
    objects::service(&format!("s{number}"), number, &[V4], json!({ "spec": { "ports": ports } }))
}

/// An EndpointSlice whose endpoints have the fields that Kubernetes' own controller writes.
pub fn slice(service: u16, part: usize, ports: &[u16], backends: impl IntoIterator<Item = IpAddr>) -> Value {
    let endpoints = backends.into_iter().enumerate().map(|(index, address)| {
        json!({
            "addresses": [address],
            "conditions": { "ready": true, "serving": true, "terminating": false },
            "nodeName": format!("worker{}", (usize::from(service) + index) % 500),
            "targetRef": {
                "kind": "Pod",
                "namespace": "default",
                "name": format!("s{service}-{part}-{index}"),
                "uid": format!("{service:08x}-{part:04x}-4000-8000-{index:012x}"),
            },
        })
    });
    let ports = Vec::from_iter(ports.iter().map(|port| json!({ "name": format!("p{port}"), "port": PORT })));
    with(objects::slice(&format!("s{service}-{part}"), V4, endpoints), json!({ "ports": ports }))
}
