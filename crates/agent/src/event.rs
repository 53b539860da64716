//! The queue by which other threads and tasks reach the agent's loop.

use std::{
    os::fd::OwnedFd,
    sync::mpsc::{self, Receiver, Sender, SyncSender},
    time::{Duration, Instant},
};

use selvedge_api::{
    NodeSummary, PolicySummary, ServiceSummary, Status, TraceResponse, WorkloadList, WorkloadQuery,
    mesh::Members,
};
use selvedge_model::{PublicKey, ServiceName};
use selvedge_netlink::route::RtnetlinkEvent;
use selvedge_plan::Query;
use selvedge_workloads::{Reply, Request};

use crate::{flows::Batch, peers::PeerEvent};

/// The most events that are handled before the kernel is programmed.
const MAX_BATCH: usize = 512;

pub enum Event<E> {
    Source(E),
    Dataplane(selvedge_dataplane::Event),
    Rtnetlink(Vec<RtnetlinkEvent>),
    Peers(PeerEvent),
    Flows(Batch),
    FirewallConfigured,
    Wake,
    Stop,

    Runtime(Request, Option<OwnedFd>, SyncSender<Reply>),
    Status(SyncSender<Status>),
    Metrics(SyncSender<String>),
    Members(SyncSender<Option<Members>>),
    Explain(Query, SyncSender<TraceResponse>),
    Services(Option<ServiceName>, SyncSender<Vec<ServiceSummary>>),
    Nodes(SyncSender<Vec<NodeSummary>>),
    Workloads(WorkloadQuery, SyncSender<WorkloadList>),
    Policies(SyncSender<Vec<PolicySummary>>),
    PauseRepair(Duration, SyncSender<()>),
    RotateKey(Option<SyncSender<Result<PublicKey, String>>>),
}

/// A source creates the queue before the agent, so that its tasks can have senders. `E` is the source's event type.
pub struct EventQueue<E> {
    sender: EventSender<E>,
    pub(crate) receiver: Receiver<Event<E>>,
}

impl<E> Default for EventQueue<E> {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel();
        Self { sender: EventSender(sender), receiver }
    }
}

impl<E> EventQueue<E> {
    pub fn sender(&self) -> EventSender<E> {
        self.sender.clone()
    }
}

/// The methods that return a bool return false once the agent has stopped.
pub struct EventSender<E>(Sender<Event<E>>);

impl<E> Clone for EventSender<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E> EventSender<E> {
    /// Queues an event for [`Source::handle`](crate::Source::handle).
    pub fn send(&self, event: E) -> bool {
        self.push(Event::Source(event))
    }

    /// Makes the loop run a round, and so call [`Source::observe`](crate::Source::observe).
    pub fn wake(&self) -> bool {
        self.push(Event::Wake)
    }

    /// Says that the source has checked or changed another program's firewall rules.
    pub fn firewall_configured(&self) -> bool {
        self.push(Event::FirewallConfigured)
    }

    /// Blocks until the agent has carried out a container runtime's request. None if the agent has stopped.
    pub fn call_for_runtime(&self, request: Request) -> Option<Reply> {
        self.call(|reply| Event::Runtime(request, None, reply))
    }

    pub(crate) fn push(&self, event: Event<E>) -> bool {
        self.0.send(event).is_ok()
    }

    /// Blocks until the loop replies. None if the agent has stopped.
    pub(crate) fn call<T>(&self, event: impl FnOnce(SyncSender<T>) -> Event<E>) -> Option<T> {
        let (reply, response) = mpsc::sync_channel(1);
        self.push(event(reply));
        response.recv().ok()
    }
}

/// Waits for a message or for the deadline, and then returns what is queued.
pub fn next_batch<T>(receiver: &Receiver<T>, deadline: Option<Instant>) -> Vec<T> {
    let timeout =
        deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
    receiver.recv_timeout(timeout).into_iter().chain(receiver.try_iter().take(MAX_BATCH)).collect()
}
