//! Captures the IP packets that arrive in a namespace.

use std::io::Read;

use anyhow::{Context, Result};
use selvedge_model::Family;
use socket2::{Domain, Socket, Type};

use crate::{
    bed::{Caller, IO_TIMEOUT},
    packet::checksum,
};

pub const UDP: u8 = 17;

pub struct Capture(Socket);

impl Capture {
    /// It sees only what the namespace's own IP layer would.
    pub fn incoming(place: &impl Caller, family: Family) -> Result<Self> {
        Self::open(place, if family == Family::V4 { libc::ETH_P_IP } else { libc::ETH_P_IPV6 })
    }

    /// It sees what tcpdump would, on all links.
    pub fn everything(place: &impl Caller) -> Result<Self> {
        Self::open(place, libc::ETH_P_ALL)
    }

    fn open(place: &impl Caller, ethertype: i32) -> Result<Self> {
        let protocol = i32::from((ethertype as u16).to_be()).into();
        let socket = place.netns().enter(|| Socket::new(Domain::PACKET, Type::DGRAM, Some(protocol)))?;
        socket.set_read_timeout(Some(IO_TIMEOUT))?;
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 16 << 20)?;
        Ok(Self(socket))
    }

    pub fn next(&self) -> Result<Packet> {
        let mut bytes = vec![0; 2048];
        loop {
            let len = (&self.0).read(&mut bytes).context("no packet came")?;
            if len >= 28 && [4, 6].contains(&(bytes[0] >> 4)) {
                return Ok(Packet(bytes[..len].into()));
            }
        }
    }

    /// The next packet that `is_wanted`.
    pub fn find(&self, is_wanted: impl Fn(&Packet) -> bool) -> Result<Packet> {
        loop {
            let packet = self.next()?;
            if is_wanted(&packet) {
                return Ok(packet);
            }
        }
    }
}

/// An IP packet without options or extension headers.
#[derive(Clone, Debug, PartialEq)]
pub struct Packet(pub Vec<u8>);

impl Packet {
    pub fn is_ipv6(&self) -> bool {
        self.0[0] >> 4 == 6
    }

    pub fn protocol(&self) -> u8 {
        self.0[if self.is_ipv6() { 6 } else { 9 }]
    }

    pub fn traffic_class(&self) -> u8 {
        if self.is_ipv6() { self.0[0] << 4 | self.0[1] >> 4 } else { self.0[1] }
    }

    pub fn transport(&self) -> &[u8] {
        &self.0[if self.is_ipv6() { 40 } else { 20 }..]
    }

    /// The source and destination ports.
    pub fn ports(&self) -> [u16; 2] {
        [0, 2].map(|at| u16::from_be_bytes([self.transport()[at], self.transport()[at + 1]]))
    }

    /// Whether a receiver would accept the IP and UDP checksums.
    pub fn has_valid_checksums(&self) -> bool {
        let transport = self.transport();
        let addresses = if self.is_ipv6() { &self.0[8..40] } else { &self.0[12..20] };
        let covered = [addresses, &[0, UDP], &(transport.len() as u16).to_be_bytes(), transport].concat();
        let is_valid = if transport[6..8] == [0; 2] { !self.is_ipv6() } else { checksum(&covered) == [0; 2] };
        is_valid && (self.is_ipv6() || checksum(&self.0[..20]) == [0; 2])
    }
}
