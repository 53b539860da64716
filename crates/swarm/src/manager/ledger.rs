//! What a manager knows, from Swarm and from the agents, and the records that follow from it. No I/O.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use prost::Message;
use selvedge_model::{NodeName, Subnet, limits};
use selvedge_protocol::{
    Position, Record, Update,
    call::{Attendance, Refusal},
    random,
};
use serde::Serialize;
use tokio::sync::broadcast;

use super::{GRACE, HEARTBEAT};
use crate::{
    objects::{Node, Service, Task, host},
    records::{Id, Key, NodeRecord, SwarmRecord, TaskRecord},
};

/// How long a new ledger waits for agents that it has not heard from, before it says that they are absent.
const WARM_UP: Duration = Duration::from_secs(4);
/// A watcher that falls further behind than this is hung up on, and comes back for a snapshot.
const FEED_LENGTH: usize = 1024;

pub struct Ledger {
    nodes: HashMap<NodeName, Node>,
    subnets: HashMap<NodeName, Subnet>,
    callers: HashMap<NodeName, Caller>,
    /// Those that Swarm says are running.
    tasks: HashMap<Id, TaskRecord>,
    tasks_on: HashMap<NodeName, HashSet<Id>>,

    records: BTreeMap<String, Bytes>,
    uncommitted: Vec<Record>,
    position: Position,
    /// Encoded updates. Dropping it hangs up on every watcher.
    feed: broadcast::Sender<Bytes>,
    opened: Instant,
    /// When the leader was last heard, if nothing has gone wrong since.
    beaten: Option<Instant>,
}

struct Caller {
    /// The last in which it served, or its first.
    attendance: Attendance,
    /// None once that is [too long ago](GRACE).
    served: Option<Instant>,
}

impl Ledger {
    pub fn new(now: Instant) -> Self {
        let (nodes, subnets, callers, tasks, tasks_on, records, uncommitted) = Default::default();
        let position = Position { store: 0, run: u64::from_ne_bytes(random()), revision: 0 };
        let feed = broadcast::Sender::new(FEED_LENGTH);
        Self {
            nodes,
            subnets,
            callers,
            tasks,
            tasks_on,
            records,
            uncommitted,
            position,
            feed,
            opened: now,
            beaten: None,
        }
    }

    /// Of the services and of the tasks that it has.
    pub fn ids(&self) -> (Vec<Id>, Vec<Id>) {
        let service = |key: &String| if let Key::Service(id) = Key::parse(key)? { Some(id) } else { None };
        (self.records.keys().filter_map(service).collect(), self.tasks.keys().cloned().collect())
    }

    /// The members whose agents have called, in an order on which all managers agree.
    pub fn callers(&self) -> Vec<NodeName> {
        let mut callers = Vec::from_iter(self.callers.keys().cloned());
        callers.sort();
        callers
    }

    pub fn set_members(&mut self, swarm: SwarmRecord, nodes: Vec<Node>, subnets: HashMap<NodeName, Subnet>) {
        self.put(Key::Swarm, Some(swarm));
        let before = std::mem::replace(
            &mut self.nodes,
            nodes.into_iter().map(|node| (node.id.clone(), node)).collect(),
        );
        self.subnets = subnets;
        let Self { callers, nodes, .. } = self;
        callers.retain(|name, _| nodes.contains_key(name));
        let names: HashSet<_> = before.into_keys().chain(self.nodes.keys().cloned()).collect();
        names.into_iter().for_each(|name| self.write_node(&name));
    }

    /// Those that were `asked` for and not `found` are gone.
    pub fn set_services(&mut self, asked: Vec<Id>, found: Vec<Service>) {
        let ids: HashSet<_> = found.iter().map(|service| service.id.clone()).collect();
        asked
            .into_iter()
            .filter(|id| !ids.contains(id))
            .for_each(|id| self.put(Key::Service(id), None::<()>));
        found
            .into_iter()
            .for_each(|service| self.put(Key::Service(service.id.clone()), Some(service.record())));
    }

    /// The same.
    pub fn set_tasks(&mut self, asked: Vec<Id>, found: Vec<Task>) {
        let mut tasks: HashMap<_, _> = asked.into_iter().map(|id| (id, None)).collect();
        tasks.extend(found.into_iter().map(|task| (task.id.clone(), record_of(task))));
        for (id, task) in tasks {
            if let Some(old) = self.tasks.remove(&id)
                && self.tasks_on.get_mut(&old.node).is_some_and(|ids| ids.remove(&id) && ids.is_empty())
            {
                self.tasks_on.remove(&old.node);
            }
            if let Some(task) = task {
                self.tasks_on.entry(task.node.clone()).or_default().insert(id.clone());
                self.tasks.insert(id.clone(), task);
            }
            self.write_task(id);
        }
    }

    /// Tells whether the node has yet to get a subnet.
    pub fn attend(
        &mut self,
        node: NodeName,
        mut attendance: Attendance,
        now: Instant,
    ) -> Result<bool, Refusal> {
        self.check_member(&node)?;
        attendance.aliases.truncate(limits::ALIASES);
        let served = attendance.is_serving.then_some(now);
        let before = self.callers.get(&node);
        // An agent that is starting does not serve yet, but its kernel still does.
        if attendance.is_serving || before.is_none_or(|caller| caller.served.is_none()) {
            let is_news = before
                .is_none_or(|it| it.attendance != attendance || it.served.is_some() != served.is_some());
            self.callers.insert(node.clone(), Caller { attendance, served });
            if is_news {
                self.rewrite(&node);
            }
        }
        Ok(!self.subnets.contains_key(&node))
    }

    pub fn age(&mut self, now: Instant) {
        let lapsed = |(name, caller): (&NodeName, &mut Caller)| {
            caller.served.take_if(|at| now > *at + GRACE).map(|_| name.clone())
        };
        Vec::from_iter(self.callers.iter_mut().filter_map(lapsed)).iter().for_each(|name| self.rewrite(name));
        if self.beaten.is_some_and(|at| now > at + 4 * HEARTBEAT) {
            self.doubt();
        }
    }

    /// The leader was heard just now. Agents renew their lease on that.
    pub fn beat(&mut self, now: Instant) {
        self.beaten = Some(now);
        self.send(self.position.revision, Vec::new());
    }

    /// What it has may be out of date, so agents had better ask another manager.
    pub fn doubt(&mut self) {
        (self.beaten, self.feed) = (None, broadcast::Sender::new(FEED_LENGTH));
    }

    /// For good: it has no members from now on, and says that it cannot tell.
    pub fn close(&mut self) {
        *self = Self::new(self.opened);
    }

    /// A snapshot, and all that follows it.
    pub fn subscribe(
        &self,
        node: &NodeName,
        now: Instant,
    ) -> Result<(Bytes, broadcast::Receiver<Bytes>), Refusal> {
        self.check_member(node)?;
        let is_awaited = |name: &NodeName| {
            self.nodes.get(name).is_some_and(|node| node.status.state == "ready")
                && self.callers.get(name).is_none_or(|caller| caller.served.is_none())
        };
        let is_cold =
            now < self.opened + WARM_UP && self.subnets.keys().any(|name| name != node && is_awaited(name));
        if self.beaten.is_none() || is_cold {
            return Err(Refusal::Failed(
                if is_cold { "it is starting" } else { "it cannot read the Swarm" }.into(),
            ));
        }
        let record =
            |(key, value): (&String, &Bytes)| Record { key: key.clone(), value: Some(value.clone()) };
        let records = self.records.iter().map(record).collect();
        Ok((
            Update { position: Some(self.position), after: None, records }.encode_to_vec().into(),
            self.feed.subscribe(),
        ))
    }

    pub fn commit(&mut self) {
        if !self.uncommitted.is_empty() {
            let records = std::mem::take(&mut self.uncommitted);
            self.position.revision += 1;
            self.send(self.position.revision - 1, records);
        }
    }

    pub fn check_member(&self, node: &NodeName) -> Result<(), Refusal> {
        match self.nodes.contains_key(node) {
            true => Ok(()),
            false if self.beaten.is_none() => Err(Refusal::Failed("it cannot read the Swarm".into())),
            false => Err(Refusal::Removed),
        }
    }

    fn send(&self, after: u64, records: Vec<Record>) {
        _ = self.feed.send(
            Update { position: Some(self.position), after: Some(after), records }.encode_to_vec().into(),
        );
    }

    fn rewrite(&mut self, node: &NodeName) {
        self.write_node(node);
        self.tasks_on.get(node).cloned().into_iter().flatten().for_each(|id| self.write_task(id));
        self.commit();
    }

    fn write_node(&mut self, name: &NodeName) {
        let caller = self.callers.get(name);
        let record = self.nodes.get(name).map(|node| NodeRecord {
            hostname: node.description.hostname.clone(),
            manager: node.manager_status.as_ref().and_then(|status| status.host()),
            node: caller.zip(self.subnets.get(name)).map(|(Caller { attendance, .. }, &subnet)| {
                let (address, mtu) = (attendance.underlay.address, attendance.underlay.mtu);
                let aliases = attendance.aliases.clone();
                selvedge_model::Node {
                    aliases,
                    ..selvedge_model::Node::new(node.created_at, vec![subnet], address, mtu)
                }
            }),
            is_present: caller.is_some_and(|caller| caller.served.is_some())
                && self.subnets.contains_key(name),
            hazards: caller.map(|caller| caller.attendance.hazards.clone()).unwrap_or_default(),
        });
        self.put(Key::Node(name.clone()), record);
    }

    /// A node that has an agent knows best whether a container lives, and has its kernel ready for it.
    fn write_task(&mut self, id: Id) {
        let is_confirmed = |task: &&TaskRecord| {
            let present = self.callers.get(&task.node).filter(|caller| caller.served.is_some());
            present.is_none_or(|caller| caller.attendance.tasks.contains(&id))
        };
        let record = self.tasks.get(&id).filter(is_confirmed).cloned();
        self.put(Key::Task(id), record);
    }

    fn put(&mut self, key: Key, value: Option<impl Serialize>) {
        let (key, value) =
            (key.to_string(), value.and_then(|value| serde_json::to_vec(&value).ok()).map(Bytes::from));
        if self.records.get(&key) != value.as_ref() {
            match value.clone() {
                Some(value) => self.records.insert(key.clone(), value),
                None => self.records.remove(&key),
            };
            self.uncommitted.push(Record { key, value });
        }
    }
}

/// Swarm calls a task running only once it is healthy.
fn record_of(task: Task) -> Option<TaskRecord> {
    let others = task.networks_attachments.iter().filter(|attachment| !attachment.network.spec.ingress);
    let addresses = others.filter_map(|it| {
        Some((Arc::clone(&it.network.id), it.addresses.iter().find_map(|text| host(text))?))
    });
    Some(TaskRecord {
        service: task.service.clone().filter(|_| task.status.state == "running")?,
        node: task.node.clone()?,
        is_draining: !["running", "complete"].contains(&task.desired_state.as_str()),
        is_published: task.networks_attachments.iter().any(|attachment| attachment.network.spec.ingress),
        addresses: addresses.collect(),
    })
}
