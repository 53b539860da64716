//! The real kube-proxy.

use std::{fs, os::unix::fs::symlink, process::Command};

use anyhow::Result;
use rustix::process::Signal;
use selvedge_lab::{Daemon, Host};
use selvedge_model::Family;

use super::{control_plane::ControlPlane, flannel};

pub struct KubeProxy(pub Daemon);

impl KubeProxy {
    /// Starts kube-proxy without waiting for it. `mode` is `iptables` or `nftables`.
    pub fn start(api: &ControlPlane, families: &[Family], node: &Host, mode: &str) -> Result<Self> {
        let ranges = Vec::from_iter(families.iter().copied().map(flannel::range)).join(",");
        let mut command = command(node)?;
        command.arg("--kubeconfig").arg(api.kubeconfig("admin"));
        command.args(["--hostname-override", &node.name, "--cluster-cidr", &ranges, "--proxy-mode", mode]);
        // Without the first two flags, kube-proxy would change settings outside the node's network namespace.
        command.args(["--conntrack-max-per-core=0", "--oom-score-adj=0", "--iptables-min-sync-period=0"]);
        Daemon::start(node, &mut command, "kube-proxy.log").map(Self)
    }

    /// Stops kube-proxy, which leaves its rules in place.
    pub fn stop(mut self) -> Result<()> {
        self.0.signal(Signal::TERM)?;
        self.0.await_end().map(drop)
    }

    pub fn clean_up(node: &Host) -> Result<()> {
        node.namespace.run(command(node)?.args(["--cleanup", "--oom-score-adj=0"]), b"").map(drop)
    }
}

/// kube-proxy uses iptables-legacy, as this crate's flannel does, and an xtables lock that is private to the node.
fn command(node: &Host) -> Result<Command> {
    let programs = node.path("legacy");
    if fs::create_dir(&programs).is_ok() {
        for name in ["iptables", "ip6tables"]
            .iter()
            .flat_map(|tool| ["", "-save", "-restore"].map(|suffix| format!("{tool}{suffix}")))
        {
            symlink("/usr/sbin/xtables-legacy-multi", programs.join(name))?;
        }
    }
    let mut command = node.command("kube-proxy");
    command.env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH")?));
    command.env("XTABLES_LOCKFILE", node.path("xtables.lock"));
    Ok(command)
}
