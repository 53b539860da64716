//! Keeps a container closed until its labels are known, even if they are the only allow lists in the cluster.
//!
//! After a reboot, dockerd starts its containers before it says anything about them. The node therefore remembers on
//! disk in which directions any of its containers was restricted.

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

impl Stored for Directions {
    const FORMAT: u32 = 1;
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

pub struct StartGuard {
    path: PathBuf,
    pub directions: Directions,
}

impl StartGuard {
    pub fn path(state_dir: &Path) -> PathBuf {
        state_dir.join("allow-labels.json")
    }

    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = Self::path(state_dir);
        Ok(Self { directions: Directions::load(&path)?.unwrap_or_default(), path })
    }

    /// A direction is given up only if `is_complete` says that no container is missing from `found`.
    pub fn update(&mut self, mut found: Directions, is_complete: bool) {
        if !is_complete {
            found.add(self.directions);
        }
        if std::mem::replace(&mut self.directions, found) != found {
            let path = self.path.clone();
            deferred::write(&self.path, move || found.save(&path));
        }
    }
}
