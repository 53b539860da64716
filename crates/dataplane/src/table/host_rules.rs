//! Replaces a table's [`HostRules`] while the table is in use: the new version is written beside the old one, one
//! transaction switches over, and another removes the old version.

use std::sync::Arc;

use anyhow::{Context, Result};
use selvedge_netlink::nftables::{Batch, Element, Nftables, Rule, Verdict::Goto};

use super::Table;
use crate::{
    Options,
    ruleset::host::{ENTRIES, HostRules, Version},
    tunnel::Tunnel,
};

/// The most elements or rules in one transaction. Both are far below what a transaction can hold.
const ELEMENTS: usize = 2048;
const RULES: usize = 64;

/// The version of the host rules that a table has.
pub struct Written {
    rules: Arc<HostRules>,
    number: u64,
    chains: Vec<String>,
    /// The name of each set, with a checksum of its elements.
    pub sets: Vec<(String, u64)>,
}

impl Table {
    /// Does nothing if the table already has this same `Arc`. After an error the table must be replaced.
    pub fn set_host_rules(
        &mut self,
        nftables: &mut Nftables,
        rules: &Arc<HostRules>,
        options: &Options,
    ) -> Result<()> {
        if self.host_rules.as_ref().is_some_and(|written| Arc::ptr_eq(&written.rules, rules)) {
            return Ok(());
        }
        let number = self.host_rules.as_ref().map_or(1, |written| written.number + 1);
        let version = rules.version(number, options, Tunnel::of(&self.contents.local.network));
        self.switch_to(nftables, &version).context("cannot write the rules for the host's firewall")?;

        let checksum = |elements: &[Element]| self.checksum(elements.iter().flat_map(Element::stored));
        let sets =
            version.sets.iter().map(|(set, elements)| (set.name.clone(), checksum(elements))).collect();
        let chains = version.chains.iter().map(|chain| chain.name.clone()).collect();
        for (entry, chain) in ENTRIES.into_iter().zip(version.chains) {
            self.chains.insert(entry.into(), usize::from(!chain.rules.is_empty()));
            self.chains.insert(chain.name, chain.rules.len());
        }
        if let Some(old) = self.host_rules.replace(Written { rules: rules.clone(), number, chains, sets }) {
            let mut batch = Batch::new(&self.name);
            for chain in &old.chains {
                self.chains.remove(chain);
                batch.delete_chain(chain);
            }
            for (set, _) in &old.sets {
                batch.delete_set(set);
            }
            nftables.commit(batch).context("cannot remove the old rules for the host's firewall")?;
        }
        Ok(())
    }

    fn switch_to(&self, nftables: &mut Nftables, version: &Version) -> selvedge_netlink::Result<()> {
        let mut commit = |fill: &dyn Fn(&mut Batch<'_>)| {
            let mut batch = Batch::new(&self.name);
            fill(&mut batch);
            nftables.commit(batch)
        };
        for (set, elements) in &version.sets {
            commit(&|batch| batch.add_set(set))?;
            for chunk in elements.chunks(ELEMENTS) {
                commit(&|batch| batch.add_elements(&set.name, chunk))?;
            }
        }
        for chain in &version.chains {
            commit(&|batch| batch.add_chain(&chain.name, None))?;
            for chunk in chain.rules.chunks(RULES) {
                commit(&|batch| {
                    for rule in chunk {
                        batch.add_rule(&chain.name, rule);
                    }
                })?;
            }
        }
        commit(&|batch| {
            for (entry, chain) in ENTRIES.into_iter().zip(&version.chains) {
                batch.flush_chain(entry);
                if !chain.rules.is_empty() {
                    batch.add_rule(entry, &Rule::default().then(Goto(chain.name.clone())));
                }
            }
        })
    }
}
