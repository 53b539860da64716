//! Finds and deletes other programs' destination NAT rules, in nftables and in either kind of iptables.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use anyhow::{Context, Result};
use selvedge_netlink::{
    nftables::{
        Batch, Ip, Nftables,
        dump::{self, Expression, Source, Verdict},
    },
    xtables::{Extension, LegacyTable, Target},
};

/// The maximum number of rules deleted in one transaction.
const DELETIONS_PER_TRANSACTION: usize = 1024;

/// The rules of one chain, optionally with those of the chains that it jumps to.
pub struct NatChain {
    pub ip: Ip,
    backend: Backend,
    pub rules: Vec<NatRule>,
}

enum Backend {
    Nftables(String),
    Legacy(LegacyTable),
}

#[derive(Clone, Debug, Default)]
pub struct NatRule {
    chain: String,
    /// The rule's handle, or its offset in a legacy table.
    id: u64,
    jump: Option<String>,
    /// The DNAT target address.
    pub dnat_to: Option<IpAddr>,
    /// The rule's own comment, followed by the comments of the rules that jump to its chain.
    pub comments: String,
}

impl NatChain {
    pub fn is_legacy(&self) -> bool {
        matches!(self.backend, Backend::Legacy(_))
    }

    /// Finds all rules of the nftables tables with this name, in the `ip` and `ip6` families.
    pub fn find_table(table: &str) -> Result<Vec<Self>> {
        let mut nftables = Nftables::open()?;
        let mut found = Vec::new();
        for (ip, family) in [(Ip::V4, "ip"), (Ip::V6, "ip6")] {
            let rules =
                nftables.dump_rules(&dump::Table { family, name: table.into(), is_dormant: false })?;
            let rules = rules.into_iter().map(|rule| from_nftables(ip, rule)).collect();
            found.push(Self { ip, rules, backend: Backend::Nftables(table.into()) });
        }
        Ok(found)
    }

    /// Finds every non-empty chain with this name, in tables of the `ip` and `ip6` families.
    pub fn find(table: &str, chain: &str, follow_jumps: bool) -> Result<Vec<Self>> {
        let mut nftables = Nftables::open()?;
        let mut found = Vec::new();
        for (ip, family) in [(Ip::V4, "ip"), (Ip::V6, "ip6")] {
            if nftables.has_chain_on(ip, table, chain)? {
                let nft_table = dump::Table { family, name: table.into(), is_dormant: false };
                let read = |chain: &str| {
                    Ok(nftables
                        .dump_chain(&nft_table, chain)?
                        .into_iter()
                        .map(|rule| from_nftables(ip, rule))
                        .collect())
                };
                found.push(Self {
                    ip,
                    rules: walk(chain, follow_jumps, read)?,
                    backend: Backend::Nftables(table.into()),
                });
            }
            if let Some(legacy) = LegacyTable::read(ip, table)?.filter(|legacy| legacy.has_chain(chain)) {
                let mut chains = from_legacy(ip, &legacy);
                let rules = walk(chain, follow_jumps, |chain| Ok(chains.remove(chain).unwrap_or_default()))?;
                found.push(Self { ip, rules, backend: Backend::Legacy(legacy) });
            }
        }
        found.retain(|chain| !chain.rules.is_empty());
        Ok(found)
    }

    /// Deletes the stale rules and returns their number.
    pub fn delete(self, is_stale: impl Fn(&NatRule) -> bool) -> Result<usize> {
        let stale: Vec<_> = self.rules.iter().filter(|rule| is_stale(rule)).collect();
        match self.backend {
            _ if stale.is_empty() => {}
            Backend::Legacy(table) => {
                let offsets = stale.iter().map(|rule| rule.id as usize).collect();
                table.delete(&offsets).context("cannot replace a table of iptables-legacy")?;
            }
            Backend::Nftables(table) => {
                let mut nftables = Nftables::open()?;
                for rules in stale.chunks(DELETIONS_PER_TRANSACTION) {
                    let mut batch = Batch::on(self.ip, &table);
                    for rule in rules {
                        batch.delete_rule(&rule.chain, rule.id);
                    }
                    nftables
                        .commit(batch)
                        .with_context(|| format!("cannot delete rules from table {table}"))?;
                }
            }
        }
        Ok(stale.len())
    }
}

fn walk(
    first: &str,
    follow_jumps: bool,
    mut read: impl FnMut(&str) -> Result<Vec<NatRule>>,
) -> Result<Vec<NatRule>> {
    let mut rules = Vec::new();
    let mut seen = HashSet::new();
    let mut pending = vec![(first.to_owned(), String::new())];
    while let Some((chain, comments)) = pending.pop() {
        for mut rule in read(&chain)? {
            rule.comments.push_str(&comments);
            if let Some(next) = rule.jump.clone().filter(|next| follow_jumps && seen.insert(next.clone())) {
                pending.push((next, rule.comments.clone()));
            }
            rules.push(rule);
        }
    }
    Ok(rules)
}

fn from_nftables(ip: Ip, rule: dump::Rule) -> NatRule {
    let comments = String::from_utf8_lossy(&rule.user_data).into_owned();
    let mut found = NatRule { chain: rule.chain, id: rule.handle, comments, ..NatRule::default() };
    let mut loaded = None;
    for expression in rule.expressions {
        match expression {
            Expression::Verdict(Verdict::Jump(chain) | Verdict::Goto(chain)) => found.jump = Some(chain),
            Expression::XtMatch(extension) | Expression::XtTarget(extension) => found.add(ip, &extension),
            Expression::Load { from: Source::Constant(bytes), .. } => loaded = loaded.or(address(ip, &bytes)),
            Expression::Other(name) if name == "nat" => found.dnat_to = loaded,
            _ => {}
        }
    }
    found
}

/// The rules of each chain that is not built in.
fn from_legacy(ip: Ip, table: &LegacyTable) -> HashMap<String, Vec<NatRule>> {
    let entries: Vec<_> = table.entries().collect();
    let name_of = |target: &Target| if let Target::Chain(name) = target { Some(name.clone()) } else { None };
    let starts: HashMap<_, _> =
        entries.windows(2).filter_map(|pair| Some((pair[1].offset, name_of(&pair[0].target)?))).collect();

    let mut chains = HashMap::new();
    for entries in entries.chunk_by(|_, next| name_of(&next.target).is_none()) {
        // A chain's last entry is its implicit return, not a rule.
        let [head, entries @ .., _] = entries else { continue };
        let Some(chain) = name_of(&head.target) else { continue };
        let rules = entries.iter().map(|entry| {
            let mut rule = NatRule { id: entry.offset as u64, ..NatRule::default() };
            for extension in &entry.matches {
                rule.add(ip, extension);
            }
            match &entry.target {
                Target::Jump(to) | Target::Goto(to) => rule.jump = starts.get(to).cloned(),
                Target::Extension(extension) => rule.add(ip, extension),
                _ => {}
            }
            rule
        });
        chains.insert(chain, rules.collect());
    }
    chains
}

impl NatRule {
    fn add(&mut self, ip: Ip, Extension { name, revision, data }: &Extension) {
        match name.as_str() {
            "comment" => self.comments.push_str(String::from_utf8_lossy(data).trim_end_matches('\0')),
            // In an `nf_nat_range`, the first address follows the flags. Revision 0 has a count before the flags.
            "DNAT" => {
                self.dnat_to =
                    data.get(if *revision == 0 { 8 } else { 4 }..).and_then(|bytes| address(ip, bytes))
            }
            _ => {}
        }
    }
}

/// Reads the address at the start of `bytes`.
fn address(ip: Ip, bytes: &[u8]) -> Option<IpAddr> {
    match ip {
        Ip::V4 => bytes.first_chunk::<4>().map(|&octets| octets.into()),
        Ip::V6 => bytes.first_chunk::<16>().map(|&octets| octets.into()),
    }
}
