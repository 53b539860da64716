//! Removes the data plane. It needs no record of what was installed, only what it finds in the kernel.

use std::{collections::HashSet, path::Path, thread, time::Duration};

use anyhow::{Context, Result};
use selvedge_model::{Family, Frontend, Protocol};
use selvedge_netlink::{
    conntrack::Conntrack,
    nftables::{Batch, Chain, Element, Nftables},
    route::Routing,
};

use crate::{
    fast_path,
    forwarding::{self, Bridge},
    lease, overlay,
    ruleset::DNAT_CHAINS,
    schema::{Set, take_frontend},
    sysctls, table, tunnel,
};

/// Returns a description of each thing that was removed or restored.
pub fn uninstall(run_dir: &Path) -> Result<Vec<String>> {
    let mut routing = Routing::open()?;
    crate::is_installed().context("this takes root")?;

    // The fast path's connections depend on the sysctls until it is removed.
    let mut done = Vec::from_iter(fast_path::remove(&mut routing)?);

    // Sysctls are restored before the tables go, so that forwarding is never on without its guard rules. A bridge that is
    // not an uplink indicates Docker, Podman or libvirt, which may now rely on forwarding being on.
    let node_address = tunnel::local_address(&mut routing)?;
    let bridge = forwarding::bridges(node_address)?.into_iter().find(|bridge| !bridge.is_uplink);
    let (restored, still_forwards) = sysctls::restore(run_dir, bridge.is_some())?;
    done.extend(restored.iter().map(|name| format!("put back sysctl net/{name}")));
    done.extend(bridge.filter(|_| still_forwards).map(|Bridge { name, .. }| {
        format!(
            "left forwarding on for the owner of bridge {name}; the host now routes between all its links"
        )
    }));

    done.extend(remove_tables()?);
    done.extend(overlay::remove(&mut routing)?);
    Ok(done)
}

/// Removes our nftables tables, and returns a description of each.
pub fn remove_tables() -> Result<Vec<String>> {
    let mut nftables = Nftables::open()?;
    let mut done = Vec::new();
    for name in table::own_tables(&mut nftables)? {
        close(&mut nftables, &name).with_context(|| format!("cannot close table {name}"))?;
        let frontends = leased_frontends(&mut nftables, &name)?;
        table::delete(&mut nftables, &name).with_context(|| format!("cannot remove table {name}"))?;
        release_flows(&frontends).context("cannot clear UDP flows")?;
        done.push(format!("removed nftables table inet {name}"));
    }
    Ok(done)
}

/// Stops translating new connections, and gives the packets in flight time to pass. Deleting a table removes its maps
/// under those packets, and its rules would then refuse them instead of leaving them to another proxy.
fn close(nftables: &mut Nftables, table: &str) -> Result<()> {
    let mut batch = Batch::new(table);
    let is_entrance = |chain: &Chain| chain.table == table && DNAT_CHAINS.contains(&chain.name.as_str());
    for chain in nftables.chains()?.into_iter().filter(is_entrance) {
        batch.delete_chain(&chain.name);
    }
    nftables.commit(batch)?;
    thread::sleep(Duration::from_millis(100));
    Ok(())
}

/// The table's frontends if it uses a lease, and so runs ahead of another load balancer. Otherwise the set is empty.
fn leased_frontends(nftables: &mut Nftables, table: &str) -> Result<HashSet<Frontend>> {
    let mut frontends = HashSet::new();
    if lease::left(nftables, table).is_some() {
        let note = |mut element: Element| frontends.extend(take_frontend(&mut element.key, Family::V4));
        nftables.elements(table, &Set::Frontends.name(Family::V4), note)?;
    }
    Ok(frontends)
}

/// Deletes the UDP flows of these frontends. A client that keeps sending would otherwise keep its translation for ever,
/// and never reach the other load balancer.
fn release_flows(frontends: &HashSet<Frontend>) -> Result<()> {
    if frontends.is_empty() {
        return Ok(());
    }
    let mut conntrack = Conntrack::open()?;
    let mut ours = Vec::new();
    conntrack.for_each(|flow| {
        let requested = Frontend {
            address: flow.destination.ip(),
            protocol: Protocol::Udp,
            port: flow.destination.port(),
        };
        let is_served = [requested, requested.at_any_address(), Frontend { port: 0, ..requested }]
            .iter()
            .any(|frontend| frontends.contains(frontend));
        if is_served && flow.protocol == Protocol::Udp.number() && flow.translated_to.is_some() {
            ours.push(flow);
        }
    })?;
    for flow in &ours {
        conntrack.delete(flow)?;
    }
    Ok(())
}
