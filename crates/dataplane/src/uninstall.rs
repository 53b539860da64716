//! Removes the data plane, going by what is in the kernel.

use std::{collections::HashSet, path::Path, thread, time::Duration};

use anyhow::{Context, Result};
use selvedge_model::{Family, Frontend, Protocol};
use selvedge_netlink::{
    conntrack::Conntrack,
    nftables::{Batch, Chain, Element, Nftables},
    route::Routing,
};

use crate::{
    forwarding::{self, Bridge},
    lease, overlay,
    ruleset::ENTRANCES,
    schema::{Set, take_frontend},
    sysctls, table, tunnel,
};

/// Returns a description of each thing that it removed or put back.
pub fn uninstall(run_dir: &Path) -> Result<Vec<String>> {
    let mut routing = Routing::open()?;
    crate::is_installed().context("this takes root")?;

    // Sysctls go first, so that nothing is ever open without its guard. A bridge that is no uplink is the sign of
    // Docker, Podman or libvirt, which may have come to rely on the forwarding that they found switched on.
    let node_address = tunnel::local_address(&mut routing)?;
    let bridge = forwarding::bridges(node_address)?.into_iter().find(|bridge| !bridge.is_uplink);
    let (restored, still_forwards) = sysctls::restore(run_dir, bridge.is_some())?;
    let mut done: Vec<_> = restored.iter().map(|name| format!("put back sysctl net/{name}")).collect();
    done.extend(bridge.filter(|_| still_forwards).map(|Bridge { name, .. }| {
        format!(
            "left forwarding on for the owner of bridge {name}; the host now routes between all its links"
        )
    }));

    done.extend(remove_tables()?);
    done.extend(overlay::remove(&mut routing)?);
    Ok(done)
}

/// Describes each.
pub fn remove_tables() -> Result<Vec<String>> {
    let (mut nftables, mut done) = (Nftables::open()?, Vec::new());
    for name in table::own_tables(&mut nftables)? {
        close(&mut nftables, &name).with_context(|| format!("cannot close table {name}"))?;
        let frontends = leased_frontends(&mut nftables, &name)?;
        table::delete(&mut nftables, &name).with_context(|| format!("cannot remove table {name}"))?;
        release_flows(&frontends).context("cannot clear UDP flows")?;
        done.push(format!("removed nftables table inet {name}"));
    }
    Ok(done)
}

/// Lets no new connection in, and gives those that are in time to get through. A table that is deleted loses its maps
/// under the packets in flight, which it would then refuse instead of leaving them to another proxy.
fn close(nftables: &mut Nftables, table: &str) -> Result<()> {
    let mut batch = Batch::new(table);
    let is_entrance = |chain: &Chain| chain.table == table && ENTRANCES.contains(&chain.name.as_str());
    nftables.chains()?.into_iter().filter(is_entrance).for_each(|chain| batch.delete_chain(&chain.name));
    nftables.commit(batch)?;
    thread::sleep(Duration::from_millis(100));
    Ok(())
}

/// None for a table that is not ahead of another system's balancer.
fn leased_frontends(nftables: &mut Nftables, table: &str) -> Result<HashSet<Frontend>> {
    let mut frontends = HashSet::new();
    if lease::left(nftables, table).is_some() {
        let note = |mut element: Element| frontends.extend(take_frontend(&mut element.key, Family::V4));
        nftables.elements(table, &Set::Frontends.name(Family::V4), note)?;
    }
    Ok(frontends)
}

/// A UDP client that keeps sending would keep its translation for ever, and never reach that balancer.
fn release_flows(frontends: &HashSet<Frontend>) -> Result<()> {
    if frontends.is_empty() {
        return Ok(());
    }
    let (mut conntrack, mut ours) = (Conntrack::open()?, Vec::new());
    conntrack.for_each(|flow| {
        let asked = Frontend {
            address: flow.destination.ip(),
            protocol: Protocol::Udp,
            port: flow.destination.port(),
        };
        let is_served = [asked, asked.at_any_address(), Frontend { port: 0, ..asked }]
            .iter()
            .any(|it| frontends.contains(it));
        if is_served && flow.protocol == Protocol::Udp.number() && flow.translated_to.is_some() {
            ours.push(flow);
        }
    })?;
    Ok(ours.iter().try_for_each(|flow| conntrack.delete(flow))?)
}
