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
    store_watch::{Kind, ObjectChange, StoreWatch},
};
use crate::{
    Engine,
    engine::filtered,
    objects::{Network, Node, Object, Service, Swarm, Task},
    records::{Id, ServiceRecord, SwarmRecord, TaskRecord},
};

/// How many objects are requested at once.
const BATCH_SIZE: usize = 100;
/// Without a [`StoreWatch`] watch, everything is listed this often, or less often if listing would take more than a
/// fifth of the time.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// With a watch, everything is listed this often, in case a change was missed.
const RESYNC_INTERVAL: Duration = Duration::from_secs(900);
/// Responses come from the leader, which may apply a change slightly later than this manager.
const LAG: Duration = Duration::from_millis(20);
const LAG_TRIES: u32 = 10;

/// `on_current` is called whenever the ledger is known to be up to date.
pub async fn follow(manager: &Manager, shared: &Shared, on_current: impl Fn()) -> Result<Infallible> {
    let reader = Reader { engine: &manager.engine, shared };
    // This request succeeds only if there is a leader with a quorum.
    let ask_leader = async || reader.engine.get::<IgnoredAny>(&format!("/nodes/{}", manager.node)).await;
    // Checked first, so that a Docker that is down is not mistaken for one without a watch socket.
    ask_leader().await?;
    let opened =
        timeout(2 * LEADER_CHECK_INTERVAL, StoreWatch::open(&manager.exec_root, &manager.trust)).await;
    let mut watch = (opened.map_err(Into::into).flatten())
        .inspect_err(|reason| {
            tracing::warn!(
                "tasks are polled, which is slow in a large Swarm; see --docker-exec-root: {reason:#}"
            )
        })
        .ok();
    reader.read_everything().await?;

    let resync_interval = if watch.is_some() { RESYNC_INTERVAL } else { POLL_INTERVAL };
    let mut resync = pin!(reader.resync(resync_interval));
    let mut leader_checks = interval(LEADER_CHECK_INTERVAL);
    leader_checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let received = async {
            match &mut watch {
                Some(watch) => watch.next().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            received = received => reader.read_changed(with_buffered(received?, &mut watch).await?).await?,
            resynced = &mut resync => {
                let (possible_changes, took) = resynced?;
                reader.read_changed(possible_changes).await?;
                reader.read_members().await?;
                resync.set(reader.resync(resync_interval.max(4 * took)));
            }
            () = shared.claim_needed.notified() => reader.read_members().await?,
            _ = leader_checks.tick() => {
                ask_leader().await?;
                shared.ledger().confirm_leader(Instant::now());
                on_current();
            }
        }
    }
}

/// Adds the changes that have already arrived. The future must not be cancelled.
async fn with_buffered(
    mut all: Vec<ObjectChange>,
    watch: &mut Option<StoreWatch>,
) -> Result<Vec<ObjectChange>> {
    while let Some(watch) = watch.as_mut().filter(|_| all.len() < 10 * BATCH_SIZE) {
        tokio::select! {
            biased;
            more = watch.next() => all.extend(more?),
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
        self.read_changed(self.possible_changes(&services, &tasks)).await
    }

    /// Waits, and then returns the objects that may have changed and how long the listing took. A list of all tasks
    /// takes seconds and is out of date when it arrives, so it is only used to find differences, and the watch is
    /// followed meanwhile.
    async fn resync(&self, after: Duration) -> Result<(Vec<ObjectChange>, Duration)> {
        sleep(after).await;
        let started = Instant::now();
        let (services, tasks) = self.list().await?;
        Ok((self.possible_changes(&services, &tasks), started.elapsed()))
    }

    /// Lists the services, and the tasks that Swarm wants running or, for a job, complete. That leaves out the task
    /// history, which may be five times as long, and also the tasks that are being stopped.
    async fn list(&self) -> Result<(Found<ServiceRecord>, Found<TaskRecord>)> {
        let services: Vec<Service> = self.engine.get("/services").await?;
        let wanted = json!({ "desired-state": ["running", "complete"] });
        let tasks: Vec<Task> = self.engine.get(&filtered("/tasks", wanted)).await?;
        Ok((records(services).collect(), records(tasks).collect()))
    }

    fn possible_changes(
        &self,
        services: &Found<ServiceRecord>,
        tasks: &Found<TaskRecord>,
    ) -> Vec<ObjectChange> {
        let differing =
            [Kind::Service, Kind::Task].into_iter().zip(self.shared.ledger().differences(services, tasks));
        differing
            .flat_map(|(kind, ids)| {
                ids.into_iter().map(move |id| ObjectChange { kind, id, version: Some(0) })
            })
            .collect()
    }

    /// Reads the nodes, their subnets and the settings. It also claims and frees subnets.
    async fn read_members(&self) -> Result<()> {
        let swarm: Swarm = self.engine.get("/swarm").await?;
        let networks: Vec<Network> =
            self.engine.get(&filtered("/networks", json!({ "scope": ["swarm"] }))).await?;
        let ingress = networks.into_iter().find(|network| network.ingress);
        let wanted = self.shared.ledger().take_unclaimed();
        // If other managers' writes keep conflicting, this gives up and tries again at the next change.
        for _ in 0..LAG_TRIES {
            let claims = Claims::read(self.engine).await?;
            let nodes: Vec<Node> = self.engine.get("/nodes").await?;
            let members = nodes.iter().map(|node| (node.id.clone(), node.addresses())).collect();
            let record = SwarmRecord {
                range: claims.range,
                port: if swarm.data_path_port == 0 { Vxlan::default().port } else { swarm.data_path_port },
                ingress: ingress.as_ref().map(|network| network.id.clone()),
                ingress_is_encrypted: ingress
                    .as_ref()
                    .is_some_and(|network| network.options.contains_key("encrypted")),
                ingress_vni: (ingress.as_ref()).and_then(|network| {
                    network
                        .options
                        .get("com.docker.network.driver.overlay.vxlanid_list")?
                        .split(',')
                        .next()?
                        .parse()
                        .ok()
                }),
                defaults: claims.defaults.clone(),
            };
            self.shared.ledger().set_members(record, nodes, claims.held.clone());
            if !claims.reconcile(self.engine, &members, &wanted).await? {
                break;
            }
        }
        Ok(())
    }

    async fn read_changed(&self, changes: Vec<ObjectChange>) -> Result<()> {
        let mut services = HashMap::new();
        let mut tasks = HashMap::new();
        let mut members = false;
        for ObjectChange { kind, id, version } in changes {
            match kind {
                Kind::Service => _ = services.insert(id, version),
                Kind::Task => _ = tasks.insert(id, version),
                Kind::Node | Kind::Network | Kind::Config => members = true,
            }
        }
        let services = self.read_at_version::<Service>(services).await?;
        let tasks = self.read_at_version::<Task>(tasks).await?;
        self.shared.ledger().set(services, tasks);
        if members {
            sleep(LAG).await;
            self.read_members().await?;
        }
        Ok(())
    }

    /// Reads each object in the version that the watch reported, or in a later one.
    async fn read_at_version<T: Object>(
        &self,
        changes: HashMap<Id, Option<u64>>,
    ) -> Result<Found<T::Record>> {
        let mut found = HashMap::new();
        let mut lagging: Vec<_> =
            changes.iter().filter(|(_, version)| version.is_some()).map(|(id, _)| id).collect();
        for _ in 0..LAG_TRIES {
            for ids in lagging.chunks(BATCH_SIZE) {
                let objects: Vec<T> = self.engine.get(&filtered(T::PATH, json!({ "id": ids }))).await?;
                found.extend(objects.into_iter().map(|object| (object.id().clone(), object)));
            }
            // A missing object is not yet known to the leader, or is already removed. Either way the watch will
            // report it again.
            lagging.retain(|&id| found.get(id).is_some_and(|object| Some(object.version()) < changes[id]));
            if lagging.is_empty() {
                break;
            }
            sleep(LAG).await;
        }
        Ok(changes.into_keys().map(|id| (id, None)).chain(records(found.into_values())).collect())
    }
}

fn records<T: Object>(objects: impl IntoIterator<Item = T>) -> impl Iterator<Item = (Id, Option<T::Record>)> {
    objects.into_iter().map(|object| (object.id().clone(), object.record()))
}
