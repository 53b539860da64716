//! What a node's fast path is doing. The field names are keys of `selvedge status -o json`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FastPathStatus {
    pub on: bool,
    /// Why every packet takes the slow path, if it does.
    pub off_because: Option<String>,
    /// The links that have the programs, other than the workloads' own.
    pub links: Vec<String>,
    pub workload_links: usize,
    /// The bridge whose ports count among the workloads' links, as Swarm's `docker_gwbridge` does.
    pub bridge: Option<String>,
    /// The links whose packets take the slow path, each with the reason.
    pub slow_links: BTreeMap<String, String>,
    #[serde(flatten)]
    pub counters: FastPathCounters,
}

/// Since the programs were loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FastPathCounters {
    /// A packet that the kernel has merged from several counts once.
    pub packets: u64,
    pub bytes: u64,
    /// A busy connection's path is learnt about once a second in each direction.
    pub paths_learnt: u64,
    /// The paths that were not cached, because other flows had their slots.
    pub paths_without_room: u64,
}

impl FastPathStatus {
    pub fn off(reason: impl Into<String>) -> Self {
        Self { off_because: Some(reason.into()), ..Self::default() }
    }
}
