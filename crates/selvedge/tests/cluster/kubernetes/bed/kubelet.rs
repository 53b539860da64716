//! A real kubelet with its containerd.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::process::Signal;
use selvedge_lab::{Daemon, Host, eventually};

use super::control_plane::{ControlPlane, repository};
use crate::PROGRAM;

/// Dropping it ends everything on the node, and removes its cgroups.
pub struct Kubelet {
    machine: Option<Daemon>,
    cgroups: Vec<PathBuf>,
}

impl Kubelet {
    /// Returns at once.
    pub fn start(api: &ControlPlane, node: &Host, images: &Path) -> Result<Self> {
        symlink(images, node.path("images"))?;
        let mut kubelet = Self { machine: None, cgroups: Vec::new() };
        let name = format!("selvedge-test-{}-{}", fs::read_link("/proc/self")?.display(), node.name);
        for parent in own_cgroups()? {
            let cgroup = parent.join(&name);
            fs::create_dir(&cgroup).with_context(|| cgroup.display().to_string())?;
            kubelet.cgroups.push(cgroup.clone());
            // A new cpuset takes no process until it has these.
            for file in ["cpuset.cpus", "cpuset.mems"].into_iter().filter(|file| cgroup.join(file).exists()) {
                fs::write(cgroup.join(file), fs::read(parent.join(file))?)?;
            }
        }
        let mut command = node.command("bash");
        command.env_clear().env("PATH", std::env::var("PATH")?);
        command.arg(repository().join("crates/selvedge/tests/cluster/kubernetes/bed/node.sh"));
        command.arg(node.path("")).args([&node.name, &node.addresses[0].to_string()]);
        command.arg(api.kubeconfig("admin")).args(&kubelet.cgroups);
        kubelet.machine = Some(Daemon::start(node, &mut command, "kubelet.log")?);
        Ok(kubelet)
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        if let Some(machine) = &mut self.machine {
            _ = machine.signal(Signal::KILL).and_then(|()| machine.await_end());
        }
        for cgroup in &self.cgroups {
            if let Err(error) = eventually(|| remove_cgroup(cgroup)) {
                eprintln!("cannot remove {}: {error}", cgroup.display());
            }
        }
    }
}

fn remove_cgroup(path: &Path) -> Result<()> {
    let children = fs::read_dir(path)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    children.into_iter().try_for_each(|child| remove_cgroup(&child))?;
    Ok(fs::remove_dir(path)?)
}

/// This process's, in each hierarchy.
fn own_cgroups() -> Result<Vec<PathBuf>> {
    let directory = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let hierarchy =
            if controllers.is_empty() { "unified" } else { controllers.trim_start_matches("name=") };
        Some(Path::new("/sys/fs/cgroup").join(hierarchy).join(path)).filter(|directory| directory.exists())
    };
    Ok(fs::read_to_string("/proc/self/cgroup")?.lines().filter_map(directory).collect())
}

/// Builds Selvedge's, busybox's and a pause image, and returns their directory. `SELVEDGE_TEST_IMAGE` names a
/// release's image, to be used in place of the program under test.
pub fn build_images(host: &Host) -> Result<PathBuf> {
    let (images, pause) = (host.path("images"), host.path("pause"));
    fs::create_dir(&images)?;
    let source = b"#include <unistd.h>\nint main(void) { for (;;) pause(); }\n";
    host.namespace.run(host.command("cc").args(["-x", "c", "-", "-o"]).arg(&pause), source)?;
    let build = |file: &str, program: &Path, name: Option<&str>| {
        let mut script = host.command(repository().join("scripts/image"));
        host.namespace.run(script.arg(images.join(file)).arg(program).args(name), b"").map(drop)
    };
    build("pause.tar", &pause, Some("localhost/pause:1"))?;
    build("busybox.tar", "/bin/busybox".as_ref(), Some("localhost/busybox:1"))?;
    match std::env::var_os("SELVEDGE_TEST_IMAGE") {
        Some(image) => symlink(image, images.join("selvedge.tar"))?,
        None => build("selvedge.tar", PROGRAM.as_ref(), None)?,
    }
    Ok(images)
}
