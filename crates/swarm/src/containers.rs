//! Watches the containers of Swarm tasks on this node. This uses only the local dockerd, and needs no manager.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    net::IpAddr,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_docker::is_stop_signal;
use selvedge_model::Subnet;
use serde::Deserialize;
use serde_json::{Value, json};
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

/// The name of the network through which tasks reach the outside, and of its bridge device.
pub const BRIDGE: &str = "docker_gwbridge";

const TASK_LABEL: &str = "com.docker.swarm.task.id";
const SERVICE_LABEL: &str = "com.docker.swarm.service.id";
const SIGTERM: &str = "15";
/// Docker may emit an event before its lists show the change, and a server needs time to start listening. The lists are
/// therefore read again after this interval, which then doubles up to [`MAX_POLL_INTERVAL`].
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Containers {
    /// The containers that are running and healthy, by task id.
    pub tasks: BTreeMap<Id, Container>,
    /// The subnet of the [`BRIDGE`].
    pub subnet: Option<Subnet>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    id: String,
    stop_signal: String,
    pub service: Id,
    /// The container's address on the [`BRIDGE`].
    pub address: Option<IpAddr>,
    pub report: TaskReport,
}

/// Docker's last container list, and the events received since.
#[derive(Default)]
struct State {
    listed: Option<Containers>,
    /// The containers that were told to stop or have exited, by container id.
    phases: HashMap<String, Phase>,
    /// Set while dockerd is unreachable. All tasks then count as stopping, because dockerd stops every task when it
    /// exits or, if it was killed, when it starts again.
    is_docker_gone: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Stopping,
    Dead,
}

impl State {
    /// Applies an event. Returns whether the change should be reported without waiting for the next list.
    fn handle_event(&mut self, ContainerEvent { action, actor }: ContainerEvent) -> bool {
        match action.as_str() {
            "start" => self.phases.remove(&actor.id).is_some(),
            "die" => self.phases.insert(actor.id, Phase::Dead).is_none_or(|before| before != Phase::Dead),
            "kill" if actor.attributes.get("signal").is_some_and(|signal| self.stops(&actor.id, signal)) => {
                *self.phases.entry(actor.id).or_insert(Phase::Stopping) == Phase::Stopping
            }
            _ => false,
        }
    }

    /// Other signals may only ask a server to reload.
    fn stops(&self, id: &str, signal: &str) -> bool {
        let mut containers = self.listed.iter().flat_map(|listed| listed.tasks.values());
        let own = containers.find(|container| container.id == id).map_or("", |found| &found.stop_signal);
        signal == SIGTERM || is_stop_signal(signal, own)
    }

    fn set_listed(&mut self, mut current: Containers, bound_elsewhere: &BoundElsewhere) {
        for (task, container) in &mut current.tasks {
            // A dying container leaves the bridge just before Docker reports its exit, so keep its last address.
            let before = self.listed.as_ref().and_then(|listed| listed.tasks.get(task)?.address);
            container.address = container.address.or(before);
            container.report.is_off_bridge = container.address.is_none();
            let ports = container.address.and_then(|address| bound_elsewhere.get(&address));
            container.report.bound_elsewhere = ports.cloned().unwrap_or_default();
        }
        self.phases.retain(|id, _| current.tasks.values().any(|container| container.id == *id));
        self.listed = Some(current);
        self.is_docker_gone = false;
    }

    fn containers(&self) -> Option<Containers> {
        let mut containers = self.listed.clone()?;
        containers.tasks.retain(|_, container| {
            let phase = self.phases.get(&container.id);
            container.report.is_stopping = self.is_docker_gone || phase.is_some();
            phase != Some(&Phase::Dead)
        });
        Some(containers)
    }
}

/// Calls `on_change` with the containers whenever they may have changed, and with an error while Docker is unreachable.
pub async fn follow(engine: &Engine, exec_root: &Path, on_change: impl Fn(Result<Containers>)) -> Infallible {
    let state = RefCell::new(State::default());
    let report = || {
        if let Some(containers) = state.borrow().containers() {
            on_change(Ok(containers));
        }
    };
    loop {
        let Err(error) = listen(engine, exec_root, &state, &report).await;
        if !std::mem::replace(&mut state.borrow_mut().is_docker_gone, true) {
            report();
        }
        on_change(Err(error));
        sleep(RETRY_INTERVAL).await;
    }
}

async fn listen(
    engine: &Engine,
    exec_root: &Path,
    state: &RefCell<State>,
    on_change: &impl Fn(),
) -> Result<Infallible> {
    let kinds = ["start", "kill", "die", "pause", "unpause", "health_status", "connect", "destroy"];
    let wanted = json!({ "type": ["container", "network"], "event": kinds });
    let mut events = engine.stream(&filtered("/events", wanted)).await?;
    let event_received = Notify::new();
    // A container's exit is reported immediately, without waiting for the next list.
    let read_events = async {
        loop {
            let event = events.next().await?;
            if state.borrow_mut().handle_event(event) {
                on_change();
            }
            event_received.notify_one();
        }
    };
    let poll = async {
        let (mut bridge, mut stop_signals) = (None, HashMap::new());
        let mut interval = MIN_POLL_INTERVAL;
        let mut sockets = None::<(Instant, BoundElsewhere)>;
        loop {
            let current = list(engine, &mut bridge, &mut stop_signals).await?;
            if sockets.as_ref().is_none_or(|(read_at, _)| read_at.elapsed() >= MIN_POLL_INTERVAL) {
                let directory = exec_root.join("netns");
                let subnet = current.subnet;
                let found = spawn_blocking(move || sandboxes::bound_elsewhere(&directory, subnet)).await?;
                sockets = Some((Instant::now(), found));
            }
            if let Some((_, found)) = &sockets {
                state.borrow_mut().set_listed(current, found);
            }
            // Report even if no container changed, because a network's namespace may have been created or removed.
            on_change();
            let has_event = timeout(interval, event_received.notified()).await.is_ok();
            interval = if has_event { MIN_POLL_INTERVAL } else { MAX_POLL_INTERVAL.min(2 * interval) };
        }
    };
    tokio::select! {
        end = read_events => end,
        end = poll => end,
    }
}

/// `bridge_id` caches the bridge network's id. A manager also looks up a network name in the Swarm, which is slow
/// without a leader. `stop_signals` caches each container's, by its id.
async fn list(
    engine: &Engine,
    bridge_id: &mut Option<String>,
    stop_signals: &mut HashMap<String, String>,
) -> Result<Containers> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Listed {
        id: String,
        labels: Labels,
    }

    let healthy = json!({ "label": [TASK_LABEL], "status": ["running"], "health": ["healthy", "none"] });
    let listed: Vec<Listed> = engine.get(&filtered("/containers/json", healthy)).await?;
    let mut known = std::mem::take(stop_signals);
    for Listed { id, .. } in &listed {
        let signal = match known.remove(id) {
            Some(signal) => signal,
            None => stop_signal(engine, id).await?,
        };
        stop_signals.insert(id.clone(), signal);
    }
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
        let task = labels.get(TASK_LABEL)?.as_str().into();
        let service = labels.get(SERVICE_LABEL)?.as_str().into();
        let stop_signal = stop_signals.get(&id)?.clone();
        Some((task, Container { id, stop_signal, service, address, report: TaskReport::default() }))
    };
    Ok(Containers { tasks: listed.into_iter().filter_map(task).collect(), subnet: bridge.subnet() })
}

/// The signal that the service or its image names. It is empty for the default, and for a container that has just gone.
async fn stop_signal(engine: &Engine, id: &str) -> Result<String> {
    match engine.get::<Value>(&format!("/containers/{id}/json")).await {
        Err(error) if has_status(&error, 404) => Ok(String::new()),
        found => Ok(found?["Config"]["StopSignal"].as_str().unwrap_or_default().into()),
    }
}
