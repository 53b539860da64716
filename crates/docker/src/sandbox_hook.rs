//! Runs code in a container's network namespace before the container's process starts.
//!
//! `Join` names the namespace's file, and is the driver's last call for many endpoints. Docker 28 has mounted the
//! namespace by then. Docker 20.10 mounts it later, from a hook of runc. Both move the endpoint's link in afterwards.

use std::{
    fs::File,
    net::IpAddr,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use selvedge_netlink::{namespace, route::Routing};

/// How long Docker may take for one step of a container's start.
const TIMEOUT: Duration = Duration::from_secs(120);
const MOUNT_RECHECK_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
const LINK_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Calls `work` with the namespace at `sandbox`: before returning if it exists, and otherwise on a new thread as soon
/// as it does. An error is logged after the words in `failure`.
pub fn when_mounted(
    sandbox: PathBuf,
    failure: &'static str,
    work: impl FnOnce(File) -> Result<()> + Send + 'static,
) {
    match namespace::open(&sandbox) {
        Some(namespace) => log(&sandbox, failure, work(namespace)),
        None => in_background(sandbox, failure, work),
    }
}

/// Calls `work` on a new thread as soon as the link with `address` is up in the namespace at `sandbox`. It gets a
/// socket in that namespace, and the link's index.
pub fn when_link_is_up(
    sandbox: PathBuf,
    address: IpAddr,
    failure: &'static str,
    work: impl FnOnce(&mut Routing, u32) -> Result<()> + Send + 'static,
) {
    let path = sandbox.clone();
    in_background(sandbox, failure, move |namespace| {
        let mut routing = namespace::within(&namespace, Routing::open)??;
        let started = Instant::now();
        loop {
            if let Some(own) = routing.addresses()?.into_iter().find(|own| own.net.addr() == address)
                && routing.link_at(own.link)?.up
            {
                return work(&mut routing, own.link);
            }
            ensure!(path.exists(), "the container has stopped");
            ensure!(started.elapsed() < TIMEOUT, "no interface got the address {address}");
            thread::sleep(LINK_POLL_INTERVAL.max(started.elapsed() / 100));
        }
    });
}

fn in_background(
    sandbox: PathBuf,
    failure: &'static str,
    work: impl FnOnce(File) -> Result<()> + Send + 'static,
) {
    let path = sandbox.clone();
    let run = move || log(&path, failure, await_mount(&path).and_then(work));
    let spawned = thread::Builder::new().name("sandbox".into()).spawn(run);
    log(&sandbox, failure, spawned.map(drop).context("cannot start a thread"));
}

fn await_mount(sandbox: &Path) -> Result<File> {
    // This file signals every change to the mount table since it was opened.
    let mounts = File::open("/proc/self/mountinfo")?;
    let started = Instant::now();
    loop {
        if let Some(namespace) = namespace::open(sandbox) {
            return Ok(namespace);
        }
        ensure!(
            started.elapsed() < TIMEOUT,
            "it never appeared; the container did not start, or the agent cannot see dockerd's mounts"
        );
        _ = poll(&mut [PollFd::new(&mounts, PollFlags::PRI)], Some(&MOUNT_RECHECK_INTERVAL));
    }
}

fn log(sandbox: &Path, failure: &str, result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("{failure} in network namespace {}: {error:#}", sandbox.display());
    }
}
