//! Attaches Docker's endpoints. Docker requests an address first, and the link in a later call. In between, the address
//! is reserved in memory only: nothing leaks if Docker never makes the second call, and that call checks the address
//! again.

use std::{
    net::{IpAddr, Ipv6Addr},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use selvedge_model::{Health, Workload, WorkloadId, short_id, words::quoted};
use selvedge_netlink::{
    namespace,
    route::{Mac, Routing},
};

use super::{Entry, NodeContext, Past, Reservation, Workloads};
use crate::{Attached, Endpoint, Join, link, route_endpoint};

/// Longer than Docker keeps retrying one call.
const RESERVATION_TIMEOUT: Duration = Duration::from_secs(60);

impl Workloads {
    pub fn reserve(&mut self, chosen: Option<IpAddr>, context: &NodeContext<'_>) -> Result<Vec<IpAddr>> {
        let mut pool = self.pool(context);
        let slot = match chosen {
            Some(address) => self.take_chosen_slot(&mut pool, &[address], context)?,
            None => self.take_slot(&mut pool, context)?,
        };
        let addresses = pool.addresses(slot);
        pool.free(slot, &addresses);
        self.state.pool = pool;
        if chosen.is_none() {
            self.end_quarantine(&addresses);
        }
        let expires = Instant::now() + RESERVATION_TIMEOUT;
        self.reserved.insert(addresses[0], Reservation { expires, is_chosen: chosen.is_some() });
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
        Endpoint { id, mac, addresses, network }: Endpoint,
        context: &NodeContext<'_>,
    ) -> Result<()> {
        let name = short_id(&id).into();
        let id = Endpoint::interface(&id).id();
        let mac = Mac::parse(&mac).with_context(|| format!("{} is not a MAC address", quoted(&mac)))?;
        let reservation = addresses.first().and_then(|address| self.reserved.get(address));
        let is_chosen = reservation.is_some_and(|reservation| reservation.is_chosen);
        if is_chosen {
            self.check_succession(&addresses, &id, &network.name)?;
        }
        // Another workload may have used and released the address since it was reserved.
        let was_used = !is_chosen && self.quarantined().iter().any(|entry| entry.addresses == addresses);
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
            network,
            ..Workload::default()
        };
        self.record(
            &id,
            Entry {
                workload,
                slot,
                network: Endpoint::NETWORK.into(),
                sandbox: None,
                is_chosen,
                past: Past::default(),
            },
            pool,
        )?;
        link::prepare(&mut self.host, &id, mac, &addresses, context.mtu)
            .or_else(|error| self.detach(&id).and(Err(error)))
    }

    /// Returns the gateways and routes that Docker is to give an endpoint.
    ///
    /// Docker fails if it adds a route twice, so only a container's first endpoint gets the subnet's gateway and routes to
    /// the cluster. The others are left to [`route_endpoint`]. An internal network has a gateway too: Docker prefers any
    /// other network's, and it is the node that closes the way out.
    pub fn join(
        &mut self,
        Join { interface, sandbox, is_only_network }: Join,
        context: &NodeContext<'_>,
    ) -> Result<Attached> {
        let id = interface.id();
        self.set_sandbox(&id, sandbox.clone());
        let workload = self.get(&id).context("its link is gone")?;
        let is_first = workload.other_networks.is_empty();
        if !is_first && let Some(namespace) = namespace::open(&sandbox) {
            let mut container = namespace::within(&namespace, Routing::open)??;
            let siblings = self.siblings().into_iter().find(|group| group.contains(&id)).unwrap_or_default();
            for sibling in siblings.iter().filter_map(|sibling| self.get(sibling)) {
                route_endpoint(&mut container, &sibling.addresses, context.network, context.subnets)?;
            }
        }

        let mut joined = Attached::default();
        for (&address, subnet) in workload.addresses.iter().zip(context.subnets) {
            let gateway = if is_first { subnet.gateway() } else { private_gateway(address) };
            joined.addresses.push((address, gateway));
            joined.routes.push((subnet.family().everything(), gateway));
            for (_, range) in context.network.ranges().filter(|(_, range)| range.family() == subnet.family())
            {
                if is_first && (is_only_network || !range.contains(address)) {
                    joined.routes.push((range.net(), gateway));
                }
            }
        }
        Ok(joined)
    }
}

/// A gateway that no other endpoint of the node has. Any address will do, since the link has no ARP, so it is taken from
/// the link-local range, or from IPv6's discard prefix.
fn private_gateway(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(own) => [169, 254, 75, own.octets()[3]].into(),
        IpAddr::V6(own) => Ipv6Addr::from_bits(0x100 << 112 | own.to_bits() & u128::from(u64::MAX)).into(),
    }
}
