//! Keeps the tunnel's clear and encrypted [lanes](Lane), and moves peers between them without losing their traffic.
//!
//! A pair that must encrypt never starts to use the clear lane. One that is using it already may go on while the two nodes
//! exchange their keys. After that, a node that requires encryption has no clear lane, so it needs no rule to stay closed.

use std::{
    collections::HashSet,
    fs::File,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use selvedge_model::{NodeName, Repairs};
use selvedge_netlink::route::{Routing, RtnetlinkEvent};
use selvedge_plan::{EncryptionMode, OverlayConfig, Peer, Protection};

use crate::{
    Options, sysctls,
    tunnel::{
        Device, Lane, Tunnel, WireGuard,
        wireguard::{self, OwnKey},
    },
};

/// How long a pair that was exchanging packets in the clear has for its keys.
const KEY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the clear lane is kept for the peers that learn of the switch later than this node.
const LINGER: Duration = Duration::from_secs(5);

pub struct Lanes {
    key_file: PathBuf,
    /// Exists while a node that requires encryption still has its clear lane.
    switch_marker: PathBuf,
    /// Whether the clear lane gets no more time. Otherwise an agent that keeps restarting would keep it for ever.
    is_clear_abandoned: bool,
    /// By [`Lane`], each with its link's index while it is in use.
    devices: [(Device, Option<u32>); 2],
    wireguard: Option<(WireGuard, Option<u32>)>,
    /// Why this node cannot encrypt, if it should.
    pub error: Option<String>,
    mode: EncryptionMode,
    /// Whether the kernel has a WireGuard device that is no longer needed.
    has_unused_wireguard: bool,
    /// The peers that must be encrypted, but are still on the clear lane.
    pub switching: HashSet<NodeName>,
    switching_since: Option<Instant>,
    /// When the last peer left the clear lane of a node that requires encryption.
    idle_since: Option<Instant>,
}

impl Lanes {
    pub fn new(options: &Options) -> Self {
        Self::with_files(wireguard::key_file(&options.state_dir), options.run_dir.join("leaving-clear-lane"))
    }

    fn with_files(key_file: PathBuf, switch_marker: PathBuf) -> Self {
        Self {
            key_file,
            is_clear_abandoned: switch_marker.exists(),
            switch_marker,
            devices: Lane::BOTH.map(|lane| (Device::new(lane), None)),
            wireguard: None,
            error: None,
            mode: EncryptionMode::Off,
            has_unused_wireguard: false,
            switching: HashSet::new(),
            switching_since: None,
            idle_since: None,
        }
    }

    /// Call this when the devices have been removed.
    pub fn forget_devices(&mut self) {
        *self = Self::with_files(self.key_file.clone(), self.switch_marker.clone());
    }

    /// Has the next [`set_up`](Self::set_up) end a switch to encryption. Returns whether one is going on.
    pub fn abandon_clear(&mut self) -> bool {
        self.is_clear_abandoned = true;
        self.is_leaving_clear()
    }

    fn is_leaving_clear(&self) -> bool {
        self.mode == EncryptionMode::Required && self.link(Lane::Clear).is_some()
    }

    pub fn link(&self, lane: Lane) -> Option<u32> {
        self.devices[lane as usize].1
    }

    pub fn in_use(&self) -> impl Iterator<Item = Lane> {
        Lane::BOTH.into_iter().filter(|&lane| self.link(lane).is_some())
    }

    /// The lane that will stay. A node that requires encryption and cannot encrypt has none.
    pub fn main(&self) -> Option<Lane> {
        Some(Lane::main(self.mode == EncryptionMode::Required)).filter(|&lane| self.link(lane).is_some())
    }

    /// None unless the encrypted lane is in use.
    pub fn own_key(&self) -> Option<OwnKey> {
        self.link(Lane::Encrypted).and(self.wireguard.as_ref()?.0.own_key())
    }

    pub fn wireguard(&mut self) -> Result<&mut WireGuard> {
        Ok(&mut self.wireguard.as_mut().context("this node does not encrypt")?.0)
    }

    /// When to [`set_up`](Self::set_up) again.
    pub fn due(&self) -> Option<Instant> {
        (self.switching_since.map(|since| since + KEY_TIMEOUT))
            .or(self.idle_since.map(|since| since + LINGER))
    }

    /// Creates or corrects the devices that are needed. No peer is wanted until [`add_peer`](Self::add_peer) is called for it.
    pub fn set_up(
        &mut self,
        routing: &mut Routing,
        tunnel: Tunnel,
        config: &OverlayConfig,
        repairs: &mut Repairs,
    ) -> Result<()> {
        self.mode = config.encryption;
        self.switching.clear();
        let has_wireguard = routing.link(wireguard::NAME)?.is_some();
        self.has_unused_wireguard = has_wireguard && self.mode == EncryptionMode::Off;
        let needs_encryption = match self.mode {
            EncryptionMode::Off => false,
            EncryptionMode::Retiring => has_wireguard,
            EncryptionMode::OnRequest | EncryptionMode::Required => true,
        };
        let encrypted =
            needs_encryption.then(|| self.set_up_encrypted(routing, tunnel, config, repairs)).transpose();
        self.error = encrypted.as_ref().err().map(|error| format!("{error:#}"));
        self.devices[Lane::Encrypted as usize].1 = match encrypted {
            Ok(link) => link,
            // A lane that exists may well still work.
            Err(_) => routing.link(Lane::Encrypted.name())?.map(|link| link.index),
        };

        let has_time =
            !self.is_clear_abandoned && self.idle_since.is_none_or(|since| since.elapsed() < LINGER);
        let has_clear = routing.link(Lane::Clear.name())?.is_some();
        let needs_clear =
            self.mode != EncryptionMode::Required || has_clear && has_time && self.error.is_none();
        let (device, link) = &mut self.devices[Lane::Clear as usize];
        if !needs_clear {
            (*device, *link) = (Device::new(Lane::Clear), None);
        }
        // This comes before anything that could fail and leave the lane open.
        if has_clear && !needs_clear {
            routing.delete_link(Lane::Clear.name())?;
        }
        *link = needs_clear.then(|| device.set_up(routing, tunnel, config, None, repairs)).transpose()?;
        if self.is_leaving_clear() {
            // Without the marker, the next agent only waits once more.
            _ = File::create(&self.switch_marker);
        } else if self.switch_marker.exists() {
            _ = selvedge_files::remove(&self.switch_marker);
            self.is_clear_abandoned = false;
        }
        if self.link(Lane::Encrypted).is_some() {
            // The two nodes of a pair do not change lanes at the same instant.
            self.in_use().try_for_each(|lane| sysctls::loosen_reverse_path(lane.name()))?;
        }
        Ok(())
    }

    fn set_up_encrypted(
        &mut self,
        routing: &mut Routing,
        tunnel: Tunnel,
        config: &OverlayConfig,
        repairs: &mut Repairs,
    ) -> Result<u32> {
        let (wireguard, link) = match &mut self.wireguard {
            Some(opened) => opened,
            closed => closed.insert((WireGuard::open(self.key_file.clone())?, None)),
        };
        *link = Some(wireguard.set_up(routing, tunnel, config, repairs)?);
        self.devices[Lane::Encrypted as usize].0.set_up(routing, tunnel, config, *link, repairs)
    }

    /// Returns the peer's lane, or None if no packet may go to it.
    pub fn add_peer(&mut self, config: &OverlayConfig, name: &NodeName, peer: &Peer) -> Option<Lane> {
        let lane = match peer.protection {
            Protection::Clear => Some(Lane::Clear),
            Protection::Encrypted => Some(Lane::Encrypted),
            Protection::AwaitingKey => {
                let has_time = self.switching_since.is_none_or(|since| since.elapsed() < KEY_TIMEOUT);
                let was_clear = self.devices[Lane::Clear as usize].0.has_peer(peer);
                (has_time && was_clear && self.error.is_none()).then_some(Lane::Clear)
            }
        };
        if lane.is_some() && peer.protection == Protection::AwaitingKey {
            self.switching.insert(name.clone());
        }
        self.want_peer(config, peer, lane);
        if let Some((wireguard, _)) = &mut self.wireguard {
            wireguard.want_peer(peer, true);
        }
        lane.filter(|&lane| self.link(lane).is_some())
    }

    pub fn remove_peer(&mut self, config: &OverlayConfig, name: &NodeName, peer: &Peer) {
        self.switching.remove(name);
        self.want_peer(config, peer, None);
        if let Some((wireguard, _)) = &mut self.wireguard {
            wireguard.want_peer(peer, false);
        }
    }

    fn want_peer(&mut self, config: &OverlayConfig, peer: &Peer, wanted: Option<Lane>) {
        for (lane, (device, link)) in Lane::BOTH.into_iter().zip(&mut self.devices) {
            device.want_peer(config, peer, link.is_some() && wanted == Some(lane));
        }
    }

    /// Writes the entries that routes are about to need.
    pub fn write_additions(&mut self, routing: &mut Routing) -> Result<()> {
        let is_encrypting = self.link(Lane::Encrypted).is_some();
        let keys = self
            .wireguard
            .as_mut()
            .filter(|_| is_encrypting)
            .map_or(Ok(()), |(wireguard, _)| wireguard.write());
        self.write(routing, false).and(keys)
    }

    /// Removes the entries and devices that no route leads to any longer.
    pub fn write_removals(&mut self, routing: &mut Routing) -> Result<()> {
        let now = Instant::now();
        self.switching_since = (!self.switching.is_empty()).then(|| self.switching_since.unwrap_or(now));
        let is_idle = self.is_leaving_clear() && self.switching.is_empty();
        self.idle_since = is_idle.then(|| self.idle_since.unwrap_or(now));

        if self.has_unused_wireguard {
            // The kernel deletes the encrypted lane with it.
            routing.delete_link(wireguard::NAME)?;
            // On a read-only disk it stays, and is used again if encryption returns.
            _ = selvedge_files::remove(&self.key_file);
            (self.wireguard, self.has_unused_wireguard) = (None, false);
            self.devices[Lane::Encrypted as usize].0 = Device::new(Lane::Encrypted);
        }
        self.write(routing, true)
    }

    fn write(&mut self, routing: &mut Routing, removes: bool) -> Result<()> {
        let write = |(device, link): &mut (Device, Option<u32>)| {
            link.map_or(Ok(()), |link| device.write(routing, link, removes))
        };
        let [clear, encrypted] = self.devices.each_mut().map(write);
        clear.and(encrypted)
    }

    pub fn is_affected_by(&self, event: &RtnetlinkEvent, config: &OverlayConfig) -> bool {
        let wireguard = self.wireguard.as_ref().and_then(|&(_, link)| link);
        // A link that goes down loses its IPv6 addresses.
        matches!(event, RtnetlinkEvent::Address { address, is_gone: true } if Some(address.link) == wireguard)
            || self
                .devices
                .iter()
                .any(|(device, link)| link.is_some_and(|link| device.is_affected_by(event, link, config)))
    }
}
