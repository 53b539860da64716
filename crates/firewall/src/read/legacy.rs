//! Translates a table of iptables-legacy.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use selvedge_model::Family;
use selvedge_netlink::{
    nftables::Hook,
    xtables::{Entry, LegacyTable, Masked, Target},
};

use super::{References, extensions};
use crate::{Action, Backend, Base, Chain, Field, Interval, Match, Rule, Table};

/// Unless `is_wanted` holds for every hook, only the chains that the wanted hooks can reach are translated.
pub fn translate(
    table: &LegacyTable,
    name: &str,
    is_wanted: impl Fn(Hook) -> bool,
    family: Family,
    references: &mut References,
) -> Result<Table> {
    let entries = Vec::from_iter(table.entries());
    let hooks = Vec::from_iter(table.hooks());
    // The name of each chain, by the offset of its first rule.
    let mut starts =
        HashMap::<_, _>::from_iter(hooks.iter().map(|&(hook, offset)| (offset, built_in_name(hook))));
    for pair in entries.windows(2) {
        if let Target::Chain(name) = &pair[0].target {
            starts.insert(pair[1].offset, name);
        }
    }

    let is_header = |entry: &Entry<'_>| matches!(entry.target, Target::Chain(_));
    let runs = entries.chunk_by(|_, next| !starts.contains_key(&next.offset) && !is_header(next));
    let mut runs = HashMap::<_, _>::from_iter(runs.map(|run| (run[0].offset, run)));
    let mut pending = match hooks.iter().all(|&(hook, _)| is_wanted(hook)) {
        true => Vec::from_iter(starts.keys().copied()),
        false => hooks.iter().filter(|&&(hook, _)| is_wanted(hook)).map(|&(_, offset)| offset).collect(),
    };
    let mut chains = BTreeMap::new();
    while let Some(offset) = pending.pop() {
        // The last entry is the policy, or the implicit return of a user-defined chain.
        let (Some(&chain_name), Some([rules @ .., end])) = (starts.get(&offset), runs.remove(&offset)) else {
            continue;
        };
        pending.extend(rules.iter().filter_map(|entry| match entry.target {
            Target::Jump(to) | Target::Goto(to) => Some(to),
            _ => None,
        }));
        let base = hooks.iter().find(|(_, start)| *start == offset).map(|&(hook, _)| Base {
            hook,
            priority: priority(name),
            is_nat: name == "nat",
            drops_by_default: end.target == Target::Drop,
        });
        let rules =
            rules.iter().zip(1..).map(|(entry, handle)| rule(entry, handle, family, &starts, references));
        chains.insert(chain_name.to_owned(), Chain { base, rules: rules.collect::<Result<_>>()? });
    }
    Ok(Table { backend: Backend::IptablesLegacy, family, name: name.into(), chains })
}

pub fn built_in_name(hook: Hook) -> &'static str {
    match hook {
        Hook::Prerouting => "PREROUTING",
        Hook::Input => "INPUT",
        Hook::Forward => "FORWARD",
        Hook::Output => "OUTPUT",
        Hook::Postrouting => "POSTROUTING",
    }
}

fn priority(table: &str) -> i32 {
    match table {
        "raw" => libc::NF_IP_PRI_RAW,
        "mangle" => libc::NF_IP_PRI_MANGLE,
        "security" => libc::NF_IP_PRI_SECURITY,
        _ => libc::NF_IP_PRI_FILTER,
    }
}

fn rule(
    entry: &Entry<'_>,
    handle: u64,
    family: Family,
    starts: &HashMap<usize, &str>,
    references: &mut References,
) -> Result<Rule> {
    let mut rule = Rule { handle, ..Rule::default() };
    for (field, address) in [(Field::Source, entry.source), (Field::Destination, entry.destination)] {
        if address.is_negated || address.mask.iter().any(|&byte| byte != 0) {
            rule.matches.push(extensions::masked_address(field, address));
        }
    }
    rule.matches.extend(interface(Field::InInterface, entry.in_interface));
    rule.matches.extend(interface(Field::OutInterface, entry.out_interface));
    if let Some((protocol, is_negated)) = entry.protocol {
        rule.matches.push(Match::within(Field::Protocol, [Interval::point(protocol)], is_negated));
    }
    rule.matches.extend(entry.only_fragments.then_some(Match::Never));
    for extension in &entry.matches {
        extensions::add_match(&mut rule, extension, family, references)?;
    }
    let chain_at = |offset| starts.get(offset).map(|&name| name.to_owned());
    match &entry.target {
        Target::Accept => rule.action = Action::Accept,
        Target::Drop => rule.action = Action::Drop,
        Target::Return => rule.action = Action::Return,
        Target::Jump(offset) => rule.action = chain_at(offset).map_or(Action::Continue, Action::Jump),
        Target::Goto(offset) => rule.action = chain_at(offset).map_or(Action::Continue, Action::Goto),
        Target::Extension(extension) => extensions::set_target(&mut rule, extension),
        Target::Chain(_) => {}
    }
    Ok(rule)
}

/// For an exact name, the mask includes the terminating zero byte.
fn interface(field: Field, name: Masked<'_>) -> Option<Match> {
    let len = name.mask.iter().take_while(|&&byte| byte != 0).count();
    (len > 0 || name.is_negated)
        .then(|| Match::within(field, [Interval::interfaces(&name.value[..len])], name.is_negated))
}
