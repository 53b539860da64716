//! Takes Selvedge off a node. It goes by what it finds, so it also clears up after a crash or a lost disk.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result};
use selvedge_docker::firewall::Firewall;
use selvedge_netlink::nftables::Ip;
use selvedge_protocol::Credentials;
use selvedge_workloads::{Workloads, cni, netavark, socket};

use crate::{Directories, Runtimes, listeners::ListenerWatch, peers::Peers, sole, standalone::Cache, swarm};

/// Returns a description of each thing that it did. A server's files in the same directory stay. On a Swarm's
/// node, `wait` must let the lease run out.
pub fn uninstall(
    directories: &Directories,
    docker_exec_root: &Path,
    wait: impl Fn(Duration),
) -> Result<Vec<String>> {
    let _sole = sole::claim(directories)?;
    let mut done = Vec::new();
    // Other nodes go on sending here until they hear that the agent is gone, or their own leases run out.
    let lease = selvedge_dataplane::lease_left().context("this takes root")?;
    if let Some(left) = lease {
        wait(left + swarm::LEASE_SPREAD);
        done.extend(swarm::uninstall_balancers(docker_exec_root)?);
    }
    done.extend(leave(directories)?);
    for ip in [Ip::V4, Ip::V6] {
        done.extend(Firewall::open(ip)?.remove()?);
    }
    let Directories { state, run, cni_conf, cni_bin, docker_plugins, netavark_plugins } = directories;
    let own = [
        ListenerWatch::path(state),
        swarm::saved_restrictions::path(state),
        Cache::stale_marker(run),
        Credentials::node_path(state),
        socket::path(run),
        Peers::path(run),
        selvedge_docker::driver::path(docker_plugins),
        netavark::path(netavark_plugins),
    ];
    for path in Workloads::files(state, run)
        .into_iter()
        .chain(own)
        .chain(Runtimes::files(state))
        .chain(cni::installed_files(cni_conf, cni_bin))
    {
        done.extend(selvedge_files::remove(&path)?.then(|| format!("removed {}", path.display())));
    }
    // Each goes only if it is empty.
    for directory in [state, run] {
        _ = fs::remove_dir(directory);
    }
    Ok(done)
}

/// Stops serving the cluster, for good. The workloads' links go too: their addresses will be someone else's.
pub fn leave(directories: &Directories) -> Result<Vec<String>> {
    let cache = Cache::path(&directories.state);
    let mut done =
        Vec::from_iter(selvedge_files::remove(&cache)?.then(|| format!("removed {}", cache.display())));
    let links = selvedge_workloads::remove_all_links()?;
    done.extend((links > 0).then(|| format!("removed the links of {links} workloads")));
    done.extend(selvedge_dataplane::uninstall(&directories.run)?);
    Ok(done)
}
