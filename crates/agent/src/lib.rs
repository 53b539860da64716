//! The agent keeps one node in step with its cluster.
//!
//! One thread, the [`driver`], owns the cluster's state and the kernel, and takes [`Event`](event::Event)s
//! from a queue. A [`source`] talks to the server, [ours](standalone), that of [`kubernetes`] or a [`swarm`]'s
//! managers, and the [`local`] socket to runtimes. Neither can hold the driver up. When the agent ends, the kernel keeps what it has.

mod driver;
mod event;
mod host_firewall;
mod kernel;
mod kubernetes;
mod listeners;
mod local;
pub mod mesh;
mod metrics;
mod own_workloads;
mod peers;
mod repair;
mod runtime_calls;
mod sole;
mod source;
mod stale_dnat;
mod standalone;
mod status;
mod swarm;
pub mod trace;
mod underlay;
mod uninstall;

use std::{net::IpAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use selvedge_model::{NodeName, check_name};

pub use crate::{
    host_firewall::OWN_LINKS,
    kubernetes::{Kubernetes, leftovers::KubeProxyRules, withdraw as withdraw_from_kubernetes},
    local::{LONGEST_PAUSE, metrics, pause, status},
    standalone::{Membership, Runtimes},
    status::{KubernetesStatus, Status, SwarmStatus},
    swarm::Swarm,
    underlay::main_address,
    uninstall::uninstall,
};

#[derive(Clone)]
pub struct Options {
    pub mode: Mode,
    /// None for the name that the node joined with, or else the host's.
    pub node_name: Option<NodeName>,
    /// None for the address from which the server is reached, or that Kubernetes knows the node by.
    pub address: Option<IpAddr>,
    /// Whether to skip encapsulation to peers on the same link that do so too.
    pub direct_routing: bool,
    pub track_overlay: bool,
    /// How often everything is read back from the kernel. None for never.
    pub check_period: Option<Duration>,
    /// How many probes it sends to other nodes each second. 0 for none.
    pub probe_rate: u16,
    pub directories: Directories,
}

impl Options {
    fn for_dataplane(&self) -> selvedge_dataplane::Options {
        selvedge_dataplane::Options {
            workload_links: selvedge_workloads::LINK_PREFIX,
            // As Swarm's own overlay is, so that a firewall which lets that through does the same for ours.
            track_overlay: self.track_overlay || matches!(self.mode, Mode::Swarm(_)),
            run_dir: self.directories.run.clone(),
        }
    }
}

#[derive(Clone)]
pub enum Mode {
    Standalone(Membership),
    Kubernetes(Kubernetes),
    Swarm(Swarm),
}

#[derive(Clone, Debug)]
pub struct Directories {
    pub state: PathBuf,
    pub run: PathBuf,
    pub cni_conf: PathBuf,
    pub cni_bin: PathBuf,
    pub docker_plugins: PathBuf,
    pub netavark_plugins: PathBuf,
}

/// Runs until `stop` resolves, or until something happens that waiting cannot mend.
pub async fn run(options: Options, stop: impl Future<Output = ()>) -> Result<()> {
    match &options.mode {
        Mode::Standalone(membership) => standalone::run(&options, membership, stop).await,
        Mode::Kubernetes(kubernetes) => kubernetes::run(&options, kubernetes, stop).await,
        Mode::Swarm(swarm) => swarm::run(&options, swarm, stop).await,
    }
}

fn host_name() -> Result<NodeName> {
    let name = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    check_name("node", &name).context("the host's name cannot name a node; give --node-name")?;
    Ok(NodeName::new(name))
}
