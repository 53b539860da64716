//! The directory through which a `selvedge lab` command finds the lab that an earlier command started.
//!
//! The supervisor holds a lock on the directory while it lives. The process ids in a locked directory therefore cannot
//! have been reused.

use std::{
    collections::{BTreeMap, HashSet},
    env,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, geteuid, getpid, kill_process};
use selvedge_files::Stored;
use serde::{Deserialize, Serialize};

use crate::{Layout, eventually};

pub struct LabDirectory(PathBuf);

#[derive(Default, Serialize, Deserialize)]
pub struct Manifest {
    /// The supervisor's process id. None until it has started.
    #[serde(rename = "keeper")]
    pub supervisor: Option<u32>,
    /// The network namespace of each host and workload. Empty until the lab is up.
    pub namespaces: BTreeMap<String, PathBuf>,
}

impl Stored for Manifest {
    const FORMAT: u32 = 1;
}

impl LabDirectory {
    pub fn at(path: Option<PathBuf>) -> Result<Self> {
        let path =
            path.unwrap_or_else(|| env::temp_dir().join(format!("selvedge-lab-{}", geteuid().as_raw())));
        // Any user can create this path, and its content decides which processes are killed and which program is run.
        let owner = fs::symlink_metadata(&path).map_or(geteuid().as_raw(), |found| found.uid());
        ensure!(
            owner == geteuid().as_raw(),
            "{} belongs to another user; use --lab-dir to choose another",
            path.display()
        );
        Ok(Self(std::path::absolute(path)?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub(super) fn layout(&self) -> Layout {
        Layout(self.0.clone())
    }

    pub fn services_file(&self) -> PathBuf {
        self.0.join("services.yaml")
    }

    /// The file that replaces `/etc/hosts` inside the lab.
    pub(super) fn hosts_file(&self) -> PathBuf {
        self.0.join("etc-hosts")
    }

    fn manifest_file(&self) -> PathBuf {
        self.0.join("lab.json")
    }

    pub(super) fn save(&self, manifest: &Manifest) -> Result<()> {
        manifest.save(&self.manifest_file())
    }

    /// Creates the directory, after removing the remains of a dead lab. Returns the lock.
    pub(super) fn create(&self) -> Result<File> {
        const UP: &str = "a lab is already up; use it, or stop it with `selvedge lab down`";
        ensure!(!self.is_locked()?, UP);
        self.tear_down()?;
        selvedge_files::create_directory(&self.0, 0o700)?;
        Self::at(Some(self.0.clone()))?;
        let lock = selvedge_files::lock(&self.0)?.context(UP)?;
        // `lab down` removes the whole directory, so it must not hold anything else.
        ensure!(
            fs::read_dir(&self.0)?.next().is_none(),
            "{} is not empty; --lab-dir must be an empty directory",
            self.0.display()
        );
        self.save(&Manifest::default())?;
        Ok(lock)
    }

    pub(super) fn running(&self) -> Result<Manifest> {
        let manifest =
            Manifest::load(&self.manifest_file())?.filter(|manifest| !manifest.namespaces.is_empty());
        let is_locked = self.is_locked()?;
        manifest.filter(|_| is_locked).context("no lab is up; start one with `selvedge lab up -f FILE`")
    }

    /// Stops the lab and removes its directory. Returns whether there was a lab. A directory without a manifest is left
    /// alone.
    pub fn tear_down(&self) -> Result<bool> {
        if !self.manifest_file().exists() {
            return Ok(false);
        }
        eventually(|| {
            if let Some(manifest) =
                Manifest::load(&self.manifest_file())?.filter(|_| self.is_locked().unwrap_or(false))
            {
                kill_exec_processes(&manifest);
                // When a sandbox's PID 1 dies, the kernel kills all its other processes.
                if let Some(pid) = manifest.supervisor {
                    kill(pid);
                }
            }
            ensure!(!self.is_locked()?, "the lab's processes did not exit");
            Ok(())
        })?;
        fs::remove_dir_all(&self.0).with_context(|| format!("cannot remove {}", self.0.display()))?;
        Ok(true)
    }

    fn is_locked(&self) -> Result<bool> {
        Ok(self.0.exists() && selvedge_files::lock(&self.0)?.is_none())
    }
}

/// Processes that `lab exec` started are in the lab's network namespaces but not in its PID namespace, and would keep
/// the network namespaces alive.
fn kill_exec_processes(manifest: &Manifest) {
    let identity = |path: &Path| fs::metadata(path).ok().map(|namespace| (namespace.dev(), namespace.ino()));
    let namespaces: HashSet<_> = manifest.namespaces.values().filter_map(|path| identity(path)).collect();
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if identity(&process.path().join("ns/net")).is_some_and(|namespace| namespaces.contains(&namespace))
            && let Ok(pid) = process.file_name().to_string_lossy().parse()
        {
            kill(pid);
        }
    }
}

fn kill(pid: u32) {
    if let Some(pid) = pid.try_into().ok().and_then(Pid::from_raw).filter(|&pid| pid != getpid()) {
        _ = kill_process(pid, Signal::KILL);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_released_manifest_loads_without_loss() {
        selvedge_files::samples::assert_loads_without_loss::<super::Manifest>("1/lab.json");
    }
}
