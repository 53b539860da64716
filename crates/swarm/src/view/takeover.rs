//! Decides whether a published port must stay with Swarm's mesh, because taking it over would break something.

use std::collections::BTreeSet;

use selvedge_model::{Encryption, NodeName, Protocol, WIREGUARD_PORT};

use super::{Task, View};
use crate::{containers::BRIDGE, records::PublishedPort};

impl View {
    /// Returns the reason to leave `port` to Swarm, if there is one. `tasks` are the tasks to which this node would
    /// send the port's connections.
    pub(super) fn reason_to_leave_to_swarm(&self, port: PublishedPort, tasks: &[Task<'_>]) -> Option<String> {
        if self.would_be_clear(&self.node) {
            return Some(
                "the ingress network is encrypted, and this node has published no WireGuard key".into(),
            );
        }
        if self.ingress_is_encrypted() && (port.protocol, port.published) == (Protocol::Udp, WIREGUARD_PORT) {
            return Some("Selvedge's encryption uses that port number".into());
        }
        if let Some(user) = self.network()?.reserved_for(port.protocol, port.published) {
            return Some(format!("Selvedge's {user} uses that port number"));
        }
        let ready = || tasks.iter().filter(|task| !task.is_draining());
        let others: BTreeSet<_> =
            ready().map(|task| &task.record.node).filter(|&node| *node != self.node).collect();
        let numbers: BTreeSet<_> =
            ready().map(|task| task.record.target(&port)).chain([port.published, port.target]).collect();
        let by_node = |node: &&NodeName| {
            let reason = self.reason_not_to_relay_to(node)?;
            Some(format!("it has a task on node {:?}, {reason}", self.hostname(node)))
        };
        let by_firewall = |node: &NodeName| {
            let firewall_conflicts = if *node == self.node {
                &self.firewall_conflicts
            } else {
                &self.nodes.get(node)?.firewall_conflicts
            };
            let conflict = firewall_conflicts
                .iter()
                .find(|conflict| numbers.iter().any(|&number| conflict.covers(port.protocol, number)))?;
            let hostname = self.hostname(node);
            Some(format!(
                "on node {hostname:?}, this firewall rule would treat its packets differently if Selvedge served it: {}",
                conflict.rule
            ))
        };
        (others.iter().find_map(by_node))
            .or_else(|| ready().find_map(|&task| self.reason_not_to_deliver_to(task, port)))
            .or_else(|| [&self.node].into_iter().chain(others).find_map(by_firewall))
    }

    pub(super) fn reason_not_to_relay_to(&self, node: &NodeName) -> Option<String> {
        if !self.nodes.get(node).is_some_and(|node| node.is_present) {
            return Some("where no agent serves".into());
        }
        if self.would_be_clear(node) {
            return Some("which has published no WireGuard key, and the ingress network is encrypted".into());
        }
        let has_key = |node| self.encryption_of(node).is_some();
        let port =
            if has_key(node) && has_key(&self.node) { WIREGUARD_PORT } else { self.swarm.as_ref()?.port };
        match self.probe_results.get(&self.gateway(node)?) {
            Some(true) => None,
            Some(false) => Some(format!(
                "from which nothing comes back through the overlay; let UDP port {port} through between the nodes"
            )),
            None => Some("which is still being probed through the overlay".into()),
        }
    }

    fn encryption_of(&self, node: &NodeName) -> Option<Encryption> {
        self.nodes.get(node)?.node.as_ref()?.encryption
    }

    /// Whether a node might carry in the clear what Swarm would encrypt.
    fn would_be_clear(&self, node: &NodeName) -> bool {
        self.ingress_is_encrypted() && !self.encryption_of(node).is_some_and(|announced| announced.required)
    }

    fn reason_not_to_deliver_to(&self, task: Task<'_>, port: PublishedPort) -> Option<String> {
        let hostname = self.hostname(&task.record.node);
        let target = task.record.target(&port);
        if task.report.is_off_bridge {
            return Some(format!("its task on node {hostname:?} is not on {BRIDGE}"));
        }
        (task.report.bound_elsewhere.contains(&(port.protocol, target))).then(|| {
            format!(
                "its task on node {hostname:?} listens on one address; have it listen on 0.0.0.0:{target}"
            )
        })
    }
}
