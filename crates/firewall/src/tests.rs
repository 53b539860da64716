//! Compares the decision diagram with the path of each single packet, on generated rules.
//!
//! The cluster tests check that the rules are read as the kernel applies them.

use std::net::Ipv4Addr;

use proptest::{collection::vec, prelude::*, sample::select};
use selvedge_model::{Family, FlowMatch, Protocol};
use selvedge_netlink::nftables::Hook;

use crate::{input::Interfaces, outcome::Outcome, *};

const INTERFACES: [&str; 5] = ["eth", "eth0", "eth1", "eth10", "wg0"];
const CHAINS: usize = 4;
const LINKS: OwnLinks = OwnLinks { overlay: "selvedge0", workload_prefix: "slv-" };

fn table(name: &str, drops_by_default: bool, chains: Vec<Vec<Rule>>) -> Table {
    let base = Base { hook: Hook::Input, priority: 0, is_nat: false, drops_by_default };
    let chain = |(index, rules)| (format!("c{index}"), Chain { base: (index == 0).then_some(base), rules });
    let backend = Backend::Nftables { is_inet: false };
    let chains = chains.into_iter().enumerate().map(chain).collect();
    Table { backend, family: Family::V4, name: name.into(), chains }
}

fn rule(matches: impl Into<Vec<Match>>, action: Action) -> Rule {
    Rule { matches: matches.into(), action, ..Rule::default() }
}

fn interval(field: Field) -> BoxedStrategy<Interval> {
    match field {
        Field::InInterface => {
            let name = |(name, is_prefix): (&str, bool)| {
                if is_prefix { Interval::interfaces(name.as_bytes()) } else { Interval::interface(name) }
            };
            (select(&INTERFACES[..]), any::<bool>()).prop_map(name).boxed()
        }
        Field::Protocol => select(&[1_u8, 6, 17][..]).prop_map(Interval::point).boxed(),
        _ => (0..4_u8, 0..3_u8).prop_map(|(first, more)| Interval::new(first, first + more)).boxed(),
    }
}

fn any_match() -> impl Strategy<Value = Match> {
    use Field::*;
    let fields = [Source, InInterface, Destination, Protocol, SourcePort, Port, OriginalPort, Connection];
    let values = vec(select(fields.to_vec()), 1..3).prop_flat_map(|fields| {
        let row = Vec::from_iter(fields.iter().map(|&field| interval(field)));
        (vec(row, 0..4), any::<bool>()).prop_map(move |(rows, is_negated)| {
            Match::In(Values { fields: fields.clone(), rows: rows.concat().into(), is_negated, set: None })
        })
    });
    prop_oneof![20 => values, 1 => Just(Match::Never), 2 => Just(Match::Unknown("a limit".into()))]
}

/// A chain jumps only to later chains, so there are no loops.
fn chain(index: usize) -> impl Strategy<Value = Vec<Rule>> {
    let later =
        (index + 1..CHAINS).flat_map(|next| [Action::Jump, Action::Goto].map(|to| to(format!("c{next}"))));
    let actions = [Action::Accept, Action::Drop, Action::Drop, Action::Return, Action::Continue];
    let action = select(Vec::from_iter(actions.into_iter().chain(later)));
    vec((vec(any_match(), 0..3), action).prop_map(|(matches, action)| rule(matches, action)), 0..5)
}

fn any_ruleset() -> impl Strategy<Value = Ruleset> {
    let any_table = (any::<bool>(), Vec::from_iter((0..CHAINS).map(chain)));
    let any_table = any_table.prop_map(|(drops, chains)| table("generated", drops, chains));
    vec(any_table, 1..3).prop_map(|tables| Ruleset { tables, ..Ruleset::default() })
}

fn packet(interface: &str, source: u32, port: u16) -> Packet {
    Packet {
        source: Ipv4Addr::from_bits(source).into(),
        destination: Ipv4Addr::from_bits(1).into(),
        protocol: Protocol::Tcp,
        source_port: Packet::CLIENT_PORT,
        port,
        in_interface: interface.into(),
        out_interface: String::new(),
    }
}

fn any_packet() -> impl Strategy<Value = Packet> {
    let interface = select([&INTERFACES[..], &["eth2", "eth11", "other"]].concat());
    (interface, 0..7_u32, 0..7_u32, 0..7_u16, 0..7_u16, select(&Protocol::ALL[..])).prop_map(
        |(interface, source, destination, source_port, port, protocol)| Packet {
            destination: Ipv4Addr::from_bits(destination).into(),
            source_port,
            protocol,
            ..packet(interface, source, port)
        },
    )
}

fn blocks(flows: &FlowMatch, packet: &Packet) -> bool {
    let interfaces = Interfaces { name: flows.interface.clone(), except: flows.except_interfaces.clone() };
    flows.protocol == Some(packet.protocol)
        && interfaces.contains(&packet.in_interface)
        && flows.sources.iter().any(|range| range.contains(&packet.source))
        && flows.destinations.iter().any(|range| range.contains(&packet.destination))
        && flows.source_ports.iter().any(|range| range.contains(&packet.source_port))
        && flows.ports.iter().any(|range| range.contains(&packet.port))
}

proptest! {
    #[test]
    fn the_filter_blocks_exactly_the_packets_that_are_surely_dropped(ruleset in any_ruleset(), packets in vec(any_packet(), 40)) {
        let policy = InputPolicy::new(&ruleset).unwrap();
        for packet in packets {
            let paths = ruleset.input_paths(&packet, Connection::NEW);
            let is_blocked = policy.filter().blocked.iter().any(|flows| blocks(flows, &packet));
            prop_assert_eq!(is_blocked, paths.iter().any(Path::is_dropped), "{:?}", packet);
            for path in paths.iter().filter(|path| path.outcome == Outcome::ACCEPT | Outcome::DROP) {
                prop_assert!(path.unknown.is_some(), "nothing is blamed for {:?}", packet);
            }
        }
    }
}

fn from(address: u32) -> Match {
    Match::within(Field::Source, [Interval::point(address)], false)
}

fn to(port: u16) -> Match {
    Match::within(Field::Port, [Interval::point(port)], false)
}

#[test]
fn a_long_ban_list_appears_once_for_each_protocol() {
    let banned = (1..=20_000).map(|number| rule([from(number * 1000)], Action::Drop));
    let open = (1..=200).map(|port| rule([from(u32::from(port)), to(2 * port)], Action::Accept));
    let rules = banned.chain(open).chain([rule([to(443)], Action::Accept)]).collect();
    let policy =
        InputPolicy::new(&Ruleset { tables: vec![table("long", true, vec![rules])], ..Ruleset::default() })
            .unwrap();
    let blocked = &policy.filter().blocked;
    assert_eq!(blocked.iter().filter(|flows| flows.sources.len() > 1000).count(), Protocol::ALL.len());
    let is_blocked = |source, port| blocked.iter().any(|flows| blocks(flows, &packet("eth0", source, port)));
    let cases = [(7000, 443), (7001, 443), (7001, 14), (7, 14), (7, 16)];
    assert_eq!(cases.map(|(source, port)| is_blocked(source, port)), [true, false, true, false, true]);
}

#[test]
fn a_port_counts_as_closed_unless_a_rule_opens_it_to_someone() {
    let vpn = Match::within(Field::InInterface, [Interval::interface("wg0")], false);
    let rules = vec![
        rule([from(66)], Action::Drop),
        rule([vpn], Action::Accept),
        rule([to(80)], Action::Accept),
        rule([from(7), to(81)], Action::Accept),
        rule([to(82), Match::Unknown("a limit".into())], Action::Accept),
        rule([from(9)], Action::Accept),
    ];
    let policy =
        InputPolicy::new(&Ruleset { tables: vec![table("own", true, vec![rules])], ..Ruleset::default() })
            .unwrap();
    let entrance =
        Entrance { interface: "eth0".into(), address: [0, 0, 0, 1].into(), other_addresses: Vec::new() };
    let access = |allowed: &str, port| {
        let access =
            policy.clients(&entrance, &[allowed.parse().unwrap()], &[], LINKS).access(Protocol::Tcp, port);
        (access.closed.is_some(), access.uncertain.is_some())
    };
    let to_everyone = [80, 81, 82, 83].map(|port| access("0.0.0.0/0", port));
    assert_eq!(to_everyone, [(false, false), (false, false), (false, true), (true, false)]);
    assert_eq!(access("0.0.0.9/32", 83), (false, false), "its source ranges have only trusted clients");
}

#[test]
fn no_command_is_given_for_a_name_that_nft_would_parse() {
    let ruleset =
        Ruleset { tables: vec![table("a; flush ruleset\n", true, vec![Vec::new()])], ..Ruleset::default() };
    let paths = ruleset.input_paths(&packet("eth0", 1, 80), Connection::NEW);
    assert_eq!(paths[0].commands_to_open(Protocol::Tcp, 80..=80), [""; 0]);
    assert_eq!(paths[0].firewall_name(), r"chain c0 of table ip a; flush ruleset\n");
}
