//! Combines two declarations of one service so that the stricter one applies, both to source ranges and to the
//! addresses at which ports are published.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
};

use ipnet::IpNet;

use crate::{
    Family, Network, PortMapping, PortRange, Protocol, Published, ServiceSpec, Subnet, limits, unspecified,
};

/// Where a port is published. None is every address, and an unspecified address is every one of its family.
type Binding = Option<IpAddr>;

/// The most addresses that a port published at all addresses is narrowed to.
const MAX_BINDINGS: usize = 64;

impl ServiceSpec {
    /// A declaration that publishes nothing itself, and limits the ports that other declarations publish to these
    /// clients.
    pub fn only_restricting(source_ranges: Vec<Subnet>) -> Self {
        Self { source_ranges: Some(source_ranges), ..Self::default() }
    }

    pub fn is_only_restricting(&self) -> bool {
        self.ports.is_empty()
    }

    /// This service, limited to the addresses and clients that `other` also allows. The result equals `self` if `other`
    /// is no stricter.
    ///
    /// A port stays published at the addresses at which `other` publishes the same port or, if `other` has no such
    /// port, the same target port. If the two are too large to compare, the published ports allow no client.
    pub fn restricted_by(&self, other: &Self, network: &Network) -> Self {
        let is_too_large = |spec: &Self| spec.usage(network).frontends > limits::FRONTENDS_PER_DECLARATION;
        let closed = || self.restricted_by(&Self::only_restricting(Vec::new()), network);
        let mut restricted = self.clone();
        if !other.is_only_restricting() && other.ports != self.ports {
            if is_too_large(other) {
                return closed();
            }
            restricted.ports = narrow_ports(&self.ports, &other.ports, network);
            if restricted.ports != self.ports && is_too_large(&restricted) {
                return closed();
            }
        }
        if restricted.publishes() {
            restricted.source_ranges = match (&self.source_ranges, &other.source_ranges) {
                (Some(own), Some(others)) => Some(common_ranges(own, others)),
                (own, others) => own.as_ref().or(others.as_ref()).cloned(),
            };
        } else if self.publishes() {
            restricted.source_ranges = None;
        }
        restricted
    }
}

/// The addresses that are in both lists. If `own` lies within `others`, it is returned as it was written.
pub fn common_ranges(own: &[Subnet], others: &[Subnet]) -> Vec<Subnet> {
    // Each list is sorted and has no overlaps. Any two ranges are either nested or disjoint.
    let [left, right] =
        [own, others].map(|ranges| IpNet::aggregate(&ranges.iter().map(|range| range.net()).collect()));
    let mut common = Vec::new();
    let mut left_index = 0;
    let mut right_index = 0;
    while let (Some(a), Some(b)) = (left.get(left_index), right.get(right_index)) {
        if b.contains(a) {
            common.push(*a);
            left_index += 1;
        } else if a.contains(b) {
            common.push(*b);
            right_index += 1;
        } else if a.addr() < b.addr() {
            left_index += 1;
        } else {
            right_index += 1;
        }
    }
    if common == left { own.to_vec() } else { common.into_iter().map(Subnet::from).collect() }
}

fn narrow_ports(own: &[PortMapping], others: &[PortMapping], network: &Network) -> Vec<PortMapping> {
    let mut by_published = HashMap::<_, BTreeSet<Binding>>::new();
    let mut by_target = by_published.clone();
    for (binding, protocol, published, target) in published_ports(others) {
        by_published.entry((protocol, published)).or_default().insert(binding);
        by_target.entry((protocol, target)).or_default().insert(binding);
    }
    // A narrowed port must not repeat one that the service already has at that address.
    let existing: HashSet<_> = published_ports(own)
        .map(|(binding, protocol, published, _)| (binding, protocol, published))
        .collect();

    let mut narrowed = Vec::new();
    for &mapping in own {
        let Some(Published { address: own_binding, .. }) = mapping.published else {
            narrowed.push(mapping);
            continue;
        };
        let protocol = mapping.protocol;
        let bindings_of = |published: u16, target: u16| -> Vec<Binding> {
            let Some(allowed) =
                by_published.get(&(protocol, published)).or(by_target.get(&(protocol, target)))
            else {
                return Vec::new();
            };
            if covering(own_binding).iter().any(|binding| allowed.contains(binding)) {
                return vec![own_binding];
            }
            let is_usable = |&binding: &Binding| {
                covering(binding).contains(&own_binding)
                    && !existing.contains(&(binding, protocol, published))
                    && binding.is_none_or(|address| network.check_published_at(address).is_ok())
            };
            allowed.iter().copied().take(MAX_BINDINGS).filter(is_usable).collect()
        };
        let ports: Vec<_> = mapping
            .pairs()
            .map(|(published, target)| (published, target, bindings_of(published, target)))
            .collect();
        for run in ports.chunk_by(|(.., a), (.., b)| a == b) {
            let ((first, first_target, bindings), (last, last_target, _)) = (&run[0], &run[run.len() - 1]);
            let ports = PortRange::new(*first, *last);
            let target = PortRange::new(*first_target, *last_target);
            if bindings.is_empty() {
                narrowed.push(PortMapping { published: None, target, protocol });
            }
            for &address in bindings {
                narrowed.push(PortMapping {
                    published: Some(Published { address, ports }),
                    target,
                    protocol,
                });
            }
        }
    }
    narrowed
}

/// Each published port with its target port.
fn published_ports(mappings: &[PortMapping]) -> impl Iterator<Item = (Binding, Protocol, u16, u16)> {
    mappings.iter().flat_map(|mapping| {
        let binding = mapping.published.and_then(|published| published.address);
        mapping.pairs().map(move |(published, target)| (binding, mapping.protocol, published, target))
    })
}

/// The bindings that include every address of this one.
fn covering(binding: Binding) -> [Binding; 3] {
    [binding, binding.map(|address| unspecified(Family::of(address))), None]
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*, sample::select};

    use super::*;
    use crate::{Capabilities, Vxlan};

    fn network() -> Network {
        let ranges = |texts: [&str; 2]| texts.map(|text| text.parse().unwrap()).into();
        Network {
            workloads: ranges(["10.32.0.0/12", "fd00:1::/48"]),
            services: ranges(["10.48.0.0/16", "fd00:2::/108"]),
            vxlan: Vxlan::default(),
            capabilities: Capabilities::default(),
        }
    }

    /// `PORTS`, or `PORTS from RANGES`.
    fn spec(text: &str) -> ServiceSpec {
        let (ports, ranges) =
            text.split_once("from").map_or((text, None), |(ports, rest)| (ports, Some(rest)));
        ServiceSpec {
            ports: ports.split_whitespace().map(|port| port.parse().unwrap()).collect(),
            source_ranges: ranges
                .map(|list| list.split_whitespace().map(|range| range.parse().unwrap()).collect()),
            ..Default::default()
        }
    }

    #[test]
    fn the_stricter_holds() {
        for (own, other, expected) in [
            ("8080:80", "8080:80 from 192.0.2.0/24", "8080:80 from 192.0.2.0/24"),
            (
                "8080:80 from 10.0.0.0/8 ::/0",
                "8080:80 from 10.1.0.0/16 192.0.2.0/24",
                "8080:80 from 10.1.0.0/16",
            ),
            (
                "8080:80 from 10.2.0.0/16 10.1.0.0/16",
                "8080:80 from 10.0.0.0/8",
                "8080:80 from 10.2.0.0/16 10.1.0.0/16",
            ),
            ("8080:80", "from", "8080:80 from"),
            ("8080:80", "8081:80", "8080:80"),
            ("8080:80", "127.0.0.1:8080:8000", "127.0.0.1:8080:80"),
            ("8080:80", "127.0.0.1:9090:80", "127.0.0.1:8080:80"),
            ("8080:80", "0.0.0.0:8080:80", "0.0.0.0:8080:80"),
            ("192.0.2.1:8080:80", "192.0.2.2:8080:80", "80"),
            ("8080:80 from 10.0.0.0/8", "80", "80"),
            ("8080:80 9000:90", "8080:80", "8080:80 90"),
            ("9000-9009:80-89", "127.0.0.1:9000-9004:80-84", "127.0.0.1:9000-9004:80-84 85-89"),
            ("8080:80", "[::1]:8080:80", "80"),
            ("8080:80", "1-65535:1-65535 53:53/udp", "8080:80 from"),
        ] {
            assert_eq!(
                spec(own).restricted_by(&spec(other), &network()),
                spec(expected),
                "{own} and {other}"
            );
        }
    }

    fn any_spec() -> impl Strategy<Value = ServiceSpec> {
        let address =
            select(&["", "", "0.0.0.0:", "[::]:", "192.0.2.1:", "127.0.0.1:", "[2001:db8::1]:"][..]);
        let ports = select(&["1:80", "2:80", "1:81", "1-3:80", "2-4:80-82"][..]);
        let mapping =
            (address, ports).prop_map(|(address, ports)| format!("{address}{ports}").parse().unwrap());
        let range =
            select(&["0.0.0.0/0", "10.0.0.0/8", "10.0.0.0/9", "10.128.0.0/9", "192.0.2.7", "::/0"][..]);
        let ranges = option::of(vec(range.prop_map(|range| range.parse().unwrap()), 0..3));
        (vec(mapping, 1..4), ranges)
            .prop_map(|(ports, source_ranges)| ServiceSpec { ports, source_ranges, ..Default::default() })
            .prop_filter("it must be valid", |spec| spec.check(&network()).is_ok())
    }

    /// Whether `client` may connect to `address` at any published and target port that `is_port` accepts.
    fn is_open(
        spec: &ServiceSpec,
        client: IpAddr,
        address: IpAddr,
        is_port: impl Fn(u16, u16) -> bool,
    ) -> bool {
        spec.source_ranges.as_ref().is_none_or(|ranges| ranges.iter().any(|range| range.contains(client)))
            && spec.published(&[Family::of(address)]).any(|(_, frontend, target)| {
                (frontend.is_any_address() || frontend.address == address) && is_port(frontend.port, target)
            })
    }

    proptest! {
        #[test]
        fn the_result_is_valid_stable_and_open_only_where_both_are(own in any_spec(), other in any_spec()) {
            let both = own.restricted_by(&other, &network());
            prop_assert_eq!(both.check(&network()), Ok(()));
            prop_assert_eq!(&both.restricted_by(&other, &network()), &both);
            let addresses = ["10.1.0.1", "10.200.0.1", "192.0.2.1", "192.0.2.7", "127.0.0.1", "2001:db8::1", "2001:db8::2"]
                .map(|address| address.parse::<IpAddr>().unwrap());
            for (client, address) in addresses.into_iter().flat_map(|client| addresses.map(|address| (client, address))) {
                for (port, target) in (1..=4).flat_map(|port| (80..=82).map(move |target| (port, target))) {
                    if is_open(&both, client, address, |p, t| (p, t) == (port, target)) {
                        prop_assert!(is_open(&own, client, address, |p, t| (p, t) == (port, target)));
                        prop_assert!(is_open(&other, client, address, |p, t| p == port || t == target));
                    }
                }
            }
        }
    }
}
