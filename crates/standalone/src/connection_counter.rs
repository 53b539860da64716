//! Counts the open connections of this node's drained workloads, for as long as `selvedge drain` is waiting.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::Result;
use selvedge_agent::send_if_changed;
use selvedge_model::{AGENT_PORT, Cluster, DNS_PORT, NodeName, ServiceName, WorkloadId};
use selvedge_netlink::conntrack::Conntrack;
use selvedge_plan::Plan;
use selvedge_protocol::{
    call::{COUNTING_TIME, DrainReport, Progress},
    record::CountRecord,
};
use selvedge_workloads::Workloads;
use tokio::{
    net::TcpStream,
    sync::watch,
    task::{JoinSet, spawn_blocking},
    time::timeout,
};

use crate::name_service::gateways;

const COUNT_INTERVAL: Duration = Duration::from_millis(200);
/// Long enough for a second SYN. Too short for this host to give up on ARP, whose error would look like a reply.
const LIVENESS_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct ConnectionCounter {
    node: NodeName,
    /// The server's last request.
    count: Option<CountRecord>,
    /// When that request expires.
    until: Instant,
    drained: HashMap<IpAddr, WorkloadId>,
    request: watch::Sender<Option<Request>>,
}

/// What the counting task needs.
#[derive(Clone, PartialEq)]
struct Request {
    number: u64,
    until: Instant,
    drained: HashMap<IpAddr, WorkloadId>,
    gateways: Vec<IpAddr>,
    /// The nodes that are not connected to the server, each with an address in its subnet.
    absent: Vec<(NodeName, IpAddr)>,
    last_of: BTreeMap<WorkloadId, Vec<ServiceName>>,
}

impl ConnectionCounter {
    pub fn start(node: NodeName, progress: watch::Sender<Progress>) -> Self {
        let (request, requests) = watch::channel(None);
        tokio::spawn(count(requests, progress));
        Self { node, count: None, until: Instant::now(), drained: HashMap::new(), request }
    }

    /// The first `count` after a start is an old one, and is ignored. A client that is still waiting asks again.
    pub fn set_drained(
        &mut self,
        count: &CountRecord,
        workloads: &Workloads,
        drained: &BTreeSet<WorkloadId>,
    ) {
        if self.count.replace(count.clone()).is_some_and(|old| old != *count) {
            self.until = Instant::now() + COUNTING_TIME;
        }
        self.drained.clear();
        for (id, workload) in workloads.iter().filter(|(id, _)| drained.contains(id)) {
            self.drained.extend(workload.addresses.iter().map(|&address| (address, id.clone())));
        }
    }

    /// Call this once the kernel has the plan.
    pub fn refresh_request(&self, cluster: &Cluster, plan: &Plan) {
        let Some(count) = self.count.as_ref().filter(|_| Instant::now() < self.until) else { return };
        let with_address = |name: &NodeName| {
            let subnet = cluster.node(name)?.subnets.first()?;
            Some((name.clone(), subnet.host(subnet.host_count().checked_sub(1)?)))
        };
        let request = Request {
            number: count.number,
            until: self.until,
            drained: self.drained.clone(),
            gateways: gateways(cluster, &self.node),
            absent: count.absent.iter().filter_map(with_address).collect(),
            last_of: self.last_of(plan),
        };
        send_if_changed(&self.request, Some(request));
    }

    /// For each drained workload, the services that still use it because they have no other backend.
    fn last_of(&self, plan: &Plan) -> BTreeMap<WorkloadId, Vec<ServiceName>> {
        let mut last_of = BTreeMap::<_, Vec<_>>::new();
        for planned in plan.frontends.values().filter(|planned| !planned.service.is_of_host_ports()) {
            let members = planned.pools().flat_map(|pool| &pool.members);
            for id in members.filter_map(|member| self.drained.get(&member.address.ip())) {
                let services = last_of.entry(id.clone()).or_default();
                if let Err(index) = services.binary_search(&planned.service) {
                    services.insert(index, planned.service.clone());
                }
            }
        }
        last_of
    }
}

async fn count(mut requests: watch::Receiver<Option<Request>>, progress: watch::Sender<Progress>) {
    let publish = |report: Option<DrainReport>| {
        progress.send_if_modified(|progress| {
            std::mem::replace(&mut progress.drain_report, report) != progress.drain_report
        });
    };
    let (mut probed_for, mut alive) = (None, Vec::new());
    loop {
        let request = requests.borrow_and_update().clone().filter(|request| Instant::now() < request.until);
        let Some(Request { number, drained, gateways, absent, last_of, .. }) = request else {
            publish(None);
            match requests.changed().await {
                Ok(()) => continue,
                Err(_) => return,
            }
        };
        // Only once for each request, because kernels rate-limit their ICMP errors.
        if probed_for.replace(number) != Some(number) {
            alive = live_nodes(absent).await;
        }
        match spawn_blocking(move || open_connections(&drained, &gateways)).await {
            Ok(Ok(open)) => publish(Some(DrainReport { number, open, last_of, alive: alive.clone() })),
            Ok(Err(error)) => tracing::warn!("cannot count connections: {error:#}"),
            Err(_) => return,
        }
        _ = timeout(COUNT_INTERVAL, requests.changed()).await;
    }
}

fn open_connections(
    drained: &HashMap<IpAddr, WorkloadId>,
    gateways: &[IpAddr],
) -> Result<BTreeMap<WorkloadId, usize>> {
    let mut open = BTreeMap::new();
    Conntrack::open()?.for_each(|flow| {
        // Unanswered health checks and probes are repeated for ever, so they would never reach zero.
        let is_check = !flow.answered && flow.translated_to.is_none() && gateways.contains(&flow.client.ip());
        let server = flow.translated_to.unwrap_or(flow.destination).ip();
        if let Some(id) =
            drained.get(&server).filter(|_| flow.open && !is_check && flow.destination.port() != AGENT_PORT)
        {
            *open.entry(id.clone()).or_default() += 1;
        }
    })?;
    Ok(open)
}

/// A running kernel replies for any address in its subnet, if only with an ICMP error.
async fn live_nodes(absent: Vec<(NodeName, IpAddr)>) -> Vec<NodeName> {
    let call = |(node, address)| async move {
        let result =
            timeout(LIVENESS_TIMEOUT, TcpStream::connect(SocketAddr::new(address, DNS_PORT))).await.ok()?;
        let replies =
            [ErrorKind::ConnectionRefused, ErrorKind::HostUnreachable, ErrorKind::NetworkUnreachable];
        result.err().is_none_or(|error| replies.contains(&error.kind())).then_some(node)
    };
    let mut alive: Vec<_> =
        absent.into_iter().map(call).collect::<JoinSet<_>>().join_all().await.into_iter().flatten().collect();
    alive.sort();
    alive
}
