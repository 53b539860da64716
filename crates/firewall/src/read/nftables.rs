//! Translates a table of nftables, by running each rule's expressions on symbolic [`Registers`].

use std::collections::{BTreeMap, HashMap, HashSet, hash_map};

use anyhow::Result;
use selvedge_model::{Family, Protocol};
use selvedge_netlink::nftables::{
    self, Nftables,
    dump::{self, Element, Expression, Set, Verdict},
};

use super::{
    LEGACY_TABLES, References, extensions,
    legacy::built_in_name,
    registers::{self, Key, Registers},
};
use crate::{Action, Backend, Base, Chain, Field, Interval, Match, PerPacket, Rule, Table};

const LIMIT: &str = "a rate or connection limit";

/// Returns the table as each of the `families` sees it.
pub fn read(
    nftables: &mut Nftables,
    table: &dump::Table,
    chains: &[nftables::Chain],
    families: &[Family],
    references: &mut References,
) -> Result<Vec<Table>> {
    let rules = nftables.dump_rules(table)?;
    translate(nftables, table, chains, &rules, families, references)
}

/// Like [`read`], for the `bases` and the chains that their rules jump to.
pub fn read_reachable(
    nftables: &mut Nftables,
    table: &dump::Table,
    bases: &[nftables::Chain],
    families: &[Family],
    references: &mut References,
) -> Result<Vec<Table>> {
    let mut pending = Vec::from_iter(bases.iter().map(|base| base.name.clone()));
    let (mut rules, mut seen) = (Vec::new(), HashSet::new());
    while let Some(chain) = pending.pop() {
        for rule in nftables.dump_chain(table, &chain)? {
            for expression in &rule.expressions {
                if let Expression::Verdict(Verdict::Jump(next) | Verdict::Goto(next)) = expression {
                    pending.extend(seen.insert(next.clone()).then(|| next.clone()));
                }
            }
            rules.push(rule);
        }
    }
    translate(nftables, table, bases, &rules, families, references)
}

fn translate(
    nftables: &mut Nftables,
    table: &dump::Table,
    chains: &[nftables::Chain],
    rules: &[dump::Rule],
    families: &[Family],
    references: &mut References,
) -> Result<Vec<Table>> {
    let mut sets = HashMap::new();
    for expression in rules.iter().flat_map(|rule| &rule.expressions) {
        if let Expression::Lookup { set: name, .. } = expression
            && let hash_map::Entry::Vacant(entry) = sets.entry(name.as_str())
        {
            references.is_volatile |= entry.insert(nftables.dump_set(table, name)?).is_dynamic;
        }
    }
    let backend = match is_iptables_nft(table, chains, rules) {
        _ if table.family == "netdev" => Backend::Netdev,
        true => Backend::IptablesNft,
        false => Backend::Nftables { is_inet: table.family == "inet" },
    };
    let mut tables = Vec::new();
    for &family in families {
        let mut chains = BTreeMap::from_iter(chains.iter().map(|chain| {
            let &nftables::Chain { priority, is_nat, drops_by_default, .. } = chain;
            let base = chain.hook.map(|hook| Base { hook, priority, is_nat, drops_by_default });
            (chain.name.clone(), Chain { base, rules: Vec::new() })
        }));
        let mut translation = Translation { family, sets: &sets, references, lookups: HashMap::new() };
        for rule in rules {
            chains.entry(rule.chain.clone()).or_default().rules.extend(translation.rule(rule)?);
        }
        tables.push(Table { backend, family, name: table.name.clone(), chains });
    }
    Ok(tables)
}

/// Whether iptables-nft could have written the table. iptables-nft refuses to touch a table with expressions that it
/// does not use itself.
fn is_iptables_nft(table: &dump::Table, chains: &[nftables::Chain], rules: &[dump::Rule]) -> bool {
    let is_native = |expression: &Expression| match expression {
        Expression::Lookup { .. } | Expression::UpdateSet { .. } | Expression::Object { .. } => true,
        Expression::Load { from, .. } => {
            matches!(from, dump::Source::Conntrack { .. } | dump::Source::Fib { .. })
        }
        Expression::Other(name) => name == "reject",
        _ => false,
    };
    table.family != "inet"
        && LEGACY_TABLES.contains(&table.name.as_str())
        && chains.iter().all(|chain| chain.hook.is_none_or(|hook| chain.name == built_in_name(hook)))
        && !rules.iter().flat_map(|rule| &rule.expressions).any(is_native)
}

struct Translation<'a> {
    family: Family,
    sets: &'a HashMap<&'a str, Set>,
    references: &'a mut References,
    /// Cached by set, key and negation, so that rules share the rows of a large set.
    lookups: HashMap<(String, Key, bool), Branches>,
}

/// The matches of a lookup, for each verdict of a map. A plain set has one branch, without a verdict.
type Branches = Vec<(Option<Verdict>, Vec<Match>)>;

impl Translation<'_> {
    /// A rule with a verdict map becomes one rule for each verdict. At most one of them matches a packet.
    fn rule(&mut self, listed: &dump::Rule) -> Result<Vec<Rule>> {
        let mut rule = Rule { handle: listed.handle, ..Rule::default() };
        let mut registers = Registers::default();
        for (index, expression) in listed.expressions.iter().enumerate() {
            rule.per_packet = rule.per_packet.or(per_packet(expression));
            if loads_tcp_flags(expression) && is_for_tcp(&rule) {
                rule.matches_midstream = Some(passes_midstream(&listed.expressions[index + 1..]));
            }
            match expression {
                Expression::Load { from, to } => {
                    match registers::load(from, self.family, is_for_tcp(&rule)) {
                        Some(key) => registers.store(*to, key),
                        None => rule.matches.push(Match::Never),
                    }
                }
                Expression::Bitwise { from, to, mask, xor } => registers.bitwise(*from, *to, mask, xor),
                Expression::ByteOrder { from, to, len } => registers.swap_bytes(*from, *to, *len),
                Expression::Range { from, first, last, is_negated } => {
                    let key = registers.read(*from, first.len());
                    let range = [(&first[..], &last[..])];
                    rule.matches.extend(registers::matches(
                        &key,
                        range,
                        *is_negated,
                        self.family,
                        self.references,
                    ));
                }
                Expression::Lookup { from, set, to, is_negated } => {
                    let key = registers.read(*from, self.sets[set.as_str()].key_len);
                    let branches = self.lookup(set, key, *is_negated);
                    if branches.iter().any(|(verdict, _)| verdict.is_some()) {
                        let branch = |(verdict, matches): (Option<Verdict>, Vec<Match>)| Rule {
                            matches: [rule.matches.clone(), matches].concat(),
                            action: verdict.as_ref().map_or(Action::Continue, action),
                            ..rule.clone()
                        };
                        return Ok(branches.into_iter().map(branch).collect());
                    }
                    rule.matches.extend(branches.into_iter().flat_map(|(_, matches)| matches));
                    if let Some(to) = to {
                        registers.clear();
                        registers.store(*to, registers::unknown("the value of a map", 4));
                    }
                }
                Expression::Verdict(verdict) => rule.action = action(verdict),
                Expression::SetMark { from } => rule.sets_mark |= !registers.holds_mark(*from),
                Expression::UpdateSet { is_match: true } => rule.matches.push(Match::Unknown(LIMIT.into())),
                Expression::UpdateSet { is_match: false } | Expression::SetOther => {}
                Expression::Object { kind } => add_object(&mut rule, *kind),
                Expression::XtMatch(found) => {
                    extensions::add_match(&mut rule, found, self.family, self.references)?
                }
                Expression::XtTarget(target) => extensions::set_target(&mut rule, target),
                Expression::Other(name) => match name.as_str() {
                    "counter" | "log" | "last" | "notrack" | "dup" | "flow_offload" => {}
                    "reject" => (rule.action, rule.rejects) = (Action::Drop, true),
                    "nat" | "masq" | "redir" => (rule.action, rule.translates) = (Action::Accept, true),
                    "queue" | "synproxy" | "tproxy" => rule.action = Action::Unknown(name.clone()),
                    "limit" | "connlimit" => rule.matches.push(Match::Unknown(LIMIT.into())),
                    _ => {
                        rule.matches.push(Match::Unknown(format!("the expression {name:?}")));
                        registers.clear();
                    }
                },
            }
            if rule.action != Action::Continue {
                break;
            }
        }
        Ok(vec![rule])
    }

    fn lookup(&mut self, name: &str, key: Key, is_negated: bool) -> Branches {
        let id = (name.to_owned(), key, is_negated);
        if let Some(cached) = self.lookups.get(&id) {
            return cached.clone();
        }
        let set = &self.sets[name];
        let key = &id.1;
        let ranges = ranges(set);
        let catch_all = set.elements.iter().find(|element| element.key.is_empty());
        let mut matches = |is_listed: &dyn Fn(&Element) -> bool, is_negated| {
            let listed = ranges.iter().filter(|(element, _)| is_listed(element));
            let listed = listed.map(|(element, last)| (&element.key[..], &last[..]));
            let mut matches = registers::matches(key, listed, is_negated, self.family, self.references);
            // nft names an anonymous set `__set0`.
            if let Some(Match::In(values)) = matches.first_mut().filter(|_| !name.starts_with("__")) {
                values.set = Some(name.into());
            }
            matches
        };

        let mut verdicts = Vec::from_iter(set.elements.iter().filter_map(|element| element.verdict.clone()));
        verdicts.sort();
        verdicts.dedup();
        let mut branches = Branches::new();
        for verdict in verdicts.into_iter().map(Some) {
            let found = match catch_all.is_some_and(|element| element.verdict == verdict) {
                true => matches(&|element| element.verdict != verdict, true),
                false => matches(&|element| element.verdict == verdict, false),
            };
            branches.push((verdict, found));
        }
        if branches.is_empty() {
            let is_full = catch_all.is_some();
            branches.push((None, matches(&|_| !is_full, is_negated != is_full)));
        }
        if set.elements.iter().any(|element| element.has_limit) {
            for (_, matches) in &mut branches {
                matches.retain(|_| !is_negated);
                matches.push(Match::Unknown(LIMIT.into()));
            }
        }
        self.lookups.insert(id, branches.clone());
        branches
    }
}

/// Each element that begins a range, with the last key of that range, in order.
fn ranges(set: &Set) -> Vec<(&Element, Vec<u8>)> {
    let mut elements = Vec::from_iter(set.elements.iter().filter(|element| !element.key.is_empty()));
    elements.sort_unstable_by_key(|element| (&element.key, !element.ends_interval));
    let starts = elements.iter().enumerate().filter(|(_, element)| !element.ends_interval);
    let range =
        |(index, &element): (usize, &'_ &'_ Element)| match (&element.key_end, elements.get(index + 1)) {
            (Some(last), _) => last.clone(),
            _ if !set.has_intervals => element.key.clone(),
            (None, Some(next)) => predecessor(&next.key),
            (None, None) => vec![u8::MAX; element.key.len()],
        };
    starts.map(|start| (*start.1, range(start))).collect()
}

fn predecessor(key: &[u8]) -> Vec<u8> {
    let mut key = key.to_vec();
    for byte in key.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != u8::MAX {
            break;
        }
    }
    key
}

fn per_packet(expression: &Expression) -> Option<PerPacket> {
    const QUOTA_OBJECT: u32 = 2;
    const LIMIT_OBJECT: u32 = 4;
    const INNER_HEADER: u32 = 3;
    const TRANSPORT_HEADER: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;
    match expression {
        Expression::UpdateSet { is_match: true }
        | Expression::Object { kind: Some(QUOTA_OBJECT | LIMIT_OBJECT) } => Some(PerPacket::Limit),
        Expression::Other(name) if ["limit", "quota", "numgen"].contains(&name.as_str()) => {
            Some(PerPacket::Limit)
        }
        Expression::Other(name) if name == "queue" => Some(PerPacket::Queue),
        Expression::Verdict(Verdict::Queue) => Some(PerPacket::Queue),
        Expression::Load { from, .. } => match *from {
            dump::Source::Meta { key } if key as i32 == libc::NFT_META_LEN => Some(PerPacket::Contents),
            dump::Source::Payload { base: INNER_HEADER, .. }
            | dump::Source::Payload { base: TRANSPORT_HEADER, offset: 20.., .. } => Some(PerPacket::Contents),
            _ => None,
        },
        _ => None,
    }
}

fn loads_tcp_flags(expression: &Expression) -> bool {
    let Expression::Load { from: dump::Source::Payload { base, offset, .. }, .. } = *expression else {
        return false;
    };
    (base as i32, offset) == (libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13)
}

/// `test` is what follows the load of TCP's flags.
fn passes_midstream(test: &[Expression]) -> bool {
    let (mask, test) = match test {
        [Expression::Bitwise { mask, xor, .. }, rest @ ..] if *xor == [0] => (mask[0], rest),
        _ => (u8::MAX, test),
    };
    let Some(Expression::Range { first, last, is_negated, .. }) = test.first() else { return true };
    let passes = |flags: &u8| (first..=last).contains(&&vec![flags & mask]) != *is_negated;
    extensions::MIDSTREAM_FLAGS.iter().any(passes)
}

fn is_for_tcp(rule: &Rule) -> bool {
    let tcp = [Interval::point(Protocol::Tcp.number())];
    rule.values_of(Field::Protocol).any(|values| !values.is_negated && *values.rows == tcp)
}

/// The kinds are the `NFT_OBJECT_*` numbers.
fn add_object(rule: &mut Rule, kind: Option<u32>) {
    const COUNTER: u32 = 1;
    const CT_HELPER: u32 = 3;
    const CT_TIMEOUT: u32 = 7;
    const SECMARK: u32 = 8;
    const CT_EXPECTATION: u32 = 9;
    const SYNPROXY: u32 = 10;
    match kind {
        Some(COUNTER | CT_HELPER | CT_TIMEOUT | SECMARK | CT_EXPECTATION) => {}
        Some(SYNPROXY) => rule.action = Action::Unknown("synproxy".into()),
        _ => rule.matches.push(Match::Unknown("a named limit or quota".into())),
    }
}

fn action(verdict: &Verdict) -> Action {
    match verdict {
        Verdict::Accept => Action::Accept,
        Verdict::Drop => Action::Drop,
        Verdict::Continue => Action::Continue,
        Verdict::Return => Action::Return,
        Verdict::Jump(chain) => Action::Jump(chain.clone()),
        Verdict::Goto(chain) => Action::Goto(chain.clone()),
        Verdict::Queue => Action::Unknown("queue".into()),
    }
}
