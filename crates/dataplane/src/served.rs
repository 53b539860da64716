//! Reads which ports the table in the kernel serves. Until an agent first writes, that is the previous agent's table.

use std::collections::HashSet;

use anyhow::Result;
use selvedge_model::{Family, Frontend};
use selvedge_netlink::nftables::Nftables;

use crate::{
    schema::{Set, take_frontend},
    table::own_tables,
};

#[derive(Default)]
pub struct ServedPorts {
    open: HashSet<Frontend>,
    left_to_host: HashSet<Frontend>,
}

impl ServedPorts {
    /// Empty if there is no table of ours.
    pub fn read() -> Result<Self> {
        let mut nftables = Nftables::open()?;
        let mut served = Self::default();
        let Some(table) = own_tables(&mut nftables)?.pop() else { return Ok(served) };
        for family in [Family::V4, Family::V6] {
            for (set, found) in [(Set::Frontends, &mut served.open), (Set::Left, &mut served.left_to_host)] {
                let read = nftables.elements(&table, &set.name(family), |mut element| {
                    found.extend(take_frontend(&mut element.key, family));
                });
                // The table has no sets for a family that the cluster lacks.
                if !read.as_ref().is_err_and(|error| error.is(libc::ENOENT)) {
                    read?;
                }
            }
        }
        Ok(served)
    }

    /// Whether a service receives the connections to this address and port of the node.
    pub fn contains(&self, frontend: Frontend) -> bool {
        self.open.contains(&frontend)
            || (self.open.contains(&frontend.at_any_address()) && !self.left_to_host.contains(&frontend))
    }
}
