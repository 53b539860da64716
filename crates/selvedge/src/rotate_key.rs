//! `selvedge rotate-key`.

use anyhow::{Result, anyhow};
use selvedge_api::{client, mesh::check_rotation};

use crate::{local_agent::AgentArgs, output, progress::Progress};

#[derive(clap::Args)]
pub struct Args {
    /// Replace the key even if some nodes cannot learn of it, and so lose contact with this one
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    agent: AgentArgs,
}

pub async fn run(Args { force, agent }: Args) -> Result<()> {
    let status = agent.ask(client::status)?;
    if let Some(members) = agent.ask(client::members)?.filter(|_| !force) {
        let progress = Progress::start();
        progress.set(["asking the other nodes whether they are in sync".into()]);
        let checked = check_rotation(&members, &status.unreachable).await;
        checked.map_err(|error| anyhow!("{}; see --force", status.hostnames().show(&error.to_string())))?;
    }
    let key = agent.ask(client::rotate_key)?.map_err(|reason| anyhow!(reason))?;
    output::print(format!("the node's WireGuard key is now {key}"))
}
