//! Reads the Swarm into the ledger: all of it at first, and then each object that is known to have changed.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_model::Vxlan;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::json;
use tokio::time::{sleep, sleep_until, timeout};

use super::{
    HEARTBEAT, Manager, Shared,
    claims::Claims,
    notices::{Kind, Notice, Notices},
};
use crate::{
    Engine,
    engine::filtered,
    objects::{Network, Node, Service, Swarm, Task},
    records::{Id, SwarmRecord},
};

/// How many objects are asked for at once.
const CHUNK: usize = 100;
/// Without [`Notices`] everything is read this often, or less so if that would take over a fifth of the time.
const POLLING_PERIOD: Duration = Duration::from_millis(250);
/// With them, only in case one was missed.
const REREADING_PERIOD: Duration = Duration::from_secs(900);
/// Answers come from the leader, which may apply a change a moment after this manager has.
const LAG: Duration = Duration::from_millis(20);
const LAG_TRIES: u32 = 10;

/// `is_well` is called whenever the ledger is known to be up to date.
pub async fn follow(manager: &Manager, shared: &Shared, is_well: impl Fn()) -> Result<Infallible> {
    let reader = Reader { engine: &manager.engine, shared };
    // Asked first, so that a Docker that is away is not taken for one that gives no notices.
    let own = format!("/nodes/{}", manager.node);
    reader.engine.get::<IgnoredAny>(&own).await?;
    let opened = timeout(2 * HEARTBEAT, Notices::open(&manager.exec_root, &manager.trust)).await;
    let mut notices = (opened.map_err(Into::into).flatten())
        .inspect_err(|why| {
            tracing::warn!(
                "tasks are polled, which is slow in a large Swarm; see --docker-exec-root: {why:#}"
            )
        })
        .ok();
    let (mut next_reading, mut next_beat) = (Instant::now(), Instant::now());
    loop {
        if next_reading <= Instant::now() {
            let started = Instant::now();
            reader.read_everything().await?;
            let period =
                if notices.is_some() { REREADING_PERIOD } else { POLLING_PERIOD.max(4 * started.elapsed()) };
            next_reading = Instant::now() + period;
        }
        if next_beat <= Instant::now() {
            // Only a leader with a quorum answers this.
            reader.engine.get::<IgnoredAny>(&own).await?;
            shared.ledger().beat(Instant::now());
            is_well();
            next_beat = Instant::now() + HEARTBEAT;
        }
        let heard = async {
            match &mut notices {
                Some(notices) => gather(notices).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            heard = heard => reader.read_changed(heard?).await?,
            () = shared.newcomer.notified() => reader.read_members().await?,
            () = sleep_until(next_reading.min(next_beat).into()) => {}
        }
    }
}

/// Waits for some, and adds those that have already arrived. It loses nothing if it is cancelled.
async fn gather(notices: &mut Notices) -> Result<Vec<Notice>> {
    let mut all = notices.next().await?;
    while all.len() < 10 * CHUNK {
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
        let services: Vec<Service> = self.engine.get("/services").await?;
        // Not the history, which may be five times as long. Those that are on their way out are asked for by id.
        let wanted = json!({ "desired-state": ["running"] });
        let mut tasks: Vec<Task> = self.engine.get(&filtered("/tasks", wanted)).await?;
        let (known_services, known_tasks) = self.shared.ledger().ids();
        let listed: HashSet<_> = tasks.iter().map(|task| task.id.clone()).collect();
        tasks.extend(
            self.by_id("/tasks", &Vec::from_iter(known_tasks.iter().filter(|id| !listed.contains(*id))))
                .await?,
        );
        let mut ledger = self.shared.ledger();
        ledger.set_services(known_services, services);
        ledger.set_tasks(known_tasks, tasks);
        ledger.commit();
        Ok(())
    }

    /// The nodes with their subnets, and the settings. It also claims and frees subnets.
    async fn read_members(&self) -> Result<()> {
        let (swarm, networks): (Swarm, Vec<Network>) = (
            self.engine.get("/swarm").await?,
            self.engine.get(&filtered("/networks", json!({ "scope": ["swarm"] }))).await?,
        );
        let ingress = networks.into_iter().find(|network| network.ingress);
        // Managers that keep getting in each other's way go on at the next change.
        for _ in 0..LAG_TRIES {
            let claims = Claims::read(self.engine).await?;
            let nodes: Vec<Node> = self.engine.get("/nodes").await?;
            let members: HashSet<_> = nodes.iter().map(|node| node.id.clone()).collect();
            let record = SwarmRecord {
                range: claims.range,
                port: if swarm.data_path_port == 0 { Vxlan::default().port } else { swarm.data_path_port },
                ingress: ingress.as_ref().map(|network| network.id.clone()),
                ingress_is_encrypted: ingress
                    .as_ref()
                    .is_some_and(|network| network.options.contains_key("encrypted")),
                defaults: claims.defaults.clone(),
            };
            let callers = {
                let mut ledger = self.shared.ledger();
                ledger.set_members(record, nodes, claims.subnets.clone());
                ledger.commit();
                ledger.callers()
            };
            if !claims.settle(self.engine, |node| members.contains(node), callers).await? {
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
        let found = self.at_least("/services", &services, |it: &Service| (&it.id, it.version.index)).await?;
        self.shared.ledger().set_services(services.into_keys().collect(), found);
        let found = self.at_least("/tasks", &tasks, |it: &Task| (&it.id, it.version.index)).await?;
        self.shared.ledger().set_tasks(tasks.into_keys().collect(), found);
        self.shared.ledger().commit();
        if members {
            sleep(LAG).await;
            self.read_members().await?;
        }
        Ok(())
    }

    /// The objects that still exist, each in the version of its notice or a later one.
    async fn at_least<T: DeserializeOwned>(
        &self,
        path: &str,
        notices: &HashMap<Id, Option<u64>>,
        describe: impl Fn(&T) -> (&Id, u64),
    ) -> Result<Vec<T>> {
        let mut found = HashMap::new();
        let mut lagging: Vec<_> =
            notices.iter().filter(|(_, version)| version.is_some()).map(|(id, _)| id).collect();
        for _ in 0..LAG_TRIES {
            let objects: Vec<T> = self.by_id(path, &lagging).await?;
            found.extend(objects.into_iter().map(|object| (describe(&object).0.clone(), object)));
            // One that is missing is new to the leader or already gone, and either way has another notice to come.
            lagging.retain(|&id| found.get(id).is_some_and(|object| Some(describe(object).1) < notices[id]));
            if lagging.is_empty() {
                break;
            }
            sleep(LAG).await;
        }
        Ok(found.into_values().collect())
    }

    async fn by_id<T: DeserializeOwned>(&self, path: &str, ids: &[&Id]) -> Result<Vec<T>> {
        let mut objects = Vec::new();
        for ids in ids.chunks(CHUNK) {
            objects.extend(self.engine.get::<Vec<T>>(&filtered(path, json!({ "id": ids }))).await?);
        }
        Ok(objects)
    }
}
