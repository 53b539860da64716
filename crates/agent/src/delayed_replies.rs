//! Delays the response to a runtime until the cluster knows its new workload. The workload's first connection would
//! otherwise reach a node that does not yet allow it. The loop goes on meanwhile, since the news arrives as an event.

use std::{
    collections::BTreeSet,
    sync::mpsc::SyncSender,
    time::{Duration, Instant},
};

use selvedge_model::WorkloadId;
use selvedge_workloads::Reply;

/// After this the workload starts anyway. It stays closed until its labels are known.
const MAX_DELAY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct DelayedReplies {
    /// See [`Update::awaited`](crate::Update::awaited).
    pub awaited: BTreeSet<WorkloadId>,
    /// Oldest first.
    replies: Vec<Delayed>,
}

struct Delayed {
    workload: WorkloadId,
    until: Instant,
    reply: Reply,
    to: SyncSender<Reply>,
}

impl DelayedReplies {
    /// Sends the reply at once, unless it reports the attachment of an awaited workload.
    pub fn send(&mut self, workload: Option<WorkloadId>, reply: Reply, to: SyncSender<Reply>) {
        match workload.filter(|id| reply.is_ok() && self.awaited.contains(id)) {
            Some(workload) => {
                self.replies.push(Delayed { workload, until: Instant::now() + MAX_DELAY, reply, to })
            }
            None => _ = to.send(reply),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.replies.first().map(|delayed| delayed.until)
    }

    /// Call this after the kernel is programmed.
    pub fn release(&mut self) {
        let now = Instant::now();
        let is_due =
            |delayed: &mut Delayed| delayed.until <= now || !self.awaited.contains(&delayed.workload);
        for Delayed { reply, to, .. } in self.replies.extract_if(.., is_due) {
            _ = to.send(reply);
        }
    }
}

/// The workloads are attached, so their runtimes must not be left to think that they are not.
impl Drop for DelayedReplies {
    fn drop(&mut self) {
        self.awaited.clear();
        self.release();
    }
}
