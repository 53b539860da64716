//! `ip address`, `ip link` and `ifconfig`.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use selvedge_dataplane::tunnel;
use selvedge_netlink::route::Mac;

use super::{Line, words::value};
use crate::facts::{Endpoint, EndpointKind, Location, Network, Route, Tool};

/// VirtualBox and QEMU give every machine this address, each on a network of its own.
const PRIVATE_NAT: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 2, 15));

/// What one line says about an interface.
pub struct Details<'a> {
    /// None if the line continues the previous interface.
    pub name: Option<&'a str>,
    /// Whether the line is the first of an interface.
    pub is_first: bool,
    pub mac: Option<Mac>,
    pub addresses: Vec<IpNet>,
}

pub struct Interface<'a> {
    pub at: Location<'a>,
    pub name: &'a str,
    pub mac: Option<Mac>,
    pub addresses: Vec<IpNet>,
}

pub fn read<'a>(_: Location<'a>, words: &[&'a str]) -> Option<Line<'a>> {
    let is_index = |word: &str| word.strip_suffix(':').is_some_and(|index| index.parse::<u32>().is_ok());
    let (name, is_first) = match words {
        [index, name, next, ..] if is_index(index) && (next.starts_with('<') || next.starts_with("inet")) => {
            (Some(*name), true)
        }
        [name, flags, ..] if name.ends_with(':') && flags.starts_with("flags=") => (Some(*name), true),
        // BusyBox, and net-tools before version 2
        [name, "Link", kind, ..] if kind.starts_with("encap:") => (Some(*name), true),
        ["inet", address, rest @ ..] if address.starts_with("addr:") => {
            let netmask = rest.iter().find_map(|word| word.strip_prefix("Mask:")?.parse().ok());
            let net = address[5..]
                .parse()
                .ok()
                .zip(netmask)
                .and_then(|(address, netmask)| IpNet::with_netmask(address, netmask).ok());
            return Some(Line::Interface(Details {
                name: None,
                is_first: false,
                mac: None,
                addresses: Vec::from_iter(net),
            }));
        }
        [first, second, ..]
            if *second == "addr:" || first.starts_with("collisions:") || words.contains(&"Metric:1") =>
        {
            return Some(Line::Other(Tool::Interfaces));
        }
        // `ip -brief`
        [name, "UP" | "DOWN" | "UNKNOWN", rest @ ..] => {
            let mac = rest.first().and_then(|word| Mac::parse(word));
            let addresses = rest.iter().filter_map(|word| word.parse().ok()).collect();
            return Some(Line::Interface(Details { name: Some(name), is_first: true, mac, addresses }));
        }
        ["inet", address, .., label] if address.contains('/') && words.contains(&"scope") => {
            (Some(*label), false)
        }
        ["inet" | "inet6" | "link/ether" | "ether", _, ..] => (None, false),
        ["valid_lft" | "altname" | "RX" | "TX" | "RX:" | "TX:", ..] => {
            return Some(Line::Other(Tool::Interfaces));
        }
        [first, ..]
            if first.starts_with("link/")
                || words.iter().any(|word| ["numtxqueues", "txqueuelen"].contains(word)) =>
        {
            return Some(Line::Other(Tool::Interfaces));
        }
        _ => return None,
    };
    let mac =
        ["link/ether", "ether", "HWaddr"].into_iter().find_map(|name| value(words, name)).map(Mac::parse);
    let address = value(words, "inet").or(value(words, "inet6")).map(|address| {
        let with_netmask = || {
            let netmask = value(words, "netmask").map(str::parse).transpose().ok()?;
            let address: IpAddr = address.parse().ok()?;
            netmask.map_or(Some(address.into()), |netmask| IpNet::with_netmask(address, netmask).ok())
        };
        address.parse().ok().or_else(with_netmask)
    });
    if mac == Some(None) || address == Some(None) {
        return Some(Line::Incomplete(Tool::Interfaces));
    }
    let name = name.map(|name| name.trim_end_matches(':'));
    Some(Line::Interface(Details {
        name,
        is_first,
        mac: mac.flatten(),
        addresses: Vec::from_iter(address.flatten()),
    }))
}

impl<'a> Details<'a> {
    pub fn add_to(self, interfaces: &mut Vec<Interface<'a>>, at: Location<'a>) {
        // After `grep`, the line may belong to an interface whose first line is missing.
        let is_continued = |last: &&mut Interface<'a>| {
            !self.is_first
                && last.at.listing == at.listing
                && self.name.is_none_or(|name| last.name.split('@').next() == name.split(':').next())
                && (self.mac.is_none() || last.mac.is_none())
        };
        match (interfaces.last_mut().filter(is_continued), self.name) {
            (Some(last), _) => {
                last.addresses.extend(self.addresses);
                if self.mac.is_some() {
                    (last.at, last.mac) = (at, self.mac);
                }
            }
            (None, name) => {
                let name = name.unwrap_or_default();
                interfaces.push(Interface { at, name, mac: self.mac, addresses: self.addresses })
            }
        }
    }
}

impl<'a> Interface<'a> {
    /// The routes that the kernel adds for its addresses.
    pub fn routes(&self) -> impl Iterator<Item = Route<'a>> {
        self.addresses.iter().map(|net| Route::new(self.at, net.trunc(), self.name, false))
    }

    /// The addresses and the MAC that no other node may have. Bridges, veths and dummy links repeat theirs on every node.
    pub fn into_endpoints(self) -> Vec<Endpoint<'a>> {
        // Docker's containers have such names too.
        let is_uplink = is_uplink(self.name) && self.mac.is_none_or(|mac| !mac.0.starts_with(&[0x02, 0x42]));
        let kind = match is_tunnel(self.name) {
            true => EndpointKind::Tunnel,
            false if is_uplink => EndpointKind::Uplink,
            false => return Vec::new(),
        };
        let is_unique = |net: &IpNet| match net.addr() {
            IpAddr::V6(address) if address.is_unicast_link_local() => false,
            // A load balancer's address may be on several uplinks.
            address if is_uplink => address != PRIVATE_NAT && net.prefix_len() < net.max_prefix_len(),
            _ => true,
        };
        let mut addresses = Vec::from_iter(self.addresses.into_iter().filter(is_unique).map(Some));
        if addresses.is_empty() && kind == EndpointKind::Tunnel {
            addresses.push(None);
        }
        let endpoint = |address| Endpoint {
            at: self.at,
            kind,
            name: Some(self.name),
            id: None,
            network: Network { name: None, is_cluster_wide: Some(true) },
            address,
            mac: self.mac,
            is_local: true,
            host: None,
        };
        addresses.into_iter().map(endpoint).collect()
    }
}

pub fn is_tunnel(device: &str) -> bool {
    device.starts_with("vx") || device.starts_with("flannel") || tunnel::Lane::named(device).is_some()
}

pub fn is_uplink(device: &str) -> bool {
    ["eth", "en", "em", "bond", "team", "vlan"].iter().any(|start| device.starts_with(start))
        && !device.contains("@if")
}
