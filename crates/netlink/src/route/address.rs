//! The addresses of interfaces.

use std::time::Duration;

use ipnet::IpNet;
use netlink_packet_route::{
    RouteNetlinkMessage::{DelAddress, GetAddress, NewAddress},
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage, CacheInfo},
};

use super::{REPLACE, Routing, family};
use crate::{Result, socket::unless};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub link: u32,
    /// The address itself, with the prefix length of its network.
    pub net: IpNet,
}

impl Routing {
    pub fn addresses(&mut self) -> Result<Vec<Address>> {
        self.list_addresses(AddressMessage::default())
    }

    /// The addresses in a link's [peer namespace](super::Link::peer_namespace). The list is empty if that namespace no
    /// longer exists.
    pub fn addresses_in(&mut self, namespace: i32) -> Result<Vec<Address>> {
        let mut query = AddressMessage::default();
        query.attributes.push(AddressAttribute::TargetNetNsId(namespace));
        // Without strict checking, the kernel ignores the attributes of a dump request, and answers for this namespace.
        self.0.set_option(libc::NETLINK_GET_STRICT_CHK, 1)?;
        let addresses = self.list_addresses(query);
        self.0.set_option(libc::NETLINK_GET_STRICT_CHK, 0)?;
        addresses.or_else(|error| if error.is(libc::EINVAL) { Ok(Vec::new()) } else { Err(error) })
    }

    fn list_addresses(&mut self, query: AddressMessage) -> Result<Vec<Address>> {
        self.dump(
            GetAddress(query),
            |reply| if let NewAddress(message) = reply { read(message) } else { None },
        )
    }

    /// The address is usable at once: there is no duplicate address detection.
    pub fn add_address(&mut self, address: Address) -> Result<()> {
        self.change(NewAddress(message(address)), REPLACE)
    }

    /// Adds an address that the kernel removes after `lifetime`, unless this is called again.
    pub fn add_expiring_address(&mut self, address: Address, lifetime: Duration) -> Result<()> {
        let mut message = message(address);
        let mut lifetimes = CacheInfo::default();
        (lifetimes.ifa_preferred, lifetimes.ifa_valid) =
            (lifetime.as_secs().max(1) as u32, lifetime.as_secs().max(1) as u32);
        message.attributes.push(AddressAttribute::CacheInfo(lifetimes));
        self.change(NewAddress(message), REPLACE)
    }

    pub fn delete_address(&mut self, address: Address) -> Result<()> {
        unless(self.change(DelAddress(message(address)), 0), &[libc::EADDRNOTAVAIL, libc::ENODEV])
    }
}

fn message(Address { link, net }: Address) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family(net.addr());
    message.header.prefix_len = net.prefix_len();
    message.header.index = link;
    if net.addr().is_ipv6() {
        message.header.flags = AddressHeaderFlags::Nodad;
    }
    message.attributes = vec![AddressAttribute::Local(net.addr()), AddressAttribute::Address(net.addr())];
    message
}

pub(super) fn read(message: AddressMessage) -> Option<Address> {
    // On a point-to-point link `Address` is the other side's, and `Local` is ours.
    let mut own = None;
    for attribute in message.attributes {
        match attribute {
            AddressAttribute::Local(address) => own = Some(address),
            AddressAttribute::Address(address) => own = own.or(Some(address)),
            _ => {}
        }
    }
    Some(Address { link: message.header.index, net: IpNet::new(own?, message.header.prefix_len).ok()? })
}
