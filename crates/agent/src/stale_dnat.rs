//! Deletes the DNAT rules that an earlier network left for addresses which are now Selvedge's.
//!
//! A runtime removes an old pod through Selvedge's plugin, so portmap is never told, and the pod's host port would
//! lead to the next owner of its address.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
};

use anyhow::Result;
use selvedge_firewall::{
    kube_proxy,
    nat::{NatChain, NatRule},
};
use selvedge_model::{WorkloadId, words::counted};
use selvedge_plan::Local;
use selvedge_workloads::Workloads;

/// portmap's tables and chains, for its iptables backend and for its nftables backend.
const PORTMAP: [(&str, &str); 3] =
    [("nat", "CNI-HOSTPORT-DNAT"), ("cni_hostport", "hostports"), ("cni_hostport", "hostip_hostports")];

#[derive(Default)]
pub struct StaleDnat {
    has_started: bool,
    /// Where portmap's rules lead. None until our first workload is attached, because until then the previous
    /// network may add rules.
    targets: Option<HashSet<IpAddr>>,
    pub error: Option<String>,
}

impl StaleDnat {
    /// Call this before a runtime is told that the `changed` workloads are attached.
    pub fn refresh(&mut self, local: &Local, workloads: &Workloads, changed: &BTreeSet<WorkloadId>) {
        let mut addresses =
            changed.iter().filter_map(|id| workloads.get(id)).flat_map(|workload| &workload.addresses);
        let is_hit =
            addresses.any(|address| self.targets.as_ref().is_none_or(|targets| targets.contains(address)));
        if self.has_started && !is_hit && (self.error.is_none() || changed.is_empty()) {
            return;
        }
        let is_first = !std::mem::replace(&mut self.has_started, true);
        let cleared = clear_portmap(workloads).and_then(|targets| {
            self.targets = (!is_first).then_some(targets);
            if local.network.capabilities.allocates_addresses { clear_kube_proxy(local) } else { Ok(()) }
        });
        self.error = cleared
            .err()
            .map(|error| format!("cannot delete the rules that an earlier network left: {error:#}"));
    }
}

/// Returns the addresses that the remaining rules lead to.
fn clear_portmap(workloads: &Workloads) -> Result<HashSet<IpAddr>> {
    let owners: HashMap<_, _> = workloads
        .iter()
        .flat_map(|(id, workload)| workload.addresses.iter().map(move |&address| (address, id)))
        .collect();
    // portmap names the container in a comment. It may be one of ours, if it is chained after our plugin.
    let is_stale = |rule: &NatRule| {
        let owner = rule.dnat_to.and_then(|address| owners.get(&address));
        owner.is_some_and(|id| !rule.comments.contains(id.container_id()))
    };
    let mut targets = HashSet::new();
    for (table, chain) in PORTMAP {
        for chain in NatChain::find(table, chain, true)? {
            targets.extend(chain.rules.iter().filter(|rule| !is_stale(rule)).filter_map(|rule| rule.dnat_to));
            log(chain.delete(is_stale)?, "portmap");
        }
    }
    Ok(targets)
}

/// Where Selvedge allocates the addresses, no rule of kube-proxy's is meant for one of them. The node may have run
/// kube-proxy in a cluster with the same range.
fn clear_kube_proxy(local: &Local) -> Result<()> {
    log(
        kube_proxy::remove_dnat_to(|address| local.workloads.iter().any(|range| range.contains(address)))?,
        "kube-proxy",
    );
    Ok(())
}

fn log(count: usize, program: &str) {
    if count > 0 {
        tracing::info!(
            "deleted {} that {program} left for addresses of workloads",
            counted(count, "DNAT rule")
        );
    }
}
