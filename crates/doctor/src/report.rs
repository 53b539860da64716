//! The doctor's report: findings, what was checked, and what could not be read.

use std::collections::BTreeMap;

use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub findings: Vec<Finding>,
    /// How many objects each rule was checked against. If this is empty, the result is unknown.
    pub checked: BTreeMap<Rule, usize>,
    /// How many facts of each kind were read.
    pub read: BTreeMap<&'static str, usize>,
    /// What should have been checked and could not be, and why. If there is any, the result is not "healthy".
    pub skipped: Vec<String>,
    /// Information that is useful but is not a fault.
    pub notes: Vec<String>,
    pub unread: Vec<Unread>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    OneOwnerForAPort,
    LeadsToABackend,
    OneOwnerForAnAddress,
    NoWeightWhileStopping,
    OneServiceForATask,
    ForwardingEntries,
    RulesCanMatch,
    Agent,
    Packets,
    KernelFeatures,
    Forwarding,
    Firewall,
    Ranges,
    Mtu,
    Conntrack,
    Leftovers,
    XtablesLock,
    SwarmOverlays,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub rule: Rule,
    pub summary: String,
    pub evidence: Vec<Evidence>,
    pub effect: String,
    /// Shell commands that fix the fault. Advice is written as a shell comment.
    #[serde(rename = "mend")]
    pub fix: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Evidence {
    /// The input file or, on a live node, the source of the evidence.
    pub file: String,
    pub line: Option<usize>,
    pub text: String,
}

/// The lines of one file that were not understood.
#[derive(Debug, Serialize)]
pub struct Unread {
    pub file: String,
    pub count: usize,
    /// The first and last line number of each range of such lines. Only the first few ranges are kept.
    pub lines: Vec<(usize, usize)>,
}

impl Rule {
    pub fn words(self) -> &'static str {
        match self {
            Self::OneOwnerForAPort => "one owner for a port",
            Self::LeadsToABackend => "a backend with weight for each service",
            Self::OneOwnerForAnAddress => "one owner for an address",
            Self::NoWeightWhileStopping => "no weight on a stopping task",
            Self::ForwardingEntries => "forwarding entries",
            Self::OneServiceForATask => "one service for a task",
            Self::RulesCanMatch => "no rule that can never match",
            Self::Packets => "real packets",
            Self::Agent => "the agent",
            Self::KernelFeatures => "kernel features",
            Self::Forwarding => "IP forwarding",
            Self::Firewall => "firewall rules",
            Self::Ranges => "address ranges",
            Self::Mtu => "MTU",
            Self::Conntrack => "conntrack",
            Self::Leftovers => "leftovers of other proxies",
            Self::XtablesLock => "the xtables lock",
            Self::SwarmOverlays => "Swarm's overlays",
        }
    }
}

impl Report {
    pub(crate) fn count(&mut self, rule: Rule) {
        *self.checked.entry(rule).or_default() += 1;
    }

    pub(crate) fn note(&mut self, note: impl Into<String>) {
        add_once(&mut self.notes, note.into());
    }

    pub(crate) fn skip(&mut self, what: impl Into<String>) {
        add_once(&mut self.skipped, what.into());
    }
}

fn add_once(lines: &mut Vec<String>, line: String) {
    const MAX_LINES: usize = 40;
    if lines.len() < MAX_LINES && !lines.contains(&line) {
        lines.push(line);
    }
}

/// A line of a fix that is not a command to run as it stands.
pub(crate) fn advice(text: impl std::fmt::Display) -> String {
    format!("# {}", text.to_string().replace(char::is_control, "?"))
}

/// Quotes arbitrary text as one shell word.
pub(crate) fn quoted(word: &str) -> String {
    shlex::try_quote(&word.replace(char::is_control, "?")).map_or_else(|_| "''".into(), Into::into)
}
