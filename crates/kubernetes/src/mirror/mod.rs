//! The local copy of the cluster, and the changes to the model that the agent has not taken yet. Does no I/O.

mod capacity;
mod health;
mod nodes;
mod policies;
mod services;
mod underlay;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use selvedge_agent::underlay::Interface;
use selvedge_model::{Change, Problem, RecordKey, Subject, Subnet};

pub use self::policies::Announcements;
use crate::{
    objects::{
        ClusterNetworkPolicy, EndpointSlice, Item, Kind, Name, NetworkPolicy, Node, NodeAddresses, NodeInfo,
        Pod, PodInfo, Service, ServiceCidr, ServiceInfo,
    },
    settings::{NodeState, Settings},
};

/// The kinds that must be listed before anything is planned.
const SERVICE_KINDS: [&str; 4] = [Node::PLURAL, Service::PLURAL, EndpointSlice::PLURAL, ServiceCidr::PLURAL];
/// Likewise, unless policy is left to another pod network.
const POLICY_KINDS: [&str; 2] = [NetworkPolicy::PLURAL, ClusterNetworkPolicy::PLURAL];

/// Identifies an object by the plural name of its kind and its own name.
type Key = (&'static str, Name);

/// The kind in the [`Key`] of entries that belong to no single object, such as the network.
const DERIVED: &str = "";

pub struct Mirror {
    pub settings: Settings,
    pub node_state: NodeState,
    pub policies: policies::Policies,
    pub interfaces: Vec<Interface>,
    own_underlay: Option<underlay::Found>,
    /// Whether the agent has taken a complete cluster.
    has_started: bool,

    /// The object names of each kind that has been listed, including objects that cannot be parsed.
    names: HashMap<&'static str, HashSet<Name>>,
    /// The error for each kind whose watch is currently broken.
    watch_errors: BTreeMap<&'static str, WatchError>,

    nodes: HashMap<Name, NodeInfo>,
    ranges: HashMap<Name, Vec<Subnet>>,
    services: HashMap<Name, ServiceInfo>,
    capacity: capacity::Capacity,
    node_addresses: NodeAddresses,
    /// Set when an input of the network or of `node_addresses` changes, so that both are recomputed.
    is_dirty: bool,
    health: health::Checks,

    /// The latest change to each object that the agent has not taken yet.
    pending: HashMap<Key, Change>,
    /// Invariant: no list is empty.
    problems: HashMap<Key, Vec<Problem>>,
}

#[derive(Clone, PartialEq)]
pub struct WatchError {
    pub reason: String,
    /// Whether it is unlikely to pass by itself.
    pub is_lasting: bool,
}

/// An object kind that the mirror can store.
pub trait Mirrored: Kind {
    /// Stores the object, or removes it if `info` is None. Returns whether anything changed.
    fn mirror(into: &mut Mirror, name: Name, info: Option<Self::Info>) -> bool;

    /// Called when the kind has been listed for the first time, or is no longer followed.
    fn listing_changed(_: &mut Mirror) {}
}

#[derive(Default)]
pub struct Update {
    /// None until every kind has been listed.
    pub changes: Option<Vec<Change>>,
    pub problems: Vec<Problem>,
    /// The reason why the mirror may be out of date, or None while every watch works.
    pub stale: Option<String>,
    /// Why no pod may be attached, if none may.
    pub not_ready: Option<String>,
    /// The same `Arc` until one of them changes. None until pods have been listed.
    pub local_pods: Option<Arc<HashMap<Name, PodInfo>>>,
    /// The pods whose addresses could not be announced.
    pub unannounced: BTreeSet<Name>,
    pub nodes: usize,
    pub services: usize,
}

impl Mirror {
    pub fn new(settings: Settings, node_state: NodeState) -> Self {
        Self {
            settings,
            node_state,
            policies: policies::Policies::default(),
            interfaces: Vec::new(),
            own_underlay: None,
            has_started: false,
            names: HashMap::new(),
            watch_errors: BTreeMap::new(),
            nodes: HashMap::new(),
            ranges: HashMap::new(),
            services: HashMap::new(),
            capacity: capacity::Capacity::default(),
            node_addresses: NodeAddresses::default(),
            is_dirty: true,
            health: health::Checks::default(),
            pending: HashMap::new(),
            problems: HashMap::new(),
        }
    }

    /// Replaces all objects of one kind with the result of a list request.
    pub fn replace<K: Mirrored>(&mut self, items: Vec<Item<K>>) {
        let is_first = !self.names.contains_key(K::PLURAL);
        let listed: HashSet<_> = items.iter().map(|(name, _)| name).collect();
        let known = self.names.entry(K::PLURAL).or_default().iter();
        let gone: Vec<_> = known.filter(|name| !listed.contains(name)).cloned().collect();
        for name in gone {
            self.put::<K>(name, None);
        }
        for (name, info) in items {
            self.put::<K>(name, Some(info));
        }
        self.watch_errors.remove(K::PLURAL);
        self.warn(K::PLURAL, None);
        if is_first {
            K::listing_changed(self);
        }
        self.recompute();
    }

    /// Removes all objects of a kind that is no longer followed.
    pub fn forget<K: Mirrored>(&mut self) {
        self.replace::<K>(Vec::new());
        self.names.remove(K::PLURAL);
        K::listing_changed(self);
    }

    /// Applies one watch event. Returns whether anything changed.
    pub fn change<K: Mirrored>(&mut self, name: Name, info: Option<Result<K::Info, String>>) -> bool {
        let changed = self.put::<K>(name, info);
        self.recompute();
        changed
    }

    /// Records that the watch of a kind broke. Its objects are kept until the next list. Returns whether the reason
    /// changed.
    pub fn set_watch_error<K: Mirrored>(&mut self, error: WatchError) -> bool {
        self.watch_errors.insert(K::PLURAL, error.clone()) != Some(error)
    }

    pub fn clear_watch_error<K: Mirrored>(&mut self) -> bool {
        self.watch_errors.remove(K::PLURAL).is_some()
    }

    pub fn has_listed<K: Mirrored>(&self) -> bool {
        self.names.contains_key(K::PLURAL)
    }

    /// Counts an optional kind as synced although the server does not have it or denies access to it.
    pub fn skip_optional<K: Mirrored>(&mut self, warning: Option<String>) {
        self.names.entry(K::PLURAL).or_default();
        self.watch_errors.remove(K::PLURAL);
        self.warn(K::PLURAL, warning);
        self.recompute();
    }

    pub fn set_interfaces(&mut self, interfaces: Vec<Interface>) -> bool {
        let changed = set(&mut self.interfaces, interfaces);
        self.is_dirty |= changed;
        self.recompute();
        changed
    }

    /// Sets or clears this node's warning about `topic`. Returns whether the warning changed.
    pub fn warn(&mut self, topic: &str, warning: Option<String>) -> bool {
        let warning = warning.map(|message| Problem::warning(self.own_subject(), message));
        self.set_problems((DERIVED, topic.into()), warning)
    }

    pub fn is_synced(&self) -> bool {
        let of_policy = POLICY_KINDS.iter().filter(|_| !self.settings.services_only);
        SERVICE_KINDS.iter().chain(of_policy).all(|kind| self.names.contains_key(kind))
    }

    /// An agent that starts must not replace the kernel's policies until it knows what they select.
    fn is_complete(&self) -> bool {
        self.has_started || self.is_synced() && !self.lacks_pods()
    }

    pub fn stale(&self) -> Option<String> {
        let not_synced = || (!self.is_complete()).then(|| "it has not synced with the API server yet".into());
        self.watch_errors.values().next().map(|error| error.reason.clone()).or_else(not_synced)
    }

    pub fn take(&mut self) -> Update {
        self.has_started = self.is_complete();
        let mut changes = None;
        if self.has_started {
            let policies = (!self.holds_policies_back()).then(|| std::mem::take(&mut self.policies.pending));
            let all = std::mem::take(&mut self.pending).into_iter().chain(policies.into_iter().flatten());
            changes = Some(all.map(|(_, change)| change).collect());
        }
        Update {
            changes,
            problems: self.problems.values().flatten().cloned().chain(self.unknown_pods()).collect(),
            not_ready: self
                .holds_policies_back()
                .then(|| "it is listing the pods for the first network policy".into()),
            local_pods: self.names.contains_key(Pod::PLURAL).then(|| self.policies.local_pods.clone()),
            unannounced: self.policies.unannounced.clone(),
            stale: self.stale(),
            nodes: self.nodes.len(),
            services: self.services.len(),
        }
    }

    /// An object that cannot be parsed is reported, and otherwise treated as absent.
    fn put<K: Mirrored>(&mut self, name: Name, info: Option<Result<K::Info, String>>) -> bool {
        let names = self.names.entry(K::PLURAL).or_default();
        let is_added_or_removed =
            if info.is_some() { names.insert(name.clone()) } else { names.remove(&name) };
        let path: Name = format!("{}/{name}", K::PLURAL.to_lowercase()).into();
        let unreadable = info.as_ref().and_then(|info| info.as_ref().err()).map(|reason| {
            Problem::error(
                Subject::Record(RecordKey::new(path.to_string())),
                format!("it cannot be read: {reason}"),
            )
        });
        is_added_or_removed
            | self.set_problems((DERIVED, path), unreadable)
            | K::mirror(self, name, info.and_then(Result::ok))
    }

    fn recompute(&mut self) {
        if self.is_synced() && std::mem::take(&mut self.is_dirty) {
            self.recompute_network();
            self.recompute_services();
        }
    }

    fn set_problems(&mut self, key: Key, problems: impl IntoIterator<Item = Problem>) -> bool {
        put(&mut self.problems, key, Some(Vec::from_iter(problems)).filter(|all| !all.is_empty()))
    }

    fn own_subject(&self) -> Subject {
        Subject::Node(self.settings.node.clone())
    }
}

/// Sets or removes an entry. Returns whether the map changed.
fn put<K: std::hash::Hash + Eq, V: PartialEq>(map: &mut HashMap<K, V>, key: K, value: Option<V>) -> bool {
    let differs = map.get(&key) != value.as_ref();
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
    differs
}

/// Assigns `new` to `target`, and returns whether the value changed.
pub fn set<T: PartialEq>(target: &mut T, new: T) -> bool {
    let differs = *target != new;
    *target = new;
    differs
}
