//! `ip neigh` and `bridge fdb`.

use selvedge_netlink::route::Mac;

use super::Line;
use crate::facts::{FdbEntry, Host, Location, Neighbour, Tool};

const STATES: [&str; 8] =
    ["PERMANENT", "NOARP", "REACHABLE", "STALE", "DELAY", "PROBE", "FAILED", "INCOMPLETE"];

pub fn read<'a>(at: Location<'a>, words: &[&'a str]) -> Option<Line<'a>> {
    let value = |name: &str| words.windows(2).find(|pair| pair[0] == name).map(|pair| pair[1]);
    let first = *words.first()?;
    let second = *words.get(1)?;
    // A listing for a single device omits the device's name.
    if let Some(mac) =
        Mac::parse(first).filter(|_| ["dev", "dst", "vlan", "master", "self"].contains(&second))
    {
        // The all-zero MAC is the default entry, and may lead to many nodes.
        let node = value("dst").filter(|_| mac != Mac([0; 6])).map(Host::parse);
        return Some(node.map_or(Line::Other(Tool::Fdb), |node| {
            Line::FdbEntry(FdbEntry { at, device: value("dev").unwrap_or_default(), mac, node })
        }));
    }
    if !(["dev", "lladdr"].contains(&second) && words.iter().any(|word| STATES.contains(word))) {
        return None;
    }
    let is_tunnel = value("dev").is_none_or(|device| {
        [
            "vx",
            "flannel",
            selvedge_dataplane::tunnel::Lane::Clear.name(),
            selvedge_dataplane::tunnel::Lane::Encrypted.name(),
        ]
        .iter()
        .any(|start| device.starts_with(start))
    });
    let entry = Host::parse(first)
        .address()
        .zip(value("lladdr").and_then(Mac::parse))
        .filter(|_| is_tunnel && words.contains(&"PERMANENT"));
    Some(entry.map_or(Line::Other(Tool::Neighbours), |(address, mac)| {
        Line::Neighbour(Neighbour { at, address, mac })
    }))
}
