//! A transaction on one table.

use super::{Element, Ip, Rule, Set, message, set};
use crate::attribute::Writer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Prerouting = 0,
    Input = 1,
    Forward = 2,
    Output = 3,
    Postrouting = 4,
}

impl Hook {
    pub(super) fn from_number(number: u32) -> Option<Self> {
        [Self::Prerouting, Self::Input, Self::Forward, Self::Output, Self::Postrouting]
            .get(number as usize)
            .copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChainKind {
    /// Sees every packet.
    Filter,
    /// Sees the first packet of a flow, unless an earlier chain has already translated it.
    Nat,
}

/// The hook and priority of a base chain. Its policy is always to accept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BaseChain {
    pub kind: ChainKind,
    pub hook: Hook,
    pub priority: i32,
}

#[derive(Debug)]
pub struct Batch<'a> {
    family: i32,
    table: &'a str,
    writer: Writer,
    /// The offset of the last message, once there is one.
    last: Option<usize>,
}

const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL;

impl<'a> Batch<'a> {
    /// An upper bound on the size of an element message without its elements, for names of up to 60 bytes.
    pub const MESSAGE_OVERHEAD: usize = 160;

    pub fn new(table: &'a str) -> Self {
        Self::in_family(libc::NFPROTO_INET, table)
    }

    /// A batch for a table of the `ip` or `ip6` family.
    pub fn on(ip: Ip, table: &'a str) -> Self {
        Self::in_family(ip.number() as i32, table)
    }

    fn in_family(family: i32, table: &'a str) -> Self {
        let mut batch = Self { family, table, writer: Writer::default(), last: None };
        batch.delimiter(libc::NFNL_MSG_BATCH_BEGIN);
        batch
    }

    pub fn size(&self) -> usize {
        self.writer.bytes.len()
    }

    pub fn add_table(&mut self) {
        self.push(libc::NFT_MSG_NEWTABLE, CREATE, |_| {});
    }

    /// Deletes the table and everything in it.
    pub fn delete_table(&mut self) {
        self.push(libc::NFT_MSG_DELTABLE, 0, |_| {});
    }

    pub fn add_chain(&mut self, name: &str, base: Option<BaseChain>) {
        const NAME: u16 = 3;
        const HOOK: u16 = 4;
        const TYPE: u16 = 7;
        self.push(libc::NFT_MSG_NEWCHAIN, CREATE, |w| {
            w.string(NAME, name);
            let Some(BaseChain { kind, hook, priority }) = base else { return };
            w.nested(HOOK, |w| {
                w.be32(1, hook as u32);
                w.be32(2, priority as u32);
            });
            w.string(TYPE, if kind == ChainKind::Nat { "nat" } else { "filter" });
        });
    }

    /// Deletes the chain and its rules.
    pub fn delete_chain(&mut self, name: &str) {
        const NAME: u16 = 3;
        self.push(libc::NFT_MSG_DELCHAIN, 0, |w| w.string(NAME, name));
    }

    /// Deletes the chain's rules.
    pub fn flush_chain(&mut self, name: &str) {
        const CHAIN: u16 = 2;
        self.push(libc::NFT_MSG_DELRULE, 0, |w| w.string(CHAIN, name));
    }

    pub fn delete_rule(&mut self, chain: &str, handle: u64) {
        const CHAIN: u16 = 2;
        const HANDLE: u16 = 3;
        self.push(libc::NFT_MSG_DELRULE, 0, |w| {
            w.string(CHAIN, chain);
            w.be64(HANDLE, handle);
        });
    }

    pub fn add_rule(&mut self, chain: &str, rule: &Rule) {
        const CHAIN: u16 = 2;
        const EXPRESSIONS: u16 = 4;
        self.push(libc::NFT_MSG_NEWRULE, libc::NLM_F_CREATE | libc::NLM_F_APPEND, |w| {
            w.string(CHAIN, chain);
            w.nested(EXPRESSIONS, |w| w.bytes.extend(rule.encoded()));
        });
    }

    pub fn add_set(&mut self, set: &Set) {
        let id = self.size() as u32;
        self.push(libc::NFT_MSG_NEWSET, CREATE, |w| set.write(w, id));
    }

    /// Deletes the set and its elements. No rule may still use the set.
    pub fn delete_set(&mut self, name: &str) {
        const NAME: u16 = 2;
        self.push(libc::NFT_MSG_DELSET, 0, |w| w.string(NAME, name));
    }

    /// The kernel refuses an element that a map already has with another value.
    pub fn add_elements<'e>(&mut self, set: &str, elements: impl IntoIterator<Item = &'e Element>) {
        self.elements(libc::NFT_MSG_NEWSETELEM, libc::NLM_F_CREATE, set, elements, Element::write);
    }

    /// The kernel refuses an element that the set does not have.
    pub fn delete_elements<'e>(&mut self, set: &str, elements: impl IntoIterator<Item = &'e Element>) {
        self.elements(libc::NFT_MSG_DELSETELEM, 0, set, elements, Element::write_key);
    }

    pub fn flush_set(&mut self, set: &str) {
        self.push(libc::NFT_MSG_DELSETELEM, 0, |w| w.string(set::LIST_SET, set));
    }

    /// All elements of a message share one attribute of at most 64 KiB, so they are split over as many messages as
    /// needed.
    fn elements<'e>(
        &mut self,
        kind: i32,
        flags: i32,
        set: &str,
        elements: impl IntoIterator<Item = &'e Element>,
        write: fn(&Element, &mut Writer),
    ) {
        let mut elements = elements.into_iter().peekable();
        while elements.peek().is_some() {
            self.push(kind, flags, |w| {
                w.string(set::LIST_SET, set);
                w.nested(set::LIST_ELEMENTS, |w| {
                    let end = w.bytes.len() + usize::from(u16::MAX) - 4;
                    while let Some(element) = elements.next_if(|next| w.bytes.len() + next.size() <= end) {
                        for stored in element.stored() {
                            w.nested(1, |w| write(&stored, w));
                        }
                    }
                });
            });
        }
    }

    fn push(&mut self, kind: i32, flags: i32, body: impl FnOnce(&mut Writer)) {
        self.last = Some(self.size());
        message(&mut self.writer, kind, flags, self.family, self.table, body);
    }

    fn delimiter(&mut self, kind: i32) {
        self.writer.message(kind as u16, 0, |w| w.bytes.extend([0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]));
    }

    /// The bytes to send, or None if the batch is empty. Only the last message requests an acknowledgement, because the
    /// kernel reports errors without being asked, and before that acknowledgement.
    pub(super) fn finish(mut self) -> Option<Vec<u8>> {
        let flags = &mut self.writer.bytes[self.last? + 6..][..2];
        let acknowledged = u16::from_ne_bytes([flags[0], flags[1]]) | libc::NLM_F_ACK as u16;
        flags.copy_from_slice(&acknowledged.to_ne_bytes());
        self.delimiter(libc::NFNL_MSG_BATCH_END);
        Some(self.writer.bytes)
    }
}
