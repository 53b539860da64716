//! Combines what a manager reads from Swarm with the agents' heartbeats, and derives the records to publish. No I/O.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, Instant},
};

use selvedge_model::{NodeName, Underlay, limits};
use selvedge_protocol::{
    call::Refusal,
    feed::{EncodedUpdate, Subscription},
};

use super::{
    GRACE, LEADER_CHECK_INTERVAL,
    claims::{Announced, Claim},
    table::RecordTable,
};
use crate::{
    heartbeat::NodeHeartbeat,
    objects::Node,
    records::{Id, Key, NodeRecord, PublishedPort, ServiceRecord, SwarmRecord, TaskRecord},
};

/// After gaining a view of the Swarm, a manager waits this long for heartbeats before it reports agents as absent.
/// Until then it may have refused their calls, or been cut off from them too.
const WARM_UP: Duration = Duration::from_secs(4);

/// Objects by id. None marks an object that was removed, or a task that is not running.
pub type Found<T> = HashMap<Id, Option<T>>;

pub struct Ledger {
    nodes: HashMap<NodeName, Node>,
    claims: HashMap<NodeName, Claim>,
    agents: HashMap<NodeName, Agent>,
    /// What each agent announced, where its claim is missing or differs. The map is sorted, so that all
    /// managers allocate subnets in the same order.
    unclaimed: BTreeMap<NodeName, Announced>,
    services: HashMap<Id, ServiceRecord>,
    /// The tasks that Swarm reports as running, without the agents' task reports.
    tasks: HashMap<Id, TaskRecord>,
    tasks_on: HashMap<NodeName, HashSet<Id>>,
    /// See [`TaskRecord::former_ports`].
    former_ports: HashMap<Id, Vec<PublishedPort>>,

    table: RecordTable,
    /// When contact with the leader was established, or last re-established.
    leader_since: Instant,
    /// When the leader last responded. None if the view was invalidated since.
    leader_last_seen: Option<Instant>,
}

struct Agent {
    /// The last heartbeat in which the agent was serving, or else its last heartbeat.
    heartbeat: NodeHeartbeat,
    /// When the agent last reported that it was serving. None once that is longer ago than [`GRACE`].
    last_served: Option<Instant>,
}

impl Ledger {
    pub fn new(now: Instant) -> Self {
        Self {
            nodes: HashMap::new(),
            claims: HashMap::new(),
            agents: HashMap::new(),
            unclaimed: BTreeMap::new(),
            services: HashMap::new(),
            tasks: HashMap::new(),
            tasks_on: HashMap::new(),
            former_ports: HashMap::new(),
            table: RecordTable::new(),
            leader_since: now,
            leader_last_seen: None,
        }
    }

    /// The ids of the services and of the tasks that differ between the ledger and these complete lists.
    pub fn differences(&self, services: &Found<ServiceRecord>, tasks: &Found<TaskRecord>) -> [Vec<Id>; 2] {
        fn differing<T: PartialEq>(known: &HashMap<Id, T>, listed: &Found<T>) -> Vec<Id> {
            let changed = listed.iter().filter(|(id, found)| known.get(*id) != found.as_ref());
            let unlisted = known.keys().filter(|id| !listed.contains_key(*id));
            changed.map(|(id, _)| id).chain(unlisted).cloned().collect()
        }
        [differing(&self.services, services), differing(&self.tasks, tasks)]
    }

    /// Takes the claims that need writing. If a write fails, the node's next heartbeat adds its claim again.
    pub fn take_unclaimed(&mut self) -> BTreeMap<NodeName, Announced> {
        std::mem::take(&mut self.unclaimed)
    }

    pub fn set_members(&mut self, swarm: SwarmRecord, nodes: Vec<Node>, claims: HashMap<NodeName, Claim>) {
        self.table.put(Key::Swarm, Some(swarm));
        let nodes = nodes.into_iter().map(|node| (node.id.clone(), node)).collect();
        let before = std::mem::replace(&mut self.nodes, nodes);
        self.claims = claims;
        self.agents.retain(|name, _| self.nodes.contains_key(name));
        for name in HashSet::<_>::from_iter(before.keys().chain(self.nodes.keys()).cloned()) {
            self.publish_node(&name);
            if before.get(&name).map(Node::is_down) != self.nodes.get(&name).map(Node::is_down) {
                self.publish_tasks_on(&name);
            }
        }
        self.table.commit();
    }

    /// Services are applied first, so that a new task is not mistaken for one that started before its service's
    /// ports changed.
    pub fn set(&mut self, services: Found<ServiceRecord>, tasks: Found<TaskRecord>) {
        for (id, service) in services {
            self.set_service(id, service);
        }
        for (id, task) in tasks {
            self.set_task(id, task);
        }
        self.table.commit();
    }

    /// Records a node's heartbeat. Returns whether the node's claim has to be written.
    pub fn handle_heartbeat(
        &mut self,
        node: NodeName,
        mut heartbeat: NodeHeartbeat,
        now: Instant,
    ) -> Result<bool, Refusal> {
        self.check_member(&node)?;
        heartbeat.aliases.truncate(limits::ALIASES);
        let claimed = self.claims.get(&node).and_then(|claim| claim.announced);
        let encryption = if heartbeat.is_serving {
            heartbeat.encryption
        } else {
            claimed.and_then(|claimed| claimed.encryption)
        };
        let announced = Announced { underlay: heartbeat.underlay, encryption };
        let is_unclaimed = claimed != Some(announced);
        if is_unclaimed {
            self.unclaimed.insert(node.clone(), announced);
        }

        // An agent that is starting does not serve yet, but its kernel still does, so the previous agent's heartbeat
        // stays in effect. A new ledger has no such heartbeat and counts the node as serving. Otherwise the manager
        // and the agent would wait for each other.
        let before = self.agents.get(&node);
        let last_served =
            (heartbeat.is_serving || (heartbeat.is_resuming && before.is_none())).then_some(now);
        if heartbeat.is_serving || before.is_none_or(|agent| agent.last_served.is_none()) {
            let has_changed = before.is_none_or(|agent| {
                agent.heartbeat != heartbeat || agent.last_served.is_some() != last_served.is_some()
            });
            self.agents.insert(node.clone(), Agent { heartbeat, last_served });
            if has_changed {
                self.publish_node_and_tasks(&node);
            }
        }
        Ok(is_unclaimed)
    }

    pub fn expire(&mut self, now: Instant) {
        let lapsed = |(name, agent): (&NodeName, &mut Agent)| {
            agent.last_served.take_if(|at| now > *at + GRACE).map(|_| name.clone())
        };
        for name in &Vec::from_iter(self.agents.iter_mut().filter_map(lapsed)) {
            self.publish_node_and_tasks(name);
        }
        if self.leader_last_seen.is_some_and(|at| now > at + 4 * LEADER_CHECK_INTERVAL) {
            self.invalidate();
        }
    }

    /// Records that the leader has just responded, and tells the agents, which renew their lease.
    pub fn confirm_leader(&mut self, now: Instant) {
        if self.leader_last_seen.replace(now).is_none() {
            self.leader_since = now;
        }
        self.table.confirm();
    }

    /// Marks the view as possibly out of date, and ends all watches so that agents try another manager.
    pub fn invalidate(&mut self) {
        self.leader_last_seen = None;
        self.table.end_subscriptions();
    }

    /// Permanently empties the ledger, so that it refuses every call for lack of a current view.
    pub fn close(&mut self) {
        *self = Self::new(self.leader_since);
    }

    /// Returns a snapshot, and a subscription to all later updates.
    pub fn subscribe(&self, node: &NodeName, now: Instant) -> Result<(EncodedUpdate, Subscription), Refusal> {
        self.check_member(node)?;
        let is_awaited = |name: &NodeName| {
            self.nodes.get(name).is_some_and(|node| !node.is_down()) && self.present(name).is_none()
        };
        if self.leader_last_seen.is_none() {
            Err(Refusal::Failed("the manager has no current view of the Swarm".into()))
        } else if now < self.leader_since + WARM_UP
            && self.claims.keys().any(|owner| owner != node && is_awaited(owner))
        {
            Err(Refusal::Failed("the manager's agent is starting".into()))
        } else {
            Ok(self.table.subscribe())
        }
    }

    pub fn check_member(&self, node: &NodeName) -> Result<(), Refusal> {
        match self.nodes.contains_key(node) {
            true => Ok(()),
            false if self.leader_last_seen.is_none() => {
                Err(Refusal::Failed("the manager has no current view of the Swarm".into()))
            }
            false => Err(Refusal::Removed),
        }
    }

    fn set_service(&mut self, id: Id, service: Option<ServiceRecord>) {
        self.table.put(Key::Service(id.clone()), service.as_ref());
        let before = self.services.remove(&id);
        let Some(service) = service else { return };
        if let Some(before) = before.filter(|before| before.ports != service.ports) {
            let service_tasks =
                self.tasks.iter().filter(|(_, task)| task.service == id).map(|(id, _)| id.clone());
            for task in Vec::from_iter(service_tasks) {
                self.former_ports.entry(task.clone()).or_insert_with(|| before.ports.clone());
                self.publish_task(task);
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
        self.publish_task(id);
    }

    /// The node's last heartbeat, if its agent is serving.
    fn present(&self, node: &NodeName) -> Option<&NodeHeartbeat> {
        self.agents.get(node).filter(|agent| agent.last_served.is_some()).map(|agent| &agent.heartbeat)
    }

    fn publish_node_and_tasks(&mut self, node: &NodeName) {
        self.publish_node(node);
        self.publish_tasks_on(node);
        self.table.commit();
    }

    /// Publishes a node's record. Whether a node is a peer depends only on Swarm's store, not on heartbeats.
    /// Otherwise, if some agents could not reach a manager, that manager's watchers would drop their packets.
    fn publish_node(&mut self, name: &NodeName) {
        let heartbeat = self.agents.get(name).map(|agent| &agent.heartbeat);
        let record = self.nodes.get(name).map(|node| {
            let overlay_node = self.claims.get(name).and_then(|claim| {
                let Announced { underlay: Underlay { address, mtu, .. }, encryption } = claim.announced?;
                let subnets = vec![claim.subnet];
                let aliases = heartbeat.map(|heartbeat| heartbeat.aliases.clone()).unwrap_or_default();
                Some(selvedge_model::Node {
                    aliases,
                    encryption,
                    ..selvedge_model::Node::new(node.created_at, subnets, address, mtu)
                })
            });
            NodeRecord {
                hostname: node.description.hostname.clone(),
                manager: node.manager_status.as_ref().and_then(|status| status.host()),
                is_present: overlay_node.is_some() && self.present(name).is_some(),
                node: overlay_node,
                firewall_conflicts: heartbeat
                    .map(|heartbeat| heartbeat.firewall_conflicts.clone())
                    .unwrap_or_default(),
            }
        });
        self.table.put(Key::Node(name.clone()), record);
    }

    fn publish_tasks_on(&mut self, node: &NodeName) {
        for id in self.tasks_on.get(node).cloned().into_iter().flatten() {
            self.publish_task(id);
        }
    }

    fn publish_task(&mut self, id: Id) {
        let record = self.tasks.get(&id).and_then(|task| {
            let report = match self.present(&task.node) {
                // The node's agent knows best whether a container is alive, and lists a task only when its kernel is
                // ready for it.
                Some(heartbeat) => heartbeat.tasks.get(&id)?.clone(),
                // Swarm keeps reporting a lost node's tasks as running for a day.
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
        let mut ledger = Ledger::new(Instant::now());
        let [one, other] = ["one", "other"].map(NodeName::new);
        let underlay = Underlay { address: [192, 0, 2, 1].into(), mtu: 1500, direct: None };
        let serving = NodeHeartbeat {
            underlay,
            aliases: Vec::new(),
            encryption: None,
            is_serving: true,
            is_resuming: false,
            tasks: BTreeMap::new(),
            firewall_conflicts: Vec::new(),
        };
        let late = Instant::now() + 10 * WARM_UP;
        assert!(ledger.handle_heartbeat(other.clone(), serving.clone(), late).is_err());

        let subnet: selvedge_model::Subnet = "10.32.0.0/24".parse().unwrap();
        let swarm = json!({ "range": subnet, "port": 4789, "ingress_is_encrypted": false, "defaults": {} });
        let node = |id| from_value(json!({ "ID": id, "CreatedAt": "2026-01-01T00:00:00Z" })).unwrap();
        let claims = [(other.clone(), Claim::of(subnet))].into();
        ledger.set_members(from_value(swarm).unwrap(), vec![node(&one), node(&other)], claims);
        for now in [late, late + 2 * GRACE] {
            // In the second round the ledger has lost both the leader and the agent, and regains the leader first.
            ledger.expire(now);
            ledger.confirm_leader(now);
            assert!(ledger.subscribe(&one, now).is_err());
            ledger.confirm_leader(now + LEADER_CHECK_INTERVAL);
            assert!(ledger.subscribe(&one, now + WARM_UP).is_ok());
            ledger.handle_heartbeat(other.clone(), serving.clone(), now).unwrap();
            assert!(ledger.subscribe(&one, now).is_ok());
        }
    }
}
