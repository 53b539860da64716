//! One of our nftables tables.

pub mod contents;
mod gateways;
mod generation;
mod host_rules;
mod policy;
mod verify;

use std::{collections::HashMap, hash::RandomState, time::Instant};

use anyhow::{Context, Result};
use selvedge_model::Frontend;
use selvedge_netlink::nftables::Nftables;
use selvedge_plan::{Delta, Plan};

use self::contents::Contents;
pub use self::generation::{TableSpec, delete, own_tables};
use crate::{lease, transaction::InKernel};

pub struct Table {
    name: String,
    /// The number of rules in each chain, except the chains that are added and deleted with frontends.
    chains: HashMap<String, usize>,
    contents: Contents,
    host_rules: Option<host_rules::Written>,
    /// The name of each set that policy uses, with a checksum of its elements.
    policy_sets: HashMap<String, u64>,
    /// For the checksums of sets.
    hasher: RandomState,
    /// The end of the lease that was last written, and which of the two sets has it.
    lease: (Option<Instant>, bool),
}

impl Table {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn refused(&self) -> &HashMap<Frontend, String> {
        self.contents.refused()
    }

    pub fn set_lease(&mut self, nftables: &mut Nftables, until: Option<Instant>) -> Result<()> {
        if let Some(end) =
            until.filter(|_| until != self.lease.0 && self.contents.local.network.capabilities.lease)
        {
            self.lease = (until, !self.lease.1);
            lease::write(nftables, &self.name, &self.contents.local.families, self.lease.1, end)
                .context("cannot renew the lease")?;
        }
        Ok(())
    }

    /// Writes the changes in `delta`. After an error the table must be replaced.
    pub fn update(&mut self, nftables: &mut Nftables, plan: &Plan, delta: &Delta) -> Result<()> {
        // Policy comes first, so that a new backend is restricted before it gets a connection.
        self.update_policy(nftables, &plan.policy, &delta.policy)?;
        self.contents.update(InKernel { nftables, table: &self.name }, plan, delta)
    }
}
