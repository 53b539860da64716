//! Finds the network namespaces of running workloads, by their links.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::PathBuf,
};

use anyhow::Result;
use selvedge_netlink::{
    namespace,
    route::{Link, LinkKind, Routing},
};

use crate::LINK_PREFIX;

/// The host's ends of the workloads' links.
pub fn workload_links(host: &mut Routing) -> Result<Vec<Link>> {
    let mut links = host.links()?;
    links.retain(|link| link.kind == LinkKind::Veth && link.name.starts_with(LINK_PREFIX));
    Ok(links)
}

/// Each namespace that holds the other end of some of these links, with those links. The search goes only as far as the
/// iterator is taken.
pub fn namespaces_of(links: Vec<Link>) -> Result<impl Iterator<Item = (File, Vec<Link>)>> {
    let mut by_id = HashMap::<_, Vec<_>>::new();
    for link in links {
        if let Some(id) = link.peer_namespace {
            by_id.entry(id).or_default().push(link);
        }
    }
    let (mut host, mut namespaces) = (Routing::open()?, all());
    Ok(std::iter::from_fn(move || {
        while !by_id.is_empty() {
            let namespace = namespaces.next()?;
            let id = host.namespace_id(namespace.as_fd()).ok().flatten();
            if let Some(links) = id.and_then(|id| by_id.remove(&id)) {
                return Some((namespace, links));
            }
        }
        None
    }))
}

/// Every network namespace that has a process, a name or an open descriptor, in that order. The path that a runtime gave
/// may be gone, or hidden from the agent's pod.
fn all() -> impl Iterator<Item = File> {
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
