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
use crate::waker::Waker;

/// A check, and the port that it is for.
pub type PortCheck = (Check, u16);

/// How soon a failing backend is checked again, unless the check's interval is shorter.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// Each attempt also takes one of the gateway's ephemeral ports.
const MAX_ATTEMPTS: usize = 4096;

/// One workload in one service.
type BackendKey = (WorkloadId, Timestamp, ServiceName);

pub struct HealthChecks {
    runtime: Handle,
    waker: Waker,
    attempts: Slots<ServiceName>,
    running: HashMap<BackendKey, Running>,
    /// The backends that could get connections at the last refresh.
    up: Option<HashSet<BackendKey>>,
}

struct Running {
    port_check: PortCheck,
    passes: Arc<AtomicBool>,
    task: JoinHandle<()>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl HealthChecks {
    pub fn new(waker: Waker) -> Self {
        let attempts = Slots::new(descriptors::budget(20, MAX_ATTEMPTS));
        Self { runtime: Handle::current(), waker, attempts, running: HashMap::new(), up: None }
    }

    /// Records in each workload which checks it fails. A new backend is down until it has passed, but one that is already
    /// serving stays up until it has failed, so neither a new check nor a new agent empties a service.
    pub fn refresh(
        &mut self,
        workloads: &mut Workloads,
        cluster: &Cluster,
        check_of: impl Fn(&ServiceName) -> Option<PortCheck>,
    ) {
        let was_up = self.up.take().unwrap_or_else(|| up(workloads, cluster));
        let (mut before, mut verdicts) = (std::mem::take(&mut self.running), Vec::new());
        for (id, workload) in workloads.iter() {
            let mut failing = Vec::new();
            for (service, port_check) in
                workload.services.iter().filter_map(|name| Some((name, check_of(name)?)))
            {
                let key = (id.clone(), workload.created, service.clone());
                if workload.health != Health::Unhealthy {
                    let same = before.remove(&key).filter(|running| running.port_check == port_check);
                    let running = same.unwrap_or_else(|| {
                        self.start(workload, service, port_check, cluster, was_up.contains(&key))
                    });
                    self.running.insert(key.clone(), running);
                }
                if !self.running.get(&key).is_some_and(|running| running.passes.load(SeqCst)) {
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
        port_check: PortCheck,
        cluster: &Cluster,
        passes: bool,
    ) -> Running {
        let ((check, port), address) = (port_check.clone(), workload.addresses[0]);
        let mut subnets = cluster.nodes().flat_map(|(_, node)| &node.subnets);
        let from = subnets.find(|subnet| subnet.contains(address)).map(|subnet| subnet.gateway());
        let subject = format!("workload {:?} in {}", workload.name, service.described());
        let (passes, waker) = (Arc::new(AtomicBool::new(passes)), self.waker.clone());
        let (verdict, attempts, service) = (passes.clone(), self.attempts.clone(), service.clone());
        let task = self.runtime.spawn(async move {
            let (mut failures, mut is_first, mut has_warned) = (0u8, true, false);
            loop {
                let attempt = attempt::run(&check, from, SocketAddr::new(address, port));
                let outcome = attempts.acquire(service.clone()).await.run(attempt).await;
                let result = match outcome {
                    Some(Outcome::Passed) => Ok(()),
                    Some(Outcome::Failed(error)) => Err(error),
                    Some(Outcome::NotRun(error)) => {
                        if !std::mem::replace(&mut has_warned, true) {
                            tracing::warn!("{subject} cannot be checked, and stays as it is: {error:#}");
                        }
                        sleep(check.interval.min(RETRY_INTERVAL)).await;
                        continue;
                    }
                    // Another service needed the slot.
                    None => continue,
                };
                failures = if result.is_ok() { 0 } else { failures.saturating_add(1) };
                let was_up = verdict.load(SeqCst);
                let is_up = result.is_ok() || (was_up && failures < check.failures);
                match result {
                    Ok(()) if !was_up => tracing::info!("{subject} passes its check"),
                    Err(error) if was_up && !is_up => tracing::warn!("{subject} fails its check: {error:#}"),
                    Err(error) if is_first => {
                        tracing::info!("{subject} does not pass its check yet: {error:#}")
                    }
                    _ => {}
                }
                if is_up != was_up {
                    verdict.store(is_up, SeqCst);
                    waker.wake();
                }
                (is_first, has_warned) = (false, false);
                // A workload that has just started is probably about to pass, unlike one that has been failing for long.
                sleep(if is_up || failures == u8::MAX {
                    check.interval
                } else {
                    check.interval.min(RETRY_INTERVAL)
                })
                .await;
            }
        });
        Running { port_check, passes, task }
    }
}

fn up(workloads: &Workloads, cluster: &Cluster) -> HashSet<BackendKey> {
    let keys = workloads.iter().flat_map(|(id, workload)| {
        let is_up = |name: &&ServiceName| {
            cluster.service(name).is_some() && workload.state(Some(name), false) != BackendState::Down
        };
        workload.services.iter().filter(is_up).map(|name| (id.clone(), workload.created, name.clone()))
    });
    keys.collect()
}
