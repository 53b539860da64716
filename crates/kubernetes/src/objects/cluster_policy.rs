//! Translates a ClusterNetworkPolicy of `policy.networking.k8s.io/v1alpha2`.

use std::sync::Arc;

use selvedge_model::{
    Protocol,
    policy::{Action, Direction, EndpointSelector, Namespaces, Peer, Policy, Ports, Rule, Selector, Tier},
    words::abridged,
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    Identity, Kind, Metadata, PolicyInfo,
    policy::{parse_range, port_range},
    selector::LabelSelector,
};

/// The CustomResourceDefinition of ClusterNetworkPolicy. Only its resource version is kept.
#[derive(Deserialize)]
pub struct ClusterPolicyDefinition {
    metadata: Metadata,
}

impl Kind for ClusterPolicyDefinition {
    const PATH: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
    const PLURAL: &str = "CustomResourceDefinitions";
    const FIELD_SELECTOR: Option<&str> =
        Some("metadata.name=clusternetworkpolicies.policy.networking.k8s.io");
    const METADATA_ONLY: bool = true;
    const IS_OPTIONAL: bool = true;
    type Info = String;

    fn into_info(self) -> (Identity, String) {
        let version = self.metadata.resource_version.clone();
        (self.metadata.identity(), version)
    }
}

/// The spec is parsed in a second step, so that an invalid policy can still close what it selects.
#[derive(Deserialize)]
pub struct ClusterNetworkPolicy {
    metadata: Metadata,
    #[serde(default)]
    spec: Value,
}

#[derive(Deserialize)]
struct Spec {
    tier: TierSpec,
    priority: i32,
    subject: PeerSpec,
    ingress: Option<Vec<RuleSpec>>,
    egress: Option<Vec<RuleSpec>>,
}

#[derive(Deserialize)]
enum TierSpec {
    Admin,
    Baseline,
}

#[derive(Deserialize)]
struct RuleSpec {
    name: Option<String>,
    action: ActionSpec,
    #[serde(rename = "from", alias = "to")]
    peers: Vec<PeerSpec>,
    protocols: Option<Vec<ProtocolSpec>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum ActionSpec {
    Accept,
    Deny,
    Pass,
}

/// Exactly one field should be set. If none is, the CustomResourceDefinition is of a newer release.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PeerSpec {
    namespaces: Option<LabelSelector>,
    pods: Option<PodsSpec>,
    nodes: Option<LabelSelector>,
    networks: Option<Vec<String>>,
    domain_names: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodsSpec {
    #[serde(default)]
    namespace_selector: LabelSelector,
    pod_selector: LabelSelector,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum ProtocolSpec {
    Tcp(TransportSpec),
    Udp(TransportSpec),
    Sctp(TransportSpec),
    DestinationNamedPort(Arc<str>),
}

/// An unknown field would narrow the match, so it must not be ignored.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct TransportSpec {
    destination_port: Option<PortSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum PortSpec {
    Number(u16),
    Range { start: u16, end: u16 },
}

impl Kind for ClusterNetworkPolicy {
    const PATH: &str = "/apis/policy.networking.k8s.io/v1alpha2/clusternetworkpolicies";
    const PLURAL: &str = "ClusterNetworkPolicies";
    const IS_CUSTOM: bool = true;
    type Info = PolicyInfo;

    fn into_info(self) -> (Identity, PolicyInfo) {
        let Self { metadata, spec } = self;
        let mut unsupported = Vec::new();
        let parsed = Spec::deserialize(&spec).map_err(|error| abridged(&error.to_string()));
        let info = match parsed.and_then(|parsed| parsed.parse(&mut unsupported)) {
            Ok(policy) => PolicyInfo { policy: Arc::new(policy), invalid: None, unsupported },
            Err(reason) => {
                PolicyInfo { policy: Arc::new(closed(&spec)), invalid: Some(reason), unsupported: Vec::new() }
            }
        };
        (metadata.identity(), info)
    }
}

/// Denies everything in each direction that has rules. Whatever cannot be read counts as its strictest value.
fn closed(spec: &Value) -> Policy {
    let subject = &spec["subject"];
    let namespaces = subject.get("namespaces").unwrap_or(&subject["pods"]["namespaceSelector"]);
    let rules = |key: &str| {
        let has_none = spec[key].is_null() || spec[key].as_array().is_some_and(Vec::is_empty);
        (!has_none).then(|| vec![Rule::deny_all(None)])
    };
    Policy {
        tier: if spec["tier"] == "Baseline" { Tier::Baseline } else { Tier::Admin },
        priority: i32::deserialize(&spec["priority"]).unwrap_or(0),
        subject: EndpointSelector {
            namespaces: Namespaces::Matching(LabelSelector::widest(namespaces)),
            labels: LabelSelector::widest(&subject["pods"]["podSelector"]),
        },
        ingress: rules("ingress"),
        egress: rules("egress"),
    }
}

impl Spec {
    fn parse(self, unsupported: &mut Vec<String>) -> Result<Policy, String> {
        let subject = self.subject.parse().map_err(|reason| format!("subject: {reason}"))?;
        let [Peer::Workloads(subject)] = &subject[..] else {
            return Err("its subject must have either namespaces or pods".into());
        };
        let mut rules = |direction: Direction, specs: Option<Vec<RuleSpec>>| {
            let mut rules = Vec::new();
            for (index, spec) in specs.into_iter().flatten().enumerate() {
                let (rule, note) =
                    spec.parse().map_err(|reason| format!("{direction}[{index}]: {reason}"))?;
                unsupported.extend(note.map(|note| format!("rule {direction}[{index}] {note}")));
                rules.push(rule);
            }
            Ok::<_, String>(Some(rules).filter(|rules| !rules.is_empty()))
        };
        Ok(Policy {
            tier: match self.tier {
                TierSpec::Admin => Tier::Admin,
                TierSpec::Baseline => Tier::Baseline,
            },
            priority: self.priority,
            subject: subject.clone(),
            ingress: rules(Direction::Ingress, self.ingress)?,
            egress: rules(Direction::Egress, self.egress)?,
        })
    }
}

impl RuleSpec {
    /// A rule with a peer that is not supported fails closed as the API prescribes, and comes with a note.
    fn parse(self) -> Result<(Rule, Option<String>), String> {
        let Self { name, action, peers: specs, protocols } = self;
        let action = match action {
            ActionSpec::Accept => Action::Accept,
            ActionSpec::Deny => Action::Deny,
            ActionSpec::Pass => Action::Pass,
        };
        if specs.is_empty() {
            return Err("it has no peers".into());
        }
        let (mut peers, mut unsupported) = (Vec::new(), None);
        for spec in specs {
            let has_domain_names = spec.domain_names.is_some();
            let parsed = spec.parse()?;
            if has_domain_names {
                unsupported = Some("domainNames are not supported");
            } else if parsed.is_empty() {
                unsupported = Some("it has a peer of an unknown kind");
            }
            peers.extend(parsed);
        }
        let protocols = protocols.filter(|protocols| !protocols.is_empty());
        let ports = protocols
            .map(|protocols| protocols.into_iter().map(ProtocolSpec::parse).collect())
            .transpose()?;
        Ok(match unsupported {
            None => (Rule { name, action, peers: Some(peers), ports }, None),
            Some(reason) if action == Action::Accept => (
                Rule { name, action, peers: Some(Vec::new()), ports },
                Some(format!("matches nothing, because {reason}")),
            ),
            Some(reason) => (Rule::deny_all(name), Some(format!("denies everything, because {reason}"))),
        })
    }
}

impl PeerSpec {
    fn parse(self) -> Result<Vec<Peer>, String> {
        let workloads = |namespaces: LabelSelector, labels| {
            Ok::<_, String>(Peer::Workloads(EndpointSelector {
                namespaces: Namespaces::Matching(namespaces.parse()?),
                labels,
            }))
        };
        let mut peers = Vec::new();
        if let Some(namespaces) = self.namespaces {
            peers.push(workloads(namespaces, Selector::default())?);
        }
        if let Some(PodsSpec { namespace_selector, pod_selector }) = self.pods {
            peers.push(workloads(namespace_selector, pod_selector.parse()?)?);
        }
        if let Some(nodes) = self.nodes {
            peers.push(Peer::Nodes(nodes.parse()?));
        }
        for text in self.networks.iter().flatten() {
            peers.push(Peer::Block { range: parse_range(text)?, except: Vec::new() });
        }
        Ok(peers)
    }
}

impl ProtocolSpec {
    fn parse(self) -> Result<Ports, String> {
        let (protocol, transport) = match self {
            Self::Tcp(transport) => (Protocol::Tcp, transport),
            Self::Udp(transport) => (Protocol::Udp, transport),
            Self::Sctp(transport) => (Protocol::Sctp, transport),
            Self::DestinationNamedPort(name) => return Ok(Ports::Named(None, name)),
        };
        match transport.destination_port {
            None => Ok(Ports::Range(protocol, 0..=u16::MAX)),
            Some(PortSpec::Number(port)) => port_range(protocol, port, port),
            Some(PortSpec::Range { start, end }) => port_range(protocol, start, end),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(subject: Value, rule: Value) -> PolicyInfo {
        let spec = json!({ "tier": "Baseline", "priority": 7, "subject": subject, "egress": [rule] });
        ClusterNetworkPolicy::deserialize(json!({ "metadata": { "name": "p" }, "spec": spec }))
            .unwrap()
            .into_info()
            .1
    }

    fn shop() -> Value {
        json!({ "namespaces": { "matchLabels": { "team": "shop" } } })
    }

    #[test]
    fn a_rule_with_an_unsupported_peer_fails_closed() {
        for peer in [json!({ "domainNames": ["example.com"] }), json!({ "serviceAccounts": {} })] {
            let rule_of = |action: &str| {
                let info =
                    read(shop(), json!({ "action": action, "to": [{ "networks": ["10.0.0.0/8"] }, peer] }));
                assert_eq!((info.unsupported.len(), info.invalid), (1, None));
                info.policy.egress.clone().unwrap().remove(0)
            };
            assert_eq!(rule_of("Accept").peers, Some(Vec::new()));
            assert_eq!([rule_of("Deny"), rule_of("Pass")], [Rule::deny_all(None), Rule::deny_all(None)]);
        }
    }

    #[test]
    fn an_invalid_policy_closes_only_what_it_selects() {
        let valid = json!({ "action": "Accept", "to": [{ "namespaces": {} }] });
        let closed = read(shop(), valid.clone()).policy.closed();
        let typo = json!([{ "key": "app", "operator": "Equals", "values": ["db"] }]);
        let pods = json!({ "pods": { "namespaceSelector": shop()["namespaces"], "podSelector": { "matchExpressions": typo } } });
        let with =
            |protocol| json!({ "action": "Accept", "to": [{ "namespaces": {} }], "protocols": [protocol] });
        for (subject, rule, fragment) in [
            (pods, valid, "\"Equals\" is not an operator"),
            (shop(), json!({ "action": "Allow", "to": [{ "namespaces": {} }] }), "Allow"),
            (
                shop(),
                json!({ "action": "Accept", "to": [{ "networks": ["10.0.0.0"] }] }),
                "egress[0]: \"10.0.0.0\"",
            ),
            (shop(), with(json!({ "icmp": {} })), "icmp"),
            (shop(), with(json!({ "tcp": { "sourcePort": { "number": 1 } } })), "sourcePort"),
        ] {
            let info = read(subject, rule);
            assert_eq!(*info.policy, closed);
            assert!(
                info.invalid.as_ref().is_some_and(|reason| reason.contains(fragment)),
                "{:?}",
                info.invalid
            );
        }
    }
}
