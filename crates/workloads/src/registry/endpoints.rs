//! Attaches Docker's endpoints. Docker requests an address first, and the link in a later call. In between, the address
//! is reserved in memory only: nothing leaks if Docker never makes the second call, and that call checks the address
//! again.

use std::{
    net::IpAddr,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use selvedge_model::{Health, Workload, WorkloadId, short_id, words::quoted};
use selvedge_netlink::route::Mac;

use super::{Entry, NodeContext, Workloads};
use crate::{Endpoint, link};

/// Longer than Docker keeps retrying one call.
const RESERVATION_TIMEOUT: Duration = Duration::from_secs(60);

impl Workloads {
    pub fn reserve(&mut self, context: &NodeContext<'_>) -> Result<Vec<IpAddr>> {
        let mut pool = self.pool(context);
        let slot = self.take_slot(&mut pool, context)?;
        let addresses = pool.addresses(slot);
        pool.free(slot, &addresses);
        self.state.pool = pool;
        self.end_quarantine(&addresses);
        self.reserved.insert(addresses[0], Instant::now() + RESERVATION_TIMEOUT);
        Ok(addresses)
    }

    pub fn release(&mut self, address: IpAddr) {
        self.reserved.remove(&address);
    }

    /// Whether `id` is a Docker endpoint whose container end is in the host's namespace, and so in no container.
    pub fn is_outside_container(&mut self, id: &WorkloadId) -> bool {
        matches!(self.host.link(&link::container_end_name(id)), Ok(Some(_)))
    }

    /// Creates an endpoint's veth pair. The workload counts as unhealthy until Docker has described its container. A
    /// repeated call starts from scratch.
    pub fn prepare(
        &mut self,
        Endpoint { id, mac, addresses }: Endpoint,
        context: &NodeContext<'_>,
    ) -> Result<()> {
        let name = short_id(&id).into();
        let id = Endpoint::interface(&id).id();
        let mac = Mac::parse(&mac).with_context(|| format!("{} is not a MAC address", quoted(&mac)))?;
        // Another workload may have used and released the address since it was reserved.
        let was_used = self.quarantined().iter().any(|entry| entry.addresses == addresses);
        self.detach(&id)?;
        let mut pool = self.pool(context);
        let slot = pool.claim(&addresses).with_context(|| {
    format!(
                "this node does not give out {addresses:?}; create the network again, with `--ipam-driver selvedge`"
            )
        })?;
        let is_taken = was_used
            || link::link_to(&mut self.host, addresses[0]).is_some()
            || self.iter().any(|(_, other)| other.addresses == addresses);
        ensure!(!is_taken, "{} is in use by now; start the container again", addresses[0]);
        self.release(addresses[0]);
        let created = SystemTime::now().into();
        let workload = Workload {
            name,
            created,
            addresses: addresses.clone(),
            health: Health::Unhealthy,
            labels_pending: true,
            ..Workload::default()
        };
        self.record(&id, Entry { workload, slot, network: Endpoint::NETWORK.into() }, pool)?;
        link::prepare(&mut self.host, &id, mac, &addresses, context.mtu)
            .or_else(|error| self.detach(&id).and(Err(error)))
    }
}
