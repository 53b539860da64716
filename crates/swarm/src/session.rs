//! A node's side of the conversation with the managers. It listens to one, and tells all of them how it is, because
//! that is kept out of Swarm's store and so they cannot learn it from each other.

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
    Engine, Membership, Trust,
    heartbeat::{NodeHeartbeat, Request},
    manager::{HEARTBEAT_INTERVAL, LEADER_CHECK_INTERVAL},
    trust::MANAGER,
};

const RETRY: Duration = Duration::from_millis(500);
/// How often Docker is asked who the managers are, while none of them answers.
const ASKING_PERIOD: Duration = Duration::from_secs(5);
/// Beyond this many the session stops reading, and the manager hangs up on it.
const QUEUED_UPDATES: usize = 256;

pub struct Session {
    pub engine: Engine,
    pub trust: Trust,
    /// This node's, which is tried first.
    pub address: IpAddr,
    pub managers: watch::Sender<BTreeSet<IpAddr>>,
    /// None until there is something to tell.
    pub heartbeat: watch::Sender<Option<NodeHeartbeat>>,
}

/// An update, from the manager at this address. The permit bounds how many can be queued.
pub struct ManagerUpdate(pub Update, pub IpAddr, pub OwnedSemaphorePermit);

impl Session {
    /// An update comes every few seconds even if nothing changes, but only from a manager that hears its leader.
    pub async fn run(&self, tell: impl Fn(Result<ManagerUpdate>)) -> Infallible {
        tokio::select! {
            never = self.listen(tell) => never,
            never = self.attend_all() => never,
        }
    }

    async fn listen(&self, tell: impl Fn(Result<ManagerUpdate>)) -> Infallible {
        let (room, mut asked) = (Arc::new(Semaphore::new(QUEUED_UPDATES)), Instant::now());
        loop {
            let mut managers = Vec::from_iter(self.managers.borrow().clone());
            // Workers spread out over the managers.
            let first = usize::from(selvedge_protocol::random::<1>()[0]) % managers.len().max(1);
            managers.rotate_left(first);
            managers.sort_by_key(|&manager| manager != self.address);
            let mut failures = Vec::new();
            for manager in managers {
                let mut has_heard = false;
                let hear = |update, permit| {
                    has_heard = true;
                    tell(Ok(ManagerUpdate(update, manager, permit)));
                };
                let Err(error) = self.listen_to(manager, &room, hear).await;
                failures.retain(|_| !has_heard);
                failures.push((manager, format!("{error:#}")));
            }
            failures.sort();
            let why = failures.into_iter().next().map_or("Docker knows of none".into(), |(_, why)| why);
            tell(Err(anyhow::anyhow!("no manager's agent serves this node: {why}")));
            if asked.elapsed() > ASKING_PERIOD {
                asked = Instant::now();
                if let Ok(membership) = Membership::ask(&self.engine).await {
                    self.managers.send_modify(|managers| managers.extend(membership.managers));
                }
            }
            sleep(RETRY).await;
        }
    }

    async fn listen_to(
        &self,
        manager: IpAddr,
        room: &Arc<Semaphore>,
        mut hear: impl FnMut(Update, OwnedSemaphorePermit),
    ) -> Result<Infallible> {
        let (client, mut position) = (connect(&self.trust, manager).await?, None);
        let mut watch = client.watch(None).await?;
        loop {
            let update = timeout(5 * LEADER_CHECK_INTERVAL, watch.next()).await;
            let update =
                update.ok().with_context(|| format!("the manager at {manager} has fallen silent"))??;
            check_order(position, &update)?;
            position = update.position;
            hear(update, room.clone().acquire_owned().await?);
        }
    }

    async fn attend_all(&self) -> Infallible {
        let (mut changes, mut tasks) = (self.managers.subscribe(), JoinSet::new());
        let mut running: HashMap<IpAddr, AbortHandle> = HashMap::new();
        loop {
            let managers = changes.borrow_and_update().clone();
            running.extract_if(|manager, _| !managers.contains(manager)).for_each(|(_, task)| task.abort());
            for manager in managers {
                let (trust, heartbeat) = (self.trust.clone(), self.heartbeat.subscribe());
                running.entry(manager).or_insert_with(|| tasks.spawn(attend(trust, manager, heartbeat)));
            }
            while tasks.try_join_next().is_some() {}
            _ = changes.changed().await;
        }
    }
}

async fn attend(trust: Trust, manager: IpAddr, mut heartbeat: watch::Receiver<Option<NodeHeartbeat>>) {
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
        tracing::debug!("cannot tell the manager at {manager} of this node: {error:#}");
        sleep(RETRY).await;
    }
}

async fn connect(trust: &Trust, manager: IpAddr) -> Result<Client> {
    Ok(Client::connect_with(trust.client()?, MANAGER, &[SocketAddr::new(manager, SERVER_PORT).into()])
        .await?)
}
