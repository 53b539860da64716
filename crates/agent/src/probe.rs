//! Tests whether packets pass through the overlay to an address and back.
//!
//! A probe is a TCP connection attempt to a port where nothing listens. The peer's table resets it before any input filter
//! and without an agent, and the reset passes any stateful firewall on the way back.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::BorrowedFd,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};
use selvedge_dataplane::tunnel::Lane;
use selvedge_listener::descriptors;
use selvedge_model::AGENT_PORT;
use selvedge_netlink::route::Routing;
use socket2::{Domain, Socket, Type};

/// Long enough for the SYN to be sent twice.
const TIMEOUT: Duration = Duration::from_millis(1500);
/// Each takes a file descriptor.
const MAX_CONCURRENT: usize = 400;

#[derive(Clone, Copy)]
pub enum Via {
    /// From this source address, by whatever route the kernel has.
    Address(IpAddr),
    /// Through the tunnel, even while no route leads there.
    Tunnel,
}

#[derive(Clone, Copy)]
pub struct Reply {
    pub round_trip: Duration,
    /// False if a process accepted the connection.
    pub is_reset: bool,
}

/// Probes every target once, and calls `on_result` with each target's index as soon as its result is known.
pub fn probe_all(targets: &[(Via, IpAddr)], mut on_result: impl FnMut(usize, Option<Reply>)) {
    let (mut probes, limit) = (Probes::new(TIMEOUT), descriptors::budget(10, MAX_CONCURRENT));
    let mut unsent = targets.iter().enumerate().peekable();
    while unsent.peek().is_some() || !probes.pending.is_empty() {
        while let Some((index, &(via, to))) = unsent.next_if(|_| probes.pending.len() < limit) {
            if probes.send(via, to, index).is_err() {
                on_result(index, None);
            }
        }
        if !probes.pending.is_empty() {
            for (index, reply) in probes.wait(None, &[]) {
                on_result(index, reply);
            }
        }
    }
}

fn lane_to(address: IpAddr) -> Lane {
    let routed = |mut routing: Routing| {
        let link = routing.route_to(address).ok()?.next_hop.link()?;
        Lane::named(&routing.link_at(link).ok()?.name)
    };
    Routing::open().ok().and_then(routed).unwrap_or(Lane::Clear)
}

/// The probes in flight, each with a tag of the caller's.
pub(crate) struct Probes<T> {
    timeout: Duration,
    /// The oldest first.
    pending: Vec<Probe<T>>,
}

struct Probe<T> {
    tag: T,
    socket: Socket,
    sent: Instant,
    /// Whether `connect` itself reported the reset, which the socket then no longer does.
    was_reset: bool,
}

impl<T> Probes<T> {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, pending: Vec::new() }
    }

    pub fn send(&mut self, via: Via, to: IpAddr, tag: T) -> io::Result<()> {
        let to = SocketAddr::new(to, AGENT_PORT);
        let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?;
        socket.set_linger(Some(Duration::ZERO))?;
        match via {
            Via::Address(from) => socket.bind(&SocketAddr::new(from, 0).into())?,
            Via::Tunnel => socket.bind_device(Some(lane_to(to.ip()).name().as_bytes()))?,
        }
        let sent = Instant::now();
        let was_reset = match socket.connect(&to.into()) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => true,
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => return Err(error),
            _ => false,
        };
        self.pending.push(Probe { tag, socket, sent, was_reset });
        Ok(())
    }

    /// The tags of the probes that have been unanswered for longer than `age`.
    pub fn older_than(&self, age: Duration) -> impl Iterator<Item = &T> {
        self.pending.iter().take_while(move |probe| probe.sent.elapsed() > age).map(|probe| &probe.tag)
    }

    /// Waits until a probe ends, one of `others` is readable, or the deadline passes. Returns the probes that have ended.
    pub fn wait(&mut self, deadline: Option<Instant>, others: &[BorrowedFd<'_>]) -> Vec<(T, Option<Reply>)> {
        let deadline =
            deadline.into_iter().chain(self.pending.first().map(|probe| probe.sent + self.timeout)).min();
        let timeout = deadline
            .and_then(|deadline| Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok());
        let mut fds =
            Vec::from_iter(self.pending.iter().map(|probe| PollFd::new(&probe.socket, PollFlags::OUT)));
        fds.extend(others.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
        _ = poll(&mut fds, timeout.as_ref());
        let ready = Vec::from_iter(fds.iter().map(|fd| !fd.revents().is_empty()));

        let mut ended = Vec::new();
        for (probe, is_ready) in std::mem::take(&mut self.pending).into_iter().zip(ready) {
            if is_ready {
                let reply = probe.reply();
                ended.push((probe.tag, reply));
            } else if probe.sent.elapsed() >= self.timeout {
                ended.push((probe.tag, None));
            } else {
                self.pending.push(probe);
            }
        }
        ended
    }
}

impl<T> Probe<T> {
    /// Any error other than a reset may come from this host, so it is no reply.
    fn reply(&self) -> Option<Reply> {
        let is_reset = match self.socket.take_error().ok()? {
            None => self.was_reset,
            Some(error) if error.kind() == io::ErrorKind::ConnectionRefused => true,
            Some(_) => return None,
        };
        Some(Reply { round_trip: self.sent.elapsed(), is_reset })
    }
}
