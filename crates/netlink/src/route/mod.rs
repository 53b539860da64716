//! Links, addresses, routes, neighbours and traffic control.

mod address;
mod link;
mod monitor;
mod neighbour;
mod path_monitor;
mod rule;
mod table;
mod tc;

use std::{fmt, io, net::IpAddr};

use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

pub use self::{
    address::Address,
    link::{Link, LinkKind, LinkLayer, VethEnd, VxlanSettings},
    monitor::{Monitor, RtnetlinkEvent},
    path_monitor::{PathEvent, PathMonitor},
    rule::{Action, Condition, RoutingRule, RuleOwner},
    table::{KERNEL_PROTOCOL, LOCAL_TABLE, MAIN_TABLE, NewRoutes, NextHop, Route},
    tc::{Filter, FilterPosition, Qdisc, TcHook, TokenBucket},
};
use crate::{
    Result,
    attribute::Message,
    socket::{Socket, encode},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mac(pub [u8; 6]);

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl Mac {
    pub fn parse(text: &str) -> Option<Self> {
        let bytes: Option<Vec<_>> = text.split(':').map(|byte| u8::from_str_radix(byte, 16).ok()).collect();
        bytes?.try_into().ok().map(Self)
    }
}

#[derive(Debug)]
pub struct Routing(Socket);

const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL;
const REPLACE: i32 = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;

impl Routing {
    pub fn open() -> Result<Self> {
        Socket::open(None).map(Self)
    }

    /// Identifies this socket to a [`Monitor`].
    pub fn port(&self) -> Result<u32> {
        self.0.port()
    }

    fn change(&mut self, message: RouteNetlinkMessage, flags: i32) -> Result<()> {
        self.0.exchange(&mut encode(message, flags | libc::NLM_F_ACK), |_| {})
    }

    fn get(&mut self, message: RouteNetlinkMessage) -> Result<RouteNetlinkMessage> {
        let mut answer = Err(io::Error::other("the kernel sent no answer"));
        self.0.exchange(&mut encode(message, libc::NLM_F_ACK), |reply| answer = decode(&reply))?;
        Ok(answer?)
    }

    /// An entry that cannot be decoded is skipped. It belongs to other software, because we never write such entries.
    fn dump<T>(
        &mut self,
        message: RouteNetlinkMessage,
        read: impl Fn(RouteNetlinkMessage) -> Option<T>,
    ) -> Result<Vec<T>> {
        let mut request = encode(message, libc::NLM_F_DUMP);
        self.0.consistent_dump(&mut request, |reply, items| items.extend(decode(reply).ok().and_then(&read)))
    }
}

fn decode(message: &Message<'_>) -> io::Result<RouteNetlinkMessage> {
    match NetlinkMessage::deserialize(message.whole).map_err(io::Error::other)?.payload {
        NetlinkPayload::InnerMessage(inner) => Ok(inner),
        _ => Err(unexpected()),
    }
}

fn unexpected() -> io::Error {
    io::Error::other("the kernel answered with another kind of message")
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}
