//! Notices when another program touches our table, as a firewall reload does when it flushes the ruleset, changes its own
//! nftables rules, or lowers one of our sysctls.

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

use crate::{Notice, Notify, schema::table_number, sysctls::SysctlMinimums};

/// The kernel tells nobody when most of them change.
const SYSCTL_PERIOD: Duration = Duration::from_millis(750);

/// What the sockets with the `own` ports write is not drift.
pub fn watch(own: &[u32], notify: Notify) -> Result<Subscription> {
    let (mut monitor, subscription) = Monitor::open(own).context("cannot listen for changes to nftables")?;
    thread::Builder::new().name("drift".into()).spawn(move || {
        loop {
            let (mut ours, mut others, mut lost) = (false, false, false);
            let heard = monitor.wait(|notification| match notification {
                Notification::Changed { family: "inet", table } if table_number(&table).is_some() => {
                    ours = true
                }
                Notification::Changed { .. } | Notification::Resumed => others = true,
                Notification::Lost => lost = true,
            });
            if others || lost {
                notify(Notice::FirewallChanged);
            }
            match heard {
                Ok(true) if lost => notify(Notice::Unsure),
                Ok(true) if ours => notify(Notice::Drifted),
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => return tracing::error!("no longer hearing of changes to nftables: {error}"),
            }
        }
    })?;
    Ok(subscription)
}

/// Settings that are watched, each with the least that it may be.
#[derive(Default)]
pub struct SysctlWatcher(Mutex<Vec<(Reader, i64)>>);

impl SysctlWatcher {
    /// The thread ends with what this returns.
    pub fn watch(notify: Notify) -> Result<Arc<Self>> {
        let sysctl_watcher = Arc::<Self>::default();
        let watched = Arc::downgrade(&sysctl_watcher);
        let is_low = |(gauge, least): &mut (Reader, i64)| gauge.read().is_some_and(|value| value < *least);
        thread::Builder::new().name("sysctls".into()).spawn(move || {
            while let Some(any_is_low) =
                watched.upgrade().map(|sysctl_watcher| sysctl_watcher.lock().iter_mut().any(is_low))
            {
                if any_is_low {
                    notify(Notice::Lowered);
                }
                thread::sleep(SYSCTL_PERIOD);
            }
        })?;
        Ok(sysctl_watcher)
    }

    /// Returns whether any were watched before.
    pub fn replace(&self, minimums: SysctlMinimums) -> bool {
        let sysctl_watcher = minimums.into_iter().map(|(name, least)| (Reader::new(name), least));
        !std::mem::replace(&mut *self.lock(), sysctl_watcher.collect()).is_empty()
    }

    fn lock(&self) -> MutexGuard<'_, Vec<(Reader, i64)>> {
        self.0.lock().expect("a panic ends the process")
    }
}
