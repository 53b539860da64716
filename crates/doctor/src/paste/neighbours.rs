//! `ip neigh`, `arp` and `bridge fdb`.

use selvedge_netlink::route::Mac;

use super::{Line, interfaces::is_tunnel, words::value};
use crate::facts::{FdbEntry, Host, Location, Neighbour, Tool};

const OTHER: Line<'static> = Line::Other(Tool::Neighbours);
const STATES: [&str; 8] =
    ["PERMANENT", "NOARP", "REACHABLE", "STALE", "DELAY", "PROBE", "FAILED", "INCOMPLETE"];

pub fn read<'a>(at: Location<'a>, words: &[&'a str]) -> Option<Line<'a>> {
    // A listing for a single device omits the device's name.
    let device = value(words, "dev");
    let neighbour = |address: &str, mac: Option<&str>, device: Option<&'a str>, is_permanent: bool| {
        let entry = Host::parse(address).address().zip(mac.and_then(Mac::parse));
        let entry = entry.filter(|_| is_permanent && device.is_none_or(is_tunnel));
        entry.map_or(OTHER, |(address, mac)| Line::Neighbour(Neighbour { at, device, address, mac }))
    };
    Some(match *words {
        [first, "dev" | "dst" | "vlan" | "master" | "self", ..] if Mac::parse(first).is_some() => {
            let mac = Mac::parse(first)?;
            // The all-zero MAC is the default entry, and may lead to many nodes.
            match value(words, "dst").filter(|_| mac != Mac([0; 6])).map(Host::parse) {
                Some(_) if value(words, "dst") == words.last().copied() => Line::Incomplete(Tool::Fdb),
                Some(node) => Line::FdbEntry(FdbEntry { at, device, mac, node }),
                None => Line::Other(Tool::Fdb),
            }
        }
        [address, "dev" | "lladdr", ..] if words.iter().any(|word| STATES.contains(word)) => {
            neighbour(address, value(words, "lladdr"), device, words.contains(&"PERMANENT"))
        }
        ["Address", "HWtype", "HWaddress", ..] => Line::Header(Tool::Neighbours),
        [_, "(incomplete)", _] => OTHER,
        [address, "ether", mac, flags, device] => {
            neighbour(address, Some(mac), Some(device), flags.contains('M'))
        }
        [_, address, "at", mac, .., "on", device] if address.starts_with('(') => {
            neighbour(address.trim_matches(['(', ')']), Some(mac), Some(device), words.contains(&"PERM"))
        }
        _ => return None,
    })
}
