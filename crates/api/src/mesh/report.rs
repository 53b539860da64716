//! The measurements. The field names are the keys of `selvedge mesh -o json`.

use std::net::IpAddr;

use selvedge_model::NodeName;
use serde::{Deserialize, Serialize};

use crate::{Hostnames, PairEncryption};

#[derive(Debug, Serialize)]
pub struct Mesh {
    /// Sorted by name.
    pub nodes: Vec<Row>,
    /// The networks that were not measured.
    pub unchecked: Vec<String>,
}

impl Mesh {
    /// Renames the nodes.
    pub fn show_by(&mut self, hostnames: &Hostnames) {
        let rename = |node: &mut NodeName| *node = NodeName::new(hostnames.of(node));
        for row in &mut self.nodes {
            rename(&mut row.node);
            row.paths.iter_mut().for_each(|path| rename(&mut path.to));
        }
        self.nodes.sort_by(|one, other| one.node.cmp(&other.node));
    }
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub node: NodeName,
    /// Why the node could not be asked. `paths` is then empty.
    pub error: Option<String>,
    pub paths: Vec<Path>,
}

/// The round trip to another node in one address family.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Path {
    pub to: NodeName,
    /// The other node's gateway address.
    pub address: IpAddr,
    /// None if no reply came.
    pub round_trip_microseconds: Option<u32>,
    pub mtu: u32,
    /// Whether a packet of `mtu` bytes came back. None if ICMP does not pass at all.
    pub full_size: Option<bool>,
    #[serde(flatten)]
    pub encryption: PairEncryption,
}
