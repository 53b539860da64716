//! The tasks that attend to this host's Docker and Podman. Neither has to be installed, and either may come later.

use std::{
    path::{Path, PathBuf},
    sync::mpsc::Sender,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_docker::{
    Engine,
    driver::{Driver, NodeNetwork, RequestHandler},
    firewall::{Firewall, for_workloads},
    watcher::{Inventory, watch_containers},
};
use selvedge_model::{Family, Subnet};
use selvedge_netlink::nftables::Ip;
use selvedge_workloads::Failure;
use tokio::{runtime::Handle, sync::watch, task::spawn_blocking};

use super::{Bell, News};
use crate::{Directories, event::Event, local};

const FIREWALL_PERIOD: Duration = Duration::from_millis(500);
const ALLOCATION_PATIENCE: Duration = Duration::from_secs(5);

/// Where the host has what containers rely on.
#[derive(Clone)]
pub struct Runtimes {
    pub docker_socket: PathBuf,
    pub podman_socket: PathBuf,
    /// It names the resolvers for what is not the cluster's.
    pub resolv_conf: PathBuf,
}

/// The newest that the tasks know.
#[derive(Clone, Default)]
pub struct Findings {
    pub docker: watch::Sender<Inventory>,
    pub podman: watch::Sender<Inventory>,
    pub firewall_fault: watch::Sender<Option<String>>,
}

impl Runtimes {
    /// What is remembered of Docker, and of Podman.
    pub(crate) fn files(state_dir: &Path) -> [PathBuf; 2] {
        ["docker-images.json", "podman-images.json"].map(|name| state_dir.join(name))
    }

    pub(super) fn attend(
        &self,
        directories: &Directories,
        place: watch::Receiver<Result<NodeNetwork, String>>,
        findings: &Findings,
        bell: &Bell,
        events: &Sender<Event<News>>,
    ) -> Result<()> {
        let docker = Engine::new(self.docker_socket.clone());
        if let Err(error) =
            Driver::new(docker.clone(), ask(events.clone()), place.clone()).start(&directories.docker_plugins)
        {
            tracing::warn!("Docker will not find the network driver; see --docker-plugin-dir: {error:#}");
        }
        let podman = Engine::new(self.podman_socket.clone());
        let runtimes = [(docker, true, &findings.docker), (podman, false, &findings.podman)];
        for ((engine, is_docker, slot), images) in runtimes.into_iter().zip(Self::files(&directories.state)) {
            let (slot, bell) = (slot.clone(), bell.clone());
            tokio::spawn(watch_containers(engine, is_docker, images, move |survey| {
                slot.send_replace(survey);
                bell.ring();
            }));
        }
        self.tend_firewall(place, findings.firewall_fault.clone(), events.clone())
    }

    /// Docker has iptables drop every forwarded packet that it does not know.
    fn tend_firewall(
        &self,
        mut place: watch::Receiver<Result<NodeNetwork, String>>,
        fault: watch::Sender<Option<String>>,
        events: Sender<Event<News>>,
    ) -> Result<()> {
        let mut firewalls = [(Family::V4, Firewall::open(Ip::V4)?), (Family::V6, Firewall::open(Ip::V6)?)];
        let (socket, runtime) = (self.docker_socket.clone(), Handle::current());
        let mut is_first = true;
        thread::Builder::new().name("firewall".into()).spawn(move || {
            while let Some(ranges) = runtime.block_on(ranges(&mut place)) {
                let tended = firewalls.iter_mut().filter(|_| socket.exists()).try_fold(
                    false,
                    |has_changed, (family, firewall)| {
                        let Some(&range) = ranges.iter().find(|range| range.family() == *family) else {
                            return Ok(has_changed);
                        };
                        firewall
                            .reconcile(|listing| for_workloads(listing, range))
                            .map(|rules| has_changed || rules.is_some())
                    },
                );
                let now = tended.as_ref().err().map(|why| format!("{why:#}"));
                let is_news =
                    fault.send_replace(now.clone()) != now || tended.is_ok_and(|has_changed| has_changed);
                if (std::mem::take(&mut is_first) || is_news) && events.send(Event::Firewall).is_err() {
                    return;
                }
                thread::sleep(FIREWALL_PERIOD);
            }
        })?;
        Ok(())
    }
}

/// Those of the cluster's workloads, once the node takes any. None if the agent ends first.
async fn ranges(place: &mut watch::Receiver<Result<NodeNetwork, String>>) -> Option<Vec<Subnet>> {
    let place = place.wait_for(Result::is_ok).await.ok()?;
    Some(place.as_ref().ok()?.network.workloads.clone())
}

/// A request for an address is repeated while all free ones are in quarantine, as the plugins repeat theirs.
fn ask(events: Sender<Event<News>>) -> RequestHandler {
    Box::new(move |request| {
        let (events, deadline) = (events.clone(), Instant::now() + ALLOCATION_PATIENCE);
        let asking = move || loop {
            match local::ask(&events, |reply| Event::Runtime(request.clone(), None, reply)) {
                Some(Err(Failure::NotReady(_))) if request.needs_address() && Instant::now() < deadline => {
                    thread::sleep(Duration::from_millis(50));
                }
                reply => return reply,
            }
        };
        Box::pin(async { spawn_blocking(asking).await.ok()? })
    })
}
