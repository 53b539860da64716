//! The token that lets a node join. It has a secret that the server checks, and a CA fingerprint with which the node
//! authenticates the server before sending the secret.

use std::{fmt, str::FromStr};

use ring::{
    digest::{SHA256, digest},
    rand::{SecureRandom, SystemRandom},
};
use selvedge_model::Invalid;
use serde_with::{DeserializeFromStr, SerializeDisplay};

/// Random bytes from the kernel's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the kernel gives out random bytes");
    bytes
}

/// A SHA-256 digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        let mut hash = [0; 32];
        hash.copy_from_slice(digest(&SHA256, bytes).as_ref());
        Self(hash)
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for Fingerprint {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

/// Written `slv1-PIN-SECRET`. It has no `Debug`, so that it cannot end up in a log by accident.
#[derive(Clone)]
pub struct Token {
    /// The fingerprint of the cluster's CA certificate.
    pub authority: Fingerprint,
    pub secret: String,
}

impl Token {
    const PREFIX: &str = "slv1-";
    const SECRET_BYTES: usize = 16;

    pub fn new_secret() -> String {
        hex::encode(random::<{ Self::SECRET_BYTES }>())
    }

    pub fn reveal(&self) -> String {
        format!("{}{}-{}", Self::PREFIX, self.authority, self.secret)
    }
}

impl FromStr for Token {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let (authority, secret) = text.trim().strip_prefix(Self::PREFIX)?.split_once('-')?;
            hex::decode(secret).ok().filter(|bytes| bytes.len() == Self::SECRET_BYTES)?;
            Some(Self { authority: authority.parse().ok()?, secret: secret.into() })
        };
        parse().ok_or_else(|| {
            Invalid(format!(
                "the token is damaged or cut short; copy all of it, from {:?} on, as the server printed it",
                Self::PREFIX
            ))
        })
    }
}
