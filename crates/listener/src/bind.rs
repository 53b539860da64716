//! Opens listening sockets, so that no two processes share a port by accident.
//!
//! `SO_REUSEADDR` would let any user's process bind the same UDP port and take its datagrams, so only TCP sockets
//! set it. On TCP it only allows a restart while old connections are in TIME_WAIT.

use std::{
    fs, io,
    net::{SocketAddr, TcpListener, UdpSocket},
};

use socket2::{Domain, Socket, Type};

const BACKLOG: i32 = 1024;

/// Whether other processes may listen on the same TCP port. The kernel allows that only within one user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    Exclusive,
    /// The port must be free now, but the process that replaces this one may share it later.
    WithSuccessor,
    /// The port may be shared with the process that this one replaces, and with the one that replaces it.
    WithPredecessor,
}

/// Returns a non-blocking listener. `[::]` also accepts IPv4.
pub fn tcp(address: SocketAddr, sharing: Sharing) -> io::Result<TcpListener> {
    listen(open(address, Type::STREAM)?, address, sharing, BACKLOG)
}

/// Returns an exclusive, non-blocking listener for which the kernel queues up to `backlog` connections.
pub fn tcp_with_backlog(address: SocketAddr, backlog: i32) -> io::Result<TcpListener> {
    listen(open(address, Type::STREAM)?, address, Sharing::Exclusive, backlog)
}

/// Returns an exclusive, non-blocking listener at an address that the host need not have yet.
pub fn tcp_freebind(address: SocketAddr) -> io::Result<TcpListener> {
    listen(open_freebind(address, Type::STREAM)?, address, Sharing::Exclusive, BACKLOG)
}

/// Returns an exclusive, non-blocking socket at an address that the host need not have yet.
pub fn udp_freebind(address: SocketAddr) -> io::Result<UdpSocket> {
    const RECEIVE_BYTES: usize = 2 << 20;
    let socket = open_freebind(address, Type::DGRAM)?;
    // A large buffer holds datagrams while the reader is not scheduled. Forcing its size needs root in the initial
    // user namespace.
    if rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, RECEIVE_BYTES).is_err() {
        socket.set_recv_buffer_size(RECEIVE_BYTES)?;
    }
    socket.bind(&address.into())?;
    Ok(socket.into())
}

fn open(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    Ok(socket)
}

fn open_freebind(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = open(address, kind)?;
    if address.is_ipv4() { socket.set_freebind_v4(true) } else { socket.set_freebind_v6(true) }?;
    Ok(socket)
}

fn listen(socket: Socket, address: SocketAddr, sharing: Sharing, backlog: i32) -> io::Result<TcpListener> {
    socket.set_reuse_address(true)?;
    // Without SO_REUSEPORT, `bind` fails on any other listener, even on one that has the option itself.
    socket.set_reuse_port(sharing == Sharing::WithPredecessor)?;
    socket.bind(&address.into())?;
    socket.set_reuse_port(sharing != Sharing::Exclusive)?;
    socket.listen(backlog)?;
    Ok(socket.into())
}

/// Whether `user` is root, or the user that this process runs as.
pub fn is_trusted(user: u32) -> bool {
    user == 0 || user == rustix::process::geteuid().as_raw()
}

/// Whether a [trusted](is_trusted) user listens on a TCP port, at any address.
pub fn trusted_user_listens_on(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    ["tcp", "tcp6"].iter().any(|table| {
        let table = fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap_or_default();
        table.lines().any(|line| match Vec::from_iter(line.split_whitespace())[..] {
            [_, local, _, LISTEN, _, _, _, user, ..] => {
                local.ends_with(&suffix) && user.parse().is_ok_and(is_trusted)
            }
            _ => false,
        })
    })
}
