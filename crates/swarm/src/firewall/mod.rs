//! The rules that a Swarm node needs in Docker's firewall, and the operator's rules that conflict with its published
//! ports.

mod rule_conflicts;

use selvedge_dataplane::tunnel::Lane;
use selvedge_docker::firewall::{NFTABLES_TABLE, Rules, is_dockers};
use selvedge_firewall::{
    ChainRef, OwnLinks,
    cluster_traffic::{Traffic, conflicts},
};
use selvedge_model::{Family, Subnet};
use selvedge_netlink::nftables::Hook;

use crate::{containers::BRIDGE, heartbeat::FirewallConflict};

/// Returns the rules for Selvedge's chain in Docker's firewall.
pub fn wanted() -> Vec<String> {
    let accept = |link| {
        ["-i", "-o"].map(|direction| format!("{direction} {link} -m conntrack --ctstate DNAT -j ACCEPT"))
    };
    Lane::BOTH.map(Lane::name).into_iter().chain([BRIDGE]).flat_map(accept).collect()
}

/// `bridge` is the subnet of the tasks' addresses, and `overlay` is the range of the nodes' overlay addresses.
pub fn find_conflicts(
    rules: &Rules,
    device: &'static str,
    bridge: Option<Subnet>,
    overlay: Option<Subnet>,
) -> Vec<FirewallConflict> {
    let paths = rule_conflicts::Paths { device, bridge, overlay };
    let for_all_ports = |rule| FirewallConflict { protocol: None, ports: None, rule };
    let links = OwnLinks { overlay: device, workload_prefix: BRIDGE };
    let traffic = Traffic { family: Family::V4, workloads: None, is_only_this_nodes: false, links };
    let dropping = match conflicts(rules, traffic) {
        Ok(dropping) => dropping,
        Err(error) => return vec![for_all_ports(format!("a firewall that cannot be evaluated: {error:#}"))],
    };
    // Docker's nftables backend drops packets to any container port that Docker has not published itself.
    let drops_ours = |base: ChainRef<'_>| {
        base.table.name == NFTABLES_TABLE
            || base.chain.base.is_some_and(|base| base.drops_by_default)
            || dropping.iter().any(|conflict| std::ptr::eq(conflict.path.base.chain, base.chain))
    };
    let mut found = Vec::new();
    for base in rules.base_chains(Family::V4, Hook::Forward) {
        // In Docker's FORWARD, our own chain accepts before the policy applies.
        if !(is_dockers(base.table) && base.name == "FORWARD") && drops_ours(base) {
            found.push(for_all_ports(base.to_string()));
        } else {
            found.extend(rule_conflicts::find(base, &paths));
        }
    }
    found
}
