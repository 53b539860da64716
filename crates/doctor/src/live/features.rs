//! Checks that the kernel has every feature Selvedge needs. A list of config options would be less reliable than a
//! trial, so a complete data plane is set up in a temporary network namespace. The kernel may load modules for that.

use std::thread;

use anyhow::{Context, Result, anyhow};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use selvedge_dataplane::{Dataplane, Desired, KernelDataplane, Options};
use selvedge_model::{
    Capabilities, Change, ClientIp, Network, NodeName, ServiceName, ServiceSpec, Timestamp,
};
use selvedge_netlink::{
    conntrack::Conntrack,
    route::{Mac, Routing, VethEnd},
};
use selvedge_plan::Planner;

use super::Node;
use crate::{Report, Rule};

pub fn check(node: &Node<'_>, report: &mut Report) -> Result<()> {
    // The agent's pod has no /tmp.
    let directory = tempfile::tempdir()
        .or_else(|_| tempfile::tempdir_in(&node.options.run_dir))
        .context("cannot make a directory")?;
    let in_new_namespace = move || {
        // SAFETY: `unshare` is only unsafe for the file descriptor table, which is not unshared here.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("cannot make a network namespace")?;
        anyhow::Ok(set_up_trial_dataplane(directory.path()))
    };
    if let Err(error) =
        thread::spawn(in_new_namespace).join().map_err(|_| anyhow!("the kernel feature check panicked"))??
    {
        let kernel = format!("Linux {}", rustix::system::uname().release().to_string_lossy());
        let fix = [format!("modprobe -a {}", selvedge_netlink::MODULES)];
        report.add_finding(
            Rule::KernelFeatures,
            "the kernel lacks a feature that Selvedge needs".into(),
            [(kernel, format!("{error:#}"))],
            "an agent cannot serve this node",
            fix,
        );
    }
    Ok(())
}

fn set_up_trial_dataplane(run_dir: &std::path::Path) -> Result<()> {
    let mac = |last| Mac([2, 0, 0, 0, 0, last]);
    Routing::open()?
        .add_veth("one", mac(1), VethEnd { name: "other", mac: mac(2), namespace: None }, 1500)
        .context("cannot add a veth pair")?;
    Conntrack::open()?.for_each(drop).context("cannot read conntrack")?;

    let mut planner = Planner::new(NodeName::new("0"));
    let (workloads, services) = (vec!["10.32.0.0/12".parse()?], vec!["10.48.0.0/16".parse()?]);
    let mut changes = vec![Change::Network(Some(Network {
        workloads,
        services,
        vxlan: Default::default(),
        capabilities: Capabilities::default(),
    }))];
    for number in 0..2 {
        let node = selvedge_model::Node::new(
            Timestamp::default(),
            vec![format!("10.32.{number}.0/24").parse()?],
            [192, 0, 2, 1 + number].into(),
            1500,
        );
        changes.push(Change::Node(NodeName::new(number.to_string()), Some(node)));
    }
    let spec = ServiceSpec {
        addresses: vec![[10, 48, 0, 2].into()],
        ports: vec!["8000:80".parse()?],
        client_ip: ClientIp::Preserve,
        ..Default::default()
    };
    changes.push(Change::Service(ServiceName::new("trial"), Some(spec.service(Timestamp::default()))));
    planner.cluster_mut().replace(changes);
    let delta = planner.replan();
    let options = Options {
        workload_links: "one",
        track_overlay: false,
        fast_path: false,
        records_flows: false,
        no_masquerade: Vec::new(),
        state_dir: run_dir.into(),
        run_dir: run_dir.into(),
    };
    anyhow::ensure!(planner.plan().peers.len() == 1, "the trial has no peer: {:?}", planner.problems());
    KernelDataplane::open(options, drop)?.apply(Desired::new(planner.plan(), &delta)).map(drop)
}
