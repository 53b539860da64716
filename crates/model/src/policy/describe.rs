//! Policies in a few words, for listings. Selectors are written as `kubectl --selector` takes them.

use std::fmt::{self, Display, Formatter};

use super::{Action, EndpointSelector, Namespaces, Operator, Peer, Ports, Requirement, Rule, Selector};

fn joined(items: &[impl Display], separator: &str) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(separator)
}

impl Display for Requirement {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        match &self.operator {
            Operator::In(values) if values.len() == 1 => write!(f, "{key}={}", values[0]),
            Operator::In(values) => write!(f, "{key} in ({})", values.join(",")),
            Operator::NotIn(values) => write!(f, "{key} notin ({})", values.join(",")),
            Operator::Exists => f.write_str(key),
            Operator::DoesNotExist => write!(f, "!{key}"),
        }
    }
}

impl Display for Selector {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.requirements() {
            [] => f.write_str("all"),
            requirements => f.write_str(&joined(requirements, ",")),
        }
    }
}

impl Display for EndpointSelector {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.namespaces {
            Namespaces::Named(name) => write!(f, "{} in {name}", self.labels),
            Namespaces::Matching(any) if any.requirements().is_empty() => {
                write!(f, "{} in any namespace", self.labels)
            }
            Namespaces::Matching(selector) => write!(f, "{} in namespaces {selector}", self.labels),
        }
    }
}

impl Display for Peer {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workloads(selector) => selector.fmt(f),
            Self::Nodes(selector) => write!(f, "nodes {selector}"),
            Self::Block { range, except } if except.is_empty() => range.fmt(f),
            Self::Block { range, except } => write!(f, "{range} except {}", joined(except, " and ")),
        }
    }
}

impl Display for Ports {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(protocol, range) if range.start() == range.end() => {
                write!(f, "{}/{protocol}", range.start())
            }
            Self::Range(protocol, range) => write!(f, "{}-{}/{protocol}", range.start(), range.end()),
            Self::Named(Some(protocol), name) => write!(f, "{name}/{protocol}"),
            Self::Named(None, name) => f.write_str(name),
        }
    }
}

/// `allow app=web in shop at 5432/tcp`
impl Display for Rule {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let action = match self.action {
            Action::Accept => "allow",
            Action::Deny => "deny",
            Action::Pass => "pass",
        };
        match self.peers.as_deref() {
            None => write!(f, "{action} anyone"),
            Some([]) => write!(f, "{action} nobody"),
            Some(peers) => write!(f, "{action} {}", joined(peers, " or ")),
        }?;
        self.ports.iter().try_for_each(|ports| write!(f, " at {}", joined(ports, ", ")))
    }
}
