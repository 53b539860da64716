//! A WireGuard device's key, port and peers.

use std::{
    fmt::Debug,
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::{Duration, SystemTime},
};

use netlink_packet_core::{Emitable, NetlinkMessage, NetlinkPayload, ParseableParametrized};
use netlink_packet_generic::{
    GenlFamily, GenlHeader, GenlMessage,
    ctrl::{GenlCtrl, GenlCtrlCmd, nlas::GenlCtrlAttrs},
};
use netlink_packet_wireguard::{
    WireguardAddressFamily, WireguardAllowedIp, WireguardAllowedIpAttr, WireguardAttribute, WireguardCmd,
    WireguardMessage, WireguardPeer, WireguardPeerAttribute, WireguardPeerFlags,
};
use rustix::net::netlink::GENERIC;

use crate::{Result, attribute::Message, socket::Socket};

/// The list of peers is one attribute, whose length has 16 bits.
const PEERS_PER_MESSAGE: usize = 200;

pub type Key = [u8; 32];

#[derive(Default)]
pub struct Device {
    pub private_key: Option<Key>,
    /// The kernel derives it from the private key.
    pub public_key: Option<Key>,
    pub port: u16,
    pub peers: Vec<PeerState>,
}

/// A peer that has one address inside the tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub endpoint: SocketAddr,
    pub allowed: Ipv6Addr,
}

#[derive(Default)]
pub struct PeerState {
    pub key: Key,
    /// None unless it has an endpoint, and exactly one allowed address.
    pub settings: Option<Peer>,
    pub last_handshake: Option<SystemTime>,
}

#[derive(Debug)]
pub struct WireGuard {
    socket: Socket,
    family: u16,
}

impl WireGuard {
    /// Has the kernel load its module. Fails with ENOENT if it has none.
    pub fn open() -> Result<Self> {
        let mut socket = Socket::open(Some(GENERIC))?;
        let name = GenlCtrlAttrs::FamilyName(WireguardMessage::family_name().into());
        let query = GenlCtrl { cmd: GenlCtrlCmd::GetFamily, nlas: vec![name] };
        let mut attributes = Vec::new();
        socket.exchange(&mut encode(query, libc::GENL_ID_CTRL as u16, libc::NLM_F_ACK), |reply| {
            attributes.extend(decode::<GenlCtrl>(&reply).into_iter().flat_map(|reply| reply.nlas));
        })?;
        let family = attributes.into_iter().find_map(|attribute| match attribute {
            GenlCtrlAttrs::FamilyId(family) => Some(family),
            _ => None,
        });
        Ok(Self { socket, family: family.ok_or_else(|| io::Error::other("the kernel sent no answer"))? })
    }

    pub fn device(&mut self, link: &str) -> Result<Device> {
        let query = WireguardMessage {
            cmd: WireguardCmd::GetDevice,
            attributes: vec![WireguardAttribute::IfName(link.into())],
        };
        let attributes = self.socket.consistent_dump(
            &mut encode(query, self.family, libc::NLM_F_DUMP),
            |reply, all| {
                all.extend(decode::<WireguardMessage>(reply).into_iter().flat_map(|reply| reply.attributes));
            },
        )?;
        let (mut device, mut peers) = (Device::default(), Vec::new());
        for attribute in attributes {
            match attribute {
                WireguardAttribute::PrivateKey(key) => device.private_key = Some(key),
                WireguardAttribute::PublicKey(key) => device.public_key = Some(key),
                WireguardAttribute::ListenPort(port) => device.port = port,
                WireguardAttribute::Peers(more) => peers.extend(more),
                _ => {}
            }
        }
        // A peer that did not fit into one message is continued in the next. Each part begins with the key.
        let parts = peers.chunk_by(|one, next| one.0.first() == next.0.first());
        device.peers = parts.map(|parts| read_peer(parts.iter().flat_map(|part| &part.0))).collect();
        Ok(device)
    }

    pub fn set_private_key(&mut self, link: &str, key: Key) -> Result<()> {
        self.set(link, WireguardAttribute::PrivateKey(key))
    }

    pub fn set_port(&mut self, link: &str, port: u16) -> Result<()> {
        self.set(link, WireguardAttribute::ListenPort(port))
    }

    /// Adds or changes peers, and removes those without settings. The others are not touched.
    pub fn change_peers(&mut self, link: &str, changes: &[(Key, Option<Peer>)]) -> Result<()> {
        changes.chunks(PEERS_PER_MESSAGE).try_for_each(|changes| {
            self.set(link, WireguardAttribute::Peers(changes.iter().flat_map(write_peer).collect()))
        })
    }

    fn set(&mut self, link: &str, attribute: WireguardAttribute) -> Result<()> {
        let attributes = vec![WireguardAttribute::IfName(link.into()), attribute];
        let request = WireguardMessage { cmd: WireguardCmd::SetDevice, attributes };
        self.socket.exchange(&mut encode(request, self.family, libc::NLM_F_ACK), |_| {})
    }
}

/// Keepalives are turned on and off again, which starts a handshake. The peer may have tried one before it was known here,
/// and would not try again for 5 seconds.
fn write_peer(&(key, peer): &(Key, Option<Peer>)) -> Vec<WireguardPeer> {
    use WireguardPeerAttribute::{AllowedIps, Endpoint, Flags, PersistentKeepalive, PublicKey};

    let Some(Peer { endpoint, allowed }) = peer else {
        return vec![WireguardPeer(vec![PublicKey(key), Flags(WireguardPeerFlags::RemoveMe)])];
    };
    let allowed = WireguardAllowedIp(vec![
        WireguardAllowedIpAttr::Family(WireguardAddressFamily::Ipv6),
        WireguardAllowedIpAttr::IpAddr(allowed.into()),
        WireguardAllowedIpAttr::Cidr(128),
    ]);
    let replace = Flags(WireguardPeerFlags::ReplaceAllowedIps);
    vec![
        WireguardPeer(vec![
            PublicKey(key),
            replace,
            Endpoint(endpoint),
            AllowedIps(vec![allowed]),
            PersistentKeepalive(25),
        ]),
        WireguardPeer(vec![PublicKey(key), PersistentKeepalive(0)]),
    ]
}

fn read_peer<'a>(attributes: impl Iterator<Item = &'a WireguardPeerAttribute>) -> PeerState {
    let (mut state, mut endpoint, mut allowed) = (PeerState::default(), None, Vec::new());
    for attribute in attributes {
        match attribute {
            WireguardPeerAttribute::PublicKey(key) => state.key = *key,
            WireguardPeerAttribute::Endpoint(address) => endpoint = Some(*address),
            WireguardPeerAttribute::AllowedIps(ranges) => allowed.extend(ranges),
            WireguardPeerAttribute::LastHandshake(time) if time.seconds > 0 => {
                state.last_handshake =
                    Some(SystemTime::UNIX_EPOCH + Duration::from_secs(time.seconds.unsigned_abs()));
            }
            _ => {}
        }
    }
    if let ([WireguardAllowedIp(range)], Some(endpoint)) = (&allowed[..], endpoint)
        && range.contains(&WireguardAllowedIpAttr::Cidr(128))
    {
        state.settings = range.iter().find_map(|part| match *part {
            WireguardAllowedIpAttr::IpAddr(IpAddr::V6(allowed)) => Some(Peer { endpoint, allowed }),
            _ => None,
        });
    }
    state
}

fn encode<F: GenlFamily + Emitable + Debug>(payload: F, family: u16, flags: i32) -> Vec<u8> {
    let mut message = GenlMessage::from_payload(payload);
    message.set_resolved_family_id(family);
    crate::socket::encode(message, flags)
}

fn decode<F: ParseableParametrized<[u8], GenlHeader> + Debug>(message: &Message<'_>) -> Option<F> {
    match NetlinkMessage::<GenlMessage<F>>::deserialize(message.whole).ok()?.payload {
        NetlinkPayload::InnerMessage(inner) => Some(inner.payload),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_list_of_peers_fits_its_attribute() {
        let peer = Peer { endpoint: "[2001:db8::1]:1".parse().unwrap(), allowed: Ipv6Addr::LOCALHOST };
        let changes = [([1; 32], Some(peer)); PEERS_PER_MESSAGE];
        let peers = WireguardAttribute::Peers(changes.iter().flat_map(write_peer).collect());
        assert!(peers.buffer_len() <= u16::MAX.into());
    }
}
