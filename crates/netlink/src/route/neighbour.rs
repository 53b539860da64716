//! Permanent neighbours (address → MAC) and a VXLAN device's FDB entries (MAC → remote address).

use std::net::IpAddr;

use netlink_packet_route::{
    AddressFamily,
    RouteNetlinkMessage::{DelNeighbour, GetNeighbour, NewNeighbour},
    neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState},
};

use super::{Mac, REPLACE, Routing, family};
use crate::{Result, attribute, socket::unless};

impl Routing {
    pub fn neighbours(&mut self, link: u32) -> Result<Vec<(IpAddr, Mac)>> {
        self.pairs(AddressFamily::Unspec, link)
    }

    /// The permanent neighbours of all links, each with its link's index.
    pub fn all_neighbours(&mut self) -> Result<Vec<(u32, IpAddr, Mac)>> {
        self.permanent(AddressFamily::Unspec)
    }

    pub fn set_neighbour(&mut self, link: u32, address: IpAddr, mac: Mac) -> Result<()> {
        self.change(NewNeighbour(entry(family(address), link, Some(address), Some(mac))), REPLACE)
    }

    pub fn delete_neighbour(&mut self, link: u32, address: IpAddr) -> Result<()> {
        unless(
            self.change(DelNeighbour(entry(family(address), link, Some(address), None)), 0),
            &[libc::ENOENT],
        )
    }

    /// Makes this host answer ARP or neighbour solicitations for `address` on `link`.
    pub fn add_proxy(&mut self, link: u32, address: IpAddr) -> Result<()> {
        self.change(NewNeighbour(proxy(link, address)), REPLACE)
    }

    pub fn delete_proxy(&mut self, link: u32, address: IpAddr) -> Result<()> {
        unless(self.change(DelNeighbour(proxy(link, address)), 0), &[libc::ENOENT, libc::ENODEV])
    }

    pub fn remotes(&mut self, link: u32) -> Result<Vec<(Mac, IpAddr)>> {
        Ok(self.pairs(AddressFamily::Bridge, link)?.into_iter().map(|(remote, mac)| (mac, remote)).collect())
    }

    /// A link-local `remote` needs the link that it is reached `via`.
    pub fn set_remote(&mut self, link: u32, mac: Mac, remote: IpAddr, via: Option<u32>) -> Result<()> {
        let mut message = entry(AddressFamily::Bridge, link, Some(remote), Some(mac));
        message.attributes.extend(via.map(NeighbourAttribute::IfIndex));
        self.change(NewNeighbour(message), REPLACE)
    }

    pub fn delete_remote(&mut self, link: u32, mac: Mac) -> Result<()> {
        unless(
            self.change(DelNeighbour(entry(AddressFamily::Bridge, link, None, Some(mac))), 0),
            &[libc::ENOENT],
        )
    }

    fn pairs(&mut self, family: AddressFamily, link: u32) -> Result<Vec<(IpAddr, Mac)>> {
        Ok(self
            .permanent(family)?
            .into_iter()
            .filter_map(|(entry_link, address, mac)| (entry_link == link).then_some((address, mac)))
            .collect())
    }

    fn permanent(&mut self, family: AddressFamily) -> Result<Vec<(u32, IpAddr, Mac)>> {
        let mut query = NeighbourMessage::default();
        query.header.family = family;
        self.dump(GetNeighbour(query), |reply| {
            let NewNeighbour(message) = reply else { return None };
            let link = Some(message.header.ifindex).filter(|_| is_permanent(message.header.state))?;
            let (address, mac) = read(message);
            Some((link, address?, mac?))
        })
    }
}

/// Tests only the one bit, because `bridge fdb` sets a second one too.
pub(super) fn is_permanent(state: NeighbourState) -> bool {
    u16::from(state) & libc::NUD_PERMANENT != 0
}

fn proxy(link: u32, address: IpAddr) -> NeighbourMessage {
    let mut message = entry(family(address), link, Some(address), None);
    message.header.flags = NeighbourFlags::Proxy;
    message
}

fn entry(family: AddressFamily, link: u32, address: Option<IpAddr>, mac: Option<Mac>) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = family;
    message.header.ifindex = link;
    message.header.state = NeighbourState::Permanent;
    if family == AddressFamily::Bridge {
        message.header.flags = NeighbourFlags::Own;
    }
    message.attributes.extend(address.map(|address| {
        NeighbourAttribute::Destination(match address {
            IpAddr::V4(address) => NeighbourAddress::Inet(address),
            IpAddr::V6(address) => NeighbourAddress::Inet6(address),
        })
    }));
    message.attributes.extend(mac.map(|mac| NeighbourAttribute::LinkLayerAddress(mac.0.into())));
    message
}

pub(super) fn read(message: NeighbourMessage) -> (Option<IpAddr>, Option<Mac>) {
    let mut address = None;
    let mut mac = None;
    for item in message.attributes {
        match item {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => address = Some(ip.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => address = Some(ip.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Other(ip)) => address = attribute::address(&ip),
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.try_into().ok().map(Mac),
            _ => {}
        }
    }
    (address, mac)
}
