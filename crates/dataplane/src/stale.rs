//! Decides whether something that the kernel remembers still agrees with the plan.
//!
//! | when its backend is…        | draining              | down or gone | none: it predates the frontend |
//! |-----------------------------|-----------------------|--------------|--------------------------------|
//! | an established connection   | stays                 | stays        | stays                          |
//! | an unanswered attempt       | stays                 | stale        | stale                          |
//! | a UDP flow                  | stays                 | stale        | stale                          |
//! | a connection that was reset | stale if any is ready | stale        | stale                          |
//! | an affinity entry           | stale if any is ready | stale        |                                |

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use selvedge_model::{Charge, Frontend, Network, Protocol, Subnet};
use selvedge_netlink::conntrack::Flow;
use selvedge_plan::Dispatch;

pub struct Judge<'a> {
    pub network: &'a Network,
    /// Sorted, and no two overlap.
    pub workloads: &'a [Subnet],
    pub frontends: &'a HashMap<Frontend, Arc<Dispatch>>,
    /// The frontends that have gone, or were left to another program, since the last sweep.
    pub removed: &'a HashSet<Frontend>,
    pub own_addresses: &'a HashSet<IpAddr>,
    /// The other nodes' addresses.
    pub peer_addresses: &'a HashSet<IpAddr>,
}

impl Judge<'_> {
    pub fn flow_is_stale(&self, flow: &Flow) -> bool {
        let Some(protocol) = Protocol::from_number(flow.protocol) else { return false };
        if protocol != Protocol::Udp && flow.answered && !flow.reset {
            return false;
        }
        let port = |at: SocketAddr| if self.network.charge == Charge::Balancer { 0 } else { at.port() };
        let asked = Frontend { address: flow.destination.ip(), protocol, port: port(flow.destination) };
        let (client, backend) =
            (flow.client.ip(), flow.translated_to.map(|to| SocketAddr::new(to.ip(), port(to))));
        // What is only forwarded to another node is that node's to balance, but not to let in.
        if self.restricted_at_peer(asked, client).is_some_and(|dispatch| !dispatch.lets_in(client)) {
            return true;
        }
        match (self.dispatch(asked, client), backend) {
            (Some(dispatch), _) if dispatch.foreign => {
                !dispatch.lets_in(client) || dispatch.published && self.is_removed(asked)
            }
            (Some(_), None) => true,
            (Some(dispatch), Some(backend)) => {
                let rotation = dispatch.rotation(self.is_inside(client));
                // After a reset, conntrack takes a new SYN from the same port for the old connection.
                let usable = if flow.reset { rotation.admits(backend) } else { rotation.keeps(backend) };
                !usable || !dispatch.lets_in(client)
            }
            (None, Some(backend)) => self.was_ours(asked, backend),
            (None, None) => false,
        }
    }

    pub fn affinity_is_stale(&self, asked: Frontend, client: IpAddr, backend: SocketAddr) -> bool {
        !self.dispatch(asked, client).is_some_and(|dispatch| {
            dispatch.affinity.is_some() && dispatch.rotation(self.is_inside(client)).admits(backend)
        })
    }

    /// Finds the frontend as the rules do.
    fn dispatch(&self, asked: Frontend, client: IpAddr) -> Option<&Dispatch> {
        let own = self.is_own(asked.address);
        let exact = self.frontends.get(&asked).filter(|dispatch| own || !dispatch.published);
        let any = || {
            self.frontends
                .get(&asked.at_any_address())
                .filter(|any| own && !any.except.contains(&asked.address))
        };
        let served_for_peer = || self.restricted_at_peer(asked, client).filter(|_| self.is_inside(client));
        exact.or_else(any).map(|dispatch| &**dispatch).or_else(served_for_peer)
    }

    /// The frontend with source ranges that a client of this node's asks for at another node.
    fn restricted_at_peer(&self, asked: Frontend, client: IpAddr) -> Option<&Dispatch> {
        if !self.peer_addresses.contains(&asked.address) || self.is_own(asked.address) || self.is_own(client)
        {
            return None;
        }
        let dispatch = self.frontends.get(&asked).or_else(|| self.frontends.get(&asked.at_any_address()))?;
        (dispatch.published && dispatch.sources.is_some()).then_some(dispatch)
    }

    fn is_removed(&self, asked: Frontend) -> bool {
        self.removed.contains(&asked)
            || self.is_own(asked.address) && self.removed.contains(&asked.at_any_address())
    }

    /// Tells our translation of a frontend that is no more from another program's.
    fn was_ours(&self, asked: Frontend, backend: SocketAddr) -> bool {
        let any = Some(asked.at_any_address()).filter(|_| self.is_own(asked.address));
        let left_to_host = any.and_then(|any| self.frontends.get(&any));
        self.network.services.iter().any(|range| range.contains(asked.address))
            || self.is_removed(asked)
            || self.peer_addresses.contains(&asked.address) && self.workloads_contain(backend.ip())
            || left_to_host
                .is_some_and(|dispatch| dispatch.rotations().any(|rotation| rotation.keeps(backend)))
    }

    fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.own_addresses.contains(&address)
    }

    fn is_inside(&self, client: IpAddr) -> bool {
        self.is_own(client) || self.workloads_contain(client)
    }

    fn workloads_contain(&self, address: IpAddr) -> bool {
        let after = self.workloads.partition_point(|range| range.net().addr() <= address);
        self.workloads[..after].last().is_some_and(|range| range.contains(address))
    }
}

/// Whether going from `old` to `new` can make anything stale. Backends that only join cannot.
pub fn can_strand(old: Option<&Dispatch>, new: Option<&Dispatch>) -> bool {
    let (Some(old), Some(new)) = (old, new) else { return old.is_some() || new.is_some() };
    let loses = |inside| {
        let (old, new) = (old.rotation(inside), new.rotation(inside));
        old.members.is_empty()
            || old.members.iter().any(|member| !new.admits(member.address))
            || old.draining.iter().any(|&backend| !new.keeps(backend))
    };
    let settings = |dispatch: &'_ Dispatch| (dispatch.published, dispatch.foreign, dispatch.affinity);
    settings(old) != settings(new)
        || (&old.except, &old.sources) != (&new.except, &new.sources)
        || loses(true)
        || (old.outside.is_some() || new.outside.is_some()) && loses(false)
}
