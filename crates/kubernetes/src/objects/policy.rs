//! Translates a NetworkPolicy.

use std::sync::Arc;

use selvedge_model::{
    NamespaceName, Protocol, Subnet,
    policy::{Action, Direction, EndpointSelector, Namespaces, Peer, Policy, Ports, Rule, Tier},
    words::{abridged, quoted},
};
use serde::Deserialize;
use serde_json::Value;

use super::{Identity, Kind, Metadata, parse_cidr, selector::LabelSelector};

#[derive(Debug, PartialEq)]
pub struct PolicyInfo {
    pub policy: Arc<Policy>,
    /// Why the policy is invalid. `policy` then allows nothing.
    pub invalid: Option<String>,
    /// What is enforced in place of each rule that is not supported.
    pub unsupported: Vec<String>,
}

/// The spec is parsed in a second step, so that an invalid policy can still close what it selects.
#[derive(Deserialize)]
pub struct NetworkPolicy {
    metadata: Metadata,
    #[serde(default)]
    spec: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    pod_selector: Option<LabelSelector>,
    policy_types: Option<Vec<PolicyType>>,
    ingress: Option<Vec<RuleSpec>>,
    egress: Option<Vec<RuleSpec>>,
}

#[derive(PartialEq, Deserialize)]
enum PolicyType {
    Ingress,
    Egress,
}

#[derive(Deserialize)]
struct RuleSpec {
    #[serde(rename = "from", alias = "to")]
    peers: Option<Vec<PeerSpec>>,
    ports: Option<Vec<PortSpec>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PeerSpec {
    pod_selector: Option<LabelSelector>,
    namespace_selector: Option<LabelSelector>,
    ip_block: Option<IpBlock>,
}

#[derive(Deserialize)]
struct IpBlock {
    cidr: String,
    except: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PortSpec {
    protocol: Option<Protocol>,
    port: Option<NumberOrName>,
    end_port: Option<u16>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a port's number or name")]
enum NumberOrName {
    Number(u16),
    Name(Arc<str>),
}

impl Kind for NetworkPolicy {
    const PATH: &str = "/apis/networking.k8s.io/v1/networkpolicies";
    const PLURAL: &str = "NetworkPolicies";
    type Info = PolicyInfo;

    fn into_info(self) -> (Identity, PolicyInfo) {
        let Self { metadata, spec } = self;
        let namespace = NamespaceName::new(metadata.namespace.as_str());
        let parsed = Spec::deserialize(&spec).map_err(|error| abridged(&error.to_string()));
        let (policy, invalid) = match parsed.and_then(|parsed| parsed.parse(&namespace)) {
            Ok(policy) => (policy, None),
            Err(reason) => (closed(&spec, namespace), Some(reason)),
        };
        (metadata.identity(), PolicyInfo { policy: Arc::new(policy), invalid, unsupported: Vec::new() })
    }
}

/// A direction stays open only if `policyTypes` clearly leaves it out.
fn closed(spec: &Value, namespace: NamespaceName) -> Policy {
    let types = Vec::<PolicyType>::deserialize(&spec["policyTypes"]).unwrap_or_default();
    let rules = |wanted| (types.is_empty() || types.contains(&wanted)).then(Vec::new);
    Policy {
        tier: Tier::AllowList,
        priority: 0,
        subject: EndpointSelector {
            namespaces: Namespaces::Named(namespace),
            labels: LabelSelector::widest(&spec["podSelector"]),
        },
        ingress: rules(PolicyType::Ingress),
        egress: rules(PolicyType::Egress),
    }
}

impl Spec {
    fn parse(self, namespace: &NamespaceName) -> Result<Policy, String> {
        let [ingress, egress] = [self.ingress, self.egress].map(Option::unwrap_or_default);
        let (has_ingress, has_egress) = match self.policy_types.filter(|types| !types.is_empty()) {
            Some(types) => (types.contains(&PolicyType::Ingress), types.contains(&PolicyType::Egress)),
            None => (true, !egress.is_empty()),
        };
        let rules = |direction: Direction, rules: Vec<RuleSpec>| -> Result<Vec<_>, String> {
            let parse = |(index, rule): (usize, RuleSpec)| {
                rule.parse(namespace).map_err(|reason| format!("{direction}[{index}]: {reason}"))
            };
            rules.into_iter().enumerate().map(parse).collect()
        };
        let labels = self
            .pod_selector
            .unwrap_or_default()
            .parse()
            .map_err(|reason| format!("podSelector: {reason}"))?;
        Ok(Policy {
            tier: Tier::AllowList,
            priority: 0,
            subject: EndpointSelector { namespaces: Namespaces::Named(namespace.clone()), labels },
            ingress: has_ingress.then(|| rules(Direction::Ingress, ingress)).transpose()?,
            egress: has_egress.then(|| rules(Direction::Egress, egress)).transpose()?,
        })
    }
}

impl RuleSpec {
    /// An empty list matches everything, as a missing one does.
    fn parse(self, namespace: &NamespaceName) -> Result<Rule, String> {
        let peers = self.peers.filter(|peers| !peers.is_empty());
        let ports = self.ports.filter(|ports| !ports.is_empty());
        Ok(Rule {
            name: None,
            action: Action::Accept,
            peers: peers
                .map(|peers| peers.into_iter().map(|peer| peer.parse(namespace)).collect())
                .transpose()?,
            ports: ports.map(|ports| ports.into_iter().map(PortSpec::parse).collect()).transpose()?,
        })
    }
}

impl PeerSpec {
    fn parse(self, namespace: &NamespaceName) -> Result<Peer, String> {
        match (self.ip_block, self.namespace_selector, self.pod_selector) {
            (Some(IpBlock { cidr, except }), None, None) => Ok(Peer::Block {
                range: parse_range(&cidr)?,
                except: except.iter().flatten().map(|text| parse_range(text)).collect::<Result<_, _>>()?,
            }),
            (Some(_), ..) => Err("a peer cannot have both an ipBlock and a selector".into()),
            (None, None, None) => Err("a peer has no podSelector, namespaceSelector or ipBlock".into()),
            (None, namespaces, pods) => Ok(Peer::Workloads(EndpointSelector {
                namespaces: match namespaces {
                    Some(selector) => Namespaces::Matching(selector.parse()?),
                    None => Namespaces::Named(namespace.clone()),
                },
                labels: pods.unwrap_or_default().parse()?,
            })),
        }
    }
}

impl PortSpec {
    fn parse(self) -> Result<Ports, String> {
        let protocol = self.protocol.unwrap_or(Protocol::Tcp);
        match (self.port, self.end_port) {
            (None, None) => Ok(Ports::Range(protocol, 0..=u16::MAX)),
            (Some(NumberOrName::Name(name)), None) => Ok(Ports::Named(Some(protocol), name)),
            (Some(NumberOrName::Number(first)), last) => port_range(protocol, first, last.unwrap_or(first)),
            (_, Some(_)) => Err("endPort needs a port that is a number".into()),
        }
    }
}

pub(super) fn port_range(protocol: Protocol, first: u16, last: u16) -> Result<Ports, String> {
    let is_valid = 0 < first && first <= last;
    is_valid
        .then_some(Ports::Range(protocol, first..=last))
        .ok_or_else(|| format!("{first}-{last} is not a range of ports"))
}

pub(super) fn parse_range(text: &str) -> Result<Subnet, String> {
    parse_cidr(text).ok_or_else(|| format!("{} is not a CIDR range", quoted(text)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(spec: Value) -> PolicyInfo {
        let object = json!({ "metadata": { "name": "p", "namespace": "shop" }, "spec": spec });
        NetworkPolicy::deserialize(object).unwrap().into_info().1
    }

    #[test]
    fn the_directions_default_as_in_kubernetes() {
        for (spec, expected) in [
            (json!({}), (Some(0), None)),
            (json!({ "egress": [{}] }), (Some(0), Some(1))),
            (json!({ "policyTypes": ["Egress"], "ingress": [{}] }), (None, Some(0))),
        ] {
            let policy = read(spec).policy;
            assert_eq!(
                (policy.ingress.as_ref().map(Vec::len), policy.egress.as_ref().map(Vec::len)),
                expected
            );
        }
    }

    #[test]
    fn an_invalid_policy_closes_only_what_it_selects() {
        let selector = json!({ "matchLabels": { "app": "db" } });
        let closed = read(json!({ "podSelector": selector, "policyTypes": ["Ingress"] })).policy;
        for (rule, fragment) in [
            (json!({ "from": [{}] }), "ingress[1]: a peer has no"),
            (
                json!({ "from": [{ "ipBlock": { "cidr": "0.0.0.0/0", "except": ["10.0.0.0/33"] } }] }),
                "10.0.0.0/33",
            ),
            (json!({ "ports": [{ "port": 90, "endPort": 80 }] }), "90-80"),
            (json!({ "ports": [{ "port": 70000 }] }), "number or name"),
            (json!({ "ports": [{ "protocol": "ICMP" }] }), "ICMP"),
        ] {
            let info =
                read(json!({ "podSelector": selector, "policyTypes": ["Ingress"], "ingress": [{}, rule] }));
            assert_eq!(info.policy, closed);
            assert!(
                info.invalid.as_ref().is_some_and(|reason| reason.contains(fragment)),
                "{:?}",
                info.invalid
            );
        }
    }
}
