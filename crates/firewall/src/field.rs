//! The properties of a packet that rules match. Each is a number, so that every match is a set of intervals.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use ipnet::IpNet;
use selvedge_model::{Family, InterfaceName};

/// The variants are in the order in which a [`Diagram`](crate::diagram::Diagram) tests them. The source comes first, so
/// that all the addresses of a long list share one sub-diagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Field {
    Source,
    /// The 16 bytes of a name, padded with zeros. The names that begin with a prefix are then an interval.
    InInterface,
    OutInterface,
    Destination,
    /// The destination address before DNAT.
    OriginalDestination,
    Protocol,
    SourcePort,
    Port,
    /// The destination port before DNAT.
    OriginalPort,
    /// See [`Connection::number`].
    Connection,
    /// 1 if the destination is an address of this host, and 0 if it is another host's.
    IsLocal,
    /// The packet mark or the conntrack mark. A match only records whether it accepts 0, which means unmarked.
    Mark,
}

impl Field {
    /// The field's size in bytes.
    pub(crate) fn width(self, family: Family) -> usize {
        match self {
            Self::Source | Self::Destination | Self::OriginalDestination if family == Family::V4 => 4,
            Self::Source | Self::Destination | Self::OriginalDestination => 16,
            Self::InInterface | Self::OutInterface => 16,
            Self::SourcePort | Self::Port | Self::OriginalPort => 2,
            Self::Protocol | Self::Connection | Self::IsLocal | Self::Mark => 1,
        }
    }

    pub(crate) fn max(self, family: Family) -> u128 {
        ones(self.width(family))
    }

    pub(crate) fn is_interface(self) -> bool {
        matches!(self, Self::InInterface | Self::OutInterface)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Invalid,
    New,
    Related,
    Established,
    Untracked,
}

/// The conntrack state of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    pub state: State,
    /// Whether DNAT has been applied.
    pub is_translated: bool,
}

impl Connection {
    pub const NEW: Self = Self { state: State::New, is_translated: false };
    pub const TRANSLATED: Self = Self { state: State::New, is_translated: true };

    pub fn all() -> impl Iterator<Item = Self> {
        let tracked = [State::New, State::Related, State::Established].into_iter();
        let others = [State::Invalid, State::Untracked].map(|state| Self { state, is_translated: false });
        tracked
            .flat_map(|state| [false, true].map(|is_translated| Self { state, is_translated }))
            .chain(others)
    }

    /// This connection as a value of [`Field::Connection`].
    pub fn number(self) -> u128 {
        2 * self.state as u128 + u128::from(self.is_translated)
    }
}

/// A range of numbers that includes both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Interval {
    pub first: u128,
    pub last: u128,
}

impl Interval {
    pub fn new(first: impl Into<u128>, last: impl Into<u128>) -> Self {
        Self { first: first.into(), last: last.into() }
    }

    pub fn point(value: impl Into<u128> + Copy) -> Self {
        Self::new(value, value)
    }

    pub fn network(network: IpNet) -> Self {
        Self::new(address_number(network.network()), address_number(network.broadcast()))
    }

    pub fn interface(name: &str) -> Self {
        Self::point(interface_number(name.as_bytes()))
    }

    /// The interfaces whose names begin with `prefix`. A zero byte ends a name, and so makes the match exact.
    pub fn interfaces(prefix: &[u8]) -> Self {
        let first = interface_number(prefix);
        let open_bytes = if prefix.contains(&0) { 0 } else { 16_usize.saturating_sub(prefix.len()) };
        Self::new(first, first | ones(open_bytes))
    }

    pub(crate) fn of_name(name: &InterfaceName) -> Self {
        match name {
            InterfaceName::Exact(name) => Self::interface(name),
            InterfaceName::Prefix(prefix) => Self::interfaces(prefix.as_bytes()),
        }
    }

    /// The inverse of [`of_name`](Self::of_name). The name is taken from `first`.
    pub fn to_name(self) -> InterfaceName {
        let name = interface_name(self.first);
        if self.first == self.last { InterfaceName::Exact(name) } else { InterfaceName::Prefix(name) }
    }

    pub fn contains(self, value: u128) -> bool {
        (self.first..=self.last).contains(&value)
    }

    pub fn intersection(self, other: Self) -> Option<Self> {
        let common = Self::new(self.first.max(other.first), self.last.min(other.last));
        (common.first <= common.last).then_some(common)
    }

    pub(crate) fn middle(self) -> u128 {
        self.first.midpoint(self.last)
    }
}

/// Sorts intervals, and joins those that overlap or touch.
pub(crate) fn merged(intervals: impl IntoIterator<Item = Interval>) -> Vec<Interval> {
    let mut intervals =
        Vec::from_iter(intervals.into_iter().filter(|interval| interval.first <= interval.last));
    intervals.sort_unstable();
    intervals.dedup_by(|next, kept| {
        let touches = next.first <= kept.last.saturating_add(1);
        if touches {
            kept.last = kept.last.max(next.last);
        }
        touches
    });
    intervals
}

/// What is left of `whole` without the `holes`, which must be [`merged`].
pub(crate) fn without(whole: Interval, holes: &[Interval]) -> Vec<Interval> {
    let mut left = Vec::new();
    let mut next = Some(whole.first);
    for hole in holes.iter().filter_map(|hole| hole.intersection(whole)) {
        left.extend(
            next.filter(|&first| first < hole.first).map(|first| Interval::new(first, hole.first - 1)),
        );
        next = hole.last.checked_add(1);
    }
    left.extend(next.filter(|&first| first <= whole.last).map(|first| Interval::new(first, whole.last)));
    left
}

/// The largest number that fits in `bytes` bytes.
pub(crate) fn ones(bytes: usize) -> u128 {
    u128::MAX.unbounded_shr(8 * 16_u32.saturating_sub(bytes as u32))
}

/// Reads up to 16 bytes as a big-endian number.
pub(crate) fn number(bytes: &[u8]) -> u128 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u128::from(byte))
}

pub(crate) fn address_number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

pub(crate) fn address(number: u128, family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::from_bits(number as u32).into(),
        Family::V6 => Ipv6Addr::from_bits(number).into(),
    }
}

pub(crate) fn addresses(intervals: &[Interval], family: Family) -> Vec<RangeInclusive<IpAddr>> {
    intervals.iter().map(|range| address(range.first, family)..=address(range.last, family)).collect()
}

pub(crate) fn ports(intervals: &[Interval]) -> Vec<RangeInclusive<u16>> {
    intervals.iter().map(|range| range.first as u16..=range.last as u16).collect()
}

fn interface_number(name: &[u8]) -> u128 {
    let mut bytes = [0; 16];
    for (byte, &letter) in bytes.iter_mut().zip(name.iter().take_while(|&&letter| letter != 0)) {
        *byte = letter;
    }
    u128::from_be_bytes(bytes)
}

/// Decodes an interface name, up to the first padding byte of a name (0) or a prefix (0xff).
pub(crate) fn interface_name(number: u128) -> String {
    let bytes = number.to_be_bytes();
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0 || byte == u8::MAX).next().unwrap_or_default())
        .into()
}
