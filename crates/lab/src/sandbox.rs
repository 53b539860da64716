//! Namespaces of the lab's own: network, process ids, and users unless it is root.

use std::{fs, io, process};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::{
    process::{Pid, Resource, Rlimit, Signal, WaitOptions, getegid, geteuid, getrlimit, setrlimit, waitpid},
    thread::{UnshareFlags, unshare_unsafe},
};

/// Proof that this process is the first of a sandbox.
#[derive(Clone, Copy, Debug)]
pub struct Sandbox {
    pid: u32,
}

impl Sandbox {
    /// Forks, and returns only in the child. The parent waits for it and exits as it does, and if the parent
    /// is killed, the child is too. The process must not have started a thread yet.
    pub fn enter() -> Result<Self> {
        ensure!(
            fs::read_dir("/proc/self/task")?.count() == 1,
            "a sandbox must be entered before any thread starts"
        );
        let (user, group) = (geteuid(), getegid());
        let own = UnshareFlags::NEWNET | UnshareFlags::NEWPID;
        // SAFETY: the table of file descriptors is not among what is unshared.
        let unshare = |flags| unsafe { unshare_unsafe(flags) };
        if unshare(own).is_err() {
            let map = || -> io::Result<()> {
                unshare(own | UnshareFlags::NEWUSER)?;
                fs::write("/proc/self/setgroups", "deny")?;
                fs::write("/proc/self/uid_map", format!("0 {} 1", user.as_raw()))?;
                fs::write("/proc/self/gid_map", format!("0 {} 1", group.as_raw()))
            };
            map().map_err(|error| {
                anyhow!("the lab cannot make its namespaces: {error}\n{}", remedy(user.is_root()))
            })?;
        }

        // SAFETY: the process has one thread, so the child inherits no lock that is held.
        let child = unsafe { libc::fork() };
        ensure!(child >= 0, "cannot fork: {}", io::Error::last_os_error());
        if let Some(child) = Pid::from_raw(child) {
            let_go_of_output()?;
            let status = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()))?;
            process::exit(status.and_then(|(_, status)| status.exit_status()).unwrap_or(1));
        }
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // Every host is a descriptor, and so is every port that a workload listens on.
        let files = getrlimit(Resource::Nofile);
        _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let pid = fs::read_link("/proc/self")?
            .to_string_lossy()
            .parse()
            .context("/proc/self is not a process id")?;
        Ok(Self { pid })
    }

    /// This process, as `/proc` and the rest of the machine know it.
    pub fn pid(self) -> u32 {
        self.pid
    }
}

/// Whoever reads this process's output sees it end.
pub fn let_go_of_output() -> io::Result<()> {
    let nowhere = fs::File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&nowhere)?;
    Ok(rustix::stdio::dup2_stderr(&nowhere)?)
}

fn remedy(is_root: bool) -> String {
    let is = |name: &str, value: &str| {
        fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")))
            .is_ok_and(|text| text.trim() == value)
    };
    let obstacles = [
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
        ("kernel.unprivileged_userns_clone", "0", "1"),
        ("user.max_user_namespaces", "0", "1000"),
        ("user.max_net_namespaces", "0", "1000"),
    ];
    match obstacles.into_iter().find(|(name, forbids, _)| is(name, forbids)) {
        Some((name, _, allows)) => {
            format!("Allow them with `sudo sysctl {name}={allows}`, or run it as root.")
        }
        None if is_root => "In a container, it needs --privileged.".into(),
        None => "Run it as root. In a container, it needs --privileged.".into(),
    }
}
