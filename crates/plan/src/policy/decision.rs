//! Finds the policy and the rule that decide a connection. This reads the policies as they were written, so it works for
//! workloads on any node.

use std::fmt;

use selvedge_model::{
    NetworkName, PolicyName,
    policy::{Action, Direction, Endpoint, Identity, Ports, Rule, Tier},
    words,
};
use serde::{Deserialize, Serialize};

use super::{Connection, planner::Selecting, sets::has_name};
use crate::Planner;

/// The verdict of one side of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    pub direction: Direction,
    /// The workload whose policies these are, or its address.
    pub subject: String,
    pub allowed: bool,
    /// Whether a denial is only logged.
    pub log_only: bool,
    /// The policy of the deciding rule. Without such a rule, the policies that isolate the workload.
    pub policies: Vec<PolicyName>,
    /// The rule's place in its policy, as in `ingress[0]`, followed by its name if it has one.
    pub rule: Option<String>,
    pub reason: String,
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { direction, subject, reason, .. } = self;
        let preposition = if *direction == Direction::Ingress { "to" } else { "from" };
        let verdict = match (self.allowed, self.log_only) {
            (true, _) => "is allowed",
            (false, false) => "is denied",
            (false, true) => "would be denied",
        };
        write!(f, "{direction} {preposition} {subject} {verdict}: {reason}")
    }
}

impl Planner {
    /// The verdict of each end of a connection that is a workload. Empty while the cluster has no policy.
    pub fn decisions(&self, connection: &Connection) -> Vec<Decision> {
        Direction::BOTH.into_iter().filter_map(|direction| self.decide(direction, connection)).collect()
    }

    fn decide(&self, direction: Direction, connection: &Connection) -> Option<Decision> {
        let local = self.plan().local.as_ref().filter(|local| local.has_policy)?;
        let state = self.cluster().policy();
        let (address, peer) = connection.subject_and_peer(direction);
        let owner = state.owner(address);
        let decision = |allowed, reason: String| Decision {
            direction,
            subject: owner.map_or_else(|| address.to_string(), |(id, _)| id.to_string()),
            allowed,
            log_only: local.network.capabilities.policy_only_logs,
            policies: Vec::new(),
            rule: None,
            reason,
        };
        let Some((_, subject)) = owner else {
            return local
                .allocates(address)
                .then(|| decision(false, "no known workload has this address".into()));
        };
        if subject.identity.is_node() {
            return None;
        }
        let other = state.owner(peer).map(|(_, endpoint)| endpoint);
        if direction == Direction::Ingress
            && other.is_some_and(|other| other.identity.is_node() && other.node == subject.node)
        {
            return Some(decision(true, "a workload's own node always reaches it".into()));
        }
        let is_in_range = self.plan().workloads().any(|range| range.contains(peer));
        let shared = match check_networks(subject, other, is_in_range, direction, connection) {
            Ok(shared) => shared,
            Err(reason) => return Some(decision(false, reason)),
        };
        let selecting = self.policy_planner().selecting(state, &subject.identity, direction);
        if selecting.iter().any(|found| !found.is_certain) {
            return Some(decision(false, "its labels or its namespace are not known yet".into()));
        }

        let isolating = Vec::from_iter(selecting.iter().filter(|found| found.policy.tier == Tier::AllowList));
        let tiers = [Tier::Admin, if isolating.is_empty() { Tier::Baseline } else { Tier::AllowList }];
        let rules_of = |tier| {
            selecting.iter().filter(move |found| found.policy.tier == tier).flat_map(move |found| {
                let rules = found.policy.rules(direction).unwrap_or_default().iter().enumerate();
                rules.map(move |(index, rule)| (found, index, rule))
            })
        };
        let by_rule = |allowed, (found, index, rule): (&Selecting<'_>, usize, &Rule), why: &str| {
            let name = rule.name.iter().map(|name| format!(" {}", words::quoted(name))).collect::<String>();
            let place = format!("{direction}[{index}]{name}");
            let reason = if found.is_oversized {
                format!("{} is too large", found.name)
            } else {
                format!("{}, rule {place}{why}", found.name)
            };
            Decision { policies: vec![found.name.clone()], rule: Some(place), ..decision(allowed, reason) }
        };

        let other = other.map(|endpoint| &endpoint.identity);
        if !other.is_some_and(|identity| state.is_known(identity))
            && is_in_range
            && let Some(found) =
                tiers.into_iter().flat_map(rules_of).find(|(.., rule)| rule.requires_identity())
        {
            return Some(by_rule(
                false,
                found,
                &format!(", might match {peer}, whose labels are not known yet"),
            ));
        }
        let destination = if direction == Direction::Ingress { Some(&subject.identity) } else { other };
        let matches = |rule: &Rule| {
            rule.peers
                .as_ref()
                .is_none_or(|peers| peers.iter().any(|wanted| state.is_peer(wanted, peer, other)))
                && rule
                    .ports
                    .as_ref()
                    .is_none_or(|ports| ports.iter().any(|wanted| has_port(wanted, connection, destination)))
        };
        for tier in tiers {
            match rules_of(tier).find(|(.., rule)| matches(rule)) {
                Some(found @ (.., rule)) if rule.action != Action::Pass => {
                    return Some(by_rule(rule.action == Action::Accept, found, ""));
                }
                _ => {}
            }
        }
        if isolating.is_empty() {
            let reason = shared
                .map_or("no policy restricts it".into(), |name| format!("both ends are on network {name}"));
            return Some(decision(true, reason));
        }
        let policies = Vec::from_iter(isolating.iter().map(|found| found.name.clone()));
        let reason = format!("it is isolated by {}, and no rule matches", words::some(&policies));
        Some(Decision { policies, ..decision(false, reason) })
    }
}

/// Mirrors a class's stages for networks. Returns the network that the two ends share, if that is why the connection passes.
fn check_networks(
    subject: &Endpoint,
    peer: Option<&Endpoint>,
    is_in_range: bool,
    direction: Direction,
    connection: &Connection,
) -> Result<Option<NetworkName>, String> {
    let networks = &subject.networks;
    let workload = peer.filter(|peer| !peer.identity.is_node());
    let shared = workload.and_then(|peer| networks.shared_with(&peer.networks));
    if networks.is_default() || shared.is_some() {
        return Ok(shared.filter(|_| !networks.is_default()));
    }
    let is_exempt = connection.is_published || !is_in_range || peer.is_some() && workload.is_none();
    let is_internal = networks.is_internal() && direction == Direction::Egress;
    match workload {
        _ if is_exempt && !is_internal => Ok(None),
        Some(peer) if !is_exempt => Err(format!(
            "the two ends share no network; it is on {networks}, and the other on {}",
            peer.networks
        )),
        _ if is_internal => Err(format!("it is only on internal networks: {networks}")),
        _ => Err("the other end is no known workload, and so on none of its networks".into()),
    }
}

fn has_port(wanted: &Ports, connection: &Connection, destination: Option<&Identity>) -> bool {
    let Some((protocol, number)) = connection.port else { return false };
    match wanted {
        Ports::Range(wanted, range) => *wanted == protocol && range.contains(&number),
        Ports::Named(..) => (destination.into_iter().flat_map(Identity::named_ports))
            .any(|port| (port.protocol, port.number) == (protocol, number) && has_name(port, wanted)),
    }
}
