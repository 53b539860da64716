//! Follows one connection: what the agent plans for it, what the kernel holds, and what happens if it is tried. All but the
//! first is found out by the caller's own process, so it does not rest on what the agent believes.

use std::{
    fs::File,
    io,
    net::{IpAddr, SocketAddr, TcpStream},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use selvedge_dataplane::{inspect, tunnel};
use selvedge_firewall::{Connection, Packet, Reader};
use selvedge_model::{AGENT_PORT, Family, Frontend, NodeName, Protocol};
use selvedge_netlink::{
    namespace,
    route::{NextHop, Routing},
};
use selvedge_plan::{Candidate, Client, Explanation, Owner, Query, SourceAddress};
use serde::{Deserialize, Serialize};

use crate::local;

const PATIENCE: Duration = Duration::from_millis(2500);
/// So many backends are called, spread over the rotation.
const CALLED: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct Traced {
    pub(crate) explanation: Explanation,
    /// Where the frontend is served, if not in the node's own network namespace.
    pub(crate) namespace: Option<PathBuf>,
}

#[derive(Serialize)]
pub struct Trace {
    pub node: NodeName,
    pub to: SocketAddr,
    pub protocol: Protocol,
    pub client: Client,
    pub namespace: Option<PathBuf>,
    pub owner: Option<Owner>,
    pub backends: Vec<Leg>,
    /// The one that was compared with the plan.
    pub table: Option<String>,
    /// None if no connection was tried.
    pub connection: Option<Attempt>,
    pub problems: Vec<String>,
    /// Where the path breaks. Empty if it does not.
    pub breaks: Vec<String>,
}

/// The way to one backend. Of one that is out of rotation, only the plan's part is filled in.
#[derive(Serialize)]
pub struct Leg {
    #[serde(flatten)]
    pub backend: Candidate,
    pub route: Option<String>,
    /// The address that it sees the client by.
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
    run_dir: &Path,
    to: SocketAddr,
    protocol: Protocol,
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
    let query = ask(to, protocol, from)?;
    let Traced { explanation, namespace } = local::explain(run_dir, query)
        .with_context(|| format!("no agent answers in {}", run_dir.display()))?;
    let Some(path) = namespace else {
        let mut trace = follow(query, explanation, connect)?;
        if query.to_is_own && !query.client.is_own && trace.owner.is_some() && is_standalone(run_dir)? {
            trace.check_input_firewall().context("cannot read the host's firewall")?;
        }
        return Ok(trace);
    };
    let follow = || follow(Query { client: ask(to, protocol, from)?.client, ..query }, explanation, connect);
    let trace = File::open(&path).and_then(|file| namespace::within(file, follow));
    Ok(Trace {
        namespace: Some(path.clone()),
        ..trace.with_context(|| format!("cannot enter {}", path.display()))??
    })
}

fn is_standalone(run_dir: &Path) -> Result<bool> {
    let status = local::status(run_dir)?;
    Ok(status.kubernetes.is_none() && status.swarm.is_none())
}

fn ask(to: SocketAddr, protocol: Protocol, from: Option<IpAddr>) -> Result<Query> {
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
    let (
        Query { to, protocol, client, .. },
        Explanation { node, owner, not_balanced_reason, backends, problems, .. },
    ) = (query, explanation);
    let backends = backends
        .into_iter()
        .map(|backend| Leg { backend, route: None, source: None, connection: None })
        .collect();
    let (namespace, table, connection) = Default::default();
    let breaks = Vec::from_iter(not_balanced_reason);
    let mut trace =
        Trace { node, to, protocol, client, namespace, owner, backends, table, connection, problems, breaks };
    if trace.breaks.is_empty() {
        trace.compare_with_kernel().context("cannot read the kernel's table")?;
        trace.find_routes()?;
    }
    if connect {
        trace.try_connections();
    }
    Ok(trace)
}

impl Trace {
    fn in_rotation(&mut self) -> impl Iterator<Item = &mut Leg> {
        self.backends.iter_mut().filter(|leg| leg.backend.shares > 0)
    }

    fn compare_with_kernel(&mut self) -> Result<()> {
        const ADVICE: &str = "`selvedge status` says whether repair is paused or failing";
        let Some(Owner { frontend, is_split, .. }) = self.owner else { return Ok(()) };
        let frontend = Frontend { address: frontend.ip(), protocol: self.protocol, port: frontend.port() };
        let Some(held) = inspect::installed_frontend(frontend, is_split)? else {
            self.breaks.push(format!("the kernel has no table of Selvedge's; {ADVICE}"));
            return Ok(());
        };
        let planned = Vec::from_iter(
            self.in_rotation()
                .flat_map(|it| std::iter::repeat_n(it.backend.address, it.backend.shares.into())),
        );
        let only_in = |one: &[SocketAddr], other: &[SocketAddr]| {
            one.iter().copied().find(|it| other.binary_search(it).is_err())
        };
        let difference = match (only_in(&planned, &held.backends), only_in(&held.backends, &planned)) {
            _ if !held.is_open => Some("lacks the frontend".into()),
            (_, Some(stray)) => Some(format!("sends to {stray}, which the plan does not")),
            (Some(missing), _) => Some(format!("lacks the backend {missing}")),
            (None, None) => (planned != held.backends).then(|| "has other weights than the plan".to_owned()),
        };
        self.breaks.extend(difference.map(|how| format!("table {} {how}; {ADVICE}", held.table)));
        self.table = Some(held.table);
        Ok(())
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
            let remedy =
                if commands.is_empty() { commands } else { format!("; to open it to all: {commands}") };
            self.breaks.push(format!(
                "{} closes the port to {}{remedy}",
                path.firewall_name(),
                packet.source
            ));
        }
        Ok(())
    }

    fn find_routes(&mut self) -> Result<()> {
        let (mut routing, mut breaks) = (Routing::open()?, Vec::new());
        let (links, next_hops) = (routing.links()?, tunnel::NextHops::read(&mut routing)?);
        let name = |index| {
            links.iter().find(|link| link.index == index).map_or("a link that has gone", |link| &link.name)
        };
        for Leg { backend, route, source, .. } in self.in_rotation() {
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
                        .remote(next)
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
        let (to, was_whole) = (self.to, self.breaks.is_empty());
        let step = self.in_rotation().count().div_ceil(CALLED).max(1);
        let (attempt, breaks) = thread::scope(|scope| {
            let calls = Vec::from_iter(
                self.in_rotation()
                    .step_by(step)
                    .map(|leg| scope.spawn(move || leg.try_connection(to.port()))),
            );
            (call(to), Vec::from_iter(calls.into_iter().filter_map(|call| call.join().ok()?)))
        });
        if was_whole && breaks.is_empty() && !matches!(attempt, Attempt::Connected { .. }) {
            self.breaks.push(format!("the backends answer, but {to} does not: another program's rules are in the way; run `selvedge doctor`"));
        }
        self.breaks.extend(breaks);
        self.connection = Some(attempt);
    }
}

impl Leg {
    /// Returns what is wrong. A backend with no port of its own answers at the `asked` one.
    fn try_connection(&mut self, asked: u16) -> Option<String> {
        let mut address = self.backend.address;
        address.set_port(Some(address.port()).filter(|&port| port > 0).unwrap_or(asked));
        let node =
            self.backend.node.as_ref().map_or(String::new(), |node| format!(" on node {:?}", node.as_str()));
        let why = match self.connection.insert(call(address)) {
            Attempt::Connected { .. } => return None,
            Attempt::Refused => format!("it refuses, so nothing listens on port {}", address.port()),
            Attempt::Failed { why } => why.clone(),
            Attempt::Silent => match gateway_towards(address.ip())
                .map(|gateway| call((gateway, AGENT_PORT).into()))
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

/// That of the node whose subnet has the address, if the overlay leads there.
fn gateway_towards(address: IpAddr) -> Option<IpAddr> {
    let mut routes = Routing::open().ok()?.routes().ok()?.into_iter();
    let route = routes.find(|it| {
        it.protocol == selvedge_dataplane::ROUTE_PROTOCOL
            && matches!(it.next_hop, NextHop::Gateway(..))
            && it.destination.contains(&address)
    })?;
    let subnet = ipnet::IpNet::new(
        address,
        route.destination.prefix_len().min(selvedge_model::Network::node_prefix(Family::of(address))),
    );
    Some(selvedge_model::Subnet::from(subnet.ok()?.trunc()).gateway())
}

fn call(to: SocketAddr) -> Attempt {
    let start = Instant::now();
    match TcpStream::connect_timeout(&to, PATIENCE) {
        Ok(_) => Attempt::Connected { microseconds: start.elapsed().as_micros() as u64 },
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Attempt::Refused,
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Attempt::Silent,
        Err(error) => Attempt::Failed { why: error.to_string() },
    }
}
