//! Receives the packets that rules log to an NFLOG group.

use std::net::IpAddr;

use rustix::net::netlink;

use crate::{
    Result,
    attribute::{self, Writer, array},
    socket::Socket,
};

// From linux/netfilter/nfnetlink_log.h.
const MSG_CONFIG: u16 = 1;
const CFG_CMD: u16 = 1;
const CFG_MODE: u16 = 2;
const CFG_QTHRESH: u16 = 5;
const CMD_BIND: u8 = 1;
const COPY_PACKET: u8 = 2;
const PAYLOAD: u16 = 9;

/// Enough for the longest IPv4 header and two ports.
const COPIED_BYTES: u32 = 64;

#[derive(Debug, PartialEq, Eq)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// For IPv6 this is the first header after the fixed one.
    pub protocol: u8,
    /// Meaningful only if the protocol has ports.
    pub destination_port: u16,
}

/// Only one socket in a network namespace can have a group.
#[derive(Debug)]
pub struct PacketLog(Socket);

impl PacketLog {
    pub fn open(group: u16) -> Result<Self> {
        let mut socket = Socket::open(Some(netlink::NETFILTER))?;
        let mut request = Writer::default();
        request.message((libc::NFNL_SUBSYS_ULOG as u16) << 8 | MSG_CONFIG, libc::NLM_F_ACK, |w| {
            w.bytes.extend([[0, 0], group.to_be_bytes()].concat());
            w.raw(CFG_CMD, &[CMD_BIND]);
            w.raw(CFG_MODE, &[&COPIED_BYTES.to_be_bytes()[..], &[COPY_PACKET, 0]].concat());
            w.be32(CFG_QTHRESH, 1);
        });
        socket.exchange(&mut request.bytes, |_| {})?;
        Ok(Self(socket))
    }

    /// Waits for packets, and passes them to `each`. The kernel drops those that are not read in time.
    pub fn wait(&mut self, mut each: impl FnMut(Packet)) -> Result<()> {
        let received = self.0.notifications(|message| {
            if let Some(packet) = message.netfilter().raw(PAYLOAD).and_then(parse) {
                each(packet);
            }
        });
        received.map(drop)
    }
}

fn parse(bytes: &[u8]) -> Option<Packet> {
    let (protocol, source, destination, header) = match bytes.first()? >> 4 {
        4 => (9, 12..16, 16..20, usize::from(bytes[0] & 0xf) * 4),
        6 => (6, 8..24, 24..40, 40),
        _ => return None,
    };
    Some(Packet {
        source: attribute::address(bytes.get(source)?)?,
        destination: attribute::address(bytes.get(destination)?)?,
        protocol: *bytes.get(protocol)?,
        destination_port: array(bytes, header + 2).map_or(0, u16::from_be_bytes),
    })
}
