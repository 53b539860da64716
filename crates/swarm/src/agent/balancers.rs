//! Tracks the network namespaces in which Docker balances each overlay network's virtual addresses on this node. The agent
//! runs a reconciler in each.

use std::{
    collections::HashMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use selvedge_agent::NamespaceUpdate;
use selvedge_docker::sandbox;
use selvedge_netlink::namespace;

use crate::view::View;

pub struct Balancers {
    /// Where Docker keeps its network namespaces.
    directory: PathBuf,
    /// The inode of each network's namespace. Docker may replace a namespace under the same name.
    served: HashMap<Arc<str>, u64>,
}

impl Balancers {
    pub fn new(exec_root: &Path) -> Self {
        Self { directory: exec_root.join("netns"), served: HashMap::new() }
    }

    pub fn count(&self) -> usize {
        self.served.len()
    }

    /// None if this node has no balancer for the network.
    pub fn path(&self, network: &str) -> Option<PathBuf> {
        self.served.contains_key(network).then(|| self.directory.join(sandbox::balancer(network)))
    }

    /// Returns the namespaces that have gone, and those that have appeared with their snapshots.
    pub fn refresh(&mut self, view: &View) -> Vec<NamespaceUpdate> {
        let path = |network: &str| self.directory.join(sandbox::balancer(network));
        let gone = self
            .served
            .extract_if(|network, inode| !fs::metadata(path(network)).is_ok_and(|file| file.ino() == *inode));
        let mut updates = Vec::from_iter(gone.map(|(network, _)| NamespaceUpdate::Remove(path(&network))));
        for network in view.networks() {
            if !self.served.contains_key(network)
                && let Some(namespace) = namespace::open(&path(network))
                && let Ok(file) = namespace.metadata()
            {
                self.served.insert(network.clone(), file.ino());
                updates.push(NamespaceUpdate::Add(path(network), namespace));
                updates.push(NamespaceUpdate::Change(path(network), view.snapshot_of(network)));
            }
        }
        updates
    }
}

/// Removes our tables from the balancers' namespaces, and returns a line for each. The addresses expire by themselves.
pub fn remove_tables(exec_root: &Path) -> Result<Vec<String>> {
    let mut done = Vec::new();
    for entry in fs::read_dir(exec_root.join("netns")).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(sandbox::BALANCER_PREFIX)
            && let Some(namespace) = namespace::open(&entry.path())
            && let Ok(removed) = namespace::within(namespace, selvedge_dataplane::remove_tables)
        {
            done.extend(removed?.into_iter().map(|what| format!("{what} in {name}")));
        }
    }
    Ok(done)
}
