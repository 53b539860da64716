//! Names the mistakes in a cluster's addressing whose symptoms look like a firewall's.

use std::{collections::BTreeMap, net::IpAddr};

use selvedge_model::{NodeName, Problem, Subject, overlap, words::some};
use selvedge_netlink::route::Routing;
use selvedge_plan::{Delta, Plan};

use super::{Interface, interfaces};

#[derive(Default)]
pub struct Warnings {
    /// None when they have to be read again.
    interfaces: Option<Vec<Interface>>,
    pub problems: Vec<Problem>,
    /// Whether a peer has this node's address. Packets for it then come back here, as if a firewall dropped only replies.
    pub has_twin: bool,
}

impl Warnings {
    pub fn invalidate(&mut self) {
        self.interfaces = None;
    }

    pub fn update(&mut self, node: &NodeName, plan: &Plan, delta: &Delta) {
        if self.interfaces.is_some() && !delta.local && delta.peers.is_empty() {
            return;
        }
        // If a link vanishes while they are read, an event follows.
        let read = || interfaces(&mut Routing::open().ok()?, None).ok();
        let interfaces = self.interfaces.get_or_insert_with(|| read().unwrap_or_default());
        (self.problems, self.has_twin) = (Vec::new(), false);
        let Some(config) = plan.local.as_ref().and_then(|local| local.overlay.as_ref()) else { return };

        let uplinks = interfaces.iter().filter(|own| own.is_main || own.net.addr() == config.address);
        for network in uplinks.map(|own| own.net.trunc()) {
            if let Some(range) = plan.workloads().filter(|range| overlap(&range.net(), &network)).min() {
                let message = format!(
                    "the workload range {range} overlaps its network {network}, so it cannot reach the machines whose addresses are in both; give the cluster another range"
                );
                self.problems.push(Problem::warning(Subject::Node(node.clone()), message));
            }
        }

        let mut owners = BTreeMap::<IpAddr, Vec<_>>::from([(config.address, vec![node])]);
        for (name, peer) in plan.peers.iter().filter(|(_, peer)| !peer.address.is_unspecified()) {
            owners.entry(peer.address).or_default().push(name);
        }
        for (address, mut names) in owners.into_iter().filter(|(_, names)| names.len() > 1) {
            names.sort();
            let quoted = Vec::from_iter(names.iter().map(|name| format!("{:?}", name.as_str())));
            let message = format!(
                "nodes {} have the same address {address}, so only one of them can be reached; delete a node that is gone, or give each its own with the kubelet's --node-ip or the agent's --address",
                some(&quoted)
            );
            let is_own = address == config.address;
            let subject = Subject::Node(names[usize::from(names[0] == node)].clone());
            self.problems.push(if is_own {
                Problem::error(subject, message)
            } else {
                Problem::warning(subject, message)
            });
            self.has_twin |= is_own;
        }
    }
}
