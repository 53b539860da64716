//! The network in which a node serves published ports, ahead of Swarm's routing mesh.

use selvedge_model::{Capabilities, Network};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub const CAPABILITIES: Capabilities = Capabilities {
    overlay: true,
    overlay_joins_nodes_only: true,
    exclusive_ranges: true,
    lease: true,
    clamps_mss: true,
    always_plans_ipv6: true,
    ..Capabilities::NONE
};

/// Writes the network as format 1 of `restrictions.json` has it, with `"charge": "ingress"` for the capabilities.
pub fn serialize<S: Serializer>(network: &Network, serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Stored<'a> {
        #[serde(flatten)]
        network: &'a Network,
        charge: &'static str,
    }
    Stored { network, charge: "ingress" }.serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Network, D::Error> {
    Ok(Network { capabilities: CAPABILITIES, ..Network::deserialize(deserializer)? })
}
