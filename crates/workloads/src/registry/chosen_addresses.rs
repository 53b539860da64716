//! Gives a workload the addresses that its user has chosen, as with `--ip`.

use std::{net::IpAddr, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use selvedge_model::{NetworkName, WorkloadId, words::some};

use super::{NodeContext, Workloads};
use crate::{Failure, link, pool::Pool};

impl Workloads {
    /// The addresses may still be in quarantine; see [`check_succession`](Self::check_succession).
    pub(super) fn take_chosen_slot(
        &mut self,
        pool: &mut Pool,
        chosen: &[IpAddr],
        context: &NodeContext<'_>,
    ) -> Result<u64> {
        let mut slots = Vec::new();
        for &address in chosen {
            let slot = context.subnets.iter().find_map(|subnet| subnet.index_of(address));
            slots.push(slot.filter(|&slot| slot < pool.size()).with_context(|| {
                let ranges = context.subnets.iter().map(|subnet| format!("{} to {}", subnet.host(0), subnet.host(pool.size() - 1)));
                format!(
                    "{address} is not among this node's addresses, {}; for an address that works on every node, give the container's service one",
                    some(ranges)
                )
            })?);
        }
        let addresses = pool.addresses(slots[0]);
        ensure!(
            slots.iter().all(|&slot| slot == slots[0]),
            "{} do not go together; an interface has one address of each family, here {}",
            some(chosen),
            some(&addresses)
        );

        let address = chosen[0];
        if let Some((_, owner)) = self.iter().find(|(_, workload)| workload.addresses == addresses) {
            bail!("{address} is in use by workload {:?}", owner.name);
        }
        let is_reserved =
            self.reserved.get(&addresses[0]).is_some_and(|reservation| reservation.expires > Instant::now());
        ensure!(!is_reserved && link::link_to(&mut self.host, address).is_none(), "{address} is in use");
        pool.claim(&addresses).context("the node's subnet has changed")
    }

    /// Fails while the quarantine of chosen addresses keeps them from this workload.
    pub(super) fn check_succession(
        &self,
        addresses: &[IpAddr],
        id: &WorkloadId,
        network: &NetworkName,
    ) -> Result<()> {
        for entry in self.quarantined().iter().filter(|entry| !entry.passes_to(id, network)) {
            if let Some(address) = addresses.iter().find(|address| entry.addresses.contains(address))
                && let Some(reason) = entry.hold_reason()
            {
                bail!(Failure::not_ready(&format!(
                    "other nodes may still send the traffic of its last owner to {address}: {reason}"
                )));
            }
        }
        Ok(())
    }
}
