//! The node's own network namespace: its reconciler, and everything that feeds that or follows from its plan.

use std::{
    cell::LazyCell,
    collections::BTreeSet,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use selvedge_dataplane::KernelDataplane;
use selvedge_files::deferred;
use selvedge_metrics::Timer;
use selvedge_model::{NodeName, Problem, Severity, Subject};
use selvedge_netlink::route::{Monitor, RtnetlinkEvent};
use selvedge_plan::Delta;
use selvedge_workloads::Workloads;

use crate::{
    delayed_replies::DelayedReplies,
    encryption::{self, Keys},
    event::{Event, EventSender},
    flows::{Collector, History, Subscription},
    host_firewall::HostFirewall,
    listeners::ListenerWatch,
    local_workloads::LocalWorkloads,
    mesh::Endpoint,
    metrics,
    namespaces::Namespaces,
    options::Options,
    peers::{PeerEvent, Peers},
    problems::truncate_problems,
    reconciler::Reconciler,
    source::{Changes, Observation, Outcome, Source, SyncState, Update},
    stale_dnat::StaleDnat,
    underlay,
};

/// How long a starting node waits for its control plane before it programs the state that it had cached.
const STARTUP_HOLD: Duration = Duration::from_secs(2);
/// Another program's route changes are collected for this long, so that they are not repaired in the middle of a flush.
const RTNETLINK_DEBOUNCE: Duration = Duration::from_millis(100);

pub struct Host<S: Source> {
    pub options: Options,
    pub source: S,
    pub reconciler: Reconciler,
    pub namespaces: Namespaces,
    pub workloads: Workloads,
    pub firewall: HostFirewall,
    pub mesh: Endpoint,
    pub flows: Collector,
    pub flow_history: History,
    _flow_subscription: Subscription,
    local_workloads: LocalWorkloads,
    listeners: ListenerWatch,
    stale_dnat: StaleDnat,
    peers: Peers,
    pub keys: Keys<S::Event>,
    underlay_warnings: underlay::Warnings,

    pub delayed_replies: DelayedReplies,
    pub sync: SyncState,
    pub stale_since: Option<Instant>,
    source_problems: Vec<Problem>,
    observe_at: Option<Instant>,
    /// Nothing is planned until then, unless the source has an event first.
    hold_until: Option<Instant>,

    /// For the source's next observation.
    pub needs_address: bool,
    interfaces_changed: bool,
    /// Whether another program may have changed the workloads' links or routes.
    workloads_dirty: bool,
    /// Where clients' addresses are not preserved as asked. That takes a pass over the plan, so it is only refreshed now and then.
    client_ip_warnings: BTreeSet<Problem>,
    client_ip_warnings_dirty: bool,

    /// When the oldest event arrived whose effect is not in the kernel yet.
    pub pending_since: Option<Instant>,
    pub programming_time: Timer,
    pub problems: BTreeSet<Problem>,
}

impl<S: Source> Host<S> {
    pub fn open(
        options: &Options,
        node: NodeName,
        source: S,
        first_event: S::Event,
        events: &EventSender<S::Event>,
    ) -> Result<Self> {
        let workloads = Workloads::open(&options.state_dir, &options.run_dir)?;
        let listeners = ListenerWatch::open(&options.state_dir)?;
        let sender = events.clone();
        let flows = Collector::start(options.records_flows, move |batch| sender.push(Event::Flows(batch)))?;
        let options = &Options { records_flows: flows.is_on(), ..options.clone() };
        let sender = events.clone();
        let dataplane = KernelDataplane::open(options.for_dataplane(), move |event| {
            _ = sender.push(Event::Dataplane(event))
        })?;
        watch_rtnetlink(&[dataplane.routing_port()?, workloads.routing_port()?], events.clone())?;
        let sender = events.clone();
        let peers = Peers::start(node.clone(), options.probe_rate, &options.run_dir, move |event| {
            sender.push(Event::Peers(event));
        })?;
        let sender = events.clone();
        let mut host = Self {
            options: options.clone(),
            source,
            reconciler: Reconciler::new(node.clone(), dataplane, options.check_interval, Instant::now()),
            namespaces: Namespaces::new(node.clone(), options.clone(), flows.clone()),
            workloads,
            firewall: HostFirewall::new(node.clone(), options, move || _ = sender.wake()),
            mesh: Endpoint::new(node.clone(), flows.clone()),
            flow_history: History::new(SystemTime::now().into()),
            _flow_subscription: flows.subscribe()?,
            flows,
            local_workloads: LocalWorkloads::new(node),
            listeners,
            stale_dnat: StaleDnat::default(),
            peers,
            keys: Keys::new(events.clone()),
            underlay_warnings: underlay::Warnings::default(),
            delayed_replies: DelayedReplies::default(),
            sync: SyncState::default(),
            stale_since: None,
            source_problems: Vec::new(),
            observe_at: None,
            hold_until: None,
            needs_address: false,
            interfaces_changed: false,
            workloads_dirty: false,
            client_ip_warnings: BTreeSet::new(),
            client_ip_warnings_dirty: false,
            pending_since: None,
            programming_time: metrics::programming_timer(),
            problems: BTreeSet::new(),
        };
        host.peers.restore(host.reconciler.planner.cluster_mut());
        host.namespaces.set_unreachable(&host.peers.unreachable);

        // Being disconnected at the start is normal, so it is not logged.
        let mut first = host.source.handle(first_event);
        host.sync = first.sync.take().unwrap_or_default();
        host.stale_since = host.sync.stale.as_ref().map(|_| Instant::now());
        host.hold_until = host.stale_since.map(|now| now + STARTUP_HOLD);
        host.apply(first);

        host.workloads.prune_dead();
        host.workloads.repair();
        Ok(host)
    }

    pub fn node(&self) -> &NodeName {
        self.reconciler.planner.node()
    }

    pub fn is_starting(&self) -> bool {
        self.hold_until.is_some() || !self.sync.is_complete
    }

    /// When to reconcile even if no event comes.
    pub fn deadline(&self) -> Option<Instant> {
        let rotation = self.keys.deadline(&self.reconciler);
        let programming =
            [self.reconciler.deadline(), self.listeners.deadline(&self.reconciler.planner), rotation];
        let programming =
            self.hold_until.or(programming.into_iter().flatten().min()).filter(|_| self.sync.is_complete);
        let is_saving = deferred::is_pending() || !self.write_failures().is_empty();
        let saving = is_saving.then(|| Instant::now() + deferred::RETRY_PERIOD);
        [programming, saving, self.observe_at, self.delayed_replies.deadline()].into_iter().flatten().min()
    }

    pub fn handle_source_event(&mut self, event: S::Event) {
        self.hold_until = None;
        let update = self.source.handle(event);
        self.apply(update);
    }

    pub fn handle_dataplane_event(&mut self, event: selvedge_dataplane::Event) {
        match event {
            selvedge_dataplane::Event::FirewallChanged => self.firewall.handle_change(),
            selvedge_dataplane::Event::WouldDeny(connection) => {
                for decision in
                    self.reconciler.planner.decisions(&connection).iter().filter(|decision| !decision.allowed)
                {
                    tracing::warn!("log-only policy: {connection}: {decision}");
                }
            }
            event => self.reconciler.handle(event),
        }
    }

    pub fn handle_rtnetlink_events(&mut self, events: Vec<RtnetlinkEvent>) {
        if events
            .iter()
            .any(|event| matches!(event, RtnetlinkEvent::Link { is_gone: true, .. } | RtnetlinkEvent::Lost))
        {
            self.workloads.prune_dead();
        }
        self.workloads_dirty |= events.iter().any(|event| self.workloads.need_repair_after(event));
        if events.iter().any(underlay::may_be_changed_by) {
            self.interfaces_changed = true;
            self.underlay_warnings.invalidate();
        }
        if let Err(error) = underlay::end_stranded_connections(&events) {
            tracing::warn!("cannot close the connections from an address that is gone: {error:#}");
        }
        self.reconciler.handle(selvedge_dataplane::Event::Rtnetlink(events));
    }

    pub fn handle_peer_event(&mut self, event: PeerEvent) {
        self.peers.handle(event, self.reconciler.planner.cluster_mut());
        self.namespaces.set_unreachable(&self.peers.unreachable);
    }

    pub fn pause_repair(&mut self, time: Duration) {
        self.reconciler.repair.pause(time, Instant::now());
        self.namespaces.pause_repair(time);
    }

    /// Has the next pass refresh the warnings that are too costly to work out after every change.
    pub fn invalidate_warnings(&mut self) {
        self.client_ip_warnings_dirty = true;
        self.firewall.invalidate();
    }

    pub fn apply(&mut self, update: Update) {
        if matches!(update.changes, Changes::Snapshot(_)) {
            self.local_workloads.invalidate();
        }
        self.reconciler.update(update.changes);
        self.reconciler.lease = update.lease.or(self.reconciler.lease);
        self.namespaces.update(update.namespaces, self.reconciler.lease);
        self.observe_at = update.observe_at;
        if let Some(drained) = update.drained {
            self.local_workloads.set_drained(drained);
        }
        if let Some(awaited) = update.awaited {
            self.delayed_replies.awaited = awaited;
        }
        if let Some(problems) = update.problems {
            self.source_problems = problems;
        }
        if let Some(sync) = update.sync {
            match &sync.stale {
                _ if sync.stale == self.sync.stale => {}
                Some(reason) => tracing::warn!("{reason}"),
                None => tracing::info!("in sync with the server"),
            }
            self.stale_since = sync.stale.as_ref().map(|_| self.stale_since.unwrap_or_else(Instant::now));
            self.sync = sync;
        }
    }

    pub fn reconcile(&mut self) {
        self.observe();
        self.add_local_workloads();
        self.hold_until.take_if(|until| *until <= Instant::now());
        if self.is_starting() {
            self.pending_since = None;
        } else {
            self.program();
            self.collect_problems();
            self.report();
        }
        self.workloads.flush();
    }

    pub fn observe(&mut self) {
        let update = self.source.observe(Observation {
            cluster: self.reconciler.planner.cluster(),
            workloads: &mut self.workloads,
            interfaces_changed: std::mem::take(&mut self.interfaces_changed),
            needs_address: std::mem::take(&mut self.needs_address),
        });
        self.apply(update);
    }

    fn add_local_workloads(&mut self) {
        let (planner, workloads) = (&mut self.reconciler.planner, &mut self.workloads);
        let changed = workloads.take_changed();
        if let Some(local) = &planner.plan().local {
            self.stale_dnat.refresh(local, workloads, &changed);
        }
        let all = workloads.iter().map(|(id, _)| id);
        self.local_workloads.add_to(planner.cluster_mut(), changed, all, |id| workloads.get(id));
    }

    fn program(&mut self) {
        self.listeners.refresh(&mut self.reconciler.planner);
        let was_failing = self.reconciler.error().is_some();
        let pass = self.reconciler.reconcile_with_policy(Instant::now(), |plan, pass| {
            // A firewall that flushes the ruleset, and our table with it, loads its own rules at the same time.
            if pass.dirty.table || pass.dirty.everything {
                self.firewall.invalidate();
            }
            self.firewall.update(plan, &pass.delta)
        });

        self.keys.confirm(&mut self.reconciler);
        self.reconciler.dataplane.run_fast_path(self.firewall.per_packet_rule());
        self.workloads_dirty |= pass.dirty.everything;
        if self.reconciler.repair.paused_until().is_none() && std::mem::take(&mut self.workloads_dirty) {
            self.reconciler.repair.record_repairs(&self.workloads.repair(), Instant::now());
        }
        // While writes fail, the clock keeps running.
        if let Some(since) = self.pending_since.take_if(|_| self.reconciler.error().is_none())
            && (pass.delta != Delta::default() || was_failing)
        {
            self.programming_time.observe(since.elapsed());
        }

        let planner = &self.reconciler.planner;
        if std::mem::take(&mut self.client_ip_warnings_dirty) || pass.dirty.everything || pass.delta.local {
            self.client_ip_warnings = planner.plan().client_ip_warnings(planner.node());
        }
        self.underlay_warnings.update(planner.node(), planner.plan(), &pass.delta);
        self.mesh.update(planner.plan(), &pass.delta, self.sync.stale.is_some());
        self.keys.update(planner.plan(), &pass.delta);
        self.keys.rotate_if_due(&self.reconciler, &self.mesh);
        if let Some(overlay) = planner.plan().local.as_ref().and_then(|local| local.overlay.as_ref())
            && (pass.delta.local || pass.dirty.everything)
        {
            self.workloads.set_mtu(overlay.mtu);
        }
        self.peers.update(planner.cluster(), planner.plan(), &pass.delta);
    }

    fn report(&mut self) {
        let reconciler = &self.reconciler;
        self.source.report(&Outcome {
            cluster: reconciler.planner.cluster(),
            plan: reconciler.planner.plan(),
            written: reconciler.written,
            collected: reconciler.status.collected,
            failing_since: reconciler.failure.as_ref().map(|failure| failure.since),
            is_taking_over: !reconciler.status.not_taken_over.is_empty(),
            encryption: encryption::announcement(reconciler),
            not_ready_reason: self.not_ready_reason(),
            problems: &self.problems,
        });
    }

    /// Why no workload can be attached, if none can.
    pub fn not_ready_reason(&self) -> Option<String> {
        let planner = &self.reconciler.planner;
        match &planner.plan().local {
            Some(local) if local.overlay.is_some() => {
                return self.reconciler.error().map(str::to_owned).or(self.sync.not_ready.clone());
            }
            Some(local) if !local.network.capabilities.overlay => {
                return Some("its agent only serves services".into());
            }
            _ => {}
        }
        let this_node = Subject::Node(self.node().clone());
        let mut problems = self.source_problems.iter().chain(planner.problems());
        let error =
            problems.find(|problem| problem.severity == Severity::Error && problem.subject == this_node);
        let reason = error.map(|problem| problem.message.clone()).or(self.sync.stale.clone());
        reason.or(Some("it is starting".into()))
    }

    /// The problems that can exist before the first plan, and may be why there is none.
    pub fn startup_problems(&self) -> BTreeSet<Problem> {
        let old_kernel = selvedge_dataplane::old_kernel().map(|reason| self.warning(reason.into()));
        self.source_problems.iter().cloned().chain(self.write_failures()).chain(old_kernel).collect()
    }

    /// A warning for each state file that is out of date because it cannot be written.
    fn write_failures(&self) -> Vec<Problem> {
        let of_workloads =
            self.workloads.write_failure().map(|error| format!("it cannot attach workloads now: {error}"));
        let failures = of_workloads.into_iter().chain(deferred::failures());
        failures.map(|failure| self.warning(format!("{failure}; the agent keeps trying"))).collect()
    }

    fn warning(&self, message: String) -> Problem {
        Problem::warning(Subject::Node(self.node().clone()), message)
    }

    /// Logs each problem once, when it appears.
    fn collect_problems(&mut self) {
        let mut problems = self.startup_problems();
        problems.extend(self.reconciler.problems());
        problems.extend(self.namespaces.problems());
        problems.extend(self.firewall.problems());
        problems.extend(self.client_ip_warnings.iter().cloned());
        problems.extend(self.local_workloads.problems());
        problems.extend(self.underlay_warnings.problems.iter().cloned());
        problems.extend(self.peers.problems(self.underlay_warnings.has_twin));
        problems.extend(self.keys.problems(&self.reconciler));
        problems.extend(self.listeners.problems(&self.reconciler.planner));
        problems.extend(self.stale_dnat.error.clone().map(|error| self.warning(error)));
        for link in self.workloads.unknown_links() {
            let message = format!(
                "link {link} belongs to no known workload, so it serves nothing; restart its container"
            );
            problems.insert(self.warning(message));
        }
        let hostnames = LazyCell::new(|| self.source.hostnames());
        for problem in truncate_problems(problems.difference(&self.problems), self.node()) {
            let text = hostnames.show(&problem.to_string());
            match problem.severity {
                Severity::Error => tracing::error!("{text}"),
                Severity::Warning => tracing::warn!("{text}"),
            }
        }
        self.problems = problems;
    }
}

/// Changes made through the netlink sockets at `own_ports` are the agent's own, and are filtered out.
fn watch_rtnetlink<E: Send + 'static>(own_ports: &[u32], events: EventSender<E>) -> Result<()> {
    let protocols = [selvedge_dataplane::ROUTE_PROTOCOL, selvedge_workloads::ROUTE_PROTOCOL];
    let mut monitor = Monitor::open(own_ports, &protocols)?;
    thread::Builder::new().name("rtnetlink".into()).spawn(move || {
        while monitor.wait(RTNETLINK_DEBOUNCE).is_ok_and(|batch| events.push(Event::Rtnetlink(batch))) {}
    })?;
    Ok(())
}
