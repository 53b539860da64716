//! Deserializes the lists of a services file, and fails as soon as the file exceeds one of the cluster's limits.
//! Without this check, a file within the size limit could use gigabytes of memory before it reaches the server.

use std::{cell::Cell, fmt, marker::PhantomData, net::IpAddr};

use selvedge_model::{AllowedPeer, FixedBackend, PortMapping, Subnet, limits};
use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

#[derive(Clone, Copy)]
pub enum Kind {
    Service,
    Address,
    Port,
    Backend,
    SourceRange,
    AllowedPeer,
}

thread_local! {
    /// How many items of each kind the file has had so far, across its documents. This is a thread-local because
    /// serde's derived code cannot pass state along.
    static COUNTS: Cell<[usize; 6]> = const { Cell::new([0; 6]) };
}

pub fn start_file() {
    COUNTS.take();
}

/// Counts one item, and fails if that exceeds the limit.
pub fn count<E: de::Error>(kind: Kind) -> Result<(), E> {
    let (limit, plural) = match kind {
        Kind::Service => (limits::SERVICES, "services"),
        Kind::Address => (2 * limits::SERVICES, "addresses"),
        Kind::Port => (limits::FRONTENDS, "ports"),
        Kind::Backend => (limits::BACKENDS, "backends"),
        Kind::SourceRange => (limits::SOURCE_RANGES, "source ranges"),
        Kind::AllowedPeer => (limits::ALLOWED_PEERS, "allowed peers"),
    };
    let mut counts = COUNTS.get();
    counts[kind as usize] += 1;
    COUNTS.set(counts);
    if counts[kind as usize] > limit {
        return Err(E::custom(format!(
            "the cluster would pass the limit of {limit} {plural}; declare fewer"
        )));
    }
    Ok(())
}

pub trait Item {
    const KIND: Kind;
}

impl Item for IpAddr {
    const KIND: Kind = Kind::Address;
}

impl Item for PortMapping {
    const KIND: Kind = Kind::Port;
}

impl Item for FixedBackend {
    const KIND: Kind = Kind::Backend;
}

impl Item for Subnet {
    const KIND: Kind = Kind::SourceRange;
}

impl Item for AllowedPeer {
    const KIND: Kind = Kind::AllowedPeer;
}

pub struct List<T> {
    pub values: Vec<T>,
    /// The line number of each value.
    pub lines: Vec<u64>,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { values: Vec::new(), lines: Vec::new() }
    }
}

impl<'de, T: Item + Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(ListVisitor(PhantomData))
    }
}

struct ListVisitor<T>(PhantomData<T>);

impl<'de, T: Item + Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
    type Value = List<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<List<T>, A::Error> {
        let mut list = List::default();
        while let Some(item) = items.next_element::<Spanned<T>>()? {
            count(T::KIND)?;
            list.lines.push(item.referenced.line());
            list.values.push(item.value);
        }
        Ok(list)
    }
}
