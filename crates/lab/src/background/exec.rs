//! `selvedge lab exec`: runs a command on one of the lab's hosts or workloads.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    os::{
        fd::AsFd,
        unix::{fs::MetadataExt, process::CommandExt},
    },
};

use anyhow::{Context, Result};
use rustix::{
    mount::{self, MountFlags, MountPropagationFlags},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};

use super::directory::LabDirectory;

/// Replaces this process with `command`, or with a shell if that is empty. Returns only if `host` cannot be entered.
pub fn exec(directory: &LabDirectory, host: &str, command: &[OsString]) -> Result<()> {
    let manifest = directory.running()?;
    let network = manifest.namespaces.get(host);
    let network = network.with_context(|| {
        let known = Vec::from_iter(manifest.namespaces.keys().map(String::as_str));
        format!("the lab has no {host:?}; it has {}", known.join(", "))
    })?;
    let enter = || -> io::Result<()> {
        let users = File::open(format!("/proc/{}/ns/user", manifest.supervisor.unwrap_or_default()))?;
        let network = File::open(network)?;
        if users.metadata()?.ino() != fs::metadata("/proc/self/ns/user")?.ino() {
            move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::User))?;
        }
        Ok(move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?)
    };
    enter().with_context(|| format!("cannot enter {host}"))?;
    // A container may forbid these mounts, and the command works without them.
    _ = set_up_identity(directory, host);

    let shell = [std::env::var_os("SHELL").unwrap_or_else(|| "sh".into())];
    let command = if command.is_empty() { &shell } else { command };
    let error = directory.layout().command(host, &command[0]).args(&command[1..]).exec();
    eprintln!("error: cannot run {}: {error}", command[0].display());
    // These are the exit statuses that a shell uses.
    std::process::exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

/// Sets the hostname, `/etc/hosts` and `/sys/class/net` to the lab host's, for this process only.
fn set_up_identity(directory: &LabDirectory, host: &str) -> io::Result<()> {
    // SAFETY: the file descriptor table is not unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWUTS) }?;
    // This must come first, or the mounts below would propagate to the machine.
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount::mount_bind(directory.hosts_file(), "/etc/hosts")?;
    rustix::system::sethostname(host.as_bytes())?;
    Ok(mount::mount("sysfs", "/sys", "sysfs", MountFlags::RDONLY, None)?)
}
