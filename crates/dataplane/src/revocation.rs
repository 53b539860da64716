//! Cuts the open connections that policy no longer allows, by deleting their conntrack entries.
//!
//! Rules judge only a connection's first packet. So after a change that may deny more, a thread reads conntrack and judges
//! each flow by the plan.

use std::{
    collections::HashSet,
    net::IpAddr,
    sync::{
        Arc, Mutex, MutexGuard,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use selvedge_model::{
    Protocol,
    policy::{Action, Direction},
};
use selvedge_netlink::{
    conntrack::{Conntrack, Flow},
    route::Routing,
};
use selvedge_plan::{
    Local,
    policy::{Connection, PolicyDelta, PolicyPlan, Subject},
};

/// Changes are collected for this long, because reading conntrack is costly.
const DELAY: Duration = Duration::from_millis(400);
/// A flow must be denied twice, this far apart. A default-deny policy is often written just before those that allow.
const GRACE_PERIOD: Duration = Duration::from_millis(400);

/// The thread ends when this is dropped.
pub struct Revocation {
    /// Must never be older than the kernel's table, or a flow that has just been allowed would be cut.
    plan: Arc<Mutex<Option<PolicyPlan>>>,
    requests: Sender<Request>,
    /// What the changes since the last write require.
    pending: Option<Request>,
}

/// Asks for conntrack to be read.
struct Request {
    at: Instant,
    /// The addresses of the workloads that this node has detached.
    released: HashSet<IpAddr>,
}

impl Request {
    fn after(delay: Duration) -> Self {
        Self { at: Instant::now() + delay, released: HashSet::new() }
    }

    fn merge_into(self, pending: &mut Option<Self>) {
        match pending {
            Some(pending) => {
                pending.at = pending.at.min(self.at);
                pending.released.extend(self.released);
            }
            None => *pending = Some(self),
        }
    }
}

impl Revocation {
    pub fn start(local: &Local, plan: &PolicyPlan) -> Result<Self> {
        let plan = Arc::new(Mutex::new(Some(plan.clone())));
        let (requests, receiver) = mpsc::channel();
        let mut worker = Worker {
            judge: Judge { local: local.clone(), plan: plan.clone(), own_addresses: HashSet::new() },
            conntrack: Conntrack::open()?,
            routing: Routing::open()?,
        };
        thread::Builder::new().name("revocation".into()).spawn(move || worker.run(&receiver))?;
        Ok(Self { plan, requests, pending: Some(Request::after(DELAY)) })
    }

    /// Call this before the change is written to the kernel.
    pub fn prepare(&mut self, plan: &PolicyPlan, delta: &PolicyDelta) {
        if let Some(copy) = &mut *lock(&self.plan) {
            copy.follow(plan, delta);
        }
        let is_attached = |subject: Option<&Subject>| subject.is_some_and(|subject| subject.is_attached);
        let released = delta
            .subjects
            .iter()
            .filter(|(address, old)| is_attached(old.as_ref()) && !is_attached(plan.subjects.get(address)));
        let released: HashSet<_> = released.map(|(address, _)| *address).collect();
        let denies_members = || {
            plan.classes.values().flat_map(|class| class.stages()).any(|stage| stage.action != Action::Accept)
        };
        // A workload's flows must not wait for the next owner of its address.
        if !released.is_empty() {
            Request { at: Instant::now(), released }.merge_into(&mut self.pending);
        } else if !delta.subjects.is_empty()
            || !delta.removed_members.is_empty()
            || !delta.added_members.is_empty() && denies_members()
        {
            self.invalidate();
        }
    }

    /// Has the next [`request`](Self::request) check every flow.
    pub fn invalidate(&mut self) {
        Request::after(DELAY).merge_into(&mut self.pending);
    }

    /// Call this after the kernel has the plan.
    pub fn request(&mut self) {
        if let Some(request) = self.pending.take() {
            _ = self.requests.send(request);
        }
    }
}

/// A thread that is still reading must not cut by a plan that is no longer updated.
impl Drop for Revocation {
    fn drop(&mut self) {
        *lock(&self.plan) = None;
    }
}

struct Worker {
    judge: Judge,
    conntrack: Conntrack,
    routing: Routing,
}

impl Worker {
    fn run(&mut self, requests: &Receiver<Request>) {
        let mut pending = None::<Request>;
        // The flows that were denied once, with the end of their grace period. Earliest first.
        let mut denied = Vec::<(Instant, Vec<Flow>)>::new();
        loop {
            let next =
                pending.iter().map(|request| request.at).chain(denied.first().map(|(due, _)| *due)).min();
            let timeout = next.map_or(Duration::MAX, |next| next.saturating_duration_since(Instant::now()));
            let first = requests.recv_timeout(timeout);
            if matches!(first, Err(RecvTimeoutError::Disconnected)) {
                return;
            }
            for request in first.into_iter().chain(requests.try_iter()) {
                request.merge_into(&mut pending);
            }
            let started = Instant::now();
            let due = denied.partition_point(|(due, _)| *due <= started);
            let mut result = denied.drain(..due).try_for_each(|(_, flows)| self.cut_if_still_denied(&flows));
            if let Some(Request { released, .. }) = pending.take_if(|request| request.at <= started) {
                result = result.and(
                    self.read(&released).map(|flows| denied.push((Instant::now() + GRACE_PERIOD, flows))),
                );
            }
            if let Err(error) = result {
                tracing::error!(
                    "cannot cut the connections that policy denies, and will try again: {error:#}"
                );
                Request::after(Duration::from_secs(1)).merge_into(&mut pending);
            }
            // However fast changes come, this takes at most half of a core.
            thread::sleep(started.elapsed());
        }
    }

    /// Deletes the flows of the `released` addresses' last owners, and returns the other flows that are denied.
    fn read(&mut self, released: &HashSet<IpAddr>) -> Result<Vec<Flow>> {
        self.judge.own_addresses =
            self.routing.addresses()?.iter().map(|address| address.net.addr()).collect();
        let (mut orphaned, mut denied) = (Vec::new(), Vec::new());
        let dumped = self.conntrack.for_each(|flow| {
            let Connection { source, destination, .. } = self.judge.connection_of(&flow);
            match [source, destination].into_iter().find(|address| released.contains(address)) {
                // The address may already have a new owner, with flows of its own.
                Some(address) if !self.judge.is_attached(address) || !self.judge.allows(&flow) => {
                    orphaned.push(flow)
                }
                None if !self.judge.allows(&flow) => denied.push(flow),
                _ => {}
            }
        });
        dumped.context("cannot read conntrack")?;
        for flow in &orphaned {
            self.conntrack.delete(flow)?;
        }
        Ok(denied)
    }

    fn cut_if_still_denied(&mut self, flows: &[Flow]) -> Result<()> {
        for flow in flows.iter().filter(|flow| !self.judge.allows(flow)) {
            self.conntrack.delete(flow)?;
        }
        Ok(())
    }
}

struct Judge {
    local: Local,
    plan: Arc<Mutex<Option<PolicyPlan>>>,
    own_addresses: HashSet<IpAddr>,
}

impl Judge {
    /// Mirrors the [fixed rules](crate::ruleset::policy).
    fn allows(&self, flow: &Flow) -> bool {
        let connection = self.connection_of(flow);
        let is_own = |address: IpAddr| address.is_loopback() || self.own_addresses.contains(&address);
        if is_own(connection.source)
            || self.local.network.name_servers().any(|server| server == flow.destination.ip())
        {
            return true;
        }
        let Some(plan) = &*lock(&self.plan) else { return true };
        Direction::BOTH.into_iter().all(|direction| {
            let (subject, _) = connection.subject_and_peer(direction);
            plan.allows(direction, &connection)
                .unwrap_or_else(|| is_own(subject) || !self.local.allocates(subject))
        })
    }

    fn is_attached(&self, address: IpAddr) -> bool {
        lock(&self.plan)
            .as_ref()
            .is_none_or(|plan| plan.subjects.get(&address).is_some_and(|subject| subject.is_attached))
    }

    fn connection_of(&self, flow: &Flow) -> Connection {
        let is_virtual =
            self.local.network.services.iter().any(|range| range.contains(flow.destination.ip()));
        let destination = flow.translated_to.unwrap_or(flow.destination);
        Connection {
            source: flow.client.ip(),
            destination: destination.ip(),
            port: Protocol::from_number(flow.protocol).map(|protocol| (protocol, destination.port())),
            is_published: flow.translated_to.is_some() && !is_virtual,
        }
    }
}

fn lock(plan: &Mutex<Option<PolicyPlan>>) -> MutexGuard<'_, Option<PolicyPlan>> {
    plan.lock().expect("a panic ends the process")
}
