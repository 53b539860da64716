//! The most recent flows, in bounded memory.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use selvedge_api::flows::{Connection, Flow, FlowReport};
use selvedge_model::{NodeName, Timestamp};

const CAPACITY: usize = 10_000;
/// One workload that scans, or all other clients together, can push only this many flows of the rest out.
const SHARE: usize = CAPACITY / 4;

pub struct History {
    records: HashMap<Arc<Connection>, Record>,
    /// By serial number, so the one that has been quiet for longest is first.
    order: BTreeMap<u64, Arc<Connection>>,
    /// The serial numbers of each workload's flows as a client, and under None all others.
    shares: HashMap<Option<IpAddr>, BTreeSet<u64>>,
    next_serial: u64,
    since: Timestamp,
    skipped: u64,
    last_skipped: Option<Timestamp>,
}

struct Record {
    serial: u64,
    first: Timestamp,
    last: Timestamp,
    updated: Timestamp,
    count: u64,
}

fn share_of(Connection { client, .. }: &Connection) -> Option<IpAddr> {
    client.workload.as_ref().map(|_| client.address)
}

impl History {
    pub fn new(now: Timestamp) -> Self {
        Self {
            records: HashMap::new(),
            order: BTreeMap::new(),
            shares: HashMap::new(),
            next_serial: 0,
            since: now,
            skipped: 0,
            last_skipped: None,
        }
    }

    pub fn skip(&mut self, count: u64, now: Timestamp) {
        if count > 0 {
            self.skipped += count;
            self.last_skipped = Some(now);
        }
    }

    pub fn add_if_missing(&mut self, connection: Connection, now: Timestamp) {
        if !self.records.contains_key(&connection) {
            self.add(connection, 1, now, now);
        }
    }

    pub fn add(&mut self, connection: Connection, count: u64, last: Timestamp, now: Timestamp) {
        let (connection, serial) = (Arc::new(connection), self.next_serial);
        self.next_serial += 1;
        let (first, before) = self.remove(&connection).map_or((last, 0), |old| (old.first, old.count));
        self.records
            .insert(connection.clone(), Record { serial, first, last, updated: now, count: before + count });
        let share = self.shares.entry(share_of(&connection)).or_default();
        share.insert(serial);
        self.order.insert(serial, connection);

        let oldest = match share.first().filter(|_| share.len() > SHARE) {
            Some(serial) => self.order.get(serial),
            None => self.order.values().next().filter(|_| self.order.len() > CAPACITY),
        };
        if let Some(forgotten) = oldest.cloned().and_then(|oldest| self.remove(&oldest)) {
            self.since = self.since.max(forgotten.last);
        }
    }

    fn remove(&mut self, connection: &Connection) -> Option<Record> {
        let (record, client) = (self.records.remove(connection)?, share_of(connection));
        self.order.remove(&record.serial);
        if self.shares.get_mut(&client).is_some_and(|share| share.remove(&record.serial) && share.is_empty())
        {
            self.shares.remove(&client);
        }
        Some(record)
    }

    pub fn report(&self, node: &NodeName, after: Timestamp, now: Timestamp) -> FlowReport {
        let newest_first =
            self.order.values().rev().map(|connection| (connection, &self.records[connection]));
        let flows =
            newest_first.take_while(|(_, record)| record.updated >= after).map(|(connection, record)| {
                let Record { first, last, count, .. } = *record;
                Flow { node: node.clone(), first, last, count, connection: Connection::clone(connection) }
            });
        let Self { since, skipped, last_skipped, .. } = *self;
        FlowReport { node: node.clone(), time: now, since, skipped, last_skipped, flows: flows.collect() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn connection(client: u8, port: u16) -> Connection {
        let end =
            json!({ "address": format!("10.0.0.{client}"), "workload": { "name": "w" }, "is_node": false });
        let fields = json!({ "client": end, "destination": end, "protocol": "tcp", "port": port, "outcome": "forwarded" });
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn a_scan_pushes_out_only_the_scanners_own_flows_and_many_clients_the_oldest() {
        let (mut history, node) = (History::new(Timestamp(0)), NodeName::new("n"));
        history.add(connection(1, 80), 2, Timestamp(1), Timestamp(1));
        history.add(connection(1, 80), 3, Timestamp(2), Timestamp(2));
        for port in 0..20_000 {
            history.add(connection(2, port), 1, Timestamp(3), Timestamp(3));
        }
        let flows = history.report(&node, Timestamp(0), Timestamp(4)).flows;
        let quiet = flows.last().unwrap();
        assert_eq!(
            (flows.len(), quiet.count, quiet.first, quiet.last),
            (SHARE + 1, 5, Timestamp(1), Timestamp(2))
        );
        assert_eq!(history.report(&node, Timestamp(3), Timestamp(4)).flows.len(), SHARE);

        for (client, port) in (3..23).flat_map(|client| (0..1000).map(move |port| (client, port))) {
            history.add(connection(client, port), 1, Timestamp(5), Timestamp(5));
        }
        let report = history.report(&node, Timestamp(0), Timestamp(6));
        assert_eq!((report.flows.len(), report.since, history.shares.len()), (CAPACITY, Timestamp(5), 10));
    }
}
