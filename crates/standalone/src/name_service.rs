//! Serves the cluster's names.
//!
//! The name server's address is a service like any other, and its one backend is this agent. Before the agent exits, it
//! makes other nodes' agents the backends, so that no lookup fails during a restart. They are always the backends of a
//! standby frontend, to which the kernel turns if the agent is killed.

use std::{
    collections::{BTreeSet, HashSet},
    iter,
    net::{IpAddr, SocketAddr, TcpStream},
    ops::Range,
    path::PathBuf,
    sync::RwLockWriteGuard,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_dataplane::hold_dns_queries;
use selvedge_dns::{Directory, Listening, Member, Server};
use selvedge_model::{
    Backend, BackendGroup, BackendState, Change, Cluster, DNS_PORT, Frontend, GroupId, NodeName, Origin,
    Port, Problem, Protocol, Scope, Service, ServiceName, Subject, Target, Timestamp, WorkloadId,
};
use selvedge_workloads::Workloads;
use tokio::{runtime::Handle, task::JoinHandle};

use crate::waker::Waker;

/// At most this many other nodes answer in this one's place.
const MAX_FALLBACKS: usize = 8;
/// How long such a node has to show that its agent is running.
const FALLBACK_TIMEOUT: Duration = Duration::from_millis(300);
/// For this long after a start, responses from the previous agent's fallbacks are still let through.
const OVERLAP: Duration = Duration::from_secs(5);
/// Any user can take [`DNS_PORT`] while the agent is stopped, but only root can take one of these.
const SPARE_PORTS: Range<u16> = 740..750;
const BIND_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The named target ports, which keep the backends of the two frontends apart.
const ACTIVE: &str = "active";
const STANDBY: &str = "standby";

pub struct NameService {
    node: NodeName,
    server: Server,
    phase: Phase,
    /// The nodes whose agents would answer without regard to networks, and so must not answer for this one.
    pub flat_nodes: BTreeSet<NodeName>,
    /// This node's workloads that are in the directory.
    listed: HashSet<WorkloadId>,
    /// The gateway addresses that the sockets are bound to.
    addresses: Vec<IpAddr>,
    listening: Option<Listening>,
    /// Why the server cannot listen on [`DNS_PORT`].
    failure: Option<String>,
    /// The port that it listens on meanwhile, in case no other node can answer.
    spare: Option<(u16, Listening)>,
    /// A timer that wakes the source to try [`DNS_PORT`] again.
    retry: Option<JoinHandle<()>>,
    runtime: Handle,
    waker: Waker,
}

enum Phase {
    Serving {
        since: Instant,
    },
    /// `own` is this agent's state as a backend.
    Leaving {
        fallbacks: Vec<NodeName>,
        own: BackendState,
    },
    /// The agent is about to exit, and no other node can answer.
    Holding,
}

impl NameService {
    pub fn start(node: NodeName, resolv_conf: PathBuf, waker: Waker) -> Result<Self> {
        let service = Self {
            node,
            server: Server::start(resolv_conf)?,
            phase: Phase::Serving { since: Instant::now() },
            flat_nodes: BTreeSet::new(),
            listed: HashSet::new(),
            addresses: Vec::new(),
            listening: None,
            failure: None,
            spare: None,
            retry: None,
            runtime: Handle::current(),
            waker,
        };
        service.wake_after(OVERLAP);
        Ok(service)
    }

    fn wake_after(&self, time: Duration) -> JoinHandle<()> {
        let waker = self.waker.clone();
        self.runtime.spawn(async move {
            tokio::time::sleep(time).await;
            waker.wake();
        })
    }

    pub fn directory(&self) -> RwLockWriteGuard<'_, Directory> {
        self.server.directory()
    }

    /// Returns the workloads that were added, changed or removed.
    pub fn set_local_workloads(
        &mut self,
        workloads: &Workloads,
        drained: &BTreeSet<WorkloadId>,
        is_awaited: impl Fn(&WorkloadId) -> bool,
    ) -> Vec<WorkloadId> {
        let mut directory = self.server.directory();
        let mut changed = Vec::from_iter(self.listed.extract_if(|id| workloads.get(id).is_none()));
        for gone in &changed {
            directory.set_member(&self.node, gone, None);
        }
        for (id, workload) in workloads.iter() {
            let member = Member {
                workload: workload.clone(),
                is_drained: drained.contains(id),
                is_awaited: is_awaited(id),
            };
            if directory.member(&self.node, id) != Some(&member) {
                directory.set_member(&self.node, id, Some(member));
                changed.push(id.clone());
            }
            self.listed.insert(id.clone());
        }
        changed
    }

    fn listen(&mut self, addresses: Vec<IpAddr>) {
        if self.addresses != addresses {
            (self.addresses, self.listening, self.spare) = (addresses, None, None);
        }
        if self.listening.is_some() {
            return;
        }
        match self.server.listen(&self.addresses, DNS_PORT) {
            Ok(listening) => (self.listening, self.failure, self.spare) = (Some(listening), None, None),
            Err(error) => {
                if self.spare.is_none() {
                    let open = |port| Some((port, self.server.listen(&self.addresses, port).ok()?));
                    self.spare = SPARE_PORTS.into_iter().find_map(open);
                }
                let spare = self.spare.as_ref().map(|(port, _)| format!(", or else this one on port {port}"));
                self.failure = Some(format!(
                    "cannot listen on port {DNS_PORT}, so other nodes answer for names{}: {error}; \
                     `ss -tuanp` names the process that has the port",
                    spare.unwrap_or_default()
                ));
                if let Some(earlier) = self.retry.replace(self.wake_after(BIND_RETRY_INTERVAL)) {
                    earlier.abort();
                }
            }
        }
    }

    /// Opens the sockets if need be, and returns the name server's service with its backends.
    pub fn refresh(&mut self, cluster: &Cluster) -> Vec<Change> {
        self.listen(gateways(cluster, &self.node));
        let (own, fallbacks, fallback_state) = match &self.phase {
            Phase::Leaving { fallbacks, own } => (*own, fallbacks.clone(), BackendState::Ready),
            _ if self.failure.is_some() => {
                // A host firewall may block the spare port, so it is only the last resort.
                let own = if self.spare.is_some() { BackendState::Draining } else { BackendState::Down };
                (own, self.candidates(cluster), BackendState::Ready)
            }
            Phase::Serving { since } if since.elapsed() < OVERLAP => {
                (BackendState::Ready, self.candidates(cluster), BackendState::Draining)
            }
            Phase::Serving { .. } | Phase::Holding => (BackendState::Ready, Vec::new(), BackendState::Down),
        };
        let spare_port = self.spare.as_ref().map(|&(port, _)| port);
        let nodes =
            fallbacks.iter().map(|node| (node, fallback_state, None)).chain([(&self.node, own, spare_port)]);
        let standby = match &self.phase {
            Phase::Serving { .. } => self.candidates(cluster),
            Phase::Leaving { fallbacks, .. } => fallbacks.clone(),
            Phase::Holding => Vec::new(),
        };
        let standby = standby.iter().map(|node| (node, BackendState::Ready, None));
        vec![
            group(cluster, ACTIVE, nodes),
            group(cluster, STANDBY, standby),
            Change::Service(ServiceName::of_name_servers(), service(cluster)),
        ]
    }

    /// Returns the next step of a shutdown. The first sends new queries to other nodes, if any can answer. The second takes
    /// this agent out altogether: a draining backend keeps its UDP flows, so a resolver that reuses its port would still
    /// be sent here. If no other node can answer, queries are held for the next agent instead.
    pub fn shut_down(&mut self, cluster: &Cluster) -> Option<Vec<Change>> {
        match &mut self.phase {
            Phase::Serving { .. } => {
                let fallbacks = self.live_candidates(cluster);
                if fallbacks.is_empty() {
                    self.phase = Phase::Holding;
                    return Some(vec![group(cluster, STANDBY, iter::empty())]);
                }
                self.phase = Phase::Leaving { fallbacks, own: BackendState::Draining };
            }
            Phase::Holding => {
                if let Err(error) = hold_dns_queries(cluster.network()?.families()) {
                    tracing::warn!("lookups will fail until the agent is back: {error:#}");
                }
                return None;
            }
            Phase::Leaving { own: BackendState::Down, .. } => return None,
            Phase::Leaving { own, .. } => *own = BackendState::Down,
        }
        Some(self.refresh(cluster))
    }

    fn live_candidates(&self, cluster: &Cluster) -> Vec<NodeName> {
        let is_live = |node: &NodeName| {
            let server = gateways(cluster, node).first().map(|&gateway| SocketAddr::new(gateway, DNS_PORT));
            server.is_some_and(|server| TcpStream::connect_timeout(&server, FALLBACK_TIMEOUT).is_ok())
        };
        thread::scope(|scope| {
            let check = |node| scope.spawn(move || Some(node).filter(is_live));
            let checks: Vec<_> = self.candidates(cluster).into_iter().map(check).collect();
            checks.into_iter().filter_map(|check| check.join().ok()?).collect()
        })
    }

    /// The nodes that follow this one by name. That spreads the load, and gives this node's next agent the same ones.
    fn candidates(&self, cluster: &Cluster) -> Vec<NodeName> {
        let mut others: Vec<_> = cluster.nodes().map(|(name, _)| name).collect();
        others.retain(|&name| *name != self.node && !self.flat_nodes.contains(name));
        others.retain(|&name| !cluster.unreachable().contains(name));
        others.sort_by_key(|&name| (*name < self.node, name));
        others.into_iter().take(MAX_FALLBACKS).cloned().collect()
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let withheld = self.server.withheld_names(&self.node, &self.listed);
        let warning = |message| Problem::warning(Subject::Node(self.node.clone()), message);
        self.failure.clone().into_iter().chain(withheld).map(warning)
    }
}

/// A node's own addresses in its workload subnets.
pub fn gateways(cluster: &Cluster, node: &NodeName) -> Vec<IpAddr> {
    cluster.node(node).iter().flat_map(|node| &node.subnets).map(|subnet| subnet.gateway()).collect()
}

/// The backends of the frontend whose target port is named `target`. Each node has a state, and may have its own port.
fn group<'a>(
    cluster: &Cluster,
    target: &str,
    nodes: impl Iterator<Item = (&'a NodeName, BackendState, Option<u16>)>,
) -> Change {
    let backends = nodes.flat_map(|(node, state, port)| {
        let backend = move |address| Backend { port, ..Backend::new(address, Some(node.clone()), state) };
        gateways(cluster, node).into_iter().map(backend)
    });
    let name = ServiceName::of_name_servers();
    let id = GroupId::new(format!("{name}/{target}"));
    let named_ports = [(target.into(), DNS_PORT)].into();
    Change::Group(id, Some(BackendGroup { services: vec![name], named_ports, backends: backends.collect() }))
}

/// It counts as the youngest service, so it loses any conflict over its address and port.
fn service(cluster: &Cluster) -> Option<Service> {
    let network = cluster.network()?;
    let active = network.name_servers().map(|address| (address, ACTIVE));
    let standby = network.standby_name_servers().map(|address| (address, STANDBY));
    let mut ports = Vec::new();
    for (address, target) in active.chain(standby) {
        for protocol in [Protocol::Udp, Protocol::Tcp] {
            let frontend = Frontend { address, protocol, port: 53 };
            ports.push(Port::new(frontend, Origin::Allocated, Scope::Virtual, Target::Named(target.into())));
        }
    }
    Some(Service { created: Timestamp(u64::MAX), ports })
}
