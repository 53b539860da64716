//! Decides when the address of a removed pod may be given out again.
//!
//! Kubernetes does not say what other nodes' kernels hold. So an address is withheld while an EndpointSlice lists it, or
//! may list it for all that this node knows. After that, a former backend's address is a last resort for an hour, which
//! gives a node that lags time to catch up. While the cluster has a network policy, every pod counts as a former backend,
//! because a node that lags would give the next owner of its address its rights.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    time::{Duration, Instant, SystemTime},
};

use selvedge_model::{Change, Cluster, NodeName, Timestamp};
use selvedge_workloads::{QuarantineKey, Quarantined, Verdict, Workloads};

const COOLDOWN: Duration = Duration::from_secs(3600);

pub struct Quarantine {
    node: NodeName,
    /// A pod from before this time may have been a backend without this agent's knowledge.
    started: Timestamp,
    /// Since when the API server has been unreachable.
    stale_since: Option<Timestamp>,
    /// This node's addresses that were listed for their present or last owner, and are not yet in `unlisted_since`.
    backends: HashSet<IpAddr>,
    /// When the API server was first known not to list a quarantined address.
    unlisted_since: HashMap<QuarantineKey, Instant>,
}

impl Quarantine {
    pub fn new(node: NodeName) -> Self {
        let (stale_since, backends, unlisted_since) = Default::default();
        Self { node, started: SystemTime::now().into(), stale_since, backends, unlisted_since }
    }

    pub fn note_change(&mut self, change: &Change) {
        if let Change::Group(_, Some(group)) = change {
            let own = group.backends.iter().filter(|backend| backend.node.as_ref() == Some(&self.node));
            self.backends.extend(own.map(|backend| backend.address));
        }
    }

    pub fn set_stale(&mut self, is_stale: bool) {
        self.stale_since = is_stale.then(|| self.stale_since.unwrap_or_else(|| SystemTime::now().into()));
    }

    pub fn review(&mut self, workloads: &mut Workloads, cluster: &Cluster) {
        let Some(node) = cluster.node(&self.node) else { return };
        let is_own = |address: &IpAddr| node.subnets.iter().any(|subnet| subnet.contains(*address));
        // The model also has this node's own workloads as backends. Only those have names.
        let endpoints = cluster.backends().filter(|backend| backend.name.is_none());
        let listed: HashSet<_> = endpoints.map(|backend| backend.address).filter(is_own).collect();
        self.backends.extend(&listed);
        workloads.quarantine_unknown(listed.iter().copied());
        let has_policy = cluster.policy().has_policies();
        workloads.review_quarantine(|entry| self.judge(entry, &listed, has_policy));

        let quarantined: HashSet<_> =
            workloads.quarantined().iter().flat_map(|entry| &entry.addresses).collect();
        let in_use: HashSet<_> = workloads.iter().flat_map(|(_, workload)| &workload.addresses).collect();
        let keys: HashSet<_> = workloads.quarantined().iter().map(Quarantined::key).collect();
        self.unlisted_since.retain(|key, _| keys.contains(key));
        self.backends.retain(|address| quarantined.contains(address) || in_use.contains(address));
    }

    fn judge(&mut self, entry: &Quarantined, listed: &HashSet<IpAddr>, has_policy: bool) -> Verdict {
        let key = entry.key();
        if entry.addresses.iter().any(|address| listed.contains(address)) {
            self.unlisted_since.remove(&key);
            return Verdict::Hold("an EndpointSlice still lists it".into());
        }
        if let Some(since) = self.unlisted_since.get(&key) {
            return if since.elapsed() < COOLDOWN { Verdict::LastResort } else { Verdict::Release };
        }
        let was_backend = has_policy
            || entry.created <= self.started
            || entry.addresses.iter().any(|address| self.backends.contains(address));
        match self.stale_since {
            Some(since) if was_backend || (entry.created..=entry.removed).contains(&since) => {
                Verdict::Hold("the API server cannot be asked whether an EndpointSlice lists it".into())
            }
            // It can be listed only if the outage was noticed late, or if the kubelet still reaches the API server.
            Some(_) => Verdict::LastResort,
            None if was_backend => {
                self.unlisted_since.insert(key, Instant::now());
                self.backends.retain(|address| !entry.addresses.contains(address));
                Verdict::LastResort
            }
            None => Verdict::Release,
        }
    }
}
