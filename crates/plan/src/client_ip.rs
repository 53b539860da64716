//! Finds the cases in which a service asks to preserve the client's address and the node cannot.

use std::{collections::BTreeSet, net::IpAddr};

use selvedge_model::{Family, NodeName, Problem, Subject};

use crate::{Plan, View};

impl Plan {
    /// A warning for each case in which a client's address is lost. This scans every backend, so do not call it after
    /// every change.
    pub fn client_ip_warnings(&self, node: &NodeName) -> BTreeSet<Problem> {
        let mut preserving =
            self.frontends.values().filter(|frontend_plan| frontend_plan.preserves_client_ip).peekable();
        let (Some(local), Some(_)) = (&self.local, preserving.peek()) else { return BTreeSet::new() };
        let own = |reason: &str| {
            let message =
                format!("workloads on other nodes see its address in place of its clients': {reason}");
            Problem::warning(Subject::Node(node.clone()), message)
        };
        let Some(config) = &local.overlay else { return [own("it has no overlay of Selvedge's")].into() };
        let mut warnings = BTreeSet::new();
        if !config.has_node_number {
            warnings.insert(own("an older node's subnet ends in the same 13 bits"));
        }
        if self.peers.values().any(|peer| peer.direct) {
            let family = Family::of(config.address);
            warnings.insert(own(&format!("{family} goes to some of them by direct routing")));
        }

        let mut inside: Vec<_> = self.workloads().chain(config.attached.iter().copied()).collect();
        inside.sort_unstable();
        let is_outside = |backend: &IpAddr| {
            let before = &inside[..inside.partition_point(|range| range.net().addr() <= *backend)];
            *backend != config.address && !before.last().is_some_and(|range| range.contains(*backend))
        };
        for frontend_plan in preserving {
            if frontend_plan
                .pool(View::Outside)
                .members
                .iter()
                .map(|member| member.address.ip())
                .any(|backend| is_outside(&backend))
            {
                let message =
                    "its backends that are not workloads see a node's address in place of the client's";
                warnings.insert(Problem::warning(Subject::Service(frontend_plan.service.clone()), message));
            }
        }
        warnings
    }
}
