//! Network interfaces.

use std::{
    net::IpAddr,
    os::fd::{AsRawFd, BorrowedFd},
};

use netlink_packet_route::{
    RouteNetlinkMessage::{DelLink, GetLink, GetNsId, NewLink, NewNsId, SetLink},
    link::{
        InfoBridgePort, InfoData, InfoKind, InfoPortData, InfoPortKind, InfoVeth, InfoVxlan, LinkAttribute,
        LinkExtentMask, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
    },
    nsid::{NsidAttribute, NsidMessage},
};

use super::{CREATE, Mac, Routing, unexpected};
use crate::{Result, socket::unless};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub mac: Option<Mac>,
    pub up: bool,
    /// Whether the link passes packets, which starts a moment after it gets a carrier.
    pub running: bool,
    pub kind: LinkKind,
    pub layer: LinkLayer,
    /// The link's master: the bridge, bond or similar device that it is a port of.
    pub bridge: Option<u32>,
    /// The id of the namespace that holds the link's other end, if that is not this namespace.
    pub peer_namespace: Option<i32>,
    /// The index of a veth's other end, in that end's namespace.
    pub peer: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    Bridge,
    Veth,
    Vxlan(VxlanSettings),
    /// It only holds addresses, as `lo` does.
    Dummy,
    /// A tun or tap device, which leads to a process.
    Tun,
    WireGuard,
    Other,
}

/// What comes before the IP header in a link's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    Ethernet,
    /// As on a tun or WireGuard device.
    None,
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VxlanSettings {
    pub vni: u32,
    pub port: u16,
    pub local: Option<IpAddr>,
    pub learning: bool,
    /// With a link-local `local` address, the device accepts packets only from this link.
    pub lower_link: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct VethEnd<'a> {
    pub name: &'a str,
    pub mac: Mac,
    /// None for the namespace of the socket.
    pub namespace: Option<BorrowedFd<'a>>,
}

impl Routing {
    pub fn links(&mut self) -> Result<Vec<Link>> {
        self.dump(GetLink(query(0, [])), |reply| match reply {
            NewLink(message) => Some(read(message)),
            _ => None,
        })
    }

    /// None only if the kernel says that there is no such link.
    pub fn link(&mut self, name: &str) -> Result<Option<Link>> {
        match self.one_link(query(0, [LinkAttribute::IfName(name.into())])) {
            Err(error) if error.is(libc::ENODEV) => Ok(None),
            result => result.map(Some),
        }
    }

    pub fn link_at(&mut self, index: u32) -> Result<Link> {
        self.one_link(query(index, []))
    }

    fn one_link(&mut self, query: LinkMessage) -> Result<Link> {
        match self.get(GetLink(query))? {
            NewLink(message) => Ok(read(message)),
            _ => Err(unexpected().into()),
        }
    }

    pub fn add_bridge(&mut self, name: &str) -> Result<Link> {
        self.add(name, vec![LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Bridge)])])
    }

    pub fn add_wireguard(&mut self, name: &str) -> Result<Link> {
        self.add(name, vec![LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Wireguard)])])
    }

    /// The id by which this namespace's links refer to another namespace, if any does.
    pub fn namespace_id(&mut self, namespace: BorrowedFd<'_>) -> Result<Option<i32>> {
        let mut query = NsidMessage::default();
        query.attributes.push(NsidAttribute::Fd(namespace.as_raw_fd().unsigned_abs()));
        let NewNsId(reply) = self.get(GetNsId(query))? else { return Err(unexpected().into()) };
        Ok(reply.attributes.into_iter().find_map(|attribute| match attribute {
            NsidAttribute::Id(id @ 0..) => Some(id),
            _ => None,
        }))
    }

    /// The MAC is set at creation, because udev replaces one that the kernel chose.
    pub fn add_vxlan(&mut self, name: &str, mac: Mac, settings: VxlanSettings) -> Result<Link> {
        let mut data = vec![
            InfoVxlan::Id(settings.vni),
            InfoVxlan::Port(settings.port),
            InfoVxlan::Learning(settings.learning),
        ];
        data.extend(settings.lower_link.map(InfoVxlan::Link));
        // An unspecified address still chooses the family.
        data.extend(settings.local.map(|local| match local {
            IpAddr::V4(local) => InfoVxlan::Local(local),
            IpAddr::V6(local) => InfoVxlan::Local6(local),
        }));
        let info = vec![LinkInfo::Kind(InfoKind::Vxlan), LinkInfo::Data(InfoData::Vxlan(data))];
        self.add(name, vec![LinkAttribute::Address(mac.0.into()), LinkAttribute::LinkInfo(info)])
    }

    /// Creates a veth pair with both ends down, and returns the end in this namespace.
    pub fn add_veth(&mut self, name: &str, mac: Mac, peer: VethEnd<'_>, mtu: u32) -> Result<Link> {
        // By default the kernel would allocate a queue for every CPU, and use only one.
        let end = |mac: Mac| {
            let queues = [LinkAttribute::NumTxQueues(1), LinkAttribute::NumRxQueues(1)];
            [LinkAttribute::Address(mac.0.into()), LinkAttribute::Mtu(mtu)].into_iter().chain(queues)
        };
        let namespace = peer.namespace.map(|fd| LinkAttribute::NetNsFd(fd.as_raw_fd()));
        let peer =
            message(0, end(peer.mac).chain([LinkAttribute::IfName(peer.name.into())]).chain(namespace));
        let info = vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer)))];
        self.add(name, end(mac).chain([LinkAttribute::LinkInfo(info)]).collect())
    }

    fn add(&mut self, name: &str, mut attributes: Vec<LinkAttribute>) -> Result<Link> {
        attributes.push(LinkAttribute::IfName(name.into()));
        self.change(NewLink(message(0, attributes)), CREATE)?;
        self.one_link(query(0, [LinkAttribute::IfName(name.into())]))
    }

    pub fn set_up(&mut self, index: u32) -> Result<()> {
        let mut message = message(index, []);
        (message.header.flags, message.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        self.change(SetLink(message), 0)
    }

    /// Turns ARP off. The link then resolves no neighbours, and sends every frame to its own MAC.
    pub fn set_no_arp(&mut self, index: u32) -> Result<()> {
        let mut message = message(index, []);
        (message.header.flags, message.header.change_mask) = (LinkFlags::Noarp, LinkFlags::Noarp);
        self.change(SetLink(message), 0)
    }

    pub fn set_mtu(&mut self, index: u32, mtu: u32) -> Result<()> {
        self.change(SetLink(message(index, [LinkAttribute::Mtu(mtu)])), 0)
    }

    pub fn set_bridge(&mut self, index: u32, bridge: u32) -> Result<()> {
        self.change(SetLink(message(index, [LinkAttribute::Controller(bridge)])), 0)
    }

    /// Lets a bridge send a frame back by the port that it came in on.
    pub fn set_hairpin(&mut self, port: u32) -> Result<()> {
        let data = InfoPortData::BridgePort(vec![InfoBridgePort::HairpinMode(true)]);
        let info = vec![LinkInfo::PortKind(InfoPortKind::Bridge), LinkInfo::PortData(data)];
        self.change(NewLink(message(port, [LinkAttribute::LinkInfo(info)])), 0)
    }

    /// Succeeds if there is no such link.
    pub fn delete_link(&mut self, name: &str) -> Result<()> {
        unless(self.change(DelLink(message(0, [LinkAttribute::IfName(name.into())])), 0), &[libc::ENODEV])
    }
}

fn message(index: u32, attributes: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.attributes.extend(attributes);
    message
}

fn query(index: u32, attributes: impl IntoIterator<Item = LinkAttribute>) -> LinkMessage {
    message(index, attributes.into_iter().chain([LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats])]))
}

pub(super) fn read(message: LinkMessage) -> Link {
    let index = message.header.index;
    let [up, running] = [LinkFlags::Up, LinkFlags::Running].map(|flag| message.header.flags.contains(flag));
    let mut link = Link {
        index,
        name: String::new(),
        mtu: 0,
        mac: None,
        up,
        running,
        kind: LinkKind::Other,
        layer: match message.header.link_layer_type {
            LinkLayerType::Ether => LinkLayer::Ethernet,
            LinkLayerType::None | LinkLayerType::Rawip => LinkLayer::None,
            _ => LinkLayer::Other,
        },
        bridge: None,
        peer_namespace: None,
        peer: None,
    };
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Controller(index) => link.bridge = Some(index),
            LinkAttribute::Link(index) => link.peer = Some(index),
            LinkAttribute::LinkNetNsId(id) => link.peer_namespace = Some(id),
            LinkAttribute::Address(bytes) => link.mac = bytes.try_into().ok().map(Mac),
            LinkAttribute::LinkInfo(infos) => {
                link.kind = infos.iter().find_map(kind).unwrap_or(LinkKind::Other)
            }
            _ => {}
        }
    }
    link
}

fn kind(info: &LinkInfo) -> Option<LinkKind> {
    let data = match info {
        LinkInfo::Kind(InfoKind::Bridge) => return Some(LinkKind::Bridge),
        LinkInfo::Kind(InfoKind::Veth) => return Some(LinkKind::Veth),
        LinkInfo::Kind(InfoKind::Dummy) => return Some(LinkKind::Dummy),
        LinkInfo::Kind(InfoKind::Tun) => return Some(LinkKind::Tun),
        LinkInfo::Kind(InfoKind::Wireguard) => return Some(LinkKind::WireGuard),
        LinkInfo::Data(InfoData::Vxlan(data)) => data,
        _ => return None,
    };
    let mut settings = VxlanSettings::default();
    for item in data {
        match *item {
            InfoVxlan::Id(vni) => settings.vni = vni,
            InfoVxlan::Port(port) => settings.port = port,
            InfoVxlan::Local(local) => settings.local = Some(local.into()),
            InfoVxlan::Local6(local) => settings.local = Some(local.into()),
            InfoVxlan::Link(index) => settings.lower_link = Some(index),
            InfoVxlan::Learning(learning) => settings.learning = learning,
            _ => {}
        }
    }
    Some(LinkKind::Vxlan(settings))
}
