//! Finds out where this node's kubelet reaches the API server. It takes the node's process ids (`hostPID`), and
//! uses nothing of the kubelet's credentials.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use kube::config::Kubeconfig;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

/// For a kubelet that is part of another program.
const USUAL_FILES: [&str; 4] = [
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/snap/microk8s/current/credentials/kubelet.config",
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
];

/// The server's URL, and the name to expect in its certificate if that is another.
pub fn server() -> Option<(String, Option<String>)> {
    let processes = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path());
    let named = processes.filter(|process| is_kubelet(process)).filter_map(|process| {
        let file = kubeconfig_flag(&fs::read_to_string(process.join("cmdline")).ok()?)?;
        let file = fs::read_link(process.join("cwd")).unwrap_or_default().join(file);
        Some((process, file))
    });
    let usual = USUAL_FILES.map(|file| (PathBuf::from("/proc/1"), PathBuf::from(file)));
    named.chain(usual).find_map(|(process, file)| server_in(&read_as(&process, &file).ok()?))
}

/// Any pod can call a process of its own "kubelet".
fn is_kubelet(process: &Path) -> bool {
    let pids = |process: &Path| fs::read_link(process.join("ns/pid")).ok();
    fs::read_to_string(process.join("comm")).is_ok_and(|name| name.trim() == "kubelet")
        && fs::metadata(process).is_ok_and(|directory| directory.uid() == 0)
        && pids(process).is_some_and(|its| Some(its) == pids("/proc/self".as_ref()))
}

/// The last one counts.
fn kubeconfig_flag(command_line: &str) -> Option<String> {
    let words: Vec<_> = command_line.split('\0').collect();
    let value = |(index, word): (usize, &&str)| match word.strip_prefix("--kubeconfig")? {
        "" => words.get(index + 1).map(|next| (*next).to_owned()),
        rest => rest.strip_prefix('=').map(str::to_owned),
    };
    words.iter().enumerate().rev().find_map(value)
}

/// Symbolic links mean what they mean to the process.
fn read_as(process: &Path, file: &Path) -> io::Result<String> {
    let root = File::open(process.join("root"))?;
    let opened = openat2(root, file, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT)?;
    io::read_to_string(File::from(opened))
}

fn server_in(text: &str) -> Option<(String, Option<String>)> {
    let file = Kubeconfig::from_yaml(text).ok()?;
    let context =
        file.contexts.into_iter().find(|context| Some(&context.name) == file.current_context.as_ref());
    let name = context?.context?.cluster;
    let cluster = file.clusters.into_iter().find(|cluster| cluster.name == name)?.cluster?;
    Some((cluster.server?, cluster.tls_server_name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flag_is_found_however_it_is_written() {
        let flag = |line: &str| kubeconfig_flag(&line.replace(' ', "\0"));
        assert_eq!(flag("kubelet --bootstrap-kubeconfig=/a --kubeconfig=/b").as_deref(), Some("/b"));
        assert_eq!(flag("kubelet --kubeconfig=/a --kubeconfig /b --v 2").as_deref(), Some("/b"));
        assert_eq!(flag("kubelet --kubeconfigs=/a"), None);
    }
}
