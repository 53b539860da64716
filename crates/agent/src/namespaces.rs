//! Runs a [`Reconciler`] in each further network namespace that a source names.
//!
//! Each has a thread, because sockets and sysctls belong to the namespace of the thread that opens them, and so that one
//! namespace's rebuild delays no other.

use std::{
    collections::{BTreeSet, HashMap},
    fs::File,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver, Sender, SyncSender},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use selvedge_api::TraceResponse;
use selvedge_dataplane::KernelDataplane;
use selvedge_model::{Change, NodeName, Problem, Subject};
use selvedge_plan::Query;
use tokio::sync::watch;

use crate::{
    event::next_batch,
    flows::Collector,
    options::Options,
    reconciler::Reconciler,
    source::{Changes, NamespaceUpdate},
};

pub struct Namespaces {
    node: NodeName,
    options: Options,
    flows: Collector,
    workers: HashMap<PathBuf, Worker>,
    lease: Option<Instant>,
    unreachable: BTreeSet<NodeName>,
}

/// Dropping it ends the thread, which releases the namespace.
struct Worker {
    commands: Sender<Command>,
    problems: watch::Receiver<Vec<Problem>>,
}

enum Command {
    /// The lease comes with the changes, so that a worker never writes a table before it has its first snapshot.
    Update(Vec<Change>, Option<Instant>),
    Unreachable(BTreeSet<NodeName>),
    PauseRepair(Duration),
    Explain(Query, SyncSender<TraceResponse>),
    Dataplane(selvedge_dataplane::Event),
    Stop,
}

impl Worker {
    fn send(&self, command: Command) {
        // A worker that could not start has said why in its problems.
        _ = self.commands.send(command);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.send(Command::Stop);
    }
}

impl Namespaces {
    pub fn new(node: NodeName, options: Options, flows: Collector) -> Self {
        Self { node, options, flows, workers: HashMap::new(), lease: None, unreachable: BTreeSet::new() }
    }

    pub fn update(&mut self, updates: Vec<NamespaceUpdate>, lease: Option<Instant>) {
        if std::mem::replace(&mut self.lease, lease) != lease {
            self.broadcast(|| Command::Update(Vec::new(), lease));
        }
        for update in updates {
            match update {
                NamespaceUpdate::Add(path, namespace) => {
                    let worker = self.start(&path, namespace);
                    worker.send(Command::Unreachable(self.unreachable.clone()));
                    self.workers.insert(path, worker);
                }
                NamespaceUpdate::Change(path, changes) => {
                    if let Some(worker) = self.workers.get(&path) {
                        worker.send(Command::Update(changes, lease));
                    }
                }
                NamespaceUpdate::Remove(path) => _ = self.workers.remove(&path),
            }
        }
    }

    pub fn set_unreachable(&mut self, nodes: &BTreeSet<NodeName>) {
        if self.unreachable != *nodes {
            self.unreachable = nodes.clone();
            self.broadcast(|| Command::Unreachable(nodes.clone()));
        }
    }

    pub fn pause_repair(&self, time: Duration) {
        self.broadcast(|| Command::PauseRepair(time));
    }

    /// Returns false if the namespace has no running reconciler. Otherwise that one replies.
    pub fn explain(&self, path: &Path, query: Query, reply: SyncSender<TraceResponse>) -> bool {
        self.workers
            .get(path)
            .is_some_and(|worker| worker.commands.send(Command::Explain(query, reply)).is_ok())
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.workers.values().flat_map(|worker| worker.problems.borrow().clone())
    }

    fn broadcast(&self, command: impl Fn() -> Command) {
        for worker in self.workers.values() {
            worker.send(command());
        }
    }

    fn start(&self, path: &Path, namespace: File) -> Worker {
        let (commands, inbox) = mpsc::channel();
        let problems = watch::Sender::new(Vec::new());
        let worker = Worker { commands: commands.clone(), problems: problems.subscribe() };
        let fail = {
            let (node, path, problems) = (self.node.clone(), path.to_owned(), problems.clone());
            move |error: anyhow::Error| {
                let message = format!("cannot serve network namespace {}: {error:#}", path.display());
                problems.send_replace(vec![Problem::error(Subject::Node(node), message)]);
            }
        };
        let (node, options, path) = (self.node.clone(), self.options.clone(), path.to_owned());
        let flows = self.flows.clone();
        let serve = move || -> Result<()> {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            let notify = move |event| _ = commands.send(Command::Dataplane(event));
            let dataplane = KernelDataplane::open(options.for_dataplane(), notify)?;
            let _subscription = flows.subscribe()?;
            run(
                Reconciler::new(node, dataplane, options.check_interval, Instant::now()),
                &path,
                &inbox,
                &problems,
            );
            Ok(())
        };
        let fail_on_thread = fail.clone();
        let thread = thread::Builder::new().name("namespace".into());
        if let Err(error) = thread.spawn(move || serve().map_err(fail_on_thread)) {
            fail(error.into());
        }
        worker
    }
}

fn run(
    mut reconciler: Reconciler,
    path: &Path,
    inbox: &Receiver<Command>,
    problems: &watch::Sender<Vec<Problem>>,
) {
    loop {
        for command in next_batch(inbox, reconciler.lease.and(reconciler.deadline())) {
            match command {
                Command::Update(changes, lease) => {
                    reconciler.update(Changes::Incremental(changes));
                    reconciler.lease = lease;
                }
                Command::Unreachable(nodes) => reconciler.planner.cluster_mut().set_unreachable(nodes),
                Command::PauseRepair(time) => reconciler.repair.pause(time, Instant::now()),
                Command::Dataplane(event) => reconciler.handle(event),
                Command::Explain(query, reply) => {
                    let explanation = selvedge_plan::explain(&reconciler.planner, query, |_| Vec::new());
                    _ = reply.send(TraceResponse { explanation, namespace: Some(path.to_owned()) });
                }
                Command::Stop => return,
            }
        }
        // A table without a lease must not replace the previous agent's, whose lease may still be running.
        if reconciler.lease.is_some() {
            reconciler.reconcile(Instant::now());
            problems.send_replace(reconciler.problems());
        }
    }
}
