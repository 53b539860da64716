//! The agent of a standalone cluster: plain Docker and Podman hosts, with a Selvedge server as the control plane.
//!
//! The session streams the server's records to the source, which caches them and translates them into the model. The source
//! also adds what only the node knows: its containers' labels, their health checks, and the name server.

mod cache;
mod config;
mod connection_counter;
mod container_dns;
mod containers;
mod event;
mod health_checks;
mod identity;
mod mirror;
mod name_service;
mod outbox;
mod policy;
mod quarantine;
mod runtimes;
mod session;
#[cfg(test)]
mod simulation;
mod source;
mod waker;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use selvedge_agent::{Agent, EventQueue, Options, instance_lock, systemd, uninstall};
use selvedge_protocol::Credentials;
use selvedge_workloads::{cni, netavark};

pub use crate::config::{Config, PluginDirs};
use crate::{
    cache::Cache,
    event::Event,
    identity::Identity,
    outbox::Outbox,
    runtimes::RuntimeState,
    session::{End, Session},
    source::StandaloneSource,
    waker::Waker,
};

/// Runs until `stop` resolves, the node is removed from the cluster, or the server refuses to let it join.
pub async fn run(options: &Options, config: &Config, stop: impl Future<Output = ()>) -> Result<()> {
    let _locks = instance_lock::acquire(&options.state_dir, &options.run_dir)?;
    let queue = EventQueue::default();
    let events = queue.sender();

    // Every file is read before any is written, so that a newer release's files stay as they are.
    let mut identity = Identity::load(options, config)?;
    let (cache, snapshot) = Cache::open(&options.state_dir, &options.run_dir)?;
    let position = snapshot.as_ref().and_then(|snapshot| snapshot.position);
    let node = identity.name.clone();
    let runtimes = RuntimeState::default();
    let waker = Waker::new(events.clone());
    let outbox = Outbox::new(&waker);
    let source =
        StandaloneSource::new(node.clone(), options, config, cache, &runtimes, &waker, outbox.clone())?;
    let agent = Agent::open(options, node, source, Event::Cached(snapshot), queue)?
        .with_firewall_setup(runtimes::is_docker_firewall_closed);

    identity.save()?;
    cni::install_binary(&config.plugin_dirs.cni_bin)
        .context("cannot install the CNI plugin; see --cni-bin-dir")?;

    let agent = agent.start()?;
    runtimes::start(config, &options.state_dir, &runtimes, &waker, &events)?;
    systemd::notify_ready();
    let session = Session::new(options, config.token.clone(), identity, position, events, outbox);
    let end = tokio::select! {
        () = stop => None,
        end = session.run() => Some(end),
    };
    agent.stop().await?;
    match end {
        None => Ok(()),
        Some(End::Refused(error)) => Err(error),
        Some(End::Removed) => {
            leave(&options.state_dir, &options.run_dir)?;
            Err(anyhow!(
                "this node was removed from the cluster, and no longer serves it; \
                 to join again, run `selvedge uninstall` and then the join command"
            ))
        }
    }
}

/// Stops serving the cluster for good, and returns a line for each thing that it did. The cache goes first, so that no
/// later agent programs the kernel from it again.
pub fn leave(state_dir: &Path, run_dir: &Path) -> Result<Vec<String>> {
    let mut done = uninstall::remove_files([Cache::path(state_dir)])?;
    done.extend(uninstall::clear_kernel(run_dir)?);
    done.extend(container_dns::remove_all_redirects()?);
    Ok(done)
}

/// The files that this mode may have written and [`leave`] keeps.
pub fn files(state_dir: &Path, run_dir: &Path, plugin_dirs: &PluginDirs) -> Vec<PathBuf> {
    let mut files = vec![
        Cache::stale_marker(run_dir),
        Credentials::node_path(state_dir),
        policy::StartGuard::path(state_dir),
        selvedge_docker::driver::path(&plugin_dirs.docker),
        netavark::path(&plugin_dirs.netavark),
    ];
    files.extend(runtimes::image_files(state_dir));
    files.push(runtimes::network_file(state_dir));
    files
}
