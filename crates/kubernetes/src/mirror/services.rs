//! The services and their backends.

use std::net::{IpAddr, Ipv4Addr};

use selvedge_model::{Change, GroupId, Problem, ServiceName, Severity, Subject};

use super::{Mirror, Mirrored, capacity::Rank, put};
use crate::{
    NodePortAddresses,
    objects::{Kind, Name, Service, ServiceDigest, Slice, SliceDigest, Surroundings},
    set,
};

impl Mirrored for Service {
    fn mirror(into: &mut Mirror, name: Name, digest: Option<ServiceDigest>) -> bool {
        let health_port = |digest: Option<&ServiceDigest>| digest?.health_port;
        into.health.move_port(&name, health_port(into.services.get(&name)), health_port(digest.as_ref()));
        let [old, new] =
            [into.services.get(&name), digest.as_ref()].map(|digest| Some(Rank::of(&name, digest?)));
        let changed = put(&mut into.services, name.clone(), digest);
        if changed {
            for other in into.capacity.replace(old, new) {
                into.translate_service(other);
            }
            into.translate_service(name);
        }
        changed
    }
}

impl Mirrored for Slice {
    fn mirror(into: &mut Mirror, name: Name, digest: Option<SliceDigest>) -> bool {
        let (group, faults) = digest.map(|digest| (digest.group, digest.faults)).unwrap_or_default();
        let services = group.iter().flat_map(|group| &group.services);
        let problems = services.flat_map(|service| {
            let error = |why| format!("EndpointSlice {name:?}: {why}");
            faults.iter().map(move |why| Problem::error(Subject::Service(service.clone()), error(why)))
        });
        let key = (Self::PLURAL, name.clone());
        into.set_problems(key.clone(), problems);
        into.health.set_slice(name.clone(), group.as_ref(), &into.settings.node);
        into.pending.insert(key, Change::Group(GroupId::new(name), group));
        true
    }
}

impl Mirror {
    pub(super) fn settle_services(&mut self) {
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
        let nowhere = node_ports.as_ref().is_some_and(Vec::is_empty);
        let warning = "none of its addresses is among the --nodeport-addresses, so it opens no node port";
        self.warn("node ports", nowhere.then(|| warning.into()));
        if set(&mut self.surroundings, Surroundings { addresses, node_ports }) {
            Vec::from_iter(self.services.keys().cloned())
                .into_iter()
                .for_each(|name| self.translate_service(name));
        }
    }

    pub fn opens_node_ports_at(&self, address: IpAddr) -> bool {
        self.surroundings.node_ports.as_ref().is_none_or(|open| open.contains(&address))
    }

    /// Some pod networks pay no heed to a Node's `podCIDRs`.
    pub(super) fn unknown_pods(&self) -> Option<Problem> {
        let own =
            self.own_node().filter(|_| self.settings.services_only && self.settings.workloads.is_empty())?;
        let is_known = |address: &IpAddr| {
            own.subnets.iter().any(|subnet| subnet.contains(*address))
                || self.interfaces.iter().any(|interface| interface.net.addr() == *address)
        };
        let address = self.health.local_addresses().filter(|address| !is_known(address)).min()?;
        let message = format!(
            "endpoint {address} is outside its podCIDRs, and such pods are taken for strangers, \
             whose addresses backends do not see; give --workload-range"
        );
        Some(Problem::warning(self.own_subject(), message))
    }

    fn translate_service(&mut self, name: Name) {
        let (model_name, digest) = (ServiceName::new(name.clone()), self.services.get(&name));
        let refusal = digest.and_then(|digest| self.capacity.refusal(&Rank::of(&name, digest)));
        let service =
            digest.filter(|_| refusal.is_none()).and_then(|digest| digest.service(&self.surroundings));
        let faults = digest.map(|digest| digest.faults.clone()).unwrap_or_default().into_iter();
        let faults = faults.chain(refusal.map(|why| (Severity::Error, why)));
        let subject = || Subject::Service(model_name.clone());
        let key = (Service::PLURAL, name);
        self.set_problems(
            key.clone(),
            faults.map(|(severity, message)| Problem { severity, subject: subject(), message }),
        );
        self.pending.insert(key, Change::Service(model_name, service));
    }
}
