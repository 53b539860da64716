//! `selvedge uninstall`.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use selvedge_agent::{instance_lock, uninstall};
use selvedge_docker::firewall::Firewall;
use selvedge_model::NodeName;
use selvedge_netlink::nftables::Ip;
use selvedge_workloads::cni;

use crate::{agent::DirectoryArgs, kubernetes::AccessArgs, output, process};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    directories: DirectoryArgs,
    /// dockerd's --exec-root, on a Swarm node
    #[arg(long, default_value = crate::swarm::EXEC_ROOT, value_name = "DIR")]
    docker_exec_root: PathBuf,
    /// Also remove Selvedge's annotation and condition from the Node object
    #[arg(long)]
    kubernetes: bool,
    #[command(flatten)]
    access: AccessArgs,
    /// Name of the Node object [default: the hostname]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// When done, create this file and wait for a signal, as a DaemonSet's pod must
    #[arg(long, value_name = "FILE")]
    ready_file: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let done = clean_node(&args.directories, &args.docker_exec_root)?;
    output::print(if done.is_empty() { "nothing to remove on this node".into() } else { done.join("\n") })?;
    if args.kubernetes {
        let (access, node) = (args.access.into(), args.node_name.map(NodeName::new));
        process::block_on(selvedge_kubernetes::uninstall(&access, node))
            .context("Selvedge was removed from the node, but the Node object could not be updated")?;
    }
    let Some(path) = args.ready_file else { return Ok(()) };
    process::block_on(async {
        let stop = process::stop_signal()?;
        selvedge_files::replace(&path, b"", 0o644)?;
        stop.await;
        Ok(())
    })
}

/// Removes what an agent of any mode may have left, and returns a line for each thing that it did. A server's files in the
/// same directory stay.
fn clean_node(directories: &DirectoryArgs, docker_exec_root: &Path) -> Result<Vec<String>> {
    let (state_dir, run_dir, plugin_dirs) =
        (&directories.state_dir, &directories.run_dir, directories.plugin_dirs());
    let _locks = instance_lock::acquire(state_dir, run_dir)?;
    let mut done = selvedge_swarm::uninstall(docker_exec_root, |left| {
        eprintln!("waiting {} s for the lease to expire, so that no connection fails", left.as_secs());
        thread::sleep(left + Duration::from_secs(1));
    })?;
    done.extend(selvedge_standalone::leave(state_dir, run_dir)?);
    for ip in [Ip::V4, Ip::V6] {
        done.extend(Firewall::open(ip)?.remove()?);
    }
    let mut files = uninstall::files(state_dir, run_dir);
    files.push(selvedge_swarm::restrictions_file(state_dir));
    files.extend(selvedge_standalone::files(state_dir, run_dir, &plugin_dirs));
    files.extend(selvedge_kubernetes::cache_files(state_dir));
    files.extend(cni::installed_files(&plugin_dirs.cni_conf, &plugin_dirs.cni_bin));
    done.extend(uninstall::remove_files(files)?);
    // Each is removed only if it is empty.
    for directory in [state_dir, run_dir] {
        _ = fs::remove_dir(directory);
    }
    Ok(done)
}
