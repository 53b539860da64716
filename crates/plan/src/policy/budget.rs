//! What policies cost a node, and which of them are closed when that is too much. Costs are counted in set elements.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use selvedge_model::{
    NamespaceName, PolicyName,
    policy::{Direction, NamedPort, Namespaces, Peer, Policy, PolicyState},
};

use super::{Class, SetId, compile::Compiler, sets::Definition};
use crate::content_id;

/// The kernel finds a set by a linear search.
const SET_COST: usize = 150;
/// The kernel validates every rule and verdict whenever one of them changes.
const PORT_BLOCK_COST: usize = 10;
/// Every changed endpoint is matched against every selector.
const SELECTOR_COST: usize = 50;
/// Filling a set also takes time for the endpoints that it leaves out.
const MATCHES_PER_ELEMENT: usize = 20;

pub(super) fn class_load(class: &Class) -> usize {
    PORT_BLOCK_COST * class.stages().map(|stage| stage.by_port.len()).sum::<usize>()
}

/// The cost of a set without its members. It is quick to work out, whereas the members may not be.
pub(super) fn set_load(definition: &Definition, state: &PolicyState) -> usize {
    let of_selector = |candidates: usize| SELECTOR_COST + candidates / MATCHES_PER_ELEMENT;
    SET_COST
        + match definition {
            Definition::Endpoints(peers) => (peers.iter())
                .map(|peer| match peer {
                    Peer::Workloads(selector) => of_selector(state.candidate_count(selector)),
                    _ => of_selector(state.endpoint_count()),
                })
                .sum(),
            Definition::NamedPorts(clauses) => {
                let parts =
                    clauses.iter().map(|clause| clause.ports.len() + clause.peers.iter().flatten().count());
                parts.sum::<usize>() * of_selector(state.endpoint_count())
            }
            Definition::Identified | Definition::Network(_) | Definition::Ranges(_) => 0,
        }
}

/// What each policy would need if it were the only one.
#[derive(Default)]
pub(super) struct Demands {
    definitions: HashMap<SetId, Definition>,
    /// By the namespace of the policies' subject. Under None are the cluster's own.
    policies: BTreeMap<Option<NamespaceName>, BTreeMap<PolicyName, Demand>>,
    seen: HashSet<u64>,
}

#[derive(Default)]
struct Demand {
    classes: HashMap<u64, usize>,
    sets: BTreeSet<SetId>,
}

impl Demands {
    /// Records that a policy selects a workload with these named ports.
    pub fn add(&mut self, name: &PolicyName, policy: &Policy, direction: Direction, ports: &[NamedPort]) {
        if self.seen.insert(content_id((name, direction, ports)))
            && let Some(class) =
                (Compiler { definitions: &mut self.definitions, direction, ports }).class(&[policy])
        {
            let namespace = match &policy.subject.namespaces {
                Namespaces::Named(namespace) => Some(namespace.clone()),
                Namespaces::Matching(_) => None,
            };
            let demand = self.policies.entry(namespace).or_default().entry(name.clone()).or_default();
            demand.classes.insert(class.id(), class_load(&class));
            demand.sets.extend(class.sets());
        }
    }

    /// The policies that do not fit. Room goes first to the cluster's own policies, then to the namespaces that need the
    /// least, and within each to the smallest policies. So however many policies one tenant writes, only its own are closed.
    pub fn surplus(&self, state: &PolicyState, allowance: usize) -> Vec<PolicyName> {
        let mut set_loads = HashMap::new();
        let mut tenants = Vec::new();
        for (namespace, policies) in &self.policies {
            let (mut total, mut counted) = (0, HashSet::new());
            for demand in policies.values() {
                total += demand.classes.values().sum::<usize>();
                for id in demand.sets.iter().filter(|&id| counted.insert(id)) {
                    let definition = &self.definitions[id];
                    total += *set_loads.entry(*id).or_insert_with(|| {
                        let fixed = set_load(definition, state);
                        // A tenant that is far over the allowance is not worth counting exactly.
                        fixed
                            + if total + fixed < 2 * allowance {
                                definition.evaluate(state).size()
                            } else {
                                0
                            }
                    });
                }
            }
            tenants.push((namespace.is_some(), total, policies));
        }
        tenants.sort_by_key(|&(is_namespace, total, _)| (is_namespace, total));

        let load = |demand: &Demand, counted: &HashSet<SetId>| -> usize {
            let sets = demand.sets.iter().filter(|id| !counted.contains(id)).map(|id| &set_loads[id]);
            demand.classes.values().chain(sets).sum()
        };
        let mut in_order = Vec::new();
        for (.., policies) in tenants {
            let mut policies = Vec::from_iter(policies);
            policies.sort_by_cached_key(|(_, demand)| load(demand, &HashSet::new()));
            in_order.extend(policies);
        }
        let last = in_order.last().map(|(name, _)| (*name).clone());
        let (mut left, mut counted, mut surplus) = (allowance, HashSet::new(), Vec::new());
        for (name, demand) in in_order {
            match left.checked_sub(load(demand, &counted)) {
                Some(rest) => {
                    left = rest;
                    counted.extend(&demand.sets);
                }
                None => surplus.push(name.clone()),
            }
        }
        // The caller has found that they do not all fit.
        if surplus.is_empty() { Vec::from_iter(last) } else { surplus }
    }
}
