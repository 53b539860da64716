//! Receives the rtnetlink events that may have undone what a program wrote: changes to links, addresses, routes, rules
//! and neighbours.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage, link::LinkFlags, neighbour::NeighbourFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{SockFilter, SockRef};

use super::{Address, Link, Mac, address, decode, link, neighbour, table};
use crate::{Result, attribute::Message, socket::Socket};

/// A burst of more events than this is reported as [`RtnetlinkEvent::Lost`].
const MAX_EVENTS: usize = 4096;

pub(super) const GROUPS: [u32; 8] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
];

#[derive(Debug)]
pub enum RtnetlinkEvent {
    /// A link changed. `is_toggled` is set if it was brought up or down, or deleted.
    Link {
        link: Link,
        is_toggled: bool,
        is_gone: bool,
    },
    Address {
        address: Address,
        is_gone: bool,
    },
    /// A route replaced another, or one was added or deleted that has a watched protocol or a preferred `source`, or is a
    /// default route.
    Route {
        table: u32,
        destination: IpNet,
        source: Option<IpAddr>,
    },
    /// A routing rule was added or deleted.
    RoutingRule,
    /// A neighbour entry or a VXLAN device's FDB entry changed. `is_permanent` is set if the entry exists and is
    /// permanent.
    Neighbour {
        link: u32,
        address: IpAddr,
        mac: Option<Mac>,
        is_fdb: bool,
        is_permanent: bool,
    },
    /// Events were lost, so anything may have changed.
    Lost,
}

#[derive(Debug)]
pub struct Monitor {
    socket: Socket,
}

impl Monitor {
    /// A socket filter drops the events known to come from the `own` ports, and those for most other programs' routes, so
    /// neither wakes the listener. The kernel does not say who changed a link or an FDB entry, so those events always
    /// arrive.
    pub fn open(own: &[u32], protocols: &[u8]) -> Result<Self> {
        let socket = Socket::open(None)?;
        SockRef::from(&socket.fd).attach_filter(&filter(own, protocols))?;
        socket.make_room_for_notifications();
        for group in GROUPS {
            socket.set_option(libc::NETLINK_ADD_MEMBERSHIP, group as i32)?;
        }
        Ok(Self { socket })
    }

    /// Waits for an event, and returns it with all that follow within `window`.
    pub fn wait(&mut self, window: Duration) -> Result<Vec<RtnetlinkEvent>> {
        let mut events = Vec::new();
        let mut end = None::<Instant>;
        loop {
            let left = end.map(|end| end.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                return Ok(events);
            }
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            if poll(&mut [PollFd::new(&self.socket.fd, PollFlags::IN)], left.as_ref()).unwrap_or(0) == 0 {
                continue;
            }
            let is_complete = self.socket.notifications(|message| events.extend(read(&message)))?;
            if !is_complete || events.len() > MAX_EVENTS {
                events = vec![RtnetlinkEvent::Lost];
            }
            end = end.or((!events.is_empty()).then(|| Instant::now() + window));
        }
    }
}

/// Headers are in host order, and a filter loads in network order.
fn filter(own: &[u32], protocols: &[u8]) -> Vec<SockFilter> {
    let step =
        |code: u32, if_true, if_false, operand| SockFilter::new(code as u16, if_true, if_false, operand);
    let load = |size, offset| step(libc::BPF_LD | size | libc::BPF_ABS, 0, 0, offset);
    let (equal, verdict) =
        (libc::BPF_JMP | libc::BPF_JEQ, |keep| step(libc::BPF_RET, 0, 0, if keep { u32::MAX } else { 0 }));
    let when = |test, operand, keep| [step(test, 0, 1, operand), verdict(keep)];
    let half = |value: u16| u32::from(value.to_be());

    let mut program = vec![load(libc::BPF_W, 12)];
    program.extend(own.iter().flat_map(|port| when(equal, port.to_be(), false)));
    program.extend([
        load(libc::BPF_H, 4),
        step(equal, 2, 0, half(libc::RTM_NEWROUTE)),
        step(equal, 1, 0, half(libc::RTM_DELROUTE)),
        verdict(true),
        load(libc::BPF_H, 6),
    ]);
    program.extend(when(libc::BPF_JMP | libc::BPF_JSET, half(libc::NLM_F_REPLACE as u16), true));
    program.push(load(libc::BPF_B, 21));
    program.extend(protocols.iter().flat_map(|&protocol| when(equal, protocol.into(), true)));
    const PREFIX_LENGTH: u32 = 17;
    program.push(load(libc::BPF_B, PREFIX_LENGTH));
    program.extend(when(equal, 0, true));
    // This load looks for the attribute whose type is in X, from the offset in A. It gives 0 if there is none.
    const ATTRIBUTES: u32 = 28;
    program.extend([
        step(libc::BPF_LD | libc::BPF_IMM, 0, 0, ATTRIBUTES),
        step(libc::BPF_LDX | libc::BPF_IMM, 0, 0, libc::RTA_PREFSRC.into()),
        load(libc::BPF_W, (libc::SKF_AD_OFF + libc::SKF_AD_NLATTR) as u32),
    ]);
    program.extend(when(equal, 0, false));
    program.push(verdict(true));
    program
}

fn read(message: &Message<'_>) -> Option<RtnetlinkEvent> {
    use RouteNetlinkMessage::{
        DelAddress, DelLink, DelNeighbour, DelRoute, DelRule, NewAddress, NewLink, NewNeighbour, NewRoute,
        NewRule,
    };

    let is_gone = [libc::RTM_DELLINK, libc::RTM_DELADDR, libc::RTM_DELNEIGH].contains(&message.kind);
    Some(match decode(message).ok()? {
        NewLink(body) | DelLink(body) => {
            // For a new link, the change mask has every bit set.
            let changed = body.header.change_mask;
            let is_toggled = is_gone || (changed.contains(LinkFlags::Up) && changed.bits() != u32::MAX);
            RtnetlinkEvent::Link { link: link::read(body), is_toggled, is_gone }
        }
        NewAddress(body) | DelAddress(body) => {
            RtnetlinkEvent::Address { address: address::read(body)?, is_gone }
        }
        NewRoute(body) | DelRoute(body) => {
            let (table, destination) = table::table_and_destination(&body)?;
            RtnetlinkEvent::Route {
                table,
                destination,
                source: table::read(body).next().and_then(|route| route.source),
            }
        }
        NewRule(_) | DelRule(_) => RtnetlinkEvent::RoutingRule,
        NewNeighbour(body) | DelNeighbour(body) => {
            let link = body.header.ifindex;
            let is_fdb = body.header.family == AddressFamily::Bridge;
            let is_permanent = !is_gone && neighbour::is_permanent(body.header.state);
            // Other neighbour events come from the kernel's own learning and ageing, and are ignored.
            let is_from_program = if is_fdb {
                body.header.flags.contains(NeighbourFlags::Own)
            } else {
                is_gone || is_permanent || message.port() != 0
            };
            let (address, mac) = neighbour::read(body);
            RtnetlinkEvent::Neighbour {
                link,
                address: address.filter(|_| is_from_program)?,
                mac,
                is_fdb,
                is_permanent,
            }
        }
        _ => return None,
    })
}
