//! Docker asks for an address first, and for a link in a later call. The address is reserved in between, but only in
//! memory: a Docker that never comes back for it has cost nothing, and the second call checks it again.

use std::{
    net::IpAddr,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use selvedge_model::{Health, Workload, WorkloadId, short_id};
use selvedge_netlink::route::Mac;

use super::{Entry, NodeContext, Workloads};
use crate::{Endpoint, link};

/// Longer than Docker goes on trying one call.
const RESERVATION: Duration = Duration::from_secs(60);

impl Workloads {
    pub fn reserve(&mut self, site: &NodeContext<'_>) -> Result<Vec<IpAddr>> {
        let mut pool = self.pool(site);
        let place = self.take_place(&mut pool, site)?;
        let addresses = pool.addresses(place);
        pool.free(place, &addresses);
        self.state.pool = pool;
        self.end_quarantine(&addresses);
        self.reserved.insert(addresses[0], Instant::now() + RESERVATION);
        Ok(addresses)
    }

    pub fn release(&mut self, address: IpAddr) {
        self.reserved.remove(&address);
    }

    /// Whether it is an endpoint that is in no container.
    pub fn is_outside_container(&mut self, id: &WorkloadId) -> bool {
        matches!(self.host.link(&link::container_end_name(id)), Ok(Some(_)))
    }

    /// The workload is unwell until Docker says what it is. A call that is repeated starts over.
    pub fn prepare(
        &mut self,
        Endpoint { id, mac, addresses }: Endpoint,
        site: &NodeContext<'_>,
    ) -> Result<()> {
        let (name, id) = (short_id(&id).into(), Endpoint::interface(&id).id());
        let mac = Mac::parse(&mac).with_context(|| format!("{mac:?} is not a MAC address"))?;
        // Another workload may have come and gone here since the address was reserved.
        let was_used = self.quarantined().iter().any(|entry| entry.addresses == addresses);
        self.detach(&id)?;
        let mut pool = self.pool(site);
        let place = pool.claim(&addresses).with_context(|| {
format!("this node does not give out {addresses:?}; create the network again, with `--ipam-driver selvedge`")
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
            health: Health::Unwell,
            ..Workload::default()
        };
        self.record(&id, Entry { workload, place, network: Endpoint::NETWORK.into() }, pool)?;
        link::prepare(&mut self.host, &id, mac, &addresses, site.mtu)
            .or_else(|error| self.detach(&id).and(Err(error)))
    }
}
