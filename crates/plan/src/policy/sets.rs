//! The sets of peers that rules look up: how each is defined, and which addresses it has.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
    sync::Arc,
};

use selvedge_model::{
    NetworkName, Protocol, Subnet,
    policy::{NamedPort, Peer, PolicyState, Ports},
};

use crate::content_id;

/// The same for sets with the same definition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetId {
    pub kind: SetKind,
    pub number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SetKind {
    Addresses,
    /// Addresses, each with a protocol and a port.
    NamedPorts,
    Ranges,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AddressSet {
    Addresses(HashSet<IpAddr>),
    /// No list is empty.
    NamedPorts(HashMap<IpAddr, Vec<Member>>),
    /// Sorted, and no two overlap or touch. They never change.
    Ranges(Arc<[RangeInclusive<IpAddr>]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub address: IpAddr,
    /// Only in a set of named ports.
    pub port: Option<(Protocol, u16)>,
}

impl AddressSet {
    pub fn members(&self) -> Box<dyn Iterator<Item = Member> + '_> {
        match self {
            Self::Addresses(all) => Box::new(all.iter().map(|&address| Member { address, port: None })),
            Self::NamedPorts(all) => Box::new(all.values().flatten().copied()),
            Self::Ranges(_) => Box::new(std::iter::empty()),
        }
    }

    pub fn ranges(&self) -> &[RangeInclusive<IpAddr>] {
        if let Self::Ranges(ranges) = self { ranges } else { &[] }
    }

    pub(super) fn size(&self) -> usize {
        match self {
            Self::Addresses(all) => all.len(),
            Self::NamedPorts(all) => all.len(),
            Self::Ranges(all) => all.len(),
        }
    }

    pub(super) fn contains(&self, address: IpAddr, port: Option<(Protocol, u16)>) -> bool {
        match self {
            Self::Addresses(all) => all.contains(&address),
            Self::NamedPorts(all) => {
                all.get(&address).is_some_and(|own| own.contains(&Member { address, port }))
            }
            Self::Ranges(all) => {
                let after = all.partition_point(|range| *range.start() <= address);
                all[..after].last().is_some_and(|range| range.contains(&address))
            }
        }
    }

    pub(super) fn members_at(&self, address: IpAddr) -> Vec<Member> {
        match self {
            Self::Addresses(all) => {
                Vec::from_iter(all.contains(&address).then_some(Member { address, port: None }))
            }
            Self::NamedPorts(all) => all.get(&address).cloned().unwrap_or_default(),
            Self::Ranges(_) => Vec::new(),
        }
    }

    pub(super) fn replace(&mut self, address: IpAddr, members: Vec<Member>) {
        match self {
            Self::Addresses(all) if members.is_empty() => _ = all.remove(&address),
            Self::Addresses(all) => _ = all.insert(address),
            Self::NamedPorts(all) if members.is_empty() => _ = all.remove(&address),
            Self::NamedPorts(all) => _ = all.insert(address, members),
            Self::Ranges(_) => {}
        }
    }
}

#[derive(Clone, Debug, Hash)]
pub(super) enum Definition {
    /// The endpoints that match any of these peers, none of which is a block. Sorted.
    Endpoints(Vec<Peer>),
    /// The endpoints for which every selector can be decided.
    Identified,
    /// The workloads on a network.
    Network(NetworkName),
    /// The workloads' ports that match any of these clauses.
    NamedPorts(Vec<Arc<NamedPortClause>>),
    Ranges(Arc<[RangeInclusive<IpAddr>]>),
}

/// The named ports of an egress rule, which each destination resolves for itself.
#[derive(Debug, Hash)]
pub(super) struct NamedPortClause {
    pub peers: Option<Vec<Peer>>,
    pub ports: Vec<Ports>,
}

pub(super) fn has_name(port: &NamedPort, wanted: &Ports) -> bool {
    matches!(wanted, Ports::Named(protocol, name)
        if *name == port.name && protocol.is_none_or(|protocol| protocol == port.protocol))
}

impl Definition {
    pub fn id(&self) -> SetId {
        let kind = match self {
            Self::Endpoints(_) | Self::Identified | Self::Network(_) => SetKind::Addresses,
            Self::NamedPorts(_) => SetKind::NamedPorts,
            Self::Ranges(_) => SetKind::Ranges,
        };
        SetId { kind, number: content_id(self) }
    }

    /// The number of selectors, clauses or ranges.
    pub fn parts(&self) -> usize {
        match self {
            Self::Endpoints(peers) => peers.len(),
            Self::Identified | Self::Network(_) => 1,
            Self::NamedPorts(clauses) => clauses.len(),
            Self::Ranges(ranges) => ranges.len(),
        }
    }

    /// The union of definitions of one kind.
    pub fn union<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        let (mut peers, mut clauses, mut ranges) = (Vec::new(), Vec::new(), Vec::new());
        for definition in all {
            match definition {
                Self::Endpoints(more) => peers.extend_from_slice(more),
                Self::NamedPorts(more) => clauses.extend_from_slice(more),
                Self::Ranges(more) => ranges.extend_from_slice(more),
                Self::Identified | Self::Network(_) => unreachable!("no rule has such a peer"),
            }
        }
        if !clauses.is_empty() {
            Self::NamedPorts(clauses)
        } else if !ranges.is_empty() {
            Self::of_ranges(ranges)
        } else {
            peers.sort();
            peers.dedup();
            Self::Endpoints(peers)
        }
    }

    /// The addresses in the blocks among `peers`.
    pub fn of_blocks(peers: &[Peer]) -> Self {
        let mut ranges = Vec::new();
        for peer in peers {
            if let Peer::Block { range, except } = peer {
                ranges.extend(subtract(*range, except));
            }
        }
        Self::of_ranges(ranges)
    }

    fn of_ranges(mut ranges: Vec<RangeInclusive<IpAddr>>) -> Self {
        ranges.sort_by_key(|range| *range.start());
        ranges.dedup_by(|next, last| {
            let touches = next.start() <= last.end() || step(*last.end(), 1) == Some(*next.start());
            if touches {
                *last = *last.start()..=*last.end().max(next.end());
            }
            touches
        });
        Self::Ranges(ranges.into())
    }

    pub fn evaluate(&self, state: &PolicyState) -> AddressSet {
        let mut set = match self {
            Self::Ranges(ranges) => return AddressSet::Ranges(ranges.clone()),
            Self::NamedPorts(_) => AddressSet::NamedPorts(HashMap::new()),
            Self::Endpoints(_) | Self::Identified | Self::Network(_) => AddressSet::Addresses(HashSet::new()),
        };
        // Workload selectors and named networks have an index. Anything else takes a pass over all endpoints.
        if let Self::Endpoints(peers) = self
            && let Some(selectors) = (peers.iter())
                .map(|peer| if let Peer::Workloads(selector) = peer { Some(selector) } else { None })
                .collect::<Option<Vec<_>>>()
        {
            return AddressSet::Addresses(
                selectors.into_iter().flat_map(|selector| state.select(selector)).collect(),
            );
        }
        let candidates = match self {
            Self::Network(name) if !name.is_default() => Vec::from_iter(state.addresses_on(name)),
            _ => state.addresses().collect(),
        };
        for address in candidates {
            set.replace(address, self.members_at(state, address));
        }
        set
    }

    /// Sorted.
    pub fn members_at(&self, state: &PolicyState, address: IpAddr) -> Vec<Member> {
        let Some((_, endpoint)) = state.owner(address) else { return Vec::new() };
        let identity = &endpoint.identity;
        let is_among = |peers: &[Peer]| peers.iter().any(|peer| state.is_peer(peer, address, Some(identity)));
        let is_member = match self {
            Self::Endpoints(peers) => is_among(peers),
            Self::Identified => state.is_known(identity),
            Self::Network(name) => !identity.is_node() && endpoint.networks.contains(name),
            Self::Ranges(_) => false,
            Self::NamedPorts(clauses) => {
                let ports = identity.named_ports().iter().filter(|port| {
                    clauses.iter().any(|clause| {
                        let NamedPortClause { peers, ports } = &**clause;
                        ports.iter().any(|wanted| has_name(port, wanted))
                            && peers.as_deref().is_none_or(is_among)
                    })
                });
                let mut members = Vec::from_iter(
                    ports.map(|port| Member { address, port: Some((port.protocol, port.number)) }),
                );
                members.sort();
                members.dedup();
                return members;
            }
        };
        Vec::from_iter(is_member.then_some(Member { address, port: None }))
    }
}

/// The addresses of `range` that are in none of `except`.
fn subtract(range: Subnet, except: &[Subnet]) -> Vec<RangeInclusive<IpAddr>> {
    let last = range.net().broadcast();
    let mut holes =
        Vec::from_iter(except.iter().filter(|hole| hole.family() == range.family()).map(|hole| hole.net()));
    holes.sort();
    let (mut ranges, mut first) = (Vec::new(), range.net().network());
    for hole in holes {
        ranges.extend(step(hole.network(), -1).map(|before| first..=before.min(last)));
        let Some(after) = step(hole.broadcast(), 1) else { return without_empty(ranges) };
        first = first.max(after);
    }
    ranges.push(first..=last);
    without_empty(ranges)
}

fn without_empty(mut ranges: Vec<RangeInclusive<IpAddr>>) -> Vec<RangeInclusive<IpAddr>> {
    ranges.retain(|range| !range.is_empty());
    ranges
}

/// A neighbouring address. None beyond the ends of the family.
fn step(address: IpAddr, by: i8) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits().checked_add_signed(by.into())?).into(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits().checked_add_signed(by.into())?).into(),
    })
}
