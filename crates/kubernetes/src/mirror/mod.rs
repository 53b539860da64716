//! What is known of the cluster, as changes to the model that the agent has yet to take. No I/O.

mod capacity;
mod health;
mod nodes;
mod services;

use std::collections::{BTreeMap, HashMap, HashSet};

use selvedge_model::{Change, Problem, Subject, Subnet};

use crate::{
    Interface, NodeState, Settings,
    objects::{Item, Kind, Name, NodeDigest, Policy, ServiceDigest, Surroundings},
    set,
};

/// How many kinds are followed.
const KINDS: usize = 5;

/// An object, by the plural of its kind and its name.
type Key = (&'static str, Name);

/// What follows from all objects together is filed under this.
const DERIVED: &str = "";

pub struct Mirror {
    pub settings: Settings,
    pub node_state: NodeState,
    interfaces: Vec<Interface>,

    /// The names of each kind that has been listed, with those of the objects that cannot be read.
    names: HashMap<&'static str, HashSet<Name>>,
    /// Why each kind that is not being followed is not.
    lost: BTreeMap<&'static str, String>,

    nodes: HashMap<Name, NodeDigest>,
    ranges: HashMap<Name, Vec<Subnet>>,
    services: HashMap<Name, ServiceDigest>,
    capacity: capacity::Capacity,
    surroundings: Surroundings,
    /// Whether anything that the network or the surroundings follow from has changed.
    is_unsettled: bool,
    health: health::Checks,

    /// The newest of each object.
    pending: HashMap<Key, Change>,
    /// No list is empty.
    problems: HashMap<Key, Vec<Problem>>,
}

/// A kind that the mirror knows what to do with.
pub trait Mirrored: Kind {
    /// Tells whether anything changed.
    fn mirror(into: &mut Mirror, name: Name, digest: Option<Self::Digest>) -> bool;
}

#[derive(Default)]
pub struct Update {
    /// None until every kind has been listed.
    pub changes: Option<Vec<Change>>,
    pub problems: Vec<Problem>,
    /// Why the API server is not heard, if it is not.
    pub stale: Option<String>,
    pub nodes: usize,
    pub services: usize,
}

impl Mirror {
    pub fn new(settings: Settings, node_state: NodeState) -> Self {
        let (interfaces, names, lost, nodes, ranges, services, surroundings, health, pending, problems) =
            Default::default();
        let is_unsettled = true;
        Self {
            settings,
            node_state,
            interfaces,
            names,
            lost,
            nodes,
            ranges,
            services,
            capacity: Default::default(),
            surroundings,
            is_unsettled,
            health,
            pending,
            problems,
        }
    }

    /// Takes in a complete list.
    pub fn replace<K: Mirrored>(&mut self, items: Vec<Item<K>>) {
        let listed: HashSet<_> = items.iter().map(|(name, _)| name).collect();
        let known = self.names.entry(K::PLURAL).or_default().iter();
        let gone: Vec<_> = known.filter(|name| !listed.contains(name)).cloned().collect();
        gone.into_iter().for_each(|name| _ = self.put::<K>(name, None));
        items.into_iter().for_each(|(name, digest)| _ = self.put::<K>(name, Some(digest)));
        self.lost.remove(K::PLURAL);
        self.warn(K::PLURAL, None);
        self.settle();
    }

    /// Tells whether anything changed.
    pub fn change<K: Mirrored>(&mut self, name: Name, digest: Option<Result<K::Digest, String>>) -> bool {
        let changed = self.put::<K>(name, digest);
        self.settle();
        changed
    }

    /// What is known of the kind stands until its next list. Tells whether the reason is a new one.
    pub fn lose<K: Mirrored>(&mut self, why: String) -> bool {
        self.lost.insert(K::PLURAL, why.clone()) != Some(why)
    }

    pub fn do_without<K: Mirrored>(&mut self, warning: Option<String>) {
        self.names.entry(K::PLURAL).or_default();
        self.lost.remove(K::PLURAL);
        self.warn(K::PLURAL, warning);
        self.settle();
    }

    pub fn set_interfaces(&mut self, interfaces: Vec<Interface>) -> bool {
        let changed = set(&mut self.interfaces, interfaces);
        self.is_unsettled |= changed;
        self.settle();
        changed
    }

    /// Sets or clears this node's warning on a topic, and tells whether that changed it.
    pub fn warn(&mut self, topic: &str, warning: Option<String>) -> bool {
        let warning = warning.map(|message| Problem::warning(self.own_subject(), message));
        self.set_problems((DERIVED, topic.into()), warning)
    }

    pub fn is_complete(&self) -> bool {
        self.names.len() == KINDS
    }

    pub fn stale(&self) -> Option<String> {
        let first = || (!self.is_complete()).then(|| "it has not heard from the API server yet".into());
        self.lost.values().next().cloned().or_else(first)
    }

    pub fn take(&mut self) -> Update {
        let changes = self.is_complete().then(|| std::mem::take(&mut self.pending).into_values().collect());
        let problems = self.problems.values().flatten().cloned();
        Update {
            changes,
            problems: problems.chain(self.unenforced_policies()).chain(self.unknown_pods()).collect(),
            stale: self.stale(),
            nodes: self.nodes.len(),
            services: self.services.len(),
        }
    }

    /// An object that cannot be read counts as absent.
    fn put<K: Mirrored>(&mut self, name: Name, digest: Option<Result<K::Digest, String>>) -> bool {
        let names = self.names.entry(K::PLURAL).or_default();
        let came_or_went = if digest.is_some() { names.insert(name.clone()) } else { names.remove(&name) };
        let path: Name = format!("{}/{name}", K::PLURAL.to_lowercase()).into();
        let unreadable = digest.as_ref().and_then(|digest| digest.as_ref().err()).map(|why| {
            Problem::error(Subject::Record(path.to_string()), format!("it cannot be read: {why}"))
        });
        came_or_went
            | self.set_problems((DERIVED, path), unreadable)
            | K::mirror(self, name, digest.and_then(Result::ok))
    }

    fn settle(&mut self) {
        if self.is_complete() && std::mem::take(&mut self.is_unsettled) {
            self.settle_nodes();
            self.settle_services();
        }
    }

    fn set_problems(&mut self, key: Key, problems: impl IntoIterator<Item = Problem>) -> bool {
        put(&mut self.problems, key, Some(Vec::from_iter(problems)).filter(|all| !all.is_empty()))
    }

    fn own_subject(&self) -> Subject {
        Subject::Node(self.settings.node.clone())
    }

    fn unenforced_policies(&self) -> Option<Problem> {
        let count = Some(self.names.get(Policy::PLURAL)?.len()).filter(|&count| count > 0)?;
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

impl Mirrored for Policy {
    fn mirror(_: &mut Mirror, _: Name, _: Option<()>) -> bool {
        false
    }
}

/// Sets or removes an entry, and tells whether that changed it.
fn put<K: std::hash::Hash + Eq, V: PartialEq>(map: &mut HashMap<K, V>, key: K, value: Option<V>) -> bool {
    let differs = map.get(&key) != value.as_ref();
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
    differs
}
