//! The host's own firewall: what published ports must drop for it, and what its operator should know.

mod port_warnings;
mod watcher;

use std::sync::Arc;

use selvedge_docker::firewall::{OWN_CHAIN, USER_CHAIN};
use selvedge_firewall::{
    OwnLinks,
    cluster_traffic::{Conflict, Traffic, conflicts},
};
use selvedge_model::{Family, InputFilter, NodeName, Problem, Subject};
use selvedge_plan::{Delta, Local, Plan};

pub use self::watcher::Waker;
use self::{
    port_warnings::PortWarnings,
    watcher::{Reading, Watcher},
};

pub const OWN_LINKS: OwnLinks = OwnLinks {
    overlay: selvedge_dataplane::tunnel::link_name(),
    workload_prefix: selvedge_workloads::LINK_PREFIX,
};

/// So many chains that drop the cluster's packets are reported.
const MAX_CONFLICTS: usize = 8;

pub struct HostFirewall {
    node: NodeName,
    watcher: Watcher,
    reading: Reading,
    /// Whether everything is to be read and worked out again at the next update.
    is_invalid: bool,
    /// Suppresses warnings about FORWARD drops until Docker's firewall is configured.
    awaits_docker: bool,
    conflicts: Vec<String>,
    ports: PortWarnings,
}

impl HostFirewall {
    pub fn new(node: NodeName, awaits_docker: bool) -> Self {
        Self {
            node,
            watcher: Watcher::default(),
            reading: Reading::default(),
            is_invalid: true,
            awaits_docker,
            conflicts: Vec::new(),
            ports: PortWarnings::default(),
        }
    }

    /// It is called when there is something for [`update`](Self::update) to do.
    pub fn set_waker(&mut self, waker: Waker) {
        self.watcher.waker = Some(waker);
    }

    /// Another program has changed nftables.
    pub fn handle_change(&self) {
        self.watcher.notify();
    }

    pub fn handle_docker_configured(&mut self) {
        (self.awaits_docker, self.is_invalid) = (false, true);
    }

    /// Makes the next [`update`](Self::update) wait for the rules as they are then.
    pub fn invalidate(&mut self) {
        self.is_invalid = true;
    }

    /// Returns what published ports must drop, if that may have changed.
    pub fn update(&mut self, plan: &Plan, delta: &Delta) -> Option<InputFilter> {
        // On Swarm, a chain that drops is a reason to leave ports to Swarm's mesh, and is reported with them.
        let local = plan.local.as_ref().filter(|local| !local.network.capabilities.lease)?;
        let obeys_input_firewall = local.network.capabilities.obeys_input_firewall;
        let is_invalid = std::mem::take(&mut self.is_invalid) || delta.local;
        if is_invalid {
            self.watcher.read_now(obeys_input_firewall);
        }
        let mut has_changed = false;
        if let Some(reading) = self.watcher.take() {
            has_changed = !Arc::ptr_eq(&reading.snapshot, &self.reading.snapshot);
            self.reading = reading;
        }
        // Docker sets its policy a moment before the agent adds its chain, and that invalidates.
        if !self.awaits_docker && (is_invalid || (has_changed && !self.is_docker_closed())) {
            self.find_conflicts(local);
        }
        if obeys_input_firewall {
            self.ports.update(&self.reading.snapshot, plan, delta, is_invalid, has_changed || delta.local);
        }
        (obeys_input_firewall && has_changed).then(|| self.reading.snapshot.input.filter().clone())
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let failure = self.reading.failure.iter().map(|why| {
            format!("cannot read the host's firewall, so what was last read of it, if anything, still applies: {why}")
        });
        let of_node = failure.chain(self.conflicts.iter().cloned()).chain(self.ports.overflow());
        of_node
            .map(|message| Problem::warning(Subject::Node(self.node.clone()), message))
            .chain(self.ports.problems())
    }

    fn is_docker_closed(&self) -> bool {
        let mut tables = self.reading.snapshot.ruleset.tables.iter();
        tables.any(|table| {
            table.family == Family::V4
                && table.chains.contains_key(USER_CHAIN)
                && table.rules(OWN_CHAIN).is_empty()
        })
    }

    fn find_conflicts(&mut self, local: &Local) {
        self.conflicts.clear();
        for &family in &local.families {
            let workloads = local.workloads.iter().copied().find(|range| range.family() == family);
            let traffic = Traffic {
                family,
                workloads: workloads.filter(|_| local.overlay.is_some()),
                is_only_this_nodes: local.network.workloads.is_empty(),
                links: OWN_LINKS,
            };
            match conflicts(&self.reading.snapshot.ruleset, traffic) {
                Ok(found) => self.conflicts.extend(found.iter().take(MAX_CONFLICTS).map(describe)),
                Err(why) => {
                    self.conflicts.push(format!("cannot tell what the host's firewall forwards: {why:#}"))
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
