//! What a node must remember to keep its containers closed when the agent starts, even if they are the only restricted
//! ones in the cluster.
//!
//! After a reboot, dockerd starts its containers before it says anything about them. And after the loss of
//! `workloads.json`, nothing else says that a link belongs to a container on an isolated network.

use std::path::{Path, PathBuf};

use anyhow::Result;
use selvedge_files::{Stored, deferred};
use selvedge_model::{AllowLists, policy::Direction};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Directions {
    ingress: bool,
    egress: bool,
}

impl Directions {
    pub fn of(lists: &AllowLists) -> Self {
        Self { ingress: lists.from.is_some(), egress: lists.to.is_some() }
    }

    pub fn add(&mut self, other: Self) {
        self.ingress |= other.ingress;
        self.egress |= other.egress;
    }

    pub fn has(self, direction: Direction) -> bool {
        if direction == Direction::Ingress { self.ingress } else { self.egress }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Guarded {
    /// The directions in which the labels of any container restrict it.
    pub directions: Directions,
    /// Whether the node has links of no known workload, which may be isolated.
    pub has_unknown_links: bool,
}

impl Stored for Guarded {
    const FORMAT: u32 = 1;
}

pub struct StartGuard {
    path: PathBuf,
    pub guarded: Guarded,
}

impl StartGuard {
    pub fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("start-guard.json")
    }

    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = Self::path(state_dir);
        Ok(Self { guarded: Guarded::load(&path)?.unwrap_or_default(), path })
    }

    /// A direction is given up only if `is_complete` says that no container is missing from `found`.
    pub fn set_directions(&mut self, mut found: Directions, is_complete: bool) {
        if !is_complete {
            found.add(self.guarded.directions);
        }
        self.set(Guarded { directions: found, ..self.guarded });
    }

    /// Once they may be isolated, unknown links stay guarded until the last one is gone.
    pub fn set_unknown_links(&mut self, has_any: bool, may_be_isolated: bool) {
        let has_unknown_links = has_any && (may_be_isolated || self.guarded.has_unknown_links);
        self.set(Guarded { has_unknown_links, ..self.guarded });
    }

    fn set(&mut self, guarded: Guarded) {
        if std::mem::replace(&mut self.guarded, guarded) != guarded {
            let path = self.path.clone();
            deferred::write(&self.path, move || guarded.save(&path));
        }
    }
}
