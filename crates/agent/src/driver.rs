//! The agent's loop: take in what has happened, plan, write the kernel, and tell whoever is waiting.

mod account;

use std::{
    collections::BTreeSet,
    os::fd::{AsFd, BorrowedFd},
    sync::mpsc::{Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use selvedge_dataplane::Dataplane;
use selvedge_files::deferred;
use selvedge_metrics::Timer;
use selvedge_model::{NodeName, Problem, ServiceName, Severity, Subject, WorkloadId};
use selvedge_netlink::route::{Monitor, RtnetlinkEvent};
use selvedge_plan::Planner;
use selvedge_workloads::{Failure, Reply, Request, Workloads};
use tokio::sync::oneshot;

use crate::{
    Directories, Options,
    event::Event,
    kernel::Kernel,
    listeners::ListenerWatch,
    local,
    mesh::{Endpoint, Roster},
    metrics,
    own_workloads::OwnWorkloads,
    peers::Peers,
    runtime_calls,
    source::{Outcome, Source},
    stale_dnat::StaleDnat,
    status::abridged,
    underlay,
};

/// How long a starting node waits for its server before it serves what it last heard.
const START_PATIENCE: Duration = Duration::from_secs(2);
/// The most events that are taken in before the kernel is written.
const BATCH: usize = 512;
/// Another program's changes are gathered for this long, so that it is not answered in the middle of a flush.
const GATHERING: Duration = Duration::from_millis(100);
/// How long an agent that has handed over goes on answering what was already on its way.
const LAST_ANSWERS: Duration = Duration::from_millis(100);
/// How long it then waits at most for the flows that lead to it to be forgotten.
const LAST_SWEEP: Duration = Duration::from_secs(3);

pub struct Driver<S> {
    node: NodeName,
    directories: Directories,
    source: S,
    workloads: Workloads,
    own: OwnWorkloads,
    listeners: ListenerWatch,
    stale_dnat: StaleDnat,
    planner: Planner,
    kernel: Kernel,
    peers: Peers,
    endpoint: Endpoint,
    programming: Timer,

    /// Until then, or until the server is heard or given up on, nothing is planned.
    holding: Option<Instant>,
    /// Why the server is not heard, and since when.
    stale: Option<(String, Instant)>,
    /// When the events were taken in that the kernel does not hold yet.
    heard: Option<Instant>,
    /// Whether runtimes have been told of the plugin.
    announced: bool,
    problems: BTreeSet<Problem>,
}

/// A driver on its thread.
pub struct Running<News> {
    events: Sender<Event<News>>,
    ended: oneshot::Receiver<()>,
}

impl<News> Running<News> {
    pub async fn stop(self) -> Result<()> {
        _ = self.events.send(Event::Stop);
        self.ended.await.context("the driver ended unexpectedly")
    }
}

impl<S: Source> Driver<S> {
    /// Writes nothing but the removal of workloads that are gone, and that only once all files were read.
    pub fn open(
        options: &Options,
        node: NodeName,
        mut source: S,
        first: S::News,
        events: Sender<Event<S::News>>,
    ) -> Result<Self> {
        let directories = options.directories.clone();

        let mut workloads = Workloads::open(&directories.state, &directories.run)?;
        let noticed = events.clone();
        let dataplane = Dataplane::open(options.for_dataplane(), move |notice| {
            _ = noticed.send(Event::Dataplane(notice))
        })?;
        hear_of_host(&[dataplane.routing_port()?, workloads.routing_port()?], &events)?;
        let (asked, woken) = (events.clone(), events.clone());
        let endpoint = Endpoint::new(move || local::ask(&asked, Event::Roster).flatten());
        let peers = Peers::start(node.clone(), options.probe_rate, &directories.run, move |finding| {
            _ = events.send(Event::Peers(finding))
        })?;

        let (mut planner, mut own) = (Planner::new(node.clone()), OwnWorkloads::new(node.clone()));
        planner.cluster_mut().set_unreachable(peers.unreachable.clone());
        source.hear_of_unreachable(&peers.unreachable);
        let stale = source.hear(first, planner.cluster_mut(), &mut own);
        workloads.prune_dead();
        workloads.repair();
        // Before anyone listens: an empty report would tell the cluster that all workloads are gone.
        source.report_workloads(&workloads);
        Ok(Self {
            listeners: ListenerWatch::open(&directories.state)?,
            kernel: Kernel::new(node.clone(), dataplane, options.check_period, S::OPENS_FIREWALL)
                .with_waker(move || _ = woken.send(Event::Wake)),
            holding: stale.as_ref().map(|_| Instant::now() + START_PATIENCE),
            stale_dnat: StaleDnat::default(),
            announced: false,
            heard: None,
            programming: metrics::programming_timer(),
            endpoint,
            problems: BTreeSet::new(),
            node,
            directories,
            source,
            workloads,
            own,
            planner,
            peers,
            stale: stale.map(|why| (why, Instant::now())),
        })
    }

    /// Also opens the local socket.
    pub fn start(
        self,
        events: Sender<Event<S::News>>,
        inbox: Receiver<Event<S::News>>,
    ) -> Result<Running<S::News>> {
        tracing::info!("selvedge {} is node {:?}", env!("CARGO_PKG_VERSION"), self.node.as_str());
        local::serve(&self.directories.run, events.clone())?;
        let (done, ended) = oneshot::channel();
        thread::Builder::new().name("driver".into()).spawn(move || {
            self.run(&inbox);
            done.send(())
        })?;
        Ok(Running { events, ended })
    }

    fn run(mut self, events: &Receiver<Event<S::News>>) {
        loop {
            self.settle();
            self.workloads.commit();
            let due = self.due();
            let first = events
                .recv_timeout(due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now())));

            self.heard.get_or_insert_with(Instant::now);
            for event in first.into_iter().chain(events.try_iter().take(BATCH)) {
                match event {
                    Event::News(news) => {
                        let stale = self.source.hear(news, self.planner.cluster_mut(), &mut self.own);
                        self.set_stale(stale);
                    }
                    Event::Runtime(request, namespace, reply) => {
                        _ = reply.send(self.answer_runtime(request, namespace.as_ref().map(AsFd::as_fd)))
                    }
                    Event::Status(reply) => {
                        self.settle();
                        self.kernel.look_around(self.planner.plan());
                        _ = reply.send(self.status());
                    }
                    Event::Metrics(reply) => _ = reply.send(self.metrics()),
                    Event::Roster(reply) => _ = reply.send(Roster::new(&self.node, self.planner.plan())),
                    Event::Explain(query, reply) => {
                        self.settle();
                        self.source.explain(&self.planner, query, reply);
                    }
                    Event::Dataplane(notice) => self.kernel.hear(notice),
                    Event::Pause(time, reply) => {
                        self.kernel.repair.pause(time);
                        self.source.pause_repair(time);
                        _ = reply.send(());
                    }
                    Event::Altered(alterations) => self.hear_of_alterations(&alterations),
                    Event::Peers(finding) => {
                        self.peers.hear(finding, self.planner.cluster_mut());
                        self.source.hear_of_unreachable(self.planner.cluster().unreachable());
                    }
                    Event::Firewall => self.kernel.hear_of_firewall(self.planner.plan()),

                    Event::Wake => {}
                    Event::Stop => return self.hand_over(events),
                }
            }
        }
    }

    fn hear_of_alterations(&mut self, alterations: &[RtnetlinkEvent]) {
        if alterations
            .iter()
            .any(|it| matches!(it, RtnetlinkEvent::Link { is_gone: true, .. } | RtnetlinkEvent::Lost))
        {
            self.workloads.prune_dead();
        }

        self.kernel.hear_of_alterations(alterations, self.planner.plan());
        self.kernel.repair.doubts.workloads |=
            alterations.iter().any(|it| self.workloads.need_repair_after(it));
        if alterations.iter().any(underlay::may_be_changed_by) {
            self.source.hear_of_interfaces();
        }
    }

    fn hand_over(mut self, events: &Receiver<Event<S::News>>) {
        self.workloads.commit();
        if self.source.hand_over(self.planner.cluster_mut()) {
            self.settle();
            thread::sleep(LAST_ANSWERS);
            self.source.withdraw(self.planner.cluster_mut());
            self.settle();
            let end = Instant::now() + LAST_SWEEP;
            while !self.kernel.is_swept()
                && let Some(left) = end.checked_duration_since(Instant::now())
            {
                if let Ok(Event::Dataplane(notice)) = events.recv_timeout(left) {
                    self.kernel.hear(notice);
                }
            }
        }
    }

    /// When there is work to do even if nothing happens.
    fn due(&self) -> Option<Instant> {
        let due = [self.kernel.due(), self.listeners.due(&self.planner)].into_iter().flatten().min();
        let is_writing = deferred::is_pending() || !self.write_failures().is_empty();
        let retry = is_writing.then(|| Instant::now() + deferred::RETRY_PERIOD);
        self.holding.or(due).filter(|_| self.source.is_complete()).into_iter().chain(retry).min()
    }

    fn settle(&mut self) {
        self.source.tend(&mut self.workloads, self.planner.cluster_mut(), &self.own);
        self.apply();
        self.workloads.flush();
    }

    fn apply(&mut self) {
        let changed = self.workloads.take_changed();
        if !changed.is_empty() {
            self.source.report_workloads(&self.workloads);
        }
        if let Some(local) = &self.planner.plan().local {
            self.stale_dnat.follow(local, &self.workloads, &changed);
        }
        let all = self.workloads.iter().map(|(id, _)| id);
        self.own.add(self.planner.cluster_mut(), changed, all, |id| self.workloads.get(id));
        self.holding.take_if(|until| *until <= Instant::now());
        if self.holding.is_some() || !self.source.is_complete() {
            self.heard = None;
            return;
        }
        self.listeners.follow(&mut self.planner);
        let (delta, was_failing) = (self.planner.replan(), self.kernel.failure().is_some());
        self.source.lease().into_iter().for_each(|until| self.kernel.set_lease(until));
        self.kernel.apply(self.planner.plan(), &delta, self.source.position());
        if std::mem::take(&mut self.kernel.doubts_workloads) {
            self.kernel.repair.note(&self.workloads.repair());
        }
        // A write that has failed is still to be timed.
        let heard = self.heard.take_if(|_| self.kernel.failure().is_none());
        heard
            .filter(|_| delta != Default::default() || was_failing)
            .into_iter()
            .for_each(|heard| self.programming.observe(heard.elapsed()));
        self.endpoint.follow(self.planner.plan());
        self.peers.follow(self.planner.cluster(), self.planner.plan(), &delta);
        self.gather_problems();

        let (cluster, plan, obstacle) = (self.planner.cluster(), self.planner.plan(), self.obstacle());
        let outcome = Outcome { cluster, plan, kernel: &self.kernel, obstacle, problems: &self.problems };
        // Runtimes take the configuration file as the sign that the network is ready.
        if !self.announced && self.source.wants_workloads(&outcome) {
            self.announced = true;
            match (self.source.announce(&self.directories), &outcome.obstacle) {
                (Ok(()), None) => tracing::info!("ready for workloads"),
                (Ok(()), Some(_)) => {}
                (Err(error), _) => {
                    tracing::error!("runtimes will not find the CNI plugin; see --cni-conf-dir: {error:#}")
                }
            }
        }
        self.source.report(&outcome);
    }

    fn set_stale(&mut self, stale: Option<String>) {
        self.holding = None;
        let (before, since) = self.stale.take().unzip();
        match &stale {
            _ if stale == before => {}
            Some(why) => tracing::warn!("{why}"),
            None => tracing::info!("in step with the server"),
        }
        self.stale = stale.map(|why| (why, since.unwrap_or_else(Instant::now)));
    }

    fn answer_runtime(&mut self, request: Request, namespace: Option<BorrowedFd<'_>>) -> Reply {
        let answer = self.carry_out(request.clone(), namespace);
        // A workload that has only just died may have held the address or the host port that is wanted.
        if answer.is_err() && request.target_workload().is_some() && self.workloads.prune_dead() {
            return self.carry_out(request, namespace);
        }
        answer
    }

    /// It returns only when the kernel is written, so a workload is reachable when it starts.
    fn carry_out(&mut self, request: Request, namespace: Option<BorrowedFd<'_>>) -> Reply {
        let attaching = request.target_workload();
        self.settle();
        if request.needs_address() {
            self.source.review_quarantine(&mut self.workloads, self.planner.cluster());
        }
        let obstacle = self.obstacle();
        let mut answer =
            runtime_calls::answer(&mut self.workloads, &self.planner, obstacle, request, namespace);
        self.settle();
        if let Some(id) = attaching.filter(|_| answer.is_ok())
            && let Some(why) = self.host_port_error(&id)
        {
            answer = self.workloads.detach(&id).map_err(Failure::from).and(Err(Failure::Refused(why)));
            self.settle();
        }
        answer
    }

    fn host_port_error(&self, id: &WorkloadId) -> Option<String> {
        let subject = Subject::Service(ServiceName::of_host_ports(id));
        let is_its_error =
            |problem: &&Problem| problem.subject == subject && problem.severity == Severity::Error;
        self.problems.iter().find(is_its_error).map(|problem| problem.message.clone())
    }

    /// Why no workload can be attached.
    fn obstacle(&self) -> Option<String> {
        match &self.planner.plan().local {
            Some(local) if local.overlay.is_some() => return self.kernel.failure().map(str::to_owned),
            Some(local) if !local.network.capabilities.overlay => {
                return Some("its agent only serves services".into());
            }
            _ => {}
        }
        let own = Subject::Node(self.node.clone());
        let known = self.source.problems().into_iter().chain(self.planner.problems().into_iter().cloned());
        (known.filter(|problem| problem.severity == Severity::Error))
            .find_map(|problem| (problem.subject == own).then_some(problem.message))
            .or(self.stale.clone().map(|(why, _)| why))
            .or(Some("it is starting".into()))
    }

    /// Each is logged when it appears.
    fn gather_problems(&mut self) {
        let strays = self.workloads.unknown_links().iter().map(|link| {
            let message = format!(
                "link {link} belongs to no known workload, so it serves nothing; restart its container"
            );
            Problem::warning(Subject::Node(self.node.clone()), message)
        });
        let problems: BTreeSet<_> = (self.planner.problems().into_iter().cloned())
            .chain(self.kernel.problems(self.planner.plan()))
            .chain(self.source.problems())
            .chain(self.own.problems())
            .chain(self.peers.problems())
            .chain(self.listeners.problems(&self.planner))
            .chain(self.write_failures())
            .chain(
                self.stale_dnat
                    .failure
                    .iter()
                    .map(|why| Problem::warning(Subject::Node(self.node.clone()), why)),
            )
            .chain(strays)
            .collect();
        for problem in abridged(problems.difference(&self.problems), &self.node) {
            match problem.severity {
                Severity::Error => tracing::error!("{problem}"),
                Severity::Warning => tracing::warn!("{problem}"),
            }
        }
        self.problems = problems;
    }
}

/// `own` are the ports by which the agent writes routes.
fn hear_of_host<N: Send + 'static>(own: &[u32], events: &Sender<Event<N>>) -> Result<()> {
    let protocols = [selvedge_dataplane::ROUTE_PROTOCOL, selvedge_workloads::ROUTE_PROTOCOL];
    let (mut monitor, altered) = (Monitor::open(own, &protocols)?, events.clone());
    thread::Builder::new().name("routing".into()).spawn(move || {
        while monitor.wait(GATHERING).is_ok_and(|heard| altered.send(Event::Altered(heard)).is_ok()) {}
    })?;
    Ok(())
}
