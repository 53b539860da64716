//! Deletes the conntrack flows and affinity entries that a change has made [`stale`](crate::stale).
//!
//! Dumping conntrack takes milliseconds even when it is empty, so a separate thread does that, once for any number of
//! changes. Updates never wait for the thread. It skips the dump when TCP backends leave that have answered every SYN.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::{Arc, Condvar, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use selvedge_model::{Family, Frontend, Protocol, Subnet};
use selvedge_netlink::{
    conntrack::{Conntrack, Flow},
    nftables::{Batch, Data, Element, Nftables},
    route::Routing,
};
use selvedge_plan::{Delta, FrontendPlan, Local, Peer, Plan};

use crate::{
    event::{Event, Notify, Ticket},
    schema::{Set, backend_of, ip, take_frontend},
    stale::{AtRisk, StalenessCheck, at_risk},
};

/// How long an unanswered connection attempt is kept before it is deleted. A backend that has left the rotation may
/// still be alive and about to answer, and the client does not retransmit for a second.
const GRACE_PERIOD: Duration = Duration::from_millis(300);

/// Beyond this many backends, one dump costs less than reading their counters.
const MAX_LOST_BACKENDS: usize = 1000;

pub struct ConntrackGc {
    shared: Arc<Shared>,
    /// The work that the changes since the last request require.
    work: Work,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    requested: Condvar,
}

#[derive(Default)]
struct State {
    local: Option<Local>,
    /// Sorted.
    workloads: Vec<Subnet>,
    peer_addresses: HashSet<IpAddr>,
    /// Must never be older than the kernel's table, or a flow to a backend that has just joined would look stale.
    frontends: HashMap<Frontend, Arc<FrontendPlan>>,
    table: String,
    ticket: Ticket,
    work: Work,
    dumps: u64,
    is_dropped: bool,
}

#[derive(Default)]
struct Work {
    /// Whether any flow may be stale.
    flows: bool,
    /// The backends whose TCP flows may be.
    lost: HashSet<IpAddr>,
    affinity: bool,
    removed: HashSet<Frontend>,
}

impl Work {
    fn is_empty(&self) -> bool {
        !self.flows && self.lost.is_empty()
    }

    fn add(&mut self, other: Self) {
        self.flows |= other.flows;
        self.lost.extend(other.lost);
        self.affinity |= other.affinity;
        self.removed.extend(other.removed);
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }
}

impl ConntrackGc {
    /// Starts the thread. Also returns the netlink port of the socket with which the thread edits the table.
    pub fn start(notify: Notify) -> Result<(Self, u32)> {
        let shared = Arc::new(Shared::default());
        let mut worker = Worker {
            shared: shared.clone(),
            conntrack: Conntrack::open()?,
            nftables: Nftables::open()?,
            routing: Routing::open()?,
            own_addresses: HashSet::new(),
            attempts: Vec::new(),
            unsettled: HashSet::new(),
        };
        let port = worker.nftables.port()?;
        thread::Builder::new().name("conntrack-gc".into()).spawn(move || worker.run(&notify))?;
        Ok((Self { shared, work: Work::default() }, port))
    }

    /// Records a change to the plan. Call this before the change is written to the kernel.
    pub fn prepare(&mut self, plan: &Plan, local: &Local, delta: &Delta) {
        let mut state = self.shared.state();
        let is_new = delta.local || state.local.is_none();
        if is_new || (!delta.peers.is_empty() && local.network.workloads.is_empty()) {
            state.workloads = plan.workloads().collect();
            state.workloads.sort_unstable();
        }
        if is_new || !delta.peers.is_empty() {
            state.peer_addresses = plan.peers.values().flat_map(Peer::addresses).collect();
        }
        if is_new {
            state.local = Some(local.clone());
            state.frontends = plan.frontends.clone();
            return;
        }
        for frontend in &delta.frontends {
            let old = state.frontends.remove(frontend);
            let new = plan.frontends.get(frontend);
            state.frontends.extend(new.map(|new| (*frontend, new.clone())));
            match at_risk(old.as_deref(), new.map(|new| &**new)) {
                AtRisk::OfBackends(lost) if lost.is_empty() => continue,
                AtRisk::OfBackends(lost) if frontend.protocol == Protocol::Tcp => self.work.lost.extend(lost),
                _ => self.work.flows = true,
            }
            self.work.affinity |= old.iter().chain(new).any(|frontend_plan| frontend_plan.affinity.is_some());
            let was_served = old.is_some_and(|old| !old.foreign);
            let is_left = new.is_none_or(|new| new.foreign && was_served);
            self.work.removed.extend(is_left.then_some(frontend));
        }
    }

    /// How often the whole conntrack table has been read.
    pub fn dumps(&self) -> u64 {
        self.shared.state().dumps
    }

    pub fn invalidate_all(&mut self, removed: HashSet<Frontend>) {
        self.work.add(Work { flows: true, affinity: true, removed, ..Work::default() });
    }

    /// Starts the collection for the recorded changes, after they were written to `table`. Without a table, the work is
    /// kept for a later request.
    pub fn request(&mut self, table: Option<&str>) -> Ticket {
        let mut state = self.shared.state();
        if let Some(table) = table.filter(|_| !self.work.is_empty()) {
            table.clone_into(&mut state.table);
            state.work.add(std::mem::take(&mut self.work));
            state.ticket.0 += 1;
            self.shared.requested.notify_one();
        }
        state.ticket
    }
}

impl Drop for ConntrackGc {
    fn drop(&mut self) {
        self.shared.state().is_dropped = true;
        self.shared.requested.notify_one();
    }
}

struct Worker {
    shared: Arc<Shared>,
    conntrack: Conntrack,
    nftables: Nftables,
    routing: Routing,
    own_addresses: HashSet<IpAddr>,
    /// Stale connection attempts, with the end of their grace period, earliest first.
    attempts: Vec<(Instant, HashSet<Frontend>, Vec<Flow>)>,
    /// The backends that had an unanswered or reset flow in the last dump. A new table's counters know nothing of those.
    unsettled: HashSet<IpAddr>,
}

impl Worker {
    fn run(&mut self, notify: &Notify) {
        while let Some((ticket, work)) = self.wait() {
            let started = Instant::now();
            match self.end_attempts().and_then(|()| self.collect_stale(&work)) {
                Ok(()) if !work.is_empty() => notify(Event::Collected(ticket)),
                Ok(()) => {}
                Err(error) => {
                    tracing::error!("cannot clear stale flows, and will try again: {error:#}");
                    self.shared.state().work.add(work);
                    thread::sleep(Duration::from_secs(1));
                }
            }
            // However fast changes come, collection takes at most a third of a core.
            thread::sleep(2 * started.elapsed());
        }
    }

    /// Waits for a request, or for an attempt's grace period to end. Returns None after the [`ConntrackGc`] is dropped.
    fn wait(&self) -> Option<(Ticket, Work)> {
        let timeout = self
            .attempts
            .first()
            .map_or(Duration::MAX, |(due, ..)| due.saturating_duration_since(Instant::now()));
        let waited = self.shared.requested.wait_timeout_while(self.shared.state(), timeout, |state| {
            state.work.is_empty() && !state.is_dropped
        });
        let (mut state, _) = waited.expect("a panic ends the process");
        (!state.is_dropped).then(|| (state.ticket, std::mem::take(&mut state.work)))
    }

    fn collect_stale(&mut self, work: &Work) -> Result<()> {
        let must_dump = work.flows || self.may_have_stale_flows(&work.lost)?;
        if must_dump || work.affinity {
            self.own_addresses = self.routing.addresses()?.iter().map(|address| address.net.addr()).collect();
        }
        // Affinity first: a flow that was deleted would otherwise be sent straight back to its old backend.
        if work.affinity {
            let families: Vec<_> =
                self.shared.state().local.iter().flat_map(|local| local.families.clone()).collect();
            for family in families {
                self.collect_affinity(family)?;
            }
        }
        if must_dump { self.collect_flows(work) } else { Ok(()) }
    }

    fn may_have_stale_flows(&mut self, backends: &HashSet<IpAddr>) -> Result<bool> {
        if backends.len() > MAX_LOST_BACKENDS || !backends.is_disjoint(&self.unsettled) {
            return Ok(true);
        }
        let table = self.shared.state().table.clone();
        for &backend in backends {
            let (family, key) = (Family::of(backend), Data::default().address(backend));
            let mut count = |set: Set| self.nftables.packets_of(&table, &set.name(family), key);
            // In this order, a handshake that is under way can only make them differ.
            if count(Set::Answers)? != count(Set::Attempts)? || count(Set::Retries)? + count(Set::Resets)? > 0
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn collect_flows(&mut self, work: &Work) -> Result<()> {
        let (mut stale, mut unsettled) = (Vec::new(), HashSet::new());
        let shared = &self.shared;
        let own = &self.own_addresses;
        let dumped = self.conntrack.for_each(|flow| {
            if check_staleness(shared, &work.removed, own, |check| check.flow_is_stale(&flow)) {
                stale.push(flow);
            } else if flow.protocol == Protocol::Tcp.number() && (!flow.answered || flow.reset) {
                unsettled.extend(flow.translated_to.map(|backend| backend.ip()));
            }
        });
        dumped.context("cannot read conntrack, which takes CONFIG_NF_CT_NETLINK")?;
        self.unsettled = unsettled;
        self.shared.state().dumps += 1;

        let is_attempt = |flow: &Flow| flow.protocol != Protocol::Udp.number() && !flow.reset;
        let attempts: Vec<_> = stale.extract_if(.., |flow| is_attempt(flow)).collect();
        if !attempts.is_empty() {
            self.attempts.push((Instant::now() + GRACE_PERIOD, work.removed.clone(), attempts));
        }
        for flow in stale {
            // A client may have begun to connect again from the port of a connection that was reset.
            if !flow.reset || self.conntrack.refresh(&flow)?.is_some_and(|now| now.reset) {
                self.conntrack.delete(&flow)?;
            }
        }
        Ok(())
    }

    fn end_attempts(&mut self) -> Result<()> {
        let due = self.attempts.partition_point(|(due, ..)| *due <= Instant::now());
        for (_, removed, flows) in self.attempts.drain(..due) {
            for flow in flows {
                if let Some(now) = self.conntrack.refresh(&flow)?
                    && check_staleness(&self.shared, &removed, &self.own_addresses, |check| {
                        check.flow_is_stale(&now)
                    })
                {
                    self.conntrack.delete(&now)?;
                }
            }
        }
        Ok(())
    }

    fn collect_affinity(&mut self, family: Family) -> Result<()> {
        let table = self.shared.state().table.clone();
        let map = Set::Affinity.name(family);
        let is_stale = |entry: &Element| {
            let mut key = entry.key;
            let destination = take_frontend(&mut key, family)?;
            let client = key.take_address(ip(family))?;
            let backend = backend_of(entry, family)?;
            let stale = |check: StalenessCheck<'_>| check.affinity_is_stale(destination, client, backend);
            Some(check_staleness(&self.shared, &HashSet::new(), &self.own_addresses, stale))
        };
        // The kernel may resize the map during a dump, which then skips entries. Deleting entries is what shrinks the
        // map, so it is read again until no stale entry is found.
        for _ in 0..8 {
            let mut stale = HashMap::new();
            let dumped = self.nftables.elements(&table, &map, |entry| {
                stale.extend((is_stale(&entry) == Some(true)).then_some((entry.key, entry)));
            });
            match dumped {
                // The table was replaced by a new generation, which gets its own collection.
                Err(error) if error.is(libc::ENOENT) => break,
                result => result.context("cannot read the affinity map")?,
            }
            if stale.is_empty() {
                break;
            }
            let stale: Vec<_> = stale.into_values().collect();
            for entries in stale.chunks(1024) {
                delete_affinity(&mut self.nftables, &table, &map, entries)?;
            }
        }
        Ok(())
    }
}

/// Holds the lock for one check only, so that an update never waits for a whole dump.
fn check_staleness(
    shared: &Shared,
    removed: &HashSet<Frontend>,
    own_addresses: &HashSet<IpAddr>,
    test: impl FnOnce(StalenessCheck<'_>) -> bool,
) -> bool {
    let state = shared.state();
    let State { local, workloads, frontends, peer_addresses, .. } = &*state;
    local.as_ref().is_some_and(|Local { network, .. }| {
        test(StalenessCheck { network, workloads, frontends, removed, own_addresses, peer_addresses })
    })
}

/// Deletes affinity entries. One that has expired meanwhile fails the whole transaction, and is found by bisection.
fn delete_affinity(nftables: &mut Nftables, table: &str, map: &str, entries: &[Element]) -> Result<()> {
    let mut batch = Batch::new(table);
    batch.delete_elements(map, entries);
    match (nftables.commit(batch), entries.split_at(entries.len() / 2)) {
        (Err(error), ([], _)) if error.is(libc::ENOENT) => Ok(()),
        (Err(error), (first, second)) if error.is(libc::ENOENT) => {
            delete_affinity(nftables, table, map, first)
                .and_then(|()| delete_affinity(nftables, table, map, second))
        }
        (result, _) => result.context("cannot delete affinity entries"),
    }
}
