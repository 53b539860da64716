//! Follows the host's own firewall: derives the filter for published ports and the exemptions from masquerading, warns where it drops the cluster's traffic, and
//! keeps the fast path off while a rule must see every packet.

mod port_warnings;
mod watcher;
mod xtables_lock;

use std::sync::Arc;

use selvedge_firewall::{
    Ruleset, State,
    cluster_traffic::{Conflict, Traffic, conflicts},
    per_packet,
};
use selvedge_model::{HostPolicy, NodeName, Problem, Subject};
use selvedge_plan::{Delta, Local, Plan};

pub use self::port_warnings::OWN_LINKS;
use self::{
    port_warnings::PortWarnings,
    watcher::{Reading, Snapshot, Watcher},
};
use crate::options::Options;

/// At most this many chains that drop the cluster's packets are reported.
const MAX_CONFLICTS: usize = 8;

pub struct HostFirewall {
    node: NodeName,
    watcher: Watcher,
    reading: Reading,
    /// Whether everything is to be read and worked out again at the next update.
    is_invalid: bool,
    /// Suppresses warnings about FORWARD drops until the source has first opened another program's firewall.
    awaits_setup: bool,
    /// Whether the rules show that the source is about to do that again.
    is_setup_pending: fn(&Ruleset) -> bool,
    conflicts: Vec<String>,
    /// Whether one of those is certain to break something.
    pub drops_cluster_traffic: bool,
    /// Whether the search for conflicts was given up.
    is_inconclusive: bool,
    ports: PortWarnings,
    options: Options,
    /// The rule that must see every packet, if there is one.
    per_packet_rule: Option<String>,
}

impl HostFirewall {
    /// `wake` is called when there is something for [`update`](Self::update) to do.
    pub fn new(node: NodeName, options: &Options, wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            node,
            watcher: Watcher::new(Arc::new(wake)),
            reading: Reading::default(),
            is_invalid: true,
            awaits_setup: false,
            is_setup_pending: |_| false,
            conflicts: Vec::new(),
            drops_cluster_traffic: false,
            is_inconclusive: false,
            ports: PortWarnings::default(),
            options: options.clone(),
            per_packet_rule: None,
        }
    }

    pub fn await_setup(&mut self, is_pending: fn(&Ruleset) -> bool) {
        (self.awaits_setup, self.is_setup_pending) = (true, is_pending);
    }

    /// Another program has changed nftables.
    pub fn handle_change(&self) {
        self.watcher.notify();
    }

    pub fn handle_setup_done(&mut self) {
        (self.awaits_setup, self.is_invalid) = (false, true);
    }

    /// Makes the next [`update`](Self::update) read the rules before it returns.
    pub fn invalidate(&mut self) {
        self.is_invalid = true;
    }

    /// Returns what the data plane has to repeat of the rules, if that may have changed.
    pub fn update(&mut self, plan: &Plan, delta: &Delta) -> Option<HostPolicy> {
        let local = plan.local.as_ref()?;
        let has_fast_path = self.options.fast_path && local.overlay.is_some();
        // With a lease there is a fallback. The source leaves the ports that a rule would affect to that, and reports them.
        let has_fallback = local.network.capabilities.lease;
        if has_fallback && !has_fast_path {
            return None;
        }
        let filters_input = local.network.capabilities.obeys_input_firewall && !has_fallback;
        let is_invalid = std::mem::take(&mut self.is_invalid) || delta.local;
        if is_invalid {
            let masquerades = local.overlay.is_some() && !has_fallback;
            self.watcher.read_now(filters_input, masquerades);
            if filters_input || masquerades || has_fast_path {
                self.watcher.follow();
            }
        }
        let mut has_changed = false;
        if let Some(reading) = self.watcher.take() {
            has_changed = !Arc::ptr_eq(&reading.snapshot, &self.reading.snapshot);
            self.reading = reading;
        }
        if has_fast_path && (has_changed || is_invalid) {
            let outer_state = if self.options.track_overlay { State::New } else { State::Untracked };
            let found =
                per_packet::find(&self.reading.snapshot.ruleset, (local.network.vxlan.port, outer_state));
            self.per_packet_rule = found.map(|rule| rule.to_string());
        }
        // The other program sets its DROP policy a moment before the source adds its exception, which invalidates again.
        if !self.awaits_setup
            && !has_fallback
            && (is_invalid || (has_changed && !(self.is_setup_pending)(&self.reading.snapshot.ruleset)))
        {
            self.find_conflicts(local);
        }
        if filters_input {
            self.ports.update(&self.reading.snapshot, plan, delta, is_invalid, has_changed || delta.local);
        }
        let Snapshot { input, nat_exemptions, .. } = &*self.reading.snapshot;
        has_changed
            .then(|| HostPolicy { input: input.filter().clone(), nat_exemptions: nat_exemptions.clone() })
    }

    /// Why the fast path must be off, if it must.
    pub fn per_packet_rule(&self) -> Option<&str> {
        self.per_packet_rule.as_deref()
    }

    /// Whether the rules could not be read or evaluated.
    pub fn is_unchecked(&self) -> bool {
        self.is_inconclusive || self.reading.failure.is_some()
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let failure = self.reading.failure.iter().map(|error| {
            format!("cannot read the host's firewall, so what was last read of it, if anything, still applies: {error}")
        });
        let of_node = failure.chain(self.conflicts.iter().cloned()).chain(self.ports.overflow());
        of_node
            .map(|message| Problem::warning(Subject::Node(self.node.clone()), message))
            .chain(self.ports.problems())
    }

    fn find_conflicts(&mut self, local: &Local) {
        self.conflicts.clear();
        (self.drops_cluster_traffic, self.is_inconclusive) = (false, false);
        for &family in &local.families {
            let workloads = local.workloads.iter().copied().find(|range| range.family() == family);
            let traffic = Traffic {
                family,
                workloads: workloads.filter(|_| local.overlay.is_some()),
                is_only_this_nodes: local.network.workloads.is_empty(),
                links: port_warnings::own_links(local),
            };
            match conflicts(&self.reading.snapshot.ruleset, traffic) {
                Ok(found) => {
                    self.drops_cluster_traffic |= found.iter().any(Conflict::is_fault);
                    self.conflicts.extend(found.iter().take(MAX_CONFLICTS).map(describe));
                }
                Err(error) => {
                    self.is_inconclusive = true;
                    self.conflicts.push(format!("cannot tell what the host's firewall forwards: {error:#}"))
                }
            }
        }
    }
}

fn describe(conflict: &Conflict<'_>) -> String {
    match conflict.commands().join(" && ") {
        none if none.is_empty() => format!("{conflict}; it must accept the cluster's"),
        commands => format!("{conflict}; to let the cluster's through: {commands}"),
    }
}
