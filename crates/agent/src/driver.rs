//! The agent's loop: take in what has happened, plan, write the kernel, and tell whoever is waiting.

use std::{
    collections::BTreeSet,
    os::fd::OwnedFd,
    sync::mpsc::{Receiver, Sender, SyncSender},
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_dataplane::Dataplane;
use selvedge_model::{NodeName, Problem, ServiceName, Severity, Subject, WorkloadId};
use selvedge_plan::Planner;
use selvedge_protocol::{
    Position,
    call::{Progress, Report},
};
use selvedge_workloads::{Failure, LINK_PREFIX, Reply, Request, Workloads, cni, socket};

use crate::{
    Directories, Options, Status,
    cache::Cache,
    event::{Event, Outbox, post},
    kernel::Kernel,
    listeners::ListenerWatch,
    mirror::Mirror,
    runtime_calls,
    status::abridged,
};

/// How long a starting node waits for its server before it serves what it last heard.
const START_PATIENCE: Duration = Duration::from_secs(2);
/// The most events that are taken in before the kernel is written.
const BATCH: usize = 512;

pub struct Driver {
    node: NodeName,
    directories: Directories,
    cache: Cache,
    mirror: Mirror,
    workloads: Workloads,
    listeners: ListenerWatch,
    planner: Planner,
    kernel: Kernel,
    outbox: Outbox,

    /// Until then, or until the server is heard or given up on, nothing is planned.
    holding: Option<Instant>,
    stale: Option<String>,
    /// Whether runtimes have been told that the node can take workloads.
    announced: bool,
    problems: BTreeSet<Problem>,
}

impl Driver {
    /// Writes nothing but the removal of workloads that are gone, and that only once all files were read.
    pub fn open(options: &Options, node: NodeName, events: Sender<Event>) -> Result<(Self, Outbox)> {
        let directories = options.directories.clone();
        let (cache, snapshot) = Cache::open(&directories.state)?;
        let workloads = Workloads::open(&directories.state)?;
        let (track_overlay, run_dir) = (options.track_overlay, directories.run.clone());
        let settings = selvedge_dataplane::Options { workload_links: LINK_PREFIX, track_overlay, run_dir };
        let dataplane = Dataplane::open(settings, move |notice| _ = events.send(Event::Dataplane(notice)))?;
        let mut driver = Self {
            mirror: Mirror::new(node.clone()),
            planner: Planner::new(node.clone()),
            listeners: ListenerWatch::open()?,
            kernel: Kernel::new(dataplane, options.check_period),
            outbox: Outbox::default(),
            holding: Some(Instant::now() + START_PATIENCE),
            stale: Some("it has not heard from a server yet".into()),
            announced: false,
            problems: BTreeSet::new(),
            node,
            directories,
            cache,
            workloads,
        };
        if let Some(snapshot) = snapshot {
            driver.mirror.update(driver.planner.cluster_mut(), snapshot);
        }
        driver.workloads.reap();
        // Before the session starts: an empty report would tell the cluster that all workloads are gone.
        driver.take_in_workloads();
        let outbox = driver.outbox.clone();
        Ok((driver, outbox))
    }

    pub fn position(&self) -> Option<Position> {
        self.mirror.position
    }

    pub fn run(mut self, events: &Receiver<Event>) {
        loop {
            let due = self.due();
            let first = events
                .recv_timeout(due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now())));
            for event in first.into_iter().chain(events.try_iter().take(BATCH)) {
                match event {
                    Event::Update(update, _permit) => {
                        self.cache.record(&update);
                        self.mirror.update(self.planner.cluster_mut(), update);
                        self.set_stale(None);
                    }
                    Event::Offline(why) => self.set_stale(Some(why)),
                    Event::Runtime(request, namespace, reply) => {
                        self.answer_runtime(request, namespace, &reply)
                    }
                    Event::Status(reply) => _ = reply.send(self.status()),
                    Event::Dataplane(notice) => self.kernel.hear(notice),
                    Event::LinkRemoved => self.workloads.reap(),
                    Event::Stop => return,
                }
            }
            self.settle();
        }
    }

    /// When there is work to do even if nothing happens.
    fn due(&self) -> Option<Instant> {
        self.mirror.position?;
        self.holding.or([self.kernel.due(), self.listeners.due(&self.planner)].into_iter().flatten().min())
    }

    fn settle(&mut self) {
        self.take_in_workloads();
        self.holding.take_if(|until| *until <= Instant::now());
        if self.holding.is_some() || self.mirror.position.is_none() {
            return;
        }
        let polls = self.listeners.due(&self.planner).is_some_and(|due| due <= Instant::now());
        if polls || self.planner.has_new_ports() {
            self.listeners.refresh(&mut self.planner);
        }
        let delta = self.planner.replan();
        self.kernel.apply(self.planner.plan(), &delta, self.mirror.position);
        if !self.announced && self.obstacle().is_none() {
            self.announce();
        }
        self.gather_problems();
        let problems = abridged(&self.problems, &self.node);
        post(&self.outbox.progress, Progress { applied: self.kernel.applied, problems });
    }

    fn take_in_workloads(&mut self) {
        let changed = self.workloads.take_changed();
        if !changed.is_empty() {
            let workloads =
                self.workloads.iter().map(|(id, workload)| (id.clone(), workload.clone())).collect();
            post(&self.outbox.report, Report { workloads });
        }
        self.mirror.add_workloads(self.planner.cluster_mut(), &self.workloads, changed);
        if let Some(node) = self.planner.cluster().node(&self.node) {
            post(&self.outbox.subnets, node.subnets.clone());
        }
    }

    fn set_stale(&mut self, stale: Option<String>) {
        self.holding = None;
        match &stale {
            _ if stale == self.stale => {}
            Some(why) => tracing::warn!("{why}"),
            None => tracing::info!("in step with the server"),
        }
        self.stale = stale;
    }

    /// The runtime hears back only when the kernel is written, so a workload is reachable when it starts.
    fn answer_runtime(&mut self, request: Request, namespace: Option<OwnedFd>, reply: &SyncSender<Reply>) {
        let attaching = match &request {
            Request::Attach(attach) => Some(attach.interface.id()),
            _ => None,
        };
        // A dead workload may still hold the address or the host port that is wanted.
        self.workloads.reap();
        self.settle();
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
        _ = reply.send(answer);
    }

    fn host_port_error(&self, id: &WorkloadId) -> Option<String> {
        let subject = Subject::Service(ServiceName::of_host_ports(id));
        let is_its_error =
            |problem: &&Problem| problem.subject == subject && problem.severity == Severity::Error;
        self.problems.iter().find(is_its_error).map(|problem| problem.message.clone())
    }

    /// Why no workload can be attached.
    fn obstacle(&self) -> Option<String> {
        if self.planner.plan().local.is_some() {
            return self.kernel.failure().map(str::to_owned);
        }
        let own = Subject::Node(self.node.clone());
        let planned = self.planner.problems().into_iter().find(|problem| problem.subject == own);
        planned
            .map(|problem| problem.message.clone())
            .or(self.stale.clone())
            .or(Some("it is starting".into()))
    }

    /// Runtimes take the configuration file as the sign that the network is ready.
    fn announce(&mut self) {
        self.announced = true;
        match cni::install_configuration(&self.directories.cni_conf, &socket::path(&self.directories.run)) {
            Ok(()) => tracing::info!("ready for workloads"),
            Err(error) => {
                tracing::error!("runtimes will not find the CNI plugin; see --cni-conf-dir: {error:#}")
            }
        }
    }

    /// Each is logged when it appears.
    fn gather_problems(&mut self) {
        let unheard =
            self.listeners.failures.iter().map(|why| Problem::warning(Subject::Node(self.node.clone()), why));
        let strays = self.workloads.strays().iter().map(|link| {
            let message = format!(
                "link {link} belongs to no known workload, so it serves nothing; restart its container"
            );
            Problem::warning(Subject::Node(self.node.clone()), message)
        });
        let problems: BTreeSet<_> = (self.planner.problems().into_iter().cloned())
            .chain(self.kernel.problems(self.planner.plan(), &self.node))
            .chain(self.mirror.problems())
            .chain(unheard)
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

    fn status(&mut self) -> Status {
        self.kernel.look_for_dropping_chains();
        self.settle();
        let plan = self.planner.plan();
        Status {
            node: self.node.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            stale: self.stale.clone(),
            revision: self.mirror.position.map(|position| position.revision),
            applied_revision: self.kernel.applied.map(|position| position.revision),
            address: plan.local.as_ref().map(|local| local.address),
            subnets: plan.local.iter().flat_map(|local| local.subnets.clone()).collect(),
            mtu: plan.local.as_ref().map(|local| local.mtu),
            peers: plan.peers.len(),
            direct_peers: plan.peers.values().filter(|peer| peer.direct).count(),
            frontends: plan.frontends.len(),
            workloads: self.workloads.iter().len(),
            full_checks: self.kernel.full_checks,
            problems: abridged(&self.problems, &self.node),
        }
    }
}
