//! Divides a fixed number of slots between clients, with max-min fairness.
//!
//! One client may use all slots while nobody else wants any. When they are all taken, the client that holds the most
//! has one revoked to make room. A revoked slot counts until it is dropped, so the capacity is never exceeded.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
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
/// How often [`Slots::admit`] looks again for a slot that it may revoke.
const RETRY: Duration = Duration::from_millis(25);

/// `K` identifies a client. Clones share the same slots.
#[derive(Clone)]
pub struct Slots<K>(Arc<Mutex<State<K>>>);

struct State<K> {
    capacity: usize,
    /// Includes the revoked slots.
    used: usize,
    /// Slots that were revoked and are not dropped yet.
    revoked: usize,
    waiting: usize,
    /// Ids grow, so a lower id is an older slot.
    next_id: u64,
    /// Only clients that hold a slot or wait for one.
    clients: HashMap<K, Client>,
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
        let (used, revoked, waiting, next_id, clients) = Default::default();
        Self(Arc::new(Mutex::new(State {
            capacity: capacity.max(1),
            used,
            revoked,
            waiting,
            next_id,
            clients,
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
        let (sender, signal) = watch::channel(false);
        let mut state = self.state();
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
    /// Gives a free slot to `newcomer`, or else to the waiting client that holds the fewest. Nobody waits while a slot
    /// is free, so a newcomer that finds one passes nobody.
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

    fn release(&mut self, key: &K, id: u64) {
        let (mut was_waiting, mut was_held) = (false, false);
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
        let mut signal = self.0.signal.clone();
        let revoked = async { while signal.changed().await.is_ok() {} };
        tokio::select! {
            biased;
            result = work => Some(result),
            () = revoked => None,
        }
    }

    /// Protects the slot while a request is carried out that must not be cut short. Returns None if the slot is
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
mod tests {
    use std::future::pending;

    use tokio::task::{JoinHandle, yield_now};

    use super::*;

    /// The task ends when the slot is revoked.
    fn hold(slot: Slot<&'static str>) -> JoinHandle<Option<()>> {
        tokio::spawn(async move { slot.run(pending()).await })
    }

    async fn revoked(holders: &[JoinHandle<Option<()>>]) -> Vec<usize> {
        yield_now().await;
        (0..holders.len()).filter(|&index| holders[index].is_finished()).collect()
    }

    async fn has_to_wait<T>(slot: impl Future<Output = T>) -> bool {
        timeout(2 * RETRY, slot).await.is_err()
    }

    #[tokio::test]
    async fn an_arrival_displaces_the_oldest_slot_of_the_heaviest_client() {
        let (slots, mut holders) = (Slots::new(4), Vec::new());
        for client in ["light", "heavy", "heavy", "heavy", "new"] {
            holders.push(hold(slots.admit(client).await));
        }
        assert_eq!(revoked(&holders).await, [1]);
        for _ in 0..20 {
            holders.push(hold(slots.admit("heavy").await));
        }
        let revoked = revoked(&holders).await;
        assert!(revoked.len() == holders.len() - 4 && !revoked.contains(&0) && !revoked.contains(&4));
    }

    #[tokio::test]
    async fn a_clients_only_slot_lasts_for_the_grace_period() {
        let (slots, start) = (Slots::new(1), Instant::now());
        let first = hold(slots.admit("first").await);
        slots.admit("second").await;
        assert!(start.elapsed() >= GRACE && first.await.unwrap().is_none());
    }

    #[tokio::test]
    async fn a_busy_slot_is_not_revoked() {
        let slots = Slots::new(1);
        let slot = slots.admit("client").await;
        let (busy, _holder) = (slot.busy().unwrap(), hold(slot));
        assert!(has_to_wait(slots.admit("client")).await);
        drop(busy);
        slots.admit("client").await;
    }

    #[tokio::test]
    async fn work_waits_behind_its_own_client_and_no_other() {
        let (slots, mut holders) = (Slots::new(4), Vec::new());
        for _ in 0..4 {
            holders.push(hold(slots.acquire("heavy").await));
        }
        assert!(has_to_wait(slots.acquire("heavy")).await);
        let light = [slots.acquire("light").await, slots.acquire("light").await];
        assert_eq!(revoked(&holders).await, [2, 3]);
        assert!(has_to_wait(slots.acquire("light")).await);

        drop(light);
        for holder in holders {
            holder.abort();
            _ = holder.await;
        }
        let state = slots.state();
        assert_eq!((state.used, state.revoked, state.waiting, state.clients.len()), (0, 0, 0, 0));
    }

    #[tokio::test]
    async fn a_freed_slot_goes_to_the_client_that_holds_the_fewest() {
        let slots = Slots::new(2);
        let (_kept, freed) = (slots.acquire("early").await, slots.acquire("other").await);
        let (early, late) = (slots.enqueue("early"), slots.enqueue("late"));
        drop(freed);
        assert!(late.is_granted() && !early.is_granted());
    }
}
