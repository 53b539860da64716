//! Withholds a removed workload's addresses from reuse while other nodes may still send its traffic to them.
//!
//! Only the agent knows when that risk has ended, so it [reviews](Workloads::review_quarantine) the quarantine before
//! each allocation.

use std::{collections::HashSet, net::IpAddr, ops::Not, time::SystemTime};

use selvedge_model::{NetworkName, Timestamp, WorkloadId};
use serde::{Deserialize, Serialize};

use super::{Entry, NodeContext, Workloads};
use crate::Failure;

/// The limit on entries with [`Verdict::LastResort`]. An IPv6 subnet never runs out, so they would otherwise accumulate
/// forever. An IPv4 /24 never reaches this limit.
const MAX_LAST_RESORTS: usize = 512;

/// The addresses of one removed workload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quarantined {
    pub addresses: Vec<IpAddr>,
    /// When the workload was attached.
    pub created: Timestamp,
    /// See [`Past::inherited`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inherited: Option<Timestamp>,
    pub removed: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    owner: Option<WorkloadId>,
    /// Whether the user had chosen the addresses.
    #[serde(default, skip_serializing_if = "Not::not")]
    was_chosen: bool,
    /// Whether the workload was on a network other than the default.
    #[serde(default, skip_serializing_if = "Not::not")]
    was_isolated: bool,
    /// None until the entry is first reviewed.
    #[serde(skip)]
    verdict: Option<Verdict>,
}

/// What other nodes may still believe about the addresses of a living workload.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Past {
    /// When an earlier owner was attached, if the addresses were taken out of its quarantine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    inherited: Option<Timestamp>,
    /// Whether that owner was on a network other than the default, or this one has left such a network.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub was_isolated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// No node sends the workload's traffic to the addresses any more.
    Release,
    /// The addresses may be given out if no others are free.
    LastResort,
    /// The addresses must not be allocated. The text gives the reason, and what would release them.
    Hold(String),
}

/// Identifies an entry. The creation time distinguishes successive workloads that had the same addresses.
pub type QuarantineKey = (Vec<IpAddr>, Timestamp);

impl Quarantined {
    pub fn key(&self) -> QuarantineKey {
        (self.addresses.clone(), self.created)
    }

    /// A node that stopped following the cluster before this time knows of no owner of the addresses.
    pub fn in_use_since(&self) -> Timestamp {
        self.inherited.unwrap_or(self.created)
    }

    /// For a workload that was removed just now.
    pub fn new(addresses: Vec<IpAddr>, created: Timestamp) -> Self {
        Self {
            addresses,
            created,
            removed: SystemTime::now().into(),
            inherited: None,
            owner: None,
            was_chosen: false,
            was_isolated: false,
            verdict: None,
        }
    }

    pub(super) fn of(owner: WorkloadId, Entry { workload, is_chosen, past, .. }: Entry) -> Self {
        let was_isolated = past.was_isolated || !workload.networks().is_default();
        Self {
            owner: Some(owner),
            was_chosen: is_chosen,
            was_isolated,
            inherited: past.inherited,
            ..Self::new(workload.addresses, workload.created)
        }
    }

    /// Whether a workload that asks for these very addresses may have them at once, as their last owner's successor.
    ///
    /// Other nodes may still take it for that owner. Its own node keeps it to its networks, except on the default network.
    pub(super) fn passes_to(&self, id: &WorkloadId, network: &NetworkName) -> bool {
        self.owner.as_ref() == Some(id) || self.was_chosen && !(self.was_isolated && network.is_default())
    }

    /// Why the addresses must not be allocated, if they must not.
    pub(super) fn hold_reason(&self) -> Option<String> {
        match &self.verdict {
            Some(Verdict::Hold(reason)) => Some(reason.clone()),
            Some(_) => None,
            None => Some("that workload was removed only just now; try again".into()),
        }
    }
}

impl Workloads {
    pub fn quarantined(&self) -> &[Quarantined] {
        &self.state.quarantine
    }

    /// Quarantines the addresses that the cluster lists for this node but that are neither in use nor in quarantine, as
    /// happens after the loss of `workloads.json`. Returns those addresses.
    pub fn quarantine_unknown(&mut self, listed: impl IntoIterator<Item = IpAddr>) -> Vec<IpAddr> {
        let mut known = self.quarantined_addresses(|_| true);
        known.extend(self.iter().flat_map(|(_, workload)| &workload.addresses));
        let unknown = Vec::from_iter(listed.into_iter().filter(|&address| known.insert(address)));
        for &address in &unknown {
            // The previous owner is unknown, so it gets the earliest possible creation time.
            self.state.quarantine.push(Quarantined::new(vec![address], Timestamp::default()));
            self.storage.mark_changed();
        }
        unknown
    }

    pub fn review_quarantine(&mut self, mut judge: impl FnMut(&Quarantined) -> Verdict) {
        let quarantine = &mut self.state.quarantine;
        let before = quarantine.len();
        let mut last_resorts = 0;
        for entry in quarantine.iter_mut().rev() {
            let verdict = judge(entry);
            last_resorts += usize::from(verdict == Verdict::LastResort);
            let is_surplus = verdict == Verdict::LastResort && last_resorts > MAX_LAST_RESORTS;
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
    pub(super) fn end_quarantine(&mut self, addresses: &[IpAddr]) -> Past {
        let has_any = |entry: &mut Quarantined| entry.addresses.iter().any(|own| addresses.contains(own));
        let ended = Vec::from_iter(self.state.quarantine.extract_if(.., has_any));
        Past {
            inherited: ended.iter().map(Quarantined::in_use_since).min(),
            was_isolated: ended.iter().any(|entry| entry.was_isolated),
        }
    }

    /// The error for a subnet of `size` addresses of which none can be given out.
    pub(super) fn exhaustion_error(&self, size: u64, context: &NodeContext<'_>) -> Failure {
        let full = format!("all {size} addresses of this node's subnet {} are in use", context.subnets[0]);
        match self
            .quarantined()
            .iter()
            .find_map(|entry| Some((entry.addresses.first()?, entry.hold_reason()?)))
        {
            Some((address, reason)) => Failure::NotReady(format!(
                "{full} or in quarantine. Other nodes may still send the traffic of its last owner to {address}: {reason}"
            )),
            None => Failure::Refused(full),
        }
    }
}
