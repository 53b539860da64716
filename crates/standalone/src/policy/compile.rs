//! Translates one allow list into a policy, and one workload into the labels that such policies select.

use std::collections::BTreeMap;

use selvedge_model::{
    AllowLists, AllowedPeer, Cluster, GroupId, NamespaceName, PeerName, PolicyName, ServiceName, Subnet,
    Workload, limits,
    policy::{
        Action, Direction, EndpointSelector, Labels, Namespaces, Operator, Peer, Policy, Ports, Requirement,
        Rule, Tier,
    },
};
use selvedge_protocol::record::Key;

/// Allow lists, with the workloads that they restrict.
#[derive(Clone, PartialEq)]
pub struct Declared {
    /// The key of the endpoint label that those workloads have.
    subject: String,
    tier: Tier,
    pub lists: AllowLists,
}

/// The one namespace that all workloads are in.
pub fn namespace() -> NamespaceName {
    NamespaceName::new("cluster")
}

pub fn service_policy_name(service: &ServiceName) -> PolicyName {
    PolicyName::new(format!("service {service}"))
}

fn service_key(service: &ServiceName) -> String {
    format!("service/{service}")
}

fn project_key(project: &str) -> String {
    format!("project/{project}")
}

/// Every service whose allow lists apply to the workload, and by whose name other lists allow it.
pub fn services_of(workload: &Workload) -> impl Iterator<Item = &ServiceName> {
    workload.services.iter().chain(&workload.counts_as)
}

/// `own` are the policies for the workload's own labels.
pub fn labels(workload: &Workload, own: &[PolicyName]) -> Labels {
    let mut keys = Vec::from_iter(services_of(workload).map(service_key));
    keys.extend(workload.project.as_deref().map(project_key));
    keys.extend(own.iter().map(PolicyName::to_string));
    keys.sort();
    keys.into_iter().map(|key| (key, "")).collect()
}

fn having(key: String) -> EndpointSelector {
    let labels = [Requirement { key, operator: Operator::Exists }].into_iter().collect();
    EndpointSelector { namespaces: Namespaces::Named(namespace()), labels }
}

impl Declared {
    pub fn by_service(service: &ServiceName, lists: AllowLists) -> Self {
        Self { subject: service_key(service), tier: Tier::AllowList, lists }
    }

    /// The policy for a container's label. It is named by its content, so replicas share it.
    ///
    /// Policies of one tier add up, which would let a label open what a services file has closed. If `narrows_service`, the
    /// label is therefore checked in an earlier tier, which denies or passes on to the file's list.
    pub fn by_label(
        direction: Direction,
        peers: &[AllowedPeer],
        narrows_service: bool,
    ) -> (PolicyName, Self) {
        let list = Some(peers.to_vec());
        let (key, lists) = match direction {
            Direction::Ingress => ("allow-from", AllowLists { from: list, to: None }),
            Direction::Egress => ("allow-to", AllowLists { from: None, to: list }),
        };
        let items = Vec::from_iter(peers.iter().map(ToString::to_string)).join(",");
        let (tier, suffix) =
            if narrows_service { (Tier::Admin, " within its service's list") } else { (Tier::AllowList, "") };
        let name = format!("label selvedge.{key}=[{items}]{suffix}");
        (PolicyName::new(name.as_str()), Self { subject: name, tier, lists })
    }

    /// Selects no workload whose labels are known, and so closes only those that are pending.
    pub fn for_pending(lists: AllowLists) -> Self {
        Self { subject: "pending".into(), tier: Tier::AllowList, lists }
    }

    pub fn policy(&self, cluster: &Cluster) -> Policy {
        let [ingress, egress] = [Direction::Ingress, Direction::Egress]
            .map(|direction| Some(self.rules(self.lists.get(direction)?, direction, cluster)));
        Policy { tier: self.tier, priority: 0, subject: having(self.subject.clone()), ingress, egress }
    }

    /// One rule for all the peers that have the same ports.
    fn rules(&self, list: &[AllowedPeer], direction: Direction, cluster: &Cluster) -> Vec<Rule> {
        let block = |range: Subnet| Peer::Block { range, except: Vec::new() };
        let mut by_ports = BTreeMap::<_, Vec<_>>::new();
        // Just enough to pass the limit on a policy's size, which the planner reports.
        let mut fixed_budget = limits::RANGES_PER_POLICY + 1;
        for AllowedPeer { name, ports } in list {
            let ports = ports.map(|(protocol, range)| (protocol, range.ports().into_inner()));
            by_ports.entry(ports).or_default().push(match name {
                PeerName::Service(service) => Peer::Workloads(having(service_key(service))),
                PeerName::Project(project) => Peer::Workloads(having(project_key(project))),
                PeerName::Range(range) => block(*range),
            });
            let PeerName::Service(service) = name else { continue };
            let backends = cluster.group(&fixed_group(service)).into_iter().flat_map(|group| &group.backends);
            for backend in backends.take(fixed_budget) {
                fixed_budget -= 1;
                // A fixed backend's own port replaces the service's before the connection is judged.
                let own_port = backend.port.filter(|_| direction == Direction::Egress);
                let ports =
                    ports.map(|(protocol, range)| (protocol, own_port.map_or(range, |port| (port, port))));
                by_ports.entry(ports).or_default().push(block(backend.address.into()));
            }
        }

        let key = if direction == Direction::Ingress { "allow_from" } else { "allow_to" };
        let action = if self.tier == Tier::Admin { Action::Pass } else { Action::Accept };
        let rules = by_ports.into_iter().map(|(ports, peers)| Rule {
            name: Some(key.into()),
            action,
            peers: Some(peers),
            ports: ports.map(|(protocol, (first, last))| vec![Ports::Range(protocol, first..=last)]),
        });
        rules.chain((self.tier == Tier::Admin).then(|| Rule::deny_all(Some("not listed".into())))).collect()
    }
}

fn fixed_group(service: &ServiceName) -> GroupId {
    GroupId::new(Key::Service(service.clone()).to_string())
}
