//! Joins the two views of a connection between nodes. The node where it enters knows the client and the service. The
//! destination's node knows whether the connection was let in.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use selvedge_api::flows::{Connection, Flow, Outcome};

/// How far the times of two views of one connection may differ, in milliseconds.
const CLOCK_ERROR: u64 = 10_000;

/// Bounds the memory of `--follow`.
pub const MAX_REMEMBERED: usize = 200_000;

pub type Addresses = (IpAddr, IpAddr, Option<u16>, String);

pub fn addresses(flow: &Flow) -> Addresses {
    let Connection { client, destination, port, protocol, .. } = &flow.connection;
    (client.address, destination.address, *port, protocol.clone())
}

/// The latest version of each flow that any node has reported. The two views of a connection may come at different times.
#[derive(Default)]
pub struct Views(HashMap<Addresses, Vec<Flow>>);

impl Views {
    /// Returns the joined flows between the addresses that the `changed` ones have.
    pub fn merge(&mut self, changed: Vec<Flow>) -> Vec<Flow> {
        if self.0.len() > MAX_REMEMBERED {
            self.0.clear();
        }
        let touched: HashSet<_> = changed.iter().map(addresses).collect();
        for flow in changed {
            let group = self.0.entry(addresses(&flow)).or_default();
            group.retain(|old| {
                (&old.node, old.first, &old.connection) != (&flow.node, flow.first, &flow.connection)
            });
            group.push(flow);
        }
        touched.iter().flat_map(|addresses| merge_group(self.0[addresses].clone())).collect()
    }
}

fn merge_group(flows: Vec<Flow>) -> Vec<Flow> {
    let is_arrival = |flow: &Flow| {
        flow.connection.frontend.is_none() && flow.connection.destination.node.as_ref() == Some(&flow.node)
    };
    let (mut arrivals, entries): (Vec<_>, Vec<_>) = flows.into_iter().partition(is_arrival);
    let (mut merged, mut is_repeated) = (Vec::new(), vec![false; arrivals.len()]);
    for mut entry in entries {
        let (mut was_admitted, mut denials) = (false, 0);
        for (arrival, is_repeated) in arrivals.iter_mut().zip(&mut is_repeated) {
            if entry.connection.outcome != Outcome::Forwarded || !overlap(&entry, arrival) {
                continue;
            }
            share_names(&mut entry.connection, &mut arrival.connection);
            match arrival.connection.outcome {
                Outcome::Forwarded => (was_admitted, *is_repeated) = (true, true),
                Outcome::Denied => denials += arrival.count,
                Outcome::WouldBeDenied | Outcome::Refused => {}
            }
        }
        // The client's node counts a connection once, and the other counts each of its packets that it denies.
        if was_admitted || denials == 0 {
            entry.count = entry.count.saturating_sub(denials).max(1);
            merged.push(entry);
        }
    }
    let remaining = arrivals
        .into_iter()
        .zip(is_repeated)
        .filter_map(|(arrival, is_repeated)| (!is_repeated).then_some(arrival));
    merged.into_iter().chain(remaining).collect()
}

/// An address may have had another owner at another time.
fn overlap(entry: &Flow, arrival: &Flow) -> bool {
    entry.node != arrival.node
        && entry.first.0 <= arrival.last.0 + CLOCK_ERROR
        && arrival.first.0 <= entry.last.0 + CLOCK_ERROR
}

fn share_names(entry: &mut Connection, arrival: &mut Connection) {
    if entry.destination.workload.is_none() {
        entry.destination.workload.clone_from(&arrival.destination.workload);
    }
    if arrival.client.workload.is_none() {
        arrival.client.workload.clone_from(&entry.client.workload);
    }
    if arrival.service.is_none() {
        (arrival.service, arrival.frontend) = (entry.service.clone(), entry.frontend);
    }
}
