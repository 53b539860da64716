//! The local copy of the cluster, and the changes to the model that the agent has not taken yet. Does no I/O.

mod capacity;
mod health;
mod nodes;
mod services;

use std::collections::{BTreeMap, HashMap, HashSet};

use selvedge_agent::underlay::Interface;
use selvedge_model::{Change, Problem, RecordKey, Subject, Subnet};

use crate::{
    objects::{Item, Kind, Name, NetworkPolicy, NodeAddresses, NodeInfo, ServiceInfo},
    settings::{NodeState, Settings},
};

/// The number of object kinds that are watched.
const KINDS: usize = 5;

/// Identifies an object by the plural name of its kind and its own name.
type Key = (&'static str, Name);

/// The kind in the [`Key`] of entries that belong to no single object, such as the network.
const DERIVED: &str = "";

pub struct Mirror {
    pub settings: Settings,
    pub node_state: NodeState,
    interfaces: Vec<Interface>,

    /// The object names of each kind that has been listed, including objects that cannot be parsed.
    names: HashMap<&'static str, HashSet<Name>>,
    /// The error for each kind whose watch is currently broken.
    watch_errors: BTreeMap<&'static str, String>,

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

/// An object kind that the mirror can store.
pub trait Mirrored: Kind {
    /// Stores the object, or removes it if `info` is None. Returns whether anything changed.
    fn mirror(into: &mut Mirror, name: Name, info: Option<Self::Info>) -> bool;
}

#[derive(Default)]
pub struct Update {
    /// None until every kind has been listed.
    pub changes: Option<Vec<Change>>,
    pub problems: Vec<Problem>,
    /// The reason why the mirror may be out of date, or None while every watch works.
    pub stale: Option<String>,
    pub nodes: usize,
    pub services: usize,
}

impl Mirror {
    pub fn new(settings: Settings, node_state: NodeState) -> Self {
        Self {
            settings,
            node_state,
            interfaces: Vec::new(),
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
        self.recompute();
    }

    /// Applies one watch event. Returns whether anything changed.
    pub fn change<K: Mirrored>(&mut self, name: Name, info: Option<Result<K::Info, String>>) -> bool {
        let changed = self.put::<K>(name, info);
        self.recompute();
        changed
    }

    /// Records that the watch of a kind broke. Its objects are kept until the next list. Returns whether the reason
    /// changed.
    pub fn set_watch_error<K: Mirrored>(&mut self, reason: String) -> bool {
        self.watch_errors.insert(K::PLURAL, reason.clone()) != Some(reason)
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
        self.names.len() == KINDS
    }

    pub fn stale(&self) -> Option<String> {
        let not_synced = || (!self.is_synced()).then(|| "it has not synced with the API server yet".into());
        self.watch_errors.values().next().cloned().or_else(not_synced)
    }

    pub fn take(&mut self) -> Update {
        let changes = self.is_synced().then(|| std::mem::take(&mut self.pending).into_values().collect());
        let problems = self.problems.values().flatten().cloned();
        Update {
            changes,
            problems: problems.chain(self.unenforced_policies()).chain(self.unknown_pods()).collect(),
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

    fn unenforced_policies(&self) -> Option<Problem> {
        let count = Some(self.names.get(NetworkPolicy::PLURAL)?.len()).filter(|&count| count > 0)?;
        let policies = if count == 1 { "a NetworkPolicy".into() } else { format!("{count} NetworkPolicies") };
        let effect = if self.settings.services_only {
            "that is up to the pod network"
        } else {
            "every pod can reach every other"
        };
        let message = format!("the cluster has {policies}, which Selvedge does not enforce: {effect}");
        Some(Problem::warning(self.own_subject(), message))
    }
}

impl Mirrored for NetworkPolicy {
    fn mirror(_: &mut Mirror, _: Name, _: Option<()>) -> bool {
        false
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
