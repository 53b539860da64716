//! Where a client's address is to be kept and cannot be.

use std::{collections::BTreeSet, net::IpAddr};

use selvedge_model::{Family, NodeName, Problem, Subject};

use crate::Plan;

impl Plan {
    /// A warning for each such case. It looks at every backend, so it is not for every change.
    pub fn unpreserved(&self, node: &NodeName) -> BTreeSet<Problem> {
        let mut preserving = self.frontends.values().filter(|dispatch| dispatch.preserves).peekable();
        let (Some(local), Some(_)) = (&self.local, preserving.peek()) else { return BTreeSet::new() };
        let own = |why: &str| {
            let message = format!("workloads on other nodes see its address in place of its clients': {why}");
            Problem::warning(Subject::Node(node.clone()), message)
        };
        let Some(place) = &local.place else { return [own("it has no overlay of Selvedge's")].into() };
        let mut warnings = BTreeSet::new();
        if !place.has_number {
            warnings.insert(own("an older node's subnet ends in the same 13 bits"));
        }
        if self.peers.values().any(|peer| peer.direct) {
            let family = Family::of(place.address);
            warnings.insert(own(&format!("{family} goes to some of them by direct routing")));
        }

        let mut inside: Vec<_> = self.workloads().chain(place.attached.iter().copied()).collect();
        inside.sort_unstable();
        let is_outside = |backend: &IpAddr| {
            let before = &inside[..inside.partition_point(|range| range.net().addr() <= *backend)];
            *backend != place.address && !before.last().is_some_and(|range| range.contains(*backend))
        };
        for dispatch in preserving {
            if dispatch
                .rotation(false)
                .members
                .iter()
                .map(|member| member.address.ip())
                .any(|it| is_outside(&it))
            {
                let message =
                    "its backends that are no workloads see a node's address in place of the client's";
                warnings.insert(Problem::warning(Subject::Service(dispatch.service.clone()), message));
            }
        }
        warnings
    }
}
