//! Sends real packets: to every other node, out of a workload, into one, and to a service. A rule that no check understands
//! still stops these.
//!
//! Only a completed handshake counts, because a rule that rejects a packet looks like a closed port.

use std::{
    fs::File,
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use selvedge_api::{
    Status, client,
    mesh::{Members, Path, fetch_paths, fetch_probe},
};
use selvedge_model::{AGENT_PORT, Family, MESH_PORT, Protocol, ServiceName, words::some};
use selvedge_netlink::{namespace, route::Routing};
use selvedge_plan::{Client, Query};
use selvedge_workloads::{ROUTE_PROTOCOL, namespaces_of, workload_links};
use tokio::runtime::Runtime;

use super::Node;
use crate::{Report, Rule, report::advice};

/// Long enough for the SYN to be sent twice.
const TIMEOUT: Duration = Duration::from_millis(1500);
/// A single workload may have a firewall or a proxy of its own, and a single node may have no agent.
const ATTEMPTS: usize = 3;
/// Policy is looked up for at most this many workloads.
const MAX_WORKLOADS: usize = 50;

struct Workload {
    namespace: File,
    address: IpAddr,
}

/// One attempt to pass a packet.
struct Probe {
    /// Its two ends.
    text: String,
    is_answered: bool,
}

struct Prober<'a> {
    node: &'a Node<'a>,
    agent: &'a Status,
    runtime: Runtime,
}

pub fn check(node: &Node<'_>, report: &mut Report) -> Result<()> {
    let Some(agent) = &node.agent else { return Ok(()) };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let prober = Prober { node, agent, runtime };
    if agent.kubernetes.is_some() {
        prober.check_api_service(report)?;
    }
    let Some(members) = client::members(&node.options.run_dir)? else { return Ok(()) };
    let paths = prober.check_nodes(&members, report)?;
    // Swarm's tasks are on Docker's own networks.
    if agent.swarm.is_some() {
        return Ok(());
    }
    if agent.workloads == 0 {
        report.note("no workload runs here, so only the node's own packets were sent");
        return Ok(());
    }
    let workloads = workloads()?;
    for &gateway in &members.own.gateways {
        let family = Family::of(gateway);
        let workloads =
            Vec::from_iter(workloads.iter().filter(|workload| Family::of(workload.address) == family));
        let is_usable =
            |path: &&Path| path.round_trip_microseconds.is_some() && Family::of(path.address) == family;
        let peers = Vec::from_iter(paths.iter().filter(is_usable).take(ATTEMPTS));
        if peers.is_empty() {
            conclude(report, "this node's workloads", prober.within_node(gateway, &workloads));
        } else {
            conclude(report, "other nodes from this node's workloads", prober.outwards(&workloads, &peers));
            conclude(
                report,
                "this node's workloads from other nodes",
                prober.inwards(&members, &workloads, &peers),
            );
        }
    }
    Ok(())
}

/// Probes until one is answered. An error means that a probe could not be made.
fn conclude(report: &mut Report, what: &str, probes: impl Iterator<Item = Result<Probe>>) {
    let (mut lost, mut failure) =
        (Vec::new(), anyhow!("network policy allows no probe, or no workload is visible"));
    for probe in probes.take(ATTEMPTS) {
        match probe {
            Ok(Probe { is_answered: true, .. }) => {
                return report.count(Rule::Packets);
            }
            Ok(Probe { text, .. }) => lost.push(("TCP".to_owned(), format!("no answer from {text}"))),
            Err(error) => failure = error,
        }
    }
    if lost.is_empty() {
        report.skip(format!("no packet was sent to {what}: {failure:#}"));
    } else {
        let summary = format!("packets do not reach {what}");
        report.add_finding(
            Rule::Packets,
            summary,
            lost,
            "such connections fail",
            [advice("fix the other findings first; otherwise follow these packets with `tcpdump -ni any`")],
        );
    }
}

fn workloads() -> Result<Vec<Workload>> {
    let mut routing = Routing::open()?;
    let routes = routing.routes()?;
    let mut workloads = Vec::new();
    for (namespace, links) in namespaces_of(workload_links(&mut routing)?)?.take(MAX_WORKLOADS) {
        for route in &routes {
            if route.protocol == ROUTE_PROTOCOL && route.next_hop.link() == Some(links[0].index) {
                workloads
                    .push(Workload { namespace: namespace.try_clone()?, address: route.destination.addr() });
            }
        }
    }
    Ok(workloads)
}

fn connects(address: IpAddr, port: u16) -> bool {
    TcpStream::connect_timeout(&SocketAddr::new(address, port), TIMEOUT).is_ok()
}

impl Workload {
    fn connects(&self, address: IpAddr, port: u16) -> Result<bool> {
        Ok(namespace::within(&self.namespace, || connects(address, port))?)
    }

    /// Accepts probes until the result is dropped.
    fn listen(&self) -> Result<TcpListener> {
        let listener = namespace::within(&self.namespace, || TcpListener::bind((self.address, AGENT_PORT)))?;
        listener.with_context(|| format!("cannot listen at {}", self.address))
    }

    fn call_agent(&self, peer: &Path) -> Result<Probe> {
        let is_answered = self.connects(peer.address, MESH_PORT)?;
        if is_answered {
            // Nothing listens at that port.
            ensure!(
                !self.connects(peer.address, AGENT_PORT)?,
                "a proxy takes the connections of {}",
                self.address
            );
        } else {
            ensure!(
                connects(peer.address, MESH_PORT),
                "the agent on {} does not answer at TCP port {MESH_PORT}",
                peer.to
            );
        }
        Ok(Probe {
            text: format!("{} on {} to {} on this node", peer.address, peer.to, self.address),
            is_answered,
        })
    }
}

impl Prober<'_> {
    fn check_nodes(&self, members: &Members, report: &mut Report) -> Result<Vec<Path>> {
        let own = &members.node;
        let paths =
            self.runtime.block_on(fetch_paths(members, own, own))?.map_err(|reason| anyhow!(reason))?;
        let hostnames = self.agent.hostnames();
        let (mut silent, mut narrow) = (Vec::new(), Vec::new());
        for path in &paths {
            match (path.round_trip_microseconds, path.full_size) {
                // The agent's check has reported those.
                (None, _) if self.agent.unreachable.contains(&path.to) => {}
                (None, _) => silent.push(path),
                (_, Some(false)) => narrow.push(path),
                (_, Some(true)) => report.count(Rule::Packets),
                (_, None) => report.skip("some nodes answer no ping, so full-size packets were not tried"),
            }
        }
        let faults = [
            (
                silent,
                Rule::Packets,
                "does not reach",
                "their workloads are unreachable",
                "`selvedge mesh` shows whether other nodes reach them",
            ),
            (
                narrow,
                Rule::Mtu,
                "loses full-size packets to",
                "small requests work, and large ones hang",
                "start the agents with the --mtu that the network between them carries",
            ),
        ];
        for (paths, rule, verb, effect, fix) in faults.into_iter().filter(|(paths, ..)| !paths.is_empty()) {
            let mut names = Vec::from_iter(paths.iter().map(|path| hostnames.of(&path.to)));
            names.dedup();
            let summary = format!("{} {verb} {}", hostnames.of(own), some(names));
            let evidence = paths
                .iter()
                .take(8)
                .map(|path| ("ping".to_owned(), format!("{}, MTU {}", path.address, path.mtu)));
            report.add_finding(rule, summary, evidence, effect, [advice(fix)]);
        }
        Ok(paths)
    }

    /// Connects to the one service that every cluster has, and whose backends mind no empty connection.
    fn check_api_service(&self, report: &mut Report) -> Result<()> {
        let name = ServiceName::new("default/kubernetes");
        for service in client::services(&self.node.options.run_dir, Some(name))? {
            let (Some(&address), Some(&(port, _))) = (service.addresses.first(), service.ports.first())
            else {
                continue;
            };
            let to = SocketAddr::new(address, port);
            let connect =
                || Ok(Probe { text: format!("{to} to this node"), is_answered: connects(address, port) });
            if service.backends.ready > 0 {
                conclude(report, "the service default/kubernetes", std::iter::repeat_with(connect));
            }
        }
        Ok(())
    }

    fn is_allowed(&self, from: IpAddr, to: IpAddr, port: u16) -> bool {
        let is_own = self.agent.subnets.iter().any(|subnet| subnet.gateway() == from);
        let query = Query {
            to: SocketAddr::new(to, port),
            protocol: Protocol::Tcp,
            to_is_own: false,
            client: Client { address: from, is_own },
        };
        self.agent.policy.is_none()
            || client::explain(&self.node.options.run_dir, query).is_ok_and(|response| {
                response.explanation.policy.iter().all(|decision| decision.allowed || decision.log_only)
            })
    }

    fn outwards(&self, workloads: &[&Workload], peers: &[&Path]) -> impl Iterator<Item = Result<Probe>> {
        let pairs = workloads.iter().zip(peers.iter().cycle());
        pairs
            .filter(|(workload, peer)| self.is_allowed(workload.address, peer.address, MESH_PORT))
            .map(|(workload, peer)| workload.call_agent(peer))
    }

    fn inwards(
        &self,
        members: &Members,
        workloads: &[&Workload],
        peers: &[&Path],
    ) -> impl Iterator<Item = Result<Probe>> {
        let allowed = workloads
            .iter()
            .filter(|workload| self.is_allowed(peers[0].address, workload.address, AGENT_PORT));
        let allowed = Vec::from_iter(allowed.take(ATTEMPTS));
        let count = if allowed.is_empty() { 0 } else { allowed.len().max(peers.len()) };
        allowed.into_iter().cycle().zip(peers.iter().cycle()).take(count).map(move |(workload, peer)| {
            let _listener = workload.listen()?;
            let response = self.runtime.block_on(fetch_probe(members, &peer.to, workload.address));
            let is_answered = response
                .and_then(|answer| answer.map_err(|reason| anyhow!(reason)))
                .with_context(|| format!("the agent on {} cannot be asked to send one", peer.to))?;
            Ok(Probe {
                text: format!("{} on this node to {} on {}", workload.address, peer.address, peer.to),
                is_answered,
            })
        })
    }

    /// From one workload to the next, or to the only one from the node.
    fn within_node(&self, gateway: IpAddr, workloads: &[&Workload]) -> impl Iterator<Item = Result<Probe>> {
        let pairs = workloads.windows(2).map(|pair| (Some(pair[0]), pair[1]));
        let only = workloads.iter().filter(|_| workloads.len() == 1).map(|&only| (None, only));
        pairs.chain(only).filter_map(move |(client, server)| {
            let (from, to) = (client.map_or(gateway, |client| client.address), server.address);
            self.is_allowed(from, to, AGENT_PORT).then(|| {
                let _listener = server.listen()?;
                let is_answered = client
                    .map_or_else(|| Ok(connects(to, AGENT_PORT)), |client| client.connects(to, AGENT_PORT))?;
                Ok(Probe { text: format!("{to} to {from}"), is_answered })
            })
        })
    }
}
