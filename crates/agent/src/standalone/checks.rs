//! Runs services' health checks on this node's workloads.
//!
//! Each attempt takes a socket until it ends. Services share a fixed number of those fairly, so checks that hang delay
//! only their own service's. The time that an attempt waits for its turn does not count towards its timeout.

mod attempt;

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use selvedge_listener::{Slots, descriptors};
use selvedge_model::{BackendState, Check, Cluster, Health, ServiceName, Timestamp, Workload, WorkloadId};
use selvedge_workloads::Workloads;
use tokio::{runtime::Handle, task::JoinHandle, time::sleep};

use self::attempt::Outcome;
use super::Bell;

/// A check, and the port that it is for.
pub type Probe = (Check, u16);

/// How soon one that is out is tried again, unless its interval is shorter.
const RETRY: Duration = Duration::from_millis(200);
/// Each takes one of the gateway's ephemeral ports too.
const MOST_ATTEMPTS: usize = 4096;

/// One workload in one service.
type Post = (WorkloadId, Timestamp, ServiceName);

pub struct Checks {
    runtime: Handle,
    bell: Bell,
    attempts: Slots<ServiceName>,
    running: HashMap<Post, Running>,
    /// Where connections could go when the workloads were last judged.
    up: Option<HashSet<Post>>,
}

struct Running {
    probe: Probe,
    passes: Arc<AtomicBool>,
    task: JoinHandle<()>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Checks {
    pub fn new(bell: Bell) -> Self {
        let attempts = Slots::new(descriptors::budget(20, MOST_ATTEMPTS));
        Self { runtime: Handle::current(), bell, attempts, running: HashMap::new(), up: None }
    }

    /// Notes in each workload which checks it does not pass. A backend is out until it has passed, but one that is already
    /// serving stays in until it has failed, so neither a new check nor a new agent empties a service.
    pub fn judge(
        &mut self,
        workloads: &mut Workloads,
        cluster: &Cluster,
        probe: impl Fn(&ServiceName) -> Option<Probe>,
    ) {
        let was_up = self.up.take().unwrap_or_else(|| up(workloads, cluster));
        let (mut before, mut verdicts) = (std::mem::take(&mut self.running), Vec::new());
        for (id, workload) in workloads.iter() {
            let mut failing = Vec::new();
            for (service, probe) in workload.services.iter().filter_map(|name| Some((name, probe(name)?))) {
                let post = (id.clone(), workload.created, service.clone());
                if workload.health != Health::Unhealthy {
                    let same = before.remove(&post).filter(|running| running.probe == probe);
                    let running = same.unwrap_or_else(|| {
                        self.start(workload, service, probe, cluster, was_up.contains(&post))
                    });
                    self.running.insert(post.clone(), running);
                }
                if !self.running.get(&post).is_some_and(|running| running.passes.load(SeqCst)) {
                    failing.push(service.clone());
                }
            }
            verdicts.push((id.clone(), failing));
        }
        for (id, failing) in verdicts {
            workloads.update(&id, |workload| workload.failing = failing);
        }
        self.up = Some(up(workloads, cluster));
    }

    fn start(
        &self,
        workload: &Workload,
        service: &ServiceName,
        probe: Probe,
        cluster: &Cluster,
        passes: bool,
    ) -> Running {
        let ((check, port), address) = (probe.clone(), workload.addresses[0]);
        let mut subnets = cluster.nodes().flat_map(|(_, node)| &node.subnets);
        let from = subnets.find(|subnet| subnet.contains(address)).map(|subnet| subnet.gateway());
        let subject = format!("workload {:?} in {}", workload.name, service.described());
        let (passes, bell) = (Arc::new(AtomicBool::new(passes)), self.bell.clone());
        let (verdict, attempts, service) = (passes.clone(), self.attempts.clone(), service.clone());
        let task = self.runtime.spawn(async move {
            let (mut failures, mut is_first, mut has_warned) = (0u8, true, false);
            loop {
                let attempt = attempt::run(&check, from, SocketAddr::new(address, port));
                let outcome = attempts.acquire(service.clone()).await.run(attempt).await;
                let result = match outcome {
                    Some(Outcome::Passed) => Ok(()),
                    Some(Outcome::Failed(why)) => Err(why),
                    Some(Outcome::NotRun(why)) => {
                        if !std::mem::replace(&mut has_warned, true) {
                            tracing::warn!("{subject} cannot be checked, and stays as it is: {why:#}");
                        }
                        sleep(check.interval.min(RETRY)).await;
                        continue;
                    }
                    // Another service needed the slot.
                    None => continue,
                };
                failures = if result.is_ok() { 0 } else { failures.saturating_add(1) };
                let was_in = verdict.load(SeqCst);
                let is_in = result.is_ok() || (was_in && failures < check.failures);
                match result {
                    Ok(()) if !was_in => tracing::info!("{subject} passes its check"),
                    Err(why) if was_in && !is_in => tracing::warn!("{subject} fails its check: {why:#}"),
                    Err(why) if is_first => tracing::info!("{subject} does not pass its check yet: {why:#}"),
                    _ => {}
                }
                if is_in != was_in {
                    verdict.store(is_in, SeqCst);
                    bell.ring();
                }
                (is_first, has_warned) = (false, false);
                // One that has just started is probably about to pass. One that has been out for long is not.
                sleep(if is_in || failures == u8::MAX { check.interval } else { check.interval.min(RETRY) })
                    .await;
            }
        });
        Running { probe, passes, task }
    }
}

fn up(workloads: &Workloads, cluster: &Cluster) -> HashSet<Post> {
    let posts = workloads.iter().flat_map(|(id, workload)| {
        let is_up = |name: &&ServiceName| {
            cluster.service(name).is_some() && workload.state(Some(name), false) != BackendState::Down
        };
        workload.services.iter().filter(is_up).map(|name| (id.clone(), workload.created, name.clone()))
    });
    posts.collect()
}
