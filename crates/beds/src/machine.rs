//! A host with mounts, processes and cgroups of its own, as a container runtime needs.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use rustix::process::Signal;
use selvedge_lab::{Daemon, Host, RUNTIME_PATHS, eventually};

use crate::script;

/// Dropping a machine kills all its processes and removes its cgroups.
pub struct Machine {
    pub host: Host,
    init: Option<Daemon>,
    cgroups: Vec<PathBuf>,
}

impl Machine {
    /// Starts the machine without waiting for it. The machine runs as long as `init` does.
    pub fn start(host: &Host, init: &[&dyn AsRef<OsStr>], log: &str) -> Result<Self> {
        let mut machine = Self { host: host.clone(), init: None, cgroups: Vec::new() };
        let name = format!("selvedge-test-{}-{}", fs::read_link("/proc/self")?.display(), host.name);
        for parent in own_cgroups()? {
            let cgroup = parent.join(&name);
            fs::create_dir(&cgroup).with_context(|| cgroup.display().to_string())?;
            machine.cgroups.push(cgroup.clone());
            // A new cpuset accepts no process until it has CPUs and memory nodes.
            for file in ["cpuset.cpus", "cpuset.mems"].into_iter().filter(|file| cgroup.join(file).exists()) {
                fs::write(cgroup.join(file), fs::read(parent.join(file))?)?;
            }
        }

        let cgroups: Vec<_> = machine.cgroups.iter().map(|cgroup| cgroup.to_string_lossy()).collect();
        let mut command = host.command("bash");
        command.env_clear().env("PATH", std::env::var("PATH")?);
        command
            .arg(script("machine.sh"))
            .arg(host.path(""))
            .args([&host.name, &cgroups.join("\n")])
            .args(init);
        machine.init = Some(Daemon::start(host, &mut command, log)?);
        Ok(machine)
    }

    /// Starts a machine with systemd as PID 1, and waits until it has booted.
    pub fn with_systemd(host: &Host) -> Result<Self> {
        let machine = Self::start(host, &[&"bash", &script("systemd.sh")], "systemd.log")?;
        eventually(|| {
            // Until these units exist, `systemctl` could reach the real machine's systemd.
            fs::metadata(machine.file("/run/own/units")?)?;
            host.namespace.run(&mut machine.shell("systemctl is-active systemd-journald")?, b"")
        })?;
        Ok(machine)
    }

    /// Builds a shell command that runs on this machine. Run it through the host's namespace.
    pub fn shell(&self, line: &str) -> Result<Command> {
        let process = self.process()?;
        let enter = [("mount", "mnt"), ("uts", "uts"), ("pid", "pid_for_children")];
        let mut command = self.host.command("nsenter");
        command.args(enter.map(|(flag, file)| format!("--{flag}={process}/ns/{file}")));
        command.args(["sh", "-c", line]);
        for (variable, _) in RUNTIME_PATHS {
            command.env_remove(variable);
        }
        Ok(command)
    }

    /// The path at which one of the machine's files can be opened from outside.
    pub fn file(&self, path: &str) -> Result<PathBuf> {
        Ok(format!("{}/root{path}", self.process()?).into())
    }

    fn process(&self) -> Result<String> {
        Ok(format!("/proc/{}", fs::read_to_string(self.host.path("pid"))?.trim()))
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if let Some(init) = &mut self.init {
            _ = init.signal(Signal::KILL).and_then(|()| init.await_end());
        }
        for cgroup in &self.cgroups {
            if let Err(error) = eventually(|| remove_cgroup(cgroup)) {
                eprintln!("cannot remove {}: {error}", cgroup.display());
            }
        }
    }
}

fn remove_cgroup(path: &Path) -> Result<()> {
    let children = fs::read_dir(path)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    for child in children {
        remove_cgroup(&child)?;
    }
    Ok(fs::remove_dir(path)?)
}

/// This process's cgroup directory in each hierarchy.
fn own_cgroups() -> Result<Vec<PathBuf>> {
    let directory = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let hierarchy =
            if controllers.is_empty() { "unified" } else { controllers.trim_start_matches("name=") };
        Some(Path::new("/sys/fs/cgroup").join(hierarchy).join(path)).filter(|directory| directory.exists())
    };
    Ok(fs::read_to_string("/proc/self/cgroup")?.lines().filter_map(directory).collect())
}
