//! What a Swarm's node needs of Docker's firewall, and what the operator's rules there mean for its ports.

mod rule_conflicts;

use selvedge_docker::firewall::{Rules, is_dockers};
use selvedge_firewall::{
    ChainRef, OwnLinks,
    cluster_traffic::{Traffic, conflicts},
};
use selvedge_model::{Family, Subnet};
use selvedge_netlink::nftables::Hook;

use crate::{containers::BRIDGE, heartbeat::FirewallConflict};

/// The rules of our chain. `device` is the overlay's.
pub fn wanted(device: &str) -> Vec<String> {
    let accept = |way, link| format!("{way} {link} -m conntrack --ctstate DNAT -j ACCEPT");
    vec![accept("-i", device), accept("-o", device), accept("-i", BRIDGE), accept("-o", BRIDGE)]
}

/// `bridge` and `overlay` are where tasks and nodes have their addresses.
pub fn find_conflicts(
    rules: &Rules,
    device: &'static str,
    bridge: Option<Subnet>,
    overlay: Option<Subnet>,
) -> Vec<FirewallConflict> {
    let paths = rule_conflicts::Paths { device, bridge, overlay };
    let for_all = |rule| FirewallConflict { protocol: None, ports: None, rule };
    let links = OwnLinks { overlay: device, workload_prefix: BRIDGE };
    let traffic = Traffic { family: Family::V4, workloads: None, is_only_this_nodes: false, links };
    let dropping = match conflicts(rules, traffic) {
        Ok(dropping) => dropping,
        Err(why) => return vec![for_all(format!("a firewall that cannot be evaluated: {why:#}"))],
    };
    // Docker's own nftables backend drops what goes to a container's port that it has not published itself.
    let drops_ours = |base: ChainRef<'_>| {
        base.table.name == "docker-bridges"
            || base.chain.base.is_some_and(|base| base.drops_by_default)
            || dropping.iter().any(|conflict| std::ptr::eq(conflict.path.base.chain, base.chain))
    };
    let mut found = Vec::new();
    for base in rules.base_chains(Family::V4, Hook::Forward) {
        // In Docker's FORWARD, our own chain accepts before the policy applies.
        if !(is_dockers(base.table) && base.name == "FORWARD") && drops_ours(base) {
            found.push(for_all(base.to_string()));
        } else {
            found.extend(rule_conflicts::find(base, &paths));
        }
    }
    found
}
