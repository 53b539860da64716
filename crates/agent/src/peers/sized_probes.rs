//! Sends [probes](crate::probe) of chosen sizes. Each is a SYN with padding, which the peer's table resets like any other,
//! whatever its firewall does with ICMP. It requires CAP_NET_RAW.

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{
        RecvFlags, recvfrom,
        sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery},
    },
};
use selvedge_model::AGENT_PORT;
use selvedge_netlink::ping::checksum;
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

/// A size counts as too large only when this many probes of it have had no answer.
const ATTEMPTS: usize = 3;
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(300);
const TCP_HEADER: usize = 20;

/// A source, a destination, and sizes of whole IP packets in ascending order.
pub type Probes<'a> = (IpAddr, IpAddr, &'a [u32]);

/// Returns the largest size that each destination has answered.
pub fn largest_answered(all: &[Probes<'_>]) -> io::Result<Vec<Option<u32>>> {
    let mut sockets = HashMap::new();
    let mut answered = HashMap::new();
    let unanswered = |answered: &HashMap<IpAddr, u32>| {
        let probes =
            all.iter().flat_map(|&(from, to, sizes)| sizes.iter().map(move |&size| (from, to, size)));
        Vec::from_iter(probes.filter(|(_, to, size)| Some(size) > answered.get(to)))
    };
    for _ in 0..ATTEMPTS {
        for (from, to, size) in unanswered(&answered) {
            let socket = match sockets.entry(from) {
                Entry::Occupied(open) => open.into_mut(),
                Entry::Vacant(missing) => missing.insert(open(from)?),
            };
            // A failed send is treated like a probe that got no answer.
            _ = socket.send_to(&segment(from, to, size), &SocketAddr::new(to, 0).into());
            receive(socket, from, &mut answered);
        }
        let end = Instant::now() + ATTEMPT_TIMEOUT;
        while let Some(left) =
            end.checked_duration_since(Instant::now()).filter(|_| !unanswered(&answered).is_empty())
        {
            let mut ready = Vec::from_iter(sockets.values().map(|socket| PollFd::new(socket, PollFlags::IN)));
            _ = poll(&mut ready, Timespec::try_from(left).ok().as_ref());
            for (&from, socket) in &sockets {
                receive(socket, from, &mut answered);
            }
        }
    }
    let largest = |(_, to, sizes): &Probes<'_>| answered.get(to).copied().filter(|size| sizes.contains(size));
    Ok(all.iter().map(largest).collect())
}

fn open(address: IpAddr) -> io::Result<Socket> {
    let address = SocketAddr::new(address, 0);
    let socket = Socket::new(Domain::for_address(address), Type::RAW.nonblocking(), Some(Protocol::TCP))?;
    socket.attach_filter(&only_from_agent_port(address.is_ipv4()))?;
    socket.bind(&address.into())?;
    // The probes must not be limited by the MTU that an earlier search has put on the route.
    if address.is_ipv4() {
        sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE)?;
    } else {
        sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::PROBE)?;
    }
    Ok(socket)
}

/// A raw socket gets a copy of every segment for its address, with the IP header for IPv4 and without it for IPv6.
fn only_from_agent_port(is_ipv4: bool) -> [SockFilter; 5] {
    let step = |code: u32, if_false, operand| SockFilter::new(code as u16, 0, if_false, operand);
    [
        step(libc::BPF_LDX | if is_ipv4 { libc::BPF_B | libc::BPF_MSH } else { libc::BPF_IMM }, 0, 0),
        step(libc::BPF_LD | libc::BPF_H | libc::BPF_IND, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, AGENT_PORT.into()),
        step(libc::BPF_RET, 0, u32::MAX),
        step(libc::BPF_RET, 0, 0),
    ]
}

/// The source port is the size, so the reset says which probe it answers.
fn segment(from: IpAddr, to: IpAddr, size: u32) -> Vec<u8> {
    const SYN: u8 = 2;
    let len = (size as usize).saturating_sub(if to.is_ipv4() { 20 } else { 40 }).max(TCP_HEADER);
    let mut segment = vec![0; len];
    segment[..2].copy_from_slice(&(size as u16).to_be_bytes());
    segment[2..4].copy_from_slice(&AGENT_PORT.to_be_bytes());
    (segment[12], segment[13]) = ((TCP_HEADER as u8 / 4) << 4, SYN);

    let octets = |address| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let [high, low] = (len as u16).to_be_bytes();
    let covered =
        [&octets(from)[..], &octets(to), &[0, libc::IPPROTO_TCP as u8, high, low], &segment[..TCP_HEADER]];
    let sum = checksum(&covered.concat());
    segment[16..18].copy_from_slice(&sum.to_be_bytes());
    segment
}

fn receive(socket: &Socket, own: IpAddr, answered: &mut HashMap<IpAddr, u32>) {
    let mut packet = [0; 60 + TCP_HEADER];
    for _ in 0..1024 {
        let Ok((_, _, Some(sender))) = recvfrom(socket, &mut packet, RecvFlags::empty()) else { return };
        let segment = &packet[if own.is_ipv4() { 4 * usize::from(packet[0] & 15) } else { 0 }..];
        let size = u32::from(u16::from_be_bytes([segment[2], segment[3]]));
        // A reset acknowledges the SYN and its padding. That tells it from the answers to ordinary probes.
        let acknowledged = u32::from_be_bytes([segment[8], segment[9], segment[10], segment[11]]);
        let headers = TCP_HEADER as u32 + if own.is_ipv4() { 20 } else { 40 };
        if let Ok(sender) = SocketAddr::try_from(sender)
            && acknowledged.wrapping_add(headers) == size + 1
        {
            let largest = answered.entry(sender.ip()).or_default();
            *largest = size.max(*largest);
        }
    }
}
