//! Decrypts a manager's TLS key, which Swarm's autolock encrypts on disk. Once dockerd is unlocked, its API gives root
//! the unlock key.

use anyhow::{Context, Result};
use base64::{Engine as _, prelude::BASE64_STANDARD_NO_PAD};
use pkcs8::{EncryptedPrivateKeyInfoRef, der::pem};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde::Deserialize;

use crate::Engine;

/// `locked` is PEM with no headers. The unlock key is not kept.
pub async fn unlock(engine: &Engine, locked: &str) -> Result<PrivatePkcs8KeyDer<'static>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Response {
        unlock_key: String,
    }

    let Response { unlock_key } = engine.get("/swarm/unlockkey").await?;
    let secret =
        unlock_key.strip_prefix("SWMKEY-1-").and_then(|encoded| BASE64_STANDARD_NO_PAD.decode(encoded).ok());
    let secret = secret.context("Docker has no unlock key of a known form")?;
    let (_, der) = pem::decode_vec(locked.as_bytes()).ok().context("it is damaged")?;
    let info = EncryptedPrivateKeyInfoRef::try_from(&der[..]).ok().context("its encryption is unknown")?;
    let key = info.decrypt(secret).ok().context("Docker's unlock key does not decrypt it")?;
    Ok(key.as_bytes().to_vec().into())
}
