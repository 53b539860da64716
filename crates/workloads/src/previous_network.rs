//! Shares the node's subnet with the previous network, such as flannel, whose remaining workloads are on a bridge.
//! Their addresses are read from their network namespaces. The previous allocator's files cannot be trusted, because
//! they are not updated when a runtime removes one of those workloads through Selvedge's plugin.

use std::{collections::HashSet, net::IpAddr};

use anyhow::{Context, Result};
use selvedge_netlink::{
    route::{Link, LinkKind, Routing},
    sysctl,
};

use crate::{
    announce::announce_address,
    link::{LOOPBACK, link_to},
};

/// The previous allocator assigns addresses sequentially, and may still be assigning the next few.
const MARGIN: u32 = 8;

#[derive(Default)]
pub struct PreviousNetwork {
    /// Every address ever seen on the previous network's workloads. The cluster may still refer to them for a while.
    seen: HashSet<IpAddr>,
}

impl PreviousNetwork {
    /// Returns the addresses in the namespaces at the far end of every veth that is attached to a bridge.
    pub fn held(&mut self, host: &mut Routing) -> Result<HashSet<IpAddr>> {
        let mut held = HashSet::new();
        for port in
            host.links()?.into_iter().filter(|link| link.bridge.is_some() && link.kind == LinkKind::Veth)
        {
            let Some(namespace) = port.peer_namespace else { continue };
            let addresses = (host.addresses_in(namespace))
                .with_context(|| format!("cannot tell which addresses are in use behind {}", port.name))?;
            held.extend(addresses.iter().map(|address| address.net.addr()));
        }
        self.seen.extend(&held);
        Ok(held)
    }

    /// Whether the previous network has used `address` or may be about to, so that it should be allocated last.
    pub fn is_risky(&self, address: IpAddr) -> bool {
        let before = |steps: u32| match address {
            IpAddr::V4(address) => IpAddr::V4(address.to_bits().wrapping_sub(steps).into()),
            IpAddr::V6(address) => IpAddr::V6(address.to_bits().wrapping_sub(steps.into()).into()),
        };
        (0..=MARGIN).any(|steps| self.seen.contains(&before(steps)))
    }
}

/// The bridge on which the previous network's workloads resolve `address`. It can be found only while `address` has no
/// host route of its own.
pub fn bridge_of(host: &mut Routing, address: IpAddr) -> Option<Link> {
    let index = link_to(host, address).filter(|&index| index != LOOPBACK)?;
    host.link_at(index).ok().filter(|link| link.kind != LinkKind::Veth)
}

/// Makes the node answer ARP or neighbour solicitations for `address` on the previous network's bridge, if there is
/// one. Call this before adding the host route to `address`.
pub fn add_neighbour_proxy(host: &mut Routing, address: IpAddr) -> Result<()> {
    let Some(Link { index, name, mac, .. }) = bridge_of(host, address) else { return Ok(()) };
    let family = if address.is_ipv4() { "ipv4" } else { "ipv6" };
    // By default the kernel delays a proxy reply by up to 0.8 s.
    sysctl::set(&format!("{family}/neigh/{name}/proxy_delay"), 0)?;
    if address.is_ipv6() {
        sysctl::set(&format!("ipv6/conf/{name}/proxy_ndp"), 1)?;
    }
    host.add_proxy(index, address)
        .with_context(|| format!("cannot add a proxy neighbour entry for {address} on {name}"))?;
    // The address may have belonged to a workload on the bridge, so update stale neighbour entries. If this fails, they
    // expire within a minute.
    if let Some(Err(error)) = mac.map(|mac| announce_address(index, mac, address)) {
        tracing::debug!("cannot advertise {address} on {name}: {error}");
    }
    Ok(())
}

/// Undoes [`add_neighbour_proxy`]. Call this after the host route to `address` has been removed.
pub fn remove_neighbour_proxy(host: &mut Routing, address: IpAddr) -> Result<()> {
    Ok(bridge_of(host, address).map_or(Ok(()), |bridge| host.delete_proxy(bridge.index, address))?)
}
