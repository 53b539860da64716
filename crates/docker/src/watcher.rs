//! Watches the containers of one runtime. An event normally only triggers a new inspection of its container. The
//! exception is a stop signal or a process exit, which takes effect immediately, because a busy runtime can take
//! seconds to answer an inspection.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    convert::Infallible,
    fs,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use selvedge_model::Health;
use serde_json::{Value, json};
use tokio::{
    io::unix::AsyncFd,
    sync::mpsc::{self, UnboundedSender},
    time::sleep,
};

use crate::{Container, Inspector, Starting, is_stop_signal};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// After this many failed inspections, a container no longer delays `is_complete`, and is retried less often.
const MAX_FAST_RETRIES: u32 = 20;
const SLOW_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// Podman 4 emits a health check's event before it stores the result, so the container is inspected again after these
/// delays.
const DELAYS_AFTER_HEALTH_CHECK: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(3)];
const LIST_INTERVAL: Duration = Duration::from_secs(60);
/// A runtime whose socket has been missing for this long is assumed to have no containers.
const MISSING_SOCKET_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    /// By id.
    pub containers: BTreeMap<String, Arc<Container>>,
    /// Podman's new containers, by id, until their first inspection. That may have to wait until they have started.
    pub created: BTreeMap<String, Starting>,
    /// Whether every container has been inspected at least once.
    pub is_complete: bool,
    /// Whether the runtime currently responds.
    pub is_reachable: bool,
    /// The reason why the runtime is unreachable. None if it has neither a socket nor known containers, as when it is
    /// not installed.
    pub error: Option<String>,
    /// The error for each container whose inspection keeps failing, by id.
    pub unreadable: BTreeMap<String, String>,
    /// The endpoints on Selvedge's networks, with the time just before Docker was asked for them.
    pub endpoints: Option<(SystemTime, Arc<HashSet<String>>)>,
}

enum Message {
    /// `is_first` marks the first list since the runtime was last unreachable.
    Listed {
        ids: HashSet<String>,
        is_first: bool,
    },
    Endpoints(SystemTime, HashSet<String>),
    Event {
        id: String,
        signal: Option<String>,
    },
    Created(String, Box<Starting>),
    Inspected(String, Box<Result<Option<Container>>>),
    Exited(String, i32),
    StartFailed(String),
    Unreachable(anyhow::Error),
}

struct Watcher {
    inspector: Arc<Inspector>,
    messages: UnboundedSender<Message>,
    inventory: Inventory,
    /// The containers with an inspection in flight, each with whether another event has arrived since it began.
    inspecting: HashMap<String, bool>,
    /// The containers from the first list that have not been inspected yet. None before that list.
    uninspected: Option<HashSet<String>>,
    /// Each running container's init process, and the best health that the container can have, given the stop signals
    /// and the exit seen for that process.
    processes: HashMap<String, (i32, Health)>,
    /// The number of consecutive failed inspections of each container.
    failures: HashMap<String, u32>,
    /// The containers for which a start request is in flight or has succeeded.
    restarted: HashSet<String>,
    last_present: Instant,
}

/// Calls `on_change` whenever the inventory changes. `has_endpoints` is true for Docker, where Selvedge is a network driver.
pub async fn watch_containers(
    inspector: Arc<Inspector>,
    has_endpoints: bool,
    on_change: impl Fn(Inventory),
) -> Infallible {
    let (messages, mut inbox) = mpsc::unbounded_channel();
    let mut watcher = Watcher {
        inspector: inspector.clone(),
        messages: messages.clone(),
        inventory: Inventory::default(),
        inspecting: HashMap::new(),
        uninspected: None,
        processes: HashMap::new(),
        failures: HashMap::new(),
        restarted: HashSet::new(),
        last_present: Instant::now(),
    };
    tokio::spawn(async move {
        loop {
            let Err(error) = listen(&inspector, has_endpoints, &messages).await;
            _ = messages.send(Message::Unreachable(error));
            sleep(RETRY_INTERVAL).await;
        }
    });
    let mut reported = Inventory::default();
    let mut batch = Vec::new();
    loop {
        inbox.recv_many(&mut batch, 256).await;
        for message in batch.drain(..) {
            watcher.handle(message);
        }
        if watcher.inventory != reported {
            reported = watcher.inventory.clone();
            on_change(reported.clone());
        }
    }
}

async fn listen(
    inspector: &Inspector,
    has_endpoints: bool,
    messages: &UnboundedSender<Message>,
) -> Result<Infallible> {
    let mut events = inspector.engine.stream("/events").await?;
    if has_endpoints {
        inspector.engine.warn_of_plugin_crash().await;
    }
    let read_events = async {
        loop {
            let event: Value = events.next().await?;
            let action = event["Action"].as_str().unwrap_or_default();
            let actor = &event["Actor"];
            let id = match event["Type"].as_str() {
                Some("container") if !action.starts_with("exec") => &actor["ID"],
                Some("network") if action.ends_with("connect") => &actor["Attributes"]["container"],
                Some("network") => {
                    inspector.forget_networks().await;
                    continue;
                }
                _ => continue,
            };
            let signal = actor["Attributes"]["signal"].as_str().filter(|_| action == "kill").map(Into::into);
            let Some(id) = id.as_str() else { continue };
            if action == "create"
                && !has_endpoints
                && let Ok(container) = inspector.created(&actor["Attributes"]).await
            {
                _ = messages.send(Message::Created(id.into(), container.into()));
            }
            _ = messages.send(Message::Event { id: id.into(), signal });
            // Only Podman matches here, because Docker appends the result to the action's name.
            if action == "health_status" {
                tokio::spawn(inspect_again_later(id.into(), messages.clone()));
            }
        }
    };
    let list = async {
        let mut is_first = true;
        loop {
            inspector.forget_networks().await;
            _ = messages.send(Message::Listed {
                ids: inspector.ids().await?,
                is_first: std::mem::take(&mut is_first),
            });
            if has_endpoints {
                _ = messages.send(Message::Endpoints(SystemTime::now(), inspector.endpoints().await?));
            }
            sleep(LIST_INTERVAL).await;
        }
    };
    tokio::select! {
        end = read_events => end,
        end = list => end,
    }
}

async fn inspect_again_later(id: String, messages: UnboundedSender<Message>) {
    for delay in DELAYS_AFTER_HEALTH_CHECK {
        sleep(delay).await;
        _ = messages.send(Message::Event { id: id.clone(), signal: None });
    }
}

impl Watcher {
    fn handle(&mut self, message: Message) {
        match message {
            Message::Listed { ids, is_first } => {
                let known: HashSet<_> = self.inventory.containers.keys().cloned().collect();
                let to_inspect =
                    ids.union(&known).filter(|id| is_first || ids.contains(*id) != known.contains(*id));
                for id in to_inspect {
                    self.inspect(id, Duration::ZERO);
                }
                self.uninspected.get_or_insert(ids);
                if is_first {
                    self.restarted.clear();
                }
                self.inventory.is_reachable = true;
                self.inventory.error = None;
                self.last_present = Instant::now();
            }
            Message::Endpoints(time, endpoints) => self.inventory.endpoints = Some((time, endpoints.into())),
            Message::Event { id, signal } => {
                // Only the stop signal and SIGKILL count. Other signals may just ask a server to reload.
                if signal
                    .zip(self.inventory.containers.get(&id))
                    .is_some_and(|(signal, container)| is_stop_signal(&signal, &container.stop_signal))
                {
                    self.degrade_health(&id, Health::Stopping);
                }
                self.inspect(&id, Duration::ZERO);
            }
            Message::Created(id, container) => _ = self.inventory.created.insert(id, *container),
            Message::Inspected(id, found) => self.handle_inspected(&id, *found),
            Message::Exited(id, pid) if self.processes.get(&id).is_some_and(|&(known, _)| known == pid) => {
                self.degrade_health(&id, Health::Unhealthy);
                self.inspect(&id, Duration::ZERO);
            }
            Message::Exited(..) => {}
            Message::StartFailed(id) => {
                self.restarted.remove(&id);
                self.inspect(&id, Duration::ZERO);
            }
            Message::Unreachable(error) => self.handle_unreachable(&error),
        }
        self.inventory.is_complete = self.uninspected.as_ref().is_some_and(HashSet::is_empty);
    }

    fn handle_unreachable(&mut self, error: &anyhow::Error) {
        self.inventory.is_reachable = false;
        let has_socket = self.inspector.engine.socket().exists();
        if has_socket || self.inventory.error.is_none() && !self.inventory.containers.is_empty() {
            self.last_present = Instant::now();
        } else if self.last_present.elapsed() > MISSING_SOCKET_TIMEOUT {
            self.inventory.containers.clear();
            self.uninspected = Some(HashSet::new());
        }
        self.inventory.error =
            (has_socket || !self.inventory.containers.is_empty()).then(|| format!("{error:#}"));
    }

    fn inspect(&mut self, id: &str, delay: Duration) {
        if let Some(has_changed) = self.inspecting.get_mut(id) {
            *has_changed = true;
            return;
        }
        self.inspecting.insert(id.into(), false);
        let id = id.to_owned();
        let inspector = self.inspector.clone();
        let messages = self.messages.clone();
        tokio::spawn(async move {
            sleep(delay).await;
            let found = inspector.container(&id).await;
            messages.send(Message::Inspected(id, found.into())).is_ok()
        });
    }

    fn handle_inspected(&mut self, id: &str, found: Result<Option<Container>>) {
        let has_changed = self.inspecting.remove(id) == Some(true);
        let failures = self.failures.remove(id).unwrap_or(0) + 1;
        self.inventory.unreadable.remove(id);
        self.inventory.created.remove(id);
        if (found.is_ok() || failures >= MAX_FAST_RETRIES)
            && let Some(uninspected) = &mut self.uninspected
        {
            uninspected.remove(id);
        }
        match found {
            Ok(Some(container)) => self.store(id, container),
            Ok(None) => {
                self.inventory.containers.remove(id);
                self.processes.remove(id);
            }
            // The runtime is down. The first list after it returns inspects every container again.
            Err(_) if self.inventory.error.is_some() => return,
            Err(error) => {
                self.failures.insert(id.into(), failures);
                self.inventory
                    .unreadable
                    .extend((failures >= MAX_FAST_RETRIES).then(|| (id.into(), format!("{error:#}"))));
                return self.inspect(
                    id,
                    if failures < MAX_FAST_RETRIES { RETRY_INTERVAL } else { SLOW_RETRY_INTERVAL },
                );
            }
        }
        if has_changed {
            self.inspect(id, Duration::ZERO);
        }
    }

    fn store(&mut self, id: &str, mut container: Container) {
        match (container.pid.filter(|_| container.is_ours()), self.processes.get(id)) {
            (Some(pid), Some(&(known, best))) if pid == known => {
                container.health = container.health.max(best)
            }
            (Some(pid), _) => {
                self.processes.insert(id.into(), (pid, Health::Healthy));
                let id = id.to_owned();
                let messages = self.messages.clone();
                tokio::spawn(async move {
                    wait_for_exit(&id, pid).await.map(|()| messages.send(Message::Exited(id, pid)).is_ok())
                });
            }
            (None, _) => _ = self.processes.remove(id),
        }
        if container.needs_restart && self.restarted.insert(id.into()) {
            tracing::info!(
                "starting container {:?}, whose last start failed because the agent was not ready",
                container.name
            );
            let engine = self.inspector.engine.clone();
            let id = id.to_owned();
            let messages = self.messages.clone();
            tokio::spawn(async move {
                if let Err(error) = engine.post(&format!("/containers/{id}/start"), json!({})).await {
                    tracing::warn!("{error:#}");
                    sleep(SLOW_RETRY_INTERVAL).await;
                    _ = messages.send(Message::StartFailed(id));
                }
            });
        }
        self.inventory.containers.insert(id.into(), container.into());
    }

    fn degrade_health(&mut self, id: &str, health: Health) {
        if let Some(((_, best), container)) =
            self.processes.get_mut(id).zip(self.inventory.containers.get_mut(id))
        {
            *best = health.max(*best);
            Arc::make_mut(container).health = health.max(container.health);
        }
    }
}

/// Waits for a container's init process to exit. Returns None if the process cannot be watched, as when the runtime is
/// in a different PID namespace.
async fn wait_for_exit(container: &str, pid: i32) -> Option<()> {
    let process = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::NONBLOCK).ok()?;
    // SAFETY: an `OwnedFd` has one descriptor, which stays open until it is dropped.
    let process = unsafe { AsyncFd::register(process) }.ok()?;
    fs::read_to_string(format!("/proc/{pid}/cgroup")).ok().filter(|groups| groups.contains(container))?;
    process.readable().await.ok().map(drop)
}
