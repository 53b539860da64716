//! Reads other programs' rules and sets, as the expressions and elements that the kernel stores.

use super::{Nftables, TABLE, message, set};
use crate::{
    Result,
    attribute::{Attributes, Writer, array},
    xtables::Extension,
};

/// A table of the `inet`, `ip` or `ip6` family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    /// As `nft` spells it.
    pub family: &'static str,
    pub name: String,
    /// A dormant table sees no packets.
    pub is_dormant: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub chain: String,
    pub handle: u64,
    pub expressions: Vec<Expression>,
    /// Data that the rule's author attached. `nft` stores its comments here.
    pub user_data: Vec<u8>,
}

/// A register, as the offset of its first byte among all the registers.
pub type Register = usize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expression {
    Load {
        from: Source,
        to: Register,
    },
    /// `to = (from & mask) ^ xor`
    Bitwise {
        from: Register,
        to: Register,
        mask: Vec<u8>,
        xor: Vec<u8>,
    },
    /// Converts between host and network order.
    ByteOrder {
        from: Register,
        to: Register,
        len: usize,
    },
    /// Matches if the register's bytes are between `first` and `last`. `cmp` is reported in this form too.
    Range {
        from: Register,
        first: Vec<u8>,
        last: Vec<u8>,
        is_negated: bool,
    },
    /// `to` is the register that receives a map's value. A verdict map has none.
    Lookup {
        from: Register,
        set: String,
        to: Option<Register>,
        is_negated: bool,
    },
    Verdict(Verdict),
    /// Sets the packet's mark or the connection's.
    SetMark {
        from: Register,
    },
    /// Sets another property of the packet or the connection.
    SetOther,
    /// Changes a set. The expression also acts as a match if the elements have a limit or a quota.
    UpdateSet {
        is_match: bool,
    },
    /// Applies a named object. The kind is an `NFT_OBJECT_*` number, and is not known for a map of objects.
    Object {
        kind: Option<u32>,
    },
    XtMatch(Extension),
    XtTarget(Extension),
    /// Any other expression, by the kernel's name for it.
    Other(String),
}

/// What is loaded into a register. The numbers are those of `linux/netfilter/nf_tables.h`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Constant(Vec<u8>),
    Payload {
        base: u32,
        offset: usize,
        len: usize,
    },
    Meta {
        key: u32,
    },
    Conntrack {
        key: u32,
        is_reply: bool,
    },
    Fib {
        result: u32,
        flags: u32,
    },
    /// An IPv6 extension header, or an option of TCP or IPv4.
    ExtensionHeader {
        is_ipv6: bool,
        tests_presence: bool,
        len: usize,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Accept,
    Drop,
    Continue,
    Return,
    Jump(String),
    Goto(String),
    Queue,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Set {
    pub key_len: usize,
    pub has_intervals: bool,
    /// Whether packets or timeouts change the set. The kernel sends no notifications for such changes.
    pub is_dynamic: bool,
    pub elements: Vec<Element>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Element {
    /// Empty for the catch-all element.
    pub key: Vec<u8>,
    /// In a set of concatenated intervals, the last value of each field.
    pub key_end: Option<Vec<u8>>,
    /// In a set of simple intervals, whether the key is the first value after an interval.
    pub ends_interval: bool,
    pub verdict: Option<Verdict>,
    /// Whether a limit or a quota decides if the element matches.
    pub has_limit: bool,
}

const FAMILIES: [(i32, &str); 4] = [
    (libc::NFPROTO_NETDEV, "netdev"),
    (libc::NFPROTO_INET, "inet"),
    (libc::NFPROTO_IPV4, "ip"),
    (libc::NFPROTO_IPV6, "ip6"),
];

pub(super) fn family_name(number: u8) -> Option<&'static str> {
    FAMILIES.into_iter().find(|family| family.0 == i32::from(number)).map(|family| family.1)
}

impl Table {
    fn family_number(&self) -> i32 {
        FAMILIES.into_iter().find(|family| family.1 == self.family).map_or(0, |family| family.0)
    }
}

/// A transaction that another socket commits meanwhile can make a dump inconsistent. Compare
/// [generations](Nftables::generation) to find that out.
impl Nftables {
    pub fn dump_tables(&mut self) -> Result<Vec<Table>> {
        const FLAGS: u16 = 2;
        const DORMANT: u32 = 1;
        self.list(libc::NFT_MSG_GETTABLE, libc::NFPROTO_UNSPEC, None, |family, table| {
            let is_dormant = table.be32(FLAGS).is_some_and(|flags| flags & DORMANT != 0);
            Some(Table { family: family_name(family)?, name: table.string(TABLE)?, is_dormant })
        })
    }

    /// The table's rules. Those of each chain are in order.
    pub fn dump_rules(&mut self, table: &Table) -> Result<Vec<Rule>> {
        self.dump_rules_where(table, |_| {})
    }

    /// The chain's rules. The list is empty if there is no such chain or table.
    pub fn dump_chain(&mut self, table: &Table, chain: &str) -> Result<Vec<Rule>> {
        self.dump_rules_where(table, |w| w.string(RULE_CHAIN, chain))
    }

    fn dump_rules_where(&mut self, table: &Table, filter: impl FnOnce(&mut Writer)) -> Result<Vec<Rule>> {
        let mut request = Writer::default();
        let mut rules = Vec::new();
        let family = table.family_number();
        message(&mut request, libc::NFT_MSG_GETRULE, libc::NLM_F_DUMP, family, &table.name, filter);
        self.socket.exchange(&mut request.bytes, |reply| rules.extend(rule(reply.netfilter())))?;
        Ok(rules)
    }

    /// The handles of the table's rules, which change whenever a rule is added or deleted.
    pub fn rule_handles(&mut self, table: &Table) -> Result<Vec<u64>> {
        self.list(libc::NFT_MSG_GETRULE, table.family_number(), Some(&table.name), |_, rule| {
            rule.be64(RULE_HANDLE)
        })
    }

    pub fn dump_set(&mut self, table: &Table, name: &str) -> Result<Set> {
        const FLAGS: u16 = 3;
        const KEY_LEN: u16 = 5;
        let mut flags = 0;
        let mut key_len = 0;
        let request = |kind, flags| {
            let mut request = Writer::default();
            message(&mut request, kind, flags, table.family_number(), &table.name, |w| {
                w.string(set::LIST_SET, name)
            });
            request.bytes
        };
        self.socket.exchange(&mut request(libc::NFT_MSG_GETSET, libc::NLM_F_ACK), |reply| {
            flags = reply.netfilter().be32(FLAGS).unwrap_or(0) as i32;
            key_len = reply.netfilter().be32(KEY_LEN).unwrap_or(0) as usize;
        })?;
        let mut elements = Vec::new();
        self.socket.exchange(&mut request(libc::NFT_MSG_GETSETELEM, libc::NLM_F_DUMP), |reply| {
            let list = reply.netfilter().nested(set::LIST_ELEMENTS).into_iter().flatten();
            elements.extend(list.map(|(_, attributes)| element(Attributes(attributes))));
        })?;
        Ok(Set {
            key_len,
            has_intervals: flags & libc::NFT_SET_INTERVAL != 0,
            is_dynamic: flags & (libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL) != 0,
            elements,
        })
    }
}

const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const EXPRESSION_NAME: u16 = 1;

fn rule(attributes: Attributes<'_>) -> Option<Rule> {
    const EXPRESSIONS: u16 = 4;
    const USER_DATA: u16 = 7;
    const DATA: u16 = 2;
    let mut expressions = Vec::new();
    for (_, item) in attributes.nested(EXPRESSIONS).into_iter().flatten() {
        let name = Attributes(item).string(EXPRESSION_NAME).unwrap_or_default();
        let data = Attributes(item).nested(DATA).unwrap_or(Attributes(&[]));
        expressions.push(expression(&name, data).unwrap_or(Expression::Other(name)));
    }
    let user_data = attributes.raw(USER_DATA).unwrap_or_default().to_vec();
    Some(Rule {
        chain: attributes.string(RULE_CHAIN)?,
        handle: attributes.be64(RULE_HANDLE)?,
        expressions,
        user_data,
    })
}

/// Each arm begins with the names of the expression's attributes, which are numbered from 1.
fn expression(name: &str, data: Attributes<'_>) -> Option<Expression> {
    let register = |kind| register(data.be32(kind)?);
    let size = |kind| data.be32(kind).map(|size| size as usize);
    let has_flag = |kind, flag: u32| data.be32(kind).is_some_and(|flags| flags & flag != 0);
    let load = |from, to| Some(Expression::Load { from, to: register(to)? });
    let store = |is_mark: bool, from| {
        Some(if is_mark { Expression::SetMark { from: register(from)? } } else { Expression::SetOther })
    };
    match name {
        "immediate" => {
            let [dreg, contents] = numbered();
            match verdict(data, contents) {
                Some(verdict) => Some(Expression::Verdict(verdict)),
                None => load(Source::Constant(value(data, contents)?), dreg),
            }
        }
        "payload" => {
            let [dreg, base, offset, len, sreg] = numbered();
            if data.raw(sreg).is_some() {
                return Some(Expression::SetOther);
            }
            load(Source::Payload { base: data.be32(base)?, offset: size(offset)?, len: size(len)? }, dreg)
        }
        "meta" => {
            let [dreg, key, sreg] = numbered();
            let key = data.be32(key)?;
            load(Source::Meta { key }, dreg).or_else(|| store(key == libc::NFT_META_MARK as u32, sreg))
        }
        "ct" => {
            let [dreg, key, direction, sreg] = numbered();
            let key = data.be32(key)?;
            let is_reply = data.u8(direction) == Some(1);
            load(Source::Conntrack { key, is_reply }, dreg)
                .or_else(|| store(key == libc::NFT_CT_MARK as u32, sreg))
        }
        "fib" => {
            let [dreg, result, flags] = numbered();
            load(Source::Fib { result: data.be32(result)?, flags: data.be32(flags)? }, dreg)
        }
        "exthdr" => {
            let [dreg, _type, _offset, len, flags, op] = numbered();
            let is_ipv6 = data.be32(op).unwrap_or(0) == 0;
            let tests_presence = has_flag(flags, 1);
            let header = Source::ExtensionHeader { is_ipv6, tests_presence, len: size(len).unwrap_or(0) };
            load(header, dreg).or(Some(Expression::SetOther))
        }
        "bitwise" => {
            let [sreg, dreg, _len, mask, xor] = numbered();
            let mask = value(data, mask)?;
            let xor = value(data, xor)?;
            Some(Expression::Bitwise { from: register(sreg)?, to: register(dreg)?, mask, xor })
        }
        "byteorder" => {
            let [sreg, dreg, _op, len] = numbered();
            Some(Expression::ByteOrder { from: register(sreg)?, to: register(dreg)?, len: size(len)? })
        }
        "cmp" => {
            let [sreg, op, operand] = numbered();
            let operand = value(data, operand)?;
            let (least, most) = (vec![0; operand.len()], vec![u8::MAX; operand.len()]);
            let (first, last, is_negated) = match data.be32(op)? as i32 {
                libc::NFT_CMP_EQ => (operand.clone(), operand, false),
                libc::NFT_CMP_NEQ => (operand.clone(), operand, true),
                libc::NFT_CMP_LT => (operand, most, true),
                libc::NFT_CMP_LTE => (least, operand, false),
                libc::NFT_CMP_GT => (least, operand, true),
                libc::NFT_CMP_GTE => (operand, most, false),
                _ => return None,
            };
            Some(Expression::Range { from: register(sreg)?, first, last, is_negated })
        }
        "range" => {
            let [sreg, op, first, last] = numbered();
            let first = value(data, first)?;
            let last = value(data, last)?;
            Some(Expression::Range { from: register(sreg)?, first, last, is_negated: data.be32(op)? != 0 })
        }
        "lookup" => {
            let [set, sreg, dreg, _id, flags] = numbered();
            let set = data.string(set)?;
            let is_negated = has_flag(flags, 1);
            Some(Expression::Lookup { from: register(sreg)?, set, to: register(dreg), is_negated })
        }
        "dynset" => {
            let [_name, _id, _op, _key, _data, _timeout, one, _pad, flags, several] = numbered();
            Some(Expression::UpdateSet { is_match: has_limit(data, one, several) || has_flag(flags, 1) })
        }
        "objref" => {
            let [kind] = numbered();
            Some(Expression::Object { kind: data.be32(kind) })
        }
        "match" | "target" => {
            let [extension, revision, info] = numbered();
            let extension = Extension {
                name: data.string(extension)?,
                revision: data.be32(revision)? as u8,
                data: data.raw(info)?.to_vec(),
            };
            Some(if name == "match" {
                Expression::XtMatch(extension)
            } else {
                Expression::XtTarget(extension)
            })
        }
        _ => None,
    }
}

fn numbered<const N: usize>() -> [u16; N] {
    std::array::from_fn(|index| index as u16 + 1)
}

/// Converts a register number to an offset. Four registers of 16 bytes overlap sixteen of 4 bytes. None for the verdict
/// register.
fn register(number: u32) -> Option<Register> {
    match number as usize {
        wide @ 1..=4 => Some((wide - 1) * 16),
        narrow @ 8..=23 => Some((narrow - 8) * 4),
        _ => None,
    }
}

fn value(attributes: Attributes<'_>, kind: u16) -> Option<Vec<u8>> {
    const VALUE: u16 = 1;
    Some(attributes.nested(kind)?.raw(VALUE)?.to_vec())
}

fn verdict(attributes: Attributes<'_>, kind: u16) -> Option<Verdict> {
    const VERDICT: u16 = 2;
    let (verdict, [code, chain]) = (attributes.nested(kind)?.nested(VERDICT)?, numbered());
    Some(match i32::from_be_bytes(array(verdict.raw(code)?, 0)?) {
        libc::NF_ACCEPT => Verdict::Accept,
        libc::NF_DROP => Verdict::Drop,
        libc::NFT_CONTINUE | libc::NFT_BREAK => Verdict::Continue,
        libc::NFT_RETURN => Verdict::Return,
        libc::NFT_JUMP => Verdict::Jump(verdict.string(chain)?),
        libc::NFT_GOTO => Verdict::Goto(verdict.string(chain)?),
        _ => Verdict::Queue,
    })
}

/// Whether an attached expression, or one of a list of them, does more than count.
fn has_limit(attributes: Attributes<'_>, one: u16, several: u16) -> bool {
    let listed = attributes.nested(several).into_iter().flatten().map(|(_, item)| Attributes(item));
    let mut names = listed.chain(attributes.nested(one)).filter_map(|item| item.string(EXPRESSION_NAME));
    names.any(|name| name != "counter" && name != "last")
}

fn element(attributes: Attributes<'_>) -> Element {
    const INTERVAL_END: u32 = 1;
    let [key, data, flags, _timeout, _expiration, _user, one, _pad, _object, key_end, several] = numbered();
    Element {
        key: value(attributes, key).unwrap_or_default(),
        key_end: value(attributes, key_end),
        ends_interval: attributes.be32(flags).is_some_and(|flags| flags & INTERVAL_END != 0),
        verdict: verdict(attributes, data),
        has_limit: has_limit(attributes, one, several),
    }
}
