//! A policy and its rules.

use std::{fmt, ops::RangeInclusive, sync::Arc};

use serde::{Deserialize, Serialize};

use super::Selector;
use crate::{NamespaceName, Protocol, Subnet, limits};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub tier: Tier,
    /// Within an ordered tier, the lower priority comes first, and then the lower name.
    pub priority: i32,
    pub subject: EndpointSelector,
    /// None if the policy does not apply in this direction.
    pub ingress: Option<Vec<Rule>>,
    pub egress: Option<Vec<Rule>>,
}

/// In the order of evaluation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// The first rule that matches decides.
    Admin,
    /// Every rule accepts, and a selected workload is denied whatever none of them matches. The next tier is not reached.
    AllowList,
    /// The first rule that matches decides.
    Baseline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    /// In the order in which a connection meets them.
    pub const BOTH: [Self; 2] = [Self::Egress, Self::Ingress];
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Ingress { "ingress" } else { "egress" })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// The name that the user gave it, if any. Otherwise it is known by its index.
    pub name: Option<String>,
    pub action: Action,
    /// The other end of the connection. None matches any address.
    pub peers: Option<Vec<Peer>>,
    /// None matches every protocol, including those without ports.
    pub ports: Option<Vec<Ports>>,
}

impl Rule {
    pub fn deny_all(name: Option<String>) -> Self {
        Self { name, action: Action::Deny, peers: None, ports: None }
    }

    pub fn peers(&self) -> &[Peer] {
        self.peers.as_deref().unwrap_or_default()
    }

    /// Whether the rule can tell one client outside the cluster from another.
    pub fn has_partial_block(&self) -> bool {
        self.peers().iter().any(|peer| {
            matches!(peer, Peer::Block { range, except } if range.net().prefix_len() > 0 || !except.is_empty())
        })
    }

    /// Whether a workload could escape the rule by being unknown to the node that applies it.
    pub fn requires_identity(&self) -> bool {
        self.action != Action::Accept && self.peers().iter().any(|peer| matches!(peer, Peer::Workloads(_)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Accept,
    Deny,
    /// Skips the rest of the tier.
    Pass,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Peer {
    Workloads(EndpointSelector),
    Nodes(Selector),
    /// Any address in `range` and in none of `except`, whoever has it.
    Block {
        range: Subnet,
        except: Vec<Subnet>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointSelector {
    pub namespaces: Namespaces,
    pub labels: Selector,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Namespaces {
    Named(NamespaceName),
    Matching(Selector),
}

/// Destination ports.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Ports {
    Range(Protocol, RangeInclusive<u16>),
    /// The port that the destination workload calls by this name. Without a protocol, it may have any.
    Named(Option<Protocol>, Arc<str>),
}

impl Policy {
    pub fn rules(&self, direction: Direction) -> Option<&[Rule]> {
        if direction == Direction::Ingress { self.ingress.as_deref() } else { self.egress.as_deref() }
    }

    /// What takes the place of a policy that cannot be enforced. It selects the same workloads and allows nothing.
    pub fn closed(&self) -> Self {
        let rules = Vec::from_iter((self.tier != Tier::AllowList).then(|| Rule::deny_all(None)));
        Self {
            tier: self.tier,
            priority: self.priority,
            subject: self.subject.clone(),
            ingress: self.ingress.as_ref().map(|_| rules.clone()),
            egress: self.egress.as_ref().map(|_| rules.clone()),
        }
    }

    /// Fails if the policy passes one of the limits on its size.
    pub fn check_size(&self) -> Result<(), String> {
        let (mut rules, mut ports, mut terms, mut ranges) = (0, 0, 0, 0);
        for rule in self.ingress.iter().chain(&self.egress).flatten() {
            rules += 1;
            ports += rule.ports.iter().flatten().count();
            for peer in rule.peers() {
                match peer {
                    Peer::Workloads(EndpointSelector {
                        namespaces: Namespaces::Matching(spaces),
                        labels,
                    }) => {
                        terms += (spaces.cost() + labels.cost()).max(1);
                    }
                    Peer::Workloads(EndpointSelector { labels, .. }) | Peer::Nodes(labels) => {
                        terms += labels.cost().max(1);
                    }
                    Peer::Block { except, .. } => ranges += 1 + except.len(),
                }
            }
        }
        for (count, limit, what) in [
            (rules, limits::RULES_PER_POLICY, "rules"),
            (ports, limits::PORTS_PER_POLICY, "ports"),
            (terms, limits::SELECTOR_TERMS_PER_POLICY, "terms in its peers' selectors"),
            (ranges, limits::RANGES_PER_POLICY, "address ranges"),
        ] {
            if count > limit {
                return Err(format!("it has {count} {what}, and the limit is {limit}"));
            }
        }
        Ok(())
    }
}
