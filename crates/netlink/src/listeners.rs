//! Lists listening sockets, using the kernel's socket diagnostics.

use std::net::{Ipv4Addr, SocketAddr};

use rustix::net::netlink;

use crate::{
    Result,
    attribute::{self, Attributes, Message, Writer, array},
    socket::{Socket, unless},
};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_SKV6ONLY: u16 = 11;
const STATE_CLOSE: u32 = 7;
const STATE_LISTEN: u32 = 10;
/// The size of `struct inet_diag_msg`.
const REPLY_LEN: usize = 72;
/// The offset of `idiag_uid` in that structure.
const UID_OFFSET: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub address: SocketAddr,
    /// The user who created the socket. It stays 0 when a server gives up root after binding.
    pub uid: u32,
}

#[derive(Debug)]
pub struct SocketList(Socket);

impl SocketList {
    pub fn open() -> Result<Self> {
        Socket::open(Some(netlink::SOCK_DIAG)).map(Self)
    }

    /// The addresses that sockets of an IP protocol listen on. A dual-stack socket on `::` is listed at `0.0.0.0` too.
    pub fn listening(&mut self, protocol: u8) -> Result<Vec<SocketAddr>> {
        Ok(self.listeners(protocol)?.into_iter().map(|listener| listener.address).collect())
    }

    /// Like [`listening`](Self::listening), with the owner of each socket.
    pub fn listeners(&mut self, protocol: u8) -> Result<Vec<Listener>> {
        // Asking about SCTP would load its module, and without the module nothing can be listening.
        if i32::from(protocol) == libc::IPPROTO_SCTP && !std::path::Path::new("/proc/sys/net/sctp").exists() {
            return Ok(Vec::new());
        }
        // The kernel reports an unconnected UDP socket as closed.
        let state = if i32::from(protocol) == libc::IPPROTO_UDP { STATE_CLOSE } else { STATE_LISTEN };
        let mut found = Vec::new();
        for (family, absent) in [(libc::AF_INET, &[][..]), (libc::AF_INET6, &[libc::ENOENT])] {
            let mut request = Writer::default();
            request.message(SOCK_DIAG_BY_FAMILY, libc::NLM_F_DUMP, |w| {
                w.bytes.extend([family as u8, protocol, 0, 0]);
                w.bytes.extend((1u32 << state).to_ne_bytes());
                w.bytes.extend([0; 48]);
            });
            unless(self.0.exchange(&mut request.bytes, |reply| _ = parse(&reply, &mut found)), absent)?;
        }
        Ok(found)
    }
}

pub(crate) fn parse(reply: &Message<'_>, found: &mut Vec<Listener>) -> Option<()> {
    let len = if i32::from(*reply.body.first()?) == libc::AF_INET { 4 } else { 16 };
    let port = u16::from_be_bytes(array(reply.body, 4)?);
    let address = attribute::address(reply.body.get(8..8 + len)?)?.to_canonical();
    let uid = u32::from_ne_bytes(array(reply.body, UID_OFFSET)?);
    found.push(Listener { address: SocketAddr::new(address, port), uid });
    let v6_only = Attributes(reply.body.get(REPLY_LEN..)?).u8(INET_DIAG_SKV6ONLY);
    if address.is_ipv6() && address.is_unspecified() && v6_only != Some(1) {
        found.push(Listener { address: (Ipv4Addr::UNSPECIFIED, port).into(), uid });
    }
    Some(())
}
