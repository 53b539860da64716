//! Reads the connections that the table has [counted](crate::ruleset::flows).

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use selvedge_model::{Family, Protocol, Timestamp};
use selvedge_netlink::{conntrack::Conntrack, nftables::Nftables};

use crate::{
    ruleset::flows::{self, Fate, MEMORY, Meter, SKIPPED},
    table::own_tables,
};

/// The most sightings that one reading has for each fate.
const MAX_SIGHTINGS: usize = 8192;
/// Covers the rounding of a key's expiry to the kernel's tick, which is up to 10 ms.
const EXPIRY_MARGIN: Duration = Duration::from_millis(50);

/// The connections that have the same ends, but for the client's port, and the same fate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowKey {
    pub fate: Fate,
    pub protocol: u8,
    pub client: IpAddr,
    /// After translation. The port is 0 if the protocol has none.
    pub destination: SocketAddr,
    /// What the client called, if that was translated.
    pub frontend: Option<SocketAddr>,
}

pub struct Sighting {
    pub key: FlowKey,
    pub count: u64,
    pub last: Timestamp,
}

/// What has happened since the previous reading.
#[derive(Default)]
pub struct FlowReading {
    pub sightings: Vec<Sighting>,
    /// The connections that are in no sighting.
    pub skipped: u64,
}

/// A key's count, and when that last changed.
type Count = (u64, Instant);

/// Reads the network namespace in which it was opened.
pub struct FlowReader {
    nftables: Nftables,
    table: Option<String>,
    /// The last value of each chain's counter.
    totals: HashMap<String, u64>,
    counts: HashMap<(Meter, Box<[u8]>), Count>,
}

impl FlowReader {
    pub fn open() -> Result<Self> {
        Ok(Self { nftables: Nftables::open()?, table: None, totals: HashMap::new(), counts: HashMap::new() })
    }

    /// Fails with the reason if this kernel cannot record flows.
    pub fn check_available() -> Result<()> {
        flows::probe(&mut Nftables::open()?).context("the kernel refuses a rate limit (CONFIG_NFT_LIMIT)")
    }

    /// A connection is missed unless this is called within 5 seconds of it. What was read before an error is kept.
    pub fn read(&mut self, reading: &mut FlowReading) -> Result<()> {
        let newest = own_tables(&mut self.nftables)?.pop();
        if newest != self.table {
            (self.table, self.totals, self.counts) = (newest, HashMap::new(), HashMap::new());
        }
        let started = Instant::now();
        let Some(table) = self.table.clone() else { return Ok(()) };
        reading.skipped += self.increase(&table, SKIPPED.into())?;
        for fate in Fate::ALL {
            if self.increase(&table, fate.chain())? > 0 {
                let room = reading.sightings.len() + MAX_SIGHTINGS;
                for meter in [Family::V4, Family::V6].into_iter().flat_map(|family| fate.meters(family)) {
                    self.read_meter(&table, meter, room, reading)?;
                }
            }
        }
        // The kernel has dropped these keys, so each counts from zero if it comes back.
        self.counts.retain(|_, (_, last)| started.saturating_duration_since(*last) < MEMORY + EXPIRY_MARGIN);
        self.counts.shrink_to(4 * self.counts.len());
        Ok(())
    }

    fn increase(&mut self, table: &str, chain: String) -> Result<u64> {
        let total = self.nftables.packets(table, &chain)?;
        Ok(total.saturating_sub(self.totals.insert(chain, total).unwrap_or(0)))
    }

    fn read_meter(
        &mut self,
        table: &str,
        meter: Meter,
        room: usize,
        reading: &mut FlowReading,
    ) -> Result<()> {
        let read = self.nftables.counters(table, &meter.name(), |counter| {
            let age = MEMORY.saturating_sub(counter.expires_in);
            let last = Instant::now().checked_sub(age).unwrap_or_else(Instant::now);
            let before = self.counts.insert((meter, counter.key.into()), (counter.packets, last));
            let count = new_connections(before, (counter.packets, last));
            match parse(meter, counter.key).filter(|_| count > 0 && reading.sightings.len() < room) {
                Some(key) => {
                    reading.sightings.push(Sighting { key, count, last: (SystemTime::now() - age).into() })
                }
                None => reading.skipped += count,
            }
        });
        match read {
            // The node does not serve that family.
            Err(error) if error.is(libc::ENOENT) => Ok(()),
            read => Ok(read?),
        }
    }
}

/// A key that expires and comes back starts again from zero.
fn new_connections(before: Option<Count>, (count, last): Count) -> u64 {
    const CLOCK_ERROR: Duration = Duration::from_secs(1);
    match before {
        Some((old, _)) if count > old => count - old,
        Some((_, old)) if last < old + CLOCK_ERROR => 0,
        _ => count,
    }
}

fn parse(Meter { fate, family, translated }: Meter, mut key: &[u8]) -> Option<FlowKey> {
    let address = |key: &mut &[u8]| match family {
        Family::V4 => <[u8; 4]>::try_from(key.split_off(..4)?).ok().map(IpAddr::from),
        Family::V6 => <[u8; 16]>::try_from(key.split_off(..16)?).ok().map(IpAddr::from),
    };
    let socket = |key: &mut &[u8]| {
        Some(SocketAddr::new(address(key)?, u16::from_be_bytes(*key.split_off(..4)?.first_chunk()?)))
    };
    let (client, mut destination) = (address(&mut key)?, socket(&mut key)?);
    let (protocol, frontend) = match translated {
        Some(protocol) => (protocol.number(), Some(socket(&mut key)?)),
        None => (*key.first()?, None),
    };
    if Protocol::from_number(protocol).is_none() {
        destination.set_port(0);
    }
    Some(FlowKey { fate, protocol, client, destination, frontend })
}

/// The connections that are open now, which may be older than any reading.
pub fn open_flows() -> Result<HashSet<FlowKey>> {
    let mut keys = HashSet::new();
    Conntrack::open()?.for_each(|flow| {
        let is_open = flow.answered && (flow.open || flow.protocol == Protocol::Udp.number());
        if is_open && keys.len() < 8 * MAX_SIGHTINGS {
            keys.insert(FlowKey {
                fate: Fate::Forwarded,
                protocol: flow.protocol,
                client: flow.client.ip(),
                destination: flow.translated_to.unwrap_or(flow.destination),
                frontend: flow.translated_to.map(|_| flow.destination),
            });
        }
    })?;
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_is_new_once_even_if_its_key_has_expired_in_between() {
        let start = Instant::now();
        let after = |milliseconds| start + Duration::from_millis(milliseconds);
        assert_eq!(new_connections(None, (3, start)), 3);
        assert_eq!(new_connections(Some((3, start)), (3, after(4))), 0);
        assert_eq!(new_connections(Some((3, start)), (5, after(4))), 2);
        assert_eq!(new_connections(Some((3, start)), (3, after(5200))), 3);
    }
}
