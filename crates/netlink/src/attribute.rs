//! Writes and reads netlink's framing: messages, and the attributes inside them.

use std::net::IpAddr;

pub(crate) const HEADER_LEN: usize = 16;
const NESTED: u16 = 1 << 15;
const KIND_MASK: u16 = (1 << 14) - 1;

#[derive(Debug, Default)]
pub(crate) struct Writer {
    pub bytes: Vec<u8>,
}

impl Writer {
    /// Appends a message. The socket fills in its sequence number.
    pub fn message(&mut self, kind: u16, flags: i32, body: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        self.bytes.extend([0; 4]);
        self.bytes.extend(kind.to_ne_bytes());
        self.bytes.extend(((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes());
        self.bytes.extend([0; 8]);
        body(self);
        let len = (self.bytes.len() - start) as u32;
        self.bytes[start..start + 4].copy_from_slice(&len.to_ne_bytes());
    }

    /// Appends a message for a netfilter subsystem.
    pub fn netfilter(
        &mut self,
        subsystem: i32,
        kind: i32,
        family: i32,
        flags: i32,
        body: impl FnOnce(&mut Self),
    ) {
        self.message((subsystem << 8 | kind) as u16, flags, |w| {
            w.bytes.extend([family as u8, 0, 0, 0]);
            body(w);
        });
    }

    pub fn nested(&mut self, kind: u16, body: impl FnOnce(&mut Self)) {
        self.attribute(kind | NESTED, body);
    }

    pub fn raw(&mut self, kind: u16, value: &[u8]) {
        self.attribute(kind, |w| w.bytes.extend_from_slice(value));
    }

    pub fn string(&mut self, kind: u16, value: &str) {
        self.attribute(kind, |w| w.bytes.extend(value.bytes().chain([0])));
    }

    /// Appends a number in network order, as all of netfilter's numbers are.
    pub fn be32(&mut self, kind: u16, value: u32) {
        self.raw(kind, &value.to_be_bytes());
    }

    pub fn be64(&mut self, kind: u16, value: u64) {
        self.raw(kind, &value.to_be_bytes());
    }

    fn attribute(&mut self, kind: u16, body: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        self.bytes.extend([0, 0]);
        self.bytes.extend(kind.to_ne_bytes());
        body(self);
        // If the length wrapped around, the kernel would silently accept only part of the attribute.
        let len = u16::try_from(self.bytes.len() - start).expect("callers split attributes below 64 KiB");
        self.bytes[start..start + 2].copy_from_slice(&len.to_ne_bytes());
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
    }
}

pub(crate) struct Message<'a> {
    pub kind: u16,
    pub flags: u16,
    pub sequence: u32,
    pub body: &'a [u8],
    /// The message including its header.
    pub whole: &'a [u8],
}

impl<'a> Message<'a> {
    /// The netlink port of the socket whose request caused the message, or 0 if the kernel itself did.
    pub fn port(&self) -> u32 {
        array(self.whole, 12).map_or(0, u32::from_ne_bytes)
    }

    /// The attributes after netfilter's own header.
    pub fn netfilter(&self) -> Attributes<'a> {
        Attributes(self.body.get(4..).unwrap_or_default())
    }
}

/// The messages of a datagram, up to the first that is malformed.
pub(crate) fn messages(mut rest: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let len = u32::from_ne_bytes(array(rest, 0)?) as usize;
        let whole = rest.get(..len)?;
        let message = Message {
            kind: u16::from_ne_bytes(array(whole, 4)?),
            flags: u16::from_ne_bytes(array(whole, 6)?),
            sequence: u32::from_ne_bytes(array(whole, 8)?),
            body: whole.get(HEADER_LEN..)?,
            whole,
        };
        rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// A run of attributes, as (kind, value), up to the first that is malformed.
#[derive(Clone, Copy)]
pub(crate) struct Attributes<'a>(pub &'a [u8]);

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let len = usize::from(u16::from_ne_bytes(array(self.0, 0)?));
        let kind = u16::from_ne_bytes(array(self.0, 2)?) & KIND_MASK;
        let value = self.0.get(4..len)?;
        self.0 = self.0.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, value))
    }
}

impl<'a> Attributes<'a> {
    pub fn raw(mut self, kind: u16) -> Option<&'a [u8]> {
        self.find_map(|(found, value)| (found == kind).then_some(value))
    }

    pub fn nested(self, kind: u16) -> Option<Self> {
        self.raw(kind).map(Self)
    }

    pub fn string(self, kind: u16) -> Option<String> {
        let text = self.raw(kind)?.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    pub fn u8(self, kind: u16) -> Option<u8> {
        self.raw(kind)?.first().copied()
    }

    pub fn be16(self, kind: u16) -> Option<u16> {
        array(self.raw(kind)?, 0).map(u16::from_be_bytes)
    }

    pub fn be32(self, kind: u16) -> Option<u32> {
        array(self.raw(kind)?, 0).map(u32::from_be_bytes)
    }

    pub fn be64(self, kind: u16) -> Option<u64> {
        array(self.raw(kind)?, 0).map(u64::from_be_bytes)
    }
}

pub(crate) fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..at + N)?.try_into().ok()
}

/// Parses an IPv4 or an IPv6 address, according to its length.
pub(crate) fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_datagram_yields_only_whole_messages() {
        let mut writer = Writer::default();
        for name in ["a", "longer"] {
            writer.netfilter(10, 0, 1, 0, |w| w.nested(1, |w| w.string(2, name)));
        }
        let read = |bytes| -> Vec<_> {
            messages(bytes).map(|message| message.netfilter().nested(1).unwrap().string(2).unwrap()).collect()
        };
        assert_eq!(read(&writer.bytes), ["a", "longer"]);
        for cut in 0..writer.bytes.len() {
            assert_eq!(read(&writer.bytes[..cut]).len(), usize::from(cut >= 32));
        }
    }

    #[test]
    #[should_panic(expected = "below 64 KiB")]
    fn a_length_never_wraps() {
        Writer::default().raw(1, &vec![0; 65_532]);
    }
}
