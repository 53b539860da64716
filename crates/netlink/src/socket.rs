//! One netlink socket: requests, dumps, notifications, and errors with the kernel's extended messages.

use std::{io, os::fd::OwnedFd};

use netlink_packet_core::{NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable};
use rustix::{
    io::{Errno, retry_on_intr},
    net::{
        self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType,
        netlink::SocketAddrNetlink,
    },
};

use crate::attribute::{Attributes, HEADER_LEN, Message, array, messages};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel refused a request, and applied none of it.
    #[error("{}{}", io::Error::from_raw_os_error(*.errno), .detail.as_ref().map(|d| format!(": {d}")).unwrap_or_default())]
    Refused { errno: i32, detail: Option<String> },
    /// The exchange failed. The kernel may or may not have applied the request.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// Whether the kernel refused with this error number.
    pub fn is(&self, code: i32) -> bool {
        matches!(self, Self::Refused { errno, .. } if *errno == code)
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Io(errno.into())
    }
}

/// Treats these refusals as success: the usual way to delete what may already be gone.
pub(crate) fn unless(result: Result<()>, harmless: &[i32]) -> Result<()> {
    result.or_else(|error| if harmless.iter().any(|&code| error.is(code)) { Ok(()) } else { Err(error) })
}

#[derive(Debug)]
pub(crate) struct Socket {
    pub fd: OwnedFd,
    sequence: u32,
    /// The kernel sizes its datagrams by the last receive buffer that was offered, up to 32 KiB.
    buffer: Vec<u8>,
}

impl Socket {
    pub fn open(protocol: Option<Protocol>) -> Result<Self> {
        let fd = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        net::bind(&fd, &SocketAddrNetlink::new(0, 0))?;
        let socket = Self { fd, sequence: 0, buffer: vec![0; 64 << 10] };
        socket.set_option(libc::NETLINK_CAP_ACK, 1)?;
        socket.set_option(libc::NETLINK_EXT_ACK, 1)?;
        Ok(socket)
    }

    /// The port that identifies this socket in the notifications that its requests cause.
    pub fn port(&self) -> Result<u32> {
        Ok(SocketAddrNetlink::try_from(net::getsockname(&self.fd)?)?.pid())
    }

    pub fn set_option(&self, option: i32, value: i32) -> Result<()> {
        set_option(&self.fd, option, value)
    }

    /// Enlarges the receive buffer, so that a burst is not lost. Forcing the size fails in a user namespace.
    pub fn make_room_for_notifications(&self) {
        const BYTES: usize = 4 << 20;
        _ = net::sockopt::set_socket_recv_buffer_size_force(&self.fd, BYTES)
            .or_else(|_| net::sockopt::set_socket_recv_buffer_size(&self.fd, BYTES));
    }

    /// Sends messages of which exactly one, the last to be answered, asks for an acknowledgement or a
    /// dump, and passes the replies to `each`. Of several errors, the first is returned.
    pub fn exchange(&mut self, request: &mut [u8], each: impl FnMut(Message<'_>)) -> Result<()> {
        self.send(request)?;
        self.receive(each).map(drop)
    }

    fn send(&mut self, request: &mut [u8]) -> Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let starts: Vec<_> = messages(request)
            .scan(0, |at, message| Some(std::mem::replace(at, *at + message.whole.len())))
            .collect();
        for start in starts {
            request[start + 8..start + 12].copy_from_slice(&self.sequence.to_ne_bytes());
        }
        // Discard any replies left by an exchange that ended early, which would take up this exchange's buffer space.
        while matches!(
            net::recv(&self.fd, &mut self.buffer[..], RecvFlags::DONTWAIT),
            Ok(_) | Err(Errno::NOBUFS)
        ) {}
        retry_on_intr(|| net::send(&self.fd, request, SendFlags::empty()))?;
        Ok(())
    }

    /// Reads the replies to the last request, and returns whether a concurrent change interrupted its dump. The kernel
    /// flags only the first message after the change, which may be the closing one.
    fn receive(&mut self, mut each: impl FnMut(Message<'_>)) -> Result<bool> {
        let mut was_interrupted = false;
        loop {
            // The kernel queues its reply before `send` returns, and the next part of a dump before `recv` returns. If
            // there is nothing to read, the reply was lost, and a blocking read would never return.
            let (len, _) = net::recv(&self.fd, &mut self.buffer[..], RecvFlags::DONTWAIT)?;
            for message in messages(&self.buffer[..len]).filter(|message| message.sequence == self.sequence) {
                was_interrupted |= i32::from(message.flags) & libc::NLM_F_DUMP_INTR != 0;
                match i32::from(message.kind) {
                    libc::NLMSG_ERROR => return outcome(&message, 4 + HEADER_LEN).map(|()| was_interrupted),
                    libc::NLMSG_DONE => return outcome(&message, 4).map(|()| was_interrupted),
                    _ => each(message),
                }
            }
        }
    }

    /// Runs a dump, and restarts it if the kernel reports that a concurrent change interrupted it.
    pub fn consistent_dump<T>(
        &mut self,
        request: &mut [u8],
        mut parse: impl FnMut(&Message<'_>, &mut Vec<T>),
    ) -> Result<Vec<T>> {
        for _ in 0..16 {
            let mut items = Vec::new();
            self.send(request)?;
            if !self.receive(|message| parse(&message, &mut items))? {
                return Ok(items);
            }
        }
        Err(io::Error::other("the kernel's tables kept changing while they were read").into())
    }

    /// Waits for notifications, and passes them to `each`. Returns false if some were lost.
    pub fn notifications(&mut self, mut each: impl FnMut(Message<'_>)) -> Result<bool> {
        match retry_on_intr(|| net::recv(&self.fd, &mut self.buffer[..], RecvFlags::empty())) {
            Ok((len, _)) => {
                for message in messages(&self.buffer[..len]) {
                    each(message);
                }
                Ok(true)
            }
            Err(Errno::NOBUFS) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }
}

pub(crate) fn encode(message: impl NetlinkSerializable, flags: i32) -> Vec<u8> {
    let mut header = NetlinkHeader::default();
    header.flags = (libc::NLM_F_REQUEST | flags) as u16;
    let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

pub(crate) fn set_option(fd: &OwnedFd, option: i32, value: i32) -> Result<()> {
    use std::os::fd::AsRawFd;

    // SAFETY: the pointer and the length describe `value`, which outlives the call. rustix has no wrapper
    // for the options of this level.
    let status = unsafe {
        libc::setsockopt(
            fd.as_raw_fd(),
            libc::SOL_NETLINK,
            option,
            (&raw const value).cast(),
            size_of::<i32>() as _,
        )
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error().into()) }
}

/// Reads the status at the start of a closing message, and the kernel's explanation at `detail_at`.
fn outcome(message: &Message<'_>, detail_at: usize) -> Result<()> {
    const NLMSGERR_ATTR_MSG: u16 = 1;
    match array(message.body, 0).map_or(0, i32::from_ne_bytes) {
        0.. => Ok(()),
        status => Err(Error::Refused {
            errno: status.saturating_neg(),
            detail: message.body.get(detail_at..).and_then(|rest| Attributes(rest).string(NLMSGERR_ATTR_MSG)),
        }),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    fn message(kind: i32, flags: i32, sequence: u32) -> Vec<u8> {
        let len = HEADER_LEN as u32 + 4;
        let words = [&len.to_ne_bytes()[..], &(kind as u16).to_ne_bytes(), &(flags as u16).to_ne_bytes()];
        [&words.concat()[..], &sequence.to_ne_bytes(), &[0; 8]].concat()
    }

    #[test]
    fn an_interruption_is_seen_on_any_message_of_a_dump() {
        const INTERRUPTED: i32 = libc::NLM_F_DUMP_INTR;
        for (of_entry, of_end) in [(0, 0), (INTERRUPTED, 0), (0, INTERRUPTED)] {
            let (ours, kernel) = UnixDatagram::pair().unwrap();
            let mut socket = Socket { fd: ours.into(), sequence: 7, buffer: vec![0; 256] };
            kernel.send(&message(libc::RTM_NEWADDR.into(), of_entry, 7)).unwrap();
            kernel.send(&message(libc::NLMSG_DONE, of_end, 7)).unwrap();
            let mut entries = 0;
            assert_eq!(socket.receive(|_| entries += 1).unwrap(), of_entry | of_end != 0);
            assert_eq!(entries, 1);
        }
    }
}
