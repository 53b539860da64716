//! Keeps track of the ports that a node restricts, beyond the ingress frontends of services that exist.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use selvedge_model::{Change, Problem, Protocol, ServiceName, Subject, words};

use super::View;
use crate::{
    labels::Wishes,
    records::ServiceRecord,
    restriction::{Restriction, Restrictions},
};

/// Swarm's mesh goes on answering at a port for a moment after the port or its service is removed.
const STAYS_CLOSED: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Restricted {
    services: BTreeMap<ServiceName, Restriction>,
    /// Whether `services` is as it was last handed out.
    is_saved: bool,
    /// The ports that have lost their restriction since changes were last taken.
    released: Vec<(Protocol, u16)>,
    /// Restricted ports that no service has any more, each with when it is let go.
    removed: BTreeMap<(Protocol, u16), Instant>,
}

impl Restricted {
    /// Returns whether that is a change.
    fn set(&mut self, name: &ServiceName, restriction: Option<&Restriction>) -> bool {
        if self.services.get(name) == restriction {
            return false;
        }
        self.released.extend(self.services.remove(name).into_iter().flat_map(|old| old.ports));
        self.services.extend(restriction.map(|new| (name.clone(), new.clone())));
        self.is_saved = false;
        true
    }

    /// Notes a service's restrictions, and enforces that of its host-mode ports.
    pub fn note(
        &mut self,
        name: &ServiceName,
        [ingress, host]: &[Option<Restriction>; 2],
        changes: &mut Vec<Change>,
    ) {
        self.set(name, ingress.as_ref());
        let name = ServiceName::new(format!("{name} (host mode)"));
        if self.set(&name, host.as_ref()) {
            changes.push(Change::Service(name, host.as_ref().map(Restriction::service)));
        }
    }
}

impl View {
    /// For its ingress ports, and for those in host mode.
    pub(super) fn restrictions_of(
        &self,
        service: &ServiceRecord,
        wishes: &Wishes,
    ) -> [Option<Restriction>; 2] {
        let own = self.nodes.get(&self.node).and_then(|own| own.node.as_ref());
        let own: Vec<_> =
            own.iter().flat_map(|own| own.aliases.iter().chain([&own.address])).copied().collect();
        [wishes.access.on_node(&service.ports, &own), wishes.host_access.on_node(&service.host_ports, &own)]
    }

    /// Says where a restriction cannot be enforced.
    pub(super) fn gaps(&self, service: &ServiceRecord, wishes: &Wishes, is_restricted: bool) -> Vec<Problem> {
        let (subject, mut gaps) = (Subject::Service(ServiceName::new(service.name.as_str())), Vec::new());
        let random = service.host_ports.iter().find(|port| port.published == 0);
        if let Some(port) = random.filter(|_| wishes.host_access != Default::default()) {
            let (target, protocol) = (port.target, port.protocol);
            let message = format!(
                "the host-mode port for {target}/{protocol} is not restricted; give it a published number"
            );
            gaps.push(Problem::error(subject.clone(), message));
        }
        let nodes = is_restricted.then(|| self.nodes.values()).into_iter().flatten();
        let mut absent = Vec::from_iter(nodes.filter(|node| !node.is_present).map(|node| &node.hostname));
        if !absent.is_empty() {
            absent.sort();
            let message = format!(
                "no agent serves on {}, so its ports are restricted there only as an agent last heard, if one ever ran",
                words::some(absent)
            );
            gaps.push(Problem::warning(subject, message));
        }
        gaps
    }

    /// Keeps a restricted port closed for a while after it is removed, unless a service publishes it.
    pub(super) fn close_removed_ports(&mut self, now: Instant) -> Option<Change> {
        let Restricted { released, removed, .. } = &mut self.restricted;
        if released.is_empty() && removed.is_empty() {
            return None;
        }
        removed.extend(released.drain(..).map(|port| (port, now + STAYS_CLOSED)));
        let ports =
            self.services.values().flat_map(|service| service.ports.iter().chain(&service.host_ports));
        let published: HashSet<_> = ports.map(|port| (port.protocol, port.published)).collect();
        removed.retain(|port, until| *until > now && !published.contains(port));
        let closing = (!removed.is_empty()).then(|| Restriction::closing(removed.keys().copied().collect()));
        Some(Change::Service(ServiceName::new("(removed ports)"), closing.as_ref().map(Restriction::service)))
    }

    /// What should be on disk, if that has changed since the last call.
    pub fn take_restrictions(&mut self) -> Option<Restrictions> {
        let (network, own) =
            (self.network().filter(|_| !self.restricted.is_saved)?, self.nodes.get(&self.node)?);
        let (node, services) = (own.node.clone()?, self.restricted.services.clone());
        self.restricted.is_saved = true;
        Some(Restrictions { network, name: self.node.clone(), node, services })
    }
}
