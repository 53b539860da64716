//! Divides a fixed number of slots between clients, with max-min fairness.
//!
//! One client may use all slots while nobody else wants any. When they are all taken, the client that holds the most
//! has one revoked to make room. There are three ways to ask for a slot:
//!
//! | method | is for | when no slot is free |
//! |---|---|---|
//! | [`Slots::admit`] | short requests | revokes an idle slot, even the client's own, and waits for its release |
//! | [`Slots::try_admit`] | connections whose clients retry | revokes a slot if that is fair, and otherwise refuses |
//! | [`Slots::acquire`] | work that can wait | queues behind the client's earlier work |
//!
//! A revoked slot counts until it is dropped, so the capacity is never exceeded.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
    fmt::Display,
    hash::Hash,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

/// A client's only idle slot is not revoked before it is this old, so that the client has time to send its request.
const GRACE: Duration = Duration::from_millis(250);
/// How often [`Slots::admit`] checks again for a slot that it may revoke.
const RETRY: Duration = Duration::from_millis(25);
/// A short-lived connection of this age has had enough time for a TLS handshake or a request.
const SHORT_LIVED_GRACE: Duration = Duration::from_secs(3);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// Bounds the memory that [`Slots::prefer`] uses. It is four addresses for each node of the largest cluster.
const MAX_PREFERRED: usize = 20_000;

/// The limits that [`Slots::try_admit`] enforces. They may differ from one call to the next.
#[derive(Clone, Copy)]
pub struct Limits {
    /// Completes "connections …" in the warning that is logged when a limit is reached.
    pub description: &'static str,
    pub lifetime: Lifetime,
    /// The number of slots that all clients together may hold, not counting revoked ones.
    pub total: usize,
    pub per_client: usize,
}

/// How long connections are expected to last, which decides whose slot [`Slots::try_admit`] may revoke.
#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    /// Any connection makes way for a client that has none, and an old connection makes way for any client.
    Short,
    /// A client never loses its only connection.
    Long,
}

/// `K` identifies a client. Clones share the same slots.
#[derive(Clone)]
pub struct Slots<K>(Arc<Mutex<State<K>>>);

struct State<K> {
    capacity: usize,
    /// The number of granted slots that are not dropped yet, including revoked ones.
    used: usize,
    /// Slots that were revoked and are not dropped yet.
    revoked: usize,
    waiting: usize,
    /// Ids grow, so a lower id is an older slot.
    next_id: u64,
    /// Only clients that hold a slot or wait for one.
    clients: HashMap<K, Client>,
    /// See [`Slots::prefer`].
    preferred: HashSet<K>,
    last_warning: Option<Instant>,
}

#[derive(Default)]
struct Client {
    waiting: BTreeMap<u64, Signal>,
    idle: BTreeMap<u64, (Instant, Signal)>,
    busy: BTreeMap<u64, (Instant, Signal)>,
}

/// Sending `true` grants a slot, and dropping the sender revokes it.
type Signal = watch::Sender<bool>;

/// One unit of the capacity. It is released when its last clone is dropped.
#[derive(Clone)]
pub struct Slot<K: Clone + Eq + Hash>(Arc<Ticket<K>>);

struct Ticket<K: Clone + Eq + Hash> {
    slots: Slots<K>,
    client: K,
    id: u64,
    signal: watch::Receiver<bool>,
}

/// Keeps a slot from being revoked or released while it exists.
pub struct Busy<K: Clone + Eq + Hash>(Slot<K>);

impl<K: Clone + Eq + Hash> Slots<K> {
    pub fn new(capacity: usize) -> Self {
        Self(Arc::new(Mutex::new(State {
            capacity: capacity.max(1),
            used: 0,
            revoked: 0,
            waiting: 0,
            next_id: 0,
            clients: HashMap::new(),
            preferred: HashSet::new(),
            last_warning: None,
        })))
    }

    /// Returns a slot for something that has already arrived, such as a connection. If none is free, it revokes the
    /// oldest idle slot of the client that has the most, which may be the same client. So idle connections keep
    /// nobody out. It waits only while every slot is [busy](Slot::busy), or is the one new slot of its client.
    pub async fn admit(&self, client: K) -> Slot<K> {
        let slot = self.enqueue(client);
        while !slot.is_granted() {
            self.state().revoke_oldest(&slot.0.client);
            _ = timeout(RETRY, slot.granted()).await;
        }
        slot
    }

    /// Returns a slot at once, or None if the connection must be refused.
    ///
    /// A client never displaces its own recent connections. Otherwise many nodes behind one address would keep
    /// interrupting each other's handshakes, and none would get through.
    pub fn try_admit(&self, client: K, limits: Limits) -> Option<Slot<K>>
    where
        K: Display,
    {
        let mut state = self.state();
        let held = state.clients.get(&client).map_or(0, Client::held);
        let is_full = state.held() >= limits.total;
        if is_full || held >= limits.per_client {
            state.warn_of_limit(limits.description);
            if !is_full || !state.make_room(held, limits.lifetime) {
                return None;
            }
        }
        Some(self.enqueue_locked(state, client)).filter(Slot::is_granted)
    }

    /// Makes [`try_admit`](Self::try_admit) revoke this client's slots last, among clients that hold equally many.
    /// This protects a known address from a flood that has one connection from each of many addresses.
    pub fn prefer(&self, client: K) {
        let preferred = &mut self.state().preferred;
        if preferred.len() >= MAX_PREFERRED {
            preferred.clear();
        }
        preferred.insert(client);
    }

    /// The number of slots that are held and not revoked.
    pub fn held(&self) -> usize {
        self.state().held()
    }

    /// Returns a slot for work that can wait. If none is free, it waits behind the client's earlier work. A client
    /// with less than its fair share revokes the newest slot of the one that has the most, which loses the least work.
    pub async fn acquire(&self, client: K) -> Slot<K> {
        let slot = self.enqueue(client);
        if !slot.is_granted() {
            self.state().revoke_newest(&slot.0.client);
            slot.granted().await;
        }
        slot
    }

    /// Whether no slot is held.
    pub fn is_unused(&self) -> bool {
        self.state().used == 0
    }

    fn enqueue(&self, client: K) -> Slot<K> {
        self.enqueue_locked(self.state(), client)
    }

    fn enqueue_locked(&self, mut state: MutexGuard<'_, State<K>>, client: K) -> Slot<K> {
        let (sender, signal) = watch::channel(false);
        let id = state.next_id;
        state.next_id += 1;
        state.waiting += 1;
        state.clients.entry(client.clone()).or_default().waiting.insert(id, sender);
        state.grant(Some(&client));
        Slot(Arc::new(Ticket { slots: self.clone(), client, id, signal }))
    }

    fn state(&self) -> MutexGuard<'_, State<K>> {
        self.0.lock().expect("a panic ends the process")
    }
}

impl Client {
    fn held(&self) -> usize {
        self.idle.len() + self.busy.len()
    }
}

impl<K: Clone + Eq + Hash> State<K> {
    /// Gives a free slot to `newcomer`, or else to the waiting client that holds the fewest. Nobody waits while a
    /// slot is free, so a newcomer that finds a free slot does not jump the queue.
    fn grant(&mut self, newcomer: Option<&K>) {
        if self.used == self.capacity || self.waiting == 0 {
            return;
        }
        let next = match newcomer {
            Some(key) => self.clients.get_mut(key),
            None => (self.clients.values_mut())
                .filter(|client| !client.waiting.is_empty())
                .min_by_key(|client| (client.held(), client.waiting.keys().next().copied())),
        };
        if let Some(client) = next
            && let Some((id, signal)) = client.waiting.pop_first()
        {
            signal.send_replace(true);
            client.idle.insert(id, (Instant::now(), signal));
            self.waiting -= 1;
            self.used += 1;
        }
    }

    fn revoke_oldest(&mut self, newcomer: &K) {
        if self.revoked >= self.waiting {
            return;
        }
        let candidates = self.clients.iter_mut().filter_map(|(key, client)| {
            let (&oldest, &(since, _)) = client.idle.first_key_value()?;
            let count = client.idle.len() + usize::from(key == newcomer);
            (count > 1 || since.elapsed() >= GRACE).then_some(((count, Reverse(oldest)), client))
        });
        if let Some((_, heaviest)) = candidates.max_by_key(|(rank, _)| *rank) {
            heaviest.idle.pop_first();
            self.revoked += 1;
        }
    }

    fn revoke_newest(&mut self, newcomer: &K) {
        let wanted = self.clients.get(newcomer).map_or(0, |client| client.held() + client.waiting.len());
        let candidates = self.clients.values_mut().filter(|client| !client.idle.is_empty());
        if let Some(heaviest) = candidates.max_by_key(|client| client.held())
            && heaviest.held() > wanted
        {
            heaviest.idle.pop_last();
            self.revoked += 1;
        }
    }

    /// Revokes a slot in favour of a client that already holds `held`. Returns false if no revocation would be fair.
    fn make_room(&mut self, held: usize, lifetime: Lifetime) -> bool {
        let victim = self.victim(held, lifetime).cloned();
        let Some(client) = victim.and_then(|key| self.clients.get_mut(&key)) else { return false };
        client.idle.pop_first();
        self.revoked += 1;
        true
    }

    /// The client that must give up its oldest idle slot to a client that already holds `held`.
    fn victim(&self, held: usize, lifetime: Lifetime) -> Option<&K> {
        let oldest_slots = self.clients.iter().filter_map(|(key, client)| {
            let (&id, &(since, _)) = client.idle.first_key_value()?;
            Some((key, client.held(), id, since))
        });
        let (heaviest, most, ..) = oldest_slots
            .clone()
            .max_by_key(|&(key, count, id, _)| (count, !self.preferred.contains(key), Reverse(id)))?;
        let is_short_lived = lifetime == Lifetime::Short;
        if most >= held + 2 || (is_short_lived && held == 0) {
            return Some(heaviest);
        }
        let (oldest, _, _, since) = oldest_slots.min_by_key(|&(_, _, id, _)| id)?;
        (is_short_lived && since.elapsed() >= SHORT_LIVED_GRACE).then_some(oldest)
    }

    fn held(&self) -> usize {
        self.used - self.revoked
    }

    fn warn_of_limit(&mut self, description: &str)
    where
        K: Display,
    {
        if self.last_warning.is_some_and(|last| last.elapsed() < WARNING_INTERVAL) {
            return;
        }
        self.last_warning = Some(Instant::now());
        if let Some((key, client)) = self.clients.iter().max_by_key(|(_, client)| client.held()) {
            tracing::warn!(
                "closing some of the {} connections {description}, of which {key} has {}; \
                 a low limit on open files makes this happen sooner",
                self.held(),
                client.held()
            );
        }
    }

    fn release(&mut self, key: &K, id: u64) {
        let mut was_waiting = false;
        let mut was_held = false;
        if let Some(client) = self.clients.get_mut(key) {
            was_waiting = client.waiting.remove(&id).is_some();
            was_held = client.idle.remove(&id).is_some();
            if client.held() + client.waiting.len() == 0 {
                self.clients.remove(key);
            }
        }
        if was_waiting {
            self.waiting -= 1;
        } else {
            self.used -= 1;
            self.revoked -= usize::from(!was_held);
            self.grant(None);
        }
    }
}

impl<K: Clone + Eq + Hash> Slot<K> {
    pub fn client(&self) -> &K {
        &self.0.client
    }

    /// Runs `work` until it ends. Returns None, and drops `work`, if the slot is revoked first.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            result = work => Some(result),
            () = self.revoked() => None,
        }
    }

    /// Completes when the slot is revoked.
    pub async fn revoked(&self) {
        let mut signal = self.0.signal.clone();
        while signal.changed().await.is_ok() {}
    }

    /// Protects the slot from revocation during a request that must not be interrupted. Returns None if the slot is
    /// already revoked or busy.
    pub fn busy(&self) -> Option<Busy<K>> {
        let mut state = self.0.slots.state();
        let client = state.clients.get_mut(&self.0.client)?;
        client.busy.insert(self.0.id, client.idle.remove(&self.0.id)?);
        Some(Busy(self.clone()))
    }

    fn is_granted(&self) -> bool {
        *self.0.signal.borrow()
    }

    async fn granted(&self) {
        _ = self.0.signal.clone().wait_for(|&is_granted| is_granted).await;
    }
}

impl<K: Clone + Eq + Hash> Drop for Busy<K> {
    fn drop(&mut self) {
        let ticket = &self.0.0;
        if let Some(client) = ticket.slots.state().clients.get_mut(&ticket.client) {
            client.idle.extend(client.busy.remove_entry(&ticket.id));
        }
    }
}

impl<K: Clone + Eq + Hash> Drop for Ticket<K> {
    fn drop(&mut self) {
        self.slots.state().release(&self.client, self.id);
    }
}

#[cfg(test)]
mod tests;
