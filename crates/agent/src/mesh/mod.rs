//! The agent's part in `selvedge mesh`: an HTTP endpoint at the node's gateways, which measures this node's paths on request.
//! It also serves `selvedge flows --cluster`.

mod measure;
mod server;

use std::{collections::BTreeMap, mem::replace, net::IpAddr};

use selvedge_api::mesh::{Member, Members};
use selvedge_model::NodeName;
use selvedge_plan::{Delta, OverlayConfig, Peer, Plan};
use tokio::{runtime::Handle, sync::watch, task::AbortHandle};

use self::server::Server;
use crate::flows::Collector;

pub struct Endpoint {
    node: NodeName,
    /// A copy of the plan's overlay, so that no request has to wait for the agent's loop. None without an overlay.
    members: watch::Sender<Option<Members>>,
    server: Server,
    runtime: Handle,
    /// The task that listens at each gateway.
    listening: BTreeMap<IpAddr, AbortHandle>,
}

impl Endpoint {
    /// Requests are served on the caller's Tokio runtime.
    pub fn new(node: NodeName, flows: Collector) -> Self {
        let members = watch::Sender::new(None);
        let server = Server::new(members.subscribe(), flows);
        Self { node, members, server, runtime: Handle::current(), listening: BTreeMap::new() }
    }

    pub fn members(&self) -> Option<Members> {
        self.members.borrow().clone()
    }

    pub fn update(&mut self, plan: &Plan, delta: &Delta, is_stale: bool) {
        let overlay = plan.local.as_ref().and_then(|local| local.overlay.as_ref());
        if delta.local {
            self.members.send_replace(overlay.map(|overlay| all_members(&self.node, overlay, plan)));
            let subnets = overlay.iter().flat_map(|overlay| &overlay.subnets);
            self.listen(&Vec::from_iter(subnets.map(|subnet| subnet.gateway())));
        } else if let Some(overlay) = overlay.filter(|_| !delta.peers.is_empty()) {
            self.members.send_modify(|members| {
                let Some(Members { peers, .. }) = members else { return };
                for node in &delta.peers {
                    match plan.peers.get(node) {
                        Some(peer) => peers.insert(node.clone(), member(peer, overlay)),
                        None => peers.remove(node),
                    };
                }
            });
        }
        self.members.send_if_modified(|members| {
            members.as_mut().is_some_and(|members| replace(&mut members.is_stale, is_stale) != is_stale)
        });
    }

    fn listen(&mut self, gateways: &[IpAddr]) {
        for (_, task) in self.listening.extract_if(.., |address, _| !gateways.contains(address)) {
            task.abort();
        }
        for &address in gateways {
            let start = || self.runtime.spawn(self.server.clone().serve(address)).abort_handle();
            self.listening.entry(address).or_insert_with(start);
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.listen(&[]);
    }
}

fn all_members(node: &NodeName, overlay: &OverlayConfig, plan: &Plan) -> Members {
    Members {
        node: node.clone(),
        own: Member {
            gateways: overlay.subnets.iter().map(|subnet| subnet.gateway()).collect(),
            subnets: overlay.subnets.to_vec(),
            mtu: overlay.mtu,
            key: None,
        },
        peers: plan.peers.iter().map(|(node, peer)| (node.clone(), member(peer, overlay))).collect(),
        unchecked: Vec::new(),
        is_stale: false,
    }
}

fn member(peer: &Peer, overlay: &OverlayConfig) -> Member {
    let reachable = peer
        .subnets
        .iter()
        .filter(|subnet| !peer.overlay_pending && overlay.subnet(subnet.family()).is_some());
    Member {
        gateways: reachable.map(|subnet| subnet.gateway()).collect(),
        subnets: peer.subnets.to_vec(),
        mtu: peer.mtu.unwrap_or(overlay.mtu),
        key: peer.key_in_use(),
    }
}
