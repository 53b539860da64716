//! The cluster's policies, endpoints and namespaces, indexed for selection.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap, HashSet},
    hash::Hash,
    net::IpAddr,
    sync::Arc,
};

use super::{Endpoint, EndpointSelector, Identity, Labels, Namespaces, Peer, Policy};
use crate::{Change, EndpointId, NamespaceName, NetworkName, PolicyName, Timestamp, owners::Owners};

#[derive(Debug, Default)]
pub struct PolicyState {
    policies: HashMap<PolicyName, Arc<Policy>>,
    namespaces: HashMap<NamespaceName, Labels>,
    endpoints: HashMap<EndpointId, Arc<Endpoint>>,

    /// The policies whose subject is in one namespace, and under None all others.
    policies_in: HashMap<Option<NamespaceName>, HashSet<PolicyName>>,
    /// Under None are the endpoints that have no namespace.
    endpoints_in: HashMap<Option<NamespaceName>, HashSet<EndpointId>>,
    /// Without the workloads that are only on the default network.
    endpoints_on: HashMap<NetworkName, HashSet<EndpointId>>,
    owners: Owners<IpAddr, Claim>,
    pub(crate) dirty: DirtyPolicy,
}

/// An attached workload comes first, and then the newer endpoint.
type Claim = (Reverse<(bool, Timestamp)>, EndpointId);

#[derive(Debug, Default)]
pub struct DirtyPolicy {
    /// The addresses whose owner, or whose owner's labels or namespace, may have changed.
    pub addresses: HashSet<IpAddr>,
    pub policies: HashSet<PolicyName>,
    /// What those policies selected before and after their change.
    pub subjects: BTreeSet<EndpointSelector>,
}

impl PolicyState {
    pub fn has_policies(&self) -> bool {
        !self.policies.is_empty()
    }

    /// Whether anything may be denied: there is a policy, or a network other than the default.
    pub fn restricts(&self) -> bool {
        self.has_policies() || !self.endpoints_on.is_empty()
    }

    /// How many networks other than the default have an endpoint.
    pub fn named_network_count(&self) -> usize {
        self.endpoints_on.keys().filter(|name| !name.is_default()).count()
    }

    /// The addresses of the endpoints that claim to be on a network other than the default.
    pub fn addresses_on(&self, network: &NetworkName) -> impl Iterator<Item = IpAddr> {
        self.endpoints_on
            .get(network)
            .into_iter()
            .flatten()
            .flat_map(|id| &self.endpoints[id].addresses)
            .copied()
    }

    pub fn policies(&self) -> impl ExactSizeIterator<Item = (&PolicyName, &Arc<Policy>)> {
        self.policies.iter()
    }

    pub fn policy(&self, name: &PolicyName) -> Option<&Policy> {
        self.policies.get(name).map(|policy| &**policy)
    }

    pub fn endpoint_count(&self) -> usize {
        self.endpoints.len()
    }

    /// The endpoint that owns an address.
    pub fn owner(&self, address: IpAddr) -> Option<(&EndpointId, &Endpoint)> {
        let (_, id) = self.owners.claims(&address).first()?;
        Some((id, &self.endpoints[id]))
    }

    /// Every address that has an owner. One with several claims is repeated.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.owners.all().map(|(&address, _)| address)
    }

    /// The addresses that the workloads which match `selector` own.
    pub fn select<'a>(&'a self, selector: &'a EndpointSelector) -> impl Iterator<Item = IpAddr> {
        let ids = self.candidates(selector).flatten();
        ids.flat_map(move |id| {
            let endpoint = &self.endpoints[id];
            let is_selected = self.selects(selector, &endpoint.identity);
            let is_owned = move |address: &IpAddr| self.owner(*address).is_some_and(|(owner, _)| owner == id);
            endpoint.addresses.iter().copied().filter(move |address| is_selected && is_owned(address))
        })
    }

    /// The number of namespaces and endpoints that [`select`](Self::select) looks at.
    pub fn candidate_count(&self, selector: &EndpointSelector) -> usize {
        let namespaces =
            if matches!(selector.namespaces, Namespaces::Named(_)) { 1 } else { self.namespaces.len() };
        namespaces + self.candidates(selector).map(HashSet::len).sum::<usize>()
    }

    /// The endpoints of each namespace that matches.
    fn candidates<'a>(
        &'a self,
        selector: &'a EndpointSelector,
    ) -> impl Iterator<Item = &'a HashSet<EndpointId>> {
        let namespaces = match &selector.namespaces {
            Namespaces::Named(name) => vec![name],
            Namespaces::Matching(wanted) => {
                let matching = self.namespaces.iter().filter(|(_, labels)| wanted.matches(labels));
                matching.map(|(name, _)| name).collect()
            }
        };
        namespaces.into_iter().filter_map(|name| self.endpoints_in.get(&Some(name.clone())))
    }

    /// Whether every selector can be decided for this identity.
    pub fn is_known(&self, identity: &Identity) -> bool {
        match identity {
            Identity::Workload { namespace, .. } => self.namespaces.contains_key(namespace),
            Identity::Pending { .. } => false,
            Identity::Unmanaged | Identity::Node { .. } => true,
        }
    }

    /// None if that depends on labels which are not known yet.
    pub fn try_select(&self, selector: &EndpointSelector, identity: &Identity) -> Option<bool> {
        let Some(namespace) = identity.namespace() else { return Some(false) };
        let in_namespace = match &selector.namespaces {
            Namespaces::Named(name) => Some(name == namespace),
            Namespaces::Matching(wanted) => {
                self.namespaces.get(namespace).map(|labels| wanted.matches(labels))
            }
        };
        match identity {
            _ if in_namespace == Some(false) => Some(false),
            Identity::Workload { labels, .. } if selector.labels.matches(labels) => in_namespace,
            Identity::Workload { .. } => Some(false),
            _ => None,
        }
    }

    pub fn selects(&self, selector: &EndpointSelector, identity: &Identity) -> bool {
        self.try_select(selector, identity) == Some(true)
    }

    /// Whether a rule's peer matches an address, whose owner has `identity`.
    pub fn is_peer(&self, peer: &Peer, address: IpAddr, identity: Option<&Identity>) -> bool {
        match (peer, identity) {
            (Peer::Block { range, except }, _) => {
                range.contains(address) && !except.iter().any(|range| range.contains(address))
            }
            (Peer::Workloads(selector), Some(identity)) => self.selects(selector, identity),
            (Peer::Nodes(selector), Some(Identity::Node { labels })) => selector.matches(labels),
            _ => false,
        }
    }

    /// The policies that can select a workload of this namespace.
    pub fn policies_for(
        &self,
        namespace: &NamespaceName,
    ) -> impl Iterator<Item = (&PolicyName, &Arc<Policy>)> {
        let names = [None, Some(namespace.clone())].into_iter().filter_map(|key| self.policies_in.get(&key));
        names.flatten().map(|name| (name, &self.policies[name]))
    }

    /// What a planner that starts from nothing must look at.
    pub fn all_dirty(&self) -> DirtyPolicy {
        let policies = self.policies.keys().cloned().collect();
        DirtyPolicy { addresses: self.addresses().collect(), policies, subjects: BTreeSet::new() }
    }

    /// The changes that would remove every object.
    pub(crate) fn removals(&self) -> impl Iterator<Item = Change> {
        (self.policies.keys().map(|name| Change::Policy(name.clone(), None)))
            .chain(self.namespaces.keys().map(|name| Change::Namespace(name.clone(), None)))
            .chain(self.endpoints.keys().map(|id| Change::Endpoint(id.clone(), None)))
    }

    pub(crate) fn set_policy(&mut self, name: PolicyName, policy: Option<Arc<Policy>>) {
        if self.policies.get(&name) == policy.as_ref() {
            return;
        }
        let home = |policy: &Policy| match &policy.subject.namespaces {
            Namespaces::Named(namespace) => Some(namespace.clone()),
            Namespaces::Matching(_) => None,
        };
        if let Some(old) = self.policies.remove(&name) {
            unindex(&mut self.policies_in, &home(&old), &name);
            self.dirty.subjects.insert(old.subject.clone());
        }
        if let Some(new) = policy {
            self.policies_in.entry(home(&new)).or_default().insert(name.clone());
            self.dirty.subjects.insert(new.subject.clone());
            self.policies.insert(name.clone(), new);
        }
        self.dirty.policies.insert(name);
    }

    pub(crate) fn set_namespace(&mut self, name: NamespaceName, labels: Option<Labels>) {
        if self.namespaces.get(&name) == labels.as_ref() {
            return;
        }
        for id in self.endpoints_in.get(&Some(name.clone())).into_iter().flatten() {
            self.dirty.addresses.extend(&self.endpoints[id].addresses);
        }
        match labels {
            Some(labels) => self.namespaces.insert(name, labels),
            None => self.namespaces.remove(&name),
        };
    }

    pub(crate) fn set_endpoint(&mut self, id: EndpointId, endpoint: Option<Arc<Endpoint>>) {
        if self.endpoints.get(&id) == endpoint.as_ref() {
            return;
        }
        let claim = |endpoint: &Endpoint| (Reverse((endpoint.is_attached, endpoint.since)), id.clone());
        if let Some(old) = self.endpoints.remove(&id) {
            for address in &old.addresses {
                self.owners.release(address, &claim(&old));
            }
            self.dirty.addresses.extend(&old.addresses);
            for network in old.networks.names() {
                unindex(&mut self.endpoints_on, network, &id);
            }
            unindex(&mut self.endpoints_in, &old.identity.namespace().cloned(), &id);
        }
        if let Some(new) = endpoint {
            for &address in &new.addresses {
                self.owners.claim(address, claim(&new));
            }
            self.dirty.addresses.extend(&new.addresses);
            for network in new.networks.names() {
                self.endpoints_on.entry(network.clone()).or_default().insert(id.clone());
            }
            self.endpoints_in.entry(new.identity.namespace().cloned()).or_default().insert(id.clone());
            self.endpoints.insert(id, new);
        }
    }
}

fn unindex<K: Hash + Eq, V: Hash + Eq>(index: &mut HashMap<K, HashSet<V>>, key: &K, value: &V) {
    if index.get_mut(key).is_some_and(|values| values.remove(value) && values.is_empty()) {
        index.remove(key);
    }
}
