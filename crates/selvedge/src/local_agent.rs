//! How a command reaches the agent on its own node.

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use selvedge_api::{WorkloadList, WorkloadQuery, WorkloadSummary, client};

use crate::output::printable;

#[derive(clap::Args)]
pub struct AgentArgs {
    /// Directory of the agent's socket
    #[arg(long, default_value = selvedge_files::RUN_DIR, value_name = "DIR")]
    pub run_dir: PathBuf,
}

impl AgentArgs {
    /// `call` is one of the functions in [`selvedge_api::client`].
    pub fn ask<T>(&self, call: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
        call(&self.run_dir)
            .with_context(|| format!("cannot connect to the agent in {}", self.run_dir.display()))
    }

    /// Prints a warning if some may be missing.
    pub fn workloads(&self, query: WorkloadQuery) -> Result<Vec<WorkloadSummary>> {
        let WorkloadList { workloads, warning } = self.ask(|agent| client::workloads(agent, query))?;
        if let Some(warning) = warning {
            eprintln!("warning: {}", printable(&warning));
        }
        Ok(workloads)
    }
}
