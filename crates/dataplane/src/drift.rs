//! Detects drift: another program changing our table (as a firewall reload does when it flushes the ruleset), changing
//! its own nftables rules, or lowering one of our sysctls.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use selvedge_netlink::{
    nftables::{Monitor, Notification, Subscription},
    sysctl::Reader,
};

use crate::{
    event::{Event, Notify},
    fast_path::Flusher,
    schema::table_number,
    sysctls::{IPV6_FORWARDING, SysctlMinimums},
};

/// Sysctls are polled, because the kernel sends no notification for most of them.
const SYSCTL_POLL_INTERVAL: Duration = Duration::from_millis(750);

/// Starts a thread that reports changes to nftables, except those made by the netlink sockets with the `own` ports. It
/// flushes the fast path itself, so that a new rule does not wait for the agent's loop.
pub fn watch(own: &[u32], fast_path: Flusher, notify: Notify) -> Result<Subscription> {
    let (mut monitor, subscription) = Monitor::open(own).context("cannot listen for changes to nftables")?;
    thread::Builder::new().name("drift".into()).spawn(move || {
        loop {
            let mut ours = false;
            let mut others = false;
            let mut lost = false;
            let is_subscribed = monitor.wait(|notification| match notification {
                Notification::Changed { family: "inet", table } if table_number(&table).is_some() => {
                    ours = true
                }
                Notification::Changed { .. } | Notification::Resumed => others = true,
                Notification::Lost => lost = true,
            });
            if others || lost {
                fast_path.flush();
                notify(Event::FirewallChanged);
            }
            match is_subscribed {
                Ok(true) if lost => notify(Event::NotificationsLost),
                Ok(true) if ours => notify(Event::TableChanged),
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => return tracing::error!("stopped monitoring changes to nftables: {error}"),
            }
        }
    })?;
    Ok(subscription)
}

/// Polls a list of sysctls, and reports when one is below its minimum.
#[derive(Default)]
pub struct SysctlWatcher(Mutex<Vec<(Reader, i64)>>);

impl SysctlWatcher {
    /// Starts the polling thread, which ends when the returned value is dropped.
    pub fn watch(notify: Notify) -> Result<Arc<Self>> {
        let sysctl_watcher = Arc::<Self>::default();
        let watched = Arc::downgrade(&sysctl_watcher);
        let is_low =
            |(reader, minimum): &mut (Reader, i64)| reader.read().is_some_and(|value| value < *minimum);
        thread::Builder::new().name("sysctls".into()).spawn(move || {
            while let Some(any_is_low) =
                watched.upgrade().map(|sysctl_watcher| sysctl_watcher.lock().iter_mut().any(is_low))
            {
                if any_is_low {
                    notify(Event::SysctlLowered);
                }
                thread::sleep(SYSCTL_POLL_INTERVAL);
            }
        })?;
        Ok(sysctl_watcher)
    }

    /// Replaces the watched sysctls, and returns whether any were watched before.
    pub fn replace(&self, minimums: SysctlMinimums) -> bool {
        let readers = minimums.into_iter().map(|(name, minimum)| (Reader::new(name), minimum));
        !std::mem::replace(&mut *self.lock(), readers.collect()).is_empty()
    }

    /// Whether IPv6 forwarding is watched, and this IPv6 setting is not.
    pub fn lacks(&self, name: Option<String>) -> bool {
        let watched = self.lock();
        let has = |name: &str| watched.iter().any(|(reader, _)| reader.name() == name);
        has(IPV6_FORWARDING) && name.is_some_and(|name| !has(&name))
    }

    fn lock(&self) -> MutexGuard<'_, Vec<(Reader, i64)>> {
        self.0.lock().expect("a panic ends the process")
    }
}
