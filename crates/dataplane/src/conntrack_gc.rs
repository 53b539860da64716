//! Deletes the flows and affinity entries that a change has made [`stale`](crate::stale).
//!
//! Reading conntrack takes milliseconds even when it is empty, so a thread of its own does it, once for any
//! number of changes. No update waits for it.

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
    nftables::{Batch, Element, Nftables},
    route::Routing,
};
use selvedge_plan::{Delta, FrontendPlan, Local, Peer, Plan};

use crate::{
    Notice, Notify,
    schema::{Set, backend_of, ip, take_frontend},
    stale::{Judge, can_strand},
};

/// How long an attempt to connect gets to be answered before it is deleted. A backend that has left the
/// rotation may well be alive and about to answer, and the client does not try again for a second.
const GRACE: Duration = Duration::from_millis(300);

/// Stands for all the changes up to some moment. Later ones compare greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

pub struct ConntrackGc {
    shared: Arc<Shared>,
    /// What the changes since the last request call for.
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
    /// Never behind the kernel, or a flow to a backend that has just joined would look stale.
    frontends: HashMap<Frontend, Arc<FrontendPlan>>,
    table: String,
    ticket: Ticket,
    work: Work,
    is_dropped: bool,
}

#[derive(Default)]
struct Work {
    flows: bool,
    affinity: bool,
    removed: HashSet<Frontend>,
}

impl Work {
    fn add(&mut self, other: Self) {
        self.flows |= other.flows;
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
    /// Also returns the port of the socket by which it edits the table.
    pub fn start(notify: Notify) -> Result<(Self, u32)> {
        let shared = Arc::new(Shared::default());
        let mut worker = Worker {
            shared: shared.clone(),
            conntrack: Conntrack::open()?,
            nftables: Nftables::open()?,
            routing: Routing::open()?,
            own_addresses: HashSet::new(),
            attempts: Vec::new(),
        };
        let port = worker.nftables.port()?;
        thread::Builder::new().name("sweeper".into()).spawn(move || worker.run(&notify))?;
        Ok((Self { shared, work: Work::default() }, port))
    }

    /// Call this before the change is written.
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
            let (old, new) = (state.frontends.remove(frontend), plan.frontends.get(frontend));
            state.frontends.extend(new.map(|new| (*frontend, new.clone())));
            if can_strand(old.as_deref(), new.map(|new| &**new)) {
                self.work.flows = true;
                self.work.affinity |=
                    old.iter().chain(new).any(|frontend_plan| frontend_plan.affinity.is_some());
                let was_served = old.is_some_and(|old| !old.foreign);
                let is_left = new.is_none_or(|new| new.foreign && was_served);
                self.work.removed.extend(is_left.then_some(frontend));
            }
        }
    }

    pub fn invalidate_all(&mut self, removed: HashSet<Frontend>) {
        self.work.add(Work { flows: true, affinity: true, removed });
    }

    /// Call this after the change was written to `table`. Without a table, the work is kept for later.
    pub fn request(&mut self, table: Option<&str>) -> Ticket {
        let mut state = self.shared.state();
        if let Some(table) = table.filter(|_| self.work.flows) {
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
    /// Stale attempts to connect, by when their grace ends, the earliest first.
    attempts: Vec<(Instant, HashSet<Frontend>, Vec<Flow>)>,
}

impl Worker {
    fn run(&mut self, notify: &Notify) {
        while let Some((ticket, work)) = self.wait() {
            let started = Instant::now();
            match self.end_attempts().and_then(|()| self.sweep(&work)) {
                Ok(()) if work.flows => notify(Notice::Swept(ticket)),
                Ok(()) => {}
                Err(error) => {
                    tracing::error!("cannot clear stale flows, and will try again: {error:#}");
                    self.shared.state().work.add(work);
                    thread::sleep(Duration::from_secs(1));
                }
            }
            // However fast changes come, sweeping takes at most a third of a core.
            thread::sleep(2 * started.elapsed());
        }
    }

    /// Until there is a request, or an attempt's grace has ended. None when the sweeper is gone.
    fn wait(&self) -> Option<(Ticket, Work)> {
        let patience = self
            .attempts
            .first()
            .map_or(Duration::MAX, |(due, ..)| due.saturating_duration_since(Instant::now()));
        let waited = self.shared.requested.wait_timeout_while(self.shared.state(), patience, |state| {
            !state.work.flows && !state.is_dropped
        });
        let (mut state, _) = waited.expect("a panic ends the process");
        (!state.is_dropped).then(|| (state.ticket, std::mem::take(&mut state.work)))
    }

    fn sweep(&mut self, work: &Work) -> Result<()> {
        if !work.flows {
            return Ok(());
        }
        self.own_addresses = self.routing.addresses()?.iter().map(|address| address.net.addr()).collect();
        // Affinity first: a flow that was deleted would otherwise be sent straight back to its old backend.
        if work.affinity {
            let families: Vec<_> =
                self.shared.state().local.iter().flat_map(|local| local.families.clone()).collect();
            families.into_iter().try_for_each(|family| self.sweep_affinity(family))?;
        }

        let mut stale = Vec::new();
        let (shared, own) = (&self.shared, &self.own_addresses);
        let dumped = self.conntrack.for_each(|flow| {
            if judged(shared, &work.removed, own, |judge| judge.flow_is_stale(&flow)) {
                stale.push(flow);
            }
        });
        dumped.context("cannot read conntrack, which takes CONFIG_NF_CT_NETLINK")?;

        let is_attempt = |flow: &Flow| flow.protocol != Protocol::Udp.number() && !flow.reset;
        let attempts: Vec<_> = stale.extract_if(.., |flow| is_attempt(flow)).collect();
        if !attempts.is_empty() {
            self.attempts.push((Instant::now() + GRACE, work.removed.clone(), attempts));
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
                    && judged(&self.shared, &removed, &self.own_addresses, |judge| judge.flow_is_stale(&now))
                {
                    self.conntrack.delete(&now)?;
                }
            }
        }
        Ok(())
    }

    fn sweep_affinity(&mut self, family: Family) -> Result<()> {
        let (table, map) = (self.shared.state().table.clone(), Set::Affinity.name(family));
        let is_stale = |entry: &Element| {
            let mut key = entry.key;
            let (asked, client) = (take_frontend(&mut key, family)?, key.take_address(ip(family))?);
            let backend = backend_of(entry, family)?;
            let stale = |judge: Judge<'_>| judge.affinity_is_stale(asked, client, backend);
            Some(judged(&self.shared, &HashSet::new(), &self.own_addresses, stale))
        };
        // The map may be resized under a dump, which then skips entries. Deleting is what shrinks it, so
        // it is read until it comes back clean.
        for _ in 0..8 {
            let mut stale = HashMap::new();
            let dumped = self.nftables.elements(&table, &map, |entry| {
                stale.extend((is_stale(&entry) == Some(true)).then_some((entry.key, entry)));
            });
            match dumped {
                // The table has a successor, which is swept in its turn.
                Err(error) if error.is(libc::ENOENT) => break,
                result => result.context("cannot read the affinity map")?,
            }
            if stale.is_empty() {
                break;
            }
            let stale: Vec<_> = stale.into_values().collect();
            stale.chunks(1024).try_for_each(|entries| forget(&mut self.nftables, &table, &map, entries))?;
        }
        Ok(())
    }
}

/// The lock is held for one question at a time, so that an update never waits for a dump.
fn judged(
    shared: &Shared,
    removed: &HashSet<Frontend>,
    own_addresses: &HashSet<IpAddr>,
    question: impl FnOnce(Judge<'_>) -> bool,
) -> bool {
    let state = shared.state();
    let State { local, workloads, frontends, peer_addresses, .. } = &*state;
    local.as_ref().is_some_and(|Local { network, .. }| {
        question(Judge { network, workloads, frontends, removed, own_addresses, peer_addresses })
    })
}

/// An entry that has expired meanwhile fails its whole transaction, and is found by halving.
fn forget(nftables: &mut Nftables, table: &str, map: &str, entries: &[Element]) -> Result<()> {
    let mut batch = Batch::new(table);
    batch.delete_elements(map, entries);
    match (nftables.commit(batch), entries.split_at(entries.len() / 2)) {
        (Err(error), ([], _)) if error.is(libc::ENOENT) => Ok(()),
        (Err(error), (first, second)) if error.is(libc::ENOENT) => {
            forget(nftables, table, map, first).and_then(|()| forget(nftables, table, map, second))
        }
        (result, _) => result.context("cannot delete affinity entries"),
    }
}
