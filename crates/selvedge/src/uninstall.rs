//! `selvedge uninstall`.

use std::{path::PathBuf, thread, time::Duration};

use anyhow::{Context, Result};
use selvedge_model::NodeName;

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
    let wait = |left: Duration| {
        eprintln!("waiting {} s for the lease to expire, so that no connection fails", left.as_secs());
        thread::sleep(left + Duration::from_secs(1));
    };
    let done = selvedge_agent::uninstall(&args.directories.into(), &args.docker_exec_root, wait)?;
    output::print(if done.is_empty() { "nothing to remove on this node".into() } else { done.join("\n") })?;
    if args.kubernetes {
        let (access, node) = (args.access.into(), args.node_name.map(NodeName::new));
        process::block_on(selvedge_agent::withdraw_from_kubernetes(&access, node))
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
