//! Translates Services and EndpointSlices into the model's services and backend groups.

use std::net::{IpAddr, Ipv4Addr};

use selvedge_model::{Change, GroupId, Problem, ServiceName, Severity, Subject};

use super::set;
use super::{Mirror, Mirrored, capacity::Rank, put};
use crate::{
    objects::{EndpointSlice, EndpointSliceInfo, Kind, Name, NodeAddresses, Service, ServiceInfo},
    settings::NodePortAddresses,
};

impl Mirrored for Service {
    fn mirror(into: &mut Mirror, name: Name, info: Option<ServiceInfo>) -> bool {
        let health_port = |info: Option<&ServiceInfo>| info?.health_port;
        into.health.move_port(&name, health_port(into.services.get(&name)), health_port(info.as_ref()));
        let [old, new] = [into.services.get(&name), info.as_ref()].map(|info| Some(Rank::of(&name, info?)));
        let changed = put(&mut into.services, name.clone(), info);
        if changed {
            for other in into.capacity.replace(old, new) {
                into.translate_service(other);
            }
            into.translate_service(name);
        }
        changed
    }
}

impl Mirrored for EndpointSlice {
    fn mirror(into: &mut Mirror, name: Name, info: Option<EndpointSliceInfo>) -> bool {
        let (group, errors) = info.map(|info| (info.group, info.errors)).unwrap_or_default();
        let services = group.iter().flat_map(|group| &group.services);
        let problems = services.flat_map(|service| {
            let error = |reason| format!("EndpointSlice {name:?}: {reason}");
            errors.iter().map(move |reason| Problem::error(Subject::Service(service.clone()), error(reason)))
        });
        let key = (Self::PLURAL, name.clone());
        into.set_problems(key.clone(), problems);
        into.health.set_slice(name.clone(), group.as_ref(), &into.settings.node);
        into.pending.insert(key, Change::Group(GroupId::new(name), group));
        true
    }
}

impl Mirror {
    pub(super) fn recompute_services(&mut self) {
        let addresses = self.own_node().map(|own| own.addresses.clone()).unwrap_or_default();
        let node_ports = match &self.settings.node_ports {
            NodePortAddresses::All => None,
            NodePortAddresses::Primary => Some(addresses.clone()),
            NodePortAddresses::Within(ranges) => {
                let own =
                    self.interfaces.iter().map(|own| own.net.addr()).chain([Ipv4Addr::LOCALHOST.into()]);
                Some(own.filter(|&own| ranges.iter().any(|range| range.contains(own))).collect())
            }
        };
        let has_no_address = node_ports.as_ref().is_some_and(Vec::is_empty);
        let warning = "none of its addresses is among the --nodeport-addresses, so it opens no node port";
        self.warn("node ports", has_no_address.then(|| warning.into()));
        if set(&mut self.node_addresses, NodeAddresses { addresses, node_ports }) {
            for name in Vec::from_iter(self.services.keys().cloned()) {
                self.translate_service(name);
            }
        }
    }

    pub fn opens_node_ports_at(&self, address: IpAddr) -> bool {
        self.node_addresses.node_ports.as_ref().is_none_or(|open| open.contains(&address))
    }

    /// Warns about a local endpoint outside the Node's `podCIDRs`, which some pod networks ignore.
    pub(super) fn unknown_pods(&self) -> Option<Problem> {
        let own =
            self.own_node().filter(|_| self.settings.services_only && self.settings.workloads.is_empty())?;
        let is_known = |address: &IpAddr| {
            own.subnets.iter().any(|subnet| subnet.contains(*address))
                || self.interfaces.iter().any(|interface| interface.net.addr() == *address)
        };
        let address = self.health.local_addresses().filter(|address| !is_known(address)).min()?;
        let message = format!(
            "endpoint {address} is outside its podCIDRs, so such pods are treated as external clients \
             and masqueraded; give --workload-range"
        );
        Some(Problem::warning(self.own_subject(), message))
    }

    fn translate_service(&mut self, name: Name) {
        let model_name = ServiceName::new(name.clone());
        let info = self.services.get(&name);
        let refusal = info.and_then(|info| self.capacity.refusal(&Rank::of(&name, info)));
        let service = info.filter(|_| refusal.is_none()).and_then(|info| info.service(&self.node_addresses));
        let errors = info.map(|info| info.problems.clone()).unwrap_or_default().into_iter();
        let errors = errors.chain(refusal.map(|reason| (Severity::Error, reason)));
        let subject = || Subject::Service(model_name.clone());
        let key = (Service::PLURAL, name);
        self.set_problems(
            key.clone(),
            errors.map(|(severity, message)| Problem { severity, subject: subject(), message }),
        );
        self.pending.insert(key, Change::Service(model_name, service));
    }
}
