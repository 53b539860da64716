//! Reads the Swarm into the ledger: all of it at first, and then each object that is known to have changed.

use std::{
    collections::HashMap,
    convert::Infallible,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_model::Vxlan;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::{
    LEADER_CHECK_INTERVAL, Manager, Shared,
    claims::Claims,
    ledger::Found,
    notices::{Kind, Notice, Notices},
};
use crate::{
    Engine,
    engine::filtered,
    objects::{Network, Node, Object, Service, Swarm, Task},
    records::{Id, ServiceRecord, SwarmRecord, TaskRecord},
};

/// How many objects are asked for at once.
const CHUNK: usize = 100;
/// Without [`Notices`] everything is listed this often, or less so if that would take over a fifth of the time.
const POLLING_PERIOD: Duration = Duration::from_millis(250);
/// With them, only in case one was missed.
const AUDIT_PERIOD: Duration = Duration::from_secs(900);
/// Answers come from the leader, which may apply a change a moment after this manager has.
const LAG: Duration = Duration::from_millis(20);
const LAG_TRIES: u32 = 10;

/// `is_well` is called whenever the ledger is known to be up to date.
pub async fn follow(manager: &Manager, shared: &Shared, is_well: impl Fn()) -> Result<Infallible> {
    let reader = Reader { engine: &manager.engine, shared };
    // Only a leader with a quorum answers this.
    let ask_leader = async || reader.engine.get::<IgnoredAny>(&format!("/nodes/{}", manager.node)).await;
    // Asked first, so that a Docker that is away is not taken for one that gives no notices.
    ask_leader().await?;
    let opened = timeout(2 * LEADER_CHECK_INTERVAL, Notices::open(&manager.exec_root, &manager.trust)).await;
    let mut notices = (opened.map_err(Into::into).flatten())
        .inspect_err(|why| {
            tracing::warn!(
                "tasks are polled, which is slow in a large Swarm; see --docker-exec-root: {why:#}"
            )
        })
        .ok();
    reader.read_everything().await?;

    let period = if notices.is_some() { AUDIT_PERIOD } else { POLLING_PERIOD };
    let (mut audit, mut beats) = (pin!(reader.audit(period)), interval(LEADER_CHECK_INTERVAL));
    beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let heard = async {
            match &mut notices {
                Some(notices) => notices.next().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            heard = heard => reader.read_changed(with_those_waiting(heard?, &mut notices).await?).await?,
            audited = &mut audit => {
                let (suspects, took) = audited?;
                reader.read_changed(suspects).await?;
                reader.read_members().await?;
                audit.set(reader.audit(period.max(4 * took)));
            }
            () = shared.newcomer.notified() => reader.read_members().await?,
            _ = beats.tick() => {
                ask_leader().await?;
                shared.ledger().beat(Instant::now());
                is_well();
            }
        }
    }
}

/// Adds the notices that have already arrived. It must not be cancelled.
async fn with_those_waiting(mut all: Vec<Notice>, notices: &mut Option<Notices>) -> Result<Vec<Notice>> {
    while let Some(notices) = notices.as_mut().filter(|_| all.len() < 10 * CHUNK) {
        tokio::select! {
            biased;
            more = notices.next() => all.extend(more?),
            () = std::future::ready(()) => break,
        }
    }
    Ok(all)
}

struct Reader<'a> {
    engine: &'a Engine,
    shared: &'a Shared,
}

impl Reader<'_> {
    async fn read_everything(&self) -> Result<()> {
        self.read_members().await?;
        let (services, tasks) = self.list().await?;
        self.shared.ledger().set(services.clone(), tasks.clone());
        self.read_changed(self.suspects(&services, &tasks)).await
    }

    /// Waits, and then finds what may have changed, and how long that took. A list of all tasks takes seconds and is
    /// out of date when it arrives, so it is only compared, and notices are followed meanwhile.
    async fn audit(&self, after: Duration) -> Result<(Vec<Notice>, Duration)> {
        sleep(after).await;
        let started = Instant::now();
        let (services, tasks) = self.list().await?;
        Ok((self.suspects(&services, &tasks), started.elapsed()))
    }

    /// Not the tasks' history, which may be five times as long, and so not those that are on their way out.
    async fn list(&self) -> Result<(Found<ServiceRecord>, Found<TaskRecord>)> {
        let services: Vec<Service> = self.engine.get("/services").await?;
        let wanted = json!({ "desired-state": ["running"] });
        let tasks: Vec<Task> = self.engine.get(&filtered("/tasks", wanted)).await?;
        Ok((records(services).collect(), records(tasks).collect()))
    }

    fn suspects(&self, services: &Found<ServiceRecord>, tasks: &Found<TaskRecord>) -> Vec<Notice> {
        let differing =
            [Kind::Service, Kind::Task].into_iter().zip(self.shared.ledger().differences(services, tasks));
        differing
            .flat_map(|(kind, ids)| ids.into_iter().map(move |id| Notice { kind, id, version: Some(0) }))
            .collect()
    }

    /// The nodes with their subnets, and the settings. It also claims and frees subnets.
    async fn read_members(&self) -> Result<()> {
        let swarm: Swarm = self.engine.get("/swarm").await?;
        let networks: Vec<Network> =
            self.engine.get(&filtered("/networks", json!({ "scope": ["swarm"] }))).await?;
        let ingress = networks.into_iter().find(|network| network.ingress);
        let wanted = self.shared.ledger().take_unclaimed();
        // Managers that keep getting in each other's way go on at the next change.
        for _ in 0..LAG_TRIES {
            let claims = Claims::read(self.engine).await?;
            let nodes: Vec<Node> = self.engine.get("/nodes").await?;
            let members = nodes.iter().map(|node| (node.id.clone(), node.addresses())).collect();
            let record = SwarmRecord {
                range: claims.range,
                port: if swarm.data_path_port == 0 { Vxlan::default().port } else { swarm.data_path_port },
                ingress: ingress.as_ref().map(|network| network.id.clone()),
                ingress_is_encrypted: ingress.as_ref().is_some_and(|it| it.options.contains_key("encrypted")),
                defaults: claims.defaults.clone(),
            };
            self.shared.ledger().set_members(record, nodes, claims.held.clone());
            if !claims.settle(self.engine, &members, &wanted).await? {
                break;
            }
        }
        Ok(())
    }

    async fn read_changed(&self, notices: Vec<Notice>) -> Result<()> {
        let (mut services, mut tasks, mut members) = (HashMap::new(), HashMap::new(), false);
        for Notice { kind, id, version } in notices {
            match kind {
                Kind::Service => _ = services.insert(id, version),
                Kind::Task => _ = tasks.insert(id, version),
                Kind::Node | Kind::Network | Kind::Config => members = true,
            }
        }
        let (services, tasks) =
            (self.at_least::<Service>(services).await?, self.at_least::<Task>(tasks).await?);
        self.shared.ledger().set(services, tasks);
        if members {
            sleep(LAG).await;
            self.read_members().await?;
        }
        Ok(())
    }

    /// Each object in the version of its notice, or a later one.
    async fn at_least<T: Object>(&self, notices: HashMap<Id, Option<u64>>) -> Result<Found<T::Record>> {
        let mut found = HashMap::new();
        let mut lagging: Vec<_> =
            notices.iter().filter(|(_, version)| version.is_some()).map(|(id, _)| id).collect();
        for _ in 0..LAG_TRIES {
            for ids in lagging.chunks(CHUNK) {
                let objects: Vec<T> = self.engine.get(&filtered(T::PATH, json!({ "id": ids }))).await?;
                found.extend(objects.into_iter().map(|object| (object.id().clone(), object)));
            }
            // One that is missing is new to the leader or already gone, and either way has another notice to come.
            lagging.retain(|&id| found.get(id).is_some_and(|object| Some(object.version()) < notices[id]));
            if lagging.is_empty() {
                break;
            }
            sleep(LAG).await;
        }
        Ok(notices.into_keys().map(|id| (id, None)).chain(records(found.into_values())).collect())
    }
}

fn records<T: Object>(objects: impl IntoIterator<Item = T>) -> impl Iterator<Item = (Id, Option<T::Record>)> {
    objects.into_iter().map(|object| (object.id().clone(), object.record()))
}
