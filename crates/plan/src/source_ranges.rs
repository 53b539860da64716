//! The clients that a restricted frontend allows.

use std::{
    hash::{Hash, Hasher},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use selvedge_model::{Family, Subnet};

use crate::content_id;

/// Ranges of one family. Cloning and comparing cost the same for any number of them, so that the many ports of one
/// service can share a long list.
#[derive(Clone, Debug)]
pub struct SourceRanges {
    id: u64,
    family: Family,
    ranges: Arc<[IpNet]>,
}

impl SourceRanges {
    /// Ranges of the other family are left out. If none remain, no client is allowed.
    pub fn new(ranges: &[Subnet], family: Family) -> Self {
        let of_family = ranges.iter().filter(|range| range.family() == family);
        let ranges = IpNet::aggregate(&of_family.map(|range| range.net()).collect());
        Self { id: content_id((family, &ranges)), family, ranges: ranges.into() }
    }

    /// An identifier that is the same for equal lists, within one process.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn family(&self) -> Family {
        self.family
    }

    /// Sorted, and no two overlap.
    pub fn ranges(&self) -> &[IpNet] {
        &self.ranges
    }

    pub fn contains(&self, client: IpAddr) -> bool {
        let after = self.ranges.partition_point(|range| range.network() <= client);
        self.ranges[..after].last().is_some_and(|range| range.contains(&client))
    }
}

impl PartialEq for SourceRanges {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for SourceRanges {}

impl Hash for SourceRanges {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}
