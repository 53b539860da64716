//! Decides which pairs of nodes encrypt their traffic.
//!
//! A pair does if either node requires it. The other then makes a key too, so the nodes can be switched in any order.

use selvedge_model::{Cluster, Encryption, EncryptionUse, Family, Network, Node, NodeName, PublicKey};

/// This node's part in the cluster's encryption.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum EncryptionMode {
    #[default]
    Off,
    /// No pair needs it, but a peer that still announces a key may not know that yet, and go on encrypting.
    Retiring,
    /// For the peers that require it.
    OnRequest,
    Required,
}

/// How packets travel between this node and a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    Clear,
    /// They must be encrypted, but one of the two nodes has not announced a key.
    AwaitingKey,
    Encrypted,
}

pub(crate) fn mode(cluster: &Cluster, network: &Network) -> EncryptionMode {
    match cluster.encryption_use() {
        _ if network.capabilities.encrypts => EncryptionMode::Required,
        EncryptionUse::NoKeys => EncryptionMode::Off,
        EncryptionUse::OnlyKeys => EncryptionMode::Retiring,
        EncryptionUse::RequiredBySome | EncryptionUse::RequiredByMost => EncryptionMode::OnRequest,
    }
}

/// The key that a node announces, unless an older node has the same.
pub(crate) fn key(cluster: &Cluster, name: &NodeName) -> Option<PublicKey> {
    let key = cluster.node(name)?.encryption?.key;
    (cluster.key_owner(key) == Some(name)).then_some(key)
}

pub(crate) fn protection(network: &Network, me: &Node, peer: &Node, has_key: bool) -> Protection {
    let requires = |node: &Node| node.encryption.is_some_and(|announced| announced.required);
    if !network.capabilities.overlay || !(network.capabilities.encrypts || requires(me) || requires(peer)) {
        Protection::Clear
    } else if has_key && me.encryption.is_some() {
        Protection::Encrypted
    } else {
        Protection::AwaitingKey
    }
}

/// The largest inner packet that needs no fragments once it is encrypted. Inside WireGuard, VXLAN always runs over IPv6.
pub(crate) fn mtu(network: &Network, node: &Node) -> u32 {
    let overhead = Encryption::overhead(Family::of(node.address)) + network.vxlan.overhead(Family::V6);
    node.mtu.min(65_535).saturating_sub(overhead)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use selvedge_model::{Capabilities, Change, Subnet, Timestamp, Vxlan};

    use super::{Protection::*, *};
    use crate::Planner;

    fn name(number: u32) -> NodeName {
        NodeName::new(number.to_string())
    }

    /// `announced` is a number for the key, and whether encryption is required.
    fn node(number: u32, announced: Option<(u32, bool)>) -> Change {
        let range: Subnet = "10.0.0.0/8".parse().unwrap();
        let address = Ipv4Addr::from_bits(0xc612_0001 + number).into();
        let encryption = announced.map(|(key, required)| Encryption {
            key: PublicKey(key.to_be_bytes().repeat(8).try_into().unwrap()),
            required,
        });
        let plain = Node::new(Timestamp(number.into()), vec![range.part(24, number.into())], address, 1500);
        Change::Node(name(number), Some(Node { encryption, direct: "198.18.0.0/16".parse().ok(), ..plain }))
    }

    fn planner(encrypts: bool, nodes: impl IntoIterator<Item = Option<(u32, bool)>>) -> Planner {
        let network = Network {
            workloads: vec!["10.0.0.0/8".parse().unwrap()],
            services: Vec::new(),
            vxlan: Vxlan::default(),
            capabilities: Capabilities { encrypts, ..Capabilities::default() },
        };
        let mut planner = Planner::new(name(0));
        let nodes = (0..).zip(nodes).map(|(number, announced)| node(number, announced));
        planner.cluster_mut().replace(nodes.chain([Change::Network(Some(network))]));
        planner.replan();
        planner
    }

    #[test]
    fn a_pair_is_clear_only_if_neither_node_requires_encryption() {
        for (encrypts, own, other, expected) in [
            (false, None, None, Clear),
            (false, Some((0, false)), Some((1, false)), Clear),
            (true, None, None, AwaitingKey),
            (true, Some((0, true)), None, AwaitingKey),
            (true, Some((0, true)), Some((0, true)), AwaitingKey),
            (false, None, Some((1, true)), AwaitingKey),
            (true, Some((0, true)), Some((1, false)), Encrypted),
            (false, Some((0, false)), Some((1, true)), Encrypted),
            (false, Some((0, true)), Some((1, false)), Encrypted),
        ] {
            let planner = planner(encrypts, [own, other]);
            let peer = &planner.plan().peers[&name(1)];
            assert_eq!(
                (peer.protection, peer.direct),
                (expected, expected != Encrypted),
                "{encrypts} {own:?} {other:?}"
            );
        }
    }

    #[test]
    fn the_mtu_follows_most_nodes() {
        let mtu = |nodes: [_; 3]| planner(false, nodes).plan().local.clone().unwrap().overlay.unwrap().mtu;
        assert_eq!(mtu([None, Some((1, true)), None]), 1450);
        assert_eq!(mtu([None, Some((1, true)), Some((2, true))]), 1370);
    }

    #[test]
    fn one_new_key_changes_one_of_5000_peers() {
        let mut planner = planner(true, (0..=5000).map(|key| Some((key, true))));
        for (number, changed) in [(7, vec![name(7)]), (0, Vec::new())] {
            planner.cluster_mut().apply(node(number, Some((10_000 + number, true))));
            let delta = planner.replan();
            assert_eq!((delta.local, delta.peers), (false, changed));
        }
    }
}
