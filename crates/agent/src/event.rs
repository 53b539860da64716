//! What passes between the driver and the rest of the agent.

use std::{os::fd::OwnedFd, sync::mpsc::SyncSender};

use selvedge_dataplane::Notice;
use selvedge_model::Subnet;
use selvedge_protocol::{
    Update,
    call::{Progress, Report},
};
use selvedge_workloads::{Reply, Request};
use tokio::sync::{OwnedSemaphorePermit, watch};

use crate::Status;

pub enum Event {
    /// Complete and in order. The permit bounds how many can be queued.
    Update(Update, OwnedSemaphorePermit),
    /// The server cannot be heard, for this reason.
    Offline(String),
    Runtime(Request, Option<OwnedFd>, SyncSender<Reply>),
    Status(SyncSender<Status>),
    Dataplane(Notice),
    LinkRemoved,
    Stop,
}

/// What the server should know. Each is a state, so the session only ever sends the newest.
#[derive(Clone, Default)]
pub struct Outbox {
    pub report: watch::Sender<Report>,
    pub progress: watch::Sender<Progress>,
    pub subnets: watch::Sender<Vec<Subnet>>,
}

/// Wakes the session only if the value differs.
pub fn post<T: PartialEq>(slot: &watch::Sender<T>, new: T) {
    if *slot.borrow() != new {
        slot.send_replace(new);
    }
}
