//! `selvedge lab exec`: becomes a command on one of the lab's hosts.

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
use crate::output;

pub fn exec(directory: &LabDirectory, host: &str, command: &[OsString]) -> Result<()> {
    let manifest = directory.running()?;
    let network = manifest.namespaces.get(host);
    let network = network.with_context(|| {
        format!("the lab has no {host:?}; it has {}", output::list(manifest.namespaces.keys()))
    })?;
    let enter = || -> io::Result<()> {
        let users = File::open(format!("/proc/{}/ns/user", manifest.keeper.unwrap_or_default()))?;
        let network = File::open(network)?;
        if users.metadata()?.ino() != fs::metadata("/proc/self/ns/user")?.ino() {
            move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::User))?;
        }
        Ok(move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?)
    };
    enter().with_context(|| format!("cannot enter {host}"))?;
    // The command works without these comforts, which a container may forbid.
    _ = furnish(directory, host);

    let shell = [std::env::var_os("SHELL").unwrap_or_else(|| "sh".into())];
    let command = if command.is_empty() { &shell } else { command };
    let error = directory.layout().command(host, &command[0]).args(&command[1..]).exec();
    eprintln!("error: cannot run {}: {error}", command[0].display());
    // As a shell does.
    std::process::exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

/// Gives this process alone the host's name, the names of the other hosts, and the host's `/sys/class/net`.
fn furnish(directory: &LabDirectory, host: &str) -> io::Result<()> {
    // SAFETY: the table of file descriptors is not among what is unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWUTS) }?;
    // First, or the mounts below would show on the machine itself.
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount::mount_bind(directory.hosts_file(), "/etc/hosts")?;
    rustix::system::sethostname(host.as_bytes())?;
    Ok(mount::mount("sysfs", "/sys", "sysfs", MountFlags::RDONLY, None)?)
}
