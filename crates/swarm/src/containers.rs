//! Follows the tasks' containers on this node. It needs no manager.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    convert::Infallible,
    net::IpAddr,
    time::Duration,
};

use anyhow::Result;
use selvedge_model::Subnet;
use serde::Deserialize;
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::{
    Engine,
    engine::{filtered, has_status},
    objects::{Labels, host, or_empty},
    records::Id,
};

/// The network by which tasks reach the world, and its link.
pub const BRIDGE: &str = "docker_gwbridge";

const TASK: &str = "com.docker.swarm.task.id";
const SERVICE: &str = "com.docker.swarm.service.id";
/// Docker may tell of a change before its lists show it, so they are read once more after this long.
const SECOND_LOOK: Duration = Duration::from_millis(500);
const QUIET_LOOK: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Containers {
    /// Those that run and are healthy, by their task.
    pub tasks: BTreeMap<Id, Container>,
    /// Of the [`BRIDGE`].
    pub subnet: Option<Subnet>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    id: String,
    pub service: Id,
    /// On the [`BRIDGE`].
    pub address: Option<IpAddr>,
}

/// Tells of the containers whenever they change, and of why Docker cannot be heard. What it last told stands then.
pub async fn follow(engine: &Engine, tell: impl Fn(Result<Containers>)) -> Infallible {
    loop {
        let Err(error) = listen(engine, &tell).await;
        tell(Err(error));
        sleep(RETRY).await;
    }
}

async fn listen(engine: &Engine, tell: &impl Fn(Result<Containers>)) -> Result<Infallible> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Event {
        action: String,
        actor: Actor,
    }
    #[derive(Deserialize)]
    struct Actor {
        #[serde(rename = "ID")]
        id: String,
    }

    let kinds = ["start", "die", "pause", "unpause", "health_status", "connect", "destroy"];
    let mut events = engine
        .stream(&filtered("/events", json!({ "type": ["container", "network"], "event": kinds })))
        .await?;
    let (mut told, mut dead, mut patience) = (None::<Containers>, HashSet::new(), QUIET_LOOK);
    loop {
        let mut now = list(engine).await?;
        dead.retain(|id| now.tasks.values().any(|container| container.id == *id));
        now.tasks.retain(|_, container| !dead.contains(&container.id));
        // Even if nothing has changed: a network's namespace may have come or gone.
        tell(Ok(told.insert(now).clone()));

        let (mut wait, mut has_heard) = (patience, false);
        while let Ok(event) = timeout(wait, events.next::<Event>()).await {
            let Event { action, actor } = event?;
            (wait, has_heard) = (Duration::ZERO, true);
            // A death does not wait for the lists.
            if let Some(told) = told.as_mut().filter(|_| action == "die") {
                told.tasks.retain(|_, container| container.id != actor.id);
                tell(Ok(told.clone()));
                dead.insert(actor.id);
            } else if action == "start" {
                dead.remove(&actor.id);
            }
        }
        patience = if has_heard { SECOND_LOOK } else { QUIET_LOOK };
    }
}

async fn list(engine: &Engine) -> Result<Containers> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Listed {
        id: String,
        labels: Labels,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "PascalCase")]
    struct Bridge {
        #[serde(rename = "IPAM")]
        ipam: Ipam,
        #[serde(deserialize_with = "or_empty")]
        containers: HashMap<String, Member>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "PascalCase")]
    struct Ipam {
        #[serde(deserialize_with = "or_empty")]
        config: Vec<Pool>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Pool {
        subnet: Option<String>,
    }
    #[derive(Deserialize)]
    struct Member {
        #[serde(default, rename = "IPv4Address")]
        address: String,
    }

    let well = json!({ "label": [TASK], "status": ["running"], "health": ["healthy", "none"] });
    let listed: Vec<Listed> = engine.get(&filtered("/containers/json", well)).await?;
    let bridge: Bridge = match engine.get(&format!("/networks/{BRIDGE}")).await {
        Err(error) if has_status(&error, 404) => Bridge::default(),
        result => result?,
    };
    let task = |Listed { id, labels }| {
        let address = bridge.containers.get(&id).and_then(|member| host(&member.address));
        Some((
            labels.get(TASK)?.as_str().into(),
            Container { id, service: labels.get(SERVICE)?.as_str().into(), address },
        ))
    };
    let subnets =
        bridge.ipam.config.iter().filter_map(|pool| pool.subnet.as_ref()?.parse::<ipnet::Ipv4Net>().ok());
    let subnet = subnets.map(|net| ipnet::IpNet::V4(net).into()).next();
    Ok(Containers { tasks: listed.into_iter().filter_map(task).collect(), subnet })
}
