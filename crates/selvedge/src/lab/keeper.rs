//! The process that builds a lab, is its workloads, and holds its namespaces open.

use std::{collections::BTreeSet, fs, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use selvedge_files::Stored;
use selvedge_lab::{Host, Lab, Plugin, Sandbox, Workload, eventually, let_go_of_output};
use selvedge_model::{Protocol, ServiceName, ServiceSpec};
use selvedge_protocol::{
    Client, Credentials, Error,
    call::{Apply, Await, Call, Read, Refusal, View},
};

use super::{
    Order,
    directory::{LabDirectory, Manifest},
    tour::Tour,
};
use crate::{output, process, services_file::ServicesFile};

const REPLICAS: usize = 2;
/// Of a larger file, only so many services get workloads and are called.
const MOST_SERVICES: usize = 100;
/// That one workload listens on.
const MOST_PORTS: usize = 1000;

/// Returns only if the lab cannot be built.
pub fn run(directory: &LabDirectory, order: &Order) -> Result<()> {
    // A session of its own keeps it from ending with the terminal.
    rustix::process::setsid()?;
    let sandbox = Sandbox::enter()?;
    let mut manifest = Manifest { keeper: Some(sandbox.pid()), ..Manifest::default() };
    directory.save(&manifest)?;
    let file = ServicesFile::parse(order.file_name.clone(), &fs::read(directory.services_file())?)?;
    let program = std::env::current_exe()?;
    std::env::set_current_dir("/")?;

    let mut lab = Lab::new(sandbox, directory.layout(), &program, &order.shape.ip_family.list())?;
    let (nodes, client) = start_cluster(&mut lab, order)?;
    match ask(&lab, Apply { services: file.services.clone(), dry_run: false })? {
        Err(Error::Refused(Refusal::Service { service, part, message })) => {
            return Err(file.blame(&service, part, &message));
        }
        applied => applied?,
    };
    let shown = &file.services[..file.services.len().min(MOST_SERVICES)];
    let workloads = start_workloads(&lab, &nodes, shown)?;
    let view = settle(&lab, workloads.len())?;

    let hosts = lab
        .hosts()
        .flat_map(|host| host.addresses.iter().map(|address| format!("{address} {}\n", host.name)));
    fs::write(
        directory.hosts_file(),
        format!("127.0.0.1 localhost\n::1 localhost\n{}", hosts.collect::<String>()),
    )?;
    let namespaces = workloads.iter().map(|workload| (workload.name(), workload.namespace()));
    let namespaces = namespaces.chain(lab.hosts().map(|host| (host.name.as_str(), &host.namespace)));
    manifest.namespaces =
        namespaces.map(|(name, namespace)| (name.into(), namespace.path().into())).collect();
    directory.save(&manifest)?;

    let services = shown.iter().filter_map(|(name, _)| view.services.get_key_value(name)).collect();
    Tour { services, nodes: &nodes, client: &client, workloads: &workloads }.give(&order.invocation)?;
    if shown.len() < file.services.len() {
        output::print(format!("\nOnly the first {MOST_SERVICES} services were given workloads and called."))?;
    }
    let_go_of_output()?;
    loop {
        // The first process of a sandbox collects whatever ends in it.
        if rustix::process::wait(rustix::process::WaitOptions::empty()).is_err() {
            std::thread::sleep(Duration::from_secs(60));
        }
    }
}

fn start_cluster(lab: &mut Lab, order: &Order) -> Result<(Vec<Host>, Host)> {
    fn word(value: impl ValueEnum) -> String {
        value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }
    let nodes = (1..=order.shape.nodes)
        .map(|number| lab.add_host(&format!("node{number}")))
        .collect::<Result<Vec<_>>>()?;
    let client = lab.add_host("client")?;
    lab.start_server(&["--ip-family", &word(order.shape.ip_family)])?;
    // One after another, so that every lab has the same addresses.
    for node in &nodes {
        lab.start_agent(node, &["--routing", &word(order.shape.routing)])?;
        lab.await_agent(node)?;
    }
    Ok((nodes, client))
}

/// A service with fixed backends gets none.
fn start_workloads(
    lab: &Lab,
    nodes: &[Host],
    services: &[(ServiceName, ServiceSpec)],
) -> Result<Vec<Workload>> {
    let has_sctp = selvedge_lab::has_sctp();
    let (mut workloads, mut places) = (Vec::new(), nodes.iter().cycle());
    for (service, spec) in services.iter().filter(|(_, spec)| spec.backends.is_empty()) {
        let ports = spec.ports.iter().filter(|mapping| has_sctp || mapping.protocol != Protocol::Sctp);
        let ports = ports
            .flat_map(|mapping| mapping.target.ports().take(MOST_PORTS).map(|port| (mapping.protocol, port)));
        let ports = Vec::from_iter(ports.collect::<BTreeSet<_>>());
        for (replica, node) in (1..=REPLICAS).zip(&mut places) {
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

/// Waits until the server knows of all workloads, and every kernel of all that the server knows.
fn settle(lab: &Lab, workloads: usize) -> Result<View> {
    eventually(|| {
        let view = ask(lab, Read { services: None })??;
        ensure!(
            view.workloads.len() == workloads,
            "the server has heard of {} of {workloads} workloads",
            view.workloads.len()
        );
        let barrier = ask(lab, Await { position: view.position })??;
        let behind = [barrier.pending, barrier.absent].concat();
        ensure!(behind.is_empty(), "the services do not come into force on {}", output::list(behind));
        Ok(view)
    })
}

fn ask<C: Call<Reply: Send> + Send>(lab: &Lab, call: C) -> Result<Result<C::Reply, Error>> {
    let path = Credentials::admin_path(&lab.server().path("state"));
    let credentials = Credentials::load(&path)?.context("the server wrote no credentials")?;
    lab.server()
        .namespace
        .enter(|| process::block_on(async { Ok(Client::connect(&credentials).await?.call(call).await) }))
}
