//! Deletes rules from a table of iptables-legacy, which can only be replaced whole.

use std::{
    collections::{HashMap, HashSet},
    io,
    os::fd::AsRawFd,
};

use super::{EXTENSION_LEN, LegacyTable, NAME_LEN, SIZE_AT, STARTS_AT, Target, lengths, socket};
use crate::attribute::array;

const SET_REPLACE: i32 = 64;
const SET_ADD_COUNTERS: i32 = 65;
/// An `xt_counters`: packets and bytes.
const COUNTERS_LEN: usize = 16;

impl LegacyTable {
    /// Deletes the rules at these offsets, and keeps the others' counters. It takes no lock: the kernel refuses with
    /// `WouldBlock` if another program has added or deleted a rule since the table was read.
    pub fn delete(self, offsets: &HashSet<usize>) -> io::Result<()> {
        let (_, header_len, _) = lengths(self.ip);
        let starts = std::iter::successors(Some(0), |&offset| Some(offset + self.entry(offset)?.1));
        let old: Vec<_> = starts.filter_map(|offset| self.entry(offset)).collect();

        // A jump to a deleted rule is redirected to the next remaining rule.
        let mut moved = HashMap::new();
        let mut entries = Vec::new();
        let mut jumps = Vec::new();
        for (entry, len) in &old {
            moved.insert(entry.offset, entries.len() as u32);
            if offsets.contains(&entry.offset) {
                continue;
            }
            let bytes = &self.entries[entry.offset..][..*len];
            if let Target::Jump(to) | Target::Goto(to) = entry.target {
                let target_at = array(bytes, header_len + 4).map_or(0, u16::from_ne_bytes);
                jumps.push((entries.len() + usize::from(target_at) + EXTENSION_LEN, to));
            }
            entries.extend(bytes);
        }
        let relocate = |offset: usize| {
            let found = moved.get(&offset).ok_or_else(|| io::Error::other("a jump leads to no rule"));
            found.map(|offset| offset.to_ne_bytes())
        };
        for (at, to) in jumps {
            entries[at..][..4].copy_from_slice(&relocate(to)?);
        }

        // An `ipt_replace`: the name and hooks, a count and a size, the hooks' starts and policies, and then where the
        // kernel puts the old counters.
        let is_kept = |index: &usize| !offsets.contains(&old[*index].0.offset);
        let kept: Vec<_> = (0..old.len()).filter(is_kept).collect();
        let mut counters = vec![0u8; old.len() * COUNTERS_LEN];
        let mut request = self.info[..STARTS_AT].to_vec();
        request
            .extend([kept.len(), entries.len()].into_iter().flat_map(|number| (number as u32).to_ne_bytes()));
        for offset in self.info[STARTS_AT..SIZE_AT - 4].as_chunks().0 {
            // The offset of a hook that the table does not have is meaningless, and is copied unchanged.
            request.extend(relocate(u32::from_ne_bytes(*offset) as usize).unwrap_or(*offset));
        }
        request.extend((old.len() as u32).to_ne_bytes());
        request.resize(request.len().next_multiple_of(align_of::<usize>()), 0);
        request.extend(counters.as_mut_ptr().expose_provenance().to_ne_bytes());
        request.resize(request.len().next_multiple_of(align_of::<u64>()), 0);
        request.extend(entries);
        self.set(SET_REPLACE, &request)?;

        let mut request = self.info[..NAME_LEN].to_vec();
        request.extend((kept.len() as u32).to_ne_bytes());
        request.resize(request.len().next_multiple_of(align_of::<u64>()), 0);
        request.extend(kept.iter().flat_map(|index| &counters[index * COUNTERS_LEN..][..COUNTERS_LEN]));
        self.set(SET_ADD_COUNTERS, &request)
    }

    fn set(&self, option: i32, request: &[u8]) -> io::Result<()> {
        let (socket, level) = socket(self.ip)?;
        // SAFETY: the kernel reads `request` up to its length. The only pointer in it is to the caller's counters,
        // which have room for as many as the request says.
        let failed = unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                level,
                option,
                request.as_ptr().cast(),
                request.len() as libc::socklen_t,
            )
        };
        if failed == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}
