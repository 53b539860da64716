//! Plans this node's own settings and overlay configuration, and its path to each other node.

use std::{net::IpAddr, sync::Arc};

use selvedge_model::{
    Cluster, EncryptionUse, Family, Network, Node, NodeName, NodeNumber, PublicKey, Subnet,
};

use crate::encryption::{self, EncryptionMode, Protection};

/// The minimum MTU that IPv6 requires.
pub const IPV6_MIN_MTU: u32 = 1280;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Local {
    pub network: Network,
    /// The address families that the node serves, IPv4 first.
    pub families: Vec<Family>,
    /// The network's workload ranges, or if those are not known, this node's subnets.
    pub workloads: Vec<Subnet>,
    pub zone: Option<Arc<str>>,
    /// None if the node only serves services.
    pub overlay: Option<OverlayConfig>,
    /// Whether the cluster has any network policy or isolated network. Without them, no packet meets a rule for it.
    pub has_policy: bool,
}

impl Local {
    /// Whether this node may give `address` to a workload.
    pub fn allocates(&self, address: IpAddr) -> bool {
        let mut subnets = self.overlay.iter().flat_map(|config| &config.subnets);
        subnets.any(|subnet| subnet.contains(address) && address != subnet.gateway())
    }

    /// The ranges that a peer adds to [`workloads`](Self::workloads). They overlap neither those nor another peer's.
    pub fn workloads_of<'a>(&self, peer: &'a Peer) -> &'a [Subnet] {
        if self.network.workloads.is_empty() { &peer.subnets } else { &[] }
    }
}

/// This node's part of the overlay.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OverlayConfig {
    /// One subnet, or one of each family with IPv4 first.
    pub subnets: Vec<Subnet>,
    /// The node's underlay address.
    pub address: IpAddr,
    /// The MTU of the overlay, and so of the workloads' links.
    pub mtu: u32,
    /// See [`Node::attached`].
    pub attached: Vec<Subnet>,
    /// Whether the node owns its [`NodeNumber`]. Other nodes need the number to send replies back through this node.
    pub has_node_number: bool,
    pub encryption: EncryptionMode,
    /// A larger packet is encrypted too, but then travels in fragments.
    pub encrypted_mtu: u32,
}

impl OverlayConfig {
    pub fn subnet(&self, family: Family) -> Option<Subnet> {
        self.subnets.iter().copied().find(|subnet| subnet.family() == family)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub subnets: Vec<Subnet>,
    /// The peer's underlay address.
    pub address: IpAddr,
    /// Whether packets of the underlay's family are routed to the peer without encapsulation.
    pub direct: bool,
    /// The overlay's MTU on the path to the peer, if it is less than this node's.
    pub mtu: Option<u32>,
    /// The lesser of the two nodes' overlay MTUs. The path between them may be narrower.
    pub link_mtu: u32,
    /// See [`Node::overlay_pending`].
    pub overlay_pending: bool,
    /// See [`Node::routes_replies`].
    pub routes_replies: bool,
    pub number: Option<NodeNumber>,
    pub aliases: Vec<IpAddr>,
    pub protection: Protection,
    /// What the peer encrypts with this key is accepted, whatever the `protection`.
    pub key: Option<PublicKey>,
}

impl Peer {
    /// Whether `address` is in one of the peer's subnets, and is reached through the tunnel.
    pub fn is_tunnelled_to(&self, address: IpAddr) -> bool {
        self.subnets.iter().any(|subnet| subnet.contains(address))
            && !(self.direct && Family::of(self.address) == Family::of(address))
    }

    /// None unless packets to the peer are encrypted.
    pub fn key_in_use(&self) -> Option<PublicKey> {
        self.key.filter(|_| self.protection == Protection::Encrypted)
    }

    /// Every known address of the peer.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.aliases.iter().copied().chain([self.address])
    }
}

/// Returns the node's own settings if it can serve anything, and the error that limits it if there is one. Where the
/// overlay is optional, a node with an unusable subnet goes on serving services.
pub(crate) fn local(cluster: &Cluster, name: &NodeName) -> (Option<Local>, Option<String>) {
    let Some(network) = cluster.network() else {
        return (None, Some("the cluster's settings are not known yet".into()));
    };
    let Some(node) = cluster.node(name) else {
        return (None, Some("it is not a member of the cluster".into()));
    };
    let error = check(cluster, network, name, node).err();
    if error.is_some() && !network.capabilities.overlay_is_optional {
        return (None, error);
    }
    let subnets = if error.is_none() { node.subnets.clone() } else { Vec::new() };
    let mut families: Vec<_> =
        node.subnets.iter().chain(&network.workloads).map(|net| net.family()).collect();
    if families.is_empty() {
        families.extend(network.services.iter().map(|range| range.family()));
        families.extend(families.is_empty().then(|| Family::of(node.address)));
    }
    // IPv6 clients are then refused at once, and fall back to IPv4.
    families.extend(network.capabilities.always_plans_ipv6.then_some(Family::V6));
    families.sort();
    families.dedup();
    let local = Local {
        network: network.clone(),
        families,
        workloads: if network.workloads.is_empty() { subnets.clone() } else { network.workloads.clone() },
        zone: node.zone.clone(),
        has_policy: cluster.policy().restricts(),
        overlay: (error.is_none() && network.capabilities.overlay).then(|| OverlayConfig {
            subnets,
            address: node.address,
            mtu: overlay_mtu(cluster, network, node),
            encryption: encryption::mode(cluster, network),
            encrypted_mtu: encryption::mtu(network, node),
            attached: node.attached.clone(),
            has_node_number: cluster.number_of(name).is_some(),
        }),
    };
    (Some(local), error)
}

/// The path from `me` to `node`, or the reason why there is none.
pub(crate) fn peer(
    cluster: &Cluster,
    network: &Network,
    me: &Node,
    name: &NodeName,
    node: &Node,
) -> Result<Peer, String> {
    check(cluster, network, name, node)?;
    if network.capabilities.overlay && !me.address.is_unspecified() {
        if Family::of(node.address) != Family::of(me.address) {
            return Err(format!("its address {} cannot be reached from {}", node.address, me.address));
        }
        if let Some(subnet) = node.subnets.iter().find(|subnet| subnet.contains(me.address)) {
            return Err(format!("its subnet {subnet} would hide this node's address {}", me.address));
        }
    }
    let own_mtu = overlay_mtu(cluster, network, me);
    let link_mtu = own_mtu.min(overlay_mtu(cluster, network, node));
    let mtu = cluster.path_mtu(name).map_or(link_mtu, |measured| measured.min(link_mtu));
    let key = encryption::key(cluster, name);
    let protection = encryption::protection(network, me, node, key.is_some());
    Ok(Peer {
        subnets: node.subnets.clone(),
        address: node.address,
        direct: me.is_direct_to(node) && protection != Protection::Encrypted,
        protection,
        key,
        mtu: (mtu < own_mtu).then_some(mtu),
        link_mtu,
        overlay_pending: node.overlay_pending,
        routes_replies: node.routes_replies,
        number: cluster.number_of(name),
        aliases: node.aliases.clone(),
    })
}

/// The MTU that the node's underlay leaves for packets inside the tunnel. All nodes make room for encryption at the same
/// time, because a workload that had done so alone would refuse the others' largest datagrams.
fn overlay_mtu(cluster: &Cluster, network: &Network, node: &Node) -> u32 {
    let clear = node.mtu.min(65_535).saturating_sub(network.vxlan.overhead(Family::of(node.address)));
    if cluster.encryption_use() < EncryptionUse::RequiredByMost {
        return clear;
    }
    let has_ipv6 = node.subnets.iter().any(|subnet| subnet.family() == Family::V6);
    encryption::mtu(network, node).max(if has_ipv6 { clear.min(IPV6_MIN_MTU) } else { 0 })
}

fn check(cluster: &Cluster, network: &Network, name: &NodeName, node: &Node) -> Result<(), String> {
    let families = || node.subnets.iter().map(|subnet| subnet.family());
    let capabilities = network.capabilities;
    if !capabilities.overlay {
        if !network.workloads.is_empty() {
            return Ok(());
        }
        if node.subnets.is_empty() && !capabilities.dedicated_namespace {
            return Err(
                "it has no subnet, so workloads cannot be told from other clients; give --workload-range"
                    .into(),
            );
        }
    } else if capabilities.overlay_is_optional && node.address.is_unspecified() {
        return Err("it has no address that others could reach".into());
    } else if capabilities.allocates_addresses && !families().eq(network.families()) {
        return Err("it does not have one subnet for each family of the cluster".into());
    } else if node.subnets.is_empty() {
        return Err("it has not been given a subnet".into());
    }
    for &subnet in &node.subnets {
        let ranges = &network.workloads;
        if !ranges.is_empty() && !ranges.iter().any(|range| range.net().contains(&subnet.net())) {
            let range = ranges.iter().find(|range| range.family() == subnet.family()).unwrap_or(&ranges[0]);
            return Err(format!("its subnet {subnet} is outside the workload range {range}"));
        }
        if let Some(owner) = cluster.subnet_owner(subnet).filter(|&owner| owner != name) {
            return Err(format!("its subnet {subnet} belongs to node {:?}", owner.as_str()));
        }
        if subnet.host_count() == 0 {
            return Err(format!("its subnet {subnet} has no address to give out"));
        }
        if subnet.contains(node.address) && network.capabilities.overlay {
            return Err(format!("its subnet {subnet} would hide its own address {}", node.address));
        }
        if let Some(router) =
            node.routers.iter().find(|&&router| capabilities.overlay && subnet.contains(router))
        {
            return Err(format!(
                "its subnet {subnet} overlaps the nodes' network, and would hide its router {router}; give the cluster another range"
            ));
        }
        if subnet.family() == Family::V6 && overlay_mtu(cluster, network, node) < IPV6_MIN_MTU {
            return Err(format!(
                "its MTU of {} leaves less than the {IPV6_MIN_MTU} that IPv6 needs",
                node.mtu
            ));
        }
    }
    Ok(())
}
