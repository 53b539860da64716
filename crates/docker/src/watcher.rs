//! Follows the containers of one runtime. An event is only a reason to look at its container again, but the word
//! that one is ending counts at once: a busy runtime takes seconds to say more.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    convert::Infallible,
    fs,
    path::PathBuf,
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

use crate::{Container, Engine, images::Images, inspector::Inspector};

const RETRY: Duration = Duration::from_millis(500);
/// A container that has failed this many inspections holds up no other, and is tried less often.
const TRIES: u32 = 20;
const SLOW_RETRY: Duration = Duration::from_secs(10);
/// Podman 4 tells of a health check before it has stored the result, so the container is looked at again after these pauses.
const AFTER_CHECK: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(3)];
const LISTING_PERIOD: Duration = Duration::from_secs(60);
/// A runtime that has had no socket for this long is taken to have no containers.
const ABSENCE: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    /// By id.
    pub containers: BTreeMap<String, Arc<Container>>,
    /// Whether every container has been looked at once.
    pub is_complete: bool,
    /// Whether the runtime answers now.
    pub is_reachable: bool,
    /// Why the runtime cannot be heard, although it has a socket or had containers.
    pub error: Option<String>,
    /// Why some containers cannot be inspected, by id.
    pub unreadable: BTreeMap<String, String>,
    /// The endpoints that Docker had on our network, some time after this one.
    pub endpoints: Option<(SystemTime, Arc<HashSet<String>>)>,
}

enum Word {
    /// `is_first` since the runtime was last out of reach.
    Listed {
        ids: HashSet<String>,
        is_first: bool,
    },
    Endpoints(SystemTime, HashSet<String>),
    Event {
        id: String,
        signal: Option<String>,
    },
    Inspected(String, Box<Result<Option<Container>>>),
    Ended(String, i32),
    NotRevived(String),
    Silent(anyhow::Error),
}

struct Watcher {
    inspector: Arc<Inspector>,
    words: UnboundedSender<Word>,
    inventory: Inventory,
    /// The containers that are being inspected, each with whether it has changed since that began.
    inspecting: HashMap<String, bool>,
    /// Those of the first list that have not been, once there is one.
    unseen: Option<HashSet<String>>,
    /// Each running container's first process, and the best that its health can be by what has happened to that.
    processes: HashMap<String, (i32, Health)>,
    /// How many inspections in a row each has failed.
    failures: HashMap<String, u32>,
    /// Those that the runtime is being asked to start, or has been.
    revived: HashSet<String>,
    last_there: Instant,
}

/// Tells whenever something has changed. `has_endpoints` is for Docker. What it must remember of `images` is kept in that file.
pub async fn watch_containers(
    engine: Engine,
    has_endpoints: bool,
    images: PathBuf,
    tell: impl Fn(Inventory),
) -> Infallible {
    let (inspector, (words, mut heard)) =
        (Arc::new(Inspector::new(engine, Images::open(images))), mpsc::unbounded_channel());
    let (inventory, inspecting, unseen, processes, failures, revived) = Default::default();
    let mut watcher = Watcher {
        inspector: inspector.clone(),
        words: words.clone(),
        inventory,
        inspecting,
        unseen,
        processes,
        failures,
        revived,
        last_there: Instant::now(),
    };
    tokio::spawn(async move {
        loop {
            let Err(error) = listen(&inspector, has_endpoints, &words).await;
            _ = words.send(Word::Silent(error));
            sleep(RETRY).await;
        }
    });
    let (mut told, mut batch) = (Inventory::default(), Vec::new());
    loop {
        heard.recv_many(&mut batch, 256).await;
        batch.drain(..).for_each(|word| watcher.hear(word));
        if watcher.inventory != told {
            told = watcher.inventory.clone();
            tell(told.clone());
        }
    }
}

async fn listen(
    inspector: &Inspector,
    has_endpoints: bool,
    words: &UnboundedSender<Word>,
) -> Result<Infallible> {
    let mut events = inspector.engine.stream("/events").await?;
    let hear = async {
        loop {
            let event: Value = events.next().await?;
            let (action, actor) = (event["Action"].as_str().unwrap_or_default(), &event["Actor"]);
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
            _ = words.send(Word::Event { id: id.into(), signal });
            // Docker's action also names the result.
            if action == "health_status" {
                tokio::spawn(remind(id.into(), words.clone()));
            }
        }
    };
    let list = async {
        let mut is_first = true;
        loop {
            inspector.forget_networks().await;
            _ = words
                .send(Word::Listed { ids: inspector.ids().await?, is_first: std::mem::take(&mut is_first) });
            if has_endpoints {
                _ = words.send(Word::Endpoints(SystemTime::now(), inspector.endpoints().await?));
            }
            sleep(LISTING_PERIOD).await;
        }
    };
    tokio::select! {
    end = hear => end,
    end = list => end,
    }
}

async fn remind(id: String, words: UnboundedSender<Word>) {
    for pause in AFTER_CHECK {
        sleep(pause).await;
        _ = words.send(Word::Event { id: id.clone(), signal: None });
    }
}

impl Watcher {
    fn hear(&mut self, word: Word) {
        match word {
            Word::Listed { ids, is_first } => {
                let known: HashSet<_> = self.inventory.containers.keys().cloned().collect();
                let doubtful =
                    ids.union(&known).filter(|id| is_first || ids.contains(*id) != known.contains(*id));
                doubtful.for_each(|id| self.inspect(id, Duration::ZERO));
                self.unseen.get_or_insert(ids);
                if is_first {
                    self.revived.clear();
                }
                (self.inventory.is_reachable, self.inventory.error, self.last_there) =
                    (true, None, Instant::now());
            }
            Word::Endpoints(time, endpoints) => self.inventory.endpoints = Some((time, endpoints.into())),
            Word::Event { id, signal } => {
                // Other signals may only ask a server to reload.
                if signal
                    .zip(self.inventory.containers.get(&id))
                    .is_some_and(|(signal, it)| stops(&signal, &it.stop_signal))
                {
                    self.worsen(&id, Health::Stopping);
                }
                self.inspect(&id, Duration::ZERO);
            }
            Word::Inspected(id, found) => self.hear_inspected(&id, *found),
            Word::Ended(id, pid) if self.processes.get(&id).is_some_and(|&(its, _)| its == pid) => {
                self.worsen(&id, Health::Unwell);
                self.inspect(&id, Duration::ZERO);
            }
            Word::Ended(..) => {}
            Word::NotRevived(id) => {
                self.revived.remove(&id);
                self.inspect(&id, Duration::ZERO);
            }
            Word::Silent(error) => self.hear_silence(&error),
        }
        self.inventory.is_complete = self.unseen.as_ref().is_some_and(HashSet::is_empty);
    }

    fn hear_silence(&mut self, error: &anyhow::Error) {
        self.inventory.is_reachable = false;
        let has_socket = self.inspector.engine.socket().exists();
        if has_socket || self.inventory.error.is_none() && !self.inventory.containers.is_empty() {
            self.last_there = Instant::now();
        } else if self.last_there.elapsed() > ABSENCE {
            self.inventory.containers.clear();
            self.unseen = Some(HashSet::new());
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
        let (id, inspector, words) = (id.to_owned(), self.inspector.clone(), self.words.clone());
        tokio::spawn(async move {
            sleep(delay).await;
            let found = inspector.container(&id).await;
            words.send(Word::Inspected(id, found.into())).is_ok()
        });
    }

    fn hear_inspected(&mut self, id: &str, found: Result<Option<Container>>) {
        let has_changed = self.inspecting.remove(id) == Some(true);
        let failures = self.failures.remove(id).unwrap_or(0) + 1;
        self.inventory.unreadable.remove(id);
        if found.is_ok() || failures >= TRIES {
            self.unseen.iter_mut().for_each(|unseen| _ = unseen.remove(id));
        }
        match found {
            Ok(Some(container)) => self.keep(id, container),
            Ok(None) => {
                self.inventory.containers.remove(id);
                self.processes.remove(id);
            }
            // The first list will bring it up again.
            Err(_) if self.inventory.error.is_some() => return,
            Err(error) => {
                self.failures.insert(id.into(), failures);
                self.inventory
                    .unreadable
                    .extend((failures >= TRIES).then(|| (id.into(), format!("{error:#}"))));
                return self.inspect(id, if failures < TRIES { RETRY } else { SLOW_RETRY });
            }
        }
        if has_changed {
            self.inspect(id, Duration::ZERO);
        }
    }

    fn keep(&mut self, id: &str, mut container: Container) {
        match (container.pid.filter(|_| container.is_ours), self.processes.get(id)) {
            (Some(pid), Some(&(known, best))) if pid == known => {
                container.health = container.health.max(best)
            }
            (Some(pid), _) => {
                self.processes.insert(id.into(), (pid, Health::Well));
                let (id, words) = (id.to_owned(), self.words.clone());
                tokio::spawn(async move {
                    end_of(&id, pid).await.map(|()| words.send(Word::Ended(id, pid)).is_ok())
                });
            }
            (None, _) => _ = self.processes.remove(id),
        }
        if container.missed_us && self.revived.insert(id.into()) {
            tracing::info!("starting container {:?}, which had found no network", container.name);
            let (engine, id, words) = (self.inspector.engine.clone(), id.to_owned(), self.words.clone());
            tokio::spawn(async move {
                if let Err(error) = engine.post(&format!("/containers/{id}/start"), json!({})).await {
                    tracing::warn!("{error:#}");
                    sleep(SLOW_RETRY).await;
                    _ = words.send(Word::NotRevived(id));
                }
            });
        }
        self.inventory.containers.insert(id.into(), container.into());
    }

    fn worsen(&mut self, id: &str, health: Health) {
        if let Some(((_, best), container)) =
            self.processes.get_mut(id).zip(self.inventory.containers.get_mut(id))
        {
            *best = health.max(*best);
            Arc::make_mut(container).health = health.max(container.health);
        }
    }
}

/// None if the process cannot be watched, as when the runtime has another pid namespace than we.
async fn end_of(container: &str, pid: i32) -> Option<()> {
    let process = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::NONBLOCK).ok()?;
    // SAFETY: an `OwnedFd` has one descriptor, which stays open until it is dropped.
    let process = unsafe { AsyncFd::register(process) }.ok()?;
    fs::read_to_string(format!("/proc/{pid}/cgroup")).ok().filter(|groups| groups.contains(container))?;
    process.readable().await.ok().map(drop)
}

/// Whether a signal's number is that of a container's stop signal, which is a name or a number.
fn stops(number: &str, stop_signal: &str) -> bool {
    let names = [
        ("", "15"),
        ("TERM", "15"),
        ("HUP", "1"),
        ("INT", "2"),
        ("QUIT", "3"),
        ("USR1", "10"),
        ("USR2", "12"),
        ("WINCH", "28"),
        ("RTMIN+3", "37"),
    ];
    let name = stop_signal.to_uppercase();
    number == "9" || number == name || names.contains(&(name.trim_start_matches("SIG"), number))
}
