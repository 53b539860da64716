//! When the lease expires, new connections fall back to the load balancer beneath ours, such as Swarm's IPVS.
//!
//! New connections are translated only while one of two sets has its element, which the kernel expires. The sets are
//! renewed alternately, because a packet can miss an element that is being replaced.

use std::time::{Duration, Instant};

use selvedge_model::{Family, unspecified};
use selvedge_netlink::{
    Result,
    nftables::{Batch, Data, Element, Nftables, Value},
};

use crate::schema::Set;

/// Renews the lease in the set that `turn` selects. `turn` must alternate between calls.
pub fn write(
    nftables: &mut Nftables,
    table: &str,
    families: &[Family],
    turn: bool,
    until: Instant,
) -> Result<()> {
    let mut batch = Batch::new(table);
    let left = until.checked_duration_since(Instant::now());
    for &family in families {
        let name = Set::Lease(turn).name(family);
        batch.flush_set(&name);
        let element = Element::new(Data::default().address(unspecified(family)), Value::None);
        batch.add_elements(&name, &left.map(|left| Element { timeout: Some(left), ..element }));
    }
    nftables.commit(batch)
}

/// The time left on the table's lease. None if the table does not use a lease.
pub fn left(nftables: &mut Nftables, table: &str) -> Option<Duration> {
    let mut left = Duration::ZERO;
    for turn in [false, true] {
        let note = |element: Element| left = left.max(element.timeout.unwrap_or_default());
        nftables.elements(table, &Set::Lease(turn).name(Family::V4), note).ok()?;
    }
    Some(left)
}
