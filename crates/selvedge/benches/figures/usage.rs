//! A daemon's CPU time and memory, from `/proc`.

use std::{fs, path::PathBuf, thread, time::Duration};

use anyhow::{Context, Result};
use selvedge_lab::Daemon;

/// The unit of times in `/proc/PID/stat`, on every architecture that Selvedge runs on.
const TICK_MILLISECONDS: f64 = 10.0;

pub struct Usage(PathBuf);

impl Usage {
    pub fn of(daemon: &Daemon) -> Result<Self> {
        daemon.process().map(Self)
    }

    /// The CPU time in milliseconds of all threads and of the children that have exited.
    pub fn cpu(&self) -> Result<f64> {
        Ok(self.cpu_of("")? + self.times()?[2..].iter().sum::<f64>())
    }

    /// The CPU time in milliseconds of the threads whose names start with `name`.
    pub fn cpu_of(&self, name: &str) -> Result<f64> {
        let threads = fs::read_dir(self.0.join("task"))?.flatten().map(|thread| thread.path());
        let is_named = |thread: &PathBuf| {
            fs::read_to_string(thread.join("comm")).is_ok_and(|comm| comm.starts_with(name))
        };
        let lines = threads.filter(is_named).flat_map(|thread| fs::read_to_string(thread.join("schedstat")));
        Ok(lines.filter_map(|line| line.split(' ').next()?.parse::<f64>().ok()).sum::<f64>() / 1e6)
    }

    /// User and system time in milliseconds, followed by the same for the children that have exited. The kernel splits
    /// the time between user and system by sampling.
    pub fn times(&self) -> Result<Vec<f64>> {
        let line = fs::read_to_string(self.0.join("stat"))?;
        let fields = line.rsplit_once(") ").context("invalid /proc/PID/stat")?.1.split(' ');
        fields.skip(11).take(4).map(|ticks| Ok(ticks.parse::<f64>()? * TICK_MILLISECONDS)).collect()
    }

    /// The CPU load during the next `time`, in percent of one core.
    pub fn load(&self, time: Duration) -> Result<f64> {
        let before = self.cpu()?;
        thread::sleep(time);
        Ok((self.cpu()? - before) / time.as_secs_f64() / 10.0)
    }

    /// Waits until the daemon is idle, for a few minutes at most.
    pub fn await_idle(&self) -> Result<()> {
        let has_children = || {
            let threads = fs::read_dir(self.0.join("task")).into_iter().flatten().flatten();
            threads.flat_map(|thread| fs::read(thread.path().join("children"))).any(|list| !list.is_empty())
        };
        for _ in 0..2000 {
            if self.load(Duration::from_millis(100))? < 2.0 && !has_children() {
                break;
            }
        }
        Ok(())
    }

    /// The peak resident memory in MiB, excluding children.
    pub fn peak_memory(&self) -> Result<f64> {
        let status = fs::read_to_string(self.0.join("status"))?;
        let peak = status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next());
        Ok(peak.context("no VmHWM")?.parse::<f64>()? / 1024.0)
    }
}
