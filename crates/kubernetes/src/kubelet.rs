//! Finds the API server address that this node's kubelet uses. This needs the host's PID namespace (`hostPID`). The
//! kubelet's credentials are not used.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use kube::config::Kubeconfig;
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

/// Well-known kubeconfig paths, for a kubelet that is embedded in another program, as in k3s.
const WELL_KNOWN_KUBECONFIGS: [&str; 4] = [
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/snap/microk8s/current/credentials/kubelet.config",
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
];

/// Returns the server's URL, and the TLS server name if the kubeconfig overrides it.
pub fn server() -> Option<(String, Option<String>)> {
    let processes = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path());
    let from_flags = processes.filter(|process| is_kubelet(process)).filter_map(|process| {
        let file = kubeconfig_flag(&fs::read_to_string(process.join("cmdline")).ok()?)?;
        let file = fs::read_link(process.join("cwd")).unwrap_or_default().join(file);
        Some((process, file))
    });
    let well_known = WELL_KNOWN_KUBECONFIGS.map(|file| (PathBuf::from("/proc/1"), PathBuf::from(file)));
    from_flags.chain(well_known).find_map(|(process, file)| server_in(&read_as(&process, &file).ok()?))
}

/// Any pod can name its own process "kubelet", so the process must also be root's and in the host's PID namespace.
fn is_kubelet(process: &Path) -> bool {
    let pid_namespace = |process: &Path| fs::read_link(process.join("ns/pid")).ok();
    fs::read_to_string(process.join("comm")).is_ok_and(|name| name.trim() == "kubelet")
        && fs::metadata(process).is_ok_and(|directory| directory.uid() == 0)
        && pid_namespace(process)
            .is_some_and(|namespace| Some(namespace) == pid_namespace("/proc/self".as_ref()))
}

/// Returns the value of `--kubeconfig`. If the flag is repeated, the last value wins.
fn kubeconfig_flag(command_line: &str) -> Option<String> {
    let words: Vec<_> = command_line.split('\0').collect();
    let value = |(index, word): (usize, &&str)| match word.strip_prefix("--kubeconfig")? {
        "" => words.get(index + 1).map(|next| (*next).to_owned()),
        rest => rest.strip_prefix('=').map(str::to_owned),
    };
    words.iter().enumerate().rev().find_map(value)
}

/// Reads `file` as `process` would see it: symbolic links are resolved inside that process's root directory.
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
