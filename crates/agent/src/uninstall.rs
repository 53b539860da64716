//! Removes what every agent leaves on a node. It goes by what it finds, so it also cleans up after a crash or a lost disk.

use std::path::{Path, PathBuf};

use anyhow::Result;
use selvedge_dataplane::tunnel::wireguard;
use selvedge_workloads::{Workloads, socket};

use crate::{listeners::ListenerWatch, peers::Peers};

/// Removes the tables, the tunnel and the workloads' links, whose addresses will be given to others. Returns a line for
/// each thing that it did.
pub fn clear_kernel(run_dir: &Path) -> Result<Vec<String>> {
    let links = selvedge_workloads::remove_all_links()?;
    let mut done = Vec::from_iter((links > 0).then(|| format!("removed the links of {links} workloads")));
    done.extend(selvedge_dataplane::uninstall(run_dir)?);
    Ok(done)
}

/// The files that an agent may have written, other than its source's.
pub fn files(state_dir: &Path, run_dir: &Path) -> Vec<PathBuf> {
    let own = [
        ListenerWatch::path(state_dir),
        socket::path(run_dir),
        Peers::path(run_dir),
        wireguard::key_file(state_dir),
    ];
    Workloads::files(state_dir, run_dir).into_iter().chain(own).collect()
}

/// Returns a line for each file that existed.
pub fn remove_files(paths: impl IntoIterator<Item = PathBuf>) -> Result<Vec<String>> {
    let mut done = Vec::new();
    for path in paths {
        if selvedge_files::remove(&path)? {
            done.push(format!("removed {}", path.display()));
        }
    }
    Ok(done)
}
