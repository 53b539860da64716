//! This node's place in the overlay, and its way to each other node.

use std::net::IpAddr;

use selvedge_model::{Cluster, Family, Network, Node, NodeName, Subnet};

/// The least MTU that IPv6 works with.
const IPV6_MIN_MTU: u32 = 1280;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Local {
    pub network: Network,
    /// One for each family of the network, in its order.
    pub subnets: Vec<Subnet>,
    /// On the underlay.
    pub address: IpAddr,
    /// Of the overlay, and so of the workloads.
    pub mtu: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub subnets: Vec<Subnet>,
    /// On the underlay.
    pub address: IpAddr,
    /// Whether packets of the underlay's family go there unencapsulated.
    pub direct: bool,
    /// The peer's overlay MTU, if it is less than this node's.
    pub mtu: Option<u32>,
}

pub(crate) fn local(cluster: &Cluster, name: &NodeName) -> Result<Local, String> {
    let network = cluster.network().ok_or("the cluster's settings are not known yet")?;
    let node = cluster.node(name).ok_or("it is not a member of the cluster")?;
    check(cluster, network, name, node)?;
    Ok(Local {
        network: network.clone(),
        subnets: node.subnets.clone(),
        address: node.address,
        mtu: mtu(node),
    })
}

/// The way to `node` from `me`, or why there is none.
pub(crate) fn peer(
    cluster: &Cluster,
    network: &Network,
    me: &Node,
    name: &NodeName,
    node: &Node,
) -> Result<Peer, String> {
    check(cluster, network, name, node)?;
    if Family::of(node.address) != Family::of(me.address) {
        return Err(format!("its address {} cannot be reached from {}", node.address, me.address));
    }
    Ok(Peer {
        subnets: node.subnets.clone(),
        address: node.address,
        direct: me.is_direct_to(node),
        mtu: Some(mtu(node)).filter(|&theirs| theirs < mtu(me)),
    })
}

/// What the underlay leaves after the outer IP, UDP, VXLAN and inner Ethernet headers.
fn mtu(node: &Node) -> u32 {
    let outer_ip = if node.address.is_ipv4() { 20 } else { 40 };
    node.mtu.min(65_535).saturating_sub(outer_ip + 8 + 8 + 14)
}

fn check(cluster: &Cluster, network: &Network, name: &NodeName, node: &Node) -> Result<(), String> {
    if node.subnets.len() != network.workloads.len() {
        return Err("it does not have one subnet for each family of the cluster".into());
    }
    for (&subnet, range) in node.subnets.iter().zip(&network.workloads) {
        if !range.net().contains(&subnet.net()) {
            return Err(format!("its subnet {subnet} is outside the workload range {range}"));
        }
        if let Some(owner) = cluster.subnet_owner(subnet).filter(|&owner| owner != name) {
            return Err(format!("its subnet {subnet} belongs to node {:?}", owner.as_str()));
        }
        if subnet.family() == Family::V6 && mtu(node) < IPV6_MIN_MTU {
            return Err(format!(
                "its MTU of {} leaves less than the {IPV6_MIN_MTU} that IPv6 needs",
                node.mtu
            ));
        }
    }
    Ok(())
}
