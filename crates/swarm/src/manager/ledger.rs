//! What a manager knows, from Swarm and from the agents, and the records that follow from it. No I/O.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, Instant},
};

use selvedge_model::{NodeName, limits};
use selvedge_protocol::{
    call::{Refusal, Underlay},
    feed::{EncodedUpdate, Subscription},
};

use super::{GRACE, LEADER_CHECK_INTERVAL, claims::Claim, table::RecordTable};
use crate::{
    heartbeat::NodeHeartbeat,
    objects::Node,
    records::{Id, Key, NodeRecord, PublishedPort, ServiceRecord, SwarmRecord, TaskRecord},
};

/// How long a ledger that has gained a view of the Swarm waits for agents, before it says that they are absent. Until then
/// it may have turned their calls away, or been cut off from them too.
const WARM_UP: Duration = Duration::from_secs(4);

/// None for one that is gone, or a task that does not run.
pub type Found<T> = HashMap<Id, Option<T>>;

pub struct Ledger {
    nodes: HashMap<NodeName, Node>,
    claims: HashMap<NodeName, Claim>,
    callers: HashMap<NodeName, Caller>,
    /// Where callers have said that they are, if their claims do not. The order is one on which all managers agree.
    unclaimed: BTreeMap<NodeName, Underlay>,
    services: HashMap<Id, ServiceRecord>,
    /// Those that Swarm says are running, as it has them.
    tasks: HashMap<Id, TaskRecord>,
    tasks_on: HashMap<NodeName, HashSet<Id>>,
    /// See [`TaskRecord::former_ports`].
    former_ports: HashMap<Id, Vec<PublishedPort>>,

    table: RecordTable,
    /// When the leader was first heard, or heard again after a doubt.
    sighted: Instant,
    /// When the leader was last heard, if nothing has gone wrong since.
    beaten: Option<Instant>,
}

struct Caller {
    /// The last in which it served, or else its last.
    heartbeat: NodeHeartbeat,
    /// None once that is [too long ago](GRACE).
    served: Option<Instant>,
}

impl Ledger {
    pub fn new(now: Instant) -> Self {
        Self {
            nodes: HashMap::new(),
            claims: HashMap::new(),
            callers: HashMap::new(),
            unclaimed: BTreeMap::new(),
            services: HashMap::new(),
            tasks: HashMap::new(),
            tasks_on: HashMap::new(),
            former_ports: HashMap::new(),
            table: RecordTable::new(),
            sighted: now,
            beaten: None,
        }
    }

    /// The services and the tasks of which it has something else than these lists of all.
    pub fn differences(&self, services: &Found<ServiceRecord>, tasks: &Found<TaskRecord>) -> [Vec<Id>; 2] {
        fn differing<T: PartialEq>(known: &HashMap<Id, T>, listed: &Found<T>) -> Vec<Id> {
            let changed = listed.iter().filter(|(id, found)| known.get(*id) != found.as_ref());
            let unlisted = known.keys().filter(|id| !listed.contains_key(*id));
            changed.map(|(id, _)| id).chain(unlisted).cloned().collect()
        }
        [differing(&self.services, services), differing(&self.tasks, tasks)]
    }

    /// A node whose claim could not be written is among them again after its next call.
    pub fn take_unclaimed(&mut self) -> BTreeMap<NodeName, Underlay> {
        std::mem::take(&mut self.unclaimed)
    }

    pub fn set_members(&mut self, swarm: SwarmRecord, nodes: Vec<Node>, claims: HashMap<NodeName, Claim>) {
        self.table.put(Key::Swarm, Some(swarm));
        let nodes = nodes.into_iter().map(|node| (node.id.clone(), node)).collect();
        let before = std::mem::replace(&mut self.nodes, nodes);
        self.claims = claims;
        self.callers.retain(|name, _| self.nodes.contains_key(name));
        for name in HashSet::<_>::from_iter(before.keys().chain(self.nodes.keys()).cloned()) {
            self.write_node(&name);
            if before.get(&name).map(Node::is_down) != self.nodes.get(&name).map(Node::is_down) {
                self.write_tasks_on(&name);
            }
        }
        self.table.commit();
    }

    /// Services come first, so that a task is never older than it seems.
    pub fn set(&mut self, services: Found<ServiceRecord>, tasks: Found<TaskRecord>) {
        services.into_iter().for_each(|(id, service)| self.set_service(id, service));
        tasks.into_iter().for_each(|(id, task)| self.set_task(id, task));
        self.table.commit();
    }

    /// Tells whether the node's claim has to be written.
    pub fn attend(
        &mut self,
        node: NodeName,
        mut heartbeat: NodeHeartbeat,
        now: Instant,
    ) -> Result<bool, Refusal> {
        self.check_member(&node)?;
        heartbeat.aliases.truncate(limits::ALIASES);
        let is_unclaimed =
            self.claims.get(&node).is_none_or(|claim| claim.underlay != Some(heartbeat.underlay));
        self.unclaimed.extend(is_unclaimed.then(|| (node.clone(), heartbeat.underlay)));

        // An agent that is starting does not serve yet, but its kernel still does. What the one before it said stands
        // then. If this ledger is new too, each would otherwise wait for the other.
        let before = self.callers.get(&node);
        let served = (heartbeat.is_serving || (heartbeat.is_resuming && before.is_none())).then_some(now);
        if heartbeat.is_serving || before.is_none_or(|caller| caller.served.is_none()) {
            let is_news =
                before.is_none_or(|it| it.heartbeat != heartbeat || it.served.is_some() != served.is_some());
            self.callers.insert(node.clone(), Caller { heartbeat, served });
            if is_news {
                self.rewrite(&node);
            }
        }
        Ok(is_unclaimed)
    }

    pub fn age(&mut self, now: Instant) {
        let lapsed = |(name, caller): (&NodeName, &mut Caller)| {
            caller.served.take_if(|at| now > *at + GRACE).map(|_| name.clone())
        };
        Vec::from_iter(self.callers.iter_mut().filter_map(lapsed)).iter().for_each(|name| self.rewrite(name));
        if self.beaten.is_some_and(|at| now > at + 4 * LEADER_CHECK_INTERVAL) {
            self.doubt();
        }
    }

    /// The leader was heard just now. Agents renew their lease on that.
    pub fn beat(&mut self, now: Instant) {
        if self.beaten.replace(now).is_none() {
            self.sighted = now;
        }
        self.table.confirm();
    }

    /// What it has may be out of date, so agents had better ask another manager.
    pub fn doubt(&mut self) {
        self.beaten = None;
        self.table.end_subscriptions();
    }

    /// For good: it has no members from now on, and says that it cannot tell.
    pub fn close(&mut self) {
        *self = Self::new(self.sighted);
    }

    /// A snapshot, and all that follows it.
    pub fn subscribe(&self, node: &NodeName, now: Instant) -> Result<(EncodedUpdate, Subscription), Refusal> {
        self.check_member(node)?;
        let is_awaited = |name: &NodeName| {
            self.nodes.get(name).is_some_and(|node| !node.is_down()) && self.present(name).is_none()
        };
        if self.beaten.is_none() {
            Err(Refusal::Failed("it has no current view of the Swarm".into()))
        } else if now < self.sighted + WARM_UP && self.claims.keys().any(|it| it != node && is_awaited(it)) {
            Err(Refusal::Failed("it is starting".into()))
        } else {
            Ok(self.table.subscribe())
        }
    }

    pub fn check_member(&self, node: &NodeName) -> Result<(), Refusal> {
        match self.nodes.contains_key(node) {
            true => Ok(()),
            false if self.beaten.is_none() => {
                Err(Refusal::Failed("it has no current view of the Swarm".into()))
            }
            false => Err(Refusal::Removed),
        }
    }

    fn set_service(&mut self, id: Id, service: Option<ServiceRecord>) {
        self.table.put(Key::Service(id.clone()), service.as_ref());
        let before = self.services.remove(&id);
        let Some(service) = service else { return };
        if let Some(before) = before.filter(|before| before.ports != service.ports) {
            let its = self.tasks.iter().filter(|(_, task)| task.service == id).map(|(id, _)| id.clone());
            for task in Vec::from_iter(its) {
                self.former_ports.entry(task.clone()).or_insert_with(|| before.ports.clone());
                self.write_task(task);
            }
        }
        self.services.insert(id, service);
    }

    fn set_task(&mut self, id: Id, task: Option<TaskRecord>) {
        if let Some(old) = self.tasks.remove(&id)
            && self.tasks_on.get_mut(&old.node).is_some_and(|ids| ids.remove(&id) && ids.is_empty())
        {
            self.tasks_on.remove(&old.node);
        }
        match task {
            Some(task) => {
                self.tasks_on.entry(task.node.clone()).or_default().insert(id.clone());
                self.tasks.insert(id.clone(), task);
            }
            None => _ = self.former_ports.remove(&id),
        }
        self.write_task(id);
    }

    /// What the node's agent last said, if it serves.
    fn present(&self, node: &NodeName) -> Option<&NodeHeartbeat> {
        self.callers.get(node).filter(|caller| caller.served.is_some()).map(|caller| &caller.heartbeat)
    }

    fn rewrite(&mut self, node: &NodeName) {
        self.write_node(node);
        self.write_tasks_on(node);
        self.table.commit();
    }

    /// Who is a peer follows from Swarm's store alone. A manager that some agents cannot reach would otherwise have
    /// its watchers drop their packets.
    fn write_node(&mut self, name: &NodeName) {
        let said = self.callers.get(name).map(|caller| &caller.heartbeat);
        let record = self.nodes.get(name).map(|node| {
            let placed = self.claims.get(name).and_then(|claim| {
                let (Underlay { address, mtu, .. }, subnets) = (claim.underlay?, vec![claim.subnet]);
                let aliases = said.map(|said| said.aliases.clone()).unwrap_or_default();
                Some(selvedge_model::Node {
                    aliases,
                    ..selvedge_model::Node::new(node.created_at, subnets, address, mtu)
                })
            });
            NodeRecord {
                hostname: node.description.hostname.clone(),
                manager: node.manager_status.as_ref().and_then(|status| status.host()),
                is_present: placed.is_some() && self.present(name).is_some(),
                node: placed,
                firewall_conflicts: said.map(|said| said.firewall_conflicts.clone()).unwrap_or_default(),
            }
        });
        self.table.put(Key::Node(name.clone()), record);
    }

    fn write_tasks_on(&mut self, node: &NodeName) {
        self.tasks_on.get(node).cloned().into_iter().flatten().for_each(|id| self.write_task(id));
    }

    fn write_task(&mut self, id: Id) {
        let record = self.tasks.get(&id).and_then(|task| {
            let report = match self.present(&task.node) {
                // It knows best whether a container lives, and has its kernel ready for it.
                Some(said) => said.tasks.get(&id)?.clone(),
                // Swarm goes on saying for a day that a lost node's tasks run.
                None => {
                    self.nodes.get(&task.node).filter(|node| !node.is_down()).map(|_| Default::default())?
                }
            };
            Some(TaskRecord { report, former_ports: self.former_ports.get(&id).cloned(), ..task.clone() })
        });
        self.table.put(Key::Task(id), record);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn agents_are_waited_for_however_late_the_swarm_is_read() {
        let (mut ledger, [one, other]) = (Ledger::new(Instant::now()), ["one", "other"].map(NodeName::new));
        let underlay = Underlay { address: [192, 0, 2, 1].into(), mtu: 1500, direct: None };
        let (aliases, tasks, firewall_conflicts) = Default::default();
        let serving = NodeHeartbeat {
            underlay,
            aliases,
            is_serving: true,
            is_resuming: false,
            tasks,
            firewall_conflicts,
        };
        let late = Instant::now() + 10 * WARM_UP;
        assert!(ledger.attend(other.clone(), serving.clone(), late).is_err());

        let subnet: selvedge_model::Subnet = "10.32.0.0/24".parse().unwrap();
        let swarm = json!({ "range": subnet, "port": 4789, "ingress_is_encrypted": false, "defaults": {} });
        let node = |id| from_value(json!({ "ID": id, "CreatedAt": "2026-01-01T00:00:00Z" })).unwrap();
        let claims = [(other.clone(), Claim::of(subnet))].into();
        ledger.set_members(from_value(swarm).unwrap(), vec![node(&one), node(&other)], claims);
        for now in [late, late + 2 * GRACE] {
            // The second time it has lost the leader and the agent, and finds the leader first.
            ledger.age(now);
            ledger.beat(now);
            assert!(ledger.subscribe(&one, now).is_err());
            ledger.beat(now + LEADER_CHECK_INTERVAL);
            assert!(ledger.subscribe(&one, now + WARM_UP).is_ok());
            ledger.attend(other.clone(), serving.clone(), now).unwrap();
            assert!(ledger.subscribe(&one, now).is_ok());
        }
    }
}
