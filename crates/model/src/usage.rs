//! How much of the cluster's [limits](crate::limits) services use. It is computed without expanding any port range.

use std::ops::{AddAssign, SubAssign};

use serde::{Deserialize, Serialize};

use crate::{Network, ServiceSpec, spec::is_default};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// A target port is counted once for each mapping that leads to it, because each one takes time to process.
    pub frontends: usize,
    /// Frontends times fixed backends.
    pub paths: usize,
    pub source_ranges: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub allowed_peers: usize,
}

impl ServiceSpec {
    pub fn usage(&self, network: &Network) -> Usage {
        let families = network.families().count();
        let frontends = self.ports.iter().map(|mapping| mapping.frontend_count(families));
        let frontends = frontends.fold(0, usize::saturating_add);
        Usage {
            frontends,
            paths: frontends.saturating_mul(self.backends.len()),
            source_ranges: self.source_ranges.as_ref().map_or(0, Vec::len),
            allowed_peers: self.allowed_peer_count(),
        }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.frontends = self.frontends.saturating_add(other.frontends);
        self.paths = self.paths.saturating_add(other.paths);
        self.source_ranges = self.source_ranges.saturating_add(other.source_ranges);
        self.allowed_peers = self.allowed_peers.saturating_add(other.allowed_peers);
    }
}

impl SubAssign for Usage {
    fn sub_assign(&mut self, other: Self) {
        self.frontends = self.frontends.saturating_sub(other.frontends);
        self.paths = self.paths.saturating_sub(other.paths);
        self.source_ranges = self.source_ranges.saturating_sub(other.source_ranges);
        self.allowed_peers = self.allowed_peers.saturating_sub(other.allowed_peers);
    }
}
