//! Finds the links that the programs belong on, and what else is on them.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use anyhow::{Context, Result, ensure};
use selvedge_netlink::route::{Address, Link, LinkKind, LinkLayer, Qdisc, Routing, TcHook};

use super::{
    Config,
    hooks::Hook,
    programs::{LinkTraits, Programs},
};
use crate::tunnel;

/// Documentation addresses, for which a host has only its default routes. Nothing is sent to them.
const ELSEWHERE: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)), IpAddr::V6(Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 1))];

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// A workload's own link, or a port of the bridge that has the node's backends. On the bridge itself, `br_netfilter`
    /// would have translated a packet before the programs saw it.
    Workload,
    /// It has the node's address, or leads to peers, or has a default route.
    Uplink,
}

/// A link with its qdiscs and programs.
pub struct TcLink {
    pub link: Link,
    qdiscs: Vec<Qdisc>,
    hooks: [Hook; 2],
}

pub fn read(routing: &mut Routing) -> Result<Vec<TcLink>> {
    let mut qdiscs = HashMap::<_, Vec<_>>::new();
    for (index, qdisc) in routing.qdiscs().context("cannot read the qdiscs")? {
        qdiscs.entry(index).or_default().push(qdisc);
    }
    let mut links = Vec::new();
    for link in routing.links()? {
        let (index, qdiscs) = (link.index, qdiscs.remove(&link.index).unwrap_or_default());
        match TcHook::BOTH.map(|side| Hook::read(routing, index, side, &qdiscs)) {
            [Ok(ingress), Ok(egress)] => links.push(TcLink { link, qdiscs, hooks: [ingress, egress] }),
            [Err(error), _] | [_, Err(error)] if routing.link_at(index).is_ok() => {
                return Err(error.context(format!("cannot read the programs on {}", link.name)));
            }
            // The link has just been deleted.
            _ => {}
        }
    }
    Ok(links)
}

/// The bridge on which another program keeps this node's backends, if there is one.
pub fn bridge(addresses: &[Address], config: &Config) -> Option<u32> {
    let is_attached = |own: &&Address| config.attached.iter().any(|net| net.contains(own.net.addr()));
    addresses.iter().find(is_attached).map(|own| own.link)
}

/// The role of each link that has one, by its index.
pub fn roles(
    routing: &mut Routing,
    links: &[TcLink],
    addresses: &[Address],
    bridge: Option<u32>,
    config: &Config,
) -> HashMap<u32, Role> {
    let of_node = addresses.iter().filter(|own| own.net.addr() == config.address).map(|own| own.link);
    let far_ends = config.peers.iter().chain(&ELSEWHERE);
    let outward = far_ends.filter_map(|&address| routing.route_to(address).ok()?.next_hop.link());
    let uplinks: HashSet<_> = of_node.chain(outward).collect();
    let role = |link: &Link| match link.kind {
        LinkKind::Veth if link.name.starts_with(config.workload_links) => Some(Role::Workload),
        _ if link.name == "lo" || tunnel::is_ours(&link.name) => None,
        _ if uplinks.contains(&link.index) => Some(Role::Uplink),
        LinkKind::Veth if bridge.is_some() && link.bridge == bridge => Some(Role::Workload),
        _ => None,
    };
    links.iter().filter_map(|TcLink { link, .. }| Some((link.index, role(link)?))).collect()
}

impl TcLink {
    /// Whether the programs need a new qdisc here, which a kernel without tcx does.
    pub fn lacks_hooks(&self) -> bool {
        !self.hooks.iter().any(Hook::exists)
    }

    pub fn is_outdated(&self) -> bool {
        self.hooks.iter().any(Hook::is_outdated)
    }

    /// How many of the two programs are not attached.
    pub fn missing(&self, programs: &Programs) -> usize {
        self.hooks.iter().filter(|hook| !hook.has(programs.on(hook.side))).count()
    }

    /// Whether anything besides our programs acts on the link's packets.
    pub fn is_shaped_or_filtered(&self, programs: &Programs) -> bool {
        self.qdiscs.contains(&Qdisc::Queue)
            || self.hooks.iter().any(|hook| hook.has_others(programs.on(hook.side)))
    }

    pub fn traits(&self, role: Role, programs: &Programs) -> LinkTraits {
        let is_veth_to_workload = role == Role::Workload && self.link.peer_namespace.is_some();
        LinkTraits {
            is_ethernet: self.link.layer == LinkLayer::Ethernet,
            is_local: role != Role::Uplink,
            may_skip_queue: is_veth_to_workload
                && counts_skipped_packets()
                && !self.is_shaped_or_filtered(programs),
        }
    }

    pub fn attach(&mut self, routing: &mut Routing, programs: &Programs) -> Result<()> {
        let index = self.link.index;
        ensure!(self.link.layer != LinkLayer::Other, "its link layer is neither Ethernet nor bare IP");
        if self.lacks_hooks() {
            routing
                .add_clsact(index)
                .context("cannot add a clsact qdisc, which takes CONFIG_NET_SCH_INGRESS")?;
            self.qdiscs.push(Qdisc::Clsact);
            for hook in &mut self.hooks {
                *hook = Hook::read(routing, index, hook.side, &self.qdiscs)?;
            }
        }
        ensure!(
            self.hooks.iter().all(Hook::exists),
            "it has an ingress qdisc, so this kernel cannot attach a program to its egress"
        );
        self.hooks.iter_mut().rev().try_for_each(|hook| hook.attach(routing, programs.on(hook.side)))
    }

    pub fn detach(&mut self, routing: &mut Routing) -> Result<()> {
        let [ingress, egress] = TcHook::BOTH.map(|side| self.detach_from(routing, side));
        if ingress? | egress? { self.remove_unused_qdisc(routing) } else { Ok(()) }
    }

    /// Removes the program of any agent from one hook, and returns whether there was one.
    pub fn detach_from(&mut self, routing: &mut Routing, side: TcHook) -> Result<bool> {
        self.hooks[side as usize].detach(routing).with_context(|| format!("on {}", self.link.name))
    }

    pub fn remove_unused_qdisc(&self, routing: &mut Routing) -> Result<()> {
        // With tcx, the qdisc is never ours.
        let is_used = self.hooks.iter().any(|hook| hook.has_tcx() || hook.has_other_filters());
        if !is_used && self.qdiscs.contains(&Qdisc::Clsact) {
            routing.delete_clsact(self.link.index).context("cannot delete a qdisc")?;
        }
        Ok(())
    }
}

/// Before Linux 6.7, a packet that is handed straight to a veth's peer is missing from the workload's counters, which
/// are what the kubelet and `docker stats` report.
fn counts_skipped_packets() -> bool {
    crate::version::is_at_least((6, 7))
}
