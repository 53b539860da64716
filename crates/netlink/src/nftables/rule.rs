//! Rules, built left to right in the order in which `nft list` prints them.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use ipnet::IpNet;

use super::{Data, Type, milliseconds, set::DATA_VALUE};
use crate::attribute::{Attributes, Writer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
            chain.into_iter().for_each(|chain| w.string(2, chain));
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
    /// `ip daddr & 0.0.0.0`: the unspecified address, for want of constants in a key.
    Unspecified,
    /// `meta l4proto`
    Protocol,
    /// `th dport`
    Port,
    /// `ct original ip saddr`
    OriginalSource,
    /// `ct original ip daddr`
    OriginalDestination,
    /// `ct original proto-dst`
    OriginalPort,
    /// `ct reply proto-src`: the destination port after translation.
    TranslatedPort,
    /// `numgen random mod N offset M`
    Random { modulus: u32, offset: u32 },
}

/// The first of the sixteen 32-bit registers.
const FIRST: u32 = 8;
const VERDICT_REGISTER: u32 = 0;
const EQUAL: u32 = 0;
const NOT_EQUAL: u32 = 1;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;

#[derive(Debug, Default)]
#[must_use]
pub struct Rule {
    ip: Option<Ip>,
    writer: Writer,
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

    /// `@th,OFFSET,LEN BYTES`, with the offset in bytes.
    pub fn transport_bytes(self, offset: u32, bytes: &[u8]) -> Self {
        self.payload(TRANSPORT_HEADER, offset, bytes.len() as u32, FIRST).compare(EQUAL, bytes)
    }

    pub fn within(mut self, address: Field, range: IpNet) -> Self {
        self = self.load(&[address], FIRST);
        if range.prefix_len() < range.max_prefix_len() {
            self = self.mask(FIRST, Data::default().address(range.netmask()).bytes());
        }
        self.compare(EQUAL, Data::default().address(range.network()).bytes())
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

    /// `iifname != NAME`
    pub fn not_arrived_on(self, name: &str) -> Self {
        self.link_name(libc::NFT_META_IIFNAME, NOT_EQUAL, name)
    }

    /// `oifname NAME`
    pub fn leaving_by(self, name: &str) -> Self {
        self.link_name(libc::NFT_META_OIFNAME, EQUAL, name)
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

    /// `ct status dnat`, or its opposite.
    pub fn translated(self, translated: bool) -> Self {
        const IPS_DST_NAT: u32 = 1 << 5;
        self.expression("ct", &[(1, FIRST), (2, libc::NFT_CT_STATUS as u32)])
            .mask(FIRST, &IPS_DST_NAT.to_ne_bytes())
            .compare(if translated { NOT_EQUAL } else { EQUAL }, &[0; 4])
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

    /// `masquerade`
    pub fn masquerade(self) -> Self {
        self.expression("masq", &[])
    }

    /// `update @MAP { KEY timeout T : VALUE }`. An element that exists keeps its value and lives on.
    pub fn update(self, map: &str, key: &[Field], value: &[Field], timeout: Duration) -> Self {
        let second = FIRST + self.words(key);
        self.load(key, FIRST).load(value, second).with("dynset", |w| {
            w.string(1, map);
            w.be32(3, libc::NFT_DYNSET_OP_UPDATE as u32);
            w.be32(4, FIRST);
            w.be32(5, second);
            w.be64(6, milliseconds(timeout));
        })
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

/// The kernel's expressions. The numbers are each one's attributes.
impl Rule {
    pub(super) fn encoded(&self) -> &[u8] {
        &self.writer.bytes
    }

    fn ip(&self) -> Ip {
        self.ip.expect("a rule that uses addresses starts with Rule::on")
    }

    fn words(&self, fields: &[Field]) -> u32 {
        use Field::*;
        let words = |field: &Field| match field {
            Source | Destination | Unspecified | OriginalSource | OriginalDestination => {
                Type::Address(self.ip()).len() / 4
            }
            Protocol | Port | OriginalPort | TranslatedPort | Random { .. } => 1,
        };
        fields.iter().map(words).sum()
    }

    fn load(mut self, fields: &[Field], mut register: u32) -> Self {
        const ORIGINAL: u8 = 0;
        const REPLY: u8 = 1;
        const CT_SRC_IP: i32 = 19;
        const CT_SRC_IP6: i32 = 21;
        let v4 = self.ip == Some(Ip::V4);
        let (source, ct_source) = if v4 { (12, CT_SRC_IP) } else { (8, CT_SRC_IP6) };
        for &field in fields {
            let len = self.words(&[field]) * 4;
            self = match field {
                Field::Source => self.payload(NETWORK_HEADER, source, len, register),
                Field::Destination => self.payload(NETWORK_HEADER, source + len, len, register),
                Field::Unspecified => {
                    self.load(&[Field::Destination], register).mask(register, &[0; 16][..len as usize])
                }
                Field::Protocol => self.meta(libc::NFT_META_L4PROTO, register),
                Field::Port => self.payload(TRANSPORT_HEADER, 2, 2, register),
                Field::OriginalSource => self.flow(ct_source, ORIGINAL, register),
                Field::OriginalDestination => self.flow(ct_source + 1, ORIGINAL, register),
                Field::OriginalPort => self.flow(libc::NFT_CT_PROTO_DST, ORIGINAL, register),
                Field::TranslatedPort => self.flow(libc::NFT_CT_PROTO_SRC, REPLY, register),
                Field::Random { modulus, offset } => self.expression(
                    "numgen",
                    &[(1, register), (2, modulus), (3, libc::NFT_NG_RANDOM as u32), (4, offset)],
                ),
            };
            register += len / 4;
        }
        self
    }

    fn link_name(self, key: i32, operator: u32, name: &str) -> Self {
        let mut padded = name.as_bytes().to_vec();
        padded.resize(libc::IFNAMSIZ, 0);
        self.meta(key, FIRST).compare(operator, &padded)
    }

    fn address_type(self, address: u32, operator: u32) -> Self {
        const ADDRESS_TYPE: u32 = 3;
        self.expression("fib", &[(1, FIRST), (2, ADDRESS_TYPE), (3, address)])
            .compare(operator, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    fn dnat(self, port_register: u32) -> Self {
        let attributes =
            [(1, libc::NFT_NAT_DNAT as u32), (2, self.ip().number()), (3, FIRST), (5, port_register)];
        self.expression("nat", &attributes)
    }

    fn payload(self, header: u32, offset: u32, len: u32, register: u32) -> Self {
        self.expression("payload", &[(1, register), (2, header), (3, offset), (4, len)])
    }

    fn meta(self, key: i32, register: u32) -> Self {
        self.expression("meta", &[(1, register), (2, key as u32)])
    }

    fn flow(self, key: i32, direction: u8, register: u32) -> Self {
        self.with("ct", |w| {
            w.be32(1, register);
            w.be32(2, key as u32);
            w.raw(3, &[direction]);
        })
    }

    fn mask(self, register: u32, mask: &[u8]) -> Self {
        self.with("bitwise", |w| {
            w.be32(1, register);
            w.be32(2, register);
            w.be32(3, mask.len() as u32);
            w.nested(4, |w| w.raw(DATA_VALUE, mask));
            w.nested(5, |w| w.raw(DATA_VALUE, &[0; 16][..mask.len()]));
        })
    }

    fn compare(self, operator: u32, bytes: &[u8]) -> Self {
        self.with("cmp", |w| {
            w.be32(1, FIRST);
            w.be32(2, operator);
            w.nested(3, |w| w.raw(DATA_VALUE, bytes));
        })
    }

    fn lookup(self, set: &str, into: Option<u32>, inverted: bool) -> Self {
        self.with("lookup", |w| {
            w.string(1, set);
            w.be32(2, FIRST);
            into.into_iter().for_each(|register| w.be32(3, register));
            w.be32(5, inverted.into());
        })
    }

    fn constant(self, register: u32, bytes: &[u8]) -> Self {
        self.immediate(register, |w| w.raw(DATA_VALUE, bytes))
    }

    fn immediate(self, register: u32, data: impl FnOnce(&mut Writer)) -> Self {
        self.with("immediate", |w| {
            w.be32(1, register);
            w.nested(2, data);
        })
    }

    fn expression(self, name: &str, numbers: &[(u16, u32)]) -> Self {
        self.with(name, |w| numbers.iter().for_each(|&(attribute, number)| w.be32(attribute, number)))
    }

    fn with(mut self, name: &str, attributes: impl FnOnce(&mut Writer)) -> Self {
        self.writer.nested(1, |w| {
            w.string(1, name);
            w.nested(2, attributes);
        });
        self
    }
}
