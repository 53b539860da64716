//! A program that keeps running on a host of the lab.

use std::{
    fs::{self, OpenOptions},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

use crate::{Host, eventually};

pub struct Daemon {
    child: Child,
    log: PathBuf,
    /// Where this run's part of the log begins.
    log_start: usize,
}

impl Daemon {
    /// What it prints is appended to the host's file `log`.
    pub fn start(host: &Host, command: &mut Command, log: &str) -> Result<Self> {
        let log = host.path(log);
        // A server prints its token.
        let file = OpenOptions::new().create(true).append(true).mode(0o600).open(&log)?;
        let log_start = file.metadata()?.len() as usize;

        // Whoever wants the backtrace of a panic does not want one taken for every error that is handled.
        command.env("RUST_LIB_BACKTRACE", "0");
        let child =
            host.namespace.spawn(command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file))?;
        Ok(Self { child, log, log_start })
    }

    /// Shows `probe` the log until it comes to a verdict. Fails as soon as the daemon ends.
    pub fn await_ready(&mut self, mut probe: impl FnMut(&str) -> Result<Result<()>>) -> Result<()> {
        let ready = eventually(|| match self.child.try_wait()? {
            Some(status) => Ok(Err(anyhow!("it ended with {status}"))),
            None => probe(&self.said()),
        });
        ready.flatten().map_err(|error| anyhow!("{error:#}; its log says:\n{}", self.said().trim_end()))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Its directory in `/proc`, which counts processes as the machine does and not as the sandbox does.
    pub fn process(&self) -> Result<PathBuf> {
        let handle = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?;
        let about = fs::read_to_string(format!("/proc/self/fdinfo/{}", handle.as_raw_fd()))?;
        let pid = about.lines().find_map(|line| line.strip_prefix("Pid:")).context("it has no process id")?;
        Ok(format!("/proc/{}", pid.trim()).into())
    }

    pub fn await_end(&mut self) -> Result<ExitStatus> {
        eventually(|| self.child.try_wait()?.context("it is still running"))
    }

    /// Since it was started.
    pub fn said(&self) -> String {
        String::from_utf8_lossy(
            fs::read(&self.log).unwrap_or_default().get(self.log_start..).unwrap_or_default(),
        )
        .into()
    }
}
