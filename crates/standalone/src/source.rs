//! Combines the server's records with what the node finds out by itself, and reports the node to the server.

use std::{
    collections::{BTreeSet, VecDeque},
    net::IpAddr,
    path::PathBuf,
    sync::mpsc::SyncSender,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use selvedge_agent::{
    Catalog, Changes, Inquiry, Observation, Options, Outcome, Source, SyncState, Update, send_if_changed,
    truncate_problems,
};
use selvedge_api::{WorkloadList, WorkloadName, WorkloadQuery, WorkloadSummary};
use selvedge_dataplane::Ticket;
use selvedge_docker::driver::NodeNetwork;
use selvedge_files::deferred;
use selvedge_model::{
    Backend, BackendState, Change, Cluster, NetworkName, NodeName, Problem, ServiceName, Subject, Timestamp,
    Workload, WorkloadId,
};
use selvedge_protocol::{
    Position,
    call::{AnnounceKey, Report},
};
use selvedge_workloads::{
    Endpoint, Workloads,
    cni::{self, Precedence},
    netavark, socket,
};

use crate::{
    cache::Cache,
    config::{Config, PluginDirs},
    connection_counter::ConnectionCounter,
    container_dns::ContainerDns,
    containers::Containers,
    event::Event,
    health_checks::HealthChecks,
    mirror::Mirror,
    name_service::NameService,
    outbox::Outbox,
    policy::{Policies, StartGuard},
    runtimes::RuntimeState,
    waker::Waker,
};

/// A workload that is older than this has started, so there is no point in awaiting it.
const START_TIME: Duration = Duration::from_secs(10);

pub struct StandaloneSource {
    node: NodeName,
    cache: Cache,
    mirror: Mirror,
    containers: Containers,
    checks: HealthChecks,
    names: NameService,
    container_dns: ContainerDns,
    policies: Policies,
    start_guard: StartGuard,
    is_connected: bool,
    encrypts: bool,
    counter: ConnectionCounter,
    waker: Waker,
    outbox: Outbox,
    runtimes: RuntimeState,
    unreachable: BTreeSet<NodeName>,

    /// A position counts as applied only once conntrack has dropped the flows that it made stale.
    applied: Option<Position>,
    /// The positions that are written, and wait for conntrack.
    uncollected: VecDeque<(Ticket, Option<Position>)>,

    agent_socket: PathBuf,
    /// None once the plugins are installed.
    plugin_dirs: Option<PluginDirs>,
}

impl StandaloneSource {
    pub fn new(
        node: NodeName,
        options: &Options,
        config: &Config,
        cache: Cache,
        runtimes: &RuntimeState,
        waker: &Waker,
        outbox: Outbox,
    ) -> Result<Self> {
        Ok(Self {
            cache,
            mirror: Mirror::new(node.clone()),
            containers: Containers::new(node.clone(), runtimes.clone(), config.podman_socket.clone()),
            checks: HealthChecks::new(waker.clone()),
            names: NameService::start(node.clone(), config.resolv_conf.clone(), waker.clone())?,
            container_dns: ContainerDns::start(node.clone(), runtimes.clone())?,
            policies: Policies::new(node.clone()),
            start_guard: StartGuard::open(&options.state_dir)?,
            is_connected: false,
            encrypts: options.encrypts,
            counter: ConnectionCounter::start(node.clone(), outbox.progress.clone()),
            waker: waker.clone(),
            outbox,
            runtimes: runtimes.clone(),
            unreachable: BTreeSet::new(),
            applied: None,
            uncollected: VecDeque::new(),
            agent_socket: socket::path(&options.run_dir),
            plugin_dirs: Some(config.plugin_dirs.clone()),
            node,
        })
    }

    /// Gives the workloads their names, services and health, and tells everything that follows them. Returns whether the
    /// services that their labels declare have changed.
    fn refresh_workloads(
        &mut self,
        workloads: &mut Workloads,
        cluster: &Cluster,
        update: &mut Update,
    ) -> bool {
        let Self { mirror, containers, checks, names, counter, .. } = self;
        let node = cluster
            .network()
            .map(|network| NodeNetwork { network: network.clone(), subnets: mirror.subnets.clone() });
        let has_new_declarations = containers
            .annotate(workloads, node.as_ref(), |name, spec| mirror.is_more_open(cluster, name, spec));
        // A service that labels declare may not have come back from the server yet.
        let check_of =
            |name: &_| mirror.services.get(name).cloned().unwrap_or_else(|| containers.check_of(name));
        checks.refresh(workloads, cluster, check_of);

        // This comes before the workloads, whose first queries wait until they are described.
        let local = self.container_dns.refresh(workloads, cluster.network());
        names.directory().set_local_containers(local);
        names.flat_nodes.clone_from(&mirror.flat_nodes);
        let drained = mirror.drained(workloads.iter());
        let changed = names.set_local_workloads(workloads, &drained, |id| containers.is_awaited(id));
        mirror.policy_inputs.workloads.extend(changed.into_iter().map(|id| (self.node.clone(), id)));
        let (restricted, is_complete) = containers.restricted_directions();
        self.start_guard.set_directions(restricted, is_complete);
        containers.refresh_warnings(&names.directory());
        counter.set_drained(&mirror.count, workloads, &drained);
        update.changes = Changes::Incremental(names.refresh(cluster));
        update.drained = Some(drained);
        has_new_declarations
    }

    /// Call this after the directory has the node's own workloads.
    fn refresh_policies(&mut self, cluster: &Cluster, update: &mut Update) {
        let inputs = std::mem::take(&mut self.mirror.policy_inputs);
        let mut changes = self.policies.refresh(
            inputs,
            self.start_guard.guarded.directions,
            &self.names.directory(),
            cluster,
        );
        if let Changes::Incremental(others) = &mut update.changes {
            others.append(&mut changes);
        }
    }

    /// The workloads that should not start yet: Podman is about to report their labels, or another node would deny their
    /// first connection because it does not know them.
    fn awaited(&self, workloads: &Workloads) -> BTreeSet<WorkloadId> {
        let must_publish = self.is_connected && self.policies.is_active();
        let oldest = Timestamp::from(SystemTime::now() - START_TIME);
        let awaited = workloads.iter().filter(|(id, workload)| {
            let is_endpoint = Endpoint::is_endpoint(id);
            // Docker makes another call before it starts the container.
            if is_endpoint && workloads.sandbox(id).is_none() {
                return false;
            }
            let is_published = || {
                self.mirror.published_at(id, workload).is_some_and(|at| self.outbox.rollout.has_reached(at))
            };
            workload.labels_pending && !is_endpoint && self.containers.is_awaited(id)
                || must_publish && workload.created > oldest && !is_published()
        });
        awaited.map(|(id, _)| id.clone()).collect()
    }

    fn problems(&self) -> Vec<Problem> {
        let cache = self.cache.failure().map(|failure| {
            Problem::warning(Subject::Node(self.node.clone()), format!("{failure}; the agent keeps trying"))
        });
        self.mirror
            .problems()
            .chain(self.containers.problems())
            .chain(self.names.problems())
            .chain(self.container_dns.problems())
            .chain(
                self.policies
                    .has_allow_lists()
                    .then(|| self.mirror.outdated_node_warnings())
                    .into_iter()
                    .flatten(),
            )
            .chain(self.policies.problems())
            .chain(self.network_warnings())
            .chain(cache)
            .collect()
    }

    fn network_warnings(&self) -> Vec<Problem> {
        let networks = &self.policies.networks;
        if networks.is_empty() {
            return Vec::new();
        }
        let flat = self.containers.flat_networks.iter().filter(|name| networks.contains(name)).map(|name| {
            format!(
                "its network {:?} is the default network, and not the isolated one of that name; create it again, or with CNI add the key \"network\"",
                name.as_str()
            )
        });
        let partly_internal = networks.partly_internal.iter().map(|name| {
            format!(
                "network {:?} is internal on some nodes only, so its containers on the others have a way out",
                name.as_str()
            )
        });
        let own = flat
            .chain(partly_internal)
            .map(|message| Problem::warning(Subject::Node(self.node.clone()), message));
        own.chain(self.mirror.flat_node_warnings()).collect()
    }

    fn report_progress(&mut self, outcome: &Outcome<'_>) {
        if let Some(ticket) = outcome.written {
            self.uncollected.pop_back_if(|(last, _)| *last == ticket);
            self.uncollected.push_back((ticket, self.mirror.position));
        }
        while let Some((_, position)) =
            self.uncollected.pop_front_if(|(ticket, _)| *ticket <= outcome.collected)
        {
            self.applied = position;
        }
        let problems = truncate_problems(outcome.problems, &self.node);
        self.outbox.progress.send_if_modified(|progress| {
            let has_changed = progress.applied != self.applied || progress.problems != problems;
            (progress.applied, progress.problems) = (self.applied, problems);
            has_changed
        });
    }

    /// Runtimes take the CNI configuration as the sign that the network is ready, so this waits until it is.
    fn install_plugins(&mut self) {
        let Some(dirs) = self.plugin_dirs.take() else { return };
        if let Err(error) = netavark::install(&dirs.netavark, &dirs.cni_bin) {
            tracing::warn!("Podman will not find the netavark plugin; see --netavark-plugin-dir: {error:#}");
        }
        match cni::install_configuration(&dirs.cni_conf, &dirs.cni_bin, &self.agent_socket, Precedence::Usual)
        {
            Ok(()) => tracing::info!("ready for workloads"),
            Err(error) => {
                tracing::error!("runtimes will not find the CNI plugin; see --cni-conf-dir: {error:#}")
            }
        }
    }

    /// The model leaves these out, but `trace` should list them.
    fn down_backends(&self, service: &ServiceName) -> Vec<Backend> {
        let directory = self.names.directory();
        let down = directory
            .members_of(service)
            .filter(|(_, member)| member.workload.state(Some(service), false) == BackendState::Down);
        let backends = down.flat_map(|(node, member)| member.workload.group(node, false).backends);
        backends.map(|backend| Backend { state: BackendState::Down, ..backend }).collect()
    }
}

impl Catalog for StandaloneSource {
    fn workload_at(&self, address: IpAddr, _: &Cluster, _: &Workloads) -> Option<WorkloadName> {
        Some(name_of(&self.names.directory().member_at(address)?.workload))
    }

    fn list_workloads(&self, query: WorkloadQuery, _: &Workloads, reply: SyncSender<WorkloadList>) {
        let directory = self.names.directory();
        let workloads = directory.members().filter_map(|(node, id)| {
            let workload = &directory.member(node, id)?.workload;
            Some(WorkloadSummary {
                name: Some(name_of(workload)).filter(|name| name.matches(&query))?,
                node: node.clone(),
                addresses: workload.addresses.clone(),
                since: workload.created,
                labels: None,
            })
        });
        _ = reply.send(WorkloadList { workloads: workloads.collect(), warning: None });
    }
}

fn name_of(workload: &Workload) -> WorkloadName {
    let group = workload.services.iter().chain(&workload.counts_as).next().map(ToString::to_string);
    WorkloadName { name: workload.name.clone(), namespace: workload.project.clone(), group }
}

impl Source for StandaloneSource {
    type Event = Event;

    fn handle(&mut self, event: Event) -> Update {
        let (records, stale) = match event {
            Event::Update(records, _permit) => {
                self.cache.record(&records);
                (Some(records), None)
            }
            Event::Offline(reason) => (None, Some(reason)),
            Event::Cached(snapshot) => (snapshot, Some("it has not connected to a server yet".into())),
        };
        if std::mem::replace(&mut self.is_connected, stale.is_none()) != self.is_connected {
            self.waker.wake();
        }
        let mut changes = records
            .map(|records| self.mirror.update(records, &mut self.names.directory()))
            .unwrap_or_default();
        let (Changes::Incremental(all) | Changes::Snapshot(all)) = &mut changes;
        for change in all {
            if let Change::Network(Some(network)) = change {
                network.capabilities.encrypts = self.encrypts;
            }
        }
        send_if_changed(&self.outbox.subnets, self.mirror.subnets.clone());
        let sync = SyncState { is_complete: self.mirror.position.is_some(), stale, not_ready: None };
        Update { changes, sync: Some(sync), ..Update::default() }
    }

    fn observe(&mut self, node: Observation<'_>) -> Update {
        let Observation { cluster, workloads, interfaces_changed, needs_address } = node;
        self.cache.retry();
        if interfaces_changed {
            self.outbox.interfaces.send_replace(());
        }
        if self.unreachable != *cluster.unreachable() {
            self.unreachable = cluster.unreachable().clone();
            self.names.directory().set_unreachable(self.unreachable.clone());
        }

        let mut update = Update::default();
        let is_dirty = self.mirror.position.is_some()
            && (self.waker.take() | self.mirror.take_dirty() | workloads.has_changed());
        let has_new_declarations = is_dirty && self.refresh_workloads(workloads, cluster, &mut update);
        if self.mirror.position.is_some() {
            self.start_guard
                .set_unknown_links(!workloads.unknown_links().is_empty(), self.mirror.had_isolated_workload);
            self.mirror.policy_inputs.has_unknown_links = self.start_guard.guarded.has_unknown_links;
            self.refresh_policies(cluster, &mut update);
        }
        update.awaited = is_dirty.then(|| self.awaited(workloads));
        if has_new_declarations || workloads.has_changed() {
            let workloads = workloads.iter().map(|(id, workload)| (id.clone(), workload.clone())).collect();
            send_if_changed(
                &self.outbox.report,
                Report { workloads, declarations: self.containers.declarations.clone() },
            );
        }
        if is_dirty || needs_address {
            self.outbox.quarantine.review(workloads, self.mirror.take_own_addresses(), cluster.unreachable());
        }
        if needs_address {
            self.outbox.quarantine.hurry();
        }
        update.problems = Some(self.problems());
        update.observe_at = self.cache.failure().map(|_| Instant::now() + deferred::RETRY_PERIOD);
        update
    }

    fn report(&mut self, outcome: &Outcome<'_>) {
        if outcome.not_ready_reason.is_none() {
            self.install_plugins();
        }
        let stored = outcome.cluster.node(&self.node).and_then(|own| own.encryption);
        send_if_changed(
            &self.outbox.key,
            (stored != outcome.encryption).then_some(AnnounceKey { encryption: outcome.encryption }),
        );
        self.report_progress(outcome);
        self.counter.refresh_request(outcome.cluster, outcome.plan);

        let local = outcome.plan.local.as_ref().filter(|_| outcome.not_ready_reason.is_none());
        let network = local.and_then(|local| {
            Some(NodeNetwork {
                network: local.network.clone(),
                subnets: local.overlay.as_ref()?.subnets.clone(),
            })
        });
        send_if_changed(
            &self.runtimes.network,
            network.ok_or_else(|| outcome.not_ready_reason.clone().unwrap_or_default()),
        );
    }

    fn inspect(&self, inquiry: Inquiry<'_>) {
        match inquiry {
            Inquiry::Status(status) => {
                status.revision = self.mirror.position.map(|position| position.revision);
                status.applied_revision = self.applied.map(|position| position.revision);
            }
            Inquiry::Trace { query, planner, response } => {
                response.explanation =
                    selvedge_plan::explain(planner, query, |service| self.down_backends(service));
            }
            Inquiry::Members(_) => {}
        }
    }

    fn network_refusal(&self, network: &NetworkName) -> Option<String> {
        self.mirror.network_refusal(self.policies.networks.contains(network))
    }

    /// Before shutdown, redirects DNS to other nodes.
    fn shut_down(&mut self, cluster: &Cluster) -> Option<Update> {
        Some(Update { changes: Changes::Incremental(self.names.shut_down(cluster)?), ..Update::default() })
    }
}
