//! Tracks a node's port restrictions, including those on host-mode ports and on recently removed ports.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    time::{Duration, Instant},
};

use selvedge_model::{Change, Family, Problem, Protocol, ServiceName, Subject, unspecified, words};

use super::View;
use crate::{
    labels::ServiceOptions,
    records::{Id, ServiceRecord},
    restriction::{Restriction, Restrictions},
};

/// How long a restricted port stays closed after it or its service is removed. Swarm's mesh keeps serving it for a
/// moment.
const REMOVED_PORT_GRACE_PERIOD: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Restricted {
    services: BTreeMap<ServiceName, Restriction>,
    closed_vni: Option<u32>,
    /// Whether the two above are unchanged since [`View::take_restrictions`] last returned them.
    is_saved: bool,
    /// The ports that have lost their restriction since changes were last taken.
    released: Vec<(Protocol, u16)>,
    /// Restricted ports that no service publishes any more, each with the time until which it stays closed.
    removed: BTreeMap<(Protocol, u16), Instant>,
    /// The restricted ports of each service that exceeds a limit.
    over_limit: HashMap<Id, Vec<(Protocol, u16)>>,
    /// Whether `over_limit` has changed since changes were last taken.
    is_over_limit_dirty: bool,
}

impl Restricted {
    /// Sets the ports that are closed because the service exceeds a limit.
    pub fn set_over_limit(&mut self, id: &Id, ports: Vec<(Protocol, u16)>) {
        self.is_over_limit_dirty |= self.over_limit.remove(id).unwrap_or_default() != ports;
        if !ports.is_empty() {
            self.over_limit.insert(id.clone(), ports);
        }
    }

    /// Closes the restricted ports of all services that exceed a limit. Many services can have the same host-mode
    /// port, so one service closes them all. That takes at most two frontends for each protocol and port number.
    pub fn close_over_limit_ports(&mut self) -> Option<Change> {
        if !std::mem::take(&mut self.is_over_limit_dirty) {
            return None;
        }
        let ports: BTreeSet<_> = self.over_limit.values().flatten().copied().collect();
        let closing = (!ports.is_empty()).then(|| Restriction::closing(ports.into_iter().collect()));
        let name = ServiceName::new("(over a limit)");
        self.set(&name, closing.as_ref())
            .then(|| Change::Service(name, closing.as_ref().map(Restriction::service)))
    }

    /// Returns whether the restriction changed.
    fn set(&mut self, name: &ServiceName, restriction: Option<&Restriction>) -> bool {
        if self.services.get(name) == restriction {
            return false;
        }
        self.released.extend(self.services.remove(name).into_iter().flat_map(|old| old.ports));
        self.services.extend(restriction.map(|new| (name.clone(), new.clone())));
        self.is_saved = false;
        true
    }

    /// Records a service's restrictions, and emits the change that enforces the one on its host-mode ports.
    pub fn record(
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
    /// Returns the restrictions on the service's ingress ports and on its host-mode ports, in that order.
    pub(super) fn restrictions_of(
        &self,
        service: &ServiceRecord,
        options: &ServiceOptions,
    ) -> [Option<Restriction>; 2] {
        let own = self.nodes.get(&self.node).and_then(|own| own.node.as_ref());
        let own: Vec<_> =
            own.iter().flat_map(|own| own.aliases.iter().chain([&own.address])).copied().collect();
        [options.access.on_node(&service.ports, &own), options.host_access.on_node(&service.host_ports, &own)]
    }

    /// Reports the ports and nodes on which a restriction cannot be enforced.
    pub(super) fn enforcement_gaps(
        &self,
        service: &ServiceRecord,
        options: &ServiceOptions,
        is_restricted: bool,
    ) -> Vec<Problem> {
        let subject = Subject::Service(ServiceName::new(service.name.as_str()));
        let mut enforcement_gaps = Vec::new();
        let random = service.host_ports.iter().find(|port| port.published == 0);
        if let Some(port) = random.filter(|_| options.host_access != Default::default()) {
            let target = port.target;
            let protocol = port.protocol;
            let message = format!(
                "the host-mode port for {target}/{protocol} is not restricted; give it a published number"
            );
            enforcement_gaps.push(Problem::error(subject.clone(), message));
        }
        let sources =
            options.access.sources.as_deref().filter(|_| !service.ports.is_empty()).unwrap_or_default();
        if !sources.is_empty() && sources.iter().all(|range| range.family() != Family::V4) {
            let message = "none of its source ranges is IPv4, and Swarm's tasks are published only on IPv4, \
                           so its ingress ports deny all clients";
            enforcement_gaps.push(Problem::error(subject.clone(), message));
        }
        let nodes = is_restricted.then(|| self.nodes.values()).into_iter().flatten();
        let mut absent = Vec::from_iter(nodes.filter(|node| !node.is_present).map(|node| &node.hostname));
        if !absent.is_empty() {
            absent.sort();
            let message = format!(
                "no agent serves on {}, so only the restrictions that an earlier agent left there, if any, apply to its ports",
                words::some(absent)
            );
            enforcement_gaps.push(Problem::warning(subject, message));
        }
        enforcement_gaps
    }

    /// Keeps a restricted port closed for a while after it is removed, unless a service publishes it.
    pub(super) fn close_removed_ports(&mut self, now: Instant) -> Option<Change> {
        let Restricted { released, removed, .. } = &mut self.restricted;
        if released.is_empty() && removed.is_empty() {
            return None;
        }
        removed.extend(released.drain(..).map(|port| (port, now + REMOVED_PORT_GRACE_PERIOD)));
        let ports =
            self.services.values().flat_map(|service| service.ports.iter().chain(&service.host_ports));
        let published: HashSet<_> = ports.map(|port| (port.protocol, port.published)).collect();
        removed.retain(|port, until| *until > now && !published.contains(port));
        let closing = (!removed.is_empty()).then(|| Restriction::closing(removed.keys().copied().collect()));
        Some(Change::Service(ServiceName::new("(removed ports)"), closing.as_ref().map(Restriction::service)))
    }

    /// Why a restricted service refuses a connection to `address` of this node, if it does.
    pub fn refusal_at(&self, service: &ServiceName, address: IpAddr) -> Option<String> {
        let open = &self.restricted.services.get(service)?.open;
        if open.contains(&address) || open.contains(&unspecified(Family::of(address))) {
            None
        } else if open.is_empty() {
            Some("it is refused: selvedge.publish-address names no address of this node, or `selvedge status` says why the port is closed".into())
        } else {
            Some(format!(
                "it is refused: the label selvedge.publish-address publishes the port only at {}",
                words::some(open)
            ))
        }
    }

    /// Returns the restrictions to store on disk, if they have changed since the last call.
    pub fn take_restrictions(&mut self, closed_vni: Option<u32>) -> Option<Restrictions> {
        self.restricted.is_saved &=
            std::mem::replace(&mut self.restricted.closed_vni, closed_vni) == closed_vni;
        let network = self.network().filter(|_| !self.restricted.is_saved)?;
        let node = self.nodes.get(&self.node)?.node.clone()?;
        let services = self.restricted.services.clone();
        self.restricted.is_saved = true;
        Some(Restrictions { network, name: self.node.clone(), node, services, closed_vni })
    }
}
