//! Keeps the fast path's programs, which are in `bpf/`, on the workloads' links and on the uplinks.
//!
//! The programs learn everything about services, policy and routes from the slow path, so they need no plan and stay
//! right without an agent. A thread loads and attaches them, because either can take tens of milliseconds, and no packet
//! needs them.

mod attachments;
mod hooks;
mod links;
mod programs;
mod worker;

use std::{
    collections::BTreeSet,
    net::IpAddr,
    os::fd::OwnedFd,
    sync::{Arc, Mutex, MutexGuard},
};

use anyhow::{Context, Result};
use rustix::event::{EventfdFlags, eventfd};
use selvedge_model::{FastPathStatus, Protocol, Repaired, Repairs, Subnet, Vxlan, words::some};
use selvedge_netlink::{
    conntrack::Conntrack,
    route::{Routing, TcHook},
};
use selvedge_plan::{Delta, Local, Plan};

use self::{programs::Programs, worker::Worker};
use crate::{Options, event::Notify};

/// The uplinks are found by the routes to this many peers.
const SAMPLED_PEERS: usize = 32;

/// The programs stay attached when this is dropped.
pub struct FastPath {
    shared: Arc<Shared>,
    options: Options,
    notify: Notify,
    /// What the plan wants. None until the thread has been started.
    planned: Option<Wanted>,
    /// What the thread was last asked for.
    requested: Option<Wanted>,
}

/// What the thread is to set up, or why it must remove the programs.
type Wanted = Result<Config, String>;

#[derive(Clone, PartialEq)]
struct Config {
    address: IpAddr,
    vxlan: Vxlan,
    /// The networks of the bridges on which another program keeps this node's backends.
    attached: Vec<Subnet>,
    peers: Vec<IpAddr>,
    workload_links: &'static str,
}

struct Shared {
    state: Mutex<State>,
    /// Wakes the thread.
    waker: OwnedFd,
}

#[derive(Default)]
struct State {
    programs: Option<Arc<Programs>>,
    status: FastPathStatus,
    repairs: usize,
    requests: Requests,
}

#[derive(Default)]
struct Requests {
    wanted: Option<Wanted>,
    repair: bool,
    exit: bool,
}

/// Discards the cached paths, from any thread.
pub struct Flusher(Arc<Shared>);

impl Flusher {
    pub fn flush(&self) {
        self.0.flush();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    fn request(&self, change: impl FnOnce(&mut Requests)) {
        change(&mut self.state().requests);
        _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
    }

    fn flush(&self) {
        if let Some(Err(error)) = self.state().programs.as_deref().map(Programs::flush) {
            tracing::warn!("the fast path may lag behind a change for a second: {error:#}");
        }
    }
}

impl FastPath {
    pub fn new(options: Options, notify: Notify) -> Result<Self> {
        let state = State { status: FastPathStatus::off("it is starting"), ..State::default() };
        let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self {
            shared: Arc::new(Shared { state: Mutex::new(state), waker }),
            options,
            notify,
            planned: None,
            requested: None,
        })
    }

    pub fn flusher(&self) -> Flusher {
        Flusher(self.shared.clone())
    }

    /// Call this after the rest of the kernel has the plan.
    pub fn apply(&mut self, plan: &Plan, local: &Local, delta: &Delta) -> Result<()> {
        // The packets of such a namespace never reach a link of ours.
        if local.network.capabilities.dedicated_namespace {
            return Ok(());
        }
        if self.planned.is_none() {
            Worker::start(self.shared.clone(), self.notify.clone())?;
        } else if !delta.local && delta.peers.is_empty() {
            return Ok(());
        }
        // A peer may have left.
        self.shared.flush();
        self.planned = Some(self.wanted(plan, local));
        Ok(())
    }

    /// Passes what the plan wants to the thread, unless there is a `reason` against it.
    pub fn request(&mut self, reason: Option<&str>) {
        let wanted = match (&self.planned, reason) {
            (Some(Ok(_)), Some(reason)) => &Some(Err(reason.into())),
            (planned, _) => planned,
        };
        if *wanted != self.requested {
            self.requested.clone_from(wanted);
            self.shared.request(|requests| requests.wanted = wanted.clone());
        }
    }

    /// Has the thread attach the programs again wherever another program removed them.
    pub fn repair(&self) {
        self.shared.request(|requests| requests.repair = true);
    }

    pub fn take_repairs(&self, repairs: &mut Repairs) {
        repairs.note(Repaired::BpfProgram, std::mem::take(&mut self.shared.state().repairs));
    }

    pub fn status(&self) -> FastPathStatus {
        let state = self.shared.state();
        let counters = state.programs.as_deref().map(Programs::counters).unwrap_or_default();
        FastPathStatus { counters, ..state.status.clone() }
    }

    fn wanted(&self, plan: &Plan, local: &Local) -> Wanted {
        if !self.options.fast_path {
            return Err("--fast-path is off".into());
        }
        let overlay = local.overlay.as_ref().ok_or("this node is not part of Selvedge's overlay")?;
        let mut peers = Vec::from_iter(plan.peers.values().map(|peer| peer.address));
        peers.sort_unstable();
        let step = peers.len().div_ceil(SAMPLED_PEERS).max(1);
        Ok(Config {
            address: overlay.address,
            vxlan: local.network.vxlan,
            attached: overlay.attached.clone(),
            peers: peers.into_iter().step_by(step).collect(),
            workload_links: self.options.workload_links,
        })
    }
}

impl Drop for FastPath {
    fn drop(&mut self) {
        self.shared.request(|requests| requests.exit = true);
    }
}

/// Removes the programs of any agent from every link, and returns a description of what was removed.
pub fn remove(routing: &mut Routing) -> Result<Option<String>> {
    let mut links = links::read(routing)?;
    let mut names = BTreeSet::new();
    // The ingress programs make probes, which only the egress programs drop.
    for side in TcHook::BOTH {
        for link in &mut links {
            if link.detach_from(routing, side)? {
                names.insert(link.link.name.clone());
            }
        }
    }
    if names.is_empty() {
        return Ok(None);
    }
    for link in links.iter().filter(|link| names.contains(&link.link.name)) {
        link.remove_unused_qdisc(routing)?;
    }
    stop_window_tracking().context("cannot correct conntrack's entries")?;
    Ok(Some(format!("removed the fast path from {}", some(names))))
}

/// Conntrack has missed segments of the open connections, which may be another program's. Without the programs, it would end
/// those after five idle minutes. Without our sysctls too, it would find their segments invalid, and not translate them.
fn stop_window_tracking() -> Result<()> {
    let mut conntrack = Conntrack::open()?;
    let mut flows = Vec::new();
    conntrack.for_each(|flow| {
        flows.extend(
            (flow.protocol == Protocol::Tcp.number() && flow.answered && !flow.reset).then_some(flow),
        );
    })?;
    Ok(flows.iter().try_for_each(|flow| conntrack.stop_window_tracking(flow))?)
}
