//! DNS messages as bytes: their framing over TCP, and where their parts are.
//!
//! An upstream answer is patched in place and never encoded again, so records of any type reach the client unchanged.

use std::{io, ops::Range};

use hickory_proto::{
    op::{Header, Query},
    rr::{Name, RecordType},
    serialize::binary::{BinDecodable, BinDecoder},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

pub const HEADER_BYTES: usize = 12;

pub async fn read_frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

pub async fn write_frame(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}

/// The name, type and class of a message's only question. None if the name is compressed, which a first name never is.
pub fn question(message: &[u8]) -> Option<Range<usize>> {
    if message.get(4..6)? != [0, 1] {
        return None;
    }
    let mut end = HEADER_BYTES;
    loop {
        match *message.get(end)? {
            0 => return (end + 5 <= message.len()).then_some(HEADER_BYTES..end + 5),
            len @ 1..=63 => end += 1 + usize::from(len),
            _ => return None,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Section {
    Answer,
    Authority,
    Additional,
}

/// Where one resource record is in a message.
pub struct Record {
    pub section: Section,
    pub kind: RecordType,
    /// The offset of its TTL.
    pub ttl_at: usize,
    pub data: Range<usize>,
}

/// Returns None unless the message has one question and all the records that its header counts.
pub fn parse(message: &[u8]) -> Option<(Header, Query, Vec<Record>)> {
    let mut decoder = BinDecoder::new(message);
    let header = Header::read(&mut decoder).ok().filter(|header| header.counts.queries == 1)?;
    let query = Query::read(&mut decoder).ok()?;
    let counts = header.counts;
    let mut records = Vec::new();
    for (section, count) in [
        (Section::Answer, counts.answers),
        (Section::Authority, counts.authorities),
        (Section::Additional, counts.additionals),
    ] {
        for _ in 0..count {
            Name::read(&mut decoder).ok()?;
            let start = decoder.index();
            // The type, the class, the TTL and the length of the data.
            let fixed = decoder.read_slice(10).ok()?.unverified();
            let kind = u16::from_be_bytes([fixed[0], fixed[1]]).into();
            decoder.read_slice(u16::from_be_bytes([fixed[8], fixed[9]]).into()).ok()?;
            records.push(Record { section, kind, ttl_at: start + 4, data: start + 10..decoder.index() });
        }
    }
    Some((header, query, records))
}
