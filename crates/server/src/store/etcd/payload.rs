//! The bytes of a commit or a checkpoint: a CRC-32, and then an [`Update`] with its records.
//!
//! The checksum is written as a protobuf field that `Update` does not have. An older server skips that field when it
//! reads, and writes payloads without it.

use bytes::Bytes;
use prost::Message;
use selvedge_protocol::{Record, Update};

use crate::store::records::Writes;

/// Field 15, of 32 bits. It comes first, so that no damaged length can hide it.
const CHECKSUM_TAG: u8 = 15 << 3 | 5;
/// Field 3, of variable length. This tag differs from [`CHECKSUM_TAG`] in more than one bit.
const RECORD_TAG: u8 = 3 << 3 | 2;

pub fn encode(records: impl Iterator<Item = Record>) -> Bytes {
    let body = Update { position: None, after: None, records: records.collect() }.encode_to_vec();
    [&[CHECKSUM_TAG][..], &crc32fast::hash(&body).to_le_bytes(), &body].concat().into()
}

/// Returns None if the payload is damaged.
pub fn decode(bytes: &[u8]) -> Option<Writes> {
    let body = match bytes {
        [CHECKSUM_TAG, rest @ ..] => {
            let (checksum, body) = rest.split_first_chunk()?;
            (crc32fast::hash(body) == u32::from_le_bytes(*checksum)).then_some(body)?
        }
        [RECORD_TAG, ..] => bytes,
        _ => return None,
    };
    Some(Update::decode(body).ok()?.records.into_iter().map(|Record { key, value }| (key, value)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let records = [("a", Some("1")), ("b", None)]
            .map(|(key, value)| Record { key: key.into(), value: value.map(Bytes::from) });
        let whole = encode(records.iter().cloned());
        assert_eq!(decode(&whole).unwrap().len(), 2);
        assert_eq!(Update::decode(whole.clone()).unwrap().records, records, "an older server reads it");
        for bit in 0..8 * whole.len() {
            let mut bytes = whole.to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode(&bytes), None, "bit {bit}");
            assert_eq!(decode(&whole[..bit / 8]), None);
        }
    }
}
