//! Ownership of subnets, addresses and ports. Each has its own key, whose value names the owner, so two transactions
//! that both find it free cannot both commit.

use std::{fmt, net::IpAddr};

use selvedge_model::{Frontend, Network, Subnet, Usage};
use selvedge_protocol::random;
use serde::{Deserialize, Serialize};

use crate::transaction::{Result, Transaction};

#[derive(Clone, Copy)]
pub enum Claim {
    Subnet(Subnet),
    /// A node's address.
    Underlay(IpAddr),
    /// A service's virtual address.
    Address(IpAddr),
    Port(Frontend),
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Subnet(subnet) => write!(f, "claim/subnet/{subnet}"),
            Self::Underlay(address) => write!(f, "claim/underlay/{address}"),
            Self::Address(address) => write!(f, "claim/address/{address}"),
            Self::Port(frontend) => write!(f, "{}{}", port_prefix(*frontend), frontend.address),
        }
    }
}

/// The key prefix of all claims to one port, at any address.
fn port_prefix(Frontend { protocol, port, .. }: Frontend) -> String {
    format!("claim/port/{protocol}/{port}/")
}

/// The claimed frontends that overlap `frontend`, and their owners. A frontend on all addresses overlaps every other
/// frontend of the same port and family.
pub fn overlapping_ports(
    transaction: &mut Transaction,
    frontend: Frontend,
) -> Result<Vec<(Frontend, String)>> {
    let mut found = Vec::new();
    if frontend.is_any_address() {
        for (address, owner) in transaction.list_current(&port_prefix(frontend))? {
            let claimed = address.parse().map(|address| Frontend { address, ..frontend });
            found.extend(
                claimed.ok().filter(|claimed| claimed.family() == frontend.family()).zip(Some(owner)),
            );
        }
    } else {
        for claimed in [frontend, frontend.at_any_address()] {
            found.extend(transaction.get(Claim::Port(claimed))?.map(|owner| (claimed, owner)));
        }
    }
    Ok(found)
}

impl Claim {
    /// Takes the claim for `name`. If someone else owns it, the inner error is that owner's name.
    pub fn take(self, transaction: &mut Transaction, name: &str) -> Result<std::result::Result<(), String>> {
        match transaction.get::<String>(self)? {
            Some(owner) if owner != name => Ok(Err(owner)),
            _ => transaction.put(self, &name).map(Ok),
        }
    }

    /// Releases the claim if `name` owns it.
    pub fn release(self, transaction: &mut Transaction, name: &str) -> Result<()> {
        if transaction.get::<String>(self)?.is_some_and(|owner| owner == name) {
            transaction.delete(self)
        } else {
            Ok(())
        }
    }
}

/// Takes the next free one of the `count` claims in `range`, and returns its index. Claims are allocated
/// round-robin, to delay the reuse of freed ones.
pub fn take_next(
    transaction: &mut Transaction,
    range: Subnet,
    count: u64,
    claim: impl Fn(u64) -> Claim,
    name: &str,
) -> Result<Option<u64>> {
    let cursor = cursor(range);
    let start: u64 = transaction.get(&cursor)?.unwrap_or(0);
    for index in (0..count).map(|step| (start + step) % count) {
        if claim(index).take(transaction, name)?.is_ok() {
            transaction.put(&cursor, &(index + 1))?;
            return Ok(Some(index));
        }
    }
    Ok(None)
}

fn cursor(range: Subnet) -> String {
    format!("cursor/{range}")
}

/// Moves each allocation cursor about half a range ahead, after a restore. The claims just after a restored cursor
/// were allocated after the backup, and nodes that have not reconnected may still use them. The distance is random,
/// because the same backup may have been restored before.
pub fn skip_ahead(transaction: &mut Transaction, network: &Network) -> Result<()> {
    let subnets = network
        .workloads
        .iter()
        .map(|&range| (range, range.part_count(Network::node_prefix(range.family()))));
    for (range, count) in subnets.chain(network.services.iter().map(|&range| (range, range.host_count()))) {
        let next: u64 = transaction.get(cursor(range))?.unwrap_or(0);
        transaction.put(
            cursor(range),
            &((next + count / 4 + u64::from_ne_bytes(random()) % (count / 2 + 1)) % count.max(1)),
        )?;
    }
    Ok(())
}

/// How much of each limit is used.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Totals {
    pub nodes: usize,
    pub services: usize,
    pub fixed_backends: usize,
    /// An older release drops this field when it writes the record. While it is None, `labelled_services` is unknown
    /// too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    #[serde(default)]
    pub labelled_services: usize,
}

impl Totals {
    const KEY: &str = "totals";

    pub fn read(transaction: &mut Transaction) -> Result<Self> {
        Ok(transaction.get(Self::KEY)?.unwrap_or_default())
    }

    pub fn write(&self, transaction: &mut Transaction) -> Result<()> {
        transaction.put(Self::KEY, self)
    }
}
