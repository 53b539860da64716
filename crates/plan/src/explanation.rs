//! Says what the plan does with one client's new connection, and why.

use std::net::{IpAddr, SocketAddr};

use selvedge_model::{
    Backend, BackendState, Conceal, Family, Frontend, Locality, NodeName, Port, Protocol, ServiceName,
    Subject, Target,
};
use serde::{Deserialize, Serialize};

use crate::{Dispatch, Local, Peer, Planner, Rotation};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Query {
    pub to: SocketAddr,
    pub protocol: Protocol,
    /// Whether the node has the address that is called.
    pub to_is_own: bool,
    pub client: Client,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Client {
    pub address: IpAddr,
    /// Whether it is the node itself.
    pub is_own: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub node: NodeName,
    pub owner: Option<Owner>,
    /// Why the connection is not balanced, if it is not.
    pub obstacle: Option<String>,
    /// Whether that is a restriction, which holds whoever serves the port.
    #[serde(skip)]
    pub is_restricted: bool,
    /// Whether the client gets the view of workloads and the node itself.
    pub is_inside: bool,
    pub backends: Vec<Candidate>,
    /// What the node reports of the services that claim the frontend.
    pub problems: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Owner {
    pub service: ServiceName,
    /// The frontend's. An unspecified address is any of the node's, and port 0 is any port.
    pub frontend: SocketAddr,
    pub affinity_seconds: Option<u64>,
    /// Whether the client's view has slots of its own.
    pub is_split: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Candidate {
    pub address: SocketAddr,
    pub name: Option<String>,
    pub node: Option<NodeName>,
    pub state: BackendState,
    /// Of new connections. 0 if it is out.
    pub shares: u16,
    /// Why it is out, or in although it seems that it should not be.
    pub why: Option<String>,
    pub seen: Seen,
}

/// The source address that a backend sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Seen {
    Address(IpAddr),
    /// That of the link by which the packet leaves the node.
    OfLink,
}

impl Planner {
    /// `down` gives the backends of a service that its source keeps from the model.
    pub fn explain(&self, query: Query, down: impl FnOnce(&ServiceName) -> Vec<Backend>) -> Explanation {
        let (plan, client) = (self.plan(), query.client);
        let is_inside = client.is_own || plan.workloads().any(|range| range.contains(client.address));
        let (owner, obstacle, backends, problems) = Default::default();
        let mut explanation = Explanation {
            node: self.node().clone(),
            owner,
            obstacle,
            is_restricted: false,
            is_inside,
            backends,
            problems,
        };
        let Some(local) = &plan.local else {
            return Explanation {
                obstacle: Some("this node has no part in a cluster; see `selvedge status`".into()),
                ..explanation
            };
        };
        let port = if local.network.charge == selvedge_model::Charge::Balancer { 0 } else { query.to.port() };
        let exact = Frontend { address: query.to.ip(), protocol: query.protocol, port };
        // A workload's call to a port with source ranges on another node is judged and served by its own node.
        let is_for_peer = is_inside
            && !client.is_own
            && plan.peers.values().flat_map(Peer::addresses).any(|address| address == exact.address);
        let is_restricted = |frontend| plan.frontends.get(&frontend).map(|planned| planned.sources.is_some());
        let is_here = query.to_is_own
            || is_for_peer && is_restricted(exact).or(is_restricted(exact.at_any_address())) == Some(true);
        let frontends = [Some(exact), is_here.then(|| exact.at_any_address())].into_iter().flatten();
        let claimants = frontends.clone().flat_map(|it| {
            Vec::from_iter(self.cluster().claims(&it).map(|(name, ..)| Subject::Service(name.clone())))
        });
        let claimants = Vec::from_iter(claimants);
        explanation.problems = self
            .problems()
            .into_iter()
            .filter(|it| claimants.contains(&it.subject))
            .map(ToString::to_string)
            .collect();

        let mut planned = frontends.filter_map(|frontend| Some((frontend, plan.frontends.get(&frontend)?)));
        let Some((frontend, dispatch)) = planned.find(|(_, dispatch)| is_here || !dispatch.published) else {
            return Explanation { obstacle: Some(self.why_unserved(exact, query, local)), ..explanation };
        };
        explanation.owner = Some(Owner {
            service: dispatch.service.clone(),
            frontend: SocketAddr::new(frontend.address, frontend.port),
            affinity_seconds: dispatch.affinity.map(|time| time.as_secs()),
            is_split: !is_inside && dispatch.outside.is_some(),
        });
        let rotation = dispatch.rotation(is_inside);
        if let Some((.., port)) = self.cluster().claims(&frontend).next().filter(|_| !dispatch.foreign) {
            let view = View { planner: self, local, dispatch, port, rotation, client, is_inside };
            explanation.backends = view.candidates(down(&dispatch.service));
        }
        explanation.is_restricted = dispatch.closed || !dispatch.lets_in(client.address);
        let is_virtual = local.network.ranges().any(|(_, range)| range.contains(exact.address));
        explanation.obstacle = match () {
            () if !is_inside && is_virtual && local.network.charge.is_closed() => Some(
                "only workloads and nodes themselves reach a virtual address, so it is dropped; publish a port"
                    .into(),
            ),
            () if dispatch.except.contains(&exact.address) => {
                Some("at this address, the port is left to a process of the host".into())
            }
            () if exact.address.is_loopback() && exact.family() == Family::V6 => {
                Some("::1 is refused, since its packets cannot leave the host".into())
            }
            () if dispatch.closed => Some("the port is closed at this address, so it is refused".into()),
            () if !dispatch.lets_in(client.address) => {
                Some(format!("{} is not in the service's source ranges, so it is dropped", client.address))
            }
            () if dispatch.foreign => Some("another program serves this address".into()),
            () if rotation.members.is_empty() => Some("no backend is in rotation, so it is refused".into()),
            () => None,
        };
        explanation
    }

    fn why_unserved(&self, asked: Frontend, query: Query, local: &Local) -> String {
        let (cluster, planned) = (self.cluster(), &self.plan().frontends);
        let claims = |frontend| cluster.claims(&frontend).next().map(|(name, ..)| name.described());
        let mut beside = Vec::from_iter(
            planned.iter().filter(|(it, _)| it.address == asked.address && !it.is_any_address()),
        );
        beside.sort_by_key(|(frontend, _)| **frontend);
        if let Some(owner) = claims(asked).or_else(|| claims(asked.at_any_address())) {
            let is_elsewhere =
                !query.to_is_own && [asked, asked.at_any_address()].iter().any(|it| planned.contains_key(it));
            let why = if is_elsewhere {
                format!("{} is not an address of this node; trace it where it is", asked.address)
            } else {
                "this node cannot serve it".into()
            };
            format!("{owner} has that port, but {why}")
        } else if let Some((_, dispatch)) = beside.first() {
            let ports =
                Vec::from_iter(beside.iter().take(8).map(|(it, _)| format!("{}/{}", it.port, it.protocol)));
            format!(
                "{} has this address, but only the ports {}",
                dispatch.service.described(),
                ports.join(", ")
            )
        } else if local.network.services.iter().any(|range| range.contains(asked.address)) {
            "no service has this address, so it is refused".into()
        } else {
            "no service has this port at this address, so Selvedge leaves it alone".into()
        }
    }
}

/// One frontend, as one client meets it.
struct View<'a> {
    planner: &'a Planner,
    local: &'a Local,
    dispatch: &'a Dispatch,
    port: &'a Port,
    rotation: &'a Rotation,
    client: Client,
    is_inside: bool,
}

impl View<'_> {
    fn candidates(&self, down: Vec<Backend>) -> Vec<Candidate> {
        let number = |group: Option<&selvedge_model::BackendGroup>| match &self.port.target {
            Target::Number(port) => Some(*port),
            Target::Named(name) => group?.named_ports.get(name).copied(),
        };
        let known = self
            .planner
            .cluster()
            .groups_of(&self.dispatch.service)
            .flat_map(|group| group.backends.iter().map(move |it| (it, number(Some(group)))));
        let all = known
            .chain(down.iter().map(|it| (it, number(None))))
            .filter(|(it, _)| Family::of(it.address) == self.port.frontend.family());
        let workloads = Vec::from_iter(self.planner.plan().workloads());
        let is_workload = |address| workloads.iter().any(|range| range.contains(address));
        let mut all = Vec::from_iter(
            all.map(|(backend, target)| self.candidate(backend, backend.port.or(target), &is_workload)),
        );
        all.sort_by_key(|it| (it.address, it.state));
        all.dedup_by_key(|it| it.address);
        all
    }

    fn candidate(
        &self,
        backend: &Backend,
        port: Option<u16>,
        is_workload: &dyn Fn(IpAddr) -> bool,
    ) -> Candidate {
        let address = SocketAddr::new(backend.address, port.unwrap_or(0));
        let members = &self.rotation.members;
        let shares =
            members.binary_search_by_key(&address, |it| it.address).map_or(0, |index| members[index].shares);
        let is_silent =
            backend.node.as_ref().is_some_and(|node| self.planner.cluster().unreachable().contains(node));
        let locality = if self.is_inside { self.port.inside } else { self.port.outside };
        let why = match backend.state {
            _ if shares > 0 && is_silent => Some("its node does not answer, but there is no other"),
            BackendState::Draining if shares > 0 => Some("no backend is ready"),
            _ if shares > 0 => None,
            _ if port.is_none() => Some("it has no port of the name that the service asks for"),
            BackendState::Down => Some("it is not ready, or fails its health check"),
            _ if locality == Locality::Local && backend.node.as_ref() != Some(self.planner.node()) => {
                Some("only this node's backends serve this client")
            }
            _ if is_silent => Some("its node does not answer probes"),
            BackendState::Draining => Some("it only keeps the connections that it has"),
            BackendState::Ready if backend.hints.is_some() => Some("it is meant for another zone or node"),
            BackendState::Ready => Some("the service is over its limit"),
        };
        let (name, node) = (backend.name.as_deref().map(Into::into), backend.node.clone());
        Candidate {
            address,
            name,
            node,
            state: backend.state,
            shares,
            why: why.map(Into::into),
            seen: self.seen(backend.address, is_workload),
        }
    }

    /// It follows the data plane's `return_path`, and tests hold the two against each other with real packets.
    fn seen(&self, backend: IpAddr, is_workload: &dyn Fn(IpAddr) -> bool) -> Seen {
        let (Client { address: client, is_own }, place) = (self.client, self.local.place.as_ref());
        let subnet = place.and_then(|place| place.subnet(Family::of(backend)));
        let replaced =
            subnet.filter(|_| is_workload(backend)).map_or(Seen::OfLink, |own| Seen::Address(own.gateway()));
        let is_concealed = match self.dispatch.conceal {
            Conceal::Everybody => true,
            Conceal::Strangers => !is_workload(client),
            Conceal::Host => is_own && !is_workload(client),
            Conceal::Nobody => false,
        };
        let kept = Seen::Address(client);
        let Some((place, here)) = place.zip(subnet) else {
            return if is_concealed || client == backend { replaced } else { kept };
        };
        if is_concealed || client == backend || client.is_loopback() {
            return replaced;
        }
        let is_attached = |address| place.attached.iter().any(|net| net.contains(address));
        let is_stranger = !is_own && !is_workload(client) && !is_attached(client);
        let mut peers = self.planner.plan().peers.values();
        let is_node = peers.clone().flat_map(Peer::addresses).any(|address| address == client);
        let is_encapsulated = peers.any(|peer| {
            peer.subnets.iter().any(|it| it.contains(backend))
                && !(peer.direct && Family::of(peer.address) == Family::of(backend))
        });
        let is_preserved = self.dispatch.preserves && place.has_number && !is_node && is_encapsulated;
        let stays = is_stranger && (is_attached(backend) || is_preserved)
            || here.contains(backend)
            || here.contains(client) && is_workload(backend);
        if stays { kept } else { replaced }
    }
}
