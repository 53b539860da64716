//! Changes the MTU of running workloads.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::PathBuf,
};

use anyhow::{Context, Result};
use selvedge_netlink::{
    namespace,
    route::{Link, LinkKind, Routing},
};

use crate::LINK_PREFIX;

/// Gives both ends of every workload's link this MTU, and returns the number of links that it changed.
pub fn set_mtu(host: &mut Routing, mtu: u32) -> Result<usize> {
    let mut by_namespace = HashMap::<_, Vec<_>>::new();
    for link in host.links()? {
        let differs = link.kind == LinkKind::Veth && link.name.starts_with(LINK_PREFIX) && link.mtu != mtu;
        if let Some(id) = link.peer_namespace.filter(|_| differs) {
            by_namespace.entry(id).or_default().push(link);
        }
    }
    let (mut namespaces, mut changed) = (namespaces(), 0);
    while !by_namespace.is_empty()
        && let Some(namespace) = namespaces.next()
    {
        for link in host
            .namespace_id(namespace.as_fd())?
            .and_then(|id| by_namespace.remove(&id))
            .into_iter()
            .flatten()
        {
            match resize(host, &namespace, &link, mtu) {
                Ok(has_changed) => changed += usize::from(has_changed),
                Err(error) => tracing::warn!("cannot change the MTU of {}: {error:#}", link.name),
            }
        }
    }
    Ok(changed)
}

/// An MTU that was set inside the container, as the `tuning` plugin does, is left alone.
fn resize(host: &mut Routing, namespace: &File, host_end: &Link, mtu: u32) -> Result<bool> {
    let mut container = namespace::within(namespace, Routing::open)??;
    let container_end = container.link_at(host_end.peer.context("it has no other end")?)?;
    if container_end.mtu != host_end.mtu {
        return Ok(false);
    }
    container.set_mtu(container_end.index, mtu)?;
    host.set_mtu(host_end.index, mtu)?;
    Ok(true)
}

/// Every network namespace that has a process, a name or an open descriptor, in that order. The path that a runtime gave
/// may be gone, or hidden from the agent's pod.
fn namespaces() -> impl Iterator<Item = File> {
    let entries = |directory: PathBuf| {
        fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
    };
    let processes = || entries("/proc".into());
    let descriptors = processes().flat_map(move |process| entries(process.join("fd")));
    let is_namespace = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|target| target.to_string_lossy().starts_with("net:["))
    };
    let mut seen = HashSet::new();
    (processes().map(|process| process.join("ns/net")))
        .chain(entries("/proc/1/root/run/netns".into()))
        .chain(descriptors.filter(is_namespace))
        .filter(move |path| fs::metadata(path).is_ok_and(|file| seen.insert(file.ino())))
        .filter_map(|path| namespace::open(&path))
}
