//! Assigns the frontends' addresses to the loopback interface, so that the namespace answers ARP for them.
//!
//! The load balancer beneath ours assigns an address only once it has a backend itself. It uses another link, so both
//! assignments can exist. Ours expire with the lease.

use std::{collections::HashSet, net::IpAddr, time::Instant};

use anyhow::Result;
use selvedge_netlink::route::{Address, Routing};
use selvedge_plan::{Delta, Plan};

const LOOPBACK_INDEX: u32 = 1;

#[derive(Default)]
pub struct FrontendAddresses {
    assigned: HashSet<IpAddr>,
    /// When all of `assigned` expire. None after an error, which makes the next call assign all again.
    expiry: Option<Instant>,
}

impl FrontendAddresses {
    pub fn apply(&mut self, plan: &Plan, delta: &Delta, lease: Instant) -> Result<()> {
        let is_renewal = self.expiry.take() != Some(lease);
        if is_renewal || !delta.frontends.is_empty() {
            let mut routing = Routing::open()?;
            let on_loopback = |address: IpAddr| Address { link: LOOPBACK_INDEX, net: address.into() };
            let wanted: HashSet<_> = plan.frontends.keys().map(|frontend| frontend.address).collect();
            for &gone in self.assigned.difference(&wanted) {
                routing.delete_address(on_loopback(gone))?;
            }
            let before = std::mem::replace(&mut self.assigned, wanted);
            if let Some(lifetime) = lease.checked_duration_since(Instant::now()) {
                for &address in self.assigned.iter().filter(|address| is_renewal || !before.contains(address))
                {
                    routing.add_expiring_address(on_loopback(address), lifetime)?;
                }
            }
        }
        self.expiry = Some(lease);
        Ok(())
    }
}
