//! A long-running process on a lab host.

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
    /// The offset at which this process's output begins in the log.
    log_start: usize,
}

impl Daemon {
    /// Appends the process's standard output and error to the file named `log` in the host's directory.
    pub fn start(host: &Host, command: &mut Command, log: &str) -> Result<Self> {
        let log = host.path(log);
        // The log is private because a server prints its join token.
        let file = OpenOptions::new().create(true).append(true).mode(0o600).open(&log)?;
        let log_start = file.metadata()?.len() as usize;

        // `RUST_BACKTRACE=1` should apply to panics only. A backtrace for every handled error would be slow.
        command.env("RUST_LIB_BACKTRACE", "0");
        let child =
            host.namespace.spawn(command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file))?;
        Ok(Self { child, log, log_start })
    }

    /// Polls `probe` with the log. An outer error from `probe` means "not yet", and the inner result is final. Fails as
    /// soon as the process exits.
    pub fn await_ready(&mut self, mut probe: impl FnMut(&str) -> Result<Result<()>>) -> Result<()> {
        let ready = eventually(|| match self.child.try_wait()? {
            Some(status) => Ok(Err(anyhow!("the process exited with {status}"))),
            None => probe(&self.output()),
        });
        ready.flatten().map_err(|error| anyhow!("{error:#}; log:\n{}", self.output().trim_end()))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// The process's directory in `/proc`, which uses the machine's process ids and not the sandbox's.
    pub fn process(&self) -> Result<PathBuf> {
        let handle = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?;
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", handle.as_raw_fd()))?;
        let pid =
            info.lines().find_map(|line| line.strip_prefix("Pid:")).context("the pidfd has no process id")?;
        Ok(format!("/proc/{}", pid.trim()).into())
    }

    pub fn await_end(&mut self) -> Result<ExitStatus> {
        eventually(|| self.child.try_wait()?.context("the process is still running"))
    }

    /// Everything that the process has printed since it was started.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(
            fs::read(&self.log).unwrap_or_default().get(self.log_start..).unwrap_or_default(),
        )
        .into()
    }
}
