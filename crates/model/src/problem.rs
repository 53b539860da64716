//! Errors and warnings, each attached to the object that it concerns.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{NodeName, PolicyName, RecordKey, ServiceName};

/// The reason why a value cannot be used, worded for the user who wrote it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Node(NodeName),
    Service(ServiceName),
    Policy(PolicyName),
    /// A stored record that could not be read, by its key.
    Record(RecordKey),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The object is not served as it was declared.
    Error,
    /// The object is served, but its operator should know about something.
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Problem {
    pub severity: Severity,
    pub subject: Subject,
    pub message: String,
}

impl Problem {
    /// The most that a node lists.
    pub const MAX_LISTED: usize = 1000;

    /// Stands for the problems beyond that.
    pub fn overflow(node: &NodeName, severity: Severity) -> Self {
        let message = format!("it has more problems than the {} that are listed", Self::MAX_LISTED);
        Self { severity, subject: Subject::Node(node.clone()), message }
    }

    pub fn error(subject: Subject, message: impl Into<String>) -> Self {
        Self { severity: Severity::Error, subject, message: message.into() }
    }

    /// For a policy that is enforced in its [closed](crate::policy::Policy::closed) form.
    pub fn closed_policy(name: &PolicyName, reason: &str) -> Self {
        Self::error(
            Subject::Policy(name.clone()),
            format!("it closes the workloads that it selects, because {reason}"),
        )
    }

    pub fn warning(subject: Subject, message: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, subject, message: message.into() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject = match &self.subject {
            Subject::Node(name) => format!("node {:?}", name.as_str()),
            Subject::Service(name) => name.described(),
            Subject::Policy(name) => name.to_string(),
            Subject::Record(key) => format!("record {:?}", key.as_str()),
        };
        write!(f, "{subject}: {}", self.message)
    }
}
