//! nftables, for tables of the `inet` family: transactions, dumps, and notifications of other programs' changes.
//!
//! Attribute numbers are those of `linux/netfilter/nf_tables.h`. Each is named where it is used.

mod batch;
pub mod dump;
mod expression;
mod monitor;
mod rule;
mod set;

use std::time::Duration;

use rustix::net::{netlink, sockopt};

pub use self::{
    batch::{BaseChain, Batch, ChainKind, Hook},
    monitor::{Monitor, Notification, Subscription},
    rule::{Field, Ip, Rule, Verdict},
    set::{Counter, Data, Element, Set, SetKind, Type, Value},
};
use crate::{
    Result,
    attribute::{Attributes, Writer},
    socket::{Socket, unless},
};

/// Every object's first attribute is the name of its table.
const TABLE: u16 = 1;

/// The size that a user namespace allows by default. Never asking for more makes every node split its transactions at
/// the same points.
const SEND_BUFFER: usize = 416 << 10;

#[derive(Debug)]
pub struct Nftables {
    socket: Socket,
    batch_limit: usize,
}

/// A chain of any table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    /// As `nft` spells it.
    pub family: &'static str,
    pub table: String,
    pub name: String,
    /// None for a chain that is not at one of IP's hooks.
    pub hook: Option<Hook>,
    /// Whether it is at a link's ingress hook.
    pub is_at_ingress: bool,
    /// The priority, if this is a base chain.
    pub priority: i32,
    pub is_nat: bool,
    pub drops_by_default: bool,
}

impl Nftables {
    pub fn open() -> Result<Self> {
        let socket = Socket::open(Some(netlink::NETFILTER))?;
        // The kernel doubles the requested size. Forcing the size fails in a user namespace.
        sockopt::set_socket_send_buffer_size_force(&socket.fd, SEND_BUFFER / 2)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&socket.fd, SEND_BUFFER / 2))?;
        let batch_limit = sockopt::socket_send_buffer_size(&socket.fd)?.saturating_sub(1024);
        Ok(Self { socket, batch_limit })
    }

    /// The most bytes that a [`Batch`] may have.
    pub fn batch_limit(&self) -> usize {
        self.batch_limit
    }

    /// Identifies this socket to a [`Monitor`].
    pub fn port(&self) -> Result<u32> {
        self.socket.port()
    }

    /// All of the batch takes effect, or none of it.
    pub fn commit(&mut self, batch: Batch<'_>) -> Result<()> {
        batch.finish().map_or(Ok(()), |mut bytes| self.socket.exchange(&mut bytes, |_| {}))
    }

    /// The ruleset's generation, which counts the transactions of all programs in the namespace.
    pub fn generation(&mut self) -> Result<u32> {
        const ID: u16 = 1;
        let mut request = Writer::default();
        let mut generation = None;
        request.netfilter(
            libc::NFNL_SUBSYS_NFTABLES,
            libc::NFT_MSG_GETGEN,
            libc::AF_UNSPEC,
            libc::NLM_F_ACK,
            |_| {},
        );
        self.socket.exchange(&mut request.bytes, |reply| generation = reply.netfilter().be32(ID))?;
        Ok(generation.ok_or_else(|| std::io::Error::other("the kernel names no generation"))?)
    }

    pub fn tables(&mut self) -> Result<Vec<String>> {
        self.list(libc::NFT_MSG_GETTABLE, libc::NFPROTO_INET, None, |_, table| table.string(TABLE))
    }

    /// The names of the tables of the `ip` or `ip6` family.
    pub fn tables_on(&mut self, ip: Ip) -> Result<Vec<String>> {
        self.list(libc::NFT_MSG_GETTABLE, ip.number() as i32, None, |_, table| table.string(TABLE))
    }

    /// Whether a table of the `ip` or `ip6` family has this chain.
    pub fn has_chain_on(&mut self, ip: Ip, table: &str, chain: &str) -> Result<bool> {
        const NAME: u16 = 3;
        let mut request = Writer::default();
        message(&mut request, libc::NFT_MSG_GETCHAIN, libc::NLM_F_ACK, ip.number() as i32, table, |w| {
            w.string(NAME, chain)
        });
        match self.socket.exchange(&mut request.bytes, |_| {}) {
            Err(error) if error.is(libc::ENOENT) => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// The chains of the `inet`, `ip`, `ip6` and `netdev` families.
    pub fn chains(&mut self) -> Result<Vec<Chain>> {
        const NAME: u16 = 3;
        const HOOK: u16 = 4;
        const HOOK_NUMBER: u16 = 1;
        const HOOK_PRIORITY: u16 = 2;
        const POLICY: u16 = 5;
        const NETDEV_INGRESS: u32 = 0;
        const INET_INGRESS: u32 = 5;
        const TYPE: u16 = 7;
        self.list(libc::NFT_MSG_GETCHAIN, libc::NFPROTO_UNSPEC, None, |family, chain| {
            let is_netdev = i32::from(family) == libc::NFPROTO_NETDEV;
            let hook = chain.nested(HOOK).and_then(|hook| hook.be32(HOOK_NUMBER));
            Some(Chain {
                family: dump::family_name(family)?,
                table: chain.string(TABLE)?,
                name: chain.string(NAME)?,
                hook: hook.filter(|_| !is_netdev).and_then(Hook::from_number),
                is_at_ingress: hook == Some(if is_netdev { NETDEV_INGRESS } else { INET_INGRESS }),
                priority: chain.nested(HOOK).and_then(|hook| hook.be32(HOOK_PRIORITY)).unwrap_or(0) as i32,
                is_nat: chain.string(TYPE).is_some_and(|kind| kind == "nat"),
                drops_by_default: chain.be32(POLICY) == Some(libc::NF_DROP as u32),
            })
        })
    }

    /// The chain of each rule of a table.
    pub fn rules(&mut self, table: &str) -> Result<Vec<String>> {
        const CHAIN: u16 = 2;
        self.list(libc::NFT_MSG_GETRULE, libc::NFPROTO_INET, Some(table), |_, rule| rule.string(CHAIN))
    }

    /// The sum of the packet counters in one chain's rules.
    pub fn packets(&mut self, table: &str, chain: &str) -> Result<u64> {
        const CHAIN: u16 = 2;
        const EXPRESSIONS: u16 = 4;
        let mut request = Writer::default();
        message(&mut request, libc::NFT_MSG_GETRULE, libc::NLM_F_DUMP, libc::NFPROTO_INET, table, |w| {
            w.string(CHAIN, chain)
        });
        let counts = self.socket.consistent_dump(&mut request.bytes, |reply, counts| {
            let expressions = reply.netfilter().nested(EXPRESSIONS).into_iter().flatten();
            counts.extend(expressions.filter_map(|(_, expression)| packets_counted(Attributes(expression))));
        })?;
        Ok(counts.into_iter().sum())
    }

    /// The packets that [`Rule::count_in`] has counted for one key. 0 if the set lacks the key.
    pub fn packets_of(&mut self, table: &str, set: &str, key: Data) -> Result<u64> {
        const ELEMENT: u16 = 1;
        let mut request = Writer::default();
        message(&mut request, libc::NFT_MSG_GETSETELEM, libc::NLM_F_ACK, libc::NFPROTO_INET, table, |w| {
            w.string(set::LIST_SET, set);
            w.nested(set::LIST_ELEMENTS, |w| {
                w.nested(ELEMENT, |w| Element::new(key, Value::None).write_key(w))
            });
        });
        let mut packets = 0;
        let read = |list: Attributes<'_>| Some(Counter::read(list.nested(ELEMENT)?)?.packets);
        let found = self.socket.exchange(&mut request.bytes, |reply| {
            packets += reply.netfilter().nested(set::LIST_ELEMENTS).and_then(read).unwrap_or(0);
        });
        unless(found, &[libc::ENOENT]).map(|()| packets)
    }

    /// Passes each element to `each`, with its remaining time as its timeout. If the kernel adds or removes an element
    /// during the dump, another may be repeated or missed.
    pub fn elements(&mut self, table: &str, set: &str, mut each: impl FnMut(Element)) -> Result<()> {
        self.dump_elements(table, set, |element| Element::read(element).into_iter().for_each(&mut each))
    }

    /// Like [`elements`](Self::elements), for a set that [`Rule::count_in`] fills.
    pub fn counters(&mut self, table: &str, set: &str, mut each: impl FnMut(Counter<'_>)) -> Result<()> {
        self.dump_elements(table, set, |element| Counter::read(element).into_iter().for_each(&mut each))
    }

    fn dump_elements(&mut self, table: &str, set: &str, mut each: impl FnMut(Attributes<'_>)) -> Result<()> {
        let mut request = Writer::default();
        message(&mut request, libc::NFT_MSG_GETSETELEM, libc::NLM_F_DUMP, libc::NFPROTO_INET, table, |w| {
            w.string(set::LIST_SET, set)
        });
        self.socket.exchange(&mut request.bytes, |reply| {
            for (_, element) in reply.netfilter().nested(set::LIST_ELEMENTS).into_iter().flatten() {
                each(Attributes(element));
            }
        })
    }

    fn list<T>(
        &mut self,
        kind: i32,
        family: i32,
        table: Option<&str>,
        read: impl Fn(u8, Attributes<'_>) -> Option<T>,
    ) -> Result<Vec<T>> {
        let mut request = Writer::default();
        request.netfilter(libc::NFNL_SUBSYS_NFTABLES, kind, family, libc::NLM_F_DUMP, |w| {
            if let Some(table) = table {
                w.string(TABLE, table);
            }
        });
        self.socket.consistent_dump(&mut request.bytes, |reply, items| {
            items.extend(reply.body.first().and_then(|&family| read(family, reply.netfilter())));
        })
    }
}

fn message(
    writer: &mut Writer,
    kind: i32,
    flags: i32,
    family: i32,
    table: &str,
    body: impl FnOnce(&mut Writer),
) {
    writer.netfilter(libc::NFNL_SUBSYS_NFTABLES, kind, family, flags, |w| {
        w.string(TABLE, table);
        body(w);
    });
}

/// None unless `expression` is a counter.
fn packets_counted(expression: Attributes<'_>) -> Option<u64> {
    const NAME: u16 = 1;
    const DATA: u16 = 2;
    const PACKETS: u16 = 2;
    expression.nested(DATA).filter(|_| expression.string(NAME).as_deref() == Some("counter"))?.be64(PACKETS)
}

fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis() as u64
}
