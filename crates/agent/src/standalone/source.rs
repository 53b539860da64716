//! A standalone cluster as the driver sees it: what the server says, and what the node finds out by itself.

use std::{collections::BTreeSet, sync::mpsc::SyncSender};

use anyhow::Result;
use selvedge_docker::driver::NodeNetwork;
use selvedge_model::{Backend, BackendState, Cluster, NodeName, Problem};
use selvedge_plan::{Planner, Query};
use selvedge_protocol::{Position, call::Report};
use selvedge_workloads::{
    Workloads,
    cni::{self, Precedence},
    netavark, socket,
};
use tokio::sync::watch;

use super::{
    Bell, Cache, Findings, News, Outbox, Runtimes, checks::Checks, containers::Containers, mirror::Mirror,
    names::Names, tally::Teller,
};
use crate::{
    Directories, Status,
    own_workloads::OwnWorkloads,
    source::{Outcome, Source, post},
    status::abridged,
    trace::Traced,
};

pub(super) struct Server {
    node: NodeName,
    cache: Cache,
    mirror: Mirror,
    containers: Containers,
    checks: Checks,
    names: Names,
    teller: Teller,
    bell: Bell,
    outbox: Outbox,
    place: watch::Sender<Result<NodeNetwork, String>>,
}

impl Server {
    pub fn new(
        node: NodeName,
        cache: Cache,
        runtimes: &Runtimes,
        findings: &Findings,
        bell: &Bell,
        outbox: Outbox,
    ) -> Result<Self> {
        Ok(Self {
            mirror: Mirror::new(node.clone()),
            containers: Containers::new(node.clone(), findings.clone()),
            checks: Checks::new(bell.clone()),
            names: Names::start(node.clone(), runtimes.resolv_conf.clone(), bell.clone())?,
            teller: Teller::start(node.clone(), outbox.progress.clone()),
            bell: bell.clone(),
            place: watch::Sender::new(Err("it is starting".into())),
            node,
            cache,
            outbox,
        })
    }

    /// Or why the node takes no workloads.
    pub fn place(&self) -> watch::Receiver<Result<NodeNetwork, String>> {
        self.place.subscribe()
    }
}

impl Source for Server {
    type News = News;
    const OPENS_FIREWALL: bool = true;

    fn hear(&mut self, news: News, cluster: &mut Cluster, own: &mut OwnWorkloads) -> Option<String> {
        let (update, stale) = match news {
            News::Update(update, _permit) => {
                self.cache.record(&update);
                (Some(update), None)
            }
            News::Offline(why) => (None, Some(why)),
            News::Remembered(snapshot) => (snapshot, Some("it has not heard from a server yet".into())),
        };
        if let Some(update) = update {
            self.mirror.update(cluster, own, &mut self.names.directory(), update);
        }
        if let Some(node) = cluster.node(&self.node) {
            post(&self.outbox.subnets, node.subnets.clone());
        }
        stale
    }

    fn tend(&mut self, workloads: &mut Workloads, cluster: &mut Cluster, own: &OwnWorkloads) {
        self.cache.retry();
        if !self.is_complete() || !(self.bell.take() | self.mirror.take_dirty() | workloads.has_changed()) {
            return;
        }
        let Self { mirror, containers, checks, names, teller, .. } = self;
        let declares_anew =
            containers.describe(workloads, |name, spec| mirror.is_more_open(cluster, name, spec));
        // A service that its labels declare may not have come back from the server yet.
        let probe = |name: &_| mirror.services.get(name).cloned().unwrap_or_else(|| containers.probe(name));
        checks.judge(workloads, cluster, probe);
        names.list(workloads, own, |id| containers.is_awaited(id));
        names.serve(cluster);
        containers.look_for_faults(&names.directory());
        teller.hear(&mirror.count, workloads, own);
        if declares_anew {
            self.report_workloads(workloads);
        }
        self.outbox.quarantine.review(workloads, self.mirror.take_own_addresses(), cluster.unreachable());
    }

    fn review_quarantine(&mut self, workloads: &mut Workloads, cluster: &Cluster) {
        self.outbox.quarantine.review(workloads, self.mirror.take_own_addresses(), cluster.unreachable());
        self.outbox.quarantine.hurry();
    }

    fn write_failure(&self) -> Option<String> {
        self.cache.failure()
    }

    fn hear_of_interfaces(&mut self) {
        self.outbox.interfaces.send_replace(());
    }

    fn hear_of_unreachable(&mut self, nodes: &BTreeSet<NodeName>) {
        self.names.directory().set_unreachable(nodes.clone());
    }

    fn hand_over(&mut self, cluster: &mut Cluster) -> bool {
        self.names.hand_over(cluster)
    }

    fn withdraw(&mut self, cluster: &mut Cluster) {
        self.names.withdraw(cluster);
    }

    fn is_complete(&self) -> bool {
        self.mirror.position.is_some()
    }

    fn position(&self) -> Option<Position> {
        self.mirror.position
    }

    fn problems(&self) -> Vec<Problem> {
        self.mirror.problems().chain(self.containers.problems()).chain(self.names.problems()).collect()
    }

    fn wants_workloads(&self, outcome: &Outcome<'_>) -> bool {
        outcome.obstacle.is_none()
    }

    fn announce(&mut self, directories: &Directories) -> Result<()> {
        if let Err(error) = netavark::install(&directories.netavark_plugins, &directories.cni_bin) {
            tracing::warn!("Podman will not find the netavark plugin; see --netavark-plugin-dir: {error:#}");
        }
        cni::install_configuration(&directories.cni_conf, &socket::path(&directories.run), Precedence::Usual)
    }

    fn report_workloads(&self, workloads: &Workloads) {
        let workloads = workloads.iter().map(|(id, workload)| (id.clone(), workload.clone())).collect();
        post(&self.outbox.report, Report { workloads, declarations: self.containers.declarations.clone() });
    }

    fn report(&mut self, outcome: &Outcome<'_>) {
        let now = (outcome.kernel.applied, abridged(outcome.problems, &self.node));
        self.outbox.progress.send_if_modified(|progress| {
            let differs = (progress.applied, &progress.problems) != (now.0, &now.1);
            (progress.applied, progress.problems) = now;
            differs
        });
        self.teller.ask(outcome.cluster, outcome.plan);

        let place = outcome.plan.local.as_ref().filter(|_| outcome.obstacle.is_none()).and_then(|local| {
            Some(NodeNetwork {
                network: local.network.clone(),
                subnets: local.overlay.as_ref()?.subnets.clone(),
            })
        });
        post(&self.place, place.ok_or_else(|| outcome.obstacle.clone().unwrap_or_default()));
    }

    fn explain(&self, planner: &Planner, query: Query, reply: SyncSender<Traced>) {
        let down = |service: &_| {
            let directory = self.names.directory();
            let members = directory
                .members_of(service)
                .filter(|(_, it)| it.workload.state(Some(service), false) == BackendState::Down);
            let backends = members.flat_map(|(node, it)| it.workload.group(node, false).backends);
            backends.map(|backend| Backend { state: BackendState::Down, ..backend }).collect()
        };
        _ = reply.send(Traced { explanation: selvedge_plan::explain(planner, query, down), namespace: None });
    }

    fn describe(&self, status: &mut Status) {
        status.revision = self.mirror.position.map(|position| position.revision);
    }
}
