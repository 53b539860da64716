//! Serves the cluster's names. The name server's address is a service like any other, whose one backend is this agent.
//! An agent that ends makes other nodes' agents the backends, so nobody notices a restart.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr, TcpStream},
    ops::Range,
    path::PathBuf,
    sync::RwLockWriteGuard,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_dns::{Directory, Listening, Member, Server};
use selvedge_model::{
    Backend, BackendGroup, BackendState, Change, Cluster, DNS_PORT, Frontend, GroupId, NodeName, Origin,
    Port, Problem, Protocol, Scope, Service, ServiceName, Subject, Target, Timestamp, WorkloadId,
};
use selvedge_workloads::Workloads;
use tokio::{runtime::Handle, task::JoinHandle};

use super::Bell;
use crate::own_workloads::OwnWorkloads;

/// How many other nodes may stand in.
const DEPUTIES: usize = 8;
/// How long one gets to show that its agent runs.
const ROLL_CALL: Duration = Duration::from_millis(300);
/// How long after a start their answers are still let through.
const OVERLAP: Duration = Duration::from_secs(5);
/// Any user can take [`DNS_PORT`] while the agent is away, but not one of these.
const SPARE_PORTS: Range<u16> = 740..750;
const BIND_RETRY: Duration = Duration::from_secs(1);

pub struct Names {
    node: NodeName,
    server: Server,
    phase: Phase,
    /// This node's workloads that the directory has.
    listed: HashSet<WorkloadId>,
    /// The gateways that the sockets are for.
    addresses: Vec<IpAddr>,
    listening: Option<Listening>,
    /// Why it cannot listen on [`DNS_PORT`].
    failure: Option<String>,
    /// While it cannot, a port for the case that no other node can answer.
    spare: Option<(u16, Listening)>,
    /// Wakes the driver to try again.
    retry: Option<JoinHandle<()>>,
    runtime: Handle,
    bell: Bell,
}

enum Phase {
    Serving {
        since: Instant,
    },
    /// `own` is this agent's state as a backend.
    Leaving {
        deputies: Vec<NodeName>,
        own: BackendState,
    },
}

impl Names {
    pub fn start(node: NodeName, resolv_conf: PathBuf, bell: Bell) -> Result<Self> {
        let names = Self {
            node,
            server: Server::start(resolv_conf)?,
            phase: Phase::Serving { since: Instant::now() },
            listed: HashSet::new(),
            addresses: Vec::new(),
            listening: None,
            failure: None,
            spare: None,
            retry: None,
            runtime: Handle::current(),
            bell,
        };
        names.ring_after(OVERLAP);
        Ok(names)
    }

    fn ring_after(&self, time: Duration) -> JoinHandle<()> {
        let bell = self.bell.clone();
        self.runtime.spawn(async move {
            tokio::time::sleep(time).await;
            bell.ring();
        })
    }

    pub fn directory(&self) -> RwLockWriteGuard<'_, Directory> {
        self.server.directory()
    }

    /// Puts this node's workloads in the directory.
    pub fn list(
        &mut self,
        workloads: &Workloads,
        own: &OwnWorkloads,
        is_awaited: impl Fn(&WorkloadId) -> bool,
    ) {
        let mut directory = self.server.directory();
        for gone in self.listed.extract_if(|id| workloads.get(id).is_none()) {
            directory.set_member(&self.node, &gone, None);
        }
        for (id, workload) in workloads.iter() {
            let (is_drained, is_awaited) = (own.is_drained(id, workload), is_awaited(id));
            directory.set_member(
                &self.node,
                id,
                Some(Member { workload: workload.clone(), is_drained, is_awaited }),
            );
            self.listed.insert(id.clone());
        }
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
            Err(why) => {
                if self.spare.is_none() {
                    let open = |port| Some((port, self.server.listen(&self.addresses, port).ok()?));
                    self.spare = SPARE_PORTS.into_iter().find_map(open);
                }
                let spare = self.spare.as_ref().map(|(port, _)| format!(", or else this one on port {port}"));
                self.failure = Some(format!(
                    "cannot listen on port {DNS_PORT}, so other nodes answer for names{}: {why}; \
                     `ss -tuanp` names the process that has the port",
                    spare.unwrap_or_default()
                ));
                if let Some(earlier) = self.retry.replace(self.ring_after(BIND_RETRY)) {
                    earlier.abort();
                }
            }
        }
    }

    pub fn serve(&mut self, cluster: &mut Cluster) {
        self.listen(gateways(cluster, &self.node));
        let (own, deputies, theirs) = match &self.phase {
            Phase::Leaving { deputies, own } => (*own, deputies.clone(), BackendState::Ready),
            _ if self.failure.is_some() => {
                // A host firewall may block the spare port, so it is only the last resort.
                let own = if self.spare.is_some() { BackendState::Draining } else { BackendState::Down };
                (own, self.candidates(cluster), BackendState::Ready)
            }
            Phase::Serving { since } if since.elapsed() < OVERLAP => {
                (BackendState::Ready, self.candidates(cluster), BackendState::Draining)
            }
            Phase::Serving { .. } => (BackendState::Ready, Vec::new(), BackendState::Down),
        };
        let spare_port = self.spare.as_ref().map(|&(port, _)| port);
        let nodes = deputies.iter().map(|node| (node, theirs, None)).chain([(&self.node, own, spare_port)]);
        let backends = nodes.flat_map(|(node, state, port)| {
            let backend = move |at| Backend { port, ..Backend::new(at, Some(node.clone()), state) };
            gateways(cluster, node).into_iter().map(backend)
        });
        let name = ServiceName::of_name_servers();
        let group =
            BackendGroup { services: vec![name.clone()], backends: backends.collect(), ..Default::default() };
        let service = service(cluster);
        cluster.apply(Change::Group(GroupId::new(name.as_str()), Some(group)));
        cluster.apply(Change::Service(name, service));
    }

    /// Returns whether any other node can stand in.
    pub fn hand_over(&mut self, cluster: &mut Cluster) -> bool {
        let answers = |node: &NodeName| {
            let at = gateways(cluster, node).first().map(|&gateway| SocketAddr::new(gateway, DNS_PORT));
            at.is_some_and(|at| TcpStream::connect_timeout(&at, ROLL_CALL).is_ok())
        };
        let deputies: Vec<_> = thread::scope(|scope| {
            let call = |node| scope.spawn(move || Some(node).filter(answers));
            let calls: Vec<_> = self.candidates(cluster).into_iter().map(call).collect();
            calls.into_iter().filter_map(|call| call.join().ok()?).collect()
        });
        if deputies.is_empty() {
            return false;
        }
        self.phase = Phase::Leaving { deputies, own: BackendState::Draining };
        self.serve(cluster);
        true
    }

    /// A draining backend keeps its UDP flows, so a resolver that used its port again would be sent to an agent that is gone.
    pub fn withdraw(&mut self, cluster: &mut Cluster) {
        if let Phase::Leaving { own, .. } = &mut self.phase {
            *own = BackendState::Down;
            self.serve(cluster);
        }
    }

    /// Those that follow this node by name, so that each node has others, and the next agent here the same.
    fn candidates(&self, cluster: &Cluster) -> Vec<NodeName> {
        let mut others: Vec<_> =
            cluster.nodes().map(|(name, _)| name).filter(|name| **name != self.node).collect();
        others.sort_by_key(|&name| (*name < self.node, name));
        others.into_iter().take(DEPUTIES).cloned().collect()
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let withheld = self.server.withheld_names(&self.node, &self.listed);
        let warning = |why| Problem::warning(Subject::Node(self.node.clone()), why);
        self.failure.clone().into_iter().chain(withheld).map(warning)
    }
}

/// A node's own addresses among its workloads.
pub fn gateways(cluster: &Cluster, node: &NodeName) -> Vec<IpAddr> {
    cluster.node(node).iter().flat_map(|node| &node.subnets).map(|subnet| subnet.gateway()).collect()
}

/// It counts as younger than any other, so one that has its address and port keeps them.
fn service(cluster: &Cluster) -> Option<Service> {
    let ports = cluster.network()?.name_servers().flat_map(|address| {
        [Protocol::Udp, Protocol::Tcp].map(|protocol| {
            Port::new(
                Frontend { address, protocol, port: 53 },
                Origin::Allocated,
                Scope::Virtual,
                Target::Number(DNS_PORT),
            )
        })
    });
    Some(Service { created: Timestamp(u64::MAX), ports: ports.collect() })
}
