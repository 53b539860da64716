//! Repairs the host's side of the workloads' links. Configuration inside a container is never repaired.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use selvedge_model::{Repaired, Repairs, words::counted};
use selvedge_netlink::route::{MAIN_TABLE, NextHop, RtnetlinkEvent};

use super::Workloads;
use crate::{
    Endpoint, LINK_PREFIX, ROUTE_PROTOCOL,
    link::{self, WORKLOAD_MAC},
};

impl Workloads {
    /// The netlink port id by which a [`Monitor`](selvedge_netlink::route::Monitor) recognises changes that this
    /// registry made.
    pub fn routing_port(&self) -> Result<u32> {
        Ok(self.host.port()?)
    }

    /// Whether the event may have broken a workload's link, so that [`repair`](Self::repair) should be called.
    pub fn need_repair_after(&self, event: &RtnetlinkEvent) -> bool {
        let is_workload_address =
            |address| self.iter().any(|(_, workload)| workload.addresses.contains(&address));
        match *event {
            RtnetlinkEvent::Link { ref link, is_toggled, .. } => {
                is_toggled
                    && !link.up
                    && link.name.starts_with(LINK_PREFIX)
                    && self.iter().any(|(id, _)| link::host_link(id) == link.name)
            }
            RtnetlinkEvent::Route { table, destination, .. } => {
                table == MAIN_TABLE && is_workload_address(destination.addr())
            }
            RtnetlinkEvent::Neighbour { address, mac, is_permanent, .. } => {
                !(is_permanent && mac == Some(WORKLOAD_MAC)) && is_workload_address(address)
            }
            RtnetlinkEvent::Address { .. } | RtnetlinkEvent::RoutingRule => false,
            RtnetlinkEvent::Lost => true,
        }
    }

    /// Restores link state, neighbour entries and routes. A deleted veth cannot be restored, because its container end
    /// is gone too.
    pub fn repair(&mut self) -> Repairs {
        let mut repairs = Repairs::default();
        if let Err(error) = self.try_repair(&mut repairs) {
            tracing::warn!("cannot check the workloads' links: {error:#}");
        }
        repairs
    }

    /// Gives the running workloads the MTU that new ones get.
    pub fn set_mtu(&mut self, mtu: u32) {
        match crate::mtu::set_mtu(&mut self.host, mtu) {
            Ok(0) => {}
            Ok(changed) => tracing::info!("changed the MTU of {} to {mtu}", counted(changed, "workload")),
            Err(error) => tracing::warn!("cannot change the workloads' MTU: {error:#}"),
        }
    }

    fn try_repair(&mut self, repairs: &mut Repairs) -> Result<()> {
        let Self { host, state, .. } = self;
        if state.workloads.is_empty() {
            return Ok(());
        }
        let routes = host.routes()?.into_iter().filter(|route| route.protocol == ROUTE_PROTOCOL);
        let routes: HashMap<_, _> = routes.map(|route| (route.destination.addr(), route.next_hop)).collect();
        let neighbours: HashSet<_> = host.all_neighbours()?.into_iter().collect();
        // Links are read last, so that a link that is being deleted is not mistaken for one that lost its route.
        let links: HashMap<_, _> = host.links()?.into_iter().map(|link| (link.name.clone(), link)).collect();

        for (id, entry) in &state.workloads {
            let Some(link) = links.get(&link::host_link(id)) else { continue };
            // A failure here means that the link has just been deleted. It must not stop the repair of other links.
            let mut note =
                |kind, result: selvedge_netlink::Result<()>| repairs.note(kind, result.is_ok().into());
            if !link.up {
                note(Repaired::Link, host.set_up(link.index));
            }
            for &address in &entry.workload.addresses {
                if !Endpoint::is_endpoint(id) && !neighbours.contains(&(link.index, address, WORKLOAD_MAC)) {
                    note(Repaired::Neighbour, host.set_neighbour(link.index, address, WORKLOAD_MAC));
                }
                if routes.get(&address) != Some(&NextHop::Link(link.index)) {
                    note(
                        Repaired::Route,
                        host.set_route(&link::route(address.into(), NextHop::Link(link.index))),
                    );
                }
            }
        }
        Ok(())
    }
}
