//! Follows one connection: what the agent plans for it, what the kernel holds, and what happens if it is tried. This process
//! reads the kernel and connects by itself, so the result does not depend on the agent's view of either.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    net::{IpAddr, SocketAddr, TcpStream},
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use selvedge_api::{Status, TraceResponse, client};
use selvedge_dataplane::{inspect, tunnel};
use selvedge_firewall::{Connection, Packet, Reader};
use selvedge_model::{AGENT_PORT, Family, Frontend, NodeName, Protocol};
use selvedge_netlink::{
    namespace,
    route::{NextHop, Routing},
};
use selvedge_plan::{Candidate, Client, Explanation, Owner, Query, SourceAddress, policy::Decision};
use serde::Serialize;

use super::fast_path::{self, FastPath};
use crate::local_agent::AgentArgs;

const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);
/// At most this many backends are tried, spread evenly over the pool.
const MAX_CONNECTIONS: usize = 32;

#[derive(Serialize)]
pub struct Trace {
    pub node: NodeName,
    pub to: SocketAddr,
    pub protocol: Protocol,
    pub client: Client,
    pub namespace: Option<PathBuf>,
    pub owner: Option<Owner>,
    pub backends: Vec<BackendPath>,
    /// What network policy says, if no service translates the destination.
    pub policy: Vec<Decision>,
    /// The nftables table that was compared with the plan.
    pub table: Option<String>,
    /// None if the connection would fail, or is served in another namespace.
    pub fast_path: Option<FastPath>,
    /// None if no connection was tried.
    pub connection: Option<Attempt>,
    pub problems: Vec<String>,
    /// Why the connection would fail. Empty if it would not.
    pub breaks: Vec<String>,
}

/// The path to one backend. For a backend that is out of rotation, only `backend` is filled in.
#[derive(Serialize)]
pub struct BackendPath {
    #[serde(flatten)]
    pub backend: Candidate,
    pub route: Option<String>,
    /// The source address that the backend sees.
    pub source: Option<IpAddr>,
    pub connection: Option<Attempt>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case", tag = "result")]
pub enum Attempt {
    Connected { microseconds: u64 },
    Refused,
    Silent,
    Failed { why: String },
}

/// `from` is None for the node itself. Only TCP can `connect`.
pub fn trace(
    agent: &AgentArgs,
    status: &Status,
    (to, protocol): (SocketAddr, Protocol),
    from: Option<IpAddr>,
    connect: bool,
) -> Result<Trace> {
    ensure!(
        from.is_none_or(|from| Family::of(from) == Family::of(to.ip())),
        "the client's address is of another family than {to}"
    );
    ensure!(!connect || protocol == Protocol::Tcp, "only TCP can be tried: {protocol} need not answer");
    ensure!(
        !connect || from.is_none(),
        "a connection can be tried only from this node, so leave out --from or --connect"
    );
    let query = build_query(to, protocol, from)?;
    let TraceResponse { explanation, namespace } = agent.ask(|agent| client::explain(agent, query))?;
    let Some(path) = namespace else {
        let mut trace = follow(query, explanation, connect)?;
        let is_standalone = status.kubernetes.is_none() && status.swarm.is_none();
        if query.to_is_own && !query.client.is_own && trace.owner.is_some() && is_standalone {
            trace.check_input_firewall().context("cannot read the host's firewall")?;
        }
        if trace.breaks.is_empty() {
            trace.fast_path = Some(fast_path::of(&trace, &status.fast_path)?);
        }
        return Ok(trace);
    };
    let follow =
        || follow(Query { client: build_query(to, protocol, from)?.client, ..query }, explanation, connect);
    let trace = File::open(&path).and_then(|file| namespace::within(file, follow));
    Ok(Trace {
        namespace: Some(path.clone()),
        ..trace.with_context(|| format!("cannot enter {}", path.display()))??
    })
}

fn build_query(to: SocketAddr, protocol: Protocol, from: Option<IpAddr>) -> Result<Query> {
    let mut routing = Routing::open()?;
    let own = routing.addresses()?;
    let is_own = |address: IpAddr| address.is_loopback() || own.iter().any(|own| own.net.addr() == address);
    let source = routing.route_to(to.ip()).ok().and_then(|route| route.source);
    let address = from.or(source).unwrap_or(selvedge_model::unspecified(Family::of(to.ip())));
    Ok(Query {
        to,
        protocol,
        to_is_own: is_own(to.ip()),
        client: Client { address, is_own: from.is_none_or(is_own) },
    })
}

fn follow(query: Query, explanation: Explanation, connect: bool) -> Result<Trace> {
    let unchecked = |backend| BackendPath { backend, route: None, source: None, connection: None };
    let mut trace = Trace {
        node: explanation.node,
        to: query.to,
        protocol: query.protocol,
        client: query.client,
        namespace: None,
        owner: explanation.owner,
        backends: explanation.backends.into_iter().map(unchecked).collect(),
        policy: explanation.policy,
        table: None,
        fast_path: None,
        connection: None,
        problems: explanation.problems,
        breaks: Vec::from_iter(explanation.not_balanced_reason),
    };
    if trace.breaks.is_empty() {
        trace.compare_with_kernel().context("cannot read the kernel's table")?;
        trace.find_routes()?;
        trace.check_policy();
    }
    if connect {
        trace.try_connections();
    }
    Ok(trace)
}

impl Trace {
    fn in_rotation(&mut self) -> impl Iterator<Item = &mut BackendPath> {
        self.backends.iter_mut().filter(|path| path.backend.shares > 0)
    }

    fn compare_with_kernel(&mut self) -> Result<()> {
        const ADVICE: &str = "`selvedge status` says whether repair is paused or failing";
        let Some(Owner { frontend, is_split, .. }) = self.owner else { return Ok(()) };
        let frontend = Frontend { address: frontend.ip(), protocol: self.protocol, port: frontend.port() };
        let Some(installed) = inspect::installed_frontend(frontend, is_split)? else {
            self.breaks.push(format!("the kernel has no table of Selvedge's; {ADVICE}"));
            return Ok(());
        };
        let planned = Vec::from_iter(
            self.in_rotation()
                .flat_map(|path| std::iter::repeat_n(path.backend.address, path.backend.shares.into())),
        );
        let only_in = |one: &[SocketAddr], other: &[SocketAddr]| {
            one.iter().copied().find(|address| other.binary_search(address).is_err())
        };
        let difference =
            match (only_in(&planned, &installed.backends), only_in(&installed.backends, &planned)) {
                _ if !installed.is_open => Some("lacks the frontend".into()),
                (_, Some(stray)) => Some(format!("sends to {stray}, which the plan does not")),
                (Some(missing), _) => Some(format!("lacks the backend {missing}")),
                (None, None) => {
                    (planned != installed.backends).then(|| "has other weights than the plan".to_owned())
                }
            };
        self.breaks.extend(difference.map(|how| format!("table {} {how}; {ADVICE}", installed.table)));
        self.table = Some(installed.table);
        Ok(())
    }

    fn check_policy(&mut self) {
        let of_backends = self.backends.iter().flat_map(|path| &path.backend.policy);
        let denials = self.policy.iter().chain(of_backends).filter(|decision| drops(decision));
        let denials: BTreeSet<_> = denials.map(Decision::to_string).collect();
        self.breaks.extend(denials);
    }

    /// The client is taken to arrive on the interface that leads back to it.
    fn check_input_firewall(&mut self) -> Result<()> {
        let (mut routing, Self { to, protocol, client, .. }) = (Routing::open()?, &*self);
        let Some(link) = routing.route_to(client.address).ok().and_then(|route| route.next_hop.link()) else {
            return Ok(());
        };
        let packet = Packet {
            source: client.address,
            destination: to.ip(),
            protocol: *protocol,
            source_port: Packet::CLIENT_PORT,
            port: to.port(),
            in_interface: routing.link_at(link)?.name,
            out_interface: String::new(),
        };
        let ruleset = Reader::open()?.read()?;
        for path in ruleset.input_paths(&packet, Connection::NEW).iter().filter(|path| path.is_dropped()) {
            let commands = path.commands_to_open(packet.protocol, packet.port..=packet.port).join(" && ");
            let fix = if commands.is_empty() { commands } else { format!("; to open it to all: {commands}") };
            self.breaks.push(format!("{} closes the port to {}{fix}", path.firewall_name(), packet.source));
        }
        Ok(())
    }

    fn find_routes(&mut self) -> Result<()> {
        let (mut routing, mut breaks) = (Routing::open()?, Vec::new());
        let (links, next_hops) = (routing.links()?, tunnel::NextHops::read(&mut routing)?);
        let name = |index| {
            links.iter().find(|link| link.index == index).map_or("a link that has gone", |link| &link.name)
        };
        for BackendPath { backend, route, source, .. } in self.in_rotation() {
            let found = routing.route_to(backend.address.ip()).ok();
            *source = match backend.source {
                SourceAddress::Address(address) => Some(address),
                SourceAddress::OutgoingLink => found.and_then(|route| route.source),
            };
            let way = match found.map_or(NextHop::Unreachable, |route| route.next_hop) {
                NextHop::Unreachable => Err("the kernel has no route to it".to_owned()),
                NextHop::Link(link) => Ok(format!("by {}", name(link))),
                NextHop::Gateway(link, next) if next_hops.is_tunnel(link) => {
                    let device = name(link);
                    next_hops
                        .remote(link, next)
                        .map(|remote| format!("by {device} to {remote}"))
                        .ok_or(format!("{device} does not know where {next} is"))
                }
                NextHop::Gateway(link, next) => Ok(format!("by {} to {next}", name(link))),
            };
            *route = way.map_err(|why| breaks.push(format!("backend {}: {why}", backend.address))).ok();
        }
        self.breaks.extend(breaks);
        Ok(())
    }

    fn try_connections(&mut self) {
        let (to, had_no_errors) = (self.to, self.breaks.is_empty());
        let step = self.in_rotation().count().div_ceil(MAX_CONNECTIONS).max(1);
        let (attempt, breaks) = thread::scope(|scope| {
            let calls = Vec::from_iter(
                self.in_rotation()
                    .step_by(step)
                    .map(|path| scope.spawn(move || path.try_connection(to.port()))),
            );
            (connect_to(to), Vec::from_iter(calls.into_iter().filter_map(|call| call.join().ok()?)))
        });
        if had_no_errors && breaks.is_empty() && !matches!(attempt, Attempt::Connected { .. }) {
            self.breaks.push(match self.owner {
                Some(_) => format!("the backends answer, but {to} does not: another program's rules are in the way; run `selvedge doctor`"),
                None => format!("policy allows the connection, but {to} does not accept it"),
            });
        }
        self.breaks.extend(breaks);
        self.connection = Some(attempt);
    }
}

impl BackendPath {
    /// Returns the error, if any. A backend without a port of its own is tried at `frontend_port`.
    fn try_connection(&mut self, frontend_port: u16) -> Option<String> {
        let mut address = self.backend.address;
        address.set_port(Some(address.port()).filter(|&port| port > 0).unwrap_or(frontend_port));
        let node =
            self.backend.node.as_ref().map_or(String::new(), |node| format!(" on node {:?}", node.as_str()));
        let why = match self.connection.insert(connect_to(address)) {
            Attempt::Connected { .. } => return None,
            // The denial is reported as the cause.
            Attempt::Silent if self.backend.policy.iter().any(drops) => return None,
            Attempt::Refused => format!("it refuses, so nothing listens on port {}", address.port()),
            Attempt::Failed { why } => why.clone(),
            Attempt::Silent => match gateway_towards(address.ip())
                .map(|gateway| connect_to((gateway, AGENT_PORT).into()))
            {
                Some(Attempt::Refused) => {
                    "its node answers and it does not, so look at that node's firewall and in the workload"
                        .into()
                }
                Some(_) => "its node does not answer through the overlay; run `selvedge mesh`".into(),
                None => "it does not answer".into(),
            },
        };
        Some(format!("backend {address}{node}: {why}"))
    }
}

fn drops(decision: &Decision) -> bool {
    !decision.allowed && !decision.log_only
}

/// The gateway address of the node whose subnet contains `address`, if the overlay leads there.
fn gateway_towards(address: IpAddr) -> Option<IpAddr> {
    let mut routes = Routing::open().ok()?.routes().ok()?.into_iter();
    let route = routes.find(|route| {
        route.protocol == selvedge_dataplane::ROUTE_PROTOCOL
            && matches!(route.next_hop, NextHop::Gateway(..))
            && route.destination.contains(&address)
    })?;
    let subnet = ipnet::IpNet::new(
        address,
        route.destination.prefix_len().min(selvedge_model::Network::node_prefix(Family::of(address))),
    );
    Some(selvedge_model::Subnet::from(subnet.ok()?.trunc()).gateway())
}

fn connect_to(to: SocketAddr) -> Attempt {
    let start = Instant::now();
    match TcpStream::connect_timeout(&to, CONNECT_TIMEOUT) {
        Ok(_) => Attempt::Connected { microseconds: start.elapsed().as_micros() as u64 },
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Attempt::Refused,
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Attempt::Silent,
        Err(error) => Attempt::Failed { why: error.to_string() },
    }
}
