//! What nodes tell each other in order to encrypt their traffic.

use std::{fmt, str::FromStr};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::{Family, Invalid};

/// The UDP port on which every node that encrypts receives WireGuard.
pub const WIREGUARD_PORT: u16 = 7474;

/// A WireGuard public key. Its text is base64, as `wg` prints it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct PublicKey(pub [u8; 32]);

/// A node announces this while its traffic with any peer must be encrypted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Encryption {
    pub key: PublicKey,
    /// Whether the node encrypts all of its traffic. Otherwise it has a key only for the peers that do.
    pub required: bool,
}

impl Encryption {
    /// The bytes that an outer IP and UDP header, and WireGuard's header and tag, add to a packet.
    pub fn overhead(underlay: Family) -> u32 {
        let outer_ip = if underlay == Family::V4 { 20 } else { 40 };
        outer_ip + 8 + 16 + 16
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&STANDARD.encode(self.0))
    }
}

impl FromStr for PublicKey {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let bytes = STANDARD.decode(text).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or_else(|| Invalid("a WireGuard key is 32 bytes in base64".into()))
    }
}
