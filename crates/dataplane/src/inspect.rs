//! Reads a frontend back from the kernel, for diagnosis. Nothing here writes.

use std::net::SocketAddr;

use anyhow::Result;
use selvedge_model::Frontend;
use selvedge_netlink::nftables::Nftables;

use crate::{
    schema::{At, Set, View, backend_of, take_frontend},
    table::own_tables,
};

/// One view of a frontend, in the newest table.
pub struct InstalledFrontend {
    pub table: String,
    pub is_open: bool,
    /// Each backend is listed once for each of its shares. Sorted.
    pub backends: Vec<SocketAddr>,
}

/// None if there is no table of ours.
pub fn installed_frontend(frontend: Frontend, is_outside: bool) -> Result<Option<InstalledFrontend>> {
    let mut nftables = Nftables::open()?;
    let family = frontend.family();
    let Some(table) = own_tables(&mut nftables)?.pop() else { return Ok(None) };
    let mut is_open = false;
    let mut backends = Vec::new();
    nftables.elements(&table, &Set::Frontends.name(family), |mut element| {
        is_open |= take_frontend(&mut element.key, family) == Some(frontend);
    })?;
    let map = Set::Backends(if is_outside { View::Outside } else { View::Inside }, At::of(frontend));
    nftables.elements(&table, &map.name(family), |mut element| {
        if take_frontend(&mut element.key, family) == Some(frontend) {
            backends.extend(backend_of(&element, family));
        }
    })?;
    backends.sort();
    Ok(Some(InstalledFrontend { table, is_open, backends }))
}
