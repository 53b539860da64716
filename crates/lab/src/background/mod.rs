//! A lab that keeps running in the background, as `selvedge lab` starts it.
//!
//! One process, the [`Supervisor`], keeps the lab alive. The lab adds no mount and no link to the machine, so killing
//! that process removes it. Later commands find the lab through its [`LabDirectory`].

mod directory;
mod exec;
mod supervisor;
mod tour;

use std::{
    fs,
    io::{self, Read},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

pub use self::{
    directory::LabDirectory,
    exec::exec,
    supervisor::{MAX_SERVICES, Supervisor, Topology},
    tour::{REQUESTS, Table, Tour},
};

/// Saves the services file in the directory, and runs `supervisor`, a command that calls [`Supervisor::start`].
/// Relays its output, and returns when the lab is up. If the lab fails to start, nothing is left behind.
pub fn up(directory: &LabDirectory, services_file: &[u8], supervisor: Command) -> Result<()> {
    let lock = directory.create()?;
    let started = spawn_supervisor(directory, lock, services_file, supervisor);
    if started.is_err() {
        directory.tear_down()?;
    }
    started
}

fn spawn_supervisor(
    directory: &LabDirectory,
    lock: fs::File,
    services_file: &[u8],
    mut supervisor: Command,
) -> Result<()> {
    fs::write(directory.services_file(), services_file)?;
    // The lock belongs to the open file, so the supervisor holds it for as long as that file is its standard input.
    supervisor.stdin(lock).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = supervisor.spawn().context("cannot start the lab")?;
    drop(supervisor);
    let (Some(mut stdout), Some(mut stderr)) = (child.stdout.take(), child.stderr.take()) else {
        bail!("cannot read the lab's output")
    };
    // Both pipes close when the lab is up, or when the supervisor exits.
    io::copy(&mut stdout, &mut io::stdout())?;
    let mut error = String::new();
    stderr.read_to_string(&mut error)?;
    ensure!(error.is_empty(), "{}", error.trim_end().trim_start_matches("error: "));
    directory.running().map(drop)
}
