//! Keeps the VXLAN device, its addresses, and each peer's neighbour and FDB entries as the plan wants them.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use selvedge_model::{Family, Repaired, Repairs, unspecified};
use selvedge_netlink::route::{Address, LinkKind, Mac, Routing, RtnetlinkEvent, VxlanSettings};
use selvedge_plan::{OverlayConfig, Peer};

use super::{NAME, Tunnel, mac, next_hop};
use crate::{sysctls, tracker::Tracker};

#[derive(Default)]
pub struct Device {
    /// Each peer's MAC, with its underlay address.
    fdb: Tracker<Mac, IpAddr>,
    /// Each peer's next-hop addresses, with its MAC.
    neighbours: Tracker<IpAddr, Mac>,
    /// The node's address, if a link has had it. It may be missing now, while that link is being made again.
    own_address: Option<IpAddr>,
}

impl Device {
    /// Creates or corrects the device, and returns its index. The entries that the kernel has are read back, and no
    /// peer is wanted until [`want_peer`](Self::want_peer) is called for it again.
    pub fn set_up(
        &mut self,
        routing: &mut Routing,
        tunnel: Tunnel,
        config: &OverlayConfig,
        repairs: &mut Repairs,
    ) -> Result<u32> {
        if routing.addresses()?.iter().any(|own| own.net.addr() == config.address) {
            self.own_address = Some(config.address);
        }
        // Behind NAT, the route to each peer chooses the source.
        let local = self.own_address.filter(|&own| own == config.address);
        let (index, was_correct) = set_up_link(routing, tunnel, config, local)
            .with_context(|| format!("cannot set up the VXLAN device {NAME}"))?;
        repairs.note(Repaired::Link, (!was_correct).into());

        let gateways = config.subnets.iter().map(|subnet| IpNet::from(subnet.gateway()));
        // Peers use this address as their next hop, whatever link-local addresses the host generates itself.
        let link_local = config
            .subnet(Family::V6)
            .map(|subnet| IpNet::new_assert(next_hop(subnet, mac(&config.subnets)), 64));
        let present = routing.addresses()?;
        for net in gateways.chain(link_local) {
            let address = Address { link: index, net };
            if !present.contains(&address) {
                routing.add_address(address).with_context(|| format!("cannot add {net} to {NAME}"))?;
                repairs.note(Repaired::Address, 1);
            }
        }

        repairs.note(Repaired::Neighbour, self.fdb.reset(routing.remotes(index)?));
        repairs.note(Repaired::Neighbour, self.neighbours.reset(routing.neighbours(index)?));
        Ok(index)
    }

    /// A directly routed peer gets its entries too, because the other address family may still use the tunnel.
    pub fn want_peer(&mut self, config: &OverlayConfig, peer: &Peer, wanted: bool) {
        let mac = mac(&peer.subnets);
        self.fdb.want(mac, wanted.then_some(peer.address));
        for &subnet in peer.subnets.iter().filter(|subnet| config.subnet(subnet.family()).is_some()) {
            self.neighbours.want(next_hop(subnet, mac), wanted.then_some(mac));
        }
    }

    /// Tries every pending entry, and returns one of the errors if any failed.
    pub fn write(&mut self, routing: &mut Routing, index: u32) -> Result<()> {
        let fdb_errors = self.fdb.write_all(|&mac, remote| match remote {
            Some(&remote) => routing.set_remote(index, mac, remote),
            None => routing.delete_remote(index, mac),
        });
        let neighbour_errors = self.neighbours.write_all(|&address, mac| match mac {
            Some(&mac) => routing.set_neighbour(index, address, mac),
            None => routing.delete_neighbour(index, address),
        });
        if let Some(error) = fdb_errors.values().chain(neighbour_errors.values()).next() {
            bail!("cannot write the routes and neighbours of {NAME}: {error}");
        }
        Ok(())
    }

    /// Whether `event` shows that the device or one of its entries differs from what was written. The kernel does not
    /// say who changed a link or an FDB entry, so our own changes arrive here too.
    pub fn is_affected_by(&self, event: &RtnetlinkEvent, index: u32, config: &OverlayConfig) -> bool {
        match *event {
            RtnetlinkEvent::Link { ref link, is_toggled, .. } if link.index == index => {
                let is_correct =
                    link.name == NAME && link.mtu == config.mtu && link.mac == Some(mac(&config.subnets));
                if link.up { !is_correct } else { is_toggled }
            }
            RtnetlinkEvent::Address { address, is_gone } => is_gone && address.link == index,
            RtnetlinkEvent::Neighbour { link, address, mac, is_fdb: true, is_permanent } if link == index => {
                let written = mac.and_then(|mac| self.fdb.written().get(&mac));
                written.is_some_and(|&written| !is_permanent || address != written)
            }
            RtnetlinkEvent::Neighbour { link, address, mac, is_permanent, .. } if link == index => {
                let written = self.neighbours.written().get(&address);
                written.is_some_and(|&written| !is_permanent || mac != Some(written))
            }
            _ => false,
        }
    }
}

/// Returns the link's index, and whether the link was already up and correct.
fn set_up_link(
    routing: &mut Routing,
    Tunnel { vxlan }: Tunnel,
    config: &OverlayConfig,
    local: Option<IpAddr>,
) -> Result<(u32, bool)> {
    let mac = mac(&config.subnets);
    let settings = VxlanSettings { vni: vxlan.vni, port: vxlan.port, local, learning: false };
    let link = match routing.link(NAME)? {
        Some(link) if link.kind == LinkKind::Vxlan(settings) && link.mac == Some(mac) => link,
        _ => {
            routing.delete_link(NAME)?;
            let settings =
                VxlanSettings { local: local.or(Some(unspecified(Family::of(config.address)))), ..settings };
            routing.add_vxlan(NAME, mac, settings).context("the kernel needs CONFIG_VXLAN, and a free VNI")?
        }
    };
    if link.mtu != config.mtu {
        routing.set_mtu(link.index, config.mtu)?;
    }
    if config.subnet(Family::V6).is_some() {
        sysctls::enable_ipv6(NAME)?;
    }
    if !link.up {
        routing.set_up(link.index).with_context(|| format!("cannot open UDP port {}", vxlan.port))?;
    }
    Ok((link.index, link.up && link.mtu == config.mtu))
}

/// Deletes the device if it exists, and returns a description of what was removed.
pub fn remove(routing: &mut Routing) -> Result<Option<String>> {
    if routing.link(NAME)?.is_none() {
        return Ok(None);
    }
    routing.delete_link(NAME)?;
    Ok(Some(format!("removed link {NAME}")))
}
