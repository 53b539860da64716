//! Rules, built left to right in the order in which `nft list` prints them.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use ipnet::IpNet;

use super::{Data, expression::*, milliseconds};
use crate::attribute::{Attributes, Writer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ip {
    V4,
    V6,
}

impl Ip {
    pub(super) fn number(self) -> u32 {
        (if self == Self::V4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 }) as u32
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

const DATA_VERDICT: u16 = 2;
const INVALID: u32 = 1;
const ESTABLISHED_OR_RELATED: u32 = 1 << 1 | 1 << 2;

impl Verdict {
    pub(super) fn write(&self, w: &mut Writer) {
        let (code, chain) = match self {
            Self::Accept => (libc::NF_ACCEPT, None),
            Self::Drop => (libc::NF_DROP, None),
            Self::Return => (libc::NFT_RETURN, None),
            Self::Jump(chain) => (libc::NFT_JUMP, Some(chain)),
            Self::Goto(chain) => (libc::NFT_GOTO, Some(chain)),
        };
        w.nested(DATA_VERDICT, |w| {
            w.be32(1, code as u32);
            if let Some(chain) = chain {
                w.string(2, chain);
            }
        });
    }

    pub(super) fn read(data: Attributes<'_>) -> Option<Self> {
        let verdict = data.nested(DATA_VERDICT)?;
        match verdict.be32(1)? as i32 {
            libc::NF_ACCEPT => Some(Self::Accept),
            libc::NF_DROP => Some(Self::Drop),
            libc::NFT_RETURN => Some(Self::Return),
            libc::NFT_JUMP => verdict.string(2).map(Self::Jump),
            libc::NFT_GOTO => verdict.string(2).map(Self::Goto),
            _ => None,
        }
    }
}

/// Something that a rule can read from a packet or its flow. Addresses need a rule of one [`Ip`] version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// `ip saddr`
    Source,
    /// `ip daddr`
    Destination,
    /// `ip daddr & 0.0.0.0`: the unspecified address, computed this way because a key cannot contain constants.
    Unspecified,
    /// `ip daddr & 255.255.255.254`
    EvenDestination,
    /// `meta l4proto`
    Protocol,
    /// `th dport`
    Port,
    /// `th sport`
    SourcePort,
    /// `th dport & MASK`
    MaskedPort(u16),
    /// `ct original ip saddr`
    OriginalSource,
    /// `ct original ip daddr`
    OriginalDestination,
    /// `ct original proto-dst`
    OriginalPort,
    /// `ct reply proto-src`: the destination port after translation.
    TranslatedPort,
    /// `ct reply ip saddr`: the destination after translation.
    ReplySource,
    /// `ct reply ip daddr`: the source after translation.
    ReplyDestination,
    /// `numgen random mod N`
    Random { modulus: u32 },
}

#[derive(Debug, Default)]
#[must_use]
pub struct Rule {
    pub(super) ip: Option<Ip>,
    pub(super) writer: Writer,
}

/// Conditions.
impl Rule {
    /// A rule for packets of one IP version. The default rule is for both.
    pub fn on(ip: Ip) -> Self {
        Self { ip: Some(ip), ..Self::default() }
            .meta(libc::NFT_META_NFPROTO, FIRST)
            .compare(EQUAL, &[ip.number() as u8])
    }

    pub fn protocol(self, protocol: u8) -> Self {
        self.load(&[Field::Protocol], FIRST).compare(EQUAL, &[protocol])
    }

    pub fn port(self, port: u16) -> Self {
        self.load(&[Field::Port], FIRST).compare(EQUAL, &port.to_be_bytes())
    }

    pub fn source_port(self, port: u16) -> Self {
        self.load(&[Field::SourcePort], FIRST).compare(EQUAL, &port.to_be_bytes())
    }

    /// `@th,OFFSET,LEN BYTES`, with the offset in bytes.
    pub fn transport_bytes(self, offset: u32, bytes: &[u8]) -> Self {
        self.payload(TRANSPORT_HEADER, offset, bytes.len() as u32, FIRST).compare(EQUAL, bytes)
    }

    /// `@th,OFFSET,8 & MASK != VALUE`, with the offset in bytes.
    pub fn transport_byte_differs(self, offset: u32, mask: u8, value: u8) -> Self {
        self.payload(TRANSPORT_HEADER, offset, 1, FIRST).mask(FIRST, &[mask]).compare(NOT_EQUAL, &[value])
    }

    /// `@th,OFFSET*8,8 & MASK == VALUE`
    pub fn transport_byte_is(self, offset: u32, mask: u8, value: u8) -> Self {
        self.payload(TRANSPORT_HEADER, offset, 1, FIRST).mask(FIRST, &[mask]).compare(EQUAL, &[value])
    }

    /// `ip6 hoplimit LIMIT`
    pub fn hop_limit(self, limit: u8) -> Self {
        self.payload(NETWORK_HEADER, 7, 1, FIRST).compare(EQUAL, &[limit])
    }

    pub fn within(self, address: Field, range: IpNet) -> Self {
        self.prefix(address, EQUAL, range)
    }

    pub fn not_within(self, address: Field, range: IpNet) -> Self {
        self.prefix(address, NOT_EQUAL, range)
    }

    /// `FIELD FIRST-LAST`
    pub fn between(self, field: Field, first: Data, last: Data) -> Self {
        self.load(&[field], FIRST).compare(AT_LEAST, first.bytes()).compare(AT_MOST, last.bytes())
    }

    pub fn in_set(self, key: &[Field], set: &str) -> Self {
        self.load(key, FIRST).lookup(set, None, false)
    }

    pub fn not_in_set(self, key: &[Field], set: &str) -> Self {
        self.load(key, FIRST).lookup(set, None, true)
    }

    /// `iifname "PREFIX*"`
    pub fn arrived_on_any(self, prefix: &str) -> Self {
        self.meta(libc::NFT_META_IIFNAME, FIRST).compare(EQUAL, prefix.as_bytes())
    }

    /// `iifname != "PREFIX*"`
    pub fn not_arrived_on_any(self, prefix: &str) -> Self {
        self.meta(libc::NFT_META_IIFNAME, FIRST).compare(NOT_EQUAL, prefix.as_bytes())
    }

    /// `meta iifkind "bridge"`
    pub fn arrived_on_bridge(self) -> Self {
        const IIFKIND: i32 = 26;
        self.link_name(IIFKIND, EQUAL, "bridge")
    }

    /// `iifname != NAME`
    pub fn not_arrived_on(self, name: &str) -> Self {
        self.link_name(libc::NFT_META_IIFNAME, NOT_EQUAL, name)
    }

    /// `iifname NAME`
    pub fn arrived_on(self, name: &str) -> Self {
        self.link_name(libc::NFT_META_IIFNAME, EQUAL, name)
    }

    /// `meta skuid != USER`. It does not match a packet that has no socket.
    pub fn not_from_user(self, user: u32) -> Self {
        self.meta(libc::NFT_META_SKUID, FIRST).compare(NOT_EQUAL, &user.to_ne_bytes())
    }

    /// `meta mark & MASK == MARK`
    pub fn marked(self, mark: u32, mask: u32) -> Self {
        self.meta(libc::NFT_META_MARK, FIRST)
            .mask(FIRST, &mask.to_ne_bytes())
            .compare(EQUAL, &mark.to_ne_bytes())
    }

    /// `ct original zone & MASK == ZONE`
    pub fn in_zone(self, zone: u16, mask: u16) -> Self {
        self.flow(CT_ZONE, ORIGINAL, FIRST)
            .mask(FIRST, &mask.to_ne_bytes())
            .compare(EQUAL, &zone.to_ne_bytes())
    }

    /// `oifname NAME`
    pub fn leaving_by(self, name: &str) -> Self {
        self.link_name(libc::NFT_META_OIFNAME, EQUAL, name)
    }

    /// `oifname "PREFIX*"`
    pub fn leaving_by_any(self, prefix: &str) -> Self {
        self.meta(libc::NFT_META_OIFNAME, FIRST).compare(EQUAL, prefix.as_bytes())
    }

    /// `oifname != "PREFIX*"`
    pub fn not_leaving_by_any(self, prefix: &str) -> Self {
        self.meta(libc::NFT_META_OIFNAME, FIRST).compare(NOT_EQUAL, prefix.as_bytes())
    }

    /// `meta oifkind "bridge"`
    pub fn leaving_by_bridge(self) -> Self {
        const OIFKIND: i32 = 27;
        self.link_name(OIFKIND, EQUAL, "bridge")
    }

    /// `oifname != NAME`
    pub fn not_leaving_by(self, name: &str) -> Self {
        self.link_name(libc::NFT_META_OIFNAME, NOT_EQUAL, name)
    }

    /// `fib saddr . iif oif missing`: a reply would not leave by the interface that the packet came in on.
    pub fn fails_reverse_path(self) -> Self {
        const OUTPUT_INTERFACE: u32 = 1;
        const SOURCE_INPUT_PRESENT: u32 = 1 | 1 << 3 | 1 << 5;
        self.expression("fib", &[(1, FIRST), (2, OUTPUT_INTERFACE), (3, SOURCE_INPUT_PRESENT)])
            .compare(EQUAL, &[0; 4])
    }

    /// `fib daddr type != local`
    pub fn not_to_this_host(self) -> Self {
        const DESTINATION: u32 = 1 << 1;
        self.address_type(DESTINATION, NOT_EQUAL)
    }

    /// `fib saddr type local`
    pub fn sent_by_this_host(self) -> Self {
        const SOURCE: u32 = 1;
        self.address_type(SOURCE, EQUAL)
    }

    /// `ct state established,related`
    pub fn established(self) -> Self {
        self.state(ESTABLISHED_OR_RELATED, true)
    }

    /// `ct state new,invalid,untracked`
    pub fn not_established(self) -> Self {
        self.state(ESTABLISHED_OR_RELATED, false)
    }

    /// `ct state invalid,untracked`
    pub fn without_flow(self) -> Self {
        const UNTRACKED: u32 = 1 << 6;
        self.state(INVALID | UNTRACKED, true)
    }

    /// `ct state invalid`
    pub fn invalid(self) -> Self {
        self.state(INVALID, true)
    }

    /// `ct state new`
    pub fn new_flow(self) -> Self {
        const NEW: u32 = 1 << 3;
        self.state(NEW, true)
    }

    /// `ct direction reply`, or `original`.
    pub fn reply(self, is_reply: bool) -> Self {
        self.expression("ct", &[(1, FIRST), (2, libc::NFT_CT_DIRECTION as u32)])
            .compare(EQUAL, &[if is_reply { REPLY } else { ORIGINAL }])
    }

    /// `ct status confirmed`: the packet is not its flow's first.
    pub fn confirmed(self) -> Self {
        const IPS_CONFIRMED: u32 = 1 << 3;
        self.status(IPS_CONFIRMED, true)
    }

    /// `ct status dnat`, or its opposite.
    pub fn translated(self, translated: bool) -> Self {
        const IPS_DST_NAT: u32 = 1 << 5;
        self.status(IPS_DST_NAT, translated)
    }
}

/// Actions.
impl Rule {
    pub fn then(self, verdict: Verdict) -> Self {
        self.immediate(VERDICT_REGISTER, |w| verdict.write(w))
    }

    /// `KEY vmap @MAP`. Without an element, the next rule follows.
    pub fn verdict_from(self, key: &[Field], map: &str) -> Self {
        self.load(key, FIRST).lookup(map, Some(VERDICT_REGISTER), false)
    }

    /// `dnat to KEY map @MAP`, whose values are an address and a port. Without one, the next rule follows.
    pub fn dnat_from(self, key: &[Field], map: &str) -> Self {
        let port = FIRST + self.words(&[Field::Destination]);
        self.load(key, FIRST).lookup(map, Some(FIRST), false).dnat(port)
    }

    /// Like [`dnat_from`](Self::dnat_from), but the connection keeps its destination port.
    pub fn dnat_address_from(self, key: &[Field], map: &str) -> Self {
        let attributes = [(1, libc::NFT_NAT_DNAT as u32), (2, self.ip().number()), (3, FIRST)];
        self.load(key, FIRST).lookup(map, Some(FIRST), false).expression("nat", &attributes)
    }

    pub fn dnat_to(self, to: SocketAddr) -> Self {
        let port = FIRST + 4;
        self.constant(FIRST, Data::default().address(to.ip()).bytes())
            .constant(port, &to.port().to_be_bytes())
            .dnat(port)
    }

    /// `snat to ADDRESS`
    pub fn snat_to(self, address: IpAddr) -> Self {
        let attributes = [(1, libc::NFT_NAT_SNAT as u32), (2, self.ip().number()), (3, FIRST)];
        self.constant(FIRST, Data::default().address(address).bytes()).expression("nat", &attributes)
    }

    /// `ip saddr set VALUE`, for IPv4. Conntrack does not record the change.
    pub fn set_source(self, value: Field) -> Self {
        self.load(&[value], FIRST).store_ipv4_address(12)
    }

    /// `ip daddr set VALUE`, for IPv4. Conntrack does not record the change.
    pub fn set_destination(self, value: Field) -> Self {
        self.load(&[value], FIRST).store_ipv4_address(16)
    }

    /// `masquerade`
    pub fn masquerade(self) -> Self {
        self.expression("masq", &[])
    }

    /// `update @MAP { KEY timeout T : VALUE }`. An existing element keeps its value, and its timeout restarts. For a
    /// set, `value` is empty.
    pub fn update(self, map: &str, key: &[Field], value: &[Field], timeout: Duration) -> Self {
        let second = FIRST + self.words(key);
        self.load(key, FIRST).load(value, second).with("dynset", |w| {
            w.string(1, map);
            w.be32(3, libc::NFT_DYNSET_OP_UPDATE as u32);
            w.be32(4, FIRST);
            if !value.is_empty() {
                w.be32(5, second);
            }
            w.be64(6, milliseconds(timeout));
        })
    }

    /// `meter SET { KEY timeout TIMEOUT counter }`
    pub fn count_in(self, set: &str, key: &[Field], timeout: Duration) -> Self {
        self.meter(set, key, timeout, |w| w.string(1, "counter"))
    }

    fn meter(self, set: &str, key: &[Field], timeout: Duration, statement: impl FnOnce(&mut Writer)) -> Self {
        self.load(key, FIRST).with("dynset", |w| {
            w.string(1, set);
            w.be32(3, libc::NFT_DYNSET_OP_UPDATE as u32);
            w.be32(4, FIRST);
            w.be64(6, milliseconds(timeout));
            w.nested(7, statement);
        })
    }

    /// `meter SET { KEY timeout TIMEOUT limit rate over RATE/second burst RATE packets }`. It does not match while the set
    /// is full.
    pub fn exceeds_rate(self, set: &str, key: &[Field], timeout: Duration, rate: u32) -> Self {
        self.meter(set, key, timeout, |w| {
            w.string(1, "limit");
            w.nested(2, |w| {
                w.be64(1, rate.into());
                w.be64(2, 1);
                w.be32(3, rate);
                w.be32(5, libc::NFT_LIMIT_F_INV as u32);
            });
        })
    }

    /// `meta mark set meta mark & ~MASK | MARK`
    pub fn set_mark(self, mark: u32, mask: u32) -> Self {
        let changed =
            self.meta(libc::NFT_META_MARK, FIRST).bitwise(FIRST, &(!mask).to_ne_bytes(), &mark.to_ne_bytes());
        changed.expression("meta", &[(2, libc::NFT_META_MARK as u32), (3, FIRST)])
    }

    /// `meta priority set PRIORITY`
    pub fn set_priority(self, priority: u32) -> Self {
        self.constant(FIRST, &priority.to_ne_bytes())
            .expression("meta", &[(2, libc::NFT_META_PRIORITY as u32), (3, FIRST)])
    }

    /// `ct original zone set ZONE`
    pub fn set_zone(self, zone: u16) -> Self {
        self.constant(FIRST, &zone.to_ne_bytes()).store_zone()
    }

    /// `ct original zone set ether saddr map @MAP`. Without an element, the next rule follows.
    pub fn zone_by_mac(self, map: &str) -> Self {
        let on_ethernet =
            self.meta(libc::NFT_META_IIFTYPE, FIRST).compare(EQUAL, &libc::ARPHRD_ETHER.to_ne_bytes());
        on_ethernet.payload(LINK_HEADER, 6, 6, FIRST).lookup(map, Some(FIRST), false).store_zone()
    }

    /// `tcp flags syn tcp option maxseg size set SIZE`, or `… set rt mtu`. The kernel only ever lowers the MSS.
    pub fn clamp_segment_size(self, size: Option<u16>) -> Self {
        const SYN: u8 = 2;
        const ROUTE_MSS: u32 = 3;
        const TCP_OPTION: u32 = 1;
        const MSS: u8 = 2;
        const TO_NETWORK_ORDER: u32 = 1;
        let flags = self.protocol(libc::IPPROTO_TCP as u8).payload(TRANSPORT_HEADER, 13, 1, FIRST);
        let syn = flags.mask(FIRST, &[SYN]).compare(NOT_EQUAL, &[0]);
        let loaded = match size {
            Some(size) => syn.constant(FIRST, &size.to_be_bytes()),
            None => (syn.expression("rt", &[(1, FIRST), (2, ROUTE_MSS)]))
                .expression("byteorder", &[(1, FIRST), (2, FIRST), (3, TO_NETWORK_ORDER), (4, 2), (5, 2)]),
        };
        loaded.with("exthdr", |w| {
            w.raw(2, &[MSS]);
            for (key, value) in [(3, 2), (4, 2), (6, TCP_OPTION), (7, FIRST)] {
                w.be32(key, value);
            }
        })
    }

    /// `counter`, which [`Nftables::packets`](super::Nftables::packets) reads.
    pub fn count(self) -> Self {
        self.expression("counter", &[])
    }

    /// `log group GROUP`, which a [`PacketLog`](crate::nflog::PacketLog) receives.
    pub fn log(self, group: u16) -> Self {
        self.with("log", |w| w.raw(1, &group.to_be_bytes()))
    }

    pub fn notrack(self) -> Self {
        self.expression("notrack", &[])
    }

    /// `reject with tcp reset`
    pub fn reset(self) -> Self {
        self.expression("reject", &[(1, libc::NFT_REJECT_TCP_RST as u32)])
    }

    /// `reject`, with ICMP's "port unreachable".
    pub fn reject(self) -> Self {
        self.with("reject", |w| {
            w.be32(1, libc::NFT_REJECT_ICMPX_UNREACH as u32);
            w.raw(2, &[libc::NFT_REJECT_ICMPX_PORT_UNREACH as u8]);
        })
    }
}
