//! What the agent announces and reports about its encryption, and when it replaces its key.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use selvedge_api::{EncryptionStatus, PairEncryption, mesh::check_rotation};
use selvedge_dataplane::tunnel::wireguard;
use selvedge_model::{Encryption, NodeName, Problem, PublicKey, Subject, WIREGUARD_PORT, words::some};
use selvedge_plan::{Delta, EncryptionMode, Plan, Protection};
use tokio::runtime::Handle;

use crate::{
    event::{Event, EventSender},
    mesh::Endpoint,
    reconciler::Reconciler,
};

const KEY_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// Nodes that began to encrypt together replace their keys at different times, within 256 of these.
const LIFETIME_STEP: Duration = Duration::from_secs(600);
/// How often a key's age is looked at.
const ROTATION_INTERVAL: Duration = Duration::from_secs(3600);
/// The first look comes sooner, for an agent that seldom runs that long.
const FIRST_ROTATION_DELAY: Duration = Duration::from_secs(10);
/// A node is cut off while its peers do not know its key, so it goes back to the old one after this long.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Keys<E> {
    events: EventSender<E>,
    runtime: Handle,
    next_rotation: Instant,
    /// By when a new key must have been published.
    publish_by: Option<Instant>,
    /// The peers whose traffic waits for a key.
    awaited: BTreeSet<NodeName>,
}

impl<E: Send + 'static> Keys<E> {
    pub fn new(events: EventSender<E>) -> Self {
        let next_rotation = Instant::now() + FIRST_ROTATION_DELAY;
        Self { events, runtime: Handle::current(), next_rotation, publish_by: None, awaited: BTreeSet::new() }
    }

    pub fn update(&mut self, plan: &Plan, delta: &Delta) {
        for name in &delta.peers {
            if plan.peers.get(name).is_some_and(|peer| peer.protection == Protection::AwaitingKey) {
                self.awaited.insert(name.clone());
            } else {
                self.awaited.remove(name);
            }
        }
    }

    pub fn deadline(&self, reconciler: &Reconciler) -> Option<Instant> {
        reconciler.dataplane.own_key().map(|_| self.publish_by.unwrap_or(self.next_rotation))
    }

    pub fn rotate(&mut self, reconciler: &mut Reconciler) -> Result<PublicKey> {
        ensure!(reconciler.dataplane.own_key().is_some(), "this node does not encrypt");
        ensure!(self.publish_by.is_none(), "the last new key is not published yet");
        reconciler.dataplane.rotate_key()?;
        self.publish_by = Some(Instant::now() + PUBLISH_TIMEOUT);
        let key = reconciler.dataplane.own_key().context("the key is missing")?.public;
        tracing::info!("the node's WireGuard key is now {key}");
        Ok(key)
    }

    /// Ends a rotation, one way or the other.
    pub fn confirm(&mut self, reconciler: &mut Reconciler) {
        if published(reconciler).map(|published| published.key)
            == reconciler.dataplane.own_key().map(|key| key.public)
        {
            self.publish_by = None;
        } else if self.publish_by.take_if(|time| *time <= Instant::now()).is_some() {
            match reconciler.dataplane.restore_key() {
                Ok(()) => tracing::warn!(
                    "the new WireGuard key could not be published, so the old one is in use again"
                ),
                Err(error) => tracing::error!("cannot go back to the published WireGuard key: {error:#}"),
            }
        }
    }

    /// The key is replaced later, once the peers have said that they would follow.
    pub fn rotate_if_due(&mut self, reconciler: &Reconciler, mesh: &Endpoint) {
        let Some(key) = reconciler.dataplane.own_key().filter(|_| self.next_rotation <= Instant::now())
        else {
            return;
        };
        self.next_rotation = Instant::now() + ROTATION_INTERVAL;
        let lifetime = KEY_LIFETIME + LIFETIME_STEP * key.public.0[0].into();
        let is_old =
            SystemTime::UNIX_EPOCH + Duration::from_millis(key.created.0) + lifetime < SystemTime::now();
        let Some(members) = is_old.then(|| mesh.members()).flatten() else { return };
        let (events, unreachable) = (self.events.clone(), reconciler.planner.cluster().unreachable().clone());
        self.runtime.spawn(async move {
            match check_rotation(&members, &unreachable).await {
                Ok(()) => _ = events.push(Event::RotateKey(None)),
                Err(error) => tracing::warn!("the WireGuard key is due to be replaced, but {error}"),
            }
        });
    }

    pub fn problems(&self, reconciler: &Reconciler) -> Vec<Problem> {
        let Reconciler { planner, dataplane, .. } = reconciler;
        let (cluster, plan) = (planner.cluster(), planner.plan());
        // What another load balancer can carry is not lost.
        let has_fallback = (plan.local.as_ref().map(|local| local.network.capabilities))
            .is_some_and(|capabilities| capabilities.lease && capabilities.closed_vni.is_none());
        let closed = |node: &NodeName, message: String| {
            let subject = Subject::Node(node.clone());
            if has_fallback { Problem::warning(subject, message) } else { Problem::error(subject, message) }
        };
        if let Some(error) = dataplane.encryption_error() {
            let message = format!("it cannot reach the nodes that require encryption: {error}");
            return Vec::from_iter(
                (mode(plan) == EncryptionMode::OnRequest).then(|| closed(planner.node(), message)),
            );
        }
        if !self.awaited.is_empty() && published(reconciler).is_none() {
            let message = format!(
                "its WireGuard key is not published yet, which its traffic with {} waits for",
                some(&self.awaited)
            );
            return vec![Problem::warning(Subject::Node(planner.node().clone()), message)];
        }
        let awaited = self.awaited.iter().map(|name| {
            let owner = cluster.node(name).and_then(|node| cluster.key_owner(node.encryption?.key));
            let reason = match owner {
                None => {
                    "it has published no WireGuard key; its agent must be running, on a kernel with WireGuard"
                        .into()
                }
                Some(owner) => format!(
                    "it has the WireGuard key of node {:?}; run `selvedge rotate-key` on it",
                    owner.as_str()
                ),
            };
            if dataplane.is_switching(name) {
                Problem::warning(
                    Subject::Node(name.clone()),
                    format!("its traffic is not encrypted yet: {reason}"),
                )
            } else {
                closed(name, format!("no traffic goes to it, because none may go in the clear: {reason}"))
            }
        });
        let is_encrypted = |name: &&NodeName| {
            plan.peers.get(*name).is_some_and(|peer| peer.protection == Protection::Encrypted)
        };
        let port = plan.local.as_ref().map_or(0, |local| local.network.vxlan.port);
        let silent = cluster.unreachable().iter().filter(is_encrypted).map(|name| {
            let message = format!(
                "its traffic is encrypted, so firewalls must allow UDP port {WIREGUARD_PORT} between nodes, and UDP port {port} over IPv6 on {}",
                wireguard::NAME
            );
            Problem::warning(Subject::Node(name.clone()), message)
        });
        awaited.chain(silent).collect()
    }
}

fn mode(plan: &Plan) -> EncryptionMode {
    let overlay = plan.local.as_ref().and_then(|local| local.overlay.as_ref());
    overlay.map(|config| config.encryption).unwrap_or_default()
}

fn published(Reconciler { planner, .. }: &Reconciler) -> Option<Encryption> {
    planner.cluster().node(planner.node())?.encryption
}

/// What the other nodes should be told, now that the kernel has the plan. A failure withdraws nothing, because the peers
/// would then send in the clear.
pub fn announcement(reconciler: &Reconciler) -> Option<Encryption> {
    let mode = mode(reconciler.planner.plan());
    let in_kernel = reconciler.dataplane.own_key().map(|key| key.public);
    let key = in_kernel.or(published(reconciler).map(|published| published.key));
    Some(Encryption {
        key: key.filter(|_| mode >= EncryptionMode::OnRequest)?,
        required: mode == EncryptionMode::Required,
    })
}

pub fn status(reconciler: &Reconciler) -> Option<EncryptionStatus> {
    let plan = reconciler.planner.plan();
    let handshakes = (mode(plan) >= EncryptionMode::OnRequest).then(wireguard::handshakes)?;
    let pairs = plan.peers.iter().map(|(name, peer)| (name.clone(), pair(peer.key_in_use(), &handshakes)));
    Some(EncryptionStatus {
        required: mode(plan) == EncryptionMode::Required,
        public_key: reconciler.dataplane.own_key().map(|key| key.public),
        peers: pairs.collect(),
    })
}

pub fn pair(key: Option<PublicKey>, handshakes: &HashMap<PublicKey, SystemTime>) -> PairEncryption {
    let handshake = key.and_then(|key| handshakes.get(&key));
    PairEncryption {
        encrypted: key.is_some(),
        handshake_seconds: handshake.map(|time| time.elapsed().unwrap_or_default().as_secs()),
    }
}
