//! Keeps one VXLAN device, its addresses, and each peer's neighbour and FDB entries as the plan wants them.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use selvedge_model::{Family, Repaired, Repairs, unspecified};
use selvedge_netlink::route::{Address, LinkKind, Mac, Routing, RtnetlinkEvent, VxlanSettings};
use selvedge_plan::{OverlayConfig, Peer};

use super::{ENCRYPTED_VNI, Lane, Tunnel, link_local, mac, next_hop};
use crate::{sysctls, tracker::Tracker};

pub struct Device {
    lane: Lane,
    /// The WireGuard device beneath the encrypted lane.
    lower_link: Option<u32>,
    /// Each peer's MAC, with its address in the underlay or inside WireGuard.
    fdb: Tracker<Mac, IpAddr>,
    /// Each peer's next-hop addresses, with its MAC.
    neighbours: Tracker<IpAddr, Mac>,
    /// The node's address, if a link has had it. It may be missing now, while that link is being made again.
    own_address: Option<IpAddr>,
}

impl Device {
    pub fn new(lane: Lane) -> Self {
        Self {
            lane,
            lower_link: None,
            fdb: Tracker::default(),
            neighbours: Tracker::default(),
            own_address: None,
        }
    }

    /// Whether the kernel has an entry for the peer.
    pub fn has_peer(&self, peer: &Peer) -> bool {
        self.fdb.written().contains_key(&mac(&peer.subnets))
    }

    /// Creates or corrects the device, and returns its index. The entries that the kernel has are read back, and no
    /// peer is wanted until [`want_peer`](Self::want_peer) is called for it again.
    pub fn set_up(
        &mut self,
        routing: &mut Routing,
        tunnel: Tunnel,
        config: &OverlayConfig,
        lower_link: Option<u32>,
        repairs: &mut Repairs,
    ) -> Result<u32> {
        let name = self.lane.name();
        self.lower_link = lower_link;
        if routing.addresses()?.iter().any(|own| own.net.addr() == config.address) {
            self.own_address = Some(config.address);
        }
        // Behind NAT, the route to each peer chooses the source.
        let (vni, local) = match self.lane {
            Lane::Clear => (tunnel.vxlan.vni, self.own_address.filter(|&own| own == config.address)),
            Lane::Encrypted => (ENCRYPTED_VNI, Some(link_local(mac(&config.subnets)).into())),
        };
        let settings = VxlanSettings { vni, port: tunnel.port(), local, learning: false, lower_link };
        let (index, was_correct) = set_up_link(routing, name, settings, config)
            .with_context(|| format!("cannot set up the VXLAN device {name}"))?;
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
                routing.add_address(address).with_context(|| format!("cannot add {net} to {name}"))?;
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
        let remote = if self.lane == Lane::Clear { peer.address } else { link_local(mac).into() };
        self.fdb.want(mac, wanted.then_some(remote));
        for &subnet in peer.subnets.iter().filter(|subnet| config.subnet(subnet.family()).is_some()) {
            self.neighbours.want(next_hop(subnet, mac), wanted.then_some(mac));
        }
    }

    /// Tries every pending entry, but deletes none unless it `removes`. Returns one of the errors if any failed.
    pub fn write(&mut self, routing: &mut Routing, index: u32, removes: bool) -> Result<()> {
        let mut failure = None;
        let mut attempt =
            |result: selvedge_netlink::Result<()>| result.map_err(|error| failure = Some(error)).is_ok();
        self.fdb.flush(|&mac, remote| match remote {
            Some(&remote) => attempt(routing.set_remote(index, mac, remote, self.lower_link)),
            None => removes && attempt(routing.delete_remote(index, mac)),
        });
        self.neighbours.flush(|&address, mac| match mac {
            Some(&mac) => attempt(routing.set_neighbour(index, address, mac)),
            None => removes && attempt(routing.delete_neighbour(index, address)),
        });
        if let Some(error) = failure {
            bail!("cannot write the routes and neighbours of {}: {error}", self.lane.name());
        }
        Ok(())
    }

    /// Whether `event` shows that the device or one of its entries differs from what was written. The kernel does not
    /// say who changed a link or an FDB entry, so our own changes arrive here too.
    pub fn is_affected_by(&self, event: &RtnetlinkEvent, index: u32, config: &OverlayConfig) -> bool {
        match *event {
            RtnetlinkEvent::Link { ref link, is_toggled, .. } if link.index == index => {
                let is_correct = link.name == self.lane.name()
                    && link.mtu == config.mtu
                    && link.mac == Some(mac(&config.subnets));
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
    name: &str,
    settings: VxlanSettings,
    config: &OverlayConfig,
) -> Result<(u32, bool)> {
    let mac = mac(&config.subnets);
    let link = match routing.link(name)? {
        Some(link) if link.kind == LinkKind::Vxlan(settings) && link.mac == Some(mac) => link,
        _ => {
            routing.delete_link(name)?;
            let settings = VxlanSettings {
                local: settings.local.or(Some(unspecified(Family::of(config.address)))),
                ..settings
            };
            routing.add_vxlan(name, mac, settings).context("the kernel needs CONFIG_VXLAN, and a free VNI")?
        }
    };
    if link.mtu != config.mtu {
        routing.set_mtu(link.index, config.mtu)?;
    }
    if config.subnet(Family::V6).is_some() {
        sysctls::enable_ipv6(name)?;
    }
    if !link.up {
        routing.set_up(link.index).with_context(|| format!("cannot open UDP port {}", settings.port))?;
    }
    Ok((link.index, link.up && link.mtu == config.mtu))
}
