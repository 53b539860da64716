//! Makes resolvers wait for an agent that is restarting.

use std::time::Duration;

use anyhow::Result;
use selvedge_model::{Family, unspecified};
use selvedge_netlink::nftables::{Batch, Data, Element, Nftables, Value};

use crate::{schema::Set, table::own_tables};

/// Less than a resolver's timeout of 5 seconds, so that no lookup times out twice if the agent stays away.
const HOLD: Duration = Duration::from_millis(4800);

/// For the next seconds, queries that find the name server's port closed are dropped instead of refused. A resolver
/// gives up after a refusal, but retries after a timeout.
pub fn hold_dns_queries(families: impl Iterator<Item = Family>) -> Result<()> {
    let mut nftables = Nftables::open()?;
    let Some(table) = own_tables(&mut nftables)?.pop() else { return Ok(()) };
    let mut batch = Batch::new(&table);
    for family in families {
        let name = Set::NameServerRestarting.name(family);
        let element = Element::new(Data::default().address(unspecified(family)), Value::None);
        batch.flush_set(&name);
        batch.add_elements(&name, &[Element { timeout: Some(HOLD), ..element }]);
    }
    Ok(nftables.commit(batch)?)
}
