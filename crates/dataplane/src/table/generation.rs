//! Builds a new generation of the table beside the ones in the kernel, moves the traffic over, and removes the old
//! ones.
//!
//! The data plane does this to start, to grow a full set, and to repair. Replacing a table within one transaction is
//! not safe: a packet in flight can see the new table before it has rules, and the old one after it has lost them.

use std::{
    collections::{HashMap, HashSet},
    hash::RandomState,
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result};
use selvedge_model::{Family, Frontend};
use selvedge_netlink::{
    Error,
    nftables::{Batch, Element, Nftables, Subscription},
};
use selvedge_plan::{Local, Plan};

use super::{Contents, Table, policy};
use crate::{
    Options,
    ruleset::{Chain, LoopbackRouting, Ruleset, host::HostRules},
    schema::{Set, table_name, table_number, take_frontend},
    transaction::{Edit, InKernel, Writer, add_chain},
};

/// The names of our tables, oldest first.
pub fn own_tables(nftables: &mut Nftables) -> Result<Vec<String>> {
    let mut tables = nftables.tables().context("cannot list the nftables tables")?;
    tables.retain(|table| table_number(table).is_some());
    tables.sort_by_key(|table| table_number(table));
    Ok(tables)
}

/// All that a table is built from.
#[derive(Clone, Copy)]
pub struct TableSpec<'a> {
    pub plan: &'a Plan,
    pub local: &'a Local,
    pub options: &'a Options,
    pub loopback_routing: LoopbackRouting,
    pub host_rules: &'a Arc<HostRules>,
    pub lease: Option<Instant>,
}

impl Table {
    /// Returns the new table, and the frontends that only the old tables had.
    pub fn next_generation(
        nftables: &mut Nftables,
        subscription: &Subscription,
        TableSpec { plan, local, options, loopback_routing, host_rules, lease }: TableSpec<'_>,
    ) -> Result<(Self, HashSet<Frontend>)> {
        let old_tables = own_tables(nftables)?;
        let number =
            old_tables.last().and_then(|last| table_number(last)).map_or(1, |last| last.wrapping_add(1));
        let contents = Contents::new(plan, local);
        let ruleset = Ruleset::new(local, options, loopback_routing, contents.top_tier);
        let mut table = Self {
            name: table_name(number),
            chains: ruleset.chains().map(|chain| (chain.name.clone(), chain.rules.len())).collect(),
            contents,
            host_rules: None,
            policy_sets: HashMap::new(),
            hasher: RandomState::new(),
            lease: (None, false),
        };

        // Notifications are off during the bulk load. A flush that is missed meanwhile deletes the new table, so the
        // next step fails.
        subscription.set(false)?;
        let filled = (table.fill(nftables, plan, &ruleset))
            .and_then(|()| table.set_host_rules(nftables, host_rules, options))
            .and_then(|()| table.set_lease(nftables, lease));
        subscription.set(true)?;
        if let Err(error) = filled.and_then(|()| table.take_over(nftables, &ruleset, &old_tables)) {
            // If the deletion fails too, the next generation removes the table.
            _ = delete(nftables, &table.name);
            return Err(error);
        }

        let mut dropped = HashSet::new();
        for old in &old_tables {
            policy::retire(nftables, old).with_context(|| format!("cannot retire table {old}"))?;
            for family in table.families() {
                let keys = elements(nftables, old, Set::Frontends, family)?.into_iter();
                let frontends = keys.filter_map(|mut element| take_frontend(&mut element.key, family));
                dropped.extend(frontends.filter(|frontend| !plan.frontends.contains_key(frontend)));
            }
            delete(nftables, old).with_context(|| format!("cannot remove table {old}"))?;
        }
        Ok((table, dropped))
    }

    pub(super) fn families(&self) -> impl Iterator<Item = Family> + use<> {
        self.contents.local.families.clone().into_iter()
    }

    pub(super) fn sets(&self) -> impl Iterator<Item = (Set, Family)> + use<> {
        let services = self.families().flat_map(|family| Set::FOR_SERVICES.map(|set| (set, family)));
        let underlay = self.contents.local.overlay.as_ref().map(|config| Family::of(config.address));
        let overlay = underlay.into_iter().flat_map(|family| [(Set::Peers, family), (Set::Zones, family)]);
        let is_leased = self.contents.local.network.capabilities.lease;
        let leased = self.families().filter(move |_| is_leased);
        let has_policy = self.contents.local.has_policy;
        let policy = self
            .families()
            .filter(move |_| has_policy)
            .flat_map(|family| Set::FOR_POLICY.map(|set| (set, family)));
        let has_name_server = self.contents.local.network.capabilities.name_servers;
        let name_server = self
            .families()
            .filter(move |_| has_name_server)
            .flat_map(|family| Set::FOR_NAME_SERVER.map(|set| (set, family)));
        services
            .chain(name_server)
            .chain(policy)
            .chain(overlay)
            .chain(leased.flat_map(|family| [false, true].map(|turn| (Set::Lease(turn), family))))
    }

    /// Rules come before elements, because the kernel walks a whole map for each rule that begins to use it.
    fn fill(&mut self, nftables: &mut Nftables, plan: &Plan, ruleset: &Ruleset) -> Result<()> {
        let mut batch = Batch::new(&self.name);
        batch.add_table();
        for (set, family) in self.sets() {
            batch.add_set(&set.declare(family, self.contents.capacity(set, family)));
        }
        nftables.commit(batch).map_err(|error| refusal_with_hint(error, "an inet table with its sets"))?;
        for chain in &ruleset.inner {
            self.add_chains(nftables, std::slice::from_ref(chain))?;
        }
        self.fill_policy(nftables, &plan.policy)?;
        self.contents.fill(InKernel { nftables, table: &self.name }, plan)
    }

    fn take_over(&self, nftables: &mut Nftables, ruleset: &Ruleset, old_tables: &[String]) -> Result<()> {
        self.add_chains(nftables, &ruleset.observers)?;
        for old in old_tables.iter().rev() {
            for family in self.families() {
                let entries = elements(nftables, old, Set::Affinity, family)?;
                self.copy_affinity(nftables, family, &entries)?;
            }
        }
        // Of two chains with the same priority the newer runs first, so from here on the old table sees only the
        // packets that this one lets pass.
        self.add_chains(nftables, &ruleset.hooks)
    }

    /// Copies affinity entries from an old table. The observer chains already run, so a client may have a new entry
    /// with another backend, or the map may be full. A conflicting entry is found by bisection and left out.
    fn copy_affinity(&self, nftables: &mut Nftables, family: Family, entries: &[Element]) -> Result<()> {
        let mut writer = Writer::new(InKernel { nftables, table: &self.name });
        let edits = entries.iter().map(|entry| Edit::Add(Set::Affinity, family, entry.clone())).collect();
        match writer.write(None, edits).and_then(|()| writer.finish()) {
            Err(error) if error.is(libc::EEXIST) || error.is(libc::EBUSY) => {
                match entries.split_at(entries.len() / 2) {
                    ([], _) => Ok(()),
                    (first, second) => self
                        .copy_affinity(nftables, family, first)
                        .and_then(|()| self.copy_affinity(nftables, family, second)),
                }
            }
            Err(error) if error.is(libc::ENFILE) => Ok(()),
            result => result.map(drop).context("cannot carry session affinity over"),
        }
    }

    fn add_chains(&self, nftables: &mut Nftables, chains: &[Chain]) -> Result<()> {
        let mut batch = Batch::new(&self.name);
        for chain in chains {
            add_chain(&mut batch, chain);
        }
        nftables.commit(batch).map_err(|error| {
            let names: Vec<_> = chains.iter().map(|chain| chain.name.as_str()).collect();
            refusal_with_hint(error, &format!("chain {}", names.join(", ")))
        })
    }
}

/// Reads a set of an old table. A table that was half built, or built for other families, may lack the set.
fn elements(nftables: &mut Nftables, table: &str, set: Set, family: Family) -> Result<Vec<Element>> {
    let mut elements = Vec::new();
    match nftables.elements(table, &set.name(family), |element| elements.push(element)) {
        Err(error) if !error.is(libc::ENOENT) => {
            Err(error).with_context(|| format!("cannot read table {table}"))
        }
        _ => Ok(elements),
    }
}

pub fn delete(nftables: &mut Nftables, table: &str) -> selvedge_netlink::Result<()> {
    let mut batch = Batch::new(table);
    batch.delete_table();
    nftables.commit(batch).or_else(|error| if error.is(libc::ENOENT) { Ok(()) } else { Err(error) })
}

fn refusal_with_hint(error: Error, what: &str) -> anyhow::Error {
    let hint = if error.is(libc::ENOENT) || error.is(libc::EOPNOTSUPP) {
        " (unless the ruleset was just flushed, it lacks one of NF_TABLES_INET, NFT_CT, NFT_NAT, NFT_MASQ, \
         NFT_NUMGEN, NFT_FIB_INET and NFT_REJECT_INET, or NFT_LOG for log-only policy)"
    } else {
        ""
    };
    let hint = crate::old_kernel().map_or(hint.into(), |reason| format!(" ({reason})"));
    anyhow::Error::new(error).context(format!("the kernel refused {what}{hint}"))
}
