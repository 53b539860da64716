//! Pings many addresses at once, with small packets and with packets of each path's full MTU. It requires CAP_NET_RAW.

use std::{
    io::{self, Read},
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Protocol, Socket, Type};

const ROUNDS: usize = 3;
const TIMEOUT: Duration = Duration::from_millis(400);
/// The size of a small echo: the ICMP header, this run's tag and the target's index.
const SMALL: usize = 8 + 8 + 4;

#[derive(Clone, Copy, Debug, Default)]
pub struct PingResult {
    /// The shortest round-trip time of a small echo.
    pub round_trip: Option<Duration>,
    /// Whether an echo of the path's full MTU came back.
    pub full_size: bool,
}

/// Pings each address, which is given with its path's MTU. This takes little more than a second, however many do not
/// reply.
pub fn ping_all(targets: &[(IpAddr, u32)]) -> io::Result<Vec<PingResult>> {
    let mut results = vec![PingResult::default(); targets.len()];
    for is_v4 in [true, false]
        .into_iter()
        .filter(|&is_v4| targets.iter().any(|(address, _)| address.is_ipv4() == is_v4))
    {
        let mut pinger = Pinger::open(is_v4, &mut results)?;
        for _ in 0..ROUNDS {
            for (number, &(address, mtu)) in
                targets.iter().enumerate().filter(|(_, (address, _))| address.is_ipv4() == is_v4)
            {
                pinger.send(number, address, SMALL);
                if !pinger.results[number].full_size {
                    pinger.send(
                        number,
                        address,
                        (mtu as usize).saturating_sub(if is_v4 { 20 } else { 40 }).max(SMALL + 1),
                    );
                }
            }
            pinger.wait();
        }
    }
    Ok(results)
}

struct Pinger<'a> {
    socket: Socket,
    is_v4: bool,
    /// Distinguishes our echoes from other programs'.
    tag: u64,
    results: &'a mut [PingResult],
    /// When each target's small echo was sent, while its reply is outstanding.
    sent: Vec<Option<Instant>>,
    outstanding: usize,
}

impl<'a> Pinger<'a> {
    fn open(is_v4: bool, results: &'a mut [PingResult]) -> io::Result<Self> {
        let (domain, protocol, level, option) = if is_v4 {
            (Domain::IPV4, Protocol::ICMPV4, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER)
        } else {
            (Domain::IPV6, Protocol::ICMPV6, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER)
        };
        let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol))?;
        // Never fragment, whatever path MTU the kernel has learnt. IPv6's constant has the same value.
        let whole = libc::IP_PMTUDISC_PROBE;
        // SAFETY: the option is an int, and the length is an int's.
        if unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                level,
                option,
                (&raw const whole).cast(),
                size_of_val(&whole) as _,
            )
        } != 0
        {
            return Err(io::Error::last_os_error());
        }
        let tag = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
        Ok(Self { socket, is_v4, tag, sent: vec![None; results.len()], results, outstanding: 0 })
    }

    /// A failed send is treated like an echo that got no reply.
    fn send(&mut self, number: usize, to: IpAddr, len: usize) {
        let mut packet = vec![0; len];
        packet[0] = if self.is_v4 { 8 } else { 128 };
        packet[4..6].copy_from_slice(&self.tag.to_be_bytes()[..2]);
        packet[8..16].copy_from_slice(&self.tag.to_be_bytes());
        packet[16..SMALL].copy_from_slice(&(number as u32).to_be_bytes());
        // For IPv6 the kernel computes the checksum.
        let sum = if self.is_v4 { checksum(&packet[..SMALL]) } else { 0 };
        packet[2..4].copy_from_slice(&sum.to_be_bytes());
        if len == SMALL {
            self.sent[number] = Some(Instant::now());
        }
        self.outstanding += usize::from(self.socket.send_to(&packet, &SocketAddr::new(to, 0).into()).is_ok());
        self.receive();
    }

    fn wait(&mut self) {
        let end = Instant::now() + TIMEOUT;
        while let Some(left) = end.checked_duration_since(Instant::now()).filter(|_| self.outstanding > 0) {
            _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Timespec::try_from(left).ok().as_ref());
            self.receive();
        }
        self.outstanding = 0;
    }

    fn receive(&mut self) {
        // Only the start of a packet is read. One byte more than a small echo is enough to recognise a large one.
        let mut buffer = [0; 60 + SMALL + 1];
        for _ in 0..1024 {
            let Ok(len) = (&self.socket).read(&mut buffer) else { return };
            let header = if self.is_v4 { 4 * usize::from(buffer[0] & 15) } else { 0 };
            let Some(echo) = buffer[..len].get(header..).filter(|echo| echo.len() >= SMALL) else { continue };
            let number = u32::from_be_bytes([echo[16], echo[17], echo[18], echo[19]]) as usize;
            let is_ours =
                echo[0] == if self.is_v4 { 0 } else { 129 } && echo[8..16] == self.tag.to_be_bytes();
            let Some(result) = self.results.get_mut(number).filter(|_| is_ours) else { continue };
            self.outstanding = self.outstanding.saturating_sub(1);
            if echo.len() > SMALL {
                result.full_size = true;
            } else if let Some(time) = self.sent[number].take().map(|sent| sent.elapsed()) {
                result.round_trip = Some(result.round_trip.map_or(time, |before| before.min(time)));
            }
        }
    }
}

/// The Internet checksum (RFC 1071) of an even number of bytes.
pub fn checksum(bytes: &[u8]) -> u16 {
    let sum: u32 = bytes.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}
