//! The state behind the health checks that load balancers make.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    time::{Duration, Instant},
};

use selvedge_model::{BackendGroup, BackendState, NodeName, ServiceName};

use super::{Mirror, put};
use crate::objects::Name;

/// How long kernel updates may fail before the node reports itself unhealthy. The kernel keeps forwarding with its
/// existing rules, so a brief failure is no reason to take the node out of a load balancer.
const FAILURE_GRACE_PERIOD: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Checks {
    /// Each `healthCheckNodePort` with its Service. A port that moves to another Service appears twice until the events
    /// for both Services have arrived.
    ports: BTreeSet<(u16, Name)>,
    /// The ready endpoints on this node, by EndpointSlice. Slices that have none are omitted.
    local: HashMap<Name, (ServiceName, Vec<IpAddr>)>,
}

impl Checks {
    pub fn move_port(&mut self, service: &Name, from: Option<u16>, to: Option<u16>) {
        if let Some(port) = from {
            self.ports.remove(&(port, service.clone()));
        }
        self.ports.extend(to.map(|port| (port, service.clone())));
    }

    pub fn set_slice(&mut self, name: Name, group: Option<&BackendGroup>, node: &NodeName) {
        let local = group.filter(|group| !group.named_ports.is_empty()).and_then(|group| {
            let on_node = group.backends.iter().filter(|backend| backend.node.as_ref() == Some(node));
            let ready: Vec<_> = on_node
                .filter(|backend| backend.state == BackendState::Ready)
                .map(|backend| backend.address)
                .collect();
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
        self.node_state.serving
            && self.node_state.failing_since.is_none_or(|since| now < since + FAILURE_GRACE_PERIOD)
    }

    /// Whether load balancers should use this node: its Node exists and is not being removed. True until the first
    /// sync.
    pub fn is_eligible(&self) -> bool {
        !self.is_synced() || self.own_node().is_some_and(|own| !own.is_leaving)
    }

    /// The ports to listen on: the node's health port and, after the first sync, each `healthCheckNodePort`.
    pub fn health_ports(&self) -> impl Iterator<Item = u16> {
        let service_ports = self.health.ports.iter().filter(|_| self.is_synced()).map(|&(port, _)| port);
        service_ports.chain(Some(self.settings.health_port).filter(|&port| port != 0))
    }

    /// Returns the Service whose `healthCheckNodePort` is `port`, and its number of ready pods on this node.
    pub fn service_checked_at(&self, port: u16) -> Option<(&str, usize)> {
        let (_, name) =
            self.health.ports.range((port, "".into())..).next().filter(|(listed, _)| *listed == port)?;
        let slices = self.health.local.values().filter(|(service, _)| service.as_str() == &**name);
        // A pod can be listed in two slices at once, and a dual-stack pod is listed once for each IP family.
        let (v4, v6): (HashSet<IpAddr>, _) =
            slices.flat_map(|(_, addresses)| addresses).partition(|address| address.is_ipv4());
        Some((name, v4.len().max(v6.len())))
    }

    /// Sets or clears the warning that a health port cannot be opened.
    pub fn set_port_warning(&mut self, port: u16, warning: Option<String>) -> bool {
        self.warn(&topic(port), warning)
    }

    pub fn lacks_health_port(&self) -> bool {
        self.problems.contains_key(&(super::DERIVED, topic(self.settings.health_port).into()))
    }
}

fn topic(port: u16) -> String {
    format!("port {port}")
}
