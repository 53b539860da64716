//! Feeds the view with what the managers and the local dockerd say, renews the lease, and sends the node's heartbeat.

use std::{
    cell::LazyCell,
    collections::BTreeSet,
    net::IpAddr,
    path::PathBuf,
    sync::mpsc::SyncSender,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_agent::{
    Catalog, Changes, Inquiry, NamespaceUpdate, Observation, Options, Outcome, Source, SyncState, Update,
    planned_service, send_if_changed, underlay,
};
use selvedge_api::{
    Hostnames, PolicySummary, ServiceSummary, SwarmStatus, TraceResponse, WorkloadList, WorkloadName,
    WorkloadQuery,
};
use selvedge_dataplane::tunnel::{Lane, wireguard};
use selvedge_docker::firewall::Rules;
use selvedge_model::{
    Change, Cluster, Encryption, Frontend, Network, Node, NodeName, Problem, ServiceName, Subject, Subnet,
    Underlay,
};
use selvedge_netlink::route::Routing;
use selvedge_plan::{Planner, Query};
use selvedge_workloads::Workloads;
use tokio::sync::watch;

use super::{balancers::Balancers, config::Config, overlay_probes::OverlayProbes, saved_restrictions};
use crate::{
    containers::{BRIDGE, Containers},
    firewall,
    heartbeat::NodeHeartbeat,
    manager::LEADER_CHECK_INTERVAL,
    session::{ManagerUpdate, Session},
    view::{View, relayed_service},
};

/// While a node is connected to a manager, it renews its lease at least this often.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(8);
/// How far apart the leases of nodes can expire when they lose their managers at the same moment.
pub const LEASE_SPREAD: Duration = RENEWAL_INTERVAL.saturating_add(LEADER_CHECK_INTERVAL);
const LEASE_EXPIRED: &str = "the lease has run out, so new connections go to Swarm's own mesh";

pub enum Event {
    Start,
    Manager(Result<ManagerUpdate, String>),
    Containers(Result<Containers, String>),
    Firewall(Result<Rules, String>),
    /// Whether this gateway has answered a probe through the overlay.
    Probed(IpAddr, bool),
    /// Why this manager cannot serve the other nodes' agents, or None once it can.
    ServingPeers(Option<String>),
}

pub struct SwarmSource {
    node: NodeName,
    state_dir: PathBuf,
    preferences: underlay::Preferences,
    underlay: Underlay,
    aliases: Vec<IpAddr>,
    /// Whether the operator asks for encryption. An encrypted ingress network does too.
    wants_encryption: bool,
    has_wireguard: LazyCell<bool>,
    encryption: Option<Encryption>,
    view: View,
    balancers: Balancers,
    managers: watch::Sender<BTreeSet<IpAddr>>,
    heartbeat: watch::Sender<Option<NodeHeartbeat>>,
    probes: OverlayProbes,

    /// The manager that the session is connected to, or why there is none.
    manager: Result<IpAddr, String>,
    /// The last overlay range that was checked against the node's own networks, with the error if they overlap.
    checked_range: Option<(Subnet, Option<String>)>,
    has_containers: bool,
    docker_error: Option<String>,
    serving_peers_error: Option<String>,
    /// None until the rules were first read.
    firewall: Option<Result<Rules, String>>,
    trusts_firewall: bool,
    is_serving: bool,
    lease_length: Duration,
    lease: Option<Instant>,
    was_leased: bool,
}

impl SwarmSource {
    pub fn new(
        node: NodeName,
        options: &Options,
        config: &Config,
        underlay: Underlay,
        session: &Session,
        probes: OverlayProbes,
    ) -> Result<Self> {
        Ok(Self {
            state_dir: options.state_dir.clone(),
            underlay,
            preferences: options.for_underlay(),
            aliases: underlay::aliases(underlay.address)?,
            wants_encryption: options.encrypts,
            has_wireguard: LazyCell::new(|| wireguard::check_available().is_ok()),
            encryption: None,
            view: View::new(node.clone()),
            balancers: Balancers::new(&config.exec_root),
            managers: session.managers.clone(),
            heartbeat: session.heartbeat.clone(),
            probes,
            manager: Err("it has not connected to a manager yet".into()),
            checked_range: None,
            has_containers: false,
            docker_error: None,
            serving_peers_error: None,
            firewall: None,
            trusts_firewall: config.trusts_firewall,
            is_serving: false,
            lease_length: config.lease,
            // The previous agent's lease carries over, so that a restart hands no port back to Swarm.
            lease: selvedge_dataplane::lease_left()?.map(|left| Instant::now() + left),
            was_leased: false,
            node,
        })
    }

    fn handle_manager_update(&mut self, ManagerUpdate(update, manager, _permit): ManagerUpdate) {
        self.manager = Ok(manager);
        self.view.update(update);
        send_if_changed(&self.managers, self.view.managers());
        let until = Instant::now() + self.lease_length;
        let is_due = self.lease.is_none_or(|end| until > end + RENEWAL_INTERVAL.min(self.lease_length / 6));
        if is_due && self.is_serving && self.view.is_present() {
            self.lease = Some(until);
        }
    }

    fn handle_containers(&mut self, containers: Containers) {
        let may_have_new_ports = containers != *self.view.containers() || self.docker_error.is_some();
        self.view.set_containers(containers);
        self.has_containers = true;
        if may_have_new_ports {
            self.docker_error = allow_hairpins().err().map(|error| format!("{error:#}"));
        }
    }

    /// A range that would hide one of the node's own networks is not served.
    fn usable_network(&mut self) -> Option<Network> {
        let (mut network, range) = self.view.network().zip(self.view.range())?;
        network.capabilities.encrypts = self.encrypts();
        network.capabilities.closed_vni = self.closed_vni();
        if self.checked_range.as_ref().is_none_or(|(checked, _)| *checked != range) {
            let advice =
                |_: &str| "set another with the label selvedge.range of a config named selvedge".into();
            let with_range = Network { workloads: vec![range], ..network.clone() };
            let error = underlay::check_no_overlap(&with_range, self.underlay.address, advice).err();
            self.checked_range = Some((range, error.map(|error| format!("{error:#}"))));
        }
        self.checked_range.as_ref().filter(|(_, error)| error.is_none()).map(|_| network)
    }

    fn closed_vni(&self) -> Option<u32> {
        self.view.clear_ingress_vni().filter(|_| self.wants_encryption)
    }

    fn encrypts(&self) -> bool {
        self.wants_encryption || self.view.ingress_is_encrypted() && *self.has_wireguard
    }

    /// The bridge's subnet and the overlay's range. Firewall conflicts depend on them as well as on the rules.
    fn ranges(&self) -> (Option<Subnet>, Option<Subnet>) {
        (self.view.containers().subnet, self.view.range())
    }

    fn refresh_firewall_conflicts(&mut self) {
        let (bridge, overlay) = self.ranges();
        let rules = self.firewall.iter().flatten().filter(|_| !self.trusts_firewall);
        let device = Lane::main(self.encrypts()).name();
        let conflicts = rules.flat_map(|rules| firewall::find_conflicts(rules, device, bridge, overlay));
        self.view.set_firewall_conflicts(conflicts.collect());
    }

    /// The address itself never changes: that would make this machine another node of the Swarm. While the address is
    /// missing from its link, the last known values stay.
    fn refresh_underlay(&mut self) {
        let address = self.underlay.address;
        let interfaces =
            Routing::open().ok().and_then(|mut routing| underlay::interfaces(&mut routing, None).ok());
        let underlay = interfaces.and_then(|interfaces| self.preferences.on_interface(&interfaces, address));
        if let (Some(underlay), Ok(aliases)) = (underlay, underlay::aliases(address)) {
            (self.underlay, self.aliases) = (underlay, aliases);
        }
    }

    fn is_leased(&self) -> bool {
        self.lease.is_some_and(|end| end > Instant::now())
    }

    fn sync_state(&self) -> SyncState {
        // The previous agent's table keeps its ports until the probes have shown which of them this agent would take.
        let is_probing =
            self.is_leased() && self.view.unconfirmed_gateways().any(|(_, was_probed)| !was_probed);
        let can_serve = self.is_serving || (self.view.has_subnet() && !is_probing);
        SyncState {
            not_ready: None,
            is_complete: self.has_containers && self.firewall.is_some() && can_serve,
            stale: self.manager.clone().err(),
        }
    }

    /// Updates the heartbeat and the gateways to probe. There is no heartbeat before the containers are known, because an
    /// empty list would tell the Swarm that they are gone.
    fn publish(&mut self) {
        let tasks = self.view.containers().tasks.iter().map(|(id, task)| (id.clone(), task.report.clone()));
        let heartbeat = NodeHeartbeat {
            underlay: self.underlay,
            aliases: self.aliases.clone(),
            encryption: self.encryption,
            is_serving: self.is_serving,
            is_resuming: !self.is_serving && self.is_leased(),
            tasks: tasks.collect(),
            firewall_conflicts: self.view.firewall_conflicts().to_vec(),
        };
        send_if_changed(&self.heartbeat, self.has_containers.then_some(heartbeat));
        self.probes.set_gateways(self.view.unconfirmed_gateways().map(|(gateway, _)| gateway).collect());
    }

    fn problems(&self) -> Vec<Problem> {
        let node = || Subject::Node(self.node.clone());
        let mut problems = Vec::from_iter(self.view.problems());
        if let Some(Err(error)) = &self.firewall {
            problems
                .push(Problem::error(node(), format!("cannot get past Docker's firewall rules: {error}")));
        }
        if let Some((_, Some(error))) = &self.checked_range {
            problems.push(Problem::error(node(), error));
        }
        if let Some(error) = &self.serving_peers_error {
            problems.push(Problem::warning(
                node(),
                format!("it cannot serve the other nodes as a manager: {error}"),
            ));
        }
        problems.extend(self.docker_error.iter().map(|error| Problem::warning(node(), error)));
        problems
    }

    fn explain(&self, query: Query, TraceResponse { explanation, namespace }: &mut TraceResponse) {
        let owner = explanation.owner.as_ref();
        if let Some((network, service)) = self.view.owner_of(query.to.ip()) {
            *namespace = self.balancers.path(network).filter(|_| self.is_leased());
            explanation.not_balanced_reason = Some(format!(
                "service {service:?} has this address, on a network that Selvedge does not balance on this node; trace it where a client runs"
            ));
        } else if let Some(refusal) =
            owner.and_then(|owner| self.view.refusal_at(&owner.service, query.to.ip()))
        {
            explanation.not_balanced_reason = Some(refusal);
        } else if !self.is_leased() && !explanation.is_restricted {
            explanation.not_balanced_reason = Some(LEASE_EXPIRED.into());
        }
        explanation
            .problems
            .extend(self.view.problems_at(query.protocol, query.to.port()).map(ToString::to_string));
    }
}

impl Catalog for SwarmSource {
    fn workload_at(&self, address: IpAddr, _: &Cluster, _: &Workloads) -> Option<WorkloadName> {
        self.view.task_at(address)
    }

    fn list_workloads(&self, query: WorkloadQuery, _: &Workloads, reply: SyncSender<WorkloadList>) {
        let workloads = self.view.list_tasks().filter(|task| task.name.matches(&query)).collect();
        _ = reply.send(WorkloadList { workloads, warning: None });
    }

    fn service_at(&self, frontend: Frontend, planner: &Planner) -> Option<ServiceName> {
        let of_virtual_address = self.view.owner_of(frontend.address).map(|(_, name)| ServiceName::new(name));
        of_virtual_address.or_else(|| planned_service(frontend, planner).as_ref().map(relayed_service))
    }

    fn services(&self, _: &Cluster, wanted: &dyn Fn(&ServiceName) -> bool) -> Vec<ServiceSummary> {
        self.view.list_services(wanted)
    }

    fn policies(&self, _: &Cluster) -> Vec<PolicySummary> {
        self.view.list_restrictions()
    }

    fn has_agent(&self, name: &NodeName, _: &Node) -> bool {
        self.view.has_agent(name)
    }

    fn hostnames(&self) -> Hostnames {
        self.view.hostnames()
    }
}

impl Source for SwarmSource {
    type Event = Event;

    fn handle(&mut self, event: Event) -> Update {
        let (inputs, has_new_rules) = ((self.ranges(), self.encrypts()), matches!(event, Event::Firewall(_)));
        match event {
            Event::Start => {}
            Event::Probed(gateway, is_reachable) => self.view.set_reachable(gateway, is_reachable),
            Event::Manager(Ok(update)) => self.handle_manager_update(update),
            Event::Manager(Err(error)) => self.manager = Err(error),
            Event::Containers(Ok(containers)) => self.handle_containers(containers),
            Event::Containers(Err(error)) => self.docker_error = Some(error),
            Event::Firewall(rules) => self.firewall = Some(rules),
            Event::ServingPeers(error) => self.serving_peers_error = error,
        }
        if has_new_rules || inputs != (self.ranges(), self.encrypts()) {
            self.refresh_firewall_conflicts();
        }
        let mut changes = vec![Change::Network(self.usable_network())];
        let taken = self.view.take_changes(Instant::now());
        changes.extend(taken.host);
        if let Some(restrictions) = self.view.take_restrictions(self.closed_vni()) {
            saved_restrictions::save(&self.state_dir, restrictions);
        }

        let mut namespaces = Vec::new();
        for (network, changes) in taken.networks {
            namespaces
                .extend(self.balancers.path(&network).map(|path| NamespaceUpdate::Change(path, changes)));
        }
        let sync = self.sync_state();
        if sync.is_complete {
            namespaces.extend(self.balancers.refresh(&self.view));
        } else {
            self.publish();
        }
        Update {
            changes: Changes::Incremental(changes),
            namespaces,
            sync: Some(sync),
            lease: self.lease,
            ..Update::default()
        }
    }

    fn observe(&mut self, node: Observation<'_>) -> Update {
        if node.interfaces_changed {
            self.refresh_underlay();
        }
        Update { sync: Some(self.sync_state()), problems: Some(self.problems()), ..Update::default() }
    }

    /// The heartbeat names a task only once the kernel relays to it, so it is sent from here.
    fn report(&mut self, outcome: &Outcome<'_>) {
        let is_serving =
            outcome.not_ready_reason.is_none() && self.firewall.as_ref().is_some_and(Result::is_ok);
        if is_serving && !self.is_serving {
            tracing::info!("serving the Swarm's ports and virtual addresses");
        }
        if self.was_leased && !self.is_leased() {
            tracing::warn!("{LEASE_EXPIRED}");
        }
        self.encryption = outcome.encryption;
        (self.is_serving, self.was_leased) = (is_serving, self.is_leased());
        self.publish();
    }

    fn inspect(&self, inquiry: Inquiry<'_>) {
        match inquiry {
            Inquiry::Status(status) => {
                let left =
                    self.lease.map_or(Duration::ZERO, |end| end.saturating_duration_since(Instant::now()));
                status.swarm = Some(SwarmStatus {
                    summary: self.view.summary(),
                    manager: self.manager.clone().ok(),
                    networks: self.balancers.count(),
                    lease_seconds: left.as_secs(),
                    hostnames: self.view.hostnames(),
                });
            }
            Inquiry::Members(members) => {
                members
                    .unchecked
                    .push("Swarm's own overlay networks, which `selvedge doctor` pings across".into());
            }
            Inquiry::Trace { query, response, .. } => self.explain(query, response),
        }
    }
}

/// With `br_netfilter`, a task that calls its own published port may be given itself, on the bridge.
fn allow_hairpins() -> Result<()> {
    let mut routing = Routing::open()?;
    let Some(bridge) = routing.link(BRIDGE)? else { return Ok(()) };
    for port in routing.links()?.into_iter().filter(|link| link.bridge == Some(bridge.index)) {
        // The port may have just gone.
        _ = routing.set_hairpin(port.index);
    }
    Ok(())
}
