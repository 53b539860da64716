//! Takes Selvedge off a node. It goes by what it finds, so it also clears up after a crash or a lost disk.

use std::fs;

use anyhow::Result;
use selvedge_protocol::Credentials;
use selvedge_workloads::{Workloads, cni, socket};

use crate::{Directories, sole, standalone::Cache};

/// Returns a description of each thing that it did. A server's files in the same directory stay.
pub fn uninstall(directories: &Directories) -> Result<Vec<String>> {
    let _sole = sole::claim(directories)?;
    let mut done = leave(directories)?;
    let Directories { state, run, cni_conf, cni_bin } = directories;
    let own = [Workloads::path(state), Credentials::node_path(state), socket::path(run)];
    for path in own.into_iter().chain(cni::installed_files(cni_conf, cni_bin)) {
        done.extend(selvedge_files::remove(&path)?.then(|| format!("removed {}", path.display())));
    }
    // Each goes only if it is empty.
    for directory in [state, run] {
        _ = fs::remove_dir(directory);
    }
    Ok(done)
}

/// Stops serving the cluster, for good. The workloads' links go too: their addresses will be someone else's.
pub fn leave(directories: &Directories) -> Result<Vec<String>> {
    let cache = Cache::path(&directories.state);
    let mut done =
        Vec::from_iter(selvedge_files::remove(&cache)?.then(|| format!("removed {}", cache.display())));
    let links = selvedge_workloads::remove_all_links()?;
    done.extend((links > 0).then(|| format!("removed the links of {links} workloads")));
    done.extend(selvedge_dataplane::uninstall(&directories.run)?);
    Ok(done)
}
