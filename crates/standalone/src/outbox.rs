//! What the source tells the session. Each channel holds a state, so the session only ever sends the newest.

use selvedge_model::Subnet;
use selvedge_protocol::call::{AnnounceKey, Progress, Report};
use tokio::sync::watch;

use crate::{policy::Rollout, quarantine::Quarantine, waker::Waker};

#[derive(Clone)]
pub struct Outbox {
    pub report: watch::Sender<Report>,
    pub progress: watch::Sender<Progress>,
    /// None while the server has what it should.
    pub key: watch::Sender<Option<AnnounceKey>>,
    /// The node's last known subnets, which it asks for when it joins again.
    pub subnets: watch::Sender<Vec<Subnet>>,
    /// Marked as changed when the host's links or addresses change.
    pub interfaces: watch::Sender<()>,
    pub quarantine: Quarantine,
    pub rollout: Rollout,
}

impl Outbox {
    pub fn new(waker: &Waker) -> Self {
        let report = watch::Sender::default();
        Self {
            quarantine: Quarantine::new(report.clone(), waker.clone()),
            rollout: Rollout::new(waker.clone()),
            report,
            progress: watch::Sender::default(),
            key: watch::Sender::default(),
            subnets: watch::Sender::default(),
            interfaces: watch::Sender::default(),
        }
    }
}
