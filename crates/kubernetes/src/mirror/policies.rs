//! Translates network policies, and the Pods, Namespaces and Nodes that they select.
//!
//! Pods and Namespaces are followed only while the cluster has a policy. The first policies are held back until both are
//! listed, since every pod would be closed for as long as it is unknown.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use selvedge_model::{
    Change, EndpointId, NamespaceName, NodeName, PolicyName, Problem, Subject,
    policy::{Endpoint, Labels},
};

use super::{Key, Mirror, Mirrored, WatchError, put};
use crate::objects::{
    Announcement, ClusterNetworkPolicy, ClusterPolicyDefinition, Kind, Name, Namespace, NetworkPolicy, Pod,
    PodInfo, PolicyInfo,
};

/// The kind in the [`Key`] of a node's endpoint.
const NODE_ENDPOINTS: &str = "node endpoints";

/// The announcements that this node's pods lack, each with the UID of its pod.
pub type Announcements = BTreeMap<Name, (String, Announcement)>;

#[derive(Default)]
pub struct Policies {
    /// The resource version of ClusterNetworkPolicy's definition, if that is known to exist.
    pub definition: Option<String>,
    pub announcements: Announcements,
    /// The pods whose announcement could not be written.
    pub unannounced: BTreeSet<Name>,
    /// The changes to policies that the agent has not taken yet.
    pub(super) pending: HashMap<Key, Change>,
    /// Kept to recognise the many updates of a Pod that change nothing here.
    pods: HashMap<Name, Arc<Endpoint>>,
    /// The pods that are bound to this node.
    pub(super) local_pods: Arc<HashMap<Name, PodInfo>>,
}

impl Mirrored for NetworkPolicy {
    fn mirror(into: &mut Mirror, name: Name, info: Option<PolicyInfo>) -> bool {
        into.translate_policy(PolicyName::new(format!("NetworkPolicy {name}")), (Self::PLURAL, name), info)
    }
}

impl Mirrored for ClusterNetworkPolicy {
    fn mirror(into: &mut Mirror, name: Name, info: Option<PolicyInfo>) -> bool {
        into.translate_policy(
            PolicyName::new(format!("ClusterNetworkPolicy {name}")),
            (Self::PLURAL, name),
            info,
        )
    }
}

impl Mirrored for ClusterPolicyDefinition {
    fn mirror(into: &mut Mirror, _: Name, version: Option<String>) -> bool {
        super::set(&mut into.policies.definition, version)
    }
}

impl Mirrored for Namespace {
    fn mirror(into: &mut Mirror, name: Name, labels: Option<Labels>) -> bool {
        into.pending
            .insert((Self::PLURAL, name.clone()), Change::Namespace(NamespaceName::new(name), labels));
        true
    }
}

impl Mirrored for Pod {
    fn mirror(into: &mut Mirror, name: Name, info: Option<Option<PodInfo>>) -> bool {
        let info = info.flatten();
        let endpoint =
            info.as_ref().map(|info| info.endpoint.clone()).filter(|endpoint| !endpoint.addresses.is_empty());
        let is_changed = into.policies.pods.get(&name) != endpoint.as_ref();
        if is_changed {
            put(&mut into.policies.pods, name.clone(), endpoint.clone());
            let id = EndpointId::new(format!("pod {name}"));
            into.pending.insert((Self::PLURAL, name.clone()), Change::Endpoint(id, endpoint));
        }
        let local = info.filter(|info| info.endpoint.node == into.settings.node);
        let is_changed_here = into.policies.local_pods.get(&name) != local.as_ref();
        if is_changed_here {
            put(Arc::make_mut(&mut into.policies.local_pods), name, local);
        }
        is_changed || is_changed_here
    }

    fn listing_changed(into: &mut Mirror) {
        for name in Vec::from_iter(into.nodes.keys().cloned()) {
            into.translate_node_endpoint(name);
        }
    }
}

impl Mirror {
    pub fn has_policies(&self) -> bool {
        [NetworkPolicy::PLURAL, ClusterNetworkPolicy::PLURAL]
            .iter()
            .any(|kind| self.names.get(kind).is_some_and(|names| !names.is_empty()))
    }

    /// None unless Pods are being followed.
    pub fn pods(&self) -> Option<HashMap<Name, Arc<Endpoint>>> {
        self.has_listed::<Pod>().then(|| self.policies.pods.clone())
    }

    /// Whether policies exist, and what they select has not been listed yet.
    pub(super) fn lacks_pods(&self) -> bool {
        self.has_policies()
            && [Pod::PLURAL, Namespace::PLURAL].iter().any(|kind| !self.names.contains_key(kind))
    }

    /// If the pods cannot be listed for long, the policies take effect without them, and close all that they might select.
    pub(super) fn holds_policies_back(&self) -> bool {
        let has_failed =
            |kind| self.watch_errors.get(kind).is_some_and(|error: &WatchError| error.is_lasting);
        self.lacks_pods() && !has_failed(Pod::PLURAL) && !has_failed(Namespace::PLURAL)
    }

    pub(super) fn translate_node_endpoint(&mut self, name: Name) {
        let info = self.nodes.get(&name).filter(|_| self.names.contains_key(Pod::PLURAL));
        let endpoint = info.map(|info| Arc::new(info.endpoint(NodeName::new(name.clone()))));
        let id = EndpointId::new(format!("node {name}"));
        self.pending.insert((NODE_ENDPOINTS, name), Change::Endpoint(id, endpoint));
    }

    fn translate_policy(&mut self, name: PolicyName, key: Key, info: Option<PolicyInfo>) -> bool {
        let invalid = info.iter().flat_map(|info| &info.invalid);
        let invalid =
            invalid.map(|reason| Problem::closed_policy(&name, &format!("it is invalid: {reason}")));
        let unsupported = info.iter().flat_map(|info| &info.unsupported);
        let unsupported = unsupported.map(|note| Problem::error(Subject::Policy(name.clone()), note));
        self.set_problems(key.clone(), invalid.chain(unsupported));
        self.policies.pending.insert(key, Change::Policy(name, info.map(|info| info.policy)));
        true
    }
}
