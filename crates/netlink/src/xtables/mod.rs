//! Reads a table of iptables-legacy, without taking the xtables lock. The layouts are those of
//! `linux/netfilter_ipv4/ip_tables.h` and `linux/netfilter_ipv6/ip6_tables.h`.

mod delete;

use std::{fs, io, os::fd::AsRawFd};

use socket2::{Domain, Socket, Type};

use crate::{
    attribute::array,
    nftables::{Hook, Ip},
};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const NAME_LEN: usize = 32;
/// In `ipt_getinfo`, after the name and the valid hooks: five starts, five policies, a count and a size.
const STARTS_AT: usize = NAME_LEN + 4;
const SIZE_AT: usize = STARTS_AT + 2 * 5 * 4 + 4;
/// In `ipt_get_entries`, after the name and the size.
const ENTRIES_AT: usize = (NAME_LEN + 4).next_multiple_of(align_of::<u64>());
/// An `xt_entry_match` or `xt_entry_target` without its data: a length, a name and a revision.
const EXTENSION_LEN: usize = 32;

pub struct LegacyTable {
    ip: Ip,
    info: Vec<u8>,
    entries: Vec<u8>,
}

/// A match or a target. iptables-nft stores these too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extension {
    pub name: String,
    pub revision: u8,
    /// The extension's own C structure.
    pub data: Vec<u8>,
}

/// A rule, a chain's policy, or the start of a chain.
#[derive(Debug)]
pub struct Entry<'a> {
    /// The entry's offset in the table. Jumps and hooks refer to it by this.
    pub offset: usize,
    pub source: Masked<'a>,
    pub destination: Masked<'a>,
    pub in_interface: Masked<'a>,
    pub out_interface: Masked<'a>,
    /// The protocol number, and whether the match is negated.
    pub protocol: Option<(u8, bool)>,
    /// Whether the rule matches only the later fragments of a packet.
    pub only_fragments: bool,
    pub matches: Vec<Extension>,
    pub target: Target,
}

#[derive(Clone, Copy, Debug)]
pub struct Masked<'a> {
    pub value: &'a [u8],
    pub mask: &'a [u8],
    pub is_negated: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Target {
    Accept,
    Drop,
    Return,
    /// Jumps to an offset. A rule without a target jumps to the next entry.
    Jump(usize),
    Goto(usize),
    /// The entry is not a rule, but starts the chain with this name. The table's last entry is also of this kind.
    Chain(String),
    Extension(Extension),
}

impl LegacyTable {
    /// The tables that the namespace has.
    pub fn names(ip: Ip) -> io::Result<Vec<String>> {
        let list = if ip == Ip::V4 { "ip_tables_names" } else { "ip6_tables_names" };
        match fs::read_to_string(format!("/proc/thread-self/net/{list}")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            names => Ok(names?.lines().map(Into::into).collect()),
        }
    }

    /// None if the namespace has no such table. The list of names is checked first, because a request to the kernel
    /// would create the table.
    pub fn read(ip: Ip, name: &str) -> io::Result<Option<Self>> {
        if !Self::names(ip)?.iter().any(|listed| listed == name) {
            return Ok(None);
        }
        let mut attempts = 0..8;
        loop {
            let info = Self::summary(ip, name)?;
            let size = array(&info, SIZE_AT).map_or(0, u32::from_ne_bytes);
            match get_option(ip, name, GET_ENTRIES, ENTRIES_AT + size as usize, size) {
                // The table was replaced between the two calls.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && attempts.next().is_some() => {}
                entries => return Ok(Some(Self { ip, info, entries: entries?.split_off(ENTRIES_AT) })),
            }
        }
    }

    /// Bytes that are cheap to read, and that change when a rule is added or deleted. The table must be one of
    /// [`names`](Self::names).
    pub fn summary(ip: Ip, name: &str) -> io::Result<Vec<u8>> {
        get_option(ip, name, GET_INFO, SIZE_AT + 4, 0)
    }

    /// The offset of each built-in chain. Its last entry is its policy.
    pub fn hooks(&self) -> impl Iterator<Item = (Hook, usize)> {
        let word = |at| array(&self.info, at).map_or(0, u32::from_ne_bytes);
        let hooks = [Hook::Prerouting, Hook::Input, Hook::Forward, Hook::Output, Hook::Postrouting];
        let valid = hooks.into_iter().filter(move |&hook| word(NAME_LEN) & (1 << hook as u32) != 0);
        valid.map(move |hook| (hook, word(STARTS_AT + 4 * hook as usize) as usize))
    }

    pub fn has_chain(&self, name: &str) -> bool {
        self.entries().any(|entry| matches!(entry.target, Target::Chain(chain) if chain == name))
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let mut offset = 0;
        std::iter::from_fn(move || {
            let (entry, len) = self.entry(offset)?;
            offset += len;
            Some(entry)
        })
    }

    /// Parses the entry at `offset`, and returns it with its length.
    fn entry(&self, offset: usize) -> Option<(Entry<'_>, usize)> {
        let bytes = self.entries.get(offset..)?;
        let is_v4 = self.ip == Ip::V4;
        let (address_len, header_len, entry_len) = lengths(self.ip);
        let number = |at| array(bytes, at).map(u16::from_ne_bytes);
        let target_at = usize::from(number(header_len + 4)?);
        let len = usize::from(number(header_len + 6)?);

        let interfaces_at = 4 * address_len;
        let protocol_at = 4 * address_len + 4 * libc::IFNAMSIZ;
        let [flags, inverted] = array(bytes, protocol_at + if is_v4 { 2 } else { 3 })?;
        // Two values are followed by their two masks.
        let masked = |at: usize, len: usize, inversion: u8| {
            let value = bytes.get(at..at + len)?;
            let mask = bytes.get(at + 2 * len..at + 3 * len)?;
            Some(Masked { value, mask, is_negated: inverted & inversion != 0 })
        };
        let protocol = number(protocol_at)? as u8;
        let (has_protocol, goto_flag) = if is_v4 { (protocol != 0, 2) } else { (flags & 1 != 0, 4) };

        let mut matches = Vec::new();
        let mut rest = bytes.get(entry_len..target_at)?;
        while let Some((found, after)) = extension(rest) {
            matches.push(found);
            rest = after;
        }
        let entry = Entry {
            offset,
            source: masked(0, address_len, 0x08)?,
            destination: masked(address_len, address_len, 0x10)?,
            in_interface: masked(interfaces_at, libc::IFNAMSIZ, 0x01)?,
            out_interface: masked(interfaces_at + libc::IFNAMSIZ, libc::IFNAMSIZ, 0x02)?,
            protocol: has_protocol.then_some((protocol, inverted & 0x40 != 0)),
            only_fragments: is_v4 && flags & 1 != 0 && inverted & 0x20 == 0,
            matches,
            target: target(extension(bytes.get(target_at..len)?)?.0, flags & goto_flag != 0)?,
        };
        Some((entry, len))
    }
}

/// Returns a socket and its option level. Any socket of the family works, and a datagram socket needs no CAP_NET_RAW.
fn socket(ip: Ip) -> io::Result<(Socket, i32)> {
    let (domain, level) =
        if ip == Ip::V4 { (Domain::IPV4, libc::IPPROTO_IP) } else { (Domain::IPV6, libc::IPPROTO_IPV6) };
    Ok((Socket::new(domain, Type::DGRAM, None)?, level))
}

/// The lengths of an address, of `ipt_ip` and of `ipt_entry`, which ends with its counters.
fn lengths(ip: Ip) -> (usize, usize, usize) {
    if ip == Ip::V4 { (4, 84, 112) } else { (16, 136, 168) }
}

fn get_option(ip: Ip, name: &str, option: i32, len: usize, size: u32) -> io::Result<Vec<u8>> {
    let (socket, level) = socket(ip)?;
    let (mut buffer, mut len) = (vec![0; len], len as libc::socklen_t);
    buffer[..name.len()].copy_from_slice(name.as_bytes());
    buffer[NAME_LEN..][..4].copy_from_slice(&size.to_ne_bytes());
    // SAFETY: the kernel writes no more than `len` bytes, which is the buffer's length.
    let failed =
        unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &mut len) };
    if failed == 0 { Ok(buffer) } else { Err(io::Error::last_os_error()) }
}

/// Parses one extension, and returns it with the bytes that follow it.
fn extension(bytes: &[u8]) -> Option<(Extension, &[u8])> {
    let (whole, rest) = bytes.split_at_checked(u16::from_ne_bytes(array(bytes, 0)?).into())?;
    let (header, data) = whole.split_at_checked(EXTENSION_LEN)?;
    let name = text(&header[2..EXTENSION_LEN - 1]);
    let revision = header[EXTENSION_LEN - 1];
    Some((Extension { name, revision, data: data.to_vec() }, rest))
}

fn target(extension: Extension, is_goto: bool) -> Option<Target> {
    const ACCEPT: i32 = -libc::NF_ACCEPT - 1;
    const DROP: i32 = -libc::NF_DROP - 1;
    const RETURN: i32 = -libc::NF_REPEAT - 1;
    Some(match extension.name.as_str() {
        "ERROR" => Target::Chain(text(&extension.data)),
        "" => match i32::from_ne_bytes(array(&extension.data, 0)?) {
            ACCEPT => Target::Accept,
            DROP => Target::Drop,
            RETURN => Target::Return,
            offset @ 0.. if is_goto => Target::Goto(offset as usize),
            offset @ 0.. => Target::Jump(offset as usize),
            _ => Target::Extension(Extension { name: "QUEUE".into(), ..extension }),
        },
        _ => Target::Extension(extension),
    })
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}
