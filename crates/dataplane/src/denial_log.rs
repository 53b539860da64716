//! Reports the connections that policy would deny, in log-only mode.

use std::{
    collections::HashSet,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use selvedge_model::Protocol;
use selvedge_netlink::nflog::{Packet, PacketLog};
use selvedge_plan::policy::Connection;

use crate::{
    allocations::POLICY_LOG_GROUP,
    event::{Event, Notify},
};

/// In each interval, a pair of addresses and a port is reported once, and at most `MAX_REPORTS` of them are.
const INTERVAL: Duration = Duration::from_secs(60);
const MAX_REPORTS: usize = 1000;

/// Starts a thread that runs until the process ends.
pub fn watch(notify: Notify) -> Result<()> {
    let mut log = PacketLog::open(POLICY_LOG_GROUP).with_context(|| {
        format!("cannot listen to NFLOG group {POLICY_LOG_GROUP}, which takes CONFIG_NETFILTER_NETLINK_LOG")
    })?;
    let (mut reported, mut since) = (HashSet::new(), Instant::now());
    let mut report = move |Packet { source, destination, protocol, destination_port }| {
        if since.elapsed() > INTERVAL {
            (reported, since) = (HashSet::new(), Instant::now());
        }
        let port = Protocol::from_number(protocol).map(|protocol| (protocol, destination_port));
        let connection = Connection { source, destination, port, is_published: false };
        if reported.len() < MAX_REPORTS && reported.insert(connection) {
            notify(Event::WouldDeny(connection));
            if reported.len() == MAX_REPORTS {
                tracing::warn!("policy would deny more connections than are logged in this minute");
            }
        }
    };
    thread::Builder::new().name("denial-log".into()).spawn(move || {
        loop {
            if let Err(error) = log.wait(&mut report) {
                return tracing::error!("stopped logging what policy would deny: {error}");
            }
        }
    })?;
    Ok(())
}
