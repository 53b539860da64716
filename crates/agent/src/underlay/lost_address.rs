//! Ends this process's connections from an address that the host no longer has.
//!
//! The kernel keeps them, and they stay silent until keepalive gives up 20 seconds later. The libraries that own the
//! sockets offer no way to reach them, so they are found among the process's descriptors.

use std::{
    fs,
    net::Shutdown,
    os::fd::{FromRawFd, RawFd},
};

use anyhow::Result;
use selvedge_netlink::route::{Routing, RtnetlinkEvent};
use socket2::{Socket, Type};

use super::is_reachable;

pub fn end_stranded_connections(events: &[RtnetlinkEvent]) -> Result<()> {
    let mut lost = Vec::from_iter(events.iter().filter_map(|event| match event {
        RtnetlinkEvent::Address { address, is_gone: true } => {
            Some(address.net.addr()).filter(|&own| is_reachable(own))
        }
        _ => None,
    }));
    if !lost.is_empty() {
        let present = Routing::open()?.addresses()?;
        lost.retain(|&address| !present.iter().any(|own| own.net.addr() == address));
    }
    if lost.is_empty() {
        return Ok(());
    }
    for entry in fs::read_dir("/proc/self/fd")?.flatten() {
        let is_socket =
            fs::read_link(entry.path()).is_ok_and(|target| target.to_string_lossy().starts_with("socket:"));
        let number = entry.file_name().to_str().and_then(|name| name.parse().ok());
        let Some(socket) = number.filter(|_| is_socket).and_then(duplicate) else { continue };
        let local = socket.local_addr().ok().and_then(|local| local.as_socket());
        if local.is_some_and(|local| lost.contains(&local.ip().to_canonical()))
            && socket.r#type().is_ok_and(|kind| kind == Type::STREAM)
            && socket.is_listener().is_ok_and(|is_listener| !is_listener)
        {
            _ = socket.shutdown(Shutdown::Both);
        }
    }
    Ok(())
}

/// The descriptor's owner may close it at any moment, and its number be used again. So only a copy is examined.
fn duplicate(descriptor: RawFd) -> Option<Socket> {
    // SAFETY: the call takes no pointer, and fails if the descriptor is not open.
    let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) };
    // SAFETY: the copy is new, so nothing else owns it.
    (copy >= 0).then(|| unsafe { Socket::from_raw_fd(copy) })
}
