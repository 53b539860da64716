//! Receives notifications of the changes that other programs make to nftables.

use std::{
    io::{PipeReader, PipeWriter, Read, Write},
    os::fd::OwnedFd,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
    net::netlink,
};
use socket2::{SockFilter, SockRef};

use super::{TABLE, dump::family_name};
use crate::{
    Result,
    socket::{Socket, set_option},
};

#[derive(Debug)]
pub struct Monitor {
    socket: Socket,
    /// The subscription writes a byte whenever it is turned on, and closes its end when it is dropped.
    resumptions: PipeReader,
}

#[derive(Debug)]
pub enum Notification {
    /// Something changed in a table of the `inet`, `ip` or `ip6` family.
    Changed { family: &'static str, table: String },
    /// The socket's buffer overflowed.
    Lost,
    /// The subscription was turned on. Changes before that were not reported.
    Resumed,
}

/// Turns a [`Monitor`] on and off from another thread. While any socket listens, the kernel builds a notification for
/// every element that it adds, which makes a bulk load several times slower. Dropping the subscription ends the
/// monitor.
#[derive(Debug)]
pub struct Subscription {
    socket: OwnedFd,
    resumptions: PipeWriter,
}

impl Monitor {
    /// A socket filter drops the notifications caused by the sockets with the `own` ports, so they never wake the
    /// listener.
    pub fn open(own: &[u32]) -> Result<(Self, Subscription)> {
        let socket = Socket::open(Some(netlink::NETFILTER))?;
        let instruction = |code: u32, if_true, operand| SockFilter::new(code as u16, if_true, 0, operand);
        // The sender's port is at byte 12, in host order, and the filter loads in network order.
        let mut program = vec![instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 12)];
        for (index, port) in own.iter().enumerate() {
            program.push(instruction(libc::BPF_JMP | libc::BPF_JEQ, (own.len() - index) as u8, port.to_be()));
        }
        program.extend([instruction(libc::BPF_RET, 0, u32::MAX), instruction(libc::BPF_RET, 0, 0)]);
        SockRef::from(&socket.fd).attach_filter(&program)?;

        socket.make_room_for_notifications();
        let (resumptions, writer) = std::io::pipe()?;
        let subscription = Subscription { socket: socket.fd.try_clone()?, resumptions: writer };
        subscription.set(true)?;
        Ok((Self { socket, resumptions }, subscription))
    }

    /// Waits for notifications, and passes them to `each`. Returns false once the subscription has been dropped.
    pub fn wait(&mut self, mut each: impl FnMut(Notification)) -> Result<bool> {
        let mut ends =
            [PollFd::new(&self.socket.fd, PollFlags::IN), PollFd::new(&self.resumptions, PollFlags::IN)];
        retry_on_intr(|| poll(&mut ends, None))?;
        if !ends[1].revents().is_empty() {
            let is_subscribed = self.resumptions.read(&mut [0; 64])? > 0;
            if is_subscribed {
                each(Notification::Resumed);
            }
            return Ok(is_subscribed);
        }
        let is_complete = self.socket.notifications(|message| {
            let in_a_table = i32::from(message.kind & 0xff) != libc::NFT_MSG_NEWGEN;
            let family = message.body.first().and_then(|&number| family_name(number));
            if let Some((family, table)) =
                family.filter(|_| in_a_table).zip(message.netfilter().string(TABLE))
            {
                each(Notification::Changed { family, table });
            }
        })?;
        if !is_complete {
            each(Notification::Lost);
        }
        Ok(true)
    }
}

impl Subscription {
    pub fn set(&self, listening: bool) -> Result<()> {
        let option = if listening { libc::NETLINK_ADD_MEMBERSHIP } else { libc::NETLINK_DROP_MEMBERSHIP };
        set_option(&self.socket, option, libc::NFNLGRP_NFTABLES)?;
        if listening {
            // This fails only if the monitor is gone.
            _ = (&self.resumptions).write(&[0]);
        }
        Ok(())
    }
}
