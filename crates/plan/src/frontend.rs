//! Plans what a node does with a new connection at one frontend.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use selvedge_model::{
    Cluster, Family, Frontend, Locality, Masquerade, NodeName, Port, Problem, Scope, Service, ServiceName,
    Subject, Subnet, Target,
};

use crate::{BackendPool, Listeners, Local, MAX_SHARES, SourceRanges, pool::Selector};

/// Where a client is, which decides which of a frontend's backend pools it gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum View {
    /// Workloads, and the node itself.
    Inside,
    /// Every other client.
    Outside,
}

impl View {
    pub const BOTH: [Self; 2] = [Self::Inside, Self::Outside];
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FrontendPlan {
    pub service: ServiceName,
    /// Whether the frontend applies only if its address is one of this node's.
    pub published: bool,
    /// Whether another program serves the frontend. It then has no backends, and if it is published, only `sources` are
    /// enforced.
    pub foreign: bool,
    /// Whether every connection is refused, even after new connections have fallen back to another load balancer.
    pub closed: bool,
    /// This node's addresses at which a host process keeps the port. Sorted.
    pub except: Vec<IpAddr>,
    /// The only clients that are allowed. None allows all.
    pub sources: Option<SourceRanges>,
    pub affinity: Option<Duration>,
    pub masquerade: Masquerade,
    pub preserves_client_ip: bool,
    /// Whether this node also serves its own workloads at the same port of other nodes. Those would see only this node's
    /// address, by which neither source ranges nor network policy can judge a workload.
    pub serves_for_peers: bool,
    pub inside: Arc<BackendPool>,
    /// None if clients outside the cluster get the `inside` pool too.
    pub outside: Option<Arc<BackendPool>>,
}

impl FrontendPlan {
    pub fn pool(&self, view: View) -> &BackendPool {
        self.outside.as_ref().filter(|_| view == View::Outside).unwrap_or(&self.inside)
    }

    pub fn pools(&self) -> impl Iterator<Item = &BackendPool> {
        std::iter::once(&*self.inside).chain(self.outside.as_deref())
    }

    pub fn allows_client(&self, client: IpAddr) -> bool {
        self.sources.as_ref().is_none_or(|ranges| ranges.contains(client))
    }
}

/// Plans frontends against one state of the cluster. Frontends with the same backends share one pool.
pub(crate) struct FrontendPlanner<'a> {
    cluster: &'a Cluster,
    node: &'a NodeName,
    local: &'a Local,
    listeners: &'a Listeners,
    pools: HashMap<PoolKey<'a>, (Arc<BackendPool>, usize)>,
    /// Keyed by the pointer to the list in the cluster, which all ports of a service share.
    sources: HashMap<(*const [Subnet], Family), SourceRanges>,
}

type PoolKey<'a> = (&'a ServiceName, Family, &'a Target, Locality);

impl<'a> FrontendPlanner<'a> {
    pub fn new(cluster: &'a Cluster, node: &'a NodeName, local: &'a Local, listeners: &'a Listeners) -> Self {
        Self { cluster, node, local, listeners, pools: HashMap::new(), sources: HashMap::new() }
    }

    pub fn plan(&mut self, frontend: Frontend, problems: &mut Vec<Problem>) -> Option<FrontendPlan> {
        let mut claims = self.cluster.claims(&frontend);
        let (owner, service, port) = claims.next()?;
        let error = |name: &ServiceName, message| Problem::error(Subject::Service(name.clone()), message);
        for (loser, ..) in claims.filter(|&(name, ..)| name != owner) {
            problems.push(error(loser, format!("{frontend} belongs to {}", owner.described())));
        }
        if let Some(reason) = self.unservable_reason(owner, port) {
            problems.push(error(owner, reason));
            return None;
        }

        if let Some(other) = self.cluster.yields_to(&frontend) {
            problems.push(error(owner, format!("{frontend} belongs to {}", other.described())));
            return None;
        }
        if let Some(other) = self.cluster.shadowed_by_host_port(&frontend) {
            let message = format!("{frontend} is left to {}, which had it first", owner.described());
            problems.push(Problem::warning(Subject::Service(other.clone()), message));
        }

        let yields = port.scope == Scope::Published { take_over: false } && frontend.is_any_address();
        let except: Vec<_> = self.listeners.at_port(frontend).filter(|_| yields).collect();
        for &address in &except {
            let message =
                format!("{} is left to the process that listens on it", Frontend { address, ..frontend });
            problems.push(Problem::warning(Subject::Service(owner.clone()), message));
        }

        let sources = port.sources.as_ref().map(|ranges| {
            let family = frontend.family();
            let known = &mut self.sources;
            known
                .entry((Arc::as_ptr(ranges), family))
                .or_insert_with(|| SourceRanges::new(ranges, family))
                .clone()
        });
        let has_policy = self.local.has_policy;
        let mut pool = |locality| {
            let (pool, surplus) = self.pool(owner, service, port, locality);
            if surplus > 0 {
                let frontends = service.ports.len();
                let used = pool.members.len();
                let message = format!(
                    "{surplus} backends get no connections: \
                     the limit for a service of {frontends} frontends is {used}"
                );
                problems.push(error(owner, message));
            }
            pool
        };
        let published = !matches!(port.scope, Scope::Virtual | Scope::Foreign);
        let is_same_on_all_nodes = frontend.is_any_address()
            && !owner.is_of_host_ports()
            && [port.inside, port.outside] == [Locality::Cluster; 2];
        Some(FrontendPlan {
            serves_for_peers: published && (sources.is_some() || has_policy && is_same_on_all_nodes),
            service: owner.clone(),
            published,
            foreign: matches!(port.scope, Scope::Foreign | Scope::Delegated),
            closed: port.scope == Scope::Closed,
            except,
            sources,
            affinity: port.affinity,
            masquerade: port.masquerade,
            preserves_client_ip: port.preserves_client_ip,
            inside: pool(port.inside),
            outside: (port.outside != port.inside).then(|| pool(port.outside)),
        })
    }

    /// The reason why this node cannot serve a port at all, if there is one.
    fn unservable_reason(&self, owner: &ServiceName, port: &Port) -> Option<String> {
        let frontend = port.frontend;
        let network = &self.local.network;
        if !self.local.families.contains(&frontend.family()) {
            return Some(format!(
                "{frontend} is {}, which this node's workloads do not have",
                frontend.family()
            ));
        }
        let Scope::Published { take_over } = port.scope else { return None };
        if let Some(user) = network.reserved_for(frontend.protocol, frontend.port) {
            return Some(format!("{frontend} cannot be published: Selvedge's {user} uses it"));
        }
        let or_else = if owner.is_of_host_ports() { "" } else { ", or set take_over_host_ports" };
        (!take_over && self.listeners.cover(frontend)).then(|| {
            format!(
                "{frontend} is left to the process of the host that listens on it; \
                 stop that process or choose another port{or_else}"
            )
        })
    }

    fn pool(
        &mut self,
        name: &'a ServiceName,
        service: &Service,
        port: &'a Port,
        locality: Locality,
    ) -> (Arc<BackendPool>, usize) {
        if !matches!(port.scope, Scope::Virtual | Scope::Published { .. }) {
            return Default::default();
        }
        let family = port.frontend.family();
        let budget = (self.cluster.paths_per_service() / service.ports.len()).clamp(1, MAX_SHARES);
        let pool = self.pools.entry((name, family, &port.target, locality)).or_insert_with(|| {
            let selector = Selector {
                node: self.node,
                zone: self.local.zone.as_ref(),
                locality,
                unreachable: self.cluster.unreachable(),
            };
            let (pool, surplus) =
                BackendPool::choose(self.cluster.groups_of(name), family, &port.target, selector, budget);
            (Arc::new(pool), surplus)
        });
        pool.clone()
    }
}
