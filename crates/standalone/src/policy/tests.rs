//! Records go in through the mirror, and the planner says what is allowed.

use std::net::IpAddr;

use selvedge_agent::Changes;
use selvedge_model::{Capabilities, Network, Node, Protocol, Vxlan};
use selvedge_plan::{Planner, policy::Connection};
use selvedge_protocol::{Fingerprint, Record, Update, record::NodeRecord};
use serde_json::{Value, json};

use super::*;
use crate::mirror::Mirror;

/// The agent of node `a`. The workloads are on node `b`.
struct Agent {
    mirror: Mirror,
    directory: Directory,
    policies: Policies,
    guarded: Directions,
    planner: Planner,
}

fn address(host: u8) -> IpAddr {
    [10, 32, 1, host].into()
}

fn workload(host: u8, mut fields: Value) -> (String, Value) {
    fields["name"] = "replica".into();
    fields["created"] = 1.into();
    fields["addresses"] = json!([address(host)]);
    (format!("workload/b/{host}"), json!({ "workload": fields, "draining": false }))
}

fn service(name: &str, spec: Value) -> (String, Value) {
    (format!("service/{name}"), json!({ "created": 1, "spec": spec }))
}

fn deleted(key: &str) -> (String, Value) {
    (key.into(), Value::Null)
}

impl Agent {
    fn new(records: Vec<(String, Value)>) -> Self {
        let node = NodeName::new("a");
        let mut agent = Self {
            mirror: Mirror::new(node.clone()),
            directory: Directory::default(),
            policies: Policies::new(node.clone()),
            guarded: Directions::default(),
            planner: Planner::new(node),
        };
        agent.snapshot(records);
        agent
    }

    fn snapshot(&mut self, mut records: Vec<(String, Value)>) {
        let network = Network {
            workloads: vec!["10.32.0.0/12".parse().unwrap()],
            services: vec!["10.48.0.0/16".parse().unwrap()],
            vxlan: Vxlan::default(),
            capabilities: Capabilities::default(),
        };
        records.push(("network".into(), json!(network)));
        for (index, name) in [(0, "a"), (1, "b")] {
            let subnets = vec![format!("10.32.{index}.0/24").parse().unwrap()];
            let node = Node::new(Timestamp(1), subnets, [198, 18, 0, 1 + index].into(), 1500);
            let key = Fingerprint::of(name.as_bytes());
            let record = NodeRecord {
                node,
                key,
                draining: false,
                count: None,
                enforces_policy: true,
                isolates_networks: true,
            };
            records.push((format!("node/{name}"), json!(record)));
        }
        self.receive(None, records);
    }

    fn change(&mut self, records: Vec<(String, Value)>) {
        self.receive(Some(1), records);
    }

    fn receive(&mut self, after: Option<u64>, records: Vec<(String, Value)>) {
        let record = |(key, value): (String, Value)| Record {
            key,
            value: (!value.is_null()).then(|| value.to_string().into()),
        };
        let update = Update { position: None, after, records: records.into_iter().map(record).collect() };
        let cluster = self.planner.cluster_mut();
        match self.mirror.update(update, &mut self.directory) {
            Changes::Snapshot(changes) => cluster.replace(changes),
            Changes::Incremental(changes) => changes.into_iter().for_each(|change| cluster.apply(change)),
        }
        let inputs = std::mem::take(&mut self.mirror.policy_inputs);
        for change in self.policies.refresh(inputs, self.guarded, &self.directory, cluster) {
            cluster.apply(change);
        }
        self.planner.replan();
    }

    fn allows(&self, source: IpAddr, destination: IpAddr, port: u16) -> bool {
        let connection =
            Connection { source, destination, port: Some((Protocol::Tcp, port)), is_published: false };
        self.planner.decisions(&connection).iter().all(|decision| decision.allowed)
    }

    /// Which of the workloads 2 to 6 may connect to port 80 of one of them.
    fn clients_of(&self, host: u8) -> Vec<u8> {
        (2..=6).filter(|&client| client != host && self.allows(address(client), address(host), 80)).collect()
    }
}

fn shop() -> Vec<(String, Value)> {
    vec![
        workload(2, json!({ "services": ["db"] })),
        workload(3, json!({ "services": ["web"] })),
        workload(4, json!({ "counts_as": ["web"] })),
        workload(5, json!({ "project": "ops" })),
        workload(6, json!({})),
    ]
}

#[test]
fn endpoints_exist_only_while_there_is_a_policy() {
    let mut agent = Agent::new(shop());
    assert_eq!(agent.planner.cluster().policy().endpoint_count(), 0);

    let db = service("db", json!({ "allow_from": ["web", "project:ops:81"] }));
    agent.change(vec![db.clone()]);
    assert_eq!(agent.clients_of(2), [3, 4]);
    assert!(agent.allows(address(5), address(2), 81));

    agent.snapshot([shop(), vec![db]].concat());
    assert_eq!(agent.clients_of(2), [3, 4]);
    assert_eq!(agent.planner.cluster().policy().endpoint_count(), 7);

    agent.change(vec![deleted("service/db")]);
    assert_eq!(agent.planner.cluster().policy().endpoint_count(), 0);
    assert!(!agent.planner.cluster().policy().has_policies());
}

#[test]
fn services_add_up_but_a_label_only_narrows() {
    let mut agent = Agent::new(shop());
    let labelled =
        json!({ "services": ["db", "admin"], "allowed": { "from": ["10.32.1.4/31", "10.32.1.6"] } });
    agent.change(vec![workload(2, labelled)]);
    assert_eq!(agent.clients_of(2), [4, 5, 6]);
    agent.change(vec![service("db", json!({ "allow_from": ["web"] }))]);
    assert_eq!(agent.clients_of(2), [4]);
    agent.change(vec![service("admin", json!({ "allow_from": ["project:ops"] }))]);
    assert_eq!(agent.clients_of(2), [4, 5]);
    agent.change(vec![deleted("service/db"), deleted("service/admin")]);
    assert_eq!(agent.clients_of(2), [4, 5, 6]);

    agent.change(vec![workload(3, json!({ "services": ["db"] }))]);
    assert_eq!(agent.policies.problems().count(), 1, "one replica has no label");
    agent.change(vec![deleted("workload/b/2")]);
    assert_eq!(agent.policies.problems().count(), 0);
    assert!(!agent.policies.is_active());
}

#[test]
fn a_named_service_includes_its_fixed_backends() {
    let mut agent = Agent::new([shop(), vec![service("web", json!({ "allow_to": ["mail:25"] }))]].concat());
    let mail = [192, 0, 2, 7].into();
    assert!(!agent.allows(address(3), mail, 2525));
    agent.change(vec![service("mail", json!({ "ports": ["25"], "backends": ["192.0.2.7:2525"] }))]);
    assert!(agent.allows(address(3), mail, 2525) && !agent.allows(address(3), mail, 22));
    agent.change(vec![deleted("service/mail")]);
    assert!(!agent.allows(address(3), mail, 2525));
}

#[test]
fn an_unreadable_list_closes_its_service() {
    let agent = Agent::new([shop(), vec![service("db", json!({ "allow_from": [{ "newer": 1 }] }))]].concat());
    assert!(agent.clients_of(2).is_empty());
    assert_eq!(agent.clients_of(3), [2, 4, 5, 6]);
}

#[test]
fn the_start_guard_closes_only_workloads_whose_labels_are_pending() {
    let mut agent = Agent::new(shop());
    agent.guarded = Directions::of(&AllowLists { from: None, to: Some(Vec::new()) });
    agent.change(vec![workload(6, json!({ "labels_pending": true }))]);
    assert_eq!(agent.clients_of(2), [3, 4, 5]);
    assert_eq!(agent.clients_of(6), [2, 3, 4, 5]);
}
