//! Announces to a link that an address has moved to this host, by gratuitous ARP or an unsolicited neighbour
//! advertisement. Receivers update an existing neighbour entry, but do not create one.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6},
};

use selvedge_netlink::route::Mac;
use socket2::{Domain, Protocol, SockAddr, SockAddrStorage, Socket, Type};

pub fn announce_address(link: u32, mac: Mac, address: IpAddr) -> io::Result<()> {
    match address {
        IpAddr::V4(address) => gratuitous_arp(link, mac, address),
        IpAddr::V6(address) => unsolicited_advertisement(link, mac, address),
    }
}

/// RFC 5227, section 2.3.
fn gratuitous_arp(link: u32, Mac(mac): Mac, address: Ipv4Addr) -> io::Result<()> {
    const ETHERNET_IPV4_REQUEST: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
    let packet = [&ETHERNET_IPV4_REQUEST[..], &mac, &address.octets(), &[0; 6], &address.octets()].concat();
    let destination = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ARP as u16).to_be(),
        sll_ifindex: link as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 6,
        sll_addr: [0xff; 8],
    };
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the storage is given a whole `sockaddr_ll`, which is a socket address, and its length.
    let destination = unsafe {
        *storage.view_as() = destination;
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as libc::socklen_t)
    };
    Socket::new(Domain::PACKET, Type::DGRAM, None)?.send_to(&packet, &destination).map(drop)
}

/// RFC 4861, section 7.2.6. The kernel fills the checksum in.
fn unsolicited_advertisement(link: u32, Mac(mac): Mac, address: Ipv6Addr) -> io::Result<()> {
    const ADVERTISEMENT_OVERRIDING: [u8; 8] = [136, 0, 0, 0, 0x20, 0, 0, 0];
    const TARGET_LINK_ADDRESS: [u8; 2] = [2, 1];
    let packet = [&ADVERTISEMENT_OVERRIDING[..], &address.octets(), &TARGET_LINK_ADDRESS, &mac].concat();
    let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))?;
    socket.set_multicast_hops_v6(255)?;
    socket.set_multicast_loop_v6(false)?;
    let destination = SocketAddrV6::new(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1), 0, 0, link);
    socket.send_to(&packet, &destination.into()).map(drop)
}
