//! Withholds the addresses of removed workloads for as long as other nodes may still send those workloads' traffic there.
//!
//! Only the agent can tell when that has ended, so it [reviews](Workloads::review_quarantine) them before each allocation.

use std::{collections::HashSet, net::IpAddr, time::SystemTime};

use selvedge_model::Timestamp;
use serde::{Deserialize, Serialize};

use super::{NodeContext, Workloads};
use crate::Failure;

/// An IPv6 subnet never runs out, so it would keep its last resorts for ever. An IPv4 /24 never reaches this limit.
const MOST_LAST_RESORTS: usize = 512;

/// The addresses of one removed workload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quarantined {
    pub addresses: Vec<IpAddr>,
    /// When the workload was attached.
    pub created: Timestamp,
    pub removed: Timestamp,
    /// None until it is first reviewed.
    #[serde(skip)]
    verdict: Option<Verdict>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// No node sends the workload's traffic there.
    Release,
    /// The addresses may be given out if no others are free.
    LastResort,
    /// They must not be given out. The text says why, and what ends that.
    Hold(String),
}

/// The addresses and the time of creation, which tell apart the workloads that had one address in turn.
pub type QuarantineKey = (Vec<IpAddr>, Timestamp);

impl Quarantined {
    pub fn key(&self) -> QuarantineKey {
        (self.addresses.clone(), self.created)
    }

    /// For a workload that was removed just now.
    pub fn new(addresses: Vec<IpAddr>, created: Timestamp) -> Self {
        Self { addresses, created, removed: SystemTime::now().into(), verdict: None }
    }
}

impl Workloads {
    pub fn quarantined(&self) -> &[Quarantined] {
        &self.state.quarantine
    }

    /// Adds those of the addresses that the cluster lists for this node which are neither in use nor in quarantine, as
    /// after the loss of `workloads.json`. Returns them.
    pub fn quarantine_unknown(&mut self, listed: impl IntoIterator<Item = IpAddr>) -> Vec<IpAddr> {
        let mut known = self.quarantined_addresses(|_| true);
        known.extend(self.iter().flat_map(|(_, workload)| &workload.addresses));
        let unknown = Vec::from_iter(listed.into_iter().filter(|&address| known.insert(address)));
        for &address in &unknown {
            // The last owner is unknown, so it counts as older than anything.
            self.state.quarantine.push(Quarantined::new(vec![address], Timestamp::default()));
            self.storage.mark_changed();
        }
        unknown
    }

    pub fn review_quarantine(&mut self, mut judge: impl FnMut(&Quarantined) -> Verdict) {
        let quarantine = &mut self.state.quarantine;
        let (before, mut last_resorts) = (quarantine.len(), 0);
        for entry in quarantine.iter_mut().rev() {
            let verdict = judge(entry);
            last_resorts += usize::from(verdict == Verdict::LastResort);
            let is_surplus = verdict == Verdict::LastResort && last_resorts > MOST_LAST_RESORTS;
            entry.verdict = Some(if is_surplus { Verdict::Release } else { verdict });
        }
        quarantine.retain(|entry| entry.verdict != Some(Verdict::Release));
        if quarantine.len() < before {
            self.storage.mark_changed();
        }
    }

    pub(super) fn quarantined_addresses(&self, include: impl Fn(&Verdict) -> bool) -> HashSet<IpAddr> {
        let entries = self.quarantined().iter().filter(|entry| entry.verdict.as_ref().is_none_or(&include));
        entries.flat_map(|entry| &entry.addresses).copied().collect()
    }

    /// Call this when the addresses are given out.
    pub(super) fn end_quarantine(&mut self, addresses: &[IpAddr]) {
        self.state.quarantine.retain(|entry| !entry.addresses.iter().any(|own| addresses.contains(own)));
    }

    /// The error for a subnet of `size` addresses of which none can be given out.
    pub(super) fn why_exhausted(&self, size: u64, site: &NodeContext<'_>) -> Failure {
        let full = format!("all {size} addresses of this node's subnet {} are in use", site.subnets[0]);
        let reason = |entry: &Quarantined| match &entry.verdict {
            Some(Verdict::Hold(why)) => Some(why.clone()),
            Some(_) => None,
            None => Some("that workload was removed only just now; try again".into()),
        };
        match self.quarantined().iter().find_map(|entry| Some((entry.addresses.first()?, reason(entry)?))) {
            Some((address, why)) => Failure::NotReady(format!(
                "{full} or in quarantine. Other nodes may still send the traffic of its last owner to {address}: {why}"
            )),
            None => Failure::Refused(full),
        }
    }
}
