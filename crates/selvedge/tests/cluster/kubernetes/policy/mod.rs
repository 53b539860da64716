//! Network policy, with real packets.

mod generated;
mod lifecycle;
mod operation;
mod paths;

use std::{net::SocketAddr, thread};

use anyhow::{Result, ensure};
use selvedge_beds::kubernetes::policy::{app, network_policy, pod};
use selvedge_lab::{Namespace, Plugin, Workload, eventually, has_sctp};
use selvedge_model::Protocol::{self, Sctp, Tcp};
use serde_json::{Value, json};

use super::bed::Cluster;
use crate::{
    Test,
    bed::{Caller, PORTS, at},
};

pub fn tests() -> Vec<Test> {
    [generated::tests(), paths::tests(), lifecycle::tests(), operation::tests()]
        .into_iter()
        .flatten()
        .collect()
}

/// Pods in the default namespace, each with its name as the label `app`.
impl Cluster {
    fn scheduled(&self, node: usize, name: &str, app: &str) -> Result<Plugin> {
        let pod = pod("default", name, &self.nodes[node].name, json!({ "app": app }), 80);
        self.api.schedule(&pod, self.plugin(node, name)?)
    }

    /// Attaches a pod, and reports its addresses as the kubelet does later.
    fn run(&self, plugin: Plugin) -> Result<Workload> {
        let ports = Vec::from_iter(PORTS.into_iter().chain(has_sctp().then_some((Sctp, 80))));
        let pod = Workload::start(plugin, &ports)?;
        self.api.report_pod("default", pod.name(), "Running", &pod.addresses)?;
        Ok(pod)
    }

    pub(super) fn app(&self, node: usize, name: &str) -> Result<Workload> {
        self.run(self.scheduled(node, name, name)?)
    }

    pub(super) fn restrict(&self, name: &str, spec: Value) -> Result<()> {
        self.api.put(&network_policy("default", name, spec))
    }
}

/// `db` on the second node accepts only `web`, which is on the first. No other pod accepts anything.
struct Shop {
    db: Workload,
    web: Workload,
    /// On the first node.
    other: Workload,
    /// On the second node.
    near: Workload,
}

impl Shop {
    fn start(cluster: &Cluster) -> Result<Self> {
        cluster.api.add_namespace("default", json!({}))?;
        let mut db = cluster.scheduled(1, "db", "db")?;
        db.configuration["runtimeConfig"] =
            json!({ "portMappings": [{ "hostPort": 8080, "containerPort": 80 }] });
        Ok(Self {
            db: cluster.run(db)?,
            web: cluster.app(0, "web")?,
            other: cluster.app(0, "other")?,
            near: cluster.app(1, "near")?,
        })
    }

    fn restrict(&self, cluster: &Cluster) -> Result<()> {
        cluster.restrict("db", db_accepts(json!([{ "podSelector": app("web") }])))?;
        cluster.restrict("default-deny", json!({ "podSelector": {} }))
    }

    fn restricted(cluster: &Cluster) -> Result<Self> {
        let shop = Self::start(cluster)?;
        shop.restrict(cluster)?;
        shop.await_restricted()?;
        Ok(shop)
    }

    fn db(&self) -> SocketAddr {
        at(&self.db.addresses, 80)
    }

    fn calls(&self) -> [Call; 4] {
        let web = at(&self.web.addresses, 80);
        [
            allowed(&self.web, self.db()),
            denied(&self.other, self.db()),
            denied(&self.near, self.db()),
            denied(&self.other, web),
        ]
    }

    fn await_restricted(&self) -> Result<()> {
        eventually(|| check(self.calls()))
    }
}

fn db_accepts(peers: Value) -> Value {
    json!({ "podSelector": app("db"), "ingress": [{ "from": peers }] })
}

#[derive(Clone)]
struct Call {
    from: Namespace,
    protocol: Protocol,
    to: SocketAddr,
    is_allowed: bool,
    /// The line of the test that expects it.
    line: u32,
}

#[track_caller]
fn allowed(from: &impl Caller, to: impl Into<SocketAddr>) -> Call {
    let line = std::panic::Location::caller().line();
    Call { from: from.netns().clone(), protocol: Tcp, to: to.into(), is_allowed: true, line }
}

#[track_caller]
fn denied(from: &impl Caller, to: impl Into<SocketAddr>) -> Call {
    Call { is_allowed: false, ..allowed(from, to) }
}

impl Call {
    fn over(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }
}

/// Makes all calls at once. A denied call must get no response at all.
fn check(calls: impl IntoIterator<Item = Call>) -> Result<()> {
    let make = |Call { from, protocol, to, is_allowed, line }| {
        let is_right =
            if is_allowed { from.call(protocol, to).is_ok() } else { from.times_out(protocol, to) };
        let verdict = if is_allowed { "allowed" } else { "denied" };
        (!is_right)
            .then(|| format!("line {line}: {to}/{protocol} from {} is not {verdict}", from.path().display()))
    };
    let threads = Vec::from_iter(calls.into_iter().map(|call| thread::spawn(move || make(call))));
    let wrong = Vec::from_iter(threads.into_iter().filter_map(|thread| thread.join().unwrap()));
    ensure!(wrong.is_empty(), "{} calls are wrong: {:#?}", wrong.len(), &wrong[..wrong.len().min(10)]);
    Ok(())
}

/// Waits until a call is answered, without waiting for a retransmission if it is not yet.
fn await_allowed(from: &impl Caller, to: SocketAddr) -> Result<()> {
    eventually(|| {
        Ok(from.netns().enter(|| selvedge_lab::call(Tcp, to, crate::bed::NO_REPLY_TIMEOUT)).map(drop)?)
    })
}
