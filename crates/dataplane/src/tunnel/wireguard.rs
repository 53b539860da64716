//! Keeps the WireGuard device beneath the encrypted tunnel: its key, its address, and one entry for each peer.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use rustix::rand::{GetRandomFlags, getrandom};
use selvedge_files::{Stored, deferred};
use selvedge_model::{Family, PublicKey, Repaired, Repairs, Timestamp, WIREGUARD_PORT};
use selvedge_netlink::{
    route::{Address, LinkKind, Routing},
    sysctl,
    wireguard::{self, Key},
};
use selvedge_plan::{IPV6_MIN_MTU, OverlayConfig, Peer};
use serde::{Deserialize, Serialize};
use serde_with::{base64::Base64, serde_as};

use super::{Tunnel, link_local, mac};
use crate::tracker::Tracker;

pub const NAME: &str = "wg-selvedge";

/// The key is on disk, so that a node that boots without its control plane still has the one that its peers know.
#[serde_as]
#[derive(Serialize, Deserialize)]
struct KeyFile {
    #[serde_as(as = "Base64")]
    private_key: Key,
    created: Timestamp,
}

impl Stored for KeyFile {
    const FORMAT: u32 = 1;
}

#[derive(Clone, Copy)]
pub struct OwnKey {
    pub public: PublicKey,
    pub created: Timestamp,
}

pub(crate) struct WireGuard {
    netlink: wireguard::WireGuard,
    key_file: PathBuf,
    /// With the private key. None until the device is set up.
    key: Option<(OwnKey, Key)>,
    /// The key before the last rotation.
    previous: Option<(OwnKey, Key)>,
    peers: Tracker<Key, wireguard::Peer>,
}

pub fn key_file(state_dir: &Path) -> PathBuf {
    state_dir.join("wireguard.json")
}

/// Fails with the reason if this kernel cannot encrypt.
pub fn check_available() -> Result<()> {
    open().map(drop)
}

/// The time of the last handshake with each peer that has had one.
pub fn handshakes() -> HashMap<PublicKey, SystemTime> {
    peers().filter_map(|peer| Some((PublicKey(peer.key), peer.last_handshake?))).collect()
}

/// Each peer's underlay address, by its address inside WireGuard.
pub(super) fn endpoints() -> HashMap<IpAddr, IpAddr> {
    peers().filter_map(|peer| peer.settings).map(|peer| (peer.allowed.into(), peer.endpoint.ip())).collect()
}

fn peers() -> impl Iterator<Item = wireguard::PeerState> {
    open().and_then(|mut netlink| Ok(netlink.device(NAME)?.peers)).into_iter().flatten()
}

fn open() -> Result<wireguard::WireGuard> {
    let netlink = match wireguard::WireGuard::open() {
        Err(error) if error.is(libc::ENOENT) => bail!("this kernel has no WireGuard (CONFIG_WIREGUARD)"),
        opened => opened.context("cannot use WireGuard")?,
    };
    ensure!(
        sysctl::get("ipv6/conf/all/disable_ipv6").is_ok(),
        "this kernel has no IPv6, which Selvedge uses inside WireGuard; boot without ipv6.disable=1"
    );
    Ok(netlink)
}

impl WireGuard {
    pub fn open(key_file: PathBuf) -> Result<Self> {
        Ok(Self { netlink: open()?, key_file, key: None, previous: None, peers: Tracker::default() })
    }

    pub fn own_key(&self) -> Option<OwnKey> {
        self.key.map(|(own, _)| own)
    }

    /// Creates or corrects the device, and returns its index. No peer is wanted until [`want_peer`](Self::want_peer) is
    /// called for it again.
    pub fn set_up(
        &mut self,
        routing: &mut Routing,
        tunnel: Tunnel,
        config: &OverlayConfig,
        repairs: &mut Repairs,
    ) -> Result<u32> {
        let link = match routing.link(NAME)? {
            Some(link) if link.kind == LinkKind::WireGuard => link,
            _ => {
                routing.delete_link(NAME)?;
                routing.add_wireguard(NAME).with_context(|| format!("cannot create {NAME}"))?
            }
        };
        let found = self.netlink.device(NAME)?;
        let wanted = match self.key {
            Some((own, private_key)) => Some(KeyFile { private_key, created: own.created }),
            None => KeyFile::load(&self.key_file)?,
        };
        match wanted {
            Some(wanted) if self.key.is_some() && found.private_key == Some(wanted.private_key) => {}
            Some(wanted) => self.use_key(wanted)?,
            None => self.adopt_key(found.private_key.map_or_else(generate, Ok)?, SystemTime::now().into())?,
        }
        if found.port != WIREGUARD_PORT {
            self.netlink.set_port(NAME, WIREGUARD_PORT).with_context(cannot_listen)?;
        }
        let mtu = (config.mtu + tunnel.vxlan.overhead(Family::V6)).max(IPV6_MIN_MTU);
        if link.mtu != mtu {
            routing.set_mtu(link.index, mtu)?;
        }
        sysctl::enable_ipv6(NAME)?;
        if !link.up {
            routing.set_up(link.index).with_context(cannot_listen)?;
        }
        let net = IpNet::new_assert(link_local(mac(&config.subnets)).into(), 64);
        let address = Address { link: link.index, net };
        if !routing.addresses()?.contains(&address) {
            routing.add_address(address).with_context(|| format!("cannot add {net} to {NAME}"))?;
        }

        // WireGuard follows a peer to the address and port that its packets come from, which is no damage.
        let (mut peers, mut damaged) = (Vec::new(), Vec::new());
        for peer in found.peers {
            let endpoint = self.peers.written().get(&peer.key).map(|written| written.endpoint);
            match peer.settings {
                Some(settings) => peers.push((
                    peer.key,
                    wireguard::Peer { endpoint: endpoint.unwrap_or(settings.endpoint), ..settings },
                )),
                None => damaged.push((peer.key, None)),
            }
        }
        self.netlink.change_peers(NAME, &damaged)?;
        repairs.note(Repaired::Neighbour, self.peers.reset(peers));
        Ok(link.index)
    }

    /// Packets for the peers wait in the device until they have learned the new public key.
    pub fn rotate_key(&mut self) -> Result<()> {
        self.previous = self.key;
        self.adopt_key(generate()?, SystemTime::now().into())
    }

    pub fn restore_key(&mut self) -> Result<()> {
        self.previous.take().map_or(Ok(()), |(own, private_key)| self.adopt_key(private_key, own.created))
    }

    pub fn want_peer(&mut self, peer: &Peer, wanted: bool) {
        let Some(PublicKey(key)) = peer.key else { return };
        let endpoint = SocketAddr::new(peer.address, WIREGUARD_PORT);
        self.peers
            .want(key, wanted.then(|| wireguard::Peer { endpoint, allowed: link_local(mac(&peer.subnets)) }));
    }

    pub fn write(&mut self) -> Result<()> {
        let mut changes = Vec::from_iter(self.peers.pending().map(|(&key, _, peer)| (key, peer.copied())));
        // A new key takes its node's address from the old one, so no packet finds the address without a peer.
        changes.sort_by_key(|(_, peer)| peer.is_none());
        self.netlink
            .change_peers(NAME, &changes)
            .with_context(|| format!("cannot write the peers of {NAME}"))?;
        self.peers.flush(|_, _| true);
        Ok(())
    }

    fn adopt_key(&mut self, private_key: Key, created: Timestamp) -> Result<()> {
        self.use_key(KeyFile { private_key, created })?;
        let (path, (_, private_key)) = (self.key_file.clone(), self.key.context("the key is missing")?);
        // A full disk is reported, and the write is repeated.
        _ = deferred::write_or_defer(&self.key_file, move || KeyFile { private_key, created }.save(&path));
        Ok(())
    }

    /// The kernel ignores a key that it already has. It changes a few bits of a new one, so the key is read back.
    fn use_key(&mut self, KeyFile { private_key, created }: KeyFile) -> Result<()> {
        self.netlink.set_private_key(NAME, private_key)?;
        let device = self.netlink.device(NAME)?;
        let (public, private) =
            device.public_key.zip(device.private_key).context("the kernel rejected the private key")?;
        self.key = Some((OwnKey { public: PublicKey(public), created }, private));
        Ok(())
    }
}

fn cannot_listen() -> String {
    format!("cannot open UDP port {WIREGUARD_PORT} for WireGuard")
}

fn generate() -> Result<Key> {
    let mut key = Key::default();
    ensure!(
        getrandom(&mut key, GetRandomFlags::empty())? == key.len(),
        "the kernel gave too few random bytes"
    );
    Ok(key)
}
