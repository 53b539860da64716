//! Follows the tasks' containers on this node. It needs no manager.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    net::IpAddr,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_model::Subnet;
use serde::Deserialize;
use serde_json::json;
use tokio::{
    sync::Notify,
    task::spawn_blocking,
    time::{sleep, timeout},
};

use crate::{
    Engine,
    engine::{filtered, has_status},
    heartbeat::TaskReport,
    objects::{Bridge, ContainerEvent, Labels, host},
    records::Id,
    sandboxes::{self, BoundElsewhere},
};

/// The network by which tasks reach the world, and its link.
pub const BRIDGE: &str = "docker_gwbridge";

const TASK: &str = "com.docker.swarm.task.id";
const SERVICE: &str = "com.docker.swarm.service.id";
const SIGTERM: &str = "15";
/// Docker may tell of a change before its lists show it, and a server takes a while to listen. So they are read again
/// after this long, and then less and less often.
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
    pub report: TaskReport,
}

/// What Docker has said, in its lists and since.
#[derive(Default)]
struct Known {
    listed: Option<Containers>,
    /// By container.
    fates: HashMap<String, Fate>,
    /// A dockerd that ends stops every task, and one that was killed does so when it is back.
    is_docker_gone: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Stopping,
    Dead,
}

impl Known {
    /// Tells whether that changes anything before the next list.
    fn hear(&mut self, ContainerEvent { action, actor }: ContainerEvent) -> bool {
        match action.as_str() {
            "start" => self.fates.remove(&actor.id).is_some(),
            "die" => self.fates.insert(actor.id, Fate::Dead).is_none_or(|before| before != Fate::Dead),
            // Other signals may only ask a server to reload.
            "kill" if actor.attributes.get("signal").is_some_and(|signal| signal == SIGTERM) => {
                *self.fates.entry(actor.id).or_insert(Fate::Stopping) == Fate::Stopping
            }
            _ => false,
        }
    }

    fn set_listed(&mut self, mut now: Containers, bound_elsewhere: &BoundElsewhere) {
        for (task, container) in &mut now.tasks {
            // One that is dying has left the bridge a moment before Docker says so.
            let before = self.listed.as_ref().and_then(|listed| listed.tasks.get(task)?.address);
            container.address = container.address.or(before);
            container.report.is_off_bridge = container.address.is_none();
            let ports = container.address.and_then(|address| bound_elsewhere.get(&address));
            container.report.bound_elsewhere = ports.cloned().unwrap_or_default();
        }
        self.fates.retain(|id, _| now.tasks.values().any(|container| container.id == *id));
        (self.listed, self.is_docker_gone) = (Some(now), false);
    }

    fn containers(&self) -> Option<Containers> {
        let mut containers = self.listed.clone()?;
        containers.tasks.retain(|_, container| {
            let fate = self.fates.get(&container.id);
            container.report.is_stopping = self.is_docker_gone || fate.is_some();
            fate != Some(&Fate::Dead)
        });
        Some(containers)
    }
}

/// Tells of the containers whenever they may have changed, and of why Docker cannot be heard.
pub async fn follow(engine: &Engine, exec_root: &Path, tell: impl Fn(Result<Containers>)) -> Infallible {
    let known = RefCell::new(Known::default());
    let tell_known = || known.borrow().containers().into_iter().for_each(|now| tell(Ok(now)));
    loop {
        let Err(error) = listen(engine, exec_root, &known, &tell_known).await;
        if !std::mem::replace(&mut known.borrow_mut().is_docker_gone, true) {
            tell_known();
        }
        tell(Err(error));
        sleep(RETRY).await;
    }
}

async fn listen(
    engine: &Engine,
    exec_root: &Path,
    known: &RefCell<Known>,
    tell: &impl Fn(),
) -> Result<Infallible> {
    let kinds = ["start", "kill", "die", "pause", "unpause", "health_status", "connect", "destroy"];
    let wanted = json!({ "type": ["container", "network"], "event": kinds });
    let (mut events, heard) = (engine.stream(&filtered("/events", wanted)).await?, Notify::new());
    // A death does not wait for the lists.
    let hear = async {
        loop {
            let event = events.next().await?;
            if known.borrow_mut().hear(event) {
                tell();
            }
            heard.notify_one();
        }
    };
    let look = async {
        let (mut bridge, mut patience, mut sockets) = (None, SECOND_LOOK, None::<(Instant, BoundElsewhere)>);
        loop {
            let now = list(engine, &mut bridge).await?;
            if sockets.as_ref().is_none_or(|(at, _)| at.elapsed() >= SECOND_LOOK) {
                let (directory, subnet) = (exec_root.join("netns"), now.subnet);
                let found = spawn_blocking(move || sandboxes::bound_elsewhere(&directory, subnet)).await?;
                sockets = Some((Instant::now(), found));
            }
            if let Some((_, found)) = &sockets {
                known.borrow_mut().set_listed(now, found);
            }
            // Even if nothing has changed: a network's namespace may have come or gone.
            tell();
            let has_heard = timeout(patience, heard.notified()).await.is_ok();
            patience = if has_heard { SECOND_LOOK } else { QUIET_LOOK.min(2 * patience) };
        }
    };
    tokio::select! {
        end = hear => end,
        end = look => end,
    }
}

/// `bridge_id` is remembered because a manager looks a name up in its Swarm too, which takes long without a leader.
async fn list(engine: &Engine, bridge_id: &mut Option<String>) -> Result<Containers> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Listed {
        id: String,
        labels: Labels,
    }

    let well = json!({ "label": [TASK], "status": ["running"], "health": ["healthy", "none"] });
    let listed: Vec<Listed> = engine.get(&filtered("/containers/json", well)).await?;
    let mut bridge = Bridge::default();
    for name in bridge_id.take().into_iter().chain([BRIDGE.into()]) {
        match engine.get(&format!("/networks/{name}")).await {
            Err(error) if has_status(&error, 404) => continue,
            found => bridge = found?,
        }
        *bridge_id = Some(bridge.id.clone());
        break;
    }
    let task = |Listed { id, labels }| {
        let address = bridge.containers.get(&id).and_then(|member| host(&member.address));
        let (task, service) = (labels.get(TASK)?.as_str().into(), labels.get(SERVICE)?.as_str().into());
        Some((task, Container { id, service, address, report: TaskReport::default() }))
    };
    Ok(Containers { tasks: listed.into_iter().filter_map(task).collect(), subnet: bridge.subnet() })
}
