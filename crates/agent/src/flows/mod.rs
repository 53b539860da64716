//! The connections that this node has seen, for `selvedge flows`.
//!
//! The kernel counts them. A [`Collector`] reads the counts on a thread of its own. The agent's loop then gives them their
//! names at once, while the workloads still exist, and keeps them in a bounded [`history`].

mod collector;
mod describe;
mod history;

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::mpsc::SyncSender,
    time::{Duration, Instant, SystemTime},
};

use selvedge_api::flows::{End, Flow, FlowReport};
use selvedge_dataplane::{FlowKey, FlowReading, Sighting};
use selvedge_model::{Cluster, NodeName, Timestamp};

use self::describe::Context;
pub use self::{
    collector::{Collector, Subscription},
    history::History,
};
use crate::{host::Host, source::Source};

/// How long one reading may keep the loop from programming the kernel. The rest of it is skipped.
const TIME_BUDGET: Duration = Duration::from_millis(50);
/// So many are kept however long they take, because a busy machine may use up the time without running the loop.
const MIN_NAMED: usize = 256;

/// What the collector has for the loop.
#[derive(Default)]
pub struct Batch {
    pub reading: FlowReading,
    /// The open connections of all of the host's programs.
    pub open: Vec<FlowKey>,
    /// Asks for the flows that have changed since this time.
    pub request: Option<(Timestamp, SyncSender<FlowReport>)>,
}

pub fn handle<S: Source>(host: &mut Host<S>, Batch { mut reading, open, request }: Batch) {
    let planner = &host.reconciler.planner;
    let context = Context { catalog: &host.source, planner, local: &host.workloads };
    let (history, now, started) =
        (&mut host.flow_history, Timestamp::from(SystemTime::now()), Instant::now());
    history.skip(reading.skipped, now);
    reading.sightings.retain(|sighting| !context.is_probe(&sighting.key));
    for (index, sighting) in in_turns(reading.sightings).into_iter().enumerate() {
        if index < MIN_NAMED || started.elapsed() < TIME_BUDGET {
            history.add(context.describe(sighting.key), sighting.count, sighting.last, now);
        } else {
            history.skip(sighting.count, now);
        }
    }
    for key in open.into_iter().filter(|key| context.is_of_cluster(key) && !context.is_probe(key)) {
        history.add_if_missing(context.describe(key), now);
    }
    if let Some((after, reply)) = request {
        let mut report = history.report(planner.node(), after, now);
        locate(&mut report.flows, planner.cluster(), planner.node());
        _ = reply.send(report);
    }
}

/// Each client's first sighting comes before any client's second, so that a scan cannot use up the others' time.
fn in_turns(mut sightings: Vec<Sighting>) -> Vec<Sighting> {
    let mut turns = HashMap::new();
    sightings.sort_by_cached_key(|sighting| {
        *turns.entry(sighting.key.client).and_modify(|turn| *turn += 1).or_insert(0)
    });
    sightings
}

/// Finds each end's node, which unlike a workload keeps its addresses. Connections between nodes are left out, unless they
/// are for a service.
fn locate(flows: &mut Vec<Flow>, cluster: &Cluster, own: &NodeName) {
    let mut nodes = HashMap::<IpAddr, _>::new();
    // Several nodes may have the same alias, so this one comes last.
    for (name, node) in cluster.nodes().chain(cluster.node(own).map(|node| (own, node))) {
        let gateways = node.subnets.iter().map(|subnet| subnet.gateway());
        let addresses = gateways.chain(node.aliases.iter().copied()).chain([node.address]);
        nodes.extend(addresses.map(|address| (address, name)));
    }
    let locate = |end: &mut End| {
        let node = nodes.get(&end.address).copied().or(end.address.is_loopback().then_some(own));
        end.is_node = node.is_some() && end.workload.is_none();
        end.node = node.or_else(|| cluster.subnet_owner(end.address.into())).cloned();
    };
    flows.retain_mut(|Flow { connection, .. }| {
        locate(&mut connection.client);
        locate(&mut connection.destination);
        connection.service.is_some() || !connection.client.is_node || !connection.destination.is_node
    });
}
