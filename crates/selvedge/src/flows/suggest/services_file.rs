//! Writes allow lists into the cluster's services. `apply` replaces a whole service, so each keeps the rest of its settings.

use std::collections::BTreeMap;

use anyhow::Result;
use selvedge_api::flows::End;
use selvedge_model::{AllowedPeer, PeerName, ServiceName};
use selvedge_protocol::call::View;

use super::{Allowed, Needs, Peer};

pub fn group_of(end: &End) -> Option<ServiceName> {
    end.workload.as_ref()?.group.as_deref().map(ServiceName::new)
}

pub fn write(needs: Needs<ServiceName>, view: &View, notes: &mut Vec<String>) -> Result<String> {
    let mut services = BTreeMap::new();
    for (name, [ingress, egress]) in needs {
        let mut spec = view.services.get(&name).cloned().unwrap_or_default();
        if spec.backends.is_empty() {
            (spec.allow_from, spec.allow_to) = (Some(list(ingress)?), Some(list(egress)?));
            services.insert(name, spec);
        } else {
            notes.push(format!("service {name} stays open, because it has fixed backends"));
        }
    }
    Ok(serde_saphyr::to_string(&BTreeMap::from([("services", services)]))?)
}

fn list(allowed: Allowed<ServiceName>) -> Result<Vec<AllowedPeer>> {
    let mut list = Vec::new();
    for (peer, ports) in allowed {
        let name = match peer {
            Peer::Group(service) => PeerName::Service(service),
            Peer::Address(address) => PeerName::Range(address.into()),
        };
        for (protocol, port) in ports {
            list.push(AllowedPeer { name: name.clone(), ports: Some((protocol, port.to_string().parse()?)) });
        }
    }
    Ok(list)
}
