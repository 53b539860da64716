//! The driver's side of a Swarm.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    path::PathBuf,
    sync::mpsc::SyncSender,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_dataplane::tunnel;
use selvedge_docker::firewall::Rules;
use selvedge_model::{Change, Cluster, Network, NodeName, Problem, Subject, Subnet};
use selvedge_netlink::route::Routing;
use selvedge_plan::{Planner, Query};
use selvedge_protocol::{Position, call::Underlay};
use selvedge_swarm::{
    NodeHeartbeat, View,
    containers::{BRIDGE, Containers},
    firewall,
    manager::LEADER_CHECK_INTERVAL,
    session::{ManagerUpdate, Session},
};
use selvedge_workloads::Workloads;
use tokio::sync::watch;

use super::{Swarm, balancer::Balancers, saved_restrictions};
use crate::{
    Directories, Options, Status, SwarmStatus,
    own_workloads::OwnWorkloads,
    source::{Outcome, Source, post},
    trace::Traced,
    underlay,
};

/// The longest that a node lets its lease run down while it hears a manager.
const RENEWAL: Duration = Duration::from_secs(8);
/// How far apart the leases of nodes end that lost their managers at the same moment.
pub const LEASE_SPREAD: Duration = RENEWAL.saturating_add(LEADER_CHECK_INTERVAL);
const LAPSED: &str = "the lease has run out, so Swarm's own mesh has new connections";

/// Each error says why that cannot be heard or done.
pub enum News {
    Start,
    Manager(Result<ManagerUpdate, String>),
    Containers(Result<Containers, String>),
    Firewall(Result<Rules, String>),
    /// Whether this gateway has answered through the overlay.
    Reached(IpAddr, bool),
    /// Why this node cannot serve the others, although it is a manager.
    Managing(Option<String>),
}

pub struct Managers {
    node: NodeName,
    state_dir: PathBuf,
    underlay: Underlay,
    aliases: Vec<IpAddr>,
    view: View,
    balancers: Balancers,
    managers: watch::Sender<BTreeSet<IpAddr>>,
    heartbeat: watch::Sender<Option<NodeHeartbeat>>,
    unreached: watch::Sender<BTreeSet<IpAddr>>,

    /// The one that is heard, or why none is.
    manager: Result<IpAddr, String>,
    /// The last that was checked against the node's own networks, and why it cannot be used.
    range: Option<(Subnet, Option<String>)>,
    has_containers: bool,
    docker_fault: Option<String>,
    managing_fault: Option<String>,
    firewall: Option<Result<Rules, String>>,
    trusts_firewall: bool,
    is_serving: bool,
    lease_length: Duration,
    lease: Option<Instant>,
    was_leased: bool,
}

impl Managers {
    pub fn new(
        node: NodeName,
        options: &Options,
        swarm: &Swarm,
        underlay: Underlay,
        session: &Session,
        unreached: watch::Sender<BTreeSet<IpAddr>>,
    ) -> Result<Self> {
        Ok(Self {
            aliases: underlay::aliases(underlay.address)?,
            state_dir: options.directories.state.clone(),
            view: View::new(node.clone()),
            balancers: Balancers::new(
                node.clone(),
                &swarm.exec_root,
                options.for_dataplane(),
                options.check_period,
            ),
            managers: session.managers.clone(),
            heartbeat: session.heartbeat.clone(),
            manager: Err("it has not heard from a manager yet".into()),
            range: None,
            has_containers: false,
            docker_fault: None,
            managing_fault: None,
            firewall: None,
            trusts_firewall: swarm.trusts_firewall,
            is_serving: false,
            lease_length: swarm.lease,
            // What an earlier agent had goes on, so that a restart hands nothing back.
            lease: selvedge_dataplane::lease_left()?.map(|left| Instant::now() + left),
            was_leased: false,
            node,
            underlay,
            unreached,
        })
    }

    fn hear_manager(&mut self, ManagerUpdate(update, manager, _permit): ManagerUpdate) {
        self.manager = Ok(manager);
        self.view.update(update);
        post(&self.managers, self.view.managers());
        let until = Instant::now() + self.lease_length;
        if self.view.is_present()
            && self.is_serving
            && self.lease.is_none_or(|end| until > end + RENEWAL.min(self.lease_length / 6))
        {
            self.lease = Some(until);
            self.balancers.renew(self.lease);
        }
    }

    /// A range that would hide one of the node's own networks is not served.
    fn usable_network(&mut self) -> Option<Network> {
        let (network, range) = self.view.network().zip(self.view.range())?;
        if self.range.as_ref().is_none_or(|(checked, _)| *checked != range) {
            let advice =
                |_: &str| "set another with the label selvedge.range of a config named selvedge".into();
            let whole = Network { workloads: vec![range], ..network.clone() };
            let fault = underlay::check_apart(&whole, self.underlay.address, advice).err();
            self.range = Some((range, fault.map(|why| format!("{why:#}"))));
        }
        self.range.as_ref().filter(|(_, fault)| fault.is_none()).map(|_| network)
    }

    /// What the firewall_conflicts follow from, besides the rules.
    fn ranges(&self) -> (Option<Subnet>, Option<Subnet>) {
        (self.view.containers().subnet, self.view.range())
    }

    fn find_firewall_conflicts(&mut self) {
        let ((bridge, overlay), rules) = (self.ranges(), self.firewall.iter().flatten());
        let firewall_conflicts = rules
            .filter(|_| !self.trusts_firewall)
            .flat_map(|it| firewall::find_conflicts(it, tunnel::link_name(), bridge, overlay));
        self.view.set_firewall_conflicts(firewall_conflicts.collect());
    }

    fn is_leased(&self) -> bool {
        self.lease.is_some_and(|end| end > Instant::now())
    }

    fn try_overlay(&self) {
        post(&self.unreached, self.view.unconfirmed_gateways().map(|(gateway, _)| gateway).collect());
    }

    /// Not before the containers are known: an empty list would tell the Swarm that they are gone.
    fn attend(&self) {
        let firewall_conflicts = self.view.firewall_conflicts().to_vec();
        let (underlay, aliases, is_serving) = (self.underlay, self.aliases.clone(), self.is_serving);
        let tasks =
            self.view.containers().tasks.iter().map(|(id, it)| (id.clone(), it.report.clone())).collect();
        let is_resuming = !is_serving && self.is_leased();
        let heartbeat =
            NodeHeartbeat { underlay, aliases, is_serving, is_resuming, tasks, firewall_conflicts };
        post(&self.heartbeat, self.has_containers.then_some(heartbeat));
    }
}

impl Source for Managers {
    type News = News;

    fn hear(&mut self, news: News, cluster: &mut Cluster, _: &mut OwnWorkloads) -> Option<String> {
        let (ranges, has_new_rules) = (self.ranges(), matches!(news, News::Firewall(_)));
        match news {
            News::Start => {}
            News::Reached(gateway, has_answered) => self.view.set_reachable(gateway, has_answered),
            News::Manager(Ok(heard)) => self.hear_manager(heard),
            News::Manager(Err(why)) => self.manager = Err(why),
            News::Containers(Ok(containers)) => {
                let is_due = containers != *self.view.containers() || self.docker_fault.is_some();
                self.view.set_containers(containers);
                self.has_containers = true;
                self.docker_fault =
                    is_due.then(allow_hairpins).and_then(Result::err).map(|why| format!("{why:#}"));
            }
            News::Containers(Err(why)) => self.docker_fault = Some(why),
            News::Firewall(found) => self.firewall = Some(found),
            News::Managing(fault) => self.managing_fault = fault,
        }
        if has_new_rules || ranges != self.ranges() {
            self.find_firewall_conflicts();
        }
        cluster.apply(Change::Network(self.usable_network()));
        let changes = self.view.take_changes(Instant::now());
        if let Some(restrictions) = self.view.take_restrictions() {
            saved_restrictions::save(&self.state_dir, restrictions);
        }
        changes.host.into_iter().for_each(|change| cluster.apply(change));
        changes
            .networks
            .into_iter()
            .for_each(|(network, changes)| self.balancers.serve(&network, changes, self.lease));
        if self.is_complete() {
            self.balancers.look_around(&self.view, self.lease);
        } else {
            self.attend();
            self.try_overlay();
        }
        self.manager.clone().err()
    }

    /// The address is Swarm's to change, which makes this machine another node.
    fn hear_of_interfaces(&mut self) {
        let address = self.underlay.address;
        // While the address is gone, what was known of it will do.
        if let (Ok(underlay), Ok(aliases)) =
            (underlay::survey(address, Some(address), false), underlay::aliases(address))
        {
            (self.underlay, self.aliases) = (underlay, aliases);
        }
    }

    fn hear_of_unreachable(&mut self, nodes: &BTreeSet<NodeName>) {
        self.balancers.set_unreachable(nodes);
    }

    fn pause_repair(&mut self, time: Duration) {
        self.balancers.pause_repair(time);
    }

    fn is_complete(&self) -> bool {
        // An earlier agent's table keeps its ports until it is known which of them this one would take.
        let is_trying = self.is_leased() && self.view.unconfirmed_gateways().any(|(_, was_tried)| !was_tried);
        self.has_containers
            && self.firewall.is_some()
            && (self.is_serving || (self.view.has_subnet() && !is_trying))
    }

    fn position(&self) -> Option<Position> {
        None
    }

    fn lease(&self) -> Option<Instant> {
        self.lease
    }

    fn problems(&self) -> Vec<Problem> {
        let own = || Subject::Node(self.node.clone());
        let firewall = self.firewall.iter().filter_map(|found| found.as_ref().err());
        let errors = (firewall.map(|why| format!("cannot get past Docker's firewall rules: {why}")))
            .chain(self.range.iter().filter_map(|(_, fault)| fault.clone()));
        let warnings = (self
            .managing_fault
            .iter()
            .map(|why| format!("it cannot serve the other nodes as a manager: {why}")))
        .chain(self.docker_fault.clone());
        (errors.map(|why| Problem::error(own(), why)).chain(warnings.map(|why| Problem::warning(own(), why))))
            .chain(self.view.problems())
            .chain(self.balancers.problems())
            .collect()
    }

    /// Docker attaches them.
    fn wants_workloads(&self, _: &Outcome<'_>) -> bool {
        false
    }

    fn announce(&mut self, _: &Directories) -> Result<()> {
        Ok(())
    }

    fn report_workloads(&self, _: &Workloads) {}

    /// Only now does the kernel relay to the tasks that are named.
    fn report(&mut self, outcome: &Outcome<'_>) {
        let is_serving = outcome.obstacle.is_none() && self.firewall.as_ref().is_some_and(Result::is_ok);
        if is_serving && !self.is_serving {
            tracing::info!("serving the Swarm's ports and virtual addresses");
        }
        if self.was_leased && !self.is_leased() {
            tracing::warn!("{LAPSED}");
        }
        (self.is_serving, self.was_leased) = (is_serving, self.is_leased());
        self.attend();
        self.try_overlay();
    }

    fn explain(&self, planner: &Planner, query: Query, reply: SyncSender<Traced>) {
        let mut explanation = selvedge_plan::explain(planner, query, |_| Vec::new());
        if let Some((network, service)) = self.view.owner_of(query.to.ip()) {
            if self.is_leased() && self.balancers.explain(network, query, &reply) {
                return;
            }
            explanation.not_balanced_reason = Some(format!(
                "service {service:?} has this address, on a network that Selvedge does not balance on this node; trace it where a client runs"
            ));
        } else if !self.is_leased() {
            let obstacle = explanation.not_balanced_reason.take().filter(|_| explanation.is_restricted);
            explanation.not_balanced_reason = obstacle.or(Some(LAPSED.into()));
        }
        explanation
            .problems
            .extend(self.view.problems_at(query.protocol, query.to.port()).map(ToString::to_string));
        _ = reply.send(Traced { explanation, namespace: None });
    }

    fn describe(&self, status: &mut Status) {
        let left = self.lease.map_or(Duration::ZERO, |end| end.saturating_duration_since(Instant::now()));
        let (summary, manager) = (self.view.summary(), self.manager.clone().ok());
        status.swarm = Some(SwarmStatus {
            summary,
            manager,
            networks: self.balancers.count(),
            lease_seconds: left.as_secs(),
        });
    }
}

/// With `br_netfilter`, a task that calls its own published port may be given itself, on the bridge.
fn allow_hairpins() -> Result<()> {
    let mut routing = Routing::open()?;
    let Some(bridge) = routing.link(BRIDGE)? else { return Ok(()) };
    for port in routing.links()?.into_iter().filter(|link| link.bridge == Some(bridge.index)) {
        // One that has just gone needs nothing.
        _ = routing.set_hairpin(port.index);
    }
    Ok(())
}
