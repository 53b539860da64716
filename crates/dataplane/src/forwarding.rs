//! Finds out what the host would forward if Selvedge had not turned forwarding on.

use std::{net::IpAddr, path::Path};

use anyhow::Result;
use selvedge_model::Family;
use selvedge_netlink::route::{Link, LinkKind, Routing, RtnetlinkEvent};
use selvedge_plan::Local;

use crate::sysctls;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ForwardingGuard {
    /// The families in which Selvedge has turned forwarding on, or is about to. Other families are not filtered.
    pub families: Vec<GuardedFamily>,
    /// The bridges that attach the host to a network of other machines. They count as ordinary links.
    pub uplink_bridges: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuardedFamily {
    pub family: Family,
    /// The links that had forwarding turned on for themselves.
    pub forwarding_links: Vec<String>,
    /// Whether the table has a set of workloads in this family.
    pub has_workloads: bool,
}

impl ForwardingGuard {
    pub fn read(local: &Local, run_dir: &Path) -> Result<Self> {
        let mut guard = Self::default();
        if !local.network.capabilities.overlay {
            return Ok(guard);
        }
        // Forwarding stays on when a node loses its overlay or a family, so the guard must stay too.
        for family in [Family::V4, Family::V6] {
            let is_needed = local.overlay.as_ref().is_some_and(|config| config.subnet(family).is_some());
            let forwarding_links = if is_needed {
                sysctls::forwarded_before(family, run_dir)?
            } else {
                sysctls::saved_forwarding(family, run_dir)?
            };
            if let Some(forwarding_links) = forwarding_links {
                guard.families.push(GuardedFamily {
                    family,
                    forwarding_links,
                    has_workloads: local.families.contains(&family),
                });
            }
        }
        if !guard.families.is_empty() {
            let uplinks = bridges(local.overlay.as_ref().map(|config| config.address))?
                .into_iter()
                .filter(|bridge| bridge.is_uplink);
            guard.uplink_bridges = uplinks.map(|bridge| bridge.name).collect();
        }
        Ok(guard)
    }

    /// Whether a bridge may have become an uplink, or ceased to be one.
    pub fn is_changed_by(&self, event: &RtnetlinkEvent) -> bool {
        let RtnetlinkEvent::Link { link, .. } = event else { return false };
        let may_be_port = link.bridge.is_some() || !self.uplink_bridges.is_empty();
        !self.families.is_empty() && leads_to_other_machines(link) && may_be_port
    }
}

pub struct Bridge {
    pub name: String,
    /// Whether the bridge has the node's address, or a port such as a network card, a bond or a VLAN.
    pub is_uplink: bool,
}

pub fn bridges(node_address: Option<IpAddr>) -> Result<Vec<Bridge>> {
    let mut routing = Routing::open()?;
    let links = routing.links()?;
    let addresses = routing.addresses()?;
    let masters = links.iter().filter(|link| leads_to_other_machines(link)).filter_map(|link| link.bridge);
    let with_address =
        addresses.iter().filter(|own| Some(own.net.addr()) == node_address).map(|own| own.link);
    let uplinks: Vec<_> = masters.chain(with_address).collect();
    let bridges = links.iter().filter(|link| link.kind == LinkKind::Bridge);
    Ok(bridges
        .map(|link| Bridge { name: link.name.clone(), is_uplink: uplinks.contains(&link.index) })
        .collect())
}

fn leads_to_other_machines(link: &Link) -> bool {
    link.kind == LinkKind::Other
}
