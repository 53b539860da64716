//! Detects which other nodes this one cannot reach, or only with small packets, without help from any server.

mod failure_detector;
mod path_mtu;
mod prober;
mod sized_probes;

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{PipeWriter, Write},
    net::IpAddr,
    path::{Path, PathBuf},
    sync::mpsc::{self, Sender},
    thread,
};

use anyhow::Result;
use rustix::fs::{OFlags, fcntl_setfl};
use selvedge_files::{Stored, deferred};
use selvedge_model::{BackendState, Cluster, Family, NodeName, Problem, Subject, Timestamp};
use selvedge_plan::{Delta, Local, Peer, Plan};
use serde::{Deserialize, Serialize};

pub use self::prober::PeerEvent;
use self::prober::{Command, Prober, Target};

pub struct Peers {
    node: NodeName,
    commands: Sender<Command>,
    wakeup: PipeWriter,
    paths: Sender<(NodeName, Option<path_mtu::Path>)>,
    narrow: BTreeMap<NodeName, u32>,
    /// The family of the probes. None while this node is not in an overlay.
    family: Option<Family>,
    /// The peers that are being probed.
    probed: BTreeSet<NodeName>,
    pub unreachable: BTreeSet<NodeName>,
    probes_are_blocked: bool,
    file: PathBuf,
}

/// Saved so that a restart of the agent does not put a dead node back into rotation, or forget a narrow path.
#[derive(Default, Serialize, Deserialize)]
struct Saved {
    unreachable: BTreeSet<NodeName>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    narrow: BTreeMap<NodeName, u32>,
}

impl Stored for Saved {
    const FORMAT: u32 = 1;
}

impl Peers {
    pub fn path(run_dir: &Path) -> PathBuf {
        run_dir.join("peers.json")
    }

    /// At a `rate` of 0, every peer counts as reachable.
    pub fn start(
        node: NodeName,
        rate: u16,
        run_dir: &Path,
        notify: impl Fn(PeerEvent) + Clone + Send + 'static,
    ) -> Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let (woken, wakeup) = std::io::pipe()?;
        fcntl_setfl(&woken, OFlags::NONBLOCK)?;
        fcntl_setfl(&wakeup, OFlags::NONBLOCK)?;
        let file = Self::path(run_dir);
        let Saved { unreachable, narrow } =
            Saved::load(&file).ok().flatten().filter(|_| rate > 0).unwrap_or_default();
        let (paths, path_updates) = mpsc::channel();
        if rate > 0 {
            let (known, report) = (narrow.clone().into_iter().collect(), notify.clone());
            let measure = move || {
                path_mtu::run(&path_updates, known, rate, |node, mtu| report(PeerEvent::PathMtu(node, mtu)))
            };
            thread::Builder::new().name("path-mtu".into()).spawn(measure)?;
            let prober = Prober::new(node.clone(), rate, unreachable.clone());
            thread::Builder::new().name("prober".into()).spawn(move || prober.run(&inbox, woken, notify))?;
        }
        Ok(Self {
            node,
            commands,
            wakeup,
            paths,
            narrow,
            family: None,
            probed: BTreeSet::new(),
            unreachable,
            probes_are_blocked: false,
            file,
        })
    }

    /// Tells the cluster what the previous agent had found out.
    pub fn restore(&self, cluster: &mut Cluster) {
        cluster.set_unreachable(self.unreachable.clone());
        for (node, &mtu) in &self.narrow {
            cluster.set_path_mtu(node.clone(), Some(mtu));
        }
    }

    /// Call this once the kernel has the plan.
    pub fn update(&mut self, cluster: &Cluster, plan: &Plan, delta: &Delta) {
        let (mut commands, mut changed) = (Vec::new(), delta.peers.clone());
        if delta.local {
            // Probes use the underlay's family if they can, because only that family is routed directly.
            let overlay = plan.local.as_ref().and_then(|local| local.overlay.as_ref());
            let subnet = overlay.and_then(|overlay| {
                overlay.subnet(Family::of(overlay.address)).or(overlay.subnets.first().copied())
            });
            self.family = subnet.map(|subnet| subnet.family());
            commands.push(Command::Source(subnet.map(|subnet| subnet.gateway())));
            changed =
                self.probed.iter().chain(self.narrow.keys()).chain(plan.peers.keys()).cloned().collect();
        }
        for node in changed {
            let target =
                plan.peers.get(&node).and_then(|peer| self.target(peer, cluster.node(&node)?.created));
            if target.is_some() {
                self.probed.insert(node.clone());
            } else {
                self.probed.remove(&node);
            }
            let path =
                plan.local.as_ref().zip(plan.peers.get(&node)).and_then(|(local, peer)| path_to(local, peer));
            _ = self.paths.send((node.clone(), path));
            commands.push(Command::Peer(node, target));
        }
        self.send(commands);
    }

    fn target(&self, peer: &Peer, joined: Timestamp) -> Option<Target> {
        let subnet = peer
            .subnets
            .iter()
            .find(|subnet| Some(subnet.family()) == self.family && !peer.overlay_pending)?;
        Some(Target { gateway: subnet.gateway(), address: peer.address, joined })
    }

    pub fn handle(&mut self, event: PeerEvent, cluster: &mut Cluster) {
        match event {
            PeerEvent::Suspect(node) => {
                if let Some(address) = self.workload_on(&node, cluster) {
                    self.send(vec![Command::Workload(node, address)]);
                }
            }
            PeerEvent::Unreachable { nodes, probes_are_blocked } => {
                for node in self.unreachable.difference(&nodes) {
                    if !probes_are_blocked && self.probed.contains(node) {
                        tracing::info!("node {:?} answers again", node.as_str());
                    }
                }
                cluster.set_unreachable(nodes.clone());
                (self.unreachable, self.probes_are_blocked) = (nodes, probes_are_blocked);
                self.save();
            }
            PeerEvent::PathMtu(node, mtu) => {
                self.narrow.remove(&node);
                self.narrow.extend(mtu.map(|mtu| (node.clone(), mtu)));
                cluster.set_path_mtu(node, mtu);
                self.save();
            }
        }
    }

    fn save(&self) {
        let saved = Saved { unreachable: self.unreachable.clone(), narrow: self.narrow.clone() };
        let file = self.file.clone();
        if let Err(error) = deferred::write_or_defer(&self.file, move || saved.save(&file)) {
            tracing::warn!("{error:#}");
        }
    }

    fn workload_on(&self, node: &NodeName, cluster: &Cluster) -> Option<IpAddr> {
        let subnet =
            cluster.node(node)?.subnets.iter().find(|subnet| Some(subnet.family()) == self.family)?;
        let live = cluster
            .backends()
            .filter(|backend| backend.state != BackendState::Down)
            .map(|backend| backend.address);
        live.filter(|&address| subnet.contains(address) && address != subnet.gateway()).min()
    }

    fn send(&self, commands: Vec<Command>) {
        let mut has_sent = false;
        for command in commands {
            has_sent |= self.commands.send(command).is_ok();
        }
        if has_sent {
            // If the pipe is full, the prober is about to wake anyway.
            _ = (&self.wakeup).write(&[0]);
        }
    }

    /// With `has_twin`, another node has this one's address, which explains what otherwise points to a firewall.
    pub fn problems(&self, has_twin: bool) -> impl Iterator<Item = Problem> {
        let silent = self.unreachable.iter().map(|node| {
            Problem::warning(
                Subject::Node(node.clone()),
                "it does not answer probes, so its backends are only a last resort",
            )
        });
        let message = "no node answers its probes although their packets arrive, so it will not notice one that dies; \
                   its firewall must let it call TCP port 7471 of the workload range";
        let blocked = self.probes_are_blocked && !has_twin;
        let narrow = self.narrow.iter().map(|(node, mtu)| {
            let message = format!(
                "the path to it is narrower than the nodes' links, so its route has the MTU {mtu}; see --mtu"
            );
            Problem::warning(Subject::Node(node.clone()), message)
        });
        silent
            .chain(narrow)
            .chain(blocked.then(|| Problem::warning(Subject::Node(self.node.clone()), message)))
    }
}

/// With direct routing, the other family may still use the tunnel, and then has the lower MTU.
fn path_to(local: &Local, peer: &Peer) -> Option<path_mtu::Path> {
    let config = local.overlay.as_ref().filter(|_| !peer.overlay_pending)?;
    let pairs = peer
        .subnets
        .iter()
        .filter_map(|subnet| Some((config.subnet(subnet.family())?.gateway(), subnet.gateway())));
    let (from, to) = pairs.min_by_key(|&(_, to)| !peer.is_tunnelled_to(to))?;
    let overhead = local.network.vxlan.overhead(Family::of(peer.address));
    Some(path_mtu::Path { from, to, underlay_address: peer.address, overhead, link_mtu: peer.link_mtu })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_released_file_loads_without_loss() {
        selvedge_files::samples::assert_loads_without_loss::<super::Saved>("1/peers.json");
    }
}
