//! A fair queue between a UDP socket and its reader.
//!
//! The kernel has one receive buffer for all senders, and drops datagrams from anyone when it is full. Receiving is
//! much cheaper than responding, so the reader keeps that buffer empty and serves senders round-robin from this
//! queue.

use std::{
    collections::{HashMap, VecDeque},
    io,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

/// Longer datagrams are truncated to this size.
const DATAGRAM_BYTES: usize = 4096;

pub struct DatagramQueue {
    capacity: usize,
    deadline: Duration,
    len: usize,
    /// The datagrams of each sender. No queue is empty.
    queues: HashMap<IpAddr, VecDeque<Datagram>>,
    /// The keys of `queues`, in the order in which they are served.
    round_robin: VecDeque<IpAddr>,
}

struct Datagram {
    bytes: Vec<u8>,
    from: SocketAddr,
    received: Instant,
}

impl DatagramQueue {
    /// A datagram that has waited for longer than `deadline` is dropped.
    pub fn new(capacity: usize, deadline: Duration) -> Self {
        Self { capacity, deadline, len: 0, queues: HashMap::new(), round_robin: VecDeque::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Calls the non-blocking `receive` until it fails, but at most `capacity` times.
    ///
    /// A sender may queue only as many datagrams as there is free capacity, so it always leaves room for others.
    pub fn fill(
        &mut self,
        mut receive: impl FnMut(&mut [u8]) -> io::Result<(usize, SocketAddr)>,
        is_allowed: impl Fn(IpAddr) -> bool,
    ) {
        let (mut buffer, received) = ([0; DATAGRAM_BYTES], Instant::now());
        for _ in 0..self.capacity {
            let Ok((len, from)) = receive(&mut buffer) else { break };
            let queued = self.queues.get(&from.ip()).map_or(0, VecDeque::len);
            if queued < self.capacity - self.len && is_allowed(from.ip()) {
                let datagram = Datagram { bytes: buffer[..len].to_vec(), from, received };
                self.queues.entry(from.ip()).or_default().push_back(datagram);
                if queued == 0 {
                    self.round_robin.push_back(from.ip());
                }
                self.len += 1;
            }
        }
    }

    /// Returns the oldest datagram of the sender whose turn it is.
    pub fn pop(&mut self) -> Option<(Vec<u8>, SocketAddr)> {
        loop {
            let sender = self.round_robin.pop_front()?;
            let queue = self.queues.get_mut(&sender)?;
            let datagram = queue.pop_front()?;
            self.len -= 1;
            if queue.is_empty() {
                self.queues.remove(&sender);
            } else {
                self.round_robin.push_back(sender);
            }
            if datagram.received.elapsed() < self.deadline {
                return Some((datagram.bytes, datagram.from));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sender is the last byte of an address, and 0 is not allowed.
    fn served(mut queue: DatagramQueue, senders: &[u8]) -> Vec<u8> {
        let mut senders = senders.iter();
        while senders.len() > 0 {
            let receive = |buffer: &mut [u8]| {
                buffer[0] = *senders.next().ok_or(io::ErrorKind::WouldBlock)?;
                Ok((1, ([192, 0, 2, buffer[0]], 53).into()))
            };
            queue.fill(receive, |sender| sender != IpAddr::from([192, 0, 2, 0]));
        }
        std::iter::from_fn(|| queue.pop()).map(|(bytes, _)| bytes[0]).collect()
    }

    #[test]
    fn a_flood_leaves_room_and_turns_for_other_senders() {
        let senders = [&[1; 100][..], &[0, 2, 2, 3]].concat();
        assert_eq!(served(DatagramQueue::new(8, Duration::MAX), &senders), [1, 2, 3, 1, 2, 1, 1]);
    }

    #[test]
    fn a_datagram_past_its_deadline_is_dropped() {
        assert_eq!(served(DatagramQueue::new(8, Duration::ZERO), &[1, 2]), []);
    }
}
