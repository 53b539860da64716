//! Reads a table of iptables-legacy, which takes no lock. The layouts are those of `linux/netfilter_ipv4/ip_tables.h`
//! and its twin for IPv6.

use std::{fs, io, os::fd::AsRawFd};

use socket2::{Domain, Protocol, Socket, Type};

use crate::{attribute::array, nftables::Ip};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const NAME_LEN: usize = 32;
/// In `ipt_getinfo`, after the name and the valid hooks: five starts, five policies, a count and a size.
const POLICIES_AT: usize = NAME_LEN + 4 + 5 * 4;
const SIZE_AT: usize = POLICIES_AT + 5 * 4 + 4;
/// In `ipt_get_entries`, after the name and the size.
const ENTRIES_AT: usize = (NAME_LEN + 4).next_multiple_of(align_of::<u64>());
/// An `xt_entry_target` without its data.
const TARGET_LEN: usize = 32;

pub struct LegacyTable {
    ip: Ip,
    info: Vec<u8>,
    entries: Vec<u8>,
}

impl LegacyTable {
    /// None if the namespace has no such table. Asking the kernel would create it.
    pub fn read(ip: Ip, name: &str) -> io::Result<Option<Self>> {
        let (list, domain, level) = match ip {
            Ip::V4 => ("ip_tables_names", Domain::IPV4, libc::IPPROTO_IP),
            Ip::V6 => ("ip6_tables_names", Domain::IPV6, libc::IPPROTO_IPV6),
        };
        let names = fs::read_to_string(format!("/proc/thread-self/net/{list}")).unwrap_or_default();
        if !names.lines().any(|listed| listed == name) {
            return Ok(None);
        }
        let socket = Socket::new(domain, Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)))?;
        let ask = |option, len: usize, size: u32| {
            let (mut buffer, mut len) = (vec![0; len], len as libc::socklen_t);
            buffer[..name.len()].copy_from_slice(name.as_bytes());
            buffer[NAME_LEN..][..4].copy_from_slice(&size.to_ne_bytes());
            // SAFETY: the kernel writes no more than `len` bytes, which is the buffer's length.
            let failed = unsafe {
                libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &mut len)
            };
            if failed == 0 { Ok(buffer) } else { Err(io::Error::last_os_error()) }
        };
        let info = ask(GET_INFO, SIZE_AT + 4, 0)?;
        let size = array(&info, SIZE_AT).map_or(0, u32::from_ne_bytes);
        let entries = ask(GET_ENTRIES, ENTRIES_AT + size as usize, size)?.split_off(ENTRIES_AT);
        Ok(Some(Self { ip, info, entries }))
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.entries.len()
    }

    /// Whether the policy of its FORWARD chain is to drop.
    pub fn drops_forwarded(&self) -> bool {
        const FORWARD: usize = 2;
        const DROP: i32 = -libc::NF_DROP - 1;
        let verdict = || {
            let policy = u32::from_ne_bytes(array(&self.info, POLICIES_AT + 4 * FORWARD)?) as usize;
            array(self.target_of(policy)?, TARGET_LEN).map(i32::from_ne_bytes)
        };
        verdict() == Some(DROP)
    }

    /// A chain begins with an entry whose target is an error, and has the chain's name as its data.
    pub fn has_chain(&self, name: &str) -> bool {
        let is = |bytes: Option<&[u8]>, text: &str| {
            bytes.and_then(|bytes| bytes.strip_prefix(text.as_bytes())?.first()) == Some(&0)
        };
        let mut targets = self.starts().filter_map(|start| self.target_of(start));
        targets.any(|target| is(target.get(2..), "ERROR") && is(target.get(TARGET_LEN..), name))
    }

    fn starts(&self) -> impl Iterator<Item = usize> {
        let next = |&start: &usize| Some(start + usize::from(self.offset(start, 1).filter(|&len| len > 0)?));
        std::iter::successors(Some(0), next)
    }

    fn target_of(&self, start: usize) -> Option<&[u8]> {
        self.entries.get(start + usize::from(self.offset(start, 0)?)..)
    }

    /// An entry's two offsets, to its target and to the next entry, follow its addresses and a word of flags.
    fn offset(&self, start: usize, which: usize) -> Option<u16> {
        let at = if self.ip == Ip::V4 { 84 + 4 } else { 136 + 4 };
        array(&self.entries, start + at + 2 * which).map(u16::from_ne_bytes)
    }
}
