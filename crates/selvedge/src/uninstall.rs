//! `selvedge uninstall`.

use std::{path::PathBuf, thread, time::Duration};

use anyhow::{Context, Result};
use selvedge_model::NodeName;

use crate::{agent::DirectoryArgs, kubernetes::AccessArgs, output, process};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    directories: DirectoryArgs,
    /// dockerd's --exec-root, on a node of a Swarm
    #[arg(long, default_value = crate::swarm::EXEC_ROOT, value_name = "DIR")]
    docker_exec_root: PathBuf,
    /// Also take Selvedge's annotation and condition off this node's Node
    #[arg(long)]
    kubernetes: bool,
    #[command(flatten)]
    access: AccessArgs,
    /// The Node's name [default: the host's]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// When done, create this file and wait to be stopped, as the pod of a DaemonSet has to
    #[arg(long, value_name = "FILE")]
    ready_file: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let wait = |left: Duration| {
        eprintln!("waiting {} s for the lease to run out, so that no connection fails", left.as_secs());
        thread::sleep(left + Duration::from_secs(1));
    };
    let done = selvedge_agent::uninstall(&args.directories.into(), &args.docker_exec_root, wait)?;
    output::print(if done.is_empty() {
        "nothing of Selvedge's was found on this node".into()
    } else {
        done.join("\n")
    })?;
    if args.kubernetes {
        let (access, node) = (args.access.into(), args.node_name.map(NodeName::new));
        process::block_on(selvedge_agent::withdraw_from_kubernetes(&access, node))
            .context("the node is clean, but its Node still says that it runs Selvedge")?;
    }
    let Some(path) = args.ready_file else { return Ok(()) };
    process::block_on(async {
        let stop = process::stop_signal()?;
        selvedge_files::replace(&path, b"", 0o644)?;
        stop.await;
        Ok(())
    })
}
