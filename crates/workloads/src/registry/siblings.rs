//! A container on several networks has one workload for each. These are siblings.

use std::{
    collections::HashMap,
    ffi::OsStr,
    path::{Path, PathBuf},
};

use selvedge_model::{HostPort, Membership, WorkloadId};

use super::{Entry, Workloads};
use crate::Endpoint;

/// What siblings have in common. None for a Docker endpoint that has not joined a container yet.
fn container<'a>(id: &'a WorkloadId, entry: &'a Entry) -> Option<&'a OsStr> {
    if Endpoint::is_endpoint(id) {
        entry.sandbox.as_deref().map(Path::as_os_str)
    } else {
        Some(id.container_id().as_ref())
    }
}

impl Workloads {
    /// The workloads of each container that has several, oldest first.
    pub fn siblings(&self) -> Vec<Vec<WorkloadId>> {
        let mut by_container = HashMap::<_, Vec<_>>::new();
        for (id, entry) in &self.state.workloads {
            if let Some(container) = container(id, entry) {
                by_container.entry(container).or_default().push(id);
            }
        }
        let groups = by_container.into_values().filter(|ids| ids.len() > 1).map(|mut ids| {
            ids.sort_by_key(|id| self.state.workloads[*id].workload.created);
            ids.into_iter().cloned().collect()
        });
        groups.collect()
    }

    /// The path of the network namespace that a Docker endpoint has joined.
    pub fn sandbox(&self, id: &WorkloadId) -> Option<&Path> {
        self.state.workloads.get(id)?.sandbox.as_deref()
    }

    pub fn set_sandbox(&mut self, id: &WorkloadId, sandbox: PathBuf) {
        let Some(entry) = self.state.workloads.get_mut(id) else { return };
        entry.sandbox = Some(sandbox);
        self.changed.insert(id.clone());
        self.storage.mark_changed();
        self.share_networks();
    }

    /// Tells each workload its siblings' networks and addresses.
    pub(super) fn share_networks(&mut self) {
        let listing = self.iter().filter(|(_, workload)| !workload.other_networks.is_empty());
        let mut wanted: HashMap<_, _> = listing.map(|(id, _)| (id.clone(), Default::default())).collect();
        for group in self.siblings() {
            for id in &group {
                let others = group.iter().filter(|other| *other != id).filter_map(|other| self.get(other));
                let networks = Vec::from_iter(others.clone().map(|other| other.network.clone()));
                let addresses = Vec::from_iter(others.flat_map(|other| &other.addresses).copied());
                wanted.insert(id.clone(), (networks, addresses));
            }
        }
        for (id, others) in wanted {
            if let Some(entry) = self.state.workloads.get_mut(&id) {
                entry.past.was_isolated |= !entry.workload.networks().is_default();
            }
            self.update(&id, |workload| (workload.other_networks, workload.other_addresses) = others);
        }
    }

    /// Podman passes a container's host ports with each of its networks. The first that is not internal maps them.
    pub(super) fn ports_to_map(
        &self,
        id: &WorkloadId,
        mut ports: Vec<HostPort>,
        network: &Membership,
    ) -> Vec<HostPort> {
        if network.is_internal {
            return Vec::new();
        }
        for (_, sibling) in self.iter().filter(|(other, _)| other.container_id() == id.container_id()) {
            if sibling.host_ports == ports {
                ports.clear();
            }
        }
        ports
    }

    /// Call this before a workload is removed. Docker moves the ports of its containers by itself.
    pub(super) fn hand_over_ports(&mut self, id: &WorkloadId) {
        let Some(leaving) = self.get(id).filter(|workload| workload.ports_are_held) else { return };
        let ports = leaving.host_ports.clone();
        let heir = self.iter().find(|(other, workload)| {
            *other != id && other.container_id() == id.container_id() && !workload.network.is_internal
        });
        if let Some(heir) = heir.map(|(heir, _)| heir.clone()) {
            self.update(&heir, |workload| workload.host_ports.extend(ports));
        }
    }
}
