//! Hand-built packets, for traffic that an ordinary socket cannot send.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use selvedge_model::Family;
use socket2::{Domain, Socket, Type};

use crate::bed::Caller;

/// The fields of an IP header that do not follow from the rest of the packet.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub ttl: u8,
    /// DSCP and ECN.
    pub traffic_class: u8,
    pub dont_fragment: bool,
}

pub const USUAL: Header = Header { ttl: 64, traffic_class: 0, dont_fragment: false };

fn octets(address: SocketAddr) -> Vec<u8> {
    match address.ip() {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: u32 =
        bytes.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    (!((folded + (folded >> 16)) as u16)).to_be_bytes()
}

/// `rest` is the transport header after its ports, with the checksum at `checksum_at` of the whole header.
fn ip(
    header: Header,
    from: SocketAddr,
    to: SocketAddr,
    protocol: u8,
    rest: &[u8],
    checksum_at: usize,
) -> Vec<u8> {
    let Header { ttl, traffic_class, dont_fragment } = header;
    let addresses = [octets(from), octets(to)].concat();
    let mut segment = [&from.port().to_be_bytes(), &to.port().to_be_bytes(), rest].concat();
    let len = segment.len() as u16;
    let sum = checksum(&[&addresses[..], &[0, protocol], &len.to_be_bytes(), &segment].concat());
    segment[checksum_at..][..2].copy_from_slice(&if sum == [0; 2] { [0xff; 2] } else { sum });
    if from.is_ipv6() {
        let first = (6 << 28 | u32::from(traffic_class) << 20).to_be_bytes();
        return [&first[..], &len.to_be_bytes(), &[protocol, ttl], &addresses, &segment].concat();
    }
    let flags = if dont_fragment { 0x40 } else { 0 };
    let mut header = [
        &[0x45, traffic_class][..],
        &(20 + len).to_be_bytes(),
        &[0, 1, flags, 0, ttl, protocol, 0, 0],
        &addresses,
    ]
    .concat();
    let sum = checksum(&header);
    header[10..12].copy_from_slice(&sum);
    [header, segment].concat()
}

pub fn udp(from: SocketAddr, to: SocketAddr, text: &str) -> Vec<u8> {
    udp_with(USUAL, from, to, text.as_bytes())
}

pub fn udp_with(header: Header, from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    ip(header, from, to, 17, &[&(8 + payload.len() as u16).to_be_bytes()[..], &[0, 0], payload].concat(), 6)
}

/// One byte of data, with ACK set.
pub fn tcp(from: SocketAddr, to: SocketAddr, sequence: u32, acknowledged: u32) -> Vec<u8> {
    ip(
        USUAL,
        from,
        to,
        6,
        &[&sequence.to_be_bytes()[..], &acknowledged.to_be_bytes(), &[0x50, 0x10, 1, 0, 0, 0, 0, 0, b'x']]
            .concat(),
        16,
    )
}

/// The UDP payload that carries `packet` to the VXLAN device with this `mac`.
pub fn vxlan(vni: u32, mac: [u8; 6], packet: &[u8]) -> Vec<u8> {
    [&[8, 0, 0, 0][..], &(vni << 8).to_be_bytes(), &mac, &[2, 0, 0, 0, 0, 9], &[8, 0], packet].concat()
}

pub fn raw_socket() -> std::io::Result<Socket> {
    raw_socket_of(Family::V4)
}

pub fn raw_socket_of(family: Family) -> std::io::Result<Socket> {
    let domain = if family == Family::V4 { Domain::IPV4 } else { Domain::IPV6 };
    Socket::new(domain, Type::RAW, Some(libc::IPPROTO_RAW.into()))
}

/// Sends the packet unchanged, routed as if its destination were `towards`.
pub fn send(from: &impl Caller, towards: IpAddr, packet: &[u8]) -> Result<()> {
    let socket = from.netns().enter(|| raw_socket_of(Family::of(towards)))?;
    socket.send_to(packet, &SocketAddr::new(towards, 0).into())?;
    Ok(())
}
