//! What `selvedge lab up` shows: the hosts, a test of every service via every node, and commands to try next.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr},
    thread,
    time::Duration,
};

use selvedge_model::{Family, PortMapping, Protocol, ServiceName, ServiceSpec, Subnet};

use crate::{Host, Workload, call, has_sctp};

/// With this many requests, both backends of a service almost certainly respond.
pub const REQUESTS: usize = 12;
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

/// An address and port to test. Each is one row of the table.
struct Target<'a> {
    service: &'a ServiceName,
    protocol: Protocol,
    /// None stands for the address of the node under test.
    address: Option<IpAddr>,
    family: Family,
    port: u16,
    from_client: bool,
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
        self.services.iter().flat_map(|(name, spec)| targets(name, spec))
    }

    fn row(&self, target: &Target<'_>) -> Vec<String> {
        let at = target.address.map_or_else(
            || format!("NODE:{}", target.port),
            |address| SocketAddr::new(address, target.port).to_string(),
        );
        let family = if target.address.is_none() && target.family == Family::V6 { " (IPv6)" } else { "" };
        let from = if target.from_client { "client" } else { "node" };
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
        let Some(address) = address.filter(|address| !target.from_client || node.addresses.contains(address))
        else {
            return "-".into();
        };
        let calls = || {
            (0..REQUESTS).map(|_| {
                call(target.protocol, (address, target.port).into(), TIMEOUT).map(|response| response.name)
            })
        };
        let caller = if target.from_client { &self.client } else { node };
        let source = if address.is_loopback() { Some(address) } else { caller.address(target.family) };
        let is_denied = target
            .sources
            .zip(source)
            .is_some_and(|(ranges, source)| !ranges.iter().any(|range| range.contains(source)));
        match caller.namespace.enter(|| calls().collect::<io::Result<BTreeSet<_>>>()) {
            Ok(names) => list(names),
            Err(_) if target.protocol == Protocol::Sctp && !has_sctp() => "(no SCTP in this kernel)".into(),
            Err(error) => match error.kind() {
                _ if is_denied => "(not in source_ranges)".into(),
                ErrorKind::ConnectionRefused => "(refused)".into(),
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
fn targets<'a>(service: &'a ServiceName, spec: &'a ServiceSpec) -> Vec<Target<'a>> {
    let mut targets = Vec::new();
    let mut seen = BTreeSet::new();
    for &PortMapping { published, target, protocol } in &spec.ports {
        for &virtual_address in &spec.addresses {
            let family = Family::of(virtual_address);
            let target_at = |address, port, from_client| Target {
                service,
                protocol,
                address,
                family,
                port,
                from_client,
                sources: None,
            };
            if let Some(published) =
                published.filter(|published| published.address.is_none_or(|at| Family::of(at) == family))
            {
                let address = published.address.filter(|address| !address.is_unspecified());
                let from_client = address.is_none_or(|at| !at.is_loopback());
                targets.push(Target {
                    sources: spec.source_ranges.as_deref(),
                    ..target_at(address, *published.ports.ports().start(), from_client)
                });
            }
            let port = *target.ports().start();
            targets.extend(
                seen.insert((virtual_address, protocol, port))
                    .then(|| target_at(Some(virtual_address), port, false)),
            );
        }
    }
    targets
}
