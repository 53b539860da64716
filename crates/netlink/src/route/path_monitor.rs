//! Reports whatever may change where a packet goes, whoever changed it: links, addresses, routes, routing rules,
//! neighbours, qdiscs and filters.

use std::{
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd},
};

use netlink_packet_route::RouteNetlinkMessage::{DelNeighbour, NewNeighbour};

use super::{Mac, decode, monitor::GROUPS, neighbour};
use crate::{Result, socket::Socket};

pub enum PathEvent {
    /// A neighbour entry or an FDB entry changed, perhaps only in its state. It has no MAC if it is unresolved or gone.
    Neighbour { link: u32, address: IpAddr, mac: Option<Mac> },
    /// Anything else changed, or events were lost.
    Other,
}

pub struct PathMonitor {
    socket: Socket,
    own_port: u32,
}

impl PathMonitor {
    /// The changes that the socket with `own_port` makes are not reported.
    pub fn open(own_port: u32) -> Result<Self> {
        let socket = Socket::open(None)?;
        for group in GROUPS.into_iter().chain([libc::RTNLGRP_TC]) {
            socket.set_option(libc::NETLINK_ADD_MEMBERSHIP, group as i32)?;
        }
        Ok(Self { socket, own_port })
    }

    /// Waits for the next events, and passes them to `each`.
    pub fn wait(&mut self, mut each: impl FnMut(PathEvent)) -> Result<()> {
        let is_complete = self.socket.notifications(|message| {
            if message.port() == self.own_port {
                return;
            }
            if ![libc::RTM_NEWNEIGH, libc::RTM_DELNEIGH].contains(&message.kind) {
                return each(PathEvent::Other);
            }
            let Ok(NewNeighbour(body) | DelNeighbour(body)) = decode(&message) else { return };
            let link = body.header.ifindex;
            if let (Some(address), mac) = neighbour::read(body) {
                each(PathEvent::Neighbour {
                    link,
                    address,
                    mac: mac.filter(|_| message.kind == libc::RTM_NEWNEIGH),
                });
            }
        })?;
        if !is_complete {
            each(PathEvent::Other);
        }
        Ok(())
    }
}

impl AsFd for PathMonitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.fd.as_fd()
    }
}
