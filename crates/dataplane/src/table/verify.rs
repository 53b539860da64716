//! Reads a table back and compares it with what was written.

use std::{borrow::Borrow, collections::HashMap, hash::BuildHasher};

use anyhow::Result;
use selvedge_netlink::nftables::{Element, Nftables};

use super::{Table, own_tables};
use crate::{
    ruleset::{remember_for, source_ranges},
    transaction::Edit,
};

impl Table {
    /// Compares the elements exactly, and the rules by their count in each chain. A table that lacks a frontend because
    /// the kernel refused it does not count as intact, so that the frontend is retried.
    pub fn is_intact(&self, nftables: &mut Nftables) -> Result<bool> {
        if !self.refused().is_empty() || own_tables(nftables)? != [self.name.as_str()] {
            return Ok(false);
        }
        let mut sums: HashMap<_, u64> =
            self.sets().filter(|(set, _)| !set.is_volatile()).map(|set| (set, 0)).collect();
        let mut rules = self.chains.clone();
        for edit in self.contents.written() {
            let chain = match edit {
                Edit::Add(set, family, element) => {
                    let sum = sums.entry((set, family)).or_default();
                    *sum = sum.wrapping_add(self.checksum(element.stored()));
                    continue;
                }
                Edit::AddTimeout(family, timeout, ports) => remember_for(family, timeout, ports),
                Edit::AddSourceRanges(sources) => source_ranges::chain_of(&sources),
                _ => continue,
            };
            rules.insert(chain.name, chain.rules.len());
        }

        rules.retain(|_, count| *count > 0);
        let mut found = HashMap::new();
        for chain in nftables.rules(&self.name)? {
            *found.entry(chain).or_default() += 1;
        }
        if found != rules {
            return Ok(false);
        }
        let mut sums: HashMap<_, _> =
            sums.into_iter().map(|((set, family), sum)| (set.name(family), sum)).collect();
        sums.extend(self.host_rules.iter().flat_map(|rules| rules.sets.clone()));
        sums.extend(self.policy_sets.clone());
        for (set, written) in sums {
            let mut sum = 0u64;
            nftables
                .elements(&self.name, &set, |element| sum = sum.wrapping_add(self.checksum([element])))?;
            if sum != written {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// An order-independent sum of hashes, which compares a million elements without holding them in memory.
    pub(super) fn checksum(&self, elements: impl IntoIterator<Item = impl Borrow<Element>>) -> u64 {
        elements.into_iter().fold(0, |sum, element| sum.wrapping_add(self.hasher.hash_one(element.borrow())))
    }
}
