//! Keeps the [`PolicyPlan`] up to date with the cluster.

use std::{
    collections::{HashMap, HashSet, hash_map},
    net::IpAddr,
    sync::Arc,
};

use selvedge_model::{
    Masquerade, Networks, NodeName, PolicyName, Problem, Subnet,
    limits::POLICY_ELEMENTS_PER_NODE as BUDGET,
    policy::{Direction, DirtyPolicy, Endpoint, Identity, Policy, PolicyState},
};

use super::{
    AddressSet, Class, PolicyDelta, PolicyPlan, SetId, Subject,
    budget::{self, Demands, class_load},
    compile::Compiler,
    sets::Definition,
};
use crate::{FrontendPlan, content_id};

#[derive(Debug)]
pub(crate) struct PolicyPlanner {
    node: NodeName,
    /// The ranges of the cluster's workloads.
    workloads: Vec<Subnet>,
    definitions: HashMap<SetId, Definition>,
    /// The [fixed load](budget::set_load) of each set in the plan, as of its creation.
    set_loads: HashMap<SetId, usize>,
    /// The backends to which this node sends outside clients, each with the number of pools that have it.
    exposed: HashMap<IpAddr, usize>,
    /// The addresses that have entered or left `exposed` since the last replan.
    dirty_exposed: HashSet<IpAddr>,
    /// The policies that are too large, each with what is enforced instead and the error.
    oversized: HashMap<PolicyName, (Policy, Problem)>,
    /// The number of endpoints and policies when the budget was last exceeded.
    size_at_overflow: Option<usize>,
}

/// A policy that selects a workload.
pub(super) struct Selecting<'a> {
    pub name: &'a PolicyName,
    pub policy: &'a Policy,
    /// False if that depends on labels which are not known yet.
    pub is_certain: bool,
    pub is_oversized: bool,
}

impl PolicyPlanner {
    pub fn new(node: NodeName, workloads: Vec<Subnet>) -> Self {
        Self {
            node,
            workloads,
            definitions: HashMap::new(),
            set_loads: HashMap::new(),
            exposed: HashMap::new(),
            dirty_exposed: HashSet::new(),
            oversized: HashMap::new(),
            size_at_overflow: None,
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.oversized.values().map(|(_, problem)| problem)
    }

    /// Call this for each frontend that changes.
    pub fn replace_frontend(&mut self, old: Option<&FrontendPlan>, new: Option<&FrontendPlan>) {
        for address in new.into_iter().flat_map(exposed_backends) {
            let users = self.exposed.entry(address).or_default();
            *users += 1;
            self.dirty_exposed.extend((*users == 1).then_some(address));
        }
        for address in old.into_iter().flat_map(exposed_backends) {
            if let hash_map::Entry::Occupied(mut users) = self.exposed.entry(address) {
                *users.get_mut() -= 1;
                if *users.get() == 0 {
                    self.dirty_exposed.insert(users.remove_entry().0);
                }
            }
        }
    }

    pub fn replan(&mut self, state: &PolicyState, dirty: DirtyPolicy, plan: &mut PolicyPlan) -> PolicyDelta {
        let mut delta = PolicyDelta::default();
        for &address in &dirty.addresses {
            self.update_members(state, address, plan, &mut delta);
        }
        let mut subjects = self.dirty_subjects(state, dirty, plan);
        if subjects.is_empty() && (delta.added_members.is_empty() || self.load(plan) <= BUDGET) {
            return delta;
        }

        let old_classes = plan.classes.clone();
        let old_sets: HashSet<_> = plan.sets.keys().copied().collect();
        let mut old_subjects = HashMap::new();
        // Policies may need more together than apart, so each further attempt leaves them half as much.
        for attempt in 0.. {
            let fits = self.replan_subjects(state, &subjects, plan, &mut old_subjects);
            if fits && self.replan_sets(state, plan, false) {
                break;
            }
            subjects.extend(plan.subjects.keys());
            if !self.close_largest(state, &subjects, BUDGET.unbounded_shr(attempt)) {
                self.replan_sets(state, plan, true);
                break;
            }
        }

        old_subjects.retain(|address, old| plan.subjects.get(address) != old.as_ref());
        delta.subjects = old_subjects.into_iter().collect();
        let missing_from = |one: &HashMap<u64, Arc<Class>>, other: &HashMap<u64, Arc<Class>>| {
            other.values().filter(|class| !one.contains_key(&class.id())).cloned().collect()
        };
        delta.added_classes = missing_from(&old_classes, &plan.classes);
        delta.removed_classes = missing_from(&plan.classes, &old_classes);
        delta.added_sets = plan.sets.keys().filter(|id| !old_sets.contains(id)).copied().collect();
        delta.removed_sets = old_sets.into_iter().filter(|id| !plan.sets.contains_key(id)).collect();
        delta.added_members.retain(|(id, _)| plan.sets.contains_key(id));
        delta.removed_members.retain(|(id, _)| plan.sets.contains_key(id));
        delta
    }

    /// The policies that select a workload in one direction, in the order of evaluation.
    pub(super) fn selecting<'a>(
        &'a self,
        state: &'a PolicyState,
        identity: &'a Identity,
        direction: Direction,
    ) -> Vec<Selecting<'a>> {
        let candidates = identity.namespace().into_iter().flat_map(|namespace| state.policies_for(namespace));
        let selecting = candidates.filter_map(|(name, policy)| {
            policy.rules(direction)?;
            let selects = state.try_select(&policy.subject, identity);
            let closed = self.oversized.get(name).map(|(closed, _)| closed);
            (selects != Some(false)).then(|| Selecting {
                name,
                policy: closed.unwrap_or(policy),
                is_certain: selects.is_some(),
                is_oversized: closed.is_some(),
            })
        });
        let mut selecting = Vec::from_iter(selecting);
        selecting.sort_by_key(|Selecting { name, policy, .. }| (policy.tier, policy.priority, *name));
        selecting
    }

    fn update_members(
        &self,
        state: &PolicyState,
        address: IpAddr,
        plan: &mut PolicyPlan,
        delta: &mut PolicyDelta,
    ) {
        for (id, set) in &mut plan.sets {
            let (old, new) = (set.members_at(address), self.definitions[id].members_at(state, address));
            if old != new {
                delta
                    .removed_members
                    .extend(old.iter().filter(|member| !new.contains(member)).map(|&member| (*id, member)));
                delta
                    .added_members
                    .extend(new.iter().filter(|member| !old.contains(member)).map(|&member| (*id, member)));
                set.replace(address, new);
            }
        }
    }

    /// The addresses whose classes may have changed.
    fn dirty_subjects(
        &mut self,
        state: &PolicyState,
        dirty: DirtyPolicy,
        plan: &PolicyPlan,
    ) -> HashSet<IpAddr> {
        let mut subjects = dirty.addresses;
        subjects.extend(std::mem::take(&mut self.dirty_exposed));
        subjects.retain(|&address| {
            plan.subjects.contains_key(&address) || self.candidate(state, address).is_some()
        });

        // Working out whether the closed policies would fit again is costly, so it waits until the cluster has shrunk.
        let size = state.endpoint_count() + state.policies().len();
        let has_shrunk = self.size_at_overflow.take_if(|then| size * 10 < *then * 9).is_some();
        let changed = if has_shrunk {
            self.oversized.keys().cloned().chain(dirty.policies).collect()
        } else {
            dirty.policies
        };
        for name in &changed {
            self.oversized.remove(name);
            if let Some(policy) = state.policy(name)
                && let Err(reason) = policy.check_size()
            {
                self.close(name, policy, &reason);
            }
        }
        if !changed.is_empty() {
            let is_affected = |identity| {
                has_shrunk
                    || dirty
                        .subjects
                        .iter()
                        .any(|selector| state.try_select(selector, identity) != Some(false))
            };
            let candidates = plan.subjects.keys().chain(self.exposed.keys()).copied();
            subjects.extend(candidates.filter(|&address| {
                self.candidate(state, address).is_some_and(|(endpoint, _)| is_affected(&endpoint.identity))
            }));
        }
        subjects
    }

    /// The workload at an address, and whether it is on this node. None if this node does not apply its policies.
    fn candidate<'a>(&self, state: &'a PolicyState, address: IpAddr) -> Option<(&'a Endpoint, bool)> {
        let (_, endpoint) = state.owner(address)?;
        let is_local = endpoint.node == self.node;
        let applies = !endpoint.identity.is_node() && (is_local || self.exposed.contains_key(&address));
        applies.then_some((endpoint, is_local))
    }

    /// Records the first previous value of each subject in `old`. Returns whether the classes alone fit the budget.
    fn replan_subjects(
        &mut self,
        state: &PolicyState,
        addresses: &HashSet<IpAddr>,
        plan: &mut PolicyPlan,
        old: &mut HashMap<IpAddr, Option<Subject>>,
    ) -> bool {
        let mut definitions = std::mem::take(&mut self.definitions);
        // Keyed by all that a class depends on, so that replicas are compiled once.
        let mut compiled = HashMap::new();
        for &address in addresses {
            let subject = self.candidate(state, address).map(|(endpoint, is_local)| {
                let Endpoint { identity, networks, is_attached, siblings, .. } = endpoint;
                let mut class = |direction| {
                    let selecting = self.selecting(state, identity, direction);
                    let ports = identity.named_ports();
                    let names = Vec::from_iter(selecting.iter().map(|found| (found.name, found.is_certain)));
                    let class = compiled
                        .entry(content_id((direction, names, ports, networks)))
                        .or_insert_with(|| {
                            let compiler = Compiler { definitions: &mut definitions, direction, ports };
                            let class = self.class(compiler, &selecting, networks)?;
                            Some(plan.classes.entry(class.id()).or_insert_with(|| Arc::new(class)).clone())
                        });
                    class.clone()
                };
                let ingress = class(Direction::Ingress);
                let egress = is_local.then(|| class(Direction::Egress)).flatten();
                let siblings = if is_local { siblings.clone() } else { Vec::new() };
                Subject { is_local, is_attached: *is_attached, ingress, egress, siblings }
            });
            let previous = match subject.filter(|subject| subject.is_local || subject.ingress.is_some()) {
                Some(subject) => plan.subjects.insert(address, subject),
                None => plan.subjects.remove(&address),
            };
            old.entry(address).or_insert(previous);
        }
        self.definitions = definitions;
        let in_use = plan.subjects.values().flat_map(|subject| subject.ingress.iter().chain(&subject.egress));
        let in_use: HashSet<_> = in_use.map(|class| class.id()).collect();
        plan.classes.retain(|id, _| in_use.contains(id));
        plan.classes.values().map(|class| class_load(class)).sum::<usize>() <= BUDGET
    }

    /// None allows everything.
    fn class(
        &self,
        mut compiler: Compiler<'_>,
        selecting: &[Selecting<'_>],
        networks: &Networks,
    ) -> Option<Class> {
        if selecting.iter().any(|found| !found.is_certain) {
            return Some(Class::uniform(compiler.direction, false));
        }
        let class = compiler.class(&Vec::from_iter(selecting.iter().map(|found| found.policy)));
        if networks.is_default() {
            return class;
        }
        let class = class.unwrap_or_else(|| Class::uniform(compiler.direction, true));
        Some(class.within(compiler.networks(networks, &self.workloads)))
    }

    /// Gives the plan the sets that its classes use. Unless `is_forced`, it stops and returns false when they exceed the
    /// budget.
    fn replan_sets(&mut self, state: &PolicyState, plan: &mut PolicyPlan, is_forced: bool) -> bool {
        let in_use: HashSet<_> = plan.classes.values().flat_map(|class| class.sets()).collect();
        plan.sets.retain(|id, _| in_use.contains(id));
        self.definitions.retain(|id, _| in_use.contains(id));
        self.set_loads.retain(|id, _| in_use.contains(id));
        let mut load = self.load(plan);
        for id in in_use {
            if let hash_map::Entry::Vacant(entry) = plan.sets.entry(id) {
                let definition = &self.definitions[&id];
                let fixed = budget::set_load(definition, state);
                if load + fixed > BUDGET && !is_forced {
                    return false;
                }
                load += fixed + entry.insert(definition.evaluate(state)).size();
                self.set_loads.insert(id, fixed);
            }
        }
        load <= BUDGET
    }

    fn load(&self, plan: &PolicyPlan) -> usize {
        let classes = plan.classes.values().map(|class| class_load(class));
        classes.chain(self.set_loads.values().copied()).chain(plan.sets.values().map(AddressSet::size)).sum()
    }

    fn close(&mut self, name: &PolicyName, policy: &Policy, reason: &str) {
        self.oversized.insert(name.clone(), (policy.closed(), Problem::closed_policy(name, reason)));
    }

    /// Closes policies until the others should need at most `allowance`. Returns false if none was left to close.
    fn close_largest(&mut self, state: &PolicyState, subjects: &HashSet<IpAddr>, allowance: usize) -> bool {
        let mut demands = Demands::default();
        for (Endpoint { identity, .. }, is_local) in
            subjects.iter().filter_map(|&address| self.candidate(state, address))
        {
            for direction in
                Direction::BOTH.into_iter().filter(|&direction| is_local || direction == Direction::Ingress)
            {
                for found in
                    self.selecting(state, identity, direction).iter().filter(|found| !found.is_oversized)
                {
                    demands.add(found.name, found.policy, direction, identity.named_ports());
                }
            }
        }
        let surplus = demands.surplus(state, allowance);
        let reason = format!(
            "the policies need more than {BUDGET} elements on this node, and it is among the largest"
        );
        for name in &surplus {
            if let Some(policy) = state.policy(name) {
                self.close(name, policy, &reason);
            }
        }
        self.size_at_overflow = Some(state.endpoint_count() + state.policies().len());
        !surplus.is_empty()
    }
}

fn exposed_backends(frontend_plan: &FrontendPlan) -> impl Iterator<Item = IpAddr> {
    let is_exposed = frontend_plan.published
        || frontend_plan.preserves_client_ip
        || frontend_plan.masquerade == Masquerade::Everybody;
    let pools = frontend_plan.pools().filter(move |_| is_exposed);
    pools
        .flat_map(|pool| pool.members.iter().map(|member| &member.address).chain(&pool.draining))
        .map(|backend| backend.ip())
}
