//! Notices when another program touches our table, as a firewall reload does when it flushes the ruleset.

use std::thread;

use anyhow::{Context, Result};
use selvedge_netlink::nftables::{Monitor, Subscription};

use crate::{Notice, Notify, schema::table_number};

/// What the sockets with the `own` ports write is not drift.
pub fn watch(own: &[u32], notify: Notify) -> Result<Subscription> {
    let (mut monitor, subscription) = Monitor::open(own).context("cannot listen for changes to nftables")?;
    thread::Builder::new().name("drift".into()).spawn(move || {
        loop {
            let mut ours = false;
            match monitor.wait(|table| ours |= table_number(&table).is_some()) {
                Ok(Some(true)) if ours => notify(Notice::Drifted),
                Ok(Some(true)) => {}
                Ok(Some(false)) => notify(Notice::Unsure),
                Ok(None) => return,
                Err(error) => return tracing::error!("no longer hearing of changes to nftables: {error}"),
            }
        }
    })?;
    Ok(subscription)
}
