//! Tables, chains and rules, in one form for nftables and iptables.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use selvedge_model::Family;
use selvedge_netlink::nftables::Hook;

use crate::{Field, Interval};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ruleset {
    /// An `inet` table is listed twice, once for each family.
    pub tables: Vec<Table>,
    /// The tables that have a chain at a link's ingress hook, with those chains at the prerouting hook instead.
    pub ingress_tables: Vec<Table>,
    /// The tables that do source NAT, with only the rules that it can reach. They are read only on request.
    pub source_nat_tables: Vec<Table>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub backend: Backend,
    pub family: Family,
    pub name: String,
    pub chains: BTreeMap<String, Chain>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Nftables {
        is_inet: bool,
    },
    /// An nftables table of the `netdev` family.
    Netdev,
    /// An nftables table whose names and rules are those that iptables-nft writes.
    IptablesNft,
    IptablesLegacy,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chain {
    pub base: Option<Base>,
    pub rules: Vec<Rule>,
}

/// The hook, priority and policy of a base chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Base {
    pub hook: Hook,
    pub priority: i32,
    pub is_nat: bool,
    pub drops_by_default: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// The nftables handle, or in iptables-legacy the position, counted from 1. A verdict map becomes one rule for each
    /// verdict, all with the same handle.
    pub handle: u64,
    /// All of them must hold.
    pub matches: Vec<Match>,
    pub action: Action,
    pub sets_mark: bool,
    /// Whether its [`Action::Accept`] is that of NAT.
    pub translates: bool,
    /// What can make the rule treat two packets of one connection differently, such as a rate limit.
    pub per_packet: Option<PerPacket>,
    /// If the rule tests TCP's flags, whether a packet in the middle of a connection can pass that test. `matches` has the
    /// result for a SYN.
    pub matches_midstream: Option<bool>,
    /// Whether [`Action::Drop`] also tells the sender.
    pub rejects: bool,
    /// The text of iptables' `comment` match.
    pub comment: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PerPacket {
    /// A rate limit, a quota or a random choice.
    Limit,
    /// A packet's length or payload.
    Contents,
    /// A program that inspects packets, such as an intrusion prevention system.
    Queue,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Match {
    In(Values),
    /// Never matches the first packet of a connection. Examples are tests for fragments or for invalid TCP flags.
    Never,
    /// A match that cannot be evaluated, with a description of what it tests.
    Unknown(String),
}

/// A set of values of one or more fields.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Values {
    /// At least one.
    pub fields: Vec<Field>,
    /// Each row has one interval for each field. A packet is in the set if it is within all the intervals of any row.
    pub rows: Arc<[Interval]>,
    pub is_negated: bool,
    /// The name of the nftables set or IP set that the values come from.
    pub set: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Continue,
    Accept,
    /// Drops or rejects.
    Drop,
    Return,
    Jump(String),
    Goto(String),
    /// May accept or drop, as a queue to userspace does.
    Unknown(String),
}

/// A chain together with its table.
#[derive(Clone, Copy, Debug)]
pub struct ChainRef<'a> {
    pub table: &'a Table,
    pub name: &'a str,
    pub chain: &'a Chain,
}

impl Ruleset {
    /// The filter chains at a hook, in the order in which a packet traverses them.
    pub fn base_chains(&self, family: Family, hook: Hook) -> Vec<ChainRef<'_>> {
        let filters =
            |chain: &ChainRef<'_>| chain.chain.base.is_some_and(|base| base.hook == hook && !base.is_nat);
        let mut chains = Vec::from_iter(self.chains(family).filter(filters));
        chains.sort_by_key(|chain| chain.chain.base.map(|base| base.priority));
        chains
    }

    /// Whether any rule at or before a hook could mark a packet.
    pub(crate) fn may_mark(&self, family: Family, hook: Hook) -> bool {
        let comes_before =
            |base: Base| [Hook::Prerouting, hook].contains(&base.hook) || hook == Hook::Postrouting;
        let mut entries = self.chains(family).filter(|chain| chain.chain.base.is_some_and(comes_before));
        entries.any(|entry| {
            let mut seen = BTreeSet::new();
            let mut queue = vec![entry.name];
            while let Some(name) = queue.pop() {
                for rule in entry.table.rules(name) {
                    if rule.sets_mark {
                        return true;
                    }
                    queue.extend(rule.action.chain().filter(|&next| seen.insert(next)));
                }
            }
            false
        })
    }

    fn chains(&self, family: Family) -> impl Iterator<Item = ChainRef<'_>> {
        let tables = self.tables.iter().filter(move |table| table.family == family);
        tables.flat_map(|table| table.chains.iter().map(move |(name, chain)| ChainRef { table, name, chain }))
    }
}

impl Table {
    pub fn chain(&self, name: &str) -> Option<ChainRef<'_>> {
        self.chains.get_key_value(name).map(|(name, chain)| ChainRef { table: self, name, chain })
    }

    /// Empty if the table has no such chain.
    pub fn rules(&self, chain: &str) -> &[Rule] {
        self.chains.get(chain).map_or(&[], |chain| &chain.rules)
    }

    /// The table's family as `nft` spells it.
    pub(crate) fn nft_family(&self) -> &'static str {
        match (self.backend, self.family) {
            (Backend::Nftables { is_inet: true }, _) => "inet",
            (Backend::Netdev, _) => "netdev",
            (_, Family::V4) => "ip",
            (_, Family::V6) => "ip6",
        }
    }

    /// The iptables program that manages this table, including its backend's suffix.
    pub fn iptables(&self) -> &'static str {
        match (self.backend == Backend::IptablesLegacy, self.family) {
            (true, Family::V4) => "iptables-legacy",
            (true, Family::V6) => "ip6tables-legacy",
            (false, Family::V4) => "iptables-nft",
            (false, Family::V6) => "ip6tables-nft",
        }
    }
}

impl Rule {
    /// The rule's matches that involve `field`.
    pub fn values_of(&self, field: Field) -> impl Iterator<Item = &Values> {
        self.matches.iter().filter_map(move |found| match found {
            Match::In(values) if values.fields.contains(&field) => Some(values),
            _ => None,
        })
    }
}

impl Match {
    pub fn within(field: Field, intervals: impl IntoIterator<Item = Interval>, is_negated: bool) -> Self {
        Self::In(Values { fields: vec![field], rows: intervals.into_iter().collect(), is_negated, set: None })
    }
}

impl Values {
    pub fn rows(&self) -> impl Iterator<Item = &[Interval]> {
        self.rows.chunks(self.fields.len())
    }

    /// The intervals of one field in all rows.
    pub fn column(&self, field: Field) -> impl Iterator<Item = Interval> {
        let index = self.fields.iter().position(|&found| found == field);
        self.rows().filter_map(move |row| Some(row[index?]))
    }
}

impl Action {
    /// The target chain of a jump or goto.
    pub fn chain(&self) -> Option<&str> {
        match self {
            Self::Jump(chain) | Self::Goto(chain) => Some(chain),
            _ => None,
        }
    }
}
