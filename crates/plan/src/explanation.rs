//! Explains what the plan does with one client's new connection, and why.

use std::net::{IpAddr, SocketAddr};

use selvedge_model::{
    Backend, BackendState, Family, Frontend, Locality, Masquerade, NodeName, Port, Protocol, ServiceName,
    Subject, Target, words,
};
use serde::{Deserialize, Serialize};

use crate::{
    BackendPool, FrontendPlan, Local, Peer, Planner, View,
    policy::{Connection, Decision},
};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Query {
    pub to: SocketAddr,
    pub protocol: Protocol,
    /// Whether the destination address is one of this node's.
    pub to_is_own: bool,
    pub client: Client,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Client {
    pub address: IpAddr,
    /// Whether the client is the node itself.
    pub is_own: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub node: NodeName,
    pub owner: Option<Owner>,
    /// Why the connection is not balanced, if it is not.
    #[serde(rename = "obstacle")]
    pub not_balanced_reason: Option<String>,
    /// Whether the reason is a restriction, which applies whichever program serves the port.
    #[serde(skip)]
    pub is_restricted: bool,
    /// Whether the client is a workload or the node itself, and so gets the inside pool.
    pub is_inside: bool,
    pub backends: Vec<Candidate>,
    /// The node's problems that concern the services claiming the frontend.
    pub problems: Vec<String>,
    /// What network policy says, if no service translates the destination.
    #[serde(default)]
    pub policy: Vec<Decision>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Owner {
    pub service: ServiceName,
    /// An unspecified address stands for any address of the node, and port 0 for any port.
    pub frontend: SocketAddr,
    pub affinity_seconds: Option<u64>,
    /// Whether the client gets a separate outside pool.
    pub is_split: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Candidate {
    pub address: SocketAddr,
    pub name: Option<String>,
    pub node: Option<NodeName>,
    pub state: BackendState,
    /// The backend's share of new connections. 0 if it is out of rotation.
    pub shares: u16,
    /// Why the backend is out of rotation, or why it is in rotation despite its state.
    #[serde(rename = "why")]
    pub reason: Option<String>,
    #[serde(rename = "seen")]
    pub source: SourceAddress,
    /// What network policy says of a connection to this backend.
    #[serde(default)]
    pub policy: Vec<Decision>,
}

/// The source address that a backend sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SourceAddress {
    Address(IpAddr),
    /// The address of the link by which the packet leaves the node.
    #[serde(rename = "of_link")]
    OutgoingLink,
}

/// Follows `query` through the planner's present plan. `down` returns those backends of a service that the source
/// leaves out of the model.
pub fn explain(
    planner: &Planner,
    query: Query,
    down: impl FnOnce(&ServiceName) -> Vec<Backend>,
) -> Explanation {
    let plan = planner.plan();
    let client = query.client;
    let is_inside = client.is_own || plan.workloads().any(|range| range.contains(client.address));

    let mut explanation = Explanation {
        node: planner.node().clone(),
        owner: None,
        not_balanced_reason: None,
        is_restricted: false,
        is_inside,
        backends: Vec::new(),
        problems: Vec::new(),
        policy: Vec::new(),
    };
    let Some(local) = &plan.local else {
        return Explanation {
            not_balanced_reason: Some("this node has no part in a cluster; see `selvedge status`".into()),
            ..explanation
        };
    };
    let port = local.network.capabilities.frontend_port(query.to.port());
    let exact = Frontend { address: query.to.ip(), protocol: query.protocol, port };
    let is_for_peer = is_inside
        && !client.is_own
        && plan.peers.values().flat_map(Peer::addresses).any(|address| address == exact.address);
    let serves = |frontend| plan.frontends.get(&frontend).map(|planned| planned.serves_for_peers);
    let is_here =
        query.to_is_own || is_for_peer && serves(exact).or(serves(exact.at_any_address())) == Some(true);
    let frontends = [Some(exact), is_here.then(|| exact.at_any_address())].into_iter().flatten();
    let claimants = frontends.clone().flat_map(|frontend| {
        Vec::from_iter(planner.cluster().claims(&frontend).map(|(name, ..)| Subject::Service(name.clone())))
    });
    let claimants = Vec::from_iter(claimants);
    explanation.problems = planner
        .problems()
        .into_iter()
        .filter(|problem| claimants.contains(&problem.subject))
        .map(ToString::to_string)
        .collect();

    let mut planned = frontends.filter_map(|frontend| Some((frontend, plan.frontends.get(&frontend)?)));
    let Some((frontend, frontend_plan)) =
        planned.find(|(_, frontend_plan)| is_here || !frontend_plan.published)
    else {
        let is_virtual = local.network.services.iter().any(|range| range.contains(exact.address));
        if claimants.is_empty() && !is_virtual {
            let connection = Connection {
                source: client.address,
                destination: exact.address,
                port: Some((query.protocol, query.to.port())),
                is_published: false,
            };
            let is_tunnelled =
                plan.peers.values().any(|peer| peer.routes_replies && peer.is_tunnelled_to(exact.address));
            let is_routed_here = !is_inside && !local.allocates(exact.address) && !is_tunnelled;
            let seen = gateway(local, exact.address).filter(|_| client.is_own || is_routed_here);
            explanation.policy = decisions(planner, connection, client, seen);
        }
        // Policy is all that applies to a connection straight to or from a workload.
        let not_balanced_reason =
            explanation.policy.is_empty().then(|| unserved_reason(planner, exact, query, local));
        return Explanation { not_balanced_reason, ..explanation };
    };
    explanation.owner = Some(Owner {
        service: frontend_plan.service.clone(),
        frontend: SocketAddr::new(frontend.address, frontend.port),
        affinity_seconds: frontend_plan.affinity.map(|time| time.as_secs()),
        is_split: !is_inside && frontend_plan.outside.is_some(),
    });
    let pool = frontend_plan.pool(if is_inside { View::Inside } else { View::Outside });
    if let Some((.., port)) = planner.cluster().claims(&frontend).next().filter(|_| !frontend_plan.foreign) {
        let trace = Trace { planner, local, frontend_plan, port, pool, client, is_inside };
        explanation.backends = trace.candidates(down(&frontend_plan.service));
    }
    explanation.is_restricted = frontend_plan.closed || !frontend_plan.allows_client(client.address);
    let is_virtual = local.network.ranges().any(|(_, range)| range.contains(exact.address));
    explanation.not_balanced_reason = match () {
        () if !is_inside && is_virtual && local.network.capabilities.exclusive_ranges => Some(
            "only workloads and nodes themselves reach a virtual address, so it is dropped; publish a port"
                .into(),
        ),
        () if !is_virtual && is_internal(planner, client.address) => Some(format!(
            "{} is only on internal networks, so it has no route to {}; use the service's virtual address",
            client.address, exact.address
        )),
        () if frontend_plan.except.contains(&exact.address) => {
            Some("at this address, the port is left to a process of the host".into())
        }
        () if exact.address.is_loopback() && exact.family() == Family::V6 => {
            Some("::1 is refused, since its packets cannot leave the host".into())
        }
        () if frontend_plan.closed => Some("the port is closed at this address, so it is refused".into()),
        () if !frontend_plan.allows_client(client.address) => {
            Some(format!("{} is not in the service's source ranges, so it is dropped", client.address))
        }
        () if frontend_plan.foreign => Some("another program serves this address".into()),
        () if pool.members.is_empty() => Some("no backend is in rotation, so it is refused".into()),
        () => None,
    };
    explanation
}

fn is_internal(planner: &Planner, address: IpAddr) -> bool {
    planner.cluster().policy().owner(address).is_some_and(|(_, endpoint)| endpoint.networks.is_internal())
}

fn gateway(local: &Local, destination: IpAddr) -> Option<IpAddr> {
    Some(local.overlay.as_ref()?.subnet(Family::of(destination))?.gateway())
}

/// `seen` is the address that this node puts in place of the client's, if it does. A destination on another node then judges
/// that address.
fn decisions(
    planner: &Planner,
    connection: Connection,
    client: Client,
    seen: Option<IpAddr>,
) -> Vec<Decision> {
    let owner = |address| planner.cluster().policy().owner(address).map(|(_, endpoint)| endpoint);
    let is_remote = owner(connection.destination).is_some_and(|endpoint| endpoint.node != *planner.node());
    let is_visitor = owner(client.address)
        .is_some_and(|endpoint| !endpoint.identity.is_node() && endpoint.node != *planner.node());
    let Some(source) = seen.filter(|_| client.is_own || is_remote && !is_visitor) else {
        return planner.decisions(&connection);
    };
    let mut decisions = if client.is_own { Vec::new() } else { planner.decisions(&connection) };
    for mut decision in planner.decisions(&Connection { source, ..connection }) {
        if source != client.address && is_remote {
            decision.reason += &format!(", for the source {source} that this node gives the connection");
        }
        decisions.push(decision);
    }
    decisions
}

fn unserved_reason(planner: &Planner, destination: Frontend, query: Query, local: &Local) -> String {
    let cluster = planner.cluster();
    let planned = &planner.plan().frontends;
    let claims = |frontend| cluster.claims(&frontend).next().map(|(name, ..)| name.described());
    let mut same_address = Vec::from_iter(
        planned
            .iter()
            .filter(|(frontend, _)| frontend.address == destination.address && !frontend.is_any_address()),
    );
    same_address.sort_by_key(|(frontend, _)| **frontend);
    let mut other_addresses = Vec::from_iter(planned.iter().filter(|(frontend, planned)| {
        planned.published && frontend.at_any_address() == destination.at_any_address()
    }));
    other_addresses.sort_by_key(|(frontend, _)| **frontend);
    if let Some(owner) = claims(destination).or_else(|| claims(destination.at_any_address())) {
        let is_elsewhere = !query.to_is_own
            && [destination, destination.at_any_address()]
                .iter()
                .any(|frontend| planned.contains_key(frontend));
        let reason = if is_elsewhere {
            format!("{} is not an address of this node; trace it where it is", destination.address)
        } else {
            "this node cannot serve it".into()
        };
        format!("{owner} has that port, but {reason}")
    } else if let Some((_, frontend_plan)) = other_addresses.first().filter(|_| query.to_is_own) {
        let addresses = words::some(other_addresses.iter().map(|(frontend, _)| frontend.address));
        format!("{} publishes this port only at {addresses}", frontend_plan.service.described())
    } else if let Some((_, frontend_plan)) = same_address.first() {
        let ports = Vec::from_iter(
            same_address
                .iter()
                .take(8)
                .map(|(frontend, _)| format!("{}/{}", frontend.port, frontend.protocol)),
        );
        format!(
            "{} has this address, but only the ports {}",
            frontend_plan.service.described(),
            ports.join(", ")
        )
    } else if local.network.services.iter().any(|range| range.contains(destination.address)) {
        "no service has this address, so it is refused".into()
    } else {
        "no service has this port at this address, so Selvedge leaves it alone".into()
    }
}

/// One client's connection to one frontend.
struct Trace<'a> {
    planner: &'a Planner,
    local: &'a Local,
    frontend_plan: &'a FrontendPlan,
    port: &'a Port,
    pool: &'a BackendPool,
    client: Client,
    is_inside: bool,
}

impl Trace<'_> {
    fn candidates(&self, down: Vec<Backend>) -> Vec<Candidate> {
        let number = |group: Option<&selvedge_model::BackendGroup>| match &self.port.target {
            Target::Number(port) => Some(*port),
            Target::Named(name) => group?.named_ports.get(name).copied(),
        };
        let known = self
            .planner
            .cluster()
            .groups_of(&self.frontend_plan.service)
            .flat_map(|group| group.backends.iter().map(move |backend| (backend, number(Some(group)))));
        let all = known
            .chain(down.iter().map(|backend| (backend, number(None))))
            .filter(|(backend, _)| Family::of(backend.address) == self.port.frontend.family());
        let workloads = Vec::from_iter(self.planner.plan().workloads());
        let is_workload = |address| workloads.iter().any(|range| range.contains(address));
        let mut all = Vec::from_iter(
            all.map(|(backend, target)| self.candidate(backend, backend.port.or(target), &is_workload)),
        );
        all.sort_by_key(|candidate| (candidate.address, candidate.state));
        all.dedup_by_key(|candidate| candidate.address);
        all
    }

    fn candidate(
        &self,
        backend: &Backend,
        port: Option<u16>,
        is_workload: &dyn Fn(IpAddr) -> bool,
    ) -> Candidate {
        let address = SocketAddr::new(backend.address, port.unwrap_or(0));
        let members = &self.pool.members;
        let shares = members
            .binary_search_by_key(&address, |member| member.address)
            .map_or(0, |index| members[index].shares);
        let is_unreachable =
            backend.node.as_ref().is_some_and(|node| self.planner.cluster().unreachable().contains(node));
        let locality = if self.is_inside { self.port.inside } else { self.port.outside };
        let reason = match backend.state {
            _ if shares > 0 && is_unreachable => Some("its node does not answer, but there is no other"),
            BackendState::Draining if shares > 0 => Some("no backend is ready"),
            _ if shares > 0 => None,
            _ if port.is_none() => Some("it has no port of the name that the service asks for"),
            BackendState::Down => Some("it is not ready, or fails its health check"),
            _ if locality == Locality::Local && backend.node.as_ref() != Some(self.planner.node()) => {
                Some("only this node's backends serve this client")
            }
            _ if is_unreachable => Some("its node does not answer probes"),
            BackendState::Draining => Some("it only keeps the connections that it has"),
            BackendState::Ready if backend.hints.is_some() => Some("it is meant for another zone or node"),
            BackendState::Ready => Some("the service is over its limit"),
        };
        let name = backend.name.as_deref().map(Into::into);
        let node = backend.node.clone();
        let source = self.source(backend.address, is_workload);
        let connection = Connection {
            source: self.client.address,
            destination: backend.address,
            port: Some((self.port.frontend.protocol, address.port())),
            is_published: self.frontend_plan.published,
        };
        let is_replaced = self.client.is_own || source != SourceAddress::Address(self.client.address);
        let seen = gateway(self.local, backend.address).filter(|_| is_replaced);
        let is_exempt = self.frontend_plan.service == ServiceName::of_name_servers();
        let policy = if shares == 0 || is_exempt {
            Vec::new()
        } else {
            decisions(self.planner, connection, self.client, seen)
        };
        Candidate {
            address,
            name,
            node,
            state: backend.state,
            shares,
            reason: reason.map(Into::into),
            source,
            policy,
        }
    }

    /// Mirrors the data plane's `return_path` rules. The cluster tests compare the two with real packets.
    fn source(&self, backend: IpAddr, is_workload: &dyn Fn(IpAddr) -> bool) -> SourceAddress {
        let (Client { address: client, is_own }, config) = (self.client, self.local.overlay.as_ref());
        let subnet = config.and_then(|config| config.subnet(Family::of(backend)));
        let replaced = subnet
            .filter(|_| is_workload(backend))
            .map_or(SourceAddress::OutgoingLink, |own| SourceAddress::Address(own.gateway()));
        let is_masqueraded = match self.frontend_plan.masquerade {
            Masquerade::Everybody => true,
            Masquerade::NonWorkloads => !is_workload(client),
            Masquerade::Host => is_own && !is_workload(client),
            Masquerade::Nobody => false,
        };
        let kept = SourceAddress::Address(client);
        let Some((config, here)) = config.zip(subnet) else {
            return if is_masqueraded || client == backend { replaced } else { kept };
        };
        let subject = self.planner.plan().policy.subjects.get(&backend);
        let judges_clients = subject.is_some_and(|subject| subject.judges_clients());
        let is_kept_for_policy = self.local.has_policy
            && !is_own
            && is_workload(backend)
            && (here.contains(client)
                || judges_clients
                || self.frontend_plan.masquerade == Masquerade::NonWorkloads);
        let crosses_networks = subject.is_some_and(|subject| {
            subject.is_behind_networks() && !self.planner.plan().policy.shares_network(subject, client)
        }) && self.frontend_plan.published
            && here.contains(client);
        if crosses_networks
            || is_masqueraded && !is_kept_for_policy
            || client == backend
            || subject.is_some_and(|subject| subject.siblings.contains(&client))
            || client.is_loopback()
        {
            return replaced;
        }
        let is_attached = |address| config.attached.iter().any(|net| net.contains(address));
        let is_outside_client = !is_own && !is_workload(client) && !is_attached(client);
        let mut peers = self.planner.plan().peers.values();
        let is_node = peers.clone().flat_map(Peer::addresses).any(|address| address == client);
        let owner = peers.find(|peer| peer.is_tunnelled_to(backend));
        let is_wanted =
            |peer: &Peer| self.frontend_plan.preserves_client_ip || is_kept_for_policy && peer.routes_replies;
        let is_preserved = owner.is_some_and(is_wanted) && config.has_node_number && !is_node;
        let stays = is_outside_client && (is_attached(backend) || is_preserved)
            || here.contains(backend)
            || here.contains(client) && is_workload(backend);
        if stays { kept } else { replaced }
    }
}
