//! Checks the compiled policies against a simple evaluator, however the cluster reached its state.

mod size;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use proptest::{collection::vec, option, prelude::*, sample::select, test_runner::RngSeed};
use selvedge_model::{
    Capabilities, Change, EndpointId, Membership, NamespaceName, Network, NetworkName, Networks, Node,
    NodeName, PolicyName, Protocol, Subnet, Timestamp, Vxlan,
    policy::{
        Action, Direction, Endpoint, EndpointSelector, Identity, Labels, NamedPort, Namespaces, Operator,
        Peer, Policy, Ports, Requirement, Rule, Selector, Tier,
    },
};
use selvedge_plan::{
    Planner,
    policy::{Connection, PolicyPlan},
};

// Everything is drawn from a few values, so that selectors often match and addresses are often contested.

const OWN: [&str; 4] = ["10.32.0.2", "10.32.0.3", "10.32.0.4", "fd00:1::2"];
const OTHERS: [&str; 4] = ["10.32.1.2", "10.32.1.3", "10.32.1.255", "fd00:1:0:1::2"];
const OUTSIDE: [&str; 3] = ["192.0.2.9", "255.255.255.255", "2001:db8::9"];
const NUMBERS: [u16; 6] = [1, 80, 81, 1023, 1024, 65_535];

fn among(values: &'static [&'static str]) -> impl Strategy<Value = String> {
    select(values).prop_map(String::from)
}

fn namespace() -> impl Strategy<Value = NamespaceName> {
    among(&["x", "y"]).prop_map(NamespaceName::new)
}

fn labels() -> impl Strategy<Value = Labels> {
    proptest::collection::btree_map(among(&["app", "tier"]), among(&["a", "b", "c"]), 0..3)
        .prop_map(Labels::from_iter)
}

fn selector() -> impl Strategy<Value = Selector> {
    let values = || vec(among(&["a", "b", "c"]), 1..3);
    let operator = prop_oneof![
        values().prop_map(Operator::In),
        values().prop_map(Operator::NotIn),
        select(vec![Operator::Exists, Operator::DoesNotExist])
    ];
    let requirement =
        (among(&["app", "tier"]), operator).prop_map(|(key, operator)| Requirement { key, operator });
    let requirement = requirement.boxed();
    prop_oneof![4 => vec(requirement.clone(), 0..2), 1 => vec(requirement, 2)].prop_map(Selector::from_iter)
}

fn endpoint_selector() -> impl Strategy<Value = EndpointSelector> {
    let namespaces =
        prop_oneof![namespace().prop_map(Namespaces::Named), selector().prop_map(Namespaces::Matching)];
    (namespaces, selector()).prop_map(|(namespaces, labels)| EndpointSelector { namespaces, labels })
}

fn peer() -> impl Strategy<Value = Peer> {
    let range = || {
        among(&[
            "0.0.0.0/0",
            "10.32.0.0/16",
            "10.32.1.0/24",
            "10.32.1.2/32",
            "10.32.0.2/31",
            "128.0.0.0/1",
            "::/0",
            "fd00:1::/64",
        ])
        .prop_map(|text| text.parse::<Subnet>().unwrap())
    };
    prop_oneof![
        4 => endpoint_selector().prop_map(Peer::Workloads),
        1 => selector().prop_map(Peer::Nodes),
        2 => (range(), vec(range(), 0..3)).prop_map(|(range, except)| Peer::Block { range, except }),
    ]
}

fn protocol() -> impl Strategy<Value = Protocol> + Clone {
    select(&[Protocol::Tcp, Protocol::Udp][..])
}

fn rule() -> impl Strategy<Value = Rule> {
    let number = || select(&NUMBERS[..]);
    let ports = prop_oneof![
        (protocol(), number(), number())
            .prop_map(|(protocol, a, b)| Ports::Range(protocol, a.min(b)..=a.max(b))),
        protocol().prop_map(|protocol| Ports::Range(protocol, 0..=u16::MAX)),
        (option::of(protocol()), among(&["web", "dns"]))
            .prop_map(|(protocol, name)| Ports::Named(protocol, name.into())),
    ];
    // Long lists of peers are merged into unions.
    let peers = prop_oneof![6 => vec(peer(), 0..3), 1 => vec(peer(), 30)];
    (
        select(&[Action::Accept, Action::Deny, Action::Pass][..]),
        option::weighted(0.8, peers),
        option::of(vec(ports, 1..3)),
    )
        .prop_map(|(action, peers, ports)| Rule { name: None, action, peers, ports })
}

prop_compose! {
    fn policy()(
        tier in select(&[Tier::Admin, Tier::AllowList, Tier::AllowList, Tier::Baseline][..]),
        priority in 0..3,
        subject in endpoint_selector(),
        mut ingress in option::weighted(0.7, prop_oneof![9 => vec(rule(), 0..4), 1 => vec(rule(), 30)]),
        mut egress in option::weighted(0.7, prop_oneof![9 => vec(rule(), 0..4), 1 => vec(rule(), 30)]),
    ) -> Policy {
        for rule in ingress.iter_mut().chain(&mut egress).flatten().filter(|_| tier == Tier::AllowList) {
            rule.action = Action::Accept;
        }
        Policy { tier, priority, subject, ingress, egress }
    }
}

fn networks() -> impl Strategy<Value = Networks> {
    let membership = among(&["selvedge", "front", "back"])
        .prop_map(|name| Membership { is_internal: name == "back", name: NetworkName::new(name) });
    prop_oneof![2 => Just(Vec::new()), 1 => vec(membership, 1..3)].prop_map(|all| all.iter().collect())
}

fn endpoint() -> impl Strategy<Value = Endpoint> {
    let port = (among(&["web", "dns"]), protocol(), select(&NUMBERS[..]))
        .prop_map(|(name, protocol, number)| NamedPort { name: name.into(), protocol, number });
    let identity = prop_oneof![
        12 => (namespace(), labels(), vec(port, 0..3)).prop_map(|(namespace, labels, ports)| Identity::Workload { namespace, labels, ports }),
        1 => namespace().prop_map(|namespace| Identity::Pending { namespace }),
        1 => Just(Identity::Unmanaged),
    ];
    let on = |node: &str, addresses, identity: BoxedStrategy<Identity>| {
        let node = NodeName::new(node);
        (vec(among(addresses), 1..3), any::<bool>(), 0..3u64, identity, networks()).prop_map(
            move |(addresses, is_attached, since, identity, networks)| Endpoint {
                is_attached: is_attached && node.as_str() == "me",
                siblings: Vec::new(),
                node: node.clone(),
                addresses: addresses.iter().map(|text| text.parse().unwrap()).collect(),
                since: Timestamp(since),
                networks: if identity.is_node() { Networks::default() } else { networks },
                identity,
            },
        )
    };
    let identity = identity.boxed();
    let node = labels().prop_map(|labels| Identity::Node { labels }).boxed();
    prop_oneof![5 => on("me", &OWN, identity.clone()), 5 => on("other", &OTHERS, identity), 1 => on("third", &OUTSIDE, node)]
}

fn change() -> impl Strategy<Value = Change> {
    prop_oneof![
        3 => (0..5, option::weighted(0.85, policy())).prop_map(|(number, policy)| Change::Policy(PolicyName::new(format!("p{number}")), policy.map(Arc::new))),
        6 => (0..10, option::weighted(0.85, endpoint())).prop_map(|(number, endpoint)| Change::Endpoint(EndpointId::new(format!("e{number}")), endpoint.map(Arc::new))),
        2 => (namespace(), option::weighted(0.95, labels())).prop_map(|(name, labels)| Change::Namespace(name, labels)),
    ]
}

fn planner() -> Planner {
    let ranges = |texts: [&str; 2]| Vec::from(texts.map(|text| text.parse().unwrap()));
    let network = Network {
        workloads: ranges(["10.32.0.0/12", "fd00:1::/48"]),
        services: ranges(["10.48.0.0/16", "fd00:2::/108"]),
        vxlan: Vxlan::default(),
        capabilities: Capabilities::default(),
    };
    let node = Node::new(Timestamp(0), ranges(["10.32.0.0/24", "fd00:1::/64"]), [192, 0, 2, 1].into(), 1500);
    let mut planner = Planner::new(NodeName::new("me"));
    planner.cluster_mut().apply(Change::Network(Some(network)));
    planner.cluster_mut().apply(Change::Node(NodeName::new("me"), Some(node)));
    planner
}

/// The objects, and what the rules of the API say about them. It has no index and shares nothing.
#[derive(Default)]
struct Evaluator {
    policies: BTreeMap<PolicyName, Option<Arc<Policy>>>,
    namespaces: BTreeMap<NamespaceName, Option<Labels>>,
    endpoints: BTreeMap<EndpointId, Option<Arc<Endpoint>>>,
}

impl Evaluator {
    fn apply(&mut self, change: Change) {
        match change {
            Change::Policy(name, policy) => _ = self.policies.insert(name, policy),
            Change::Namespace(name, labels) => _ = self.namespaces.insert(name, labels),
            Change::Endpoint(id, endpoint) => _ = self.endpoints.insert(id, endpoint),
            other => unreachable!("{other:?} is not generated"),
        }
    }

    fn snapshot(&self) -> impl Iterator<Item = Change> {
        (self.endpoints.clone().into_iter().map(|(id, endpoint)| Change::Endpoint(id, endpoint)))
            .chain(self.policies.clone().into_iter().map(|(name, policy)| Change::Policy(name, policy)))
            .chain(self.namespaces.clone().into_iter().map(|(name, labels)| Change::Namespace(name, labels)))
    }

    fn owner(&self, address: IpAddr) -> Option<&Endpoint> {
        let claims =
            self.endpoints.values().rev().flatten().filter(|endpoint| endpoint.addresses.contains(&address));
        claims.max_by_key(|endpoint| (endpoint.is_attached, endpoint.since)).map(|endpoint| &**endpoint)
    }

    fn identity(&self, address: IpAddr) -> Option<&Identity> {
        self.owner(address).map(|endpoint| &endpoint.identity)
    }

    fn networks_allow(&self, direction: Direction, connection: &Connection) -> bool {
        let (subject, peer) = connection.subject_and_peer(direction);
        let own = &self.owner(subject).unwrap().networks;
        let is_shared = self.owner(peer).is_some_and(|peer| {
            !peer.identity.is_node() && own.names().iter().any(|name| peer.networks.contains(name))
        });
        let may_leave = direction == Direction::Ingress || !own.is_internal();
        own.is_default()
            || is_shared
            || may_leave && (connection.is_published || OUTSIDE.contains(&peer.to_string().as_str()))
    }

    /// `unknown` stands in for a match against labels that are not known.
    fn selects(&self, selector: &EndpointSelector, identity: &Identity, unknown: bool) -> bool {
        let (namespace, matches) = match identity {
            Identity::Workload { namespace, labels, .. } => (namespace, selector.labels.matches(labels)),
            Identity::Pending { namespace } => (namespace, unknown),
            _ => return false,
        };
        matches
            && match &selector.namespaces {
                Namespaces::Named(name) => name == namespace,
                Namespaces::Matching(wanted) => self
                    .namespaces
                    .get(namespace)
                    .cloned()
                    .flatten()
                    .map_or(unknown, |labels| wanted.matches(&labels)),
            }
    }

    fn is_peer(&self, peer: &Peer, address: IpAddr) -> bool {
        match (peer, self.identity(address)) {
            (Peer::Block { range, except }, _) => {
                range.contains(address) && except.iter().all(|hole| !hole.contains(address))
            }
            (Peer::Workloads(selector), Some(identity)) => self.selects(selector, identity, false),
            (Peer::Nodes(selector), Some(Identity::Node { labels })) => selector.matches(labels),
            _ => false,
        }
    }

    fn has_port(&self, wanted: &Ports, connection: &Connection) -> bool {
        let Some((protocol, number)) = connection.port else { return false };
        match wanted {
            Ports::Range(wanted, range) => *wanted == protocol && range.contains(&number),
            Ports::Named(wanted, name) => {
                let port = NamedPort { name: name.clone(), protocol, number };
                wanted.unwrap_or(protocol) == protocol
                    && self
                        .identity(connection.destination)
                        .is_some_and(|identity| identity.named_ports().contains(&port))
            }
        }
    }

    /// None if the subject is no workload.
    fn allows(&self, direction: Direction, connection: &Connection) -> Option<bool> {
        let (subject, peer) = connection.subject_and_peer(direction);
        let subject = self.identity(subject).filter(|identity| !identity.is_node())?;
        if !self.networks_allow(direction, connection) {
            return Some(false);
        }
        let mut policies = Vec::from_iter(self.policies.values().flatten());
        policies.retain(|policy| {
            policy.rules(direction).is_some() && self.selects(&policy.subject, subject, true)
        });
        if policies.iter().any(|policy| !self.selects(&policy.subject, subject, false)) {
            return Some(false);
        }
        policies.sort_by_key(|policy| policy.priority);
        let is_isolated = policies.iter().any(|policy| policy.tier == Tier::AllowList);
        policies.retain(|policy| !is_isolated || policy.tier != Tier::Baseline);

        let is_known = match self.identity(peer) {
            Some(Identity::Workload { namespace, .. }) => {
                self.namespaces.get(namespace).is_some_and(Option::is_some)
            }
            Some(Identity::Pending { .. }) => false,
            Some(_) => true,
            None => OUTSIDE.contains(&peer.to_string().as_str()),
        };
        if !is_known
            && policies
                .iter()
                .flat_map(|policy| policy.rules(direction).unwrap())
                .any(Rule::requires_identity)
        {
            return Some(false);
        }
        for tier in [Tier::Admin, Tier::AllowList, Tier::Baseline] {
            let mut rules = policies
                .iter()
                .filter(|policy| policy.tier == tier)
                .flat_map(|policy| policy.rules(direction).unwrap());
            let first = rules.find(|rule| {
                rule.peers.as_ref().is_none_or(|peers| peers.iter().any(|wanted| self.is_peer(wanted, peer)))
                    && rule
                        .ports
                        .as_ref()
                        .is_none_or(|ports| ports.iter().any(|wanted| self.has_port(wanted, connection)))
            });
            match first.map(|rule| rule.action) {
                Some(Action::Accept) => return Some(true),
                Some(Action::Deny) => return Some(false),
                Some(Action::Pass) | None => {}
            }
        }
        Some(!is_isolated)
    }
}

/// What the kernel's rules would do with a new connection.
fn compiled_verdict(plan: &PolicyPlan, direction: Direction, connection: &Connection) -> Option<bool> {
    let (subject, peer) = connection.subject_and_peer(direction);
    let identified = plan.subjects.get(&subject)?.class(direction).and_then(|class| class.identified);
    let is_unidentified =
        identified.is_some_and(|id| plan.sets[&id].members().all(|member| member.address != peer));
    let is_denied_early = is_unidentified && !OUTSIDE.contains(&peer.to_string().as_str());
    plan.allows(direction, connection).map(|is_allowed| is_allowed && !is_denied_early)
}

fn connections(own: &str) -> impl Iterator<Item = (Direction, Connection)> {
    let own: IpAddr = own.parse().unwrap();
    let peers = OWN.iter().chain(&OTHERS).chain(&OUTSIDE).map(|text| text.parse::<IpAddr>().unwrap());
    peers.filter(move |peer| peer.is_ipv4() == own.is_ipv4()).flat_map(move |peer| {
        let ports = NUMBERS
            .map(|number| Some((Protocol::Tcp, number)))
            .into_iter()
            .chain([Some((Protocol::Udp, 80)), None]);
        ports.flat_map(move |port| {
            let is_published = port == Some((Protocol::Udp, 80));
            [
                (Direction::Ingress, Connection { source: peer, destination: own, port, is_published }),
                (Direction::Egress, Connection { source: own, destination: peer, port, is_published }),
            ]
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 150,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_plan_and_its_explanation_agree_with_a_simple_evaluator(batches in vec(vec(change(), 1..5), 4..16)) {
        let (mut incremental, mut evaluator) = (planner(), Evaluator::default());
        // The plan as a data plane would know it from the deltas alone.
        let mut followed = PolicyPlan::default();
        for batch in batches {
            for change in batch {
                evaluator.apply(change.clone());
                incremental.cluster_mut().apply(change);
            }
            let delta = incremental.replan();
            let plan = &incremental.plan().policy;
            if delta.local {
                followed = plan.clone();
            }
            let has = |plan: &PolicyPlan, (id, member): &(_, _)| plan.sets[id].members().any(|found| found == *member);
            prop_assert!(delta.policy.added_members.iter().all(|added| !has(&followed, added) && has(plan, added)));
            prop_assert!(delta.policy.removed_members.iter().all(|removed| has(&followed, removed) && !has(plan, removed)));
            prop_assert!(delta.policy.subjects.iter().all(|(address, old)| followed.subjects.get(address) == old.as_ref()));
            followed.follow(plan, &delta.policy);
            prop_assert_eq!(&followed, plan);
        }

        let mut fresh = planner();
        for change in evaluator.snapshot() {
            fresh.cluster_mut().apply(change);
        }
        fresh.replan();
        prop_assert_eq!(fresh.plan(), incremental.plan());

        let is_flat = evaluator.endpoints.values().flatten().all(|endpoint| endpoint.networks.is_default());
        if is_flat && evaluator.policies.values().all(Option::is_none) {
            prop_assert_eq!(followed, PolicyPlan::default());
            return Ok(());
        }
        for (direction, connection) in OWN.into_iter().flat_map(connections) {
            let expected = evaluator.allows(direction, &connection);
            prop_assert_eq!(compiled_verdict(&followed, direction, &connection), expected, "{} of {}", direction, connection);
            let decisions = fresh.decisions(&connection);
            let explained = decisions.iter().find(|decision| decision.direction == direction).map(|decision| decision.allowed);
            prop_assert_eq!(explained, Some(expected.unwrap_or(false)), "{} of {}: {:?}", direction, connection, decisions);
        }
    }
}
