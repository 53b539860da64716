//! Matches the workloads that this node has attached with their Pods, for network policy.
//!
//! The node knows a pod's addresses before the API server does, and the API server knows its labels.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use selvedge_model::{
    Change, EndpointId, NodeName, Workload, WorkloadId,
    policy::{Endpoint, Identity},
};

use crate::{
    mirror::Announcements,
    objects::{Announcement, Name, PodInfo},
};

pub struct LocalPods {
    node: NodeName,
    pods: Arc<HashMap<Name, PodInfo>>,
    is_dirty: bool,
    /// The endpoints that the model has been given.
    endpoints: HashSet<EndpointId>,
    /// The workloads whose Pod is unknown, or does not have their addresses yet.
    pub awaited: BTreeSet<WorkloadId>,
}

impl LocalPods {
    pub fn new(node: NodeName) -> Self {
        Self {
            node,
            pods: Arc::default(),
            is_dirty: false,
            endpoints: HashSet::new(),
            awaited: BTreeSet::new(),
        }
    }

    pub fn set_pods(&mut self, pods: Arc<HashMap<Name, PodInfo>>) {
        self.is_dirty |= !Arc::ptr_eq(&self.pods, &pods);
        self.pods = pods;
    }

    pub fn take_dirty(&mut self) -> bool {
        std::mem::take(&mut self.is_dirty)
    }

    /// Returns an endpoint for each workload, and what the other nodes must be told.
    pub fn refresh<'a>(
        &mut self,
        workloads: impl Iterator<Item = (&'a WorkloadId, &'a Workload)>,
    ) -> (Vec<Change>, Announcements) {
        let (mut changes, mut announcements) = (Vec::new(), Announcements::new());
        let previous = std::mem::take(&mut self.endpoints);
        self.awaited.clear();
        // While a sandbox is being replaced a pod has two workloads. Only the newer is announced.
        let mut workloads = Vec::from_iter(workloads);
        workloads.sort_by_key(|(_, workload)| std::cmp::Reverse(workload.created));
        let mut seen = HashSet::new();
        for (id, workload) in workloads {
            let (identity, name) = match (self.find(workload), &workload.pod) {
                (Some((name, pod)), _) => {
                    if seen.insert(name.clone()) && !self.is_announced(name, pod, workload) {
                        let (addresses, since) = (workload.addresses.clone(), workload.created);
                        let announcement = Announcement { addresses, since, replaces: pod.reported.clone() };
                        announcements.insert(name.clone(), (pod.uid.clone(), announcement));
                    }
                    (pod.endpoint.identity.clone(), Some(name.clone()))
                }
                (None, Some(pod)) => (Identity::Pending { namespace: pod.namespace.clone() }, None),
                (None, None) => (Identity::Unmanaged, None),
            };
            if matches!(identity, Identity::Pending { .. })
                || name.as_ref().is_some_and(|name| announcements.contains_key(name))
            {
                self.awaited.insert(id.clone());
            }
            let name = name.as_deref().unwrap_or(&workload.name);
            let endpoint_id = EndpointId::new(format!("pod {name} ({})", workload.addresses[0]));
            let endpoint = Endpoint {
                node: self.node.clone(),
                addresses: workload.addresses.clone(),
                is_attached: true,
                since: workload.created,
                identity,
            };
            self.endpoints.insert(endpoint_id.clone());
            changes.push(Change::Endpoint(endpoint_id, Some(Arc::new(endpoint))));
        }
        changes.extend(previous.difference(&self.endpoints).map(|id| Change::Endpoint(id.clone(), None)));
        (changes, announcements)
    }

    fn find(&self, workload: &Workload) -> Option<(&Name, &PodInfo)> {
        let Some(wanted) = &workload.pod else {
            // Its Pod was not recorded, so only the kubelet's report connects the two.
            return self.pods.iter().find(|(name, pod)| {
                name.split_once('/').is_some_and(|(_, name)| name == workload.name)
                    && pod.reported.iter().any(|address| workload.addresses.contains(address))
            });
        };
        let (name, pod) =
            self.pods.get_key_value(format!("{}/{}", wanted.namespace, wanted.name).as_str())?;
        let is_same =
            wanted.uid.as_ref().is_none_or(|uid| *uid == pod.uid || Some(uid) == pod.static_uid.as_ref());
        is_same.then_some((name, pod))
    }

    /// Whether other nodes take the pod for the owner of the workload's addresses.
    fn is_announced(&self, name: &Name, pod: &PodInfo, workload: &Workload) -> bool {
        let is_rival = |(other_name, other): (&Name, &PodInfo)| {
            other.endpoint.since >= pod.endpoint.since
                && other.endpoint.addresses.iter().any(|address| workload.addresses.contains(address))
                && other_name != name
        };
        pod.endpoint.addresses == workload.addresses
            && (pod.endpoint.since == workload.created || !self.pods.iter().any(is_rival))
    }
}
