//! Translates Nodes and ServiceCIDRs into the model's nodes and network.

use ipnet::IpNet;
use selvedge_model::{
    Capabilities, Change, Family, Network, NodeName, Problem, Subject, Subnet, Vxlan, overlap, unspecified,
};

use super::{DERIVED, Mirror, Mirrored, put};
use crate::objects::{ANNOTATION, Kind, Name, Node, NodeInfo, OverlayAnnotation, Pod, ServiceCidr};
use crate::settings::PolicyMode;

impl Mirrored for Node {
    fn mirror(into: &mut Mirror, name: Name, info: Option<NodeInfo>) -> bool {
        let changed = put(&mut into.nodes, name.clone(), info);
        if changed {
            into.is_dirty = true;
            if into.names.contains_key(Pod::PLURAL) {
                into.translate_node_endpoint(name.clone());
            }
            into.translate_node(name);
        }
        changed
    }
}

impl Mirrored for ServiceCidr {
    fn mirror(into: &mut Mirror, name: Name, info: Option<Vec<Subnet>>) -> bool {
        let changed = put(&mut into.ranges, name, info);
        into.is_dirty |= changed;
        changed
    }
}

impl Mirror {
    pub fn own_node(&self) -> Option<&NodeInfo> {
        self.nodes.get(self.settings.node.as_str())
    }

    /// The changes to the network and the nodes that [`take`](Self::take) would return.
    pub fn preview(&self) -> Vec<Change> {
        let is_network_or_node = |change: &&Change| matches!(change, Change::Network(_) | Change::Node(..));
        self.pending.values().filter(is_network_or_node).cloned().collect()
    }

    pub(super) fn recompute_network(&mut self) {
        self.translate_node(self.settings.node.as_str().into());
        let all = self.ranges.values().flatten().map(|range| range.net()).collect();
        let mut services = Vec::new();
        let mut warnings = Vec::new();
        for range in IpNet::aggregate(&all) {
            match self.overlap_with(range) {
                None => services.push(range.into()),
                Some(overlapped) => warnings.push(format!(
                    "the service range {range} overlaps {overlapped}, so its unused addresses are not refused"
                )),
            }
        }
        self.warn("service ranges", (!warnings.is_empty()).then(|| warnings.join("; ")));
        let network = Network {
            workloads: self.settings.workloads.clone(),
            services,
            vxlan: self.settings.vxlan,
            capabilities: Capabilities {
                overlay: !self.settings.services_only,
                overlay_is_optional: !self.settings.services_only,
                coexists_with_pod_network: !self.settings.services_only,
                relays_to_local_ports: !self.settings.services_only,
                enlarges_conntrack: true,
                encrypts: self.settings.encrypts,
                policy_only_logs: self.settings.policy == PolicyMode::LogOnly,
                ..Capabilities::NONE
            },
        };
        self.pending.insert((DERIVED, "network".into()), Change::Network(Some(network)));
    }

    /// Describes a network or address that would become unreachable if all of `range` were reserved for services.
    /// kube-proxy matches only individual ClusterIPs, so a cluster can have had such an overlap for years without harm.
    fn overlap_with(&self, range: IpNet) -> Option<String> {
        // Host addresses (/32 and /128) are ignored, because kube-proxy in IPVS mode adds one to the node for every
        // Service.
        let networks = self.interfaces.iter().map(|own| own.net.trunc());
        let mut own = networks.filter(|own| own.prefix_len() < own.max_prefix_len());
        let mut configured = self.settings.workloads.iter();
        let overlaps_range = |node: &NodeInfo| {
            node.addresses.iter().any(|address| range.contains(address))
                || node.subnets.iter().any(|subnet| overlap(&subnet.net(), &range))
        };
        (own.find(|own| overlap(own, &range)).map(|own| format!("this node's network {own}")))
            .or_else(|| {
                configured
                    .find(|workloads| overlap(&workloads.net(), &range))
                    .map(|workloads| format!("the workload range {workloads}"))
            })
            .or_else(|| {
                let name =
                    self.nodes.iter().filter(|(_, node)| overlaps_range(node)).map(|(name, _)| name).min()?;
                Some(format!("the addresses of node {name:?}"))
            })
    }

    fn translate_node(&mut self, name: Name) {
        let model_name = NodeName::new(name.clone());
        let is_own = model_name == self.settings.node;
        let underlay_error = is_own.then(|| self.refresh_underlay().err()).flatten();
        let info = self.nodes.get(&name);
        let subject = || Subject::Node(model_name.clone());
        let mut problems = Vec::new();
        let overlay = match info.and_then(|info| info.overlay.clone()) {
            _ if is_own => self.own_overlay(),
            Some(Err(reason)) => {
                problems.push(Problem::warning(
                    subject(),
                    format!("its annotation {ANNOTATION} is ignored: {reason}"),
                ));
                None
            }
            other => other.and_then(Result::ok),
        };
        let mut node = info.map(|info| info.node(overlay));
        let mut fail = |reason: String| problems.push(Problem::error(subject(), reason));
        if let Some(error) = underlay_error.filter(|_| node.is_none() || !self.settings.services_only) {
            fail(error.to_string());
        }
        match (&mut node, overlay) {
            _ if self.settings.services_only => {}
            (Some(own), None) if is_own => own.address = unspecified(Family::of(own.address)),
            (Some(own), Some(_)) if is_own => {
                own.routers = self.interfaces.iter().filter_map(|interface| interface.router).collect();
            }
            (Some(peer), Some(OverlayAnnotation { vxlan, .. })) if vxlan != self.settings.vxlan => {
                let (Vxlan { port, vni }, own) = (vxlan, self.settings.vxlan);
                fail(format!(
                    "its overlay has port {port} and VNI {vni}, and this node's {} and {}",
                    own.port, own.vni
                ));
                peer.overlay_pending = true;
            }
            _ => {}
        }
        let key = (Node::PLURAL, name);
        self.set_problems(key.clone(), problems);
        self.pending.insert(key, Change::Node(model_name, node));
    }
}
