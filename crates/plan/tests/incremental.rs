//! Checks that a node's incremental plan equals its plan from scratch, however the cluster reached its state.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use proptest::{collection::vec, option, prelude::*, sample::select};
use selvedge_model::{
    Backend, BackendGroup, BackendState, Capabilities, Change, Frontend, GroupId, Hints, Locality, Network,
    Node, NodeName, Origin, Port, Protocol, Scope, Service, ServiceName, Subnet, Target, Timestamp, Vxlan,
    overlap,
};
use selvedge_plan::{Plan, Planner};

// Everything is drawn from a few values, so that objects often conflict.

fn parsed<T: std::str::FromStr<Err: std::fmt::Debug> + Clone + std::fmt::Debug + 'static>(
    texts: &[&str],
) -> impl Strategy<Value = T> + use<T> {
    select(texts.iter().map(|text| text.parse().unwrap()).collect::<Vec<T>>())
}

fn node_name() -> impl Strategy<Value = NodeName> {
    select(&["me", "a", "z"][..]).prop_map(NodeName::new)
}

fn zone() -> impl Strategy<Value = Arc<str>> {
    select(&["north", "south"][..]).prop_map(Arc::from)
}

fn service_name() -> impl Strategy<Value = ServiceName> {
    select(&["web", "db", "dns"][..]).prop_map(ServiceName::new)
}

/// The defaults, an overlay beside another pod network, and services alone.
fn capabilities() -> impl Strategy<Value = Capabilities> {
    let coexisting = Capabilities {
        overlay: true,
        overlay_is_optional: true,
        coexists_with_pod_network: true,
        ..Capabilities::NONE
    };
    select(vec![Capabilities::default(), coexisting, Capabilities::NONE])
}

fn network((port, capabilities): (u16, Capabilities)) -> Network {
    let range = |text: &str| vec![text.parse().unwrap()];
    Network {
        capabilities,
        workloads: if capabilities.allocates_addresses { range("10.32.0.0/12") } else { Vec::new() },
        services: range("10.48.0.0/16"),
        vxlan: Vxlan { port, vni: 1 },
    }
}

fn frontend() -> impl Strategy<Value = Frontend> {
    let address = parsed(&["0.0.0.0", "0.0.0.0", "192.0.2.1", "10.48.0.2", "::"]);
    (address, select(&[(Protocol::Tcp, 80), (Protocol::Udp, 4789)][..]))
        .prop_map(|(address, (protocol, port))| Frontend { address, protocol, port })
}

prop_compose! {
    fn node()(
        created in 0..3u64,
        subnet in parsed::<Subnet>(&["10.32.0.0/24", "10.32.1.0/24", "10.32.2.0/24", "10.32.2.0/23", "10.32.0.128/25", "10.99.0.0/24", "10.64.1.0/24"]),
        address in parsed::<IpAddr>(&["192.0.2.1", "192.0.2.2", "198.51.100.1", "2001:db8::1"]),
        mtu in select(&[1400, 1500][..]),
        direct in option::of(parsed(&["192.0.2.0/24"])),
        zone in option::of(zone()),
        overlay_pending in any::<bool>(),
    ) -> Node {
        Node { direct, zone, overlay_pending, ..Node::new(Timestamp(created), vec![subnet], address, mtu) }
    }
}

prop_compose! {
    fn port()(
        frontend in frontend(),
        origin in select(&[Origin::Allocated, Origin::UserSpecified, Origin::Labelled][..]),
        scope in select(&[Scope::Virtual, Scope::Foreign, Scope::Published { take_over: false }, Scope::Published { take_over: true }][..]),
        target in select(vec![Target::Number(80), Target::Named("http".into())]),
        [inside, outside] in [select(&[Locality::Cluster, Locality::Local][..]), select(&[Locality::Cluster, Locality::Local][..])],
        sources in option::of(vec(parsed::<Subnet>(&["192.0.2.0/24", "192.0.2.0/25", "::/0"]), 0..3)),
        affinity in option::of(1..3u64),
    ) -> Port {
        let (sources, affinity) = (sources.map(Into::into), affinity.map(Duration::from_secs));
        Port { inside, outside, sources, affinity, ..Port::new(frontend, origin, scope, target) }
    }
}

prop_compose! {
    fn backend()(
        address in parsed::<IpAddr>(&["10.32.0.2", "10.32.1.2", "10.32.1.3", "fd00::2"]),
        port in option::of(80..82u16),
        node in option::of(node_name()),
        weight in 1..4i64,
        state in select(&[BackendState::Ready, BackendState::Draining, BackendState::Down][..]),
    hints in option::weighted(0.8, (vec(node_name(), 0..2), vec(zone(), 0..2))),
    ) -> Backend {
        let hints = hints.map(|(nodes, zones)| Arc::new(Hints { nodes, zones }));
        Backend { name: None, address, port, node, weight: weight.try_into().unwrap(), state, hints }
    }
}

fn change() -> impl Strategy<Value = Change> {
    let service = (0..3u64, vec(port(), 0..4))
        .prop_map(|(created, ports)| Service { created: Timestamp(created), ports });
    let group = (vec(service_name(), 0..3), option::of(80..82u16), vec(backend(), 0..4)).prop_map(
        |(services, http, backends)| BackendGroup {
            services,
            named_ports: http.map(|port| ("http".into(), port)).into_iter().collect(),
            backends,
        },
    );
    let settings = (select(&[4789, 8472][..]), capabilities());
    prop_oneof![
        2 => option::weighted(0.9, settings).prop_map(|settings| Change::Network(settings.map(network))),
        4 => (node_name(), option::weighted(0.85, node())).prop_map(|(name, node)| Change::Node(name, node)),
        6 => (service_name(), option::weighted(0.75, service)).prop_map(|(name, service)| Change::Service(name, service)),
        8 => (0..4u8, option::weighted(0.75, group)).prop_map(|(id, group)| Change::Group(GroupId::new(id.to_string()), group)),
    ]
}

/// The changes without which the node has no plan.
fn bootstrap() -> Vec<Change> {
    let (subnets, address) = (vec!["10.32.0.0/24".parse().unwrap()], "192.0.2.1".parse().unwrap());
    let me = Node::new(Timestamp(1), subnets, address, 1500);
    vec![
        Change::Network(Some(network((4789, Capabilities::default())))),
        Change::Node(NodeName::new("me"), Some(me)),
    ]
}

#[derive(Clone, Debug)]
enum Step {
    Change(Change),
    Snapshot(Vec<Change>),
    Listeners(Vec<Frontend>),
    Replan,
}

fn step() -> impl Strategy<Value = Step> {
    let snapshot = vec(change(), 0..12).prop_map(|changes| [bootstrap(), changes].concat()).prop_shuffle();
    prop_oneof![
        12 => change().prop_map(Step::Change),
        1 => snapshot.prop_map(Step::Snapshot),
        2 => vec(frontend(), 0..3).prop_map(Step::Listeners),
        8 => Just(Step::Replan),
    ]
}

/// The reference model: the latest change to each object.
#[derive(Default)]
struct State(BTreeMap<String, Change>);

impl State {
    fn note(&mut self, change: &Change) {
        let (key, exists) = match change {
            Change::Network(network) => ("network".into(), network.is_some()),
            Change::Node(name, node) => (format!("node {name}"), node.is_some()),
            Change::Service(name, service) => (format!("service {name}"), service.is_some()),
            Change::Group(id, group) => (format!("group {id}"), group.is_some()),
            other => unreachable!("{other:?} is not generated"),
        };
        self.0.remove(&key);
        self.0.extend(exists.then(|| (key, change.clone())));
    }
}

fn copy_changed<K: Clone + Hash + Eq, V: Clone>(to: &mut HashMap<K, V>, from: &HashMap<K, V>, keys: Vec<K>) {
    for key in keys {
        to.remove(&key);
        to.extend(from.get(&key).map(|value| (key, value.clone())));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_incremental_plan_equals_the_plan_from_scratch(steps in vec(step(), 1..60), order in vec(any::<u8>(), 16)) {
        let (mut planner, mut state, mut listeners) = (Planner::new(NodeName::new("me")), State::default(), Vec::new());
        // The plan as a data plane would know it from the deltas alone.
        let mut followed = Plan::default();

        for step in [Step::Snapshot(bootstrap())].into_iter().chain(steps).chain([Step::Replan]) {
            match step {
                Step::Change(change) => {
                    state.note(&change);
                    planner.cluster_mut().apply(change);
                }
                Step::Snapshot(changes) => {
                    state = State::default();
                    for change in &changes {
                        state.note(change);
                    }
                    planner.cluster_mut().replace(changes);
                }
                Step::Listeners(new) => {
                    listeners = new;
                    planner.set_listeners(listeners.iter().copied().collect());
                }
                Step::Replan => {
                    let delta = planner.replan();
                    if delta.local {
                        followed.local = planner.plan().local.clone();
                    }
                    copy_changed(&mut followed.peers, &planner.plan().peers, delta.peers);
                    copy_changed(&mut followed.frontends, &planner.plan().frontends, delta.frontends);

                    let mut arrivals: Vec<_> = order.iter().zip(state.0.values()).collect();
                    arrivals.sort_by_key(|&(rank, _)| rank);
                    let mut scratch = Planner::new(NodeName::new("me"));
                    for (_, change) in arrivals {
                        scratch.cluster_mut().apply(change.clone());
                    }
                    scratch.set_listeners(listeners.iter().copied().collect());
                    scratch.replan();

                    prop_assert_eq!(planner.plan(), scratch.plan());
                    prop_assert_eq!(planner.problems(), scratch.problems());
                    prop_assert_eq!(&followed, scratch.plan());
                    let ranges = Vec::from_iter(followed.workloads());
                    for (index, range) in ranges.iter().enumerate() {
                        prop_assert!(!ranges[..index].iter().any(|other| overlap(&range.net(), &other.net())));
                    }
                    prop_assert_eq!(planner.replan(), Default::default(), "nothing changed, so nothing is written");
                }
            }
        }
    }
}
