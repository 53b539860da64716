//! Restricts access to a service's published ports. Swarm's mesh admits every client, so Selvedge enforces restrictions
//! even on ports that Swarm serves.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use selvedge_model::{
    Change, Family, Frontend, Network, Node, NodeName, Origin, Port, Protocol, Scope, Service, ServiceName,
    Subnet, Target, Timestamp, limits, unspecified,
};
use serde::{Deserialize, Serialize};

use crate::records::PublishedPort;

/// A restriction as the labels express it. The default admits every client on every address.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Access {
    /// The addresses on which the ports are published. None means every address.
    pub addresses: Option<Vec<Subnet>>,
    pub sources: Option<Vec<Subnet>>,
    /// Whether a label is invalid, so that every client is denied.
    pub is_closed: bool,
}

impl Access {
    /// The most frontends that one port can have on any node: one for each open address, and a wildcard in each family.
    pub fn max_frontends_per_port(&self) -> usize {
        let ranges = self.addresses.as_deref().filter(|_| !self.is_closed).unwrap_or_default();
        let single = ranges.iter().filter(|range| range.net().prefix_len() == 32).count();
        // Wider ranges match at most the node's underlay address, its aliases and 127.0.0.1.
        let matched = if single < ranges.len() { limits::ALIASES + 2 } else { 0 };
        single + matched + 2
    }

    /// Resolves the restriction for a node that has the `own` addresses. Returns None if nothing is restricted.
    pub fn on_node(&self, ports: &[PublishedPort], own: &[IpAddr]) -> Option<Restriction> {
        let ports =
            ports.iter().filter(|port| port.published != 0).map(|port| (port.protocol, port.published));
        let ports: Vec<_> = ports.collect();
        if *self == Self::default() || ports.is_empty() {
            return None;
        }
        let within = |range: &Subnet| match range.net().prefix_len() {
            // A single address applies even if this node does not have it now, because the address may move here later.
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
    /// The addresses on which the ports are open. Connections to the node's other addresses are refused.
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

    /// Builds a service that enforces the restriction on all of its ports. It loses a port to any service that
    /// publishes that port through the ingress mesh.
    pub fn service(&self) -> Service {
        let ports = self.ports.iter().flat_map(|&port| self.delegated(port, Origin::UserSpecified));
        Service { created: Timestamp::default(), ports: ports.collect() }
    }
}

/// All of a node's restrictions, by service. They are stored on disk, because after a reboot dockerd opens its ports
/// before the agent has reached a manager.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restrictions {
    #[serde(with = "crate::ingress")]
    pub network: Network,
    pub name: NodeName,
    pub node: Node,
    pub services: BTreeMap<ServiceName, Restriction>,
    /// The VNI of Swarm's clear mesh, on a node that requires encryption.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub closed_vni: Option<u32>,
}

impl Restrictions {
    /// Returns the changes for a cluster in which the node enforces the restrictions and serves nothing.
    pub fn snapshot(mut self) -> impl Iterator<Item = Change> {
        self.network.capabilities.closed_vni = self.closed_vni;
        let service =
            |(name, restriction): (_, Restriction)| Change::Service(name, Some(restriction.service()));
        let own = [Change::Network(Some(self.network)), Change::Node(self.name, Some(self.node))];
        own.into_iter().chain(self.services.into_iter().map(service))
    }
}
