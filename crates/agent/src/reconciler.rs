//! Makes one network namespace match a cluster: plans, writes the plan, retries what failed and repairs drift.
//!
//! It does no I/O of its own and takes the time as an argument, so the simulation runs it over a kernel in memory.

use std::time::{Duration, Instant};

use selvedge_dataplane::{Dataplane, Desired, Dirty, Event, KernelDataplane, Status, Ticket};
use selvedge_model::{HostPolicy, NodeName, Problem, Subject};
use selvedge_plan::{Delta, Plan, Planner};

use crate::{backoff::Backoff, repair::RepairSchedule, source::Changes};

const WRITE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(5));
/// For objects that the kernel refused while it took the rest. Retrying those rebuilds the table, and seldom helps.
const REFUSAL_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));

pub struct Reconciler<D = KernelDataplane> {
    pub planner: Planner,
    pub dataplane: D,
    pub(crate) repair: RepairSchedule,
    pub(crate) lease: Option<Instant>,
    /// The data plane's status after the last pass.
    pub(crate) status: Status,
    /// The last write, if it succeeded.
    pub(crate) written: Option<Ticket>,
    pub(crate) failure: Option<Failure>,
    write_backoff: Backoff,
    refusal_backoff: Backoff,
    retry_refused_at: Option<Instant>,
}

/// A run of failed writes.
pub(crate) struct Failure {
    pub since: Instant,
    pub error: String,
    retry_at: Instant,
}

/// What one call of [`Reconciler::reconcile`] had to do.
#[derive(Default)]
pub struct Pass {
    pub delta: Delta,
    /// What was read back from the kernel.
    pub dirty: Dirty,
}

impl<D: Dataplane> Reconciler<D> {
    /// Every `check_interval`, everything is read back from the kernel.
    pub fn new(node: NodeName, dataplane: D, check_interval: Option<Duration>, now: Instant) -> Self {
        Self {
            planner: Planner::new(node),
            dataplane,
            repair: RepairSchedule::new(check_interval, now),
            lease: None,
            status: Status::default(),
            written: None,
            failure: None,
            write_backoff: WRITE_BACKOFF,
            refusal_backoff: REFUSAL_BACKOFF,
            retry_refused_at: None,
        }
    }

    pub fn update(&mut self, changes: Changes) {
        let cluster = self.planner.cluster_mut();
        match changes {
            Changes::Snapshot(changes) => cluster.replace(changes),
            Changes::Incremental(changes) => {
                for change in changes {
                    cluster.apply(change);
                }
            }
        }
    }

    pub fn handle(&mut self, event: Event) {
        self.repair.invalidate(self.dataplane.handle(event, self.planner.plan()));
    }

    /// When to reconcile even if nothing has changed.
    pub fn deadline(&self) -> Option<Instant> {
        match &self.failure {
            Some(failure) => Some(failure.retry_at),
            None => [self.repair.deadline(), self.status.deadline, self.retry_refused_at]
                .into_iter()
                .flatten()
                .min(),
        }
    }

    pub fn reconcile(&mut self, now: Instant) -> Pass {
        self.reconcile_with_policy(now, |_, _| None)
    }

    /// `host_policy` runs between planning and writing, and returns None if nothing has changed.
    pub fn reconcile_with_policy(
        &mut self,
        now: Instant,
        host_policy: impl FnOnce(&Plan, &Pass) -> Option<HostPolicy>,
    ) -> Pass {
        let delta = self.planner.replan();
        if delta == Delta::default() && self.failure.as_ref().is_some_and(|failure| now < failure.retry_at) {
            return Pass::default();
        }
        let mut pass = Pass { delta, dirty: self.repair.take_dirty(now) };
        pass.dirty.refused = self.retry_refused_at.take_if(|retry_at| *retry_at <= now).is_some();

        let plan = self.planner.plan();
        let host_policy = host_policy(plan, &pass);
        let stopwatch = Instant::now();
        let result = self.dataplane.apply(Desired {
            plan,
            delta: &pass.delta,
            dirty: pass.dirty,
            lease: self.lease,
            host_policy,
        });
        let took = stopwatch.elapsed();
        self.status = self.dataplane.status(plan);

        if pass.dirty.everything {
            self.repair.record_check(now, took);
        }
        self.repair.record_repairs(&self.status.repairs, now + took);
        self.schedule_retries(result, now + took);
        pass
    }

    fn schedule_retries(&mut self, result: anyhow::Result<Ticket>, now: Instant) {
        self.written = result.as_ref().ok().copied();
        match (result, self.failure.take()) {
            (Ok(_), None) => {}
            (Ok(_), Some(_)) => {
                tracing::info!("the kernel is up to date again");
                self.write_backoff.reset();
            }
            (Err(error), earlier) => {
                self.failure = Some(Failure {
                    since: earlier.map_or(now, |earlier| earlier.since),
                    error: format!("{error:#}"),
                    retry_at: now + self.write_backoff.next_delay(),
                });
            }
        }
        if self.status.has_refusals {
            self.retry_refused_at.get_or_insert_with(|| now + self.refusal_backoff.next_delay());
        } else {
            self.retry_refused_at = None;
            self.refusal_backoff.reset();
        }
    }

    /// Whether conntrack may still have entries that the last write made stale.
    pub(crate) fn is_collecting(&self) -> bool {
        self.written.is_some_and(|ticket| self.status.collected < ticket)
    }

    /// Why the last write failed, if it did.
    pub fn error(&self) -> Option<&str> {
        self.failure.as_ref().map(|failure| failure.error.as_str())
    }

    pub fn problems(&self) -> Vec<Problem> {
        let node = || Subject::Node(self.planner.node().clone());
        let mut problems = Vec::from_iter(self.planner.problems().into_iter().cloned());
        problems.extend(self.status.problems.iter().chain(&self.status.not_taken_over).cloned());
        if let Some(error) = self.error() {
            problems.push(Problem::error(node(), error));
        }
        if let Some(until) = self.repair.paused_until() {
            let until = humantime::format_rfc3339_seconds(until);
            problems.push(Problem::warning(node(), format!("repair is paused until {until}")));
        }
        problems
    }
}
