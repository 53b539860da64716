//! Reads the IP sets that iptables rules match. The numbers are those of `linux/netfilter/ipset/ip_set.h`.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use rustix::net::netlink;

use crate::{
    Result,
    attribute::{Attributes, Writer, address},
    socket::Socket,
};

const COMMAND_LIST: i32 = 7;
const COMMAND_GET_BY_INDEX: i32 = 15;
const PROTOCOL: u16 = 1;
const SET_NAME: u16 = 2;
const TYPE_NAME: u16 = 3;
const FLAGS: u16 = 6;
const DATA: u16 = 7;
const ENTRIES: u16 = 8;
const INDEX: u16 = 11;
/// The kernel refuses a number whose attribute lacks this flag.
const NETWORK_ORDER: u16 = 1 << 14;

#[derive(Debug)]
pub struct IpSets(Socket);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IpSet {
    /// The set's type, such as `hash:net,port`.
    pub kind: String,
    pub entries: Vec<Entry>,
}

/// An entry has only the fields that its set's type names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub networks: [Option<IpNet>; 2],
    pub protocol: Option<u8>,
    pub port: Option<u16>,
    /// The name, and whether it is a prefix.
    pub interface: Option<(String, bool)>,
    /// In a `list:set`, the name of a member.
    pub member: Option<String>,
    /// Whether this is a `nomatch` entry, which is an exception to a wider one.
    pub is_exception: bool,
}

impl IpSets {
    pub fn open() -> Result<Self> {
        Socket::open(Some(netlink::NETFILTER)).map(Self)
    }

    /// The name of the set with this index, by which rules refer to it.
    pub fn name_at(&mut self, index: u16) -> Result<String> {
        let mut name = None;
        let select = |w: &mut Writer| w.raw(INDEX | NETWORK_ORDER, &index.to_be_bytes());
        self.request(COMMAND_GET_BY_INDEX, libc::NLM_F_ACK, select, |reply| name = reply.string(SET_NAME))?;
        Ok(name.ok_or_else(|| io::Error::other("the kernel names no IP set"))?)
    }

    pub fn read(&mut self, name: &str) -> Result<IpSet> {
        const NETMASK: u16 = 20;
        let mut set = IpSet::default();
        let mut prefix = None;
        let select = |w: &mut Writer| w.string(SET_NAME, name);
        self.request(COMMAND_LIST, libc::NLM_F_DUMP, select, |reply| {
            if let Some(kind) = reply.string(TYPE_NAME) {
                (set.kind, prefix) = (kind, reply.nested(DATA).and_then(|header| header.u8(NETMASK)));
            }
            let entries = reply.nested(ENTRIES).into_iter().flatten();
            set.entries.extend(entries.map(|(_, data)| entry(Attributes(data), prefix)));
        })?;
        Ok(set)
    }

    /// The number of entries, read without dumping them. None on old kernels, which do not report it.
    pub fn size(&mut self, name: &str) -> Result<Option<u32>> {
        const HEADER_ONLY: u32 = 1 << 2;
        const ELEMENTS: u16 = 24;
        let mut size = None;
        let select = |w: &mut Writer| {
            w.string(SET_NAME, name);
            w.be32(FLAGS | NETWORK_ORDER, HEADER_ONLY);
        };
        self.request(COMMAND_LIST, libc::NLM_F_DUMP, select, |reply| {
            size = size.or(reply.nested(DATA).and_then(|header| header.be32(ELEMENTS)));
        })?;
        Ok(size)
    }

    fn request(
        &mut self,
        command: i32,
        flags: i32,
        select: impl FnOnce(&mut Writer),
        mut each: impl FnMut(Attributes<'_>),
    ) -> Result<()> {
        const VERSION: u8 = 7;
        let mut request = Writer::default();
        request.netfilter(libc::NFNL_SUBSYS_IPSET, command, libc::AF_INET, flags, |w| {
            w.raw(PROTOCOL, &[VERSION]);
            select(w);
        });
        self.0.exchange(&mut request.bytes, |reply| each(reply.netfilter()))
    }
}

/// `prefix` is the `netmask` option of the set.
fn entry(data: Attributes<'_>, prefix: Option<u8>) -> Entry {
    const IP: u16 = 1;
    const CIDR: u16 = 3;
    const PORT: u16 = 4;
    const IP_PROTOCOL: u16 = 7;
    const ENTRY_FLAGS: u16 = 8;
    const NAME: u16 = 18;
    const IP2: u16 = 20;
    const CIDR2: u16 = 21;
    const INTERFACE: u16 = 23;
    const NO_MATCH: u32 = 1 << 2;
    const INTERFACE_WILDCARD: u32 = 1 << 7;
    let network = |ip, cidr| {
        let address: IpAddr = address(data.nested(ip)?.next()?.1)?;
        data.u8(cidr).or(prefix).map_or(Some(address.into()), |prefix| IpNet::new(address, prefix).ok())
    };
    let flags = data.be32(ENTRY_FLAGS).unwrap_or(0);
    Entry {
        networks: [network(IP, CIDR), network(IP2, CIDR2)],
        protocol: data.u8(IP_PROTOCOL),
        port: data.be16(PORT),
        interface: data.string(INTERFACE).map(|name| (name, flags & INTERFACE_WILDCARD != 0)),
        member: data.string(NAME),
        is_exception: flags & NO_MATCH != 0,
    }
}
