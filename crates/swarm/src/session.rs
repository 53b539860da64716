//! A node's connections to the managers. The node watches one manager, and sends heartbeats to all of them, because
//! heartbeats are not in Swarm's store and managers cannot learn them from each other.

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use selvedge_model::SERVER_PORT;
use selvedge_protocol::{Client, Update, check_order};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};

use crate::{
    Engine, Trust,
    heartbeat::{NodeHeartbeat, Request},
    manager::{HEARTBEAT_INTERVAL, LEADER_CHECK_INTERVAL},
    membership::Membership,
    trust::MANAGER,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How often Docker is asked for the list of managers, while none of them responds.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(5);
/// With this many updates queued the session stops reading, and the manager treats it as a watcher that has fallen
/// behind.
const QUEUED_UPDATES: usize = 256;

pub struct Session {
    pub engine: Engine,
    pub trust: Trust,
    /// This node's address. If the node is a manager, its own agent is tried first.
    pub address: IpAddr,
    pub managers: watch::Sender<BTreeSet<IpAddr>>,
    /// The heartbeat to send. None until the node's state is known.
    pub heartbeat: watch::Sender<Option<NodeHeartbeat>>,
}

/// An update, and the address of the manager that sent it. The permit limits how many updates can be queued.
pub struct ManagerUpdate(pub Update, pub IpAddr, pub OwnedSemaphorePermit);

impl Session {
    /// Passes each update or failure to `notify`. A manager that can reach its leader sends an update every few
    /// seconds, even if nothing changes.
    pub async fn run(&self, notify: impl Fn(Result<ManagerUpdate>)) -> Infallible {
        tokio::select! {
            never = self.watch_any_manager(notify) => never,
            never = self.send_heartbeats_to_all() => never,
        }
    }

    async fn watch_any_manager(&self, notify: impl Fn(Result<ManagerUpdate>)) -> Infallible {
        let queue_permits = Arc::new(Semaphore::new(QUEUED_UPDATES));
        let mut last_discovery = Instant::now();
        loop {
            let mut managers = Vec::from_iter(self.managers.borrow().clone());
            // A random starting point spreads workers over the managers.
            let first = usize::from(selvedge_protocol::random::<1>()[0]) % managers.len().max(1);
            managers.rotate_left(first);
            managers.sort_by_key(|&manager| manager != self.address);
            let mut failures = Vec::new();
            for manager in managers {
                let mut got_update = false;
                let on_update = |update, permit| {
                    got_update = true;
                    notify(Ok(ManagerUpdate(update, manager, permit)));
                };
                let Err(error) = self.watch_manager(manager, &queue_permits, on_update).await;
                failures.retain(|_| !got_update);
                failures.push((manager, format!("{error:#}")));
            }
            failures.sort();
            let reason =
                failures.into_iter().next().map_or("Docker knows of none".into(), |(_, reason)| reason);
            notify(Err(anyhow::anyhow!("no manager's agent serves this node: {reason}")));
            if last_discovery.elapsed() > DISCOVERY_INTERVAL {
                last_discovery = Instant::now();
                if let Ok(membership) = Membership::ask(&self.engine).await {
                    self.managers.send_modify(|managers| managers.extend(membership.managers));
                }
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn watch_manager(
        &self,
        manager: IpAddr,
        queue_permits: &Arc<Semaphore>,
        mut on_update: impl FnMut(Update, OwnedSemaphorePermit),
    ) -> Result<Infallible> {
        let client = connect(&self.trust, manager).await?;
        let mut position = None;
        let mut watch = client.watch(None).await?;
        loop {
            let update = timeout(5 * LEADER_CHECK_INTERVAL, watch.next()).await;
            let update = update
                .ok()
                .with_context(|| format!("the manager at {manager} has stopped sending updates"))??;
            check_order(position, &update)?;
            position = update.position;
            on_update(update, queue_permits.clone().acquire_owned().await?);
        }
    }

    async fn send_heartbeats_to_all(&self) -> Infallible {
        let mut changes = self.managers.subscribe();
        let mut tasks = JoinSet::new();
        let mut running: HashMap<IpAddr, AbortHandle> = HashMap::new();
        loop {
            let managers = changes.borrow_and_update().clone();
            for (_, task) in running.extract_if(|manager, _| !managers.contains(manager)) {
                task.abort();
            }
            for manager in managers {
                let trust = self.trust.clone();
                let heartbeat = self.heartbeat.subscribe();
                running
                    .entry(manager)
                    .or_insert_with(|| tasks.spawn(send_heartbeats(trust, manager, heartbeat)));
            }
            while tasks.try_join_next().is_some() {}
            _ = changes.changed().await;
        }
    }
}

async fn send_heartbeats(
    trust: Trust,
    manager: IpAddr,
    mut heartbeat: watch::Receiver<Option<NodeHeartbeat>>,
) {
    loop {
        let attempt = async {
            let client = connect(&trust, manager).await?;
            loop {
                let newest = heartbeat.borrow_and_update().clone();
                if let Some(newest) = newest {
                    client.request::<()>(&Request::Heartbeat(newest)).await?;
                }
                _ = timeout(HEARTBEAT_INTERVAL, heartbeat.changed()).await;
            }
        };
        let Err(error): Result<Infallible> = attempt.await;
        tracing::debug!("cannot send a heartbeat to the manager at {manager}: {error:#}");
        sleep(RETRY_INTERVAL).await;
    }
}

async fn connect(trust: &Trust, manager: IpAddr) -> Result<Client> {
    Ok(Client::connect_with(trust.client()?, MANAGER, &[SocketAddr::new(manager, SERVER_PORT).into()])
        .await?)
}
