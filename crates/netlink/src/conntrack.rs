//! Reads and deletes the flows that the kernel tracks.

use std::net::SocketAddr;

use rustix::net::netlink;

use crate::{
    Result,
    attribute::{self, Attributes, Writer},
    socket::{Socket, unless},
};

// From linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_common.h.
const MSG_NEW: i32 = 0;
const MSG_GET: i32 = 1;
const MSG_DELETE: i32 = 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_TIMEOUT: u16 = 7;
const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_SCTP: u16 = 3;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
const CTA_PROTOINFO_TCP_FLAGS_ORIGINAL: u16 = 4;
const CTA_PROTOINFO_TCP_FLAGS_REPLY: u16 = 5;
const CTA_PROTOINFO_SCTP_STATE: u16 = 1;
const IPS_SEEN_REPLY: u32 = 1 << 1;
const IPS_SRC_NAT: u32 = 1 << 4;
const IPS_DST_NAT: u32 = 1 << 5;
const TCP_CONNTRACK_SYN_SENT: u8 = 1;
const TCP_CONNTRACK_ESTABLISHED: u8 = 3;
const TCP_CONNTRACK_FIN_WAIT: u8 = 4;
const TCP_CONNTRACK_CLOSE_WAIT: u8 = 5;
const TCP_CONNTRACK_CLOSE: u8 = 8;
const IP_CT_TCP_FLAG_CLOSE_INIT: u8 = 4;
const IP_CT_TCP_FLAG_BE_LIBERAL: u8 = 8;
const IP_CT_TCP_FLAG_DATA_UNACKNOWLEDGED: u8 = 0x10;
const SCTP_CONNTRACK_COOKIE_WAIT: u8 = 2;
const SCTP_CONNTRACK_SHUTDOWN_RECD: u8 = 6;

/// The default of `nf_conntrack_tcp_timeout_close`.
const CLOSE_TIMEOUT_SECONDS: u32 = 10;

/// A tracked flow. If its protocol has no ports, they are 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flow {
    pub protocol: u8,
    pub client: SocketAddr,
    /// The original destination.
    pub destination: SocketAddr,
    /// The destination after DNAT, if the flow was translated.
    pub translated_to: Option<SocketAddr>,
    /// Whether its source is translated.
    pub masqueraded: bool,
    pub answered: bool,
    /// Whether this is a TCP connection that ended with a reset.
    pub reset: bool,
    /// Whether this is a TCP or SCTP connection on which the server may still send data.
    pub open: bool,

    id: u32,
    /// The tuple as the kernel encoded it, including the zone if that applies to one direction only.
    original_tuple: Vec<u8>,
    zone: Option<u16>,
}

#[derive(Debug)]
pub struct Conntrack(Socket);

impl Conntrack {
    pub fn open() -> Result<Self> {
        Socket::open(Some(netlink::NETFILTER)).map(Self)
    }

    pub fn for_each(&mut self, mut each: impl FnMut(Flow)) -> Result<()> {
        let mut request = Writer::default();
        request.netfilter(libc::NFNL_SUBSYS_CTNETLINK, MSG_GET, libc::AF_UNSPEC, libc::NLM_F_DUMP, |_| {});
        self.0.exchange(&mut request.bytes, |reply| {
            if let Some(flow) = parse(reply.netfilter()) {
                each(flow);
            }
        })
    }

    /// Reads the flow again. None if it has ended.
    pub fn refresh(&mut self, flow: &Flow) -> Result<Option<Flow>> {
        let mut now = None;
        let result =
            self.0.exchange(&mut request_for(flow, MSG_GET, |_| {}), |reply| now = parse(reply.netfilter()));
        unless(result, &[libc::ENOENT])?;
        Ok(now.filter(|now| now.id == flow.id))
    }

    /// Makes a TCP entry accept segments outside its window, whatever the sysctl says, and forget that it awaits an
    /// acknowledgement.
    pub fn stop_window_tracking(&mut self, flow: &Flow) -> Result<()> {
        let mask = IP_CT_TCP_FLAG_BE_LIBERAL | IP_CT_TCP_FLAG_DATA_UNACKNOWLEDGED;
        let flags = |w: &mut Writer| {
            for kind in [CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, CTA_PROTOINFO_TCP_FLAGS_REPLY] {
                // The new flags, and the mask of those that change.
                w.raw(kind, &[IP_CT_TCP_FLAG_BE_LIBERAL, mask]);
            }
        };
        let mut request =
            request_for(flow, MSG_NEW, |w| w.nested(CTA_PROTOINFO, |w| w.nested(CTA_PROTOINFO_TCP, flags)));
        unless(self.0.exchange(&mut request, |_| {}), &[libc::ENOENT])
    }

    /// Deletes the flow by its id, so that a later flow between the same ports is not affected.
    pub fn delete(&mut self, flow: &Flow) -> Result<()> {
        unless(self.0.exchange(&mut request_for(flow, MSG_DELETE, |_| {}), |_| {}), &[libc::ENOENT])
    }
}

fn request_for(flow: &Flow, kind: i32, more: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let family = if flow.client.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let mut request = Writer::default();
    request.netfilter(libc::NFNL_SUBSYS_CTNETLINK, kind, family, libc::NLM_F_ACK, |w| {
        w.nested(CTA_TUPLE_ORIG, |w| w.bytes.extend(&flow.original_tuple));
        w.be32(CTA_ID, flow.id);
        if let Some(zone) = flow.zone {
            w.raw(CTA_ZONE, &zone.to_be_bytes());
        }
        more(w);
    });
    request.bytes
}

pub(crate) fn parse(attributes: Attributes<'_>) -> Option<Flow> {
    let original = attributes.nested(CTA_TUPLE_ORIG)?;
    let (protocol, client, destination) = tuple(original)?;
    let (_, responder, _) = tuple(attributes.nested(CTA_TUPLE_REPLY)?)?;
    let status = attributes.be32(CTA_STATUS)?;
    let tcp = attributes.nested(CTA_PROTOINFO).and_then(|info| info.nested(CTA_PROTOINFO_TCP));
    let reset = match tcp.and_then(|tcp| tcp.u8(CTA_PROTOINFO_TCP_STATE)) {
        // A reset whose sequence number conntrack did not expect leaves the state. The fast path then sets the timeout
        // of a closed entry.
        Some(TCP_CONNTRACK_ESTABLISHED) => {
            attributes.be32(CTA_TIMEOUT).is_some_and(|left| left <= CLOSE_TIMEOUT_SECONDS)
        }
        state => state == Some(TCP_CONNTRACK_CLOSE),
    };
    Some(Flow {
        protocol,
        client,
        destination,
        translated_to: (status & IPS_DST_NAT != 0).then_some(responder),
        masqueraded: status & IPS_SRC_NAT != 0,
        answered: status & IPS_SEEN_REPLY != 0,
        reset,
        open: !reset && attributes.nested(CTA_PROTOINFO).and_then(is_open).unwrap_or(false),
        id: attributes.be32(CTA_ID)?,
        original_tuple: original.0.to_vec(),
        zone: attributes.be16(CTA_ZONE),
    })
}

fn is_open(info: Attributes<'_>) -> Option<bool> {
    let Some(tcp) = info.nested(CTA_PROTOINFO_TCP) else {
        let state = info.nested(CTA_PROTOINFO_SCTP)?.u8(CTA_PROTOINFO_SCTP_STATE)?;
        return Some((SCTP_CONNTRACK_COOKIE_WAIT..=SCTP_CONNTRACK_SHUTDOWN_RECD).contains(&state));
    };
    Some(match tcp.u8(CTA_PROTOINFO_TCP_STATE)? {
        TCP_CONNTRACK_SYN_SENT..=TCP_CONNTRACK_FIN_WAIT => true,
        // One side has closed, and the other has acknowledged that. The connection is open unless the server closed
        // first.
        TCP_CONNTRACK_CLOSE_WAIT => {
            tcp.raw(CTA_PROTOINFO_TCP_FLAGS_REPLY)?.first()? & IP_CT_TCP_FLAG_CLOSE_INIT == 0
        }
        _ => false,
    })
}

/// Protocol, source and destination.
fn tuple(tuple: Attributes<'_>) -> Option<(u8, SocketAddr, SocketAddr)> {
    let ip = tuple.nested(CTA_TUPLE_IP)?;
    let transport = tuple.nested(CTA_TUPLE_PROTO)?;
    let end = |v4, v6, port| {
        Some(SocketAddr::new(
            attribute::address(ip.raw(v4).or(ip.raw(v6))?)?,
            transport.be16(port).unwrap_or(0),
        ))
    };
    Some((transport.u8(1)?, end(1, 3, 2)?, end(2, 4, 3)?))
}
