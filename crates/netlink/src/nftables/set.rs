//! Sets, maps and their elements.

use std::{
    borrow::Cow,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use ipnet::IpNet;

use super::{Ip, Verdict, milliseconds};
use crate::{
    attribute::{self, Attributes, Writer, array},
    route::Mac,
};

pub(super) const LIST_SET: u16 = 2;
pub(super) const LIST_ELEMENTS: u16 = 3;
/// Within a key or a value: plain bytes, as opposed to a verdict.
pub(super) const DATA_VALUE: u16 = 1;

/// One field of a key or of a value. The kernel only needs its size; the rest is for `nft list`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Address(Ip),
    Protocol,
    Port,
    /// What [`Field::Random`](super::Field::Random) yields.
    Number,
    Mac,
    /// A conntrack zone.
    Zone,
}

impl Type {
    pub(super) fn len(self) -> u32 {
        match self {
            Self::Address(Ip::V4) | Self::Number => 4,
            Self::Address(Ip::V6) => 16,
            Self::Protocol => 1,
            Self::Port | Self::Zone => 2,
            Self::Mac => 6,
        }
    }

    /// The type's number in nft's list of data types.
    fn id(self) -> u32 {
        match self {
            Self::Number | Self::Zone => 4,
            Self::Mac => 9,
            Self::Address(Ip::V4) => 7,
            Self::Address(Ip::V6) => 8,
            Self::Protocol => 12,
            Self::Port => 13,
        }
    }

    /// An expression of this type, as nft records it for `typeof`: its kind, then its parameters.
    fn example(self, in_key: bool) -> (u32, Vec<u32>) {
        const PAYLOAD: u32 = 7;
        const META: u32 = 9;
        const CT: u32 = 12;
        const NUMGEN: u32 = 23;
        match self {
            Self::Address(Ip::V4) => (PAYLOAD, vec![12, 12]), // ip daddr
            Self::Address(Ip::V6) => (PAYLOAD, vec![13, 9]),  // ip6 daddr
            Self::Protocol => (META, vec![16]),               // meta l4proto
            Self::Port if in_key => (PAYLOAD, vec![11, 2]),   // th dport
            Self::Port => (PAYLOAD, vec![8, 2]), // tcp dport: nft 1.0.6 cannot read back `th dport` here
            Self::Number => (NUMGEN, vec![1, 1, 0]), // numgen random mod 1
            Self::Mac => (PAYLOAD, vec![17, 2]), // ether saddr
            Self::Zone => (CT, vec![17, u32::MAX]), // ct zone
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SetKind {
    /// A set of plain keys.
    Plain,
    /// A set of [intervals](Element::interval) of one field, which must not overlap.
    Intervals,
    /// A set of keys that expire.
    Expiring,
    /// A set that rules fill, and whose keys expire.
    Dynamic,
    /// Like `Dynamic`, but it belongs to one rule and is added with it. `nft list ruleset` leaves out its elements.
    Meter,
    Map(Vec<Type>),
    /// A map that rules fill, and whose elements expire.
    DynamicMap(Vec<Type>),
    VerdictMap,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Set {
    pub name: String,
    pub key: Vec<Type>,
    pub kind: SetKind,
    /// A hard limit that cannot be raised later. With a size, the kernel allocates the hash table once.
    pub size: Option<u32>,
}

impl Set {
    pub(super) fn write(&self, w: &mut Writer, id: u32) {
        const NAME: u16 = 2;
        const FLAGS: u16 = 3;
        const KEY_TYPE: u16 = 4;
        const DATA_TYPE: u16 = 6;
        const DESCRIPTION: u16 = 9;
        const ID: u16 = 10;
        const USERDATA: u16 = 13;

        // The length is the attribute after the type.
        let describe = |w: &mut Writer, attribute, types: &[Type]| {
            w.be32(attribute, types.iter().fold(0, |id, field| id << 6 | field.id()));
            let padded = types.iter().map(|field| field.len().next_multiple_of(4)).sum();
            w.be32(attribute + 1, if let [only] = types { only.len() } else { padded });
        };
        let (flags, value) = match &self.kind {
            SetKind::Plain => (0, None),
            SetKind::Expiring => (libc::NFT_SET_TIMEOUT, None),
            SetKind::Dynamic => (libc::NFT_SET_EVAL | libc::NFT_SET_TIMEOUT, None),
            SetKind::Meter => (libc::NFT_SET_ANONYMOUS | libc::NFT_SET_EVAL | libc::NFT_SET_TIMEOUT, None),
            SetKind::Intervals => (libc::NFT_SET_INTERVAL, None),
            SetKind::Map(value) => (libc::NFT_SET_MAP, Some(value)),
            SetKind::DynamicMap(value) => {
                (libc::NFT_SET_MAP | libc::NFT_SET_EVAL | libc::NFT_SET_TIMEOUT, Some(value))
            }
            SetKind::VerdictMap => (libc::NFT_SET_MAP, None),
        };
        w.string(NAME, &self.name);
        w.be32(ID, id);
        w.be32(FLAGS, flags as u32);
        describe(w, KEY_TYPE, &self.key);
        if let Some(value) = value {
            describe(w, DATA_TYPE, value);
        } else if self.kind == SetKind::VerdictMap {
            w.be32(DATA_TYPE, libc::NFT_DATA_VERDICT);
        }
        if let Some(size) = self.size {
            w.nested(DESCRIPTION, |w| w.be32(1, size));
        }
        // nft has no name for the type of a plain number, so it needs a `typeof` expression to print a set that it can
        // read back.
        if let Some(value) =
            value.filter(|value| self.key.contains(&Type::Number) || value.contains(&Type::Zone))
        {
            const VALUE_IN_HOST_ORDER: [u8; 4] = 1u32.to_ne_bytes();
            let order = if value.contains(&Type::Zone) { note(1, &VALUE_IN_HOST_ORDER) } else { Vec::new() };
            w.raw(
                USERDATA,
                &[order, note(3, &type_of(&self.key, true)), note(4, &type_of(value, false))].concat(),
            );
        }
    }
}

/// One entry of nft's user data on a set, in the encoding that nft has read since 1.0.2.
fn note(kind: usize, value: &[u8]) -> Vec<u8> {
    [&[kind as u8, value.len() as u8], value].concat()
}

fn type_of(types: &[Type], in_key: bool) -> Vec<u8> {
    const CONCAT: u32 = 13;
    fn list(items: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
        items.enumerate().flat_map(|(index, item)| note(index, &item)).collect()
    }
    let expression = |kind: u32, body: Vec<u8>| list([kind.to_ne_bytes().into(), body].into_iter());
    let mut fields = types.iter().map(|field| {
        let (kind, parameters) = field.example(in_key);
        expression(kind, list(parameters.iter().map(|number| number.to_ne_bytes().into())))
    });
    if types.len() == 1 { fields.next().unwrap_or_default() } else { expression(CONCAT, list(fields)) }
}

/// A key or a value: fields in a row, each padded to four bytes unless it is the only one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Data {
    bytes: [u8; 48],
    len: u8,
}

impl Default for Data {
    fn default() -> Self {
        Self { bytes: [0; 48], len: 0 }
    }
}

impl Data {
    pub fn address(self, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.push(&address.octets()),
            IpAddr::V6(address) => self.push(&address.octets()),
        }
    }

    pub fn protocol(self, protocol: u8) -> Self {
        self.push(&[protocol])
    }

    pub fn port(self, port: u16) -> Self {
        self.push(&port.to_be_bytes())
    }

    /// An address, then a port.
    pub fn socket(self, socket: SocketAddr) -> Self {
        self.address(socket.ip()).port(socket.port())
    }

    pub fn number(self, number: u32) -> Self {
        self.push(&number.to_ne_bytes())
    }

    pub fn only_mac(mac: Mac) -> Self {
        Self::only(&mac.0)
    }

    pub fn only_port(port: u16) -> Self {
        Self::only(&port.to_be_bytes())
    }

    pub fn only_zone(zone: u16) -> Self {
        Self::only(&zone.to_ne_bytes())
    }

    /// Removes the first field, and returns it as an address.
    pub fn take_address(&mut self, ip: Ip) -> Option<IpAddr> {
        attribute::address(self.take(Type::Address(ip))?.bytes())
    }

    pub fn take_protocol(&mut self) -> Option<u8> {
        self.take(Type::Protocol)?.bytes().first().copied()
    }

    pub fn take_port(&mut self) -> Option<u16> {
        array(self.take(Type::Port)?.bytes(), 0).map(u16::from_be_bytes)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    /// The next value, taken as a big-endian number. None after the maximum.
    fn successor(mut self) -> Option<Self> {
        let carry_ends = self.bytes().iter().rposition(|&byte| byte != u8::MAX)?;
        self.bytes[carry_ends] += 1;
        self.bytes[carry_ends + 1..].fill(0);
        Some(self)
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        (bytes.len() <= Self::default().bytes.len()).then(|| Self::only(bytes))
    }

    fn only(field: &[u8]) -> Self {
        Self { len: field.len() as u8, ..Self::default().push(field) }
    }

    fn push(mut self, field: &[u8]) -> Self {
        self.bytes[self.len.into()..][..field.len()].copy_from_slice(field);
        self.len += field.len().next_multiple_of(4) as u8;
        self
    }

    fn take(&mut self, field: Type) -> Option<Self> {
        let (first, rest) = self.bytes().split_at_checked(field.len().next_multiple_of(4) as usize)?;
        let first = Self::read(first);
        *self = Self::read(rest)?;
        first
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    None,
    Data(Data),
    Verdict(Verdict),
    /// The first key after an interval.
    Before(Data),
    /// Marks the key as the first after an interval. This is how the kernel holds [`Before`](Self::Before).
    End,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Element {
    pub key: Data,
    pub value: Value,
    pub timeout: Option<Duration>,
}

const KEY: u16 = 1;
const DATA: u16 = 2;
const FLAGS: u16 = 3;
const INTERVAL_END: u32 = 1;
const TIMEOUT: u16 = 4;
const EXPIRATION: u16 = 5;
const EXPRESSION: u16 = 7;

/// An element of a set that counts packets.
pub struct Counter<'a> {
    /// Its fields, each padded to four bytes.
    pub key: &'a [u8],
    pub packets: u64,
    pub expires_in: Duration,
}

impl<'a> Counter<'a> {
    pub(super) fn read(element: Attributes<'a>) -> Option<Self> {
        Some(Self {
            key: element.nested(KEY)?.raw(DATA_VALUE)?,
            packets: super::packets_counted(element.nested(EXPRESSION)?)?,
            expires_in: Duration::from_millis(element.be64(EXPIRATION).unwrap_or(0)),
        })
    }
}

impl Element {
    pub fn new(key: Data, value: Value) -> Self {
        Self { key, value, timeout: None }
    }

    pub fn interval(range: IpNet) -> Self {
        let [first, last] = [range.network(), range.broadcast()].map(|end| Data::default().address(end));
        Self::between(first, last)
    }

    /// The inclusive interval between two addresses or ports.
    pub fn between(first: Data, last: Data) -> Self {
        Self::new(first, last.successor().map_or(Value::None, Value::Before))
    }

    /// The elements that the kernel stores for this one: the element itself, or both ends of an interval.
    pub fn stored(&self) -> impl Iterator<Item = Cow<'_, Self>> {
        let Value::Before(after) = self.value else {
            return [Some(Cow::Borrowed(self)), None].into_iter().flatten();
        };
        let ends = [Self::new(self.key, Value::None), Self::new(after, Value::End)];
        ends.map(|end| Some(Cow::Owned(end))).into_iter().flatten()
    }

    /// An upper bound on the bytes that the element adds to a batch.
    pub fn size(&self) -> usize {
        let value = match &self.value {
            Value::None => 0,
            Value::End => 8,
            Value::Before(after) => 20 + after.bytes().len(),
            Value::Data(data) => 8 + data.bytes().len(),
            Value::Verdict(Verdict::Goto(chain) | Verdict::Jump(chain)) => 24 + chain.len(),
            Value::Verdict(_) => 16,
        };
        12 + self.key.bytes().len() + value + self.timeout.map_or(0, |_| 12)
    }

    pub(super) fn write_key(&self, w: &mut Writer) {
        w.nested(KEY, |w| w.raw(DATA_VALUE, self.key.bytes()));
        if self.value == Value::End {
            w.be32(FLAGS, INTERVAL_END);
        }
    }

    pub(super) fn write(&self, w: &mut Writer) {
        self.write_key(w);
        match &self.value {
            Value::Data(data) => w.nested(DATA, |w| w.raw(DATA_VALUE, data.bytes())),
            Value::Verdict(verdict) => w.nested(DATA, |w| verdict.write(w)),
            _ => {}
        }
        if let Some(timeout) = self.timeout {
            // The kernel takes a timeout of 0 to mean that the element never expires.
            w.be64(TIMEOUT, milliseconds(timeout).max(1));
        }
    }

    pub(super) fn read(element: Attributes<'_>) -> Option<Self> {
        let data = |kind| Data::read(element.nested(kind)?.raw(DATA_VALUE)?);
        let value = (data(DATA).map(Value::Data))
            .or_else(|| Verdict::read(element.nested(DATA)?).map(Value::Verdict))
            .or_else(|| (element.be32(FLAGS)? & INTERVAL_END != 0).then_some(Value::End));
        let timeout = element.be64(EXPIRATION).map(Duration::from_millis);
        Some(Self { key: data(KEY)?, value: value.unwrap_or(Value::None), timeout })
    }
}
