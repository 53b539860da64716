//! `selvedge pause`.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use selvedge_api::MAX_PAUSE;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// How long to pause, such as 10m; at most 24h
    #[arg(value_parser = humantime::parse_duration, required_unless_present = "undo", conflicts_with = "undo")]
    time: Option<Duration>,
    /// Resume repair now
    #[arg(long)]
    undo: bool,
    /// Directory of the agent's socket
    #[arg(long, default_value = selvedge_files::RUN_DIR, value_name = "DIR")]
    run_dir: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let time = args.time.unwrap_or_default();
    ensure!(time <= MAX_PAUSE, "repair cannot be paused for more than 24h");
    selvedge_api::client::pause(&args.run_dir, time)
        .with_context(|| format!("cannot connect to the agent in {}", args.run_dir.display()))?;
    if time.is_zero() {
        return output::print("repair resumed");
    }
    output::print(format!(
        "repair is paused for {}; cluster changes are still applied",
        humantime::format_duration(time)
    ))
}
