//! Matches the workloads that this node has attached with their Pods, for network policy.
//!
//! The node knows a pod's addresses before the API server does, and the API server knows its labels.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use selvedge_model::{
    Change, EndpointId, NamespaceName, Networks, NodeName, Workload, WorkloadId,
    policy::{Endpoint, Identity, Pod},
};
use selvedge_workloads::Workloads;

use crate::{
    mirror::Announcements,
    objects::{Announcement, Name, PodInfo},
};

pub struct LocalPods {
    node: NodeName,
    /// None while pods have not been listed.
    pods: Option<Arc<HashMap<Name, PodInfo>>>,
    is_dirty: bool,
    /// The endpoints that the model has been given.
    endpoints: HashSet<EndpointId>,
    /// The workloads whose Pod is unknown or does not have their addresses yet, each with the name of that Pod.
    pub awaited: BTreeMap<WorkloadId, Name>,
}

impl LocalPods {
    pub fn new(node: NodeName) -> Self {
        Self { node, pods: None, is_dirty: false, endpoints: HashSet::new(), awaited: BTreeMap::new() }
    }

    pub fn set_pods(&mut self, pods: Option<Arc<HashMap<Name, PodInfo>>>) {
        self.is_dirty |= self.pods.as_ref().map(Arc::as_ptr) != pods.as_ref().map(Arc::as_ptr);
        self.pods = pods;
    }

    pub fn take_dirty(&mut self) -> bool {
        std::mem::take(&mut self.is_dirty)
    }

    /// Records the Pod of each workload that was stored without one, once the kubelet has reported its address.
    pub fn adopt(&self, workloads: &mut Workloads) {
        let find = |(id, workload): (&WorkloadId, &Workload)| {
            let is_its = |(_, pod): &(_, &PodInfo)| {
                pod.reported.iter().any(|address| workload.addresses.contains(address))
            };
            let (namespace, pod) = self.namesakes(workload).find(is_its)?;
            let uid = pod.static_uid.as_ref().unwrap_or(&pod.uid).clone();
            Some((id.clone(), Pod { namespace, name: workload.name.clone(), uid: Some(uid) }))
        };
        let found =
            Vec::from_iter(workloads.iter().filter(|(_, workload)| workload.pod.is_none()).filter_map(find));
        for (id, pod) in found {
            workloads.update(&id, |workload| workload.pod = Some(pod));
        }
    }

    /// Returns an endpoint for each workload, and what the other nodes must be told.
    pub fn refresh<'a>(
        &mut self,
        workloads: impl Iterator<Item = (&'a WorkloadId, &'a Workload)>,
    ) -> (Vec<Change>, Announcements) {
        let (mut changes, mut announcements) = (Vec::new(), Announcements::new());
        let previous = std::mem::take(&mut self.endpoints);
        self.awaited.clear();
        // While a sandbox is being replaced, a pod has two workloads. Only the newer is announced.
        let mut workloads = Vec::from_iter(workloads);
        workloads.sort_by_key(|(_, workload)| Reverse(workload.created));
        let mut seen = HashSet::new();
        for (id, workload) in workloads {
            let name: Name = workload
                .pod
                .as_ref()
                .map_or(workload.name.clone(), |pod| format!("{}/{}", pod.namespace, pod.name))
                .into();
            let is_newest = seen.insert(name.clone());
            let (identity, is_awaited) =
                match workload.pod.as_ref().map(|wanted| (wanted, self.find(&name, wanted))) {
                    Some((_, Some(pod))) => {
                        let is_awaited = is_newest && !self.is_announced(&name, pod, workload);
                        if is_awaited {
                            let (addresses, since) = (workload.addresses.clone(), workload.created);
                            let announcement =
                                Announcement { addresses, since, replaces: pod.reported.clone() };
                            announcements.insert(name.clone(), (pod.uid.clone(), announcement));
                        }
                        (pod.endpoint.identity.clone(), is_awaited)
                    }
                    Some((wanted, None)) => (Identity::Pending { namespace: wanted.namespace.clone() }, true),
                    // It may be a pod that is yet to be adopted. Without an endpoint it is closed.
                    None if self.pods.is_none() || self.namesakes(workload).next().is_some() => continue,
                    None => (Identity::Unmanaged, false),
                };
            self.awaited.extend(is_awaited.then(|| (id.clone(), name.clone())));
            let endpoint_id = EndpointId::new(format!("pod {name} ({})", workload.addresses[0]));
            let endpoint = Endpoint {
                node: self.node.clone(),
                addresses: workload.addresses.clone(),
                is_attached: true,
                siblings: Vec::new(),
                since: workload.created,
                networks: Networks::default(),
                identity,
            };
            self.endpoints.insert(endpoint_id.clone());
            changes.push(Change::Endpoint(endpoint_id, Some(Arc::new(endpoint))));
        }
        changes.extend(previous.difference(&self.endpoints).map(|id| Change::Endpoint(id.clone(), None)));
        (changes, announcements)
    }

    fn all(&self) -> impl Iterator<Item = (&Name, &PodInfo)> {
        self.pods.iter().flat_map(|pods| pods.iter())
    }

    /// The Pods that have the workload's name, each with its namespace.
    fn namesakes<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = (NamespaceName, &'a PodInfo)> {
        self.all().filter_map(|(name, pod)| {
            let (namespace, _) = name.split_once('/').filter(|(_, name)| *name == workload.name)?;
            Some((NamespaceName::new(namespace), pod))
        })
    }

    fn find(&self, name: &str, wanted: &Pod) -> Option<&PodInfo> {
        let pod = self.pods.as_ref()?.get(name)?;
        wanted
            .uid
            .as_ref()
            .is_none_or(|uid| *uid == pod.uid || Some(uid) == pod.static_uid.as_ref())
            .then_some(pod)
    }

    /// Whether other nodes take the pod for the owner of the workload's addresses.
    fn is_announced(&self, name: &Name, pod: &PodInfo, workload: &Workload) -> bool {
        let is_rival = |(other_name, other): (&Name, &PodInfo)| {
            other.endpoint.since >= pod.endpoint.since
                && other.endpoint.addresses.iter().any(|address| workload.addresses.contains(address))
                && other_name != name
        };
        pod.endpoint.addresses == workload.addresses
            && (pod.endpoint.since == workload.created || !self.all().any(is_rival))
    }
}
