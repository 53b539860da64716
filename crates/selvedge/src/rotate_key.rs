//! `selvedge rotate-key`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use selvedge_api::{client, mesh::check_rotation};

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Replace the key even if some nodes cannot learn of it, and so lose contact with this one
    #[arg(long)]
    force: bool,
    /// Directory of the agent's socket
    #[arg(long, default_value = selvedge_files::RUN_DIR, value_name = "DIR")]
    run_dir: PathBuf,
}

pub async fn run(Args { force, run_dir }: Args) -> Result<()> {
    let cannot_connect = || format!("cannot connect to the agent in {}", run_dir.display());
    let status = client::status(&run_dir).with_context(cannot_connect)?;
    if let Some(members) = client::members(&run_dir).with_context(cannot_connect)?.filter(|_| !force) {
        check_rotation(&members, &status.unreachable)
            .await
            .map_err(|error| anyhow!("{error}; see --force"))?;
    }
    let key = client::rotate_key(&run_dir).with_context(cannot_connect)?.map_err(|reason| anyhow!(reason))?;
    output::print(format!("the node's WireGuard key is now {key}"))
}
