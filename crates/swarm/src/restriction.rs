//! Who may reach a service's published ports. Swarm's own mesh lets everyone in, so this holds whoever serves a port.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use selvedge_model::{
    Change, Family, Frontend, Network, Node, NodeName, Origin, Port, Protocol, Scope, Service, ServiceName,
    Subnet, Target, Timestamp, unspecified,
};
use serde::{Deserialize, Serialize};

use crate::records::PublishedPort;

/// As labels say it. The default lets everyone in at every address.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Access {
    /// Where the ports are published. None for every address.
    pub addresses: Option<Vec<Subnet>>,
    pub sources: Option<Vec<Subnet>>,
    /// Whether a label is wrong, so that nobody is let in.
    pub is_closed: bool,
}

impl Access {
    /// For a node with the `own` addresses. None if it restricts nothing.
    pub fn on_node(&self, ports: &[PublishedPort], own: &[IpAddr]) -> Option<Restriction> {
        let ports =
            ports.iter().filter(|port| port.published != 0).map(|port| (port.protocol, port.published));
        let ports: Vec<_> = ports.collect();
        if *self == Self::default() || ports.is_empty() {
            return None;
        }
        let within = |range: &Subnet| match range.net().prefix_len() {
            // Whichever node has it, whenever it does.
            32 => vec![range.net().addr()],
            _ => own
                .iter()
                .copied()
                .chain([[127, 0, 0, 1].into()])
                .filter(|&own| range.contains(own))
                .collect(),
        };
        let mut open = match &self.addresses {
            _ if self.is_closed => Vec::new(),
            Some(ranges) => ranges.iter().flat_map(within).collect(),
            None => Vec::from([Family::V4, Family::V6].map(unspecified)),
        };
        open.sort();
        open.dedup();
        Some(Restriction { ports, open, sources: self.sources.as_deref().map(Into::into) })
    }
}

/// What one node enforces for some ports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restriction {
    pub ports: Vec<(Protocol, u16)>,
    /// The addresses at which they answer. The node's other addresses refuse.
    pub open: Vec<IpAddr>,
    pub sources: Option<Arc<[Subnet]>>,
}

impl Restriction {
    pub fn closing(ports: Vec<(Protocol, u16)>) -> Self {
        Self { ports, open: Vec::new(), sources: None }
    }

    /// The frontends for one port that Swarm or Docker serves.
    pub fn delegated(&self, (protocol, port): (Protocol, u16), origin: Origin) -> impl Iterator<Item = Port> {
        let at = move |address, scope| {
            Port::new(Frontend { address, protocol, port }, origin, scope, Target::Number(port))
        };
        let open = self
            .open
            .iter()
            .map(move |&address| Port { sources: self.sources.clone(), ..at(address, Scope::Delegated) });
        let closed =
            [Family::V4, Family::V6].map(unspecified).into_iter().filter(|any| !self.open.contains(any));
        open.chain(closed.map(move |any| at(any, Scope::Closed)))
    }

    /// For all its ports. It gives way to any service that publishes one of them through the ingress mesh.
    pub fn service(&self) -> Service {
        let ports = self.ports.iter().flat_map(|&port| self.delegated(port, Origin::Typed));
        Service { created: Timestamp::default(), ports: ports.collect() }
    }
}

/// All of a node's, by service. They are kept on disk, because after a reboot dockerd opens its ports before the agent
/// has heard from a manager.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restrictions {
    pub network: Network,
    pub name: NodeName,
    pub node: Node,
    pub services: BTreeMap<ServiceName, Restriction>,
}

impl Restrictions {
    /// A cluster in which the node enforces them, and serves nothing.
    pub fn snapshot(self) -> impl Iterator<Item = Change> {
        let service =
            |(name, restriction): (_, Restriction)| Change::Service(name, Some(restriction.service()));
        let own = [Change::Network(Some(self.network)), Change::Node(self.name, Some(self.node))];
        own.into_iter().chain(self.services.into_iter().map(service))
    }
}
