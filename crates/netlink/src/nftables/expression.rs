//! Encodes the kernel's expressions, of which [`Rule`]s are made. The literal numbers are each expression's attribute
//! types.

use ipnet::IpNet;

use super::{Data, Field, Ip, Rule, Type, set::DATA_VALUE};
use crate::attribute::Writer;

/// The first of the sixteen 32-bit registers.
pub(super) const FIRST: u32 = 8;
pub(super) const VERDICT_REGISTER: u32 = 0;
pub(super) const EQUAL: u32 = 0;
pub(super) const NOT_EQUAL: u32 = 1;
pub(super) const AT_MOST: u32 = 3;
pub(super) const AT_LEAST: u32 = 5;
pub(super) const ORIGINAL: u8 = 0;
pub(super) const REPLY: u8 = 1;
pub(super) const CT_ZONE: i32 = 17;
pub(super) const LINK_HEADER: u32 = 0;
pub(super) const NETWORK_HEADER: u32 = 1;
pub(super) const TRANSPORT_HEADER: u32 = 2;

impl Rule {
    pub(super) fn encoded(&self) -> &[u8] {
        &self.writer.bytes
    }

    pub(super) fn ip(&self) -> Ip {
        self.ip.expect("a rule that uses addresses starts with Rule::on")
    }

    pub(super) fn words(&self, fields: &[Field]) -> u32 {
        use Field::*;
        let words = |field: &Field| match field {
            Source | Destination | Unspecified | EvenDestination | OriginalSource | OriginalDestination
            | ReplySource | ReplyDestination => Type::Address(self.ip()).len() / 4,
            Protocol | Port | SourcePort | MaskedPort(_) | OriginalPort | TranslatedPort | Random { .. } => 1,
        };
        fields.iter().map(words).sum()
    }

    pub(super) fn load(mut self, fields: &[Field], mut register: u32) -> Self {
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
                Field::EvenDestination => {
                    let mask = (!1u128).to_be_bytes();
                    self.load(&[Field::Destination], register).mask(register, &mask[16 - len as usize..])
                }
                Field::Protocol => self.meta(libc::NFT_META_L4PROTO, register),
                Field::Port => self.payload(TRANSPORT_HEADER, 2, 2, register),
                Field::SourcePort => self.payload(TRANSPORT_HEADER, 0, 2, register),
                Field::MaskedPort(mask) => {
                    self.load(&[Field::Port], register).mask(register, &mask.to_be_bytes())
                }
                Field::OriginalSource => self.flow(ct_source, ORIGINAL, register),
                Field::OriginalDestination => self.flow(ct_source + 1, ORIGINAL, register),
                Field::OriginalPort => self.flow(libc::NFT_CT_PROTO_DST, ORIGINAL, register),
                Field::TranslatedPort => self.flow(libc::NFT_CT_PROTO_SRC, REPLY, register),
                Field::ReplySource => self.flow(ct_source, REPLY, register),
                Field::ReplyDestination => self.flow(ct_source + 1, REPLY, register),
                Field::Random { modulus } => {
                    self.expression("numgen", &[(1, register), (2, modulus), (3, libc::NFT_NG_RANDOM as u32)])
                }
            };
            register += len / 4;
        }
        self
    }

    pub(super) fn prefix(mut self, address: Field, operator: u32, range: IpNet) -> Self {
        self = self.load(&[address], FIRST);
        if range.prefix_len() < range.max_prefix_len() {
            self = self.mask(FIRST, Data::default().address(range.netmask()).bytes());
        }
        self.compare(operator, Data::default().address(range.network()).bytes())
    }

    /// Writes the first register to the IP header, and corrects the IP checksum and the TCP or UDP checksum.
    pub(super) fn store_ipv4_address(self, offset: u32) -> Self {
        const INTERNET_CHECKSUM: u32 = 1;
        const CHECKSUM_AT: u32 = 10;
        const PSEUDO_HEADER: u32 = 1;
        let destination = [(5, FIRST), (2, NETWORK_HEADER), (3, offset), (4, 4)];
        let checksum = [(6, INTERNET_CHECKSUM), (7, CHECKSUM_AT), (8, PSEUDO_HEADER)];
        self.expression("payload", &[&destination[..], &checksum].concat())
    }

    /// Makes the first register the conntrack zone of the flow's original direction.
    pub(super) fn store_zone(self) -> Self {
        self.with("ct", |w| {
            w.be32(2, CT_ZONE as u32);
            w.raw(3, &[ORIGINAL]);
            w.be32(4, FIRST);
        })
    }

    pub(super) fn link_name(self, key: i32, operator: u32, name: &str) -> Self {
        let mut padded = name.as_bytes().to_vec();
        padded.resize(libc::IFNAMSIZ, 0);
        self.meta(key, FIRST).compare(operator, &padded)
    }

    pub(super) fn address_type(self, address: u32, operator: u32) -> Self {
        const ADDRESS_TYPE: u32 = 3;
        self.expression("fib", &[(1, FIRST), (2, ADDRESS_TYPE), (3, address)])
            .compare(operator, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    pub(super) fn dnat(self, port_register: u32) -> Self {
        let attributes =
            [(1, libc::NFT_NAT_DNAT as u32), (2, self.ip().number()), (3, FIRST), (5, port_register)];
        self.expression("nat", &attributes)
    }

    pub(super) fn payload(self, header: u32, offset: u32, len: u32, register: u32) -> Self {
        self.expression("payload", &[(1, register), (2, header), (3, offset), (4, len)])
    }

    pub(super) fn meta(self, key: i32, register: u32) -> Self {
        self.expression("meta", &[(1, register), (2, key as u32)])
    }

    pub(super) fn flow(self, key: i32, direction: u8, register: u32) -> Self {
        self.with("ct", |w| {
            w.be32(1, register);
            w.be32(2, key as u32);
            w.raw(3, &[direction]);
        })
    }

    pub(super) fn state(self, states: u32, is_among: bool) -> Self {
        self.expression("ct", &[(1, FIRST), (2, libc::NFT_CT_STATE as u32)])
            .mask(FIRST, &states.to_ne_bytes())
            .compare(if is_among { NOT_EQUAL } else { EQUAL }, &[0; 4])
    }

    pub(super) fn status(self, bit: u32, is_set: bool) -> Self {
        self.expression("ct", &[(1, FIRST), (2, libc::NFT_CT_STATUS as u32)])
            .mask(FIRST, &bit.to_ne_bytes())
            .compare(if is_set { NOT_EQUAL } else { EQUAL }, &[0; 4])
    }

    pub(super) fn mask(self, register: u32, mask: &[u8]) -> Self {
        self.bitwise(register, mask, &[0; 16][..mask.len()])
    }

    pub(super) fn bitwise(self, register: u32, mask: &[u8], xor: &[u8]) -> Self {
        self.with("bitwise", |w| {
            w.be32(1, register);
            w.be32(2, register);
            w.be32(3, mask.len() as u32);
            w.nested(4, |w| w.raw(DATA_VALUE, mask));
            w.nested(5, |w| w.raw(DATA_VALUE, xor));
        })
    }

    pub(super) fn compare(self, operator: u32, bytes: &[u8]) -> Self {
        self.with("cmp", |w| {
            w.be32(1, FIRST);
            w.be32(2, operator);
            w.nested(3, |w| w.raw(DATA_VALUE, bytes));
        })
    }

    pub(super) fn lookup(self, set: &str, into: Option<u32>, inverted: bool) -> Self {
        self.with("lookup", |w| {
            w.string(1, set);
            w.be32(2, FIRST);
            if let Some(register) = into {
                w.be32(3, register);
            }
            w.be32(5, inverted.into());
        })
    }

    pub(super) fn constant(self, register: u32, bytes: &[u8]) -> Self {
        self.immediate(register, |w| w.raw(DATA_VALUE, bytes))
    }

    pub(super) fn immediate(self, register: u32, data: impl FnOnce(&mut Writer)) -> Self {
        self.with("immediate", |w| {
            w.be32(1, register);
            w.nested(2, data);
        })
    }

    pub(super) fn expression(self, name: &str, numbers: &[(u16, u32)]) -> Self {
        self.with(name, |w| {
            for &(attribute, number) in numbers {
                w.be32(attribute, number);
            }
        })
    }

    pub(super) fn with(mut self, name: &str, attributes: impl FnOnce(&mut Writer)) -> Self {
        self.writer.nested(1, |w| {
            w.string(1, name);
            w.nested(2, attributes);
        });
        self
    }
}
