//! Keeps restricted ports, and with encryption Swarm's clear mesh, closed until the agent has connected to a manager, as
//! after a reboot.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use selvedge_dataplane::{KernelDataplane, Options};
use selvedge_files::{Stored, deferred};
use selvedge_plan::Planner;
use serde::{Deserialize, Serialize};

use crate::restriction::Restrictions;

#[derive(Serialize, Deserialize)]
struct Saved {
    #[serde(flatten)]
    restrictions: Restrictions,
}

impl Stored for Saved {
    const FORMAT: u32 = 1;
}

pub fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("restrictions.json")
}

/// Writes in the background. A node that restricts nothing has no such file.
pub fn save(state_dir: &Path, restrictions: Restrictions) {
    let (file, saved) = (path(state_dir), Saved { restrictions });
    deferred::write(&path(state_dir), move || {
        if saved.restrictions.services.is_empty() && saved.restrictions.closed_vni.is_none() {
            selvedge_files::remove(&file).map(drop)
        } else {
            saved.save(&file)
        }
    });
}

/// Installs a table with only the restrictions, unless the previous agent's table is still there. Swarm's clear mesh stays
/// closed unless encryption is known to be off.
pub fn enforce(options: Options, may_encrypt: bool) -> Result<()> {
    if selvedge_dataplane::is_installed()? {
        return Ok(());
    }
    let Some(Saved { mut restrictions }) = Saved::load(&path(&options.state_dir))? else { return Ok(()) };
    restrictions.closed_vni.take_if(|_| !may_encrypt);
    let mut planner = Planner::new(restrictions.name.clone());
    planner.cluster_mut().replace(restrictions.snapshot());
    planner.replan();
    let dataplane = KernelDataplane::open(options, drop)?;
    dataplane.install_table(planner.plan()).context("cannot write the table")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_released_file_loads_without_loss() {
        selvedge_files::samples::assert_loads_without_loss::<super::Saved>("1/restrictions.json");
    }
}
