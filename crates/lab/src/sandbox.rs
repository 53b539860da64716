//! The namespaces that isolate a lab: network, PID, and also user if the caller is not root.

use std::{fs, io, process};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::{
    process::{Pid, Resource, Rlimit, Signal, WaitOptions, getegid, geteuid, getrlimit, setrlimit, waitpid},
    thread::{UnshareFlags, unshare_unsafe},
};

/// Proof that this process is PID 1 of a sandbox.
#[derive(Clone, Copy, Debug)]
pub struct Sandbox {
    pid: u32,
}

impl Sandbox {
    /// Forks, and returns only in the child. The parent waits and exits with the child's status. If the parent is
    /// killed, so is the child. The process must not have started a thread yet.
    pub fn enter() -> Result<Self> {
        ensure!(
            fs::read_dir("/proc/self/task")?.count() == 1,
            "a sandbox must be entered before any thread starts"
        );
        let (user, group) = (geteuid(), getegid());
        let own = UnshareFlags::NEWNET | UnshareFlags::NEWPID;
        // SAFETY: the file descriptor table is not unshared.
        let unshare = |flags| unsafe { unshare_unsafe(flags) };
        if unshare(own).is_err() {
            let map = || -> io::Result<()> {
                unshare(own | UnshareFlags::NEWUSER)?;
                fs::write("/proc/self/setgroups", "deny")?;
                fs::write("/proc/self/uid_map", format!("0 {} 1", user.as_raw()))?;
                fs::write("/proc/self/gid_map", format!("0 {} 1", group.as_raw()))
            };
            map().map_err(|error| {
                anyhow!("cannot create the lab's namespaces: {error}\n{}", hint(user.is_root()))
            })?;
        }

        // SAFETY: the process has one thread, so the child inherits no lock that is held.
        let child = unsafe { libc::fork() };
        ensure!(child >= 0, "cannot fork: {}", io::Error::last_os_error());
        if let Some(child) = Pid::from_raw(child) {
            close_output()?;
            let status = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()))?;
            process::exit(status.and_then(|(_, status)| status.exit_status()).unwrap_or(1));
        }
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // Each host uses a file descriptor, and so does each port that a workload listens on.
        let files = getrlimit(Resource::Nofile);
        _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let pid = fs::read_link("/proc/self")?
            .to_string_lossy()
            .parse()
            .context("/proc/self is not a process id")?;
        Ok(Self { pid })
    }

    /// This process's id as seen from outside the sandbox, which is also its id in `/proc`.
    pub fn pid(self) -> u32 {
        self.pid
    }
}

/// Redirects standard output and error to `/dev/null`, so that a process that reads them sees end of file.
pub fn close_output() -> io::Result<()> {
    let null = fs::File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

fn hint(is_root: bool) -> String {
    let is = |name: &str, value: &str| {
        fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")))
            .is_ok_and(|text| text.trim() == value)
    };
    let restrictions = [
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
        ("kernel.unprivileged_userns_clone", "0", "1"),
        ("user.max_user_namespaces", "0", "1000"),
        ("user.max_net_namespaces", "0", "1000"),
    ];
    match restrictions.into_iter().find(|(name, forbids, _)| is(name, forbids)) {
        Some((name, _, allows)) => {
            format!("Allow them with `sudo sysctl {name}={allows}`, or run it as root.")
        }
        None if is_root => "In a container, it needs --privileged.".into(),
        None => "Run it as root. In a container, it needs --privileged.".into(),
    }
}
