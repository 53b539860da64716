//! What policies cost a node, and what happens to those that are too large.

use std::{net::IpAddr, sync::Arc};

use selvedge_model::{
    Change, EndpointId, NamespaceName, Networks, NodeName, PolicyName, Problem, Protocol, Subject, Timestamp,
    limits,
    policy::{
        Action, Direction, Endpoint, EndpointSelector, Identity, Labels, Namespaces, Operator, Peer, Policy,
        Ports, Requirement, Rule, Selector, Tier,
    },
};
use selvedge_plan::{
    Planner,
    policy::{Connection, Who},
};

use crate::planner;

fn with_label(key: &str, operator: Operator) -> Selector {
    Selector::from_iter([Requirement { key: key.into(), operator }])
}

/// A planner whose cluster has `count` workloads on other nodes, and `10.32.0.2` and `10.32.0.3` in the namespaces `a` and `b`.
fn populated(count: u32) -> Planner {
    let mut planner = planner();
    let remote =
        (0..count).map(|number| ("other", "far", IpAddr::from((0x0a21_0000 + number).to_be_bytes())));
    for (node, namespace, address) in
        remote.chain([("me", "a", [10, 32, 0, 2].into()), ("me", "b", [10, 32, 0, 3].into())])
    {
        let namespace = NamespaceName::new(namespace);
        let labels = Labels::from_iter([("address", address.to_string())]);
        let identity = Identity::Workload { namespace: namespace.clone(), labels, ports: Vec::new() };
        let endpoint = Endpoint {
            node: NodeName::new(node),
            addresses: vec![address],
            is_attached: false,
            siblings: Vec::new(),
            since: Timestamp(0),
            networks: Networks::default(),
            identity,
        };
        planner.cluster_mut().apply(Change::Namespace(namespace, Some(Labels::default())));
        planner
            .cluster_mut()
            .apply(Change::Endpoint(EndpointId::new(address.to_string()), Some(Arc::new(endpoint))));
    }
    planner
}

/// Each rule is a TCP port, with the selector of its peers in any namespace.
fn allow(
    planner: &mut Planner,
    name: &str,
    namespace: &str,
    rules: impl IntoIterator<Item = (u16, Selector)>,
) {
    let rule = |(port, labels)| Rule {
        name: None,
        action: Action::Accept,
        peers: Some(vec![Peer::Workloads(EndpointSelector {
            namespaces: Namespaces::Matching(Selector::default()),
            labels,
        })]),
        ports: Some(vec![Ports::Range(Protocol::Tcp, port..=port)]),
    };
    let subject = EndpointSelector {
        namespaces: Namespaces::Named(NamespaceName::new(namespace)),
        labels: Selector::default(),
    };
    let policy = Policy {
        tier: Tier::AllowList,
        priority: 0,
        subject,
        ingress: Some(rules.into_iter().map(rule).collect()),
        egress: None,
    };
    planner.cluster_mut().apply(Change::Policy(PolicyName::new(name), Some(Arc::new(policy))));
}

fn reaches(planner: &Planner, last_byte: u8, port: u16) -> bool {
    let connection = Connection {
        source: [10, 33, 0, 0].into(),
        destination: [10, 32, 0, last_byte].into(),
        port: Some((Protocol::Tcp, port)),
        is_published: false,
    };
    planner.plan().policy.allows(Direction::Ingress, &connection).unwrap()
}

#[test]
fn many_policies_for_one_port_take_one_lookup() {
    let mut planner = populated(100);
    for number in 0..100 {
        let selector = with_label("address", Operator::In(vec![format!("10.33.0.{number}")]));
        allow(&mut planner, &format!("p{number}"), "a", [(80, selector)]);
    }
    planner.replan();
    let plan = &planner.plan().policy;
    let lookups: Vec<&Who> = plan
        .classes
        .values()
        .flat_map(|class| class.stages())
        .flat_map(|stage| stage.by_port.values().flatten())
        .collect();
    assert_eq!(lookups.len(), 1);
    assert!(reaches(&planner, 2, 80) && !reaches(&planner, 2, 81));
}

/// Rules that each have a selector of their own, which matches every workload.
fn costly_rules(label: &str, count: usize) -> impl Iterator<Item = (u16, Selector)> {
    (1..=count as u16).map(move |port| (port, with_label(&format!("{label}-{port}"), Operator::DoesNotExist)))
}

fn closed_policies(planner: &Planner) -> Vec<String> {
    let name = |problem: &Problem| {
        if let Subject::Policy(name) = &problem.subject { name.to_string() } else { problem.to_string() }
    };
    planner.problems().into_iter().map(name).collect()
}

#[test]
fn a_policy_over_a_limit_closes_what_it_selects_until_it_is_corrected() {
    let mut planner = populated(1);
    allow(&mut planner, "small", "b", costly_rules("l", 1));
    allow(&mut planner, "large", "a", costly_rules("l", limits::RULES_PER_POLICY + 1));
    planner.replan();
    assert_eq!(closed_policies(&planner), ["large"]);
    assert!(!reaches(&planner, 2, 1) && reaches(&planner, 3, 1));

    allow(&mut planner, "large", "a", costly_rules("l", 1));
    planner.replan();
    assert!(planner.problems().is_empty() && reaches(&planner, 2, 1));
}

#[test]
fn a_tenant_that_exhausts_the_node_closes_only_its_own_policies() {
    let mut planner = populated(20);
    allow(&mut planner, "largest", "b", costly_rules("l", 200));
    planner.replan();
    for number in 0..100 {
        let name = format!("greedy{number}");
        let ports = costly_rules(&name, 100).map(|(port, selector)| (port + 100 * number, selector));
        allow(&mut planner, &name, "a", ports);
    }
    planner.replan();
    let closed = closed_policies(&planner);
    assert!(
        (1..30).contains(&closed.len()) && closed.iter().all(|name| name.starts_with("greedy")),
        "{closed:?}"
    );
    assert!(reaches(&planner, 3, 200));
    for number in 0..100 {
        assert_eq!(reaches(&planner, 2, 100 * number + 1), !closed.contains(&format!("greedy{number}")));
    }
}
