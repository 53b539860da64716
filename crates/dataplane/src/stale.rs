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

use selvedge_model::{Frontend, Network, Protocol, Subnet};
use selvedge_netlink::conntrack::Flow;
use selvedge_plan::{FrontendPlan, View};

pub struct Judge<'a> {
    pub network: &'a Network,
    /// Sorted, and no two overlap.
    pub workloads: &'a [Subnet],
    pub frontends: &'a HashMap<Frontend, Arc<FrontendPlan>>,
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
        let port = |at: SocketAddr| self.network.capabilities.frontend_port(at.port());
        let asked = Frontend { address: flow.destination.ip(), protocol, port: port(flow.destination) };
        let (client, backend) =
            (flow.client.ip(), flow.translated_to.map(|to| SocketAddr::new(to.ip(), port(to))));
        // What is only forwarded to another node is that node's to balance, but not to let in.
        if self
            .restricted_at_peer(asked, client)
            .is_some_and(|frontend_plan| !frontend_plan.allows_client(client))
        {
            return true;
        }
        match (self.frontend_plan(asked, client), backend) {
            (Some(frontend_plan), _) if frontend_plan.foreign => {
                !frontend_plan.allows_client(client) || frontend_plan.published && self.is_removed(asked)
            }
            (Some(_), None) => true,
            (Some(frontend_plan), Some(backend)) => {
                let pool = frontend_plan.pool(self.view(client));
                // After a reset, conntrack takes a new SYN from the same port for the old connection.
                let usable = if flow.reset {
                    pool.accepts_new_flows(backend)
                } else {
                    pool.keeps_existing_flows(backend)
                };
                !usable || !frontend_plan.allows_client(client)
            }
            (None, Some(backend)) => self.was_ours(asked, backend),
            (None, None) => false,
        }
    }

    pub fn affinity_is_stale(&self, asked: Frontend, client: IpAddr, backend: SocketAddr) -> bool {
        !self.frontend_plan(asked, client).is_some_and(|frontend_plan| {
            frontend_plan.affinity.is_some()
                && frontend_plan.pool(self.view(client)).accepts_new_flows(backend)
        })
    }

    /// Finds the frontend as the rules do.
    fn frontend_plan(&self, asked: Frontend, client: IpAddr) -> Option<&FrontendPlan> {
        let own = self.is_own(asked.address);
        let exact = self.frontends.get(&asked).filter(|frontend_plan| own || !frontend_plan.published);
        let any = || {
            self.frontends
                .get(&asked.at_any_address())
                .filter(|any| own && !any.except.contains(&asked.address))
        };
        let served_for_peer = || self.restricted_at_peer(asked, client).filter(|_| self.is_inside(client));
        exact.or_else(any).map(|frontend_plan| &**frontend_plan).or_else(served_for_peer)
    }

    /// The frontend with source ranges that a client of this node's asks for at another node.
    fn restricted_at_peer(&self, asked: Frontend, client: IpAddr) -> Option<&FrontendPlan> {
        if !self.peer_addresses.contains(&asked.address) || self.is_own(asked.address) || self.is_own(client)
        {
            return None;
        }
        let frontend_plan =
            self.frontends.get(&asked).or_else(|| self.frontends.get(&asked.at_any_address()))?;
        (frontend_plan.published && frontend_plan.sources.is_some()).then_some(frontend_plan)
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
            || left_to_host.is_some_and(|frontend_plan| {
                frontend_plan.pools().any(|pool| pool.keeps_existing_flows(backend))
            })
    }

    fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.own_addresses.contains(&address)
    }

    fn view(&self, client: IpAddr) -> View {
        if self.is_inside(client) { View::Inside } else { View::Outside }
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
pub fn can_strand(old: Option<&FrontendPlan>, new: Option<&FrontendPlan>) -> bool {
    let (Some(old), Some(new)) = (old, new) else { return old.is_some() || new.is_some() };
    let loses = |view| {
        let (old, new) = (old.pool(view), new.pool(view));
        old.members.is_empty()
            || old.members.iter().any(|member| !new.accepts_new_flows(member.address))
            || old.draining.iter().any(|&backend| !new.keeps_existing_flows(backend))
    };
    let settings = |frontend_plan: &'_ FrontendPlan| {
        (frontend_plan.published, frontend_plan.foreign, frontend_plan.affinity)
    };
    settings(old) != settings(new)
        || (&old.except, &old.sources) != (&new.except, &new.sources)
        || loses(View::Inside)
        || (old.outside.is_some() || new.outside.is_some()) && loses(View::Outside)
}
