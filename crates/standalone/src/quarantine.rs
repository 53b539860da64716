//! Decides when the address of a removed workload may be given out again.
//!
//! Another node can know of a workload only if this node reported it, so one that was never reported is released at once.
//! For the others, the session waits until the server has stored a report without them, and then asks which nodes have
//! not applied that. Such a node holds back only the workloads that were created before it stopped following the cluster.

use std::{
    collections::{BTreeSet, HashSet},
    convert::Infallible,
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use selvedge_agent::{Backoff, send_if_changed};
use selvedge_model::{NodeName, Severity, Subject, Timestamp};
use selvedge_protocol::{
    Client,
    call::{Await, Barrier, Progress, Report},
};
use selvedge_workloads::{QuarantineKey, Quarantined, Verdict, Workloads};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::waker::Waker;

/// Removals within this time share one request to the server.
const BATCH_WINDOW: Duration = Duration::from_millis(250);
/// A dead node keeps every node's request unconfirmed, so it is repeated ever more slowly. An allocation repeats it at once.
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(600));
/// After this long, a node that is not connected and answers no probes is taken for dead, and a full subnet no longer waits for it.
const PRESUMED_DEAD: Duration = Duration::from_secs(600);

/// Shared by the source, which reviews the quarantine, and the session, which talks to the server.
#[derive(Clone)]
pub struct Quarantine {
    report: watch::Sender<Report>,
    /// The workloads whose removal the source wants confirmed.
    wanted: watch::Sender<Vec<QuarantineKey>>,
    shared: Arc<Mutex<Shared>>,
    waker: Waker,
}

#[derive(Default)]
struct Shared {
    /// The addresses that were in any report since they were last released, or that an earlier run may have reported.
    reported: HashSet<IpAddr>,
    has_reviewed: bool,
    /// The addresses that the store may list for this node now. None until a report is acknowledged.
    stored: Option<HashSet<IpAddr>>,
    confirmation: Confirmation,
}

/// The server's last answer.
#[derive(Default)]
struct Confirmation {
    /// Every node but the `lagging` ones has applied the removal of these.
    removed: HashSet<QuarantineKey>,
    lagging: Vec<LaggingNode>,
}

struct LaggingNode {
    name: NodeName,
    is_connected: bool,
    /// It has no workload in its kernel that was created after this time.
    stopped: Timestamp,
}

impl Quarantine {
    pub fn new(report: watch::Sender<Report>, waker: Waker) -> Self {
        Self { report, wanted: watch::Sender::default(), shared: Arc::default(), waker }
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `listed` are addresses that the store has for this node's workloads.
    pub fn review(&self, workloads: &mut Workloads, listed: Vec<IpAddr>, unreachable: &BTreeSet<NodeName>) {
        let unknown = if listed.is_empty() { listed } else { workloads.quarantine_unknown(listed) };
        // Read first: the session notes a report as sent while it still borrows it, so no report can slip between the two reads.
        let about_to_send = addresses_in(&self.report.borrow());
        let mut shared = self.lock();
        shared.reported.extend(unknown);
        if !std::mem::replace(&mut shared.has_reviewed, true) {
            shared.reported.extend(workloads.iter().flat_map(|(_, workload)| &workload.addresses));
            shared.reported.extend(workloads.quarantined().iter().flat_map(|entry| &entry.addresses));
        }
        let now = SystemTime::now();
        workloads.review_quarantine(|entry| {
            let is_known = |address| shared.reported.contains(address) || about_to_send.contains(address);
            if !entry.addresses.iter().any(is_known) {
                return Verdict::Release;
            }
            let verdict = shared.confirmation.judge(entry, unreachable, now);
            if verdict == Verdict::Release {
                for address in &entry.addresses {
                    shared.reported.remove(address);
                }
            }
            verdict
        });
        send_if_changed(&self.wanted, workloads.quarantined().iter().map(Quarantined::key).collect());
    }

    /// Has the session ask again soon, because an address is needed.
    pub fn hurry(&self) {
        self.wanted.send_if_modified(|wanted| !wanted.is_empty());
    }

    /// Call this while the report is still borrowed from its channel.
    pub fn note_sent(&self, report: &Report) {
        let (mut shared, addresses) = (self.lock(), addresses_in(report));
        if let Some(stored) = &mut shared.stored {
            stored.extend(&addresses);
        }
        shared.reported.extend(addresses);
    }

    /// Call this once the server has acknowledged a report with these addresses.
    pub fn note_stored(&self, addresses: HashSet<IpAddr>) {
        self.lock().stored = Some(addresses);
    }

    /// Runs for as long as the connection does. A failed request is just repeated: the watch notices a broken connection.
    pub async fn confirm(&self, client: &Client, progress: &watch::Sender<Progress>) -> Infallible {
        self.lock().stored = None;
        let (mut wanted, mut backoff) = (self.wanted.subscribe(), RETRY_BACKOFF);
        loop {
            sleep(BATCH_WINDOW).await;
            let keys = wanted.borrow_and_update().clone();
            if keys.is_empty() {
                _ = wanted.changed().await;
                continue;
            }
            if let Some(confirmation) = self.request_confirmation(client, progress, keys).await {
                self.lock().confirmation = confirmation;
                self.waker.wake();
            }
            if timeout(backoff.next_delay(), wanted.changed()).await.is_ok() {
                backoff.reset();
            }
        }
    }

    async fn request_confirmation(
        &self,
        client: &Client,
        progress: &watch::Sender<Progress>,
        keys: Vec<QuarantineKey>,
    ) -> Option<Confirmation> {
        let mut listed = addresses_in(&self.report.borrow());
        listed.extend(self.lock().stored.as_ref()?);
        let removed = keys
            .into_iter()
            .filter(|(addresses, _)| !addresses.iter().any(|address| listed.contains(address)));
        let removed = removed.collect();

        // This node's own position may be from before the report was stored. The answer has the store's present one.
        let own = progress.borrow().applied?;
        let mut barrier = client.call(Await { position: own }).await.ok()?;
        if let Some(position) = barrier.position.filter(|present| present.revision > own.revision) {
            barrier = client.call(Await { position }).await.ok()?;
        }
        Some(Confirmation { removed, lagging: lagging_nodes(&barrier, SystemTime::now()) })
    }
}

pub fn addresses_in(report: &Report) -> HashSet<IpAddr> {
    report.workloads.values().flat_map(|workload| &workload.addresses).copied().collect()
}

fn lagging_nodes(barrier: &Barrier, now: SystemTime) -> Vec<LaggingNode> {
    let is_failing = |name: &NodeName| {
        barrier.problems.iter().any(|(reporter, problem)| {
            reporter == name
                && problem.severity == Severity::Error
                && problem.subject == Subject::Node(name.clone())
        })
    };
    let nodes = (barrier.absent.iter().map(|name| (name, false)))
        .chain(barrier.pending.iter().map(|name| (name, true)));
    let describe = |(name, is_connected): (&NodeName, bool)| {
        // A connected node may have written more than it has reported, unless it cannot write its kernel.
        let unchanged_for = barrier.unchanged_for.get(name).filter(|_| !is_connected || is_failing(name));
        let stopped = unchanged_for.and_then(|&time| now.checked_sub(time));
        LaggingNode {
            name: name.clone(),
            is_connected,
            stopped: stopped.map_or(Timestamp(u64::MAX), Timestamp::from),
        }
    };
    nodes.map(describe).collect()
}

impl Confirmation {
    fn judge(&self, entry: &Quarantined, unreachable: &BTreeSet<NodeName>, now: SystemTime) -> Verdict {
        if !self.removed.contains(&entry.key()) {
            return Verdict::Hold(
                "the server has not confirmed that they know it is gone; see `selvedge status`".into(),
            );
        }
        let long_ago = Timestamp::from(now - PRESUMED_DEAD);
        let mut verdict = Verdict::Release;
        for node in self.lagging.iter().filter(|node| entry.in_use_since() <= node.stopped) {
            let name = node.name.as_str();
            if node.is_connected {
                return Verdict::Hold(format!(
                    "node {name:?} has not applied its removal; see `selvedge status`"
                ));
            }
            if !unreachable.contains(&node.name) || node.stopped.min(entry.removed) > long_ago {
                return Verdict::Hold(format!(
                    "node {name:?} is not connected to the server; start its agent, \
                     or run `selvedge delete node {name}` if it is gone"
                ));
            }
            verdict = Verdict::LastResort;
        }
        verdict
    }
}

#[cfg(test)]
mod tests {
    use selvedge_model::Problem;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// Judges a workload that was created `age` minutes ago and removed just now, when node "n" has not changed for `silence` minutes.
    fn judge(mut barrier: Barrier, silence: u32, age: u32, is_unreachable: bool) -> Verdict {
        let (now, node) = (SystemTime::now(), NodeName::new("n"));
        barrier.unchanged_for.insert(node.clone(), silence * MINUTE);
        let entry = Quarantined::new(vec![[10, 32, 0, 2].into()], (now - age * MINUTE).into());
        let confirmation =
            Confirmation { removed: [entry.key()].into(), lagging: lagging_nodes(&barrier, now) };
        confirmation.judge(&entry, &is_unreachable.then_some(node).into_iter().collect(), now)
    }

    #[test]
    fn an_absent_node_holds_back_what_it_may_know_until_it_is_presumed_dead() {
        let absent = || Barrier { absent: vec![NodeName::new("n")], ..Barrier::default() };
        assert_eq!(judge(absent(), 5, 4, false), Verdict::Release);
        assert!(
            matches!(judge(absent(), 5, 6, true), Verdict::Hold(reason) if reason.contains("delete node n"))
        );
        assert!(matches!(judge(absent(), 500, 600, false), Verdict::Hold(_)), "its kernel still answers");
        assert_eq!(judge(absent(), 11, 600, true), Verdict::LastResort);
    }

    #[test]
    fn a_successor_is_held_for_a_node_that_knows_only_its_predecessor() {
        let (now, node) = (SystemTime::now(), NodeName::new("n"));
        let mut barrier = Barrier { absent: vec![node.clone()], ..Barrier::default() };
        barrier.unchanged_for.insert(node, 5 * MINUTE);
        let mut entry = Quarantined::new(vec![[10, 32, 0, 2].into()], (now - MINUTE).into());
        entry.inherited = Some((now - 6 * MINUTE).into());
        let confirmation =
            Confirmation { removed: [entry.key()].into(), lagging: lagging_nodes(&barrier, now) };
        assert!(matches!(confirmation.judge(&entry, &BTreeSet::new(), now), Verdict::Hold(_)));
    }

    #[test]
    fn a_connected_node_holds_back_everything_unless_it_cannot_write_its_kernel() {
        let node = NodeName::new("n");
        let pending = |problems| Barrier { pending: vec![node.clone()], problems, ..Barrier::default() };
        let failing = || vec![(node.clone(), Problem::error(Subject::Node(node.clone()), "no nftables"))];
        assert!(matches!(judge(pending(Vec::new()), 500, 4, true), Verdict::Hold(_)));
        assert!(matches!(judge(pending(failing()), 500, 600, true), Verdict::Hold(_)));
        assert_eq!(judge(pending(failing()), 500, 4, false), Verdict::Release);
    }
}
