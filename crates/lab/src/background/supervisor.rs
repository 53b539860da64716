//! The process that builds a background lab, runs its workloads' servers and keeps its namespaces open.

use std::{collections::BTreeSet, fs, time::Duration};

use anyhow::{Context, Result, ensure};
use selvedge_files::Stored;
use selvedge_model::{Family, Protocol, ServiceName, ServiceSpec};
use selvedge_protocol::{
    Client, Credentials,
    call::{Apply, Await, Call, Read, View},
};

use super::{
    directory::{LabDirectory, Manifest},
    tour::Tour,
};
use crate::{Host, Lab, Plugin, Sandbox, Workload, eventually, sandbox::close_output};

const REPLICAS: usize = 2;
/// Only this many services of a file get workloads and are tested.
pub const MAX_SERVICES: usize = 100;
/// The most ports of one port range that a workload listens on.
const MAX_PORTS: usize = 1000;

pub struct Topology<'a> {
    pub nodes: u16,
    /// The IP families of the underlay.
    pub families: &'a [Family],
    pub server_flags: &'a [&'a str],
    pub agent_flags: &'a [&'a str],
}

pub struct Supervisor {
    /// Owns the hosts' namespaces.
    _lab: Lab,
    tour: Tour,
}

impl Supervisor {
    /// Enters a sandbox and builds the lab in it. The process must not have started a thread yet. If the server
    /// rejects a service, the error is a [`selvedge_protocol::Error`].
    pub fn start(
        directory: &LabDirectory,
        topology: &Topology<'_>,
        services: &[(ServiceName, ServiceSpec)],
    ) -> Result<Self> {
        // In a session of its own, the lab survives the closing of the terminal.
        rustix::process::setsid()?;
        let sandbox = Sandbox::enter()?;
        let mut manifest = Manifest { supervisor: Some(sandbox.pid()), ..Manifest::default() };
        directory.save(&manifest)?;
        let program = std::env::current_exe()?;
        std::env::set_current_dir("/")?;

        let mut lab = Lab::new(sandbox, directory.layout(), &program, topology.families)?;
        let (nodes, client) = start_cluster(&mut lab, topology)?;
        call_server(&lab, Apply { services: services.into(), dry_run: false })?;
        let tested = &services[..services.len().min(MAX_SERVICES)];
        let workloads = start_workloads(&lab, &nodes, tested)?;
        let mut view = await_convergence(&lab, workloads.len())?;

        let mut hosts_file = String::from("127.0.0.1 localhost\n::1 localhost\n");
        for workload in &workloads {
            manifest.namespaces.insert(workload.name().into(), workload.namespace().path().into());
        }
        for host in lab.hosts() {
            manifest.namespaces.insert(host.name.clone(), host.namespace.path().into());
            hosts_file.extend(host.addresses.iter().map(|address| format!("{address} {}\n", host.name)));
        }
        fs::write(directory.hosts_file(), hosts_file)?;
        directory.save(&manifest)?;

        // Unlike the file's, the server's copy of a service has its virtual addresses.
        let services = tested.iter().filter_map(|(name, _)| view.services.remove_entry(name)).collect();
        Ok(Self { _lab: lab, tour: Tour { services, nodes, client, workloads } })
    }

    pub fn tour(&self) -> &Tour {
        &self.tour
    }

    /// Closes this process's output, which lets [`up`](super::up) return, and keeps the lab running until it is killed.
    pub fn detach(self) -> Result<()> {
        close_output()?;
        loop {
            // As PID 1 of the sandbox, this process must reap orphans.
            if rustix::process::wait(rustix::process::WaitOptions::empty()).is_err() {
                std::thread::sleep(Duration::from_secs(60));
            }
        }
    }
}

/// Returns the nodes and the external client.
fn start_cluster(lab: &mut Lab, topology: &Topology<'_>) -> Result<(Vec<Host>, Host)> {
    let nodes = (1..=topology.nodes)
        .map(|number| lab.add_host(&format!("node{number}")))
        .collect::<Result<Vec<_>>>()?;
    let client = lab.add_host("client")?;
    lab.start_server(topology.server_flags)?;
    // The nodes join one at a time, so that they get the same subnets in every lab.
    for node in &nodes {
        lab.start_agent(node, topology.agent_flags)?;
        lab.await_agent(node)?;
    }
    Ok((nodes, client))
}

/// Starts [`REPLICAS`] workloads for each service that has no fixed backends.
fn start_workloads(
    lab: &Lab,
    nodes: &[Host],
    services: &[(ServiceName, ServiceSpec)],
) -> Result<Vec<Workload>> {
    let mut workloads = Vec::new();
    let mut placement = nodes.iter().cycle();
    for (service, spec) in services.iter().filter(|(_, spec)| spec.backends.is_empty()) {
        // Asking loads the kernel's module, so only a service with such a port does.
        let ports =
            spec.ports.iter().filter(|mapping| mapping.protocol != Protocol::Sctp || crate::has_sctp());
        let ports = ports
            .flat_map(|mapping| mapping.target.ports().take(MAX_PORTS).map(|port| (mapping.protocol, port)));
        let ports = Vec::from_iter(ports.collect::<BTreeSet<_>>());
        for (replica, node) in (1..=REPLICAS).zip(&mut placement) {
            let stem: String = service.as_str().chars().take(240).collect();
            let plugin = Plugin::new(lab.sandbox(), node, &format!("{stem}-{replica}"))?;
            workloads.push(Workload::start(
                Plugin { arguments: format!("SELVEDGE_SERVICE={service}"), ..plugin },
                &ports,
            )?);
        }
    }
    Ok(workloads)
}

/// Waits until the server has all workloads and every node has applied the server's state.
fn await_convergence(lab: &Lab, workloads: usize) -> Result<View> {
    eventually(|| {
        let view = call_server(lab, Read { services: None })?;
        ensure!(
            view.workloads.len() == workloads,
            "the server has only {} of {workloads} workloads",
            view.workloads.len()
        );
        let barrier = call_server(lab, Await { position: view.position })?;
        let behind = Vec::from_iter(barrier.pending.iter().chain(&barrier.absent).map(|node| node.as_str()));
        ensure!(behind.is_empty(), "the services were not applied on {}", behind.join(", "));
        Ok(view)
    })
}

fn call_server<C: Call<Reply: Send> + Send>(lab: &Lab, call: C) -> Result<C::Reply> {
    let path = Credentials::admin_path(&lab.server().path("state"));
    let credentials = Credentials::load(&path)?.context("the server wrote no credentials")?;
    lab.server().namespace.enter(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { Ok(Client::connect(&credentials).await?.call(call).await?) })
    })
}
