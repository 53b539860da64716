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

pub struct StalenessCheck<'a> {
    pub network: &'a Network,
    /// Sorted, and no two overlap.
    pub workloads: &'a [Subnet],
    pub frontends: &'a HashMap<Frontend, Arc<FrontendPlan>>,
    /// The frontends that were removed, or left to another program, since the last collection.
    pub removed: &'a HashSet<Frontend>,
    pub own_addresses: &'a HashSet<IpAddr>,
    /// The other nodes' addresses.
    pub peer_addresses: &'a HashSet<IpAddr>,
}

impl StalenessCheck<'_> {
    pub fn flow_is_stale(&self, flow: &Flow) -> bool {
        if self.leaks_workload_address(flow) {
            return true;
        }
        let Some(protocol) = Protocol::from_number(flow.protocol) else { return false };
        if protocol != Protocol::Udp && flow.answered && !flow.reset {
            return false;
        }
        let port = |at: SocketAddr| self.network.capabilities.frontend_port(at.port());
        let requested = Frontend { address: flow.destination.ip(), protocol, port: port(flow.destination) };
        let (client, backend) =
            (flow.client.ip(), flow.translated_to.map(|to| SocketAddr::new(to.ip(), port(to))));
        // A flow that is only forwarded to another node is balanced there, but its source ranges are checked here.
        if self
            .served_for_peer(requested, client)
            .is_some_and(|frontend_plan| !frontend_plan.allows_client(client))
        {
            return true;
        }
        match (self.frontend_plan(requested, client), backend) {
            (Some(frontend_plan), _) if frontend_plan.foreign => {
                !frontend_plan.allows_client(client) || frontend_plan.published && self.is_removed(requested)
            }
            (Some(_), None) => true,
            (Some(frontend_plan), Some(backend)) => {
                // After a reset, conntrack takes a new SYN from the same port for the old connection.
                let is_usable = |view| {
                    let pool = frontend_plan.pool(view);
                    if flow.reset {
                        pool.accepts_new_flows(backend)
                    } else {
                        pool.keeps_existing_flows(backend)
                    }
                };
                let usable = is_usable(self.view(client))
                    || self.is_relayed(requested)
                        && self.workloads_contain(requested.address)
                        && is_usable(View::Outside);
                !usable || !frontend_plan.allows_client(client)
            }
            (None, Some(backend)) => !self.is_relayed(requested) && self.was_ours(requested, backend),
            (None, None) => false,
        }
    }

    pub fn affinity_is_stale(&self, requested: Frontend, client: IpAddr, backend: SocketAddr) -> bool {
        !self.frontend_plan(requested, client).is_some_and(|frontend_plan| {
            frontend_plan.affinity.is_some()
                && frontend_plan.pool(self.view(client)).accepts_new_flows(backend)
        })
    }

    /// A flow that began while the table was missing was not masqueraded, and would stay so while its client keeps sending.
    /// One that is exempt loses nothing, since it has had no reply.
    fn leaks_workload_address(&self, flow: &Flow) -> bool {
        let to = flow.destination.ip();
        self.network.capabilities.overlay
            && !(flow.answered || flow.masqueraded || flow.translated_to.is_some())
            && self.workloads_contain(flow.client.ip())
            && !self.is_inside(to)
    }

    /// Whether workloads' calls to this port of a node go to that node's gateway.
    fn is_relayed(&self, requested: Frontend) -> bool {
        let everywhere = self.frontends.get(&requested.at_any_address());
        self.network.capabilities.relays_to_local_ports
            && everywhere.is_some_and(|port| port.outside.is_some())
    }

    /// Looks up the frontend in the same way as the rules do.
    fn frontend_plan(&self, requested: Frontend, client: IpAddr) -> Option<&FrontendPlan> {
        let own = self.is_own(requested.address);
        let exact = self.frontends.get(&requested).filter(|frontend_plan| own || !frontend_plan.published);
        let any = || {
            self.frontends
                .get(&requested.at_any_address())
                .filter(|any| own && !any.except.contains(&requested.address))
        };
        let at_peer = || self.served_for_peer(requested, client).filter(|_| self.is_inside(client));
        exact.or_else(any).map(|frontend_plan| &**frontend_plan).or_else(at_peer)
    }

    /// The frontend that a client is calling at another node's address, if this node checks or serves such calls.
    fn served_for_peer(&self, requested: Frontend, client: IpAddr) -> Option<&FrontendPlan> {
        if !self.peer_addresses.contains(&requested.address)
            || self.is_own(requested.address)
            || self.is_own(client)
        {
            return None;
        }
        let frontend_plan =
            self.frontends.get(&requested).or_else(|| self.frontends.get(&requested.at_any_address()))?;
        frontend_plan.serves_for_peers.then_some(frontend_plan)
    }

    fn is_removed(&self, requested: Frontend) -> bool {
        self.removed.contains(&requested)
            || self.is_own(requested.address) && self.removed.contains(&requested.at_any_address())
    }

    /// Whether a translation without a present frontend was made by us, and not by another program.
    fn was_ours(&self, requested: Frontend, backend: SocketAddr) -> bool {
        let any = Some(requested.at_any_address()).filter(|_| self.is_own(requested.address));
        let left_to_host = any.and_then(|any| self.frontends.get(&any));
        self.network.services.iter().any(|range| range.contains(requested.address))
            || self.is_removed(requested)
            || self.peer_addresses.contains(&requested.address) && self.workloads_contain(backend.ip())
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

/// The flows and affinity entries that a change to one frontend can make stale.
pub enum AtRisk {
    Any,
    /// Those of these backends, which may be none.
    OfBackends(Vec<IpAddr>),
}

/// Adding backends to a pool that already has some puts nothing at risk.
pub fn at_risk(old: Option<&FrontendPlan>, new: Option<&FrontendPlan>) -> AtRisk {
    let (old, new) = match (old, new) {
        (None, None) => return AtRisk::OfBackends(Vec::new()),
        (Some(old), Some(new)) => (old, new),
        _ => return AtRisk::Any,
    };
    let settings = |frontend_plan: &'_ FrontendPlan| {
        (frontend_plan.published, frontend_plan.foreign, frontend_plan.affinity)
    };
    if settings(old) != settings(new) || (&old.except, &old.sources) != (&new.except, &new.sources) {
        return AtRisk::Any;
    }
    let is_split = old.outside.is_some() || new.outside.is_some();
    let mut lost = Vec::new();
    for view in View::BOTH.into_iter().filter(|&view| view == View::Inside || is_split) {
        let (old, new) = (old.pool(view), new.pool(view));
        if old.members.is_empty() {
            return AtRisk::Any;
        }
        let out_of_rotation = old
            .members
            .iter()
            .map(|member| member.address)
            .filter(|&backend| !new.accepts_new_flows(backend));
        let gone = old.draining.iter().copied().filter(|&backend| !new.keeps_existing_flows(backend));
        lost.extend(out_of_rotation.chain(gone).map(|backend| backend.ip()));
    }
    AtRisk::OfBackends(lost)
}
