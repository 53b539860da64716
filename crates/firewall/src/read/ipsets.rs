//! Translates iptables' `set` match, with the entries of its IP set.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use selvedge_model::{Family, Protocol};
use selvedge_netlink::ipset::{Entry, IpSet, IpSets};

use crate::{
    Field, Interval, Match, Values,
    field::{merged, without},
};

const NEGATED: u8 = 1;

/// Caches IP sets for the duration of one read of the ruleset.
#[derive(Default)]
pub struct IpSetCache {
    /// Opened when the first rule needs it.
    socket: Option<IpSets>,
    names: BTreeSet<String>,
    /// Keyed by the arguments of [`matches`](Self::matches).
    matches: HashMap<(u16, u8, u8, Family), Vec<Match>>,
}

/// The fields that a rule looks up, and the rows that it may find.
type Rows = (Vec<Field>, Vec<Vec<Interval>>);

impl IpSetCache {
    pub fn clear(&mut self) {
        self.names.clear();
        self.matches.clear();
    }

    /// The current sizes of the sets that were read.
    pub fn sizes(&mut self) -> Vec<Option<u32>> {
        self.names.iter().map(|name| self.socket.as_mut()?.size(name).ok()?).collect()
    }

    /// `dimensions` is how many of `src` and `dst` the rule gives. Bit `n` of `flags` is set if the `n`th is `src`.
    pub fn matches(&mut self, index: u16, dimensions: u8, flags: u8, family: Family) -> Result<Vec<Match>> {
        let key = (index, dimensions, flags, family);
        if let Some(cached) = self.matches.get(&key) {
            return Ok(cached.clone());
        }
        let socket = match &mut self.socket {
            Some(socket) => socket,
            none => none.insert(IpSets::open()?),
        };
        let name = socket.name_at(index).context("cannot find an IP set")?;
        let mut read = |name: &str| {
            self.names.insert(name.into());
            socket.read(name).with_context(|| format!("cannot read the IP set {name:?}"))
        };
        let mut sets = vec![read(&name)?];
        if sets[0].kind == "list:set" {
            let members = sets[0].entries.iter().filter_map(|entry| entry.member.as_deref());
            sets = members.map(read).collect::<Result<_>>()?;
        }
        let is_negated = flags & NEGATED != 0;
        let matches = match union(sets.iter().map(|set| rows(set, dimensions, flags, family))) {
            None => vec![Match::Unknown(format!("the IP set {name:?}"))],
            Some((fields, _)) if fields.is_empty() => Vec::from_iter((!is_negated).then_some(Match::Never)),
            Some((fields, mut rows)) => {
                rows.sort_unstable();
                vec![Match::In(Values { fields, rows: rows.concat().into(), is_negated, set: Some(name) })]
            }
        };
        self.matches.insert(key, matches.clone());
        Ok(matches)
    }
}

/// Merges the rows of several sets. None unless all sets look up the same fields.
fn union(sets: impl Iterator<Item = Option<Rows>>) -> Option<Rows> {
    let mut all = Rows::default();
    for set in sets {
        let (fields, rows) = set?;
        if all.0.is_empty() {
            all.0 = fields;
        } else if !fields.is_empty() && fields != all.0 {
            return None;
        }
        all.1.extend(rows);
    }
    Some(all)
}

/// None if the set cannot be evaluated.
fn rows(set: &IpSet, dimensions: u8, flags: u8, family: Family) -> Option<Rows> {
    let parts = Vec::from_iter(set.kind.split_once(':')?.1.split(','));
    if parts.len() > dimensions.into() {
        return Some(Rows::default());
    }
    let mut fields = Vec::new();
    for (part, dimension) in parts.into_iter().zip(1..) {
        let side = |source, destination| if flags >> dimension & 1 != 0 { source } else { destination };
        match part {
            "ip" | "net" => fields.push(side(Field::Source, Field::Destination)),
            "port" => fields.extend([Field::Protocol, side(Field::SourcePort, Field::Port)]),
            "iface" => fields.push(side(Field::InInterface, Field::OutInterface)),
            _ => return None,
        }
    }
    let rows_of = |are_exceptions| {
        let entries = set.entries.iter().filter(|entry| entry.is_exception == are_exceptions);
        Vec::from_iter(entries.flat_map(|entry| entry_rows(entry, &fields, family)))
    };
    let (mut rows, exceptions) = (rows_of(false), rows_of(true));
    if !exceptions.is_empty() {
        // With `nomatch` entries the most specific entry decides. That is only implemented for sets with one field.
        if fields.len() != 1 {
            return None;
        }
        let narrowed = rows.iter().flat_map(|row| {
            let inside =
                exceptions.iter().map(|hole| hole[0]).filter(|&hole| row[0].intersection(hole) == Some(hole));
            without(row[0], &merged(inside))
        });
        rows = narrowed.map(|interval| vec![interval]).collect();
    }
    Some((fields, rows))
}

/// Returns no row for an entry of the other family, and two (TCP and UDP) for a port without a protocol.
fn entry_rows(entry: &Entry, fields: &[Field], family: Family) -> Vec<Vec<Interval>> {
    let protocols = match (entry.protocol, entry.port) {
        (None, Some(_)) => vec![Protocol::Tcp.number(), Protocol::Udp.number()],
        (protocol, _) => vec![protocol.unwrap_or(0)],
    };
    let row = |protocol: u8| {
        let mut networks = entry.networks.into_iter();
        let cell = |field: &Field| match field {
            Field::Protocol => Some(Interval::point(protocol)),
            Field::SourcePort | Field::Port => entry.port.map(Interval::point),
            Field::InInterface | Field::OutInterface => entry.interface.as_ref().map(|(name, is_prefix)| {
                if *is_prefix { Interval::interfaces(name.as_bytes()) } else { Interval::interface(name) }
            }),
            _ => {
                networks.next()?.filter(|network| Family::of(network.addr()) == family).map(Interval::network)
            }
        };
        fields.iter().map(cell).collect()
    };
    protocols.into_iter().filter_map(row).collect()
}
