//! With autolock, a manager's key is encrypted on its disk. Its dockerd, once unlocked, tells root the key to that.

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
    struct Answer {
        unlock_key: String,
    }

    let Answer { unlock_key } = engine.get("/swarm/unlockkey").await?;
    let secret = unlock_key.strip_prefix("SWMKEY-1-").and_then(|it| BASE64_STANDARD_NO_PAD.decode(it).ok());
    let secret = secret.context("Docker has no unlock key of a known form")?;
    let (_, der) = pem::decode_vec(locked.as_bytes()).ok().context("it is damaged")?;
    let info = EncryptedPrivateKeyInfoRef::try_from(&der[..]).ok().context("its encryption is unknown")?;
    let key = info.decrypt(secret).ok().context("Docker's unlock key does not fit it")?;
    Ok(key.as_bytes().to_vec().into())
}
