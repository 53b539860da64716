//! Tracks what an nftables rule has loaded into its registers, and turns a test of them into a [`Match`].

use std::collections::BTreeMap;

use selvedge_model::Family;
use selvedge_netlink::nftables::dump::{Register, Source};

use super::{
    References,
    extensions::{SYN, state_bit, status_bits},
};
use crate::{
    Connection, Field, Interval, Match, Values,
    field::{number, ones},
};

#[derive(Default)]
pub struct Registers(BTreeMap<Register, Operand>);

/// A run of register bytes. As a number it is big-endian, which is how the kernel compares registers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    len: usize,
    content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Content {
    Constant(u128),
    /// The first bytes of a field, with the bits of `cleared` set to 0.
    Leading {
        field: Field,
        cleared: u128,
    },
    /// For each value of a field that has only a few, the value of the register.
    Cases {
        field: Field,
        cases: Vec<(u128, u128)>,
    },
    InterfaceIndex(Field),
    /// A value that cannot be evaluated, with a description.
    Unknown(&'static str),
}

/// The operands of a test, each with its offset in the bytes that are compared.
pub type Key = Vec<(usize, Operand)>;

impl Registers {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn store(&mut self, to: Register, key: Key) {
        let end = to + key.last().map_or(0, |(offset, last)| offset + last.len).next_multiple_of(4);
        self.0.retain(|&start, old| start + old.len <= to || start >= end);
        self.0.extend(key.into_iter().map(|(offset, operand)| (to + offset, operand)));
    }

    /// The gaps between the operands are padding.
    pub fn read(&self, from: Register, len: usize) -> Key {
        if !self.0.contains_key(&from) {
            return unknown("an expression that Selvedge does not know", len);
        }
        let operands = self.0.range(from..from + len.max(1));
        operands.map(|(&start, operand)| (start - from, operand.truncated(from + len - start))).collect()
    }

    pub fn holds_mark(&self, at: Register) -> bool {
        let unchanged = mark();
        self.0.get(&at).is_some_and(|operand| *operand == unchanged)
    }

    pub fn bitwise(&mut self, from: Register, to: Register, mask: &[u8], xor: &[u8]) {
        let mut key = self.read(from, mask.len());
        for (offset, operand) in &mut key {
            let part = |bytes: &[u8]| number(bytes.get(*offset..*offset + operand.len).unwrap_or_default());
            let (mask, xor) = (part(mask), part(xor));
            match &mut operand.content {
                Content::Leading { cleared, .. } if xor == 0 => *cleared |= !mask & ones(operand.len),
                _ => operand.map(|value| value & mask ^ xor),
            }
        }
        self.store(to, key);
    }

    pub fn swap_bytes(&mut self, from: Register, to: Register, len: usize) {
        let mut key = self.read(from, len);
        for (_, operand) in
            key.iter_mut().filter(|(_, operand)| cfg!(target_endian = "little") && operand.len > 1)
        {
            let padding = 8 * 16_usize.saturating_sub(operand.len);
            operand.map(|value| value.swap_bytes() >> padding);
        }
        self.store(to, key);
    }
}

impl Operand {
    fn constant(bytes: &[u8]) -> Self {
        Self { len: bytes.len(), content: Content::Constant(number(bytes)) }
    }

    fn field(field: Field, family: Family) -> Self {
        Self { len: field.width(family), content: Content::Leading { field, cleared: 0 } }
    }

    /// A 32-bit value in host byte order that depends on the value of `field`.
    fn cases(field: Field, cases: impl IntoIterator<Item = (u128, u32)>) -> Self {
        let cases = cases.into_iter().map(|(value, word)| (value, number(&word.to_ne_bytes()))).collect();
        Self { len: 4, content: Content::Cases { field, cases } }
    }

    fn map(&mut self, change: impl Fn(u128) -> u128) {
        match &mut self.content {
            Content::Constant(value) => *value = change(*value),
            Content::Cases { cases, .. } => {
                for (_, value) in cases {
                    *value = change(*value);
                }
            }
            Content::Unknown(_) => {}
            _ => self.content = Content::Unknown("a computed value"),
        }
    }

    fn truncated(&self, len: usize) -> Self {
        let mut operand = Self { len: self.len.min(len), content: self.content.clone() };
        let shift = 8 * (self.len - operand.len) as u32;
        match &mut operand.content {
            _ if shift == 0 => {}
            Content::Leading { cleared, .. } => *cleared = cleared.unbounded_shr(shift),
            _ => operand.map(|value| value.unbounded_shr(shift)),
        }
        operand
    }

    /// The field that a test of this operand depends on, if any. The error says why the test cannot be evaluated.
    fn tested_field(&self) -> Result<Option<Field>, &'static str> {
        match self.content {
            Content::Constant(_) => Ok(None),
            Content::Leading { cleared, .. } if cleared & cleared.wrapping_add(1) != 0 => {
                Err("a mask with gaps")
            }
            Content::Leading { field, .. }
            | Content::Cases { field, .. }
            | Content::InterfaceIndex(field) => Ok(Some(field)),
            Content::Unknown(what) => Err(what),
        }
    }

    /// The values of the operand's field for which the operand is in `range`. An operand without a field returns one
    /// placeholder interval if it may be in `range`.
    fn solve(&self, range: Interval, family: Family, references: &mut References) -> Vec<Interval> {
        match &self.content {
            _ if self.tested_field().is_err() => vec![range],
            Content::Constant(value) => Vec::from_iter(range.contains(*value).then_some(range)),
            Content::Cases { cases, .. } => cases
                .iter()
                .filter(|case| range.contains(case.1))
                .map(|case| Interval::point(case.0))
                .collect(),
            Content::Leading { field, cleared }
                if field.is_interface() && range.first == range.last && *cleared == 0 =>
            {
                vec![Interval::interfaces(&range.first.to_be_bytes()[16 - self.len..])]
            }
            Content::Leading { field, cleared } => {
                let Some(first) = range.first.checked_add(*cleared).map(|first| first & !cleared) else {
                    return Vec::new();
                };
                let rest = field.width(family) - self.len;
                let widen = |value: u128| value.unbounded_shl(8 * rest as u32);
                let solved = Interval::new(widen(first), widen(range.last | cleared) | ones(rest));
                Vec::from_iter((first <= range.last).then_some(solved))
            }
            Content::InterfaceIndex(_) => {
                let index = u32::from_ne_bytes((range.first as u32).to_be_bytes());
                Vec::from_iter(references.interface_at(index).map(|name| Interval::interface(&name)))
            }
            Content::Unknown(_) => Vec::new(),
        }
    }
}

/// Builds the matches for "`key` is in one of `ranges`". Each operand of `key` is compared with its own bytes of the
/// range's first and last value.
pub fn matches<'a>(
    key: &Key,
    ranges: impl IntoIterator<Item = (&'a [u8], &'a [u8])>,
    is_negated: bool,
    family: Family,
    references: &mut References,
) -> Vec<Match> {
    let tested = Vec::from_iter(key.iter().map(|(_, operand)| operand.tested_field()));
    let mut unknown = tested.iter().find_map(|field| field.err());
    let mut cells = Vec::new();
    let mut has_rows = false;
    for (first, last) in ranges {
        let mut rows = vec![Vec::new()];
        for ((offset, operand), field) in key.iter().zip(&tested) {
            let part = |bytes: &[u8]| number(bytes.get(*offset..offset + operand.len).unwrap_or_default());
            let range = Interval::new(part(first), part(last));
            if matches!(operand.content, Content::InterfaceIndex(_)) && range.first != range.last {
                return vec![Match::Unknown("a range of interface indexes".into())];
            }
            let solutions = operand.solve(range, family, references);
            let extended = |row: &Vec<Interval>, &cell| {
                Vec::from_iter(row.iter().copied().chain(matches!(field, Ok(Some(_))).then_some(cell)))
            };
            rows =
                rows.iter().flat_map(|row| solutions.iter().map(move |cell| extended(row, cell))).collect();
        }
        has_rows |= !rows.is_empty();
        cells.extend(rows.into_iter().flatten());
    }
    unknown = unknown.filter(|_| has_rows);
    let fields = Vec::from_iter(tested.into_iter().flatten().flatten());
    let known = match fields.is_empty() {
        // A packet that misses the known columns is certainly not in the set. For a packet that matches them the result
        // is unknown, so a negated match excludes nothing.
        _ if unknown.is_some() && is_negated => None,
        true => (has_rows == is_negated).then_some(Match::Never),
        false => Some(Match::In(Values { fields, rows: cells.into(), is_negated, set: None })),
    };
    known.into_iter().chain(unknown.map(|what| Match::Unknown(what.into()))).collect()
}

pub fn unknown(what: &'static str, len: usize) -> Key {
    vec![(0, Operand { len, content: Content::Unknown(what) })]
}

fn mark() -> Operand {
    Operand::cases(Field::Mark, [(0, 0)])
}

/// The operands that an expression loads. None if a connection's first packet lacks the value, which makes the rule
/// fail. `is_tcp` says whether the rule has already matched TCP.
pub fn load(source: &Source, family: Family, is_tcp: bool) -> Option<Key> {
    let field = |field| Operand::field(field, family);
    let protocol_family = if family == Family::V4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 } as u8;
    let operand = match *source {
        Source::Constant(ref bytes) => Operand::constant(bytes),
        Source::Payload { base, offset, len } => {
            return Some(payload(base as i32, offset, len, family, is_tcp));
        }
        Source::Meta { key } => match key as i32 {
            libc::NFT_META_NFPROTO => Operand::constant(&[protocol_family]),
            libc::NFT_META_PROTOCOL => {
                let ether_type = if family == Family::V4 { libc::ETH_P_IP } else { libc::ETH_P_IPV6 };
                Operand::constant(&(ether_type as u16).to_be_bytes())
            }
            libc::NFT_META_PKTTYPE => Operand::constant(&[libc::PACKET_HOST]),
            libc::NFT_META_L4PROTO => field(Field::Protocol),
            libc::NFT_META_IIFNAME => field(Field::InInterface),
            libc::NFT_META_OIFNAME => field(Field::OutInterface),
            libc::NFT_META_IIF => Operand { len: 4, content: Content::InterfaceIndex(Field::InInterface) },
            libc::NFT_META_OIF => Operand { len: 4, content: Content::InterfaceIndex(Field::OutInterface) },
            libc::NFT_META_MARK => mark(),
            _ => return Some(unknown("a `meta` key that Selvedge does not know", 4)),
        },
        Source::Conntrack { key, is_reply } => {
            const SOURCE_IPV4: i32 = 19;
            const DESTINATION_IPV4: i32 = 20;
            const SOURCE_IPV6: i32 = 21;
            const DESTINATION_IPV6: i32 = 22;
            let of_connections = |bits: fn(Connection) -> u32| {
                Operand::cases(Field::Connection, Connection::all().map(|case| (case.number(), bits(case))))
            };
            // The reply tuple is the packet's own tuple reversed, because SNAT happens after filtering.
            let by_direction = |original, reply| field(if is_reply { reply } else { original });
            match (key as i32, family) {
                (libc::NFT_CT_STATE, _) => of_connections(|connection| state_bit(connection.state, 1 << 6)),
                (libc::NFT_CT_STATUS, _) => of_connections(status_bits),
                (libc::NFT_CT_DIRECTION, _) => Operand::constant(&[0]),
                (libc::NFT_CT_MARK, _) => mark(),
                (libc::NFT_CT_L3PROTOCOL, _) => Operand::constant(&[protocol_family]),
                (libc::NFT_CT_PROTOCOL, _) => field(Field::Protocol),
                (libc::NFT_CT_PROTO_SRC, _) => by_direction(Field::SourcePort, Field::Port),
                (libc::NFT_CT_PROTO_DST, _) => by_direction(Field::OriginalPort, Field::SourcePort),
                (libc::NFT_CT_SRC, _) | (SOURCE_IPV4, Family::V4) | (SOURCE_IPV6, Family::V6) => {
                    by_direction(Field::Source, Field::Destination)
                }
                (libc::NFT_CT_DST, _) | (DESTINATION_IPV4, Family::V4) | (DESTINATION_IPV6, Family::V6) => {
                    by_direction(Field::OriginalDestination, Field::Source)
                }
                // Only a related connection has a helper.
                (libc::NFT_CT_HELPER | SOURCE_IPV4..=DESTINATION_IPV6, _) => return None,
                _ => return Some(unknown("a `ct` key that Selvedge does not know", 4)),
            }
        }
        Source::Fib { result, flags } => {
            const ADDRESS_TYPE: u32 = 3;
            const OF_SOURCE: u32 = 1;
            const OF_DESTINATION: u32 = 2;
            const INTERFACES: u32 = 8 | 16;
            const PRESENCE: u32 = 32;
            let (unicast, local) = (u32::from(libc::RTN_UNICAST), u32::from(libc::RTN_LOCAL));
            match (result == ADDRESS_TYPE, flags & (OF_SOURCE | OF_DESTINATION)) {
                (true, OF_SOURCE) => Operand::constant(&unicast.to_ne_bytes()),
                (true, _) if flags & INTERFACES == 0 => {
                    Operand::cases(Field::IsLocal, [(0, unicast), (1, local)])
                }
                // The client's address is assumed not to be spoofed, so there is a route back to it.
                (false, OF_SOURCE) if flags & PRESENCE != 0 => Operand::constant(&[1, 0, 0, 0]),
                (false, OF_SOURCE) if flags & INTERFACES != 0 => Operand::constant(&[u8::MAX; 4]),
                _ => return Some(unknown("a route lookup", 4)),
            }
        }
        Source::ExtensionHeader { is_ipv6: true, tests_presence: true, .. } => Operand::constant(&[0]),
        Source::ExtensionHeader { is_ipv6: true, .. } => return None,
        Source::ExtensionHeader { len, .. } => return Some(unknown("an IP or TCP option", len)),
    };
    Some(vec![(0, operand)])
}

/// Splits a payload load into operands, because `nft` merges the loads of adjacent header fields.
fn payload(base: i32, start: usize, len: usize, family: Family, is_tcp: bool) -> Key {
    const DO_NOT_FRAGMENT: [u8; 2] = [0x40, 0];
    let (network, transport) = (libc::NFT_PAYLOAD_NETWORK_HEADER, libc::NFT_PAYLOAD_TRANSPORT_HEADER);
    let mut key = Vec::new();
    let mut offset = 0;
    while offset < len {
        let field = |field| Operand::field(field, family);
        let operand = match (family, start + offset) {
            (Family::V4, 6) if base == network => Operand::constant(&DO_NOT_FRAGMENT),
            (Family::V4, 9) | (Family::V6, 6) if base == network => field(Field::Protocol),
            (Family::V4, 12) | (Family::V6, 8) if base == network => field(Field::Source),
            (Family::V4, 16) | (Family::V6, 24) if base == network => field(Field::Destination),
            (_, 0) if base == transport => field(Field::SourcePort),
            (_, 2) if base == transport => field(Field::Port),
            (_, 13) if base == transport && is_tcp => Operand::constant(&[SYN]),
            _ => Operand {
                len,
                content: Content::Unknown("other bytes of a packet than its addresses and ports"),
            },
        };
        let operand = operand.truncated(len - offset);
        offset += operand.len;
        key.push((offset - operand.len, operand));
    }
    key
}
