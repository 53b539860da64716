//! A bounded set of connections that is shared fairly among clients.
//!
//! One client may use all of it while nobody else needs it. When it is full, the client with the most connections
//! loses its oldest. A client never displaces its own recent connections: many nodes behind one address would then keep
//! interrupting each other, and none would get through.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
    fmt::Display,
    hash::Hash,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

/// A connection of this age has had time for a handshake or a join.
const GRACE: Duration = Duration::from_secs(3);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
const MOST_FAVOURED: usize = 4 * selvedge_model::limits::NODES;

pub struct Pool<Client>(Arc<Mutex<State<Client>>>);

/// How a pool treats its connections when it is full.
#[derive(Clone, Copy, PartialEq)]
pub enum Tenure {
    /// They have a short task. Any of them makes way for a client that has none, and an old one for any client.
    Transient,
    /// They are meant to last. A client's only connection is never taken from it.
    Lasting,
}

struct State<Client> {
    /// Completes "connections …" in the log.
    description: &'static str,
    tenure: Tenure,
    /// No client is listed without a connection. Numbers rise, so each client's first is its oldest.
    clients: HashMap<Client, BTreeMap<u64, Entry>>,
    favoured: HashSet<Client>,
    len: usize,
    next_number: u64,
    last_warning: Option<Instant>,
}

struct Entry {
    admitted: Instant,
    /// Dropping it tells the connection to close.
    _eviction: oneshot::Sender<()>,
}

/// A connection's place in a pool, which is freed when this is dropped.
pub struct Slot<Client: Copy + Eq + Hash> {
    pool: Pool<Client>,
    client: Client,
    number: u64,
    eviction: oneshot::Receiver<()>,
}

impl<Client: Copy + Eq + Hash> Pool<Client> {
    pub fn new(description: &'static str, tenure: Tenure) -> Self {
        let (clients, favoured) = Default::default();
        let state =
            State { description, tenure, clients, favoured, len: 0, next_number: 0, last_warning: None };
        Self(Arc::new(Mutex::new(state)))
    }

    fn lock(&self) -> MutexGuard<'_, State<Client>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn len(&self) -> usize {
        self.lock().len
    }

    /// Of clients with equally many connections, this one loses its own last. That keeps a member's address safe
    /// from a flood that has one connection from each of many addresses.
    pub fn favour(&self, client: Client) {
        let favoured = &mut self.lock().favoured;
        if favoured.len() >= MOST_FAVOURED {
            favoured.clear();
        }
        favoured.insert(client);
    }

    /// None if the connection must be refused. The pool has room for `capacity`, and for `per_client` of one client.
    pub fn admit(&self, client: Client, capacity: usize, per_client: usize) -> Option<Slot<Client>>
    where
        Client: Display,
    {
        let mut state = self.lock();
        let held = state.clients.get(&client).map_or(0, BTreeMap::len);
        if state.len >= capacity || held >= per_client {
            state.warn();
            let (victim, number) = state.victim(held).filter(|_| state.len >= capacity)?;
            state.remove(victim, number);
        }
        let (number, (sender, eviction)) = (state.next_number, oneshot::channel());
        let entry = Entry { admitted: Instant::now(), _eviction: sender };
        state.clients.entry(client).or_default().insert(number, entry);
        state.next_number += 1;
        state.len += 1;
        Some(Slot { pool: Self(self.0.clone()), client, number, eviction })
    }
}

impl<Client: Copy + Eq + Hash> State<Client> {
    /// The connection that makes way for one of a client that has `held` already.
    fn victim(&self, held: usize) -> Option<(Client, u64)> {
        let oldest_of_each = || {
            self.clients.iter().filter_map(|(&client, entries)| {
                let (&number, entry) = entries.first_key_value()?;
                Some((client, number, entries.len(), entry.admitted))
            })
        };
        let (client, number, most, _) = oldest_of_each().max_by_key(|&(client, number, count, _)| {
            (count, !self.favoured.contains(&client), Reverse(number))
        })?;
        let is_transient = self.tenure == Tenure::Transient;
        if most >= held + 2 || (is_transient && held == 0) {
            return Some((client, number));
        }
        let (client, number, _, admitted) = oldest_of_each().min_by_key(|&(_, number, ..)| number)?;
        (is_transient && admitted.elapsed() >= GRACE).then_some((client, number))
    }

    fn remove(&mut self, client: Client, number: u64) {
        let Some(entries) = self.clients.get_mut(&client) else { return };
        if entries.remove(&number).is_some() {
            self.len -= 1;
        }
        if entries.is_empty() {
            self.clients.remove(&client);
        }
    }

    fn warn(&mut self)
    where
        Client: Display,
    {
        if self.last_warning.is_some_and(|last| last.elapsed() < WARNING_INTERVAL) {
            return;
        }
        self.last_warning = Some(Instant::now());
        if let Some((client, entries)) = self.clients.iter().max_by_key(|(_, entries)| entries.len()) {
            tracing::warn!(
                "closing some of the {} connections {}, of which {client} has {}; \
                 a low limit on open files makes this happen sooner",
                self.len,
                self.description,
                entries.len()
            );
        }
    }
}

impl<Client: Copy + Eq + Hash> Slot<Client> {
    /// Completes when the place has been given to another connection.
    pub async fn evicted(mut self) {
        _ = (&mut self.eviction).await;
    }
}

impl<Client: Copy + Eq + Hash> Drop for Slot<Client> {
    fn drop(&mut self) {
        self.pool.lock().remove(self.client, self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: usize = 8;

    fn admit(pool: &Pool<u32>, client: u32) -> Option<Slot<u32>> {
        pool.admit(client, CAPACITY, CAPACITY)
    }

    fn let_grace_pass(pool: &Pool<u32>) {
        for entry in pool.lock().clients.values_mut().flat_map(BTreeMap::values_mut) {
            entry.admitted -= GRACE;
        }
    }

    fn is_evicted(slot: &mut Slot<u32>) -> bool {
        slot.eviction.try_recv() == Err(oneshot::error::TryRecvError::Closed)
    }

    #[test]
    fn one_client_can_fill_a_pool_until_another_needs_its_half() {
        let pool = Pool::new("", Tenure::Transient);
        let mut first = Vec::from_iter((0..100).filter_map(|_| admit(&pool, 1)));
        assert_eq!(first.len(), CAPACITY);
        assert!(!first.iter_mut().any(is_evicted), "a client does not interrupt itself");

        let mut second = Vec::from_iter((0..100).filter_map(|_| admit(&pool, 2)));
        assert_eq!(second.len(), CAPACITY / 2);
        assert_eq!(Vec::from_iter(first.iter_mut().map(is_evicted)), [[true; 4], [false; 4]].concat());

        let_grace_pass(&pool);
        assert!(admit(&pool, 2).is_some() && is_evicted(&mut first[4]));
        assert!(!second.iter_mut().any(is_evicted));
        drop((first, second));
        assert!(pool.len() == 0 && pool.lock().clients.is_empty());
    }

    #[test]
    fn a_flood_from_many_addresses_spares_a_favoured_one() {
        let pool = Pool::new("", Tenure::Transient);
        pool.favour(0);
        let mut slots = Vec::from_iter((0..1000).map(|client| admit(&pool, client).unwrap()));
        assert_eq!(pool.len(), CAPACITY);
        assert!(!is_evicted(&mut slots[0]) && is_evicted(&mut slots[1]));
    }

    #[test]
    fn a_member_keeps_its_only_connection_and_gets_no_more_than_its_share() {
        let pool = Pool::new("", Tenure::Lasting);
        let mut greedy = Vec::from_iter((0..100).filter_map(|_| pool.admit(0, CAPACITY, 3)));
        assert_eq!(greedy.len(), 3);
        let_grace_pass(&pool);
        let mut others = Vec::from_iter((1..100).filter_map(|client| pool.admit(client, CAPACITY, 3)));
        assert_eq!(others.len(), CAPACITY - 1);
        assert!(!others.iter_mut().any(is_evicted) && !is_evicted(&mut greedy[2]));
    }
}
