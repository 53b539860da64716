//! Counts the kernel objects that had to be restored because another program changed them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Repaired {
    /// The nftables table, for any of its rules or elements.
    Table,
    Link,
    Address,
    Route,
    RoutingRule,
    /// A neighbour entry or an FDB entry.
    Neighbour,
    Sysctl,
    /// One of the fast path's programs on one link.
    BpfProgram,
}

impl Repaired {
    pub const ALL: [Self; 8] = [
        Self::Table,
        Self::Link,
        Self::Address,
        Self::Route,
        Self::RoutingRule,
        Self::Neighbour,
        Self::Sysctl,
        Self::BpfProgram,
    ];

    /// The kind's name in JSON.
    pub fn word(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::Link => "link",
            Self::Address => "address",
            Self::Route => "route",
            Self::RoutingRule => "routing_rule",
            Self::Neighbour => "neighbour",
            Self::Sysctl => "sysctl",
            Self::BpfProgram => "bpf_program",
        }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Table => "nftables table",
            Self::RoutingRule => "routing rule",
            Self::BpfProgram => "BPF program",
            _ => self.word(),
        }
    }
}

/// The number of repairs of each kind. Kinds with no repairs have no entry.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Repairs(pub BTreeMap<Repaired, u64>);

impl Repairs {
    pub fn note(&mut self, kind: Repaired, count: usize) {
        if count > 0 {
            *self.0.entry(kind).or_default() += count as u64;
        }
    }

    pub fn add(&mut self, more: &Self) {
        for (&kind, &count) in &more.0 {
            *self.0.entry(kind).or_default() += count;
        }
    }
}

impl std::fmt::Display for Repairs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let counts = self.0.iter().map(|(kind, count)| format!("{} ({count})", kind.noun()));
        f.write_str(&counts.collect::<Vec<_>>().join(", "))
    }
}
