//! The data plane, with what the driver must remember about it: when to try again, what to repair, and how far
//! it has got.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use selvedge_dataplane::{Dataplane, Notice, Ticket};
use selvedge_model::{NodeName, Problem, Subject};
use selvedge_netlink::route::RtnetlinkEvent;
use selvedge_plan::{Delta, Plan};
use selvedge_protocol::Position;

use crate::{
    host_firewall::HostFirewall,
    repair::{Doubts, Repair},
};

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// For what the kernel refused while it took the rest. That is costly to try again, and seldom helps.
const REFUSAL_RETRIES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(300));

pub struct Kernel {
    node: NodeName,
    dataplane: Dataplane,
    pub repair: Repair,
    /// Whether the workloads' links should be checked, which is for their owner to do.
    pub doubts_workloads: bool,
    failure: Option<Failure>,
    /// When what was refused is next tried, and after what pause.
    refusal_retry: Option<(Instant, Duration)>,
    firewall: HostFirewall,
    unpreserved: BTreeSet<Problem>,
    /// A warning for each peer that another network still carries.
    pub not_taken_over: Vec<Problem>,

    /// A position counts as applied only when the flows that it made stale are gone too.
    pub applied: Option<Position>,
    swept: Ticket,
    unswept: VecDeque<(Ticket, Option<Position>)>,
}

struct Failure {
    since: Instant,
    why: String,
    pause: Duration,
    retry: Instant,
}

impl Kernel {
    pub fn new(
        node: NodeName,
        dataplane: Dataplane,
        check_period: Option<Duration>,
        awaits_firewall: bool,
    ) -> Self {
        let (failure, unpreserved, not_taken_over, applied, swept, unswept) = Default::default();
        Self {
            firewall: HostFirewall::new(node.clone(), awaits_firewall),
            node,
            unpreserved,
            dataplane,
            repair: Repair::new(check_period),
            doubts_workloads: false,
            refusal_retry: None,
            failure,
            not_taken_over,
            applied,
            swept,
            unswept,
        }
    }

    /// `wake` is called when the host's firewall has changed, and must lead to a call of [`apply`](Self::apply).
    pub fn with_waker(mut self, wake: impl Fn() + Send + Sync + 'static) -> Self {
        self.firewall.set_waker(Arc::new(wake));
        self
    }

    /// When [`apply`](Self::apply) should be called even if nothing has changed.
    pub fn due(&self) -> Option<Instant> {
        self.failure.as_ref().map(|failure| failure.retry).or([
            self.repair.due(),
            self.dataplane.due(),
            self.refusal_retry.map(|(at, _)| at),
        ]
        .into_iter()
        .flatten()
        .min())
    }

    /// Whether conntrack has forgotten all that the changes so far have made wrong.
    pub fn is_swept(&self) -> bool {
        self.unswept.back().is_none_or(|(ticket, _)| *ticket <= self.swept)
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.as_ref().map(|failure| failure.why.as_str())
    }

    pub fn failing_since(&self) -> Option<Instant> {
        self.failure.as_ref().map(|failure| failure.since)
    }

    pub fn set_lease(&mut self, until: Instant) {
        self.dataplane.set_lease(until);
    }

    pub fn hear(&mut self, notice: Notice) {
        match notice {
            Notice::Drifted => self.repair.doubts.table = true,
            Notice::Lowered => self.repair.doubts.sysctls = true,
            Notice::Unsure => {
                self.repair.doubts.everything = true;
                self.repair.doubts.table |= !self.dataplane.has_table().unwrap_or(true);
            }
            Notice::Swept(ticket) => self.swept = ticket,
            Notice::Routed(destination) => self.dataplane.hear_of_route(destination),
            Notice::Reached => self.dataplane.distrust_routes(),
            Notice::FirewallChanged => self.firewall.handle_change(),
        }
    }

    pub fn hear_of_alterations(&mut self, alterations: &[RtnetlinkEvent], plan: &Plan) {
        self.repair.doubts.overlay |= alterations.iter().any(|it| self.dataplane.is_harmed_by(it, plan));
    }

    /// Has the data plane read back what is in doubt. Returns whether that was everything.
    fn settle_doubts(&mut self) -> bool {
        let (Doubts { table, overlay, sysctls, workloads, everything }, began) =
            (self.repair.take_doubts(), Instant::now());
        self.doubts_workloads |= workloads;
        if table {
            self.dataplane.distrust();
            // A firewall that flushes the ruleset loads its own rules with it.
            self.firewall.invalidate();
        }
        if overlay {
            self.dataplane.distrust_routes();
        }
        if sysctls {
            self.dataplane.distrust_sysctls();
        }
        if everything {
            // What cannot be read back is taken to be wrong.
            if let Err(error) = self.dataplane.check() {
                tracing::warn!("cannot check the kernel: {error:#}");
            }
            self.repair.note_check(began);
        }
        everything
    }

    pub fn apply(&mut self, plan: &Plan, delta: &Delta, position: Option<Position>) {
        let now = Instant::now();
        if self.failure.as_ref().is_some_and(|failure| now < failure.retry) && *delta == Delta::default() {
            return;
        }
        let retried = self.refusal_retry.take_if(|(at, _)| *at <= now);
        if retried.is_some() {
            self.dataplane.retry_refused();
        }
        if self.settle_doubts() || delta.local {
            self.look_around(plan);
        }
        if let Some(filter) = self.firewall.update(plan, delta) {
            self.dataplane.set_input_filter(filter);
        }
        match self.dataplane.apply(plan, delta) {
            Ok(ticket) => {
                if self.failure.take().is_some() {
                    tracing::info!("the kernel is up to date again");
                }
                self.unswept.pop_back_if(|(last, _)| *last == ticket);
                self.unswept.push_back((ticket, position));
            }
            Err(error) => {
                let pause =
                    self.failure.as_ref().map_or(FIRST_RETRY, |last| LONGEST_RETRY.min(2 * last.pause));
                let since = self.failing_since().unwrap_or(now);
                self.failure =
                    Some(Failure { since, why: format!("{error:#}"), pause, retry: Instant::now() + pause });
            }
        }
        let pause = retried.map_or(REFUSAL_RETRIES.0, |(_, pause)| REFUSAL_RETRIES.1.min(2 * pause));
        self.refusal_retry = self
            .dataplane
            .has_refusals()
            .then(|| self.refusal_retry.unwrap_or((Instant::now() + pause, pause)));
        self.repair.note(&self.dataplane.take_repairs());
        self.not_taken_over = self.dataplane.not_taken_over(plan);
        while let Some((_, position)) = self.unswept.pop_front_if(|(ticket, _)| *ticket <= self.swept) {
            self.applied = position;
        }
    }

    /// For what is too costly to find out after every change.
    pub fn look_around(&mut self, plan: &Plan) {
        self.unpreserved = plan.client_ip_warnings(&self.node);
        self.firewall.invalidate();
    }

    pub fn hear_of_firewall(&mut self, plan: &Plan) {
        self.firewall.handle_docker_configured();
        self.look_around(plan);
    }

    pub fn problems(&self, plan: &Plan) -> impl Iterator<Item = Problem> {
        let node = &self.node;
        let failure = self.failure().map(|why| Problem::error(Subject::Node(node.clone()), why));
        let paused = self.repair.paused_until().map(|until| {
            Problem::warning(
                Subject::Node(node.clone()),
                format!("repair is paused until {}", humantime::format_rfc3339_seconds(until)),
            )
        });
        failure
            .into_iter()
            .chain(paused)
            .chain(self.firewall.problems())
            .chain(self.dataplane.problems(plan))
            .chain(self.not_taken_over.iter().chain(&self.unpreserved).cloned())
    }
}
