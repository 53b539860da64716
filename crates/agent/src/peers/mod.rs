//! Finds out which other nodes this one cannot reach, with no help from any server.

pub mod probe;
mod prober;
mod vigil;

use std::{
    collections::BTreeSet,
    io::{PipeWriter, Write},
    path::{Path, PathBuf},
    sync::mpsc::{self, Sender},
    thread,
};

use anyhow::Result;
use rustix::fs::{OFlags, fcntl_setfl};
use selvedge_files::Stored;
use selvedge_model::{BackendState, Cluster, Family, NodeName, Problem, Subject, Timestamp};
use selvedge_plan::{Delta, Peer, Plan};
use serde::{Deserialize, Serialize};

use self::prober::{Order, Prober, Target};

pub enum Finding {
    /// It has missed a probe.
    Doubt(NodeName),
    Unreachable {
        nodes: BTreeSet<NodeName>,
        is_deaf: bool,
    },
}

pub struct Peers {
    node: NodeName,
    orders: Sender<Order>,
    bell: PipeWriter,
    /// Of the probes. None while this node has no place in the overlay.
    family: Option<Family>,
    known: BTreeSet<NodeName>,
    pub unreachable: BTreeSet<NodeName>,
    is_deaf: bool,
    file: PathBuf,
}

/// So that a restart of the agent does not put a dead node back into rotation.
#[derive(Default, Serialize, Deserialize)]
struct Remembered {
    unreachable: BTreeSet<NodeName>,
}

impl Stored for Remembered {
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
        tell: impl Fn(Finding) + Send + 'static,
    ) -> Result<Self> {
        let ((orders, inbox), (ear, bell)) = (mpsc::channel(), std::io::pipe()?);
        fcntl_setfl(&bell, OFlags::NONBLOCK)?;
        let file = Self::path(run_dir);
        let remembered = Remembered::load(&file).ok().flatten().filter(|_| rate > 0);
        let unreachable = remembered.unwrap_or_default().unreachable;
        if rate > 0 {
            let prober = Prober::new(node.clone(), rate, unreachable.clone());
            thread::Builder::new().name("prober".into()).spawn(move || prober.run(&inbox, ear, tell))?;
        }
        let (family, known, is_deaf) = Default::default();
        Ok(Self { node, file, orders, bell, family, known, unreachable, is_deaf })
    }

    /// Call this once the kernel has the plan.
    pub fn follow(&mut self, cluster: &Cluster, plan: &Plan, delta: &Delta) {
        let (mut orders, mut changed) = (Vec::new(), delta.peers.clone());
        if delta.local {
            // Direct routing is only for the underlay's family.
            let place = plan.local.as_ref().and_then(|local| local.overlay.as_ref());
            let own = place
                .and_then(|place| place.subnet(Family::of(place.address)).or(place.subnets.first().copied()));
            self.family = own.map(|own| own.family());
            orders.push(Order::Own(own.map(|own| own.gateway())));
            changed = self.known.iter().chain(plan.peers.keys()).cloned().collect();
        }
        for node in changed {
            let target =
                plan.peers.get(&node).and_then(|peer| self.target(peer, cluster.node(&node)?.created));
            _ = if target.is_some() { self.known.insert(node.clone()) } else { self.known.remove(&node) };
            orders.push(Order::Peer(node, target));
        }
        self.send(orders);
    }

    fn target(&self, peer: &Peer, joined: Timestamp) -> Option<Target> {
        let subnet = peer
            .subnets
            .iter()
            .find(|subnet| Some(subnet.family()) == self.family && !peer.overlay_pending)?;
        Some(Target { gateway: subnet.gateway(), address: peer.address, joined })
    }

    pub fn hear(&mut self, finding: Finding, cluster: &mut Cluster) {
        match finding {
            Finding::Doubt(node) => {
                let mut subnets = cluster.node(&node).into_iter().flat_map(|node| &node.subnets);
                let Some(subnet) = subnets.find(|subnet| Some(subnet.family()) == self.family) else {
                    return;
                };
                let addresses =
                    cluster.backends().filter(|it| it.state != BackendState::Down).map(|it| it.address);
                let witness = addresses
                    .filter(|&address| subnet.contains(address) && address != subnet.gateway())
                    .min();
                self.send(Vec::from_iter(witness.map(|address| Order::Witness(node, address))));
            }
            Finding::Unreachable { nodes, is_deaf } => {
                for node in
                    self.unreachable.difference(&nodes).filter(|node| !is_deaf && self.known.contains(*node))
                {
                    tracing::info!("node {:?} answers again", node.as_str());
                }
                cluster.set_unreachable(nodes.clone());
                let (remembered, file) = (Remembered { unreachable: nodes.clone() }, self.file.clone());
                if let Err(error) =
                    selvedge_files::deferred::write_or_defer(&self.file, move || remembered.save(&file))
                {
                    tracing::warn!("{error:#}");
                }
                (self.unreachable, self.is_deaf) = (nodes, is_deaf);
            }
        }
    }

    fn send(&self, orders: Vec<Order>) {
        if orders.into_iter().filter_map(|order| self.orders.send(order).ok()).count() > 0 {
            // If the pipe is full, the bell is ringing already.
            _ = (&self.bell).write(&[0]);
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let silent = self.unreachable.iter().map(|node| {
            Problem::warning(
                Subject::Node(node.clone()),
                "it does not answer probes, so its backends are only a last resort",
            )
        });
        let why = "no node answers its probes although their packets arrive, so it will not notice one that dies; \
                   its firewall must let it call TCP port 7471 of the workload range";
        silent.chain(self.is_deaf.then(|| Problem::warning(Subject::Node(self.node.clone()), why)))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_a_release_wrote_opens_whole() {
        selvedge_files::samples::assert_opens_whole::<super::Remembered>("1/peers.json");
    }
}
