//! The flags of `selvedge agent --swarm`, and `selvedge enforce-restrictions`.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use selvedge_swarm::Config;

pub const EXEC_ROOT: &str = "/var/run/docker";

/// The lease must be longer than the time for which other nodes keep sending to a node that has stopped responding.
const SHORTEST_LEASE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
#[command(next_help_heading = "Swarm")]
pub struct SwarmArgs {
    /// Replace the routing mesh of the Swarm that this node belongs to
    #[arg(long)]
    swarm: bool,
    /// dockerd's --exec-root
    #[arg(long, default_value = EXEC_ROOT, value_name = "DIR")]
    docker_exec_root: PathBuf,
    /// Take over ports even if a firewall rule on this node might then match their packets differently
    #[arg(long)]
    trust_firewall: bool,
    /// How long after the last contact with a manager new connections fall back to Swarm's routing mesh
    #[arg(long, default_value = "1m", value_name = "TIME", value_parser = humantime::parse_duration)]
    lease: Duration,
}

impl SwarmArgs {
    /// Returns None without `--swarm`.
    pub fn parse(self, socket: PathBuf) -> Result<Option<Config>> {
        ensure!(
            (SHORTEST_LEASE..=Duration::from_secs(86_400)).contains(&self.lease),
            "--lease must be from 20s to 24h"
        );
        let Self { swarm, docker_exec_root: exec_root, trust_firewall: trusts_firewall, lease } = self;
        Ok(swarm.then_some(Config { socket, exec_root, trusts_firewall, lease }))
    }
}

#[derive(clap::Args)]
pub struct EnforceArgs {
    /// The agent's state directory
    #[arg(long, default_value = selvedge_files::STATE_DIR, value_name = "DIR")]
    state_dir: PathBuf,
}

pub fn enforce_restrictions(EnforceArgs { state_dir }: EnforceArgs) -> Result<()> {
    selvedge_swarm::enforce_restrictions(state_dir)
}
