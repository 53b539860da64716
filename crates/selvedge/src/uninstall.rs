//! `selvedge uninstall`.

use std::path::PathBuf;

use anyhow::Result;

use crate::{agent::DirectoryArgs, output, process};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    directories: DirectoryArgs,
    /// When done, create this file and wait to be stopped, as the pod of a DaemonSet has to
    #[arg(long, value_name = "FILE")]
    ready_file: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let done = selvedge_agent::uninstall(&args.directories.into())?;
    output::print(if done.is_empty() {
        "nothing of Selvedge's was found on this node".into()
    } else {
        done.join("\n")
    })?;
    let Some(path) = args.ready_file else { return Ok(()) };
    process::block_on(async {
        let stop = process::stop_signal()?;
        selvedge_files::replace(&path, b"", 0o644)?;
        stop.await;
        Ok(())
    })
}
