//! Counts what still leads to this node's drained workloads, for as long as someone waits for that.

use std::{
    collections::{BTreeMap, HashMap},
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::Result;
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

use super::names::gateways;
use crate::{own_workloads::OwnWorkloads, source::post};

const PERIOD: Duration = Duration::from_millis(200);
/// Time for a second SYN, but not for this host to give up on a neighbour, which would sound like an answer.
const SIGN_OF_LIFE: Duration = Duration::from_millis(1500);

pub struct Teller {
    node: NodeName,
    count: Option<CountRecord>,
    until: Instant,
    drained: HashMap<IpAddr, WorkloadId>,
    question: watch::Sender<Option<Question>>,
}

#[derive(Clone, PartialEq)]
struct Question {
    number: u64,
    until: Instant,
    drained: HashMap<IpAddr, WorkloadId>,
    gateways: Vec<IpAddr>,
    /// Each with an address that is behind it.
    absent: Vec<(NodeName, IpAddr)>,
    last_of: BTreeMap<WorkloadId, Vec<ServiceName>>,
}

impl Teller {
    pub fn start(node: NodeName, progress: watch::Sender<Progress>) -> Self {
        let (question, questions) = watch::channel(None);
        tokio::spawn(answer(questions, progress));
        Self { node, count: None, until: Instant::now(), drained: HashMap::new(), question }
    }

    /// The first count that it hears of is an old one. Whoever still waits will ask again.
    pub fn hear(&mut self, count: &CountRecord, workloads: &Workloads, own: &OwnWorkloads) {
        if self.count.replace(count.clone()).is_some_and(|old| old != *count) {
            self.until = Instant::now() + COUNTING_TIME;
        }
        let drained = workloads.iter().filter(|(id, workload)| own.is_drained(id, workload));
        self.drained =
            drained.flat_map(|(id, it)| it.addresses.iter().map(|&address| (address, id.clone()))).collect();
    }

    /// Call this once the kernel has the plan.
    pub fn ask(&self, cluster: &Cluster, plan: &Plan) {
        let Some(count) = self.count.as_ref().filter(|_| Instant::now() < self.until) else { return };
        let behind = |name: &NodeName| {
            let subnet = cluster.node(name)?.subnets.first()?;
            Some((name.clone(), subnet.host(subnet.host_count().checked_sub(1)?)))
        };
        let question = Question {
            number: count.number,
            until: self.until,
            drained: self.drained.clone(),
            gateways: gateways(cluster, &self.node),
            absent: count.absent.iter().filter_map(behind).collect(),
            last_of: self.last_of(plan),
        };
        post(&self.question, Some(question));
    }

    fn last_of(&self, plan: &Plan) -> BTreeMap<WorkloadId, Vec<ServiceName>> {
        let mut last_of = BTreeMap::<_, Vec<_>>::new();
        for dispatch in plan.frontends.values().filter(|dispatch| !dispatch.service.is_of_host_ports()) {
            let members = dispatch.pools().flat_map(|rotation| &rotation.members);
            for id in members.filter_map(|member| self.drained.get(&member.address.ip())) {
                let services = last_of.entry(id.clone()).or_default();
                if let Err(place) = services.binary_search(&dispatch.service) {
                    services.insert(place, dispatch.service.clone());
                }
            }
        }
        last_of
    }
}

async fn answer(mut questions: watch::Receiver<Option<Question>>, progress: watch::Sender<Progress>) {
    let tell = |tally: Option<DrainReport>| {
        progress.send_if_modified(|progress| {
            std::mem::replace(&mut progress.drain_report, tally) != progress.drain_report
        })
    };
    let (mut called_for, mut alive) = (None, Vec::new());
    loop {
        let question =
            questions.borrow_and_update().clone().filter(|question| Instant::now() < question.until);
        let Some(Question { number, drained, gateways, absent, last_of, .. }) = question else {
            tell(None);
            match questions.changed().await {
                Ok(()) => continue,
                Err(_) => return,
            }
        };
        // Once for each count, because kernels ration their ICMP errors.
        if called_for.replace(number) != Some(number) {
            alive = those_alive(absent).await;
        }
        match spawn_blocking(move || open_connections(&drained, &gateways)).await {
            Ok(Ok(open)) => _ = tell(Some(DrainReport { number, open, last_of, alive: alive.clone() })),
            Ok(Err(error)) => tracing::warn!("cannot count connections: {error:#}"),
            Err(_) => return,
        }
        _ = timeout(PERIOD, questions.changed()).await;
    }
}

fn open_connections(
    drained: &HashMap<IpAddr, WorkloadId>,
    gateways: &[IpAddr],
) -> Result<BTreeMap<WorkloadId, usize>> {
    let mut open = BTreeMap::new();
    Conntrack::open()?.for_each(|flow| {
        // Those of a health check or a probe that gets no answer would never run out.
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

/// A kernel that runs answers for an address behind it, if only to say that nobody has it.
async fn those_alive(absent: Vec<(NodeName, IpAddr)>) -> Vec<NodeName> {
    let call = |(node, address)| async move {
        let answer =
            timeout(SIGN_OF_LIFE, TcpStream::connect(SocketAddr::new(address, DNS_PORT))).await.ok()?;
        let signs = [ErrorKind::ConnectionRefused, ErrorKind::HostUnreachable, ErrorKind::NetworkUnreachable];
        answer.err().is_none_or(|error| signs.contains(&error.kind())).then_some(node)
    };
    let mut alive: Vec<_> =
        absent.into_iter().map(call).collect::<JoinSet<_>>().join_all().await.into_iter().flatten().collect();
    alive.sort();
    alive
}
