//! Shares the node's subnet with the network that had it before, such as flannel's, whose workloads are on a
//! bridge. What they hold is read from their own namespaces: an allocator's files are not told when a runtime
//! removes one of them through our plugin.

use std::{collections::HashSet, net::IpAddr};

use anyhow::{Context, Result};
use selvedge_netlink::{
    route::{Link, LinkKind, Routing},
    sysctl,
};

use crate::{
    advert::advertise,
    link::{LOOPBACK, link_to},
};

/// The other allocator goes on from its last address, and may be in the middle of giving out the next few.
const MARGIN: u32 = 8;

#[derive(Default)]
pub struct Former {
    /// All that its workloads were ever seen to hold. The cluster may remember them for a while.
    seen: HashSet<IpAddr>,
}

impl Former {
    /// The addresses of whatever is at the other end of a bridge's ports.
    pub fn held(&mut self, host: &mut Routing) -> Result<HashSet<IpAddr>> {
        let mut held = HashSet::new();
        for port in
            host.links()?.into_iter().filter(|link| link.bridge.is_some() && link.kind == LinkKind::Veth)
        {
            let Some(namespace) = port.far_namespace else { continue };
            let addresses = (host.addresses_in(namespace))
                .with_context(|| format!("cannot tell which addresses are in use behind {}", port.name))?;
            held.extend(addresses.iter().map(|address| address.net.addr()));
        }
        self.seen.extend(&held);
        Ok(held)
    }

    /// Whether `address` is better left for last.
    pub fn is_doubtful(&self, address: IpAddr) -> bool {
        let before = |steps: u32| match address {
            IpAddr::V4(address) => IpAddr::V4(address.to_bits().wrapping_sub(steps).into()),
            IpAddr::V6(address) => IpAddr::V6(address.to_bits().wrapping_sub(steps.into()).into()),
        };
        (0..=MARGIN).any(|steps| self.seen.contains(&before(steps)))
    }
}

/// The bridge on which the former network's workloads look for `address`, while it has no route of its own.
pub fn bridge_of(host: &mut Routing, address: IpAddr) -> Option<Link> {
    let index = link_to(host, address).filter(|&index| index != LOOPBACK)?;
    host.link_at(index).ok().filter(|link| link.kind != LinkKind::Veth)
}

/// Has the node answer for `address` on the bridge, if there is one. Call this before it gets its route.
pub fn stand_in(host: &mut Routing, address: IpAddr) -> Result<()> {
    let Some(Link { index, name, mac, .. }) = bridge_of(host, address) else { return Ok(()) };
    let family = if address.is_ipv4() { "ipv4" } else { "ipv6" };
    // By default an answer for another is held back for up to 0.8 s.
    sysctl::set(&format!("{family}/neigh/{name}/proxy_delay"), 0)?;
    if address.is_ipv6() {
        sysctl::set(&format!("ipv6/conf/{name}/proxy_ndp"), 1)?;
    }
    host.add_proxy(index, address).with_context(|| format!("cannot answer for {address} on {name}"))?;
    // It may have been one of theirs. If this fails, they find out by themselves within a minute.
    if let Some(Err(error)) = mac.map(|mac| advertise(index, mac, address)) {
        tracing::debug!("cannot advertise {address} on {name}: {error}");
    }
    Ok(())
}

/// Undoes [`stand_in`]. Call this when `address` has lost its route.
pub fn stand_down(host: &mut Routing, address: IpAddr) -> Result<()> {
    Ok(bridge_of(host, address).map_or(Ok(()), |bridge| host.delete_proxy(bridge.index, address))?)
}
