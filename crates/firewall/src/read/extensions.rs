//! Translates the matches and targets of iptables, which both of its backends store as C structures.
//!
//! The offsets and flags are those of `linux/netfilter/xt_NAME.h`.

use anyhow::Result;
use selvedge_model::Family;
use selvedge_netlink::xtables::{Extension, Masked};

use super::References;
use crate::{
    Action, Connection, Field, Interval, Match, PerPacket, Rule, State, Values,
    field::{number, ones},
};

/// The flags of a TCP connection's first packet.
pub const SYN: u8 = 0x02;
/// Those of its ordinary packets: ACK, and ACK with PSH.
pub const MIDSTREAM_FLAGS: [u8; 2] = [0x10, 0x18];

/// Targets after which a packet goes on to the next rule.
const NON_TERMINAL: [&str; 22] = [
    "AUDIT",
    "CHECKSUM",
    "CLASSIFY",
    "CONNSECMARK",
    "CT",
    "DSCP",
    "ECN",
    "HL",
    "IDLETIMER",
    "LED",
    "LOG",
    "NFLOG",
    "NOTRACK",
    "RATEEST",
    "SECMARK",
    "SET",
    "TCPMSS",
    "TCPOPTSTRIP",
    "TEE",
    "TOS",
    "TRACE",
    "TTL",
];

/// The bytes of a C structure. Reads past the end return zeros.
#[derive(Clone, Copy)]
struct Data<'a>(&'a [u8]);

impl Data<'_> {
    fn bytes<const N: usize>(self, at: usize) -> [u8; N] {
        self.0.get(at..at + N).and_then(|bytes| bytes.try_into().ok()).unwrap_or([0; N])
    }

    fn u8(self, at: usize) -> u8 {
        self.bytes::<1>(at)[0]
    }

    fn u16(self, at: usize) -> u16 {
        u16::from_ne_bytes(self.bytes(at))
    }

    fn u32(self, at: usize) -> u32 {
        u32::from_ne_bytes(self.bytes(at))
    }

    /// None for the range of all ports.
    fn ports(self, field: Field, at: usize, is_negated: bool) -> Option<Match> {
        let (first, last) = (self.u16(at), self.u16(at + 2));
        ((first, last) != (0, u16::MAX) || is_negated)
            .then(|| Match::within(field, [Interval::new(first, last)], is_negated))
    }
}

pub fn add_match(
    rule: &mut Rule,
    extension: &Extension,
    family: Family,
    references: &mut References,
) -> Result<()> {
    let data = Data(&extension.data);
    rule.per_packet = rule.per_packet.or(match extension.name.as_str() {
        "limit" | "hashlimit" | "recent" | "quota" | "connbytes" | "statistic" | "rateest" => {
            Some(PerPacket::Limit)
        }
        "length" | "string" | "u32" | "bpf" => Some(PerPacket::Contents),
        _ => None,
    });
    let matches = &mut rule.matches;
    let unknown = || Match::Unknown(format!("-m {}", extension.name.escape_debug()));
    let only_if = |holds: bool| (!holds).then_some(Match::Never);
    match (extension.name.as_str(), extension.revision) {
        ("comment", _) => {
            let text = extension.data.split(|&byte| byte == 0).next().unwrap_or_default();
            rule.comment = Some(String::from_utf8_lossy(text).into());
        }
        ("tcp", 0) => {
            let is_negated = |flag: u8| data.u8(11) & flag != 0;
            let passes = |flags: &u8| (flags & data.u8(9) == data.u8(10)) != is_negated(4);
            rule.matches_midstream = (data.u8(9) != 0).then(|| MIDSTREAM_FLAGS.iter().any(passes));
            matches.extend(data.ports(Field::SourcePort, 0, is_negated(1)));
            matches.extend(data.ports(Field::Port, 4, is_negated(2)));
            matches.extend(only_if((SYN & data.u8(9) == data.u8(10)) != is_negated(4)));
            matches.extend((data.u8(8) != 0).then(|| Match::Unknown("a TCP option".into())));
        }
        ("udp" | "udplite", 0) => {
            matches.extend(data.ports(Field::SourcePort, 0, data.u8(8) & 1 != 0));
            matches.extend(data.ports(Field::Port, 4, data.u8(8) & 2 != 0));
        }
        ("sctp", 0) => {
            let (flags, negated) = (data.u32(284), data.u32(288));
            for (field, at, flag) in [(Field::SourcePort, 4, 1), (Field::Port, 0, 2)] {
                matches.extend(data.ports(field, at, negated & flag != 0).filter(|_| flags & flag != 0));
            }
            matches.extend((flags & 4 != 0).then(|| Match::Unknown("SCTP chunk types".into())));
        }
        ("multiport", 1) => matches.push(multiport(data)),
        ("conntrack", 3) => conntrack(data, family, matches),
        ("state", 0) => {
            matches.push(connections(
                |connection| data.u32(0) & state_bit(connection.state, 1 << 6) != 0,
                false,
            ));
        }
        ("iprange", 1) => {
            let address = |at| number(&data.bytes::<16>(at)[..Field::Source.width(family)]);
            for (field, at, flag) in [(Field::Source, 0, 1), (Field::Destination, 32, 2)] {
                if data.u8(64) & flag != 0 {
                    let range = Interval::new(address(at), address(at + 16));
                    matches.push(Match::within(field, [range], data.u8(64) & flag << 4 != 0));
                }
            }
        }
        // The other flags restrict the match to the addresses of one interface, which is not evaluated.
        ("addrtype", 1) if data.u32(4) & !3 == 0 => {
            let source = data.u16(0);
            let destination = data.u16(2);
            let negated = data.u32(4);
            let has = |types: u16, kind: u8| types & (1 << kind) != 0;
            matches.extend(only_if(source == 0 || has(source, libc::RTN_UNICAST) != (negated & 1 != 0)));
            if destination != 0 {
                let kinds = [(libc::RTN_UNICAST, 0_u8), (libc::RTN_LOCAL, 1)].into_iter();
                let listed = kinds
                    .filter(|&(kind, _)| has(destination, kind))
                    .map(|(_, value)| Interval::point(value));
                matches.push(Match::within(Field::IsLocal, listed, negated & 2 != 0));
            }
        }
        ("mark" | "connmark", 1) => {
            let unmarked = (data.u32(0) == 0).then_some(Interval::point(0_u8));
            matches.push(Match::within(Field::Mark, unmarked, data.u8(8) != 0));
        }
        // The counters and `--return-nomatch` of later revisions follow the first four bytes.
        ("set", 1..) if data.bytes::<32>(8) == [0; 32] && data.u32(40) & 0x80 == 0 => {
            references.is_volatile = true;
            matches.extend(references.ipsets.matches(data.u16(0), data.u8(2), data.u8(3), family)?);
        }
        ("pkttype", 0) => {
            matches.extend(only_if((data.u32(0) == libc::PACKET_HOST.into()) != (data.u32(4) != 0)))
        }
        // The client's address is assumed not to be spoofed, so it passes the reverse path filter.
        ("rpfilter", 0) => matches.extend(only_if(data.u8(0) & 8 == 0)),
        // `--set` records the client, and always matches.
        ("recent", _) if data.u8(8) & 2 != 0 => matches.extend(only_if(data.u8(9) == 0)),
        // Only a related connection has a helper.
        ("helper", 0) => matches.extend(only_if(data.u32(0) != 0)),
        // `--physdev-is-bridged` never matches a packet that is routed or delivered locally.
        ("physdev", 0) if data.u8(65) & !data.u8(64) & 4 != 0 => matches.push(Match::Never),
        // These match only a packet that has their IPv6 extension header.
        ("rt" | "frag" | "hbh" | "dst" | "srh", _) => matches.push(Match::Never),
        ("limit" | "hashlimit" | "connlimit", _) => {
            matches.push(Match::Unknown("a rate or connection limit".into()))
        }
        ("recent", _) => matches.push(Match::Unknown("a client's recent connections".into())),
        _ => matches.push(unknown()),
    }
    Ok(())
}

pub fn set_target(rule: &mut Rule, extension: &Extension) {
    let data = Data(&extension.data);
    if extension.name == "NFQUEUE" {
        rule.per_packet = Some(PerPacket::Queue);
    }
    match extension.name.as_str() {
        "REJECT" | "TARPIT" => (rule.action, rule.rejects) = (Action::Drop, true),
        "MARK" | "HMARK" => rule.sets_mark = true,
        // The other modes of CONNMARK only copy an existing mark.
        "CONNMARK" => rule.sets_mark = data.u8(if extension.revision < 2 { 12 } else { 14 }) == 0,
        name if NON_TERMINAL.contains(&name) => {}
        name => rule.action = Action::Unknown(name.escape_debug().to_string()),
    }
}

pub fn masked_address(field: Field, Masked { value, mask, is_negated }: Masked<'_>) -> Match {
    let host_bits = !number(mask) & ones(mask.len());
    if host_bits & host_bits.wrapping_add(1) != 0 {
        return Match::Unknown("an address mask with gaps".into());
    }
    Match::within(field, [Interval::new(number(value) & !host_bits, number(value) | host_bits)], is_negated)
}

/// The bit of a state in a conntrack state mask. The kernel's interfaces differ in the bit for untracked packets.
pub fn state_bit(state: State, untracked: u32) -> u32 {
    match state {
        State::Invalid => 1,
        State::Established => 2,
        State::Related => 4,
        State::New => 8,
        State::Untracked => untracked,
    }
}

/// The `IPS_*` bits of a connection.
pub fn status_bits(Connection { state, is_translated }: Connection) -> u32 {
    const EXPECTED: u32 = 1;
    const REPLIED_ASSURED_AND_CONFIRMED: u32 = 2 | 4 | 8;
    const DNAT: u32 = 32;
    let of_state = match state {
        State::Established => REPLIED_ASSURED_AND_CONFIRMED,
        State::Related => EXPECTED,
        _ => 0,
    };
    of_state | if is_translated { DNAT } else { 0 }
}

fn connections(holds: impl Fn(Connection) -> bool, is_negated: bool) -> Match {
    let matching = Connection::all().filter(|&connection| holds(connection));
    Match::within(
        Field::Connection,
        matching.map(|connection| Interval::point(connection.number())),
        is_negated,
    )
}

fn multiport(data: Data<'_>) -> Match {
    let mut ranges = Vec::new();
    let mut index = 0;
    while index < usize::from(data.u8(1)) {
        let last = index + usize::from(data.u8(32 + index) != 0);
        ranges.push(Interval::new(data.u16(2 + 2 * index), data.u16(2 + 2 * last)));
        index = last + 1;
    }
    let is_negated = data.u8(47) != 0;
    let any = Interval::new(0_u8, u16::MAX);
    match data.u8(0) {
        0 => Match::within(Field::SourcePort, ranges, is_negated),
        1 => Match::within(Field::Port, ranges, is_negated),
        _ => {
            let rows = ranges.into_iter().flat_map(|range| [range, any, any, range]).collect();
            Match::In(Values { fields: vec![Field::SourcePort, Field::Port], rows, is_negated, set: None })
        }
    }
}

/// The reply tuple is the packet's own tuple reversed, because SNAT happens after filtering.
fn conntrack(data: Data<'_>, family: Family, matches: &mut Vec<Match>) {
    const DNAT: u32 = 1 << 7;
    // Whether the option with this bit is negated, if the rule has it.
    let option = |bit: usize| (data.u16(146) >> bit & 1 != 0).then_some(data.u16(148) >> bit & 1 != 0);
    if let Some(is_negated) = option(0) {
        let bits = |connection: Connection| {
            state_bit(connection.state, 1 << 8) | if connection.is_translated { DNAT } else { 0 }
        };
        matches.push(connections(|connection| u32::from(data.u16(150)) & bits(connection) != 0, is_negated));
    }
    if let Some(is_negated) = option(1) {
        matches.push(Match::within(Field::Protocol, [Interval::point(data.u16(136))], is_negated));
    }
    let addresses = [Field::Source, Field::OriginalDestination, Field::Destination, Field::Source];
    for (index, field) in addresses.into_iter().enumerate() {
        if let Some(is_negated) = option(2 + index) {
            let (value, mask) = (data.bytes::<16>(32 * index), data.bytes::<16>(32 * index + 16));
            let len = field.width(family);
            matches
                .push(masked_address(field, Masked { value: &value[..len], mask: &mask[..len], is_negated }));
        }
    }
    if let Some(is_negated) = option(6) {
        matches.push(connections(
            |connection| u32::from(data.u16(152)) & status_bits(connection) != 0,
            is_negated,
        ));
    }
    matches.extend(option(7).map(|_| Match::Unknown("a connection's timeout".into())));
    let ports = [Field::SourcePort, Field::OriginalPort, Field::Port, Field::SourcePort];
    for (index, field) in ports.into_iter().enumerate() {
        let range = Interval::new(data.u16(138 + 2 * index), data.u16(154 + 2 * index));
        matches.extend(option(8 + index).map(|is_negated| Match::within(field, [range], is_negated)));
    }
    // `--ctdir REPLY` is stored as the negation of `--ctdir ORIGINAL`.
    matches.extend((option(12) == Some(true)).then_some(Match::Never));
}
