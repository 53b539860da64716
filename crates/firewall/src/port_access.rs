//! Decides whether the input firewall closes a published port, so that the operator should be warned.
//!
//! A port is closed if an ordinary client is dropped, and no rule opens that specific port to any client. Clients that
//! may reach every port, such as those on a VPN, are no sign that the operator has considered this port.

use std::net::IpAddr;

use ipnet::IpNet;
use selvedge_model::{Family, InterfaceName, Protocol};

use crate::{
    Field, InputPolicy, Interval, OwnLinks, Packet,
    diagram::Diagram,
    field::{address, address_number, merged, without},
    input::Class,
    outcome::Outcome,
};

/// The interface and addresses at which external clients reach the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entrance {
    /// The interface and the address that most clients use.
    pub interface: String,
    pub address: IpAddr,
    /// Other addresses of the host at which the port is published.
    pub other_addresses: Vec<IpAddr>,
}

/// The part of an [`InputPolicy`] that concerns the clients of a port.
#[derive(Debug)]
pub struct Clients(Vec<Group>);

/// The clients in one [`Class`].
#[derive(Debug)]
struct Group {
    /// A representative packet, with destination port 0.
    sample: Packet,
    by_port: Diagram,
    /// The number of source addresses, if the group includes ordinary clients on the main interface and address.
    ordinary_addresses: Option<u128>,
    /// Whether most ports are open to this group.
    is_trusted: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Access {
    /// If the port is closed, a packet that is dropped.
    pub closed: Option<Packet>,
    /// Whether the port counts as closed but is still open to clients that may reach most ports.
    pub has_trusted_clients: bool,
    /// A packet whose verdict depends on a rule that cannot be evaluated.
    pub uncertain: Option<Packet>,
}

impl InputPolicy {
    /// Selects the clients whose address is in `allowed` but not in `workloads`.
    pub fn clients(
        &self,
        entrance: &Entrance,
        allowed: &[IpNet],
        workloads: &[IpNet],
        own: OwnLinks,
    ) -> Clients {
        let family = Family::of(entrance.address);
        let intervals = |networks: &[IpNet]| {
            let of_family = networks.iter().filter(|network| Family::of(network.addr()) == family);
            merged(of_family.map(|&network| Interval::network(network)))
        };
        let inside = intervals(workloads);
        let outside =
            Vec::from_iter(intervals(allowed).into_iter().flat_map(|range| without(range, &inside)));
        let is_own = |name: &InterfaceName| {
            let (InterfaceName::Exact(name) | InterfaceName::Prefix(name)) = name;
            name == "lo" || name == own.overlay || name.starts_with(own.workload_prefix)
        };
        let classes = self.classes.iter().filter(|class| class.family == family);
        let classes = classes.filter(|class| !class.interfaces.name.as_ref().is_some_and(is_own));
        Clients(classes.filter_map(|class| Group::new(class, entrance, &outside)).collect())
    }
}

impl Group {
    /// None if the class contains none of the `sources`.
    fn new(class: &Class, entrance: &Entrance, sources: &[Interval]) -> Option<Self> {
        let has = |intervals: &[Interval], value| intervals.iter().any(|interval| interval.contains(value));
        let mut addresses = [&entrance.address].into_iter().chain(&entrance.other_addresses).copied();
        let destination = addresses.find(|&address| has(&class.destinations, address_number(address)))?;
        if !has(&class.source_ports, Packet::CLIENT_PORT.into()) {
            return None;
        }
        let common = Vec::from_iter(sources.iter().flat_map(|&range| {
            let from = class.sources.partition_point(|theirs| theirs.last < range.first);
            class.sources[from..].iter().map_while(move |theirs| theirs.intersection(range))
        }));
        let size = |interval: &Interval| (interval.last - interval.first).saturating_add(1);
        let widest = common.iter().copied().max_by_key(size)?;

        let is_at_entrance = class.interfaces.contains(&entrance.interface);
        let in_interface = match &class.interfaces.name {
            _ if is_at_entrance => entrance.interface.clone(),
            Some(InterfaceName::Exact(name)) => name.clone(),
            // No interface has a slash in its name, so no exception covers this one.
            Some(InterfaceName::Prefix(prefix)) => format!("{prefix}/"),
            None => "/".into(),
        };
        let open = class.by_port.edges(Field::Port, u16::MAX.into()).into_iter();
        let open_ports: u128 =
            open.filter(|(_, leaf)| !leaf.is(Outcome::DROP)).map(|(ports, _)| size(&ports)).sum();
        Some(Self {
            sample: Packet {
                source: address(widest.middle(), class.family),
                destination,
                protocol: class.protocol,
                source_port: Packet::CLIENT_PORT,
                port: 0,
                in_interface,
                out_interface: String::new(),
            },
            by_port: class.by_port.clone(),
            ordinary_addresses: (is_at_entrance && destination == entrance.address)
                .then(|| common.iter().map(size).fold(0, u128::saturating_add)),
            is_trusted: open_ports > u128::from(u16::MAX / 2),
        })
    }
}

impl Clients {
    pub fn access(&self, protocol: Protocol, port: u16) -> Access {
        let groups = || self.0.iter().filter(|group| group.sample.protocol == protocol);
        let is = |group: &Group, outcome| group.by_port.at(Field::Port, port.into()).is(outcome);
        let sample = |group: &Group| Packet { port, ..group.sample.clone() };
        let admitted = || groups().filter(|group| !is(group, Outcome::DROP));

        let ordinary = groups().filter(|group| group.ordinary_addresses.is_some());
        let closed = ordinary
            .max_by_key(|group| group.ordinary_addresses)
            .filter(|group| is(group, Outcome::DROP) && admitted().all(|other| other.is_trusted));
        let uncertain = admitted().filter(|group| !is(group, Outcome::ACCEPT));
        Access {
            closed: closed.map(sample),
            has_trusted_clients: closed.is_some() && admitted().next().is_some(),
            uncertain: uncertain.max_by_key(|group| group.ordinary_addresses).map(sample),
        }
    }
}
