//! The agent's loop: reconcile, wait for events, handle them.

use std::{
    os::fd::AsFd,
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use selvedge_firewall::Ruleset;
use selvedge_model::NodeName;
use tokio::sync::oneshot;

use crate::{
    api_server, catalog,
    event::{Event, EventQueue, EventSender, next_batch},
    flows,
    host::Host,
    inquiries,
    options::Options,
    runtime_requests,
    source::Source,
};

/// The pause between the steps of a shutdown, in which requests that were already on their way are still answered.
const SHUTDOWN_STEP: Duration = Duration::from_millis(100);
/// How long a shutdown waits for conntrack to drop the flows that lead to this agent.
const SHUTDOWN_GC_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Agent<S: Source> {
    host: Host<S>,
    queue: EventQueue<S::Event>,
}

/// An agent whose loop is running on its thread.
pub struct RunningAgent<E> {
    events: EventSender<E>,
    ended: oneshot::Receiver<()>,
}

impl<E> RunningAgent<E> {
    pub async fn stop(self) -> Result<()> {
        self.events.push(Event::Stop);
        self.ended.await.context("the agent's loop ended unexpectedly")
    }
}

impl<S: Source> Agent<S> {
    /// Reads the node's files and writes none. The source handles `first_event` before it first observes the node.
    pub fn open(
        options: &Options,
        node: NodeName,
        source: S,
        first_event: S::Event,
        queue: EventQueue<S::Event>,
    ) -> Result<Self> {
        Ok(Self { host: Host::open(options, node, source, first_event, &queue.sender())?, queue })
    }

    /// For a source that opens another program's firewall to the cluster. Warnings about dropped traffic are suppressed
    /// until it calls [`EventSender::firewall_configured`], and later whenever `is_pending` says that it has work to do.
    pub fn with_firewall_setup(mut self, is_pending: fn(&Ruleset) -> bool) -> Self {
        self.host.firewall.await_setup(is_pending);
        self
    }

    /// Opens the local socket and starts the loop. It returns once the source has observed the node's workloads, because a
    /// source that connected earlier might report that all of them are gone.
    pub fn start(self) -> Result<RunningAgent<S::Event>> {
        let Self { mut host, queue } = self;
        tracing::info!("selvedge {} is node {:?}", env!("CARGO_PKG_VERSION"), host.node().as_str());
        let events = queue.sender();
        api_server::serve(&host.options.run_dir, events.clone(), host.flows.clone())?;
        let (done, ended) = oneshot::channel();
        let (observed, first_observation) = mpsc::channel();
        thread::Builder::new().name("reconciler".into()).spawn(move || {
            host.observe();
            _ = observed.send(());
            run(host, &queue.receiver);
            done.send(())
        })?;
        first_observation.recv().context("the agent's loop ended unexpectedly")?;
        Ok(RunningAgent { events, ended })
    }
}

fn run<S: Source>(mut host: Host<S>, events: &Receiver<Event<S::Event>>) {
    loop {
        host.reconcile();
        host.delayed_replies.release();
        host.workloads.commit();
        let batch = next_batch(events, host.deadline());
        host.pending_since.get_or_insert_with(Instant::now);
        for event in batch {
            match event {
                Event::Source(event) => host.handle_source_event(event),
                Event::Dataplane(event) => host.handle_dataplane_event(event),
                Event::Rtnetlink(events) => host.handle_rtnetlink_events(events),
                Event::Peers(event) => host.handle_peer_event(event),
                Event::Flows(batch) => flows::handle(&mut host, batch),
                Event::FirewallConfigured => host.firewall.handle_setup_done(),
                Event::Wake => {}
                Event::Stop => return shut_down(host, events),

                Event::Runtime(request, namespace, reply) => {
                    let namespace = namespace.as_ref().map(AsFd::as_fd);
                    let workload = request.target_workload();
                    let result = runtime_requests::handle(&mut host, request, namespace);
                    host.delayed_replies.send(workload, result, reply);
                }
                Event::Status(reply) => _ = reply.send(inquiries::fresh_status(&mut host)),
                Event::Metrics(reply) => _ = reply.send(inquiries::metrics(&mut host)),
                Event::Members(reply) => _ = reply.send(inquiries::members(&host)),
                Event::Explain(query, reply) => inquiries::explain(&mut host, query, reply),
                Event::Services(name, reply) => {
                    let wanted = |other: &_| name.as_ref().is_none_or(|name| name == other);
                    _ = reply.send(host.source.services(host.reconciler.planner.cluster(), &wanted));
                }
                Event::Nodes(reply) => _ = reply.send(catalog::nodes(&host.source, &host.reconciler.planner)),
                Event::Workloads(query, reply) => host.source.list_workloads(query, &host.workloads, reply),
                Event::Policies(reply) => {
                    _ = reply.send(host.source.policies(host.reconciler.planner.cluster()))
                }
                Event::RotateKey(reply) => match (host.keys.rotate(&mut host.reconciler), reply) {
                    (result, Some(reply)) => _ = reply.send(result.map_err(|error| format!("{error:#}"))),
                    (Err(error), None) => tracing::warn!("cannot replace the WireGuard key: {error:#}"),
                    (Ok(_), None) => {}
                },
                Event::PauseRepair(time, reply) => {
                    host.pause_repair(time);
                    _ = reply.send(());
                }
            }
        }
    }
}

fn shut_down<S: Source>(mut host: Host<S>, events: &Receiver<Event<S::Event>>) {
    host.workloads.commit();
    if host.reconciler.dataplane.abandon_clear_lane() {
        host.reconcile();
    }
    let mut has_changed = false;
    while let Some(update) = host.source.shut_down(host.reconciler.planner.cluster()) {
        if std::mem::replace(&mut has_changed, true) {
            thread::sleep(SHUTDOWN_STEP);
        }
        host.apply(update);
        host.reconcile();
    }
    let deadline = Instant::now() + SHUTDOWN_GC_TIMEOUT;
    while has_changed && host.reconciler.is_collecting() && Instant::now() < deadline {
        for event in next_batch(events, Some(deadline)) {
            if let Event::Dataplane(event) = event {
                host.handle_dataplane_event(event);
            }
        }
        host.reconcile();
    }
}
