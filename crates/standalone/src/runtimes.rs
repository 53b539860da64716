//! Connects the agent to this host's Docker and Podman. Neither has to be installed, and either may start later.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_agent::{EventSender, OWN_LINKS};
use selvedge_docker::{
    Engine, Inspector, Starting,
    driver::{Driver, NodeNetwork, RequestHandler},
    firewall::{Firewall, OWN_CHAIN, USER_CHAIN, UserRules, for_workloads},
    watcher::{Inventory, watch_containers},
};
use selvedge_firewall::{Ruleset, bridge_rules::Workloads};
use selvedge_model::{Family, WorkloadId};
use selvedge_netlink::nftables::Ip;
use selvedge_workloads::Failure;
use tokio::{runtime::Handle, sync::watch, task::spawn_blocking};

use crate::{config::Config, event::Event, waker::Waker};

const FIREWALL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a request for an address is repeated while all free ones are in quarantine. The plugins do the same.
const ALLOCATION_TIMEOUT: Duration = Duration::from_secs(5);
const ALLOCATION_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The state that the source shares with this module's tasks.
#[derive(Clone)]
pub struct RuntimeState {
    pub docker: watch::Sender<Inventory>,
    pub podman: watch::Sender<Inventory>,
    /// The containers that the network driver has identified, until the source takes them.
    pub starting: watch::Sender<HashMap<WorkloadId, Starting>>,
    pub firewall_error: watch::Sender<Option<String>>,
    /// Warnings about the operator's rules for Docker's bridges, which matter once a container is on Selvedge.
    pub bridge_rules: watch::Sender<BTreeMap<Family, Vec<String>>>,
    /// Written by the source. An error says why the node takes no workloads.
    pub network: watch::Sender<Result<NodeNetwork, String>>,
}

impl Default for RuntimeState {
    fn default() -> Self {
        Self {
            docker: watch::Sender::default(),
            podman: watch::Sender::default(),
            starting: watch::Sender::default(),
            firewall_error: watch::Sender::default(),
            bridge_rules: watch::Sender::default(),
            network: watch::Sender::new(Err("it is starting".into())),
        }
    }
}

/// Where the labels of Docker's images are cached, and those of Podman's.
pub fn image_files(state_dir: &Path) -> [PathBuf; 2] {
    ["docker-images.json", "podman-images.json"].map(|name| state_dir.join(name))
}

/// Where the names of Docker's networks are kept.
pub fn network_file(state_dir: &Path) -> PathBuf {
    state_dir.join("docker-networks.json")
}

pub fn start(
    config: &Config,
    state_dir: &Path,
    state: &RuntimeState,
    waker: &Waker,
    events: &EventSender<Event>,
) -> Result<()> {
    let [docker_images, podman_images] = image_files(state_dir);
    let [docker, podman] = [(&config.docker_socket, docker_images), (&config.podman_socket, podman_images)]
        .map(|(socket, images)| Arc::new(Inspector::new(Engine::new(socket.clone()), images)));
    let (starting, start_waker) = (state.starting.clone(), waker.clone());
    let on_start = Box::new(move |id, container| {
        starting.send_modify(|starting| _ = starting.insert(id, container));
        start_waker.wake();
    });
    let driver = Driver::new(
        network_file(state_dir),
        docker.clone(),
        state.docker.subscribe(),
        on_start,
        request_handler(events.clone()),
        state.network.subscribe(),
    );
    if let Err(error) = driver.start(&config.plugin_dirs.docker) {
        tracing::warn!("Docker will not find the network driver; see --docker-plugin-dir: {error:#}");
    }
    for (inspector, is_docker, latest) in [(docker, true, &state.docker), (podman, false, &state.podman)] {
        let (latest, waker) = (latest.clone(), waker.clone());
        tokio::spawn(watch_containers(inspector, is_docker, move |inventory| {
            latest.send_replace(inventory);
            waker.wake();
        }));
    }
    keep_docker_firewall_open(config.docker_socket.clone(), state, events.clone())
}

/// Whether Docker has set up its chains and ours is not among them yet.
pub fn is_docker_firewall_closed(ruleset: &Ruleset) -> bool {
    let mut tables = ruleset.tables.iter().filter(|table| table.family == Family::V4);
    tables.any(|table| table.chains.contains_key(USER_CHAIN) && table.rules(OWN_CHAIN).is_empty())
}

/// Docker makes iptables drop every forwarded packet that is not its own. This runs on a thread, because it may have to
/// wait for the xtables lock.
fn keep_docker_firewall_open(
    socket: PathBuf,
    state: &RuntimeState,
    events: EventSender<Event>,
) -> Result<()> {
    let open =
        |family, ip| anyhow::Ok((family, Firewall::open(ip)?, UserRules::new(Engine::new(socket.clone()))));
    let mut firewalls = [open(Family::V4, Ip::V4)?, open(Family::V6, Ip::V6)?];
    let (mut network, last_error, warnings) =
        (state.network.subscribe(), state.firewall_error.clone(), state.bridge_rules.clone());
    let runtime = Handle::current();
    thread::Builder::new().name("firewall".into()).spawn(move || {
        let mut is_first = true;
        while let Some(network) = runtime.block_on(ready(&mut network)) {
            let result = if socket.exists() {
                runtime.block_on(open_firewalls(&mut firewalls, &network, &warnings))
            } else {
                Ok(false)
            };
            let error = result.as_ref().err().map(|error| format!("{error:#}"));
            let has_changed = last_error.send_replace(error.clone()) != error || matches!(result, Ok(true));
            if (std::mem::take(&mut is_first) || has_changed) && !events.firewall_configured() {
                return;
            }
            thread::sleep(FIREWALL_INTERVAL);
        }
    })?;
    Ok(())
}

/// Returns whether any rules have changed since the last call.
async fn open_firewalls(
    firewalls: &mut [(Family, Firewall, UserRules)],
    node: &NodeNetwork,
    warnings: &watch::Sender<BTreeMap<Family, Vec<String>>>,
) -> Result<bool> {
    let mut has_changed = false;
    for (family, firewall, user_rules) in firewalls {
        let [range, subnet] = [&node.network.workloads, &node.subnets]
            .map(|subnets| subnets.iter().copied().find(|subnet| subnet.family() == *family));
        if let Some((range, subnet)) = range.zip(subnet)
            && let Some(rules) = firewall.reconcile(|rules| for_workloads(rules, range))?
        {
            let found = user_rules.warnings(&rules, Workloads { links: OWN_LINKS, range, subnet }).await;
            warnings.send_modify(|all| _ = all.insert(*family, found));
            has_changed = true;
        }
    }
    Ok(has_changed)
}

/// Waits until the node takes workloads. None if the agent stops first.
async fn ready(network: &mut watch::Receiver<Result<NodeNetwork, String>>) -> Option<NodeNetwork> {
    network.wait_for(Result::is_ok).await.ok()?.clone().ok()
}

fn request_handler(events: EventSender<Event>) -> RequestHandler {
    Box::new(move |request| {
        let (events, deadline) = (events.clone(), Instant::now() + ALLOCATION_TIMEOUT);
        let call = move || loop {
            match events.call_for_runtime(request.clone()) {
                Some(Err(Failure::NotReady(_))) if request.needs_address() && Instant::now() < deadline => {
                    thread::sleep(ALLOCATION_RETRY_INTERVAL);
                }
                reply => return reply,
            }
        };
        Box::pin(async { spawn_blocking(call).await.ok()? })
    })
}
