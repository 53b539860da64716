//! Compares CNI ADD with that of the `bridge` and `host-local` plugins, which flannel uses.

use std::{fs, os::unix::fs::symlink, thread, time::Instant};

use anyhow::{Context, Result};
use rustix::{
    mount::{MountFlags, MountPropagationFlags, mount, mount_change},
    thread::{UnshareFlags, unshare_unsafe},
};
use selvedge_lab::{Host, Namespace, Plugin};

use crate::{
    kubernetes::Kubernetes,
    report::{Report, Sample, heading, milliseconds},
};

pub fn compare(bed: &Kubernetes, selvedge: &Host, flannel: &Host, report: &mut Report) -> Result<()> {
    // The bridge plugin's wrapper script is removed, so that both plugins are timed without one.
    fs::remove_file(flannel.path("bin/bridge"))?;
    for plugin in ["bridge", "host-local"] {
        symlink(format!("/usr/lib/cni/{plugin}"), flannel.path("bin").join(plugin))?;
    }
    // The pods are not deleted, so that the nodes fill up as real ones do.
    let mut pods = Vec::new();
    let times = Sample::take_in_turn(61, &[selvedge, flannel], |node| {
        let pod = Plugin::new(bed.lab.sandbox(), node, &format!("pod{}", pods.len()))?;
        pods.push(pod.clone());
        attach(pod)
    })?;
    heading("Attaching a pod", &["work", "Selvedge", "flannel", "ratio", "target"]);
    report.compare("CNI ADD", "ms", &times, 2.0);
    Ok(())
}

/// Returns the time of a CNI ADD in milliseconds.
fn attach(mut plugin: Plugin) -> Result<f64> {
    let descriptor =
        plugin.namespace.path().file_name().context("the namespace has no descriptor")?.to_owned();
    // `bridge` looks up its own process in `/proc`, so both plugins get a `/proc` of the sandbox's PID namespace.
    let timed = move || {
        // SAFETY: the file descriptor table is not unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        mount("proc", "/proc", "proc", MountFlags::empty(), None)?;
        plugin.namespace = Namespace::open(std::path::Path::new("/proc/1/fd").join(descriptor))?;
        let start = Instant::now();
        plugin.run("ADD").map(|_| milliseconds(start))
    };
    thread::spawn(timed).join().expect("the thread panicked")
}
