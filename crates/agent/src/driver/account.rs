//! What the driver says of the node when it is asked.

use std::collections::BTreeSet;

use selvedge_files::deferred;
use selvedge_model::{Problem, ServiceName, Subject};

use super::Driver;
use crate::{Status, metrics, source::Source, status::abridged};

impl<S: Source> Driver<S> {
    pub(super) fn metrics(&mut self) -> String {
        let (status, failing) = (self.status(), self.kernel.failing_since().map(|since| since.elapsed()));
        metrics::page(&status, &self.planner, &self.problems, failing.unwrap_or_default(), &self.programming)
    }

    /// A warning for each file that is out of date because it cannot be written.
    pub(super) fn write_failures(&self) -> Vec<Problem> {
        let workloads =
            self.workloads.write_failure().map(|why| format!("it cannot attach workloads now: {why}"));
        let failures = workloads.into_iter().chain(self.source.write_failure()).chain(deferred::failures());
        let warning = |why| {
            Problem::warning(Subject::Node(self.node.clone()), format!("{why}; the agent keeps trying"))
        };
        failures.map(warning).collect()
    }

    pub(super) fn status(&mut self) -> Status {
        self.settle();
        let plan = self.planner.plan();
        let place = plan.local.as_ref().and_then(|local| local.overlay.as_ref());
        let peers = || plan.peers.values().filter(|_| place.is_some());
        let name_servers = ServiceName::of_name_servers();
        let (stale, since) = self.stale.clone().unzip();
        let mut status = Status {
            node: self.node.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            stale,
            stale_seconds: since.map(|since| since.elapsed().as_secs()),
            starting: self.holding.is_some() || !self.source.is_complete(),
            revision: None,
            applied_revision: self.kernel.applied.map(|position| position.revision),
            address: place.map(|place| place.address),
            subnets: place.iter().flat_map(|place| place.subnets.clone()).collect(),
            ranges: plan
                .local
                .iter()
                .flat_map(|local| local.network.ranges())
                .map(|(_, range)| range)
                .collect(),
            mtu: place.map(|place| place.mtu),
            peers: peers().count(),
            direct_peers: peers().filter(|peer| peer.direct).count(),
            frontends: plan.frontends.values().filter(|it| !it.foreign && it.service != name_servers).count(),
            workloads: self.workloads.iter().len(),
            full_checks: self.kernel.repair.full_checks,
            repairs: self.kernel.repair.total.clone(),
            unreachable: self.planner.cluster().unreachable().clone(),
            kubernetes: None,
            swarm: None,
            problems: abridged(&self.problems, &self.node),
        };
        self.source.describe(&mut status);
        if status.starting {
            // Nothing is gathered until then, and these may be why it does not get there.
            let problems = self.source.problems().into_iter().chain(self.write_failures());
            status.problems = abridged(&BTreeSet::from_iter(problems), &self.node);
        }
        status
    }
}
