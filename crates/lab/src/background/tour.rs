//! What `selvedge lab up` shows: the hosts, a test of every service via every node, and commands to try next.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr},
    thread,
    time::Duration,
};

use selvedge_model::{Family, PeerName, PortMapping, Protocol, ServiceName, ServiceSpec, Subnet};

use crate::{Host, Workload, call, has_sctp};

/// With this many requests, both backends of a service almost certainly respond.
pub const REQUESTS: usize = 24;
const TIMEOUT: Duration = Duration::from_secs(1);

pub struct Tour {
    pub(super) services: Vec<(ServiceName, ServiceSpec)>,
    pub(super) nodes: Vec<Host>,
    pub(super) client: Host,
    pub(super) workloads: Vec<Workload>,
}

pub struct Table {
    pub heading: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Caller<'a> {
    Client,
    Node,
    /// The workload of this service that is on the node under test.
    Workload(&'a ServiceName),
}

/// An address and port to test. Each is one row of the table.
struct Target<'a> {
    service: &'a ServiceName,
    protocol: Protocol,
    /// None stands for the address of the node under test.
    address: Option<IpAddr>,
    family: Family,
    port: u16,
    caller: Caller<'a>,
    /// Whether the service has `allow_from`.
    is_restricted: bool,
    /// The service's source ranges, if they apply to this target.
    sources: Option<&'a [Subnet]>,
}

impl Tour {
    pub fn hosts(&self) -> Table {
        let row = |host: &Host| {
            let workloads = self.workloads.iter().filter(|workload| workload.plugin.node.name == host.name);
            vec![host.name.clone(), list(&host.addresses), list(workloads.map(Workload::name))]
        };
        Table {
            heading: ["HOST", "ADDRESS", "WORKLOADS"].map(String::from).into(),
            rows: self.nodes.iter().chain([&self.client]).map(row).collect(),
        }
    }

    /// Sends requests to every service via every node, and lists the backends that responded.
    pub fn test_services(&self) -> Table {
        let via = self.nodes.iter().map(|node| format!("VIA {}", node.name.to_uppercase()));
        Table {
            heading: ["SERVICE", "ADDRESS", "FROM"].map(String::from).into_iter().chain(via).collect(),
            rows: self.targets().map(|target| self.row(&target)).collect(),
        }
    }

    fn targets(&self) -> impl Iterator<Item = Target<'_>> {
        self.services.iter().flat_map(|(name, spec)| targets(name, spec, &self.inside_callers(name, spec)))
    }

    /// Who tests a virtual address. With `allow_from`, it is one service that the list names and one that it does not,
    /// because a node always reaches its own workloads.
    fn inside_callers(&self, service: &ServiceName, spec: &ServiceSpec) -> Vec<Caller<'_>> {
        let Some(peers) = &spec.allow_from else { return vec![Caller::Node] };
        let is_named =
            |name: &ServiceName| peers.iter().any(|peer| peer.name == PeerName::Service(name.clone()));
        let others = || {
            let with_workloads = self.services.iter().filter(|(_, spec)| spec.backends.is_empty());
            with_workloads.map(|(name, _)| name).filter(|name| *name != service)
        };
        let callers = [true, false].map(|named| others().find(|name| is_named(name) == named));
        let callers = Vec::from_iter(callers.into_iter().flatten().map(Caller::Workload));
        if callers.is_empty() { vec![Caller::Node] } else { callers }
    }

    fn workload_of(&self, service: &ServiceName, node: &Host) -> Option<&Workload> {
        self.workloads.iter().find(|workload| {
            workload.plugin.node.name == node.name
                && workload.name().rsplit_once('-').is_some_and(|(name, _)| name == service.as_str())
        })
    }

    fn row(&self, target: &Target<'_>) -> Vec<String> {
        let at = target.address.map_or_else(
            || format!("NODE:{}", target.port),
            |address| SocketAddr::new(address, target.port).to_string(),
        );
        let family = if target.address.is_none() && target.family == Family::V6 { " (IPv6)" } else { "" };
        let from = match target.caller {
            Caller::Client => "client",
            Caller::Node => "node",
            Caller::Workload(service) => service.as_str(),
        };
        let mut row =
            vec![target.service.to_string(), format!("{at}/{}{family}", target.protocol), from.into()];
        // The nodes are tested in parallel, because an unanswered request takes the full timeout.
        thread::scope(|scope| {
            let cells: Vec<_> =
                self.nodes.iter().map(|node| scope.spawn(|| self.cell(target, node))).collect();
            row.extend(cells.into_iter().map(|cell| cell.join().unwrap_or_default()));
        });
        row
    }

    fn cell(&self, target: &Target<'_>, node: &Host) -> String {
        let address = target.address.or(node.address(target.family));
        let Some(address) =
            address.filter(|address| target.caller != Caller::Client || node.addresses.contains(address))
        else {
            return "-".into();
        };
        let calls = || {
            (0..REQUESTS).map(|_| {
                call(target.protocol, (address, target.port).into(), TIMEOUT).map(|response| response.name)
            })
        };
        let (namespace, source) = match target.caller {
            Caller::Client => (&self.client.namespace, self.client.address(target.family)),
            Caller::Node => (&node.namespace, node.address(target.family)),
            Caller::Workload(service) => match self.workload_of(service, node) {
                Some(workload) => (workload.namespace(), workload.address(target.family)),
                None => return "-".into(),
            },
        };
        let source = if address.is_loopback() { Some(address) } else { source };
        let has_policy = target.is_restricted
            || self
                .services
                .iter()
                .any(|(name, spec)| target.caller == Caller::Workload(name) && spec.allow_to.is_some());
        let is_denied = target
            .sources
            .zip(source)
            .is_some_and(|(ranges, source)| !ranges.iter().any(|range| range.contains(source)));
        match namespace.enter(|| calls().collect::<io::Result<BTreeSet<_>>>()) {
            Ok(names) => list(names),
            Err(_) if target.protocol == Protocol::Sctp && !has_sctp() => "(no SCTP in this kernel)".into(),
            Err(error) => match error.kind() {
                _ if is_denied => "(not in source_ranges)".into(),
                ErrorKind::ConnectionRefused => "(refused)".into(),
                ErrorKind::TimedOut | ErrorKind::WouldBlock if has_policy => "(not allowed)".into(),
                ErrorKind::TimedOut | ErrorKind::WouldBlock => "(timed out)".into(),
                kind => format!("({kind})"),
            },
        }
    }

    /// Arguments for `selvedge lab`, each with a comment.
    pub fn suggestions(&self) -> Vec<(String, &'static str)> {
        let (first, last) = (&self.nodes[0].name, &self.nodes[self.nodes.len() - 1].name);
        let mut lines = Vec::new();
        if let Some(Target { port, family, .. }) =
            self.targets().find(|target| target.protocol == Protocol::Tcp && target.address.is_none())
        {
            lines.push((format!("exec client -- curl -s {last}:{port}"), "from outside, via any node"));
            lines.extend(
                (family == Family::V4)
                    .then(|| (format!("exec {last} -- curl -s localhost:{port}"), "from a node itself")),
            );
        }
        lines.push((format!("exec {first} -- selvedge get services"), "or nodes, or workloads"));
        if let Some(workload) = self.workloads.first() {
            lines.push((
                format!("exec {first} -- selvedge drain {} --wait", workload.name()),
                "then repeat the request",
            ));
        }
        lines.extend([
            (format!("exec {first} -- selvedge status"), "status and problems"),
            (format!("exec {first}"), "open a shell on the node"),
            ("down".into(), "remove the lab"),
        ]);
        lines
    }
}

/// Joins items with commas. An empty list gives "-", so that no cell is blank.
fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    if items.is_empty() { "-".into() } else { items.join(", ") }
}

/// The first port of each mapping, both at its published address and at the virtual address.
fn targets<'a>(service: &'a ServiceName, spec: &'a ServiceSpec, inside: &[Caller<'a>]) -> Vec<Target<'a>> {
    let mut targets = Vec::new();
    let mut seen = BTreeSet::new();
    for &PortMapping { published, target, protocol } in &spec.ports {
        for &virtual_address in &spec.addresses {
            let family = Family::of(virtual_address);
            let target_at = |address, port, caller| Target {
                service,
                protocol,
                address,
                family,
                port,
                caller,
                is_restricted: spec.allow_from.is_some(),
                sources: None,
            };
            if let Some(published) =
                published.filter(|published| published.address.is_none_or(|at| Family::of(at) == family))
            {
                let address = published.address.filter(|address| !address.is_unspecified());
                let caller =
                    if address.is_some_and(|at| at.is_loopback()) { Caller::Node } else { Caller::Client };
                targets.push(Target {
                    sources: spec.source_ranges.as_deref(),
                    ..target_at(address, *published.ports.ports().start(), caller)
                });
            }
            let port = *target.ports().start();
            if seen.insert((virtual_address, protocol, port)) {
                targets.extend(inside.iter().map(|&caller| target_at(Some(virtual_address), port, caller)));
            }
        }
    }
    targets
}
