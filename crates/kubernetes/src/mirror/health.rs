//! What load balancers are told.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    time::{Duration, Instant},
};

use selvedge_model::{BackendGroup, BackendState, NodeName, ServiceName};

use super::{Mirror, put};
use crate::objects::Name;

/// A kernel that cannot be written goes on serving what it has, so a short failure is no reason to shun it.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Checks {
    /// Each `healthCheckNodePort` with its service. A port has two while the news of a move is half in.
    ports: BTreeSet<(u16, Name)>,
    /// The ready endpoints on this node, of each slice that has any.
    local: HashMap<Name, (ServiceName, Vec<IpAddr>)>,
}

impl Checks {
    pub fn move_port(&mut self, service: &Name, from: Option<u16>, to: Option<u16>) {
        from.into_iter().for_each(|port| _ = self.ports.remove(&(port, service.clone())));
        self.ports.extend(to.map(|port| (port, service.clone())));
    }

    pub fn set_slice(&mut self, name: Name, group: Option<&BackendGroup>, node: &NodeName) {
        let local = group.filter(|group| !group.named_ports.is_empty()).and_then(|group| {
            let here = group.backends.iter().filter(|it| it.node.as_ref() == Some(node));
            let ready: Vec<_> =
                here.filter(|it| it.state == BackendState::Ready).map(|it| it.address).collect();
            (!ready.is_empty()).then_some((group.services.first()?.clone(), ready))
        });
        put(&mut self.local, name, local);
    }

    pub fn local_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.local.values().flat_map(|(_, addresses)| addresses).copied()
    }
}

impl Mirror {
    pub fn is_live(&self, now: Instant) -> bool {
        self.node_state.serving && self.node_state.failing_since.is_none_or(|since| now < since + PATIENCE)
    }

    /// Whether the node is here to stay, as far as is known.
    pub fn is_eligible(&self) -> bool {
        !self.is_complete() || self.own_node().is_some_and(|own| !own.is_leaving)
    }

    /// The node's own, and once their answers are known, the services'.
    pub fn health_ports(&self) -> impl Iterator<Item = u16> {
        let of_services = self.health.ports.iter().filter(|_| self.is_complete()).map(|&(port, _)| port);
        of_services.chain(Some(self.settings.health_port).filter(|&port| port != 0))
    }

    /// The service that is asked about at `port`, and how many ready pods it has on this node.
    pub fn checked_at(&self, port: u16) -> Option<(&str, usize)> {
        let (_, name) =
            self.health.ports.range((port, "".into())..).next().filter(|(its, _)| *its == port)?;
        let slices = self.health.local.values().filter(|(service, _)| service.as_str() == &**name);
        // A pod may stand in two slices, and does once for each family.
        let (v4, v6): (HashSet<IpAddr>, _) =
            slices.flat_map(|(_, addresses)| addresses).partition(|address| address.is_ipv4());
        Some((name, v4.len().max(v6.len())))
    }

    /// Sets or clears the warning that a health port cannot be opened.
    pub fn warn_of_port(&mut self, port: u16, warning: Option<String>) -> bool {
        self.warn(&topic(port), warning)
    }

    pub fn lacks_health_port(&self) -> bool {
        self.problems.contains_key(&(super::DERIVED, topic(self.settings.health_port).into()))
    }
}

fn topic(port: u16) -> String {
    format!("port {port}")
}
