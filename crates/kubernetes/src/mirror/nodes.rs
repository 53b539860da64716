//! The nodes, and the network that follows from them.

use ipnet::IpNet;
use selvedge_model::{
    Change, Charge, Family, Network, NodeName, Problem, Subject, Subnet, Vxlan, overlap, unspecified,
};

use super::{DERIVED, Mirror, Mirrored, put};
use crate::objects::{ANNOTATION, Announcement, Kind, Name, Node, NodeDigest, ServiceRange};

impl Mirrored for Node {
    fn mirror(into: &mut Mirror, name: Name, digest: Option<NodeDigest>) -> bool {
        let changed = put(&mut into.nodes, name.clone(), digest);
        if changed {
            into.is_unsettled = true;
            into.translate_node(name);
        }
        changed
    }
}

impl Mirrored for ServiceRange {
    fn mirror(into: &mut Mirror, name: Name, digest: Option<Vec<Subnet>>) -> bool {
        let changed = put(&mut into.ranges, name, digest);
        into.is_unsettled |= changed;
        changed
    }
}

impl Mirror {
    pub fn own_node(&self) -> Option<&NodeDigest> {
        self.nodes.get(self.settings.node.as_str())
    }

    /// What this node has to say of itself. None if no interface has its address.
    pub fn own_announcement(&self) -> Option<Announcement> {
        let address = self.settings.address.or(self.own_node()?.addresses.first().copied())?;
        let interface = self.interfaces.iter().find(|interface| interface.net.addr() == address)?;
        let direct = self.settings.direct_routing.then(|| interface.net.trunc());
        Some(Announcement {
            vxlan: self.settings.vxlan,
            mtu: interface.mtu,
            address: self.settings.address,
            direct,
        })
    }

    /// What [`take`](Self::take) would give of the network and the nodes.
    pub fn preview(&self) -> Vec<Change> {
        let of_nodes = |change: &&Change| matches!(change, Change::Network(_) | Change::Node(..));
        self.pending.values().filter(of_nodes).cloned().collect()
    }

    pub(super) fn settle_nodes(&mut self) {
        self.translate_node(self.settings.node.as_str().into());
        let all = self.ranges.values().flatten().map(|range| range.net()).collect();
        let (mut services, mut warnings) = (Vec::new(), Vec::new());
        for range in IpNet::aggregate(&all) {
            match self.hidden_by(range) {
                None => services.push(range.into()),
                Some(what) => warnings.push(format!(
                    "the service range {range} overlaps {what}, so its unused addresses are not refused"
                )),
            }
        }
        self.warn("service ranges", (!warnings.is_empty()).then(|| warnings.join("; ")));
        let network = Network {
            workloads: self.settings.workloads.clone(),
            services,
            vxlan: self.settings.vxlan,
            charge: if self.settings.services_only { Charge::Services } else { Charge::Shared },
        };
        self.pending.insert((DERIVED, "network".into()), Change::Network(Some(network)));
    }

    /// Something that would be cut off if all of `range` were taken for services. kube-proxy matches single
    /// addresses, so a cluster can have run like that for years.
    fn hidden_by(&self, range: IpNet) -> Option<String> {
        // Single addresses are left out: IPVS has one on the node for every service.
        let networks = self.interfaces.iter().map(|own| own.net.trunc());
        let mut own = networks.filter(|own| own.prefix_len() < own.max_prefix_len());
        let mut given = self.settings.workloads.iter();
        let has_part = |node: &NodeDigest| {
            node.addresses.iter().any(|address| range.contains(address))
                || node.subnets.iter().any(|subnet| overlap(&subnet.net(), &range))
        };
        (own.find(|own| overlap(own, &range)).map(|own| format!("this node's network {own}")))
            .or_else(|| {
                given.find(|it| overlap(&it.net(), &range)).map(|it| format!("the workload range {it}"))
            })
            .or_else(|| {
                let name =
                    self.nodes.iter().filter(|(_, node)| has_part(node)).map(|(name, _)| name).min()?;
                Some(format!("the addresses of node {name:?}"))
            })
    }

    fn translate_node(&mut self, name: Name) {
        let (model_name, digest) = (NodeName::new(name.clone()), self.nodes.get(&name));
        let is_own = model_name == self.settings.node;
        let subject = || Subject::Node(model_name.clone());
        let mut problems = Vec::new();
        let announcement = match digest.and_then(|digest| digest.announcement.clone()) {
            _ if is_own => self.own_announcement(),
            Some(Err(why)) => {
                problems.push(Problem::warning(
                    subject(),
                    format!("its annotation {ANNOTATION} is ignored: {why}"),
                ));
                None
            }
            other => other.and_then(Result::ok),
        };
        let mut node = digest.map(|digest| digest.node(announcement));
        let mut fail = |why: String| problems.push(Problem::error(subject(), why));
        match (&mut node, announcement) {
            (None, _) if is_own => fail("the cluster has no Node of this name; see --node-name".into()),
            _ if self.settings.services_only => {}
            (Some(own), None) if is_own => {
                fail(match self.settings.address.unwrap_or(own.address) {
                    none if none.is_unspecified() => "its Node has no InternalIP; see --address".into(),
                    address => format!("no interface of this node has the address {address}; see --address"),
                });
                own.address = unspecified(Family::of(own.address));
            }
            (Some(peer), Some(Announcement { vxlan, .. })) if vxlan != self.settings.vxlan => {
                let (Vxlan { port, vni }, own) = (vxlan, self.settings.vxlan);
                fail(format!(
                    "its overlay has port {port} and VNI {vni}, and this node's {} and {}",
                    own.port, own.vni
                ));
                peer.awaited = true;
            }
            _ => {}
        }
        let key = (Node::PLURAL, name);
        self.set_problems(key.clone(), problems);
        self.pending.insert(key, Change::Node(model_name, node));
    }
}
