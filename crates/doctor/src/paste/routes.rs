//! `ip route` and `route -n`.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Line, interfaces::is_uplink, words::value};
use crate::facts::{Location, Reach, Route, Tool, is_container_bridge};

const OTHER: Line<'static> = Line::Other(Tool::Routes);
const TYPES: [&str; 8] =
    ["blackhole", "unreachable", "prohibit", "throw", "local", "broadcast", "multicast", "anycast"];

pub fn read<'a>(at: Location<'a>, words: &[&'a str]) -> Option<Line<'a>> {
    let network = |word: &str| word.parse().ok().or_else(|| word.parse::<IpAddr>().ok().map(IpNet::from));
    let route =
        |destination, device, has_gateway| Line::Route(Route::new(at, destination, device, has_gateway));
    Some(match *words {
        ["Kernel", "IP", "routing", "table"] => Line::Header(Tool::Routes),
        ["Destination", "Gateway", "Genmask", ..] | ["default" | "nexthop", "via" | "dev" | "proto", ..] => {
            OTHER
        }
        [kind, destination, ..] if TYPES.contains(&kind) && network(destination).is_some() => OTHER,
        [destination, "via" | "dev" | "proto" | "nhid" | "metric", ..] if !words.contains(&"lladdr") => {
            let destination = network(destination)?;
            if ["via", "dev", "proto", "scope", "src", "metric"].contains(words.last()?) {
                return Some(Line::Incomplete(Tool::Routes));
            }
            let device = value(words, "dev").filter(|_| !words.contains(&"table"));
            device.map_or(OTHER, |device| route(destination, device, words.contains(&"via")))
        }
        [destination, _, netmask, flags, _, _, _, device] if flags.starts_with('U') => {
            let netmask = netmask.parse().ok()?;
            let destination =
                destination.parse().ok().and_then(|address| IpNet::with_netmask(address, netmask).ok());
            destination.map_or(OTHER, |destination| route(destination, device, flags.contains('G')))
        }
        _ => return None,
    })
}

impl<'a> Route<'a> {
    pub fn new(at: Location<'a>, destination: IpNet, device: &'a str, has_gateway: bool) -> Self {
        let reach = match device {
            _ if has_gateway => Reach::Other,
            device if is_container_bridge(device) => Reach::Bridge,
            device if is_uplink(device) => Reach::Uplink,
            _ => Reach::Other,
        };
        Self { at, destination, device, reach }
    }
}
