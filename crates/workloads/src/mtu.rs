//! Changes the MTU of running workloads.

use std::fs::File;

use anyhow::{Context, Result};
use selvedge_netlink::{
    namespace,
    route::{Link, Routing},
};

use crate::{namespaces_of, workload_links};

/// Gives both ends of every workload's link this MTU, and returns the number of links that it changed.
pub fn set_mtu(host: &mut Routing, mtu: u32) -> Result<usize> {
    let (mut differing, mut changed) = (workload_links(host)?, 0);
    differing.retain(|link| link.mtu != mtu);
    if differing.is_empty() {
        return Ok(0);
    }
    for (namespace, links) in namespaces_of(differing)? {
        for link in links {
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
