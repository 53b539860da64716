//! Removes the data plane, going by what is in the kernel.

use std::path::Path;

use anyhow::{Context, Result};
use selvedge_netlink::{
    nftables::Nftables,
    route::{LinkKind, Routing},
};

use crate::{overlay, sysctls, table};

/// Returns a description of each thing that it removed or put back.
pub fn uninstall(run_dir: &Path) -> Result<Vec<String>> {
    let (mut nftables, mut routing) = (Nftables::open()?, Routing::open()?);
    let tables = table::own_tables(&mut nftables).context("this takes root")?;

    // Sysctls go first, so that loopback is never open without its guard. A bridge is the sign of Docker,
    // Podman or libvirt, which may have come to rely on the forwarding that they found switched on.
    let bridged = routing.links()?.iter().any(|link| link.kind == LinkKind::Bridge);
    let restored = sysctls::restore(run_dir, bridged)?;
    let mut done: Vec<_> = restored.iter().map(|name| format!("put back sysctl net/{name}")).collect();

    for name in tables {
        table::delete(&mut nftables, &name).with_context(|| format!("cannot remove table {name}"))?;
        done.push(format!("removed nftables table inet {name}"));
    }
    done.extend(overlay::remove(&mut routing)?);
    Ok(done)
}
