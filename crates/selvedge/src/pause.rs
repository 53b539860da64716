//! `selvedge pause`.

use std::time::Duration;

use anyhow::{Result, ensure};
use selvedge_api::MAX_PAUSE;

use crate::{local_agent::AgentArgs, output};

#[derive(clap::Args)]
pub struct Args {
    /// How long to pause, such as 10m; at most 24h
    #[arg(value_parser = humantime::parse_duration, required_unless_present = "undo", conflicts_with = "undo")]
    time: Option<Duration>,
    /// Resume repair now
    #[arg(long)]
    undo: bool,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: Args) -> Result<()> {
    let time = args.time.unwrap_or_default();
    ensure!(time <= MAX_PAUSE, "repair cannot be paused for more than 24h");
    args.agent.ask(|agent| selvedge_api::client::pause(agent, time))?;
    if time.is_zero() {
        return output::print("repair resumed");
    }
    output::print(format!(
        "repair is paused for {}; cluster changes are still applied",
        humantime::format_duration(time)
    ))
}
