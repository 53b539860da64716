//! Puts back the host's side of workloads' links. What is inside a container is the container's.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use selvedge_model::{Repaired, Repairs};
use selvedge_netlink::route::{Alteration, MAIN_TABLE, NextHop};

use super::Workloads;
use crate::{
    Endpoint, LINK_PREFIX, ROUTE_PROTOCOL,
    link::{self, WORKLOAD_MAC},
};

impl Workloads {
    /// What a [`Monitor`](selvedge_netlink::route::Monitor) knows their routes by.
    pub fn routing_port(&self) -> Result<u32> {
        Ok(self.host.port()?)
    }

    /// Whether to call [`repair`](Self::repair).
    pub fn need_repair_after(&self, alteration: &Alteration) -> bool {
        let has = |address| self.iter().any(|(_, workload)| workload.addresses.contains(&address));
        match *alteration {
            Alteration::Link { ref link, is_toggled, .. } => {
                is_toggled
                    && !link.up
                    && link.name.starts_with(LINK_PREFIX)
                    && self.iter().any(|(id, _)| link::host_link(id) == link.name)
            }
            Alteration::Route { table, destination } => table == MAIN_TABLE && has(destination.addr()),
            Alteration::Neighbour { address, mac, is_kept, .. } => {
                !(is_kept && mac == Some(WORKLOAD_MAC)) && has(address)
            }
            Alteration::Address { .. } | Alteration::Policy => false,
            Alteration::Unknown => true,
        }
    }

    /// A link that is gone has taken the container's end along, and cannot be put back.
    pub fn repair(&mut self) -> Repairs {
        let mut repairs = Repairs::default();
        if let Err(error) = self.try_repair(&mut repairs) {
            tracing::warn!("cannot check the workloads' links: {error:#}");
        }
        repairs
    }

    fn try_repair(&mut self, repairs: &mut Repairs) -> Result<()> {
        let Self { host, state, .. } = self;
        if state.workloads.is_empty() {
            return Ok(());
        }
        let routes = host.routes()?.into_iter().filter(|route| route.protocol == ROUTE_PROTOCOL);
        let routes: HashMap<_, _> = routes.map(|route| (route.destination.addr(), route.next_hop)).collect();
        let neighbours: HashSet<_> = host.all_neighbours()?.into_iter().collect();
        // Last, so that a link which is going by itself is not taken for one that lost its route.
        let links: HashMap<_, _> = host.links()?.into_iter().map(|link| (link.name.clone(), link)).collect();

        for (id, entry) in &state.workloads {
            let Some(link) = links.get(&link::host_link(id)) else { continue };
            // What fails here is of a link that has just gone, and holds up no other.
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
