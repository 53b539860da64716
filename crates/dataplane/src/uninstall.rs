//! Removes the data plane, going by what is in the kernel.

use std::{path::Path, thread, time::Duration};

use anyhow::{Context, Result};
use selvedge_netlink::{
    nftables::{Batch, Chain, Nftables},
    route::{LinkKind, Routing},
};

use crate::{overlay, ruleset::ENTRANCES, sysctls, table};

/// Returns a description of each thing that it removed or put back.
pub fn uninstall(run_dir: &Path) -> Result<Vec<String>> {
    let mut routing = Routing::open()?;
    crate::is_installed().context("this takes root")?;

    // Sysctls go first, so that loopback is never open without its guard. A bridge is the sign of Docker,
    // Podman or libvirt, which may have come to rely on the forwarding that they found switched on.
    let bridged = routing.links()?.iter().any(|link| link.kind == LinkKind::Bridge);
    let restored = sysctls::restore(run_dir, bridged)?;
    let mut done: Vec<_> = restored.iter().map(|name| format!("put back sysctl net/{name}")).collect();

    done.extend(remove_tables()?);
    done.extend(overlay::remove(&mut routing)?);
    Ok(done)
}

/// Describes each.
pub fn remove_tables() -> Result<Vec<String>> {
    let (mut nftables, mut done) = (Nftables::open()?, Vec::new());
    for name in table::own_tables(&mut nftables)? {
        close(&mut nftables, &name).with_context(|| format!("cannot close table {name}"))?;
        table::delete(&mut nftables, &name).with_context(|| format!("cannot remove table {name}"))?;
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
