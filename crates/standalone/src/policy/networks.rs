//! Counts the workloads on each network other than the default.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use selvedge_model::{Membership, NetworkName};

/// Policy's rules stay for this long after the last such workload, because every node rebuilds its table to add or remove them.
const LINGER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct NetworkUse {
    /// The members for which each network is not internal, and those for which it is.
    members: HashMap<NetworkName, [isize; 2]>,
    /// The networks that are internal on some nodes only.
    pub partly_internal: BTreeSet<NetworkName>,
    last_left: Option<Instant>,
}

impl NetworkUse {
    /// Counts a workload in with `step` 1, and out with -1.
    pub fn count(&mut self, Membership { name, is_internal }: &Membership, step: isize) {
        if name.is_default() {
            return;
        }
        let members = self.members.entry(name.clone()).or_default();
        members[usize::from(*is_internal)] += step;
        if members.contains(&0) {
            self.partly_internal.remove(name);
        } else {
            self.partly_internal.insert(name.clone());
        }
        if *members == [0, 0] {
            self.members.remove(name);
            self.last_left = Some(Instant::now());
        }
    }

    pub fn contains(&self, name: &NetworkName) -> bool {
        self.members.contains_key(name)
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn is_lingering(&self) -> bool {
        self.is_empty() && self.last_left.is_some_and(|left| left.elapsed() < LINGER)
    }
}
